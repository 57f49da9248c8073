"""Reads tests/reference/: seeded inputs, and what the authors' code computed from them."""

import json
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

FOLDER = Path(__file__).parents[1] / "reference"


def cases(*patterns):
    """Runs a test once for each matching file, given as `case`."""
    names = sorted(path.stem for pattern in patterns for path in FOLDER.glob(pattern))
    assert len(names) >= len(patterns), patterns
    return pytest.mark.parametrize("case", names)


def read(case):
    """The file's settings, its input tensors and its expected values."""
    file = json.loads((FOLDER / f"{case}.json").read_text())
    tensors = {}
    for name, spec in file["tensors"].items():
        rs = np.random.RandomState(zlib.crc32(f"{file['case']}/{name}".encode()))
        if "normal" in spec:
            mean, std = spec["normal"]
            value = (rs.standard_normal(spec["shape"]) * std + mean).astype(np.float32)
        elif "integers" in spec:
            value = rs.randint(*spec["integers"], spec["shape"])
        else:
            value = spec["values"]
        tensors[name] = torch.tensor(value)
    return file["settings"], tensors, file["expected"]


def under(prefix, tensors):
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


@torch.no_grad()
def fill(module, tensors, prefix=""):
    """Sets every parameter of a module; a missing tensor or another shape fails."""
    for name, parameter in module.named_parameters():
        assert parameter.shape == tensors[prefix + name].shape, name
        parameter.copy_(tensors[prefix + name])


def errors(got, want):
    got = torch.as_tensor(got).detach().double()
    want = torch.as_tensor(want, dtype=torch.float64)
    assert got.shape == want.shape
    return (got - want).abs(), want.abs()


def match(got, want, name="", tolerance=1e-4):
    """The tolerance of most files: relative to the entry's largest value."""
    error, size = errors(got, want)
    assert error.max() <= tolerance * size.max(), f"{name}: {got} is not {want}"


def match_each(got, want, name=""):
    """The tolerance of the SPR files: relative to each value, with a floor."""
    error, size = errors(got, want)
    assert (error <= 1e-4 * size.clamp(min=0.01)).all(), f"{name}: {got} is not {want}"
