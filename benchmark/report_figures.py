"""The papers' figures, as PNG and PDF files, for report.py."""

import math
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps, rc_context, ticker
from matplotlib.figure import Figure
from report_band import draw_band
from report_curves import read_events, smoothed
from report_inputs import Method
from report_statistics import AGGREGATES, Estimate, estimate, normalised, profile
from tqdm import tqdm

SCORE = {"atari": "Human-normalised score", "dmc": "Max-normalised score"}
LAYERS = ("encoder", "value", "advantage", "hidden")
DIAGNOSTICS = [f"{x}_{y}" for x in ("srank", "dormant") for y in LAYERS]

EPISODES = 10  # that a training curve is averaged over
AXES = {
    "charts/episodic_return": f"Training return, {EPISODES}-episode mean",
    "eval/episodic_return": "Evaluation return",
    **{f"diagnostics/srank_{layer}": f"Effective rank: {layer}" for layer in LAYERS},
    **{f"diagnostics/dormant_{layer}": f"Share of dormant units: {layer}" for layer in LAYERS},
}


def colour(index: int) -> Any:
    return colormaps["tab10"](index % 10)


def label(method: Method) -> str:
    return method.shown.replace("$", r"\$")  # not mathematics


def save(figure: Figure, path: Path) -> None:
    figure.savefig(path)
    figure.set_layout_engine("none")  # it is laid out now, and that is the slow part
    with rc_context({"pdf.fonttype": 42}):  # TrueType: many publishers refuse Type 3 fonts
        figure.savefig(path.with_suffix(".pdf"), metadata={"CreationDate": None})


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
    figure, axes = panels(4, 4, (2.1, 0.2 + 0.3 * len(methods)), sharey=True)
    figure.set_figwidth(8.4 + 0.08 * max(len(method.shown) for method in methods))
    for k, ax in enumerate(axes):
        for i, (value, low, high) in enumerate(estimates):
            ax.barh(i, high[k] - low[k], 0.6, low[k], color=colour(i), alpha=0.7)
            ax.plot(value[k], i, "d" if methods[i].table else "|", color="black", markersize=8)
        ax.use_sticky_edges = False
        ax.set(title=AGGREGATES[k], ylim=(len(methods) - 0.5, -0.5))
        ax.xaxis.set_major_locator(ticker.MaxNLocator(4))
    axes[0].set_yticks(range(len(methods)), map(label, methods))
    caption = SCORE[methods[0].kind]
    if any(np.isfinite(each.low).any() for each in estimates):
        caption += ", with 95% intervals"
    if any(method.table for method in methods):
        caption += "; diamonds are published values"
    figure.supxlabel(caption, fontsize="medium")
    save(figure, path)


def draw_improvements(methods: list[Method], chances: list[Estimate], path: Path) -> None:
    """The first method against each of the others."""
    figure, (ax,) = panels(1, 1, (4.5, 0.4 + 0.3 * len(chances)))
    for i, (value, low, high) in enumerate(chances):
        ax.barh(i, high - low, 0.6, low, color=colour(i + 1), alpha=0.7)
        ax.plot(value, i, "|", color="black", markersize=8, clip_on=False)
    ax.axvline(0.5, color="grey", linestyle=":")
    ax.set_yticks(range(len(chances)), map(label, methods[1:]))
    ax.set(xlim=(0, 1), ylim=(len(chances) - 0.5, -0.5), ylabel="Y")
    figure.supxlabel(f"P({label(methods[0])} > Y), with 95% intervals", fontsize="medium")
    save(figure, path)


def draw_correlation(probes: list[Method], points: np.ndarray, r: float, path: Path) -> None:
    """Points are [encoders, (F1, score)]."""
    figure, (ax,) = panels(1, 1, (5.5, 2.8))
    dots = [ax.scatter(*point, color=colour(i), zorder=3) for i, point in enumerate(points)]
    if np.isfinite(r):
        ends = np.array([points[:, 0].min(), points[:, 0].max()])
        ax.plot(ends, np.polyval(np.polyfit(points[:, 0], points[:, 1], 1), ends), ":", c="grey")
    ax.set(xlabel="Mean F1", ylabel="Mean human-normalised score", title=f"Pearson r = {r:.3f}")
    ax.xaxis.set_major_locator(ticker.MaxNLocator(5))
    figure.legend(dots, map(label, probes), loc="outside right center", frameon=False)
    save(figure, path)


