# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "ale-py>=0.12.1", "gymnasium>=1.4", "numpy", "opencv-python-headless", "pillow",
#     "tensorboard", "torch>=2.11", "tqdm", "tyro>=1.0",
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
"""

import copy
import difflib
import gzip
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
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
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

STACK = 3  # frames in an observation
ATOMS = 51
V_MAX = 10.0  # the atoms span [-V_MAX, V_MAX]
MAX_FRAMES = 108_000  # a game is cut off after 30 minutes


@dataclass
class Args:
    """Data-efficient Rainbow on Atari 100k, with a choice of encoder."""

    encoder: Literal["vit", "resnet", "nature", "der"] | None = None
    """one of Table 7's encoders, or DER's own (default: that of --pretrained, or else vit)"""
    patch_size: int | None = None
    """the ViT's patch size (Table 1; default: that of --pretrained, or else 8)"""
    pretrained: Path | None = None
    """start from this encoder.pt, or the authors' state dict; resuming needs it in place"""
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
    """whole games played after training (Table 9)"""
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

    def __post_init__(self) -> None:
        check_flags(self, "seed|gamma|collect_steps", fractions="gamma")
        self.env_id = f"{game_name(self.env_id)}NoFrameskip-v4"
        label = pretrained_label(self)
        self.exp_name = self.exp_name or f"rainbow-{label}" + "-frozen" * self.freeze_encoder
        least = self.n_step + STACK
        if min(self.learning_starts, self.buffer_size) < least:
            raise ValueError(f"--learning-starts and --buffer-size must be at least {least}")
        if self.total_timesteps <= self.learning_starts:
            raise ValueError("--total-timesteps must exceed --learning-starts, to learn anything")
        if self.collect_steps and not self.save_replay:
            raise ValueError("--collect-steps needs --save-replay, the folder to write to")
        if self.save_replay and self.collect_steps is None:
            self.collect_steps = 130_000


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
    obs: Tensor  # [B, STACK, 84, 84], in [0, 1]
    next_obs: Tensor  # the same, n steps later
    actions: Tensor  # [B]
    returns: Tensor  # [B], n-step
    discounts: Tensor  # [B], gamma^n, or 0 after a terminal
    weights: Tensor  # [B], the importance weights


class ReplayBuffer(nn.Module):
    """A prioritised ring. Row t is a frame, the action taken on seeing it, its reward and done."""

    def __init__(self, args: Args, device: torch.device) -> None:
        super().__init__()
        self.n, self.gamma = args.n_step, args.gamma
        self.capacity = size = min(args.buffer_size, args.total_timesteps)
        require_memory(size * 84 * 84, device, "--buffer-size")
        with device:
            self.frames = torch.zeros(size + 1, 84, 84, dtype=torch.uint8)  # the last stays 0
            self.actions = torch.zeros(size, dtype=torch.long)
            self.rewards = torch.zeros(size)
            self.dones = torch.zeros(size, dtype=torch.long)
            self.count = torch.zeros(1, dtype=torch.long)
            self.priorities = nn.Buffer(torch.zeros(size))  # 0 where a row may not be sampled
            self.max_priority = nn.Buffer(torch.ones(1))
            self.times = torch.arange(1 - STACK, self.n + 1)  # around a sampled row
            self.gammas = args.gamma ** torch.arange(self.n)

    def add(self, frame: Tensor, action: Tensor, reward: Tensor, done: Tensor) -> None:
        row = self.count % self.capacity
        self.frames[row] = frame
        self.actions[row], self.rewards[row], self.dones[row] = action, reward, done.long()
        # The stacks that held the old frame are gone, and an earlier row's future is complete.
        self.priorities.index_fill_(0, (row - self.times[:STACK]) % self.capacity, 0)
        self.priorities[(row - self.n) % self.capacity] = (self.count >= self.n) * self.max_priority
        self.count += 1

    def draw(self, batch_size: int) -> Tensor:
        """A row from each equal share of the priority. Float32 could land on an empty one."""
        total = self.priorities.cumsum(0, dtype=torch.float64)
        shares = torch.arange(batch_size, dtype=total.dtype, device=total.device)
        points = (shares + torch.rand_like(shares)) * total[-1] / batch_size
        return torch.searchsorted(total, points, right=True).clamp(max=self.capacity - 1)

    def observe(self, rows: Tensor, episodes: Tensor) -> Tensor:
        """Stacks the frames of rows [B, STACK], with zeros for those of an earlier episode."""
        rows = torch.where(episodes == episodes[:, -1:], rows, self.capacity)
        frames = self.frames.index_select(0, rows.flatten()).unflatten(0, rows.shape)
        return frames.float().mul_(1 / 255)

    def batch(self, rows: Tensor, beta: Tensor) -> Batch:
        window = (rows[:, None] + self.times) % self.capacity  # [B, times]; t = 0 is at `now`
        now, dones = STACK - 1, self.dones[window]
        episode = dones.cumsum(1) - dones  # equal where no terminal lies between
        alive = episode[:, now:] == episode[:, now, None]  # no terminal before t = 0 .. n
        weights = self.priorities[rows] ** -beta
        return Batch(
            rows=rows,
            obs=self.observe(window[:, :STACK], episode[:, :STACK]),
            next_obs=self.observe(window[:, -STACK:], episode[:, -STACK:]),
            actions=self.actions[rows],
            returns=(self.rewards[window[:, now:-1]] * alive[:, :-1] * self.gammas).sum(1),
            discounts=self.gamma**self.n * alive[:, -1],
            weights=weights / weights.max(),
        )

    def prioritise(self, rows: Tensor, priorities: Tensor) -> None:
        self.priorities.scatter_reduce_(0, rows, priorities, "amax", include_self=False)
        self.max_priority.clamp_(min=priorities.max())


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


