# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "ale-py>=0.12.1", "gymnasium>=1.4", "numpy", "opencv-python-headless", "pillow",
#     "tensorboard", "torch>=2.11", "tqdm", "tyro>=1.0",
# ]
# ///
"""Pretrains an encoder on Atari frames with TOV-VICReg, or with VICReg, DINO or MoCo v3.

VICReg makes two augmented views of a frame stack agree, while every feature keeps its variance and
stays uncorrelated with the others. TOV-VICReg adds temporal order verification: a linear classifier
must tell whether the stack and its two neighbours are in order. The result is encoder.pt.

Goulao and Oliveira, "Pretraining the Vision Transformer using self-supervised methods for vision
based Deep Reinforcement Learning", https://arxiv.org/abs/2209.10901

    python tov_vicreg_pretrain.py --ssl tov-vicreg --data data

Shapes: B batch, T tokens, F features, D embedding width, H image side.
"""

import copy
import difflib
import gzip
import itertools
import json
import math
import os
import re
import shlex
import signal
import sys
import time
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from tokenize import TokenError
from typing import Any, BinaryIO, Literal, NamedTuple

import ale_py
import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

STACK = 3  # frames in an observation
MAX_FRAMES = 108_000  # a game is cut off after 30 minutes
PAPER_GAMES = (
    *("Alien", "Assault", "BankHeist", "Breakout", "ChopperCommand"),
    *("Freeway", "Frostbite", "Kangaroo", "MsPacman", "Pong"),
)
BASE_RATES = {"tov-vicreg": 0.2, "vicreg": 0.2, "dino": 5e-4, "moco": 0.6}  # Tables 6, 5, 3, 4


@dataclass
class Args:
    """Pretrains an encoder on Atari frames with TOV-VICReg, or with VICReg, DINO or MoCo v3."""

    ssl: Literal["tov-vicreg", "vicreg", "dino", "moco"] = "tov-vicreg"
    """the method"""
    encoder: Literal["vit", "resnet", "nature", "der"] = "vit"
    """one of Table 7's encoders, or DER's"""
    patch_size: int | None = None
    """the ViT's patch size (Table 1; default: 8)"""
    data: Path | None = None
    """a folder of games in the DQN Replay format (default: play at random instead)"""
    games: tuple[str, ...] = ()
    """the games (default: all in --data, or else the paper's ten)"""
    checkpoints: tuple[int, ...] = ()
    """the files of each game (default: 1, 25 and the last where there is a 25, or else all)"""
    max_frames: int | None = None
    """rows read from each file (default: 100,000; without --data, 10,000 frames a game)"""
    exp_name: str = ""
    """the name in the run folder (default: from the encoder and the method)"""
    seed: int = 1
    """seeds the networks, the order of samples and the augmentations"""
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
    checkpoint_every: int = 1_000
    """updates between checkpoints"""

    epochs: int = 10
    """passes over the data; the first fifth is the warm-up"""
    batch_size: int = 512
    """samples in an update"""
    learning_rate: float | None = None
    """the peak rate for a batch of 256 (default: 0.2; DINO 5e-4; MoCo 0.6; Tables 3 to 6)"""
    invariance_weight: float = 25.0
    """Tables 5 and 6"""
    variance_weight: float = 25.0
    """Tables 5 and 6"""
    covariance_weight: float | None = None
    """Tables 5 and 6 (default: 10, or 1 for plain VICReg)"""
    temporal_weight: float = 0.1
    """the order classifier's weight, from the authors' launch script"""
    neighbour_distance: int = 3
    """frames from a stack to its neighbours: 3 in the authors' code, 1 in Listing 1"""

    def __post_init__(self) -> None:
        check_flags(self, r"seed|\w+_weight", fractions="")
        label = encoder_label(self)
        self.exp_name = self.exp_name or f"pretrain-{label}-{self.ssl}"
        self.learning_rate = self.learning_rate or BASE_RATES[self.ssl]
        self.max_frames = self.max_frames or (100_000 if self.data else 10_000)
        if self.covariance_weight is None:
            self.covariance_weight = 10.0 if self.ssl == "tov-vicreg" else 1.0
        self.weights = self.invariance_weight, self.variance_weight, self.covariance_weight
        self.peak_rate = self.learning_rate * self.batch_size / 256
        named = [game_name(game) for text in self.games for game in text.split(",") if game]
        self.games = tuple(
            sorted(set(named or (list_data(self.data) if self.data else PAPER_GAMES)))
        )
        self.checkpoints = tuple(sorted(set(self.checkpoints)))
        if not self.games:
            raise ValueError(
                f"{self.data} holds no <Game>/observation_<N>.gz, nor original DQN Replay files;"
                " rainbow_vit_atari.py --save-replay makes data"
            )
        if self.checkpoints and not self.data:
            raise ValueError("--checkpoints needs --data")
        if self.ssl == "dino" and (self.patch_size or 84) > 36:
            raise ValueError("DINO's 36x36 crops need --encoder vit, with patches of at most 36")
        if self.batch_size < 2:
            raise ValueError("--batch-size must be at least 2, for batch statistics")


# --- Data ---


def game_name(text: str) -> str:
    """KungFuMaster, from kung_fu_master, ALE/KungFuMaster-v5, KungFuMasterNoFrameskip-v4, ..."""
    games = {id[4:-3].lower(): id[4:-3] for id in gym.registry if re.fullmatch("ALE/.*-v5", id)}
    key = re.sub(r"^ale/|noframeskip|deterministic|-v\d$|[\W_]", "", text.strip().lower())
    if key not in games:
        nearest = difflib.get_close_matches(key, games, n=1, cutoff=0)[0]
        raise ValueError(f"unknown game {text!r}; the nearest is {games[nearest]}")
    return games[key]


def make_env(env_id: str, sticky: float = 0.0) -> gym.Env:
    """A whole game in grey 84x84 frames, with unclipped rewards."""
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
    return gym.wrappers.AtariPreprocessing(env, noop_max=30 if has_noop else 0)


def list_data(data: Path) -> dict[str, dict[int, Path]]:
    """Each game's observation files by checkpoint, in either layout; of several runs, the first."""
    found: dict[str, dict[int, Path]] = {}
    for pattern in "*/observation_*.gz", "*/*/replay_logs/$store$_observation_ckpt.*.gz":
        for path in sorted(data.glob(pattern)):
            with suppress(ValueError):  # not a game's folder, or not a checkpoint's name
                number = int(re.split(r"[._]", path.stem)[-1])
                files = found.setdefault(game_name(path.relative_to(data).parts[0]), {})
                if all(other.parent == path.parent for other in files.values()):
                    files[number] = path
    return found


def beside(observations: Path, field: str) -> Path:
    name = observations.name.replace("observation", field)
    return observations.with_name(name.replace("$store$_add_count", "add_count"))