def draw_profiles(methods: list[Method], games: list[str], path: Path) -> None:
    figure, (ax,) = panels(1, 1, (5.5, 3.3))
    thresholds = np.linspace(0, 2 if methods[0].kind == "atari" else 1, 81)
    lines = []
    for i, method in enumerate(tqdm(methods, "profiles", leave=False, delay=2)):
        if method.table:
            continue
        value, low, high = estimate(partial(profile, thresholds), normalised(method, games))
        lines += ax.plot(thresholds, value, color=colour(i))
        ax.fill_between(thresholds, low, high, color=colour(i), alpha=0.2, linewidth=0)
    ax.set(xlabel=SCORE[methods[0].kind], ylabel="Share of runs above it", ylim=(0, 1.02))
    ax.legend(lines, [label(method) for method in methods if not method.table], frameon=False)
    save(figure, path)


@cache
def read_curves(folder: Path) -> dict[str, np.ndarray]:
    """Each tag's steps and values, [2, points]."""
    return read_events(folder)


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


def draw_against_band(ax: Any, methods: list[Method], game: str) -> dict[str, Any]:
    """SPR's spread is of evaluations, so each finished run's is marked. Returns the legend."""
    legend = draw_band(ax, game)
    for i, method in enumerate(methods):
        if method.finished and game in method.runs:
            scores = method.scores[game]
            style = {"color": colour(i), "edgecolor": "black", "marker": "*", "s": 110, "zorder": 3}
            legend["final evaluation"] = ax.scatter([method.steps] * len(scores), scores, **style)
    return legend


def draw_curves(methods: list[Method], tag: str, path: Path, with_band: bool = False) -> None:
    """A panel for each game that has TensorBoard events with this tag."""
    lines: dict[str, dict[int, list[np.ndarray]]] = {}
    for i, method in enumerate(methods):
        for game, runs in method.runs.items():
            for file, _ in runs:
                curve = read_curves(file.parent).get(tag)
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
                error, banded = values.std(0, ddof=1) / math.sqrt(len(values)), True
                band = values.mean(0) - error, values.mean(0) + error
                ax.fill_between(grid, *band, color=colour(i), alpha=0.2, linewidth=0)
        if with_band and tag.endswith("episodic_return"):
            band_legend |= draw_against_band(ax, methods, game)
        ax.set(title=game.replace("$", r"\$"), xlim=(0, None))
        ax.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    steps = "Control steps" if methods[0].kind == "dmc" else "Agent steps"
    if binned:
        steps += ", averaged in 25 bins"
    if banded:
        steps += "; bands: one standard error"
    figure.supxlabel(steps, fontsize="medium")
    figure.supylabel(AXES.get(tag, tag), fontsize="medium")
    legend |= band_legend
    width = 0.8 + 0.075 * max(map(len, legend))  # of a column, in inches
    columns = max(int(figure.get_figwidth() / width), 1)
    figure.set_figheight(figure.get_figheight() + 0.22 * (math.ceil(len(legend) / columns) - 1))
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=columns, frameon=False)
    save(figure, path)


def draw_scores(methods: list[Method], games: list[str], values: list[Estimate], to: Path) -> None:
    kind = methods[0].kind
    draw_intervals(methods, values, to / f"{kind}_intervals.png")
    if not all(method.table for method in methods):
        draw_profiles(methods, games, to / f"{kind}_profiles.png")


def draw_all_curves(methods: list[Method], to: Path, with_band: bool) -> None:
    kind = methods[0].kind
    files = [file for method in methods for runs in method.runs.values() for file, _ in runs]
    for file in tqdm(files, "reading curves", unit="run", leave=False, delay=2):
        read_curves(file.parent)
    curves = {"curves": "charts/episodic_return", "evaluations": "eval/episodic_return"}
    if kind == "dmc":
        curves = {"curves": "eval/episodic_return", "training": "charts/episodic_return"}
    curves |= {name: f"diagnostics/{name}" for name in DIAGNOSTICS}
    for name, tag in tqdm(curves.items(), "drawing", unit="figure", leave=False, delay=2):
        draw_curves(methods, tag, to / f"{kind}_{name}.png", with_band)
    read_curves.cache_clear()
