# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "ale-py>=0.12.1", "gymnasium>=1.4", "numpy", "opencv-python-headless", "pillow",
#     "tensorboard", "torch>=2.11", "tqdm", "tyro>=1.0.16",
# ]
# ///
"""SPR on Atari 100k, with a choice of self-supervised loss.

Rainbow learns from augmented frames. A transition model rolls its latent state K steps forward,
and a self-supervised loss pulls each prediction toward the encoding of what really came next.
That loss is SPR's own (BYOL), Barlow Twins, VICReg, InfoNCE or SIGReg.

Cagatan and Akgun, "Uncovering RL Integration in SSL Loss", https://arxiv.org/abs/2410.17428

    python spr_ssl_atari.py --ssl barlow --env-id PongNoFrameskip-v4

Shapes: B batch, K jumps, T steps in the loss, N any number, A actions, Z atoms, D embedding width.
A latent has C channels of H x W.

The method runs from here to the end of main: settings, equations, networks, replay, Agent and the
loop. After it come the environment, evaluation, diagnostics and what every script has.
"""

import copy
import ctypes
import difflib
import fcntl
import gc
import hashlib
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
from concurrent.futures import ThreadPoolExecutor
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
from PIL import Image
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

# --- Settings: those of SPR's code, which the paper keeps (appendix H), unless noted ---


class Variant(NamedTuple):
    objective: str  # its branch in Agent.ssl_loss
    masked: bool  # leave out predictions at and after a terminal state
    weighted: bool  # weight each sample's BYOL loss by its replay importance weight
    batch_size: int
    updates_per_step: int
    ssl_weight: float
    covariance_weight: float = 0.0


# SPR's code replays 64 samples a step, so appendix H's batch of 64 means one update a step.
# The weights other than BYOL's are ours. They keep gradients/ssl over gradients/rl within a factor
# of about five of BYOL's (docs/results.md). VICReg-High's covariance weight of 10 is ours too.
# fmt: off
VARIANTS = {
    #                     objective  masked weighted batch updates weight covariance
    "byol":       Variant("byol",    True,  True,    32,   2,      5.0),         # SPR
    "naked":      Variant("byol",    False, False,   32,   2,      5.0),         # SPR-Naked
    "naked-non":  Variant("byol",    True,  False,   32,   2,      5.0),         # SPR-Naked+Non
    "naked-prio": Variant("byol",    False, True,    32,   2,      5.0),         # SPR-Naked+Prio
    "barlow":     Variant("barlow",  False, False,   64,   1,      1e-3),        # SPR-Barlow
    "vicreg":     Variant("vicreg",  False, False,   64,   1,      0.01,  10.0), # SPR-VICReg-High
    "vicreg-low": Variant("vicreg",  False, False,   64,   1,      0.01,  1.0),  # SPR-VICReg-Low
    "barlow-non": Variant("barlow",  True,  False,   64,   1,      1e-3),        # Table 2
    "vicreg-non": Variant("vicreg",  True,  False,   64,   1,      0.01,  10.0), # Table 2
    "infonce":    Variant("infonce", False, False,   64,   1,      0.03),        # ours
    "sigreg":     Variant("sigreg",  False, False,   64,   1,      0.3),         # ours
    "none":       Variant("none",    False, False,   32,   2,      0.0),         # Rainbow alone
}
# fmt: on

# VICReg's own weights in equation 8 (Bardes et al., 2022). Its beta is --covariance-weight.
VARIANCE_WEIGHT = 25  # alpha
INVARIANCE_WEIGHT = 25  # gamma
TARGET_STD = 1  # gamma in equation 3: the least standard deviation that costs nothing
VARIANCE_EPS = 1e-4  # epsilon in equation 4
BARLOW_EPS = 1e-5  # of the batch norm in Barlow Twins' code

# SPR's code (Schwarzer et al., 2021): its loss, its augmentation and its Rainbow.
NORMALIZE_EPS = 1e-3  # the least length by which an embedding is divided
PAD = 4  # the largest random shift, in pixels
INTENSITY = 0.05  # the standard deviation of the random brightness
STACK = 4  # frames in an observation
HIDDEN = 256  # units in each side of the dueling head
NOISE_SIGMA = 0.5  # sigma_0 of the noisy layers
ATOMS = 51  # Z, of the distribution of returns
V_MAX = 10.0  # the atoms span [-V_MAX, V_MAX]
PRIORITY_EXPONENT = 0.5  # alpha of prioritised replay
BETA_START = 0.4  # the importance weights' exponent, which rises linearly to 1
BETA_STEPS = 100_000  # the step at which it gets there, however long the run is
MAX_GRAD_NORM = 10
ADAM_EPS = 1.5e-4
EVAL_EPSILON = 0.001  # the chance of a random action in evaluation

# The Atari 100k protocol.
FRAME_SKIP = 4  # emulator frames in an agent step
NOOP_MAX = 30  # an episode starts with up to so many idle frames
MAX_FRAMES = 108_000  # emulator frames after which an episode is cut off: 30 minutes
STICKY = 0.25  # with sticky actions, the chance that one repeats (Machado et al., 2018)


