# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "ale-py>=0.12.1", "gymnasium>=1.4", "numpy", "opencv-python-headless", "pillow",
#     "tensorboard", "torch>=2.11", "tqdm", "tyro>=1.0.16",
# ]
# ///
"""Pretrains an encoder on Atari frames with TOV-VICReg, or with VICReg, DINO or MoCo v3.

VICReg makes two augmented views of a frame stack agree, while every feature keeps its variance and
stays uncorrelated with the others. TOV-VICReg adds temporal order verification: a linear classifier
must tell whether the stack and its two neighbours have been shuffled. The result is encoder.pt.

Goulao and Oliveira, "Pretraining the Vision Transformer using self-supervised methods for vision
based Deep Reinforcement Learning", https://arxiv.org/abs/2209.10901

    python tov_vicreg_pretrain.py --ssl tov-vicreg --data data

Shapes: B batch, T tokens, F features, D embedding width, H image side.

The method runs from here to the end of main: settings, equations, encoders, augmentation, samples,
TOV-VICReg, its optimiser, Agent and the loop. After it come MoCo, DINO, the data files, memory,
diagnostics and what every script has.
"""

import copy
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
from typing import Any, BinaryIO, Literal, NamedTuple, TextIO

import ale_py
import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

# --- Settings: those of the paper's appendix, or else of the authors' code (mgoulao/TOV-VICReg) ---

# Each method's learning rate (Tables 6, 5, 3 and 4), which its code scales by batch size / 256.
# The authors released no code for the baselines, so we give them TOV-VICReg's epochs and batch.
BASE_RATES = {"tov-vicreg": 0.2, "vicreg": 0.2, "dino": 5e-4, "moco": 0.6}
WARM_UP = 0.2  # the share of the run over which the rate rises: 2 epochs of 10 in the authors' code

# Tables 5 and 6, and Listing 1. Table 4 gives MoCo the same weight decay.
EXPANDER_WIDTHS = (1024, 1024, 1024)
WEIGHT_DECAY = 1e-6
TARGET_STD = 1  # the least standard deviation that costs nothing
VARIANCE_EPS = 1e-4  # added under the square root

# LARS, as in VICReg's code.
LARS_MOMENTUM = 0.9
LARS_TRUST = 0.001  # a matrix's step, as a share of its norm

# Ours. LARS gives biases plain SGD, and the first gradients have norms near 1,000. Unless the
# warm-up is as long as the paper's 11,600 updates, the biases then grow until they drown the image.
LARS_CLIP = 1.0  # of the whole gradient's norm

# Listing 3. Its clipped rewards and its ending at a lost life concern only the agents.
STACK = 3  # frames in an observation

# The usual Atari protocol, for play without --data.
FRAME_SKIP = 4  # emulator frames in an agent step
NOOP_MAX = 30  # an episode starts with up to so many idle frames
MAX_FRAMES = 108_000  # emulator frames after which an episode is cut off: 30 minutes
STICKY = 0.25  # with sticky actions, the chance that one repeats (Machado et al., 2018)
PAPER_GAMES = ["Alien", "Assault", "BankHeist", "Breakout", "ChopperCommand"]  # Table 8
PAPER_GAMES += ["Freeway", "Frostbite", "Kangaroo", "MsPacman", "Pong"]


@dataclass
class Args:
    """Pretrains an encoder on Atari frames with TOV-VICReg, or with VICReg, DINO or MoCo v3."""

    # The method and the encoder.
    ssl: Literal[tuple(BASE_RATES)] = "tov-vicreg"  # type: ignore[valid-type]
    """the method"""
    encoder: Literal["vit", "resnet", "nature", "der"] = "vit"
    """one of Table 7's encoders, or DER's"""
    patch_size: int | None = None
    """the ViT's patch size (Table 1; if unset: 8)"""
    invariance_weight: float = 25.0
    """the weight of VICReg's invariance term (Tables 5 and 6)"""
    variance_weight: float = 25.0
    """the weight of its variance term"""
    covariance_weight: float | None = None
    """the weight of its covariance term (if unset: 10, or 1 for plain VICReg)"""
    temporal_weight: float = 0.1
    """the weight of the order task; the paper gives none, so it is the authors' launch script's"""
    neighbour_distance: int = 3
    """frames from a stack to its neighbours: 3 in the authors' code, 1 in Listing 1"""

    # The data.
    data: Path | None = None
    """a folder of games in the DQN Replay format (if unset: play at random instead)"""
    games: tuple[str, ...] | None = None
    """the games, or any folders in --data (if unset: all of those, or else the paper's ten)"""
    checkpoints: tuple[int, ...] | None = None
    """the files of each game (if unset: 1, 25 and the last; all of them if there is no 25)"""
    max_frames: int | None = None
    """rows read from each file (if unset: 100,000; without --data, 10,000 frames a game)"""

    # The optimiser.
    epochs: int = 10
    """passes over the data"""
    batch_size: int = 512
    """samples in an update"""
    learning_rate: float | None = None
    """the peak rate for a batch of 256 (if unset: 0.2; DINO 5e-4; MoCo 0.6; Tables 3 to 6)"""
    clip_gradients: bool = True
    """clip the gradient's norm before LARS; the paper does not, but short runs collapse without"""

    # The run and its folder.
    exp_name: str | None = None
    """the name in the run folder (if unset: from the encoder and the method)"""
    seed: int = 1
    """seeds the networks, the order of samples and the augmentations"""
    run_dir: Path | None = None
    """the run folder; give the same one again to resume (if unset: a new one in runs/)"""
    checkpoint_every: int = 1_000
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
    bf16: bool = False
    """run the encoder in bfloat16 on a GPU that has it; coarser than the authors' float16"""
    recompute: bool | None = None
    """save memory by running the ViT twice (if unset: on a CPU, and on a GPU that needs it)"""

    # Weights & Biases.
    track: bool = False
    """mirror the TensorBoard curves to Weights & Biases (needs: pip install wandb)"""
    wandb_project_name: str = "ssl-rl"
    """the project for --track"""
    wandb_entity: str | None = None
    """the user or team for --track (if unset: that of your login)"""

    def __post_init__(self) -> None:
        if self.learning_rate is None:
            self.learning_rate = BASE_RATES[self.ssl]
        if self.covariance_weight is None:
            self.covariance_weight = 10.0 if self.ssl == "tov-vicreg" else 1.0
        if self.max_frames is None:
            self.max_frames = 100_000 if self.data else 10_000
        check_args(self)

    @property
    def weights(self) -> tuple[float, float, float]:
        """The coefficients of the invariance, variance and covariance terms."""
        return self.invariance_weight, self.variance_weight, self.covariance_weight

    @property
    def peak_rate(self) -> float:
        return self.learning_rate * self.batch_size / 256


