# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "ale-py>=0.12.1", "gymnasium>=1.4", "numpy", "opencv-python-headless", "pillow",
#     "tensorboard", "torch>=2.11", "tqdm", "tyro>=1.0.16",
# ]
# ///
"""Data-efficient Rainbow on Atari 100k, with a choice of encoder.

Rainbow, as van Hasselt et al. (2019) tuned it for 100,000 steps, reads three frames through a ViT,
a ResNet or a small CNN. The encoder starts at random or from tov_vicreg_pretrain.py's weights.
The script also saves play as data for pretraining and for the linear probe.

Goulao and Oliveira, "Pretraining the Vision Transformer using self-supervised methods for vision
based Deep Reinforcement Learning", https://arxiv.org/abs/2209.10901

    python rainbow_vit_atari.py --encoder vit --env-id MsPacmanNoFrameskip-v4

Shapes: B batch, A actions, Z atoms, T tokens, F features.

The method runs from here to the end of main: settings, equations, networks, replay, Agent and the
loop. After it come the game, evaluation, saving data, --pretrained and what every script has.
"""

import copy
import ctypes
import difflib
import fcntl
import gc
import gzip
import hashlib
import io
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
from collections.abc import Callable, Iterable, Iterator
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

# --- Settings ---

# The paper gives no Rainbow settings, but compares its agent with data-efficient Rainbow (DER;
# appendix F). These, and the defaults in Args, are DER's, as Kaixhin/Rainbow runs it.
HIDDEN = 256  # units in each side of the dueling head
NOISE_SIGMA = 0.1  # sigma_0 of the noisy layers
ATOMS = 51  # Z, of the distribution of returns
V_MAX = 10.0  # the atoms span [-V_MAX, V_MAX]
PRIORITY_EXPONENT = 0.5  # alpha of prioritised replay
BETA_START = 0.4  # the importance weights' exponent, which rises linearly to 1
MAX_GRAD_NORM = 10
ADAM_EPS = 1.5e-4
EVAL_EPSILON = 0.001  # the chance of a random action in evaluation

# Listing 3, whose wrappers make_env and Game stand for.
STACK = 3  # frames in an observation

# The usual Atari protocol, which the paper does not spell out.
FRAME_SKIP = 4  # emulator frames in an agent step
NOOP_MAX = 30  # an episode starts with up to so many idle frames
MAX_FRAMES = 108_000  # emulator frames after which an episode is cut off: 30 minutes
STICKY = 0.25  # with sticky actions, the chance that one repeats (Machado et al., 2018)

# --collect-steps, whose play has sticky actions too, as DQN Replay's had.
COLLECT_EPSILON = 0.01  # the chance of a random action


@dataclass
class Args:
    """Data-efficient Rainbow on Atari 100k, with a choice of encoder."""

    # The encoder.
    encoder: Literal["vit", "resnet", "nature", "der"] | None = None
    """one of Table 7's encoders, or DER's own (if unset: that of --pretrained, or else vit)"""
    patch_size: int | None = None
    """the ViT's patch size (Table 1; if unset: that of --pretrained, or else 8)"""
    pretrained: Path | None = None
    """start from the encoder in this encoder.pt, model.pt or bare state dict"""
    pretrained_key: str | None = None
    """the entry to take, if --pretrained is a dictionary of state dicts, such as teacher"""
    freeze_encoder: bool = False
    """train only the head"""

    # The game and the budget.
    env_id: str = "MsPacmanNoFrameskip-v4"
    """the game, in any usual spelling"""
    total_timesteps: int = 100_000
    """agent steps, of 4 frames each"""
    sticky_actions: bool = False
    """repeat the last action a quarter of the time, in evaluation too; the paper does not"""
    restart_on_life_loss: bool = False
    """in training, start a new episode at the first lost life, as Listing 3 does"""

    # Rainbow.
    learning_starts: int = 1_600
    """steps before the first update"""
    buffer_size: int = 100_000
    """steps kept for replay"""
    batch_size: int = 32
    """samples in an update"""
    learning_rate: float = 1e-4
    """Adam's step size"""
    gamma: float = 0.99
    """the discount"""
    n_step: int = 20
    """rewards summed before bootstrapping"""
    target_network_frequency: int = 2_000
    """steps between copies to the target network"""

    # Evaluation, and saving play as data.
    eval_episodes: int = 10
    """episodes in an evaluation, each with all its lives (Table 9)"""
    eval_every: int | None = None
    """steps between evaluations during training, which change no weight (if unset: none)"""
    eval_max_frames: int = MAX_FRAMES
    """emulator frames after which an evaluation episode is cut off"""
    capture_video: bool = False
    """save an episode of the final policy as video.gif"""
    save_replay: Path | None = None
    """write data to PATH/<Game>/: the run's steps as *_0.gz, and --collect-steps as *_1.gz"""
    collect_steps: int | None = None
    """steps of the final policy to save (if unset: 130,000, which is enough for the probe)"""

    # The run and its folder.
    exp_name: str | None = None
    """the name in the run folder and in reports (if unset: from the encoder and its pretraining)"""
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
        if self.save_replay and self.collect_steps is None:
            self.collect_steps = 130_000
        check_args(self)

    @property
    def sticky(self) -> float:
        return STICKY if self.sticky_actions else 0.0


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


