"""Both Atari buffers against slow and obvious versions, in a game whose frames count the steps."""

import numpy as np
import pytest
import torch
from short_runs import rainbow, spr

CPU, BETA = torch.device("cpu"), torch.tensor(0.5)
both = pytest.mark.parametrize("script", [spr, rainbow], ids=["spr", "rainbow"])


def play(script, rewards, dones, **flags):
    """Frame t is filled with t + 1, so that 0 is a blank frame."""
    replay = script.ReplayBuffer(script.Args(**flags), CPU)
    add = script.Graphed(replay.add, CPU, False)
    for t, (reward, done) in enumerate(zip(rewards, dones, strict=True)):
        add(np.full((84, 84), t + 1, np.uint8), t % 5, float(reward), bool(done))
    return replay


def stacks(script, replay, batch):
    """The numbers in the frames of o_0 and of o_n."""
    if script is spr:
        return replay.frames[batch.stacks[[0, -1]], 0, 0].tolist()
    return [(obs[..., 0, 0] * 255).round().tolist() for obs in (batch.obs, batch.next_obs)]


@both
@pytest.mark.parametrize("n", [1, 3, 10])
@pytest.mark.parametrize(("capacity", "steps"), [(64, 30), (64, 64), (37, 100), (16, 200)])
def test_nothing_crosses_a_reset_or_the_write_position(script, n, capacity, steps):
    rng = np.random.default_rng(steps + n)
    rewards, dones = rng.integers(-1, 2, steps), rng.random(steps) < 0.15
    replay = play(script, rewards, dones, buffer_size=capacity, n_step=n, gamma=0.9)

    def stack(t):
        times = range(t + 1 - script.STACK, t + 1)
        return [0 if j < 0 or dones[j:t].any() else j + 1 for j in times]

    future = max(n, 5) if script is spr else n
    times = range(max(0, steps - capacity + script.STACK - 1), steps - future)
    assert replay.priorities.nonzero()[:, 0].tolist() == sorted(t % capacity for t in times)

    batch = replay.batch(torch.tensor(times) % capacity, BETA)
    for i, (t, obs, next_obs) in enumerate(zip(times, *stacks(script, replay, batch), strict=True)):
        counted = [k for k in range(n) if not dones[t : t + k].any()]
        assert batch.returns[i] == pytest.approx(
            sum(0.9**k * rewards[t + k] for k in counted), abs=1e-5
        )
        assert batch.actions.flatten()[i] == t % 5
        assert obs == stack(t)
        if dones[t : t + n].any():
            assert batch.discounts[i] == 0
        else:
            assert batch.discounts[i] == pytest.approx(0.9**n)
            assert next_obs == stack(t + n)


@both
@pytest.mark.parametrize(
    ("n", "end", "total", "discount"),
    [
        (1, None, 1, 0.5),
        (3, None, 1 - 0.5 + 0.25, 0.125),
        (10, None, 1 - 0.5 + 0.25 + 0.5**9, 0.5**10),
        (1, 0, 1, 0),
        (3, 1, 1 - 0.5, 0),
        (3, 3, 1 - 0.5 + 0.25, 0.125),
        (10, 9, 1 - 0.5 + 0.25 + 0.5**9, 0),
    ],
)
def test_targets_on_paper(script, n, end, total, discount):
    rewards = [1, -1, 1, 0, 0, 0, 0, 0, 0, 1, 1, 1]
    replay = play(script, rewards, np.arange(12) == end, buffer_size=20, n_step=n, gamma=0.5)
    batch = replay.batch(torch.tensor([0]), BETA)
    assert (batch.returns, batch.discounts) == (total, discount)


@both
@pytest.mark.parametrize(("capacity", "steps"), [(50, 40), (37, 100)])
def test_frequencies_and_weights_follow_the_priorities(script, capacity, steps):
    replay = play(script, [0] * steps, [0] * steps, buffer_size=capacity, n_step=3)
    replay.priorities *= 0.1 + 3 * torch.rand(capacity)
    shares = replay.priorities / replay.priorities.sum()
    counts = torch.cat([replay.draw(100) for _ in range(500)]).bincount(minlength=capacity)
    assert ((counts - 50_000 * shares).abs() <= 4.5 * (50_000 * shares).sqrt()).all()
    rows = replay.draw(8)
    weights = shares[rows] ** -0.5
    assert torch.allclose(replay.batch(rows, BETA).weights, weights / weights.max(), atol=1e-4)


@both
def test_nearly_all_priority_beside_the_write_position(script):
    replay = play(script, [0] * 60, [0] * 60, buffer_size=40, n_step=5)
    valid = replay.priorities > 0
    replay.priorities *= 1e-6
    replay.priorities[[54 % 40, 23]] = 1e3
    assert valid[replay.draw(10_000)].all()


def test_rainbow_stratifies_and_gives_new_rows_the_highest_priority_so_far():
    replay = play(rainbow, [0] * 9, [0] * 9, buffer_size=40, n_step=1)
    assert replay.draw(8).tolist() == list(range(8))
    replay.prioritise(torch.tensor([2, 2, 3]), torch.tensor([0.5, 4.0, 0.25]))
    replay.prioritise(torch.tensor([2]), torch.tensor([2.0]))
    rainbow.Graphed(replay.add, CPU, False)(np.ones((84, 84), np.uint8), 0, 0.0, False)
    assert replay.priorities[:10].tolist() == [1, 1, 2, 0.25, 1, 1, 1, 1, 4, 0]


@both
def test_a_whole_run_takes_under_a_gigabyte(script):
    replay = script.ReplayBuffer(script.Args(), torch.device("meta"))
    tensors = [x for x in (*vars(replay).values(), *replay.buffers()) if torch.is_tensor(x)]
    assert replay.frames.dtype == torch.uint8 and len(replay.frames) > 100_000
    assert sum(x.nbytes for x in tensors) < 1e9
