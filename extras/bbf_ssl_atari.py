# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "ale-py>=0.12.1", "filelock>=3.15", "gymnasium>=1.4", "numpy", "opencv-python-headless",
#     "pillow", "tensorboard", "torch>=2.11", "tqdm", "tyro>=1.0",
# ]
# ///
"""BBF and SR-SPR on Atari 100k, with a choice of self-supervised loss.

Both are SPR with many updates a step, kept able to learn by resets: the heads start afresh, and the
encoder moves part of the way to fresh weights. BBF adds a large residual encoder and weight decay,
and after each reset it shortens its returns and raises its discount. Training needs a GPU.

Schwarzer et al., "Bigger, Better, Faster", https://arxiv.org/abs/2305.19452
D'Oro et al., "Sample-Efficient RL by Breaking the Replay Ratio Barrier", ICLR 2023 (SR-SPR)
The numbered equations are those of Cagatan and Akgun, https://arxiv.org/abs/2410.17428

    python extras/bbf_ssl_atari.py --agent bbf --ssl barlow --env-id PongNoFrameskip-v4

Shapes: B batch, K jumps, A actions, Z atoms, C latent channels, D embedding width.

The method runs from here to the end of main: settings, equations, networks, Agent and the loop.
After it come replay, the environment, evaluation, diagnostics and plumbing.
"""

import copy
import ctypes
import difflib
import gc
import hashlib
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
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple

import ale_py
import filelock
import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from PIL import Image
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

# --- Settings: those of the official BBF.gin and SR_SPR.gin, unless noted ---


class Recipe(NamedTuple):
    encoder: str  # its name in ENCODERS
    width: int  # multiplies the encoder's channels
    hidden: int  # units in the projection, which is also the head's hidden layer
    replay_ratio: int  # updates for each step, at a batch of 32. The papers' headlines use 8 and 16
    shrink: float  # the share of its weights that the encoder keeps at a reset
    n_step: tuple[int, int]  # after a reset, and ANNEALING_UPDATES later
    gamma: tuple[float, float]  # likewise
    weight_decay: float


class Variant(NamedTuple):
    objective: str  # its branch in Agent.ssl_loss
    masked: bool  # leave out predictions at and after a terminal state
    weighted: bool  # weight each sample's loss by its replay importance weight
    batches: int  # of 32 in one update; 2 halves the updates, and doubles tau and the weight decay


# fmt: off
AGENTS = {
    #                encoder   width hidden ratio shrink n_step    gamma          decay
    "bbf":    Recipe("impala", 4,    2048,  2,    0.5,   (10, 3),  (0.97, 0.997), 0.1),
    "sr-spr": Recipe("nature", 1,    512,   8,    0.8,   (10, 10), (0.99, 0.99),  0.0),
}
VARIANTS = {
    #                     objective masked weighted batches
    "byol":       Variant("byol",   True,  True,    1),  # the official agents
    "naked":      Variant("byol",   False, False,   1),
    "naked-non":  Variant("byol",   True,  False,   1),
    "naked-prio": Variant("byol",   False, True,    1),
    "barlow":     Variant("barlow", False, False,   2),
    "vicreg":     Variant("vicreg", False, False,   2),  # VICReg-High
    "none":       Variant("none",   False, False,   1),
}
# fmt: on
# Those of Barlow Twins and VICReg are ours: they give the encoder BYOL's first gradient on Pong.
SSL_WEIGHTS = {
    "bbf": {"byol": 5.0, "barlow": 1e-4, "vicreg": 0.4, "none": 0.0},
    "sr-spr": {"byol": 5.0, "barlow": 1.5e-3, "vicreg": 0.2, "none": 0.0},
}

# These four are for batches of 32.
BATCH_SIZE = 32
RESET_UPDATES = 40_000  # between resets
ANNEALING_UPDATES = 10_000  # over which n and gamma move, after each reset
TAU = 0.005  # how far the target network moves toward the online one after each update

EXPLORING_STEPS = 2_001  # over which epsilon falls from 1 to 0, once
LATENT_SIDE = 11  # of both encoders' output
LATENT_EPS = 1e-5  # added to a latent's range
PRIORITY_EPS = 1e-10  # added to a loss, and to a priority
IMPORTANCE_EXPONENT = 0.5  # beta of prioritised replay, which stays fixed
PRIORITY_EXPONENT = 0.5  # alpha of prioritised replay
ATOMS = 51  # Z, of the distribution of returns
V_MAX = 10.0  # the atoms span [-V_MAX, V_MAX]
ADAM_EPS = 1.5e-4
EVAL_EPSILON = 0.001  # the chance of a random action in evaluation

# VICReg's own weights in equation 8 (Bardes et al., 2022). Its beta is --covariance-weight.
VARIANCE_WEIGHT = 25  # alpha
INVARIANCE_WEIGHT = 25  # gamma
TARGET_STD = 1  # gamma in equation 3: the least standard deviation that costs nothing
VARIANCE_EPS = 1e-4  # epsilon in equation 4
BARLOW_EPS = 1e-5  # of the batch norm in Barlow Twins' code

# SPR's code (Schwarzer et al., 2021): its loss and its augmentation.
NORMALIZE_EPS = 1e-3  # the least length by which an embedding is divided
PAD = 4  # the largest random shift, in pixels
INTENSITY = 0.05  # the standard deviation of the random brightness
STACK = 4  # frames in an observation

# The Atari 100k protocol.
FRAME_SKIP = 4  # emulator frames in an agent step
NOOP_MAX = 30  # a game starts with up to so many idle frames
MAX_FRAMES = 108_000  # emulator frames after which a game is cut off: 30 minutes
STICKY = 0.25  # with sticky actions, the chance that one repeats (Machado et al., 2018)


