# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "ale-py>=0.12.1", "gymnasium>=1.4", "numpy", "opencv-python-headless", "pillow",
#     "tensorboard", "torch>=2.11", "tqdm", "tyro>=1.0",
# ]
# ///
"""SPR on Atari 100k, with a choice of self-supervised loss.

Rainbow learns from augmented frames. A transition model rolls its latent state K steps forward,
and a self-supervised loss pulls each prediction toward the encoding of what really came next.
That loss is SPR's own (BYOL), Barlow Twins or VICReg.

Cagatan and Akgun, "Uncovering RL Integration in SSL Loss", https://arxiv.org/abs/2410.17428

    python spr_ssl_atari.py --ssl barlow --env-id PongNoFrameskip-v4

Shapes: B batch, K jumps, A actions, Z atoms, D embedding width.
"""

import copy
import difflib
import json
import math
import os
import re
import shlex
import signal
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple

import ale_py
import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from PIL import Image
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm


class Variant(NamedTuple):
    objective: str
    masked: bool  # leave out predictions at and after a terminal state
    weighted: bool  # weight each sample's loss by its replay importance weight
    batch_size: int
    updates_per_step: int
    ssl_weight: float
    covariance_weight: float = 0.0


# fmt: off
VARIANTS = {
    #                     objective masked weighted batch updates weight covariance
    "byol":       Variant("byol",   True,  True,    32,   2,      5.0),         # SPR
    "naked":      Variant("byol",   False, False,   32,   2,      5.0),         # SPR-Naked
    "naked-non":  Variant("byol",   True,  False,   32,   2,      5.0),         # SPR-Naked+Non
    "naked-prio": Variant("byol",   False, True,    32,   2,      5.0),         # SPR-Naked+Prio
    "barlow":     Variant("barlow", False, False,   64,   1,      1e-3),        # SPR-Barlow
    "vicreg":     Variant("vicreg", False, False,   64,   1,      1.0,   10.0), # SPR-VICReg-High
    "vicreg-low": Variant("vicreg", False, False,   64,   1,      1.0,   1.0),  # SPR-VICReg-Low
    "barlow-non": Variant("barlow", True,  False,   64,   1,      1e-3),        # Table 2
    "vicreg-non": Variant("vicreg", True,  False,   64,   1,      1.0,   10.0), # Table 2
    "none":       Variant("none",   False, False,   32,   2,      0.0),         # Rainbow alone
}
# fmt: on
STACK = 4  # frames in an observation
PAD = 4  # the largest random shift, in pixels
ATOMS = 51
V_MAX = 10.0  # the atoms span [-V_MAX, V_MAX]
MAX_FRAMES = 108_000  # a game is cut off after 30 minutes


@dataclass
class Args:
    """SPR on Atari 100k, with a choice of self-supervised loss."""

    ssl: Literal[tuple(VARIANTS)] = "byol"  # type: ignore[valid-type]
    """byol is SPR; naked lacks its terminal mask (-non) and priority weights (-prio); Table 3"""
    env_id: str = "PongNoFrameskip-v4"
    """the game, in any usual spelling"""
    exp_name: str = ""
    """the name in the run folder and in reports (default: spr- and the variant)"""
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
    eval_episodes: int = 100
    """whole games played after training"""
    capture_video: bool = False
    """save a game of the final policy as video.gif"""
    dormant_threshold: float = 0.025
    """the relative activity up to which a unit is dormant (appendix G; the value is ours)"""

    total_timesteps: int = 100_000
    """agent steps, of 4 frames each"""
    learning_starts: int = 2_000
    """steps of random play before the first update"""
    buffer_size: int = 100_000
    """steps kept for replay"""
    batch_size: int | None = None
    """samples in an update (default: 32, or 64 for Barlow Twins and VICReg; appendix H)"""
    updates_per_step: int | None = None
    """updates after each step (default: 2, or 1 for Barlow Twins and VICReg)"""
    learning_rate: float = 1e-4
    """Adam's step size"""
    gamma: float = 0.99
    """the discount"""
    n_step: int = 10
    """rewards summed before bootstrapping"""
    tau: float = 1.0
    """how far the target network moves toward the online one after each update"""
    bootstrap_through_terminals: bool = False
    """reproduce the official code's bug, which sees a terminal only at a return's first step"""

    jumps: int = 5
    """K, the steps predicted; 0 is ZeroJump (Table 2)"""
    stop_gradient: bool = True
    """keep the gradient out of the prediction targets (Table 1)"""
    ssl_weight: float | None = None
    """the SSL loss's weight (default: SPR's 5; our own 1e-3 for Barlow Twins and 1 for VICReg)"""
    barlow_lambda: float = 0.0051
    """lambda in equation 1"""
    covariance_weight: float | None = None
    """beta in equation 8 (default: 1 for vicreg-low; otherwise our own 10)"""

    def __post_init__(self) -> None:
        given = {k: v for k, v in asdict(self).items() if k in Variant._fields and v is not None}
        self.variant = VARIANTS[self.ssl]._replace(**given)
        vars(self).update({k: v for k, v in self.variant._asdict().items() if hasattr(self, k)})
        check_flags(self, r"seed|jumps|gamma|\w+_(weight|lambda|threshold)", fractions="gamma|tau")
        self.env_id = f"{game_name(self.env_id)}NoFrameskip-v4"
        ablations = "-zerojump" * (self.jumps == 0) + "-nostopgrad" * (not self.stop_gradient)
        self.exp_name = self.exp_name or f"spr-{self.ssl}{ablations}"
        least = max(self.n_step, self.jumps) + STACK
        if min(self.learning_starts, self.buffer_size) < least:
            raise ValueError(f"--learning-starts and --buffer-size must be at least {least}")
        if self.total_timesteps <= self.learning_starts:
            raise ValueError("--total-timesteps must exceed --learning-starts, to learn anything")
        if self.batch_size == 1:
            raise ValueError("--batch-size must be at least 2, for batch statistics")