# --- The losses of Listing 1. The embeddings z are [B, D] ---


def invariance_term(z_a: Tensor, z_b: Tensor) -> Tensor:
    """sim_loss: the mean squared difference between the two views."""
    return F.mse_loss(z_a, z_b)


def variance_term(z: Tensor) -> Tensor:
    """Each view's part of std_loss: a hinge on each feature's standard deviation."""
    std = torch.sqrt(z.var(dim=0) + VARIANCE_EPS)
    return F.relu(TARGET_STD - std).mean()


def covariance_term(z: Tensor) -> Tensor:
    """Each view's part of cov_loss: the squared covariances between different features."""
    z = z - z.mean(dim=0)
    covariance = z.T @ (z / (len(z) - 1))  # [D, D]
    return (covariance.square().sum() - covariance.diagonal().square().sum()) / z.shape[1]


def temporal_loss(logits: Tensor, is_shuffled: Tensor) -> Tensor:
    """temp_loss: the order classifier's binary cross-entropy. Both are [B]."""
    return F.binary_cross_entropy_with_logits(logits, is_shuffled.float())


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


# --- Augmentation (appendix E). The three frames act as R, G and B: [B, 3, H, H] in [0, 1] ---

# Listing 2.
JITTER = (0.4, 0.4, 0.2, 0.1)  # the largest changes of brightness, contrast, saturation and hue
JITTER_CHANCE = 0.8
GRAYSCALE_CHANCE = 0.2
FLIP_CHANCE = 0.5
CONTRAST = 1  # these three are places in JITTER, after brightness
SATURATION = 2
HUE = 3


class View(NamedTuple):
    """A recipe for augmenting. Unlike torchvision's, it draws each sample's own parameters."""

    area: tuple[float, float] | None = (0.08, 1.0)  # Table 4's too; None: no crop and no flip
    size: int = 84
    cubic: bool = False
    blur: float = 0.0  # a probability
    solarize: float = 0.0  # a probability
    level: int = 128  # at which solarizing begins

    def __call__(self, x: Tensor) -> Tensor:
        if self.area:
            corners, sides = draw_boxes(x, self.area)
            x = resized_crop(x, corners, sides, self.size, self.cubic)
            x = torch.where(chance(x, FLIP_CHANCE), x.flip(3), x)
        x = jitter(x, *draw_jitter(x))
        x = torch.where(chance(x, GRAYSCALE_CHANCE), grayscale(x), x)
        if self.blur:  # the range of sigma is DINO's and MoCo's
            x = torch.where(chance(x, self.blur), blur(x, uniform(x, 0.1, 2)), x)
        if self.solarize:
            never = 999  # a level that no pixel reaches
            x = solarize(x, torch.where(chance(x, self.solarize), self.level, never))
        return x


def uniform(x: Tensor, low: float, high: float, columns: int = 1) -> Tensor:
    """Each sample's own random parameters: [B, columns, 1, 1]."""
    return torch.empty(len(x), columns, 1, 1, device=x.device).uniform_(low, high)


def chance(x: Tensor, probability: float) -> Tensor:
    return uniform(x, 0, 1) < probability


def grayscale(x: Tensor) -> Tensor:
    r, g, b = x.split(1, dim=1)
    return (0.2989 * r).add_(g, alpha=0.587).add_(b, alpha=0.114)


def blend(x: Tensor, operation: Tensor, factor: Tensor) -> Tensor:
    """Brightness, contrast or saturation: a mix with black, the mean grey or each pixel's grey."""
    gray = grayscale(x)
    other = gray * (operation == SATURATION)
    other += gray.mean(dim=(2, 3), keepdim=True) * (operation == CONTRAST)
    return torch.lerp(other, x, factor).clamp_(0, 1)


def shift_hue(x: Tensor, turns: Tensor) -> Tensor:
    r, g, b = x.split(1, dim=1)
    value = r.maximum(g).maximum(b)
    chroma = value - r.minimum(g).minimum(b)
    hue = torch.where(value == g, b - r + 2 * chroma, r - g + 4 * chroma)
    hue = torch.where(value == r, g - b, hue) / chroma.clamp(min=1e-12)  # in sixths of a turn
    hue = hue + 6 * turns

    # Red, green and blue lie at 0, 2 and 4. Each is full within 1 of its hue, and empty beyond 2.
    opposite = torch.arange(3, 8, 2, device=x.device)[:, None, None]
    from_own = (hue - opposite).remainder_(6).sub_(3).abs_()
    emptiness = from_own.sub_(1).clamp_(0, 1)
    return torch.addcmul(value, chroma, emptiness, value=-1)


def draw_jitter(x: Tensor) -> tuple[Tensor, Tensor]:
    """The order of brightness, contrast, saturation and hue, and their changes: [B, 4, 1, 1]."""
    changes = torch.cat([uniform(x, -most, most) for most in JITTER], dim=1)
    order = uniform(x, 0, 1, columns=4).argsort(dim=1)
    return order, changes * chance(x, JITTER_CHANCE)


def jitter(x: Tensor, order: Tensor, changes: Tensor) -> Tensor:
    """Hue is costly, so it runs once, between the blends that come before and those after.

    If hue is a sample's second operation, slot 0 acts before it, and slots 2 and 3 after it. Its
    other blends get a factor of 1, which changes nothing.
    """
    hue_slot = (order == HUE).long().argmax(dim=1, keepdim=True)
    operations = order.split(1, dim=1)
    amounts = changes.gather(dim=1, index=order).split(1, dim=1)
    for slot in 0, 1, 2:
        x = blend(x, operations[slot], 1 + amounts[slot] * (slot < hue_slot))
    x = shift_hue(x, changes[:, HUE:])
    for slot in 1, 2, 3:
        x = blend(x, operations[slot], 1 + amounts[slot] * (slot > hue_slot))
    return x


