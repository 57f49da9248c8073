"""Tries a sweep's commands on the script's own Args, before any of them starts.

The script is imported in a process of its own, which is this file run as a program.
"""

import dataclasses
import difflib
import importlib.util
import io
import itertools
import json
import os
import re
import subprocess
import sys
import typing
from collections.abc import Iterable
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import tyro

if typing.TYPE_CHECKING:  # as a program, this file cannot import its neighbours
    from sweeping.job import Job

OF_THE_SCORE = {"eval_episodes", "eval_max_frames"}  # they may change until a run has its score


def nearest(word: str, right: Iterable[str]) -> str:
    return difflib.get_close_matches(word.lower(), right, n=1, cutoff=0)[0]


def choices_of(hint: Any) -> list[str]:
    """What a Literal, or an optional one, allows."""
    if typing.get_origin(hint) is typing.Literal:
        return [str(choice) for choice in typing.get_args(hint)]
    return [choice for part in typing.get_args(hint) for choice in choices_of(part)]


def misspellings(args_class: Any, flags: list[str], sweep_flags: list[str]) -> list[str]:
    hints = {
        f"--{each.name}".replace("_", "-"): each.type for each in dataclasses.fields(args_class)
    }
    hints |= {f"--no-{name[2:]}": hint for name, hint in hints.items() if hint is bool}
    found = []
    for word, following in itertools.pairwise([*flags, ""]):
        name, joined, value = word.partition("=")
        name = name.replace("_", "-")
        value = value if joined else following
        if not re.match(r"--\w", name):
            continue
        if name not in hints:
            right = nearest(name, [*hints, *sweep_flags])
            found.append(f"there is no flag {name}; the nearest is {right}")
        elif (choices := choices_of(hints[name])) and value not in (*choices, "None"):
            found.append(f"{name} cannot be {value!r}; the nearest is {nearest(value, choices)}")
    return found


def out_of_box(text: str) -> str:
    """tyro's message, on one line."""
    message = re.split("Argument helptext|For full helptext", text)[0]
    return " ".join(re.sub(r"-{3,}|[╭╮╰╯─│]", " ", message).split())


def verdict(module: Any, flags: list[str], suspected: list[str]) -> dict[str, Any]:
    """What is wrong with the flags, or else the settings that decide the run's result."""
    said = io.StringIO()
    try:
        with redirect_stdout(said), redirect_stderr(said):
            args = tyro.cli(module.Args, args=flags)
    except SystemExit as error:
        if isinstance(error.code, str):
            problem = error.code.removeprefix("error: ")
        elif isinstance(error.__context__, ValueError):  # from the script's check_args
            problem = str(error.__context__)
        else:
            problem = out_of_box(said.getvalue())
        return {"problems": suspected or [problem]}
    free = getattr(module, "FREE_FLAGS", "run_dir")
    settings = {
        name: value
        for name, value in vars(args).items()
        if name in OF_THE_SCORE or not re.fullmatch(free, name)
    }
    return {"problems": [], "settings": json.loads(json.dumps(settings, default=str))}


def verdicts(
    script: Path, commands: list[list[str]], sweep_flags: list[str]
) -> list[dict[str, Any]]:
    spec: Any = importlib.util.spec_from_file_location("swept_script", script)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with redirect_stdout(sys.stderr):
        spec.loader.exec_module(module)
    found = []
    confirmed: set[str] = set()  # tyro is slow to refuse, so it is asked once for each mistake
    for flags in commands:
        suspected = misspellings(module.Args, flags, sweep_flags)
        if suspected and confirmed.issuperset(suspected):
            found.append({"problems": suspected})
        else:
            found.append(verdict(module, flags, suspected))
            confirmed.update(found[-1]["problems"])
    return found


def ask_script(
    script: Path, commands: list[list[str]], sweep_flags: list[str]
) -> list[dict[str, Any]]:
    """The verdicts, from another process. Checking a task's name needs no renderer."""
    checked = subprocess.run(
        [sys.executable, "-P", __file__, script],  # -P: our modules must not hide the script's
        input=json.dumps([commands, sweep_flags]),
        capture_output=True,
        text=True,
        env=os.environ | {"MUJOCO_GL": "disable"},
    )
    if checked.returncode:
        sys.exit(f"{checked.stderr}error: no run was started, because {script} fails as above")
    return json.loads(checked.stdout.splitlines()[-1])


def check(jobs: "list[Job]", sweep_flags: list[str]) -> dict[Path, dict[str, Any]]:
    """Stops at any mistake, naming each once. Returns the settings of each folder of seeds."""
    script = jobs[0].script
    if not re.search(rb"(?m)^class Args\b", script.read_bytes()):
        return {}
    commands = {job.folder.parent: job.flags for job in jobs}  # one for all their seeds
    found = ask_script(script, list(commands.values()), sweep_flags)
    if problems := dict.fromkeys(problem for each in found for problem in each["problems"]):
        sys.exit("\n  ".join(["error: no run was started, because", *problems]))
    names = {each["settings"].get("exp_name") for each in found}
    if len({job.variant for job in jobs}) > 1 and len(names) == 1:
        print("warning: the report cannot tell variants of one --exp-name apart", file=sys.stderr)
    return {folder: each["settings"] for folder, each in zip(commands, found, strict=True)}


if __name__ == "__main__":
    sys.path.insert(0, str(Path(sys.argv[1]).resolve().parent))  # as when the script is run
    print(json.dumps(verdicts(Path(sys.argv[1]), *json.load(sys.stdin))))