# --- Environment ---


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


def make_eval_envs(env_id: str, count: int) -> gym.vector.VectorEnv:
    """Copies of make_env's game, with stacked frames, stepped on threads."""
    return ale_py.AtariVectorEnv(
        gym.spec(f"ALE/{game_name(env_id)}-v5").kwargs["game"],
        count,
        stack_num=STACK,
        max_num_frames_per_episode=MAX_FRAMES,
        reward_clipping=False,
        use_fire_reset=False,
    )


class Game:
    """Play as the learner sees it: a lost life ends the return and the stack, but not the game.

    The seed and the actions determine every frame, so a checkpoint stores those and no frames.
    """

    def __init__(self, env: gym.Env, seed: int, restart_on_life_loss: bool = False) -> None:
        self.env, self.restart_on_life_loss = env, restart_on_life_loss
        self.actions: list[int] = []
        self.checksum = 0  # of all frames so far
        self.restart(seed)

    def restart(self, seed: int | None = None) -> None:
        frame, info = self.env.reset(seed=seed)
        self.obs = np.stack([np.zeros_like(frame)] * (STACK - 1) + [frame])
        self.lives, self.score, self.length = info["lives"], 0.0, 0

    def step(self, action: int) -> tuple[tuple, dict[str, float]]:
        """Returns a row for replay (frame, action, reward, done) and, at game over, the score."""
        seen = self.obs[-1]
        frame, reward, terminated, truncated, info = self.env.step(action)
        done = terminated or truncated or info["lives"] < self.lives
        self.actions.append(action)
        self.checksum = zlib.crc32(seen.tobytes(), self.checksum)
        self.lives = info["lives"]
        self.score += float(reward)
        self.length += 1
        self.obs = np.concatenate([self.obs[1:] * (not done), frame[None]])
        episode = {}
        if terminated or truncated or (done and self.restart_on_life_loss):
            episode = {"charts/episodic_return": self.score, "charts/episodic_length": self.length}
            self.restart()
        return (seen, action, float(np.sign(float(reward))), done), episode

    def state_dict(self) -> dict[str, Any]:
        return {"actions": torch.tensor(self.actions, dtype=torch.uint8), "checksum": self.checksum}

    def play_back(self, state: dict[str, Any]) -> Iterator[tuple[tuple, dict[str, float]]]:
        """Repeats the steps of a state_dict."""
        yield from map(self.step, tqdm(state["actions"].tolist(), "playing back", leave=False))
        if self.checksum != state["checksum"]:
            sys.exit("error: the saved actions give other frames; use the ale-py that made them")


# --- Replay ---


class Batch(NamedTuple):
    rows: Tensor  # [B]
    stacks: Tensor  # [K + 2, B, STACK], the rows of the frames in o_0 .. o_K and o_n
    actions: Tensor  # [K + 1, B]
    returns: Tensor  # [B], n-step
    discounts: Tensor  # [B], gamma^n, or 0 after a terminal
    mask: Tensor  # [K + 1, B], the terminal mask M
    weights: Tensor  # [B], the importance weights w


