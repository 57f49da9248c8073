"""What the two Atari scripts' main functions hand to the agent, the replay and the game."""

import gymnasium as gym
import numpy as np
import pytest
import torch
import toys
from short_runs import SCRIPTS, curve, flatten, parse, rainbow, results, spr
from spies import Spy, all_differ, in_loop, outside_loop, transitions, watch_batch_norm

CPU = torch.device("cpu")
ACTIONS = 6
START = 25  # --learning-starts in a short run
TOTAL = 35  # --total-timesteps
THREE_UPDATES = f"--total-timesteps {START + 3}"
both_scripts = pytest.mark.parametrize("name", ["spr", "rainbow"])


@pytest.fixture
def spy(toy_world, monkeypatch):
    monkeypatch.setattr(toys.SideGame, "action_space", gym.spaces.Discrete(ACTIONS))
    for script in spr, rainbow:  # logging Q-values is neither acting nor learning
        monkeypatch.setattr(script, "replay_metrics", lambda *_: {})
    return Spy(monkeypatch)


def any_action(call):
    return torch.randint(ACTIONS, (len(call.obs),))


def first_action(call):
    return torch.zeros(len(call.obs), dtype=torch.long)


def watch_noise(spy, script):
    return spy.watch(script.NoisyLinear, "forward", note=lambda call: call.self.noise)


def noise_used(passes, network, step):
    """The noise of each pass through a network's first noisy layer, in one step."""
    return [call.note for call in passes if call.step == step and call.self is network.value.fc1]


# --- When things happen ---


@pytest.mark.parametrize(
    ("name", "flags", "per_step", "end"),
    [("spr", "--updates-per-step 3", 3, 100_000), ("rainbow", "", 1, TOTAL)],
)
def test_updates_begin_at_learning_starts_and_beta_rises_to_one(name, flags, per_step, end, spy):
    """SPR's code gets there at step 100,000, and Rainbow's at the end of the run."""
    updates = spy.skip_updates(SCRIPTS[name])
    spy.train(name, flags)
    steps = np.repeat(range(START, TOTAL), per_step)
    betas = np.interp(steps, [START, end], [0.4, 1.0])
    assert [call.step for call in updates] == steps.tolist()
    assert [float(call.beta) for call in updates] == pytest.approx(betas)


@pytest.mark.parametrize(
    ("step", "start", "beta"),
    [(2_000, 2_000, 0.4), (51_000, 2_000, 0.7), (150_000, 2_000, 1), (100_000, 100_000, 1)],
)
def test_sprs_beta_stays_at_one(step, start, beta):
    assert spr.importance_exponent(step, start) == pytest.approx(beta)


@both_scripts
def test_a_step_acts_then_learns_from_the_replay_that_it_adds_to(name, spy):
    script = SCRIPTS[name]
    spy.watch(script.Agent, "act", stub=any_action)
    updates = spy.skip_updates(script)
    rows = spy.watch(script.ReplayBuffer, "add")
    spy.train(name)
    assert spy.order_at(START + 1) == ["act", "update", "add"]
    assert updates[0].replay is rows[0].self
    assert [row.step for row in rows] == list(range(TOTAL))  # and none from evaluation


def test_spr_plays_at_random_until_it_has_learnt(spy):
    spy.skip_updates(spr)
    acts = spy.watch(spr.Agent, "act", stub=first_action)
    moves = spy.watch(toys.SideGame, "step")
    spy.train("spr", "--learning-starts 299 --total-timesteps 303")
    assert [call.step for call in in_loop(acts)] == [300, 301, 302]
    counts = np.bincount([move.action for move in moves[:300]], minlength=ACTIONS)
    assert counts == pytest.approx(300 / ACTIONS, abs=25)


# --- What is seen, played and stored ---


@pytest.mark.parametrize(("name", "first_act"), [("spr", START + 1), ("rainbow", 0)])
def test_the_agent_sees_the_current_stack_and_its_action_is_played(name, first_act, spy):
    script = SCRIPTS[name]
    spy.skip_updates(script)
    spy.watch(toys.SideGame, "reset")
    spy.watch(toys.SideGame, "step")
    acts = spy.watch(script.Agent, "act", stub=any_action)
    spy.train(name, "--total-timesteps 50")
    played = transitions(spy.calls, script.STACK)
    assert [call.step for call in in_loop(acts)] == list(range(first_act, 50))
    for call in in_loop(acts):
        obs, action, _, _ = played[call.step]
        assert np.array_equal(call.obs, obs[None])
        assert call.result == action


@both_scripts
def test_the_replay_gets_what_was_played(name, spy):
    script = SCRIPTS[name]
    spy.skip_updates(script)
    spy.watch(script.Agent, "act", stub=any_action)
    spy.watch(toys.SideGame, "reset")
    spy.watch(toys.SideGame, "step")
    rows = spy.watch(script.ReplayBuffer, "add")
    spy.train(name)
    played = transitions(spy.calls, script.STACK)
    for row, (obs, action, reward, done) in zip(rows, played.values(), strict=True):
        assert np.array_equal(row.frame, obs[-1])
        assert (row.action, row.reward, row.done) == (action, reward, done)


