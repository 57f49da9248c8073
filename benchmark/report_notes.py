"""What a reader must know before comparing methods: gaps, budgets, protocols and odd runs."""

import sys
from collections.abc import Iterable
from statistics import median
from typing import Any

from report_games import WHOLE_RUN
from report_methods import Method
from report_runs import PROTOCOL


def describe(method: Method, games: list[str]) -> Iterable[str]:
    """Its source or its seeds, the games that it lacks, and how it departs from the papers."""
    name = method.shown
    counts = {game: len(x) for game, x in method.scores.items()}
    if counts and (missing := [game for game in games if game not in counts]):
        yield f"{name} has no {', '.join(missing)}."
    if table := method.table:
        marked = name if method.label else f"Marked ({table.get('mark', 'paper')})"
        yield f"{marked}: {table['source']}. {table.get('note', '')}".strip()
        return
    most = max(counts.values())
    if fewer := [f"{game} has {n}" for game, n in sorted(counts.items()) if n < most]:
        yield f"{name} has uneven seeds: {most} a game, but {', '.join(fewer)}."
    elif most == 1:
        yield f"{name}: one seed a game, so no intervals."
    else:
        yield f"{name}: {most} seeds a game."
    runs = method.all_runs
    for key in "total_timesteps", "train_size":
        if runs and (size := runs[0]["args"].get(key, 100_000)) != 100_000:
            yield f"{name} has --{key.replace('_', '-')} {size}; the papers have 100000."
    if capped := sum(run.get("capped_episodes", 0) for run in runs):
        yield f"{name} had {capped} evaluation games cut off at the frame cap."


def unlike(methods: list[Method]) -> list[str]:
    """Warns of what makes these methods' scores unfit to be ranked."""
    conditions: dict[str, dict[str, str]] = {}  # each one's value for each method that states it
    for method in methods:
        stated: dict[str, Any] = {"budget": f"{method.steps:,} steps"} if method.steps_known else {}
        runs = method.all_runs
        if method.kind == "atari" and (runs or method.table):
            stated |= PROTOCOL | (runs[0].get("protocol", {}) if runs else {})
        for name, value in stated.items():
            conditions.setdefault(name, {})[method.shown] = str(value)
    notes = []
    for name, values in conditions.items():
        if len(set(values.values())) > 1:
            each = "; ".join(f"{method}: {value}" for method, value in values.items())
            what = "budget" if name == "budget" else f"protocol's {name}"
            notes.append(f"These scores are not comparable, as the {what} differs ({each}).")
            print(f"warning: {notes[-1]}", file=sys.stderr)
    return notes


def unusual_runs(method: Method, official: Method) -> str:
    """One in ten of the official agent's own runs falls outside these bounds."""
    if method.steps != WHOLE_RUN:
        return f"{method.shown} is not judged by the official final scores."
    within = []
    outside: dict[str, list[str]] = {"below": [], "above": []}
    for game, (low, _, high) in official.ranges.items():
        if scores := method.scores.get(game):
            within += [low <= score <= high for score in scores]
            if not low <= median(scores) <= high:
                outside["below" if median(scores) < low else "above"].append(game)
    note = f"{method.shown} has {sum(within)} of {len(within)} runs"
    note += f" in the middle 90% of {official.shown}"
    for side, games in outside.items():
        if games:
            note += f"; its median is {side} that in {', '.join(games)}"
    return f"{note}."
