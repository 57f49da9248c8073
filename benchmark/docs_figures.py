"""Redraws the README's summary and the Pong run's curves, from the files in docs/results.

python benchmark/docs_figures.py
python benchmark/docs_figures.py --pong runs/spr-barlow-Pong    # first takes in that run's curves
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import tyro
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from report_curves import read_events

DOCS = Path(__file__).parents[1] / "docs"
SCORES = "charts/episodic_return"
LAYERS = ("encoder", "value", "advantage")
PONG_RUN = {"ssl": "barlow", "env_id": "PongNoFrameskip-v4", "seed": 1}
PAPER_PONG = -6.7  # SPR-Barlow in Table 3 of Cagatan and Akgun (2024)
OFFICIAL_PONG = (-17.4, -9.0, 17.3)  # 5%, median and 95% of official SPR's 100 published runs


class Panel(NamedTuple):
    title: str
    random: float
    ours: list[float]
    paper: float
    digits: int = 0
    bottom: float = 0


def curves_of(run: Path) -> dict[str, Any]:
    """An unfinished run's curves, as far as its checkpoint."""
    if not (run / "checkpoint.pt").is_file():
        raise SystemExit(f"error: {run} has no checkpoint.pt; give an unfinished run's folder")
    saved = torch.load(run / "checkpoint.pt", map_location="cpu", weights_only=True)
    if not PONG_RUN.items() <= saved["args"].items():
        raise SystemExit(f"error: {run} is another run; the docs show the one with {PONG_RUN}")

    curves = {
        "partial": True,
        "step": saved["step"],
        "seconds": round(saved["seconds"]),
        "args": saved["args"],
    }
    for tag, points in read_events(run).items():
        curves[tag] = [[int(step), round(x, 4)] for step, x in points.T if step <= saved["step"]]
    if not curves.get(SCORES):
        raise SystemExit(f"error: {run} has not finished a game yet; let it run for longer")
    return curves


def draw_pong(curves: dict[str, Any], path: Path) -> None:
    total = curves["args"]["total_timesteps"]
    figure = Figure((11, 3.3), dpi=110, layout="constrained")
    figure.suptitle(f"SPR-Barlow on Pong, seed 1: partial, {curves['step']:,} of {total:,} steps")
    score, rank, dormant = figure.subplots(1, 3)

    low, median, high = OFFICIAL_PONG
    score.axhspan(low, high, color="0.92", label="official SPR, final: 5% to 95%")
    score.axhline(median, color="0.45", linewidth=1, label="its median")
    score.axhline(PAPER_PONG, color="C3", ls="--", lw=1, label="the paper's SPR-Barlow, final")
    score.plot(*np.transpose(curves[SCORES]), ".-", lw=1, ms=4, label="our training games")
    for layer in LAYERS:
        for ax, name in (rank, "srank"), (dormant, "dormant"):
            points = np.reshape(curves.get(f"diagnostics/{name}_{layer}", []), (-1, 2))
            ax.plot(*points.T, "o-", markersize=4, label=layer)

    score.set(title="Score", ylim=(-22, 22))
    rank.set(title="Effective rank", ylim=(0, 1.1 * rank.get_ylim()[1]))
    dormant.set(title="Share of dormant units", ylim=(0, 1))
    for ax in figure.axes:
        ax.set(xlabel="Agent steps", xlim=(0, total))
        ax.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
        ax.spines[["top", "right"]].set_visible(False)
        ax.legend(frameon=False, fontsize=8, loc="upper right")
    figure.savefig(path)


def summary_panels(curves: dict[str, Any], results: Path) -> list[Panel]:
    """Random play's scores and the papers' are those that docs/results.md gives."""

    def score(file: str) -> float:
        return np.mean(json.loads((results / file).read_bytes())["returns"])

    share = curves["step"] / curves["args"]["total_timesteps"]
    pong_title = f"SPR-Barlow, Pong\npartial: {share:.0%} of a run"
    pong = np.mean([value for _, value in curves[SCORES][-3:]])
    freeway = score("der-Freeway/results.json")
    pacman = [score("der-MsPacman/results-epyc.json"), score("der-MsPacman/results.json")]
    short_pacman = score("spr-barlow-MsPacman/results.json")
    cartpole = score("sac-cartpole/results.json")
    return [
        Panel(pong_title, -20.7, [pong], PAPER_PONG, digits=1, bottom=-21),
        Panel("Rainbow (der), Freeway\nwhole run", 0, [freeway], 27.8, digits=1),
        Panel("Rainbow (der), MsPacman\nwhole runs, on two CPUs", 252, pacman, 1015),
        Panel("SPR-Barlow, MsPacman\n12% of a run", 252, [short_pacman], 1388.2),
        Panel("SAC, cartpole-swingup\na small agent", 123, [cartpole], 826),
    ]


def draw_panel(ax: Axes, panel: Panel) -> None:
    values = [panel.random, *panel.ours, panel.paper]
    names = ["Random", *["Ours"] * len(panel.ours), "Paper"]
    colours = ["0.8", *["C0"] * len(panel.ours), "0.45"]
    heights = np.subtract(values, panel.bottom)
    bars = ax.bar(range(len(values)), heights, color=colours, tick_label=names)
    ax.bar_label(bars, [f"{x:.{panel.digits}f}".replace("-", "\N{MINUS SIGN}") for x in values])
    ax.set_title(panel.title, fontsize=10)
    ax.set(yticks=[], ylim=(0, 1.13 * heights.max()))
    ax.tick_params(labelsize=9)
    ax.spines[["top", "left", "right"]].set_visible(False)


def draw_summary(panels: list[Panel], path: Path) -> None:
    figure = Figure((11.5, 2.9), dpi=110, layout="constrained")
    axes = figure.subplots(1, len(panels), width_ratios=[2 + len(panel.ours) for panel in panels])
    for ax, panel in zip(axes, panels, strict=True):
        draw_panel(ax, panel)
    figure.supxlabel(
        "Scores from one seed. The papers' are means of whole, full-size runs."
        " Pong's bars start at \N{MINUS SIGN}21, the lowest score.",
        fontsize=9,
    )
    figure.savefig(path)


def main(pong: Path | None = None) -> None:
    """Redraws docs/figures/summary.png and pong.png.

    Args:
        pong: the folder of the unfinished Pong run, whose curves replace those in docs/results
    """
    file = DOCS / "results/spr-barlow-Pong/curves.json"
    if pong:
        entries = [f' "{key}": {json.dumps(value)}' for key, value in curves_of(pong).items()]
        file.write_text("{\n" + ",\n".join(entries) + "\n}\n")  # a line for each curve
    curves = json.loads(file.read_bytes())
    draw_pong(curves, DOCS / "figures/pong.png")
    draw_summary(summary_panels(curves, DOCS / "results"), DOCS / "figures/summary.png")


if __name__ == "__main__":
    tyro.cli(main)