@dataclass
class Args:
    """SPR on Atari 100k, with a choice of self-supervised loss."""

    # The self-supervised loss.
    ssl: Literal[tuple(VARIANTS)] = "byol"  # type: ignore[valid-type]
    """byol is SPR's own loss, and naked is byol without its terminal mask and priority weights.
    The suffix -non adds the mask, and -prio adds the weights."""
    ssl_weight: float | None = None
    """the SSL loss's weight (if unset: SPR's 5 for BYOL; for the others our own, in VARIANTS)"""
    jumps: int = 5
    """K, the steps predicted; 0 is ZeroJump (Table 2)"""
    stop_gradient: bool = True
    """keep the gradient out of the targets; otherwise the online network makes them (Table 1)"""
    tau: float = 1.0
    """how far the target network moves toward the online one after each update; 1 copies it"""
    barlow_lambda: float = 0.0051
    """lambda in equation 1; the value is that of Barlow Twins' code"""
    covariance_weight: float | None = None
    """beta in equation 8 (if unset: VICReg's 1 for vicreg-low; otherwise our own 10)"""

    # The game and the budget.
    env_id: str = "PongNoFrameskip-v4"
    """the game, in any usual spelling"""
    total_timesteps: int = 100_000
    """agent steps, of 4 frames each"""
    sticky_actions: bool = False
    """repeat the last action a quarter of the time, in evaluation too; the paper does not"""

    # Rainbow.
    learning_starts: int = 2_000
    """steps of random play before the first update"""
    buffer_size: int = 100_000
    """steps kept for replay"""
    batch_size: int | None = None
    """samples in an update (if unset: 32 for BYOL and none, otherwise 64; appendix H)"""
    updates_per_step: int | None = None
    """updates after each step (if unset: 2 for BYOL and none, otherwise 1)"""
    learning_rate: float = 1e-4
    """Adam's step size"""
    gamma: float = 0.99
    """the discount"""
    n_step: int = 10
    """rewards summed before bootstrapping"""
    bootstrap_through_terminals: bool = False
    """reproduce the official code's bug, which sees a terminal only at a return's first step"""

    # Evaluation and diagnostics.
    eval_episodes: int = 100
    """episodes in an evaluation, each with all its lives"""
    eval_every: int | None = None
    """steps between evaluations during training, which change no weight (if unset: none)"""
    eval_max_frames: int = MAX_FRAMES
    """emulator frames after which an evaluation episode is cut off"""
    capture_video: bool = False
    """save an episode of the final policy as video.gif"""
    dormant_threshold: float = 0.025
    """the relative activity up to which a unit is dormant (appendix G; the value is ours)"""

    # The run and its folder.
    exp_name: str | None = None
    """the name in the run folder and in reports (if unset: spr- and the variant)"""
    seed: int = 1
    """seeds the networks, the sampling and the emulator"""
    run_dir: Path | None = None
    """the run folder; give the same one again to resume (if unset: a new one in runs/)"""
    checkpoint_every: int = 10_000
    """steps between checkpoints"""

    # The device, and speed.
    cuda: bool = True
    """use the GPU if there is one"""
    cudagraphs: bool = True
    """on a GPU, replay the update and acting as CUDA graphs"""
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
        for name in "batch_size", "updates_per_step", "ssl_weight", "covariance_weight":
            if getattr(self, name) is None:  # a flag left unset takes the variant's value
                setattr(self, name, getattr(self.variant, name))
        check_args(self)

    @property
    def variant(self) -> Variant:
        return VARIANTS[self.ssl]

    @property
    def sticky(self) -> float:
        return STICKY if self.sticky_actions else 0.0


# --- The paper's equations ---
# The embeddings z are [..., B, D], and each loss gives [...]: one value for each jump. A mask
# [..., B] of zeros and ones says which samples count.
# Equation 11, the normalised score, is `normalised` in benchmark/reporting/statistics.py.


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


@torch.compiler.disable  # Triton fails on these terms when it fuses them with the projection
def vicreg_loss(z_a: Tensor, z_b: Tensor, mask: Tensor, covariance_weight: float) -> Tensor:
    """VICReg, equation 8. As in its code, v is the mean over the two views and c their sum."""
    s = invariance_term(z_a, z_b, mask)
    v = (variance_term(z_a, mask) + variance_term(z_b, mask)) / 2
    c = covariance_term(z_a, mask) + covariance_term(z_b, mask)
    return VARIANCE_WEIGHT * v + covariance_weight * c + INVARIANCE_WEIGHT * s


def byol_loss(prediction: Tensor, target: Tensor) -> Tensor:
    """Appendix A.3's loss matrix L [..., B]. SPR's code has 2 - 2 cos where the paper has -cos."""
    prediction = F.normalize(prediction, dim=-1, eps=NORMALIZE_EPS)
    target = F.normalize(target, dim=-1, eps=NORMALIZE_EPS)
    return (prediction - target).square().sum(dim=-1)


def spr_loss(losses: Tensor, mask: Tensor, weights: Tensor) -> Tensor:
    """Equation 9: the mean of L [K, B] under the terminal mask M and the weights omega [B].

    As in SPR's code, omega is scaled so that its largest value is 1. The equation's gamma (not
    the discount) is --ssl-weight. SPR gives k = 0 no weight, so Agent.ssl_loss leaves it out.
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


# --- Two more families, which the paper does not try ---

TEMPERATURE = 0.1  # of InfoNCE; the value is ours
SIGREG_LAMBDA = 0.02  # the weight of the test of normality. These three values are LeJEPA's
DIRECTIONS = 256  # random directions to project onto, drawn anew in each update
KNOTS = 17  # points at which the integral is evaluated, from t = 0 to 3


def infonce_loss(z_a: Tensor, z_b: Tensor, mask: Tensor) -> Tensor:
    """Each prediction must pick its own target from the batch's (van den Oord et al., 2018)."""
    logits = F.normalize(z_a, dim=-1) @ F.normalize(z_b, dim=-1).mT / TEMPERATURE  # [..., B, B]
    logits = logits - 1e9 * (1 - mask[..., None, :])  # masked targets are not used as negatives
    own = logits.log_softmax(dim=-1).diagonal(dim1=-2, dim2=-1)
    return -(own * mask).sum(dim=-1) / mask.sum(dim=-1).clamp(min=1)


def epps_pulley(z: Tensor, mask: Tensor, directions: Tensor) -> Tensor:
    """The Epps-Pulley test: how far z's projections onto directions [D, P] are from N(0, 1)."""
    t = torch.linspace(0, 3, KNOTS, device=z.device)
    normal = torch.exp(-t.square() / 2)  # its characteristic function, and the integral's weight
    angles = (z @ F.normalize(directions, dim=0))[..., None] * t  # [..., B, P, KNOTS]
    n = mask.sum(dim=-1).clamp(min=1)
    share = (mask / n[..., None])[..., None, None]
    real = (share * angles.cos()).sum(dim=-3)
    imaginary = (share * angles.sin()).sum(dim=-3)
    error = (real - normal).square() + imaginary.square()
    return n * 2 * torch.trapezoid(error * normal, t).mean(dim=-1)  # twice, for t from -3 to 3


