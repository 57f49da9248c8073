# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "ale-py>=0.12.1", "gymnasium>=1.4", "numpy", "opencv-python-headless",
#     "tensorboard", "torch>=2.11", "tqdm", "tyro>=1.0",
# ]
# ///
"""Scores an encoder by how well a linear layer on it predicts a policy's actions.

The encoder is frozen, so its features are computed once. One linear layer learns the action taken
at each observation of a game's last data checkpoint. The score is the F1 on later observations.

Appendix M of Goulao and Oliveira, "Pretraining the Vision Transformer using self-supervised methods
for vision based Deep Reinforcement Learning", https://arxiv.org/abs/2209.10901

    python linear_probe.py --data data --env-id MsPacman --pretrained runs/tov/encoder.pt

Shapes: N samples, B batch, T tokens, F features, A actions.
"""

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
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from tokenize import TokenError
from typing import Any, BinaryIO, Literal

import ale_py
import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

STACK = 3  # frames in an observation
MAX_FRAMES = 108_000  # a game is cut off after 30 minutes


@dataclass
class Args:
    """Scores an encoder by how well a linear layer on it predicts a policy's actions."""

    data: Path = Path("data")
    """a folder of games in the DQN Replay format"""
    env_id: str = "MsPacmanNoFrameskip-v4"
    """the game, in any usual spelling"""
    checkpoint: int | None = None
    """which of the game's data files to read (default: the last)"""
    pretrained: Path | None = None
    """an encoder.pt, or a state dict that the authors' code saved (default: random weights)"""
    encoder: Literal["vit", "resnet", "nature", "der"] | None = None
    """one of Table 7's encoders, or DER's (default: that of --pretrained, or else vit)"""
    patch_size: int | None = None
    """the ViT's patch size (default: that of --pretrained, or else 8)"""
    freeze_encoder: bool = True
    """train only the linear layer; Table 10's last column does not"""
    label: Literal["newest", "oldest"] = "newest"
    """the action chosen on seeing this frame of the stack; the authors' code takes the oldest"""
    exp_name: str = ""
    """the name in the run folder and in reports (default: from the encoder and its pretraining)"""
    seed: int = 1
    """seeds the networks and the order of samples"""
    run_dir: Path | None = None
    """the run folder; give the same one again to resume (default: a new one in runs/)"""
    cuda: bool = True
    """use the GPU if there is one"""
    cudagraphs: bool = True
    """on a GPU, replay the update as a CUDA graph"""
    compile: bool = False
    """pass the loss through torch.compile"""
    torch_deterministic: bool = True
    """allow only deterministic cuDNN kernels"""
    checkpoint_every: int = 5_000
    """updates between checkpoints"""

    train_size: int = 100_000
    """observations to train on (Table 10)"""
    test_size: int = 10_000
    """later observations to score on (Table 10)"""
    epochs: int | None = None
    """passes over the training set (default: 100, or 300 with the encoder unfrozen)"""
    batch_size: int = 512
    """samples in an update"""
    learning_rate: float = 1e-3
    """SGD's step size"""

    def __post_init__(self) -> None:
        check_flags(self, "seed|checkpoint", fractions="")
        self.env_id = f"{game_name(self.env_id)}NoFrameskip-v4"
        name = pretrained_label(self) + "-unfrozen" * (not self.freeze_encoder)
        self.exp_name = self.exp_name or f"probe-{name}" + "-oldest" * (self.label == "oldest")
        self.epochs = self.epochs or (100 if self.freeze_encoder else 300)
        if self.train_size < self.batch_size:
            raise ValueError("--train-size must be at least --batch-size")


# --- Data ---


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


def list_data(data: Path) -> dict[str, dict[int, Path]]:
    """Each game's observation files by checkpoint, in either layout; of several runs, the first."""
    found: dict[str, dict[int, Path]] = {}
    for pattern in "*/observation_*.gz", "*/*/replay_logs/$store$_observation_ckpt.*.gz":
        for path in sorted(data.glob(pattern)):
            with suppress(ValueError):  # not a game's folder, or not a checkpoint's name
                number = int(re.split(r"[._]", path.stem)[-1])
                files = found.setdefault(game_name(path.relative_to(data).parts[0]), {})
                if all(other.parent == path.parent for other in files.values()):
                    files[number] = path
    return found


def beside(observations: Path, field: str) -> Path:
    name = observations.name.replace("observation", field)
    return observations.with_name(name.replace("$store$_add_count", "add_count"))