@dataclass
class Args:
    """BBF and SR-SPR on Atari 100k, with a choice of self-supervised loss."""

    agent: Literal[tuple(AGENTS)] = "bbf"  # type: ignore[valid-type]
    """the agent, which sets the defaults given below as BBF's and then SR-SPR's"""
    ssl: Literal[tuple(VARIANTS)] = "byol"  # type: ignore[valid-type]
    """byol is SPR's; naked has no terminal mask or priority weights, which -non and -prio add"""
    env_id: str = "PongNoFrameskip-v4"
    """the game, in any usual spelling"""
    exp_name: str = ""
    """the name in the run folder and in reports (default: the agent and the variant)"""
    seed: int = 1
    """seeds the networks, the resets, the sampling and the emulator"""
    run_dir: Path | None = None
    """the run folder; give the same one again to resume (default: a new one in runs/)"""
    cuda: bool = True
    """use the GPU if there is one"""
    cudagraphs: bool = True
    """on a GPU, replay the update and acting as CUDA graphs"""
    compile: bool = False
    """pass the loss through torch.compile"""
    torch_deterministic: bool = True
    """allow only deterministic cuDNN kernels"""
    checkpoint_every: int = 10_000
    """steps between checkpoints"""
    eval_episodes: int = 100
    """whole games in an evaluation"""
    capture_video: bool = False
    """save a game of the final policy as video.gif"""
    dormant_threshold: float = 0.025
    """the relative activity up to which a unit is dormant (the value is ours)"""

    total_timesteps: int = 100_000
    """agent steps, of 4 frames each; replay keeps them all"""
    learning_starts: int = 2_000
    """the last step with no update, near which epsilon starts to fall"""
    replay_ratio: int | None = None
    """updates for each step, halved for Barlow Twins and VICReg (default: 2; 8)"""
    reset_interval: int | None = None
    """steps between resets (default: 40,000 over the replay ratio)"""
    batch_size: int | None = None
    """samples in an update; it changes nothing else (default: 32, or 64 for Barlow and VICReg)"""
    learning_rate: float = 1e-4
    """AdamW's step size"""
    weight_decay: float | None = None
    """AdamW's, which spares the biases (default: 0.1; 0; doubled for Barlow Twins and VICReg)"""
    tau: float | None = None
    """the target network's rate (default: 0.005; doubled for Barlow Twins and VICReg)"""
    n_step: int | None = None
    """a fixed number of rewards summed before bootstrapping (default: from 10 to 3; 10)"""
    gamma: float | None = None
    """a fixed discount (default: from 0.97 to 0.997; 0.99)"""
    width: int | None = None
    """multiplies the encoder's channels (default: 4; 1)"""
    hidden: int | None = None
    """units in the projection (default: 2,048; 512)"""
    early_bootstrap: bool = False
    """reproduce the official code's bug, which bootstraps from the state after n - 1 steps"""
    prioritized: bool = False
    """replay by priority; the official code means to, but in effect draws uniformly"""

    jumps: int = 5
    """K, the steps predicted"""
    ssl_weight: float | None = None
    """the SSL loss's weight (default: 5; for Barlow Twins and VICReg our own, in SSL_WEIGHTS)"""
    barlow_lambda: float = 0.0051
    """lambda in equation 1; the value is that of Barlow Twins' code"""
    covariance_weight: float = 10.0
    """beta in equation 8; the value is our own, for VICReg-High"""

    sticky_actions: bool = False
    """repeat the last action a quarter of the time, in evaluation too; the paper does not"""
    eval_every: int | None = None
    """steps between evaluations during training, which change no weight (default: none)"""
    eval_max_frames: int | None = None
    """emulator frames after which an evaluation game is cut off (default: 108,000)"""
    track: bool = False
    """mirror the TensorBoard curves to Weights & Biases (needs: pip install wandb)"""
    wandb_project_name: str = "ssl-rl"
    """the project for --track"""
    wandb_entity: str | None = None
    """the user or team for --track (default: that of your login)"""

    def __post_init__(self) -> None:
        # A flag left unset takes the tables' value. From here on, the flag is the only copy.
        recipe = AGENTS[self.agent]
        if self.replay_ratio is None:
            self.replay_ratio = recipe.replay_ratio
        if self.reset_interval is None and self.replay_ratio > 0:
            self.reset_interval = RESET_UPDATES // self.replay_ratio
        if self.batch_size is None:
            self.batch_size = BATCH_SIZE * self.variant.batches
        if self.weight_decay is None:
            self.weight_decay = recipe.weight_decay * self.variant.batches
        if self.tau is None:
            self.tau = TAU * self.variant.batches
        if self.width is None:
            self.width = recipe.width
        if self.hidden is None:
            self.hidden = recipe.hidden
        if self.ssl_weight is None:
            self.ssl_weight = SSL_WEIGHTS[self.agent][self.variant.objective]
        check_args(self)

    @property
    def variant(self) -> Variant:
        return VARIANTS[self.ssl]

    @property
    def recipe(self) -> Recipe:
        """The agent's row, with the flags that override it."""
        flags: Any = self  # to the type checker, they might still be None
        recipe = AGENTS[self.agent]._replace(
            width=flags.width,
            hidden=flags.hidden,
            replay_ratio=flags.replay_ratio,
            weight_decay=flags.weight_decay,
        )
        if self.n_step is not None:
            recipe = recipe._replace(n_step=(self.n_step, self.n_step))
        if self.gamma is not None:
            recipe = recipe._replace(gamma=(self.gamma, self.gamma))
        return recipe

    @property
    def sticky(self) -> float:
        return STICKY if self.sticky_actions else 0.0


# --- Resets and schedules ---


def fresh_weights(name: str, like: Tensor) -> Tensor:
    """A new initialisation: Xavier uniform for weights, and zero for biases."""
    if name.endswith("bias"):
        return torch.zeros_like(like)
    if like.ndim == 1:  # a normalisation layer's gain, should you add one
        return torch.ones_like(like)
    return nn.init.xavier_uniform_(torch.empty(like.shape)).to(like)


@torch.no_grad()
def shrink_and_perturb(module: nn.Module, shrink: float) -> None:
    """weights = shrink * weights + (1 - shrink) * fresh ones. A shrink of 0 starts anew."""
    for name, weights in module.named_parameters():
        weights.lerp_(fresh_weights(name, weights), 1 - shrink)


def reset_steps(args: Args) -> range:
    """One step late each time, as in the official code; none within an interval of the end.

    With an interval of 20,000 they are 20,002, 40,003 and 60,004, as 80,005 is too late.
    """
    assert args.reset_interval is not None
    last = min(args.total_timesteps + 1 - args.reset_interval, args.total_timesteps - 1)
    return range(args.reset_interval + 2, last + 1, args.reset_interval + 1)


def annealed(recipe: Recipe, progress: Tensor) -> tuple[Tensor, Tensor]:
    """n and gamma. As progress goes from 0 to 1, n and 1 - gamma each move exponentially."""

    def between(start: float, end: float) -> Tensor:
        return start * (end / start) ** progress.clamp(max=1)

    first_gamma, last_gamma = recipe.gamma
    n = between(*recipe.n_step).round().long()
    gamma = 1 - between(1 - first_gamma, 1 - last_gamma)
    return n, gamma.float()


def exploration(step: int, learning_starts: int) -> float:
    """Epsilon: 1 up to the step before --learning-starts, and then falling linearly to 0."""
    progress = (step - (learning_starts - 1)) / EXPLORING_STEPS
    return float(np.clip(1 - progress, 0, 1))


# --- The self-supervised losses ---
# The embeddings z are [..., B, D], and equations 1 to 8 give [...]: one value for each jump. A mask
# [..., B] of zeros and ones says which samples count.


def barlow_loss(z_a: Tensor, z_b: Tensor, mask: Tensor, barlow_lambda: float) -> Tensor:
    """Barlow Twins, equation 1."""
    correlation = cross_correlation(z_a, z_b, mask)
    invariance = (1 - correlation.diagonal(dim1=-2, dim2=-1)).square().sum(dim=-1)
    redundancy = off_diagonal_squares(correlation)
    return invariance + barlow_lambda * redundancy


