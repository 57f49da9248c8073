# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "ale-py>=0.12.1", "filelock>=3.15", "gymnasium>=1.4", "numpy", "opencv-python-headless",
#     "pillow", "tensorboard", "torch>=2.11", "tqdm", "tyro>=1.0",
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

The method runs from here to the end of main: settings, equations, the network, Agent and the loop.
After it come replay, encoders, the environment, evaluation, saving data and plumbing.
"""

import copy
import ctypes
import difflib
import gc
import gzip
import hashlib
import io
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
from collections.abc import Callable, Iterable, Iterator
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
NOOP_MAX = 30  # a game starts with up to so many idle frames
MAX_FRAMES = 108_000  # emulator frames after which a game is cut off: 30 minutes
STICKY = 0.25  # with sticky actions, the chance that one repeats (Machado et al., 2018)

# --collect-steps, whose play has sticky actions too, as DQN Replay's had.
COLLECT_EPSILON = 0.01  # the chance of a random action


@dataclass
class Args:
    """Data-efficient Rainbow on Atari 100k, with a choice of encoder."""

    encoder: Literal["vit", "resnet", "nature", "der"] | None = None
    """one of Table 7's encoders, or DER's own (default: that of --pretrained, or else vit)"""
    patch_size: int | None = None
    """the ViT's patch size (Table 1; default: that of --pretrained, or else 8)"""
    pretrained: Path | None = None
    """start from the encoder in this file, ours or another's; resuming needs it in place"""
    freeze_encoder: bool = False
    """train only the head"""
    env_id: str = "MsPacmanNoFrameskip-v4"
    """the game, in any usual spelling"""
    exp_name: str = ""
    """the name in the run folder and in reports (default: from the encoder and its pretraining)"""
    seed: int = 1
    """seeds the networks, the sampling and the emulator"""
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
    eval_episodes: int = 10
    """whole games in an evaluation (Table 9)"""
    capture_video: bool = False
    """save a game of the final policy as video.gif"""
    save_replay: Path | None = None
    """write data to PATH/<Game>/: the run's steps as *_0.gz, and --collect-steps as *_1.gz"""
    collect_steps: int | None = None
    """steps of the final policy to save (default: 130,000, which is enough for the probe)"""

    total_timesteps: int = 100_000
    """agent steps, of 4 frames each"""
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
    restart_on_life_loss: bool = False
    """in training, start a new game at the first lost life, as Listing 3 does"""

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
    pretrained_key: str | None = None
    """which encoder to take, if --pretrained holds several: a part of its keys, such as teacher"""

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


# --- The Q network ---


class NoisyLinear(nn.Module):
    """A linear layer with factorised noise (Fortunato et al., 2018), which eval() turns off."""

    def __init__(self, inputs: int, outputs: int, sigma: float) -> None:
        super().__init__()
        bound = inputs**-0.5
        self.weight_mu = nn.Parameter(torch.empty(outputs, inputs).uniform_(-bound, bound))
        self.weight_sigma = nn.Parameter(torch.full((outputs, inputs), sigma * bound))
        self.bias_mu = nn.Parameter(torch.empty(outputs).uniform_(-bound, bound))
        self.bias_sigma = nn.Parameter(torch.full((outputs,), sigma * outputs**-0.5))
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

    def __init__(self, inputs: int, hidden: int, outputs: int, sigma: float) -> None:
        super().__init__()
        self.fc1 = NoisyLinear(inputs, hidden, sigma)
        self.fc2 = NoisyLinear(hidden, outputs, sigma)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(self.fc1(x).relu())


def dueling(value: Tensor, advantage: Tensor) -> Tensor:
    """Log-probabilities of the atoms (Wang et al., 2016): [B, Z], [B, A * Z] -> [B, A, Z]."""
    advantage = advantage.unflatten(1, (-1, ATOMS))
    logits = value[:, None] + advantage - advantage.mean(dim=1, keepdim=True)
    return logits.log_softmax(dim=2)