@contextmanager
def unpack(path: Path) -> Iterator[gzip.GzipFile]:
    try:
        with gzip.open(path) as file:
            yield file
    except (OSError, EOFError, ValueError, TypeError, SyntaxError, TokenError, zlib.error) as error:
        sys.exit(f"error: cannot read {path}; replace it ({error})")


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
            raise ValueError(
                f"its shape is {column.shape}, but {observations.name} has {rows} rows"
            )
    return column


def valid_rows(observations: Path) -> int:
    """Dopamine saved its whole ring: the rows that it had not filled, and the last, are stale."""
    with unpack(observations) as file:
        rows = read_header(file)
    rows -= rows == 1_000_000
    if beside(observations, "add_count").exists():
        with unpack(beside(observations, "add_count")) as file:
            rows = int(np.clip(np.lib.format.read_array(file).item(), 0, rows))
    return rows


def read_frames(observations: Path, out: Tensor, span: int) -> np.ndarray:
    """Streams a file's first rows into `out`, and returns where `span` rows make one sample."""
    terminal, blank = np.zeros(len(out), bool), np.zeros(len(out), bool)
    if beside(observations, "terminal").exists():
        terminal = read_column(observations, "terminal")[: len(out)] > 0
    with unpack(observations) as file:
        read_header(file)
        for at in tqdm(range(0, len(out), 1000), str(observations), leave=False, unit="k rows"):
            chunk = np.empty(out[at : at + 1000].shape, np.uint8)
            if file.readinto(chunk.data.cast("B")) < chunk.size:
                raise EOFError("it is cut short")
            out[at : at + 1000] = torch.from_numpy(chunk)
            blank[at : at + 1000] = ~chunk.any((1, 2))
        file.read(1)  # at the end of the file, this checks its CRC
    return whole_spans(blank, terminal, span)


def whole_spans(blank: np.ndarray, terminal: np.ndarray, span: int) -> np.ndarray:
    """The first rows of all runs of `span` rows that lie in one game and hold no padding."""
    stretch = np.cumsum(blank | terminal) - (blank | terminal)
    first = np.arange(len(blank) - span + 1)
    return first[(stretch[first] == stretch[first + span - 1]) & ~blank[first + span - 1]]


