"""The report's tables of scores, aggregates and comparisons, and the notes under them."""

import itertools
import sys
from collections.abc import Iterable
from statistics import fmean, median, stdev
from typing import Any

import numpy as np
from scipy import stats
from tqdm import tqdm

from reporting.canvas import Canvas
from reporting.figures import draw_correlation, draw_improvements
from reporting.formats import Markdown, Number, with_best
from reporting.games import RANDOM_AND_HUMAN, WHOLE_RUN, is_task
from reporting.methods import Method
from reporting.runs import PROTOCOL
from reporting.statistics import (
    AGGREGATES,
    ATARI_100K,
    Estimate,
    above_human,
    estimate,
    improvement,
    normalised,
    summarise,
)


def game_score(method: Method, game: str) -> Number:
    scores = method.scores.get(game, [np.nan])
    low, _, high = method.ranges.get(game, [np.nan] * 3)
    std = stdev(scores) if len(scores) > 1 else method.published("errors").get(game, np.nan)
    return Number(fmean(scores), low, high, std, digits=3 if method.kind == "probe" else 1)


def mean_score(method: Method, games: list[str]) -> float:
    if method.kind == "probe":
        return fmean(fmean(method.scores[game]) for game in games)
    return fmean(runs.mean() for runs in normalised(method, games))


def print_scores(methods: list[Method], out: Markdown) -> list[str]:
    """The table of mean scores. Returns the games that every method has."""
    listed = [method for method in methods if method.scores]  # some tables have only aggregates
    own = [method for method in listed if not method.table]
    games = sorted({game for method in own or listed for game in method.scores}) or ATARI_100K
    common = [game for game in games if all(game in method.scores for method in listed)]
    rows = [(game, with_best([game_score(method, game) for method in listed])) for game in games]
    if methods[0].kind == "probe" and len(common) > 1:
        means = [Number(mean_score(method, common)) for method in listed]
        rows.append((f"Mean of {len(common)}", with_best(means)))
    if listed:
        caption = "Each game's mean score, with its standard deviation over seeds"
        header = ["Game", *(method.shown for method in listed)]
        out.table(f"{methods[0].kind}-scores", caption, header, rows)

    notes = [note for method in methods for note in describe(method, games)]
    notes += [unusual_runs(x, y) for x, y in itertools.product(own, listed) if y.ranges]
    notes += unlike(methods)
    if methods[0].kind == "atari" and (unknown := sorted(set(common) - set(RANDOM_AND_HUMAN))):
        notes.append(f"No human score is listed for {', '.join(unknown)}.")
        common = [game for game in common if game not in unknown]
    if methods[0].kind == "dmc" and (unknown := [x for x in common if not is_task(x)]):
        notes.append(f"{', '.join(unknown)}: not of the control suite, and so not aggregated.")
        common = [game for game in common if game not in unknown]
    if not common:
        notes.append("No game can be aggregated for all these methods.")
    out.notes(notes)
    return common


def print_aggregates(methods: list[Method], games: list[str], out: Markdown) -> list[Estimate]:
    progress = tqdm(methods, "bootstrapping", unit="method", leave=False, delay=2)
    estimates = [summarise(method, games) for method in progress]
    columns = {}
    for k, name in enumerate(AGGREGATES):
        numbers = [Number(value[k], low[k], high[k]) for value, low, high in estimates]
        columns[name] = with_best(numbers, lowest=name == "Optimality gap")
    scores = "Returns out of 1,000"
    if methods[0].kind == "atari":
        scores = "Human-normalised scores"
        counts = [Number(above_human(method, games), digits=0) for method in methods]
        columns["Above human"] = with_best(counts)
    rows = [(x.shown, [column[i] for column in columns.values()]) for i, x in enumerate(methods)]
    noun = "game" if methods[0].kind == "atari" else "task"
    common = f"the {len(games)} {noun}s" if len(games) > 1 else f"the one {noun}"
    caption = f"{scores} on {common} that all methods have, with 95% confidence intervals"
    out.table(f"{methods[0].kind}-aggregates", caption, ["Method", *columns], rows)
    return estimates


def print_improvements(
    methods: list[Method], games: list[str], out: Markdown, to: Canvas | None
) -> None:
    own = [method for method in methods if not method.table]
    pairs = list(itertools.combinations(own, 2))  # those with the first method come first
    chances = []
    rows = []
    for x, y in tqdm(pairs, "comparing", unit="pair", leave=False, delay=2):
        chances.append(estimate(improvement, normalised(x, games) + normalised(y, games)))
        value, low, high = map(float, chances[-1])
        rows.append((f"{x.shown} over {y.shown}", [Number(value, low, high)]))
    if rows:
        caption = "The chance that one method's run beats another's on a random game"
        header = ["Runs of", "Probability of improvement"]
        out.table(f"{own[0].kind}-improvement", caption, header, rows)
        if to:
            draw_improvements(own, chances[: len(own) - 1], to)


def print_probe_baselines(probes: list[Method], out: Markdown) -> None:
    rows = []
    for method in probes:
        for game, runs in sorted(method.runs.items()):
            means = [fmean(run[key] for _, run in runs) for key in ("f1_majority", "f1_random")]
            rows.append((f"{method.shown} on {game}", [Number(mean) for mean in means]))
    if rows:
        caption = "The F1 of guesses that use no encoder"
        out.table(
            "probe-baselines", caption, ["Beside", "Majority class", "Random classifier"], rows
        )


def print_correlation(methods: list[Method], out: Markdown, to: Canvas | None) -> None:
    """Appendix M. A probe goes with the agent of the same name: probe-X with rainbow-X."""
    own = [method for method in methods if method.finished and not method.table]
    agents = {m.name.removeprefix("rainbow-"): m for m in own if m.kind == "atari"}
    all_probes = [m for m in own if m.kind == "probe"]
    one_kind = [m for m in all_probes if m.standardized] or all_probes
    probes = {m.name.removeprefix("probe-").removesuffix("-standardized"): m for m in one_kind}
    pairs = [(probe, agents[name]) for name, probe in probes.items() if name in agents]
    games = [g for g in RANDOM_AND_HUMAN if all(g in m.scores for pair in pairs for m in pair)]
    if len(pairs) >= 3 and games:
        points = np.array([[mean_score(m, games) for m in pair] for pair in pairs])
        r = stats.pearsonr(*points.T)[0]
        shown = Number(r).part("value") or "-"
        note = f"Pearson correlation of mean F1 with mean human-normalised score: {shown}"
        note += f" ({len(pairs)} encoders, on {', '.join(games)})."
        if one_kind != all_probes:
            note += " It leaves out the probes that do not standardise."
        out.notes([note])
        if to:
            draw_correlation([probe for probe, _ in pairs], points, r, to)
    elif agents and probes:
        out.notes(
            ["No correlation: it needs three encoders with a probe and an agent on one game."]
        )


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
        yield f"{name} had {capped} evaluation episodes cut off at the frame cap."


def unlike(methods: list[Method]) -> list[str]:
    """Warns of what makes these methods' scores unfit to be ranked."""
    conditions: dict[str, dict[str, str]] = {}  # each one's value for each method that states it
    for method in methods:
        stated: dict[str, Any] = {"budget": f"{method.steps:,} steps"} if method.steps_known else {}
        runs = method.all_runs
        if method.kind == "atari" and (runs or method.table):
            stated |= PROTOCOL | (runs[0].get("protocol", {}) if runs else {})
        if method.kind == "probe" and (runs or method.table):
            stated["standardisation"] = method.standardized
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
