# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "ale-py>=0.12.1", "filelock>=3.15", "gymnasium>=1.4", "numpy", "opencv-python-headless",
#     "tensorboard", "torch>=2.11", "tqdm", "tyro>=1.0",
# ]
# ///
"""Scores an encoder by how well a linear layer on it predicts a policy's actions.

The encoder is frozen, so its features are computed once. One linear layer learns the action taken
at each observation of a game's last data checkpoint. The score is the F1 on later observations.

Appendix M of Goulao and Oliveira, "Pretraining the Vision Transformer using self-supervised methods
for vision based Deep Reinforcement Learning", https://arxiv.org/abs/2209.10901

    python linear_probe.py --data data --env-id MsPacman --pretrained runs/tov/encoder.pt

Shapes: N samples, B batch, T tokens, F features, A actions.

The method runs from here to the end of main: settings, the score, Agent and the loop.
After it come the data, encoders and plumbing.
"""

import ctypes
import difflib
import gc
import gzip
import hashlib
import itertools
import json
import math
import os
import platform
import re
import shlex
import shutil
import signal
import sys
import threading
import time
import uuid
import zipfile
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from tokenize import TokenError
from typing import Any, BinaryIO, Literal, NamedTuple, NoReturn

import ale_py
import filelock
import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

# --- Settings: those of the authors' code (mgoulao/Linear-Probing-for-RL), unless noted ---

MOMENTUM = 0.9  # of SGD

# Listing 3.
STACK = 3  # frames in an observation

# The usual Atari protocol. The probe asks the emulator only for the number of actions.
FRAME_SKIP = 4  # emulator frames in an agent step
NOOP_MAX = 30  # a game starts with up to so many idle frames
MAX_FRAMES = 108_000  # emulator frames after which a game is cut off: 30 minutes


@dataclass
class Args:
    """Scores an encoder by how well a linear layer on it predicts a policy's actions."""

    data: Path = Path("data")
    """a folder of games in the DQN Replay format"""
    env_id: str = "MsPacmanNoFrameskip-v4"
    """the game, in any usual spelling, or the name of a folder of your own in --data"""
    checkpoint: int | None = None
    """which of the game's data files to read (default: the last)"""
    pretrained: Path | None = None
    """a file that holds the encoder, ours or another's (default: random weights)"""
    encoder: Literal["vit", "resnet", "nature", "der"] | None = None
    """one of Table 7's encoders, or DER's (default: that of --pretrained, or else vit)"""
    patch_size: int | None = None
    """the ViT's patch size (default: that of --pretrained, or else 8)"""
    freeze_encoder: bool = True
    """train only the linear layer; Table 10's last column does not"""
    label: Literal["newest", "oldest"] = "newest"
    """which frame's action is the label: the paper's newest, or its code's oldest"""
    exp_name: str = ""
    """the name in the run folder and in reports (default: from the encoder and its pretraining)"""
    seed: int = 1
    """seeds the networks and the order of samples"""
    run_dir: Path | None = None
    """the run folder; give the same one again to resume (default: a new one in runs/)"""
    cuda: bool = True
    """use the GPU if there is one"""
    cudagraphs: bool = True
    """on a GPU, replay the update as a CUDA graph"""
    compile: bool = False
    """pass the loss through torch.compile"""
    torch_deterministic: bool = True
    """allow only deterministic cuDNN kernels"""
    checkpoint_every: int = 5_000
    """updates between checkpoints"""

    train_size: int = 100_000
    """observations to train on (Table 10)"""
    test_size: int = 10_000
    """later observations to score on (Table 10)"""
    epochs: int | None = None
    """passes over the training set (appendix M; default: 100, or 300 with the encoder unfrozen)"""
    batch_size: int = 512
    """samples in an update"""
    learning_rate: float = 1e-3
    """SGD's step size"""

    track: bool = False
    """mirror the TensorBoard curves to Weights & Biases (needs: pip install wandb)"""
    wandb_project_name: str = "ssl-rl"
    """the project for --track"""
    wandb_entity: str | None = None
    """the user or team for --track (default: that of your login)"""
    pretrained_key: str | None = None
    """which encoder to take, if --pretrained holds several: a part of its keys, such as teacher"""
    standardize: bool = False
    """scale each feature by the training set's mean and deviation; the paper does not"""

    def __post_init__(self) -> None:
        if self.epochs is None:
            self.epochs = 100 if self.freeze_encoder else 300
        check_args(self)


# --- The score (Table 10) ---


def weighted_f1(predictions: Tensor, labels: Tensor) -> float:
    """Each class's F1, weighted by its share of the labels, as in the authors' code."""
    classes = labels.unique()[:, None]
    predicted = predictions == classes  # [A, N]
    true = labels == classes
    f1 = 2 * (predicted & true).sum(dim=1) / (predicted.sum(dim=1) + true.sum(dim=1))
    return float((f1 * true.sum(dim=1)).sum() / len(labels))


# --- Agent ---


class Standardizer(nn.Module):
    """Ours, for --standardize. On raw features, SGD learns little if they vary little."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.zeros(features))
        self.std = nn.Buffer(torch.ones(features))

    def fit(self, features: Tensor) -> None:
        std, mean = torch.std_mean(features, dim=0, correction=0)
        is_constant = std <= 1e-6 * mean.abs()  # but for rounding, which must not be magnified
        self.mean.copy_(mean)
        self.std.copy_(torch.where(is_constant, 1.0, std))

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean) / self.std


class Agent(nn.Module):
    def __init__(self, args: Args, actions: int, device: torch.device) -> None:
        super().__init__()
        self.frozen = args.freeze_encoder
        self.encoder, features = make_encoder(args.encoder, args.patch_size)
        if args.pretrained:
            weights, *_ = read_encoder(args.pretrained, args.pretrained_key, verbose=True)
            self.encoder.load_state_dict(weights)
        self.linear = nn.Linear(features, actions)
        self.standardizer = Standardizer(features) if args.standardize else nn.Identity()
        self.to(device)

        trained = self.linear if self.frozen else self
        self.optimizer = torch.optim.SGD(
            trained.parameters(), args.learning_rate, momentum=MOMENTUM
        )
        self.optimizers = [self.optimizer]  # those that a checkpoint saves
        self.loss_fn = torch.compile(self.loss, dynamic=False) if args.compile else self.loss

    @torch.no_grad()
    def encode(self, data: "Dataset", index: Tensor) -> Tensor:
        """The features [N, F] of samples [N], in eval mode; the authors' code uses train mode."""
        self.encoder.eval()
        features = self.linear.weight.new_empty(len(index), self.linear.in_features)
        size = 256  # any size gives the same features
        for at in tqdm(range(0, len(index), size), "encoding", leave=False, unit="batch"):
            features[at : at + size] = self.encoder(data.observe(index[at : at + size]))
        return features

    def logits(self, features: Tensor) -> Tensor:  # [B, F] -> [B, A]
        return self.linear(self.standardizer(features))

    def loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        """The inputs are cached features [B, F] or, with the encoder unfrozen, observations."""
        features = inputs if self.frozen else self.encoder(inputs)
        return F.cross_entropy(self.logits(features), labels)

    def update(self, data: "Dataset", features: Tensor | None, index: Tensor) -> dict[str, Tensor]:
        # 1. Predict the action at each sample.
        inputs = data.observe(index) if features is None else features[index]
        loss = self.loss_fn(inputs, data.labels[index])

        # 2. Descend.
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return {"losses/cross_entropy": loss.detach()}


