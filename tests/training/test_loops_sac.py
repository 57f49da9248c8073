"""What sac_spr_dmc.py's main hands to the agent, the replay and the task."""

from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import toys
from short_runs import curve, results, sac
from spies import Spy, all_differ, in_loop, outside_loop

# A short run has 60 control steps, in episodes of 20, and repeats each action twice.
REPEAT = 2
START = 30  # the control step of the first update
TOTAL = 60
ONLY_FINAL_EVALUATION = "--eval-every 1000"
ONE_UPDATE = f"--total-timesteps {START + REPEAT}"


@pytest.fixture
def spy(toy_world, monkeypatch):
    monkeypatch.setattr(sac, "load_task", lambda env_id: toys.StaticTask())
    return Spy(monkeypatch)


def watch_task(spy):
    spy.watch(toys.StaticTask, "reset")
    spy.watch(toys.StaticTask, "render")
    return spy.watch(toys.StaticTask, "step")


def agent_steps(calls, env):
    """For each frame of one task: the stack that it completes, and the moves that led to it."""
    rebuilt = []
    for call in calls:
        if call.self is not env:
            continue
        if call.function == "reset":
            frames = []
            moves = []
        elif call.function == "step":
            moves.append(call)
        elif call.function == "render":
            frames.append(call.result.transpose(2, 0, 1))
            padded = [frames[0]] * sac.STACK + frames
            stack = np.concatenate(padded[-sac.STACK :])
            rebuilt.append(SimpleNamespace(stack=stack, moves=moves, age=len(frames) - 1))
            moves = []
    return rebuilt


def unscaled(move):
    """The toy task takes actions in [1, 3]; the agent's are in [-1, 1]."""
    return move.action.item() - 2


def test_play_is_uniform_until_learning_starts(spy):
    spy.skip_updates(sac)
    acts = spy.watch(sac.Agent, "act")
    moves = spy.watch(toys.StaticTask, "step")
    flags = "--action-repeat 1 --learning-starts 400 --total-timesteps 402"
    spy.train("sac", f"{flags} {ONLY_FINAL_EVALUATION}")
    assert [call.step for call in in_loop(acts)] == [400, 401]
    counts, _ = np.histogram([unscaled(move) for move in moves[:400]], bins=4, range=(-1, 1))
    assert counts.sum() == 400
    assert counts == pytest.approx(100, abs=35)


def test_an_agent_step_acts_then_learns_from_the_replay_that_it_adds_to(spy):
    spy.watch(sac.Agent, "act")
    updates = spy.skip_updates(sac)
    rows = spy.watch(sac.ReplayBuffer, "add")
    spy.train("sac")
    assert spy.order_at(START) == ["act", "update"]
    assert spy.order_at(START + 1) == ["add"]
    assert updates[0].replay is rows[0].self


def test_the_agent_sees_the_current_stack_and_its_action_is_repeated(spy):
    spy.skip_updates(sac)
    moves = watch_task(spy)
    acts = spy.watch(sac.Agent, "act")
    spy.train("sac", ONLY_FINAL_EVALUATION)

    for env, calls in (moves[0].self, in_loop(acts)), (moves[-1].self, outside_loop(acts)):
        steps = agent_steps(spy.calls, env)
        pairs = [(before, after) for before, after in pairwise(steps) if after.moves]
        assert calls
        for call, (before, after) in zip(calls, pairs[-len(calls) :], strict=True):
            assert np.array_equal(call.obs, before.stack)
            played = [unscaled(move) for move in after.moves]
            assert played == pytest.approx([call.result.item()] * REPEAT, abs=1e-6)


def test_the_replay_gets_what_was_played_in_training(spy):
    spy.skip_updates(sac)
    moves = watch_task(spy)
    rows = spy.watch(sac.ReplayBuffer, "add")
    spy.train("sac", "--eval-every 15")
    for row, step in zip(rows, agent_steps(spy.calls, moves[0].self), strict=True):
        assert np.array_equal(row.frame, step.stack[-3:])
        assert row.age == step.age
        reward = sum(move.result.reward for move in step.moves)
        assert row.reward.item() == pytest.approx(reward, abs=1e-6)
        if step.moves:
            assert row.action.item() == pytest.approx(unscaled(step.moves[0]), abs=1e-6)


def test_training_samples_its_actions_and_evaluation_takes_the_mean(spy):
    spy.skip_updates(sac)
    acts = spy.watch(sac.Agent, "act")
    policies = spy.watch(sac.Actor, "forward")
    samples = spy.watch(sac, "sample_action")
    moves = spy.watch(toys.StaticTask, "step")
    spy.train("sac", ONLY_FINAL_EVALUATION)

    assert [call.step for call in samples] == list(range(START, TOTAL, REPEAT))
    for sample in samples:
        action, _ = sample.result
        assert unscaled(moves[sample.step]) == pytest.approx(action.item(), abs=1e-6)
    means = [call.result[0].tanh().item() for call in outside_loop(policies)]
    assert means
    assert [call.result.item() for call in outside_loop(acts)] == means


