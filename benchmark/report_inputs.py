"""Reads run folders, published score files and the papers' tables into Methods, for report.py."""

import difflib
import json
import math
import os
import re
import sys
import unicodedata
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean
from typing import Any

from ale_py.roms import get_all_rom_ids
from report_score_files import SUFFIXES, SUMMARY, WANTED, read_file
from tqdm import tqdm

PUBLISHED = json.loads((Path(__file__).parent / "published.json").read_text())
SETS = PUBLISHED["sets"]
RANDOM_AND_HUMAN = PUBLISHED["random_and_human"]
WHOLE_RUN = 100_000  # steps, in both benchmarks
# Runs that differ only in these are pooled: the scripts' FREE_FLAGS, the seed and the game.
POOLED = (
    r"run_dir|cuda|cudagraphs|compile|torch_deterministic|checkpoint_every|eval_\w+|recompute"
    r"|capture_video|dormant_threshold|save_replay|collect_steps|track|wandb_\w+|seed|env_id"
)
# What the oldest runs had, before these were flags.
UNRECORDED = {"sticky_actions": False, "standardize": False, "pretrained_key": None}
PER_TASK = ("action_repeat", "learning_rate")  # DMControl sets these for each task
PROTOCOL = {"sticky_actions": 0.0, "frame_skip": 4, "action_set": "minimal", "max_frames": 108_000}
DOMAINS = (  # of DMControl
    "acrobot|ball_in_cup|cartpole|cheetah|dog|finger|fish|hopper|humanoid|lqr|manipulator|pendulum"
    "|point_mass|quadruped|reacher|stacker|swimmer|walker"
)


@dataclass
class Method:
    name: str
    kind: str  # atari, dmc or probe
    scores: dict[str, list[float]] = field(default_factory=dict)  # by game, one for each run
    runs: dict[str, list[tuple[Path, dict]]] = field(default_factory=dict)  # results.json files
    table: dict[str, Any] | None = None  # the paper's, whose "runs" are one mean for each game
    printed: list[float] | None = None  # the paper's aggregates over the whole table
    label: str | None = None  # the user's name for it
    settings: dict[tuple, tuple[Any, Path]] = field(default_factory=dict)  # and who had each first
    steps: int = WHOLE_RUN  # that each run has taken
    steps_known: bool = True  # a file of scores may not say
    finished: bool = True

    @property
    def shown(self) -> str:
        return self.label or self.name

    @property
    def ranges(self) -> dict[str, list[float]]:
        """The 5th, 50th and 95th percentiles of each game's published runs, where known."""
        return self.published("ranges")

    def published(self, part: str) -> dict[str, Any]:
        """A part of the paper's table for this column, by game."""
        table = self.table or {}
        column = table.get(part, {}).get(self.name.rpartition(" (")[0], [])
        return dict(zip(table.get("games", []), column, strict=False))


def spelling(text: str) -> str:
    noise = r"^(ale|atari|dmc|dm_control)[\W_]|noframeskip|deterministic|-v\d$|[\W_]"
    return re.sub("^cup", "ballincup", re.sub(noise, "", text.lower()))


TASKS = PUBLISHED["tables"]["spr-4"]["games"]
ATARI = {rom.title().replace("_", "") for rom in get_all_rom_ids()} | RANDOM_AND_HUMAN.keys()
NAMES = {spelling(name): name for name in [*sorted(ATARI), *RANDOM_AND_HUMAN, *TASKS]}
NAMES["montezumasrevenge"] = "MontezumaRevenge"


def game_of(text: str) -> str:
    """A game's or a task's usual name, or else the text."""
    text = unicodedata.normalize("NFKC", text).strip()
    if spelling(text) in NAMES:
        return NAMES[spelling(text)]
    parts = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z\d]+", re.sub(r"-v\d$", "", text))
    words = re.sub(r"(?<!in_)(?<![a-z])cup_", "ball_in_cup_", "_".join(parts).lower())
    task = re.fullmatch(rf"(?:dm(?:c|_control)_\w*?)?({DOMAINS})_(\w+)", words)
    return f"{task[1]}-{task[2]}" if task else text.removesuffix("NoFrameskip-v4")