class Dataset:
    """The training observations, then the test ones, from the game's last checkpoint."""

    def __init__(self, args: Args, actions: int, device: torch.device) -> None:
        game = game_name(args.env_id)
        test_start = args.train_size + max(args.train_size // 10, STACK)  # after a gap
        needed = test_start + args.test_size

        def ask_for_data(problem: str, folder: Path) -> None:
            flags = ["--env-id", game, "--save-replay", str(folder), "--encoder", "der"]
            command = shlex.join([*flags, "--collect-steps", str(needed + needed // 12 + 10)])
            sys.exit(f"error: {problem}. To make data:\npython rainbow_vit_atari.py {command}")

        if not (files := list_data(args.data).get(game, {})):
            ask_for_data(f"there is no {args.data / game / 'observation_<N>.gz'}", args.data)
        if args.checkpoint not in (None, *files):
            sys.exit(f"error: --checkpoint must be one of {sorted(files)}")
        self.path = files[max(files) if args.checkpoint is None else args.checkpoint]
        labels = read_column(self.path, "action")
        rows = min(valid_rows(self.path), needed + needed // 4 + 100)  # some will be padding
        work = 4 * FEATURES[str(args.encoder)] * min(needed, rows)  # the cached features
        if not args.freeze_encoder:  # roughly, the activations
            work = args.batch_size * (20_000_000 if args.encoder in ("vit", "resnet") else 200_000)
        require_memory(rows * 84 * 84 + work, device, "--train-size or --batch-size")
        self.frames = torch.empty(rows, 84, 84, dtype=torch.uint8, device=device)
        starts = read_frames(self.path, self.frames, STACK)
        if len(starts) < needed:
            ask_for_data(
                f"{self.path} gives {len(starts):,} observations, and --train-size, a gap and"
                f" --test-size need {needed:,}; lower them or change --checkpoint",
                Path(f"{args.data.absolute()}-more"),
            )

        starts = np.concatenate([starts[: args.train_size], starts[test_start:needed]])
        labels = labels[starts + (STACK - 1 if args.label == "newest" else 0)]
        if not np.isin(labels, range(actions)).all():
            sys.exit(f"error: {beside(self.path, 'action')} has actions beyond {game}'s {actions}")
        self.checksum = zlib.crc32(starts.tobytes() + labels.tobytes())
        self.labels = torch.as_tensor(labels.astype(np.int64), device=device)
        self.stacks = torch.as_tensor(starts[:, None] + np.arange(STACK), device=device)

    def observe(self, index: Tensor) -> Tensor:
        """Samples [B] as pixels [B, STACK, 84, 84] in [0, 1]."""
        return self.frames[self.stacks[index]] / 255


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


# --- The probe ---


def weighted_f1(predictions: Tensor, labels: Tensor) -> float:
    """Each class's F1, averaged with the weight of its share of the labels."""
    classes = labels.unique()[:, None]
    predicted, true = predictions == classes, labels == classes  # [A, N]
    f1 = 2 * (predicted & true).sum(1) / (predicted.sum(1) + true.sum(1))
    return float((f1 * true.sum(1)).sum() / len(labels))


class Agent(nn.Module):
    def __init__(self, args: Args, actions: int, device: torch.device) -> None:
        super().__init__()
        self.frozen = args.freeze_encoder
        self.encoder, features = make_encoder(args.encoder, args.patch_size)
        if args.pretrained:
            self.encoder.load_state_dict(read_encoder(args.pretrained)[0])
        self.linear = nn.Linear(features, actions)
        self.to(device)
        trained = self.linear if self.frozen else self
        self.optimizers = [torch.optim.SGD(trained.parameters(), args.learning_rate, momentum=0.9)]
        self.loss_fn = torch.compile(self.loss, dynamic=False) if args.compile else self.loss

    @torch.no_grad()
    def encode(self, data: Dataset, index: Tensor) -> Tensor:
        """The features [N, F] of samples [N], with the encoder in eval mode."""
        self.encoder.eval()
        features = self.linear.weight.new_empty(len(index), self.linear.in_features)
        for at in tqdm(range(0, len(index), 256), "encoding", leave=False, unit="batch"):
            features[at : at + 256] = self.encoder(data.observe(index[at : at + 256]))
        return features

    def loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.linear(inputs if self.frozen else self.encoder(inputs)), labels)

    def update(self, data: Dataset, features: Tensor | None, index: Tensor) -> dict[str, Tensor]:
        inputs = data.observe(index) if features is None else features[index]
        loss = self.loss_fn(inputs, data.labels[index])
        self.optimizers[0].zero_grad()
        loss.backward()
        self.optimizers[0].step()
        return {"losses/cross_entropy": loss.detach()}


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


# --- Evaluation and training ---


def score(agent: Agent, data: Dataset, args: Args) -> dict[str, float]:
    """The F1 on the test set, beside those of the majority class and of uniform guesses."""
    test = torch.arange(args.train_size, len(data.labels), device=data.labels.device)
    labels = data.labels.cpu()
    guesses = np.random.default_rng(args.seed).integers(agent.linear.out_features, size=len(test))
    predictions = {
        "f1": agent.linear(agent.encode(data, test)).argmax(1).cpu(),
        "f1_majority": labels[: args.train_size].bincount().argmax().expand(len(test)),
        "f1_random": torch.as_tensor(guesses),
    }
    return {name: weighted_f1(x, labels[args.train_size :]) for name, x in predictions.items()}


def main(args: Args | None = None) -> None:
    args = args or tyro.cli(Args)
    device = set_up(args)
    actions = gym.spaces.flatdim(make_env(args.env_id).action_space)
    data = Dataset(args, actions, device)
    agent = Agent(args, actions, device)

    run = Run(args, args.env_id, device, "model.pt")
    if run.saved.get("data", data.checksum) != data.checksum:
        sys.exit(f"error: {data.path} has changed since {run.folder} began; change --run-dir")
    if run.finished:
        agent.load_state_dict(run.saved["weights"])
    elif run.saved:
        run.restore(agent)
    cached = args.freeze_encoder and not run.finished
    features = agent.encode(data, torch.arange(args.train_size, device=device)) if cached else None
    update = Graphed(partial(agent.update, data, features), device, args.cudagraphs)

    batches, order = args.train_size // args.batch_size, None
    total = batches * (args.epochs or 0)
    for step in run.steps(total, agent, data=lambda: data.checksum):
        epoch, index = divmod(step, batches)
        if index == 0 or order is None:
            order = np.random.default_rng([args.seed, epoch]).permutation(args.train_size)
        losses = update(order[index * args.batch_size :][: args.batch_size])
        if run.step % 100 == 0 or run.step == total:
            run.log(losses | run.speed())
    if not run.finished:
        run.save(run.weights, weights=agent.state_dict(), data=data.checksum)

    outcome = score(agent, data, args)
    run.log({f"eval/{name}": value for name, value in outcome.items()})
    summary = "F1 {f1:.4f} (majority class {f1_majority:.4f}, random classifier {f1_random:.4f})"
    run.finish(summary.format(**outcome), ["gymnasium", "ale-py"], **outcome)


if __name__ == "__main__":
    main()