# --- The Q network ---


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


class QNetwork(nn.Module):
    def __init__(self, encoder: nn.Module, features: int, actions: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.value = Stream(features, ATOMS)
        self.advantage = Stream(features, actions * ATOMS)

    def forward(self, obs: Tensor) -> Tensor:  # [B, STACK, 84, 84] -> log-probabilities [B, A, Z]
        x = self.encoder(obs)
        return dueling(self.value(x), self.advantage(x))


# --- Replay ---


class Batch(NamedTuple):
    rows: Tensor  # [B], the sampled places in the replay buffer
    obs: Tensor  # [B, STACK, 84, 84], in [0, 1]
    next_obs: Tensor  # the same, n steps later
    actions: Tensor  # [B]
    returns: Tensor  # [B], n-step
    discounts: Tensor  # [B], gamma^n, or 0 after a terminal
    weights: Tensor  # [B], the importance weights


class ReplayBuffer(nn.Module):
    """Prioritised replay. Row t is a frame, the action taken on seeing it, its reward and done.

    Once it is full, each new row replaces the oldest. Only the nn.Buffers are saved: a resumed run
    fills in the rest by playing its actions back.
    """

    def __init__(self, args: Args, device: torch.device) -> None:
        super().__init__()
        self.n = args.n_step
        self.gamma = args.gamma
        self.capacity = size = min(args.buffer_size, args.total_timesteps)
        require_memory(size * 84 * 84, device, "--buffer-size")
        with device:
            self.frames = torch.zeros(size + 1, 84, 84, dtype=torch.uint8)  # the last stays 0
            self.actions = torch.zeros(size, dtype=torch.long)
            self.rewards = torch.zeros(size)
            self.dones = torch.zeros(size, dtype=torch.long)
            self.count = torch.zeros(1, dtype=torch.long)
            self.priorities = nn.Buffer(torch.zeros(size))  # 0 where a row may not be sampled
            self.max_priority = nn.Buffer(torch.ones(1))  # the largest so far
            self.times = torch.arange(1 - STACK, self.n + 1)  # t = -2 .. n
            self.gammas = args.gamma ** torch.arange(self.n)

    def add(self, frame: Tensor, action: Tensor, reward: Tensor, done: Tensor) -> None:
        row = self.count % self.capacity
        self.frames[row] = frame
        self.actions[row] = action
        self.rewards[row] = reward
        self.dones[row] = done.long()

        # This row has no future yet, and the next two (row - t) have lost a frame of their stack.
        self.priorities.index_fill_(0, (row - self.times[:STACK]) % self.capacity, 0)
        # An earlier row, if there is one, now has its future. It gets the largest priority.
        complete = (row - self.n) % self.capacity
        self.priorities[complete] = torch.where(self.count >= self.n, self.max_priority, 0)
        self.count += 1

    def draw(self, batch_size: int) -> Tensor:
        """A row from each equal share of the priority. Sums in float32 could pick an empty row."""
        total = self.priorities.cumsum(dim=0, dtype=torch.float64)
        shares = torch.arange(batch_size, dtype=total.dtype, device=total.device)
        points = (shares + torch.rand_like(shares)) * total[-1] / batch_size
        return torch.searchsorted(total, points, right=True).clamp(max=self.capacity - 1)

    def prioritise(self, rows: Tensor, priorities: Tensor) -> None:
        """A row drawn twice gets its larger priority. On a GPU, assigning would be a race."""
        self.priorities.scatter_reduce_(0, rows, priorities, "amax", include_self=False)
        self.max_priority.clamp_(min=priorities.max())

    def plain_obs(self, rows: Tensor) -> Tensor:
        """The observations that end at some rows: [B] -> [B, STACK, 84, 84] in [0, 1].

        With done at row 7, the observation at row 9 is a blank frame, then rows 8 and 9.
        """
        stack = (rows[:, None] + self.times[:STACK]) % self.capacity
        dones = self.dones[stack]
        life = dones.cumsum(dim=1) - dones  # counts the terminals before each frame
        blank = self.capacity  # the extra row of self.frames, which stays 0
        stack = torch.where(life == life[:, -1:], stack, blank)
        frames = self.frames.index_select(0, stack.flatten()).unflatten(0, stack.shape)
        return frames.float().mul_(1 / 255)

    def batch(self, rows: Tensor, beta: Tensor) -> Batch:
        future = (rows[:, None] + self.times[STACK - 1 : -1]) % self.capacity  # [B, t = 0 .. n - 1]
        dones = self.dones[future]
        terminals_so_far = dones.cumsum(dim=1)

        # The n-step return includes a terminal step's reward, and nothing after it.
        terminals_before = terminals_so_far - dones
        alive = terminals_before == 0
        returns = (self.rewards[future] * alive * self.gammas).sum(dim=1)
        bootstraps = terminals_so_far[:, -1] == 0

        weights = self.priorities[rows] ** -beta
        return Batch(
            rows=rows,
            obs=self.plain_obs(rows),
            next_obs=self.plain_obs(rows + self.n),
            actions=self.actions[rows],
            returns=returns,
            discounts=self.gamma**self.n * bootstraps,
            weights=weights / weights.max(),
        )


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
        encoder, features = make_encoder(args.encoder, args.patch_size)
        encoder.requires_grad_(not args.freeze_encoder)
        self.online = QNetwork(encoder, features, actions)
        self.target = copy.deepcopy(self.online).requires_grad_(False)
        self.to(device)

        self.trained = [p for p in self.parameters() if p.requires_grad]
        self.optimizer = adam(self.trained, args.learning_rate, eps=ADAM_EPS)
        self.loss_fn = compiled(self.loss, args)

    @torch.no_grad()
    def act(self, obs: Tensor) -> Tensor:
        """Greedy under fresh noise, which the next update keeps: uint8 [B, 3, 84, 84] -> [B]."""
        if self.online.training:
            draw_noise(self.online)
        self.online.encoder.eval()  # one observation is no batch for the ResNet to normalise
        return greedy(self.online(obs / 255), self.atoms)

    def loss(self, batch: Batch) -> Tensor:
        """Each sample's cross-entropy to the n-step, double-Q target."""
        with torch.no_grad():  # the online network picks the next action; the target values it
            best = greedy(self.online(batch.next_obs), self.atoms)
            next_p = of_action(self.target(batch.next_obs), best).exp()
            target = c51_target(next_p, batch.returns, batch.discounts, self.atoms)
        log_p = of_action(self.online(batch.obs), batch.actions)
        return -(target * log_p).sum(dim=1)

    def update(self, replay: ReplayBuffer, beta: Tensor) -> dict[str, Tensor]:
        # 1. Sample by priority, and compute the loss. The target network has noise of its own.
        batch = replay.batch(replay.draw(self.args.batch_size), beta)
        draw_noise(self.target)
        for network in self.online, self.target:  # frozen, a ResNet keeps its statistics
            network.encoder.train(not self.args.freeze_encoder)
        cross_entropy = self.loss_fn(batch)
        loss = (batch.weights * cross_entropy).mean()

        # 2. Descend.
        self.optimizer.zero_grad()
        loss.backward()
        grad_norm = nn.utils.clip_grad_norm_(self.trained, MAX_GRAD_NORM)
        self.optimizer.step()

        # 3. The losses are the new priorities. The floor keeps every row sampleable.
        replay.prioritise(batch.rows, cross_entropy.detach().clamp(min=1e-6) ** PRIORITY_EXPONENT)
        return {"losses/rl": loss.detach(), "losses/grad_norm": grad_norm}


# --- Training ---

# Steps between measurements.
LOG_EVERY = 100


def main(args: Args | None = None) -> None:
    args = args or tyro.cli(Args)
    device = set_up(args)
    game = Game(make_env(args.env_id, args.sticky), args.seed, args.restart_on_life_loss)
    replay = ReplayBuffer(args, device)
    agent = Agent(args, gym.spaces.flatdim(game.env.action_space), device)
    data = data_folder(args, args.save_replay) if args.save_replay else None

    # On a GPU, each of these is captured once as a CUDA graph, and then replayed.
    act = Graphed(agent.act, device, args.cudagraphs)
    add = Graphed(replay.add, device, args.cudagraphs)
    update = Graphed(partial(agent.update, replay), device, args.cudagraphs)

    with open_run(args, args.env_id, "model.pt", device) as run:
        if args.pretrained:
            start_from_pretrained(run, agent.online.encoder, agent.target.encoder)
        if data:  # make its folder now, rather than fail after the training
            data.resolve().mkdir(parents=True, exist_ok=True)
        resume(run, agent, game, replay, add)

        start = args.learning_starts
        total = args.total_timesteps
        losses: dict[str, Tensor] = {}
        state = {"game": game, "replay": replay}  # what a checkpoint holds beside the agent
        for step in run.steps(total, agent, eval_every=args.eval_every, **state):
            # 1. Choose an action. The noisy layers do the exploring.
            action = int(act(game.obs[None]))

            # 2. Learn. This comes before the emulator's step, which can then run beside the GPU.
            if step >= start:
                beta = BETA_START + (1 - BETA_START) * (step - start) / (total - start)
                losses = update(beta)
            if (step + 1) % args.target_network_frequency == 0:
                agent.target.load_state_dict(agent.online.state_dict())

            # 3. Take the action, and store it. Rewards are clipped, and a lost life counts as done.
            # experience is (frame, action, reward, done). episode is {} except at game over.
            experience, episode = game.step(action)
            add(*experience)

            # 4. Measure.
            run.log(episode)
            if run.every(LOG_EVERY) and losses:
                run.log(losses | replay_metrics(agent, replay))
            if run.evaluates_at(run.step):
                run.log({"eval/episodic_return": np.mean(evaluate(agent, args)["returns"])})
                agent.train()

        if not run.finished:
            run.save(run.weights, weights=agent.online, game=game)
        if data:
            save_play(data, agent, run)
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
        if terminated or truncated or (done and self.restart_on_life_loss):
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


# --- Saving play in the DQN Replay format, in which a number names each set of files ---

FIELDS = {"observation": np.uint8, "action": np.int32, "reward": np.float32, "terminal": np.uint8}


def data_folder(args: Args, root: Path) -> Path:
    """Where the data will go, checked before any training."""
    rows = max(args.total_timesteps, args.collect_steps or 0)
    require_memory(rows * 84 * 84, torch.device("cpu"), "--collect-steps or --total-timesteps")
    folder = root / game_name(args.env_id)
    existing = sorted(folder.glob("*_[01].gz"))
    trained = args.run_dir and os.path.exists(args.run_dir / "model.pt")  # so it may be its own
    if existing and not trained:
        sys.exit(f"error: {existing[0]} exists; move that data away or change --save-replay")
    return folder


def save_play(folder: Path, agent: Agent, run: "Run") -> None:
    """The run's own steps, played back from its actions, and then some of the final policy."""
    args = run.args
    game = Game(make_env(args.env_id, args.sticky), args.seed, args.restart_on_life_loss)
    save_data(folder, 0, game.play_back(load(run.weights)["game"]))
    if args.collect_steps:
        save_data(folder, 1, collect(agent, args, args.collect_steps))


def collect(agent: Agent, args: Args, steps: int) -> Iterator[tuple[tuple, dict]]:
    """Plays the final policy. Without sticky actions it would repeat a few trajectories."""
    game = Game(make_env(args.env_id, sticky=STICKY), args.seed)
    rng = np.random.default_rng(args.seed)
    act = Graphed(agent.eval().act, agent.atoms.device, args.cudagraphs)
    for _ in progress(range(steps), "collecting"):
        explores = rng.random() < COLLECT_EPSILON
        action = rng.integers(agent.actions) if explores else act(game.obs[None])
        yield game.step(int(action))


def pack_data(steps: Iterable[tuple[tuple, dict]]) -> Iterator[bytes]:
    """What Game.step returned, as a gzipped array for each of FIELDS."""
    rows = []
    padding = 3 * [(np.zeros((84, 84), np.uint8), 0, 0.0, False)]  # it fills Dopamine's stack of 4
    game_over = True
    for (frame, action, reward, _), episode in steps:
        if game_over:
            rows += padding
        game_over = bool(episode)
        rows.append((frame.copy(), action, reward, game_over))  # a view would keep its whole stack
    for dtype, column in zip(FIELDS.values(), zip(*rows, strict=True), strict=True):
        packed = io.BytesIO()
        with gzip.GzipFile("", "wb", compresslevel=4, fileobj=packed, mtime=0) as file:
            np.save(file, np.asarray(column, dtype))
        yield packed.getvalue()


def save_data(folder: Path, checkpoint: int, steps: Iterable[tuple[tuple, dict]]) -> None:
    """Writes a set of four files, or completes one that this same run began."""
    paths = [folder / f"{field}_{checkpoint}.gz" for field in FIELDS]
    if all(path.exists() for path in paths):
        print(f"{paths[0]} exists and is kept; for new data, change --save-replay")
        return
    files = dict(zip(paths, pack_data(steps), strict=True))
    with folder.with_name(f".{folder.name}.lock").open("w") as lock_file:
        with suppress(OSError):  # waits for other runs, if the file system has locks
            fcntl.flock(lock_file, fcntl.LOCK_EX)
        for path, data in files.items():
            if path.exists() and path.read_bytes() != data:
                print(f"{path} holds other data and is kept; for new data, change --save-replay")
                return
        for path, data in reversed(files.items()):  # readers go by the observations: those last
            with atomic(path) as file:
                file.write(data)
    print(f"Saved part {checkpoint} of the data in {folder}")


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
FREE_FLAGS += r"|eval_\w+|capture_video|save_replay|collect_steps"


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
    require(args, "seed", "collect_steps", least=0)
    require(args, "gamma", least=0, most=1)
    require(args, "learning_rate", least=1e-12)
    require(args, "batch_size", "n_step", "target_network_frequency", "checkpoint_every", least=1)
    require(args, "eval_episodes", "eval_every", "eval_max_frames", least=1)
    require(args, "learning_starts", "buffer_size", least=args.n_step + STACK)
    if args.total_timesteps <= args.learning_starts:
        raise ValueError("--total-timesteps must exceed --learning-starts, to learn anything")
    if args.collect_steps and not args.save_replay:
        raise ValueError("--collect-steps needs --save-replay, the folder to write to")
    args.env_id = f"{game_name(args.env_id)}NoFrameskip-v4"
    args.run_dir = as_path(args.run_dir)
    args.pretrained = as_path(args.pretrained)
    args.save_replay = as_path(args.save_replay)
    name = "rainbow-" + complete_encoder_flags(args)
    if args.freeze_encoder:
        name += "-frozen"
    if args.sticky_actions:
        name += "-sticky"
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