@contextmanager
def unpack(path: Path) -> Iterator[gzip.GzipFile]:
    try:
        with gzip.open(path) as file:
            yield file
    except (OSError, EOFError, ValueError, TypeError, SyntaxError, TokenError, zlib.error) as error:
        sys.exit(f"error: cannot read {path}; replace it ({error})")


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
            raise ValueError(
                f"its shape is {column.shape}, but {observations.name} has {rows} rows"
            )
    return column


def valid_rows(observations: Path) -> int:
    """Dopamine saved its whole ring: the rows that it had not filled, and the last, are stale."""
    with unpack(observations) as file:
        rows = read_header(file)
    rows -= rows == 1_000_000
    if beside(observations, "add_count").exists():
        with unpack(beside(observations, "add_count")) as file:
            rows = int(np.clip(np.lib.format.read_array(file).item(), 0, rows))
    return rows


def read_frames(observations: Path, out: Tensor, span: int) -> np.ndarray:
    """Streams a file's first rows into `out`, and returns where `span` rows make one sample."""
    terminal, blank = np.zeros(len(out), bool), np.zeros(len(out), bool)
    if beside(observations, "terminal").exists():
        terminal = read_column(observations, "terminal")[: len(out)] > 0
    with unpack(observations) as file:
        read_header(file)
        for at in tqdm(range(0, len(out), 1000), str(observations), leave=False, unit="k rows"):
            chunk = np.empty(out[at : at + 1000].shape, np.uint8)
            if file.readinto(chunk.data.cast("B")) < chunk.size:
                raise EOFError("it is cut short")
            out[at : at + 1000] = torch.from_numpy(chunk)
            blank[at : at + 1000] = ~chunk.any((1, 2))
        file.read(1)  # at the end of the file, this checks its CRC
    return whole_spans(blank, terminal, span)


def whole_spans(blank: np.ndarray, terminal: np.ndarray, span: int) -> np.ndarray:
    """The first rows of all runs of `span` rows that lie in one game and hold no padding."""
    stretch = np.cumsum(blank | terminal) - (blank | terminal)
    first = np.arange(len(blank) - span + 1)
    return first[(stretch[first] == stretch[first + span - 1]) & ~blank[first + span - 1]]


def play_at_random(game: str, seed: int, out: Tensor, span: int) -> np.ndarray:
    """Like read_frames, from the emulator."""
    env, terminal = make_env(game, sticky=0.25), np.zeros(len(out), bool)
    frame, _ = env.reset(seed=seed)
    env.action_space.seed(seed)
    for row in tqdm(range(len(out)), f"no --data: playing {game} at random", mininterval=1):
        out[row] = torch.from_numpy(frame)
        frame, _, terminated, truncated, _ = env.step(env.action_space.sample())
        if terminated or truncated:
            terminal[row], (frame, _) = True, env.reset()
    return whole_spans(np.zeros_like(terminal), terminal, span)


def find_sources(args: Args) -> list[tuple[partial, int]]:
    """For each file or game, the function that reads it and the rows to read."""
    limit = args.max_frames or 0
    if not args.data:
        return [(partial(play_at_random, game, args.seed), limit) for game in args.games]
    found, paths = list_data(args.data), []
    for game in args.games:
        files = found.get(game, {})
        default = {1, 25, max(files)} & set(files) if 25 in files else files or [0]
        for number in args.checkpoints or sorted(default):
            if number not in files:
                sys.exit(
                    f"error: there is no {args.data / game / f'observation_{number}.gz'}; the"
                    f" checkpoints of {game} are {sorted(files)}. Change --games or --checkpoints"
                )
            paths.append(files[number])
    return [(partial(read_frames, path), min(valid_rows(path), limit)) for path in paths]


class Dataset:
    """Every frame once, as uint8: on the GPU if they fit beside the work, or else on the host."""

    def __init__(self, args: Args, device: torch.device) -> None:
        self.sources, self.batch_size, self.seed = find_sources(args), args.batch_size, args.seed
        rows, work = sum(count for _, count in self.sources), activation_bytes(args, device)
        require_memory(work, device, "--batch-size")
        if rows * 84 * 84 + 1.5 * work > memory_of(device):
            device = torch.device("cpu")
        require_memory(rows * 84 * 84, device, "--max-frames")
        self.frames = torch.empty(rows, 84, 84, dtype=torch.uint8, device=device)
        d = args.neighbour_distance
        firsts = [d, 0, 2 * d] if args.ssl == "tov-vicreg" else [0]  # a stack, previous, next
        self.offsets = (torch.tensor(firsts)[:, None] + torch.arange(STACK)).to(device)

    def load(self) -> None:
        starts, at, span = [], 0, int(self.offsets.max()) + 1
        for read, rows in self.sources:
            starts.append(at + read(self.frames[at : at + rows], span))
            print(f"{read.args[0]}: {len(starts[-1]):,} samples from {rows:,} rows")
            at += rows
        self.starts, self.epoch = np.concatenate(starts), -1
        self.checksum = zlib.crc32(
            self.starts.tobytes() + self.frames[::997].cpu().numpy().tobytes()
        )
        self.batches = len(self.starts) // self.batch_size  # in an epoch
        print(f"{len(self.starts):,} samples in all, on the {self.frames.device.type}")
        if not self.batches:
            sys.exit("error: that is less than a batch; raise --max-frames or lower --batch-size")

    def batch(self, step: int) -> Tensor:
        """uint8 [3 or 1, B, STACK, 84, 84]. The order depends on the seed and the epoch alone."""
        epoch, index = divmod(step, self.batches)
        if epoch != self.epoch:
            order = np.random.default_rng([self.seed, epoch]).permutation(self.starts)
            self.epoch, self.order = epoch, torch.as_tensor(order, device=self.frames.device)
        starts = self.order[index * self.batch_size :][: self.batch_size]
        rows = starts[:, None] + self.offsets[:, None]
        return self.frames.index_select(0, rows.flatten()).unflatten(0, rows.shape)


# --- Augmentation (appendix E). The three frames act as R, G and B: [B, 3, H, H] in [0, 1] ---


def uniform(x: Tensor, low: float, high: float, columns: int = 1) -> Tensor:
    """Each sample's own random parameters: [B, columns, 1, 1]."""
    return torch.empty(len(x), columns, 1, 1, device=x.device).uniform_(low, high)


def grayscale(x: Tensor) -> Tensor:
    return (0.2989 * x[:, :1]).add_(x[:, 1:2], alpha=0.587).add_(x[:, 2:], alpha=0.114)


def blend(x: Tensor, operation: Tensor, factor: Tensor) -> Tensor:
    """Brightness (0), contrast (1) or saturation (2): a mix with black, the mean grey or grey."""
    gray = grayscale(x)
    other = (gray * (operation == 2)).add_(gray.mean((2, 3), keepdim=True) * (operation == 1))
    return torch.lerp(other, x, factor).clamp_(0, 1)