def draw_boxes(x: Tensor, area: tuple[float, float]) -> tuple[Tensor, Tensor]:
    """RandomResizedCrop's corners and sides [B, 2, 1, 1]: the first of ten tries that fits."""
    side = x.shape[-1]
    mean_side = side * uniform(x, *area, columns=10).sqrt()
    stretch = uniform(x, math.log(3 / 4), math.log(4 / 3), columns=10).exp().sqrt()
    tries = torch.cat([mean_side / stretch, mean_side * stretch], dim=2).round()  # [B, 10, 2, 1]
    tries = F.pad(tries, (0, 0, 0, 0, 0, 1), value=side)  # or else the whole image
    fits = (tries <= side).all(dim=2, keepdim=True)
    first = fits.long().argmax(dim=1, keepdim=True)
    sides = tries.gather(dim=1, index=first.expand(-1, 1, 2, 1)).transpose(1, 2)
    room = side - sides
    corners = (uniform(x, 0, 1, columns=2) * (room + 1)).floor().minimum(room)
    return corners, sides


def resized_crop(x: Tensor, corners: Tensor, sides: Tensor, size: int, cubic: bool) -> Tensor:
    """Resampling is linear: rows @ x @ columns^T, with each sample's own matrices."""
    source = torch.arange(x.shape[-1], device=x.device) + 0.5 - corners  # [B, 2, 1, H]
    centres = (torch.arange(size, device=x.device)[:, None] + 0.5) * sides / size
    t = (source - centres).abs() / (sides / size).clamp(min=1)  # [B, 2, size, H]; antialiased
    if cubic:  # Keys' kernel, with a = -0.5
        kernel = torch.where(t < 1, (1.5 * t - 2.5) * t**2 + 1, (1 - t) * (2 - t).relu() ** 2 / 2)
    else:
        kernel = (1 - t).relu()
    kernel = kernel * ((source > 0) & (source < sides))  # nothing from outside the box
    rows, columns = (kernel / kernel.sum(dim=3, keepdim=True)).split(1, dim=1)
    return (rows @ x @ columns.mT).clamp_(0, 1)


def blur(x: Tensor, sigma: Tensor) -> Tensor:
    """A Gaussian of 7 taps, along the rows and then the columns."""
    taps = (-0.5 * (torch.arange(-3, 4, device=x.device) / sigma) ** 2).softmax(dim=3)
    taps = taps.expand(-1, 3, 1, 7).reshape(-1, 1, 1, 7)
    y = F.pad(x, (3, 3, 3, 3), mode="reflect").flatten(0, 1)  # a group for each sample's channel
    y = F.conv2d(y, taps, groups=len(y))
    return F.conv2d(y, taps.mT, groups=len(y)).view_as(x)


def solarize(x: Tensor, level: Tensor) -> Tensor:
    """Inverts the pixels that round to `level` (of 255) or more."""
    return torch.where(x >= (level - 0.5) / 255, 1 - x, x)


# --- Samples ---


class Dataset:
    """Every frame once, as uint8: on the GPU if they fit beside the work, or else on the host."""

    def __init__(self, args: Args, device: torch.device) -> None:
        self.args = args
        sources = find_sources(args)
        self.files = [str(source) for source in sources if args.data]
        self.frames = allocate_frames(sum(sources.values()), args, device)

        # Where each stack begins, counted from a sample's first row.
        firsts = [0]
        if args.ssl == "tov-vicreg":  # the stack, the previous one and the next
            firsts = [args.neighbour_distance, 0, 2 * args.neighbour_distance]
        self.offsets = (torch.tensor(firsts)[:, None] + torch.arange(STACK)).to(self.frames.device)

        starts = []  # the first row of each sample
        at = 0
        for source, rows in sources.items():
            out = self.frames[at : at + rows]
            if args.data:
                starts.append(at + read_frames(source, out, max(firsts) + STACK))
            else:
                starts.append(at + play_at_random(source, args.seed, out, max(firsts) + STACK))
            print(f"{source}: {len(starts[-1]):,} samples from {rows:,} rows")
            at += rows
        self.starts = np.concatenate(starts)
        some_frames = self.frames[::997].cpu().numpy()  # enough to notice other data
        self.checksum = zlib.crc32(self.starts.tobytes() + some_frames.tobytes())
        self.batches = len(self.starts) // args.batch_size  # in an epoch
        self.epoch = -1  # for which self.order holds
        if not self.batches:
            sys.exit("error: that is less than a batch; raise --max-frames or lower --batch-size")

    def batch(self, step: int) -> Tensor:
        """uint8 [3 or 1, B, STACK, 84, 84]. The order depends on the seed and the epoch alone."""
        epoch, index = divmod(step, self.batches)
        if epoch != self.epoch:
            order = np.random.default_rng([self.args.seed, epoch]).permutation(self.starts)
            self.order = torch.as_tensor(order, device=self.frames.device)
            self.epoch = epoch
        first = index * self.args.batch_size
        starts = self.order[first : first + self.args.batch_size]
        rows = starts[:, None] + self.offsets[:, None]  # [3 or 1, B, STACK]
        return self.frames.index_select(0, rows.flatten()).unflatten(0, rows.shape)


# --- TOV-VICReg (Listing 1) ---


def mlp(*widths: int, bias: bool) -> nn.Sequential:
    """Linear layers with BatchNorm and ReLU between them. The last never has a bias."""
    layers = nn.Sequential()
    for inputs, outputs in itertools.pairwise(widths[:-1]):
        layers.extend([nn.Linear(inputs, outputs, bias=bias), nn.BatchNorm1d(outputs), nn.ReLU()])
    return layers.append(nn.Linear(widths[-2], widths[-1], bias=False))


