"""Reads a user's own arrays, videos and image folders row by row, for import_frames.py."""

import itertools
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from import_datasets import Row, Source, as_frames, axes_of, reading, walk
from PIL import Image, ImageOps

from linear_probe import NO_ACTION

IMAGES = {".bmp", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
VIDEOS = {".avi", ".gif", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm"}
CHUNK_BYTES = 2**24  # of an array, read at once

# The words by which a file's name says what it holds: ep3_obs.npy goes with ep3_actions.npy.
WORDS = {
    "frames": r"obs(?:ervations?)?|frames?|images?|states?|videos?",
    "action": r"act(?:ions?|s)?",
    "reward": r"rew(?:ards?|s)?",
    "last": r"dones?|terminals?|terminat(?:ed|ions?)|truncat(?:ed|ions?)|timeouts?",
    "first": r"episode.?starts?|is.?first",
}


class Recording(NamedTuple):
    """An array, a video or a folder of images. Its end is the end of an episode."""

    path: Path
    frames: Callable[[], Iterator[np.ndarray]]
    length: int | None
    columns: list[tuple[str, Path]]  # files with a value for each frame, and their field of Row


def find_recordings(name: str, paths: list[Path]) -> Source:
    """All the recordings under some paths, in the order in which people count: 2 before 10."""
    with reading(paths[0], "recordings"):
        from natsort import natsorted

        files = natsorted({file for path in paths for file in walk(path)}, key=str)
    recordings = []
    folders: dict[Path, list[Path]] = {}
    for file in files:
        suffix = file.suffix.lower()
        if suffix in IMAGES:
            folders.setdefault(file.parent, []).append(file)
        elif suffix in VIDEOS:
            recordings.append(Recording(file, partial(video_frames, file), None, []))
        elif suffix == ".npy" and not field_of(file):
            is_copy = {"next", "new"} & set(re.split(r"[\W_]", file.stem))  # one step later
            if len(shape := shape_of(file)) >= 3 and not is_copy:
                recordings.append(Recording(file, partial(array_frames, file), shape[0], []))
            else:
                print(f"Leaving out {file}, of shape {shape}")
        elif suffix != ".npy" and any(re.search(word(x), file.stem) for x in ("action", "last")):
            print(f"warning: {file} is not read; save it as .npy", file=sys.stderr)
    for folder, images in folders.items():
        recordings += image_recordings(folder, images)
    if len(recordings) > 1 and all((each.length or 5) <= 4 for each in recordings):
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


def image_recordings(folder: Path, images: list[Path]) -> list[Recording]:
    """Names that differ in more than numbers (3_rgb, 3_depth), or in episode, are kept apart."""
    groups: dict[tuple[str, str], list[Path]] = {}
    for file in images:
        episode = re.match(r"(?i)(ep|episode|traj|game|run|take)[\W_]?\d+(?=\D+\d)", file.stem)
        pattern = re.sub(r"\d+(\.\d+)?", "#", file.stem)
        groups.setdefault((episode[0] if episode else "", pattern), []).append(file)
    recordings = []
    for (name, pattern), files in groups.items():
        with suppress(ValueError):  # times in seconds: 7.05 comes before 7.1
            if len({float(file.stem) for file in files}) == len(files):
                files.sort(key=lambda file: float(file.stem))
        path = folder if len(groups) == 1 else folder / (name or pattern)
        recordings.append(Recording(path, partial(image_frames, files), len(files), []))
    return recordings


def why_nothing(path: Path, files: list[Path]) -> str:
    if any(re.search(r"observation_.*\d\.gz$", file.name) for file in files):
        return f"{path} is in the DQN Replay layout already; give it to a script as --data"
    if archives := [file for file in files if file.suffix.lower() in (".npz", ".zip")]:
        return f"{archives[0]} is a zip archive; unzip it, and give the folder"
    found = f"; it has {', '.join(file.name for file in files[:3])}" if files else ""
    return f"{path} has no dataset, .npy array of frames, video or image{found}"


# --- Actions, rewards and episode ends, from .npy files beside the frames ---


def word(field: str) -> str:
    return rf"(?i)(?<![a-z])(?:{WORDS[field]})(?![a-z])"


def field_of(file: Path) -> str | None:
    fields = [field for field in WORDS if field != "frames" and re.search(word(field), file.stem)]
    is_column = fields and file.suffix.lower() == ".npy" and len(shape_of(file)) < 3
    return fields[0] if is_column else None


def rest_of(name: str, field: str) -> str:
    """3, of video3_actions and of video3."""
    return re.sub(r"[\W_]", "", re.sub(word("frames"), "", re.sub(word(field), "", name)))


def attach_columns(recordings: list[Recording], given: set[Path]) -> None:
    """A column goes with the recording of its name or, if it has none, the only one there."""
    beside: dict[Path, list[Recording]] = {}
    for each in recordings:
        for folder in {each.path.parent, each.path} if each.path.is_dir() else {each.path.parent}:
            beside.setdefault(folder, []).append(each)
    unclaimed = set(given)
    for folder, near in beside.items():
        names: dict[str, list[Recording]] = {}
        for each in near:
            name = each.path.name if each.path.is_dir() else each.path.stem
            names.setdefault(rest_of(name, "frames"), []).append(each)
        inside = [each for each in near if each.path == folder]
        for file in sorted(folder.glob("[!.]*.npy")):
            if not (field := field_of(file)):
                continue
            rest = rest_of(file.stem, field)
            owners = names.get(rest, [])
            if not rest and not owners and (inside or file in given):
                owners = inside or near
            if len(owners) == 1:
                print(f"{owners[0].path} goes with {file.name}")
                owners[0].columns.append((field, file))
                unclaimed.discard(file)
    if unclaimed:
        sys.exit(
            f"error: cannot tell which frames {min(unclaimed)} goes with; name them alike, as"
            " ep3.mp4 and ep3_actions.npy, or move it away"
        )


def read_column(field: str, file: Path) -> np.ndarray:
    with reading(file, "a .npy array with one number for each frame"):
        column = np.load(file)
        column = column[:, 0] if column.shape[1:] == (1,) else column
        if column.ndim != 1 or not np.isfinite(column).all():
            raise ValueError(f"its shape is {column.shape}, or it is not finite; move it away")
        if field == "action" and not ((column % 1 == 0) & (column >= NO_ACTION)).all():
            raise ValueError("the probe needs actions that count from 0; move it away")
        if field in ("first", "last") and not np.isin(column, [0, 1]).all():
            raise ValueError(f"it must be 1 at an episode's {field} frame, and 0 elsewhere")
        return np.roll(column, -1) if field == "first" else column


def read_recordings(recordings: list[Recording]) -> Iterator[Row]:
    for recording in recordings:
        columns = [(field, read_column(field, file)) for field, file in recording.columns]
        count = 0
        for frame, following in itertools.pairwise(itertools.chain(recording.frames(), [None])):
            assert frame is not None
            row = Row(frame, last=following is None)
            for field, column in columns:
                if count < len(column) and field in ("action", "reward"):
                    row = row._replace(**{field: column[count]})
                elif count < len(column) and column[count]:
                    row = row._replace(last=True)
            yield row
            count += 1
        for (_, file), (_, column) in zip(recording.columns, columns, strict=True):
            if len(column) not in (count, count - 1):  # a final frame may have no action
                sys.exit(f"error: {file} has {len(column)} values; {recording.path} has {count}")


# --- The frames ---


def shape_of(file: Path) -> tuple[int, ...]:
    with reading(file, "a .npy array of numbers"):
        return np.lib.format.open_memmap(file, mode="r").shape


def chunks(file: Path) -> Iterator[np.ndarray]:
    """The file is mapped anew for each, so that the pages already read are let go."""
    whole = np.lib.format.open_memmap(file, mode="r")
    size = max(CHUNK_BYTES // max(whole[:1].nbytes, 1), 1)
    for at in range(0, len(whole), size):
        yield np.array(np.lib.format.open_memmap(file, mode="r")[at : at + size])


def array_frames(file: Path) -> Iterator[np.ndarray]:
    with reading(file, "an array of frames"):
        whole = np.lib.format.open_memmap(file, mode="r")
        axes = axes_of(whole)
        scale = 1 if whole.dtype == np.uint8 else pixel_scale(file)
        for chunk in chunks(file):
            frames = as_frames(chunk, axes)
            if frames.dtype != np.uint8:
                frames = np.rint(frames.astype(np.float32) * scale).astype(np.uint8)
            yield from frames


def pixel_scale(file: Path) -> int:
    """255 for pixels from 0 to 1, and 1 for pixels from 0 to 255."""
    ends = np.array([(chunk.min(), chunk.max()) for chunk in chunks(file)], dtype=float)
    if not 0 <= ends.min() <= ends.max() <= 255:
        raise ValueError(f"its values run from {ends.min():g} to {ends.max():g}, not 0 to 1 or 255")
    return 255 if ends.max() <= 1 else 1


def video_frames(file: Path) -> Iterator[np.ndarray]:
    with reading(file, "a video"):
        import av

        with av.open(str(file.absolute())) as video:
            if not video.streams.video:
                raise ValueError("it has no pictures")
            stream = video.streams.video[0]
            stream.codec_context.options = {"err_detect": "explode"}
            packets = 0
            seconds = 0.0  # reached by the pictures or by the sound
            for packet in video.demux():
                if packet.pts is not None:
                    end = (packet.pts + (packet.duration or 0)) * packet.time_base
                    seconds = max(seconds, float(end))
                if packet.stream is stream:
                    packets += packet.size > 0
                    for frame in stream.decode(packet):
                        yield np.rot90(frame.to_ndarray(format="rgb24"), frame.rotation // 90)

            # A video that is cut short just ends. Some formats count frames, and the rest time.
            promised = (video.duration or 0) / av.time_base
            if packets < stream.frames or (not stream.frames and seconds < promised - 0.5):
                raise ValueError(f"it is cut short, after {packets:,} frames")


def image_frames(files: list[Path]) -> Iterator[np.ndarray]:
    size = None
    for file in files:
        with reading(file, "an image"), Image.open(file) as opened:
            if getattr(opened, "n_frames", 1) > 1 and opened.format != "MPO":  # a photo's preview
                raise ValueError("it has several pages; save a file for each, or a .npy array")
            image = ImageOps.exif_transpose(opened)
            if size not in (None, image.size):
                raise ValueError(
                    f"it is {image.size}, and {files[0].name} is {size}; move one away"
                )
            size = image.size
            if image.mode == "F":
                raise ValueError("its pixels are floats; save the frames as a .npy array")
            if image.mode.startswith("I"):  # 16 bits, which Pillow's conversion would clip
                frame = (np.asarray(image) >> 8).astype(np.uint8)
            else:
                frame = np.asarray(image.convert("RGB"))
        yield frame
