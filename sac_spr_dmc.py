# /// script
# requires-python = ">=3.11,<3.13"
# dependencies = [
#     "dm_control>=1.0.54", "numpy", "pillow", "tensorboard", "torch>=2.11", "tqdm", "tyro>=1.0.16",
# ]
# ///
"""SAC from pixels on DMControl 100k, with PlayVirtual or a choice of self-supervised loss.

SAC learns from random crops. A forward model rolls the encoder's latent K steps ahead, and a
self-supervised loss pulls each prediction toward the target encoding of what really came next.
PlayVirtual adds a backward model, which must undo rollouts of random actions.

Cagatan and Akgun, "Uncovering RL Integration in SSL Loss", https://arxiv.org/abs/2410.17428

    python sac_spr_dmc.py --ssl vicreg --env-id cheetah-run

Shapes: B batch, K jumps, M virtual trajectories, A action dimensions, D latent width, H image side.

The method runs from here to the end of main: settings, equations, networks, replay, Agent and the
loop. After it come the environment, evaluation and what every script has.
"""

import copy
import ctypes
import ctypes.util
import difflib
import fcntl
import gc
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
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, fields
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO, Literal, NamedTuple, TextIO

import numpy as np
import torch
import torch._dynamo  # loads triton, which segfaults under Mesa if it comes after dm_control
import torch.nn.functional as F
import tyro
from PIL import Image
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

# --- Settings: those of PlayVirtual's code (Yu et al., 2021), unless noted ---


class Variant(NamedTuple):
    objective: str  # its branch in Agent.ssl_loss
    predictor: bool
    cycles: bool  # PlayVirtual's backward model and virtual trajectories


# fmt: off
VARIANTS = {
    #                      objective  predictor cycles      Table 4's column
    "byol":        Variant("byol",    True,     False),   # SPR
    "playvirtual": Variant("byol",    True,     True),    # Virtual
    "barlow":      Variant("barlow",  False,    False),   # Barlow
    "barlow-pred": Variant("barlow",  True,     False),   # Barlow+Pred
    "vicreg":      Variant("vicreg",  False,    False),   # VICReg
    "vicreg-pred": Variant("vicreg",  True,     False),   # VICReg+Pred
    "infonce":     Variant("infonce", True,     False),   # ours
    "sigreg":      Variant("sigreg",  False,    False),   # ours
    "none":        Variant("none",    False,    False),   # SAC on random crops
}
TASKS = {
    #                   action repeat, learning rate
    "ball_in_cup-catch": (4, 1e-3),
    "cartpole-swingup":  (8, 1e-3),
    "cheetah-run":       (4, 2e-4),
    "finger-spin":       (2, 1e-3),
    "reacher-easy":      (4, 1e-3),
    "walker-walk":       (2, 1e-3),
}
# fmt: on
OTHER_TASKS = (2, 1e-3)  # our choice

# VICReg's own weights in equation 8 (Bardes et al., 2022). Its beta is --covariance-weight.
VARIANCE_WEIGHT = 25  # alpha
INVARIANCE_WEIGHT = 25  # gamma
TARGET_STD = 1  # gamma in equation 3: the least standard deviation that costs nothing
VARIANCE_EPS = 1e-4  # epsilon in equation 4
BARLOW_EPS = 1e-5  # of the batch norm in Barlow Twins' code

# PlayVirtual's code: its losses, its augmentation and its SAC.
NORMALIZE_EPS = 1e-3  # the least length by which an embedding is divided
CYCLE_WARM_UP = 50_000  # control steps over which the cycle loss's weight rises
SSL_MAX_GRAD_NORM = 10
INTENSITY = 0.05  # the standard deviation of the random brightness
STACK = 3  # frames in an observation
LATENT = 50  # D
EPISODE = 1000  # control steps
LOG_STD_MIN = -10  # of the policy
LOG_STD_MAX = 2
ALPHA_START = 0.1  # the entropy's temperature
ALPHA_RATE = 1e-4  # and its Adam
ALPHA_BETAS = (0.5, 0.999)
ACTOR_EVERY = 2  # agent steps between updates of the actor and the targets
CRITIC_TAU = 0.01  # how far the target Q networks then move
ENCODER_TAU = 0.05  # and the target encoder and projector


