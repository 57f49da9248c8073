"""A Method is one column of a report. These make the papers' own, and choose and name the rest."""

import difflib
import math
import sys
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from reporting.games import ATARI, PUBLISHED, SETS, TASKS, WHOLE_RUN, game_of, is_task


@dataclass
class Method:
    name: str
    kind: str  # atari, dmc, probe or pretraining
    scores: dict[str, list[float]] = field(default_factory=dict)  # by game, one for each run
    runs: dict[str, list[tuple[Path, dict]]] = field(default_factory=dict)  # results.json files
    table: dict[str, Any] | None = None  # the paper's, whose "runs" are one mean for each game
    printed: list[float] | None = None  # the paper's aggregates over the whole table
    label: str | None = None  # the user's name for it
    settings: dict[tuple, tuple[Any, Path]] = field(default_factory=dict)  # and who had each first
    steps: int = WHOLE_RUN  # that each run has taken
    steps_known: bool = True  # a file of scores may not say
    unranked: bool = False  # its budget is unknown, and another method's is known
    unplayed: list[str] = field(default_factory=list)  # games that its file lists with no score
    unfinished_seed: int | None = None  # set if it stands for one run that is under way

    @property
    def finished(self) -> bool:
        return self.unfinished_seed is None

    @property
    def shown(self) -> str:
        name = self.label or self.name
        if self.unranked:
            name += " (budget unknown)"
        return name if self.finished else f"{name}, seed {self.unfinished_seed}, unfinished"

    @property
    def all_runs(self) -> list[dict]:
        return [run for group in self.runs.values() for _, run in group]

    @property
    def standardized(self) -> bool:
        """Whether it is a probe that standardises its features. The paper's probes do not."""
        return any(run["args"].get("standardize") for run in self.all_runs)

    @property
    def ranges(self) -> dict[str, list[float]]:
        """The 5th, 50th and 95th percentiles of each game's published runs, where known."""
        return self.published("ranges")

    def published(self, part: str) -> dict[str, Any]:
        """A part of the paper's table for this column, by game."""
        table = self.table or {}
        column = table.get(part, {}).get(self.name.rpartition(" (")[0], [])
        return dict(zip(table.get("games", []), column, strict=False))


def numbers(values: Any) -> list[float]:
    values = values if isinstance(values, list) else [values]
    if not values or not all(type(x) in (int, float) and math.isfinite(x) for x in values):
        raise ValueError(f"{values!r:.40} is not a list of finite numbers")
    return values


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
    if not methods:
        sys.exit(f"error: {name} has the columns {', '.join(table['columns'])}")
    return methods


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
        if method.kind == "pretraining":  # it has many games, and no scores
            continue
        method.scores = {game: x for game, x in method.scores.items() if game in games}
        method.runs = {game: x for game, x in method.runs.items() if game in games}
    return games


def mark_unknown_budgets(methods: list[Method]) -> None:
    with_budgets = {method.kind for method in methods if method.steps_known}
    for method in methods:
        method.unranked = method.kind in with_budgets and not method.steps_known


def differing_in_case(methods: list[Method]) -> list[str]:
    """A note on each set of names such as SPR and spr, which may be one method."""
    spellings: dict[tuple, set[str]] = {}
    for method in methods:
        spellings.setdefault((method.kind, method.name.casefold()), set()).add(method.name)
    alike = [" and ".join(sorted(names)) for names in spellings.values() if len(names) > 1]
    return [f"{names} differ only in case, and count as separate methods." for names in alike]


def labelled(methods: list[Method], texts: list[str], notes: list[str] | None) -> list[Method]:
    """Applies each NAME=LABEL. Those methods come first, in that order.

    An unknown name is an error, or goes into `notes` if given, since its runs may not have begun.
    """
    order: dict[str, int] = {}
    for text in texts:
        fitting = [method.name for method in methods if text.startswith(f"{method.name}=")]
        if not fitting and notes is not None and "=" in text:
            notes.append(f"--labels {text} names no method that has a score yet.")
            continue
        if not fitting:
            names = ", ".join(repr(method.name) for method in methods)
            sys.exit(f"error: --labels takes NAME=LABEL, not {text!r}; the names are {names}")
        name = max(fitting, key=len)  # a grid's names have = in them
        order[name] = len(order)
        for method in methods:
            if method.name == name:
                method.label = text.removeprefix(f"{name}=")
    uses = Counter((method.kind, method.shown) for method in methods if method.finished)
    for (_, label), count in uses.items():
        if count > 1 and texts:
            sys.exit(f"error: two methods would be {label!r}; change --labels")
    return sorted(methods, key=lambda method: order.get(method.name, len(order)))
