"""The papers' figures of final scores, for report.py."""

from functools import partial
from typing import Any

import numpy as np
from matplotlib import ticker
from tqdm import tqdm

from reporting.canvas import COLUMN_INCHES, Canvas, colour, label, look, panels
from reporting.methods import Method
from reporting.statistics import AGGREGATES, Estimate, estimate, normalised, profile

SCORE = {"atari": "Human-normalised score", "dmc": "Max-normalised score"}


def mark(method: Method, index: int, has_bar: bool) -> dict[str, Any]:
    """A tick on an interval's bar, a dot where there is none, and a diamond if it is published."""
    if method.table:
        return {"marker": "d", "color": "black"}
    if has_bar:
        return {"marker": "|", "color": "black", "markersize": 8}
    return {"marker": "o", "color": colour(index)}


def draw_intervals(methods: list[Method], estimates: list[Estimate], to: Canvas) -> None:
    columns = 2 if to.size and to.size[0] < COLUMN_INCHES else 4
    figure, axes = panels(4, columns, (2.1, 0.2 + 0.3 * len(methods)), sharey=True)
    figure.set_figwidth(8.4 + 0.08 * max(len(method.shown) for method in methods))
    for k, ax in enumerate(axes):
        for i, (value, low, high) in enumerate(estimates):
            ax.barh(i, high[k] - low[k], 0.6, low[k], color=colour(i), alpha=0.7)
            ax.plot(value[k], i, **mark(methods[i], i, has_bar=np.isfinite(low[k])))
        ax.use_sticky_edges = False
        ax.set(title=AGGREGATES[k], ylim=(len(methods) - 0.5, -0.5))
        ax.xaxis.set_major_locator(ticker.MaxNLocator(4))
    axes[0].set_yticks(range(len(methods)), map(label, methods))
    figure.supxlabel(SCORE[methods[0].kind], fontsize="medium")
    to.save(figure, f"{methods[0].kind}_intervals")


def draw_improvements(methods: list[Method], chances: list[Estimate], to: Canvas) -> None:
    """The first method against each of the others."""
    figure, (ax,) = panels(1, 1, (4.5, 0.4 + 0.3 * len(chances)))
    for i, (value, low, high) in enumerate(chances):
        ax.barh(i, high - low, 0.6, low, color=colour(i + 1), alpha=0.7)
        ax.plot(value, i, clip_on=False, **mark(methods[i + 1], i + 1, has_bar=np.isfinite(low)))
    ax.axvline(0.5, color="grey", linestyle=":")
    ax.set_yticks(range(len(chances)), map(label, methods[1:]))
    ax.set(xlim=(0, 1), ylim=(len(chances) - 0.5, -0.5))
    figure.supxlabel(f"Probability that {label(methods[0])} does better", fontsize="medium")
    to.save(figure, f"{methods[0].kind}_improvement")


def draw_correlation(probes: list[Method], points: np.ndarray, r: float, to: Canvas) -> None:
    """Points are [encoders, (F1, score)]."""
    figure, (ax,) = panels(1, 1, (5.5, 2.8))
    dots = [ax.scatter(*point, zorder=3, **look(i)) for i, point in enumerate(points)]
    if np.isfinite(r):
        ends = np.array([points[:, 0].min(), points[:, 0].max()])
        ax.plot(ends, np.polyval(np.polyfit(points[:, 0], points[:, 1], 1), ends), ":", c="grey")
    ax.set(xlabel="Mean F1", ylabel="Mean human-normalised score", title=f"Pearson r = {r:.3f}")
    ax.xaxis.set_major_locator(ticker.MaxNLocator(5))
    to.save(figure, "probe_correlation", dict(zip(map(label, probes), dots, strict=True)))


def draw_profiles(methods: list[Method], games: list[str], to: Canvas) -> None:
    figure, (ax,) = panels(1, 1, (5.5, 3.3))
    own = [runs for method in methods if not method.table for runs in normalised(method, games)]
    most = np.percentile(np.concatenate(own), 80)  # a few games' scores are far larger
    thresholds = np.linspace(0, max(1.2 * most, 2) if methods[0].kind == "atari" else 1, 81)
    legend = {}
    for i, method in enumerate(tqdm(methods, "profiles", leave=False, delay=2)):
        if method.table:
            continue
        value, low, high = estimate(partial(profile, thresholds), normalised(method, games))
        (legend[label(method)],) = ax.plot(
            thresholds, value, markevery=(i % 10, 10), markersize=4, **look(i)
        )
        ax.fill_between(thresholds, low, high, color=colour(i), alpha=0.2, linewidth=0)
    ax.set(xlabel=SCORE[methods[0].kind], ylabel="Share of runs above it", ylim=(0, 1.02))
    to.save(figure, f"{methods[0].kind}_profiles", legend)


def draw_scores(
    methods: list[Method], games: list[str], values: list[Estimate], to: Canvas
) -> None:
    draw_intervals(methods, values, to)
    if not all(method.table for method in methods):
        draw_profiles(methods, games, to)