def read_encoder(path: Path) -> tuple[dict[str, Tensor], str, int | None, str]:
    """A file's weights, the encoder and patch size that they fit exactly, and their method."""
    saved = load(path)
    weights = saved.get("weights", {}) if "script" in saved else saved
    shapes = {key: getattr(value, "shape", None) for key, value in weights.items()}
    patch_size = (shapes.get("patch_embed.proj.weight") or [None])[-1]
    misfits = {}
    for name in FEATURES:
        with torch.device("meta"):
            expected = make_encoder(name, patch_size)[0].state_dict()
        misfits[name] = shapes.items() ^ {key: x.shape for key, x in expected.items()}.items()
        if not misfits[name]:
            if not all(x.isfinite().all() for x in weights.values()):
                raise ValueError(f"{path} holds weights that are not finite")
            return weights, name, patch_size, saved.get("method", path.stem)
    name = "vit" if patch_size else min(misfits, key=lambda name: len(misfits[name]))
    key = min(str(key) for key, _ in misfits[name])
    raise ValueError(f"{path} fits no encoder: the nearest, {name}, differs at {key!r}")


def encoder_label(args: Args) -> str:
    """Completes --encoder and --patch-size, and names them: vit, vit10, resnet, ..."""
    args.encoder = args.encoder or "vit"
    if args.encoder == "vit":
        args.patch_size = args.patch_size or 8
    if args.patch_size and (args.encoder != "vit" or args.patch_size > 84):
        raise ValueError("--patch-size needs --encoder vit, and is at most 84")
    return f"{args.encoder}{'' if args.patch_size in (None, 8) else args.patch_size}"


def pretrained_label(args: Args) -> str:
    """Takes --encoder and --patch-size from --pretrained, and adds its method: vit-dino, ..."""
    if not args.pretrained:
        return encoder_label(args)
    _, name, patch_size, method = read_encoder(args.pretrained)
    for key, found in {"encoder": name, "patch_size": patch_size}.items():
        if (given := getattr(args, key)) not in (None, found):
            raise ValueError(f"{flag(key)} is {given}, but in {args.pretrained} it is {found}")
        setattr(args, key, found)
    return f"{encoder_label(args)}-{method}"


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
    """Log-probabilities of the atoms: [B, Z], [B, A * Z] -> [B, A, Z]."""
    advantage = advantage.unflatten(1, (-1, ATOMS))
    return (value[:, None] + advantage - advantage.mean(1, keepdim=True)).log_softmax(2)


