"""Figures of what changes with the steps, or with a flag, for report.py."""

import math
import re
import sys
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import ticker
from tqdm import tqdm

from reporting.band import draw_band
from reporting.canvas import Canvas, colour, label, panels, plain
from reporting.curves import read_events, smoothed
from reporting.figures import SCORE
from reporting.methods import Method
from reporting.statistics import estimate, interquartile_mean, normalised

EVALUATIONS = "eval/episodic_return"
STEPS = {"atari": "Agent steps", "dmc": "Control steps"}
LAYERS = ("encoder", "value", "advantage", "hidden")
DIAGNOSTICS = [f"{x}_{y}" for x in ("srank", "dormant") for y in LAYERS]

EPISODES = 10  # that a training curve is averaged over
AXES = {
    "charts/episodic_return": f"Training return, {EPISODES}-episode mean",
    "eval/episodic_return": "Evaluation return",
    **{f"diagnostics/srank_{layer}": f"Rank (srank): {layer}" for layer in LAYERS},
    **{f"diagnostics/dormant_{layer}": f"Share of dormant units: {layer}" for layer in LAYERS},
}


@cache
def read_curves(folder: Path) -> dict[str, np.ndarray]:
    """The steps and values [2, points] of each return and diagnostic."""
    return read_events(folder)


def curve_of(folder: Path, tag: str) -> np.ndarray | None:
    """Those of other tags are many times as long, and so are not kept."""
    return (read_curves(folder) if tag in AXES else read_events(folder, re.escape(tag))).get(tag)


def folders_of(methods: list[Method]) -> list[Path]:
    return [file.parent for x in methods for runs in x.runs.values() for file, _ in runs]


def setting(method: Method, flag: str) -> re.Match | None:
    """Where a sweep's --grid has named the flag's value, as in spr-barlow,ssl-weight=1e-4."""
    name = re.escape(flag.strip("-").replace("_", "-"))
    return re.search(f",{name}=([^,]*)", method.name)


def check_choices(methods: list[Method], tags: list[str], against: str | None) -> None:
    folders = folders_of([method for method in methods if method.kind in STEPS])
    for tag in tags:
        if all(curve_of(folder, tag) is None for folder in folders):
            logged = {name for folder in folders[:20] for name in read_events(folder, ".*")}
            sys.exit(f"error: no agent's run has logged {tag}; they have {sorted(logged)}")
    if against and not any(setting(x, against) for x in methods if x.kind in STEPS):
        sys.exit(f"error: no agent's name has ,{against}= in it, as a sweep's --grid gives")


def on_one_grid(curves: list[np.ndarray], most: int = 25) -> tuple[np.ndarray, np.ndarray]:
    """Runs end their episodes at different steps: average them in bins, then interpolate."""
    grid = np.unique(np.concatenate([steps for steps, _ in curves]))
    if len(grid) <= most:
        return grid, np.array([np.interp(grid, *curve) for curve in curves])
    edges = np.linspace(0, grid[-1], most + 1)
    grid = (edges[:-1] + edges[1:]) / 2
    rows = []
    for steps, values in curves:
        counts, sums = (np.histogram(steps, edges, weights=w)[0] for w in (None, values))
        rows.append(np.interp(grid, grid[counts > 0], sums[counts > 0] / counts[counts > 0]))
    return grid, np.array(rows)


def use_log_scale(ax: Any, axis: str, values: np.ndarray) -> None:
    """A plain logarithmic axis would hide a 0, so with one the axis is linear close to it."""
    set_scale = getattr(ax, f"set_{axis}scale")
    if values.min() > 0:
        set_scale("log")
    elif values.any():
        smallest = np.abs(values[values != 0]).min()
        set_scale("symlog", linthresh=10 ** np.floor(np.log10(smallest)), linscale=0.8)
        ax.autoscale(axis=axis)


def draw_against_band(ax: Any, methods: list[Method], game: str) -> dict[str, Any]:
    """SPR's spread is of evaluations, so each finished run's is marked. Returns the legend."""
    legend = draw_band(ax, game, max(method.steps for method in methods if game in method.runs))
    for i, method in enumerate(methods):
        if method.finished and game in method.runs:
            scores = method.scores[game]
            style = {"color": colour(i), "edgecolor": "black", "marker": "*", "s": 110, "zorder": 3}
            legend["final evaluation"] = ax.scatter([method.steps] * len(scores), scores, **style)
    return legend