class ReplayBuffer(nn.Module):
    """A prioritised ring. Row t is a frame, the action taken on seeing it, its reward and done."""

    def __init__(self, args: Args, device: torch.device) -> None:
        super().__init__()
        self.args, self.horizon = args, max(args.n_step, args.jumps)
        self.capacity = size = min(args.buffer_size, args.total_timesteps)
        side = 84 + 2 * PAD
        require_memory(size * side**2, device, "--buffer-size")
        with device:
            self.frames = torch.zeros(size + 1, side, side, dtype=torch.uint8)  # the last stays 0
            self.actions = torch.zeros(size, dtype=torch.long)
            self.rewards = torch.zeros(size)
            self.dones = torch.zeros(size, dtype=torch.long)
            self.count = torch.zeros(1, dtype=torch.long)
            self.priorities = nn.Buffer(torch.zeros(size))  # 0 where a row may not be sampled
            self.times = torch.arange(1 - STACK, self.horizon + 1)  # around a sampled row
            self.obs_times = torch.tensor([*range(args.jumps + 1), args.n_step])
            self.gammas = args.gamma ** torch.arange(args.n_step)

    def add(self, frame: Tensor, action: Tensor, reward: Tensor, done: Tensor) -> None:
        row = self.count % self.capacity
        self.frames[row] = F.pad(frame[None].float(), (PAD,) * 4, "replicate").byte()
        self.actions[row], self.rewards[row], self.dones[row] = action, reward, done.long()
        # The stacks that held the old frame are gone, and an earlier row's future is complete.
        self.priorities.index_fill_(0, (row - self.times[:STACK]) % self.capacity, 0)
        self.priorities[(row - self.horizon) % self.capacity] = (self.count >= self.horizon).float()
        self.count += 1

    def draw(self, batch_size: int) -> Tensor:
        """Rows in proportion to priority. In float32, rounding could land on an empty one."""
        total = self.priorities.cumsum(0, dtype=torch.float64)
        points = total[-1] * torch.rand(batch_size, dtype=total.dtype, device=total.device)
        return torch.searchsorted(total, points, right=True).clamp(max=self.capacity - 1)

    def batch(self, rows: Tensor, beta: Tensor) -> Batch:
        K, n, now = self.args.jumps, self.args.n_step, STACK - 1
        window = (rows[:, None] + self.times) % self.capacity  # [B, times]; t = 0 is at `now`
        dones = self.dones[window]
        episode = dones.cumsum(1) - dones  # equal where no terminal lies between
        alive = episode[:, now:] == episode[:, now, None]  # no terminal before time t
        mask = (alive & (dones[:, now:] == 0))[:, : K + 1]

        # A terminal within the K jumps freezes all later observations, o_n included.
        last = torch.where(mask[:, -1], self.horizon, mask.sum(1))
        newest = now + torch.minimum(self.obs_times, last[:, None])  # [B, K + 2]
        columns = (newest[..., None] + self.times[:STACK]).flatten(1)
        stacks = window.gather(1, columns).unflatten(1, (K + 2, STACK))
        episodes = episode.gather(1, columns).unflatten(1, (K + 2, STACK))
        stacks = torch.where(episodes == episodes[..., -1:], stacks, self.capacity)

        checked = 1 if self.args.bootstrap_through_terminals else n
        weights = (self.priorities[rows] + 1e-5) ** -beta
        return Batch(
            rows=rows,
            stacks=stacks.transpose(0, 1),
            actions=self.actions[window[:, now : now + K + 1]].T,
            returns=(self.rewards[window[:, now : now + n]] * alive[:, :n] * self.gammas).sum(1),
            discounts=self.args.gamma**n * (1 - dones[:, now : now + checked].amax(1)),
            mask=mask.T.float(),
            weights=weights / weights.max(),
        )

    def observe(self, stacks: Tensor, shifts: Tensor) -> Tensor:
        """Stacks [N, STACK], cropped at shifts [N, 2], as pixels [N, STACK, 84, 84]: one gather."""
        crops = self.frames.unfold(1, 84, 1).unfold(2, 84, 1)  # a view: [rows, 9, 9, 84, 84]
        frames = crops[stacks, shifts[:, :1], shifts[:, 1:]].unbind(1)
        return torch.stack(frames, 3).permute(0, 3, 1, 2).float()  # channels last convolve faster


