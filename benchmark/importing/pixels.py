"""Decodes an array, a video or some images frame by frame."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps, ImageSequence

from importing.rows import reading

CHUNK_BYTES = 2**24  # of an array, read at once
SLACK = 0.05  # of the range, by which resizing or noise may take a pixel beyond it


class Axes(NamedTuple):
    channel_axis: int | None  # None for plain grey frames
    is_stack: bool = False  # the channels are successive frames, the newest last


def axes_of(observations: np.ndarray) -> Axes:
    """How to read [T, ...]. Three channels might be colours or a stack: in a stack they slide."""
    shape = observations.shape
    if len(shape) == 3 and min(shape[1:]) > 4:
        return Axes(None)
    if len(shape) != 4 or (shape[1] <= 4) == (shape[3] <= 4):
        raise ValueError(f"its shape is {shape}, not [T, H, W], [T, H, W, C] or [T, C, H, W]")
    axis = 1 if shape[1] <= 4 else 3
    x = np.moveaxis(observations, axis, 3)
    times = np.unique(np.linspace(0, len(x) - 1, 33, dtype=int))[1:]
    telling = [t for t in times if (x[t] != x[t, ..., :1]).any()]  # a still or grey one is either
    slides = sum(np.array_equal(x[t, ..., :-1], x[t - 1, ..., 1:]) for t in telling)
    if slides > len(telling) / 2 or (not telling and shape[axis] != 3):
        return Axes(axis, is_stack=True)
    is_opaque = shape[axis] == 4 and all((x[t, ..., 3] == x[t].max()).all() for t in telling)
    if shape[axis] == 3 or is_opaque:
        return Axes(axis)
    raise ValueError(f"its {shape[axis]} channels are neither colours nor frames in order of time")


def is_colour(file: Path) -> bool:
    with reading(file, "an array of frames"):
        axes = axes_of(mapped(file))
    return axes.channel_axis is not None and not axes.is_stack


def as_frames(observations: np.ndarray, axes: Axes) -> np.ndarray:
    """[T, H, W] or RGB [T, H, W, 3]."""
    if axes.channel_axis is None:
        return observations
    x = np.moveaxis(observations, axes.channel_axis, 3)
    return x[..., -1] if axes.is_stack else x[..., :3]


def shape_of(file: Path) -> tuple[int, ...]:
    with reading(file, "a .npy array of numbers"):
        return mapped(file).shape


def mapped(file: Path) -> np.ndarray:
    return np.lib.format.open_memmap(file, mode="r")


def chunks(file: Path) -> Iterator[np.ndarray]:
    """The file is mapped anew for each, once at a time, so that what was read is let go."""
    size = max(CHUNK_BYTES // max(mapped(file)[:1].nbytes, 1), 1)
    for at in range(0, len(mapped(file)), size):
        yield np.array(mapped(file)[at : at + size])


def array_frames(file: Path) -> Iterator[np.ndarray]:
    with reading(file, "an array of frames"):
        axes = axes_of(mapped(file))
        scale = 1 if mapped(file).dtype == np.uint8 else pixel_scale(file)
        for chunk in chunks(file):
            frames = as_frames(chunk, axes)
            if frames.dtype != np.uint8:
                frames = np.rint(frames.astype(np.float32) * scale).clip(0, 255).astype(np.uint8)
            yield from frames


def pixel_scale(file: Path) -> int:
    """255 for pixels from 0 to 1, and 1 for pixels from 0 to 255."""
    ends = np.array([(x.min(), x.max(), (x % 1 == 0).all()) for x in chunks(file)], dtype=float)
    low = ends[:, 0].min()
    high = ends[:, 1].max()
    if low >= -SLACK and high <= 1 + SLACK:
        return 255
    could_be_dark = high > 32 or ends[:, 2].all()  # fractions up to 3, say, are on another scale
    if low >= -255 * SLACK and high <= 255 * (1 + SLACK) and could_be_dark:
        return 1
    raise ValueError(f"its values run from {low:g} to {high:g}, not 0 to 1 or 255")


def as_shown(frame: Any) -> np.ndarray:
    """A video's frame, turned and mirrored as its display matrix says."""
    pixels = frame.to_ndarray(format="rgb24")
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return pixels
    (a, b, _), (c, d, _), _ = np.frombuffer(bytes(matrix), np.int32).reshape(3, 3)
    if abs(b) > abs(a):  # (x, y) is shown at (a x + c y, b x + d y)
        return pixels.swapaxes(0, 1)[:: np.sign(b), :: np.sign(c)]
    return pixels[:: np.sign(d), :: np.sign(a)]


def video_frames(file: Path) -> Iterator[np.ndarray]:
    with reading(file, "a video"):
        import av

        with av.open(str(file.absolute())) as video:
            if not video.streams.video:
                raise ValueError("it has no pictures")
            stream: Any = video.streams.video[0]
            stream.codec_context.options = {"err_detect": "explode"}
            packets = 0
            reached = 0.0  # seconds
            for packet in video.demux(stream) if stream.frames else video.demux():
                if (start := packet.dts if packet.pts is None else packet.pts) is not None:
                    end = (start + (packet.duration or 0)) * packet.time_base
                    reached = max(reached, float(end))
                if packet.stream.index == stream.index:
                    packets += packet.size > 0
                    yield from map(as_shown, stream.decode(packet))

            # A video that is cut short just ends. One that drops or hides frames also has fewer
            # than it counts, but lasts as long as it says.
            if not stream.frames:
                promised = (video.duration or 0) / av.time_base - 0.5  # by the pictures or sound
            elif video.format.name == "avi":  # which counts ticks, and has no duration of its own
                promised = (stream.frames - 2) * stream.time_base
            else:
                promised = (stream.duration or 0) * stream.time_base
            if (packets < stream.frames or not stream.frames) and reached < promised - 1e-3:
                raise ValueError(f"it is cut short, after {packets:,} frames")


def gif_frames(file: Path) -> Iterator[np.ndarray]:
    """Writers merge equal frames into one that lasts longer, so each is repeated by its length."""
    with reading(file, "a GIF"), Image.open(file) as gif:
        if file.read_bytes().rstrip(b"\0")[-1:] != b";":
            raise ValueError("it is cut short")
        lengths = [max(frame.info.get("duration", 0), 10) for frame in ImageSequence.Iterator(gif)]
        # Single frames of 60 and 70 ms may alternate.
        single = np.mean([x for x in lengths if x < 1.6 * min(lengths)])
        repeats = [round(length / single) for length in lengths]
        if sum(repeats) > len(repeats):
            print(f"{file}: {len(repeats):,} pictures last for {sum(repeats):,} frames")
        for frame, times in zip(ImageSequence.Iterator(gif), repeats, strict=True):
            yield from [np.asarray(frame.convert("RGB"))] * times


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
