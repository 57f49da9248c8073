"""Draws what analyze.py has measured."""

import textwrap
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps, ticker
from matplotlib.figure import Figure
from reporting.canvas import colour, panels, plain

from analyzing.measures import Analysis


def label(analysis: Analysis, width: int = 60) -> str:
    return plain(textwrap.fill(analysis.name, width))


def draw_lines(lines: list[tuple[str, np.ndarray]], path: Path, **axes: Any) -> None:
    figure, (ax,) = panels(1, 1, (5.5, 3.3 + 0.2 * len(lines)))
    handles = []
    for i, (_, values) in enumerate(lines):
        style = ".-" if len(values) < 30 else "-"
        handles += ax.plot(np.arange(1, len(values) + 1), values, style, color=colour(i))
    ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    largest = max(values.max() for _, values in lines)
    if largest == 0:  # a log scale needs something positive
        axes.pop("yscale", None)
    ax.set(**axes)
    if ax.get_yscale() == "log":  # further down there is only rounding
        ax.set_ylim(max(ax.get_ylim()[0], largest * 1e-10), 3 * largest)
    figure.legend(handles, [name for name, _ in lines], loc="outside upper center", frameon=False)
    figure.savefig(path)


def draw_similarities(analyses: list[Analysis], path: Path) -> None:
    """Raw features share a large mean, so each of those panels has a scale of its own."""
    figure = Figure((3.4 * len(analyses), 5.6), dpi=110, layout="constrained")
    axes = figure.subplots(2, len(analyses), squeeze=False, sharex=True, sharey=True)
    for (top, bottom), each in zip(axes.T, analyses, strict=True):
        in_full = ticker.ScalarFormatter(useOffset=False)
        figure.colorbar(top.imshow(each.similarity), format=in_full, shrink=0.8)
        centred = bottom.imshow(each.centred_similarity, "RdBu_r", vmin=-1, vmax=1)
        figure.colorbar(centred, shrink=0.8)
        top.set_title(label(each, 30), fontsize="medium")
        bottom.set_xlabel("Step")
    axes[0, 0].set_ylabel("Cosine similarity")
    axes[1, 0].set_ylabel("The same, centred")
    figure.savefig(path)


def overlay(frame: np.ndarray, attention: np.ndarray) -> np.ndarray:
    """The frame, dimmed, under a glow that is the more opaque the more attention there is."""
    grey = 0.6 * frame[..., None] / max(frame.max(), 1)
    glow = colormaps["autumn"](attention)[..., :3]
    opacity = 0.8 * attention[..., None] ** 3  # so that the middling patches do not tint it all
    return (1 - opacity) * grey + opacity * glow


def draw_attention(analyses: list[Analysis], frames: np.ndarray, path: Path) -> None:
    """A row for each frame, and a column for each head of each ViT."""
    heads = [0 if each.attention is None else each.attention.shape[1] for each in analyses]
    figure = Figure((1.5 * (1 + sum(heads)), 1.5 * len(frames) + 0.9), 110, layout="constrained")
    parts = figure.subfigures(1, 1 + len(heads), squeeze=False, width_ratios=[1, *heads])
    first, *groups = parts[0]
    first.suptitle("Newest\nframe", fontsize="medium")
    for ax, frame in zip(first.subplots(len(frames)), frames, strict=True):
        ax.imshow(frame, "gray", vmin=0)
        ax.axis("off")
    for group, each in zip(groups, analyses, strict=True):
        assert each.attention is not None
        spread = f"spread over {each.attention_spread:.1%} of the patches"
        group.suptitle(f"{label(each, 45)}\n{spread}", fontsize="medium")
        axes = group.subplots(*each.attention.shape[:2])
        for (row, head), ax in np.ndenumerate(axes):
            ax.imshow(overlay(frames[row], each.attention[row, head]))
            ax.axis("off")
    figure.supxlabel(
        "Each head's map runs from its least (clear) to its most (yellow)", size="medium"
    )
    figure.savefig(path)


def draw_all(analyses: list[Analysis], frames: np.ndarray, to: Path) -> None:
    draw_lines(
        [(f"{label(each)}: effective rank {each.rank:.1f}", each.spectrum) for each in analyses],
        to / "spectrum.png",
        xlabel="Direction, from the largest",
        ylabel="Eigenvalue of the covariance",
        xscale="log",
        yscale="log",
    )
    draw_lines(
        [(label(each), np.sort(each.stds)[::-1]) for each in analyses],
        to / "spread.png",
        xlabel="Feature, from the most variable",
        ylabel="Standard deviation",
        xscale="log",
        yscale="log",
    )
    draw_lines(
        [(label(each), np.array(each.sparsity)) for each in analyses],
        to / "sparsity.png",
        xlabel="Nonlinearity, from the input",
        ylabel="Share of outputs at or below zero",
        ylim=(0, 1),
    )
    draw_similarities(analyses, to / "similarity.png")
    if vits := [each for each in analyses if each.attention is not None]:
        draw_attention(vits, frames, to / "attention.png")