@dataclass
class Args:
    """SAC from pixels on DMControl 100k, with PlayVirtual or a choice of self-supervised loss."""

    # The self-supervised loss.
    ssl: Literal[tuple(VARIANTS)] = "byol"  # type: ignore[valid-type]
    """the variant (Table 4); byol is SPR"""
    jumps: int = 6
    """K, the steps predicted"""
    ssl_batch_size: int = 128
    """sequences in a self-supervised update"""
    virtual_trajectories: int = 10
    """M, PlayVirtual's cycles from each sequence"""
    barlow_lambda: float = 0.0051
    """lambda in equation 1; the value is that of Barlow Twins' code"""
    covariance_weight: float = 10.0
    """beta in equation 8; the paper gives none for VICReg-High, so the value is ours"""

    # The task and the budget.
    env_id: str = "cheetah-run"
    """a task of the control suite, as domain-task"""
    total_timesteps: int = 100_000
    """control steps, repeated actions included"""
    action_repeat: int | None = None
    """control steps in an agent step (if unset: the benchmark's for its six tasks, or else 2)"""

    # SAC.
    learning_starts: int = 1_000
    """agent steps of random play before the first update"""
    buffer_size: int = 100_000
    """frames kept for replay"""
    batch_size: int = 512
    """transitions in a SAC update"""
    learning_rate: float | None = None
    """Adam's step size, halved for the SSL networks (if unset: 1e-3, or 2e-4 for cheetah-run)"""
    gamma: float = 0.99
    """the discount"""

    # The networks' sizes.
    image_size: int = 84
    """the side of a crop; frames are rendered 100 / 84 times as large"""
    filters: int = 64
    """channels of each convolution"""
    hidden_width: int = 1024
    """hidden units in the actor and the Q networks"""
    model_width: int = 512
    """hidden units in the forward and backward models"""
    projector_width: int = 100
    """hidden units in the projector and the predictor"""

    # Evaluation.
    eval_episodes: int = 10
    """episodes in each evaluation"""
    eval_every: int = 5_000
    """control steps between evaluations"""
    capture_video: bool = False
    """save an episode of the final policy as video.gif"""

    # The run and its folder.
    exp_name: str | None = None
    """the name in the run folder and in reports (if unset: sac- and the variant)"""
    seed: int = 1
    """seeds the networks, the sampling and the episodes"""
    run_dir: Path | None = None
    """the run folder; give the same one again to resume (if unset: a new one in runs/)"""
    checkpoint_every: int = 10_000
    """control steps between checkpoints"""

    # The device, and speed.
    cuda: bool = True
    """use the GPU if there is one"""
    cudagraphs: bool = True
    """on a GPU, replay the update and acting as CUDA graphs"""
    compile: bool = False
    """pass the encoder through torch.compile"""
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
        # A flag left unset takes the task's value. From here on, the flag is the only copy.
        self.env_id = task_name(self.env_id)
        repeat, rate = TASKS.get(self.env_id, OTHER_TASKS)
        if self.action_repeat is None:
            self.action_repeat = repeat
        if self.learning_rate is None:
            self.learning_rate = rate
        check_args(self)

    @property
    def margin(self) -> int:
        """Rendered pixels beyond a crop: 100 - 84 by default."""
        return self.image_size * 16 // 84


# --- The paper's equations ---
# The embeddings z are [..., B, D], and each loss gives [...]: one value for each jump. A mask
# [..., B] says which samples count. No sequence here crosses an episode's end, so it is all ones.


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


# --- SAC (Haarnoja et al., 2018), and PlayVirtual's rollouts ---


def sample_action(mu: Tensor, log_std: Tensor) -> tuple[Tensor, Tensor]:
    """An action of the squashed Gaussian policy [B, A], and its log-probability [B]."""
    noise = torch.randn_like(mu)
    action = torch.tanh(mu + log_std.exp() * noise)
    log_normal = -noise.square() / 2 - log_std - math.log(2 * math.pi) / 2
    log_slope = torch.log((1 - action.square()).relu() + 1e-6)  # of the tanh
    return action, (log_normal - log_slope).sum(dim=1)


def twin_q(q1: nn.Module, q2: nn.Module, z: Tensor, action: Tensor) -> Tensor:
    """Both critics' values: [B, 2]."""
    x = torch.cat([z, action], dim=1)
    return torch.cat([q1(x), q2(x)], dim=1)


def roll_out(model: nn.Module, z: Tensor, actions: Tensor) -> Tensor:
    """z [..., D] and its successors under actions [K, ..., A]: [K + 1, ..., D]."""
    latents = [z]
    for action in actions:
        latents.append(model(torch.cat([latents[-1], action], dim=-1)))
    return torch.stack(latents)


def virtual_actions(actions: Tensor, copies: int) -> Tensor:
    """Uniform actions [K, M, B, A] to go with real ones [K, B, A]."""
    return actions.new_empty(len(actions), copies, *actions.shape[1:]).uniform_(-1, 1)


def cycle_weight(control_steps: Tensor) -> Tensor:
    """Rises from exp(-5) to 1, along a Gaussian."""
    remaining = F.relu(1 - (control_steps + 1) / CYCLE_WARM_UP)
    return torch.exp(-5 * remaining**2)


# --- Networks ---


def relu_mlp(*widths: int) -> nn.Sequential:
    layers = nn.Sequential(nn.Linear(widths[0], widths[1]))
    for inputs, outputs in itertools.pairwise(widths[1:]):
        layers.extend([nn.ReLU(), nn.Linear(inputs, outputs)])
    return layers


def orthogonal(layer: nn.Module) -> None:
    """Orthogonal weights; a convolution has them in its centre tap alone."""
    if isinstance(layer, nn.Linear):
        nn.init.orthogonal_(layer.weight)
        nn.init.zeros_(layer.bias)
    elif isinstance(layer, nn.Conv2d) and layer.bias is not None:
        nn.init.zeros_(layer.weight)
        nn.init.zeros_(layer.bias)
        centre_tap = layer.weight.data[:, :, 1, 1]
        nn.init.orthogonal_(centre_tap, gain=2**0.5)  # the gain for a ReLU


