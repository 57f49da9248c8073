"""Measures how many SPR runs a machine gets through: several at once, and their evaluations."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from sweeping.job import usable_cores

from timing.measure import Case, measure

RUNS = 26  # one for each game of Atari 100k
STEPS = 100_000  # of a run
EPISODES = 100  # of its evaluation
EPISODE_STEPS = 2_000  # assumed; an episode that reaches the frame cap has 27,000


class EvaluationCost(NamedTuple):
    """Seconds on one thread, for one episode."""

    start: float
    step: float


def steps_per_second(case: Case, runs: int, seconds: float) -> float:
    """Of so many runs together. Each is timed only once all have warmed up."""
    context = multiprocessing.get_context("spawn")
    threads = (max(usable_cores() // runs, 1),)
    with (
        context.Manager() as manager,
        ProcessPoolExecutor(runs, context, torch.set_num_threads, threads) as pool,
    ):
        barrier = manager.Barrier(runs)
        options: dict[str, Any] = {"profile": False, "floor": False, "ready": barrier.wait}
        timings = [pool.submit(measure, case, "graphed", seconds, **options) for _ in range(runs)]
        for timing in timings:  # a run that fails must not leave the others waiting
            timing.add_done_callback(lambda done: barrier.abort() if done.exception() else None)
    errors = [error for timing in timings if (error := timing.exception())]
    if errors:
        raise min(errors, key=lambda error: "Barrier" in repr(error))  # the cause comes first
    return sum(1 / timing.result()["seconds"] for timing in timings)


def evaluation_cost(episodes: int, frames: int) -> EvaluationCost:
    """Times SPR's evaluation on Breakout, with a policy that costs nothing and never fires."""
    import spr_ssl_atari as spr  # timing.measure has put the scripts on the path

    acted = []  # the time of each step

    def act(obs: torch.Tensor) -> torch.Tensor:
        acted.append(time.perf_counter())
        return torch.zeros(len(obs), dtype=torch.long)

    agent: Any = SimpleNamespace(act=act, actions=4, atoms=torch.zeros(1), eval=lambda: agent)
    args = spr.Args(env_id="Breakout", eval_episodes=episodes, eval_max_frames=frames)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    began = time.perf_counter()
    spr.evaluate(agent, args, epsilon=0)
    torch.set_num_threads(threads)
    step = (acted[-1] - acted[0]) / (len(acted) - 1)
    return EvaluationCost(start=(acted[0] - began) / episodes, step=step / episodes)


def hours_for_all_games(runs: int, rate: float, cost: EvaluationCost, cores: int) -> float:
    """With so many runs at once, which together take `rate` steps a second.

    A run's emulators start one after another, and then step on its share of the cores.
    """
    training = STEPS / (rate / runs)
    evaluation = EPISODES * (cost.start + EPISODE_STEPS * cost.step / max(cores // runs, 1))
    return RUNS / runs * (training + evaluation) / 3600