def draw_curves(
    methods: list[Method], tag: str, to: Canvas, name: str, with_band: bool, log: bool
) -> None:
    """A panel for each game that has TensorBoard events with this tag."""
    lines: dict[str, dict[int, list[np.ndarray]]] = {}
    for i, method in enumerate(methods):
        for game, runs in method.runs.items():
            for file, _ in runs:
                curve = curve_of(file.parent, tag)
                if curve is None or (tag.startswith("eval") and curve.shape[1] < 2):
                    continue  # a final score alone is no curve
                if tag == "charts/episodic_return":
                    curve = smoothed(curve, EPISODES)
                lines.setdefault(game, {}).setdefault(i, []).append(curve)
    if not lines:
        return
    size = (2.6, 2.0) if len(lines) > 3 else (4.2, 2.8)
    figure, axes = panels(len(lines), min(len(lines), 3 if len(lines) < 10 else 5), size)
    legend = {}
    band_legend: dict[str, Any] = {}
    banded = False
    binned = False
    for ax, game in zip(axes, sorted(lines), strict=True):
        for i, runs_curves in lines[game].items():
            grid, values = on_one_grid(runs_curves)
            binned |= len(grid) < len(np.unique(np.concatenate([x[0] for x in runs_curves])))
            (legend[label(methods[i])],) = ax.plot(
                grid, values.mean(0), ".-", color=colour(i), ms=3
            )
            if len(values) > 1:
                banded = True
                error = values.std(0, ddof=1) / math.sqrt(len(values))
                band = values.mean(0) - error, values.mean(0) + error
                ax.fill_between(grid, *band, color=colour(i), alpha=0.2, linewidth=0)
        if with_band and tag.endswith("episodic_return"):
            band_legend |= draw_against_band(ax, methods, game)
        if log:
            use_log_scale(ax, "y", np.concatenate([line.get_ydata() for line in ax.lines]))
        ax.set(title=plain(game), xlim=(0, None))
        ax.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    steps = STEPS[methods[0].kind]
    if binned:
        steps += ", averaged in 25 bins"
    if banded:
        steps += "; bands: one standard error"
    figure.supxlabel(steps, fontsize="medium")
    figure.supylabel(AXES.get(tag, plain(tag)), fontsize="medium")
    to.save(figure, name, legend | band_legend)


def draw_all_curves(
    methods: list[Method], to: Canvas, with_band: bool, tags: list[str], log: bool
) -> None:
    kind = methods[0].kind
    read_curves.cache_clear()
    for folder in tqdm(folders_of(methods), "reading curves", unit="run", leave=False, delay=2):
        read_curves(folder)
    curves = {"curves": "charts/episodic_return", "evaluations": EVALUATIONS}
    if kind == "dmc":
        curves = {"curves": EVALUATIONS, "training": "charts/episodic_return"}
    curves |= {name: f"diagnostics/{name}" for name in DIAGNOSTICS}
    curves |= {re.sub(r"\W", "_", tag): tag for tag in tags}
    for name, tag in tqdm(curves.items(), "drawing", unit="figure", leave=False, delay=2):
        draw_curves(methods, tag, to, f"{kind}_{name}", with_band, log and tag in tags)


def draw_iqm(ax: Any, xs: Any, points: list[Method], games: list[str], index: int) -> Any:
    """A line through each point's IQM, with its 95% interval."""
    estimates = [estimate(interquartile_mean, normalised(point, games)) for point in points]
    value, low, high = np.transpose(estimates)
    ax.fill_between(xs, low, high, color=colour(index), alpha=0.2, linewidth=0)
    ax.set_ylabel(f"IQM of {SCORE[points[0].kind].lower()}")
    return ax.plot(xs, value, "o-", color=colour(index), markersize=3)[0]


def draw_iqm_by_step(methods: list[Method], games: list[str], to: Canvas) -> None:
    """At the steps at which all of a method's runs were evaluated, if there are several."""
    figure, (ax,) = panels(1, 1, (4.5, 2.8))
    legend = {}
    for i, method in enumerate(methods):
        scores: dict[str, list[dict]] = {}  # by game and run, and then by step
        for game in games if method.runs else []:
            curves = [curve_of(file.parent, EVALUATIONS) for file, _ in method.runs[game]]
            scores[game] = [{} if curve is None else dict(curve.T) for curve in curves]
        runs = [run for group in scores.values() for run in group]
        steps = sorted(set.intersection(*map(set, runs))) if runs else []
        if len(steps) > 1:
            at = [{g: [run[step] for run in scores[g]] for g in games} for step in steps]
            points = [Method(method.name, method.kind, each) for each in at]
            legend[label(method)] = draw_iqm(ax, steps, points, games, i)
    if legend:
        ax.set(xlabel=STEPS[methods[0].kind], xlim=(0, None))
        ax.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
        to.save(figure, f"{methods[0].kind}_iqm_by_step", legend)


def draw_against(methods: list[Method], games: list[str], flag: str, to: Canvas) -> None:
    """A line for each set of methods whose names differ only in the flag's value."""
    lines: dict[str, dict[Any, Method]] = {}
    for method in methods:
        if found := setting(method, flag):
            lines.setdefault(method.name.replace(found[0], "", 1), {})[found[1]] = method
    if not lines:
        return
    values = {value for line in lines.values() for value in line}
    numeric = all(re.fullmatch(r"-?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", value) for value in values)
    place: Any = float if numeric else plain
    figure, (ax,) = panels(1, 1, (4.5, 2.8))
    legend = {}
    for i, (name, line) in enumerate(lines.items()):
        order = sorted(line, key=place)
        points = [line[value] for value in order]
        legend[plain(name)] = draw_iqm(ax, list(map(place, order)), points, games, i)
    places = np.array([float(value) for value in values if numeric])
    positive = places[places > 0]
    if positive.size and positive.max() >= 10 * positive.min():
        use_log_scale(ax, "x", places)
    ax.set_xlabel(plain(f"--{flag.strip('-')}"))
    to.save(figure, f"{methods[0].kind}_against_" + re.sub(r"\W", "_", flag.strip("-")), legend)