class QNetwork(nn.Module):
    def __init__(self, encoder: nn.Module, features: int, actions: int, hidden: int = 256) -> None:
        super().__init__()
        self.encoder = encoder
        self.value = Stream(features, hidden, ATOMS, sigma=0.1)
        self.advantage = Stream(features, hidden, actions * ATOMS, sigma=0.1)

    def forward(self, obs: Tensor) -> Tensor:  # [B, STACK, 84, 84] -> [B, A, Z]
        x = self.encoder(obs)
        return dueling(self.value(x), self.advantage(x))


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


# --- Agent ---


class Agent(nn.Module):
    def __init__(self, args: Args, actions: int, device: torch.device) -> None:
        super().__init__()
        self.args, self.actions = args, actions
        self.online = QNetwork(*make_encoder(args.encoder, args.patch_size), actions)
        if args.pretrained:
            self.online.encoder.load_state_dict(read_encoder(args.pretrained)[0])
        self.online.encoder.requires_grad_(not args.freeze_encoder)
        self.target = copy.deepcopy(self.online).requires_grad_(False)
        self.target.encoder.train(not args.freeze_encoder)
        self.atoms = nn.Buffer(torch.linspace(-V_MAX, V_MAX, ATOMS), persistent=False)
        self.to(device)
        self.trained = [p for p in self.parameters() if p.requires_grad]
        self.optimizers = [adam(self.trained, args.learning_rate, eps=1.5e-4)]
        self.loss_fn = torch.compile(self.loss, dynamic=False) if args.compile else self.loss

    @torch.no_grad()
    def act(self, obs: Tensor) -> Tensor:
        """Greedy under fresh noise, which the next update keeps: uint8 [B, 3, 84, 84] -> [B]."""
        draw_noise(self.online)
        self.online.encoder.eval()  # one observation is no batch for the ResNet to normalise
        return greedy(self.online(obs / 255), self.atoms)

    def loss(self, batch: Batch) -> Tensor:
        """Each sample's cross-entropy to the n-step, double-Q target."""
        with torch.no_grad():
            best = greedy(self.online(batch.next_obs), self.atoms)
            next_p = of_action(self.target(batch.next_obs), best).exp()
            target = c51_target(next_p, batch.returns, batch.discounts, self.atoms)
        return -(target * of_action(self.online(batch.obs), batch.actions)).sum(1)

    def update(self, replay: ReplayBuffer, beta: Tensor) -> dict[str, Tensor]:
        batch = replay.batch(replay.draw(self.args.batch_size), beta)
        draw_noise(self.target)
        self.online.encoder.train(not self.args.freeze_encoder)
        cross_entropy = self.loss_fn(batch)
        loss = (batch.weights * cross_entropy).mean()

        self.optimizers[0].zero_grad()
        loss.backward()
        grad_norm = nn.utils.clip_grad_norm_(self.trained, 10)
        self.optimizers[0].step()

        replay.prioritise(batch.rows, cross_entropy.detach().clamp(min=1e-6).sqrt())
        return {"losses/rl": loss.detach(), "losses/grad_norm": grad_norm}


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


# --- Data, in the DQN Replay format ---

FIELDS = {"observation": np.uint8, "action": np.int32, "reward": np.float32, "terminal": np.uint8}


def existing_data(folder: Path, checkpoint: int) -> list[Path]:
    return [path for field in FIELDS if (path := folder / f"{field}_{checkpoint}.gz").exists()]


