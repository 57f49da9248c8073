"""Writes a source's rows as one checkpoint in the DQN Replay layout."""

import gzip
import io
import itertools
import math
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import cv2
import numpy as np
from tqdm import tqdm

from importing.rows import Row, Source
from linear_probe import NO_ACTION, atomic
from rainbow_vit_atari import FIELDS

PADDING = 3  # rows of zeros before each episode
COMPRESSION = 4  # of gzip; as in rainbow_vit_atari.py


def grey_84(frame: np.ndarray) -> np.ndarray:
    """uint8 [H, W] or RGB [H, W, 3] -> [84, 84], as the Atari wrapper makes its frames."""
    if frame.ndim == 3:
        frame = cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY)
    return cv2.resize(frame, (84, 84), interpolation=cv2.INTER_AREA)


def thinned(rows: Iterable[Row], every: int) -> Iterator[Row]:
    """One row in `every` of each episode, with the rewards and the end of those that it skips."""
    group: list[Row] = []
    for row in rows:
        group.append(row)
        if row.last or len(group) == every:
            yield group[0]._replace(reward=sum(each.reward for each in group), last=row.last)
            group = []
    if group:
        yield group[0]._replace(reward=sum(each.reward for each in group))


class Column:
    """A gzipped .npy that grows by rows. Its header, which holds their number, is written last.

    Gzip files may be joined end to end. The header is one of its own, uncompressed, and numpy pads
    it to one length whatever the number of rows.
    """

    def __init__(self, file: BinaryIO, field: str) -> None:
        self.file = file
        self.dtype = np.dtype(FIELDS[field])
        self.row_shape = (84, 84) if field == "observation" else ()
        self.rows = 0
        self.write_header()
        self.body = gzip.GzipFile("", "wb", COMPRESSION, file, mtime=0)

    def write_header(self) -> None:
        shape = (self.rows, *self.row_shape)
        header = io.BytesIO()
        description = {"descr": self.dtype.str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(header, description)
        self.file.seek(0)
        self.file.write(gzip.compress(header.getvalue(), compresslevel=0, mtime=0))

    def add(self, value: Any) -> None:
        self.body.write(np.full(self.row_shape, value, self.dtype).tobytes())
        self.rows += 1

    def close(self) -> None:
        self.body.close()
        self.write_header()


def write(rows: Iterable[Row], fields: list[str], paths: dict[str, Path]) -> Counter:
    """Streams the rows into their files, which appear only once all are whole."""
    counts: Counter = Counter()
    with ExitStack() as drafts, ExitStack() as endings:
        columns = {}
        for field in fields:  # the observations come first, and so appear last
            columns[field] = Column(drafts.enter_context(atomic(paths[field])), field)
            endings.callback(columns[field].close)

        starts_episode = True
        for row in rows:
            if starts_episode:
                counts["episodes"] += 1
                for column, _ in itertools.product(columns.values(), range(PADDING)):
                    column.add(0)
            frame = grey_84(row.frame)
            values = {
                "observation": frame,
                "action": row.action,
                "reward": np.clip(row.reward, -1, 1),
                "terminal": row.last,
            }
            for field, column in columns.items():
                column.add(values[field])
            starts_episode = row.last
            counts["frames"] += 1
            counts["brightest"] = max(counts["brightest"], int(frame.max()))
            counts["black"] += not frame.any()
            counts["actions"] += row.action != NO_ACTION
        if not counts["frames"]:
            sys.exit(f"error: there is no frame for {paths['observation']}")
    return counts


def convert(source: Source, paths: dict[str, Path], every: int, max_frames: int | None) -> None:
    rows = itertools.islice(thinned(source.read(), every), max_frames)
    total = None if source.length is None else math.ceil(source.length / every)
    if total and max_frames:
        total = min(total, max_frames)
    fields = ["observation", "terminal", *source.fields]
    with tqdm(rows, str(source.path), total, leave=False, unit=" frames", mininterval=1) as bar:
        counts = write(bar, fields, paths)

    print(
        f"{paths['observation']}: {counts['frames']:,} frames, {counts['episodes']:,} episodes and"
        f" {counts['actions']:,} actions, from {source.path}"
    )
    if counts["brightest"] < 32:
        print(f"warning: the brightest pixel is {counts['brightest']} of 255", file=sys.stderr)
    if counts["black"]:
        print(f"  {counts['black']:,} frames are all black; the scripts take those for padding")
    if counts["frames"] > 100_000 and source.checkpoint is None:
        print("  Pretraining reads the first 100,000 rows of a file, unless given --max-frames")