@pytest.mark.parametrize(
    ("name", "flags", "ends"),
    [("spr", "", [20]), ("rainbow", "", [20]), ("rainbow", "--restart-on-life-loss", [12, 24])],
)
def test_a_game_goes_on_after_a_lost_life_unless_asked(name, flags, ends, spy):
    spy.skip_updates(SCRIPTS[name])
    resets = spy.watch(toys.SideGame, "reset")
    spy.train(name, flags)
    assert [call.step + 1 for call in in_loop(resets)] == ends
    assert curve("charts/episodic_length") == [(end, ends[0]) for end in ends]


@pytest.mark.parametrize("name", ["spr", "rainbow", "bbf"])
def test_the_seed_reaches_the_first_game_the_networks_and_the_early_actions(name, spy):
    spy.skip_updates(SCRIPTS[name])
    resets = spy.watch(toys.SideGame, "reset")
    moves = spy.watch(toys.SideGame, "step")
    weights = []
    actions = []
    for seed in 7, 8:
        resets.clear()
        moves.clear()
        weights.append(spy.train(name, f"--seed {seed}", folder=f"run{seed}").initial)
        actions.append([move.action for move in moves[:START]])
        assert [call.seed for call in resets[:2]] == [seed, None]
    assert all_differ(weights)
    assert all_differ(actions)


@both_scripts
def test_the_game_is_the_one_asked_for_without_sticky_actions(name, spy):
    def make_env(env_id, sticky=0.0):
        games.append((env_id, sticky))
        return toys.SideGame()

    games = []
    spy.monkeypatch.setattr(SCRIPTS[name], "make_env", make_env)
    spy.skip_updates(SCRIPTS[name])
    spy.train(name, "--env-id Alien")
    assert set(games) == {("AlienNoFrameskip-v4", 0.0)}


# --- Noise and evaluation ---


def test_spr_acts_under_the_noise_of_its_latest_update(spy):
    passes = watch_noise(spy, spr)
    online = spy.train("spr", THREE_UPDATES).agent.online
    used = [noise_used(passes, online, step) for step in range(START, START + 3)]
    assert all_differ([noises[-1] for noises in used])
    assert torch.equal(used[2][0], used[1][-1])  # a step's first pass acts, and its last learns


def test_rainbow_draws_noise_to_act_and_its_target_draws_its_own(spy):
    passes = watch_noise(spy, rainbow)
    agent = spy.train("rainbow").agent
    draws = []
    for step in range(TOTAL):
        acting, *learning = noise_used(passes, agent.online, step)
        assert all(torch.equal(noise, acting) for noise in learning)
        draws.append(acting)
    for step in range(START, TOTAL):
        draws.append(noise_used(passes, agent.target, step)[0])
    assert all_differ(draws)


@both_scripts
def test_noise_is_on_in_training_and_off_in_evaluation(name, spy):
    script = SCRIPTS[name]
    passes = spy.watch(script.NoisyLinear, "forward", note=lambda call: call.self.mean(call.x))
    spy.train(name, THREE_UPDATES)
    assert {torch.equal(call.result, call.note) for call in in_loop(passes)} == {False}
    assert {torch.equal(call.result, call.note) for call in outside_loop(passes)} == {True}


@both_scripts
def test_the_trained_agent_is_evaluated_with_an_epsilon_of_a_thousandth(name, spy):
    spy.skip_updates(SCRIPTS[name])
    evaluations = spy.watch(SCRIPTS[name], "evaluate")
    run = spy.train(name, "--eval-episodes 3")
    (call,) = evaluations
    assert call.agent is run.agent
    assert call.epsilon == 0.001
    returns = call.result["returns"]
    assert len(returns) == 3
    assert results()["returns"] == returns
    assert curve("eval/episodic_return") == [(TOTAL, pytest.approx(np.mean(returns)))]


@both_scripts
def test_epsilon_is_the_share_of_random_actions(name, spy):
    script = SCRIPTS[name]
    spy.watch(script.Agent, "act", stub=first_action)
    moves = spy.watch(toys.SideGame, "step")
    args = parse(name, "--eval-episodes 30")
    script.evaluate(script.Agent(args, ACTIONS, CPU), args, epsilon=0.3)
    actions = np.array([move.action for move in moves])
    assert set(actions) == set(range(ACTIONS))
    assert np.mean(actions != 0) == pytest.approx(0.3 * (ACTIONS - 1) / ACTIONS, abs=0.08)