def shift_hue(x: Tensor, turns: Tensor) -> Tensor:
    r, g, b = x.split(1, 1)
    value = r.maximum(g).maximum(b)
    chroma = value - r.minimum(g).minimum(b)
    hue = torch.where(value == g, b - r + 2 * chroma, r - g + 4 * chroma)
    hue = torch.where(value == r, g - b, hue) / chroma.clamp(min=1e-12) + 6 * turns  # in sixths
    # A channel is full within one sixth of its own hue and empty beyond two.
    opposite = torch.arange(3, 8, 2, device=x.device)[:, None, None]
    from_own = (hue - opposite).remainder_(6).sub_(3).abs_()
    return torch.addcmul(value, chroma, from_own.sub_(1).clamp_(0, 1), value=-1)


def draw_jitter(x: Tensor) -> tuple[Tensor, Tensor]:
    """The order of brightness, contrast, saturation and hue, and their changes: [B, 4, 1, 1]."""
    changes = torch.cat([uniform(x, -most, most) for most in (0.4, 0.4, 0.2, 0.1)], 1)
    return uniform(x, 0, 1, 4).argsort(1), changes * (uniform(x, 0, 1) < 0.8)


def jitter(x: Tensor, order: Tensor, changes: Tensor) -> Tensor:
    """Hue is costly, so it runs once, between the blends that come before and those after."""
    hue_slot = (order == 3).long().argmax(1, keepdim=True)
    operations, amounts = order.split(1, 1), changes.gather(1, order).split(1, 1)
    for slot in 0, 1, 2:
        x = blend(x, operations[slot], 1 + amounts[slot] * (slot < hue_slot))
    x = shift_hue(x, changes[:, 3:])
    for slot in 1, 2, 3:
        x = blend(x, operations[slot], 1 + amounts[slot] * (slot > hue_slot))
    return x


def draw_boxes(x: Tensor, area: tuple[float, float]) -> tuple[Tensor, Tensor]:
    """Corners and sides [B, 2, 1, 1]: the first of ten tries that fits, or else the whole image."""
    side = x.shape[-1]
    mean_side = side * uniform(x, *area, 10).sqrt()
    stretch = uniform(x, math.log(3 / 4), math.log(4 / 3), 10).exp().sqrt()
    tries = torch.cat([mean_side / stretch, mean_side * stretch], 2).round()  # [B, 10, 2, 1]
    tries = F.pad(tries, (0, 0, 0, 0, 0, 1), value=side)
    first = (tries <= side).all(2, keepdim=True).long().argmax(1, keepdim=True)
    sides = tries.gather(1, first.expand(-1, 1, 2, 1)).transpose(1, 2)
    return (uniform(x, 0, 1, 2) * (side - sides + 1)).floor().minimum(side - sides), sides


def resized_crop(x: Tensor, corners: Tensor, sides: Tensor, size: int, cubic: bool) -> Tensor:
    """Resampling is linear: rows @ x @ columns^T, with each sample's own matrices."""
    source = torch.arange(x.shape[-1], device=x.device) + 0.5 - corners  # [B, 2, 1, H]
    centres = (torch.arange(size, device=x.device)[:, None] + 0.5) * sides / size
    t = (source - centres).abs() / (sides / size).clamp(min=1)  # [B, 2, size, H]; antialiased
    weights = (1 - t).relu()
    if cubic:  # Keys' kernel, with a = -0.5
        weights = torch.where(t < 1, (1.5 * t - 2.5) * t**2 + 1, (1 - t) * (2 - t).relu() ** 2 / 2)
    weights = weights * ((source > 0) & (source < sides))
    rows, columns = (weights / weights.sum(3, keepdim=True)).split(1, 1)
    return (rows @ x @ columns.mT).clamp_(0, 1)


def blur(x: Tensor, sigma: Tensor) -> Tensor:
    taps = (-0.5 * (torch.arange(-3, 4, device=x.device) / sigma) ** 2).softmax(3)
    taps = taps.expand(-1, 3, 1, 7).reshape(-1, 1, 1, 7)
    y = F.pad(x, (3, 3, 3, 3), "reflect").flatten(0, 1)  # each channel of each sample is a group
    return F.conv2d(F.conv2d(y, taps, groups=len(y)), taps.mT, groups=len(y)).view_as(x)


def solarize(x: Tensor, level: Tensor) -> Tensor:
    """Inverts the pixels that round to `level` (of 255) or more."""
    return torch.where(x >= (level - 0.5) / 255, 1 - x, x)


class View(NamedTuple):
    """A recipe for augmenting; calling it applies it, with fresh parameters for each sample."""

    area: tuple[float, float] | None = (0.08, 1.0)  # of the crop; None: no crop and no flip
    size: int = 84
    cubic: bool = False
    blur: float = 0.0  # a probability
    solarize: float = 0.0  # a probability
    level: int = 128

    def __call__(self, x: Tensor) -> Tensor:
        if self.area:
            x = resized_crop(x, *draw_boxes(x, self.area), self.size, self.cubic)
            x = torch.where(uniform(x, 0, 1) < 0.5, x.flip(3), x)
        x = jitter(x, *draw_jitter(x))
        x = torch.where(uniform(x, 0, 1) < 0.2, grayscale(x), x)
        if self.blur:
            x = torch.where(uniform(x, 0, 1) < self.blur, blur(x, uniform(x, 0.1, 2)), x)
        if self.solarize:
            x = solarize(x, torch.where(uniform(x, 0, 1) < self.solarize, self.level, 999))
        return x


# --- Encoders (Table 7), with the authors' parameter names ---


def bf16(x: Tensor) -> torch.autocast:
    """Mixed precision, if x is on a GPU that has it."""
    enabled = x.is_cuda and torch.cuda.get_device_properties(x.device).major >= 8
    return torch.autocast("cuda", torch.bfloat16, enabled, cache_enabled=False)


class Block(nn.Module):
    """A pre-norm transformer block: width 192, 3 heads."""

    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(192, eps=1e-6), nn.LayerNorm(192, eps=1e-6)
        self.attn = nn.ModuleDict({"qkv": nn.Linear(192, 3 * 192), "proj": nn.Linear(192, 192)})
        self.mlp = nn.Sequential(
            OrderedDict(fc1=nn.Linear(192, 768), gelu=nn.GELU(), fc2=nn.Linear(768, 192))
        )
        self.drop_path: nn.Module = nn.Identity()  # DINO's student puts stochastic depth here

    def qkv(self, x: Tensor) -> Tensor:  # [B, T, 192] -> [3, B, heads, T, 64]
        return self.attn["qkv"](self.norm1(x)).unflatten(2, (3, 3, 64)).permute(2, 0, 3, 1, 4)

    def forward(self, x: Tensor, keep: int | None = None) -> Tensor:
        """[B, T, 192] -> the same, or only its first `keep` tokens."""
        q, k, v = self.qkv(x)
        attended = F.scaled_dot_product_attention(q[:, :, :keep], k, v).transpose(1, 2).flatten(2)
        x = x[:, :keep] + self.drop_path(self.attn["proj"](attended))
        return x + self.drop_path(self.mlp(self.norm2(x)))


