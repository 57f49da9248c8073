"""BBF and SR-SPR: their sizes, what main does and when, evaluation's stacks, and learning."""

import inspect
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import toys
from PIL import Image
from short_runs import bbf, curve, flatten, parse, rainbow, results, signal_at, spr, train
from spies import Spy, all_differ, in_loop, transitions
from torch import nn
from toys import policy

CPU = torch.device("cpu")
ACTIONS = 6


class TinyEncoder(nn.Module):
    """In place of either encoder, with its shapes."""

    def __init__(self, width):
        super().__init__()
        self.conv = nn.Conv2d(bbf.STACK, 4 * width, kernel_size=1)

    def forward(self, obs):
        x = F.avg_pool2d(obs, kernel_size=14, stride=7)
        return bbf.renormalise(self.conv(x - 0.3).abs())


@pytest.fixture
def spy(toy_world, monkeypatch):
    monkeypatch.setattr(toys.SideGame, "action_space", gym.spaces.Discrete(ACTIONS))
    monkeypatch.setattr(bbf, "ENCODERS", dict.fromkeys(bbf.ENCODERS, TinyEncoder))
    return Spy(monkeypatch)


@pytest.mark.parametrize(("agent", "count"), [("bbf", 38_503_589), ("sr-spr", 4_566_533)])
def test_parameter_counts(agent, count):
    with torch.device("meta"):
        made = bbf.Agent(bbf.Args(agent), 6, torch.device("meta"))
    assert sum(p.numel() for p in made.parameters() if p.requires_grad) == count
    assert bbf.ReplayBuffer(made.args, torch.device("meta")).frames.nbytes < 1e9


@pytest.mark.parametrize(
    ("agent", "ssl", "expected"),
    [
        ("bbf", "byol", (2, 20_000, 32, 0.005, 0.1, 5)),
        ("bbf", "barlow", (2, 20_000, 64, 0.01, 0.2, 1e-4)),
        ("bbf", "vicreg", (2, 20_000, 64, 0.01, 0.2, 4e-3)),
        ("sr-spr", "naked", (8, 5_000, 32, 0.005, 0, 5)),
        ("sr-spr", "barlow", (8, 5_000, 64, 0.01, 0, 1.5e-3)),
        ("sr-spr", "vicreg", (8, 5_000, 64, 0.01, 0, 2e-3)),
    ],
)
def test_defaults(agent, ssl, expected):
    args = bbf.Args(agent, ssl)
    names = "replay_ratio", "reset_interval", "batch_size", "tau", "weight_decay", "ssl_weight"
    assert tuple(getattr(args, name) for name in names) == expected
    assert (args.learning_rate, args.barlow_lambda, args.covariance_weight) == (1e-4, 0.0051, 10)


@pytest.mark.parametrize(
    ("total", "resets"),
    [(50_000, [20_002, 40_003]), (120_000, [20_002, 40_003, 60_004, 80_005])],
)
def test_a_shorter_run_keeps_its_resets_and_a_longer_one_has_more(total, resets):
    assert list(bbf.reset_steps(bbf.Args(total_timesteps=total))) == resets


def test_weights_start_and_restart_as_xavier_with_a_draw_for_each_network():
    agent = bbf.Agent(parse("bbf", "--hidden 64"), ACTIONS, CPU)
    assert torch.equal(flatten(agent.online), flatten(agent.target))
    for _ in "as made", "after a reset":
        for layer in agent.online.projection, agent.target.advantage, agent.predictor:
            bound = (6 / sum(layer.weight.shape)) ** 0.5
            assert layer.weight.abs().max().item() == pytest.approx(bound, rel=0.01)
            assert not layer.bias.any()
        agent.reset()
    assert not torch.equal(agent.online.projection.weight, agent.target.projection.weight)

    norm = nn.GroupNorm(1, 4)
    bbf.shrink_and_perturb(norm, shrink=0)
    assert norm.weight.tolist() == [1] * 4


def test_replay_crops_and_prioritises_as_the_other_scripts_do():
    for method, other in ("observe", spr), ("plain_obs", spr), ("prioritise", rainbow):
        ours, theirs = (getattr(script.ReplayBuffer, method) for script in (bbf, other))
        assert inspect.getsource(ours) == inspect.getsource(theirs)
    replay = bbf.ReplayBuffer(parse("bbf"), CPU)
    frame = torch.randint(256, (84, 84), dtype=torch.uint8)
    bbf.Graphed(replay.add, CPU, False)(frame, 0, 0.0, False)
    assert np.array_equal(replay.frames[bbf.STACK - 1], np.pad(frame, bbf.PAD, mode="edge"))


# --- The loop ---


