"""Tries a sweep's commands on the script's own Args, in a process of its own, for sweep.py.

It takes the script's path, reads a JSON list of flag lists, and prints a verdict for each.
"""

import dataclasses
import difflib
import importlib.util
import io
import itertools
import json
import re
import sys
import typing
from collections.abc import Iterable
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import tyro

SWEEP_FLAGS = (
    "--variants",
    "--games",
    "--seeds",
    "--out",
    "--jobs",
    "--slurm",
    "--dry-run",
    "--grid",
)


def nearest(word: str, right: Iterable[str]) -> str:
    return difflib.get_close_matches(word.lower(), right, n=1, cutoff=0)[0]


def choices_of(hint: Any) -> list[str]:
    """What a Literal, or an optional one, allows."""
    if typing.get_origin(hint) is typing.Literal:
        return [str(choice) for choice in typing.get_args(hint)]
    return [choice for part in typing.get_args(hint) for choice in choices_of(part)]


def misspellings(args_class: Any, flags: list[str]) -> list[str]:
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
            right = nearest(name, [*hints, *SWEEP_FLAGS])
            found.append(f"there is no flag {name}; the nearest is {right}")
        elif (choices := choices_of(hints[name])) and value not in (*choices, "None"):
            found.append(f"{name} cannot be {value!r}; the nearest is {nearest(value, choices)}")
    return found


def verdict(args_class: Any, flags: list[str]) -> dict[str, Any]:
    """The name that the run would have, or what is wrong with its flags."""
    said = io.StringIO()
    try:
        with redirect_stdout(said), redirect_stderr(said):
            args = tyro.cli(args_class, args=flags)
    except SystemExit as error:
        if isinstance(error.code, str):
            problem = error.code.removeprefix("error: ")
        elif isinstance(error.__context__, ValueError):  # from the script's check_args
            problem = str(error.__context__)
        else:  # tyro's own message, without its box
            message = re.split("Argument helptext|For full helptext", said.getvalue())[0]
            problem = " ".join(re.sub(r"-{3,}|[╭╮╰╯─│]", " ", message).split())
        return {"problems": misspellings(args_class, flags) or [problem]}
    return {"problems": [], "exp_name": getattr(args, "exp_name", None)}


def verdicts(script: Path, commands: list[list[str]]) -> list[dict[str, Any]]:
    spec: Any = importlib.util.spec_from_file_location("swept_script", script)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with redirect_stdout(sys.stderr):
        spec.loader.exec_module(module)
    found = []
    confirmed: set[str] = set()  # tyro is slow to refuse, so it is asked once for each mistake
    for flags in commands:
        suspected = misspellings(module.Args, flags)
        if suspected and confirmed.issuperset(suspected):
            found.append({"problems": suspected})
        else:
            found.append(verdict(module.Args, flags))
            confirmed.update(found[-1]["problems"])
    return found


if __name__ == "__main__":
    sys.path.insert(0, str(Path(sys.argv[1]).resolve().parent))  # as when the script is run
    print(json.dumps(verdicts(Path(sys.argv[1]), json.load(sys.stdin))))
