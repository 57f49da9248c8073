"""Every name, argument, default and flag of each release is still offered."""

import importlib
import json
from pathlib import Path

import interface
import pytest

RELEASES = {
    path.stem: json.loads(path.read_text())
    for path in sorted(Path(__file__).with_name("released").glob("*.json"))
}


def breaks(released, today):
    """The released names that are gone, or that no longer take what they took."""
    broken = []
    for name, before in released.items():
        if name not in today:
            broken.append(name)
        elif isinstance(before, list):
            if not accepts(today[name], before):
                broken.append(name)
        elif before is not None and today[name] != before:
            broken.append(name)
    return broken


def accepts(now, before):
    """Whether the old parameters are unchanged, and all new ones are optional and come later."""
    if now is None or not set(before) <= set(now):
        return False
    positional = [each for each in before if not each.startswith(("**", "*, "))]
    added = set(now) - set(before)
    optional = all("=" in each or each.startswith("**") for each in added)
    return optional and now[: len(positional)] == positional


@pytest.mark.parametrize(
    ("commit", "module"), [(commit, module) for commit in RELEASES for module in RELEASES[commit]]
)
def test_a_released_module_offers_all_that_it_did(commit, module):
    today = interface.describe(importlib.import_module(module))
    assert breaks(RELEASES[commit][module], today) == []


@pytest.mark.parametrize(
    ("now", "broken"),
    [
        ({"f": ["x", "y=1"], "g": None}, []),
        ({"f": ["x", "y=1", "z=2", "*, w=3"], "g": None, "new": None}, []),
        ({"f": ["x", "y=1"]}, ["g"]),
        ({"f": ["x", "y=2"], "g": None}, ["f"]),
        ({"f": ["renamed", "y=1"], "g": None}, ["f"]),
        ({"f": ["x", "z=2", "y=1"], "g": None}, ["f"]),
        ({"f": ["x", "y=1", "*, required"], "g": None}, ["f"]),
        ({"f": None, "g": None}, ["f"]),
    ],
)
def test_what_counts_as_a_break(now, broken):
    assert breaks({"f": ["x", "y=1"], "g": None}, now) == broken
