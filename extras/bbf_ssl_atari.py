# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "ale-py>=0.12.1", "gymnasium>=1.4", "numpy", "opencv-python-headless", "pillow",
#     "tensorboard", "torch>=2.11", "tqdm", "tyro>=1.0.16",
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

Shapes: B batch, K jumps, T steps in the loss, A actions, Z atoms, D embedding width.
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
    # An update takes this many batches of 32. With 2 there are half as many updates, so tau and
    # the weight decay are doubled, to move the weights as far in each step.
    batches: int
    bbf_weight: float = 1.0
    sr_spr_weight: float = 1.0


# fmt: off
AGENTS = {
    #                encoder   width hidden ratio shrink n_step    gamma          decay
    "bbf":    Recipe("impala", 4,    2048,  2,    0.5,   (10, 3),  (0.97, 0.997), 0.1),
    "sr-spr": Recipe("nature", 1,    512,   8,    0.8,   (10, 10), (0.99, 0.99),  0.0),
}
# The weights other than BYOL's are ours, and untested: they are scaled from those that suit SPR.
VARIANTS = {
    #                     objective  masked weighted batches SSL weight in BBF, SR-SPR
    "byol":       Variant("byol",    True,  True,    1,      5.0,  5.0),  # the official agents
    "naked":      Variant("byol",    False, False,   1,      5.0,  5.0),
    "naked-non":  Variant("byol",    True,  False,   1,      5.0,  5.0),
    "naked-prio": Variant("byol",    False, True,    1,      5.0,  5.0),
    "barlow":     Variant("barlow",  False, False,   2,      1e-4, 1.5e-3),
    "vicreg":     Variant("vicreg",  False, False,   2,      4e-3, 2e-3),  # VICReg-High
    "infonce":    Variant("infonce", False, False,   2,      0.05, 0.02),
    "sigreg":     Variant("sigreg",  False, False,   2,      0.09, 0.1),
    "none":       Variant("none",    False, False,   1,      0.0,  0.0),
}
# fmt: on

# These four are for batches of 32.
BATCH_SIZE = 32
RESET_UPDATES = 40_000  # between resets
ANNEALING_UPDATES = 10_000  # over which n and gamma move, after each reset
TAU = 0.005  # how far the target network moves toward the online one after each update

NO_RESETS_AFTER = 100_000  # steps, less one interval in which to recover
EXPLORING_STEPS = 2_001  # over which epsilon falls from 1 to 0, once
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
NOOP_MAX = 30  # an episode starts with up to so many idle frames
MAX_FRAMES = 108_000  # emulator frames after which an episode is cut off: 30 minutes
STICKY = 0.25  # with sticky actions, the chance that one repeats (Machado et al., 2018)