class TOVVICReg(nn.Module):
    """Also plain VICReg, which leaves out the neighbours and the order classifier.

    Every method has these parts: backbone, augment, forward, make_optimizer and step.
    """

    def __init__(self, args: Args, encoder: nn.Module, features: int) -> None:
        super().__init__()
        self.args = args
        self.temporal = args.ssl == "tov-vicreg"
        self.backbone = encoder  # what encoder.pt keeps
        self.projector = mlp(features, *EXPANDER_WIDTHS, bias=True)  # the expander
        if self.temporal:  # one logit, as in the authors' code; Listing 1 says "Dx6"
            self.temporal_order_predictor = nn.Sequential(nn.Linear(3 * features, 1))
            orders = torch.tensor(list(itertools.permutations(range(3))))  # (0, 1, 2) comes first
            self.permutations = nn.Buffer(orders, persistent=False)

    def augment(self, stacks: Tensor) -> list[Tensor]:
        """Listing 2, less its blur, which is too narrow to change a pixel."""
        stack, *neighbours = stacks  # Listing 1's u, and its v and w
        augmentation_1 = View(area=(0.08, 1.0))
        augmentation_2 = View(area=(0.08, 1.0), solarize=0.2, level=120)
        augmentation_3 = View(area=None)
        views = [augmentation_1(stack), augmentation_2(stack)]
        return views + [augmentation_3(neighbour) for neighbour in neighbours]

    def order_loss(self, c: Tensor, shuffle_indexes: Tensor) -> dict[str, Tensor]:
        """Shuffles each sample's three representations c [B, 3, F], and asks whether it has.

        At index 0 the order stays the stack, the previous one, the next. At 3 it is (1, 2, 0).
        """
        order = self.permutations[shuffle_indexes]  # [B, 3]
        shuffled = c.gather(dim=1, index=order[..., None].expand_as(c))
        logits = self.temporal_order_predictor(shuffled.flatten(1))[:, 0]
        is_shuffled = shuffle_indexes > 0
        return {
            "temporal": temporal_loss(logits, is_shuffled),
            "balanced_accuracy": balanced_accuracy(logits > 0, is_shuffled),
        }

    def forward(self, views: list[Tensor]) -> tuple[dict[str, Tensor], Tensor, Tensor]:
        """The losses and other figures, and the first view's representations and embeddings."""
        # 1. Compute the representations y of all views, in one pass. encode is backbone(views).
        y = encode(self.backbone, torch.cat(views), self.args)
        y_a, y_b, *y_neighbours = y.chunk(len(views))

        # 2. Compute the embeddings z of the stack's two views, each with its own batch statistics.
        z_a = self.projector(y_a)
        z_b = self.projector(y_b)

        # 3. VICReg. Listing 1 sums the views' variance terms; the authors' code averages them.
        invariance = invariance_term(z_a, z_b)
        variance = (variance_term(z_a) + variance_term(z_b)) / 2
        covariance = covariance_term(z_a) + covariance_term(z_b)
        losses = {"invariance": invariance, "variance": variance, "covariance": covariance}
        inv_coef, var_coef, cov_coef = self.args.weights
        total = inv_coef * invariance + var_coef * variance + cov_coef * covariance

        # 4. Temporal order verification: on representations, and an order for each sample.
        if self.temporal:
            indexes = torch.randint(len(self.permutations), (len(y_a),), device=y_a.device)
            losses |= self.order_loss(torch.stack([y_a, *y_neighbours], dim=1), indexes)
            total = total + self.args.temporal_weight * losses["temporal"]
        return losses | {"total": total, "agreement": agreement(z_a, z_b)}, y_a, z_a

    def make_optimizer(self) -> torch.optim.Optimizer:
        return LARS(self.parameters())

    def step(self, optimizer: torch.optim.Optimizer, epoch: Tensor) -> None:
        # TOV-VICReg's code ends at 0, and VICReg's at a thousandth of the peak.
        floor = 0.0 if self.temporal else 0.001 * self.args.peak_rate
        optimizer.param_groups[0]["lr"] = scheduled_rate(self.args, epoch, floor)
        optimizer.step()


# --- The optimiser and its schedule. Rates are tensors, so that a CUDA graph follows them ---


