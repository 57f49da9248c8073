"""Reads published Atari datasets row by row, for import_frames.py."""

import io
import os
import re
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from importing.pixels import as_frames, axes_of
from importing.rows import Row, Source, reading
from linear_probe import (
    NO_ACTION,
    as_game,
    beside,
    read_column,
    read_header,
    unpack,
    valid_rows,
)
from rainbow_vit_atari import make_env


def find_datasets(files: list[Path]) -> list[Source]:
    sources = []
    minari_folders = set()
    for path in files:
        game, *_ = parents = Path(os.path.abspath(path)).parents
        if shard := re.fullmatch(r"run_(\d+)-(\d{5})-of-\d{5}(\.gz)?", path.name):
            read = partial(read_unplugged, path)
            numbers = {"checkpoint": int(shard[2]), "run": int(shard[1])}
            sources.append(Source(path, game.name, read, ["action", "reward"], **numbers))
        elif path.name == "observation.gz":
            sources.append(d4rl_source(path, [parent.name for parent in parents]))
        elif is_minari(path):
            minari_folders.add(path.parent)
    return sources + [minari_source(folder) for folder in sorted(minari_folders)]


# --- RL Unplugged: DQN Replay's minimal actions, and each step's frame beside its action ---


def read_unplugged(path: Path) -> Iterator[Row]:
    """A gzipped TFRecord with one tf.Example for each episode, as tensorflow/datasets reads it."""
    with reading(path, "a shard of RL Unplugged"):
        from tfrecord import example_pb2, reader

        for record in reader.tfrecord_iterator(str(path), compression_type="gzip"):
            features = example_pb2.Example.FromString(bytes(record)).features.feature
            if "observations" not in features:
                raise ValueError(
                    "it holds no whole episodes; use the folder atari_episodes_ordered"
                )
            pngs = features["observations"].bytes_list.value
            actions = list(features["actions"].int64_list.value)
            rewards = features["clipped_rewards"].float_list.value
            if features["discounts"].float_list.value[-1] == 0:  # a final state has no real action
                actions[-1] = NO_ACTION
            for t, (png, action, reward) in enumerate(zip(pngs, actions, rewards, strict=True)):
                frame = np.asarray(Image.open(io.BytesIO(png)).convert("L"))
                yield Row(frame, action, reward, last=t == len(pngs) - 1)


# --- d4rl-atari's cache: DQN Replay's own files, as <Game>/<run>/<checkpoint>/<field>.gz ---


def d4rl_source(path: Path, folders: list[str]) -> Source:
    if len(folders) < 3 or not (folders[0].isdigit() and folders[1].isdigit()):
        sys.exit(f"error: {path} is not at <Game>/<run>/<checkpoint>/, as d4rl-atari keeps it")
    checkpoint, run, game = folders[:3]
    fields = [field for field in ("action", "reward") if beside(path, field).exists()]
    read = partial(read_d4rl, path)
    return Source(path, game, read, fields, valid_rows(path), int(checkpoint), int(run))


def read_d4rl(path: Path) -> Iterator[Row]:
    """Leaves out the padding, which is written anew. Each row waits to see if padding follows."""
    rows = valid_rows(path)
    columns = {
        "action": np.full(rows, NO_ACTION),
        "reward": np.zeros(rows),
        "terminal": np.zeros(rows),
    }
    columns |= {
        field: read_column(path, field) for field in columns if beside(path, field).exists()
    }
    waiting = None
    with unpack(path) as file:
        read_header(file)
        for t in range(rows):
            pixels = file.read(84 * 84)
            if len(pixels) < 84 * 84:
                raise EOFError("it is cut short")
            frame = np.frombuffer(pixels, np.uint8).reshape(84, 84)
            is_padding = not frame.any()
            if waiting:
                yield waiting._replace(last=waiting.last or is_padding)
            waiting = None
            if not is_padding:
                action, reward, terminal = (column[t] for column in columns.values())
                waiting = Row(frame, action, reward, bool(terminal))
        file.seek(0, os.SEEK_END)  # this checks the CRC
    if waiting:
        yield waiting


# --- Minari: an episode has T actions and T + 1 observations ---


def is_minari(path: Path) -> bool:
    is_metadata = path.name == "metadata.json" and b'"minari_version"' in path.read_bytes()
    return is_metadata or path.name == "main_data.hdf5"


def minari_source(folder: Path) -> Source:
    with reading(folder, "a Minari dataset"):
        import minari

        dataset = minari.MinariDataset(folder)
        space = dataset.observation_space
        if space.dtype != np.uint8 or len(space.shape or ()) not in (2, 3):
            raise ValueError(f"its observations are {space}, not images")
        game = as_game(dataset.env_spec.id) if dataset.env_spec else None
        name = game or re.sub(r"-v\d+$", "", dataset.id).replace("/", "-")
        labels = minari_labels(dataset, game)
        fields = ["reward"] if labels is None else ["action", "reward"]
        length = dataset.total_steps + dataset.total_episodes
        return Source(folder, name, partial(read_minari, folder, dataset, labels), fields, length)


def minari_labels(dataset: Any, game: str | None) -> list[int] | None:
    """For each of the dataset's actions, ours. Of Atari's full 18, only the minimal set has one."""
    if not hasattr(dataset.action_space, "start") or dataset.action_space.shape:  # not Discrete
        return None
    if game and dataset.env_spec.kwargs.get("full_action_space"):
        ale = make_env(game).get_wrapper_attr("ale")
        minimal = ale.getMinimalActionSet()
        return [minimal.index(a) if a in minimal else NO_ACTION for a in ale.getLegalActionSet()]
    return list(range(dataset.action_space.n))


def read_minari(folder: Path, dataset: Any, labels: list[int] | None) -> Iterator[Row]:
    """Minari decodes a whole episode at once."""
    with reading(folder, "a Minari dataset"):
        for episode in dataset.iterate_episodes():
            actions = [NO_ACTION] * len(episode.actions)
            if labels:
                actions = [labels[a - dataset.action_space.start] for a in episode.actions]
            frames = as_frames(episode.observations, axes_of(episode.observations))
            for frame, action, reward in zip(frames[:-1], actions, episode.rewards, strict=True):
                yield Row(frame, action, reward)
            yield Row(frames[-1], last=True)
