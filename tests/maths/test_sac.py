"""sac_spr_dmc.py's replay, step counting and augmentation."""

import collections
from unittest import mock

import numpy as np
import pytest
import torch
import toys
from short_runs import curve, parse, sac, train

CPU = torch.device("cpu")


@pytest.mark.parametrize("steps", [1, 4])
@pytest.mark.parametrize(("capacity", "rows"), [(100, 40), (23, 23), (23, 60), (14, 61)])
def test_no_sequence_crosses_an_episode_or_the_write_position(steps, capacity, rows, toy_world):
    replay = sac.ReplayBuffer(parse("sac", f"--buffer-size {capacity}"), 1, CPU)
    add = sac.Graphed(replay.add, CPU, False)
    for t in range(rows):  # episodes of 8 steps and 9 frames
        add(np.full((3, 19, 19), t, np.uint8), [float(t)], -float(t), t % 9)

    def stack(t):
        return tuple(max(j, t - t % 9) for j in (t - 2, t - 1, t))

    starts = [
        t for t in range(rows - steps) if t % 9 + steps <= 8 and stack(t)[0] >= rows - capacity
    ]
    batch = replay.sample(400 * len(starts), steps)
    frames = replay.frames[:, 0, 0, 0][batch.stacks].transpose(0, 1)
    counts = collections.Counter(tuple(map(tuple, x)) for x in frames.tolist())
    assert set(counts) == {tuple(stack(t + k) for k in range(steps + 1)) for t in starts}
    assert all(300 < count < 500 for count in counts.values())
    assert torch.equal(batch.actions[..., 0], frames[:, 1:, -1].T.float())
    assert torch.equal(batch.rewards, -batch.actions[..., 0])


@pytest.mark.parametrize("repeat", [1, 2, 3, 8])
def test_exactly_the_control_steps_asked_for(repeat, toy_world, monkeypatch):
    envs, rows, turns = [toys.ColourTask(1000), toys.ColourTask()], [], []
    monkeypatch.setattr(sac, "load_task", mock.Mock(side_effect=envs))
    monkeypatch.setattr(
        sac.Agent, "update", lambda _, __, actors_turn, t: turns.append((actors_turn, int(t))) or {}
    )
    monkeypatch.setattr(
        sac.ReplayBuffer, "add", lambda _, *row: rows.append([x.clone() for x in row])
    )
    train("sac", f"--action-repeat {repeat} --total-timesteps 1100 --eval-every 500")

    assert envs[0].control_steps == 1100
    assert [step for step, _ in curve("eval/episodic_return")] == [500, 1000, 1100]
    decisions = [*range(0, 1000, repeat), *range(1000, 1100, repeat)]
    assert turns == [(i % 2 == 0, t) for i, t in enumerate(decisions)][15:]

    # The episode's true final frame is stored, and the reset's frame after it.
    last = len(range(0, 1000, repeat))
    assert [(int(frame[2, 0, 0]), int(age)) for frame, _, _, age in rows[last : last + 2]] == [
        (1000 % 256, last),
        (0, 0),
    ]
    ((step, score),) = curve("charts/episodic_return")
    assert step == 1000 and score == pytest.approx(
        sum(float(row[2]) for row in rows[: last + 1]), abs=0.01
    )


def test_crop_offsets_and_intensity(toy_world):
    replay = sac.ReplayBuffer(sac.Args(buffer_size=20), 1, CPU)
    replay.frames[:, 0], replay.frames[:, 1] = torch.arange(100)[:, None], torch.arange(100)
    replay.frames[:, 2] = 255
    stacks = torch.zeros(300, 3, dtype=torch.long)
    for view, offsets, most in (sac.random_crop, 16, 1), (sac.crop_and_scale, 17, 1.1):
        corner = view(replay, stacks)[:, :, 0, 0]
        shifts = (255 * corner[:, :2] / corner[:, 2:3]).round()
        assert all(column.unique().tolist() == list(range(offsets)) for column in shifts.T)
        assert torch.equal(corner[:, :3], corner[:, 6:])
        assert (corner[:, 2].min(), corner[:, 2].max()) == pytest.approx((2 - most, most))


def test_initialisation_and_virtual_actions(toy_world):
    agent = sac.Agent(parse("sac"), 2, CPU).requires_grad_(False)
    for weight, gain in (agent.encoder.convs[1].weight[..., 1, 1], 2), (agent.q1[2].weight, 1):
        torch.testing.assert_close(weight @ weight.T, gain * torch.eye(len(weight)))
    assert not agent.encoder.convs[1].weight[..., 0].any() and not agent.actor.fc.bias.any()
    assert torch.equal(agent.target_q2[0].weight, agent.q2[0].weight)
    assert not torch.equal(agent.target_projector[0].weight, agent.projector[0].weight)
    actions = sac.virtual_actions(torch.zeros(6, 50, 2), 10)
    assert actions.shape == (6, 10, 50, 2)
    assert (actions.min(), actions.max()) == pytest.approx((-1, 1), abs=0.01)
    assert sac.cycle_weight(torch.tensor(70_000)) == 1


@pytest.mark.parametrize("task", sac.TASKS)
def test_a_whole_run_fits_in_1_6_gigabytes(task, toy_world):
    args = sac.Args(env_id=task)
    replay = sac.ReplayBuffer(args, 6, torch.device("meta"))
    assert replay.capacity >= 100_000 // args.action_repeat + 100
    assert sum(x.nbytes for x in replay.buffers()) < 1.6e9
