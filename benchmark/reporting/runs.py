"""Pools runs' results.json files into Methods, and refuses runs that do not belong together."""

import re
import shlex
import sys
from pathlib import Path
from statistics import mean
from typing import Any

from reporting.games import WHOLE_RUN, game_of
from reporting.methods import Method, numbers

# Runs that differ only in these are pooled: the scripts' FREE_FLAGS, the seed and the game.
POOLED = (
    r"run_dir|cuda|cudagraphs|compile|torch_deterministic|checkpoint_every|eval_\w+|recompute"
    r"|capture_video|dormant_threshold|save_replay|collect_steps|track|wandb_\w+|seed|env_id"
)
# What the oldest runs had, before these were flags.
UNRECORDED = {"sticky_actions": False, "standardize": False, "pretrained_key": None}
PER_TASK = ("action_repeat", "learning_rate")  # DMControl sets these for each task
PROTOCOL = {"sticky_actions": 0.0, "frame_skip": 4, "action_set": "minimal", "max_frames": 108_000}


def kind_of(run: dict[str, Any]) -> str:
    if "f1" in run:
        return "probe"
    return "dmc" if "action_repeat" in run["args"] else "atari"


def settings_of(run: dict[str, Any], kind: str, game: str) -> dict[tuple, Any]:
    """What must agree for runs to be pooled, by its name and the game for which it must, if one."""
    flags = UNRECORDED | run["args"]
    settings: dict[tuple, Any] = {("the script", None): run["script"]}
    for key, value in flags.items():
        if not re.fullmatch(POOLED, key):
            scope = game if kind == "dmc" and key in PER_TASK else None
            settings["--" + key.replace("_", "-"), scope] = value
    if run.get("pretrained_sha256"):
        settings["the contents of --pretrained", None] = run["pretrained_sha256"]
    if "data_checksum" in run:
        settings["their data", game] = run["data_checksum"]
    if "returns" in run:
        settings["the number of evaluation episodes", None] = len(numbers(run["returns"]))
    if kind == "atari":
        for key, value in (PROTOCOL | run.get("protocol", {})).items():
            settings[f"the protocol's {key}", None] = value
    return settings


def add_run(methods: dict[tuple, Method], path: Path, run: dict[str, Any]) -> None:
    if run["format"] != 1:
        raise ValueError(f"it has format {run['format']}, and needs a newer report.py")
    if "f1" not in run and "returns" not in run:
        runs = {run["env_id"]: [(path, run)]}  # it has curves but no score, and is never pooled
        methods["pretraining", path] = Method(run["exp_name"], "pretraining", runs=runs)
        return
    kind = kind_of(run)
    name = run["exp_name"]
    steps = run["args"].get("total_timesteps", WHOLE_RUN)
    method = methods.setdefault((kind, name, steps), Method(name, kind, steps=steps))
    game = game_of(run["env_id"])

    differing = {}  # each setting, with an earlier run that has another value for it
    for key, value in settings_of(run, kind, game).items():
        first_value, first_path = method.settings.setdefault(key, (value, path))
        if value != first_value:
            differing[key[0]] = first_path
    _, twin = method.settings.setdefault(("seed", game, run["seed"]), (None, path))
    if differing or twin != path:
        other = next(iter(differing.values()), twin)
        both = f"{other.parent} and {path.parent} are both {method.name}"
        if names := [name for name, first in differing.items() if first == other]:
            sys.exit(f"error: {both} but differ in {', '.join(names)}; use another --exp-name")
        fix = f"leave one out, as with --exclude {shlex.quote(str(path.parent))}"
        sys.exit(f"error: {both} on {game} with seed {run['seed']}; {fix}")
    method.runs.setdefault(game, []).append((path, run))
    method.scores.setdefault(game, []).append(mean(numbers(run.get("f1", run.get("returns")))))


def versions_of(method: Method) -> dict[str, list[Path]]:
    """Its runs' folders, grouped by the code that made them, and by flags that only some have."""
    runs = [each for group in method.runs.values() for each in group]
    flags = [
        {name for name in UNRECORDED | run["args"] if not re.fullmatch(POOLED, name)}
        for _, run in runs
    ]
    common = set.intersection(*flags) if flags else set()
    groups: dict[str, list[Path]] = {}
    for (path, run), own in zip(runs, flags, strict=True):
        hashes = [
            digest[:8] if digest else "unrecorded" for digest in run.get("script_sha256") or [None]
        ]
        extra = [f" with --{name.replace('_', '-')}" for name in sorted(own - common)]
        groups.setdefault(f"code {' then '.join(hashes)}{''.join(extra)}", []).append(path.parent)
    return groups


def check_versions(methods: list[Method], pool: bool) -> list[str]:
    """Refuses to average runs of different code, or returns a note for each method that does."""
    notes = []
    for method in methods:
        groups = versions_of(method)
        if len(groups) < 2:
            continue
        if not pool:
            lines = [f"error: the runs of {method.name} are from different versions of the script:"]
            for version, folders in groups.items():
                more = f" and {len(folders) - 3} more" if len(folders) > 3 else ""
                lines.append(f"  {version}: {', '.join(map(str, folders[:3]))}{more}")
            lines.append("Compare the copies in their code/ folders. Then leave some runs out with")
            lines.append("--exclude, or pass --pool-versions if the differences change no result.")
            sys.exit("\n".join(lines))
        counts = "; ".join(f"{len(folders)} of {version}" for version, folders in groups.items())
        notes.append(f"{method.shown} pools runs of different versions of the script: {counts}.")
    return notes
