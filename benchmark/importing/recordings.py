"""Reads a user's own arrays, videos and image folders row by row, for import_frames.py."""

import itertools
import re
import sys
import zlib
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from functools import partial
from pathlib import Path

import numpy as np

from importing.columns import attach_columns, field_of, read_column
from importing.pixels import array_frames, gif_frames, image_frames, mapped, shape_of, video_frames
from importing.rows import Recording, Row, Source, reading, walk

IMAGES = {".bmp", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
VIDEOS = {".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm"}
VIDEOS |= {".3gp", ".flv", ".m2ts", ".mts", ".ogv", ".ts", ".wmv"}
ARCHIVES = {".npz", ".zip"}
# In an image's name, the words whose number is that of a recording and not of a time.
RECORDING = r"(?i)(?<![a-z])(?:ep|episode|traj|game|run|take|seed|env|cam|camera|view)[\W_]?\d+"
CLOCK = r"\d{4}-\d\d-\d\d\D+\d\d\D\d\d\D\d\d(?:\D\d+)?"  # 2024-01-31_12-00-59.250
NUMBER = r"(?:(?<![^\W_])-)?\d+(?:\.\d+)?"  # t_-6 is negative, and t-6 is not


def find_recordings(name: str, paths: list[Path]) -> Source:
    """All the recordings under some paths, in the order in which people count: 2 before 10."""
    with reading(paths[0], "recordings"):
        from natsort import natsorted

        files = natsorted({file for path in paths for file in walk(path)}, key=str)
    recordings = []
    folders: dict[Path, list[Path]] = {}
    arrays = [x for x in files if x.suffix.lower() == ".npy" and len(shape_of(x)) >= 3]
    copies = one_step_later(arrays)
    for file in files:
        suffix = file.suffix.lower()
        if suffix in IMAGES:
            folders.setdefault(file.parent, []).append(file)
        elif suffix in VIDEOS or suffix == ".gif":
            read = gif_frames if suffix == ".gif" else video_frames
            recordings.append(Recording(file, partial(read, file), None, []))
        elif file in copies:
            print(f"Leaving out {file}, which repeats other frames a step later")
        elif suffix == ".npy" and len(shape := shape_of(file)) >= 3:
            recordings.append(Recording(file, partial(array_frames, file), shape[0], []))
        elif not field_of(file):
            cure = "unzip it" if suffix in ARCHIVES else "frames or actions go in .npy files"
            print(f"warning: {file} is not read; {cure}", file=sys.stderr)
    for folder, images in folders.items():
        recordings += image_recordings(folder, images)
    if len(recordings) > 1 and all(each.length in (1, 2, 3, 4) for each in recordings):
        sys.exit(
            f"error: {recordings[0].path} and the rest look like one observation each; stack arrays"
            " into one, and name images alike, with a number"
        )
    if not recordings:
        sys.exit(f"error: {why_nothing(paths[0], files)}")

    recordings = natsorted(recordings, key=lambda each: str(each.path))
    attach_columns(recordings, {file for file in files if field_of(file)})
    fields = {field for each in recordings for field, _ in each.columns} - {"first", "last"}
    lengths = [each.length for each in recordings]
    length = None if None in lengths else sum(filter(None, lengths))
    return Source(paths[0], name, partial(read_recordings, recordings), sorted(fields), length)


def one_step_later(arrays: list[Path]) -> set[Path]:
    """The arrays of next observations, known by their name or by how they begin."""
    seconds = {(x.parent, zlib.crc32(mapped(x)[1:5].tobytes())): x for x in arrays}
    copies = set()
    for file in arrays:
        words = re.findall(r"[a-z]+\d*", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", file.stem).lower())
        first = np.array(mapped(file)[:4])
        moves = len(first) == 4 and (first != first[0]).any()
        other = seconds.get((file.parent, zlib.crc32(first.tobytes())), file)
        if {"next", "new", "tp1"} & set(words) or (moves and other != file):
            copies.add(file)
    return copies


def image_recordings(folder: Path, images: list[Path]) -> list[Recording]:
    """Names that differ in more than numbers (3_rgb, 3_depth), or in RECORDING, are kept apart."""
    groups: dict[tuple[str, str], dict[Path, str]] = {}
    for file in images:
        stem = re.sub(CLOCK, lambda clock: re.sub(r"\D", "", clock[0]), file.stem)
        names = re.findall(RECORDING, stem) if len(re.findall(NUMBER, stem)) > 1 else []
        rest = re.sub(RECORDING, "", stem) if names else stem
        groups.setdefault(("_".join(names), re.sub(NUMBER, "#", rest)), {})[file] = rest
    recordings = []
    for (name, pattern), stems in groups.items():
        path = folder if len(groups) == 1 else folder / (name or pattern)
        recordings.append(Recording(path, partial(image_frames, in_order(stems)), len(stems), []))
    return recordings


def in_order(stems: dict[Path, str]) -> list[Path]:
    """By the first number in their names that varies, which must then be each image's own."""
    files = list(stems)
    for pattern in NUMBER, r"\d+":  # 7.05 comes before 7.1, unless there is a 7.10 as well
        numbers = [[Decimal(x) for x in re.findall(pattern, stem)] for stem in stems.values()]
        varying = [column for column in zip(*numbers, strict=False) if len(set(column)) > 1]
        times = varying[0] if varying else [Decimal(0)] * len(files)
        if len(set(times)) == len(files):
            return [file for _, file in sorted(zip(times, files, strict=True))]
    ((time, _),) = Counter(times).most_common(1)
    first, second, *_ = (file for file, x in zip(files, times, strict=True) if x == time)
    sys.exit(
        f"error: the names do not say which of {first} and {second.name} comes first; keep one"
        " image for each step, named as in ep1_step2.png, or give each episode a folder"
    )


def why_nothing(path: Path, files: list[Path]) -> str:
    if any(re.search(r"observation_.*\d\.gz$", file.name) for file in files):
        return f"{path} is in the DQN Replay layout already; give it to a script as --data"
    if archives := [file for file in files if file.suffix.lower() in ARCHIVES]:
        return f"{archives[0]} is a zip archive; unzip it, and give the folder"
    found = f"; it has {', '.join(file.name for file in files[:3])}" if files else ""
    return f"{path} has no dataset, .npy array of frames, video or image{found}"


def read_recordings(recordings: list[Recording]) -> Iterator[Row]:
    for recording in recordings:
        columns = [(field, read_column(field, file)) for field, file in recording.columns]
        if columns:  # before any frame, since --max-frames may stop short of the end
            length = recording.length or sum(1 for _ in recording.frames())
        for (_, file), (_, column) in zip(recording.columns, columns, strict=True):
            if len(column) not in (length, length - 1):  # a final frame may have no action
                sys.exit(f"error: {file} has {len(column)} values; {recording.path} has {length}")
        pairs = itertools.pairwise(itertools.chain(recording.frames(), [None]))
        for count, (frame, following) in enumerate(pairs):
            assert frame is not None
            row = Row(frame, last=following is None)
            for field, column in columns:
                if count < len(column) and field in ("action", "reward"):
                    row = row._replace(**{field: column[count]})
                elif count < len(column) and column[count]:
                    row = row._replace(last=True)
            yield row