class PixelEncoder(nn.Module):
    def __init__(self, image_size: int, filters: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList([nn.Conv2d(3 * STACK, filters, kernel_size=3, stride=2)])
        self.convs.extend(nn.Conv2d(filters, filters, kernel_size=3) for _ in range(3))
        side = (image_size - 1) // 2 - 6  # 35 by default
        self.fc = nn.Linear(filters * side**2, LATENT)
        self.ln = nn.LayerNorm(LATENT)

    def features(self, x: Tensor) -> Tensor:
        for conv in self.convs:
            x = conv(x).relu_()
        return x.flatten(1)

    def latent(self, features: Tensor) -> Tensor:
        return self.ln(self.fc(features))

    def forward(self, obs: Tensor) -> Tensor:  # [B, 9, H, H] -> [B, D]
        return self.latent(self.features(obs))


class Actor(nn.Module):
    """Reads the encoder's convolutions, through a latent of its own."""

    def __init__(self, features: int, hidden: int, action_dim: int) -> None:
        super().__init__()
        self.fc = nn.Linear(features, LATENT)
        self.ln = nn.LayerNorm(LATENT)
        self.trunk = relu_mlp(LATENT, hidden, hidden, 2 * action_dim)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the log standard deviation, before the action's tanh: [B, A] each."""
        mu, unbounded = self.trunk(self.ln(self.fc(features))).chunk(2, dim=1)
        return mu, LOG_STD_MIN + (LOG_STD_MAX - LOG_STD_MIN) / 2 * (unbounded.tanh() + 1)


def latent_model(action_dim: int, width: int) -> nn.Sequential:
    """(z, a) -> the next latent, or the one before."""
    model = nn.Sequential()
    model.add_module("fc", nn.Linear(LATENT + action_dim, width))
    model.add_module("ln", nn.LayerNorm(width))
    model.add_module("relu", nn.ReLU())
    model.add_module("fc_mu", nn.Linear(width, LATENT))
    return model


# --- Replay and augmentation ---


class Batch(NamedTuple):
    stacks: Tensor  # [steps + 1, B, STACK], the rows of each observation's frames
    actions: Tensor  # [steps, B, A]
    rewards: Tensor  # [steps, B]


class ReplayBuffer(nn.Module):
    """Uniform replay. Row t is a frame, the action and reward that led to it, and its age.

    The age counts agent steps from the reset. Once it is full, each new row replaces the oldest.
    """

    def __init__(self, args: Args, action_dim: int, device: torch.device) -> None:
        super().__init__()
        self.image_size = args.image_size
        self.margin = args.margin
        episodes = math.ceil(args.total_timesteps / EPISODE)
        rows_per_episode = math.ceil(EPISODE / args.action_repeat) + 1
        self.capacity = size = min(args.buffer_size, episodes * rows_per_episode + 1)
        side = args.image_size + args.margin
        require_memory(size * 3 * side**2, device, "--buffer-size")
        with device:
            self.frames = nn.Buffer(torch.zeros(size, 3, side, side, dtype=torch.uint8))
            self.actions = nn.Buffer(torch.zeros(size, action_dim))
            self.rewards = nn.Buffer(torch.zeros(size))
            self.ages = nn.Buffer(torch.zeros(size, dtype=torch.long))
            self.count = nn.Buffer(torch.zeros(1, dtype=torch.long))

    def add(self, frame: Tensor, action: Tensor, reward: Tensor, age: Tensor) -> None:
        row = self.count % self.capacity
        self.frames[row] = frame
        self.actions[row] = action
        self.rewards[row] = reward
        self.ages[row] = age
        self.count.add_(1)

    def can_end(self, steps: int) -> Tensor:
        """Whether a stretch of so many agent steps can end at each row.

        For 1 step, a row of age 0 cannot. One of age 2 needs the 2 rows back to its reset, and any
        older one needs 3: the step before, and the rest of that stack.
        """
        oldest = (self.count - self.capacity).clamp(min=0)
        rows = torch.arange(self.capacity, device=self.count.device)
        older_rows = (rows - oldest) % self.capacity  # those that have not been replaced
        needed_rows = self.ages.clamp(max=steps + STACK - 1)  # the first stack's frames too
        return (self.ages >= steps) & (older_rows >= needed_rows)

    def sample(self, batch_size: int, steps: int) -> Batch:
        """Stretches of `steps` agent steps within one episode, all equally likely.

        A graph cannot list the possible ends, so it counts them. With can_end 0 1 1 0 1, the
        count is 0 1 2 2 3, and the draws 0, 1 and 2 find rows 1, 2 and 4.
        """
        count = self.can_end(steps).cumsum(dim=0)
        draws = torch.randint(2**62, (batch_size,), device=count.device) % count[-1]
        return self.stretches(torch.searchsorted(count, draws, right=True), steps)

    def stretches(self, ends: Tensor, steps: int) -> Batch:
        """The `steps` agent steps that lead up to each of the rows [B]."""
        times = torch.arange(-steps, 1, device=ends.device)
        rows = (ends + times[:, None]) % self.capacity  # [steps + 1, B]

        # A stack looks back 2, 1 and 0 rows, but not past a reset: at age 1, it is 1, 1 and 0.
        back = torch.arange(STACK - 1, -1, -1, device=ends.device)
        back = torch.minimum(back, self.ages[rows][..., None])
        stacks = (rows[..., None] - back) % self.capacity
        return Batch(stacks, self.actions[rows[1:]], self.rewards[rows[1:]])

    def observe(self, stacks: Tensor, shifts: Tensor) -> Tensor:
        """Stacks [N, STACK], cropped at shifts [N, 2], as pixels [N, 9, H, H]."""
        # A view, not a copy: crops[row, :, y, x] is the row's crop whose corner is (y, x).
        crops = self.frames.unfold(2, self.image_size, 1).unfold(3, self.image_size, 1)
        pixels = crops[stacks, :, shifts[:, :1], shifts[:, 1:]].flatten(1, 2)
        return pixels.contiguous(memory_format=torch.channels_last).float()


def random_crop(replay: ReplayBuffer, stacks: Tensor) -> Tensor:
    """SAC's view: [B, STACK] -> [B, 9, H, H] in [0, 1]. As in PlayVirtual, offsets are 0..15."""
    shifts = torch.randint(replay.margin, (len(stacks), 2), device=stacks.device)
    return replay.observe(stacks, shifts).div_(255)


def crop_and_scale(replay: ReplayBuffer, stacks: Tensor) -> Tensor:
    """The SSL view, with offsets 0..16 and an intensity: [..., STACK] -> [N, 9, H, H]."""
    stacks = stacks.reshape(-1, STACK)
    shifts = torch.randint(replay.margin + 1, (len(stacks), 2), device=stacks.device)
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
    def __init__(self, args: Args, action_dim: int, device: torch.device) -> None:
        super().__init__()
        self.args = args
        self.variant = VARIANTS[args.ssl]
        self.action_dim = action_dim

        # SAC's networks.
        self.encoder = PixelEncoder(args.image_size, args.filters)
        self.actor = Actor(self.encoder.fc.in_features, args.hidden_width, action_dim)
        self.q1 = relu_mlp(LATENT + action_dim, args.hidden_width, args.hidden_width, 1)
        self.q2 = relu_mlp(LATENT + action_dim, args.hidden_width, args.hidden_width, 1)
        for network in self.encoder, self.actor, self.q1, self.q2:
            network.apply(orthogonal)
        self.target_encoder = copy.deepcopy(self.encoder).requires_grad_(False)
        self.target_q1 = copy.deepcopy(self.q1).requires_grad_(False)
        self.target_q2 = copy.deepcopy(self.q2).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(ALPHA_START), dtype=torch.float64))

        # The self-supervised networks. As in PlayVirtual, the target projector starts at random.
        self.forward_model = latent_model(action_dim, args.model_width)
        self.backward_model: nn.Module = nn.Identity()
        if self.variant.cycles:
            self.backward_model = latent_model(action_dim, args.model_width)
        self.projector = relu_mlp(LATENT, args.projector_width, LATENT)
        self.predictor: nn.Module = nn.Identity()
        if self.variant.predictor:
            self.predictor = relu_mlp(LATENT, args.projector_width, LATENT)
        self.target_projector = relu_mlp(LATENT, args.projector_width, LATENT).requires_grad_(False)
        self.to(device)

        # The SSL optimiser gets whatever SAC does not train, a head of your own included.
        critic = [*self.encoder.parameters(), *self.q1.parameters(), *self.q2.parameters()]
        sac = {*critic, *self.actor.parameters(), self.log_alpha}
        ssl = [p for p in self.parameters() if p.requires_grad and p not in sac]
        self.critic_optimizer = adam(critic, args.learning_rate)
        # PlayVirtual's code steps the encoder with two Adams at half the rate, which equals one.
        self.ssl_optimizer = adam(self.encoder.parameters(), args.learning_rate)
        self.ssl_optimizer.add_param_group({"params": ssl, "lr": args.learning_rate / 2})
        self.actor_optimizer = adam(self.actor.parameters(), args.learning_rate)
        self.alpha_optimizer = adam([self.log_alpha], ALPHA_RATE, betas=ALPHA_BETAS)
        if args.compile:  # nearly all of an update's time is in the encoder
            for encoder in self.encoder, self.target_encoder:
                encoder.features = compiled(encoder.features, args)  # type: ignore[method-assign]

    @torch.no_grad()
    @torch.compiler.set_stance("force_eager")  # one frame is not worth compiling
    def act(self, obs: Tensor, explore: bool) -> Tensor:
        """On the centre crop of a rendered stack: uint8 [9, side, side] -> [A]."""
        middle = slice(self.args.margin // 2, self.args.margin // 2 + self.args.image_size)
        mu, log_std = self.actor(self.encoder.features(obs[None, :, middle, middle] / 255))
        if not explore:
            return mu.tanh()[0]
        action, _ = sample_action(mu, log_std)
        return action[0]

    def critic_loss(self, obs: Tensor, next_obs: Tensor, batch: Batch) -> Tensor:
        """The sum of both critics' squared errors to the soft Bellman target."""
        with torch.no_grad():  # episodes end only by the clock, so every step bootstraps
            action, log_pi = sample_action(*self.actor(self.encoder.features(next_obs)))
            next_q = twin_q(self.target_q1, self.target_q2, self.target_encoder(next_obs), action)
            soft_value = next_q.amin(dim=1) - self.log_alpha.exp() * log_pi
            target = batch.rewards[0] + self.args.gamma * soft_value
        q = twin_q(self.q1, self.q2, self.encoder(obs), batch.actions[0])
        return (q - target[:, None]).square().mean(dim=0).sum()

    def embed(self, latents: Tensor, replay: ReplayBuffer, stacks: Tensor) -> tuple[Tensor, Tensor]:
        """The embeddings of latents [..., D], and those of the observations they should match."""
        predicted = self.predictor(self.projector(latents))
        observed = self.target_projector(self.target_encoder(crop_and_scale(replay, stacks)))
        return predicted, observed.view_as(predicted)

    def ssl_loss(self, replay: ReplayBuffer, batch: Batch, t: Tensor) -> dict[str, Tensor]:
        """Figure 1: rolls the latent z forward and compares it with what really followed."""
        args = self.args
        objective = self.variant.objective

        # 1. Predict the latents of steps 1 .. K from step 0 and the actions.
        z = self.encoder(crop_and_scale(replay, batch.stacks[0]))
        latents = roll_out(self.forward_model, z, batch.actions)  # [K + 1, B, D]

        # 2. Embed the predictions, and the observations that followed. SPR leaves out k = 0.
        first = 1 if objective == "byol" else 0
        predicted, observed = self.embed(latents[first:], replay, batch.stacks[first:])
        mask = torch.ones_like(predicted[..., 0])

        # 3. Compare them. A new objective gets its branch here, and may add to `logged`. None has
        # a weight: under an Adam of its own, a constant factor would change little.
        logged: dict[str, Tensor] = {}
        if objective == "byol":  # in place of equation 9, PlayVirtual's plain sum over k
            loss = byol_loss(predicted, observed).mean(dim=1).sum()
        elif objective == "barlow":
            loss = sum_over_jumps(barlow_loss(predicted, observed, mask, args.barlow_lambda))
        elif objective == "vicreg":
            loss = sum_over_jumps(vicreg_loss(predicted, observed, mask, args.covariance_weight))
        elif objective == "infonce":
            loss = sum_over_jumps(infonce_loss(predicted, observed, mask))
        elif objective == "sigreg":
            directions = torch.randn(LATENT, DIRECTIONS, device=predicted.device)
            loss = sum_over_jumps(sigreg_loss(predicted, observed, mask, directions))
        else:
            raise ValueError(f"Agent.ssl_loss has no branch for the objective {objective!r}")
        if not self.variant.cycles:
            return logged | {"prediction": loss}

        # 4. PlayVirtual: go forward under random actions, then back, and arrive where z began.
        M = args.virtual_trajectories
        actions = virtual_actions(batch.actions, M)
        there = roll_out(self.forward_model, z.expand(M, -1, -1), actions)[-1]
        back = roll_out(self.backward_model, there, actions.flip(0))[-1]  # [M, B, D]
        predicted, observed = self.embed(back, replay, batch.stacks[0].expand(M, -1, -1))
        cycle = cycle_weight(t) * byol_loss(predicted, observed).mean()
        return logged | {"prediction": loss, "cycle": cycle}

    def actor_loss(self, obs: Tensor) -> dict[str, Tensor]:
        """The losses of the policy, and of the temperature alpha."""
        with torch.no_grad():  # one pass of the convolutions serves the actor and the critics
            features = self.encoder.features(obs)
            z = self.encoder.latent(features)
        action, log_pi = sample_action(*self.actor(features))
        q = twin_q(self.q1, self.q2, z, action).amin(dim=1)
        alpha = self.log_alpha.exp()
        target_entropy = -self.action_dim
        return {
            "actor": (alpha.detach() * log_pi - q).mean(),
            "alpha": (alpha * (-log_pi.detach() - target_entropy)).mean(),
        }

    def update(self, replay: ReplayBuffer, actors_turn: bool, t: Tensor) -> dict[str, Tensor]:
        """One update at control step t. Each stage sees the weights that the one before left."""
        # 1. The critics and the encoder, on single transitions.
        batch = replay.sample(self.args.batch_size, steps=1)
        obs = random_crop(replay, batch.stacks[0])
        next_obs = random_crop(replay, batch.stacks[1])
        losses = {"critic": self.critic_loss(obs, next_obs, batch)}
        self.critic_optimizer.zero_grad()
        losses["critic"].backward()
        self.critic_optimizer.step()

        # 2. The self-supervised networks and the encoder, on sequences.
        if self.variant.objective != "none":
            sequences = replay.sample(self.args.ssl_batch_size, steps=self.args.jumps)
            terms = self.ssl_loss(replay, sequences, t)
            self.ssl_optimizer.zero_grad()
            (terms["prediction"] + terms.get("cycle", 0)).backward()
            # As in PlayVirtual's code, clip the encoder alone, and then everything.
            encoder, models = (group["params"] for group in self.ssl_optimizer.param_groups)
            nn.utils.clip_grad_norm_(encoder, SSL_MAX_GRAD_NORM)
            nn.utils.clip_grad_norm_(encoder + models, SSL_MAX_GRAD_NORM)
            self.ssl_optimizer.step()
            losses |= terms

        if actors_turn:
            # 3. The actor and the temperature. The critics get no gradient from them.
            losses |= self.actor_loss(obs)
            self.actor_optimizer.zero_grad()
            self.alpha_optimizer.zero_grad()
            trained = [*self.actor.parameters(), self.log_alpha]
            (losses["actor"] + losses["alpha"]).backward(inputs=trained)
            self.actor_optimizer.step()
            self.alpha_optimizer.step()

            # 4. The targets.
            move_toward(self.target_q1, self.q1, CRITIC_TAU)
            move_toward(self.target_q2, self.q2, CRITIC_TAU)
            move_toward(self.target_encoder, self.encoder, ENCODER_TAU)
            move_toward(self.target_projector, self.projector, ENCODER_TAU)
        return {f"losses/{name}": loss.detach() for name, loss in losses.items()}


# --- Training ---

LOG_CONTROL_STEPS = 200  # between points of the losses' curves


def main(args: Args | None = None) -> None:
    args = args or tyro.cli(Args)
    device = set_up(args)
    task = Task(args, stream=0)
    eval_task = Task(args, stream=1)
    announce_renderer(task.env.renderer)
    replay = ReplayBuffer(args, task.action_dim, device)
    agent = Agent(args, task.action_dim, device)

    # On a GPU each of these is captured once and replayed, so each branch is a graph of its own.
    graphed = partial(Graphed, device=device, enabled=args.cudagraphs)
    explore = graphed(lambda obs: agent.act(obs, explore=True))
    exploit = graphed(lambda obs: agent.act(obs, explore=False))
    update_all = graphed(lambda t: agent.update(replay, actors_turn=True, t=t))
    update_without_actor = graphed(lambda t: agent.update(replay, actors_turn=False, t=t))
    add = graphed(replay.add)

    with open_run(args, args.env_id, "model.pt", device) as run:
        if run.finished:
            agent.load_state_dict(run.saved["weights"])
        elif run.saved:
            task.load_state_dict(run.saved["task"])
            replay.load_state_dict(run.saved.pop("replay"))  # popped, to free its gigabytes
            run.restore(agent)
        else:
            add(*task.row)

        losses: dict[str, Tensor] = run.saved.get("losses", {})  # the latest of each
        state = {"task": task, "replay": replay, "losses": losses}  # for checkpoints
        for step in run.steps(args.total_timesteps, agent, eval_every=args.eval_every, **state):
            # 1. At each control step, repeat the last action, or choose one and learn.
            if not task.wants_action():
                action = task.actions[-1]
            elif task.agent_steps < args.learning_starts:
                action = (2 * torch.rand(task.action_dim) - 1).numpy()
            else:
                action = explore(task.obs).cpu().numpy()
                if task.agent_steps % ACTOR_EVERY == 0:
                    losses |= update_all(step)
                else:
                    losses |= update_without_actor(step)
                run.check("an action", action.sum())  # a NaN must not reach the physics

            # 2. Take the action, while the GPU learns, and store each finished agent step.
            if task.step(action):
                add(*task.row)
            if task.over:
                length = len(task.actions)
                run.log({"charts/episodic_return": task.score, "charts/episodic_length": length})
                task.reset(task.episode + 1)
                add(*task.row)

            # 3. Measure.
            if run.every(LOG_CONTROL_STEPS):
                run.log({"charts/alpha": agent.log_alpha.detach().exp()})
            if run.every(LOG_CONTROL_STEPS) and losses:
                run.log(losses | {"losses/q_values": mean_q_value(agent, replay)})
            if run.evaluates_at(run.step):
                evaluate_policy(eval_task, exploit, run)

        if not run.finished:
            run.save(run.weights, weights=agent, protocol=protocol_of(task, run))
        task.env.physics.free()
        evaluate_task_and_finish(eval_task, exploit, run)


# --- Environment ---


@contextmanager
def rendering() -> Iterator[None]:
    """Picks a GL backend that needs no screen, and explains a failure to get one."""
    if sys.platform == "linux":
        os.environ.setdefault("MUJOCO_GL", "egl" if ctypes.util.find_library("EGL") else "osmesa")
    try:
        chosen = "MUJOCO_EGL_DEVICE_ID" in os.environ
        if os.environ.get("MUJOCO_GL") == "egl" and torch.cuda.is_available() and not chosen:
            render_on_the_training_gpu()
        yield
    except ModuleNotFoundError as error:
        sys.exit(f"error: {error}; pip install dm_control, which needs Python 3.11 or 3.12")
    except Exception as error:  # each backend fails in a way of its own, and again at exit
        sys.unraisablehook = lambda _: None
        sys.exit(
            f"error: cannot render with MUJOCO_GL={os.environ.get('MUJOCO_GL')} ({error!r:.90})\n"
            "Install libegl1 and libgl1-mesa-dri for MUJOCO_GL=egl, or libosmesa6 for osmesa"
        )


@cache  # so that it warns once
def render_on_the_training_gpu() -> None:
    """dm_control ignores CUDA_VISIBLE_DEVICES, and EGL has an order of its own for the GPUs."""
    from mujoco.egl import egl_ext as egl

    egl_index = {}  # by CUDA's number
    for index, device in enumerate(egl.eglQueryDevicesEXT()):
        with suppress(Exception):  # a device that is not NVIDIA's has no such number
            egl_index[str(egl.eglQueryDeviceAttribEXT(device, egl.EGL_CUDA_DEVICE_NV))] = index
    ours = "0"
    if len(egl_index) > torch.cuda.device_count():  # this driver numbers the hidden GPUs too
        ours = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].strip()
    if ours in egl_index:
        os.environ["MUJOCO_EGL_DEVICE_ID"] = str(egl_index[ours])
    elif egl_index:  # as when the GPU is given by its UUID
        problem = f"cannot tell which EGL device is GPU {ours}, so another GPU may render"
        print(f"warning: {problem}; choose one with MUJOCO_EGL_DEVICE_ID", file=sys.stderr)


