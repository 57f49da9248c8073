"""The aggregates and stratified bootstrap of Agarwal et al. (2021), for report.py.

A statistic takes one array [..., runs] for each game, and gives every game the same weight.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import stats

from reporting.games import PUBLISHED, RANDOM_AND_HUMAN, is_task
from reporting.methods import Method

AGGREGATES = ("Mean", "Median", "IQM", "Optimality gap")
FEWEST_RUNS = 10  # of a method, in all. A bootstrap of fewer gives far too narrow an interval
ATARI_100K = PUBLISHED["tables"]["spr-3"]["games"]


class Estimate(NamedTuple):
    """The bounds are NaN where there is no interval."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


def normalised(method: Method, games: list[str]) -> list[np.ndarray]:
    """Human-normalised for Atari, and out of 1000 for DMControl."""
    ends = RANDOM_AND_HUMAN if method.kind == "atari" else dict.fromkeys(games, (0, 1000))
    return [(np.sort(method.scores[g]) - ends[g][0]) / (ends[g][1] - ends[g][0]) for g in games]


def raw(method: Method, games: list[str]) -> list[np.ndarray]:
    return [np.sort(method.scores[game]) for game in games]


def can_normalise(game: str, kind: str) -> bool:
    return game in RANDOM_AND_HUMAN if kind == "atari" else is_task(game)


def interquartile_mean(*games: np.ndarray) -> np.ndarray:
    """scipy's trim_mean(0.25) of all runs, when every game has the same number of them."""
    runs = np.concatenate(games, -1)
    shares = np.concatenate([np.full(x.shape[-1], 1 / x.shape[-1] / len(games)) for x in games])
    order = runs.argsort(-1)
    cut = (len(shares) // 4) / len(shares)  # at each end
    kept = np.diff(shares[order].cumsum(-1).clip(cut, 1 - cut), prepend=cut)
    return (np.take_along_axis(runs, order, -1) * kept).sum(-1) / (1 - 2 * cut)


def aggregates(*games: np.ndarray) -> np.ndarray:
    means = [x.mean(-1) for x in games]
    gap = np.mean([(1 - x).clip(min=0).mean(-1) for x in games], 0)
    return np.stack([np.mean(means, 0), np.median(means, 0), interquartile_mean(*games), gap])


def improvement(*games: np.ndarray) -> np.ndarray:
    """The chance that a run of X beats one of Y, with ties as halves. X's games come first."""
    pairs = zip(games[: len(games) // 2], games[len(games) // 2 :], strict=True)
    chances = []
    for x, y in pairs:  # Mann and Whitney's U counts the wins from ranks, and builds no pairs
        n = x.shape[-1]
        ranks = stats.rankdata(np.concatenate([x, y], -1), axis=-1)[..., :n]
        chances.append((ranks.sum(-1) - n * (n + 1) / 2) / (n * y.shape[-1]))
    return np.mean(chances, 0)


def profile(thresholds: np.ndarray, *games: np.ndarray) -> np.ndarray:
    """The share of runs above each threshold."""
    return np.mean([np.greater.outer(x, thresholds).mean(-2).T for x in games], 0)


def has_interval(games: list[np.ndarray]) -> bool:
    return min(map(len, games)) >= 2 and sum(map(len, games)) >= FEWEST_RUNS


def estimate(statistic: Callable[..., np.ndarray], *methods: list[np.ndarray]) -> Estimate:
    """With a 95% interval from resampling each game's runs, if each method has enough of them."""
    games = [runs for method in methods for runs in method]
    value = statistic(*games)
    if not all(map(has_interval, methods)):
        return Estimate(value, value * np.nan, value * np.nan)
    interval = stats.bootstrap(
        games,
        lambda *resampled, axis: statistic(*resampled),
        confidence_level=0.95,
        n_resamples=5000,
        batch=min(1 + 2_000_000 // sum(map(len, games)), 500),  # which bounds the memory
        vectorized=True,
        method="percentile",
        rng=0,
    ).confidence_interval
    return Estimate(value, *interval)


def summarise(method: Method, games: list[str]) -> Estimate:
    """The four aggregates. A paper's per-game means do not determine its IQM or its gap."""
    if not method.table:
        return estimate(aggregates, normalised(method, games))
    whole = set(games) == set(method.table["games"] or ATARI_100K)
    value = np.array(method.printed if method.printed and whole else [None] * 4, dtype=float)
    if method.scores:
        value[:2] = aggregates(*normalised(method, games))[:2]
    return Estimate(value, value * np.nan, value * np.nan)


def above_human(method: Method, games: list[str]) -> float:
    """In how many games the mean score beats the human one."""
    return sum(runs.mean() > 1 for runs in normalised(method, games)) if method.scores else np.nan