class QNetwork(nn.Module):
    def __init__(
        self, encoder: nn.Module, features: int, actions: int, hidden: int = HIDDEN
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.value = Stream(features, hidden, ATOMS, NOISE_SIGMA)
        self.advantage = Stream(features, hidden, actions * ATOMS, NOISE_SIGMA)

    def forward(self, obs: Tensor) -> Tensor:  # [B, STACK, 84, 84] -> log-probabilities [B, A, Z]
        x = self.encoder(obs)
        return dueling(self.value(x), self.advantage(x))


# --- Agent ---


class Batch(NamedTuple):
    rows: Tensor  # [B], the sampled places in the replay buffer
    obs: Tensor  # [B, STACK, 84, 84], in [0, 1]
    next_obs: Tensor  # the same, n steps later
    actions: Tensor  # [B]
    returns: Tensor  # [B], n-step
    discounts: Tensor  # [B], gamma^n, or 0 after a terminal
    weights: Tensor  # [B], the importance weights


class Agent(nn.Module):
    def __init__(self, args: Args, actions: int, device: torch.device) -> None:
        super().__init__()
        self.args = args
        self.actions = actions  # their number, A
        self.atoms = nn.Buffer(torch.linspace(-V_MAX, V_MAX, ATOMS), persistent=False)
        encoder, features = make_encoder(args.encoder, args.patch_size)
        if args.pretrained:
            weights, *_ = read_encoder(args.pretrained, args.pretrained_key, verbose=True)
            encoder.load_state_dict(weights)
        encoder.requires_grad_(not args.freeze_encoder)
        self.online = QNetwork(encoder, features, actions)
        self.target = copy.deepcopy(self.online).requires_grad_(False)
        self.target.encoder.train(not args.freeze_encoder)  # frozen, a ResNet keeps its statistics
        self.to(device)

        self.trained = [p for p in self.parameters() if p.requires_grad]
        self.optimizer = adam(self.trained, args.learning_rate, eps=ADAM_EPS)
        self.optimizers = [self.optimizer]  # those that a checkpoint saves
        self.loss_fn = torch.compile(self.loss, dynamic=False) if args.compile else self.loss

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

    def update(self, replay: "ReplayBuffer", beta: Tensor) -> dict[str, Tensor]:
        # 1. Sample by priority, and compute the loss. The target network has noise of its own.
        batch = replay.batch(replay.draw(self.args.batch_size), beta)
        draw_noise(self.target)
        self.online.encoder.train(not self.args.freeze_encoder)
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


def main(args: Args | None = None) -> None:
    args = args or parse_flags()
    device = set_up(args)
    game = Game(make_env(args.env_id, args.sticky), args.seed, args.restart_on_life_loss)
    replay = ReplayBuffer(args, device)
    agent = Agent(args, gym.spaces.flatdim(game.env.action_space), device)
    data = data_folder(args, args.save_replay) if args.save_replay else None

    # On a GPU, each of these is captured once as a CUDA graph, and then replayed.
    act = Graphed(agent.act, device, args.cudagraphs)
    add = Graphed(replay.add, device, args.cudagraphs)
    update = Graphed(partial(agent.update, replay), device, args.cudagraphs)

    with Run(args, args.env_id, device, "model.pt") as run:
        resume(run, agent, game, replay, add)

        start = args.learning_starts
        total = args.total_timesteps
        losses: dict[str, Tensor] = {}
        for step in run.steps(total, agent, game=game.state_dict, replay=replay.state_dict):
            # 1. Choose an action. The noisy layers do the exploring.
            action = int(act(game.obs[None]))

            # 2. Learn. This comes before the emulator's step, which can then run beside the GPU.
            if step >= start:
                beta = BETA_START + (1 - BETA_START) * (step - start) / (total - start)
                losses = update(beta)
            if (step + 1) % args.target_network_frequency == 0:
                agent.target.load_state_dict(agent.online.state_dict())

            # 3. Take the action, and store what happened.
            row, episode = game.step(action)
            add(*row)

            # 4. Measure.
            run.log(episode)
            if run.every(100):
                run.log(run.speed())
            if run.every(100) and losses:
                run.log(losses | replay_metrics(agent, replay))
            if args.eval_every and run.every(args.eval_every) and run.step < total:
                evaluate_midway(agent, run)

        if not run.finished:
            run.save(run.weights, weights=agent.online.state_dict(), game=game.state_dict())
        if data:
            save_play(data, agent, run)
        evaluate_and_finish(agent, run)


# --- Replay, and the optimiser ---


class ReplayBuffer(nn.Module):
    """A prioritised ring. Row t is a frame, the action taken on seeing it, its reward and done."""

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
        """A row drawn twice takes the larger. Plain assignment would be a race on a GPU."""
        self.priorities.scatter_reduce_(0, rows, priorities, "amax", include_self=False)
        self.max_priority.clamp_(min=priorities.max())

    def plain_obs(self, rows: Tensor) -> Tensor:
        """The observations that end at some rows: [B] -> [B, STACK, 84, 84] in [0, 1].

        With done at row 7, the observation at row 9 is a blank frame, then rows 8 and 9.
        """
        stack = (rows[:, None] + self.times[:STACK]) % self.capacity
        dones = self.dones[stack]
        return self.observe(stack, episodes=dones.cumsum(dim=1) - dones)

    def observe(self, rows: Tensor, episodes: Tensor) -> Tensor:
        """Stacks the frames of rows [B, STACK], with zeros for those of an earlier episode."""
        blank = self.capacity  # the extra row of self.frames
        rows = torch.where(episodes == episodes[:, -1:], rows, blank)
        frames = self.frames.index_select(0, rows.flatten()).unflatten(0, rows.shape)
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


def adam(parameters: Any, lr: float, **options: Any) -> torch.optim.Adam:
    """Adam as one kernel that a CUDA graph can capture."""
    return torch.optim.Adam(parameters, lr, fused=True, capturable=True, **options)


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


def start_game(args: Args, seed: int) -> tuple[gym.vector.VectorEnv, np.ndarray]:
    """One evaluation game in an emulator of its own, and its first observation."""
    options: dict[str, Any] = {}  # none by default, so that a stand-in game need take none
    if args.sticky_actions:
        options["repeat_action_probability"] = STICKY
    if args.eval_max_frames != MAX_FRAMES:
        options["max_num_frames_per_episode"] = args.eval_max_frames
    env = make_eval_envs(args.env_id, 1, **options)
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
    env = make_env(args.env_id, args.sticky)
    env = gym.wrappers.FrameStackObservation(env, STACK, padding_type="zero")
    rng = np.random.default_rng(args.seed)
    obs: Any = env.reset(seed=args.seed)[0]
    frames: list[Any] = []
    over = False
    steps_per_second = 60 // FRAME_SKIP
    while not over and len(frames) < 5 * 60 * steps_per_second:
        frames.append(env.render())
        action = play(agent, obs[None], EVAL_EPSILON, rng)[0]
        obs, _, over, _, _ = env.step(action)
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


# --- Saving play in the DQN Replay format, whose numbered sets of files are called checkpoints ---

FIELDS = {"observation": np.uint8, "action": np.int32, "reward": np.float32, "terminal": np.uint8}


def existing_data(folder: Path, checkpoint: int) -> list[Path]:
    paths = [folder / f"{field}_{checkpoint}.gz" for field in FIELDS]
    return [path for path in paths if path.exists()]


def data_folder(args: Args, root: Path) -> Path:
    """Where the data will go, checked before any training."""
    rows = max(args.total_timesteps, args.collect_steps or 0)
    require_memory(rows * 84 * 84, torch.device("cpu"), "--collect-steps or --total-timesteps")
    folder = root / game_name(args.env_id)
    make_folder(folder, f"to {folder}", "--save-replay")
    existing = existing_data(folder, 0) + existing_data(folder, 1)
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
    for _ in tqdm(range(steps), "collecting", mininterval=1):
        explores = rng.random() < COLLECT_EPSILON
        action = rng.integers(agent.actions) if explores else act(game.obs[None])
        yield game.step(int(action))


def pack_data(steps: Iterable[tuple[tuple, dict]]) -> tuple[dict[str, bytes], int]:
    """What Game.step returned as a gzipped array for each field, and their number of rows."""
    frames = bytearray()
    rows = []
    padding = 3  # rows of zeros before each game, which fill Dopamine's stack of 4
    game_over = True
    for (frame, action, reward, _), episode in steps:
        if game_over:
            frames += bytes(padding * frame.size)
            rows += padding * [(0, 0.0, False)]
        game_over = bool(episode)
        frames += frame.tobytes()
        rows.append((action, reward, game_over))

    columns = [np.frombuffer(frames, np.uint8).reshape(-1, 84, 84), *zip(*rows, strict=True)]
    files = {}
    for (field, dtype), column in zip(FIELDS.items(), columns, strict=True):
        packed = io.BytesIO()
        with gzip.GzipFile("", "wb", compresslevel=4, fileobj=packed, mtime=0) as file:
            np.save(file, np.asarray(column, dtype))
        files[field] = packed.getvalue()
    return files, len(rows)


def save_data(folder: Path, checkpoint: int, steps: Iterable[tuple[tuple, dict]]) -> None:
    """Writes a set of four files, or completes one that this same run began."""
    existing = existing_data(folder, checkpoint)
    if len(existing) == len(FIELDS):
        print(f"{existing[0]} exists and is kept; for new data, change --save-replay")
        return
    packed, rows = pack_data(steps)
    files = {folder / f"{field}_{checkpoint}.gz": data for field, data in packed.items()}
    for path in existing:
        if path.read_bytes() != files[path]:
            print(f"{path} holds other data and is kept; move its set away or change --save-replay")
            return
    with ExitStack() as stack:  # all four are written before any appears, the observations last
        for path, data in files.items():
            stack.enter_context(atomic(path)).write(data)
        for path in existing_data(folder, checkpoint):  # any that appeared meanwhile
            if path.read_bytes() != files[path]:
                sys.exit(f"error: another run has written {path}; change --save-replay")
    for draft in folder.glob(f".*_{checkpoint}.gz.*.partial"):  # those that a kill left
        draft.unlink(missing_ok=True)
    print(f"Saved {rows:,} rows as checkpoint {checkpoint} in {folder}")


# --- Checking the flags ---


def check_args(args: Args) -> None:
    """Completes names and paths, and refuses what makes no sense. Other flags have no limits."""
    require_positive(args, "total_timesteps", "learning_starts", "buffer_size", "batch_size")
    require_positive(args, "learning_rate", "n_step", "target_network_frequency", "patch_size")
    require_positive(args, "checkpoint_every", "eval_episodes", "eval_every", "eval_max_frames")
    require_positive(args, "seed", "collect_steps", or_zero=True)
    require_positive(args, "gamma", or_zero=True, most=1)
    least = args.n_step + STACK
    if min(args.learning_starts, args.buffer_size) < least:
        raise ValueError(f"--learning-starts and --buffer-size must be at least {least}")
    if args.total_timesteps <= args.learning_starts:
        raise ValueError("--total-timesteps must exceed --learning-starts, to learn anything")
    if args.collect_steps and not args.save_replay:
        raise ValueError("--collect-steps needs --save-replay, the folder to write to")

    args.env_id = f"{game_name(args.env_id)}NoFrameskip-v4"
    args.run_dir = as_path(args.run_dir)
    args.pretrained = as_path(args.pretrained)
    args.save_replay = as_path(args.save_replay)
    if args.eval_max_frames is None:
        args.eval_max_frames = MAX_FRAMES
    label = pretrained_label(args)
    if not args.exp_name:
        args.exp_name = f"rainbow-{label}"
        if args.freeze_encoder:
            args.exp_name += "-frozen"
        if args.sticky_actions:
            args.exp_name += "-sticky"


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
