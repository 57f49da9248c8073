"""What every reader gives import_frames.py: sources, and the rows in them."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from linear_probe import NO_ACTION


class Row(NamedTuple):
    frame: np.ndarray  # uint8, [H, W] or RGB [H, W, 3]
    action: int = NO_ACTION  # chosen on seeing the frame
    reward: float = 0.0  # for that action
    last: bool = False  # of its episode


class Source(NamedTuple):
    """What becomes one checkpoint."""

    path: Path
    name: str
    read: Callable[[], Iterator[Row]]
    fields: list[str]  # which of action and reward it has
    length: int | None = None  # in frames, where that is known beforehand
    checkpoint: int | None = None  # DQN Replay's number for it
    run: int | None = None  # and which of its five runs


class Recording(NamedTuple):
    """An array, a video or a folder of images. Its end is the end of an episode."""

    path: Path
    frames: Callable[[], Iterator[np.ndarray]]
    length: int | None
    columns: list[tuple[str, Path]]  # files with a value for each frame, and their field of Row
    span: str = ""  # the first and last of its images
    gap_between: str = ""  # two images whose numbers leave room for a lost one


@contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        sys.exit(f'error: reading {kind} needs a library ({error}); pip install -e ".[import]"')
    except Exception as error:  # each library has errors of its own
        sys.exit(f"error: cannot read {path} as {kind}: {str(error) or type(error).__name__}")


def walk(path: Path) -> Iterator[Path]:
    """The files at or under a path, through links, but for the hidden ones that systems add."""
    if not path.is_dir():
        yield path
    seen = set()
    for folder, folders, files in os.walk(path, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (Path(folder, name) for name in sorted(files) if not name.startswith("."))
