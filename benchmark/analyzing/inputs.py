"""Loads the encoders that analyze.py compares, and the frames that they are shown."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from check_graphs import import_script
from convert_encoder import find_encoder, load_foreign, named_tensors
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "extras"))
import bbf_ssl_atari as bbf
import linear_probe as probe
import spr_ssl_atari as spr
import tov_vicreg_pretrain as pretrain


class Frames(NamedTuple):
    """uint8 [N, frames, 84, 84], with as many frames as any of the encoders takes."""

    samples: Tensor  # spread evenly over the data
    stretch: Tensor  # successive steps of one game
    actions: Tensor | None = None  # [N], taken at the samples' newest frames, if the data has them


def frames_taken(encoder: nn.Module) -> int:
    """SPR's and BBF's encoders take one more than those of --pretrained."""
    return getattr(encoder, "frames_taken", probe.STACK)


def agents_encoder(script: Any, flags: dict[str, Any]) -> nn.Module:
    """A new encoder, as SPR, BBF or a copy of either makes it."""
    if "agent" in flags:
        encoder = script.ENCODERS[script.AGENTS[flags["agent"]].encoder](flags["width"])
    else:
        encoder = script.Encoder()
    encoder.frames_taken = script.STACK
    return encoder


def architecture(name: str, patch_size: int | None) -> tuple[str, Callable]:
    """The label of one of --pretrained's encoders, and a function that makes it."""
    label = name if patch_size in (None, probe.PATCH_SIZE) else f"{name}{patch_size}"
    return label, lambda: probe.make_encoder(name, patch_size)[0]


def read_encoder(path: Path, key: str | None, copy: Any) -> tuple[dict[str, Tensor], str, Callable]:
    """A file's weights, and their architecture. `copy` is the user's copy of a script, if any."""
    saved = load_foreign(path)
    flags = saved["args"] if "script" in saved else {}
    if "dormant_threshold" not in flags:  # which only SPR and BBF have
        weights, name, patch_size = find_encoder(path, key)
        return weights, *architecture(name, patch_size)
    prefix = "weights.encoder." if "weights" in saved else "agent.online.encoder."  # a checkpoint's
    tensors = named_tensors(saved)
    weights = {name.removeprefix(prefix): x for name, x in tensors if name.startswith(prefix)}
    script = bbf if "agent" in flags else spr
    label = f"{flags['agent']}, width {flags['width']}" if "agent" in flags else "spr"
    if copy and saved["script"] == copy.SCRIPT:
        script = copy
        label += f" of {copy.SCRIPT}.py"
    return weights, label, partial(agents_encoder, script, flags)


def load_encoders(
    files: list[str], random: list[str], seed: int, script: Path | None = None
) -> dict[str, nn.Module]:
    copy = import_script(script.expanduser().absolute()) if script else None
    encoders = {}
    makers = {}
    for given in files:
        path = Path(given).expanduser()
        key = None
        if not path.exists() and ":" in given:
            file, _, key = given.rpartition(":")
            path = Path(file).expanduser()
        weights, label, make = read_encoder(path, key, copy)
        makers[label] = make
        encoders[given] = make()
        try:
            encoders[given].load_state_dict(weights)
        except RuntimeError:
            problem = f"{path} is from a script with another encoder than {label}"
            raise ValueError(f"{problem}; give that script to --script") from None
    makers |= dict(architecture(name, None) for name in random or ([] if files else ["vit"]))
    for label, make in makers.items():
        torch.manual_seed(seed)
        encoders[f"random {label}"] = make()
    return encoders


def find_file(data: Path, env_id: str | None, checkpoint: int | None) -> Path:
    if not (found := probe.list_data(data)):
        raise ValueError(f"{data} {probe.NO_DATA}")
    game = probe.data_name(env_id, found) if env_id else next(iter(found))
    if game not in found or (not env_id and len(found) > 1):
        raise ValueError(f"{data} holds {', '.join(found)}; name one with --env-id")
    if checkpoint not in (None, *found[game]):
        raise ValueError(f"--checkpoint must be one of {sorted(found[game])}")
    return found[game][probe.in_time_order(found[game])[-1] if checkpoint is None else checkpoint]


def allocate(rows: int) -> Tensor:
    probe.require_memory(rows * 84 * 84, torch.device("cpu"), "--max-frames")
    return torch.empty(rows, 84, 84, dtype=torch.uint8)


class Footage(NamedTuple):
    source: str
    rows: Tensor  # uint8 [rows, 84, 84]
    starts: np.ndarray  # the rows at which a whole stack begins
    actions: Tensor | None = None  # one for each row


def recorded(path: Path, max_frames: int, stack: int) -> Footage:
    rows = allocate(min(probe.valid_rows(path), max_frames))
    starts = probe.read_frames(path, rows, stack)
    actions = None
    if probe.beside(path, "action").exists():
        actions = torch.as_tensor(probe.read_column(path, "action").astype(np.int64))
    return Footage(str(path), rows, starts, actions)


def played(env_id: str, seed: int, max_frames: int, stack: int) -> Footage:
    game = probe.game_name(env_id)
    rows = allocate(max_frames)
    return Footage(f"random play of {game}", rows, pretrain.play_at_random(game, seed, rows, stack))


def choose_frames(footage: Footage, samples: int, steps: int, stack: int) -> Frames:
    source, rows, starts, actions = footage
    # The middle of the longest game: many games open with a wait in which nothing moves.
    longest = max(np.split(starts, np.flatnonzero(np.diff(starts) > 1) + 1), key=len)
    if len(longest) < 2:
        raise ValueError(f"{source} gives no two successive observations; raise --max-frames")
    stretch = longest[max(len(longest) - steps, 0) // 2 :][:steps]
    spread = starts[np.linspace(0, len(starts) - 1, min(samples, len(starts)), dtype=int)]
    print(f"{len(spread):,} samples, and a stretch of {len(stretch)} steps, from {source}\n")
    return Frames(
        samples=rows[spread[:, None] + np.arange(stack)],
        stretch=rows[stretch[:, None] + np.arange(stack)],
        actions=None if actions is None else actions[spread + stack - 1],
    )
