"""Turns a sweep's variants, grid, games and seeds into jobs.

Each axis is a dict from the name of a folder to the flags that go with it.
"""

import ast
import difflib
import itertools
import json
import re
import shlex
import sys
from pathlib import Path
from urllib.parse import quote

from sweeping.job import Job

ROOT = Path(__file__).parents[2]
PUBLISHED = json.loads((ROOT / "benchmark/published.json").read_bytes())
SETS = {name: PUBLISHED["tables"][table]["games"] for name, table in PUBLISHED["sets"].items()}
SET_BY_SWEEP = {"--seed", "--env-id", "--run-dir"}
MOST_SEEDS = 10_000
LARGEST_SEED = 2**31 - 1

Axis = dict[str, list[str]]


def words(texts: list[str]) -> list[str]:
    return [word.strip() for text in texts for word in text.split(",") if word.strip()]


def names_of(flags: list[str]) -> set[str]:
    """--ssl-weight, of --ssl_weight=1."""
    return {flag.split("=")[0].replace("_", "-") for flag in flags}


def find_script(given: Path) -> Path:
    """The file itself, or else the project's script of that name."""
    file = given.with_suffix(".py").name
    for path in given, ROOT / file, ROOT / "extras" / file:
        if path.is_file():
            return path
    sys.exit(f"error: there is no script {given}")


def fields_of(script: Path) -> dict[str, str]:
    """The type of each annotated name, and so of each flag, without the cost of an import."""
    nodes = ast.walk(ast.parse(script.read_bytes()))
    annotated = (node for node in nodes if isinstance(node, ast.AnnAssign))
    return {ast.unparse(node.target): ast.unparse(node.annotation) for node in annotated}


def seed_numbers(texts: list[str]) -> list[int]:
    """Of 3, 1-10 or 1,2,5."""
    found: set[int] = set()
    for word in words(texts):
        ends = re.fullmatch(r"(\d{1,99})(?:-(\d{1,99}))?", word)
        if not ends or not (numbers := range(int(ends[1]), int(ends[2] or ends[1]) + 1)):
            sys.exit(f"error: --seeds takes numbers and rising ranges, such as 1-10; not {word!r}")
        if numbers[-1] > LARGEST_SEED or len(found) + len(numbers) > MOST_SEEDS:
            sys.exit(f"error: --seeds takes at most {MOST_SEEDS:,} seeds, up to {LARGEST_SEED}")
        found.update(numbers)
    if not found:
        sys.exit("error: --seeds names no seed")
    return sorted(found)


def variant_axis(texts: list[str], fields: dict[str, str], extra: list[str]) -> Axis:
    option = "--ssl" if "ssl" in fields else "--encoder"
    axis: Axis = {} if texts else {"default": []}
    for text in texts:
        name, has_flags, flags = text.partition("=")
        if has_flags:
            variants = {name: [*shlex.split(flags), "--exp-name", name]}
        else:
            variants = {word: [option, word] for word in words([text])}
        for name, own in variants.items():
            if not has_flags and option in names_of(extra):
                print(f"warning: the variant {name} overrides {option}", file=sys.stderr)
            if not re.fullmatch(r"\w[\w .+-]*", name) or axis.setdefault(name, own) != own:
                sys.exit(f"error: give {text!r} a plain name of its own, as in 'name=--flag value'")
    return axis


def game_axis(texts: list[str], fields: dict[str, str]) -> Axis:
    games = []
    for word in words(texts):
        if word not in SETS and (near := difflib.get_close_matches(word.lower(), SETS, cutoff=0.8)):
            sys.exit(f"error: there is no set of games {word!r}; the nearest is {near[0]}")
        games += SETS.get(word, [word])
    if not games:
        return {"default": []}
    if "games" in fields:  # pretraining reads all its games in one run
        return {re.sub(r"\W", "-", "-".join(texts))[:100]: ["--games", *games]}
    noise = r"^ale/|^dm_control/|noframeskip|deterministic|-v\d$|[\W_]"
    return {re.sub(noise, "", game.lower()): ["--env-id", game] for game in games}


def grid_values(name: str, values: list[str], fields: dict[str, str]) -> dict[str, str]:
    """The flag for each value: {"tau=1": "--tau=1"}, or {"augment=false": "--no-augment"}."""
    if fields.get(name.replace("-", "_")) != "bool":
        return {f"{name}={value}": f"--{name}={value}" for value in values}
    switches = {"true": f"--{name}", "false": f"--no-{name}"}
    values = [value.lower() for value in values]
    if not set(values) <= switches.keys():
        sys.exit(f"error: in --grid, {name} may be True or False")
    return {f"{name}={value}": switches[value] for value in values}


def grid_axis(texts: list[str], fields: dict[str, str], other_flags: list[str]) -> Axis:
    """Every combination: {"jumps=0,tau=1": ["--jumps=0", "--tau=1"], ...}."""
    taken = names_of(other_flags) | SET_BY_SWEEP | {"--exp-name"}
    choices = []
    for text in texts:
        name, _, values = text.partition("=")
        name = name.strip(" -").replace("_", "-")
        if not re.fullmatch(r"\w[\w-]*", name) or not words([values]):
            sys.exit(f"error: --grid takes FLAG=VALUE,VALUE, such as tau=0.1,1; not {text!r}")
        if f"--{name}" in taken:
            sys.exit(f"error: --grid cannot vary --{name}, which the sweep or another flag sets")
        taken.add(f"--{name}")
        choices.append(grid_values(name, words([values]), fields).items())
    points = map(dict, itertools.product(*choices))
    return {",".join(point): list(point.values()) for point in points}


def plan(
    script: Path,
    extra: list[str],
    out: Path,
    *,
    variants: list[str],
    grid: list[str],
    games: list[str],
    seeds: list[str],
) -> list[Job]:
    """Each job has the extra flags, and the folder {out}/{script}/{variant}/{game}/seed{seed}."""
    if clash := SET_BY_SWEEP & names_of(extra):
        sys.exit(f"error: the sweep sets {min(clash)} itself; use --seeds, --games and --out")
    fields = fields_of(script)
    by_variant = variant_axis(variants, fields, extra)
    by_setting = grid_axis(grid, fields, [*extra, *itertools.chain(*by_variant.values())])
    by_game = game_axis(games, fields)

    jobs = []
    runs = itertools.product(seed_numbers(seeds), by_variant, by_setting, by_game)
    for seed, variant, setting, game in runs:
        flags = [*extra, *by_variant[variant], *by_setting[setting], *by_game[game]]
        flags += ["--seed", str(seed)]
        name = f"{variant},{quote(setting, safe='=,+')}" if setting else variant
        folder = out / script.stem / name / game / f"seed{seed}"
        jobs.append(Job(script, flags, folder, variant=variant, setting=setting))
    return jobs