@pytest.mark.parametrize(("flags", "per_step"), [("--replay-ratio 3", 3), ("--ssl barlow", 1)])
def test_a_step_learns_resets_acts_and_stores(flags, per_step, spy):
    updates = spy.skip_updates(bbf)
    resets = spy.watch(bbf.Agent, "reset")
    spy.watch(bbf.Agent, "act")
    rows = spy.watch(bbf.ReplayBuffer, "add")
    spy.train("bbf", f"{flags} --learning-starts 10 --reset-interval 8")
    assert [call.step for call in updates] == np.repeat(range(11, 35), per_step).tolist()
    assert [call.step for call in resets] == [10, 19, 28]
    assert spy.order_at(19) == ["update"] * per_step + ["reset", "act", "add"]
    assert updates[0].replay is rows[0].self


@pytest.mark.parametrize(
    ("flags", "n_steps"),
    [
        ("--replay-ratio 1", [10, 7, 5, 4, 3, 3]),
        ("--ssl vicreg", [10, 5, 3, 3, 3, 3]),
        ("--replay-ratio 1 --n-step 12", [12] * 6),
    ],
)
def test_n_and_gamma_start_over_at_each_reset(flags, n_steps, spy):
    spy.monkeypatch.setattr(bbf, "ANNEALING_UPDATES", 4)
    batches = spy.watch(bbf.ReplayBuffer, "batch")
    spy.train("bbf", f"{flags} --learning-starts 13 --reset-interval 5 --total-timesteps 32")
    assert [int(call.n) for call in batches] == n_steps * 3  # resets at steps 13, 19 and 25
    assert [float(call.gamma) for call in batches[5::6]] == pytest.approx([0.997] * 3)
    assert [float(call.gamma) for call in batches[::6]] == pytest.approx([0.97] * 3)


def test_epsilon_falls_once_and_the_agents_action_is_played(spy):
    spy.monkeypatch.setattr(bbf, "EXPLORING_STEPS", 200)
    spy.skip_updates(bbf)
    spy.watch(toys.SideGame, "reset")
    spy.watch(toys.SideGame, "step")
    acts = spy.watch(bbf.Agent, "act", stub=lambda call: torch.zeros(len(call.obs)).long())
    rows = spy.watch(bbf.ReplayBuffer, "add")
    spy.train("bbf", "--learning-starts 201 --total-timesteps 500 --reset-interval 50")
    played = transitions(spy.calls, bbf.STACK).values()
    for act, row, (obs, *outcome) in zip(in_loop(acts), rows, played, strict=True):
        assert np.array_equal(act.obs, obs[None]) and np.array_equal(row.frame, obs[-1])
        assert [row.action, row.reward, row.done] == outcome

    others = np.array([row.action != 0 for row in rows]).reshape(5, 100).mean(axis=1)
    assert others == pytest.approx(np.array([1, 1, 0.75, 0.25, 0]) * 5 / 6, abs=0.15)
    assert others[-1] == 0
    assert [x for _, x in curve("charts/epsilon")] == pytest.approx([1, 1, 0.505, 0.005, 0])


def test_the_target_network_acts_and_is_what_a_finished_run_evaluates(spy):
    passes = spy.watch(bbf.QNetwork, "forward")
    spy.skip_updates(bbf)
    trained = spy.train("bbf").agent
    assert len(passes) > 35 and all(call.self is trained.target for call in passes)
    saved = torch.load("run/model.pt", weights_only=True)
    for name in "transition", "predictor":
        torch.testing.assert_close(saved[name], getattr(trained, name).state_dict())
    again = train("bbf").agent
    assert torch.equal(flatten(again.target), flatten(trained.target))
    assert not torch.equal(flatten(again.target), flatten(again.online))


def test_tau_moves_the_target_after_every_update(spy):
    before = spy.watch(bbf.Agent, "update", note=lambda call: flatten(call.self.target))
    agent = spy.train("bbf", "--tau 0.25 --learning-rate 0.01").agent
    expected = 0.75 * before[-1].note + 0.25 * flatten(agent.online)
    torch.testing.assert_close(flatten(agent.target), expected)


@pytest.mark.parametrize("prioritized", [False, True])
def test_priorities_and_weights_only_if_asked(prioritized, spy):
    batches = spy.watch(bbf.ReplayBuffer, "batch")
    spy.train("bbf", f"--batch-size 8 {'--prioritized' if prioritized else ''}")
    replay, last = batches[-1].self, batches[-1].result
    assert (last.weights < 1).any() == prioritized
    assert (replay.max_priority > 1) == prioritized
    assert replay.priorities[replay.next_row - 11] == replay.max_priority  # the newest drawable


def test_draws_follow_the_priorities():
    replay = bbf.ReplayBuffer(parse("bbf"), CPU)
    replay.priorities[[4, 9, 20]] = torch.tensor([1.0, 3.0, 4.0])
    counts = replay.draw(8000).bincount(minlength=len(replay.priorities))
    assert counts.tolist() == pytest.approx((1000 * replay.priorities).tolist(), rel=0.1)


