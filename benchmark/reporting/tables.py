"""The report's tables of scores, aggregates and comparisons."""

import itertools
from collections import Counter
from statistics import fmean, median, stdev

import numpy as np
from scipy import stats
from tqdm import tqdm

from reporting.band import SIDES, Band
from reporting.canvas import Canvas
from reporting.figures import draw_correlation, draw_improvements
from reporting.formats import Markdown, Number, with_best
from reporting.games import RANDOM_AND_HUMAN, WHOLE_RUN
from reporting.methods import Method
from reporting.notes import on_scores
from reporting.statistics import (
    AGGREGATES,
    ATARI_100K,
    Estimate,
    above_human,
    estimate,
    improvement,
    normalised,
    raw,
    summarise,
)

ALL_PAIRS_UP_TO = 8  # methods. The pairs, and their time, grow with the square of that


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
    ranked = [not method.unranked for method in listed]
    rows = [(game, with_best([game_score(x, game) for x in listed], ranked)) for game in games]
    if methods[0].kind == "probe" and len(common) > 1:
        means = [Number(mean_score(method, common)) for method in listed]
        rows.append((f"Mean of {len(common)}", with_best(means, ranked)))
    if listed:
        caption = "Each game's mean score, with its standard deviation over seeds"
        header = ["Game", *(method.shown for method in listed)]
        out.table(f"{methods[0].kind}-scores", caption, header, rows)

    out.notes(on_scores(methods, games, common))
    return common


def print_official_spread(methods: list[Method], out: Markdown) -> None:
    """Judges whole runs by the official runs of their own agent, or else of those asked for."""
    officials = [method for method in methods if method.ranges]
    rows = []
    notes = []
    for method in (x for x in methods if not x.table and x.steps == WHOLE_RUN and not x.unranked):
        if any(run["args"].get("sticky_actions") for run in method.all_runs):
            continue  # the official runs have none
        is_bbf = "bbf" in method.name.lower() or any(
            run["args"].get("agent") == "bbf" for run in method.all_runs
        )
        alike = [x for x in officials if x.name.startswith("BBF") == is_bbf]
        for official in alike or officials:
            spreads = {g: Band(*x) for g, x in official.ranges.items() if g in method.scores}
            sides = Counter(spreads[g].side(x) for g in spreads for x in method.scores[g])
            name = f"{method.shown} beside {official.shown}"
            if spreads:
                rows.append((name, [Number(sides[side], digits=0) for side in SIDES]))
            for side in "below", "above":
                if games := [
                    g for g in spreads if spreads[g].side(median(method.scores[g])) == side
                ]:
                    notes.append(f"{name}: its median is {side} them in {', '.join(games)}.")
    if rows:
        caption = "How many runs are inside the middle 90% of the official runs of their game"
        out.table("atari-official", caption, ["Runs of", *map(str.title, SIDES)], rows)
        out.notes(notes)


def print_aggregates(methods: list[Method], games: list[str], out: Markdown) -> list[Estimate]:
    progress = tqdm(methods, "bootstrapping", unit="method", leave=False, delay=2)
    estimates = [summarise(method, games) for method in progress]
    ranked = [not method.unranked for method in methods]
    columns = {}
    for k, name in enumerate(AGGREGATES):
        numbers = [Number(value[k], low[k], high[k]) for value, low, high in estimates]
        columns[name] = with_best(numbers, ranked, lowest=name == "Optimality gap")
    scores = "Returns out of 1,000"
    if methods[0].kind == "atari":
        scores = "Human-normalised scores"
        counts = [Number(above_human(method, games), digits=0) for method in methods]
        columns["Above human"] = with_best(counts, ranked)
    rows = [(x.shown, [column[i] for column in columns.values()]) for i, x in enumerate(methods)]
    noun = "game" if methods[0].kind == "atari" else "task"
    common = f"the {len(games)} {noun}s" if len(games) > 1 else f"the one {noun}"
    caption = f"{scores} on {common} that all methods have"
    if any(np.isfinite(each.low).any() for each in estimates):
        caption += ", with 95% confidence intervals"
    out.table(f"{methods[0].kind}-aggregates", caption, ["Method", *columns], rows)
    return estimates


def print_improvements(
    methods: list[Method], games: list[str], out: Markdown, to: Canvas | None
) -> None:
    own = [method for method in methods if not method.table]
    pairs = list(itertools.combinations(own, 2))  # those with the first method come first
    if len(own) > ALL_PAIRS_UP_TO:
        pairs = pairs[: len(own) - 1]
    chances = []
    rows = []
    for x, y in tqdm(pairs, "comparing", unit="pair", leave=False, delay=2):
        chances.append(estimate(improvement, raw(x, games), raw(y, games)))
        value, low, high = map(float, chances[-1])
        rows.append((f"{x.shown} over {y.shown}", [Number(value, low, high)]))
    if rows:
        caption = "The chance that one method's run beats another's on a random game"
        header = ["Runs of", "Probability of improvement"]
        out.table(f"{own[0].kind}-improvement", caption, header, rows)
        if len(own) > ALL_PAIRS_UP_TO:
            out.notes(["Only the first method is compared with the others; --labels chooses it."])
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
