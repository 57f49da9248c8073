"""Reads a user's own arrays, videos and image folders row by row, for import_frames.py."""

import itertools
import re
import sys
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from importing.columns import attach_columns, field_of, read_column
from importing.order import episodes_of, gap_between
from importing.pixels import (
    array_frames,
    chunks,
    gif_frames,
    image_frames,
    is_colour,
    shape_of,
    video_frames,
)
from importing.rows import Recording, Row, Source, reading, walk

IMAGES = {".bmp", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
VIDEOS = {".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm"}
VIDEOS |= {".3gp", ".flv", ".m2ts", ".mts", ".ogv", ".ts", ".wmv"}
ARCHIVES = {".npz", ".zip"}
SHOWN = 5  # recordings that are listed


def find_recordings(name: str, paths: list[Path]) -> Source:
    """All the recordings under some paths, in the order in which people count: 2 before 10."""
    with reading(paths[0], "recordings"):
        from natsort import natsorted

        files = natsorted({file for path in paths for file in walk(path)}, key=str)
    recordings = []
    folders: dict[Path, list[Path]] = {}
    arrays = [x for x in files if x.suffix.lower() == ".npy" and len(shape_of(x)) >= 3]
    copies = one_step_later(arrays)
    refuse_doubtful_copies([file for file in arrays if file not in copies])
    for file in files:
        suffix = file.suffix.lower()
        if suffix in IMAGES:
            folders.setdefault(file.parent, []).append(file)
        elif suffix in VIDEOS or suffix == ".gif":
            read = gif_frames if suffix == ".gif" else video_frames
            recordings.append(Recording(file, partial(read, file), None, []))
        elif file in copies:
            print(f"Leaving out {file}, which repeats {copies[file].name} a step later")
        elif suffix == ".npy" and len(shape := shape_of(file)) >= 3:
            recordings.append(Recording(file, partial(array_frames, file), shape[0], []))
        elif not field_of(file):
            fix = "unzip it" if suffix in ARCHIVES else "see docs/data.md#your-own-frames"
            print(f"warning: {file} is not read; {fix}", file=sys.stderr)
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
    for each in recordings[:SHOWN]:
        print(f"Reading {each.span or each.path}")
    if len(recordings) > SHOWN:
        print(f"and {len(recordings) - SHOWN:,} more recordings")
    if coloured := [file for file in arrays if file not in copies and is_colour(file)]:
        print(
            f"Reading {len(coloured):,} arrays as RGB colour, such as {coloured[0]}. If its"
            " channels are grey frames of several environments, save a file for each"
        )
    attach_columns(recordings, {file for file in files if field_of(file)})
    fields = {field for each in recordings for field, _ in each.columns} - {"first", "last"}
    lengths = [each.length for each in recordings]
    length = None if None in lengths else sum(filter(None, lengths))
    return Source(paths[0], name, partial(read_recordings, recordings), sorted(fields), length)


def one_step_later(arrays: list[Path]) -> dict[Path, Path]:
    """Each array of next observations, with the array that the whole of it repeats a step later."""
    if len(arrays) < 2:
        return {}
    checksums = {}
    for file in arrays:
        with reading(file, "an array of frames"):
            checksums[file] = tuple(zlib.crc32(x.tobytes()) for part in chunks(file) for x in part)
    tails = {sums[1:]: file for file, sums in checksums.items() if len(sums) > 2}
    copies = {}
    for file, sums in checksums.items():  # a copy may have the final observation, or end without
        if original := tails.get(sums[:-1]) or tails.get(sums):
            copies[file] = original
    # In a chain of sliding windows each array adds a frame, so none of those is left out.
    chained = copies.keys() & copies.values()
    return {file: original for file, original in copies.items() if not {file, original} & chained}


def refuse_doubtful_copies(arrays: list[Path]) -> None:
    """In a buffer of several episodes, next_obs is obs a step later, except where episodes end."""
    known = set(arrays)
    for file in arrays:
        other = file.with_name(re.sub(r"(?i)[_-]next|next[_-]?", "", file.name, count=1))
        if other != file and other in known:
            sys.exit(
                f"error: {file} is named like a copy of {other.name}, but does not repeat all of it"
                " a step later. Move it away, or rename it if it is a recording of its own"
            )


def image_recordings(folder: Path, images: list[Path]) -> list[Recording]:
    episodes = episodes_of(images)
    recordings = []
    for name, files in episodes.items():
        path = folder if len(episodes) == 1 else folder / name.strip("_- .")
        span = f"{files[0]} to {files[-1].name}"
        read = partial(image_frames, files)
        recordings.append(Recording(path, read, len(files), [], span, gap_between(files)))
    return recordings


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
            if recording.gap_between:
                sys.exit(
                    f"error: the images' numbers are uneven, as between {recording.gap_between}, so"
                    f" a lost image could shift {file}. If none is lost, number them 0, 1, 2, ..."
                )
        pairs = itertools.pairwise(itertools.chain(recording.frames(), [None]))
        for count, (frame, following) in enumerate(pairs):
            assert frame is not None
            row = Row(frame, last=following is None)
            for field, column in columns:
                if count < len(column) and field in ("action", "reward"):
                    row = row._replace(**{field: column[count]})
                elif count < len(column) - 1 and column[count]:  # the final frame ends the last one
                    row = row._replace(last=True)
            yield row
