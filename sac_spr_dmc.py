# /// script
# requires-python = ">=3.11,<3.13"
# dependencies = [
#     "dm_control>=1.0.54", "numpy", "pillow", "tensorboard", "torch>=2.11", "tqdm", "tyro>=1.0",
# ]
# ///
"""SAC from pixels on DMControl 100k, with SPR, PlayVirtual, Barlow Twins or VICReg.

SAC learns from random crops. A forward model rolls the encoder's latent K steps ahead, and a
self-supervised loss pulls each prediction toward the target encoding of what really came next.
PlayVirtual adds a backward model, which must undo rollouts of random actions.

Cagatan and Akgun, "Uncovering RL Integration in SSL Loss", https://arxiv.org/abs/2410.17428

    python sac_spr_dmc.py --ssl vicreg --env-id cheetah-run

Shapes: B batch, K jumps, M virtual trajectories, A action dimensions, D latent width, H image side.
"""

import copy
import ctypes.util
import difflib
import itertools
import json
import math
import os
import re
import shlex
import signal
import sys
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple

import numpy as np
import torch
import torch._dynamo  # loads triton, which segfaults under Mesa if it comes after dm_control
import torch.nn.functional as F
import tyro
from PIL import Image
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm


class Variant(NamedTuple):
    objective: str
    predictor: bool
    cycles: bool  # PlayVirtual's backward model and virtual trajectories


