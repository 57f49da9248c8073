"""Lays out and saves report.py's figures, at a chosen size and with nothing cut off."""

import math
import sys
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib import colormaps, rc_context
from matplotlib.figure import Figure
from matplotlib.text import Text

from reporting.methods import Method

SHRINK = 0.88  # of all text, each time that something does not fit
SMALLEST = 0.35  # of its first size


def colour(index: int) -> Any:
    return colormaps["tab10"](index % 10)


def plain(text: str) -> str:
    return text.replace("$", r"\$")  # not mathematics


def label(method: Method) -> str:
    return plain(method.shown)


def panels(count: int, columns: int, size: tuple[float, float], **shared: Any) -> tuple[Any, Any]:
    rows = math.ceil(count / columns)
    figure = Figure((size[0] * columns + 1, size[1] * rows + 0.7), dpi=110, layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False, **shared).flatten()
    for i, ax in enumerate(axes):
        ax.set_visible(i < count)
        ax.spines[["top", "right"]].set_visible(False)
        ax.grid(alpha=0.25)
    return figure, axes[:count]


def legend_above(figure: Figure, entries: dict[str, Any], scale: float) -> Any:
    """In as many columns as the figure's width has room for."""
    inches = scale * (0.8 + 0.075 * max(map(len, entries)))  # of a column
    columns = max(int(figure.get_figwidth() / inches), 1)
    style = {"ncols": columns, "frameon": False, "fontsize": 10 * scale}
    return figure.legend(entries.values(), entries, loc="outside upper center", **style)


def fits(figure: Figure) -> bool:
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        figure.draw_without_rendering()
    squashed = any("collapsed" in str(each.message) for each in warned)
    drawn = figure.get_tightbbox().padded(-0.005)
    width, height = figure.get_size_inches()
    return not squashed and min(drawn.min) >= 0 and drawn.x1 <= width and drawn.y1 <= height


class Canvas(NamedTuple):
    folder: Path
    size: tuple[float, float] | None = None  # inches; by default each figure has its own

    def save(self, figure: Figure, name: str, legend: dict[str, Any] | None = None) -> None:
        """As PNG and PDF. The text shrinks until all of it is inside."""
        if self.size:
            figure.set_size_inches(self.size)
        elif legend:
            figure.set_figheight(figure.get_figheight() + 0.07 * len(legend))
        scale = 1.0
        box = legend and legend_above(figure, legend, scale)
        while not fits(figure):
            scale *= SHRINK
            if scale < SMALLEST:
                sys.exit(f"error: the text of {name} does not fit; raise --size, or give --labels")
            for text in figure.findobj(Text):
                text.set_fontsize(SHRINK * float(text.get_fontsize()))
            if box and legend:
                box.remove()
                box = legend_above(figure, legend, scale)
        figure.set_layout_engine("none")  # it is laid out now, and that is the slow part
        figure.savefig(self.folder / f"{name}.png")
        with rc_context({"pdf.fonttype": 42}):  # TrueType: many publishers refuse Type 3 fonts
            figure.savefig(self.folder / f"{name}.pdf", metadata={"CreationDate": None})