def test_rainbow_collects_data_without_noise_and_with_an_epsilon_of_a_hundredth(spy):
    def noise_is_on(call):
        return call.self.online.value.fc1.training

    acts = spy.watch(rainbow.Agent, "act", stub=first_action, note=noise_is_on)
    args = parse("rainbow")
    steps = rainbow.collect(rainbow.Agent(args, ACTIONS, CPU), args, 3000)
    actions = np.array([action for (_, action, _, _), _ in steps])
    assert not any(call.note for call in acts)
    assert np.mean(actions != 0) == pytest.approx(0.01 * (ACTIONS - 1) / ACTIONS, abs=0.006)


# --- The update ---


@both_scripts
def test_flags_reach_the_replay_and_the_optimiser(name, spy):
    script = SCRIPTS[name]
    updates = spy.watch(script.Agent, "update")
    batches = spy.watch(script.ReplayBuffer, "batch")
    targets = spy.watch(script, "c51_target")
    flags = "--batch-size 9 --buffer-size 26 --n-step 2 --gamma 0.5 --learning-rate 0.003"
    agent = spy.train(name, f"{THREE_UPDATES} {flags}").agent

    for update, target in zip(updates, targets, strict=True):
        batch = next(call for call in batches if call.step == update.step)
        assert batch.beta == update.beta
        assert len(batch.rows) == 9
        assert target.discounts.max() == 0.5**2
        assert set(target.returns.abs().tolist()) <= {1 - 0.5, 1, 1 + 0.5}  # rewards are 1 or -1
    assert updates[0].replay.capacity == 26
    assert agent.optimizer.param_groups[0]["lr"] == 0.003


def test_spr_moves_its_target_by_tau_after_each_update(spy):
    def weights(call):
        return flatten(call.self.online), flatten(call.self.target)

    updates = spy.watch(spr.Agent, "update", note=weights)
    spy.train("spr", f"{THREE_UPDATES} --tau 0.25 --learning-rate 0.01")
    _, old_target = updates[1].note
    online, target = updates[2].note
    assert not torch.allclose(online, old_target, atol=1e-3)
    assert torch.allclose(target, 0.75 * old_target + 0.25 * online, atol=1e-6)


@pytest.mark.parametrize(
    ("ssl", "coefficient"), [("barlow", "barlow_lambda"), ("vicreg", "covariance_weight")]
)
def test_flags_reach_sprs_loss(ssl, coefficient, spy):
    updates = spy.watch(spr.Agent, "update")
    objectives = spy.watch(spr, f"{ssl}_loss")
    flags = f"--ssl {ssl} --{coefficient} 0.125 --ssl-weight 0.5 --jumps 3 --batch-size 5"
    spy.train("spr", f"--total-timesteps {START + 1} {flags}")
    assert getattr(objectives[0], coefficient) == 0.125
    assert objectives[0].z_a.shape[:2] == (1 + 3, 5)
    losses = updates[0].result
    torch.testing.assert_close(
        losses["losses/total"], losses["losses/rl"] + 0.5 * losses["losses/ssl"]
    )


def test_the_dormant_threshold_reaches_the_diagnostics(spy):
    spy.skip_updates(spr)
    shares = spy.watch(spr, "dormant_share")
    spy.train("spr", "--dormant-threshold 0.5")
    assert {call.threshold for call in shares} == {0.5}


def test_rainbows_losses_become_priorities_and_those_weight_later_losses(spy):
    updates = spy.watch(rainbow.Agent, "update", note=lambda call: call.replay.priorities)
    losses = spy.watch(rainbow.Agent, "loss")
    rows = spy.watch(rainbow.ReplayBuffer, "add", note=lambda call: call.self.priorities)
    spy.train("rainbow", "--batch-size 8")

    for update, loss in zip(updates, losses, strict=True):
        drawn = loss.batch.rows
        weights = update.note[drawn] ** -update.beta
        weighted = (weights / weights.max() * loss.result).mean()
        torch.testing.assert_close(update.result["losses/rl"], weighted)
        priorities_after = rows[update.step].note
        torch.testing.assert_close(priorities_after[drawn], loss.result.sqrt())
    assert any(loss.batch.weights.min() < 0.9 for loss in losses)


def test_rainbow_clips_its_gradient_at_ten(spy):
    loss = rainbow.Agent.loss
    spy.monkeypatch.setattr(
        rainbow.Agent, "loss", lambda *args, **kwargs: 1000 * loss(*args, **kwargs)
    )
    agent = spy.train("rainbow", THREE_UPDATES).agent
    gradients = [parameter.grad for parameter in agent.online.parameters()]
    assert torch.nn.utils.get_total_norm(gradients) == pytest.approx(10, rel=1e-3)


@pytest.mark.parametrize("frozen", [True, False])
def test_rainbow_uses_batch_statistics_only_to_update_an_unfrozen_encoder(frozen, spy):
    passes = watch_batch_norm(spy, rainbow)
    flags = "--freeze-encoder" if frozen else ""
    agent = spy.train("rainbow", f"--encoder resnet {flags}").agent
    assert {call.self for call in passes} == {agent.online.encoder[1], agent.target.encoder[1]}
    for call in passes:
        updating = call.step is not None and len(call.input) > 1
        assert call.note == (updating and not frozen)