def announce_renderer(renderer: str) -> None:
    print(f"Rendering with {renderer}", flush=True)
    if re.search("llvmpipe|softpipe|swiftshader|software", renderer.lower()):
        fix = "an NVIDIA GPU needs MUJOCO_GL=egl and its driver's EGL library"
        print(f"warning: a software renderer adds hours to a run; {fix}", file=sys.stderr)


def task_name(text: str) -> str:
    """ball_in_cup-catch, from ball-in-cup-catch, dm_control/ball_in_cup-catch-v0, ..."""
    with rendering():
        from dm_control import suite
    tasks = {"".join(task).replace("_", "").lower(): "-".join(task) for task in suite.ALL_TASKS}
    key = re.sub(r"^dm_control/|-v\d$|[\W_]", "", text.strip().lower())
    if key not in tasks:
        nearest = difflib.get_close_matches(key, tasks, n=1, cutoff=0)[0]
        raise ValueError(f"unknown task {text!r}; the nearest is {tasks[nearest]}")
    return tasks[key]


def load_task(env_id: str) -> Any:
    """Loads the task, renders once to see that it can, and sets env.renderer."""
    with rendering():
        from dm_control import suite
        from OpenGL import GL  # which dm_control brings

        env = suite.load(*env_id.split("-"), task_kwargs={"random": 0})
        env.physics.render(8, 8)
        with env.physics.contexts.gl.make_current() as context:
            env.renderer = context.call(GL.glGetString, GL.GL_RENDERER).decode()
    return env