def cross_correlation(z_a: Tensor, z_b: Tensor, mask: Tensor) -> Tensor:
    """C [..., D, D], equation 2. As in Barlow Twins' code, the features are centred first."""
    z_a, n = centre(z_a, mask)
    z_b, n = centre(z_b, mask)
    z_a = z_a * torch.rsqrt(z_a.square().sum(dim=-2, keepdim=True) / n + BARLOW_EPS)
    z_b = z_b * torch.rsqrt(z_b.square().sum(dim=-2, keepdim=True) / n + BARLOW_EPS)
    return z_a.mT @ (z_b / n)


def variance_term(z: Tensor, mask: Tensor) -> Tensor:
    """v(Z), equation 3: a hinge on each feature's standard deviation."""
    return F.relu(TARGET_STD - regularised_std(z, mask)).mean(dim=(-2, -1))


def regularised_std(z: Tensor, mask: Tensor) -> Tensor:
    """S [..., 1, D], equation 4."""
    z, n = centre(z, mask)
    variance = z.square().sum(dim=-2, keepdim=True) / (n - 1).clamp(min=1)
    return torch.sqrt(variance + VARIANCE_EPS)


def covariance_matrix(z: Tensor, mask: Tensor) -> Tensor:
    """C(Z) [..., D, D], equation 5."""
    z, n = centre(z, mask)
    return z.mT @ (z / (n - 1).clamp(min=1))


def covariance_term(z: Tensor, mask: Tensor) -> Tensor:
    """c(Z), equation 6: the squared covariances between different features."""
    return off_diagonal_squares(covariance_matrix(z, mask)) / z.shape[-1]


def invariance_term(z_a: Tensor, z_b: Tensor, mask: Tensor) -> Tensor:
    """s(Z, Z'), equation 7. As in VICReg's code, it is a mean over the features too."""
    distance = (z_a - z_b).square().mean(dim=-1)  # [..., B]
    return (distance * mask).sum(dim=-1) / mask.sum(dim=-1).clamp(min=1)


