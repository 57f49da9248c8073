# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "ale-py>=0.12.1", "gymnasium>=1.4", "numpy", "opencv-python-headless",
#     "tensorboard", "torch>=2.11", "tqdm", "tyro>=1.0.16",
# ]
# ///
"""Scores an encoder by how well a linear layer on it predicts a policy's actions.

The encoder is frozen, so its features are computed once. One linear layer learns the action taken
at each observation of a game's last data checkpoint. The score is the F1 on later observations.

Appendix M of Goulao and Oliveira, "Pretraining the Vision Transformer using self-supervised methods
for vision based Deep Reinforcement Learning", https://arxiv.org/abs/2209.10901

    python linear_probe.py --data data --env-id MsPacman --pretrained runs/tov/encoder.pt

Shapes: N samples, B batch, T tokens, F features, A actions.

The method runs from here to the end of main: settings, the score, encoders, the two sets, Agent and
the loop. After it come the data files, --pretrained and what every script has.
"""

import ctypes
import difflib
import fcntl
import gc
import gzip
import hashlib
import itertools
import json
import math
import os
import re
import shlex
import shutil
import signal
import sys
import threading
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, fields
from functools import partial
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO, Literal, NamedTuple, NoReturn, TextIO

import ale_py
import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

# --- Settings: those of the authors' code (mgoulao/Linear-Probing-for-RL), unless noted ---

MOMENTUM = 0.9  # of SGD

# Listing 3.
STACK = 3  # frames in an observation


@dataclass
class Args:
    """Scores an encoder by how well a linear layer on it predicts a policy's actions."""

    # The encoder.
    pretrained: Path | None = None
    """an encoder.pt, a model.pt or a bare state dict (if unset: random weights)"""
    pretrained_key: str | None = None
    """the entry to take, if --pretrained is a dictionary of state dicts, such as teacher"""
    encoder: Literal["vit", "resnet", "nature", "der"] | None = None
    """one of Table 7's encoders, or DER's (if unset: that of --pretrained, or else vit)"""
    patch_size: int | None = None
    """the ViT's patch size (if unset: that of --pretrained, or else 8)"""
    freeze_encoder: bool = True
    """train only the linear layer; Table 10's last column does not"""
    standardize: bool = True
    """give each of a frozen encoder's features mean 0 and deviation 1; the paper does not"""

    # The data.
    data: Path = Path("data")
    """a folder of games in the DQN Replay format"""
    env_id: str = "MsPacmanNoFrameskip-v4"
    """the game, in any usual spelling, or the name of a folder of your own in --data"""
    checkpoint: int | None = None
    """which of the game's data files to read (if unset: the last)"""
    label: Literal["newest", "oldest"] = "newest"
    """which frame's action is the label: the paper's newest, or its code's oldest"""
    train_size: int = 100_000
    """observations to train on (Table 10)"""
    test_size: int = 10_000
    """later observations to score on (Table 10)"""

    # The optimiser.
    epochs: int | None = None
    """passes over the training set (appendix M; if unset: 100, or 300 with the encoder unfrozen)"""
    batch_size: int = 512
    """samples in an update"""
    learning_rate: float = 1e-3
    """SGD's step size"""

    # The run and its folder.
    exp_name: str | None = None
    """the name in the run folder and in reports (if unset: from the encoder and its pretraining)"""
    seed: int = 1
    """seeds the networks and the order of samples"""
    run_dir: Path | None = None
    """the run folder; give the same one again to resume (if unset: a new one in runs/)"""
    checkpoint_every: int = 5_000
    """updates between checkpoints"""

    # The device, and speed.
    cuda: bool = True
    """use the GPU if there is one"""
    cudagraphs: bool = True
    """on a GPU, replay the update as a CUDA graph"""
    compile: bool = False
    """pass the loss through torch.compile"""
    torch_deterministic: bool = True
    """allow only deterministic kernels, from cuDNN and from --compile"""

    # Weights & Biases.
    track: bool = False
    """mirror the TensorBoard curves to Weights & Biases (needs: pip install wandb)"""
    wandb_project_name: str = "ssl-rl"
    """the project for --track"""
    wandb_entity: str | None = None
    """the user or team for --track (if unset: that of your login)"""

    def __post_init__(self) -> None:
        if self.epochs is None:
            self.epochs = 100 if self.freeze_encoder else 300
        if not self.freeze_encoder:  # its features move, and can find their own scale
            self.standardize = False
        check_args(self)


# --- The score (Table 10) ---


def weighted_f1(predictions: Tensor, labels: Tensor) -> float:
    """Each class's F1, weighted by its share of the labels, as in the authors' code."""
    classes = labels.unique()[:, None]
    predicted = predictions == classes  # [A, N]
    true = labels == classes
    f1 = 2 * (predicted & true).sum(dim=1) / (predicted.sum(dim=1) + true.sum(dim=1))
    return float((f1 * true.sum(dim=1)).sum() / len(labels))


# --- Encoders (Table 7), with the authors' parameter names ---

