"""Writes runs' results with chosen scores, and reads the report's tables."""

import json
import re
from pathlib import Path


def write_run(name, game, seed, score, kind="atari", **args):
    folder = Path("runs", f"{len(list(Path().glob('runs/*'))):03}")
    folder.mkdir(parents=True)
    outcome = {"returns": [score - 1, score + 1]}
    if kind == "probe":
        outcome = {"f1": score, "f1_majority": 0.25, "f1_random": 0.125}
    run = {"format": 1, "script": kind, "exp_name": name, "env_id": game, "seed": seed}
    (folder / "results.json").write_text(
        json.dumps(run | {"args": args | {"seed": seed}} | outcome)
    )


def write_dmc(name, scores):
    for task, runs in scores.items():
        for seed, score in enumerate(runs):
            write_run(name, task, seed, score, "dmc", action_repeat=len(task))


def row(out, name):
    """A row's first four cells, without their bold."""
    cells = re.findall(rf"(?m)^\| {re.escape(name)} \| (.*) \|$", out)[-1]
    return cells.replace("**", "").split(" | ")[:4]
