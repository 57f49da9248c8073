"""Lays out and saves report.py's figures, at a chosen size and with nothing cut off."""

import itertools
import math
import sys
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib import colormaps, rc_context, ticker
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.text import Text

from reporting.methods import Method

SHRINK = 0.88  # of all text, each time that something does not fit
SMALLEST = 0.35  # of its first size
COLUMN_INCHES = 5  # a narrower figure is for one column of a paper
COLUMN_SCALE = 0.8  # of its text, at most
LEGEND_SHARE = 0.3  # of the height of a figure whose size is given, at most
COLOURS = [*map(colormaps["tab10"], range(10)), "black", "navy", "gold", "lightcoral"]
MARKERS = "osD^vPX<>ph*d"  # one fewer, so that the pairs do not repeat when the colours do


def colour(index: int) -> Any:
    return COLOURS[index % len(COLOURS)]


def look(index: int) -> dict[str, Any]:
    """A method's colour, and a marker that tells it apart in black and white too."""
    return {"color": colour(index), "marker": MARKERS[index % len(MARKERS)]}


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


def name_axes(figure: Figure, axes: Any, x: str, y: str) -> None:
    """Once for all the panels."""
    if len(axes) == 1:
        axes[0].set(xlabel=x, ylabel=y)
    else:
        figure.supxlabel(x, fontsize="medium")
        figure.supylabel(y, fontsize="medium")


def legend_above(figure: Figure, entries: dict[str, Any], scale: float) -> Any:
    """In as many columns as the figure's width has room for."""
    style: dict = {"frameon": False, "fontsize": 9 * scale, "handlelength": 1.5, "columnspacing": 1}
    style |= {"handletextpad": 0.4, "labelspacing": 0.3, "loc": "outside upper center"}
    for rows in range(1, len(entries) + 1):
        columns = math.ceil(len(entries) / rows)
        legend = figure.legend(entries.values(), entries, ncols=columns, **style)
        if columns == 1 or legend.get_window_extent().width < 0.97 * figure.bbox.width:
            break
        legend.remove()
    return legend


def is_too_tall(legend: Any, figure: Figure) -> bool:
    return bool(legend) and legend.get_window_extent().height > LEGEND_SHARE * figure.bbox.height


def crowded_axes(figure: Figure) -> list[Axis]:
    """The axes that have a tick label touching another, on the same axis or on another panel's."""
    labels = []
    for axis in (axis for ax in figure.axes if ax.get_visible() for axis in (ax.xaxis, ax.yaxis)):
        low, high = sorted(axis.get_view_interval())
        for tick in axis.get_major_ticks() + axis.get_minor_ticks():
            if (
                low <= tick.get_loc() <= high
                and tick.label1.get_visible()
                and tick.label1.get_text()
            ):
                box = tick.label1.get_window_extent()
                labels.append((axis, box.padded(box.height / 4, 0)))  # a gap between words
    pairs = itertools.combinations(labels, 2)
    return [axis for (axis, a), (other, b) in pairs if type(axis) is type(other) and a.overlaps(b)]


def thin_ticks(axes: list[Axis]) -> None:
    for axis in set(axes):
        if isinstance(axis.get_major_locator(), ticker.MaxNLocator):
            intervals = max(len(axis.get_majorticklocs()) // 2 - 1, 2)
            axis.set_major_locator(ticker.MaxNLocator(intervals, steps=[1, 2, 5, 10]))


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
        """As PNG and PDF. The text shrinks until all of it is inside, and no ticks overlap."""
        if self.size:
            figure.set_size_inches(self.size)
        scale = 1.0
        box = legend and legend_above(figure, legend, scale)
        if box and not self.size:  # the legend must not take its room from the panels
            inches = box.get_window_extent().height / figure.dpi
            figure.set_figheight(figure.get_figheight() + inches)
        largest = COLUMN_SCALE if self.size and self.size[0] < COLUMN_INCHES else 1
        while (
            scale > largest
            or not fits(figure)
            or crowded_axes(figure)
            or (self.size and is_too_tall(box, figure))
        ):
            if scale <= largest:
                thin_ticks(crowded_axes(figure))
            scale *= SHRINK
            if scale < SMALLEST:
                fix = "raise --size, or give fewer --games or shorter --labels"
                print(f"warning: {name} does not fit, and is not drawn; {fix}", file=sys.stderr)
                return
            for text in figure.findobj(Text):
                text.set_fontsize(SHRINK * float(text.get_fontsize()))
            if box and legend:
                box.remove()
                box = legend_above(figure, legend, scale)
        figure.set_layout_engine("none")  # it is laid out now, and that is the slow part
        for suffix, metadata in ("png", None), ("pdf", {"CreationDate": None}):
            path = self.folder / f"{name}.{suffix}"
            try:
                with rc_context({"pdf.fonttype": 42}):  # many publishers refuse Type 3 fonts
                    figure.savefig(path, metadata=metadata)
            except OSError as error:
                sys.exit(f"error: cannot write {path} ({error.strerror})")
