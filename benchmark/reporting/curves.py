"""Reads a run's curves from its TensorBoard events, or from the docs' copy of them."""

import json
import re
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog

USUAL = ".*return|diagnostics/.*|gradients/.*"


def records(path: Path) -> Iterator[bytes]:
    """TensorBoard's own reader checks each CRC in Python, which is far slower."""
    data = path.read_bytes()
    at = 0
    while at + 12 <= len(data):  # a record is its length, a CRC, its bytes and a CRC
        (length,) = struct.unpack_from("<Q", data, at)
        if at + 16 + length <= len(data):  # a kill may have cut the last one short
            yield data[at + 12 : at + 12 + length]
        at += 16 + length


def read_events(folder: Path, tags: str = USUAL) -> dict[str, np.ndarray]:
    """The steps and values [2, points] of each tag that fits the pattern."""
    curves: dict[str, dict[int, float]] = {}
    if (copy := folder / "curves.json").exists():  # as docs_figures.py writes it
        curves = {tag: dict(points) for tag, points in json.loads(copy.read_bytes()).items()}
    for path in sorted(folder.glob("*tfevents*")):
        for record in records(path):
            if tags == USUAL and b"losses/" in record:  # most of them
                continue
            try:
                event = Event.FromString(record)
            except DecodeError:
                break
            if event.session_log.status == SessionLog.START:  # a resumed run takes steps again
                for tag, points in curves.items():
                    curves[tag] = {step: x for step, x in points.items() if step < event.step}
            for value in event.summary.value:
                if value.HasField("simple_value") and re.fullmatch(tags, value.tag):
                    curves.setdefault(value.tag, {})[event.step] = value.simple_value
    return {tag: np.array(sorted(points.items())).T for tag, points in curves.items() if points}


def smoothed(curve: np.ndarray, points: int) -> np.ndarray:
    """Each value becomes the mean of the last so many, or of all so far."""
    steps, values = curve
    sums = np.convolve(values, np.ones(points))[: len(values)]
    return np.stack([steps, sums / np.arange(1, len(values) + 1).clip(max=points)])