def sigreg_loss(z_a: Tensor, z_b: Tensor, mask: Tensor, directions: Tensor) -> Tensor:
    """LeJEPA (Balestriero and LeCun, 2025): the views agree, and each is normally distributed."""
    invariance = invariance_term(z_a, z_b, mask) / 4  # each is half as far from their midpoint
    statistic = (epps_pulley(z_a, mask, directions) + epps_pulley(z_b, mask, directions)) / 2
    return (1 - SIGREG_LAMBDA) * invariance + SIGREG_LAMBDA * statistic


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


# --- Networks (Figure 1) ---


def min_max(h: Tensor) -> Tensor:
    """Rescales each sample's latent to [0, 1]."""
    h = h - h.amin(dim=(1, 2, 3), keepdim=True)
    return h / h.amax(dim=(1, 2, 3), keepdim=True).clamp(min=1e-8)


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(STACK, 32, kernel_size=8, stride=4)
        self.conv2 = nn.Conv2d(32, 64, kernel_size=4, stride=2)
        self.conv3 = nn.Conv2d(64, 64, kernel_size=3)

    def forward(self, obs: Tensor) -> Tensor:  # [B, STACK, 84, 84] -> [B, 64, 7, 7]
        x = self.conv1(obs).relu_()
        x = self.conv2(x).relu_()
        return min_max(self.conv3(x).relu_())


