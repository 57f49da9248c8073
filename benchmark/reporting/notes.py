"""The notes under the report's table of scores. Each fact is given once."""

import sys
from collections.abc import Iterator
from typing import Any

from reporting.methods import Method
from reporting.runs import PROTOCOL
from reporting.statistics import FEWEST_RUNS, can_normalise, has_interval, raw


def on_scores(methods: list[Method], games: list[str], common: list[str]) -> list[str]:
    """`games` are those in the table, and `common` those that every method has."""
    kind = methods[0].kind
    aggregated = [game for game in common if kind == "probe" or can_normalise(game, kind)]
    names_by_fact: dict[str, list[str]] = {}
    for method in methods:
        for fact in facts(method, games, aggregated or common):
            names_by_fact.setdefault(fact, []).append(method.shown)
    notes = [f"{', '.join(names)}: {fact}." for fact, names in names_by_fact.items()]
    notes += unlike(methods)
    if unknown := [game for game in games if kind != "probe" and not can_normalise(game, kind)]:
        notes.append(
            f"{', '.join(unknown)}: cannot be normalised, and so is not in the aggregates."
        )
    if not common:
        notes.append("These methods have no game in common.")
    return notes


def facts(method: Method, games: list[str], compared: list[str]) -> Iterator[str]:
    """Its source or its seeds, the games that it lacks, and how it departs from the papers."""
    counts = {game: len(x) for game, x in method.scores.items()}
    if counts and (missing := [game for game in games if game not in counts]):
        yield f"no {', '.join(missing)}"
    if table := method.table:
        yield f"{table['source']}. {table.get('note', '')}".strip(". ")
        return
    most = max(counts.values())
    if fewer := [f"{game} has {n}" for game, n in sorted(counts.items()) if n < most]:
        yield f"uneven seeds, {most} a game, but {', '.join(fewer)}"
    else:
        yield f"{most} seeds a game" if most > 1 else "one seed a game"
    if compared and method.kind != "probe" and not has_interval(raw(method, compared)):
        need = f"{FEWEST_RUNS} runs in all, and two of each game"
        yield f"no intervals. They need {need}, or else they come out far too narrow"
    if method.unranked:
        yield "not ranked, since the file gives no budget. A CSV gives it in a column called steps"
    runs = method.all_runs
    for key in "total_timesteps", "train_size":
        if runs and (size := runs[0]["args"].get(key, 100_000)) != 100_000:
            yield f"--{key.replace('_', '-')} {size}, where the papers have 100000"
    if capped := sum(run.get("capped_episodes", 0) for run in runs):
        yield f"{capped} evaluation episodes cut off at the frame cap"


def unlike(methods: list[Method]) -> list[str]:
    """Warns of what makes these methods' scores unfit to be ranked."""
    conditions: dict[str, dict[str, list[str]]] = {}  # the methods that state each value of each
    for method in methods:
        stated: dict[str, Any] = {"budget": f"{method.steps:,} steps"} if method.steps_known else {}
        runs = method.all_runs
        if method.kind == "atari" and (runs or method.table):
            stated |= PROTOCOL | (runs[0].get("protocol", {}) if runs else {})
        if method.kind == "probe" and (runs or method.table):
            stated["standardisation"] = method.standardized
        if runs and "returns" in runs[0]:
            stated["episodes"] = len(runs[0]["returns"])
        for name, value in stated.items():
            conditions.setdefault(name, {}).setdefault(str(value), []).append(method.shown)
    notes = []
    for name, values in conditions.items():
        each = "; ".join(f"{', '.join(names)}: {value}" for value, names in values.items())
        if len(values) > 1 and name == "episodes":
            notes.append(f"The numbers of evaluation episodes differ ({each}).")
        elif len(values) > 1:
            what = "budget" if name == "budget" else f"protocol's {name}"
            notes.append(f"These scores are not comparable, as the {what} differs ({each}).")
            print(f"warning: {notes[-1]}", file=sys.stderr)
    return notes