def score(agent: Agent, data: "Dataset", args: Args) -> dict[str, float]:
    """The F1 on the test set, beside those of the majority class and of uniform guesses."""
    train_labels = data.labels[: args.train_size].cpu()
    test_labels = data.labels[args.train_size :].cpu()
    test = torch.arange(args.train_size, len(data.labels), device=data.labels.device)
    predictions = agent.logits(agent.encode(data, test)).argmax(dim=1).cpu()
    majority = train_labels.bincount().argmax().expand(len(test))
    guesses = np.random.default_rng(args.seed).integers(agent.linear.out_features, size=len(test))
    return {
        "f1": weighted_f1(predictions, test_labels),
        "f1_majority": weighted_f1(majority, test_labels),
        "f1_random": weighted_f1(torch.as_tensor(guesses), test_labels),
    }


# --- Training ---


def main(args: Args | None = None) -> None:
    args = args or parse_flags()
    device = set_up(args)
    # No TF32: it rounds away much of the little by which a ViT's features differ between frames.
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    actions = count_actions(args)
    data = Dataset(args, actions, device)
    agent = Agent(args, actions, device)

    with Run(args, args.env_id, device, "model.pt") as run:
        if run.saved and run.saved["data"] != data.checksum:
            data = data_as_first_read(run, actions, device)
        if run.finished:
            agent.load_state_dict(run.saved["weights"])
        elif run.saved:
            run.restore(agent)

        # 1. Encode the training set once, if the encoder is frozen.
        features = None
        if args.freeze_encoder and not run.finished:
            features = agent.encode(data, torch.arange(args.train_size, device=device))
            if isinstance(agent.standardizer, Standardizer):
                agent.standardizer.fit(features)

        # 2. Train. On a GPU, the update is captured once as a CUDA graph, and then replayed.
        update = Graphed(partial(agent.update, data, features), device, args.cudagraphs)
        batches = args.train_size // args.batch_size  # in an epoch
        order = None
        assert args.epochs is not None
        for step in run.steps(args.epochs * batches, agent, data=lambda: data.checksum):
            epoch, batch = divmod(step, batches)
            # The order comes from the seed and the epoch alone, so that runs resume.
            if batch == 0 or order is None:
                order = np.random.default_rng([args.seed, epoch]).permutation(args.train_size)
            first = batch * args.batch_size
            losses = update(order[first : first + args.batch_size])
            if run.every(100):
                run.log(losses | run.speed())
        if not run.finished:
            run.save(run.weights, weights=agent.state_dict(), data=data.checksum)

        # 3. Score.
        outcome = score(agent, data, args)
        run.log({f"eval/{name}": value for name, value in outcome.items()})
        summary = (
            "F1 {f1:.4f} (majority class {f1_majority:.4f}, random classifier {f1_random:.4f})"
        )
        read = {"data_files": [str(data.path)], "data_checksum": data.checksum}
        run.finish(summary.format(**outcome), ["gymnasium", "ale-py"], **outcome, **read)


# --- Data in the DQN Replay format, whose numbered sets of files are called checkpoints ---


NO_ACTION = -1  # imported data has it where none was taken, as at a game's final frame