def is_task(name: str) -> bool:
    return bool(re.match(f"({DOMAINS})-", name))


def numbers(values: Any) -> list[float]:
    values = values if isinstance(values, list) else [values]
    if not values or not all(type(x) in (int, float) and math.isfinite(x) for x in values):
        raise ValueError(f"{values!r:.40} is not a list of finite numbers")
    return values


def read_scores(path: Path, contents: dict[str, Any]) -> Method:
    """A {game: [score per run]} file."""
    scores: dict[str, list[float]] = {}
    for text, values in contents.items():
        game = game_of(text)
        if game not in ATARI and not is_task(game) and re.search(SUMMARY, text):
            raise ValueError(f"{text!r} is a summary and not a game; leave it out")
        if game in scores:
            raise ValueError(f"it names {game} twice, the second time as {text!r}; name it once")
        try:
            scores[game] = numbers(values)
        except ValueError as error:
            raise ValueError(f"for {text!r}, {error}. {WANTED}") from None

    tasks = [name for name in scores if is_task(name)]
    games = sorted(ATARI & scores.keys())
    if tasks and games:
        raise ValueError(f"{tasks[0]} is a DMControl task and {games[0]} is not; split the file")
    if not tasks and not games:
        some = list(scores)[:3]
        raise ValueError(f"it names no Atari game or DMControl task, but {some}. {WANTED}")
    return Method(
        path.name.removesuffix(".gz").rsplit(".", 1)[0], "dmc" if tasks else "atari", scores
    )


def set_budget(method: Method, budget: int | None, in_frames: bool) -> None:
    """An Atari step is four frames, and DMControl's papers call a control step a frame."""
    method.steps_known = budget is not None
    steps = (budget or WHOLE_RUN) // (4 if in_frames and method.kind == "atari" else 1)
    method.steps = WHOLE_RUN if 0.9 <= steps / WHOLE_RUN <= 1.1 else steps


def looks_normalised(method: Method) -> bool:
    """All scores are tiny, or most games' are far below those of random play."""
    largest = max(abs(x) for scores in method.scores.values() for x in scores)
    random = {game: RANDOM_AND_HUMAN.get(game, [0])[0] for game in method.scores}
    far_below = [mean(method.scores[game]) < x / 2 for game, x in random.items() if x > 10]
    tiny = 5 if len(method.scores) > 2 else 1.5
    return 0 < largest <= tiny or sum(far_below) > len(far_below) / 2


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
        return  # pretraining has no score
    kind = "probe" if "f1" in run else "dmc" if "action_repeat" in run["args"] else "atari"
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
        sys.exit(f"error: {both} on {game} with seed {run['seed']}; leave one out")
    method.runs.setdefault(game, []).append((path, run))
    method.scores.setdefault(game, []).append(mean(numbers(run.get("f1", run.get("returns")))))