@dataclass
class Args:
    """BBF and SR-SPR on Atari 100k, with a choice of self-supervised loss."""

    # The agent and its self-supervised loss.
    agent: Literal[tuple(AGENTS)] = "bbf"  # type: ignore[valid-type]
    """the agent. Where a flag below has two defaults, they are BBF's and then SR-SPR's"""
    ssl: Literal[tuple(VARIANTS)] = "byol"  # type: ignore[valid-type]
    """byol is SPR's own loss, and naked is byol without its terminal mask and priority weights.
    The suffix -non adds the mask, and -prio adds the weights."""
    ssl_weight: float | None = None
    """the SSL loss's weight (if unset: 5 for BYOL; for the others our own, in VARIANTS)"""
    jumps: int = 5
    """K, the steps predicted"""
    barlow_lambda: float = 0.0051
    """lambda in equation 1; the value is that of Barlow Twins' code"""
    covariance_weight: float = 10.0
    """beta in equation 8; the value is our own, for VICReg-High"""

    # The game and the budget.
    env_id: str = "PongNoFrameskip-v4"
    """the game, in any usual spelling"""
    total_timesteps: int = 100_000
    """agent steps, of 4 frames each; replay keeps them all"""
    sticky_actions: bool = False
    """repeat the last action a quarter of the time, in evaluation too; the paper does not"""

    # Updates, resets and networks.
    learning_starts: int = 2_000
    """the last step with no update, near which epsilon starts to fall"""
    replay_ratio: int | None = None
    """updates for each step, halved for losses other than BYOL (if unset: 2; 8)"""
    reset_interval: int | None = None
    """steps between resets (if unset: 40,000 over the replay ratio)"""
    batch_size: int | None = None
    """samples in an update; it changes nothing else (if unset: 32; 64 if updates are halved)"""
    learning_rate: float = 1e-4
    """AdamW's step size"""
    weight_decay: float | None = None
    """AdamW's, which spares the biases (if unset: 0.1; 0; doubled if the updates are halved)"""
    tau: float | None = None
    """the target network's rate (if unset: 0.005; doubled if the updates are halved)"""
    n_step: int | None = None
    """a fixed number of rewards summed before bootstrapping (if unset: from 10 to 3; 10)"""
    gamma: float | None = None
    """a fixed discount (if unset: from 0.97 to 0.997; 0.99)"""
    width: int | None = None
    """multiplies the encoder's channels (if unset: 4; 1)"""
    hidden: int | None = None
    """units in the projection (if unset: 2,048; 512)"""
    early_bootstrap: bool = False
    """reproduce the official code's bug, which bootstraps from the state after n - 1 steps"""
    prioritized: bool = False
    """replay by priority; the official code means to, but in effect draws uniformly"""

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
    """the relative activity up to which a unit is dormant (the value is ours)"""

    # The run and its folder.
    exp_name: str | None = None
    """the name in the run folder and in reports (if unset: the agent and the variant)"""
    seed: int = 1
    """seeds the networks, the resets, the sampling and the emulator"""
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
        recipe = AGENTS[self.agent]
        variant = self.variant
        if self.replay_ratio is None:
            self.replay_ratio = recipe.replay_ratio
        require(self, "replay_ratio", least=1)
        defaults = {
            "reset_interval": RESET_UPDATES // self.replay_ratio,
            "batch_size": BATCH_SIZE * variant.batches,
            "weight_decay": recipe.weight_decay * variant.batches,
            "tau": TAU * variant.batches,
            "width": recipe.width,
            "hidden": recipe.hidden,
            "ssl_weight": variant.bbf_weight if self.agent == "bbf" else variant.sr_spr_weight,
        }
        for name, value in defaults.items():
            if getattr(self, name) is None:  # a flag left unset takes the tables' value
                setattr(self, name, value)
        check_args(self)

    @property
    def variant(self) -> Variant:
        return VARIANTS[self.ssl]

    @property
    def n_steps(self) -> tuple[int, int]:
        """After a reset, and ANNEALING_UPDATES later."""
        return AGENTS[self.agent].n_step if self.n_step is None else (self.n_step, self.n_step)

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
    """With an interval of 20,000, the resets come at steps 20,002, 40,003 and 60,004.

    As in the official code, each is one step late, and none comes within an interval of step
    100,000. A shorter run thus resets when a whole one does. A longer run keeps resetting.
    """
    end = max(NO_RESETS_AFTER, args.total_timesteps)
    last = min(end + 1 - args.reset_interval, args.total_timesteps - 1)
    return range(args.reset_interval + 2, last + 1, args.reset_interval + 1)


def annealed(args: Args, progress: Tensor) -> tuple[Tensor, Tensor]:
    """n and gamma. As progress goes from 0 to 1, n and 1 - gamma each move exponentially."""

    def between(start: float, end: float) -> Tensor:
        return start * (end / start) ** progress.clamp(max=1)

    first, last = AGENTS[args.agent].gamma if args.gamma is None else (args.gamma, args.gamma)
    gamma = 1 - between(1 - first, 1 - last)
    n = between(*args.n_steps).round()
    return n.long(), gamma.float()