class Dataset:
    """The training observations, then the test ones, from the game's last checkpoint."""

    def __init__(
        self, args: Args, actions: int, device: torch.device, corrected: bool = True
    ) -> None:
        game = args.env_id.removesuffix("NoFrameskip-v4")
        test_start, needed = split(args)
        self.path = find_file(args, corrected)
        labels = read_actions(self.path)

        rows = min(valid_rows(self.path), needed + needed // 4 + 100)  # some will be padding
        if args.freeze_encoder:
            floats = min(needed, rows) * FEATURES[str(args.encoder)]
        else:
            floats = args.batch_size * activations(args)
        require_memory(rows * 84 * 84 + 4 * floats, device, "--train-size or --batch-size")
        self.frames = torch.empty(rows, 84, 84, dtype=torch.uint8, device=device)
        starts = read_frames(self.path, self.frames, STACK, ring=corrected)
        labelled_frame = STACK - 1 if args.label == "newest" else 0
        starts = starts[labels[starts + labelled_frame] != NO_ACTION]
        if len(starts) < needed:
            problem = (
                f"{self.path} gives {len(starts):,} observations, and --train-size, a gap and"
                f" --test-size need {needed:,}; lower them or change --checkpoint"
            )
            ask_for_data(problem, game, needed, Path(f"{args.data.absolute()}-more"))

        starts = np.concatenate([starts[: args.train_size], starts[test_start:needed]])
        labels = labels[starts + labelled_frame]
        if not np.isin(labels, range(actions)).all():
            sys.exit(f"error: {beside(self.path, 'action')} has actions beyond {game}'s {actions}")
        self.checksum = zlib.crc32(starts.tobytes() + labels.tobytes())
        self.labels = torch.as_tensor(labels.astype(np.int64), device=device)
        self.stacks = torch.as_tensor(starts[:, None] + np.arange(STACK), device=device)
        print(f"{self.path}: {args.train_size:,} samples to train on, {args.test_size:,} to score")

    def observe(self, index: Tensor) -> Tensor:
        """Samples [B] as pixels [B, STACK, 84, 84] in [0, 1]."""
        return self.frames[self.stacks[index]] / 255


def split(args: Args) -> tuple[int, int]:
    """The samples at which the test set starts and ends."""
    gap = max(args.train_size // 10, STACK)  # ours; it keeps the two sets from overlapping
    test_start = args.train_size + gap
    return test_start, test_start + args.test_size


def find_file(args: Args, corrected: bool = True) -> Path:
    """The observation file of --env-id and --checkpoint."""
    found = list_data(args.data)
    game = args.env_id.removesuffix("NoFrameskip-v4")
    if game not in found:
        problem = (
            f"{args.data} holds {', '.join(found)}, not {game}" if found else no_data(args.data)
        )
        ask_for_data(problem, game, split(args)[1], args.data)
    files = found[game]
    if args.checkpoint is None:
        return files[in_time_order(files)[-1] if corrected else max(files)]
    if args.checkpoint not in files:
        sys.exit(f"error: --checkpoint must be one of {sorted(files)}")
    return files[args.checkpoint]


def read_actions(observations: Path) -> np.ndarray:
    if not beside(observations, "action").exists():
        sys.exit(
            f"error: the probe predicts actions, and {beside(observations, 'action')} is missing."
            " Observations alone are enough only for pretraining"
        )
    return read_column(observations, "action")


def count_actions(args: Args) -> int:
    """An Atari game's minimal set. For other data, as many as the largest action calls for."""
    if as_game(args.env_id):
        return gym.spaces.flatdim(make_env(args.env_id).action_space)
    return int(read_actions(find_file(args)).max(initial=0)) + 1


def data_as_first_read(run: "Run", actions: int, device: torch.device) -> Dataset:
    """The oldest runs took 501 for the last checkpoint, and ignored a ring's write position."""
    data = Dataset(run.args, actions, device, corrected=False)
    if data.checksum != run.saved["data"]:
        sys.exit(f"error: {data.path} has changed since {run.folder} began; change --run-dir")
    print("warning: this run goes on with misread data; a new run would not", file=sys.stderr)
    return data


def ask_for_data(problem: str, game: str, samples: int, folder: Path) -> NoReturn:
    if not as_game(game):
        sys.exit(f"error: {problem}")
    steps = samples + samples // 12 + 10  # the first steps of each game make no sample
    flags = ["--env-id", game, "--save-replay", str(folder), "--encoder", "der"]
    command = shlex.join(["python", "rainbow_vit_atari.py", *flags, "--collect-steps", str(steps)])
    sys.exit(f"error: {problem}. To make data:\n{command}")


DATA_FILES = ("observation_*.gz", "$store$_observation_ckpt.*.gz")  # as renamed, and the original
SGI_NUMBERS = {101, 201, 301, 401, 501}  # SGI's download script: checkpoint 1 of runs 1 to 5


def list_data(data: Path) -> dict[str, dict[int, Path]]:
    """Each game's observation files by checkpoint, in either layout; of several runs, the first.

    `data` is a folder of games, or any folder within one game.
    """
    folders: dict[Path, dict[int, Path]] = {}
    for name, depth in itertools.product(
        DATA_FILES, ["", "*/", "*/replay_logs/", "*/*/replay_logs/"]
    ):
        for path in sorted(data.glob(depth + name)):
            if number := re.search(r"[._](\d+)\.gz$", path.name):
                files = folders.setdefault(game_folder(path), {})
                if all(other.parent == path.parent for other in files.values()):
                    files[int(number[1])] = path

    found = {}
    names = [as_game(folder.name) or folder.name for folder in folders]
    for name, (folder, files) in zip(names, folders.items(), strict=True):
        is_unique = names.count(name) == 1  # Pong and pong-v2 each go by their own spelling
        found[name if is_unique else os.path.relpath(folder, data)] = files
    return found


def as_game(text: str) -> str | None:
    with suppress(ValueError):
        return game_name(text)
    return None


def game_folder(observations: Path) -> Path:
    """Pong, of Pong/observation_1.gz and of Pong/1/replay_logs/$store$_observation_ckpt.1.gz."""
    folder = Path(os.path.abspath(observations)).parent
    if folder.name != "replay_logs":
        return folder
    run = folder.parent
    return run.parent if run.name.isdigit() or as_game(run.parent.name) else run


def data_name(text: str, found: dict[str, Any]) -> str:
    """What list_data calls a folder, from its own name or from any spelling of its game."""
    name = text.strip().rstrip("/")
    if text in found or name in found:
        return text if text in found else name
    try:
        return game_name(name)
    except ValueError as error:
        if not found:
            raise
        raise ValueError(f"{error}, and --data holds {', '.join(found)}") from None


def no_data(data: Path) -> str:
    """Why list_data found nothing, and the folders further down in which it would."""
    for depth in range(2, 7):
        paths = [path for name in DATA_FILES for path in data.glob("*/" * depth + name)]
        folders = {data / os.path.relpath(game_folder(path).parent, data) for path in paths}
        if choices := " or ".join(sorted(shlex.quote(str(folder)) for folder in folders)):
            return f"the games are further down than {data}; give --data {choices}"
    if data.is_file():
        return f"--data takes a folder, such as {data.parent}, and {data} is a file"
    return (
        f"{data} holds no <Game>/observation_<N>.gz, nor original DQN Replay files;"
        " rainbow_vit_atari.py --save-replay makes data, and benchmark/import_frames.py converts it"
    )


def in_time_order(files: dict[int, Path]) -> list[int]:
    """A game's checkpoints, without SGI's extra ones. After a 500, though, 501 is just the next."""
    numbers = [n for n in files if n not in SGI_NUMBERS or n - 1 in files]
    return sorted(numbers or files)


def beside(observations: Path, field: str) -> Path:
    """The file of another field, such as the actions, that goes with an observation file."""
    name = observations.name.replace("observation", field)
    return observations.with_name(name.replace("$store$_add_count", "add_count"))


@contextmanager
def unpack(path: Path) -> Iterator[gzip.GzipFile]:
    try:
        with gzip.open(path) as file:
            yield file
    except FileNotFoundError:
        sys.exit(f"error: there is no {path}, which this script needs")
    except (EOFError, zlib.error) as error:
        sys.exit(f"error: {path} is damaged; replace it ({error})")
    except (OSError, ValueError, TypeError, SyntaxError, TokenError) as error:
        sys.exit(f"error: cannot read {path} as DQN Replay data, a gzipped .npy ({error})")


def read_header(file: gzip.GzipFile) -> int:
    """The rows of an observation file, which is left at the first of them."""
    np.lib.format.read_magic(file)
    shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(file)
    if shape[1:] != (84, 84) or dtype != np.uint8 or fortran_order:
        raise ValueError(f"it holds {dtype} {shape}, not uint8 (rows, 84, 84) in C order")
    return shape[0]


def read_column(observations: Path, field: str) -> np.ndarray:
    """The actions or terminals that go with an observation file."""
    with unpack(observations) as file:
        rows = read_header(file)
    with unpack(beside(observations, field)) as file:
        column = np.lib.format.read_array(file)
        if column.shape != (rows,):
            raise ValueError(f"its shape is {column.shape}; {observations.name} has {rows} rows")
    return column


def valid_rows(observations: Path) -> int:
    """Dopamine saved its whole ring: the rows that it had not filled, and the last, are stale."""
    with unpack(observations) as file:
        rows = read_header(file)
    if rows == 1_000_000:  # the size of its ring
        rows -= 1
    added = rows_added(observations)
    return rows if added is None else min(added, rows)


def rows_added(observations: Path) -> int | None:
    """How many rows were ever written to the ring, where a file says so."""
    if not beside(observations, "add_count").exists():
        return None
    with unpack(beside(observations, "add_count")) as file:
        return max(int(np.lib.format.read_array(file).item()), 0)


def read_frames(observations: Path, out: Tensor, span: int, ring: bool = True) -> np.ndarray:
    """Streams a file's first rows into `out`, and returns where `span` rows make one sample."""
    terminal = np.zeros(len(out), bool)
    if beside(observations, "terminal").exists():
        terminal = read_column(observations, "terminal")[: len(out)] > 0
    blank = np.zeros(len(out), bool)
    with unpack(observations) as file:
        capacity = read_header(file)
        added = rows_added(observations)
        if ring and added and added > capacity:
            # With 80 rows written to a ring of 60, row 19 is the newest and row 20 the oldest.
            terminal |= np.arange(len(out)) == (added - 1) % capacity
        for at in tqdm(range(0, len(out), 1000), str(observations), leave=False, unit="k rows"):
            rows = slice(at, at + 1000)
            chunk = np.empty(out[rows].shape, np.uint8)
            if file.readinto(chunk.data.cast("B")) < chunk.size:
                raise EOFError("it is cut short")
            out[rows] = torch.from_numpy(chunk)
            blank[rows] = ~chunk.any(axis=(1, 2))
        file.read(1)  # at the end of the file, this checks its CRC
    return whole_spans(blank, terminal, span)


def whole_spans(blank: np.ndarray, terminal: np.ndarray, span: int) -> np.ndarray:
    """The first rows of all runs of `span` rows that lie in one game and hold no padding."""
    ends = blank | terminal
    ends_before = np.cumsum(ends) - ends  # equal for two rows with no end between them
    first = np.arange(len(blank) - span + 1)
    last = first + span - 1
    return first[(ends_before[first] == ends_before[last]) & ~blank[last]]


def game_name(text: str) -> str:
    """KungFuMaster, from kung_fu_master, ALE/KungFuMaster-v5, KungFuMasterNoFrameskip-v4, ..."""
    names = [id.removeprefix("ALE/").removesuffix("-v5") for id in gym.registry if "ALE/" in id]
    games = {name.lower(): name for name in names}
    key = re.sub(r"^ale/|noframeskip|deterministic|-v\d$|[\W_]", "", text.strip().lower())
    if key not in games:
        nearest = difflib.get_close_matches(key, games, n=1, cutoff=0)[0]
        raise ValueError(f"unknown game {text!r}; the nearest is {games[nearest]}")
    return games[key]


def make_env(env_id: str, sticky: float = 0.0) -> gym.Env:
    """A whole game in grey 84x84 frames, with the minimal action set and unclipped rewards."""
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    env = gym.make(
        f"ALE/{game_name(env_id)}-v5",
        frameskip=1,
        repeat_action_probability=sticky,
        max_num_frames_per_episode=MAX_FRAMES,
        obs_type="grayscale",
        render_mode="rgb_array",
    )
    has_noop = env.get_wrapper_attr("get_action_meanings")()[0] == "NOOP"
    noop_max = NOOP_MAX if has_noop else 0
    return gym.wrappers.AtariPreprocessing(env, noop_max=noop_max, frame_skip=FRAME_SKIP)


# --- Encoders (Table 7), with the authors' parameter names ---

# ViT-tiny (Touvron et al., 2021).
VIT_WIDTH = 192
VIT_HEADS = 3
VIT_DEPTH = 12
PATCH_SIZE = 8  # the default, from Table 1
FEATURES = {"vit": VIT_WIDTH, "resnet": 512 * 6 * 6, "nature": 64 * 7 * 7, "der": 64 * 3 * 3}


class Block(nn.Module):
    """A pre-norm transformer block."""

    def __init__(self) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(VIT_WIDTH, eps=1e-6)
        self.norm2 = nn.LayerNorm(VIT_WIDTH, eps=1e-6)
        self.attn = nn.ModuleDict()
        self.attn["qkv"] = nn.Linear(VIT_WIDTH, 3 * VIT_WIDTH)
        self.attn["proj"] = nn.Linear(VIT_WIDTH, VIT_WIDTH)
        self.mlp = nn.Sequential()
        self.mlp.add_module("fc1", nn.Linear(VIT_WIDTH, 4 * VIT_WIDTH))
        self.mlp.add_module("gelu", nn.GELU())
        self.mlp.add_module("fc2", nn.Linear(4 * VIT_WIDTH, VIT_WIDTH))
        self.drop_path: nn.Module = nn.Identity()  # DINO's student puts stochastic depth here

    def qkv(self, x: Tensor) -> Tensor:
        """Queries, keys and values: [B, T, F] -> [3, B, heads, T, F / heads]."""
        qkv = self.attn["qkv"](self.norm1(x))
        qkv = qkv.unflatten(2, (3, VIT_HEADS, -1))  # [B, T, (q, k, v), heads, F / heads]
        return qkv.permute(2, 0, 3, 1, 4)

    def forward(self, x: Tensor, keep: int | None = None) -> Tensor:
        """[B, T, F] -> the same, or only its first `keep` tokens."""
        q, k, v = self.qkv(x)
        attended = F.scaled_dot_product_attention(q[:, :, :keep], k, v)
        attended = attended.transpose(1, 2).flatten(2)  # the heads side by side: [B, T, F]
        x = x[:, :keep] + self.drop_path(self.attn["proj"](attended))
        return x + self.drop_path(self.mlp(self.norm2(x)))


class ViT(nn.Module):
    """ViT-tiny. As in the authors' code, its position table is sized for 224x224 images."""

    def __init__(self, patch_size: int) -> None:
        super().__init__()
        self.grid = 224 // patch_size
        self.cls_token = nn.Parameter(0.02 * torch.randn(1, 1, VIT_WIDTH))
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, 1 + self.grid**2, VIT_WIDTH))
        self.patch_embed = nn.ModuleDict()
        self.patch_embed["proj"] = nn.Conv2d(3, VIT_WIDTH, patch_size, stride=patch_size)
        self.blocks = nn.ModuleList(Block() for _ in range(VIT_DEPTH))
        self.norm = nn.LayerNorm(VIT_WIDTH, eps=1e-6)
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.normal_(layer.weight, std=0.02)
                nn.init.zeros_(layer.bias)

    def positions(self, side: int) -> Tensor:
        """The table resampled to side x side patches: [1, 1 + side^2, F].

        Resampling is linear, so it is one matrix, found by resampling the identity, on each axis.
        """
        eye = torch.eye(self.grid, device=self.pos_embed.device)[None, None]
        scale = ((side + 0.1) / self.grid, 1.0)  # the 0.1 is the authors', and shifts the samples
        resample = F.interpolate(eye, scale_factor=scale, mode="bicubic")[0, 0]  # [side, grid]
        table = resample @ self.pos_embed[0, 1:].view(self.grid, -1)  # [side, grid * F]
        table = resample @ table.view(side, self.grid, VIT_WIDTH)  # [side, side, F]
        return torch.cat([self.pos_embed[:, :1], table.view(1, -1, VIT_WIDTH)], dim=1)

    def tokens(self, obs: Tensor) -> Tensor:
        """What the last block reads: [B, 3, H, H] -> [B, T, F], the class token first."""
        patches = self.patch_embed["proj"](obs)  # [B, F, side, side]
        class_token = self.cls_token.expand(len(obs), 1, VIT_WIDTH)
        x = torch.cat([class_token, patches.flatten(2).mT.float()], dim=1)
        x = x + self.positions(side=patches.shape[-1])
        for block in self.blocks[:-1]:
            x = block(x)
        return x

    def forward(self, obs: Tensor) -> Tensor:
        """The representation is the class token, so the last block computes no other."""
        class_token = self.blocks[-1](self.tokens(obs), keep=1)[:, 0]
        return self.norm(class_token)