class NoisyLinear(nn.Module):
    """A linear layer with factorised noise (Fortunato et al., 2018), which eval() turns off."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = inputs**-0.5
        self.weight_mu = nn.Parameter(torch.empty(outputs, inputs).uniform_(-bound, bound))
        self.weight_sigma = nn.Parameter(torch.full((outputs, inputs), NOISE_SIGMA * bound))
        self.bias_mu = nn.Parameter(torch.empty(outputs).uniform_(-bound, bound))
        self.bias_sigma = nn.Parameter(torch.full((outputs,), NOISE_SIGMA * outputs**-0.5))
        self.noise = nn.Buffer(torch.zeros(inputs + outputs))  # (v, u)

    def mean(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight_mu, self.bias_mu)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return self.mean(x)
        # The weight is mu + sigma * u v^T; this form never builds it.
        v, u = self.noise.tensor_split([x.shape[-1]])
        return self.mean(x) + F.linear(x * v, self.weight_sigma, self.bias_sigma) * u


def draw_noise(network: nn.Module) -> None:
    for layer in network.modules():
        if isinstance(layer, NoisyLinear):
            normal = torch.randn_like(layer.noise)
            layer.noise.copy_(normal.sign() * normal.abs().sqrt())


class Stream(nn.Module):
    """One side of the dueling head."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.fc1 = NoisyLinear(inputs, HIDDEN)
        self.fc2 = NoisyLinear(HIDDEN, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(self.fc1(x).relu())


def dueling(value: Tensor, advantage: Tensor) -> Tensor:
    """Log-probabilities of the atoms (Wang et al., 2016): [B, Z], [B, A * Z] -> [B, A, Z]."""
    advantage = advantage.unflatten(1, (-1, ATOMS))
    logits = value[:, None] + advantage - advantage.mean(dim=1, keepdim=True)
    return logits.log_softmax(dim=2)


@contextmanager
def in_eval_mode(network: nn.Module) -> Iterator[None]:
    """For passes that must not change the network, as they would a batch norm that you add."""
    was_training = network.training
    network.eval()
    yield
    network.train(was_training)


@torch.no_grad()
def latent_shape(encoder: nn.Module) -> torch.Size:
    """[C, H, W]. The other networks take their sizes from it, so another encoder is one edit."""
    with in_eval_mode(encoder):
        return encoder(torch.zeros(1, STACK, 84, 84)).shape[1:]


class QNetwork(nn.Module):
    def __init__(self, actions: int) -> None:
        super().__init__()
        self.encoder = Encoder()
        self.latent_shape = latent_shape(self.encoder)
        self.value = Stream(self.latent_shape.numel(), ATOMS)
        self.advantage = Stream(self.latent_shape.numel(), actions * ATOMS)

    def head(self, h: Tensor) -> Tensor:  # [B, C, H, W] -> log-probabilities [B, A, Z]
        x = h.flatten(1)
        # Keeps x, but divides its gradient by sqrt 2, as two streams add to it (Wang et al., 2016).
        x = x.detach().lerp(x, 0.5**0.5)
        return dueling(self.value(x), self.advantage(x))

    def project(self, h: Tensor) -> Tensor:  # [N, C, H, W] -> [N, D = 2 * HIDDEN]
        """SPR's projection is the head's first layer, without noise."""
        x = h.flatten(1)
        return torch.cat([self.value.fc1.mean(x), self.advantage.fc1.mean(x)], dim=1)

    def forward(self, obs: Tensor) -> Tensor:
        return self.head(self.encoder(obs))


class TransitionModel(nn.Module):
    def __init__(self, channels: int, actions: int) -> None:
        super().__init__()
        self.one_hot = nn.Buffer(torch.eye(actions), persistent=False)
        self.conv1 = nn.Conv2d(channels + actions, channels, kernel_size=3, padding=1)
        self.bn = nn.BatchNorm2d(channels, track_running_stats=False)
        self.conv2 = nn.Conv2d(channels, channels, kernel_size=3, padding=1)

    def forward(self, h: Tensor, action: Tensor) -> Tensor:  # [B, C, H, W], [B] -> h's shape
        planes = self.one_hot[action][..., None, None].expand(-1, -1, *h.shape[2:])  # [B, A, H, W]
        x = torch.cat([h, planes.contiguous(memory_format=torch.channels_last)], dim=1)
        x = self.bn(self.conv1(x).relu_())
        return min_max(self.conv2(x).relu_())


# --- Replay and augmentation ---


class Batch(NamedTuple):
    rows: Tensor  # [B], the sampled places in the replay buffer
    stacks: Tensor  # [K + 2, B, STACK], the rows of the frames in o_0 .. o_K and o_n
    actions: Tensor  # [K + 1, B]
    returns: Tensor  # [B], n-step
    discounts: Tensor  # [B], gamma^n, or 0 after a terminal
    mask: Tensor  # [K + 1, B], the terminal mask M
    weights: Tensor  # [B], the importance weights omega


class ReplayBuffer(nn.Module):
    """Prioritised replay. Row t is a frame, the action taken on seeing it, its reward and done.

    Once it is full, each new row replaces the oldest. Only the priorities are saved: a resumed run
    fills in the rest by playing its actions back.
    """

    def __init__(self, args: Args, device: torch.device) -> None:
        super().__init__()
        self.args = args
        self.horizon = max(args.n_step, args.jumps)  # the rows that a sample needs after its own
        self.capacity = size = min(args.buffer_size, args.total_timesteps)
        side = 84 + 2 * PAD  # frames are stored padded, so that a random shift is only a crop
        require_memory(size * side**2, device, "--buffer-size")
        with device:
            self.frames = torch.zeros(size + 1, side, side, dtype=torch.uint8)  # and a blank frame
            self.actions = torch.zeros(size, dtype=torch.long)
            self.rewards = torch.zeros(size)
            self.dones = torch.zeros(size, dtype=torch.long)
            self.count = torch.zeros(1, dtype=torch.long)
            self.priorities = nn.Buffer(torch.zeros(size))  # 0 where a row may not be sampled
            self.times = torch.arange(1 - STACK, self.horizon + 1)  # t = -3 .. horizon
            self.obs_times = torch.tensor([*range(args.jumps + 1), args.n_step])  # 0 .. K, n
            self.gammas = args.gamma ** torch.arange(args.n_step)

    def add(self, frame: Tensor, action: Tensor, reward: Tensor, done: Tensor) -> None:
        row = self.count % self.capacity
        self.frames[row] = F.pad(frame[None].float(), [PAD] * 4, mode="replicate").byte()
        self.actions[row] = action
        self.rewards[row] = reward
        self.dones[row] = done.long()

        # A priority of 0 keeps a row from being sampled. The new row lacks its future steps. In a
        # full buffer, the three oldest rows needed the frame that has just been overwritten.
        self.priorities.index_fill_(0, (row - self.times[:STACK]) % self.capacity, 0)
        # The row `horizon` steps back now has all its future steps. SPR's code gives it priority 1.
        complete = (row - self.horizon) % self.capacity
        self.priorities[complete] = (self.count >= self.horizon).float()
        self.count += 1

    def draw(self, batch_size: int) -> Tensor:
        """Draws rows in proportion to priority. float32 could pick a row whose priority is 0."""
        total = self.priorities.cumsum(dim=0, dtype=torch.float64)
        points = total[-1] * torch.rand(batch_size, dtype=total.dtype, device=total.device)
        return torch.searchsorted(total, points, right=True).clamp(max=self.capacity - 1)

    def prioritise(self, rows: Tensor, priorities: Tensor) -> None:
        """A row drawn twice gets its larger priority. On a GPU, assigning would be a race."""
        self.priorities.scatter_reduce_(0, rows, priorities, "amax", include_self=False)

    def stack_at(self, rows: Tensor) -> Tensor:
        """The rows of the frames in the observation that ends at each row: [...] -> [..., STACK].

        With done at row 7, the stack at row 9 is [blank, blank, 8, 9].
        """
        stack = (rows[..., None] + self.times[:STACK]) % self.capacity
        dones = self.dones[stack]
        life = dones.cumsum(dim=-1) - dones  # counts the terminals before each frame
        blank = self.capacity  # the extra row of self.frames, which stays 0
        return torch.where(life == life[..., -1:], stack, blank)

    def batch(self, rows: Tensor, beta: Tensor) -> Batch:
        K = self.args.jumps
        n = self.args.n_step
        future = (rows[:, None] + self.times[STACK - 1 :]) % self.capacity  # [B, t = 0 .. horizon]
        dones = self.dones[future]
        terminals_so_far = dones.cumsum(dim=1)

        # The n-step return includes a terminal step's reward, and nothing after it.
        terminals_before = terminals_so_far - dones
        alive = terminals_before == 0
        returns = (self.rewards[future[:, :n]] * alive[:, :n] * self.gammas).sum(dim=1)
        if self.args.bootstrap_through_terminals:  # the official code looks at t = 0 only
            bootstraps = dones[:, 0] == 0
        else:
            bootstraps = terminals_so_far[:, n - 1] == 0

        # The terminal mask M (appendix A.3) is 0 at a terminal step and after it.
        mask = terminals_so_far[:, : K + 1] == 0  # [B, K + 1]

        # As in the official code, if a life ends within K steps, later observations repeat its last
        # one. With done at t = 2, o_0 .. o_5 come from t = 0, 1, 2, 2, 2, 2, and o_n from t = 2.
        last_time = torch.where(mask[:, K], self.horizon, mask.sum(dim=1))  # [B]
        times = torch.minimum(self.obs_times[:, None], last_time)  # [K + 2, B]

        weights = (self.priorities[rows] + 1e-5) ** -beta  # the 1e-5 is the official code's
        return Batch(
            rows=rows,
            stacks=self.stack_at(rows + times),
            actions=self.actions[future[:, : K + 1]].T,
            returns=returns,
            discounts=self.args.gamma**n * bootstraps,
            mask=mask.T.float(),
            weights=weights / weights.max(),
        )

    def observe(self, stacks: Tensor, shifts: Tensor) -> Tensor:
        """Stacks [N, STACK], cropped at shifts [N, 2], as pixels [N, STACK, 84, 84].

        `crops` is a view, not a copy: crops[i] is the 84x84 window whose corner is byte i of the
        buffer. With a side of 92, row 1 shifted by (2, 3) has its corner at (92 + 2) * 92 + 3.
        On a CPU this is twice as fast as unfold, and channels last speeds up the convolutions.
        """
        side = self.frames.shape[-1]
        places = self.frames.numel() - (84 - 1) * (side + 1)  # the windows that fit in the buffer
        crops = self.frames.as_strided((places, 84, 84), (1, side, 1))
        corners = (stacks * side + shifts[:, :1]) * side + shifts[:, 1:]  # [N, STACK]
        pixels = crops.index_select(0, corners.flatten()).unflatten(0, corners.shape)
        return torch.stack(pixels.unbind(dim=1), dim=3).permute(0, 3, 1, 2).float()  # channels last

    def plain_obs(self, rows: Tensor) -> Tensor:
        """The observations at some rows as acting sees them, with no augmentation."""
        stacks = self.stack_at(rows)
        return self.observe(stacks, torch.full_like(stacks[:, :2], PAD)) / 255


def importance_exponent(step: int, learning_starts: int) -> float:
    """Beta, which rises from the first update on. A short run is thus the start of a whole one."""
    if step >= BETA_STEPS:
        return 1.0
    return BETA_START + (1 - BETA_START) * (step - learning_starts) / (BETA_STEPS - learning_starts)


def augment(replay: ReplayBuffer, stacks: Tensor) -> Tensor:
    """A random shift and intensity for each stack: [..., STACK] -> [N, STACK, 84, 84] near 0..1."""
    stacks = stacks.reshape(-1, STACK)
    shifts = torch.randint(2 * PAD + 1, (len(stacks), 2), device=stacks.device)
    noise = torch.randn(len(stacks), 1, 1, 1, device=stacks.device).clamp(-2, 2)  # as in SPR's code
    return replay.observe(stacks, shifts).mul_((1 + INTENSITY * noise) / 255)


# --- Agent ---


def adam(parameters: Any, lr: float, **options: Any) -> torch.optim.Adam:
    """Adam as one kernel that a CUDA graph can capture."""
    return torch.optim.Adam(parameters, lr, fused=True, capturable=True, **options)


class Agent(nn.Module):
    def __init__(self, args: Args, actions: int, device: torch.device) -> None:
        super().__init__()
        self.args = args
        self.actions = actions  # their number, A
        self.atoms = nn.Buffer(torch.linspace(-V_MAX, V_MAX, ATOMS), persistent=False)
        self.online = QNetwork(actions)
        draw_noise(self.online)
        self.target = copy.deepcopy(self.online).requires_grad_(False)

        self.transition: nn.Module = nn.Identity()
        if args.jumps > 0 and args.variant.objective != "none":
            self.transition = TransitionModel(self.online.latent_shape[0], actions)
        self.predictor: nn.Module = nn.Identity()
        if args.variant.objective in ("byol", "infonce"):
            self.predictor = nn.Linear(2 * HIDDEN, 2 * HIDDEN)
        self.to(device)

        # Collect any head that you have added above, so that it is clipped and saved.
        ours = "online.", "target.", "transition.", "predictor."
        tensors = self.state_dict(keep_vars=True).items()
        self.added = {name: x for name, x in tensors if not name.startswith(ours)}
        trained = [p for p in self.parameters() if p.requires_grad]
        self.optimizer = adam(trained, args.learning_rate, eps=ADAM_EPS)
        self.loss_fn = compiled(self.loss, args)

    @torch.no_grad()
    def act(self, obs: Tensor) -> Tensor:
        """uint8 [B, STACK, 84, 84] -> greedy actions [B]. In training, the last noise stays on."""
        with in_eval_mode(self.online.encoder):
            return greedy(self.online(obs / 255), self.atoms)

    def rl_loss(self, h: Tensor, replay: ReplayBuffer, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each sample's cross-entropy and KL divergence to the n-step, double-Q target."""
        # The online network picks the next action, and the target network values it. Each sees
        # its own augmentation of o_n, the observation n steps later.
        with torch.no_grad():
            best = greedy(self.online(augment(replay, batch.stacks[-1])), self.atoms)
            next_p = of_action(self.target(augment(replay, batch.stacks[-1])), best).exp()
            target = c51_target(next_p, batch.returns, batch.discounts, self.atoms)
        log_p = of_action(self.online.head(h), batch.actions[0])
        cross_entropy = -(target * log_p).sum(dim=1)

        clipped = target.clamp(1e-6, 1)  # both clamps are those of SPR's code
        kl = (clipped * (clipped.log() - log_p.detach())).sum(dim=1).clamp(1e-6, 1e6)
        return cross_entropy, kl

    def ssl_loss(
        self, h: Tensor, replay: ReplayBuffer, batch: Batch, logged: dict, measure: bool = False
    ) -> Tensor:
        """Figure 1: rolls the latent h forward and compares it with what really followed."""
        args = self.args
        variant = args.variant

        # 1. Predict the latents of steps 1 .. K from step 0 and the actions.
        latents = [h]
        for k in range(args.jumps):
            latents.append(self.transition(latents[k], batch.actions[k]))

        # 2. Choose the T steps that count. SPR leaves out k = 0, unless there are no jumps.
        first = 1 if variant.objective == "byol" and args.jumps > 0 else 0
        steps = slice(first, args.jumps + 1)
        mask = batch.mask[steps]  # [T, B]
        if not variant.masked:
            mask = torch.ones_like(mask)

        # 3. Embed the predictions, and the observations that followed.
        predicted = self.predictor(self.online.project(torch.cat(latents[steps])))
        predicted = predicted.unflatten(0, mask.shape)  # [T, B, D]
        branch = self.target if args.stop_gradient else self.online  # Table 1
        observed = branch.project(branch.encoder(augment(replay, batch.stacks[steps])))
        observed = observed.unflatten(0, mask.shape)  # [T, B, D]
        if measure:
            logged |= embedding_metrics(predicted[-1], observed[-1])

        # 4. Compare them. A new objective gets its branch here, and may add to `logged`.
        if variant.objective == "byol":
            weights = batch.weights if variant.weighted else torch.ones_like(batch.weights)
            return spr_loss(byol_loss(predicted, observed), mask, weights)
        if variant.objective == "barlow":
            return sum_over_jumps(barlow_loss(predicted, observed, mask, args.barlow_lambda))
        if variant.objective == "vicreg":
            return sum_over_jumps(vicreg_loss(predicted, observed, mask, args.covariance_weight))
        if variant.objective == "infonce":
            return sum_over_jumps(infonce_loss(predicted, observed, mask))
        if variant.objective == "sigreg":
            directions = torch.randn(predicted.shape[-1], DIRECTIONS, device=predicted.device)
            return sum_over_jumps(sigreg_loss(predicted, observed, mask, directions))
        raise ValueError(f"Agent.ssl_loss has no branch for the objective {variant.objective!r}")

    def loss(
        self, replay: ReplayBuffer, batch: Batch, measure: bool = False
    ) -> tuple[dict[str, Tensor], Tensor]:
        """The losses by name, and each sample's KL divergence. Both terms share one latent h."""
        h = self.online.encoder(augment(replay, batch.stacks[0]))
        cross_entropy, kl = self.rl_loss(h, replay, batch)
        rl = (batch.weights * cross_entropy).mean()
        losses = {"rl": rl, "total": rl}
        if self.args.variant.objective != "none":
            losses["ssl"] = self.ssl_loss(h, replay, batch, logged=losses, measure=measure)
            losses["total"] = rl + self.args.ssl_weight * losses["ssl"]
        return losses, kl

    def update(self, replay: ReplayBuffer, beta: Tensor) -> dict[str, Tensor]:
        # 1. Sample by priority, and compute the losses under fresh noise.
        batch = replay.batch(replay.draw(self.args.batch_size), beta)
        draw_noise(self.online)
        losses, kl = self.loss_fn(replay, batch)

        # 2. Descend. As in SPR's code, each network's gradient is clipped separately.
        self.optimizer.zero_grad()
        losses["total"].backward()
        losses["grad_norm"] = nn.utils.clip_grad_norm_(self.online.parameters(), MAX_GRAD_NORM)
        for group in list(self.transition.parameters()), list(self.added.values()):
            if any(x.grad is not None for x in group):  # your loss may use either, or neither
                nn.utils.clip_grad_norm_(group, MAX_GRAD_NORM)
        self.optimizer.step()

        # 3. The KL divergences are the new priorities.
        replay.prioritise(batch.rows, kl**PRIORITY_EXPONENT)

        # 4. Move the target network. It also gets a copy of the noisy layers' current noise.
        for old, new in zip(self.target.parameters(), self.online.parameters(), strict=True):
            old.lerp_(new.detach(), self.args.tau)
        for noise, last in zip(self.target.buffers(), self.online.buffers(), strict=True):
            noise.copy_(last)
        return {f"losses/{name}": value.detach() for name, value in losses.items()}


# --- Training ---

# Steps between measurements.
LOG_EVERY = 100
GRADIENTS_EVERY = 250
DIAGNOSE_EVERY = 10_000  # as in Figures 4 to 6 of Cagatan and Akgun


def main(args: Args | None = None) -> None:
    args = args or tyro.cli(Args)
    device = set_up(args)
    game = Game(make_env(args.env_id, args.sticky), args.seed)
    replay = ReplayBuffer(args, device)
    agent = Agent(args, gym.spaces.flatdim(game.env.action_space), device)

    # On a GPU, each of these is captured once as a CUDA graph, and then replayed.
    act = Graphed(agent.act, device, args.cudagraphs)
    add = Graphed(replay.add, device, args.cudagraphs)
    update = Graphed(partial(agent.update, replay), device, args.cudagraphs)
    gradients = Graphed(partial(measure_gradients, agent, replay), device, args.cudagraphs)

    with open_run(args, args.env_id, "model.pt", device) as run:
        resume(run, agent, game, replay, add)

        start = args.learning_starts
        random_actions = np.random.default_rng(args.seed).integers(agent.actions, size=start + 1)
        losses: dict[str, Tensor] = {}
        state = {"game": game, "replay": replay}  # what a checkpoint holds beside the agent
        for step in run.steps(args.total_timesteps, agent, eval_every=args.eval_every, **state):
            # 1. Choose an action. The noisy layers do the exploring.
            if step <= start:  # at step `start`, the network is still untrained
                action = int(random_actions[step])
            else:
                action = int(act(game.obs[None]))

            # 2. Learn. This comes before the emulator's step, which can then run beside the GPU.
            if step >= start:
                beta = importance_exponent(step, start)
                for _ in range(args.updates_per_step):
                    losses = update(beta)

            # 3. Take the action, and store it. Rewards are clipped, and a lost life counts as done.
            # experience is (frame, action, reward, done). episode is {} except at game over.
            experience, episode = game.step(action)
            add(*experience)

            # 4. Measure.
            run.log(episode)
            if run.every(LOG_EVERY) and losses:
                run.log(losses | replay_metrics(agent, replay))
            if run.every(GRADIENTS_EVERY) and losses:
                # fork_rng restores the random generators, so measuring does not change training.
                with torch.random.fork_rng([device] if run.gpu else []):
                    run.log(gradients(beta))
            if run.every(diagnose_interval(args)) and step >= start:
                with in_eval_mode(agent.online):
                    run.log(diagnose(agent.online, replay, args.dormant_threshold))
            if run.evaluates_at(run.step):
                run.log({"eval/episodic_return": np.mean(evaluate(agent, args)["returns"])})
                agent.train()

        if not run.finished:
            ssl = {"transition": agent.transition, "predictor": agent.predictor}
            run.save(
                run.weights, weights=agent.online, target=agent.target, **ssl, heads=agent.added
            )
        evaluate_and_finish(agent, run)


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
    """Grey 84x84 frames, minimal actions and unclipped rewards. A lost life does not reset it."""
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    rules: dict = {"repeat_action_probability": sticky, "max_num_frames_per_episode": MAX_FRAMES}
    screen: dict = {"frameskip": 1, "obs_type": "grayscale", "render_mode": "rgb_array"}
    env = gym.make(f"ALE/{game_name(env_id)}-v5", **rules, **screen)
    has_noop = env.get_wrapper_attr("get_action_meanings")()[0] == "NOOP"
    return gym.wrappers.AtariPreprocessing(env, NOOP_MAX if has_noop else 0, FRAME_SKIP)


def make_eval_envs(env_id: str, count: int, **options: Any) -> gym.vector.VectorEnv:
    """Copies of make_env's game, with stacked frames. ALE opens each with 0 to 29 no-ops."""
    rom = gym.spec(f"ALE/{game_name(env_id)}-v5").kwargs["game"]
    options |= {"stack_num": STACK, "frameskip": FRAME_SKIP, "num_threads": 1}
    return ale_py.AtariVectorEnv(rom, count, reward_clipping=False, use_fire_reset=False, **options)


class Game:
    """The game as training sees it: a lost life is terminal and clears the stack; play continues.

    The seed and the actions determine every frame, so a checkpoint stores those and no frames.
    """

    def __init__(self, env: gym.Env, seed: int) -> None:
        self.env = env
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
        """Returns (frame, action, clipped reward, done) for replay and, at game over, the score."""
        seen = self.obs[-1]
        frame, reward, terminated, truncated, info = self.env.step(action)
        done = terminated or truncated or info["lives"] < self.lives
        self.actions.append(action)
        self.checksum = zlib.crc32(seen.tobytes(), self.checksum)
        self.lives = info["lives"]
        self.score += float(reward)
        self.length += 1
        self.obs = np.concatenate([self.obs[1:], frame[None]])
        if done:
            self.obs[:-1] = 0

        episode = {}
        if terminated or truncated:
            episode = {"charts/episodic_return": self.score, "charts/episodic_length": self.length}
            self.restart()
        return (seen, action, float(np.sign(float(reward))), done), episode

    def state_dict(self) -> dict[str, Any]:
        return {"actions": torch.tensor(self.actions, dtype=torch.uint8), "checksum": self.checksum}

    def play_back(self, state: dict[str, Any]) -> Iterator[tuple[tuple, dict[str, float]]]:
        """Repeats the steps of a state_dict."""
        yield from map(self.step, progress(state["actions"].tolist(), "playing back", leave=False))
        if self.checksum != state["checksum"]:
            sys.exit("error: the saved actions now give other frames; use the same ale-py version")


def resume(run: "Run", agent: Agent, game: Game, replay: ReplayBuffer, add: Callable) -> None:
    """Loads the checkpoint or the finished model in the run folder, if there is one."""
    if run.finished:
        agent.online.load_state_dict(run.saved["weights"])
    elif run.saved:
        for experience, _ in game.play_back(run.saved["game"]):
            add(*experience)
        replay.load_state_dict(run.saved["replay"])
        run.restore(agent)


# --- Evaluation ---


def play(agent: Agent, obs: np.ndarray, epsilon: float, rng: np.random.Generator) -> np.ndarray:
    """Epsilon-greedy actions for a batch of observations, with the noise off."""
    actions = agent.eval().act(torch.as_tensor(obs, device=agent.atoms.device)).cpu().numpy()
    random = rng.integers(agent.actions, size=len(obs))
    return np.where(rng.random(len(obs)) < epsilon, random, actions)


def start_game(args: Args, seed: int) -> tuple[gym.vector.VectorEnv, np.ndarray]:
    cap = {"max_num_frames_per_episode": args.eval_max_frames}
    env = make_eval_envs(args.env_id, 1, repeat_action_probability=args.sticky, **cap)
    return env, env.reset(seed=seed)[0][0]


def step_together(pool: ThreadPoolExecutor, envs: list, actions: np.ndarray) -> list[tuple]:
    """Steps every emulator. Each thread gets its whole share as one task, since tasks cost time."""
    shares = np.array_split(range(len(envs)), min(len(envs), torch.get_num_threads()))
    stepped = pool.map(lambda share: [envs[i].step(actions[i : i + 1]) for i in share], shares)
    return [step for share in stepped for step in share]


def evaluate(agent: Agent, args: Args, epsilon: float = EVAL_EPSILON) -> dict[str, Any]:
    """Plays the episodes side by side. Each has its own emulator, which stops when it ends."""
    rng = np.random.default_rng(args.seed)
    seeds = (rng.integers(2**30) + np.arange(args.eval_episodes)).tolist()
    returns = [0.0] * len(seeds)
    capped = 0
    bar = progress(None, "evaluating", total=len(seeds), unit="episode", leave=False)
    with bar, ThreadPoolExecutor(torch.get_num_threads()) as pool:
        envs, first_obs = zip(*pool.map(partial(start_game, args), seeds), strict=True)
        playing = dict(enumerate(first_obs))  # the observation of each unfinished episode
        while playing:
            episodes = list(playing)
            actions = play(agent, np.stack(list(playing.values())), epsilon, rng)
            steps = step_together(pool, [envs[i] for i in episodes], actions)
            for i, (obs, reward, terminated, truncated, _) in zip(episodes, steps, strict=True):
                returns[i] += float(reward[0])
                playing[i] = obs[0]
                if terminated[0] or truncated[0]:
                    capped += not terminated[0]
                    del playing[i]
            bar.update(len(episodes) - len(playing))
    return {"returns": returns, "capped_episodes": capped}


def evaluate_and_finish(agent: Agent, run: "Run") -> None:
    args = run.args
    outcome = evaluate(agent, args)
    score = np.mean(outcome["returns"])
    run.log({"eval/episodic_return": score})
    if args.capture_video:
        record_video(agent, args, run.folder / "video.gif")
    protocol = {"sticky_actions": args.sticky, "max_frames": args.eval_max_frames}
    outcome["protocol"] = protocol | {"frame_skip": FRAME_SKIP, "action_set": "minimal"}
    summary = f"Mean return over {args.eval_episodes} episodes: {score:.1f}"
    run.finish(summary, ["gymnasium", "ale-py"], **outcome)


def record_video(agent: Agent, args: Args, path: Path) -> None:
    """At most five minutes of one more episode. As in training, a lost life clears the stack."""
    game = Game(make_env(args.env_id, args.sticky), args.seed)
    rng = np.random.default_rng(args.seed)
    frames: list[Image.Image] = []
    episode: dict[str, float] = {}
    while not episode and len(frames) < 5 * 60 * 60 // FRAME_SKIP:
        frames.append(Image.fromarray(np.asarray(game.env.render())))
        _, episode = game.step(int(play(agent, game.obs[None], EVAL_EPSILON, rng)[0]))
    with atomic(path) as file:
        frames[0].save(file, "GIF", save_all=True, append_images=frames[1:], duration=70, loop=0)


# --- Diagnostics (appendix G) ---


def spread_rows(replay: ReplayBuffer, most: int) -> Tensor:
    """Rows spread evenly over those that can be sampled. Measuring must draw no random number."""
    rows = replay.priorities.nonzero()[:, 0]
    return rows[:: math.ceil(len(rows) / most)]


@torch.no_grad()
def replay_metrics(agent: Agent, replay: ReplayBuffer) -> dict[str, Tensor]:
    """The greedy action's mean Q-value on some replayed states, and the largest priority."""
    log_p = agent.eval().online(replay.plain_obs(spread_rows(replay, most=32)))
    agent.train()
    q = q_values(log_p, agent.atoms).amax(dim=1).mean()
    return {"losses/q_values": q, "charts/max_priority": replay.priorities.max()}


def measure_gradients(agent: Agent, replay: ReplayBuffer, beta: Tensor) -> dict[str, Tensor]:
    """The gradients' norms and the embeddings' health, on a batch that is not learned from."""
    batch = replay.batch(replay.draw(agent.args.batch_size), beta)
    losses, _ = agent.loss(replay, batch, measure=True)
    diagnostics = {tag: x for tag, x in losses.items() if tag.startswith("diagnostics/")}
    return gradient_norms(agent, losses) | diagnostics


def gradient_norms(agent: Agent, losses: dict[str, Tensor]) -> dict[str, Tensor]:
    """How hard each weighted term of the loss pulls on the encoder: the norm of its gradient."""
    terms = {"gradients/rl": losses["rl"]}
    if "ssl" in losses:
        terms["gradients/ssl"] = agent.args.ssl_weight * losses["ssl"]
    encoder = [p for p in agent.online.encoder.parameters() if p.requires_grad]
    norms = {}
    for tag, term in terms.items():
        if encoder and term.requires_grad:  # a copy of this script may freeze either
            grads = torch.autograd.grad(term, encoder, retain_graph=True, materialize_grads=True)
            norms[tag] = nn.utils.get_total_norm(grads)
    return norms


@torch.no_grad()
def embedding_metrics(predicted: Tensor, observed: Tensor) -> dict[str, Tensor]:
    """Of one jump's embeddings [B, D]. Unlike the losses, these mean the same for every --ssl."""
    metrics = {"diagnostics/agreement": agreement(predicted, observed)}
    for name, z in {"prediction": predicted, "target": observed}.items():
        directions = F.normalize(z, dim=1)  # their spread is 0 if all are equal, and at most 1
        metrics[f"diagnostics/{name}_spread"] = directions.var(dim=0, correction=0).sum().sqrt()
    return metrics


@torch.no_grad()
def agreement(z_a: Tensor, z_b: Tensor) -> Tensor:
    """The correlation of two batches [B, D]: 1 if they are equal, and 0 if they are unrelated."""
    z_a = z_a - z_a.mean(dim=0)
    z_b = z_b - z_b.mean(dim=0)
    return F.cosine_similarity(z_a.flatten(), z_b.flatten(), dim=0)


def diagnose_interval(args: Args) -> int:
    """A short run gets about ten points, each at a step that has checked the losses for NaN."""
    tenth = math.ceil(args.total_timesteps / 10 / LOG_EVERY) * LOG_EVERY
    return min(tenth, DIAGNOSE_EVERY)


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
    """Of the encoder's output and the head's two hidden layers, with no noise or augmentation."""
    h = network.encoder(replay.plain_obs(spread_rows(replay, most=2048)))  # our number of states
    value, advantage = network.project(h).relu().chunk(2, dim=1)
    metrics = {}
    for name, x in {"encoder": h.flatten(1), "value": value, "advantage": advantage}.items():
        metrics[f"diagnostics/srank_{name}"] = srank(x)
        metrics[f"diagnostics/dormant_{name}"] = dormant_share(x, threshold)
    return metrics


# --- Checking the flags ---

# A pattern for the flags that leave the method as it is, and so may differ when a run is resumed.
FREE_FLAGS = r"run_dir|cuda|cudagraphs|compile|torch_deterministic|checkpoint_every|track|wandb_\w+"
FREE_FLAGS += r"|eval_\w+|capture_video|dormant_threshold"


def check_args(args: Args) -> None:
    """Completes names and paths, and refuses bad values. A flag not listed here is not checked."""
    args.env_id = f"{game_name(args.env_id)}NoFrameskip-v4"
    args.run_dir = as_path(args.run_dir)
    name = f"spr-{args.ssl}"
    if args.jumps == 0:
        name += "-zerojump"
    if not args.stop_gradient:
        name += "-nostopgrad"
    if args.sticky_actions:
        name += "-sticky"
    args.exp_name = args.exp_name or name
    require(args, "seed", "jumps", "dormant_threshold", least=0)
    require(args, "ssl_weight", "barlow_lambda", "covariance_weight", least=0)
    require(args, "gamma", least=0, most=1)
    require(args, "learning_rate", "tau", least=1e-12, most=1)
    require(args, "updates_per_step", "n_step", "checkpoint_every", least=1)
    require(args, "eval_episodes", "eval_every", "eval_max_frames", least=1)
    require(args, "batch_size", least=2)  # for batch statistics
    require(args, "learning_starts", "buffer_size", least=max(args.n_step, args.jumps) + STACK)
    if args.variant.objective == "none" and args.ssl_weight:
        raise ValueError("--ssl none has no loss for --ssl-weight to weigh")
    if args.total_timesteps <= args.learning_starts:
        raise ValueError("--total-timesteps must exceed --learning-starts, to learn anything")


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