# --- Augmentation ---


def augment(replay: ReplayBuffer, stacks: Tensor) -> Tensor:
    """A random shift and intensity for each stack: [..., STACK] -> [N, STACK, 84, 84], over 255."""
    stacks = stacks.reshape(-1, STACK)
    shifts = torch.randint(2 * PAD + 1, (len(stacks), 2), device=stacks.device)
    intensity = 1 + 0.05 * torch.randn(len(stacks), 1, 1, 1, device=stacks.device).clamp(-2, 2)
    return replay.observe(stacks, shifts).mul_(intensity / 255)


# --- Networks ---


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
    """Log-probabilities of the atoms: [B, Z], [B, A * Z] -> [B, A, Z]."""
    advantage = advantage.unflatten(1, (-1, ATOMS))
    return (value[:, None] + advantage - advantage.mean(1, keepdim=True)).log_softmax(2)


def min_max(h: Tensor) -> Tensor:
    """Rescales each sample's latent to [0, 1]."""
    h = h - h.amin((1, 2, 3), keepdim=True)
    return h / h.amax((1, 2, 3), keepdim=True).clamp(min=1e-8)


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(STACK, 32, 8, stride=4)
        self.conv2 = nn.Conv2d(32, 64, 4, stride=2)
        self.conv3 = nn.Conv2d(64, 64, 3)

    def forward(self, obs: Tensor) -> Tensor:  # [B, STACK, 84, 84] -> [B, 64, 7, 7]
        return min_max(self.conv3(self.conv2(self.conv1(obs).relu_()).relu_()).relu_())


class QNetwork(nn.Module):
    def __init__(self, actions: int, hidden: int = 256) -> None:
        super().__init__()
        self.encoder = Encoder()
        self.value = Stream(64 * 7 * 7, hidden, ATOMS, sigma=0.5)
        self.advantage = Stream(64 * 7 * 7, hidden, actions * ATOMS, sigma=0.5)

    def head(self, h: Tensor) -> Tensor:  # [B, 64, 7, 7] -> [B, A, Z]
        x = h.flatten(1)
        x = x.detach().lerp(x, 0.5**0.5)  # the same value, with the gradient scaled by 1 / sqrt 2
        return dueling(self.value(x), self.advantage(x))

    def project(self, h: Tensor) -> Tensor:  # [N, 64, 7, 7] -> [N, D]
        """SPR's projection is the head's first layer, without noise."""
        x = h.flatten(1)
        return torch.cat([self.value.fc1.mean(x), self.advantage.fc1.mean(x)], 1)

    def forward(self, obs: Tensor) -> Tensor:
        return self.head(self.encoder(obs))


class TransitionModel(nn.Module):
    def __init__(self, actions: int) -> None:
        super().__init__()
        self.one_hot = nn.Buffer(torch.eye(actions), persistent=False)
        self.conv1 = nn.Conv2d(64 + actions, 64, 3, padding=1)
        self.bn = nn.BatchNorm2d(64, track_running_stats=False)
        self.conv2 = nn.Conv2d(64, 64, 3, padding=1)

    def forward(self, h: Tensor, action: Tensor) -> Tensor:  # [B, 64, 7, 7], [B] -> [B, 64, 7, 7]
        planes = self.one_hot[action][..., None, None].expand(-1, -1, 7, 7)
        x = torch.cat([h, planes.contiguous(memory_format=torch.channels_last)], 1)
        return min_max(self.conv2(self.bn(self.conv1(x).relu_())).relu_())


# --- Equations ---


def greedy(log_p: Tensor, atoms: Tensor) -> Tensor:
    """The action of highest expected return: [B, A, Z] -> [B]."""
    return (log_p.exp() * atoms).sum(2).argmax(1)


def of_action(log_p: Tensor, action: Tensor) -> Tensor:
    """[B, A, Z], [B] -> [B, Z]."""
    return log_p.gather(1, action[:, None, None].expand(-1, 1, ATOMS))[:, 0]


def c51_target(next_p: Tensor, returns: Tensor, discounts: Tensor, atoms: Tensor) -> Tensor:
    """Moves each atom to R + gamma^n z and splits its mass between its two nearest atoms."""
    moved = (returns[:, None] + discounts[:, None] * atoms).clamp(-V_MAX, V_MAX)  # [B, Z]
    distance = (moved[..., None] - atoms).abs() * (ATOMS - 1) / (2 * V_MAX)  # [B, from, to]
    return (next_p[..., None] * (1 - distance).clamp(min=0)).sum(1)