def exploration(step: int, learning_starts: int) -> float:
    """Epsilon: 1 up to the step before --learning-starts, and then falling linearly to 0."""
    progress = (step - (learning_starts - 1)) / EXPLORING_STEPS
    return float(np.clip(1 - progress, 0, 1))


# --- The self-supervised losses ---
# The embeddings z are [..., B, D], and each loss gives [...]: one value for each jump. A mask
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
        self.stage1 = ImpalaStage(STACK, 16 * width)
        self.stage2 = ImpalaStage(16 * width, 32 * width)
        self.stage3 = ImpalaStage(32 * width, 32 * width)

    def forward(self, obs: Tensor) -> Tensor:  # [B, STACK, 84, 84] -> [B, C, 11, 11]
        return renormalise(self.stage3(self.stage2(self.stage1(obs))).relu())


class NatureEncoder(nn.Module):
    """SR-SPR's (Mnih et al., 2015), padded as in JAX. It takes a side of 84 to 21 and 11."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(STACK, 32 * width, kernel_size=8, stride=4, padding=2)
        self.conv2 = nn.Conv2d(32 * width, 64 * width, kernel_size=4, stride=2)
        self.conv3 = nn.Conv2d(64 * width, 64 * width, kernel_size=3, padding=1)

    def forward(self, obs: Tensor) -> Tensor:  # [B, STACK, 84, 84] -> [B, C, 11, 11]
        x = self.conv1(obs).relu_()
        x = self.conv2(F.pad(x, (1, 2, 1, 2))).relu_()
        return renormalise(self.conv3(x).relu_())


ENCODERS: dict[str, Any] = {"impala": ImpalaEncoder, "nature": NatureEncoder}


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
    def __init__(self, encoder: str, width: int, hidden: int, actions: int) -> None:
        super().__init__()
        self.encoder = ENCODERS[encoder](width)
        self.latent_shape = latent_shape(self.encoder)
        self.projection = nn.Linear(self.latent_shape.numel(), hidden)
        self.value = nn.Linear(hidden, ATOMS)
        self.advantage = nn.Linear(hidden, actions * ATOMS)

    def project(self, h: Tensor) -> Tensor:  # [N, C, H, W] -> [N, D]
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

    def forward(self, h: Tensor, action: Tensor) -> Tensor:  # [B, C, H, W], [B] -> h's shape
        planes = self.one_hot[action][..., None, None].expand(-1, -1, *h.shape[2:])  # [B, A, H, W]
        x = torch.cat([h, planes.contiguous(memory_format=torch.channels_last)], dim=1)
        return renormalise(self.conv2(self.conv1(x).relu_()).relu_())


# --- Replay and augmentation ---


class Batch(NamedTuple):
    rows: Tensor  # [B], the sampled places in the replay buffer
    stacks: Tensor  # [K + 1, B, STACK], the rows of the frames in o_0 .. o_K
    next_stacks: Tensor  # [B, STACK], those in the observation to bootstrap from
    actions: Tensor  # [K + 1, B]
    returns: Tensor  # [B], n-step
    discounts: Tensor  # [B], gamma^n, or 0 after a terminal
    mask: Tensor  # [K + 1, B], the terminal mask M
    weights: Tensor  # [B], the importance weights omega; all 1 without --prioritized


class ReplayBuffer(nn.Module):
    """Every step of the run. A row is a frame, the action taken on seeing it, its reward and done.

    The first STACK - 1 rows stay blank. They stand for the frames before a life begins.
    """

    def __init__(self, args: Args, device: torch.device) -> None:
        super().__init__()
        self.args = args
        self.horizon = max(*args.n_steps, args.jumps)  # rows a sample needs after its own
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
        """Draws rows in proportion to priority. float32 could pick a row whose priority is 0."""
        total = self.priorities.cumsum(dim=0, dtype=torch.float64)
        points = total[-1] * torch.rand(batch_size, dtype=total.dtype, device=total.device)
        return torch.searchsorted(total, points, right=True).clamp(max=len(total) - 1)

    def prioritise(self, rows: Tensor, priorities: Tensor) -> None:
        """A row drawn twice gets its larger priority. On a GPU, assigning would be a race."""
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
        terminals_before = terminals_so_far - dones
        alive = terminals_before == 0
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


@torch.no_grad()
def move_toward(target: nn.Module, online: nn.Module, tau: Any) -> None:
    """The target update: target += tau * (online - target), where tau is a number or a tensor."""
    for old, new in zip(target.parameters(), online.parameters(), strict=True):
        old.lerp_(new, tau)


class Agent(nn.Module):
    def __init__(self, args: Args, actions: int, device: torch.device) -> None:
        super().__init__()
        self.args = args
        self.actions = actions  # their number, A
        self.atoms = nn.Buffer(torch.linspace(-V_MAX, V_MAX, ATOMS), persistent=False)
        self.updates = nn.Buffer(torch.zeros((), dtype=torch.float64))  # since the last reset

        self.online = QNetwork(AGENTS[args.agent].encoder, args.width, args.hidden, actions)
        self.transition: nn.Module = nn.Identity()
        if args.variant.objective != "none":
            self.transition = Transition(self.online.latent_shape[0], actions)
        self.predictor: nn.Module = nn.Identity()
        if args.variant.objective in ("byol", "infonce"):
            self.predictor = nn.Linear(args.hidden, args.hidden)
        for network in self.online, self.transition, self.predictor:
            shrink_and_perturb(network, shrink=0)  # the official initialisation, not torch's
        self.target = copy.deepcopy(self.online).requires_grad_(False)
        self.to(device)

        ours = "online.", "target.", "transition.", "predictor.", "updates"
        tensors = self.state_dict(keep_vars=True).items()
        self.added = {name: x for name, x in tensors if not name.startswith(ours)}  # your own heads
        self.added_at_first = {name: x.detach().clone() for name, x in self.added.items()}
        trained = [p for p in self.parameters() if p.requires_grad]
        groups = [
            {"params": [p for p in trained if p.ndim > 1], "weight_decay": args.weight_decay},
            {"params": [p for p in trained if p.ndim <= 1]},
        ]
        self.optimizer = adam(groups, args.learning_rate, eps=ADAM_EPS, decoupled_weight_decay=True)
        self.loss_fn = compiled(self.loss, args)

    @torch.no_grad()
    def act(self, obs: Tensor) -> Tensor:
        """Greedy, by the target network: uint8 [B, STACK, 84, 84] -> [B]."""
        with in_eval_mode(self.target):
            return greedy(self.target(obs / 255), self.atoms)

    def rl_loss(self, embedding: Tensor, replay: ReplayBuffer, batch: Batch) -> Tensor:
        """Each sample's cross-entropy to the n-step, double-Q target."""
        with torch.no_grad():  # the online network picks the next action; the target values it
            next_obs = augment(replay, batch.next_stacks)
            best = greedy(self.online(next_obs), self.atoms)
            next_p = of_action(self.target(next_obs), best).exp()
            target = c51_target(next_p, batch.returns, batch.discounts, self.atoms)
        log_p = of_action(self.online.head(embedding), batch.actions[0])
        return -(target * log_p).sum(dim=1)

    def ssl_loss(
        self, z: Tensor, replay: ReplayBuffer, batch: Batch, logged: dict, measure: bool = False
    ) -> Tensor:
        """Compares the embeddings z [K + 1, B, D] of steps 0 .. K with what really followed."""
        args = self.args
        variant = args.variant

        # 1. Choose the steps that count. BYOL gives k = 0 no weight.
        first = 1 if variant.objective == "byol" else 0
        mask = batch.mask[first:]  # [T, B]
        if not variant.masked:
            mask = torch.ones_like(mask)

        # 2. Predict, and have the target network embed a fresh view of each observation.
        predicted = self.predictor(z[first:])  # [T, B, D]
        observed = self.target.project(self.target.encoder(augment(replay, batch.stacks[first:])))
        observed = observed.unflatten(0, mask.shape)  # [T, B, D]
        if measure:
            logged |= embedding_metrics(predicted[-1], observed[-1])

        # 3. Compare them. A new objective gets its branch here, and may add to `logged`.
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
        """The losses by name, and each sample's cross-entropy."""
        args = self.args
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
            losses["ssl"] = self.ssl_loss(embeddings, replay, batch, logged=losses, measure=measure)
            losses["total"] = rl + args.ssl_weight * losses["ssl"]
        return losses, cross_entropy.detach()

    def n_and_gamma(self) -> tuple[Tensor, Tensor]:
        """The return's length and the discount, at this many updates since the last reset."""
        progress = self.updates * self.args.variant.batches / ANNEALING_UPDATES
        return annealed(self.args, progress)

    def update(self, replay: ReplayBuffer) -> dict[str, Tensor]:
        args = self.args

        # 1. Sample. n and gamma are tensors, so that a CUDA graph follows them.
        n, gamma = self.n_and_gamma()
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
        """Everything changes in place, so the CUDA graph of the update stays valid."""
        shrink = AGENTS[self.args.agent].shrink
        self.online.reset(shrink)
        self.target.reset(shrink)  # from its own weights, and with a draw of its own
        shrink_and_perturb(self.transition, shrink)
        shrink_and_perturb(self.predictor, shrink=0)
        self.load_state_dict(self.added_at_first, strict=False)  # your own heads
        for state in self.optimizer.state.values():  # Adam's moments and its count
            for value in state.values():
                value.zero_()
        self.updates.zero_()


