"""Reads run folders, published score files and the papers' tables into Methods, for report.py."""

import json
import math
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean
from typing import Any

PUBLISHED = json.loads((Path(__file__).parent / "published.json").read_text())
RANDOM_AND_HUMAN = PUBLISHED["random_and_human"]
# Runs that differ only in these are pooled: the scripts' FREE_FLAGS, the seed and the game.
POOLED = (
    r"run_dir|cuda|cudagraphs|compile|torch_deterministic|checkpoint_every|eval_\w+|recompute"
    r"|capture_video|dormant_threshold|save_replay|collect_steps|track|wandb_\w+|seed|env_id"
)
UNRECORDED = {"sticky_actions": False}  # what the oldest runs had, before it was a flag
PER_TASK = ("action_repeat", "learning_rate")  # DMControl sets these for each task


@dataclass
class Method:
    name: str
    kind: str  # atari, dmc or probe
    scores: dict[str, list[float]] = field(default_factory=dict)  # by game, one for each run
    runs: dict[str, list[tuple[Path, dict]]] = field(default_factory=dict)  # results.json files
    table: dict[str, Any] | None = None  # the paper's, whose "runs" are one mean for each game
    printed: list[float] | None = None  # the paper's aggregates over the whole table


def spelling(text: str) -> str:
    return re.sub(r"^ale/|^dm_control/|noframeskip|deterministic|-v\d$|[\W_]", "", text.lower())


TASKS = PUBLISHED["tables"]["spr-4"]["games"]
NAMES = {spelling(name): name for name in [*RANDOM_AND_HUMAN, *TASKS]}


def game_of(text: str) -> str:
    return NAMES.get(spelling(text.strip()), text.removesuffix("NoFrameskip-v4"))


def numbers(values: Any) -> list[float]:
    values = values if isinstance(values, list) else [values]
    if not values or not all(type(x) in (int, float) and math.isfinite(x) for x in values):
        raise ValueError(f"{values!r:.40} is not a list of finite numbers")
    return values


def read_scores(path: Path, contents: dict[str, Any]) -> Method:
    """A {game: [score per run]} file."""
    scores = {game_of(game): numbers(values) for game, values in contents.items()}
    if len(scores) < len(contents) or not scores:
        raise ValueError("it must name each game once")
    atari, dmc = scores.keys() & RANDOM_AND_HUMAN.keys(), scores.keys() & set(TASKS)
    if bool(atari) == bool(dmc):
        raise ValueError("it must name either Atari 100k games or DMControl 100k tasks")
    return Method(path.stem, "dmc" if dmc else "atari", scores)


def add_run(methods: dict[tuple[str, str], Method], path: Path, run: dict[str, Any]) -> None:
    if run["format"] != 1:
        raise ValueError(f"it has format {run['format']}, and needs a newer report.py")
    if "f1" not in run and "returns" not in run:
        return  # pretraining has no score
    kind = "probe" if "f1" in run else "dmc" if "action_repeat" in run["args"] else "atari"
    method = methods.setdefault((kind, run["exp_name"]), Method(run["exp_name"], kind))
    game = game_of(run["env_id"])
    others = method.runs.get(game) or next(iter(method.runs.values()), [])
    for other_path, other in others:
        same_game = game in method.runs
        flags = UNRECORDED | run["args"]
        other_flags = UNRECORDED | other["args"]
        differing = [
            "--" + key.replace("_", "-")
            for key in sorted(flags.keys() & other_flags.keys())
            if flags[key] != other_flags[key]
            and not re.fullmatch(POOLED, key)
            and (same_game or kind != "dmc" or key not in PER_TASK)
        ] + ["the script"] * (run["script"] != other["script"])
        both = f"{other_path.parent} and {path.parent} are both {method.name}"
        if differing:
            sys.exit(f"error: {both} but differ in {', '.join(differing)}; use another --exp-name")
        if same_game and run["seed"] == other["seed"]:
            sys.exit(f"error: {both} on {game} with seed {run['seed']}; leave one out")
    method.runs.setdefault(game, []).append((path, run))
    method.scores.setdefault(game, []).append(mean(numbers(run.get("f1", run.get("returns")))))


def read_paths(paths: list[Path]) -> tuple[list[Method], list[Path]]:
    """The methods under some paths, and the folders of unfinished runs."""
    files: dict[Path, Path] = {}
    unfinished: set[Path] = set()
    for path in (path.expanduser() for path in paths):
        found = sorted(path.rglob("results.json")) if path.is_dir() else [path]
        started = [*path.rglob("checkpoint.pt"), *path.rglob("log.txt")] if path.is_dir() else []
        unfinished |= {x.parent for x in started if not (x.parent / "results.json").exists()}
        if not found and not started:
            sys.exit(f"error: there is no run under {path}")
        files |= {file.resolve(): file for file in found}

    methods: dict[tuple[str, str], Method] = {}
    outside: list[Method] = []
    for file in files.values():
        try:
            contents = dict(json.loads(file.read_bytes()))
            if "format" in contents:
                add_run(methods, file, contents)
            else:
                outside.append(read_scores(file, contents))
        except (OSError, ValueError, KeyError, TypeError) as error:
            sys.exit(f"error: cannot read {file} as a run or as {{game: [scores]}}: {error}")
    return [*methods.values(), *outside], sorted(unfinished)


def read_table(text: str) -> list[Method]:
    """All columns of a table such as spr-3, or one, such as spr-3:Barlow."""
    name, _, wanted = text.partition(":")
    if name not in PUBLISHED["tables"]:
        sys.exit(f"error: the published tables are {', '.join(PUBLISHED['tables'])}, not {name}")
    table = PUBLISHED["tables"][name]
    methods = [
        Method(
            f"{column} (paper)",
            table["kind"],
            {game: [score] for game, score in zip(table["games"], scores, strict=True)},
            table=table,
            printed=table.get("printed", {}).get(column),
        )
        for column, scores in table["columns"].items()
        if wanted.lower() in ("", column.lower())
    ]
    return methods or sys.exit(f"error: {name} has the columns {', '.join(table['columns'])}")
