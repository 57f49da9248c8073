"""Refuses a sweep whose settings differ from those of the runs already in its folders."""

import hashlib
import json
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from sweeping.check import OF_THE_SCORE
from sweeping.outcomes import some_of

UNRECORDED = {"clip_gradients": False, "standardize": False}  # what runs did before these flags
PER_GAME = {"env_id", "games", "action_repeat"}


def recorded(folder: Path) -> dict[str, Any]:
    """A run's results or, if it is unfinished, its checkpoint. A damaged file is its script's."""
    with suppress(Exception):
        return dict(json.loads((folder / "results.json").read_bytes()))
    for path in folder.glob("*.pt"):
        import torch  # slow, and needed for nothing else

        with suppress(Exception):
            return dict(torch.load(path, "cpu", weights_only=True, mmap=True))
    return {}


@cache
def sha256(path: str) -> str | None:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest() if Path(path).is_file() else None


def differences(run: dict[str, Any], settings: dict[str, Any], same_game: bool) -> list[str]:
    before = UNRECORDED | run["args"]
    ignored = {"seed", "exp_name"}  # a grid's runs get their names after the check
    if "returns" not in run:
        ignored |= OF_THE_SCORE
    if not same_game:
        ignored |= PER_GAME
    if not same_game and "action_repeat" in before:  # DMControl's tasks have rates of their own
        ignored.add("learning_rate")
    found = [
        f"--{name.replace('_', '-')} was {before[name]}, and would now be {value}"
        for name, value in settings.items()
        if name not in ignored and before.get(name, value) != value
    ]
    file = settings.get("pretrained")
    if file and sha256(file) and run.get("pretrained_sha256") not in (None, sha256(file)):
        found.append(f"the contents of {file} have changed")
    return found


def require_same_settings(settings: dict[Path, dict[str, Any]]) -> None:
    """The report would pool a variant's runs, so all its seeds and games are compared."""
    sha256.cache_clear()
    by_variant = {game.parent: each for game, each in settings.items()}
    problems: dict[str, list[str]] = {}
    for variant, any_games in by_variant.items():
        for folder in sorted(variant.glob("*/seed*")):
            run = recorded(folder)
            same_game = folder.parent in settings
            if "args" not in run or ("games" in any_games and not same_game):
                continue  # pretraining on other games is another experiment
            for problem in differences(run, settings.get(folder.parent, any_games), same_game):
                problems.setdefault(problem, []).append(str(folder))
    if problems:
        lines = ["error: no run was started, because earlier runs here had other settings:"]
        for problem, folders in problems.items():
            lines += [f"  {problem}", *some_of(folders)]
        sys.exit("\n".join([*lines, "Pass the earlier settings, or change --out."]))
