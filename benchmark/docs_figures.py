"""Takes finished runs into docs/results, and redraws the manual's figures from the files there.

python benchmark/docs_figures.py
python benchmark/docs_figures.py --pong runs/spr-barlow-Pong    # first takes in that finished run

It also prints the rows of the manual's tables of short Breakout runs, and of SAC's runs.
"""

import io
import itertools
import json
import shutil
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import tyro
from PIL import Image, ImageSequence

try:
    import report
    from matplotlib import ticker
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from reporting.band import draw_band
    from reporting.curves import read_events, smoothed
    from reporting.games import RANDOM_AND_HUMAN, WHOLE_RUN
except ModuleNotFoundError as missing:
    sys.exit(f'error: {missing}; pip install -e ".[benchmark]"')

DOCS = Path(__file__).parents[1] / "docs"
SCORES = "charts/episodic_return"
LAYERS = ("encoder", "value", "advantage")
PONG_RUN = {"ssl": "barlow", "env_id": "PongNoFrameskip-v4", "total_timesteps": WHOLE_RUN}
BREAKOUT_RUN = {"env_id": "BreakoutNoFrameskip-v4"}
CARTPOLE_RUN = {  # the reduced agent of docs/results.md
    "env_id": "cartpole-swingup",
    "image_size": 42,
    "filters": 16,
    "hidden_width": 256,
    "model_width": 128,
    "batch_size": 128,
    "ssl_batch_size": 32,
    "jumps": 3,
}
GIF_FRAMES = 400  # the episode's first 27 seconds


def folder_for(args: dict[str, Any]) -> Path:
    """Seed 1 of the short Breakout runs chose the weights, so it is kept apart from the others."""
    game = args["env_id"].removesuffix("NoFrameskip-v4")
    ssl = args["ssl"]
    if game == "Pong":
        return Path("spr-barlow-Pong")
    if game != "Breakout":
        return Path("sac-cartpole", f"{ssl}-seed{args['seed']}")
    if args["total_timesteps"] != 10_000:
        return Path(f"spr-{ssl}-Breakout-{args['total_timesteps'] // 1000}k")
    if args["seed"] == 1:
        return Path("breakout-weights", f"{ssl}-{args['ssl_weight']:g}")
    return Path("breakout-seeds", f"{ssl}-seed{args['seed']}")