class LARS(torch.optim.Optimizer):
    """Momentum, with each matrix's step scaled to its norm (You et al., 2017)."""

    def __init__(self, parameters: Any, weight_decay: float = WEIGHT_DECAY) -> None:
        super().__init__(parameters, {"lr": 0.0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for w in group["params"]:
            direction = w.grad
            if w.ndim > 1:  # biases and norms get neither decay nor scaling
                direction = direction.add(w, alpha=group["weight_decay"])
                w_norm = w.norm()
                d_norm = direction.norm()
                trust = torch.where((w_norm > 0) & (d_norm > 0), LARS_TRUST * w_norm / d_norm, 1.0)
                direction = direction * trust
            if not self.state[w]:
                self.state[w]["momentum"] = torch.zeros_like(w)
            momentum = self.state[w]["momentum"]
            momentum.mul_(LARS_MOMENTUM).add_(direction)
            w -= group["lr"] * momentum


def cosine(start: float, end: float, progress: Tensor) -> Tensor:
    """Half a cosine, from `start` at progress 0 to `end` at 1."""
    return end + (start - end) * (1 + torch.cos(math.pi * progress)) / 2


def scheduled_rate(args: Args, epoch: Tensor, floor: float = 0.0) -> Tensor:
    """A linear warm-up from 0 to the peak, then a cosine to the floor."""
    progress = epoch / args.epochs
    rising = args.peak_rate * progress / WARM_UP
    falling = cosine(args.peak_rate, floor, (progress - WARM_UP) / (1 - WARM_UP))
    return torch.where(progress < WARM_UP, rising, falling)


# --- Agent ---


def make_method(args: Args) -> Any:
    encoder, features = make_encoder(args.encoder, args.patch_size)
    if args.ssl in ("tov-vicreg", "vicreg"):
        return TOVVICReg(args, encoder, features)
    if args.ssl == "moco":
        return MoCo(args, encoder, features)
    if args.ssl == "dino":
        return DINO(args, encoder, features)
    raise ValueError(f"make_method has no branch for {args.ssl!r}")


class Agent(nn.Module):
    def __init__(self, args: Args, device: torch.device) -> None:
        super().__init__()
        self.method = make_method(args).to(device)
        self.optimizer = self.method.make_optimizer()
        self.clips = args.clip_gradients and isinstance(self.optimizer, LARS)  # DINO clips itself
        self.loss_fn = compiled(self.method.forward, args)

    def update(self, stacks: Tensor, epoch: Tensor) -> tuple[dict[str, Tensor], Tensor, Tensor]:
        """One step on Dataset.batch's stacks, at a fractional epoch."""
        # 1. Augment, and compute the losses.
        views = self.method.augment(stacks / 255)
        losses, y, z = self.loss_fn(views)

        # 2. Descend, on the method's own schedule.
        self.optimizer.zero_grad()
        losses["total"].backward()
        if self.clips:
            nn.utils.clip_grad_norm_(self.parameters(), LARS_CLIP)
        self.method.step(self.optimizer, epoch)
        return {name: loss.detach() for name, loss in losses.items()}, y.detach(), z.detach()


# --- Training ---

LOG_UPDATES = 20  # between points of the curves
RANK_UPDATES = 200  # between those of the ranks


def main(args: Args | None = None) -> None:
    args = args or tyro.cli(Args)
    device = set_up(args)
    name = args.games[0] if len(args.games) == 1 else f"{len(args.games)}-games"
    with open_run(args, name, "encoder.pt", device) as run:
        metrics = run.saved.get("metrics", {})  # the latest value of each
        files = run.saved.get("data_files")
        if not run.finished:
            data = load_data(run, device)
            files = data.files
            agent = Agent(args, device)
            update = Graphed(agent.update, device, args.cudagraphs)  # on a GPU, one CUDA graph
            if run.saved:
                run.restore(agent)

            total = args.epochs * data.batches
            for step in run.steps(total, agent, data=data.checksum, metrics=metrics):
                # 1. Learn.
                stacks = data.batch(step)
                epoch = step / data.batches
                losses, y, z = update(stacks, epoch)

                # 2. Measure.
                is_last = step == total - 1
                if step % LOG_UPDATES == 0 or is_last:
                    latest = diagnostics(losses, y, z, rank=step % RANK_UPDATES == 0 or is_last)
                    metrics |= latest
                    rate = agent.optimizer.param_groups[0]["lr"]
                    run.log(latest | {"charts/learning_rate": rate})
                if step == 0 or run.every(data.batches):
                    log_views(run, agent.method, stacks.to(device))

            kept = agent.method.backbone
            run.save(run.weights, weights=kept, method=args.ssl, metrics=metrics, data_files=files)
        summary = f"Final loss {metrics['losses/total']:.4g}; the encoder is {run.weights}"
        run.finish(summary, ["gymnasium", "ale-py"], metrics=metrics, data_files=files)
        if metrics.get("diagnostics/collapsed"):
            print("This run has COLLAPSED: its network gives nearly one output for all frames.")


# --- MoCo v3 (Chen et al., 2021) ---

# Table 4.
MOCO_HIDDEN = 4096
MOCO_FEATURES = 256  # D
MOCO_MOMENTUM = 0.99  # of the key networks
MOCO_TEMPERATURE = 1.0


def moco_loss(q: Tensor, k: Tensor, temperature: float = MOCO_TEMPERATURE) -> Tensor:
    """InfoNCE from each view's queries to the other view's keys: [2, B, D] each."""
    logits = F.normalize(q, dim=2) @ F.normalize(k.flip(0), dim=2).mT / temperature  # [2, B, B]
    own_key = logits.log_softmax(dim=2).diagonal(dim1=1, dim2=2)  # [2, B]
    return -2 * temperature * own_key.mean(dim=1).sum()


class MoCo(nn.Module):
    def __init__(self, args: Args, encoder: nn.Module, features: int) -> None:
        super().__init__()
        self.args = args
        self.backbone = encoder  # the query encoder, which encoder.pt keeps
        self.projector = mlp(features, MOCO_HIDDEN, MOCO_HIDDEN, MOCO_FEATURES, bias=False)
        self.predictor = mlp(MOCO_FEATURES, MOCO_HIDDEN, MOCO_FEATURES, bias=False)
        for head in self.projector, self.predictor:
            head.append(nn.BatchNorm1d(MOCO_FEATURES, affine=False))
        self.key_backbone = copy.deepcopy(encoder).requires_grad_(False)
        self.key_projector = copy.deepcopy(self.projector).requires_grad_(False)

    def augment(self, stacks: Tensor) -> list[Tensor]:
        """The two views of MoCo's code."""
        return [View(blur=1.0)(stacks[0]), View(blur=0.1, solarize=0.2)(stacks[0])]

    def forward(self, views: list[Tensor]) -> tuple[dict[str, Tensor], Tensor, Tensor]:
        both = torch.cat(views)
        y = encode(self.backbone, both, self.args).chunk(2)
        key_y = encode(self.key_backbone, both, self.args).chunk(2)
        q = torch.stack([self.predictor(self.projector(view)) for view in y])
        k = torch.stack([self.key_projector(view) for view in key_y])
        return {"total": moco_loss(q, k), "agreement": agreement(q[0], q[1])}, y[0], q[0]

    def make_optimizer(self) -> torch.optim.Optimizer:
        return LARS(p for p in self.parameters() if p.requires_grad)

    def step(self, optimizer: torch.optim.Optimizer, epoch: Tensor) -> None:
        optimizer.param_groups[0]["lr"] = scheduled_rate(self.args, epoch)
        optimizer.step()
        move_toward(self.key_backbone, self.backbone, tau=1 - MOCO_MOMENTUM)
        move_toward(self.key_projector, self.projector, tau=1 - MOCO_MOMENTUM)


@torch.no_grad()
def move_toward(target: nn.Module, online: nn.Module, tau: Any) -> None:
    """The target update: target += tau * (online - target), where tau is a number or a tensor."""
    for old, new in zip(target.parameters(), online.parameters(), strict=True):
        old.lerp_(new, tau)


# --- DINO (Caron et al., 2021) ---

# Table 3, whose head has no batch norm, and whose teacher's temperature needs no warm-up.
DINO_OUTPUTS = 1024  # D
DINO_DROP_PATH = 0.1  # in the last block; it rises from 0 in the first
DINO_LOCAL_CROPS = 8
DINO_LOCAL_AREA = (0.05, 0.5)  # from and to
DINO_MIN_RATE = 1e-6
DINO_TEACHER_TEMPERATURE = 0.04
DINO_TEACHER_MOMENTUM = (0.996, 1.0)  # at the start and at the end of the run
DINO_WEIGHT_DECAY = (0.04, 0.4)  # likewise

# DINO's code.
DINO_STUDENT_TEMPERATURE = 0.1
DINO_CENTER_MOMENTUM = 0.9
DINO_CLIP = 3.0  # of each tensor's gradient norm
DINO_GLOBAL_AREA = (0.4, 1.0)  # from and to
DINO_LOCAL_SIZE = 36  # to 84 as its 96 is to 224


def dino_loss(student: Tensor, teacher: Tensor, center: Tensor) -> tuple[Tensor, Tensor]:
    """The loss over pairs of different crops, and the next centre. Logits are [crops, B, D]."""
    targets = ((teacher - center) / DINO_TEACHER_TEMPERATURE).softmax(dim=2)
    log_p = (student / DINO_STUDENT_TEMPERATURE).log_softmax(dim=2)

    # pairs[i, j] is the mean cross-entropy from the teacher's crop i to the student's crop j.
    batch_size = student.shape[1]
    pairs = -targets.flatten(1) @ log_p.flatten(1).T / batch_size
    same_crop = pairs.diagonal()
    loss = (pairs.sum() - same_crop.sum()) / (pairs.numel() - len(same_crop))

    batch_center = teacher.mean(dim=(0, 1))
    return loss, DINO_CENTER_MOMENTUM * center + (1 - DINO_CENTER_MOMENTUM) * batch_center


class DropPath(nn.Dropout):
    """Stochastic depth: drops a branch [B, T, F] for whole samples."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.p == 0:
            return x
        kept = torch.bernoulli(x.new_empty(len(x), 1, 1, dtype=torch.float32), 1 - self.p)
        return x * (kept / (1 - self.p))


class DINOHead(nn.Module):
    """The widths are those of DINO's code. weight_g is trained: Table 3 does not normalise it."""

    def __init__(self, inputs: int, hidden: int = 2048, narrow: int = 256) -> None:
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(inputs, hidden), nn.GELU(), nn.Linear(hidden, hidden))
        self.mlp.extend([nn.GELU(), nn.Linear(hidden, narrow)])
        for layer in self.mlp:
            if isinstance(layer, nn.Linear):
                nn.init.normal_(layer.weight, std=0.02)
                nn.init.zeros_(layer.bias)
        self.last_layer = nn.ParameterDict()  # weight norm: each row's length and direction
        self.last_layer["weight_g"] = torch.ones(DINO_OUTPUTS, 1)
        self.last_layer["weight_v"] = nn.Linear(narrow, DINO_OUTPUTS).weight

    def forward(self, y: Tensor) -> Tensor:
        weight = self.last_layer["weight_g"] * F.normalize(self.last_layer["weight_v"], dim=1)
        return F.linear(F.normalize(self.mlp(y), dim=1), weight)


class DINO(nn.Module):
    def __init__(self, args: Args, encoder: Any, features: int) -> None:
        super().__init__()
        self.args = args
        self.student = encoder
        self.head = DINOHead(features)
        # The teacher. It is called the backbone because it is what encoder.pt keeps.
        self.backbone = copy.deepcopy(encoder).requires_grad_(False)
        self.teacher_head = copy.deepcopy(self.head).requires_grad_(False)
        self.center = nn.Buffer(torch.zeros(1, DINO_OUTPUTS))
        for depth, block in enumerate(self.student.blocks):
            block.drop_path = DropPath(DINO_DROP_PATH * depth / (VIT_DEPTH - 1))

    def augment(self, stacks: Tensor) -> list[Tensor]:
        """Two global crops, and all the local ones as one batch, as DINO's code makes them."""
        x = stacks[0]
        local = View(DINO_LOCAL_AREA, size=DINO_LOCAL_SIZE, cubic=True, blur=0.5)
        first = View(DINO_GLOBAL_AREA, cubic=True, blur=1.0)
        second = View(DINO_GLOBAL_AREA, cubic=True, blur=0.1, solarize=0.2)
        local_crops = local(x.repeat(DINO_LOCAL_CROPS, 1, 1, 1))
        return [first(x), second(x), local_crops]

    def forward(self, views: list[Tensor]) -> tuple[dict[str, Tensor], Tensor, Tensor]:
        first, second, local_crops = views
        global_crops = torch.cat([first, second])
        batch_size = len(first)

        # 1. The student sees every crop.
        global_y = encode(self.student, global_crops, self.args)
        local_y = encode(self.student, local_crops, self.args)
        student = self.head(torch.cat([global_y, local_y])).unflatten(0, (-1, batch_size))

        # 2. The teacher sees the global ones.
        teacher_y = encode(self.backbone, global_crops, self.args)
        teacher = self.teacher_head(teacher_y).unflatten(0, (-1, batch_size))  # [2, B, D]

        # 3. Compare them, and move the centre.
        loss, center = dino_loss(student, teacher, self.center)
        self.center.copy_(center)
        losses = {"total": loss, "agreement": agreement(teacher[0], teacher[1])}
        return losses, teacher_y[:batch_size], teacher[0]

    def make_optimizer(self) -> torch.optim.Optimizer:
        body = [*self.student.parameters(), *self.head.mlp.parameters()]
        return adam([{"params": body}, {"params": self.head.last_layer.parameters()}], lr=0.0)

    @torch.no_grad()
    def step(self, optimizer: torch.optim.Optimizer, epoch: Tensor) -> None:
        """Table 3's AdamW, then the teacher. Schedules are tensors, which a CUDA graph follows."""
        progress = epoch / self.args.epochs
        rate = scheduled_rate(self.args, epoch, floor=DINO_MIN_RATE)
        weight_decay = cosine(*DINO_WEIGHT_DECAY, progress)
        momentum = cosine(*DINO_TEACHER_MOMENTUM, progress)

        # 1. Table 3 freezes the last layer, for epoch 0. A graph cannot branch, so multiply.
        body, last_layer = optimizer.param_groups
        thawed = (epoch >= 1).float()
        body["lr"] = rate
        last_layer["lr"] = rate * thawed
        for w in last_layer["params"]:
            w.grad *= thawed

        # 2. Clip, decay and descend.
        for group in optimizer.param_groups:
            decay = 1 - group["lr"] * weight_decay
            for w in group["params"]:
                w.grad *= (DINO_CLIP / (w.grad.norm() + 1e-6)).clamp(max=1)
                if w.ndim > 1:  # decoupled weight decay, which spares biases and norms
                    w *= decay
        optimizer.step()
        for w in last_layer["params"]:
            optimizer.state[w]["step"] *= thawed  # Adam's bias correction starts at the thaw

        # 3. The teacher follows the student.
        move_toward(self.backbone, self.student, tau=1 - momentum)
        move_toward(self.teacher_head, self.head, tau=1 - momentum)


def adam(parameters: Any, lr: float, **options: Any) -> torch.optim.Adam:
    """Adam as one kernel that a CUDA graph can capture."""
    return torch.optim.Adam(parameters, lr, fused=True, capturable=True, **options)


# --- Data in the DQN Replay format, in which a number names the sets of files ---


def find_sources(args: Args) -> dict[Any, int]:
    """The rows to take from each file or, without --data, from each game."""
    if not args.data:
        return dict.fromkeys(args.games, args.max_frames)
    found = list_data(args.data)
    sources: dict[Path, int] = {}
    for game in args.games:
        files = found.get(game, {})
        numbers = args.checkpoints or in_time_order(files)
        if not args.checkpoints and 25 in files:  # the authors' choice: early, middle and late play
            numbers = list({1, 25, numbers[-1]} & files.keys())
        if not files or set(numbers) - files.keys():
            problem = f"the checkpoints of {game} in {args.data} are {sorted(files)}"
            sys.exit(f"error: {problem}; change --games or --checkpoints")
        paths = [files[number] for number in sorted(numbers)]
        sources |= {path: min(valid_rows(path), args.max_frames) for path in paths}

        # Say what is left out.
        unread = sorted(files.keys() - set(numbers))
        if unread:
            print(f"{game}: skipping parts {unread}; name them in --checkpoints to read them")
        longest = max(valid_rows(path) for path in paths)
        if longest > args.max_frames:
            kept = f"the first {args.max_frames:,} rows of each part, of up to {longest:,}"
            print(f"{game}: skipping all but {kept}; raise --max-frames to read more")
        for logs in sorted(game_folder(paths[0]).glob("*/replay_logs")):
            if not logs.samefile(paths[0].parent):
                print(f"{game}: skipping the run in {logs}; give that as --data to read it")
    return sources


def load_data(run: "Run", device: torch.device) -> Dataset:
    """Reads the data, and checks that a resumed run gets the samples that it began with."""
    data = Dataset(run.args, device)
    if run.saved.get("data", data.checksum) != data.checksum:
        problem = f"the data, or the way it is read, has changed since {run.folder} began"
        sys.exit(f"error: {problem}; change --run-dir")
    return data


def play_at_random(game: str, seed: int, out: Tensor, span: int) -> np.ndarray:
    """Like read_frames, from the emulator."""
    env = make_env(game, sticky=STICKY)
    frame, _ = env.reset(seed=seed)
    env.action_space.seed(seed)
    terminal = np.zeros(len(out), bool)
    for row in progress(range(len(out)), f"no --data: playing {game} at random"):
        out[row] = torch.from_numpy(frame)
        frame, _, terminated, truncated, _ = env.step(env.action_space.sample())
        if terminated or truncated:
            terminal[row] = True
            frame, _ = env.reset()
    return whole_spans(np.zeros_like(terminal), terminal, span)


def make_env(env_id: str, sticky: float = 0.0) -> gym.Env:
    """Grey 84x84 frames, minimal actions and unclipped rewards. A lost life does not reset it."""
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    rules: dict = {"repeat_action_probability": sticky, "max_num_frames_per_episode": MAX_FRAMES}
    screen: dict = {"frameskip": 1, "obs_type": "grayscale", "render_mode": "rgb_array"}
    env = gym.make(f"ALE/{game_name(env_id)}-v5", **rules, **screen)
    has_noop = env.get_wrapper_attr("get_action_meanings")()[0] == "NOOP"
    return gym.wrappers.AtariPreprocessing(env, NOOP_MAX if has_noop else 0, FRAME_SKIP)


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


# --- Precision and memory ---

RECOMPUTED_VIEWS = 256  # when recomputing, the images whose activations are held at once
HEADROOM = 1.3  # a GPU's need for each byte of activations: views, weights and gaps take the rest


def encode(encoder: nn.Module, views: Tensor, args: Args) -> Tensor:
    """encoder(views) in float32. The default batch keeps 30 GB, or 4 if recomputed."""
    mixed = uses_bf16(args, views.device)
    with torch.autocast("cuda", torch.bfloat16, enabled=mixed, cache_enabled=False):
        if len(views) <= RECOMPUTED_VIEWS or not recomputes(args, views.device):
            return encoder(views).to(views.dtype)
        parts = [recomputed(encoder, part) for part in views.split(RECOMPUTED_VIEWS)]
        return torch.cat(parts).to(views.dtype)


def recomputed(encoder: nn.Module, views: Tensor) -> Tensor:
    """encoder(views), keeping no activations: the backward pass runs the encoder again."""
    # DropPath's draws are kept: a CUDA graph cannot read the generator's state to repeat them.
    keep_draws = partial(create_selective_checkpoint_contexts, [torch.ops.aten.bernoulli.p])
    return checkpoint(
        encoder, views, use_reentrant=False, preserve_rng_state=False, context_fn=keep_draws
    )


def uses_bf16(args: Args, device: torch.device) -> bool:
    asked = args.bf16 and device.type == "cuda"
    return asked and torch.cuda.get_device_properties(device).major >= 8


def views_per_update(args: Args) -> float:
    """Those that need a gradient. DINO's eight small crops count as one and a half."""
    more_than_two = {"tov-vicreg": 4, "dino": 3.5}
    return args.batch_size * more_than_two.get(args.ssl, 2)


def activations(args: Args) -> int:
    """About how many numbers the encoder keeps for the backward pass of one image."""
    if args.patch_size:  # each of the ViT's blocks keeps 16 times its input
        return VIT_DEPTH * 16 * (1 + (84 // args.patch_size) ** 2) * VIT_WIDTH
    return 6_000_000 if args.encoder == "resnet" else 50_000  # counted, and rounded up


def bytes_per_view(args: Args, device: torch.device) -> float:
    return activations(args) * (2.3 if uses_bf16(args, device) else 4)  # norms stay in float32


def recomputes(args: Args, device: torch.device) -> bool:
    if args.encoder != "vit":  # a second pass would move the ResNet's batch statistics twice
        return False
    if args.recompute is not None:
        return args.recompute
    if device.type != "cuda":
        return True
    needed = HEADROOM * views_per_update(args) * bytes_per_view(args, device)
    return needed > torch.cuda.get_device_properties(device).total_memory


def allocate_frames(rows: int, args: Args, device: torch.device) -> Tensor:
    views = views_per_update(args)
    if recomputes(args, device):
        views = min(views, RECOMPUTED_VIEWS)
    work = views * bytes_per_view(args, device)
    print(f"Encoder in bfloat16: {uses_bf16(args, device)}; recomputed: {recomputes(args, device)}")
    require_memory(work, device, "--batch-size (or give a ViT --recompute True)")
    size = rows * 84 * 84
    if device.type == "cpu":  # one memory holds both
        size += int(work)
    elif size + HEADROOM * work > 0.9 * torch.cuda.mem_get_info()[0]:
        device = torch.device("cpu")
    require_memory(size, device, "--max-frames or --batch-size")
    return torch.empty(rows, 84, 84, dtype=torch.uint8, device=device)


# --- Diagnostics ---

# A feature's spread over the samples, as a share of its size. It is near 0.5 in an untrained
# network, and below 0.01 in the collapsed runs that we have seen.
COLLAPSED_SPREAD = 0.05


def diagnostics(losses: dict[str, Tensor], y: Tensor, z: Tensor, rank: bool) -> dict[str, float]:
    """The losses, and the health of the representations y and the embeddings z."""
    metrics = {}
    for name, value in losses.items():
        group = "diagnostics" if name in ("agreement", "balanced_accuracy") else "losses"
        metrics[f"{group}/{name}"] = value
    metrics["diagnostics/collapsed"] = is_collapsed(y) | is_collapsed(z)
    for name, x in {"representation": y, "embedding": z}.items():
        metrics[f"diagnostics/{name}_std"] = x.std(dim=0).mean()
        if rank and x.isfinite().all():
            metrics[f"diagnostics/{name}_srank"] = srank(x - x.mean(dim=0))
    return {tag: float(value) for tag, value in metrics.items()}


@torch.no_grad()
def agreement(z_a: Tensor, z_b: Tensor) -> Tensor:
    """The correlation of two batches [B, D]: 1 if they are equal, and 0 if they are unrelated."""
    z_a = z_a - z_a.mean(dim=0)
    z_b = z_b - z_b.mean(dim=0)
    return F.cosine_similarity(z_a.flatten(), z_b.flatten(), dim=0)


def is_collapsed(x: Tensor) -> Tensor:
    """Whether the samples [B, D] hardly differ, compared with the size of their features."""
    return x.std(dim=0).mean() <= COLLAPSED_SPREAD * x.abs().mean()


def srank(features: Tensor) -> Tensor:
    """The fewest singular values of [N, D] that hold 99% of their sum (Kumar et al., 2021)."""
    total = torch.linalg.svdvals(features).cumsum(dim=0)
    return (total < 0.99 * total[-1]).sum() + 1


def balanced_accuracy(predictions: Tensor, labels: Tensor) -> Tensor:
    """The mean recall of the classes present. Five orders of six are shuffled; chance is 0.5."""
    classes = torch.stack([labels, ~labels])  # [2, B]
    correct = classes & (predictions == labels)
    recalls = correct.sum(dim=1) / classes.sum(dim=1).clamp(min=1)
    return recalls.sum() / classes.any(dim=1).sum()


@torch.no_grad()
def log_views(run: "Run", method: Any, stacks: Tensor) -> None:
    """A picture of eight samples, above a row for each of their augmented views."""
    stacks = stacks[:, :8] / 255
    samples = stacks[0]
    views = [F.interpolate(view[: len(samples)], size=84) for view in method.augment(stacks)]
    run.writer.add_images("images/views", torch.cat([samples, *views]).clamp(0, 1), run.step)


# --- Checking the flags ---

# A pattern for the flags that leave the method as it is, and so may differ when a run is resumed.
FREE_FLAGS = r"run_dir|cuda|cudagraphs|compile|torch_deterministic|checkpoint_every|track|wandb_\w+"
FREE_FLAGS += r"|recompute"


def encoder_label(args: Args) -> str:
    """Completes --encoder and --patch-size, and names them: vit, vit10, resnet, ..."""
    require(args, "patch_size", least=1, most=84)
    args.encoder = args.encoder or "vit"
    if args.encoder != "vit" and args.patch_size:
        raise ValueError("--patch-size needs --encoder vit")
    if args.encoder == "vit" and args.patch_size is None:
        args.patch_size = PATCH_SIZE
    return args.encoder if args.patch_size in (None, PATCH_SIZE) else f"vit{args.patch_size}"


def check_args(args: Args) -> None:
    """Completes names and paths, and refuses bad values. A flag not listed here is not checked."""
    require(args, "invariance_weight", "variance_weight", "covariance_weight", least=0)
    require(args, "temporal_weight", "seed", least=0)
    require(args, "learning_rate", least=1e-12)
    require(args, "epochs", "neighbour_distance", "max_frames", "checkpoint_every", least=1)
    require(args, "batch_size", least=2)  # for batch statistics
    args.run_dir = as_path(args.run_dir)
    args.data = as_path(args.data)
    label = encoder_label(args)
    args.exp_name = args.exp_name or f"pretrain-{label}-{args.ssl}"
    found = list_data(args.data) if args.data else {}
    if args.data and not found:
        raise ValueError(f"{args.data} {NO_DATA}")
    games: set[str] = set()
    for text in args.games or []:
        names = [text] if text in found else text.split(",")  # a folder's name may have a comma
        games.update(data_name(name, found) for name in names if name)
    args.games = tuple(sorted(games or found or PAPER_GAMES))
    args.checkpoints = tuple(sorted(set(args.checkpoints or [])))
    if args.checkpoints and not args.data:
        raise ValueError("--checkpoints needs --data")
    if args.ssl == "dino" and (args.patch_size is None or args.patch_size > DINO_LOCAL_SIZE):
        raise ValueError("DINO's 36x36 crops need --encoder vit, with patches of at most 36")
    if args.recompute and args.encoder != "vit":
        raise ValueError("--recompute needs --encoder vit")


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