def save_data(folder: Path, checkpoint: int, steps: Iterable[tuple[tuple, dict]]) -> None:
    """Writes what Game.step returned, with three zero rows before each game."""
    if existing := existing_data(folder, checkpoint):
        print(f"{existing[0]} exists and is kept; for new data, change --save-replay")
        return
    rows, frames, new_game = [], bytearray(), True
    for (frame, action, reward, _), episode in steps:
        padding, new_game = 3 * new_game, bool(episode)
        frames += bytes(padding * frame.size) + frame.tobytes()
        rows += [(0, 0.0, False)] * padding + [(action, reward, new_game)]
    columns = [np.frombuffer(frames, np.uint8).reshape(-1, 84, 84), *zip(*rows, strict=True)]
    with ExitStack() as stack:  # all four are written before any appears, the observations last
        for (field, dtype), column in zip(FIELDS.items(), columns, strict=True):
            file = stack.enter_context(atomic(folder / f"{field}_{checkpoint}.gz"))
            with gzip.GzipFile("", "wb", compresslevel=4, fileobj=file, mtime=0) as packed:
                np.save(packed, np.asarray(column, dtype))
        if existing := existing_data(folder, checkpoint):
            sys.exit(f"error: another run has written {existing[0]}; change --save-replay")
    print(f"Saved {len(rows):,} rows as checkpoint {checkpoint} in {folder}")


def data_folder(args: Args, root: Path) -> Path:
    """Where the data will go, checked before any training."""
    folder, rows = root / game_name(args.env_id), max(args.total_timesteps, args.collect_steps or 0)
    require_memory(rows * 84 * 84, torch.device("cpu"), "--collect-steps or --total-timesteps")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"error: cannot write to {folder} ({error.strerror}); change --save-replay")
    trained = args.run_dir and os.path.exists(args.run_dir / "model.pt")
    if not trained and (existing := existing_data(folder, 0) + existing_data(folder, 1)):
        sys.exit(f"error: {existing[0]} exists; move that data away or change --save-replay")
    return folder


def collect(agent: Agent, args: Args, steps: int) -> Iterator[tuple[tuple, dict]]:
    """Plays the final policy. Without sticky actions it would repeat a few trajectories."""
    game, rng = (
        Game(make_env(args.env_id, sticky=0.25), args.seed),
        np.random.default_rng(args.seed),
    )
    act = Graphed(agent.eval().act, agent.atoms.device, args.cudagraphs)
    for _ in tqdm(range(steps), "collecting", mininterval=1):
        action = rng.integers(agent.actions) if rng.random() < 0.01 else act(game.obs[None])
        yield game.step(int(action))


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
    game = Game(make_env(args.env_id), args.seed, args.restart_on_life_loss)
    replay = ReplayBuffer(args, device)
    agent = Agent(args, gym.spaces.flatdim(game.env.action_space), device)
    act = Graphed(agent.act, device, args.cudagraphs)
    add = Graphed(replay.add, device, args.cudagraphs)
    update = Graphed(partial(agent.update, replay), device, args.cudagraphs)
    start, total = args.learning_starts, args.total_timesteps
    data = args.save_replay and data_folder(args, args.save_replay)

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
        action = int(act(game.obs[None]))
        if step >= start:
            losses = update(0.4 + 0.6 * (step - start) / (total - start))
        if run.step % args.target_network_frequency == 0:
            agent.target.load_state_dict(agent.online.state_dict())
        row, episode = game.step(action)  # the emulator runs while the GPU learns
        add(*row)

        run.log(episode)
        if run.step % 100 == 0 or run.step == total:
            run.log(losses | run.speed())
    if not run.finished:
        run.save(run.weights, weights=agent.online.state_dict(), game=game.state_dict())

    if data:
        rerun = Game(make_env(args.env_id), args.seed, args.restart_on_life_loss)
        save_data(data, 0, rerun.play_back(load(run.weights)["game"]))
        if args.collect_steps:
            save_data(data, 1, collect(agent, args, args.collect_steps))

    outcome = evaluate(agent, args)
    score = np.mean(outcome["returns"])
    run.log({"eval/episodic_return": score})
    if args.capture_video:
        record_video(agent, args, run.folder / "video.gif")
    summary = f"Mean return over {args.eval_episodes} games: {score:.1f}"
    run.finish(summary, ["gymnasium", "ale-py"], **outcome)


if __name__ == "__main__":
    main()