def take_in(run: Path, wanted: dict[str, Any]) -> None:
    """Copies a finished run's results.json and curves into docs/results."""
    if not (run / "results.json").is_file():
        sys.exit(f"error: {run} has no results.json; give a finished run's folder")
    args = json.loads((run / "results.json").read_bytes())["args"]
    if not wanted.items() <= args.items():
        sys.exit(f"error: {run} is another run; the docs show one with {wanted}")
    curves = read_events(run)
    if SCORES not in curves:
        sys.exit(f"error: {run} has no TensorBoard events with a finished episode")

    lines = []  # one for each curve
    for tag, points in curves.items():
        rounded = [[int(step), float(f"{value:.5g}")] for step, value in points.T]
        lines.append(f' "{tag}": {json.dumps(rounded)}')
    folder = DOCS / "results" / folder_for(args)
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(run / "results.json", folder / "results.json")
    (folder / "curves.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def score_of(results: dict[str, Any]) -> str:
    """The evaluation's mean, and its standard error over the episodes."""
    returns = np.array(results["returns"])
    return f"{returns.mean():.1f} ± {returns.std(ddof=1) / len(returns) ** 0.5:.1f}"


def cartpole_row(folder: Path) -> str:
    results = json.loads((folder / "results.json").read_bytes())
    return f"| `{results['args']['ssl']}` | {score_of(results)} |"


def table_row(folder: Path) -> str:
    """A Breakout run's loss, weight, seed, score, capped episodes, gradient ratio and rank."""
    results = json.loads((folder / "results.json").read_bytes())
    args = results["args"]
    curves = read_events(folder)
    ratio = "-"
    if "gradients/ssl" in curves:
        steps, rl = curves["gradients/rl"]
        _, ssl = curves["gradients/ssl"]
        late = steps >= args["total_timesteps"] / 2
        ratio = f"{ssl[late].mean() / rl[late].mean():.2f}"
    rank = curves["diagnostics/srank_value"][1, -1]
    cells = [f"`{args['ssl']}`", f"{args['ssl_weight']:g}", args["seed"], score_of(results)]
    cells += [results["capped_episodes"], ratio, f"{rank:.0f}"]
    return f"| {' | '.join(map(str, cells))} |"


def draw_by_report(folder: Path, figure: str, path: Path, *flags: str) -> None:
    """Keeps one of the report's figures of the runs in a folder."""
    with tempfile.TemporaryDirectory() as figures, redirect_stdout(io.StringIO()):
        report.main([str(folder), "--figures", figures, *flags])
        shutil.copyfile(f"{figures}/{figure}.png", path)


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
    """Training episodes as the mean of so many, and each final evaluation, over SPR's spread."""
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
        name = f"ours, --ssl {results['args']['ssl']}: training; {score:.1f} in evaluation"
        legend[name] = (line, star)
    tidy(ax, longest, title=f"{game}, one seed", ylabel="Score")
    ax.legend(legend.values(), legend, frameon=False, fontsize=8, loc="upper left")
    if longest < WHOLE_RUN:  # the band goes on, out of sight
        ax.set_ylim(0, 20)
    figure.savefig(path)


def draw_diagnostics(folder: Path, path: Path) -> None:
    curves = read_events(folder)
    figure = Figure((8, 2.8), dpi=110, layout="constrained")
    titles = {"srank": "Rank (srank)", "dormant": "Share of dormant units"}
    for ax, (name, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        for layer in LAYERS:
            ax.plot(*curves[f"diagnostics/{name}_{layer}"], "o-", markersize=4, label=layer)
        tidy(ax, WHOLE_RUN, title=title, ylim=(0, None))
    ax.legend(frameon=False, fontsize=8)
    figure.savefig(path)


def main(
    pong: Path | None = None, breakout: Path | None = None, cartpole: Path | None = None
) -> None:
    """Redraws the figures of SPR's and SAC's runs in docs/figures.

    Args:
        pong: a finished run of SPR-Barlow on Pong, to replace the docs' own; its video.gif too
        breakout: a finished short run of Breakout, to stand for its --ssl, length and seed
        cartpole: a finished run of the reduced SAC agent, to stand for its --ssl and seed
    """
    figures = DOCS / "figures"
    results = DOCS / "results"
    for run, wanted in (pong, PONG_RUN), (breakout, BREAKOUT_RUN), (cartpole, CARTPOLE_RUN):
        if run:
            take_in(run, wanted)
    if pong and (pong / "video.gif").exists():
        shorten_video(pong / "video.gif", figures / "pong.gif")

    draw_in_band([results / "spr-barlow-Pong"], "Pong", episodes=3, path=figures / "pong.png")
    draw_diagnostics(results / "spr-barlow-Pong", figures / "pong_diagnostics.png")
    longer_runs = sorted(results.glob("spr-*-Breakout-*"))
    draw_in_band(longer_runs, "Breakout", episodes=10, path=figures / "breakout.png")
    seeds = results / "breakout-seeds"
    draw_by_report(seeds, "atari_curves", figures / "breakout_seeds.png", "--published", "official")
    draw_by_report(results / "sac-cartpole", "dmc_curves", figures / "cartpole.png")
    for folder in sorted(results.glob("breakout-*/*")):
        print(table_row(folder))
    for folder in sorted(results.glob("sac-cartpole/*")):
        print(cartpole_row(folder))


if __name__ == "__main__":
    tyro.cli(main)