def test_the_agent_acts_on_the_centre_crop(spy):
    spy.skip_updates(sac)
    acts = spy.watch(sac.Agent, "act")
    passes = spy.watch(sac.PixelEncoder, "features")
    spy.train("sac", "--image-size 42")
    assert acts[0].obs.shape == (9, 50, 50)
    for act, seen in zip(acts, passes, strict=True):
        assert torch.allclose(seen.x[0], act.obs[:, 4:46, 4:46] / 255)


def test_every_episode_has_its_own_seed_and_every_evaluation_the_same_ones(spy):
    def generator_state(call):
        return call.self.task.random.get_state()[1]

    spy.skip_updates(sac)
    resets = spy.watch(toys.StaticTask, "reset", note=generator_state)
    moves = spy.watch(toys.StaticTask, "step")
    weights = []
    starts = []
    for seed in 7, 8:
        resets.clear()
        moves.clear()
        weights.append(spy.train("sac", f"--seed {seed}", folder=f"run{seed}").initial)
        training = [call.note for call in resets if call.self is moves[0].self]
        evaluation = [call.note for call in resets if call.self is not moves[0].self]
        midway, final = evaluation[-4:-2], evaluation[-2:]
        assert len(training) >= 3
        assert np.array_equal(midway, final)
        starts += training + final
    assert all_differ(starts)
    assert all_differ(weights)


def test_the_results_are_the_final_evaluations_returns(spy):
    spy.skip_updates(sac)
    moves = spy.watch(toys.StaticTask, "step")
    spy.train("sac", "--eval-episodes 3")
    rewards = [move.result.reward for move in outside_loop(moves)]
    returns = np.reshape(rewards, (3, 20)).sum(axis=1)
    assert results()["returns"] == pytest.approx(returns, abs=1e-5)
    assert curve("eval/episodic_return")[-1] == (TOTAL, pytest.approx(returns.mean(), abs=1e-5))


def test_flags_reach_the_replay_and_the_optimisers(spy):
    batches = spy.watch(sac.ReplayBuffer, "sample")
    virtual = spy.watch(sac, "virtual_actions")
    sizes = "--batch-size 7 --ssl-batch-size 5 --jumps 3 --virtual-trajectories 4 --buffer-size 17"
    run = spy.train("sac", f"{ONE_UPDATE} --ssl playvirtual {sizes} --learning-rate 0.004")
    assert [(call.batch_size, call.steps) for call in batches] == [(7, 1), (5, 3)]
    assert batches[0].self.capacity == 17
    assert virtual[0].result.shape == (3, 4, 5, 1)
    rates = [[group["lr"] for group in adam.param_groups] for adam in sac.optimizers_of(run.agent)]
    assert rates == [[0.004], [0.004, 0.002], [0.004], [1e-4]]


def test_flags_reach_the_networks(spy):
    spy.skip_updates(sac)
    flags = "--filters 5 --hidden-width 11 --model-width 12 --projector-width 13"
    agent = spy.train("sac", f"--ssl playvirtual {flags}").agent
    assert {conv.out_channels for conv in agent.encoder.convs} == {5}
    assert {net[0].out_features for net in (agent.actor.trunk, agent.q1, agent.q2)} == {11}
    assert {net.fc.out_features for net in (agent.forward_model, agent.backward_model)} == {12}
    assert {net[0].out_features for net in (agent.projector, agent.predictor)} == {13}


def test_with_gamma_zero_the_critics_target_is_the_reward(spy):
    def values(call):
        agent = call.self
        return sac.twin_q(agent.q1, agent.q2, agent.encoder(call.obs), call.batch.actions[0])

    losses = spy.watch(sac.Agent, "critic_loss", note=values)
    spy.train("sac", f"{ONE_UPDATE} --gamma 0")
    (loss,) = losses
    errors = loss.note - loss.batch.rewards[0][:, None]
    assert loss.result.item() == pytest.approx(errors.square().mean(dim=0).sum().item())


@pytest.mark.parametrize(
    ("ssl", "coefficient"), [("barlow", "barlow_lambda"), ("vicreg", "covariance_weight")]
)
def test_flags_reach_the_self_supervised_loss(ssl, coefficient, spy):
    objectives = spy.watch(sac, f"{ssl}_loss")
    spy.train("sac", f"{ONE_UPDATE} --ssl {ssl} --{coefficient} 0.125")
    assert {getattr(call, coefficient) for call in objectives} == {0.125}