class ViT(nn.Module):
    """ViT-tiny. As in the authors' code, its position table is sized for 224x224 images."""

    def __init__(self, patch_size: int) -> None:
        super().__init__()
        self.grid = 224 // patch_size
        self.cls_token = nn.Parameter(0.02 * torch.randn(1, 1, 192))
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, 1 + self.grid**2, 192))
        self.patch_embed = nn.ModuleDict({"proj": nn.Conv2d(3, 192, patch_size, patch_size)})
        self.blocks = nn.ModuleList(Block() for _ in range(12))
        self.norm = nn.LayerNorm(192, eps=1e-6)
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.normal_(layer.weight, std=0.02)
                nn.init.zeros_(layer.bias)

    def positions(self, side: int) -> Tensor:
        """The table P resampled to side x side patches, as W P W^T: [1, 1 + side^2, 192]."""
        eye = torch.eye(self.grid, device=self.pos_embed.device)[None, None]
        scale = ((side + 0.1) / self.grid, 1.0)  # the 0.1 is the authors', and shifts the samples
        w = F.interpolate(eye, scale_factor=scale, mode="bicubic")[0, 0]  # [side, grid]
        table = w @ (w @ self.pos_embed[0, 1:].view(self.grid, -1)).view(side, self.grid, 192)
        return torch.cat([self.pos_embed[:, :1], table.view(1, -1, 192)], 1)

    def tokens(self, obs: Tensor) -> Tensor:
        """What the last block reads: [B, 3, H, H] -> [B, T, 192], the class token first."""
        patches = self.patch_embed["proj"](obs)
        x = torch.cat([self.cls_token.expand(len(obs), 1, 192), patches.flatten(2).mT.float()], 1)
        x = x + self.positions(patches.shape[-1])
        for block in self.blocks[:-1]:
            x = block(x)
        return x

    def forward(self, obs: Tensor) -> Tensor:
        with bf16(obs):
            return self.norm(self.blocks[-1](self.tokens(obs), keep=1)[:, 0])


class InvertedResidual(nn.Module):
    """Appendix C's block."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        wide = 2 * inputs
        self.downsample = nn.Conv2d(inputs, outputs, 3, stride, 1) if stride > 1 else nn.Identity()
        self.conv = nn.Sequential(
            *(nn.Conv2d(inputs, wide, 1), nn.BatchNorm2d(wide), nn.ReLU()),
            *(nn.Conv2d(wide, wide, 3, stride, 1, groups=wide), nn.BatchNorm2d(wide), nn.ReLU()),
            *(nn.Conv2d(wide, outputs, 1), last := nn.BatchNorm2d(outputs)),
        )
        nn.init.zeros_(last.weight)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, mode="fan_out")
                layer.weight.data *= 1 if layer is self.downsample else 12**-0.25

    def forward(self, x: Tensor) -> Tensor:
        return self.downsample(x) + self.conv(x)


class ResNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for inputs, outputs in (3, 64), (64, 128), (128, 256), (256, 512):
            shapes = (inputs, outputs, 2), (outputs, outputs, 1), (outputs, outputs, 1)
            self.layers.append(nn.Sequential(*(InvertedResidual(*shape) for shape in shapes)))

    def forward(self, obs: Tensor) -> Tensor:
        with bf16(obs):
            return self.layers(obs).flatten(1).float()


FEATURES = {"vit": 192, "resnet": 512 * 6 * 6, "nature": 64 * 7 * 7, "der": 64 * 3 * 3}


def make_encoder(name: str | None, patch_size: int | None) -> tuple[nn.Module, int]:
    """An encoder from [B, 3, 84, 84] in [0, 1] to [B, F], and its F."""
    if name == "vit":
        return ViT(patch_size or 8), FEATURES[name]
    if name == "resnet":
        return ResNet(), FEATURES[name]
    nature, der = [(3, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)], [(3, 32, 5, 5), (32, 64, 5, 5)]
    encoder = nn.Sequential()
    for inputs, outputs, kernel, stride in nature if name == "nature" else der:
        encoder.extend([nn.Conv2d(inputs, outputs, kernel, stride), nn.ReLU()])
    return encoder.append(nn.Flatten()), FEATURES[str(name)]


def encoder_label(args: Args) -> str:
    """Completes --encoder and --patch-size, and names them: vit, vit10, resnet, ..."""
    args.encoder = args.encoder or "vit"
    if args.encoder == "vit":
        args.patch_size = args.patch_size or 8
    if args.patch_size and (args.encoder != "vit" or args.patch_size > 84):
        raise ValueError("--patch-size needs --encoder vit, and is at most 84")
    return f"{args.encoder}{'' if args.patch_size in (None, 8) else args.patch_size}"


CPU_VIEWS = 256  # the most that a CPU keeps the ViT's activations for


def encode(encoder: nn.Module, views: Tensor) -> Tensor:
    """All views in one pass. The paper's batch takes 28 GB in float32, so a CPU recomputes."""
    if views.is_cpu and isinstance(encoder, ViT) and len(views) > CPU_VIEWS:
        parts = views.split(CPU_VIEWS)
        return torch.cat([checkpoint(encoder, part, use_reentrant=False) for part in parts])
    return encoder(views)


