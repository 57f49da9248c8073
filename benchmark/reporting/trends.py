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

from reporting.band import draw_band, needs_band, official_spread
from reporting.canvas import Canvas, colour, label, look, name_axes, panels, plain
from reporting.curves import read_events, smoothed
from reporting.methods import Method
from reporting.statistics import estimate, interquartile_mean, normalised

EVALUATIONS = "eval/episodic_return"
STEPS = {"atari": "Agent steps", "dmc": "Control steps", "pretraining": "Updates"}
LAYERS = ("encoder", "value", "advantage", "hidden")
DIAGNOSTICS = [f"{x}_{y}" for x in ("srank", "dormant") for y in LAYERS]
DIAGNOSTICS += ["agreement", "prediction_spread", "representation_std"]

EPISODES = 10  # that a training curve is averaged over
AXES = {
    "charts/episodic_return": "Training return",
    "eval/episodic_return": "Evaluation return",
    "diagnostics/agreement": "Agreement",
    "diagnostics/prediction_spread": "Spread of the predictions",
    "diagnostics/representation_std": "Spread of the features",
    **{f"diagnostics/srank_{layer}": f"Rank: {layer} layer" for layer in LAYERS},
    **{f"diagnostics/dormant_{layer}": f"Dormant: {layer} layer" for layer in LAYERS},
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
    """Runs end their episodes at different steps: average them in bins, then interpolate.

    A run is NaN before its first point, and after its last.
    """
    ends: dict = {"left": np.nan, "right": np.nan}
    grid = np.unique(np.concatenate([steps for steps, _ in curves]))
    if len(grid) <= most:
        return grid, np.array([np.interp(grid, *curve, **ends) for curve in curves])
    edges = np.linspace(0, grid[-1], most + 1)
    grid = (edges[:-1] + edges[1:]) / 2
    rows = []
    for steps, values in curves:
        counts, sums = (np.histogram(steps, edges, weights=w)[0] for w in (None, values))
        means = sums[counts > 0] / counts[counts > 0]
        rows.append(np.interp(grid, grid[counts > 0], means, **ends))
    return grid, np.array(rows)


def use_log_scale(ax: Any, axis: str, values: np.ndarray) -> None:
    """A plain logarithmic axis would hide a 0, so with one the axis is linear close to it."""
    values = values[np.isfinite(values)]
    set_scale = getattr(ax, f"set_{axis}scale")
    if values.min() > 0:
        set_scale("log")
    elif values.any():
        smallest = np.abs(values[values != 0]).min()
        set_scale("symlog", linthresh=10 ** np.floor(np.log10(smallest)), linscale=0.8)
        ax.autoscale(axis=axis)


def draw_against_band(ax: Any, methods: list[Method], game: str) -> dict[str, Any]:
    """The band, unless all runs are whole; then each method's final scores, in a column of its own.

    Whole runs stand beside the official SPR's final scores. Returns the legend.
    """
    playing = [method for method in methods if game in method.runs]
    last_step = max(method.steps for method in playing)
    legend = draw_band(ax, game, last_step) if any(map(needs_band, playing)) else {}
    official = official_spread(game) if not all(map(needs_band, playing)) else None
    finished = [i for i, method in enumerate(methods) if method.finished and game in method.runs]
    if not finished:
        return legend

    columns = ax.inset_axes((1.02, 0, min(0.04 * (len(finished) + 2), 0.3), 1), sharey=ax)
    for place, i in enumerate(finished):
        scores = methods[i].scores[game]
        side_by_side = place + np.linspace(-0.4, 0.4, len(scores) + 2)[1:-1]
        columns.plot(side_by_side, scores, linestyle="", markersize=4.5, **look(i))
    if official:
        errors = [[official.median - official.low], [official.high - official.median]]
        style = {"color": "0.4", "marker": "_", "capsize": 2, "linestyle": ""}
        legend["official SPR"] = columns.errorbar(len(finished), official.median, errors, **style)
    columns.set(xlim=(-1, len(finished) + bool(official)), xticks=[], xlabel="Final")
    columns.tick_params(left=False, labelleft=False)
    columns.spines[["top", "right", "left"]].set_visible(False)
    columns.set_facecolor("0.96")
    columns.grid(alpha=0.25)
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
    for ax, game in zip(axes, sorted(lines), strict=True):
        for i, runs_curves in lines[game].items():
            grid, values = on_one_grid(runs_curves)
            present = np.ma.masked_invalid(values)  # the runs that have reached each step
            mean = present.mean(axis=0).filled(np.nan)
            style = look(i) | {"markersize": 3.5, "markevery": math.ceil(len(grid) / 12)}
            (legend[label(methods[i])],) = ax.plot(grid, mean, linewidth=1.3, **style)
            if len(values) > 1:
                error = present.std(axis=0, ddof=1) / np.sqrt(present.count(axis=0).clip(min=1))
                error = error.filled(np.nan)
                ax.fill_between(grid, mean - error, mean + error, color=colour(i), alpha=0.15, lw=0)
        if with_band and tag.endswith("episodic_return"):
            band_legend |= draw_against_band(ax, methods, game)
        if log:
            use_log_scale(ax, "y", np.concatenate([line.get_ydata() for line in ax.lines]))
        ax.set(title=plain(game), xlim=(0, None))
        ax.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    name_axes(figure, axes, STEPS[methods[0].kind], AXES.get(tag, plain(tag)))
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
    ax.set_ylabel("IQM of normalised score")
    return ax.plot(xs, value, markersize=4, **look(index))[0]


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
