"""The papers' figures, as PNG files, for report.py."""

import math
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps, ticker
from matplotlib.figure import Figure
from report_inputs import Method
from report_statistics import AGGREGATES, Estimate, estimate, normalised, profile
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

SCORE = {"atari": "Human-normalised score", "dmc": "Max-normalised score"}
LAYERS = ("encoder", "value", "advantage", "hidden")
DIAGNOSTICS = [f"{x}_{y}" for x in ("srank", "dormant") for y in LAYERS]


def colour(index: int) -> Any:
    return colormaps["tab10"](index % 10)


def label(method: Method) -> str:
    return method.name.replace("$", r"\$")  # not mathematics


def panels(count: int, columns: int, size: tuple[float, float], **shared: Any) -> tuple[Any, Any]:
    rows = math.ceil(count / columns)
    figure = Figure((size[0] * columns + 1, size[1] * rows + 0.7), dpi=110, layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False, **shared).flatten()
    for i, ax in enumerate(axes):
        ax.set_visible(i < count)
        ax.spines[["top", "right"]].set_visible(False)
        ax.grid(alpha=0.25)
    return figure, axes[:count]


def draw_intervals(methods: list[Method], estimates: list[Estimate], path: Path) -> None:
    figure, axes = panels(4, 4, (2.6, 0.4 + 0.35 * len(methods)), sharey=True)
    for k, ax in enumerate(axes):
        for i, (value, low, high) in enumerate(estimates):
            ax.barh(i, high[k] - low[k], 0.6, low[k], color=colour(i), alpha=0.7)
            ax.plot(value[k], i, "d" if methods[i].table else "|", color="black", markersize=8)
        ax.use_sticky_edges = False
        ax.set(title=AGGREGATES[k], ylim=(len(methods) - 0.5, -0.5))
        ax.xaxis.set_major_locator(ticker.MaxNLocator(4))
    axes[0].set_yticks(range(len(methods)), map(label, methods))
    figure.supxlabel(f"{SCORE[methods[0].kind]}, with 95% intervals", fontsize="medium")
    figure.savefig(path)


def draw_profiles(methods: list[Method], games: list[str], path: Path) -> None:
    figure, (ax,) = panels(1, 1, (5.5, 3.3))
    thresholds = np.linspace(0, 2 if methods[0].kind == "atari" else 1, 81)
    for i, method in enumerate(methods):
        value, low, high = estimate(partial(profile, thresholds), normalised(method, games))
        ax.plot(thresholds, value, color=colour(i), label=label(method))
        ax.fill_between(thresholds, low, high, color=colour(i), alpha=0.2, linewidth=0)
    ax.set(xlabel=SCORE[methods[0].kind], ylabel="Share of runs above it", ylim=(0, 1.02))
    ax.legend(frameon=False)
    figure.savefig(path)


@cache
def read_curves(folder: Path) -> dict[str, np.ndarray]:
    """Each tag's steps and values, [2, points]."""
    events = EventAccumulator(str(folder), {"scalars": 0}).Reload()
    tags = [tag for tag in events.Tags()["scalars"] if "return" in tag or "diagnostics" in tag]
    return {tag: np.array([(e.step, e.value) for e in events.Scalars(tag)]).T for tag in tags}


def on_one_grid(curves: list[np.ndarray], most: int = 25) -> tuple[np.ndarray, np.ndarray]:
    """Runs end their episodes at different steps: average them in bins, then interpolate."""
    grid = np.unique(np.concatenate([steps for steps, _ in curves]))
    if len(grid) <= most:
        return grid, np.array([np.interp(grid, *curve) for curve in curves])
    edges = np.linspace(0, grid[-1], most + 1)
    grid, rows = (edges[:-1] + edges[1:]) / 2, []
    for steps, values in curves:
        counts, sums = (np.histogram(steps, edges, weights=w)[0] for w in (None, values))
        rows.append(np.interp(grid, grid[counts > 0], sums[counts > 0] / counts[counts > 0]))
    return grid, np.array(rows)


def draw_curves(methods: list[Method], tag: str, path: Path) -> None:
    """A panel for each game that has TensorBoard events with this tag."""
    lines: dict[str, dict[int, list[np.ndarray]]] = {}
    for i, method in enumerate(methods):
        for game, runs in method.runs.items():
            for file, _ in runs:
                if tag in (curves := read_curves(file.parent)):
                    lines.setdefault(game, {}).setdefault(i, []).append(curves[tag])
    if not lines:
        return
    size = (2.6, 2.0) if len(lines) > 3 else (4.2, 2.8)
    figure, axes = panels(len(lines), min(len(lines), 3 if len(lines) < 10 else 5), size)
    legend, banded = {}, False
    for ax, game in zip(axes, sorted(lines), strict=True):
        for i, runs_curves in lines[game].items():
            grid, values = on_one_grid(runs_curves)
            (legend[label(methods[i])],) = ax.plot(
                grid, values.mean(0), ".-", color=colour(i), ms=3
            )
            if len(values) > 1:
                error, banded = values.std(0, ddof=1) / math.sqrt(len(values)), True
                band = values.mean(0) - error, values.mean(0) + error
                ax.fill_between(grid, *band, color=colour(i), alpha=0.2, linewidth=0)
        ax.set(title=game, xlim=(0, None))
        ax.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    steps = "Control steps" if methods[0].kind == "dmc" else "Agent steps"
    figure.supxlabel(steps + " (bands: one standard error)" * banded, fontsize="medium")
    figure.supylabel(tag, fontsize="medium")
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path)


def draw_all(methods: list[Method], games: list[str], estimates: list[Estimate], to: Path) -> None:
    kind = methods[0].kind
    if games:
        draw_intervals(methods, estimates, to / f"{kind}_intervals.png")
        if with_runs := [method for method in methods if not method.table]:
            draw_profiles(with_runs, games, to / f"{kind}_profiles.png")
    returns = "eval/episodic_return" if kind == "dmc" else "charts/episodic_return"
    draw_curves(methods, returns, to / f"{kind}_curves.png")
    for name in DIAGNOSTICS:
        draw_curves(methods, f"diagnostics/{name}", to / f"{kind}_{name}.png")