def folders_under(root: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each folder once, through links, with the names of its files."""
    seen = set()
    for folder, folders, files in os.walk(root, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders.sort()
        yield Path(folder), sorted(files)


def find_files(root: Path) -> tuple[list[Path], list[Path]]:
    """A folder's results, or if it has no runs its score files; and its unfinished runs."""
    results, unfinished, scores = [], [], []
    for folder, names in folders_under(root):
        if "results.json" in names:
            results.append(folder / "results.json")
        elif "checkpoint.pt" in names or "log.txt" in names:
            unfinished.append(folder)
        for file in (folder / name for name in names if not name.startswith((".", "~"))):
            if file.name.lower().removesuffix(".gz").endswith(SUFFIXES):
                scores.append(file)
            elif file.is_symlink() and not file.exists():
                print(f"warning: {file} links to nothing, and is left out", file=sys.stderr)
    if not (unfinished or scores):
        sys.exit(f"error: there is no run or score file under {root}")
    if not unfinished and not any(
        file.is_file() and b'"format"' in file.read_bytes() for file in results
    ):
        return scores, []
    for file in (
        file for file in scores if file.parent == root and root / "results.json" not in results
    ):
        print(f"warning: {file} lies among runs, and is read only if named", file=sys.stderr)
    return results, unfinished


def read_paths(paths: list[Path]) -> tuple[list[Method], list[Path]]:
    """The methods under some paths, and the folders of unfinished runs."""
    files: dict[Path, Path] = {}
    unfinished: set[Path] = set()
    for path in (path.expanduser() for path in paths):
        found, started = find_files(path) if path.is_dir() else ([path], [])
        unfinished.update(started)
        files |= {file.resolve(): file for file in found}

    methods: dict[tuple, Method] = {}
    outside: list[tuple[Path, Method]] = []
    for file in tqdm(files.values(), "reading", unit="file", leave=False, delay=2):
        try:
            for name, (contents, budget, in_frames) in read_file(file, spelling).items():
                if "format" in contents:
                    add_run(methods, file, contents)
                else:
                    method = read_scores(file, contents)
                    method.name = name or method.name
                    set_budget(method, budget, in_frames)
                    outside.append((file, method))
        except KeyError as error:
            sys.exit(f"error: cannot read {file} as a run: it has no {error}")
        except (OSError, EOFError, ValueError, TypeError, zlib.error) as error:
            sys.exit(f"error: cannot read {file}: {error}")

    lengths = Counter((kind, name) for kind, name, _ in methods)
    for (kind, name, steps), method in methods.items():
        if lengths[kind, name] > 1 and steps != WHOLE_RUN:
            method.name = f"{name} ({steps:,} steps)"
    everything = [*methods.values(), *(method for _, method in outside)]
    uses = Counter((method.kind, method.name) for method in everything)
    for file, method in outside:
        if uses[method.kind, method.name] > 1:
            method.name = f"{method.name} ({file})"
    return everything, sorted(unfinished)


def keep_games(methods: list[Method], texts: list[str]) -> list[str]:
    """Drops all games but those named, singly or as one of the sweep's sets, and lists them."""
    known = {game for method in methods for game in method.scores} | ATARI | set(TASKS)
    games = []
    for word in filter(None, map(str.strip, ",".join(texts).split(","))):
        if word in SETS:
            games += PUBLISHED["tables"][SETS[word]]["games"]
        elif game_of(word) in known or is_task(game_of(word)):
            games.append(game_of(word))
        else:
            nearest = difflib.get_close_matches(word, [*known, *SETS], n=1, cutoff=0)[0]
            sys.exit(f"error: --games cannot be {word!r}; the nearest is {nearest}")
    for method in methods:
        method.scores = {game: x for game, x in method.scores.items() if game in games}
        method.runs = {game: x for game, x in method.runs.items() if game in games}
    return games


def labelled(methods: list[Method], texts: list[str]) -> list[Method]:
    """Applies each NAME=LABEL. Those methods come first, in that order."""
    order: dict[str, int] = {}
    for text in texts:
        fitting = [method.name for method in methods if text.startswith(f"{method.name}=")]
        if not fitting:
            names = ", ".join(repr(method.name) for method in methods)
            sys.exit(f"error: --labels takes NAME=LABEL, not {text!r}; the names are {names}")
        name = max(fitting, key=len)  # a grid's names have = in them
        order[name] = len(order)
        for method in methods:
            if method.name == name:
                method.label = text.removeprefix(f"{name}=")
    for (_, label), count in Counter((method.kind, method.shown) for method in methods).items():
        if count > 1 and texts:
            sys.exit(f"error: two methods would be {label!r}; change --labels")
    return sorted(methods, key=lambda method: order.get(method.name, len(order)))


def read_table(text: str) -> list[Method]:
    """All columns of a table such as spr-3, or one, such as spr-3:Barlow."""
    name, _, wanted = text.partition(":")
    if name not in PUBLISHED["tables"]:
        sys.exit(f"error: the published tables are {', '.join(PUBLISHED['tables'])}, not {name}")
    table = PUBLISHED["tables"][name]
    methods = [
        Method(
            f"{column} ({table.get('mark', 'paper')})",
            table["kind"],
            {game: [score] for game, score in zip(table["games"], scores, strict=True)},
            table=table,
            printed=table.get("printed", {}).get(column),
        )
        for column, scores in table["columns"].items()
        if wanted.lower() in ("", column.lower())
    ]
    return methods or sys.exit(f"error: {name} has the columns {', '.join(table['columns'])}")
