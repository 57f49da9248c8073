"""Redraws the docs' figures of SPR's runs, from the files in docs/results.

python benchmark/docs_figures.py
python benchmark/docs_figures.py --pong runs/spr-barlow-Pong    # first takes in that finished run
"""

import itertools
import json
import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np
import tyro
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image, ImageSequence
from reporting.band import draw_band
from reporting.curves import read_events, smoothed
from reporting.games import RANDOM_AND_HUMAN, WHOLE_RUN

DOCS = Path(__file__).parents[1] / "docs"
SCORES = "charts/episodic_return"
LAYERS = ("encoder", "value", "advantage")
PONG_RUN = {"ssl": "barlow", "env_id": "PongNoFrameskip-v4", "total_timesteps": WHOLE_RUN}
BREAKOUT_RUN = {"env_id": "BreakoutNoFrameskip-v4"}
GIF_FRAMES = 400  # the game's first 27 seconds


def take_in(run: Path, wanted: dict[str, Any], name: str) -> None:
    """Copies a finished run's results.json and curves into docs/results."""
    if not (run / "results.json").is_file():
        sys.exit(f"error: {run} has no results.json; give a finished run's folder")
    args = json.loads((run / "results.json").read_bytes())["args"]
    if not wanted.items() <= args.items():
        sys.exit(f"error: {run} is another run; the docs show one with {wanted}")
    curves = read_events(run)
    if SCORES not in curves:
        sys.exit(f"error: {run} has no TensorBoard events with a finished game")

    lines = []  # one for each curve
    for tag, points in curves.items():
        lines.append(f' "{tag}": {json.dumps([[int(step), round(x, 4)] for step, x in points.T])}')
    folder = DOCS / "results" / name.format(**args, thousands=args["total_timesteps"] // 1000)
    folder.mkdir(exist_ok=True)
    shutil.copyfile(run / "results.json", folder / "results.json")
    (folder / "curves.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def shorten_video(source: Path, path: Path) -> None:
    with Image.open(source) as video:
        frames = itertools.islice(ImageSequence.Iterator(video), GIF_FRAMES)
        first, *rest = (frame.convert("RGB") for frame in frames)
        first.save(path, save_all=True, append_images=rest, duration=video.info["duration"], loop=0)


def tidy(ax: Axes, steps: int, **labels: Any) -> None:
    ax.set(xlabel="Agent steps", xlim=(0, 1.03 * steps), **labels)
    ax.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    ax.spines[["top", "right"]].set_visible(False)


def draw_in_band(folders: list[Path], game: str, episodes: int, path: Path) -> None:
    """Training games as the mean of so many, and each final evaluation, over SPR's spread."""
    figure = Figure((7.2, 3.3), dpi=110, layout="constrained")
    ax = figure.subplots()
    legend = draw_band(ax, game)
    legend["random play"] = ax.axhline(RANDOM_AND_HUMAN[game][0], color="0.4", ls=":", lw=1)
    longest = 0
    for i, folder in enumerate(folders):
        results = json.loads((folder / "results.json").read_bytes())
        steps = results["args"]["total_timesteps"]
        longest = max(longest, steps)
        score = np.mean(results["returns"])
        (line,) = ax.plot(*smoothed(read_events(folder)[SCORES], episodes), color=f"C{i}", lw=1.3)
        star = ax.scatter(steps, score, 130, f"C{i}", marker="*", edgecolor="black", zorder=3)
        name = f"ours, --ssl {results['args']['ssl']}: training games; {score:.1f} in evaluation"
        legend[name] = (line, star)
    tidy(ax, longest, title=f"{game}, one seed", ylabel="Score")
    ax.legend(legend.values(), legend, frameon=False, fontsize=8, loc="upper left")
    if longest < WHOLE_RUN:  # the band goes on, out of sight
        ax.set_ylim(0, 20)
    figure.savefig(path)


def draw_diagnostics(folder: Path, path: Path) -> None:
    curves = read_events(folder)
    figure = Figure((8, 2.8), dpi=110, layout="constrained")
    titles = {"srank": "Effective rank", "dormant": "Share of dormant units"}
    for ax, (name, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        for layer in LAYERS:
            ax.plot(*curves[f"diagnostics/{name}_{layer}"], "o-", markersize=4, label=layer)
        tidy(ax, WHOLE_RUN, title=title, ylim=(0, None))
    ax.legend(frameon=False, fontsize=8)
    figure.savefig(path)


def main(pong: Path | None = None, breakout: Path | None = None) -> None:
    """Redraws docs/figures/pong.png, pong_diagnostics.png and breakout.png.

    Args:
        pong: a finished run of SPR-Barlow on Pong, to replace the docs' own; its video.gif too
        breakout: a finished short run of Breakout, to stand for its --ssl and length
    """
    figures = DOCS / "figures"
    if pong:
        take_in(pong, PONG_RUN, "spr-barlow-Pong")
    if pong and (pong / "video.gif").exists():
        shorten_video(pong / "video.gif", figures / "pong.gif")
    if breakout:
        take_in(breakout, BREAKOUT_RUN, "spr-{ssl}-Breakout-{thousands}k")

    pong_folder = DOCS / "results/spr-barlow-Pong"
    breakout_folders = sorted(DOCS.glob("results/spr-*-Breakout-*"))
    draw_in_band([pong_folder], "Pong", episodes=3, path=figures / "pong.png")
    draw_in_band(breakout_folders, "Breakout", episodes=10, path=figures / "breakout.png")
    draw_diagnostics(pong_folder, figures / "pong_diagnostics.png")


if __name__ == "__main__":
    tyro.cli(main)