# ViT-tiny (Touvron et al., 2021).
VIT_WIDTH = 192
VIT_HEADS = 3
VIT_DEPTH = 12
PATCH_SIZE = 8  # the default, from Table 1
CNNS = {  # each convolution's inputs, outputs, kernel size and stride
    "nature": [(3, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)],  # Mnih et al., 2015
    "der": [(3, 32, 5, 5), (32, 64, 5, 5)],  # van Hasselt et al., 2019
}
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

        Resampling is linear, so it is one matrix on each axis, found by resampling the identity.
        Unlike that of F.interpolate, its backward pass is deterministic on a GPU.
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
        last_norm = nn.BatchNorm2d(outputs)
        self.conv = nn.Sequential(
            nn.Conv2d(inputs, wide, kernel_size=1),
            nn.BatchNorm2d(wide),
            nn.ReLU(),
            nn.Conv2d(wide, wide, kernel_size=3, stride=stride, padding=1, groups=wide),
            nn.BatchNorm2d(wide),
            nn.ReLU(),
            nn.Conv2d(wide, outputs, kernel_size=1),
            last_norm,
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
            first = InvertedResidual(inputs, outputs, stride=2)
            others = [InvertedResidual(outputs, outputs, stride=1) for _ in range(2)]
            self.layers.append(nn.Sequential(first, *others))

    def forward(self, obs: Tensor) -> Tensor:
        return self.layers(obs).flatten(1)


def make_encoder(name: str | None, patch_size: int | None) -> tuple[nn.Module, int]:
    """An encoder from [B, 3, 84, 84] in [0, 1] to [B, F], and its F."""
    if name == "vit":
        return ViT(PATCH_SIZE if patch_size is None else patch_size), FEATURES[name]
    if name == "resnet":
        return ResNet(), FEATURES[name]
    if name in CNNS:
        cnn = nn.Sequential()
        for inputs, outputs, kernel_size, stride in CNNS[name]:
            cnn.extend([nn.Conv2d(inputs, outputs, kernel_size, stride), nn.ReLU()])
        return cnn.append(nn.Flatten()), FEATURES[name]
    raise ValueError(f"make_encoder has no branch for {name!r}")


# --- The two sets ---

NO_ACTION = -1  # imported data has it where none was taken, as at an episode's last frame


class Dataset:
    """The training observations, then the test ones, from the game's last checkpoint."""

    def __init__(self, args: Args, device: torch.device) -> None:
        gap = max(args.train_size // 10, STACK)  # ours; it keeps the two sets from overlapping
        needed = args.train_size + gap + args.test_size
        self.path = find_file(args, needed)
        labels = read_column(self.path, "action")
        self.actions = count_actions(args.env_id, labels)  # their number, A

        # Padding between episodes gives no observations, so read more rows until there are enough.
        labelled_frame = STACK - 1 if args.label == "newest" else 0
        available = valid_rows(self.path)
        rows = min(available, needed + needed // 4 + 100)
        while True:
            self.frames = allocate_rows(rows, min(needed, rows), args, device)
            starts = read_frames(self.path, self.frames, STACK)
            starts = starts[labels[starts + labelled_frame] != NO_ACTION]
            if len(starts) >= needed or rows == available:
                break
            rows = min(available, 2 * rows)
            del self.frames  # before its memory is needed again
        if len(starts) < needed:
            problem = f"{self.path} gives {len(starts):,} observations, and the two sets need"
            ask_for_data(f"{problem} {needed:,}; lower --train-size or --test-size", args, needed)

        starts = np.concatenate([starts[: args.train_size], starts[args.train_size + gap : needed]])
        labels = labels[starts + labelled_frame]
        if not np.isin(labels, range(self.actions)).all():
            sys.exit(f"error: {beside(self.path, 'action')} has actions beyond the game's")
        self.checksum = zlib.crc32(starts.tobytes() + labels.tobytes())
        self.labels = torch.as_tensor(labels.astype(np.int64), device=device)
        self.stacks = torch.as_tensor(starts[:, None] + np.arange(STACK), device=device)
        print(f"{self.path}: {args.train_size:,} samples to train on, {args.test_size:,} to score")

    def observe(self, index: Tensor) -> Tensor:
        """Samples [B] as pixels [B, STACK, 84, 84] in [0, 1]."""
        return self.frames[self.stacks[index]] / 255


# --- Agent ---


class Standardizer(nn.Module):
    """Ours. On raw features, SGD's score would depend on their scale."""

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
        self.linear = nn.Linear(features, actions)
        self.standardizer = Standardizer(features) if args.standardize else nn.Identity()
        self.to(device)

        self.encoder.requires_grad_(not self.frozen)
        trained = [p for p in self.parameters() if p.requires_grad]
        self.optimizer = torch.optim.SGD(trained, args.learning_rate, MOMENTUM)
        self.loss_fn = compiled(self.loss, args)

    @torch.no_grad()
    def encode(self, data: Dataset, index: Tensor) -> Tensor:
        """The features [N, F] of samples [N], in eval mode; the authors' code uses train mode."""
        self.encoder.eval()
        features = self.linear.weight.new_empty(len(index), self.linear.in_features)
        size = 256  # any size gives the same features
        for at in progress(range(0, len(index), size), "encoding", leave=False, unit="batch"):
            features[at : at + size] = self.encoder(data.observe(index[at : at + size]))
        return features

    def logits(self, features: Tensor) -> Tensor:  # [B, F] -> [B, A]
        return self.linear(self.standardizer(features))

    def loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        """The inputs are cached features [B, F] or, with the encoder unfrozen, observations."""
        features = inputs if self.frozen else self.encoder(inputs)
        return F.cross_entropy(self.logits(features), labels)

    def update(self, data: Dataset, features: Tensor | None, index: Tensor) -> dict[str, Tensor]:
        # 1. Predict the action at each sample.
        inputs = data.observe(index) if features is None else features[index]
        loss = self.loss_fn(inputs, data.labels[index])

        # 2. Descend.
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return {"losses/cross_entropy": loss.detach()}


def score(agent: Agent, data: Dataset, args: Args) -> dict[str, float]:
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

# Steps between measurements.
LOG_EVERY = 100


def main(args: Args | None = None) -> None:
    args = args or tyro.cli(Args)
    device = set_up(args)
    # No TF32: it rounds away much of the little by which a ViT's features differ between frames.
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    with open_run(args, args.env_id, "model.pt", device) as run:
        data = load_data(run, device)
        agent = Agent(args, data.actions, device)
        if args.pretrained:
            start_from_pretrained(run, agent.encoder)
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
        for step in run.steps(args.epochs * batches, agent, data=data.checksum):
            epoch, batch = divmod(step, batches)
            # The order comes from the seed and the epoch alone, so that runs resume.
            if batch == 0 or order is None:
                order = np.random.default_rng([args.seed, epoch]).permutation(args.train_size)
            first = batch * args.batch_size
            losses = update(order[first : first + args.batch_size])
            if run.every(LOG_EVERY):
                run.log(losses)
        if not run.finished:
            run.save(run.weights, weights=agent, data=data.checksum)

        # 3. Score.
        outcome = score(agent, data, args)
        run.log({f"eval/{name}": value for name, value in outcome.items()})
        summary = "F1 {f1:.4f} (majority class {f1_majority:.4f}, random guess {f1_random:.4f})"
        read = {"data_files": [str(data.path)], "data_checksum": data.checksum}
        run.finish(summary.format(**outcome), ["gymnasium", "ale-py"], **outcome, **read)


# --- Data in the DQN Replay format, in which a number names the sets of files ---


def load_data(run: "Run", device: torch.device) -> Dataset:
    """Reads the data, and checks that a resumed run gets the samples that it began with."""
    data = Dataset(run.args, device)
    if run.saved.get("data", data.checksum) != data.checksum:
        problem = f"the data, or the way it is read, has changed since {run.folder} began"
        sys.exit(f"error: {problem}; change --run-dir")
    return data


def find_file(args: Args, needed: int) -> Path:
    """The observation file of --env-id and --checkpoint."""
    found = list_data(args.data)
    game = args.env_id.removesuffix("NoFrameskip-v4")
    if game not in found:
        holds = f"holds {', '.join(found)}, and not {game}" if found else NO_DATA
        ask_for_data(f"{args.data} {holds}", args, needed)
    files = found[game]
    if args.checkpoint is None:
        return files[in_time_order(files)[-1]]
    if args.checkpoint not in files:
        sys.exit(f"error: --checkpoint must be one of {sorted(files)}")
    return files[args.checkpoint]


def ask_for_data(problem: str, args: Args, samples: int) -> NoReturn:
    if not as_game(args.env_id):
        sys.exit(f"error: {problem}")
    steps = samples + samples // 12 + 10  # an episode's first steps make no sample
    folder = f"{args.data.absolute()}-more" if list_data(args.data) else args.data
    flags = f"--env-id {args.env_id} --encoder der --collect-steps {steps}"
    command = f"python rainbow_vit_atari.py {flags} --save-replay {shlex.quote(str(folder))}"
    sys.exit(f"error: {problem}. To make data:\n{command}")


def allocate_rows(rows: int, samples: int, args: Args, device: torch.device) -> Tensor:
    """Room for so many frames, if they fit beside the samples' features."""
    cached = samples * FEATURES[args.encoder]
    floats = cached if args.freeze_encoder else args.batch_size * activations(args)
    require_memory(rows * 84 * 84 + 4 * floats, device, "--train-size or --batch-size")
    return torch.empty(rows, 84, 84, dtype=torch.uint8, device=device)


def activations(args: Args) -> int:
    """About how many numbers the encoder keeps for the backward pass of one image."""
    if args.patch_size:  # each of the ViT's blocks keeps 16 times its input
        return VIT_DEPTH * 16 * (1 + (84 // args.patch_size) ** 2) * VIT_WIDTH
    return 6_000_000 if args.encoder == "resnet" else 50_000  # counted, and rounded up


def count_actions(env_id: str, labels: np.ndarray) -> int:
    """An Atari game's minimal set. For other data, as many as the largest action calls for."""
    if not as_game(env_id):
        return int(labels.max(initial=0)) + 1
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    return gym.spaces.flatdim(gym.make(f"ALE/{game_name(env_id)}-v5").action_space)


DATA_FILE = r"(?:observation_|\$store\$_observation_ckpt\.)(\d+)\.gz"  # renamed, and the original
SGI_NUMBERS = {101, 201, 301, 401, 501}  # SGI's download script puts early play in these
NO_DATA = "holds no <Game>/observation_<N>.gz, nor <Game>/<run>/replay_logs; see docs/data.md"


def list_data(data: Path) -> dict[str, dict[int, Path]]:
    """Each game's observation files by checkpoint, in either layout; of several runs, the first."""
    folders: dict[Path, dict[int, Path]] = {}
    for depth in "", "*/", "*/replay_logs/", "*/*/replay_logs/":  # `data` may be within a game
        for path in sorted(data.glob(f"{depth}*observation_*.gz")):
            if match := re.fullmatch(DATA_FILE, path.name):
                files = folders.setdefault(game_folder(path), {})
                if all(other.parent == path.parent for other in files.values()):
                    files[int(match[1])] = path
    names = [as_game(folder.name) or folder.name for folder in folders]
    return {  # Pong and pong-v2, side by side, each go by their own spelling
        name if names.count(name) == 1 else os.path.relpath(folder, data): files
        for name, (folder, files) in zip(names, folders.items(), strict=True)
    }


def game_folder(observations: Path) -> Path:
    """Pong, of Pong/observation_1.gz and of Pong/1/replay_logs/$store$_observation_ckpt.1.gz."""
    folder = Path(os.path.abspath(observations)).parent
    if folder.name != "replay_logs":
        return folder
    run = folder.parent
    return run.parent if run.name.isdigit() or as_game(run.parent.name) else run


def as_game(text: str) -> str | None:
    with suppress(ValueError):
        return game_name(text)
    return None


def data_name(text: str, found: dict[str, Any]) -> str:
    """What list_data calls a folder, from its own name or from any spelling of its game."""
    for name in text, text.strip().rstrip("/"):
        if name in found:
            return name
    if found and not as_game(text):
        raise ValueError(f"--data holds {', '.join(found)}, and not {text!r}")
    return game_name(text)


def in_time_order(files: dict[int, Path]) -> list[int]:
    """A game's file numbers, from early play to late. 101 counts as late only if there is a 100."""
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
    except Exception as error:  # numpy's header alone can fail in four ways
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
    """DQN Replay saved whole buffers. Their unfilled rows, and their last row, hold old data."""
    with unpack(observations) as file:
        rows = read_header(file)
    if rows == 1_000_000:  # the size of its buffer
        rows -= 1
    added = rows_added(observations)
    return rows if added is None else min(added, rows)


def rows_added(observations: Path) -> int | None:
    """How many rows were ever written to the buffer, where a file says so."""
    if not beside(observations, "add_count").exists():
        return None
    with unpack(beside(observations, "add_count")) as file:
        return max(int(np.lib.format.read_array(file).item()), 0)


def read_frames(observations: Path, out: Tensor, span: int) -> np.ndarray:
    """Streams a file's first rows into `out`, and returns where `span` rows make one sample."""
    terminal = np.zeros(len(out), bool)
    if beside(observations, "terminal").exists():
        terminal = read_column(observations, "terminal")[: len(out)] > 0
    blank = np.zeros(len(out), bool)
    with unpack(observations) as file:
        capacity = read_header(file)
        added = rows_added(observations)
        if added and added > capacity:
            # With 80 rows written to a buffer of 60, row 19 is the newest and row 20 the oldest.
            terminal |= np.arange(len(out)) == (added - 1) % capacity
        for at in progress(range(0, len(out), 1000), str(observations), leave=False, unit="k rows"):
            rows = slice(at, at + 1000)
            chunk = np.empty(out[rows].shape, np.uint8)
            if file.readinto(chunk.data.cast("B")) < chunk.size:
                raise EOFError("it is cut short")
            out[rows] = torch.from_numpy(chunk)
            blank[rows] = ~chunk.any(axis=(1, 2))
        file.read(1)  # at the end of the file, this checks its CRC
    return whole_spans(blank, terminal, span)


def whole_spans(blank: np.ndarray, terminal: np.ndarray, span: int) -> np.ndarray:
    """The first rows of all runs of `span` rows that lie in one episode and hold no padding."""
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


# --- Loading --pretrained ---


class Pretrained(NamedTuple):
    weights: dict[str, Tensor]
    encoder: Any  # the --encoder and --patch-size that the weights fit
    patch_size: int | None
    method: str  # its pretraining, for the run's name


def read_pretrained(args: Args) -> Pretrained:
    """The encoder in one of our files, or in a bare state dict."""
    path = args.pretrained
    convert = f"python benchmark/convert_encoder.py {shlex.quote(str(path))}"
    advice = f"If it is another program's checkpoint, convert it with:\n{convert}"
    try:
        saved = dict(load(path))
    except Exception as error:  # torch.load has no error type of its own
        sys.exit(f"error: cannot read {path} ({type(error).__name__}). {advice}")
    weights = saved.get(args.pretrained_key) if args.pretrained_key else saved.get("weights", saved)
    if not isinstance(weights, dict):
        weights = {}
    method = model_name(path)
    if "script" in saved and "method" in saved:
        method = saved["method"]
    elif "script" in saved:  # an agent's model.pt has its heads too
        weights = {k.removeprefix("encoder."): x for k, x in weights.items() if "encoder." in k}

    shapes = {key: getattr(x, "shape", None) for key, x in weights.items()}
    patch_size = shapes.get("patch_embed.proj.weight", [None])[-1]
    for name in FEATURES:
        with torch.device("meta"):  # shapes alone, with no memory and no random draws
            encoder, _ = make_encoder(name, patch_size)
        if shapes == {key: x.shape for key, x in encoder.state_dict().items()}:
            break
    else:
        sys.exit(f"error: {path} is not exactly one of our encoders' state dicts. {advice}")
    if not all(x.isfinite().all() for x in weights.values()):
        sys.exit(f"error: {path} holds weights that are not finite")
    if args.encoder not in (None, name) or args.patch_size not in (None, patch_size):
        sys.exit(f"error: {path} holds --encoder {name} --patch-size {patch_size}; leave those out")
    return Pretrained(weights, name, patch_size, method)


def model_name(path: Path) -> str:
    """The file's name or, since a model hub calls all its files alike, the model's."""
    if path.name not in ("model.safetensors", "pytorch_model.bin"):
        return path.stem
    in_cache = re.search(r"models--([^/]+)/snapshots/", str(path.absolute()))  # OWNER--MODEL
    return in_cache[1].split("--")[-1] if in_cache else path.absolute().parent.name


def start_from_pretrained(run: "Run", *encoders: nn.Module) -> None:
    """Loads the file into a new run. A resumed run only checks that the file has not changed."""
    path = run.args.pretrained
    digest = hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None
    if not run.saved:
        weights = read_pretrained(run.args).weights
        for encoder in encoders:
            encoder.load_state_dict(weights)
        run.header["pretrained_sha256"] = digest
    elif digest and run.header["pretrained_sha256"] not in (None, digest):
        sys.exit(f"error: {path} has changed since {run.folder} began; change --run-dir")


# --- Checking the flags ---

# A pattern for the flags that leave the method as it is, and so may differ when a run is resumed.
FREE_FLAGS = r"run_dir|cuda|cudagraphs|compile|torch_deterministic|checkpoint_every|track|wandb_\w+"


def encoder_label(args: Args) -> str:
    """Completes --encoder and --patch-size, and names them: vit, vit10, resnet, ..."""
    require(args, "patch_size", least=1, most=84)
    args.encoder = args.encoder or "vit"
    if args.encoder != "vit" and args.patch_size:
        raise ValueError("--patch-size needs --encoder vit")
    if args.encoder == "vit" and args.patch_size is None:
        args.patch_size = PATCH_SIZE
    return args.encoder if args.patch_size in (None, PATCH_SIZE) else f"vit{args.patch_size}"


def complete_encoder_flags(args: Args) -> str:
    """Takes --encoder and --patch-size from --pretrained, if unset. Returns a name: vit-dino."""
    if args.pretrained_key and not args.pretrained:
        raise ValueError("--pretrained-key needs --pretrained")
    is_complete = args.exp_name and args.encoder and (args.patch_size or args.encoder != "vit")
    if not args.pretrained or is_complete:  # so a run's saved flags need no file
        return encoder_label(args)
    pretrained = read_pretrained(args)
    args.encoder = pretrained.encoder
    args.patch_size = pretrained.patch_size
    name = f"{encoder_label(args)}-{pretrained.method}"
    return f"{name}-{args.pretrained_key}" if args.pretrained_key else name


def check_args(args: Args) -> None:
    """Completes names and paths, and refuses bad values. A flag not listed here is not checked."""
    require(args, "seed", "checkpoint", least=0)
    require(args, "learning_rate", least=1e-12)
    require(args, "test_size", "epochs", "batch_size", "checkpoint_every", least=1)
    require(args, "train_size", least=args.batch_size)
    args.run_dir = as_path(args.run_dir)
    args.data = as_path(args.data)
    args.pretrained = as_path(args.pretrained)
    game = data_name(args.env_id, list_data(args.data))
    args.env_id = f"{game}NoFrameskip-v4" if as_game(game) == game else game
    name = "probe-" + complete_encoder_flags(args)
    if not args.freeze_encoder:
        name += "-unfrozen"
    if args.label == "oldest":
        name += "-oldest"
    if args.standardize:
        name += "-standardized"
    args.exp_name = args.exp_name or name


# --- The same in every script: the device, CUDA graphs and the run folder ---

SCRIPT = Path(__file__).stem
SOURCE = Path(__file__).read_bytes()  # read now, since the file may be edited during the run
SCRIPT_SHA256 = hashlib.sha256(SOURCE).hexdigest()
FORMAT = 1  # of every file written
UNRECORDED = {"clip_gradients": False, "standardize": False}  # what runs did before these flags
STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2
SPEED_EVERY = 100  # steps between points of charts/SPS


def as_path(value: Any) -> Any:
    return value and Path(os.path.expanduser(value))  # saved flags hold their paths as text


def as_json(flags: dict[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(flags, default=str))  # paths become text, and tuples lists


def require(args: Args, *names: str, least: float, most: float = 2**31 - 1) -> None:
    for name in names:
        value = getattr(args, name)
        if value is not None and not least <= value <= most:
            raise ValueError(f"--{name.replace('_', '-')} must be at least {least}, at most {most}")


def require_memory(size: float, device: torch.device, flags: str) -> None:
    """Exits if the allocation cannot fit. Prints its size, to explain a later kill for memory."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
    if size > 0.9 * total:
        sys.exit(f"error: {size / 1e9:.1f} GB do not fit on the {device.type}; lower {flags}")
    print(f"Allocating {size / 1e9:.2f} GB on the {device.type}, set by {flags}", flush=True)


def set_up(args: Args) -> torch.device:
    """Seeds torch, and picks the device. A GPU that is there and cannot be used is an error."""
    torch.manual_seed(args.seed)
    has_gpu = torch.cuda.device_count() > 0
    if not torch.backends.cuda.is_built() and shutil.which("nvidia-smi"):  # it would count none
        has_gpu = os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")
    if not (args.cuda and has_gpu):
        if sys.platform == "linux":  # keep freed memory: the next update needs it again
            ctypes.CDLL(None).mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD
            ctypes.CDLL(None).mallopt(-4, 0)  # M_MMAP_MAX
        return torch.device("cpu")
    try:
        torch.ones(1, device="cuda").item()
    except (AssertionError, RuntimeError) as error:
        sys.exit(f"error: the GPU fails ({error})\nRun benchmark/check_gpu.py, or pass --no-cuda")
    torch.backends.cudnn.deterministic = args.torch_deterministic
    torch.backends.cudnn.benchmark = not args.torch_deterministic
    torch.backends.cuda.enable_cudnn_sdp(False)  # not deterministic, and has bugs with one query
    torch.set_float32_matmul_precision("high")  # TF32: 10 bits of mantissa, as in float16
    return torch.device("cuda")


def compiled(function: Callable, args: Args) -> Callable:
    """The function under --compile. A deterministic compiler picks no sum's order by timing it."""
    if not args.compile:
        return function
    options: dict = {"deterministic": args.torch_deterministic}
    return torch.compile(function, dynamic=False, options=options)


class Graphed:
    """Calls a function on device copies of its inputs; on a GPU, as one replayed CUDA graph.

    The function must keep its shapes, change its state in place and read nothing back to the host.
    Whatever varies goes in as an input. Each call overwrites the outputs of the one before.
    """

    def __init__(self, function: Callable, device: torch.device, enabled: bool) -> None:
        self.function = function
        self.device = device
        self.stream = torch.cuda.Stream() if enabled and device.type == "cuda" else None
        self.inputs: list[Tensor] = []  # a graph always reads the same tensors
        self.calls = 0

    def __call__(self, *values: Any) -> Any:
        tensors = [torch.as_tensor(value) for value in values]
        if [(x.shape, x.dtype) for x in tensors] != [(x.shape, x.dtype) for x in self.inputs]:
            self.inputs = [torch.empty_like(x, device=self.device) for x in tensors]
            self.calls = 0
        for fixed, x in zip(self.inputs, tensors, strict=True):  # a pinned copy does not wait
            fixed.copy_(x.pin_memory() if fixed.is_cuda and x.is_cpu else x, non_blocking=True)

        self.calls += 1
        if self.stream is None:
            return self.function(*self.inputs)
        if self.calls <= 3:  # real calls, in which libraries and optimisers allocate their state
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                self.outputs = self.function(*self.inputs)
            torch.cuda.current_stream().wait_stream(self.stream)
            return self.outputs
        if self.calls == 4:  # this call only records the graph, and the replay below runs it
            gc.collect()  # a compiled kernel that is freed during the capture would end it
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph, stream=self.stream):
                self.outputs = self.function(*self.inputs)  # if this fails, try --no-cudagraphs
        self.graph.replay()
        return self.outputs


def progress(items: Any, name: str, **options: Any) -> tqdm:
    def write(text: str) -> None:
        with suppress(OSError):  # a closed terminal or pipe must not keep a run from saving
            print(text, end="", file=sys.stderr, flush=True)

    stream = SimpleNamespace(write=write, fileno=sys.stderr.fileno, encoding=sys.stderr.encoding)
    options["mininterval"] = 1 if sys.stderr.isatty() else 60  # in a log, each refresh is a line
    return tqdm(items, name, file=stream, dynamic_ncols=True, miniters=0, smoothing=0.9, **options)


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """Writes a file that appears whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.partial")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def load(path: Path) -> Any:
    if zipfile.is_zipfile(path) and zipfile.ZipFile(path).testzip():  # torch.load checks no CRC
        sys.exit(f"error: {path} is damaged")
    return torch.load(path, "cpu", weights_only=True)


def read_run(args: Args, path: Path) -> dict[str, Any]:
    """What an earlier start of this run saved, or {} for a new run. Another run is refused."""
    if not path.exists() and not path.with_name("results.json").exists():
        return {}
    saved = load(path) if path.exists() else {}
    if not isinstance(saved, dict) or saved.get("script") != SCRIPT or saved["format"] > FORMAT:
        sys.exit(f"error: {path.parent} holds no run that this {SCRIPT}.py can resume")

    flags = as_json(asdict(args))
    for name in saved["args"].keys() - flags.keys():
        print(f"warning: this run had {name}={saved['args'][name]}, now gone", file=sys.stderr)

    # A flag that the script has gained since the run began must have its default.
    defaults = {}
    for field in fields(Args):
        factory = field.default_factory
        defaults[field.name] = factory() if callable(factory) else field.default
    before = as_json(defaults) | UNRECORDED | saved["args"]
    changes = []
    for name, value in flags.items():
        if value != before[name] and not re.fullmatch(FREE_FLAGS, name):
            changes.append(f"--{name.replace('_', '-')} was {before[name]}")
    if changes:
        sys.exit(f"error: in {path.parent}, {', '.join(changes)}; keep that, or change --run-dir")
    return saved


def optimizers_of(agent: Agent) -> list[torch.optim.Optimizer]:
    return [x for x in vars(agent).values() if isinstance(x, torch.optim.Optimizer)]


class Run:
    """The run folder: curves, a checkpoint while training, and at the end weights and results."""

    writer: SummaryWriter  # open_run opens and closes it

    def __init__(self, args: Args, name: str, weights: Path, device: torch.device) -> None:
        self.args = args
        self.weights = weights
        self.folder = weights.parent
        self.checkpoint = self.folder / "checkpoint.pt"
        self.results = self.folder / "results.json"
        self.finished = weights.exists()
        self.scored = self.results.exists()
        self.saved = read_run(args, weights if self.finished else self.checkpoint)
        self.step: int = self.saved.get("step", 0)
        self.saved_step = self.step  # that of the latest checkpoint
        self.began = time.time() - self.saved.get("seconds", 0)
        self.signal = 0  # the signal that asked for a stop, once one has
        self.gpu = torch.cuda.get_device_name() if device.type == "cuda" else None

        # The versions of the script that have trained this run. None is one that was not recorded.
        hashes = self.saved.get("script_sha256", [None] if self.saved else [SCRIPT_SHA256])
        if hashes[-1] != SCRIPT_SHA256:
            print(f"warning: {SCRIPT}.py has changed since this run was saved", file=sys.stderr)
            if not self.finished:
                hashes.append(SCRIPT_SHA256)
        self.header = {  # of every file
            "format": FORMAT,
            "script": SCRIPT,
            "exp_name": args.exp_name,
            "env_id": name,
            "seed": args.seed,
            "args": as_json(asdict(args)),
            "run_id": self.saved.get("run_id", os.urandom(16).hex()),
            "device": self.saved["device"] if self.finished else self.gpu or "cpu",
            "script_sha256": hashes,
            "pretrained_sha256": self.saved.get("pretrained_sha256"),
        }

    def restore(self, agent: Agent) -> None:
        """Loads the checkpoint into the agent. Call it last: it sets the random generators."""
        agent.load_state_dict(self.saved["agent"])
        for optimizer, state in zip(optimizers_of(agent), self.saved["optimizers"], strict=True):
            optimizer.load_state_dict(state)
        torch.set_rng_state(self.saved["rng"])
        if self.gpu and self.saved["cuda_rng"] is not None:
            torch.cuda.set_rng_state(self.saved["cuda_rng"])

    def save(self, path: Path, **parts: Any) -> None:
        """Saves each part, or its state_dict, on the CPU: the file then opens anywhere."""
        parts = tree_map(lambda x: x.state_dict() if hasattr(x, "state_dict") else x, parts)
        parts = tree_map(lambda x: x.detach().cpu() if torch.is_tensor(x) else x, parts)
        floats = [x for x in tree_leaves(parts) if torch.is_tensor(x) and x.is_floating_point()]
        self.check("a saved value", sum(float(x.sum()) for x in floats))
        parts |= {"step": self.step, "seconds": time.time() - self.began}
        with atomic(path) as file:
            torch.save(self.header | parts, file)

    def save_checkpoint(self, agent: Agent, **parts: Any) -> None:
        self.writer.flush()
        parts["rng"] = torch.get_rng_state()
        parts["cuda_rng"] = self.gpu and torch.cuda.get_rng_state()
        self.save(self.checkpoint, agent=agent, optimizers=optimizers_of(agent), **parts)
        self.saved_step = self.step

    def steps(
        self, total: int, agent: Agent, eval_every: int | None = None, **parts: Any
    ) -> Iterator[int]:
        """Yields each remaining step, from 0, and saves checkpoints. self.step counts from 1."""
        groups = [group for optimizer in optimizers_of(agent) for group in optimizer.param_groups]
        owned = {p for group in groups for p in group["params"]}
        for name, p in agent.named_parameters():
            if p.requires_grad and p not in owned:
                sys.exit(f"error: no optimiser trains {name}; make it before self.to(device)")

        self.total = total
        self.eval_every = eval_every
        self.bar = progress(range(self.step, total), "training", total=total, initial=self.step)
        timed_step = self.step
        timed_at = time.time()
        for step in self.bar:
            self.step = step + 1
            yield step
            if self.every(SPEED_EVERY):
                self.log({"charts/SPS": (self.step - timed_step) / (time.time() - timed_at)})
                timed_step = self.step
                timed_at = time.time()

            # Saving just before an evaluation lets a signal end that at once: see stop.
            is_due = self.step in (self.saved_step + self.args.checkpoint_every, total)
            if is_due or self.signal or self.evaluates_at(self.step + 1):
                self.save_checkpoint(agent, **parts)
            if self.signal and self.saved_step == self.step:
                sys.exit(128 + self.signal)

    def stop(self, number: int, _frame: Any) -> None:
        """Handles a signal: exits now if at most this step is unsaved, or else once it is saved."""
        if not self.signal:  # a second signal must not interrupt the saving
            self.signal = number
            if self.step <= self.saved_step + 1:
                sys.exit(128 + number)

    def every(self, steps: int) -> bool:
        """True once in so many steps, and at the last."""
        return self.step % steps == 0 or self.step == self.total

    def evaluates_at(self, step: int) -> bool:
        """Whether --eval-every asks for an evaluation. The final one comes after the loop."""
        return self.eval_every is not None and step % self.eval_every == 0 and step < self.total

    def check(self, name: str, value: float) -> None:
        if not math.isfinite(value):
            sys.exit(f"\nerror: {name} is {value} at step {self.step}; try a lower --learning-rate")

    def log(self, metrics: dict[str, Any]) -> None:
        for tag, value in metrics.items():
            self.check(tag, float(value))
            if not self.scored:  # the curves end with the score in results.json
                self.writer.add_scalar(tag, float(value), self.step)
            if tag == "charts/episodic_return":
                self.bar.set_postfix({"return": value}, refresh=False)

    def finish(self, summary: str, libraries: list[str], **outcome: Any) -> None:
        """Writes results.json, once. A later evaluation goes in a file beside it."""
        results = self.header | outcome
        results["versions"] = {name: version(name) for name in ["torch", "numpy", *libraries]}
        results["seconds"] = round(time.time() - self.began, 1)
        path = self.results
        if self.scored:
            path = self.folder / f"repeat-{time.time_ns() // 1000}.json"
            summary += f"\nThis is in {path.name}. The report still reads results.json."
        with atomic(path) as file:
            file.write(json.dumps(results, indent=1).encode())
        self.checkpoint.unlink(missing_ok=True)
        if self.finished:
            print("Nothing was trained, as this run had finished. To train, change --run-dir.")
        print(f"{summary}\nRun folder: {self.folder}")


def lock(folder: Path) -> TextIO:
    """Keeps a second process out of the folder, until the file is closed or we are killed."""
    folder.resolve().mkdir(parents=True, exist_ok=True)
    file = (folder / ".lock").open("w")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        sys.exit(f"error: another process is running in {folder}; change --run-dir")
    except OSError:  # as on some Lustre and NFS mounts
        print(f"warning: {folder} has no locks, so start no second run in it", file=sys.stderr)
    return file


def handle_signals(run: Run, cleanup: ExitStack) -> None:
    """Has each stop signal save the run, unless it is ignored, as SIGHUP is under nohup."""
    for number in STOP_SIGNALS:
        if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:
            old_handler = signal.signal(number, run.stop)
            cleanup.callback(signal.signal, number, old_handler)


def track(run: Run, title: str, cleanup: ExitStack) -> None:
    """Weights & Biases copies what TensorBoard writes."""
    import wandb

    tracker = wandb.init(
        project=run.args.wandb_project_name,
        entity=run.args.wandb_entity,
        id=run.header["run_id"],  # so that a resumed run stays one run
        name=title,
        group=run.args.exp_name,
        resume="allow",
        sync_tensorboard=True,
    )
    tracker.config.update(run.header["args"], allow_val_change=True)
    tracker.define_metric("*", step_metric="global_step")
    cleanup.push(lambda failure, *_: tracker.finish(exit_code=1 if failure else 0))


@contextmanager
def open_run(args: Args, name: str, weights: str, device: torch.device) -> Iterator[Run]:
    """Holds the run folder, its curves and the stop signals for as long as the block lasts."""
    title = f"{name}__{args.exp_name}__{args.seed}".replace("/", "-")
    folder = args.run_dir or Path("runs", f"{title}__{time.time_ns() // 1000}")
    with lock(folder), ExitStack() as cleanup:
        run = Run(args, name, folder / weights, device)
        if not run.finished:
            with atomic(folder / "code" / SCRIPT_SHA256[:8] / f"{SCRIPT}.py") as file:
                file.write(SOURCE)
        if threading.current_thread() is threading.main_thread():  # no other may handle signals
            handle_signals(run, cleanup)
        if args.track:
            track(run, title, cleanup)

        # purge_step hides the points that a stopped run logged after its last checkpoint.
        run.writer = SummaryWriter(folder.absolute(), purge_step=run.step + 1, flush_secs=10)
        escapes = str.maketrans({mark: "\\" + mark for mark in "\\|*_`<["})  # from Markdown
        rows = [f"|{flag}|{str(x).translate(escapes)}|" for flag, x in asdict(args).items()]
        run.writer.add_text("hyperparameters", "\n".join(["|flag|value|", "|-|-|", *rows]))
        print(f"{args.exp_name} on {name}, device {run.gpu or 'cpu'}, in {folder}", flush=True)
        try:
            yield run
        finally:
            run.writer.close()
            if run.signal:
                with suppress(OSError):  # the terminal may be gone
                    print(f"\nStopped. To resume, pass --run-dir {folder}", file=sys.stderr)


if __name__ == "__main__":
    main()