class InvertedResidual(nn.Module):
    """Appendix C's block."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.downsample: nn.Module = nn.Identity()
        if stride > 1:
            self.downsample = nn.Conv2d(inputs, outputs, kernel_size=3, stride=stride, padding=1)
        wide = 2 * inputs
        self.conv = nn.Sequential(
            nn.Conv2d(inputs, wide, kernel_size=1),
            nn.BatchNorm2d(wide),
            nn.ReLU(),
            nn.Conv2d(wide, wide, kernel_size=3, stride=stride, padding=1, groups=wide),
            nn.BatchNorm2d(wide),
            nn.ReLU(),
            nn.Conv2d(wide, outputs, kernel_size=1),
            last_norm := nn.BatchNorm2d(outputs),
        )
        nn.init.zeros_(last_norm.weight)  # so that the block starts as its shortcut
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, mode="fan_out")
                if layer is not self.downsample:
                    layer.weight.data *= 12**-0.25  # the authors' scale, for 12 blocks

    def forward(self, x: Tensor) -> Tensor:
        return self.downsample(x) + self.conv(x)


class ResNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for inputs, outputs in itertools.pairwise([3, 64, 128, 256, 512]):
            group = nn.Sequential(
                InvertedResidual(inputs, outputs, stride=2),
                InvertedResidual(outputs, outputs, stride=1),
                InvertedResidual(outputs, outputs, stride=1),
            )
            self.layers.append(group)

    def forward(self, obs: Tensor) -> Tensor:
        return self.layers(obs).flatten(1)


def make_encoder(name: str | None, patch_size: int | None) -> tuple[nn.Module, int]:
    """An encoder from [B, 3, 84, 84] in [0, 1] to [B, F], and its F."""
    if name == "vit":
        return ViT(PATCH_SIZE if patch_size is None else patch_size), FEATURES[name]
    if name == "resnet":
        return ResNet(), FEATURES[name]
    if name == "nature":  # Mnih et al., 2015
        nature = nn.Sequential(
            nn.Conv2d(3, 32, kernel_size=8, stride=4),
            nn.ReLU(),
            nn.Conv2d(32, 64, kernel_size=4, stride=2),
            nn.ReLU(),
            nn.Conv2d(64, 64, kernel_size=3, stride=1),
            nn.ReLU(),
            nn.Flatten(),
        )
        return nature, FEATURES[name]
    if name == "der":  # van Hasselt et al., 2019
        der = nn.Sequential(
            nn.Conv2d(3, 32, kernel_size=5, stride=5),
            nn.ReLU(),
            nn.Conv2d(32, 64, kernel_size=5, stride=5),
            nn.ReLU(),
            nn.Flatten(),
        )
        return der, FEATURES[name]
    raise ValueError(f"make_encoder has no branch for {name!r}")


def encoder_label(args: Args) -> str:
    """Completes --encoder and --patch-size, and names them: vit, vit10, resnet, ..."""
    if args.encoder is None:
        args.encoder = "vit"
    if args.encoder == "vit" and args.patch_size is None:
        args.patch_size = PATCH_SIZE
    if args.patch_size and (args.encoder != "vit" or args.patch_size > 84):
        raise ValueError("--patch-size needs --encoder vit, and is at most 84")
    if args.patch_size in (None, PATCH_SIZE):
        return args.encoder
    return f"{args.encoder}{args.patch_size}"


def activations(args: Args) -> int:
    """About how many numbers the encoder keeps for the backward pass of one image."""
    if args.patch_size:  # which only the ViT has
        tokens = 1 + (84 // args.patch_size) ** 2
        return VIT_DEPTH * 16 * tokens * VIT_WIDTH  # a block keeps 16 times its input
    return 6_000_000 if args.encoder == "resnet" else 50_000  # counted, and rounded up


# --- Finding the encoder in the file that --pretrained names ---


class Candidate(NamedTuple):
    """The tensors behind one prefix of a file, held against one encoder."""

    place: str  # the prefix, such as teacher.backbone; a dot stands for none
    name: str
    patch_size: int | None
    weights: dict[str, Tensor]
    misfits: list[str]  # the keys that are missing, extra or of another shape, and which of these
    left_out: list[str]  # what stands beside the encoder, such as a head


def read_encoder(
    path: Path, key: str | None = None, verbose: bool = False
) -> tuple[dict[str, Tensor], str, int | None, str]:
    """A file's weights, the encoder and patch size that they fit exactly, and their method."""
    saved = load_foreign(path)
    tensors = dict(named_tensors(saved))
    candidates = [compare(tensors, *start) for start in encoder_starts(tensors)]
    if not candidates:
        some = ", ".join(map(str, list(tensors or saved)[:3]))
        raise ValueError(f"{path} fits no encoder ({', '.join(FEATURES)}); its keys begin: {some}")
    if all(each.misfits for each in candidates):
        nearest = max(candidates, key=lambda each: len(each.weights) - len(each.misfits))
        problem = f"the nearest, {nearest.name}, differs at {nearest.misfits[0]}"
        raise ValueError(f"{path} fits no encoder: {problem}")

    found = choose([each for each in candidates if not each.misfits], path, key)
    if not all(x.isfinite().all() for x in found.weights.values()):
        raise ValueError(f"{path} holds weights that are not finite")
    if verbose:
        rest = f", without {', '.join(found.left_out)}" if found.left_out else ""
        print(f"Took the {found.name} encoder at {found.place!r} in {path}{rest}")
    method = saved.get("method", path.stem) if "script" in saved else path.stem
    return found.weights, found.name, found.patch_size, method