def byol_loss(prediction: Tensor, target: Tensor) -> Tensor:
    """The squared distance between unit vectors, for each sample: [..., D] -> [...]."""
    difference = F.normalize(prediction, dim=-1, eps=1e-3) - F.normalize(target, dim=-1, eps=1e-3)
    return difference.square().sum(-1)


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


def barlow_loss(z_a: Tensor, z_b: Tensor, mask: Tensor, barlow_lambda: float) -> Tensor:
    """Barlow Twins, equations 1 and 2: [..., B, D] -> [...]."""
    z, n = centre(torch.stack([z_a, z_b]), mask)
    z = z * (z.square().sum(-2, keepdim=True) / n + 1e-5).rsqrt()
    correlation = z[0].mT @ (z[1] / n)  # [..., D, D]
    invariance = (1 - correlation.diagonal(0, -2, -1)).square().sum(-1)
    return invariance + barlow_lambda * off_diagonal(correlation)


def vicreg_terms(z_a: Tensor, z_b: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """VICReg's invariance (a mean over D too), variance and covariance: [..., B, D] -> [...]."""
    z, n = centre(torch.stack([z_a, z_b]), mask)
    unbiased = z / (n - 1).clamp(min=1)
    invariance = ((z_a - z_b).square().mean(-1) * mask).sum(-1) / n[..., 0, 0]
    variance = (1 - ((z * unbiased).sum(-2) + 1e-4).sqrt()).relu().mean(-1)
    covariance = off_diagonal(z.mT @ unbiased) / z.shape[-1]
    return invariance, variance.mean(0), covariance.sum(0)  # over the two views


def vicreg_loss(z_a: Tensor, z_b: Tensor, mask: Tensor, covariance_weight: float) -> Tensor:
    """Equation 8: [..., B, D] -> [...]."""
    invariance, variance, covariance = vicreg_terms(z_a, z_b, mask)
    return 25 * invariance + 25 * variance + covariance_weight * covariance


def sum_over_jumps(losses: Tensor) -> Tensor:
    """Equation 10: the loss at k = 0 plus its mean over k = 1 .. K."""
    return losses[0] + losses[1:].sum() / max(len(losses) - 1, 1)


def srank(features: Tensor) -> Tensor:
    """The fewest singular values of [N, D] that hold 99% of their sum (Kumar et al., 2021)."""
    total = torch.linalg.svdvals(features).cumsum(0)
    return (total < 0.99 * total[-1]).sum() + 1


def dormant_share(activations: Tensor, threshold: float) -> Tensor:
    """The share of units far less active than their layer's mean (Sokar et al., 2023)."""
    activity = activations.abs().mean(0)
    return (activity <= threshold * activity.mean()).float().mean()


# --- Agent ---


class Agent(nn.Module):
    def __init__(self, args: Args, actions: int, device: torch.device) -> None:
        super().__init__()
        self.args, self.actions, self.variant = args, actions, args.variant
        self.online = QNetwork(actions)
        draw_noise(self.online)
        self.target = copy.deepcopy(self.online).requires_grad_(False)
        predicts = args.jumps > 0 and self.variant.objective != "none"
        self.transition = TransitionModel(actions) if predicts else nn.Identity()
        self.predictor = nn.Linear(512, 512) if self.variant.objective == "byol" else nn.Identity()
        self.atoms = nn.Buffer(torch.linspace(-V_MAX, V_MAX, ATOMS), persistent=False)
        self.to(device)
        trained = [p for p in self.parameters() if p.requires_grad]
        self.optimizers = [adam(trained, args.learning_rate, eps=1.5e-4)]
        self.loss_fn = torch.compile(self.loss, dynamic=False) if args.compile else self.loss

    @torch.no_grad()
    def act(self, obs: Tensor) -> Tensor:
        """Greedy, under the noise that the latest update left: uint8 [B, STACK, 84, 84] -> [B]."""
        return greedy(self.online(obs / 255), self.atoms)

    def rl_loss(self, h: Tensor, replay: ReplayBuffer, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each sample's cross-entropy and KL divergence to the double-Q target."""
        with torch.no_grad():
            best = greedy(self.online(augment(replay, batch.stacks[-1])), self.atoms)
            next_p = of_action(self.target(augment(replay, batch.stacks[-1])), best).exp()
            target = c51_target(next_p, batch.returns, batch.discounts, self.atoms)
        log_p = of_action(self.online.head(h), batch.actions[0])
        clipped = target.clamp(1e-6, 1)
        kl = (clipped * (clipped.log() - log_p.detach())).sum(1).clamp(1e-6, 1e6)
        return -(target * log_p).sum(1), kl

    def ssl_loss(self, h: Tensor, replay: ReplayBuffer, batch: Batch) -> Tensor:
        """Rolls the latent h forward and compares it with the observations that followed."""
        args, variant = self.args, self.variant
        latents = [h]
        for action in batch.actions[:-1]:
            latents.append(self.transition(latents[-1], action))

        first = int(variant.objective == "byol" and args.jumps > 0)  # SPR weighs k = 0 by zero
        mask = batch.mask[first:] if variant.masked else torch.ones_like(batch.mask[first:])
        branch = self.target if args.stop_gradient else self.online
        z_a = self.predictor(self.online.project(torch.cat(latents[first:])))
        z_b = branch.project(branch.encoder(augment(replay, batch.stacks[first:-1])))
        z_a, z_b = z_a.unflatten(0, mask.shape), z_b.unflatten(0, mask.shape)  # [k, B, D]

        if variant.objective == "barlow":
            return sum_over_jumps(barlow_loss(z_a, z_b, mask, args.barlow_lambda))
        if variant.objective == "vicreg":
            return sum_over_jumps(vicreg_loss(z_a, z_b, mask, variant.covariance_weight))
        weights = batch.weights if variant.weighted else 1.0
        return (byol_loss(z_a, z_b) * mask * weights).mean()  # equation 9

    def loss(self, replay: ReplayBuffer, batch: Batch) -> tuple[dict[str, Tensor], Tensor]:
        h = self.online.encoder(augment(replay, batch.stacks[0]))
        cross_entropy, kl = self.rl_loss(h, replay, batch)
        rl = (batch.weights * cross_entropy).mean()
        if self.variant.objective == "none":
            return {"rl": rl, "total": rl}, kl
        ssl = self.ssl_loss(h, replay, batch)
        return {"rl": rl, "ssl": ssl, "total": rl + self.variant.ssl_weight * ssl}, kl

    def update(self, replay: ReplayBuffer, beta: Tensor) -> dict[str, Tensor]:
        batch = replay.batch(replay.draw(self.variant.batch_size), beta)
        draw_noise(self.online)
        losses, kl = self.loss_fn(replay, batch)

        self.optimizers[0].zero_grad()
        losses["total"].backward()
        losses["grad_norm"] = nn.utils.clip_grad_norm_(self.online.parameters(), 10)
        if isinstance(self.transition, TransitionModel):
            nn.utils.clip_grad_norm_(self.transition.parameters(), 10)
        self.optimizers[0].step()

        replay.priorities.scatter_reduce_(0, batch.rows, kl.sqrt(), "amax", include_self=False)
        move_toward(self.target, self.online, self.args.tau)
        for old, new in zip(self.target.buffers(), self.online.buffers(), strict=True):
            old.copy_(new)  # the next target uses this update's noise
        return {f"losses/{name}": value.detach() for name, value in losses.items()}

    @torch.no_grad()
    def diagnostics(self, replay: ReplayBuffer) -> dict[str, Tensor]:
        """Appendix G, on up to 2,048 states spread over the buffer, with no noise or shift."""
        rows = replay.priorities.nonzero()[:, 0]
        rows = rows[:: math.ceil(len(rows) / 2048)]
        stacks = replay.batch(rows, self.atoms.new_zeros(())).stacks[0]
        chunks = (replay.observe(s, torch.full_like(s[:, :2], PAD)) for s in stacks.split(256))
        h = torch.cat([self.online.encoder(pixels / 255) for pixels in chunks])
        value, advantage = self.online.project(h).relu().chunk(2, 1)
        metrics = {}
        for name, x in {"encoder": h.flatten(1), "value": value, "advantage": advantage}.items():
            metrics[f"diagnostics/srank_{name}"] = srank(x)
            metrics[f"diagnostics/dormant_{name}"] = dormant_share(x, self.args.dormant_threshold)
        return metrics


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


def save_gif(path: Path, frames: list[Any], milliseconds: int) -> None:
    first, *rest = map(Image.fromarray, frames)
    with atomic(path) as file:
        first.save(file, "GIF", save_all=True, append_images=rest, duration=milliseconds, loop=0)


# --- Evaluation and training ---


def play(agent: Agent, obs: np.ndarray, epsilon: float, rng: np.random.Generator) -> np.ndarray:
    """Epsilon-greedy actions for a batch of observations."""
    actions = agent.act(torch.as_tensor(obs, device=agent.atoms.device)).cpu().numpy()
    random = rng.integers(agent.actions, size=len(obs))
    return np.where(rng.random(len(obs)) < epsilon, random, actions)


def evaluate(agent: Agent, args: Args, epsilon: float = 0.001) -> dict[str, Any]:
    """Plays whole games side by side, with the noise off."""
    agent.eval()
    rng, count = np.random.default_rng(args.seed), args.eval_episodes
    envs = make_eval_envs(args.env_id, count)
    obs, _ = envs.reset(seed=int(rng.integers(2**30)))
    returns, playing, capped = np.zeros(count), np.ones(count, bool), 0
    with tqdm(desc="evaluating", total=count, unit="game", miniters=0, mininterval=1) as bar:
        while playing.any():
            actions = np.zeros(count, np.int64)
            actions[playing] = play(agent, obs[playing], epsilon, rng)
            obs, rewards, terminated, truncated, _ = envs.step(actions)
            returns += rewards * playing
            capped += int((playing & truncated & ~terminated).sum())
            playing &= ~(terminated | truncated)
            bar.update(int((~playing).sum()) - bar.n)
    envs.close()
    return {"returns": returns.tolist(), "capped_episodes": capped}


def record_video(agent: Agent, args: Args, path: Path) -> None:
    """One more evaluation game, in colour; its first five minutes at most."""
    env = gym.wrappers.FrameStackObservation(make_env(args.env_id), STACK, padding_type="zero")
    obs: Any = env.reset(seed=args.seed)[0]
    rng, over = np.random.default_rng(args.seed), False
    frames: list[Any] = []
    while not over and len(frames) < 4500:
        frames.append(env.render())
        obs, _, over, _, _ = env.step(play(agent, obs[None], 0.001, rng)[0])
    save_gif(path, frames, 70)


def main(args: Args | None = None) -> None:
    args = args or tyro.cli(Args)
    device = set_up(args)
    game = Game(make_env(args.env_id), args.seed)
    replay = ReplayBuffer(args, device)
    agent = Agent(args, gym.spaces.flatdim(game.env.action_space), device)
    act = Graphed(agent.act, device, args.cudagraphs)
    add = Graphed(replay.add, device, args.cudagraphs)
    update = Graphed(partial(agent.update, replay), device, args.cudagraphs)
    start, total = args.learning_starts, args.total_timesteps
    random_actions = np.random.default_rng(args.seed).integers(agent.actions, size=start + 1)

    run = Run(args, args.env_id, device, "model.pt")
    if run.finished:
        agent.online.load_state_dict(run.saved["weights"])
    elif run.saved:
        for row, _ in game.play_back(run.saved["game"]):
            add(*row)
        replay.load_state_dict(run.saved["replay"])
        run.restore(agent)

    losses: dict[str, Tensor] = {}
    for step in run.steps(total, agent, game=game.state_dict, replay=replay.state_dict):
        action = int(random_actions[step] if step <= start else act(game.obs[None]))
        if step >= start:
            beta = 0.4 + 0.6 * (step - start) / (total - start)
            for _ in range(args.variant.updates_per_step):
                losses = update(beta)
        row, episode = game.step(action)  # the emulator runs while the GPU learns
        add(*row)

        run.log(episode)
        if run.step % 100 == 0 or run.step == total:
            run.log(losses | run.speed())
        if run.step % 10_000 == 0 or run.step == total:
            run.log(agent.diagnostics(replay))
    if not run.finished:
        run.save(run.weights, weights=agent.online.state_dict())

    outcome = evaluate(agent, args)
    score = np.mean(outcome["returns"])
    run.log({"eval/episodic_return": score})
    if args.capture_video:
        record_video(agent, args, run.folder / "video.gif")
    summary = f"Mean return over {args.eval_episodes} games: {score:.1f}"
    run.finish(summary, ["gymnasium", "ale-py"], **outcome)


if __name__ == "__main__":
    main()