def vicreg_terms(z_a: Tensor, z_b: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The three terms for two views. As in VICReg's code, v is their mean and c their sum."""
    invariance = invariance_term(z_a, z_b, mask)
    variance = (variance_term(z_a, mask) + variance_term(z_b, mask)) / 2
    covariance = covariance_term(z_a, mask) + covariance_term(z_b, mask)
    return invariance, variance, covariance


def vicreg_loss(z_a: Tensor, z_b: Tensor, mask: Tensor, covariance_weight: float) -> Tensor:
    """VICReg, equation 8."""
    invariance, variance, covariance = vicreg_terms(z_a, z_b, mask)
    return (
        VARIANCE_WEIGHT * variance + covariance_weight * covariance + INVARIANCE_WEIGHT * invariance
    )


def byol_loss(prediction: Tensor, target: Tensor) -> Tensor:
    """Appendix A.3's loss matrix L [..., B]. SPR's code has 2 - 2 cos where the paper has -cos."""
    prediction = F.normalize(prediction, dim=-1, eps=NORMALIZE_EPS)
    target = F.normalize(target, dim=-1, eps=NORMALIZE_EPS)
    return (prediction - target).square().sum(dim=-1)


def spr_loss(losses: Tensor, mask: Tensor, weights: Tensor) -> Tensor:
    """Equation 9: the mean of L [K, B] under the terminal mask M and the weights omega [B].

    As in SPR's code, omega's largest value is 1, not its sum; lambda is 0; gamma is --ssl-weight.
    """
    return (losses * mask * weights).mean()


def sum_over_jumps(losses: Tensor) -> Tensor:
    """Equation 10: the loss at k = 0 plus its mean over k = 1 .. K."""
    jumps = len(losses) - 1
    return losses[0] + losses[1:].sum() / max(jumps, 1)


def centre(z: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Centres z [..., B, D] over the samples that mask [..., B] keeps, and zeroes the others.

    Also returns their number n, as [..., 1, 1]. Multiplying, unlike indexing, keeps shapes fixed.
    """
    mask = mask[..., None]
    n = mask.sum(dim=-2, keepdim=True).clamp(min=1)
    mean = (z * mask).sum(dim=-2, keepdim=True) / n
    return (z - mean) * mask, n


def off_diagonal_squares(matrix: Tensor) -> Tensor:
    """The sum of the squares off the diagonal: [..., D, D] -> [...]."""
    everywhere = matrix.square().sum(dim=(-2, -1))
    on_diagonal = matrix.diagonal(dim1=-2, dim2=-1).square().sum(dim=-1)
    return everywhere - on_diagonal


# --- Distributional Q-learning (C51; Bellemare et al., 2017) ---


def q_values(log_p: Tensor, atoms: Tensor) -> Tensor:
    """Each action's expected return: [B, A, Z] -> [B, A]."""
    return (log_p.exp() * atoms).sum(dim=2)


def greedy(log_p: Tensor, atoms: Tensor) -> Tensor:
    """The action of highest expected return: [B, A, Z] -> [B]."""
    return q_values(log_p, atoms).argmax(dim=1)


def of_action(log_p: Tensor, action: Tensor) -> Tensor:
    """log_p[b, action[b]] for each sample b: [B, A, Z], [B] -> [B, Z]."""
    index = action[:, None, None].expand(-1, 1, ATOMS)
    return log_p.gather(dim=1, index=index)[:, 0]


def c51_target(next_p: Tensor, returns: Tensor, discounts: Tensor, atoms: Tensor) -> Tensor:
    """Moves each atom to R + gamma^n z and splits its mass between its two nearest atoms."""
    moved = (returns[:, None] + discounts[:, None] * atoms).clamp(-V_MAX, V_MAX)  # [B, Z]
    distance = (moved[..., None] - atoms).abs() * (ATOMS - 1) / (2 * V_MAX)  # [B, from, to]
    share = (1 - distance).clamp(min=0)  # the distance is in atoms, so each row sums to 1
    return (next_p[..., None] * share).sum(dim=1)


def dueling(value: Tensor, advantage: Tensor) -> Tensor:
    """Log-probabilities of the atoms (Wang et al., 2016): [B, Z], [B, A * Z] -> [B, A, Z]."""
    advantage = advantage.unflatten(1, (-1, ATOMS))
    logits = value[:, None] + advantage - advantage.mean(dim=1, keepdim=True)
    return logits.log_softmax(dim=2)


# --- Networks ---


def renormalise(h: Tensor) -> Tensor:
    """Rescales each sample's latent to [0, 1]."""
    h = h - h.amin(dim=(1, 2, 3), keepdim=True)
    return h / (h.amax(dim=(1, 2, 3), keepdim=True) + LATENT_EPS)


class ResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channels, channels, kernel_size=3, padding=1)
        self.conv2 = nn.Conv2d(channels, channels, kernel_size=3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv2(self.conv1(x.relu()).relu_()).add_(x)


class ImpalaStage(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel_size=3, padding=1)
        self.block1 = ResidualBlock(outputs)
        self.block2 = ResidualBlock(outputs)

    def forward(self, x: Tensor) -> Tensor:
        # JAX pads an even side at its end only, as ceil_mode does, and an odd side at both ends.
        padding = x.shape[-1] % 2
        x = F.max_pool2d(self.conv(x), kernel_size=3, stride=2, padding=padding, ceil_mode=True)
        return self.block2(self.block1(x))


class ImpalaEncoder(nn.Module):
    """BBF's (Espeholt et al., 2018). Its stages take a side of 84 to 42, 21 and 11."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.channels = 32 * width
        self.stage1 = ImpalaStage(STACK, 16 * width)
        self.stage2 = ImpalaStage(16 * width, 32 * width)
        self.stage3 = ImpalaStage(32 * width, self.channels)

    def forward(self, obs: Tensor) -> Tensor:  # [B, STACK, 84, 84] -> [B, C, 11, 11]
        return renormalise(self.stage3(self.stage2(self.stage1(obs))).relu())


class NatureEncoder(nn.Module):
    """SR-SPR's (Mnih et al., 2015), padded as in JAX. It takes a side of 84 to 21 and 11."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.channels = 64 * width
        self.conv1 = nn.Conv2d(STACK, 32 * width, kernel_size=8, stride=4, padding=2)
        self.conv2 = nn.Conv2d(32 * width, 64 * width, kernel_size=4, stride=2)
        self.conv3 = nn.Conv2d(64 * width, self.channels, kernel_size=3, padding=1)

    def forward(self, obs: Tensor) -> Tensor:  # [B, STACK, 84, 84] -> [B, C, 11, 11]
        x = self.conv1(obs).relu_()
        x = self.conv2(F.pad(x, (1, 2, 1, 2))).relu_()
        return renormalise(self.conv3(x).relu_())


ENCODERS: dict[str, Any] = {"impala": ImpalaEncoder, "nature": NatureEncoder}


class QNetwork(nn.Module):
    def __init__(self, encoder: str, width: int, hidden: int, actions: int) -> None:
        super().__init__()
        self.encoder = ENCODERS[encoder](width)
        self.projection = nn.Linear(self.encoder.channels * LATENT_SIDE**2, hidden)
        self.value = nn.Linear(hidden, ATOMS)
        self.advantage = nn.Linear(hidden, actions * ATOMS)

    def project(self, h: Tensor) -> Tensor:  # [N, C, 11, 11] -> [N, D]
        return self.projection(h.flatten(1))

    def head(self, embedding: Tensor) -> Tensor:  # [B, D] -> log-probabilities [B, A, Z]
        x = embedding.relu()
        return dueling(self.value(x), self.advantage(x))

    def forward(self, obs: Tensor) -> Tensor:
        return self.head(self.project(self.encoder(obs)))

    def reset(self, shrink: float) -> None:
        shrink_and_perturb(self.encoder, shrink)
        for layer in self.projection, self.value, self.advantage:
            shrink_and_perturb(layer, shrink=0)


class Transition(nn.Module):
    """SPR's transition model, without its batch norm."""

    def __init__(self, channels: int, actions: int) -> None:
        super().__init__()
        self.one_hot = nn.Buffer(torch.eye(actions), persistent=False)
        self.conv1 = nn.Conv2d(channels + actions, channels, kernel_size=3, padding=1)
        self.conv2 = nn.Conv2d(channels, channels, kernel_size=3, padding=1)

    def forward(self, h: Tensor, action: Tensor) -> Tensor:  # [B, C, 11, 11], [B] -> h's shape
        planes = self.one_hot[action][..., None, None].expand(-1, -1, LATENT_SIDE, LATENT_SIDE)
        x = torch.cat([h, planes.contiguous(memory_format=torch.channels_last)], dim=1)
        return renormalise(self.conv2(self.conv1(x).relu_()).relu_())


# --- Agent ---


class Batch(NamedTuple):
    rows: Tensor  # [B], the sampled places in the replay buffer
    stacks: Tensor  # [K + 1, B, STACK], the rows of the frames in o_0 .. o_K
    next_stacks: Tensor  # [B, STACK], those in the observation to bootstrap from
    actions: Tensor  # [K + 1, B]
    returns: Tensor  # [B], n-step
    discounts: Tensor  # [B], gamma^n, or 0 after a terminal
    mask: Tensor  # [K + 1, B], the terminal mask M
    weights: Tensor  # [B], the importance weights omega; all 1 without --prioritized


class Agent(nn.Module):
    def __init__(self, args: Args, actions: int, device: torch.device) -> None:
        super().__init__()
        recipe = args.recipe
        self.args = args
        self.actions = actions  # their number, A
        self.atoms = nn.Buffer(torch.linspace(-V_MAX, V_MAX, ATOMS), persistent=False)
        self.updates = nn.Buffer(torch.zeros((), dtype=torch.float64))  # since the last reset

        self.online = QNetwork(recipe.encoder, recipe.width, recipe.hidden, actions)
        self.transition: nn.Module = nn.Identity()
        if args.variant.objective != "none":
            self.transition = Transition(self.online.encoder.channels, actions)
        self.predictor: nn.Module = nn.Identity()
        if args.variant.objective == "byol":
            self.predictor = nn.Linear(recipe.hidden, recipe.hidden)
        shrink_and_perturb(self, shrink=0)  # the official initialisation, in place of torch's
        self.target = copy.deepcopy(self.online).requires_grad_(False)
        self.to(device)

        trained = [p for p in self.parameters() if p.requires_grad]
        groups = [
            {"params": [p for p in trained if p.ndim > 1], "weight_decay": recipe.weight_decay},
            {"params": [p for p in trained if p.ndim == 1]},
        ]
        self.optimizer = adam(groups, args.learning_rate, eps=ADAM_EPS, decoupled_weight_decay=True)
        self.optimizers = [self.optimizer]  # those that a checkpoint saves
        self.loss_fn = torch.compile(self.loss, dynamic=False) if args.compile else self.loss

    @torch.no_grad()
    def act(self, obs: Tensor) -> Tensor:
        """Greedy, by the target network: uint8 [B, STACK, 84, 84] -> [B]."""
        return greedy(self.target(obs / 255), self.atoms)

    def rl_loss(self, embedding: Tensor, replay: "ReplayBuffer", batch: Batch) -> Tensor:
        """Each sample's cross-entropy to the n-step, double-Q target."""
        with torch.no_grad():  # on one view, the online network picks and the target values
            next_obs = augment(replay, batch.next_stacks)
            best = greedy(self.online(next_obs), self.atoms)
            next_p = of_action(self.target(next_obs), best).exp()
            target = c51_target(next_p, batch.returns, batch.discounts, self.atoms)
        log_p = of_action(self.online.head(embedding), batch.actions[0])
        return -(target * log_p).sum(dim=1)

    def ssl_loss(self, embeddings: Tensor, replay: "ReplayBuffer", batch: Batch) -> Tensor:
        """Compares the embeddings [K + 1, B, D] of steps 0 .. K with what really followed."""
        args = self.args
        variant = args.variant

        # 1. Choose the steps that count. BYOL gives k = 0 no weight.
        first = 1 if variant.objective == "byol" else 0
        mask = batch.mask[first:]  # [k, B]
        if not variant.masked:
            mask = torch.ones_like(mask)

        # 2. Predict, and have the target network embed a fresh view of each observation.
        predicted = self.predictor(embeddings[first:])  # [k, B, D]
        observed = self.target.project(self.target.encoder(augment(replay, batch.stacks[first:])))
        observed = observed.unflatten(0, mask.shape)  # [k, B, D]

        # 3. Compare them. A new objective gets its branch here.
        if variant.objective == "byol":
            weights = batch.weights if variant.weighted else torch.ones_like(batch.weights)
            return spr_loss(byol_loss(predicted, observed), mask, weights)
        if variant.objective == "barlow":
            return sum_over_jumps(barlow_loss(predicted, observed, mask, args.barlow_lambda))
        if variant.objective == "vicreg":
            return sum_over_jumps(vicreg_loss(predicted, observed, mask, args.covariance_weight))
        raise ValueError(f"Agent.ssl_loss has no branch for the objective {variant.objective!r}")

    def loss(self, replay: "ReplayBuffer", batch: Batch) -> tuple[dict[str, Tensor], Tensor]:
        """The losses by name, and each sample's cross-entropy."""
        args: Any = self.args  # to the type checker, some flags might still be None
        predicts = args.variant.objective != "none"

        # 1. Encode o_0, and predict the latents of steps 1 .. K from it and the actions.
        latents = [self.online.encoder(augment(replay, batch.stacks[0]))]
        if predicts:
            for k in range(args.jumps):
                latents.append(self.transition(latents[k], batch.actions[k]))
        embeddings = self.online.project(torch.cat(latents)).unflatten(0, (len(latents), -1))

        # 2. The first embedding gives the Q-values, and all of them the predictions.
        cross_entropy = self.rl_loss(embeddings[0], replay, batch)
        rl = (batch.weights * cross_entropy).mean()
        losses = {"rl": rl, "total": rl}
        if predicts:
            losses["ssl"] = self.ssl_loss(embeddings, replay, batch)
            losses["total"] = rl + args.ssl_weight * losses["ssl"]
        return losses, cross_entropy.detach()

    def update(self, replay: "ReplayBuffer") -> dict[str, Tensor]:
        args: Any = self.args  # to the type checker, some flags might still be None

        # 1. Sample. n and gamma are tensors, so that a CUDA graph follows them.
        progress = self.updates * args.variant.batches / ANNEALING_UPDATES
        n, gamma = annealed(args.recipe, progress)
        batch = replay.batch(replay.draw(args.batch_size), n, gamma)

        # 2. Descend. Nothing is clipped.
        losses, cross_entropy = self.loss_fn(replay, batch)
        self.optimizer.zero_grad()
        losses["total"].backward()
        self.optimizer.step()
        self.updates.add_(1)

        # 3. The cross-entropies give the new priorities.
        if args.prioritized:
            replay.prioritise(batch.rows, (cross_entropy + PRIORITY_EPS) ** PRIORITY_EXPONENT)

        # 4. Move the target network.
        move_toward(self.target, self.online, args.tau)
        metrics = {f"losses/{name}": value.detach() for name, value in losses.items()}
        return metrics | {"charts/n_step": n, "charts/gamma": gamma}

    def reset(self) -> None:
        """Everything changes in place, so the captured update goes on as it is."""
        shrink = self.args.recipe.shrink
        self.online.reset(shrink)
        self.target.reset(shrink)  # from its own weights, and with a draw of its own
        shrink_and_perturb(self.transition, shrink)
        shrink_and_perturb(self.predictor, shrink=0)
        for state in self.optimizer.state.values():  # Adam's moments and its count
            for value in state.values():
                value.zero_()
        self.updates.zero_()


# --- Training ---


def main(args: Args | None = None) -> None:
    args = args or parse_flags()
    device = set_up(args)
    warn_of_settings(args, device)
    game = Game(make_env(args.env_id, args.sticky), args.seed)
    replay = ReplayBuffer(args, device)
    agent = Agent(args, gym.spaces.flatdim(game.env.action_space), device)

    # On a GPU, each of these is captured once as a CUDA graph, and then replayed.
    act = Graphed(agent.act, device, args.cudagraphs)
    add = Graphed(replay.add, device, args.cudagraphs)
    update = Graphed(partial(agent.update, replay), device, args.cudagraphs)

    with Run(args, args.env_id, device, "model.pt") as run:
        resume(run, agent, game, replay, add)
        if run.finished:  # resume has loaded the online network, but it is the target that plays
            agent.target.load_state_dict(run.saved["target"])

        total = args.total_timesteps
        rng = np.random.default_rng(args.seed)  # drawn in advance, so that runs resume
        coins = rng.random(total)
        random_actions = rng.integers(agent.actions, size=total)
        losses: dict[str, Tensor] = {}
        for step in run.steps(total, agent, game=game.state_dict, replay=replay.state_dict):
            # 1. Learn.
            if step > args.learning_starts:
                for _ in range(args.recipe.replay_ratio // args.variant.batches):
                    losses = update()

            # 2. Reset, if it is due. The replay buffer is kept.
            if step in reset_steps(args):
                agent.reset()

            # 3. Choose an action, take it, and store what happened.
            action = int(act(game.obs[None]))
            epsilon = exploration(step, args.learning_starts)
            if coins[step] < epsilon:
                action = int(random_actions[step])
            row, episode = game.step(action)
            add(*row)

            # 4. Measure.
            run.log(episode)
            if run.every(100):
                run.log(run.speed() | {"charts/epsilon": epsilon})
            if run.every(100) and losses:
                run.log(losses | replay_metrics(agent, replay))
            if run.every(DIAGNOSTICS_EVERY):
                run.log(diagnose(agent.online, replay, args.dormant_threshold))
            if args.eval_every and run.every(args.eval_every) and run.step < total:
                evaluate_midway(agent, run)

        if not run.finished:
            run.save(
                run.weights,
                weights=agent.online.state_dict(),
                target=agent.target.state_dict(),
                transition=agent.transition.state_dict(),
                predictor=agent.predictor.state_dict(),
            )
        evaluate_and_finish(agent, run)


# --- Replay and augmentation ---


class ReplayBuffer(nn.Module):
    """Every step of the run. A row is a frame, the action taken on seeing it, its reward and done.

    The first STACK - 1 rows stay blank. They stand for the frames before a life begins.
    """

    def __init__(self, args: Args, device: torch.device) -> None:
        super().__init__()
        self.args = args
        self.horizon = max(*args.recipe.n_step, args.jumps)  # rows a sample needs after its own
        size = STACK - 1 + args.total_timesteps
        side = 84 + 2 * PAD  # frames are stored padded, so that a random shift is only a crop
        require_memory(size * side**2, device, "--total-timesteps")
        with device:
            self.frames = torch.zeros(size, side, side, dtype=torch.uint8)
            self.actions = torch.zeros(size, dtype=torch.long)
            self.rewards = torch.zeros(size)
            self.dones = torch.zeros(size, dtype=torch.long)
            self.next_row = torch.full((1,), STACK - 1)
            self.priorities = nn.Buffer(torch.zeros(size))  # 0 where a row may not be sampled
            self.max_priority = nn.Buffer(torch.ones(1))  # the largest there has been
            self.past = torch.arange(1 - STACK, 1)  # t = -3 .. 0
            self.future = torch.arange(self.horizon + 1)  # t = 0 .. horizon

    def add(self, frame: Tensor, action: Tensor, reward: Tensor, done: Tensor) -> None:
        row = self.next_row
        self.frames[row] = F.pad(frame[None].float(), [PAD] * 4, mode="replicate").byte()
        self.actions[row] = action
        self.rewards[row] = reward
        self.dones[row] = done.long()

        # An earlier row, unless it is one of the blank ones, now has its future.
        complete = (row - self.horizon).clamp(min=0)
        self.priorities[complete] = self.max_priority * (complete >= STACK - 1)
        self.next_row += 1

    def draw(self, batch_size: int) -> Tensor:
        """Rows in proportion to priority. In float32, rounding could land on an empty one."""
        total = self.priorities.cumsum(dim=0, dtype=torch.float64)
        points = total[-1] * torch.rand(batch_size, dtype=total.dtype, device=total.device)
        return torch.searchsorted(total, points, right=True).clamp(max=len(total) - 1)

    def prioritise(self, rows: Tensor, priorities: Tensor) -> None:
        """A row drawn twice takes the larger. Plain assignment would be a race on a GPU."""
        self.priorities.scatter_reduce_(0, rows, priorities, "amax", include_self=False)
        self.max_priority.clamp_(min=priorities.max())

    def stack_at(self, rows: Tensor, later: Tensor | int = 0) -> Tensor:
        """The rows of the frames seen so many steps after each row [B]: [..., B, STACK].

        Only what came before the row's own life is blank. With done at rows 7 and 9, row 8 has the
        stack [blank, blank, blank, 8], and two steps later [blank, 8, 9, 10].
        """
        before = rows[:, None] + self.past[:-1]  # [B, t = -3 .. -1]
        after_terminals = torch.where(self.dones[before] == 1, before + 1, 0)
        life_began = after_terminals.amax(dim=1, keepdim=True)  # 0 if it was longer ago
        stack = (rows + later)[..., None] + self.past
        blank = 0
        return torch.where(stack >= life_began, stack, blank)

    def batch(self, rows: Tensor, n: Tensor, gamma: Tensor) -> Batch:
        """n is a tensor, so the sums run over all times and leave out those from n on."""
        K = self.args.jumps
        t = self.future
        future = rows[:, None] + t  # [B, t = 0 .. horizon]
        dones = self.dones[future]
        terminals_so_far = dones.cumsum(dim=1)

        # The n-step return includes a terminal step's reward, and nothing after it.
        alive = terminals_so_far - dones == 0
        returns = (self.rewards[future] * gamma**t * alive * (t < n)).sum(dim=1)
        next_time = n - 1 if self.args.early_bootstrap else n
        bootstraps = (dones * (t < next_time)).sum(dim=1) == 0

        # The terminal mask M is 0 at a terminal step and after it.
        mask = terminals_so_far[:, : K + 1] == 0  # [B, K + 1]

        weights = (self.priorities[rows] + PRIORITY_EPS) ** -IMPORTANCE_EXPONENT
        return Batch(
            rows=rows,
            stacks=self.stack_at(rows, later=t[: K + 1, None]),
            next_stacks=self.stack_at(rows, later=next_time),
            actions=self.actions[future[:, : K + 1]].T,
            returns=returns,
            discounts=gamma**n * bootstraps,
            mask=mask.T.float(),
            weights=weights / weights.max(),
        )

    def observe(self, stacks: Tensor, shifts: Tensor) -> Tensor:
        """Stacks [N, STACK], cropped at shifts [N, 2], as pixels [N, STACK, 84, 84].

        `crops` is a view, not a copy: crops[i] is the 84x84 window whose corner is byte i of the
        buffer. With a side of 92, row 1 shifted by (2, 3) has its corner at (92 + 2) * 92 + 3.
        """
        side = self.frames.shape[-1]
        places = self.frames.numel() - (84 - 1) * (side + 1)  # the last one ends at the last byte
        crops = self.frames.as_strided((places, 84, 84), (1, side, 1))
        corners = (stacks * side + shifts[:, :1]) * side + shifts[:, 1:]  # [N, STACK]
        pixels = crops.index_select(0, corners.flatten()).unflatten(0, corners.shape)
        return torch.stack(pixels.unbind(dim=1), dim=3).permute(0, 3, 1, 2).float()  # channels last

    def plain_obs(self, rows: Tensor) -> Tensor:
        """The observations at some rows as acting sees them, with no augmentation."""
        stacks = self.stack_at(rows)
        return self.observe(stacks, torch.full_like(stacks[:, :2], PAD)) / 255


def augment(replay: ReplayBuffer, stacks: Tensor) -> Tensor:
    """A random shift and intensity for each stack: [..., STACK] -> [N, STACK, 84, 84], over 255."""
    stacks = stacks.reshape(-1, STACK)
    shifts = torch.randint(2 * PAD + 1, (len(stacks), 2), device=stacks.device)
    return random_intensity(replay.observe(stacks, shifts))


def random_intensity(pixels: Tensor) -> Tensor:
    """Scales each sample of [N, C, H, H] from 0 .. 255 to about 0 .. 1, in place."""
    noise = torch.randn(len(pixels), 1, 1, 1, device=pixels.device).clamp(-2, 2)  # as in SPR's code
    return pixels.mul_((1 + INTENSITY * noise) / 255)


# --- The optimiser ---


def adam(parameters: Any, lr: float, **options: Any) -> torch.optim.Adam:
    """Adam as one kernel that a CUDA graph can capture."""
    return torch.optim.Adam(parameters, lr, fused=True, capturable=True, **options)


@torch.no_grad()
def move_toward(target: nn.Module, online: nn.Module, tau: Any) -> None:
    """The target update: target += tau * (online - target), where tau is a number or a tensor."""
    for old, new in zip(target.parameters(), online.parameters(), strict=True):
        old.lerp_(new, tau)


# --- Environment ---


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


def make_eval_envs(env_id: str, count: int, **options: Any) -> gym.vector.VectorEnv:
    """Copies of make_env's game, with stacked frames. ALE's own preprocessing has 30 no-ops too."""
    settings: dict[str, Any] = {
        "num_threads": min(count, torch.get_num_threads()),
        "stack_num": STACK,
        "frameskip": FRAME_SKIP,
        "max_num_frames_per_episode": MAX_FRAMES,
        "reward_clipping": False,
        "use_fire_reset": False,
    }
    rom = gym.spec(f"ALE/{game_name(env_id)}-v5").kwargs["game"]
    return ale_py.AtariVectorEnv(rom, count, **(settings | options))


class Game:
    """Play as the learner sees it: a lost life ends the return and the stack, but not the game.

    The seed and the actions determine every frame, so a checkpoint stores those and no frames.
    """

    def __init__(self, env: gym.Env, seed: int, restart_on_life_loss: bool = False) -> None:
        self.env = env
        self.restart_on_life_loss = restart_on_life_loss
        self.actions: list[int] = []  # all that have been taken
        self.checksum = 0  # of all frames so far
        self.restart(seed)

    def restart(self, seed: int | None = None) -> None:
        frame, info = self.env.reset(seed=seed)
        self.obs = np.zeros((STACK, *frame.shape), frame.dtype)
        self.obs[-1] = frame
        self.lives = info["lives"]
        self.score = 0.0
        self.length = 0

    def step(self, action: int) -> tuple[tuple, dict[str, float]]:
        """Returns a row for replay (frame, action, reward, done) and, at game over, the score."""
        seen = self.obs[-1]
        frame, reward, terminated, truncated, info = self.env.step(action)
        done = terminated or truncated or info["lives"] < self.lives
        row = (seen, action, float(np.sign(float(reward))), done)

        self.actions.append(action)
        self.checksum = zlib.crc32(seen.tobytes(), self.checksum)
        self.lives = info["lives"]
        self.score += float(reward)
        self.length += 1
        self.obs = np.concatenate([self.obs[1:], frame[None]])
        if done:
            self.obs[:-1] = 0

        episode = {}
        if terminated or truncated or (done and self.restart_on_life_loss):
            episode = {"charts/episodic_return": self.score, "charts/episodic_length": self.length}
            self.restart()
        return row, episode

    def state_dict(self) -> dict[str, Any]:
        return {"actions": torch.tensor(self.actions, dtype=torch.uint8), "checksum": self.checksum}

    def play_back(self, state: dict[str, Any]) -> Iterator[tuple[tuple, dict[str, float]]]:
        """Repeats the steps of a state_dict."""
        for action in tqdm(state["actions"].tolist(), "playing back", leave=False):
            yield self.step(action)
        if self.checksum != state["checksum"]:
            sys.exit("error: the saved actions give other frames; use the ale-py that made them")


def resume(run: "Run", agent: Agent, game: Game, replay: ReplayBuffer, add: Callable) -> None:
    """Takes up what the run folder holds, if anything."""
    if run.finished:
        agent.online.load_state_dict(run.saved["weights"])
    elif run.saved:
        for row, _ in game.play_back(run.saved["game"]):
            add(*row)
        replay.load_state_dict(run.saved["replay"])
        run.restore(agent)
        if run.owes_evaluation:
            evaluate_midway(agent, run)


# --- Evaluation ---


def play(agent: Agent, obs: np.ndarray, epsilon: float, rng: np.random.Generator) -> np.ndarray:
    """Epsilon-greedy actions for a batch of observations."""
    actions = agent.act(torch.as_tensor(obs, device=agent.atoms.device)).cpu().numpy()
    random = rng.integers(agent.actions, size=len(obs))
    return np.where(rng.random(len(obs)) < epsilon, random, actions)


class ClearedAtLostLife(gym.vector.VectorWrapper):
    """Blanks one evaluation game's frames from before its current life, as Game does."""

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**options)
        self.lives = int(info["lives"][0])
        self.stale = 0  # how many of the stack's frames are from an earlier life
        return obs, info

    def step(self, actions: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(actions)
        lives = int(info["lives"][0])
        self.stale = STACK - 1 if lives < self.lives else max(self.stale - 1, 0)
        self.lives = lives
        obs = obs.copy()
        obs[:, : self.stale] = 0
        return obs, reward, terminated, truncated, info


def start_game(args: Args, seed: int) -> tuple[gym.vector.VectorEnv, np.ndarray]:
    """One evaluation game in an emulator of its own, and its first observation."""
    options = {
        "repeat_action_probability": args.sticky,
        "max_num_frames_per_episode": args.eval_max_frames,
    }
    env = ClearedAtLostLife(make_eval_envs(args.env_id, 1, **options))
    return env, env.reset(seed=seed)[0][0]


def evaluate(
    agent: Agent, args: Args, epsilon: float = EVAL_EPSILON, run: "Run | None" = None
) -> dict[str, Any]:
    """Plays whole games side by side, with the noise off. A signal to `run` cuts it short."""
    agent.eval()
    rng = np.random.default_rng(args.seed)
    seeds = int(rng.integers(2**30)) + np.arange(args.eval_episodes)
    returns = [0.0] * args.eval_episodes
    envs = []
    playing = {}  # the observation of each game that is not over
    capped = 0
    frames = 0
    bar = tqdm(
        desc="evaluating", total=len(seeds), unit="game", leave=False, miniters=0, mininterval=1
    )
    with bar, ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for i, (env, obs) in enumerate(pool.map(partial(start_game, args), seeds.tolist())):
            envs.append(env)
            playing[i] = obs
            if run and run.signal:  # starting a hundred emulators takes a while too
                pool.shutdown(cancel_futures=True)
                break
        while playing and not (run and run.signal):
            games = list(playing)
            actions = play(agent, np.stack(list(playing.values())), epsilon, rng)
            steps = pool.map(lambda i, action: envs[i].step(action), games, actions[:, None])
            for i, (obs, reward, terminated, truncated, _) in zip(games, steps, strict=True):
                returns[i] += float(reward[0])
                playing[i] = obs[0]
                if terminated[0] or truncated[0]:
                    capped += not terminated[0]
                    del playing[i]
            frames += FRAME_SKIP
            bar.set_postfix_str(
                f"frame {frames:,} of at most {args.eval_max_frames:,}", refresh=False
            )
            bar.update(len(games) - len(playing))
    for env in envs:
        env.close()
    return {"returns": returns, "capped_episodes": capped}


@contextmanager
def eval_mode(agent: Agent) -> Iterator[None]:
    """agent.eval() for a while. Afterwards each layer has the mode that it had."""
    modes = {layer: layer.training for layer in agent.modules()}
    agent.eval()
    yield
    for layer, training in modes.items():
        layer.training = training


def evaluate_midway(agent: Agent, run: "Run") -> None:
    with eval_mode(agent):
        run.log_evaluation(evaluate(agent, run.args, run=run)["returns"])


def evaluate_and_finish(agent: Agent, run: "Run") -> None:
    args = run.args
    outcome = evaluate(agent, args)
    run.log_evaluation(outcome["returns"])
    if args.capture_video:
        record_video(agent, args, run.folder / "video.gif")
    protocol = {
        "sticky_actions": args.sticky,
        "frame_skip": FRAME_SKIP,
        "action_set": "minimal",
        "max_frames": args.eval_max_frames,
    }
    summary = f"Mean return over {args.eval_episodes} games: {np.mean(outcome['returns']):.1f}"
    run.finish(summary, ["gymnasium", "ale-py"], protocol=protocol, **outcome)


def record_video(agent: Agent, args: Args, path: Path) -> None:
    """One more evaluation game, in colour; its first five minutes at most."""
    game = Game(make_env(args.env_id, args.sticky), args.seed)
    rng = np.random.default_rng(args.seed)
    frames: list[Any] = []
    episode: dict[str, float] = {}
    steps_per_second = 60 // FRAME_SKIP
    while not episode and len(frames) < 5 * 60 * steps_per_second:
        frames.append(game.env.render())
        _, episode = game.step(int(play(agent, game.obs[None], EVAL_EPSILON, rng)[0]))
    save_gif(path, frames, milliseconds=round(1000 // steps_per_second, -1))  # GIF counts in tens


def save_gif(path: Path, frames: list[Any], milliseconds: int) -> None:
    first, *rest = map(Image.fromarray, frames)
    with atomic(path) as file:
        first.save(file, "GIF", save_all=True, append_images=rest, duration=milliseconds, loop=0)


def spread_rows(replay: ReplayBuffer, most: int) -> Tensor:
    """Rows spread evenly over those that can be sampled. Measuring must draw no random number."""
    rows = replay.priorities.nonzero()[:, 0]
    return rows[:: math.ceil(len(rows) / most)]


@torch.no_grad()
def replay_metrics(agent: Agent, replay: ReplayBuffer) -> dict[str, Tensor]:
    """The greedy action's mean Q-value on some replayed states, and the largest priority."""
    with eval_mode(agent):
        log_p = agent.online(replay.plain_obs(spread_rows(replay, most=32)))
    return {
        "losses/q_values": q_values(log_p, agent.atoms).amax(dim=1).mean(),
        "charts/max_priority": replay.priorities.max(),
    }


# --- Diagnostics (appendix G of Cagatan and Akgun) ---

DIAGNOSTICS_EVERY = 10_000  # steps, as in its Figures 4 to 6


def srank(features: Tensor) -> Tensor:
    """The fewest singular values of [N, D] that hold 99% of their sum (Kumar et al., 2021)."""
    total = torch.linalg.svdvals(features).cumsum(dim=0)
    return (total < 0.99 * total[-1]).sum() + 1


def dormant_share(activations: Tensor, threshold: float) -> Tensor:
    """The share of units far less active than their layer's mean (Sokar et al., 2023)."""
    activity = activations.abs().mean(dim=0)
    return (activity <= threshold * activity.mean()).float().mean()


@torch.no_grad()
def diagnose(network: QNetwork, replay: ReplayBuffer, threshold: float) -> dict[str, Tensor]:
    """The rank and dormant units of the encoder's output and the hidden layer, unaugmented."""
    chunks = spread_rows(replay, most=2048).split(256)  # our number, which bounds the rank
    h = torch.cat([network.encoder(replay.plain_obs(rows)) for rows in chunks])
    metrics = {}
    for name, x in {"encoder": h.flatten(1), "hidden": network.project(h).relu()}.items():
        metrics[f"diagnostics/srank_{name}"] = srank(x)
        metrics[f"diagnostics/dormant_{name}"] = dormant_share(x, threshold)
    return metrics


# --- Checking the flags ---


def check_args(args: Args) -> None:
    """Completes names and paths, and refuses what makes no sense. Other flags have no limits."""
    args.env_id = f"{game_name(args.env_id)}NoFrameskip-v4"
    args.run_dir = as_path(args.run_dir)
    if args.eval_max_frames is None:
        args.eval_max_frames = MAX_FRAMES
    if not args.exp_name:
        args.exp_name = f"{args.agent}-{args.ssl}"
        if args.replay_ratio != AGENTS[args.agent].replay_ratio:
            args.exp_name += f"-rr{args.replay_ratio}"
        if args.prioritized:
            args.exp_name += "-prioritized"
        if args.early_bootstrap:
            args.exp_name += "-early"
        if args.sticky_actions:
            args.exp_name += "-sticky"

    require_positive(args, "total_timesteps", "learning_starts", "replay_ratio", "reset_interval")
    require_positive(args, "batch_size", "learning_rate", "n_step", "jumps", "checkpoint_every")
    require_positive(args, "eval_episodes", "eval_every", "eval_max_frames")
    require_positive(args, "width", most=32)
    require_positive(args, "hidden", most=16_384)
    require_positive(args, "seed", "weight_decay", "dormant_threshold", or_zero=True)
    require_positive(args, "ssl_weight", "barlow_lambda", "covariance_weight", or_zero=True)
    require_positive(args, "tau", most=1)
    if args.gamma is not None and not 0 <= args.gamma < 1:
        raise ValueError("--gamma must be in [0, 1)")
    if args.recipe.replay_ratio % args.variant.batches:
        raise ValueError(f"--ssl {args.ssl} takes two batches at once; --replay-ratio must be even")
    least = max(*args.recipe.n_step, args.jumps)
    if args.early_bootstrap and args.n_step == 1:
        raise ValueError("--early-bootstrap with --n-step 1 would make a state its own target")
    if args.learning_starts < least:
        raise ValueError(f"--learning-starts must be at least {least}")
    if args.total_timesteps <= args.learning_starts + 1:
        raise ValueError("--total-timesteps must exceed --learning-starts + 1, to learn anything")
    if args.batch_size == 1:
        raise ValueError("--batch-size must be at least 2, for batch statistics")


def warn_of_settings(args: Args, device: torch.device) -> None:
    twins = {"naked-prio": "naked", "naked-non": "byol"}  # when every importance weight is 1
    if args.ssl in twins and not args.prioritized:
        same = f"--ssl {args.ssl} is the same as {twins[args.ssl]}"
        print(f"warning: without --prioritized, {same}", file=sys.stderr)
    if not reset_steps(args):
        print("warning: this run is too short for a reset; see --reset-interval", file=sys.stderr)
    if device.type == "cpu":
        print("warning: on a CPU, a whole run takes days (SR-SPR) or weeks (BBF)", file=sys.stderr)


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