# --- Training ---

# Steps between measurements.
LOG_EVERY = 100
GRADIENTS_EVERY = 250
DIAGNOSE_EVERY = 10_000  # as in Figures 4 to 6 of Cagatan and Akgun


def main(args: Args | None = None) -> None:
    args = args or tyro.cli(Args)
    device = set_up(args)
    warn_of_settings(args, device)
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
        if run.finished:  # resume has loaded the online network, but it is the target that plays
            agent.target.load_state_dict(run.saved["target"])

        total = args.total_timesteps
        rng = np.random.default_rng(args.seed)  # drawn in advance, so that runs resume
        coins = rng.random(total)
        random_actions = rng.integers(agent.actions, size=total)
        losses: dict[str, Tensor] = {}
        state = {"game": game, "replay": replay}  # what a checkpoint holds beside the agent
        for step in run.steps(total, agent, eval_every=args.eval_every, **state):
            # 1. Learn.
            if step > args.learning_starts:
                for _ in range(args.replay_ratio // args.variant.batches):
                    losses = update()

            # 2. Reset, if it is due. The replay buffer is kept.
            if step in reset_steps(args):
                agent.reset()

            # 3. Choose an action, take it, and store what happened.
            action = int(act(game.obs[None]))
            epsilon = exploration(step, args.learning_starts)
            if coins[step] < epsilon:
                action = int(random_actions[step])
            # experience is (frame, action, reward, done). episode is {} except at game over.
            experience, episode = game.step(action)
            add(*experience)

            # 4. Measure.
            run.log(episode)
            if run.every(LOG_EVERY):
                run.log({"charts/epsilon": epsilon})
            if run.every(LOG_EVERY) and losses:
                run.log(losses | replay_metrics(agent, replay))
            if run.every(GRADIENTS_EVERY) and losses:
                # fork_rng restores the random generators, so measuring does not change training.
                with torch.random.fork_rng([device] if run.gpu else []):
                    run.log(gradients())
            if run.every(diagnose_interval(args)) and step > args.learning_starts:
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


def start_game(args: Args, seed: int) -> tuple[gym.vector.VectorEnv, np.ndarray, int]:
    cap = {"max_num_frames_per_episode": args.eval_max_frames}
    env = make_eval_envs(args.env_id, 1, repeat_action_probability=args.sticky, **cap)
    obs, info = env.reset(seed=seed)
    return env, obs[0], info["lives"][0]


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
        envs, first_obs, first_lives = zip(*pool.map(partial(start_game, args), seeds), strict=True)
        lives = list(first_lives)
        playing = dict(enumerate(first_obs))  # the observation of each unfinished episode
        while playing:
            episodes = list(playing)
            actions = play(agent, np.stack(list(playing.values())), epsilon, rng)
            steps = step_together(pool, [envs[i] for i in episodes], actions)
            for i, (obs, reward, terminated, truncated, info) in zip(episodes, steps, strict=True):
                returns[i] += float(reward[0])
                kept = playing[i][1:] * (info["lives"][0] >= lives[i])  # a lost life blanks them
                playing[i] = np.concatenate([kept, obs[0, -1:]])
                lives[i] = info["lives"][0]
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


# --- Diagnostics (appendix G of Cagatan and Akgun) ---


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


def measure_gradients(agent: Agent, replay: ReplayBuffer) -> dict[str, Tensor]:
    """The gradients' norms and the embeddings' health, on a batch that is not learned from."""
    n, gamma = agent.n_and_gamma()
    batch = replay.batch(replay.draw(agent.args.batch_size), n, gamma)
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
    """The rank and dormant units of the encoder's output and the hidden layer, unaugmented."""
    chunks = spread_rows(replay, most=2048).split(256)  # our number, which bounds the rank
    h = torch.cat([network.encoder(replay.plain_obs(rows)) for rows in chunks])
    metrics = {}
    for name, x in {"encoder": h.flatten(1), "hidden": network.project(h).relu()}.items():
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
    name = f"{args.agent}-{args.ssl}"
    if args.replay_ratio != AGENTS[args.agent].replay_ratio:
        name += f"-rr{args.replay_ratio}"
    if args.prioritized:
        name += "-prioritized"
    if args.early_bootstrap:
        name += "-early"
    if args.sticky_actions:
        name += "-sticky"
    args.exp_name = args.exp_name or name
    require(args, "seed", "weight_decay", "dormant_threshold", least=0)
    require(args, "ssl_weight", "barlow_lambda", "covariance_weight", least=0)
    require(args, "gamma", least=0, most=0.999999)
    require(args, "learning_rate", "tau", least=1e-12, most=1)
    require(args, "reset_interval", "n_step", "jumps", "checkpoint_every", least=1)
    require(args, "eval_episodes", "eval_every", "eval_max_frames", least=1)
    require(args, "width", least=1, most=32)
    require(args, "hidden", least=1, most=16_384)
    require(args, "batch_size", least=2)  # for batch statistics
    require(args, "learning_starts", least=max(*args.n_steps, args.jumps))
    if args.replay_ratio % args.variant.batches:
        raise ValueError(f"--ssl {args.ssl} takes two batches at once; --replay-ratio must be even")
    twins = {"naked-prio": "naked", "naked-non": "byol"}  # when every importance weight is 1
    if args.ssl in twins and not args.prioritized:
        raise ValueError(f"without --prioritized, --ssl {args.ssl} is just --ssl {twins[args.ssl]}")
    if args.early_bootstrap and args.n_step == 1:
        raise ValueError("--early-bootstrap with --n-step 1 would make a state its own target")
    if args.variant.objective == "none" and args.ssl_weight:
        raise ValueError("--ssl none has no loss for --ssl-weight to weigh")
    if args.total_timesteps <= args.learning_starts + 1:
        raise ValueError("--total-timesteps must exceed --learning-starts + 1, to learn anything")


def warn_of_settings(args: Args, device: torch.device) -> None:
    if not reset_steps(args):
        print("warning: this run is too short for a reset; see --reset-interval", file=sys.stderr)
    if device.type == "cpu":
        print("warning: on a CPU, a whole run takes days (SR-SPR) or weeks (BBF)", file=sys.stderr)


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
