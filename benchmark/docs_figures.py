"""Copies a finished run into docs/results, and has the report redraw the manual's figures.

python benchmark/docs_figures.py --run runs/pong --to pong/barlow-seed2

docs/figures/FOLDER/NAME.png is the report's figure NAME, of the runs in docs/results/FOLDER. To add
a figure, make an empty file of that name.
"""

import io
import json
import shutil
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import tyro

try:
    import report
    from reporting.curves import read_events
except ModuleNotFoundError as missing:
    sys.exit(f'error: {missing}; pip install -e ".[benchmark]"')

DOCS = Path(__file__).parents[1] / "docs"
KEPT = ".*return|diagnostics/.*|gradients/.*|losses/temporal"  # the tags of the curves


def copy_in(run: Path, folder: Path) -> None:
    """Its results.json, and its curves as curves.json, which the report reads too."""
    if not (run / "results.json").is_file():
        sys.exit(f"error: {run} has no results.json; give a finished run's folder")
    if (folder / "results.json").exists():
        sys.exit(f"error: {folder} holds a run already; change --to, or delete that run first")
    lines = []  # one for each curve
    for tag, points in read_events(run, KEPT).items():
        rounded = [[int(step), float(f"{value:.5g}")] for step, value in points.T]
        lines.append(f' "{tag}": {json.dumps(rounded)}')
    folder.mkdir(parents=True, exist_ok=True)
    if lines:
        (folder / "curves.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    shutil.copyfile(run / "results.json", folder / "results.json")


def redraw(folder: str) -> None:
    with tempfile.TemporaryDirectory() as drawn, redirect_stdout(io.StringIO()):
        runs = DOCS / "results" / folder
        report.main([str(runs), "--published", "official:SPR", "--figures", drawn])
        for figure in (DOCS / "figures" / folder).glob("*.png"):
            shutil.copyfile(Path(drawn, figure.name), figure)


def main(run: Path | None = None, to: Path | None = None) -> None:
    """Publishes a run and redraws the figures of its folder, or else redraws all the figures.

    Args:
        run: a finished run's folder
        to: its place in docs/results, as FOLDER/NAME
    """
    if (run is None) != (to is None) or (to and (len(to.parts) != 2 or {"/", ".."} & {*to.parts})):
        sys.exit("error: give --run together with --to FOLDER/NAME")
    if run and to:
        copy_in(run.expanduser(), DOCS / "results" / to)
    for folder in sorted({figure.parent.name for figure in DOCS.glob("figures/*/*.png")}):
        if to is None or folder == to.parts[0]:
            redraw(folder)


if __name__ == "__main__":
    tyro.cli(main)