@pytest.mark.parametrize(("ssl", "views"), [("byol", 2), ("barlow", 3), ("vicreg", 3)])
def test_each_observation_is_augmented_once_and_the_targets_get_no_gradient(ssl, views, spy):
    augmented = spy.watch(bbf, "augment")
    losses = spy.watch(bbf, f"{ssl}_loss")
    targets = spy.watch(
        bbf.QNetwork, "project", note=lambda call: call.self.value.bias.requires_grad
    )
    agent = spy.train("bbf", f"--ssl {ssl} --replay-ratio {views - 1} --total-timesteps 30").agent
    first, bootstrap, followed = augmented
    assert (len(first.result), len(bootstrap.result), len(followed.result)) == (2, 2, 2 * views)
    assert [call.note for call in targets if call.step == 29][:4] == [True, True, False, False]
    if ssl != "byol":
        assert torch.equal(followed.stacks[0], first.stacks)
        assert all_differ([followed.result[:2], first.result])
        assert losses[0].mask.all()
        name, value = {"barlow": ("barlow_lambda", 0.0051), "vicreg": ("covariance_weight", 10)}[
            ssl
        ]
        assert getattr(losses[0], name) == value
        first_jump, *later = losses[0].result
        assert curve("losses/ssl")[0][1] == pytest.approx(float(first_jump + sum(later) / 2))
    assert agent.transition.conv1.weight.grad.any()


@pytest.mark.slow
def test_a_run_stopped_on_either_side_of_a_reset_resumes_exactly(spy):
    flags = "--learning-starts 10 --reset-interval 13 --prioritized"  # it resets at step 15
    whole = train("bbf", flags, "whole").agent
    for step in 15, 16:
        with pytest.raises(SystemExit):
            train("bbf", flags, each_step=signal_at(step))
    resumed = train("bbf", flags).agent
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("ssl", "twin"), [("naked-prio", "naked"), ("naked-non", "byol")])
def test_variants_that_need_priorities_are_refused_without(ssl, twin):
    with pytest.raises(ValueError, match=f"--ssl {ssl} is just --ssl {twin}"):
        bbf.Args(ssl=ssl)
    assert bbf.Args(ssl=ssl, prioritized=True).ssl == ssl


# --- Evaluation, on the emulator ---


def test_evaluation_clears_the_stack_at_a_lost_life():
    args = bbf.Args(env_id="Breakout", eval_episodes=1)
    seen = []
    bbf.evaluate(policy(lambda obs: seen.append(obs) or torch.ones(1).long(), 4), args, epsilon=0)

    plain = bbf.make_eval_envs("Breakout", 1)
    _, info = plain.reset(seed=int(np.random.default_rng(args.seed).integers(2**30)))
    lives = [info["lives"][0]] * 4
    blanks = []
    for obs in seen[1:81]:
        whole, *_, info = plain.step(np.array([1]))
        lives.append(info["lives"][0])
        in_this_life = np.array(lives[-4:]) == lives[-1]
        assert np.array_equal(obs, whole * in_this_life[:, None, None])
        blanks.append(4 - in_this_life.sum())
    assert "3210" in "".join(map(str, blanks))


def test_the_video_is_one_game():
    args = bbf.Args(env_id="Breakout")
    bbf.record_video(policy(lambda obs: torch.ones(len(obs)).long(), 4), args, Path("video.gif"))
    with Image.open("video.gif") as video:
        assert video.size == (160, 210) and 50 < video.n_frames < 500


# --- Learning ---


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", ["--agent bbf --ssl byol", "--agent sr-spr --ssl barlow --learning-rate 1e-3"]
)
def test_a_delayed_reward_is_learnt_and_after_a_reset_learnt_again(flags, spy, monkeypatch):
    monkeypatch.setattr(toys.SideGame, "action_space", gym.spaces.Discrete(2))
    monkeypatch.setattr(toys, "SideGame", toys.DelayedGame)
    monkeypatch.setattr(bbf, "EXPLORING_STEPS", 50)
    monkeypatch.setitem(bbf.ENCODERS, "nature", bbf.NatureEncoder)  # Impala would take minutes
    game = toys.DelayedGame()
    first_frames = {}
    for seed in range(9):
        frame, _ = game.reset(seed=seed)
        first_frames[game.side] = np.stack([0 * frame] * 3 + [frame])
    obs = torch.as_tensor(np.stack([first_frames[0], first_frames[1]]))

    @torch.no_grad()
    def margin(agent):
        """By how much the right side's Q-value leads the wrong one's: 2 gamma, when learnt."""
        q = bbf.q_values(agent.target(obs / 255), agent.atoms)
        return min(q[0, 0] - q[0, 1], q[1, 1] - q[1, 0])

    margins = {}

    def watch(run, agent):
        if run.step in (221, 222):
            margins[run.step] = margin(agent)

    flags += " --total-timesteps 439 --learning-starts 100 --reset-interval 218 --replay-ratio 2"
    flags += " --n-step 1 --gamma 0.8 --jumps 1 --batch-size 16 --hidden 32 --tau 0.2"
    flags = f"--learning-rate 3e-3 --eval-episodes 50 {flags}"
    agent = train("bbf", flags, each_step=watch).agent
    assert margins[221] > 1  # just before the reset at step 220
    assert margins[222] < 0.5
    assert margin(agent) > 1
    assert np.mean(results()["returns"]) >= 0.9  # of 1; blind play gets 0
