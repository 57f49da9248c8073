"""Finds and reads the actions, rewards and episode ends in .npy files beside a recording."""

import re
import sys
from pathlib import Path

import numpy as np

from importing.pixels import shape_of
from importing.rows import Recording, reading
from linear_probe import NO_ACTION

# The words by which a file's name says what it holds: ep3_obs.npy goes with ep3_actions.npy.
WORDS = {
    "frames": r"obs(?:ervations?)?|frames?|images?|states?|videos?",
    "action": r"act(?:ions?|s)?",
    "reward": r"rew(?:ards?|s)?",
    "last": r"dones?|is.?last|(?:is.)?termina(?:ls?|ted|tions?)|truncat(?:ed|ions?)|timeouts?",
    "first": r"episode.?starts?|is.?first",
}


def word(field: str) -> str:
    return rf"(?i)(?<![a-z])(?:{WORDS[field]})(?![a-z])"


def field_of(file: Path) -> str | None:
    fields = [field for field in WORDS if field != "frames" and re.search(word(field), file.stem)]
    is_column = fields and file.suffix.lower() == ".npy" and len(shape_of(file)) < 3
    return fields[0] if is_column else None


def rest_of(name: str, field: str) -> str:
    """The words and numbers that are left: "ep 3", of ep3_actions and of ep_3_obs."""
    rest = re.sub(word("frames"), "", re.sub(word(field), "", name))
    return " ".join(re.findall(r"\d+|[^\W\d_]+", rest))


def attach_columns(recordings: list[Recording], given: set[Path]) -> None:
    """A column goes with the recording of its name or, if it has none, the only one there."""
    beside: dict[Path, list[Recording]] = {}
    for each in recordings:
        for folder in {each.path.parent, each.path} if each.path.is_dir() else {each.path.parent}:
            beside.setdefault(folder, []).append(each)
    unclaimed = set(given)
    for folder, near in beside.items():
        names: dict[str, list[Recording]] = {}
        for each in near:
            name = each.path.name if each.path.is_dir() else each.path.stem
            names.setdefault(rest_of(name, "frames"), []).append(each)
        inside = [each for each in near if each.path == folder]
        for file in sorted(folder.glob("[!.]*.npy")):
            if not (field := field_of(file)):
                continue
            rest = rest_of(file.stem, field)
            owners = names.get(rest, [])
            if not rest and not owners and (inside or file in given):
                owners = inside or near
            if not rest and not owners:
                print(f"warning: {file} is not read; give its folder to use it", file=sys.stderr)
            if len(owners) == 1:
                if field in ("action", "reward") and (other := dict(owners[0].columns).get(field)):
                    sys.exit(f"error: both {other} and {file} hold {field}s; move one away")
                print(f"{owners[0].path} goes with {file.name}")
                owners[0].columns.append((field, file))
                unclaimed.discard(file)
    if unclaimed:
        sys.exit(
            f"error: cannot tell which frames {min(unclaimed)} goes with; name them alike, as"
            " ep3.mp4 and ep3_actions.npy, or move it away"
        )


def read_column(field: str, file: Path) -> np.ndarray:
    with reading(file, "a .npy array with one number for each frame"):
        column = np.load(file)
        column = column[:, 0] if column.shape[1:] == (1,) else column
        if column.ndim != 1 or not np.isfinite(column).all():
            raise ValueError(f"its shape is {column.shape}, or it is not finite; move it away")
        if field == "action" and not ((column % 1 == 0) & (column >= NO_ACTION)).all():
            raise ValueError("the probe needs actions that count from 0; move it away")
        if field in ("first", "last") and not np.isin(column, [0, 1]).all():
            raise ValueError(f"it must be 1 at an episode's {field} frame, and 0 elsewhere")
        return np.roll(column, -1) if field == "first" else column
