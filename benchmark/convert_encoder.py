"""Finds an encoder in another program's checkpoint, and saves it for --pretrained.

python benchmark/convert_encoder.py checkpoint.pth --key teacher --out teacher.pt

The encoder is known by its keys and shapes, behind any prefix and at any depth of the file's
dictionaries. Nothing that the file names is run.
"""

import itertools
import re
import shlex
import sys
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import tyro
from safetensors.torch import load_file
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from linear_probe import CNNS, FEATURES, FORMAT, STACK, atomic, load, make_encoder, model_name

FIRST_FILTERS = {"vit": "patch_embed.proj.weight", "resnet": "layers.0.0.downsample.weight"}
FIRST_FILTERS |= dict.fromkeys(CNNS, "0.weight")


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
    if path.suffix == ".safetensors":
        try:
            return load_file(path)
        except Exception as error:
            sys.exit(f"error: cannot read {path} ({error})")
    stand_ins: list[Any] = [(Ignored, "argparse.Namespace")]  # torch cannot scan its old format
    with suppress(Exception):  # what is wrong with the file is said below
        for name in torch.serialization.get_unsafe_globals_in_checkpoint(path):
            stand_ins.append((PlainDict if "dict" in name.lower() else Ignored, name))
    try:
        with torch.serialization.safe_globals(stand_ins):
            return dict(load(path))
    except OSError as error:
        sys.exit(f"error: cannot read {path} ({error})")
    except Exception:  # torch.load has no error type of its own
        sys.exit(f"error: {path} is damaged, or not a dictionary of tensors that loads safely")


def named_tensors(tree: dict, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """{"teacher": {"norm.bias": x}, "epoch": 3} gives ("teacher.norm.bias", x)."""
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from named_tensors(value, f"{prefix}{key}.")
        elif isinstance(value, Tensor):
            yield f"{prefix}{key}", value


def find_encoders(tensors: dict[str, Tensor]) -> tuple[dict[str, tuple], list[str]]:
    """By prefix, each encoder's weights, name and patch size; and why any near miss fails."""
    found = {}
    problems = []
    for (name, first), (key, filters) in itertools.product(FIRST_FILTERS.items(), tensors.items()):
        if filters.ndim == 4 and f".{key}".endswith(f".{first}"):
            prefix = key.removesuffix(first)
            behind = {k.removeprefix(prefix): x for k, x in tensors.items() if k.startswith(prefix)}
            patch = filters.shape[-1] if name == "vit" else None
            with torch.device("meta"):
                wanted = make_encoder(name, patch)[0].state_dict()
            if not (problem := misfit(behind, wanted)):
                found[prefix[:-1] or "."] = {k: behind[k] for k in wanted}, name, patch
            elif filters.shape[2:] == wanted[first].shape[2:]:
                problems.append(f"for {name}, {prefix}{problem}")
    return found, problems


def misfit(behind: dict[str, Tensor], wanted: dict[str, Tensor]) -> str:
    """The first key that differs, and how. An extra one passes only if it could be a head's."""
    layers = {key.split(".")[0] for key in wanted}
    for key, x in (wanted | behind).items():
        more_tokens = re.match(r"(?!mask)\w*tokens?$|norm_pre\.", key)  # or an early norm
        more_convolutions = key[0].isdigit() and x.ndim == 4
        if key not in behind:
            return f"{key} is missing"
        if key in wanted and x.shape != wanted[key].shape:
            return f"{key} is {tuple(x.shape)} and not {tuple(wanted[key].shape)}"
        if key not in wanted and (key.split(".")[0] in layers or more_tokens or more_convolutions):
            return f"{key} is extra"
    return ""


def find_encoder(path: Path, key: str | None = None) -> tuple[dict[str, Tensor], str, int | None]:
    """A file's weights, and the encoder and patch size that they fit exactly."""
    saved = load_foreign(path)
    tensors = dict(named_tensors(saved))
    found, problems = find_encoders(tensors)
    if not found:
        why = problems[0] if problems else f"its keys begin {list(tensors or saved)[:3]}"
        raise ValueError(f"{path} fits no encoder of {STACK} frames ({', '.join(FEATURES)}): {why}")
    places = [key] if key in found else [at for at in found if not key or f".{key}." in f".{at}."]
    vectors = [torch.cat([x.flatten() for x in found[at][0].values()]) for at in places]
    if not vectors or not all(torch.equal(vectors[0], other) for other in vectors[1:]):
        raise ValueError(f"{path} holds encoders at {list(found)}; name one with --key")
    if not vectors[0].isfinite().all():
        raise ValueError(f"{path} holds weights that are not finite")
    weights, name, patch_size = found[places[0]]
    others = len(tensors) - len(weights)
    print(f"Took the {name} encoder at {places[0]!r} in {path}, and left out {others} tensors")
    return weights, name, patch_size


def main(file: tyro.conf.Positional[Path], key: str | None = None, out: Path | None = None) -> None:
    """Saves the encoder in another program's checkpoint for --pretrained.

    Args:
        file: a checkpoint, or a model hub's model.safetensors
        key: which encoder to take, if the file holds several: a part of its keys, such as teacher
        out: the file to write; if unset, NAME-encoder.pt in the current folder
    """
    file = file.expanduser()
    name = f"{model_name(file)}-{key}" if key else model_name(file)
    out = (out or Path(f"{name}-encoder.pt".replace("/", "-"))).expanduser()
    if out.exists():
        sys.exit(f"error: {out} exists; change --out")
    try:
        weights, *_ = find_encoder(file, key)
    except ValueError as error:
        sys.exit(f"error: {error}")
    header = {"format": FORMAT, "script": Path(__file__).stem, "method": name}
    with atomic(out) as written:
        torch.save(header | {"weights": weights}, written)
    print(f"To use it: --pretrained {shlex.quote(str(out))}")


if __name__ == "__main__":
    tyro.cli(main)