class Ignored:
    """Stands in for the classes and functions that a file names, so that none of them runs."""

    def __init__(self, *_: Any) -> None: ...

    def __setstate__(self, _: Any) -> None: ...


class PlainDict:
    """Stands in for a library's own kind of dictionary, which torch would refuse to fill."""

    def __new__(cls, *_: Any) -> Any:
        return OrderedDict()


def load_foreign(path: Path) -> dict[str, Any]:
    """Like load, for files with settings beside their weights, such as DINO's Namespace."""
    stand_ins: list[Any] = [(Ignored, "argparse.Namespace")]  # torch cannot scan its old format
    with suppress(Exception):  # load says what is wrong with the file
        for name in torch.serialization.get_unsafe_globals_in_checkpoint(path):
            stand_ins.append((PlainDict if "dict" in name.lower() else Ignored, name))
    with torch.serialization.safe_globals(stand_ins):
        return load(path)


def named_tensors(tree: dict, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """{"teacher": {"norm.bias": x}, "epoch": 3} gives ("teacher.norm.bias", x)."""
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from named_tensors(value, f"{prefix}{key}.")
        elif isinstance(value, Tensor):
            yield f"{prefix}{key}", value


def encoder_shapes(name: str, patch_size: int | None) -> dict[str, tuple[int, ...]]:
    with torch.device("meta"):
        encoder, _ = make_encoder(name, patch_size)
    return {key: tuple(value.shape) for key, value in encoder.state_dict().items()}


def encoder_starts(tensors: dict[str, Tensor]) -> Iterator[tuple[str, str, int | None]]:
    """The prefix, encoder and patch size wherever a key is that of an encoder's first filters."""
    for name in FEATURES:
        first = next(key for key, shape in encoder_shapes(name, None).items() if len(shape) == 4)
        for key, filters in tensors.items():
            if f".{key}".endswith(f".{first}") and filters.ndim == 4:
                yield key.removesuffix(first), name, filters.shape[-1] if name == "vit" else None


def compare(tensors: dict[str, Tensor], prefix: str, name: str, patch: int | None) -> Candidate:
    """An extra key beside the encoder's layers is a head. Within them, it is another network."""
    expected = encoder_shapes(name, patch)
    layers = {key.split(".")[0] for key in expected}
    behind = {key.removeprefix(prefix): x for key, x in tensors.items() if key.startswith(prefix)}
    for key, x in behind.items():  # no head has these: more convolutions, tokens or an early norm
        is_convolution = key[:1].isdigit() and x.ndim == 4
        if is_convolution or re.match(r"(?!mask)\w*tokens?$|norm_pre\.", key):
            layers.add(key.split(".")[0])
    weights = {key: x for key, x in behind.items() if key.split(".")[0] in layers}
    left_out = sorted({key.split(".")[0] for key in behind} - layers)

    misfits = []
    for key in expected | weights:
        if key not in weights:
            misfits.append(f"{prefix + key!r}, which is missing")
        elif key not in expected:
            misfits.append(f"{prefix + key!r}, which is extra")
        elif (shape := tuple(weights[key].shape)) != expected[key]:
            misfits.append(f"{prefix + key!r}, which is {shape} and not {expected[key]}")
    return Candidate(prefix.removesuffix(".") or ".", name, patch, weights, misfits, left_out)


def choose(found: list[Candidate], path: Path, key: str | None) -> Candidate:
    """The one encoder whose place is `key`, or has it as a part. Equal copies count as one."""
    chosen = found
    if key:
        exact = [each for each in found if each.place == key]
        chosen = exact or [each for each in found if f".{key}." in f".{each.place}."]

    def is_copy(other: Candidate) -> bool:
        first = chosen[0].weights
        return all(k in first and torch.equal(x, first[k]) for k, x in other.weights.items())

    if not chosen or not all(map(is_copy, chosen[1:])):
        places = ", ".join(f"{each.place!r} ({each.name})" for each in found)
        raise ValueError(f"{path} holds encoders at {places}; name one with --pretrained-key")
    return chosen[0]


def pretrained_label(args: Args) -> str:
    """Takes --encoder and --patch-size from --pretrained, and adds its method: vit-dino, ..."""
    if not args.pretrained:
        if args.pretrained_key:
            raise ValueError("--pretrained-key needs --pretrained")
        return encoder_label(args)
    _, name, patch_size, method = read_encoder(args.pretrained, args.pretrained_key)
    if args.pretrained_key:
        method += f"-{args.pretrained_key}"
    for key, found in {"encoder": name, "patch_size": patch_size}.items():
        given = getattr(args, key)
        if given not in (None, found):
            raise ValueError(f"{flag(key)} is {given}, but in {args.pretrained} it is {found}")
        setattr(args, key, found)
    return f"{encoder_label(args)}-{method}"


# --- Checking the flags ---


def check_args(args: Args) -> None:
    """Completes names and paths, and refuses what makes no sense. Other flags have no limits."""
    require_positive(args, "train_size", "test_size", "epochs", "batch_size", "learning_rate")
    require_positive(args, "patch_size", "checkpoint_every")
    require_positive(args, "seed", "checkpoint", or_zero=True)
    if args.train_size < args.batch_size:
        raise ValueError("--train-size must be at least --batch-size")
    if args.standardize and not args.freeze_encoder:
        raise ValueError("--standardize needs a frozen encoder, whose features stay as they are")

    args.run_dir = as_path(args.run_dir)
    args.data = as_path(args.data)
    game = data_name(args.env_id, list_data(args.data))
    args.env_id = f"{game}NoFrameskip-v4" if as_game(game) == game else game
    args.pretrained = as_path(args.pretrained)
    label = pretrained_label(args)
    if not args.exp_name:
        args.exp_name = f"probe-{label}"
        if not args.freeze_encoder:
            args.exp_name += "-unfrozen"
        if args.label == "oldest":
            args.exp_name += "-oldest"
        if args.standardize:
            args.exp_name += "-standardized"


def parse_flags() -> Args:
    """Reads the command line. A command, unlike a caller of main, wants no tracebacks."""

    def thread_failed(failure: threading.ExceptHookArgs) -> None:
        if not isinstance(failure.exc_value, OSError):  # TensorBoard passes those on to Run
            threading.__excepthook__(failure)

    threading.excepthook = thread_failed
    signal.signal(signal.SIGINT, lambda number, _: sys.exit(128 + number))
    return tyro.cli(Args)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def as_path(value: Any) -> Any:
    """Saved flags hold their paths as text. None stays None."""
    return None if value is None else Path(os.path.expanduser(value))


def require_positive(args: Args, *names: str, or_zero: bool = False, most: int = 2**31 - 1) -> None:
    """Refuses a flag outside (0, most], or [0, most]. One that is None passes."""
    for name in names:
        value = getattr(args, name)
        if value is None or 0 < value <= most or (or_zero and value == 0):
            continue
        bracket = "[" if or_zero else "("
        raise ValueError(f"{flag(name)} must be in {bracket}0, {most}]")


# --- Plumbing, the same in every script: the device and CUDA graphs ---


def gpu_problem() -> str:
    """Why the GPU cannot be used, and the cure. Empty if it can, or if there is none."""
    if not torch.backends.cuda.is_built() and shutil.which("nvidia-smi"):
        return "This PyTorch was built without CUDA. Install one of its CUDA builds."
    try:
        if torch.cuda.device_count() > 0:  # it counts even a card whose driver is too old
            torch.ones(1, device="cuda").item()
    except RuntimeError as error:
        return (
            f"{str(error).splitlines()[0]}\nAn old driver, or 'no kernel image', needs a PyTorch"
            " built for it. The CUDA 12.6 build serves drivers from 525 on, and a V100 or P100."
        )
    return ""


def set_up(args: Args) -> torch.device:
    """Seeds torch, and picks and tunes the device."""
    torch.manual_seed(args.seed)
    if args.cuda and (problem := gpu_problem()):
        if torch.cuda.is_available():
            sys.exit(f"error: the GPU cannot be used; mend it, or pass --no-cuda.\n{problem}")
        rule = "!" * 80
        warning = "WARNING: the GPU cannot be used, so this runs on the CPU, many times slower."
        print(rule, warning, problem, rule, sep="\n", file=sys.stderr)

    if args.cuda and torch.cuda.is_available():
        torch.backends.cudnn.deterministic = args.torch_deterministic
        torch.backends.cudnn.benchmark = not args.torch_deterministic
        torch.backends.cuda.enable_cudnn_sdp(False)  # not deterministic, and faulty for one query
        torch.set_float32_matmul_precision("high")  # TF32: 10 bits of mantissa, as in float16
        return torch.device("cuda")

    if platform.libc_ver()[0] == "glibc":  # keep freed memory: the next update needs it again
        ctypes.CDLL(None).mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD
        ctypes.CDLL(None).mallopt(-4, 0)  # M_MMAP_MAX
    return torch.device("cpu")


def memory_of(device: torch.device) -> float:
    """The bytes that data may take on a device, leaving some for the work."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        return 0.9 * (torch.cuda.mem_get_info()[0] + cached)
    return 0.9 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def require_memory(size: int, device: torch.device, flags: str) -> None:
    """Announces what fits too, since a cluster's own limit kills without a word."""
    room = memory_of(device)
    if size > room:
        sys.exit(
            f"error: this needs {size / 1e9:.1f} GB and the {device.type} has room for"
            f" {room / 1e9:.1f}; lower {flags}, or find more memory"
        )
    print(f"Allocating {size / 1e9:.2f} GB on the {device.type}, set by {flags}", flush=True)


class Graphed:
    """Calls a function on device copies of its inputs; on a GPU, as one replayed CUDA graph.

    The function must keep its shapes, change its state in place and read nothing back to the host.
    Whatever varies goes in as an input. Each call overwrites the outputs of the one before.
    """

    def __init__(self, function: Callable, device: torch.device, enabled: bool) -> None:
        self.function = function
        self.device = device
        self.stream = torch.cuda.Stream() if enabled and device.type == "cuda" else None
        self.inputs: list[Tensor] = []
        self.calls = 0

    def __call__(self, *values: Any) -> Any:
        self.copy_in([torch.as_tensor(value) for value in values])
        self.calls += 1
        if self.stream is None:
            return self.function(*self.inputs)
        if self.calls <= 3:  # real calls, in which libraries and optimisers allocate their state
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                self.outputs = self.function(*self.inputs)
            torch.cuda.current_stream().wait_stream(self.stream)
            return self.outputs
        if self.calls == 4:  # capturing executes nothing, so this call is replayed too
            gc.collect()  # a compiled kernel that is freed during the capture would end it
            self.graph = torch.cuda.CUDAGraph()
            try:
                with torch.cuda.graph(self.graph, stream=self.stream):
                    self.outputs = self.function(*self.inputs)
            except RuntimeError as error:
                raise RuntimeError("CUDA graph capture failed; use --no-cudagraphs") from error
        self.graph.replay()
        return self.outputs

    def copy_in(self, tensors: list[Tensor]) -> None:
        """A graph reads fixed tensors. A value that they cannot hold (0.5 after 0) starts anew."""
        fits = len(tensors) == len(self.inputs) and all(
            x.shape == fixed.shape and torch.promote_types(x.dtype, fixed.dtype) == fixed.dtype
            for fixed, x in zip(self.inputs, tensors, strict=True)
        )
        if not fits:
            self.inputs = [torch.empty_like(x, device=self.device) for x in tensors]
            self.calls = 0
        for fixed, x in zip(self.inputs, tensors, strict=True):
            if fixed.is_cuda and x.is_cpu:
                x = x.pin_memory()  # so that the copy does not wait for the GPU
            fixed.copy_(x, non_blocking=True)


# --- Plumbing, the same in every script: files and the run folder ---

SCRIPT = Path(__file__).stem
SCRIPT_SHA256 = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()  # before any later edit
FORMAT = 1  # of every file written
# A pattern for the flags that change nothing learnt, and so may differ when a run is resumed.
FREE_FLAGS = (
    r"run_dir|cuda|cudagraphs|compile|torch_deterministic|checkpoint_every|eval_\w+|recompute"
    r"|capture_video|dormant_threshold|save_replay|collect_steps|track|wandb_\w+"
)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as the latter
        sys.exit(f"\nerror: cannot write {path}; is the disk full, or read-only? ({error})")


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """Writes a file that appears whole or not at all."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.partial")
    with writing(path):
        try:
            with draft.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def load(path: Path) -> dict[str, Any]:
    if not path.is_file():
        sys.exit(f"error: {path} is not a file")
    if not os.access(path, os.R_OK):
        sys.exit(f"error: you have no permission to read {path}")
    try:
        saved = dict(torch.load(path, "cpu", weights_only=True))
    except Exception:  # torch.load has no error type of its own
        with path.open("rb") as file:  # torch.save writes a zip archive
            cut_short = file.read(2) in (b"", b"PK") and not zipfile.is_zipfile(file)
        if cut_short:
            sys.exit(f"error: {path} is damaged; replace it, or delete it and make it again")
        sys.exit(
            f"error: {path} is not a dictionary of tensors that loads safely, like a state_dict"
        )
    if isinstance(saved.get("format"), int) and saved["format"] > FORMAT:
        sys.exit(f"error: {path} has format {saved['format']}; it needs a newer {SCRIPT}.py")
    return saved


def make_folder(folder: Path, what: str, option: str) -> None:
    try:
        for path in folder, *folder.parents:
            if path.is_symlink() and not path.exists():
                sys.exit(f"error: {path} links to the missing {path.readlink()}; make that folder")
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"error: cannot write {what} ({error}); change {option}")


def new_folder(name: str) -> Path:
    """runs/{name}__{time}, waiting for a second that no other run has taken."""
    make_folder(Path("runs"), "the run folder", "--run-dir")
    name = name.replace("/", "-").replace("\\", "-")
    while True:
        folder = Path("runs", f"{name}__{int(time.time())}")
        with suppress(FileExistsError):
            folder.mkdir()
            return folder
        time.sleep(0.2)


def flags_of(args: Args) -> dict[str, Any]:
    """The flags as they are saved: paths become text, and tuples lists."""
    return json.loads(json.dumps(asdict(args), default=str))


def changed_flags(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [
        f"{flag(name)} was {value}"
        for name, value in before.items()
        if value != now.get(name) and not re.fullmatch(FREE_FLAGS, name)
    ]


def markdown_table(flags: dict[str, Any]) -> str:
    escapes = str.maketrans({mark: "\\" + mark for mark in "\\|*_`<["})
    rows = [f"|{name}|{str(value).translate(escapes)}|" for name, value in flags.items()]
    return "\n".join(["|flag|value|", "|-|-|", *rows])


def start_tracking(args: Args, run_id: str) -> Any:
    """Weights & Biases copies what TensorBoard writes. The id keeps a resumed run one run."""
    try:
        import wandb
    except ModuleNotFoundError:
        sys.exit("error: --track needs Weights & Biases; pip install wandb")
    try:
        return wandb.init(
            project=args.wandb_project_name,
            entity=args.wandb_entity,
            name=f"{args.exp_name}__{args.seed}",
            config=flags_of(args),
            id=run_id,
            resume="allow",
            allow_val_change=True,
            sync_tensorboard=True,
        )
    except wandb.Error as error:
        sys.exit(f"error: --track cannot start ({error}); WANDB_MODE=offline needs no server")


class Run:
    """The run folder: curves, a checkpoint while training, and at the end weights and results."""

    def __init__(self, args: Args, name: str, device: torch.device, weights: str) -> None:
        self.args = args
        self.name = name
        self.flags = flags_of(args)
        self.gpu = device.type == "cuda"
        self.device_name = torch.cuda.get_device_name() if self.gpu else "cpu"
        self.training = False
        self.signal = 0  # the number of the one that asked for a stop
        self.handlers = {n: signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM)}
        self.resources = ExitStack()  # gives back the lock, the tracking and those handlers
        with self.resources:
            self.open_folder(weights)
            self.open_curves()
            for number, handler in self.handlers.items():
                signal.signal(number, self.stop)
                self.resources.callback(signal.signal, number, handler)
            self.resources = self.resources.pop_all()  # nothing failed, so keep them
        print(f"{args.exp_name} on {name}, device {self.device_name}, in {self.folder}", flush=True)

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, *_: Any) -> None:
        self.resources.close()

    def open_folder(self, weights: str) -> None:
        """Takes the folder for this process, and reads what earlier starts left there."""
        args = self.args
        try:
            self.folder = args.run_dir or new_folder(f"{self.name}__{args.exp_name}__{args.seed}")
            make_folder(self.folder, "the run folder", "--run-dir")
            lock_file = self.folder.resolve() / ".lock"  # the system unlocks it if we are killed
            lock = filelock.FileLock(lock_file, timeout=0, is_singleton=True)
            lock.acquire()
        except filelock.Timeout:
            sys.exit(f"error: another process is running in {self.folder}; change --run-dir")
        except OSError as error:
            sys.exit(f"error: cannot write the run folder ({error}); change --run-dir")
        self.resources.callback(lock.release, force=True)
        self.resources.callback(lock_file.unlink, missing_ok=True)

        self.checkpoint = self.folder / "checkpoint.pt"
        self.weights = self.folder / weights
        self.finished = self.weights.exists()
        self.saved = self.read(self.weights if self.finished else self.checkpoint)
        self.hashes = self.check_hashes()
        self.evaluations = self.read_evaluations()
        self.step: int = self.saved.get("step", 0)
        self.owes_evaluation: bool = self.saved.get("owes_evaluation", False)
        self.began = time.time() - self.saved.get("seconds", 0)
        self.id: str = self.saved.get("run_id", uuid.uuid4().hex)
        for draft in self.folder.glob(".*.partial"):  # those that a kill left
            draft.unlink()

    def open_curves(self) -> None:
        if self.args.track:
            self.resources.callback(start_tracking(self.args, self.id).finish)
        with writing(self.folder):  # purge_step hides what was logged after the checkpoint
            self.writer = SummaryWriter(
                self.folder.absolute(), purge_step=self.step + 1, flush_secs=10
            )
            self.writer.add_text("hyperparameters", markdown_table(self.flags), self.step)

    def read(self, path: Path) -> dict[str, Any]:
        """What an earlier start of this same run saved, if anything."""
        foreign = f"error: {self.folder} is not a run of {SCRIPT}.py"
        if not path.exists():
            if (self.folder / "results.json").exists():
                sys.exit(f"{foreign}, or its {self.weights.name} is missing; change --run-dir")
            return {}
        saved = load(path)
        if saved.get("script") != SCRIPT:
            sys.exit(f"{foreign}; change --run-dir")

        changed = changed_flags(saved["args"], self.flags)
        if not changed and self.flags.keys() - saved["args"].keys():
            # The script has gained flags since. For the saved run they had their defaults, except
            # that the card used to choose bfloat16, so that --bf16 may have either value.
            before = {"bf16": self.flags.get("bf16")} | saved["args"]
            kept = {name: x for name, x in before.items() if name in self.flags}
            changed = changed_flags(flags_of(Args(**kept)), self.flags)
        if changed:
            sys.exit(f"error: in {self.folder}, {', '.join(changed)}; keep it or change --run-dir")
        return saved

    def check_hashes(self) -> dict[str, Any]:
        """The hashes of each version of the script that has run here, and of --pretrained."""
        path = getattr(self.args, "pretrained", None)
        pretrained = hashlib.sha256(path.read_bytes()).hexdigest() if path else None
        if not self.saved:
            return {"script_sha256": [SCRIPT_SHA256], "pretrained_sha256": pretrained}

        first_pretrained = self.saved.get("pretrained_sha256")  # the oldest files have no hashes
        if first_pretrained not in (None, pretrained):
            sys.exit(f"error: {path} has changed since {self.folder} began; change --run-dir")
        scripts = self.saved.get("script_sha256", [None])
        if scripts[-1] != SCRIPT_SHA256:
            print(f"warning: {SCRIPT}.py has changed since this run was saved", file=sys.stderr)
            scripts = [*scripts, SCRIPT_SHA256]
        return {"script_sha256": scripts, "pretrained_sha256": first_pretrained}

    def read_evaluations(self) -> list[dict[str, Any]]:
        """All that results.json holds now, oldest first."""
        path = self.folder / "results.json"
        try:
            latest = dict(json.loads(path.read_bytes()))
        except FileNotFoundError:
            return []
        except (OSError, TypeError, ValueError) as error:
            sys.exit(f"error: cannot read {path} ({error}); move it away, and a new one is made")
        return [*latest.pop("earlier_evaluations", []), latest]

    def restore(self, agent: Agent) -> None:
        """Goes on from the checkpoint. Call it last: it sets the random generators."""
        agent.load_state_dict(self.saved["agent"])
        for optimizer, state in zip(agent.optimizers, self.saved["optimizers"], strict=True):
            optimizer.load_state_dict(state)
        torch.set_rng_state(self.saved["rng"])
        if self.gpu and self.saved["cuda_rng"] is not None:
            torch.cuda.set_rng_state(self.saved["cuda_rng"])

    def save(self, path: Path, **contents: Any) -> None:
        header = {
            "format": FORMAT,
            "script": SCRIPT,
            "args": self.flags,
            "step": self.step,
            "device": self.device_name,
            "seconds": time.time() - self.began,
            "run_id": self.id,
        }
        with atomic(path) as file:
            torch.save(header | self.hashes | contents, file)

    def save_checkpoint(self, agent: Agent, state: dict[str, Any]) -> None:
        for tensors in agent.state_dict(), state.get("replay", {}):
            self.check(
                {name: float(x.sum()) for name, x in tensors.items() if x.is_floating_point()}
            )
        with writing(self.folder):
            self.writer.flush()
        self.save(
            self.checkpoint,
            agent=agent.state_dict(),
            optimizers=[optimizer.state_dict() for optimizer in agent.optimizers],
            rng=torch.get_rng_state(),
            cuda_rng=torch.cuda.get_rng_state() if self.gpu else None,
            owes_evaluation=self.owes_evaluation,
            **state,
        )

    def steps(self, total: int, agent: Agent, **state: Callable) -> Iterator[int]:
        """Yields the number of steps taken so far, which is 1 less than self.step, until `total`.

        Between some steps it saves the agent, and whatever the functions in `state` return.
        """
        self.total = total
        self.training = True
        self.logged = (self.step, time.time())
        pace: dict[str, Any] = {"mininterval": 1, "miniters": 1, "smoothing": 0.9}
        remaining = range(self.step, total)
        self.bar = tqdm(
            remaining, "training", total, initial=self.step, disable=self.finished, **pace
        )
        for step in self.bar:
            self.step = step + 1
            yield step
            stopping = self.signal  # read once: a signal may come at any moment
            if stopping or self.every(self.args.checkpoint_every):
                self.save_checkpoint(agent, {name: get() for name, get in state.items()})
            if stopping:
                self.close_curves()
                break
        self.training = False
        if self.signal:
            self.stop(self.signal)

    def every(self, steps: int) -> bool:
        """True once in so many steps, and at the last."""
        return self.step % steps == 0 or self.step == self.total

    def stop(self, number: int, _frame: Any = None) -> None:
        """Handles SIGINT and SIGTERM. While training, steps() first saves and then calls again.

        It leaves TensorBoard alone, as the code that it interrupts may hold the writer's lock.
        """
        self.signal = number
        if not self.training:
            folder = [] if self.args.run_dir else ["--run-dir", str(self.folder)]
            command = shlex.join([sys.executable, *sys.orig_argv[1:], *folder])
            print(f"\nStopped at step {self.step}. To go on:\n{command}", file=sys.stderr)
            sys.exit(128 + number)

    def close_curves(self) -> None:
        with writing(self.folder):
            self.writer.close()

    def check(self, values: dict[str, float]) -> None:
        for name, value in values.items():
            if not math.isfinite(value):
                self.close_curves()
                sys.exit(
                    f"\nerror: {name} is {value} at step {self.step}; any checkpoint is from before"
                    " that. Start a run with a lower --learning-rate"
                )

    def log(self, metrics: dict[str, Any]) -> None:
        values = {tag: float(value) for tag, value in metrics.items()}
        self.check(values)
        with writing(self.folder):
            for tag, value in values.items():
                self.writer.add_scalar(tag, value, self.step)
        if self.training and "charts/episodic_return" in values:
            self.bar.set_postfix({"return": values["charts/episodic_return"]}, refresh=False)

    def log_evaluation(self, returns: list[float]) -> None:
        """An evaluation that a signal has cut short is owed, and done when the run goes on."""
        self.owes_evaluation = bool(self.signal)
        if not self.owes_evaluation:
            self.log({"eval/episodic_return": np.mean(returns)})

    def speed(self) -> dict[str, float]:
        """Steps a second since the last call."""
        last_step, last_time = self.logged
        now = time.time()
        self.logged = (self.step, now)
        return {"charts/SPS": (self.step - last_step) / (now - last_time)}

    def finish(self, summary: str, libraries: list[str], **outcome: Any) -> None:
        results = {
            "format": FORMAT,
            "script": SCRIPT,
            "exp_name": self.args.exp_name,
            "env_id": self.name,
            "seed": self.args.seed,
            "args": self.flags,
            "versions": {name: version(name) for name in ["torch", "numpy", *libraries]},
            "device": self.saved["device"] if self.finished else self.device_name,
            "seconds": round(time.time() - self.began, 1),
            **self.hashes,
            **outcome,
        }
        untimed = {"seconds": None}  # an evaluation that only repeats an earlier one replaces it
        earlier = [old for old in self.evaluations if old | untimed != results | untimed]
        results["earlier_evaluations"] = earlier
        with atomic(self.folder / "results.json") as file:
            file.write(json.dumps(results, indent=1).encode() + b"\n")
        self.checkpoint.unlink(missing_ok=True)
        self.close_curves()
        self.resources.close()
        print(f"{summary}\nRun folder: {self.folder}")


if __name__ == "__main__":
    main()