class Task:
    """A task as pixels, with actions in [-1, 1]. It moves one control step at a time."""

    def __init__(self, args: Args, stream: int) -> None:
        self.args = args
        self.stream = stream  # keeps the episodes of training and of evaluation apart
        self.env = load_task(args.env_id)
        spec = self.env.action_spec()
        bounded = spec.maximum < 1e9  # MuJoCo writes no limit as 1e10
        self.low = np.where(bounded, spec.minimum, -1)
        self.high = np.where(bounded, spec.maximum, 1)
        self.action_dim = spec.shape[0]
        self.agent_steps = 0
        self.reset(0)

    def render(self, side: int) -> np.ndarray:
        # In these tasks, camera 0 does not follow the body.
        camera = 2 if self.args.env_id.startswith(("quadruped", "dog-fetch")) else 0
        return self.env.physics.render(side, side, camera_id=camera).copy()

    def frame(self) -> np.ndarray:
        return self.render(self.args.image_size + self.args.margin).transpose(2, 0, 1).copy()

    def reset(self, episode: int) -> None:
        """An episode follows from its seed and its actions, which is how a run resumes."""
        self.env.task.random.seed([self.args.seed, self.stream, episode])
        self.env.reset()
        self.episode = episode
        self.actions: list[np.ndarray] = []  # one for each control step so far
        self.score = 0.0
        self.age = 0
        self.over = False
        frame = self.frame()
        self.obs = np.concatenate([frame] * STACK)
        self.row = (frame, np.zeros(self.action_dim, np.float32), 0.0, self.age)

    def wants_action(self) -> bool:
        return len(self.actions) % self.args.action_repeat == 0

    def step(self, action: np.ndarray) -> bool:
        """True if that ended an agent step, which `row` then describes for replay."""
        if self.wants_action():
            self.reward = 0.0
        timestep = self.env.step(self.low + (action + 1) / 2 * (self.high - self.low))
        self.actions.append(action)
        self.reward += float(timestep.reward)
        self.score += float(timestep.reward)
        self.over = timestep.last() or len(self.actions) == EPISODE
        if not (self.over or self.wants_action()):
            return False

        self.age += 1
        self.agent_steps += 1
        frame = self.frame()
        self.obs = np.concatenate([self.obs[len(frame) :], frame])
        self.row = (frame, action, self.reward, self.age)
        return True

    def state_dict(self) -> dict[str, Any]:
        actions = torch.tensor(np.array(self.actions))
        return {"episode": self.episode, "actions": actions, "agent_steps": self.agent_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.reset(state["episode"])
        for action in state["actions"].numpy():
            self.step(action)
        self.agent_steps = state["agent_steps"]


# --- Evaluation ---


def play_episode(task: Task, episode: int, act: Callable, video: list | None = None) -> float:
    task.reset(episode)
    while not task.over:
        action = act(task.obs).cpu().numpy().copy()
        while not task.step(action):
            pass
        if video is not None:
            video.append(Image.fromarray(task.render(240)))
    return task.score


def evaluate_policy(task: Task, act: Callable, run: "Run") -> list[float]:
    """The mean action's returns, from the same starts every time."""
    episodes = progress(range(run.args.eval_episodes), "evaluating", leave=False)
    returns = [play_episode(task, episode, act) for episode in episodes]
    run.log({"eval/episodic_return": np.mean(returns)})
    return returns


def evaluate_task_and_finish(task: Task, act: Callable, run: "Run") -> None:
    args = run.args
    returns = evaluate_policy(task, act, run)
    if args.capture_video:
        video: list[Image.Image] = []
        play_episode(task, 0, act, video)
        seconds = max(task.env.control_timestep() * args.action_repeat, 0.02)  # a GIF's shortest
        save_gif(run.folder / "video.gif", video, milliseconds=1000 * seconds)
    task.env.physics.free()
    protocol = load(run.weights).get("protocol")  # training's; the first release saved none
    summary = f"Mean return over {args.eval_episodes} episodes: {np.mean(returns):.1f}"
    run.finish(summary, ["dm_control", "mujoco"], protocol=protocol, returns=returns)


def save_gif(path: Path, frames: list[Image.Image], milliseconds: float) -> None:
    first, *rest = frames
    with atomic(path) as file:
        first.save(file, "GIF", save_all=True, append_images=rest, duration=milliseconds, loop=0)


def protocol_of(task: Task, run: "Run") -> dict[str, Any]:
    gl = {"gl_backend": os.environ.get("MUJOCO_GL"), "gl_renderer": task.env.renderer}
    steps = {"control_steps": run.step, "agent_steps": task.agent_steps}
    return gl | steps | {"action_repeat": run.args.action_repeat}


@torch.no_grad()
@torch.compiler.set_stance("force_eager")  # its batch varies, and would be compiled each time
def mean_q_value(agent: Agent, replay: ReplayBuffer) -> Tensor:
    """Of 32 transitions spread over the buffer. Measuring must draw no random number."""
    ends = replay.can_end(steps=1).nonzero()[:, 0]
    batch = replay.stretches(ends[:: math.ceil(len(ends) / 32)], steps=1)
    stacks = batch.stacks[0]
    obs = replay.observe(stacks, torch.full_like(stacks[:, :2], replay.margin // 2)) / 255
    return twin_q(agent.q1, agent.q2, agent.encoder(obs), batch.actions[0]).mean()


# --- Checking the flags ---

# A pattern for the flags that leave the method as it is, and so may differ when a run is resumed.
FREE_FLAGS = r"run_dir|cuda|cudagraphs|compile|torch_deterministic|checkpoint_every|track|wandb_\w+"
FREE_FLAGS += r"|eval_\w+|capture_video"


def check_args(args: Args) -> None:
    """Completes names and paths, and refuses bad values. A flag not listed here is not checked."""
    args.run_dir = as_path(args.run_dir)
    args.exp_name = args.exp_name or f"sac-{args.ssl}"
    require(args, "seed", "barlow_lambda", "covariance_weight", least=0)
    require(args, "gamma", least=0, most=1)
    require(args, "learning_rate", least=1e-12)
    require(args, "learning_starts", "action_repeat", "batch_size", "virtual_trajectories", least=1)
    require(args, "filters", "hidden_width", "model_width", "projector_width", least=1)
    require(args, "checkpoint_every", "eval_every", "eval_episodes", least=1)
    require(args, "ssl_batch_size", least=2)  # for batch statistics
    require(args, "image_size", least=15, most=400)  # four convolutions, and MuJoCo's 480 rows
    require(args, "jumps", least=1, most=min(args.learning_starts, EPISODE // args.action_repeat))
    require(args, "buffer_size", least=2 * args.jumps + 2 * STACK)
    if args.total_timesteps <= args.learning_starts * args.action_repeat:
        raise ValueError(f"--total-timesteps must exceed {args.action_repeat} x --learning-starts")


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