# fmt: off
VARIANTS = {
    #                      objective predictor cycles      Table 4's column
    "byol":        Variant("byol",   True,     False),   # SPR
    "playvirtual": Variant("byol",   True,     True),    # Virtual
    "barlow":      Variant("barlow", False,    False),   # Barlow
    "barlow-pred": Variant("barlow", True,     False),   # Barlow+Pred
    "vicreg":      Variant("vicreg", False,    False),   # VICReg
    "vicreg-pred": Variant("vicreg", True,     False),   # VICReg+Pred
    "none":        Variant("none",   False,    False),   # SAC on random crops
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
STACK = 3  # frames in an observation
LATENT = 50  # D
EPISODE = 1000  # control steps


@dataclass
class Args:
    """SAC from pixels on DMControl 100k, with SPR, PlayVirtual, Barlow Twins or VICReg."""

    ssl: Literal[tuple(VARIANTS)] = "byol"  # type: ignore[valid-type]
    """the variant (Table 4); byol is SPR"""
    env_id: str = "cheetah-run"
    """a task of the control suite, as domain-task"""
    exp_name: str = ""
    """the name in the run folder and in reports (default: sac- and the variant)"""
    seed: int = 1
    """seeds the networks, the sampling and the episodes"""
    run_dir: Path | None = None
    """the run folder; give the same one again to resume (default: a new one in runs/)"""
    cuda: bool = True
    """use the GPU if there is one"""
    cudagraphs: bool = True
    """on a GPU, replay the update and acting as CUDA graphs"""
    compile: bool = False
    """pass the losses through torch.compile"""
    torch_deterministic: bool = True
    """allow only deterministic cuDNN kernels"""
    checkpoint_every: int = 10_000
    """control steps between checkpoints"""
    eval_every: int = 5_000
    """control steps between evaluations"""
    eval_episodes: int = 10
    """episodes in each evaluation"""
    capture_video: bool = False
    """save an episode of the final policy as video.gif"""

    total_timesteps: int = 100_000
    """control steps, repeated actions included"""
    learning_starts: int = 1_000
    """agent steps of random play before the first update"""
    action_repeat: int | None = None
    """control steps in an agent step (default: the benchmark's for its six tasks, or else 2)"""
    buffer_size: int = 100_000
    """frames kept for replay"""
    batch_size: int = 512
    """transitions in a SAC update"""
    ssl_batch_size: int = 128
    """sequences in a self-supervised update"""
    learning_rate: float | None = None
    """Adam's step size, halved for the SSL networks (default: 1e-3, or 2e-4 for cheetah-run)"""
    gamma: float = 0.99
    """the discount"""
    jumps: int = 6
    """K, the steps predicted"""
    virtual_trajectories: int = 10
    """M, PlayVirtual's cycles from each sequence"""
    barlow_lambda: float = 0.0051
    """lambda in equation 1"""
    covariance_weight: float = 10.0
    """beta in equation 8; the paper gives none for VICReg-High, so the value is ours"""

    image_size: int = 84
    """the side of a crop; frames are rendered 100 / 84 times as large"""
    filters: int = 64
    """channels of each convolution"""
    hidden_width: int = 1024
    """of the actor and the Q networks"""
    model_width: int = 512
    """of the forward and backward models"""
    projector_width: int = 100
    """of the projector and the predictor"""

    def __post_init__(self) -> None:
        check_flags(self, r"seed|gamma|\w+_(weight|lambda)", fractions="gamma")
        self.env_id = task_name(self.env_id)
        self.exp_name = self.exp_name or f"sac-{self.ssl}"
        repeat, rate = TASKS.get(self.env_id, (2, 1e-3))
        self.repeat = self.action_repeat = self.action_repeat or repeat
        self.rate = self.learning_rate = self.learning_rate or rate
        self.margin = self.image_size * 16 // 84  # rendered pixels beyond a crop
        if not 15 <= self.image_size <= 400:
            raise ValueError("--image-size must be at least 15 and at most 400")
        if self.jumps > min(self.learning_starts, EPISODE // self.repeat):
            raise ValueError("--jumps must fit in --learning-starts, and in an episode")
        if self.buffer_size < (least := 2 * self.jumps + 2 * STACK):
            raise ValueError(f"--buffer-size must be at least {least}")
        if self.total_timesteps <= self.learning_starts * self.repeat:
            raise ValueError(f"--total-timesteps must exceed {self.repeat} x --learning-starts")
        if self.ssl_batch_size < 2:
            raise ValueError("--ssl-batch-size must be at least 2, for batch statistics")


# --- Environment ---


@contextmanager
def rendering() -> Iterator[None]:
    """Picks a GL backend that needs no screen, and explains a failure to get one."""
    if sys.platform == "linux":
        os.environ.setdefault("MUJOCO_GL", "egl" if ctypes.util.find_library("EGL") else "osmesa")
    try:
        yield
    except ModuleNotFoundError as error:
        sys.exit(f"error: {error}; pip install dm_control, which needs Python 3.11 or 3.12")
    except Exception as error:  # each backend fails in a way of its own
        sys.exit(
            f"error: cannot render with MUJOCO_GL={os.environ.get('MUJOCO_GL')} ({error!r:.90})\n"
            "Install libegl1 and libgl1-mesa-dri for MUJOCO_GL=egl, or libosmesa6 for osmesa"
        )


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
    with rendering():
        from dm_control import suite

        env = suite.load(*env_id.split("-"), task_kwargs={"random": 0})
        env.physics.render(8, 8)
    return env


class Task:
    """A task as pixels, with actions in [-1, 1]. It moves one control step at a time."""

    def __init__(self, args: Args, stream: int) -> None:
        self.args, self.stream, self.env = args, stream, load_task(args.env_id)
        spec = self.env.action_spec()
        bounded = spec.maximum < 1e9
        self.low, self.high = (
            np.where(bounded, spec.minimum, -1),
            np.where(bounded, spec.maximum, 1),
        )
        self.action_dim, self.agent_steps = spec.shape[0], 0
        self.reset(0)

    def render(self, side: int) -> np.ndarray:
        camera = 2 if self.args.env_id.startswith("quadruped") else 0  # the one that follows it
        return self.env.physics.render(side, side, camera_id=camera).copy()

    def frame(self) -> np.ndarray:
        return self.render(self.args.image_size + self.args.margin).transpose(2, 0, 1).copy()

    def reset(self, episode: int) -> None:
        """An episode follows from its seed and its actions, which is how a run resumes."""
        self.env.task.random.seed([self.args.seed, self.stream, episode])
        self.env.reset()
        self.actions: list[np.ndarray] = []  # one for each control step
        self.episode, self.score, self.age, self.over = episode, 0.0, 0, False
        self.obs = np.concatenate([self.frame()] * STACK)
        self.row = (self.obs[-3:], np.zeros(self.action_dim, np.float32), 0.0, 0)

    def wants_action(self) -> bool:
        return len(self.actions) % self.args.repeat == 0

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
        self.age, self.agent_steps = self.age + 1, self.agent_steps + 1
        self.obs = np.concatenate([self.obs[3:], self.frame()])
        self.row = (self.obs[-3:], action, self.reward, self.age)
        return True

    def state_dict(self) -> dict[str, Any]:
        actions = torch.tensor(np.array(self.actions))
        return {"episode": self.episode, "actions": actions, "agent_steps": self.agent_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.reset(state["episode"])
        for action in state["actions"].numpy():
            self.step(action)
        self.agent_steps = state["agent_steps"]


# --- Replay ---


class Batch(NamedTuple):
    stacks: Tensor  # [steps + 1, B, STACK], the rows of each observation's frames
    actions: Tensor  # [steps, B, A]
    rewards: Tensor  # [steps, B]


class ReplayBuffer(nn.Module):
    """A uniform ring. Row t is a frame, the action and reward that led to it, and its age.

    The age counts agent steps from the reset, so an episode's first and last frames are both here.
    """

    def __init__(self, args: Args, action_dim: int, device: torch.device) -> None:
        super().__init__()
        episodes = math.ceil(args.total_timesteps / EPISODE)
        size = min(args.buffer_size, episodes * (math.ceil(EPISODE / args.repeat) + 1) + 1)
        self.capacity, self.image_size, self.margin = size, args.image_size, args.margin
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
        self.frames[row], self.actions[row] = frame, action
        self.rewards[row], self.ages[row] = reward, age
        self.count.add_(1)

    def sample(self, batch_size: int, steps: int) -> Batch:
        """Stretches of `steps` agent steps within one episode, all equally likely."""
        arange = partial(torch.arange, device=self.count.device)
        oldest = (self.count - self.capacity).clamp(min=0)
        older_rows = (arange(self.capacity) - oldest) % self.capacity
        can_end = (self.ages >= steps) & (older_rows >= self.ages.clamp(max=steps + STACK - 1))
        total = can_end.cumsum(0)
        points = torch.randint(2**62, (batch_size,), device=total.device) % total[-1]
        rows = torch.searchsorted(total, points, right=True) + arange(-steps, 1)[:, None]
        rows = rows % self.capacity  # [steps + 1, B]
        back = torch.minimum(arange(STACK - 1, -1, -1), self.ages[rows][..., None])
        stacks = (rows[..., None] - back) % self.capacity  # a reset repeats its first frame
        return Batch(stacks, self.actions[rows[1:]], self.rewards[rows[1:]])

    def observe(self, stacks: Tensor, shifts: Tensor) -> Tensor:
        """Stacks [N, STACK], cropped at shifts [N, 2], as pixels [N, 9, H, H]: one gather."""
        crops = self.frames.unfold(2, self.image_size, 1).unfold(3, self.image_size, 1)
        pixels = crops[stacks, :, shifts[:, :1], shifts[:, 1:]].flatten(1, 2)
        return pixels.contiguous(memory_format=torch.channels_last).float()


# --- Augmentation ---


def random_crop(replay: ReplayBuffer, stacks: Tensor) -> Tensor:
    """SAC's view: [B, STACK] -> [B, 9, H, H] in [0, 1]. As in PlayVirtual, offsets are 0..15."""
    shifts = torch.randint(replay.margin, (len(stacks), 2), device=stacks.device)
    return replay.observe(stacks, shifts).div_(255)


def crop_and_scale(replay: ReplayBuffer, stacks: Tensor) -> Tensor:
    """The self-supervised view, with a random intensity: [..., STACK] -> [N, 9, H, H]."""
    stacks = stacks.reshape(-1, STACK)
    shifts = torch.randint(replay.margin + 1, (len(stacks), 2), device=stacks.device)
    intensity = 1 + 0.05 * torch.randn(len(stacks), 1, 1, 1, device=stacks.device).clamp(-2, 2)
    return replay.observe(stacks, shifts).mul_(intensity / 255)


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
        layer.weight.data[:, :, 1, 1] = nn.init.orthogonal_(layer.weight.data[:, :, 1, 1], 2**0.5)


class PixelEncoder(nn.Module):
    def __init__(self, image_size: int, filters: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList([nn.Conv2d(3 * STACK, filters, 3, stride=2)])
        self.convs.extend(nn.Conv2d(filters, filters, 3) for _ in range(3))
        self.fc = nn.Linear(filters * ((image_size - 1) // 2 - 6) ** 2, LATENT)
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
        self.fc, self.ln = nn.Linear(features, LATENT), nn.LayerNorm(LATENT)
        self.trunk = relu_mlp(LATENT, hidden, hidden, 2 * action_dim)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the log standard deviation, in [-10, 2], before the tanh."""
        mu, u = self.trunk(self.ln(self.fc(features))).chunk(2, 1)
        return mu, -10 + 6 * (u.tanh() + 1)


def latent_model(action_dim: int, width: int) -> nn.Sequential:
    """(z, a) -> the next latent, or the one before."""
    fc, fc_mu = nn.Linear(LATENT + action_dim, width), nn.Linear(width, LATENT)
    return nn.Sequential(OrderedDict(fc=fc, ln=nn.LayerNorm(width), relu=nn.ReLU(), fc_mu=fc_mu))


# --- Equations ---


def sample_action(mu: Tensor, log_std: Tensor) -> tuple[Tensor, Tensor]:
    """An action of the squashed Gaussian policy [B, A], and its log-probability [B]."""
    noise = torch.randn_like(mu)
    action = (mu + log_std.exp() * noise).tanh()
    log_normal = -noise.square() / 2 - log_std - math.log(2 * math.pi) / 2
    return action, (log_normal - ((1 - action.square()).relu() + 1e-6).log()).sum(1)


def twin_q(q1: nn.Module, q2: nn.Module, z: Tensor, action: Tensor) -> Tensor:
    """Both critics' values: [B, 2]."""
    x = torch.cat([z, action], 1)
    return torch.cat([q1(x), q2(x)], 1)


def roll_out(model: nn.Module, z: Tensor, actions: Tensor) -> Tensor:
    """z [..., D] and its successors under actions [K, ..., A]: [K + 1, ..., D]."""
    latents = [z]
    for action in actions:
        latents.append(model(torch.cat([latents[-1], action], -1)))
    return torch.stack(latents)


def virtual_actions(actions: Tensor, copies: int) -> Tensor:
    """Uniform actions [K, M, B, A] to go with real ones [K, B, A]."""
    return actions.new_empty(len(actions), copies, *actions.shape[1:]).uniform_(-1, 1)


def cycle_weight(control_steps: Tensor) -> Tensor:
    """Rises to 1 over the first 50,000 control steps."""
    return (-5 * (1 - (control_steps + 1) / 50_000).relu() ** 2).exp()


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


# --- Agent ---


def parameters_of(*modules: nn.Module) -> list[nn.Parameter]:
    return [p for module in modules for p in module.parameters()]


class Agent(nn.Module):
    def __init__(self, args: Args, action_dim: int, device: torch.device) -> None:
        super().__init__()
        self.args, self.variant, self.action_dim = args, VARIANTS[args.ssl], action_dim
        hidden, head = args.hidden_width, (LATENT, args.projector_width, LATENT)
        self.encoder = PixelEncoder(args.image_size, args.filters)
        self.actor = Actor(self.encoder.fc.in_features, hidden, action_dim)
        self.q1, self.q2 = (relu_mlp(LATENT + action_dim, hidden, hidden, 1) for _ in range(2))
        self.apply(orthogonal)
        self.target_encoder, self.target_q1, self.target_q2 = (
            copy.deepcopy(net).requires_grad_(False) for net in (self.encoder, self.q1, self.q2)
        )
        self.log_alpha = nn.Parameter(torch.tensor(math.log(0.1), dtype=torch.float64))

        model = partial(latent_model, action_dim, args.model_width)
        self.forward_model = model()
        self.backward_model = model() if self.variant.cycles else nn.Identity()
        self.projector = relu_mlp(*head)
        self.predictor = relu_mlp(*head) if self.variant.predictor else nn.Identity()
        self.target_projector = relu_mlp(*head).requires_grad_(False)  # no copy, as in PlayVirtual
        self.to(device)

        models = self.forward_model, self.backward_model, self.projector, self.predictor
        half_rate = {"params": parameters_of(*models), "lr": args.rate / 2}
        self.optimizers = [
            adam(parameters_of(self.encoder, self.q1, self.q2), args.rate),
            adam([{"params": parameters_of(self.encoder)}, half_rate], args.rate),
            adam(self.actor.parameters(), args.rate),
            adam([self.log_alpha], 1e-4, betas=(0.5, 0.999)),
        ]
        losses: list[Callable] = [self.critic_loss, self.ssl_loss, self.actor_loss]
        self.loss_fns = [torch.compile(f, dynamic=False) if args.compile else f for f in losses]

    @torch.no_grad()
    def act(self, obs: Tensor, explore: bool) -> Tensor:
        """On the centre crop of a rendered stack: uint8 [9, side, side] -> [A]."""
        centre = slice(self.args.margin // 2, self.args.margin // 2 + self.args.image_size)
        mu, log_std = self.actor(self.encoder.features(obs[None, :, centre, centre] / 255))
        return (sample_action(mu, log_std)[0] if explore else mu.tanh())[0]

    def critic_loss(self, obs: Tensor, next_obs: Tensor, batch: Batch) -> Tensor:
        with torch.no_grad():  # episodes end only by the clock, so every step bootstraps
            action, log_pi = sample_action(*self.actor(self.encoder.features(next_obs)))
            next_q = twin_q(self.target_q1, self.target_q2, self.target_encoder(next_obs), action)
            soft_value = next_q.amin(1) - self.log_alpha.exp() * log_pi
            target = batch.rewards[0] + self.args.gamma * soft_value
        q = twin_q(self.q1, self.q2, self.encoder(obs), batch.actions[0])
        return (q - target[:, None]).square().mean(0).sum()

    def ssl_loss(self, replay: ReplayBuffer, batch: Batch, t: Tensor) -> dict[str, Tensor]:
        args, objective = self.args, self.variant.objective

        def embed(latents: Tensor, stacks: Tensor) -> tuple[Tensor, Tensor]:
            """The predictions of some latents, and their targets from some observations."""
            z_a = self.predictor(self.projector(latents))
            z_b = self.target_projector(self.target_encoder(crop_and_scale(replay, stacks)))
            return z_a, z_b.view_as(z_a)

        z = self.encoder(crop_and_scale(replay, batch.stacks[0]))
        latents = roll_out(self.forward_model, z, batch.actions)  # [K + 1, B, D]
        if objective == "byol":  # summed over k = 1 .. K
            loss = byol_loss(*embed(latents[1:], batch.stacks[1:])).mean(1).sum()
        else:
            z_a, z_b, mask = *embed(latents, batch.stacks), torch.ones_like(latents[..., 0])
            loss = sum_over_jumps(
                barlow_loss(z_a, z_b, mask, args.barlow_lambda)
                if objective == "barlow"
                else vicreg_loss(z_a, z_b, mask, args.covariance_weight)
            )
        if not self.variant.cycles:
            return {"prediction": loss}

        M = args.virtual_trajectories
        actions = virtual_actions(batch.actions, M)
        there = roll_out(self.forward_model, z.expand(M, -1, -1), actions)[-1]
        back = roll_out(self.backward_model, there, actions.flip(0))[-1]  # [M, B, D]
        cycle = byol_loss(*embed(back, batch.stacks[0].expand(M, -1, -1))).mean()
        return {"prediction": loss, "cycle": cycle_weight(t) * cycle}

    def actor_loss(self, obs: Tensor) -> dict[str, Tensor]:
        with torch.no_grad():  # one pass of the convolutions serves the actor and the critics
            features = self.encoder.features(obs)
            z = self.encoder.latent(features)
        action, log_pi = sample_action(*self.actor(features))
        q, alpha = twin_q(self.q1, self.q2, z, action).amin(1), self.log_alpha.exp()
        return {
            "actor": (alpha.detach() * log_pi - q).mean(),
            "alpha": (alpha * (self.action_dim - log_pi.detach())).mean(),  # entropy target -A
        }

    def update(self, replay: ReplayBuffer, actors_turn: bool, t: Tensor) -> dict[str, Tensor]:
        """One update at control step t. Each stage sees the weights that the one before left."""
        critic_loss, ssl_loss, actor_loss = self.loss_fns
        critic_adam, ssl_adam, actor_adam, alpha_adam = self.optimizers

        batch = replay.sample(self.args.batch_size, 1)
        obs, next_obs = (random_crop(replay, stacks) for stacks in batch.stacks)
        losses = {"critic": critic_loss(obs, next_obs, batch)}
        critic_adam.zero_grad()
        losses["critic"].backward()
        critic_adam.step()

        if self.variant.objective != "none":
            terms = ssl_loss(replay, replay.sample(self.args.ssl_batch_size, self.args.jumps), t)
            ssl_adam.zero_grad()
            (terms["prediction"] + terms.get("cycle", 0)).backward()
            encoder, models = (group["params"] for group in ssl_adam.param_groups)
            nn.utils.clip_grad_norm_(encoder, 10)
            nn.utils.clip_grad_norm_(encoder + models, 10)
            ssl_adam.step()
            losses |= terms

        if actors_turn:
            losses |= actor_loss(obs)
            actor_adam.zero_grad()
            alpha_adam.zero_grad()
            trained = [*self.actor.parameters(), self.log_alpha]
            (losses["actor"] + losses["alpha"]).backward(inputs=trained)
            actor_adam.step()
            alpha_adam.step()

            move_toward(self.target_q1, self.q1, 0.01)
            move_toward(self.target_q2, self.q2, 0.01)
            move_toward(self.target_encoder, self.encoder, 0.05)
            move_toward(self.target_projector, self.projector, 0.05)
        return {f"losses/{name}": loss.detach() for name, loss in losses.items()}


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


def play_episode(task: Task, episode: int, act: Callable, video: list | None = None) -> float:
    task.reset(episode)
    while not task.over:
        action = act(task.obs).cpu().numpy().copy()
        while not task.step(action):
            pass
        if video is not None:
            video.append(task.render(240))
    return task.score


def evaluate_policy(task: Task, act: Callable, run: Run) -> list[float]:
    """The mean action's returns, from the same starts every time. A signal cuts it short."""
    episodes = tqdm(range(run.args.eval_episodes), "evaluating", leave=False)
    returns = [play_episode(task, episode, act) for episode in episodes if not run.signal]
    if not run.signal:
        run.log({"eval/episodic_return": np.mean(returns)})
    return returns


def main(args: Args | None = None) -> None:
    args = args or tyro.cli(Args)
    device = set_up(args)
    task, eval_task = Task(args, stream=0), Task(args, stream=1)
    replay = ReplayBuffer(args, task.action_dim, device)
    agent = Agent(args, task.action_dim, device)
    graphed = partial(Graphed, device=device, enabled=args.cudagraphs)
    explore, exploit = (graphed(partial(agent.act, explore=on)) for on in (True, False))
    updates = [graphed(partial(agent.update, replay, turn)) for turn in (True, False)]
    add, total = graphed(replay.add), args.total_timesteps

    run = Run(args, args.env_id, device, "model.pt")
    if run.finished:
        agent.load_state_dict(run.saved["weights"])
    elif run.saved:
        task.load_state_dict(run.saved["task"])
        replay.load_state_dict(run.saved.pop("replay"))
        run.restore(agent)
    else:
        add(*task.row)

    losses: dict[str, Tensor] = {}
    for step in run.steps(total, agent, task=task.state_dict, replay=replay.state_dict):
        if not task.wants_action():
            action = task.actions[-1]
        elif task.agent_steps < args.learning_starts:
            action = (2 * torch.rand(task.action_dim) - 1).numpy()
        else:
            action = explore(task.obs).cpu().numpy()
            losses |= updates[task.agent_steps % 2](step)
            if not np.isfinite(action).all():  # before it reaches the physics
                run.check({"an action": action.sum()})

        if task.step(action):  # the physics runs while the GPU learns
            add(*task.row)
        if task.over:
            length = len(task.actions)
            run.log({"charts/episodic_return": task.score, "charts/episodic_length": length})
            task.reset(task.episode + 1)
            add(*task.row)

        if run.step % 200 == 0 or run.step == total:
            run.log(losses | run.speed() | {"charts/alpha": agent.log_alpha.detach().exp()})
        if run.step % args.eval_every == 0 and run.step < total:
            evaluate_policy(eval_task, exploit, run)
    if not run.finished:
        run.save(run.weights, weights=agent.state_dict())

    returns = evaluate_policy(eval_task, exploit, run)
    if args.capture_video:
        frames: list[np.ndarray] = []
        play_episode(eval_task, 0, exploit, frames)
        milliseconds = 1000 * eval_task.env.control_timestep() * args.repeat
        save_gif(run.folder / "video.gif", frames, max(round(milliseconds), 20))
    task.env.physics.free()
    eval_task.env.physics.free()
    summary = f"Mean return over {args.eval_episodes} episodes: {np.mean(returns):.1f}"
    run.finish(summary, ["dm_control", "mujoco"], returns=returns)


if __name__ == "__main__":
    main()