def activation_bytes(args: Args, device: torch.device) -> int:
    """Roughly what the encoder keeps for the backward pass."""
    views = args.batch_size * {"tov-vicreg": 4, "dino": 3.5}.get(args.ssl, 2)
    values = 6e6 if args.encoder == "resnet" else 5e4
    if args.patch_size:
        values = 11 * 16 * 192 * (1 + (84 // args.patch_size) ** 2)
        views = min(views, CPU_VIEWS) if device.type == "cpu" else views
    return int(views * values * (4 if device.type == "cpu" else 2.3))


# --- TOV-VICReg (Listing 1) ---


def centre(z: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Centres z [..., B, D] over the samples that mask [..., B] keeps, and zeroes the others.

    Also returns their number, as [..., 1, 1]. Multiplying by the mask keeps the shapes fixed.
    """
    mask = mask[..., None]
    n = mask.sum(-2, keepdim=True).clamp(min=1)
    return (z - (z * mask).sum(-2, keepdim=True) / n) * mask, n


def off_diagonal(matrix: Tensor) -> Tensor:
    """The sum of the squares off the diagonal: [..., D, D] -> [...]."""
    return matrix.square().sum((-2, -1)) - matrix.diagonal(0, -2, -1).square().sum(-1)


def vicreg_terms(z_a: Tensor, z_b: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """VICReg's invariance (a mean over D too), variance and covariance: [..., B, D] -> [...]."""
    z, n = centre(torch.stack([z_a, z_b]), mask)
    unbiased = z / (n - 1).clamp(min=1)
    invariance = ((z_a - z_b).square().mean(-1) * mask).sum(-1) / n[..., 0, 0]
    variance = (1 - ((z * unbiased).sum(-2) + 1e-4).sqrt()).relu().mean(-1)
    covariance = off_diagonal(z.mT @ unbiased) / z.shape[-1]
    return invariance, variance.mean(0), covariance.sum(0)  # over the two views


def mlp(*widths: int, bias: bool) -> nn.Sequential:
    """Linear layers with BatchNorm and ReLU between them. The last never has a bias."""
    layers = nn.Sequential()
    for inputs, outputs in itertools.pairwise(widths[:-1]):
        layers.extend([nn.Linear(inputs, outputs, bias), nn.BatchNorm1d(outputs), nn.ReLU()])
    return layers.append(nn.Linear(widths[-2], widths[-1], bias=False))


def cosine(start: float, end: float, progress: Tensor) -> Tensor:
    return end + (start - end) * (1 + torch.cos(math.pi * progress)) / 2


class LARS(torch.optim.Optimizer):
    """Momentum, with each matrix's step scaled to its norm (You et al., 2017)."""

    def __init__(self, parameters: Any, weight_decay: float = 1e-6) -> None:
        super().__init__(parameters, {"lr": 0.0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for w in group["params"]:
            d = w.grad
            if w.ndim > 1:
                d = d.add(w, alpha=group["weight_decay"])
                w_norm, d_norm = w.norm(), d.norm()
                d = d * torch.where((w_norm > 0) & (d_norm > 0), 0.001 * w_norm / d_norm, 1.0)
            if not self.state[w]:
                self.state[w]["momentum"] = torch.zeros_like(w)
            w.sub_(group["lr"] * self.state[w]["momentum"].mul_(0.9).add_(d))


class TOVVICReg(nn.Module):
    """Also plain VICReg, which leaves out the neighbours and the order classifier."""

    def __init__(self, args: Args, encoder: nn.Module, features: int) -> None:
        super().__init__()
        self.args, self.backbone, self.temporal = args, encoder, args.ssl == "tov-vicreg"
        self.projector = mlp(features, 1024, 1024, 1024, bias=True)  # the expander
        if self.temporal:
            self.temporal_order_predictor = nn.Sequential(nn.Linear(3 * features, 1))
            self.permutations = nn.Buffer(
                torch.tensor([*itertools.permutations(range(3))]), persistent=False
            )

    def augment(self, stacks: Tensor) -> list[Tensor]:
        """Listing 2, less its blur, which is too narrow to change a pixel."""
        views = [View()(stacks[0]), View(solarize=0.2, level=120)(stacks[0])]
        return views + [View(area=None)(neighbour) for neighbour in stacks[1:]]

    def order_loss(self, u: Tensor, p: Tensor) -> dict[str, Tensor]:
        """Is u [B, 3, F] shuffled? Each sample takes its permutation p, of which 0 is in order."""
        shuffled = u.gather(1, self.permutations[p][..., None].expand_as(u))
        logits, labels = self.temporal_order_predictor(shuffled.flatten(1))[:, 0], p > 0
        classes = torch.stack([labels, ~labels])
        recalls = (classes & ((logits > 0) == labels)).sum(1) / classes.sum(1).clamp(min=1)
        return {
            "temporal": F.binary_cross_entropy_with_logits(logits, labels.float()),
            "balanced_accuracy": recalls.sum() / classes.any(1).sum(),
        }

    def forward(self, views: list[Tensor]) -> tuple[dict[str, Tensor], Tensor, Tensor]:
        """The losses, and the first view's representations and embeddings."""
        args = self.args
        y_a, y_b, *neighbours = encode(self.backbone, torch.cat(views)).chunk(len(views))
        z_a, z_b = self.projector(y_a), self.projector(y_b)  # each with its own batch statistics
        invariance, variance, covariance = vicreg_terms(z_a, z_b, z_a.new_ones(len(z_a)))
        losses = {"invariance": invariance, "variance": variance, "covariance": covariance}
        w = args.weights  # 25, 25 and 10 in Table 6
        total = w[0] * invariance + w[1] * variance + w[2] * covariance
        if self.temporal:
            p = torch.randint(6, (len(y_a),), device=y_a.device)
            losses |= self.order_loss(torch.stack([y_a, *neighbours], 1), p)
            total = total + args.temporal_weight * losses["temporal"]
        return losses | {"total": total}, y_a, z_a

    def make_optimizer(self) -> torch.optim.Optimizer:
        return LARS(self.parameters())

    def step(self, optimizer: torch.optim.Optimizer, epoch: Tensor) -> None:
        floor = 0.0 if self.temporal else 0.001 * self.args.peak_rate
        optimizer.param_groups[0]["lr"] = scheduled_rate(self.args, epoch, floor)
        optimizer.step()


def scheduled_rate(args: Args, epoch: Tensor, floor: float = 0.0) -> Tensor:
    """A linear warm-up over the first fifth of the run, then half a cosine."""
    fifths, peak = 5 * epoch / args.epochs, args.peak_rate
    return torch.where(fifths < 1, peak * fifths, cosine(peak, floor, (fifths - 1) / 4))


# --- MoCo v3 (Table 4; Chen et al., 2021) ---


def moco_loss(q: Tensor, k: Tensor, temperature: float = 1.0) -> Tensor:
    """InfoNCE from each view's queries to the other view's keys: [2, B, D] each."""
    logits = F.normalize(q, dim=2) @ F.normalize(k.flip(0), dim=2).mT / temperature
    return -2 * temperature * logits.log_softmax(2).diagonal(0, 1, 2).mean(1).sum()


class MoCo(nn.Module):
    def __init__(self, args: Args, encoder: nn.Module, features: int) -> None:
        super().__init__()
        self.args, self.backbone = args, encoder
        self.projector = mlp(features, 4096, 4096, 256, bias=False)
        self.predictor = mlp(256, 4096, 256, bias=False)
        for head in self.projector, self.predictor:
            head.append(nn.BatchNorm1d(256, affine=False))
        self.key_backbone = copy.deepcopy(encoder).requires_grad_(False)
        self.key_projector = copy.deepcopy(self.projector).requires_grad_(False)

    def augment(self, stacks: Tensor) -> list[Tensor]:
        return [View(blur=1.0)(stacks[0]), View(blur=0.1, solarize=0.2)(stacks[0])]

    def forward(self, views: list[Tensor]) -> tuple[dict[str, Tensor], Tensor, Tensor]:
        x = torch.cat(views)
        y, key_y = encode(self.backbone, x).chunk(2), encode(self.key_backbone, x).chunk(2)
        q = torch.stack([self.predictor(self.projector(view)) for view in y])
        k = torch.stack([self.key_projector(view) for view in key_y])
        return {"total": moco_loss(q, k)}, y[0], q[0]

    def make_optimizer(self) -> torch.optim.Optimizer:
        return LARS(p for p in self.parameters() if p.requires_grad)

    def step(self, optimizer: torch.optim.Optimizer, epoch: Tensor) -> None:
        optimizer.param_groups[0]["lr"] = scheduled_rate(self.args, epoch)
        optimizer.step()
        move_toward(self.key_backbone, self.backbone, 1 - 0.99)
        move_toward(self.key_projector, self.projector, 1 - 0.99)


# --- DINO (Table 3; Caron et al., 2021) ---


def dino_loss(student: Tensor, teacher: Tensor, center: Tensor) -> tuple[Tensor, Tensor]:
    """The loss over pairs of different crops, and the next centre. Logits are [crops, B, D]."""
    targets, log_p = ((teacher - center) / 0.04).softmax(2), (student / 0.1).log_softmax(2)
    pairs = -targets.flatten(1) @ log_p.flatten(1).T / student.shape[1]  # [teacher's, student's]
    loss = (pairs.sum() - pairs.diagonal().sum()) / (pairs.numel() - len(teacher))
    return loss, 0.9 * center + 0.1 * teacher.mean((0, 1))


class DropPath(nn.Dropout):
    """Stochastic depth: drops a branch [B, T, F] for whole samples."""

    def forward(self, x: Tensor) -> Tensor:
        return x * super().forward(x.new_ones(len(x), 1, 1, dtype=torch.float32))


class DINOHead(nn.Module):
    def __init__(self, inputs: int, hidden: int = 2048, narrow: int = 256, out: int = 1024) -> None:
        super().__init__()
        layers = [nn.Linear(*w) for w in itertools.pairwise([inputs, hidden, hidden, narrow])]
        for layer in layers:
            nn.init.normal_(layer.weight, std=0.02)
            nn.init.zeros_(layer.bias)
        self.mlp = nn.Sequential(layers[0], nn.GELU(), layers[1], nn.GELU(), layers[2])
        self.last_layer = nn.ParameterDict(
            {"weight_g": torch.ones(out, 1), "weight_v": nn.Linear(narrow, out).weight}
        )

    def forward(self, y: Tensor) -> Tensor:
        weight = self.last_layer["weight_g"] * F.normalize(self.last_layer["weight_v"])
        return F.linear(F.normalize(self.mlp(y)), weight)


class DINO(nn.Module):
    def __init__(self, args: Args, encoder: Any, features: int) -> None:
        super().__init__()
        self.args, self.student, self.head = args, encoder, DINOHead(features)
        self.backbone = copy.deepcopy(encoder).requires_grad_(False)  # the teacher is what we keep
        self.teacher_head = copy.deepcopy(self.head).requires_grad_(False)
        self.center = nn.Buffer(torch.zeros(1, 1024))
        for depth, block in enumerate(encoder.blocks):
            block.drop_path = DropPath(0.1 * depth / 11)

    def augment(self, stacks: Tensor) -> list[Tensor]:
        x, wide = stacks[0], partial(View, (0.4, 1.0), cubic=True)
        local = View((0.05, 0.5), size=36, cubic=True, blur=0.5)(x.repeat(8, 1, 1, 1))
        return [wide(blur=1.0)(x), wide(blur=0.1, solarize=0.2)(x), local]

    def forward(self, views: list[Tensor]) -> tuple[dict[str, Tensor], Tensor, Tensor]:
        wide, crops = torch.cat(views[:2]), (-1, len(views[0]))
        student_y = torch.cat([encode(self.student, wide), encode(self.student, views[2])])
        y = encode(self.backbone, wide)
        teacher = self.teacher_head(y).unflatten(0, crops)
        loss, center = dino_loss(self.head(student_y).unflatten(0, crops), teacher, self.center)
        self.center.copy_(center)
        return {"total": loss}, y.chunk(2)[0], teacher[0]

    def make_optimizer(self) -> torch.optim.Optimizer:
        body = [*self.student.parameters(), *self.head.mlp.parameters()]
        return adam([{"params": body}, {"params": self.head.last_layer.parameters()}], 0.0)

    @torch.no_grad()
    def step(self, optimizer: torch.optim.Optimizer, epoch: Tensor) -> None:
        rate, progress = scheduled_rate(self.args, epoch, 1e-6), epoch / self.args.epochs
        body, last = optimizer.param_groups
        thawed = (epoch >= 1).float()  # the last layer, and its Adam state, wait for one epoch
        for group, on in (body, 1.0), (last, thawed):
            group["lr"] = rate * on
            decay = 1 - group["lr"] * cosine(0.04, 0.4, progress)  # AdamW's, on a device schedule
            for w in group["params"]:
                w.grad.mul_(on * (3 / (w.grad.norm() + 1e-6)).clamp(max=1))
                if w.ndim > 1:
                    w.mul_(decay)
        optimizer.step()
        for w in last["params"]:
            optimizer.state[w]["step"].mul_(thawed)
        move_toward(self.backbone, self.student, 1 - cosine(0.996, 1.0, progress))
        move_toward(self.teacher_head, self.head, 1 - cosine(0.996, 1.0, progress))


# --- Agent ---


def srank(features: Tensor) -> Tensor:
    """The fewest singular values of [N, D] that hold 99% of their sum (Kumar et al., 2021)."""
    total = torch.linalg.svdvals(features).cumsum(0)
    return (total < 0.99 * total[-1]).sum() + 1


class Agent(nn.Module):
    def __init__(self, args: Args, device: torch.device) -> None:
        super().__init__()
        methods: dict[str, type[TOVVICReg | MoCo | DINO]] = {"moco": MoCo, "dino": DINO}
        method = methods.get(args.ssl, TOVVICReg)
        self.method = method(args, *make_encoder(args.encoder, args.patch_size)).to(device)
        self.optimizers = [self.method.make_optimizer()]
        forward = self.method.forward
        self.loss_fn = torch.compile(forward, dynamic=False) if args.compile else forward

    def update(self, stacks: Tensor, epoch: Tensor) -> tuple[dict[str, Tensor], Tensor, Tensor]:
        losses, y, z = self.loss_fn(self.method.augment(stacks / 255))
        self.optimizers[0].zero_grad()
        losses["total"].backward()
        self.method.step(self.optimizers[0], epoch)
        return {name: loss.detach() for name, loss in losses.items()}, y.detach(), z.detach()

    @torch.no_grad()
    def pictures(self, stacks: Tensor) -> dict[str, Tensor]:
        """Eight samples, above a row for each view, and above a row for each attention head."""
        x, encoder = stacks[:, :8] / 255, self.method.backbone
        views = [F.interpolate(view[: x.shape[1]], 84) for view in self.method.augment(x)]
        pictures = {"views": torch.cat([x[0], *views])}
        if isinstance(encoder, ViT):
            maps = attention_maps(encoder, x[0]).transpose(0, 1).reshape(-1, 1, 84, 84)
            pictures["attention"] = torch.cat([x[0], maps.expand(-1, 3, 84, 84)])
        return pictures


def attention_maps(vit: Any, obs: Tensor) -> Tensor:
    """Where the class token looks in the last block: [B, heads, 84, 84], scaled to [0, 1]."""
    q, k, _ = vit.blocks[-1].qkv(vit.tokens(obs))
    attention = (q[:, :, :1] @ k.mT / 8).softmax(3)[:, :, 0, 1:]
    patch = vit.patch_embed["proj"].stride[0]
    maps = (attention / attention.amax(2, keepdim=True)).unflatten(2, (84 // patch, -1))
    return F.pad(F.interpolate(maps, scale_factor=patch), (0, 84 % patch) * 2)


def diagnostics(losses: dict[str, Tensor], y: Tensor, z: Tensor, rank: bool) -> dict[str, float]:
    metrics = {}
    for name, value in losses.items():
        metrics[f"diagnostics/{name}" if "accuracy" in name else f"losses/{name}"] = value
    for name, x in {"representation": y, "embedding": z}.items():
        metrics[f"diagnostics/{name}_std"] = x.std(0).mean()
        if rank and x.isfinite().all():
            metrics[f"diagnostics/{name}_srank"] = srank(x - x.mean(0))
    return {tag: float(value) for tag, value in metrics.items()}


# --- Plumbing, the same in every script ---

SCRIPT = Path(__file__).stem
FORMAT = 1  # of every file written
# Flags that do not change what is learnt, and so may differ when a run is resumed.
FREE_FLAGS = (
    r"run_dir|cuda|cudagraphs|compile|torch_deterministic|checkpoint_every|eval_\w+"
    r"|capture_video|dormant_threshold|save_replay|collect_steps"
)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_flags(args: Args, may_be_zero: str, fractions: str) -> None:
    """Numbers must be finite and positive, apart from the flags that the two patterns match."""
    for name, value in asdict(args).items():
        if isinstance(value, Path):
            setattr(args, name, Path(os.path.expanduser(value)))
        elif isinstance(value, int | float) and not isinstance(value, bool):
            zero = re.fullmatch(may_be_zero, name)
            most = 1 if re.fullmatch(fractions, name) else 2**31 - 1
            if not (0 < value <= most or (zero and value == 0)):
                raise ValueError(f"{flag(name)} must be in {'[' if zero else '('}0, {most}]")


def set_up(args: Args) -> torch.device:
    """Seeds torch and picks the device."""
    torch.manual_seed(args.seed)
    if not (args.cuda and torch.cuda.is_available()):
        return torch.device("cpu")
    torch.backends.cudnn.deterministic = args.torch_deterministic
    torch.backends.cudnn.benchmark = not args.torch_deterministic
    torch.set_float32_matmul_precision("high")  # TF32
    return torch.device("cuda")


def memory_of(device: torch.device) -> float:
    """The bytes that data may take on a device, leaving some for the work."""
    if device.type == "cuda":
        return 0.9 * torch.cuda.mem_get_info()[0]
    return 0.9 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def require_memory(size: int, device: torch.device, flags: str) -> None:
    if size > (room := memory_of(device)):
        sys.exit(
            f"error: this needs {size / 1e9:.1f} GB and the {device.type} has room for"
            f" {room / 1e9:.1f}; lower {flags}"
        )


def adam(parameters: Any, lr: float, **options: Any) -> torch.optim.Adam:
    """Adam as one kernel that a CUDA graph can capture."""
    return torch.optim.Adam(parameters, lr, fused=True, capturable=True, **options)


@torch.no_grad()
def move_toward(target: nn.Module, online: nn.Module, tau: Any) -> None:
    """target += tau * (online - target), where tau is a number or a tensor."""
    for old, new in zip(target.parameters(), online.parameters(), strict=True):
        old.lerp_(new, tau)


class Graphed:
    """Calls a function on device copies of its inputs; on a GPU, as one replayed CUDA graph.

    The function must keep its shapes, change its state in place and read nothing back to the host.
    Whatever varies goes in as an input. Each call overwrites the outputs of the one before.
    """

    def __init__(self, function: Callable, device: torch.device, enabled: bool) -> None:
        self.function, self.device, self.calls = function, device, 0
        self.stream = torch.cuda.Stream() if enabled and device.type == "cuda" else None
        self.inputs: list[Tensor] = []

    def __call__(self, *values: Any) -> Any:
        self.calls += 1
        tensors = [torch.as_tensor(value) for value in values]
        self.inputs = self.inputs or [torch.empty_like(x, device=self.device) for x in tensors]
        for fixed, x in zip(self.inputs, tensors, strict=True):
            fixed.copy_(x.pin_memory() if fixed.is_cuda and x.is_cpu else x, non_blocking=True)
        if self.stream is None:
            return self.function(*self.inputs)
        if self.calls <= 3:  # real calls, in which libraries and optimisers allocate their state
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                self.outputs = self.function(*self.inputs)
            torch.cuda.current_stream().wait_stream(self.stream)
            return self.outputs
        if self.calls == 4:  # capturing executes nothing, so this call is replayed too
            self.graph = torch.cuda.CUDAGraph()
            try:
                with torch.cuda.graph(self.graph, stream=self.stream):
                    self.outputs = self.function(*self.inputs)
            except RuntimeError as error:
                raise RuntimeError("CUDA graph capture failed; use --no-cudagraphs") from error
        self.graph.replay()
        return self.outputs


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """Writes a file that appears whole or not at all."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as the latter
        sys.exit(f"error: cannot write {path}; is the disk full? ({error})")
    finally:
        draft.unlink(missing_ok=True)


def load(path: Path) -> dict[str, Any]:
    if not path.is_file():
        sys.exit(f"error: {path} is not a file")
    try:
        saved = dict(torch.load(path, "cpu", weights_only=True))
    except Exception:  # torch.load has no error type of its own
        sys.exit(f"error: {path} is damaged or not a file of weights; replace it")
    if saved.get("format", FORMAT) not in range(1, FORMAT + 1):
        sys.exit(f"error: {path} has format {saved['format']}; it needs a newer {SCRIPT}.py")
    return saved


def new_folder(name: str) -> Path:
    """runs/{name}__{time}, waiting for a second that no other run has taken."""
    while True:
        folder = Path("runs", re.sub(r"[/\\]", "-", f"{name}__{int(time.time())}"))
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            return folder
        time.sleep(0.2)


class Run:
    """The run folder: curves, a checkpoint while training, and at the end weights and results."""

    def __init__(self, args: Args, name: str, device: torch.device, weights: str) -> None:
        self.args, self.name = args, name
        self.flags = json.loads(json.dumps(asdict(args), default=str))
        try:
            self.folder = args.run_dir or new_folder(f"{name}__{args.exp_name}__{args.seed}")
            self.checkpoint, self.weights = self.folder / "checkpoint.pt", self.folder / weights
            self.finished = self.weights.exists()
            self.saved = self.read(self.weights if self.finished else self.checkpoint)
            self.step: int = self.saved.get("step", 0)
            self.writer = SummaryWriter(
                self.folder.absolute(), purge_step=self.step + 1, flush_secs=10
            )
        except OSError as error:
            sys.exit(f"error: cannot write the run folder ({error}); change --run-dir")
        self.began = time.time() - self.saved.get("seconds", 0)
        cells = {key: re.sub(r"([\\|*_`<\[])", r"\\\1", str(v)) for key, v in self.flags.items()}
        rows = "".join(f"\n|{key}|{cell}|" for key, cell in cells.items())
        self.writer.add_text("hyperparameters", "|flag|value|\n|-|-|" + rows, self.step)
        self.gpu = device.type == "cuda"
        self.device_name = torch.cuda.get_device_name() if self.gpu else "cpu"
        self.training, self.signal = False, 0
        self.handlers = {n: signal.signal(n, self.stop) for n in (signal.SIGINT, signal.SIGTERM)}
        print(f"{args.exp_name} on {name}, device {self.device_name}, in {self.folder}", flush=True)

    def read(self, path: Path) -> dict[str, Any]:
        """What an earlier start of this same run saved, if anything."""
        if not path.exists() and not (self.folder / "results.json").exists():
            return {}
        saved = load(path) if path.exists() else {}
        if saved.get("script") != SCRIPT:
            sys.exit(f"error: {self.folder} is not a run of {SCRIPT}.py; change --run-dir")
        changed = [
            f"{flag(name)} was {value}"
            for name, value in saved["args"].items()
            if value != self.flags.get(name) and not re.fullmatch(FREE_FLAGS, name)
        ]
        if changed:
            sys.exit(f"error: in {self.folder}, {', '.join(changed)}; keep it or change --run-dir")
        return saved

    def restore(self, agent: "Agent") -> None:
        """Goes on from the checkpoint. Call it last: it sets the random generators."""
        agent.load_state_dict(self.saved["agent"])
        for optimizer, state in zip(agent.optimizers, self.saved["optimizers"], strict=True):
            optimizer.load_state_dict(state)
        torch.set_rng_state(self.saved["rng"])
        if self.gpu and self.saved["cuda_rng"] is not None:
            torch.cuda.set_rng_state(self.saved["cuda_rng"])

    def save(self, path: Path, **contents: Any) -> None:
        header = {"format": FORMAT, "script": SCRIPT, "args": self.flags, "step": self.step}
        header |= {"device": self.device_name, "seconds": time.time() - self.began}
        with atomic(path) as file:
            torch.save(header | contents, file)

    def steps(self, total: int, agent: "Agent", **state: Callable) -> Iterator[int]:
        """The steps still to take. Between some, it saves the agent and what `state` returns."""
        self.training, self.logged = True, (self.step, time.time())
        bar = partial(tqdm, mininterval=1, miniters=1, smoothing=0.9, disable=self.finished)
        for step in bar(range(self.step, total), "training", total, initial=self.step):
            self.step = step + 1
            yield step
            stopping = self.signal  # read once: a signal may come at any moment
            if stopping or self.step % self.args.checkpoint_every == 0 or self.step == total:
                self.check({"a weight": float(nn.utils.get_total_norm(agent.parameters()))})
                self.writer.flush()
                self.save(
                    self.checkpoint,
                    agent=agent.state_dict(),
                    optimizers=[optimizer.state_dict() for optimizer in agent.optimizers],
                    rng=torch.get_rng_state(),
                    cuda_rng=torch.cuda.get_rng_state() if self.gpu else None,
                    **{name: get() for name, get in state.items()},
                )
            if stopping:
                break
        self.training = False
        if self.signal:
            self.stop(self.signal)

    def stop(self, number: int, _frame: Any = None) -> None:
        """Handles SIGINT and SIGTERM. While training, steps() first saves and then calls again."""
        self.signal = number
        if not self.training:
            self.writer.close()
            folder = [] if self.args.run_dir else ["--run-dir", str(self.folder)]
            command = shlex.join([sys.executable, *sys.orig_argv[1:], *folder])
            print(f"\nStopped at step {self.step}. To go on:\n{command}", file=sys.stderr)
            sys.exit(128 + number)

    def check(self, values: dict[str, float]) -> None:
        for name, value in values.items():
            if not math.isfinite(value):
                self.writer.close()
                sys.exit(
                    f"\nerror: {name} is {value} at step {self.step}; any checkpoint is from before"
                    " that. Start a run with a lower --learning-rate"
                )

    def log(self, metrics: dict[str, Any]) -> None:
        values = {tag: float(value) for tag, value in metrics.items()}
        self.check(values)
        for tag, value in values.items():
            self.writer.add_scalar(tag, value, self.step)

    def speed(self) -> dict[str, float]:
        """Steps a second since the last call."""
        (step, then), self.logged = self.logged, (self.step, time.time())
        return {"charts/SPS": (self.step - step) / (self.logged[1] - then)}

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
        }
        with atomic(self.folder / "results.json") as file:
            file.write(json.dumps(results | outcome, indent=1).encode() + b"\n")
        for path in self.checkpoint, *self.folder.glob(".*.partial"):
            path.unlink(missing_ok=True)
        self.writer.close()
        for number, handler in self.handlers.items():
            signal.signal(number, handler)
        print(f"{summary}\nRun folder: {self.folder}")


# --- Training ---


def main(args: Args | None = None) -> None:
    args = args or tyro.cli(Args)
    device = set_up(args)
    data = Dataset(args, device)
    agent = Agent(args, device)
    update = Graphed(agent.update, device, args.cudagraphs)

    name = args.games[0] if len(args.games) == 1 else f"{len(args.games)}-games"
    run = Run(args, name, device, "encoder.pt")
    metrics = run.saved.get("metrics", {})
    if not run.finished:
        data.load()
        if run.saved:
            if run.saved["data"] != data.checksum:
                sys.exit(f"error: the data has changed since {run.folder} began; change --run-dir")
            run.restore(agent)

        total = args.epochs * data.batches
        for step in run.steps(total, agent, data=lambda: data.checksum, metrics=metrics.copy):
            stacks = data.batch(step)
            losses, y, z = update(stacks, step / data.batches)
            if step % 20 == 0 or run.step == total:
                latest = diagnostics(losses, y, z, rank=step % 200 == 0 or run.step == total)
                metrics |= latest
                rate = agent.optimizers[0].param_groups[0]["lr"]
                run.log(latest | run.speed() | {"charts/learning_rate": rate})
            if step == 0 or run.step % data.batches == 0:
                for tag, images in agent.pictures(stacks.to(device)).items():
                    run.writer.add_images(f"images/{tag}", images.clamp(0, 1), run.step)
        weights = agent.method.backbone.state_dict()
        run.save(run.weights, weights=weights, method=args.ssl, metrics=metrics)

    summary = f"Final loss {metrics['losses/total']:.4g}; the encoder is {run.weights}"
    run.finish(summary, ["gymnasium", "ale-py"], metrics=metrics)


if __name__ == "__main__":
    main()
