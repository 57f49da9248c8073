"""Turns run folders, and files of other people's scores, into a paper's tables and figures.

python benchmark/report.py runs/sweep --published spr-3:SPR spr-3:Barlow --figures figures
"""

import argparse
import itertools
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import fmean, median, stdev
from typing import Any

import numpy as np
from report_band import needs_band, print_on_track, under_way, without_final_scores
from report_canvas import Canvas
from report_figures import draw_correlation, draw_improvements, draw_scores
from report_formats import FORMATS, MARKDOWN, Markdown, Number, with_best
from report_inputs import (
    PROTOCOL,
    PUBLISHED,
    RANDOM_AND_HUMAN,
    WHOLE_RUN,
    Method,
    is_task,
    keep_games,
    labelled,
    looks_normalised,
    read_paths,
    read_table,
)
from report_statistics import (
    AGGREGATES,
    ATARI_100K,
    Estimate,
    above_human,
    estimate,
    improvement,
    normalised,
    summarise,
)
from report_trends import check_choices, draw_against, draw_all_curves, draw_iqm_by_step
from scipy import stats
from tqdm import tqdm

TITLES = {"atari": "Atari", "dmc": "DMControl", "probe": "Linear probe, weighted F1"}


def text(name: object) -> str:
    """A name that stays text in Markdown."""
    return MARKDOWN.text(name)


def cell(value: float, low: float = np.nan, high: float = np.nan) -> str:
    return MARKDOWN.number(Number(value, low, high))


def print_table(header: list[str], rows: Iterable[list[str]]) -> None:
    """Cells that are Markdown already."""
    MARKDOWN.lines(header, rows)


def print_notes(notes: Iterable[str]) -> None:
    """Notes that are Markdown already."""
    if lines := [f"- {note}" for note in dict.fromkeys(notes)]:
        print("\n".join(lines), end="\n\n")


def describe(method: Method, games: list[str], escape: Callable = text) -> Iterable[str]:
    """What a reader must know before comparing this method with the others."""
    name = escape(method.shown)
    counts = {game: len(x) for game, x in method.scores.items()}
    if counts and (missing := [game for game in games if game not in counts]):
        yield f"{name} has no {escape(', '.join(missing))}."
    if table := method.table:
        marked = name if method.label else f"Marked ({table.get('mark', 'paper')})"
        yield f"{marked}: {table['source']}. {table.get('note', '')}".strip()
        return
    most = max(counts.values())
    if fewer := [f"{game} has {n}" for game, n in sorted(counts.items()) if n < most]:
        yield f"{name} has uneven seeds: {most} a game, but {escape(', '.join(fewer))}."
    elif most == 1:
        yield f"{name}: one seed a game, so no intervals."
    else:
        yield f"{name}: {most} seeds a game."
    runs = [run for group in method.runs.values() for _, run in group]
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
        runs = [run for group in method.runs.values() for _, run in group]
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


def game_score(method: Method, game: str) -> Number:
    scores = method.scores.get(game, [np.nan])
    low, _, high = method.ranges.get(game, [np.nan] * 3)
    std = stdev(scores) if len(scores) > 1 else method.published("errors").get(game, np.nan)
    return Number(fmean(scores), low, high, std, digits=3 if method.kind == "probe" else 1)


def print_scores(methods: list[Method], out: Markdown = MARKDOWN) -> list[str]:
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

    notes = [note for method in methods for note in describe(method, games, escape=str)]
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


def mean_score(method: Method, games: list[str]) -> float:
    scores = (
        [method.scores[g] for g in games] if method.kind == "probe" else normalised(method, games)
    )
    return float(np.mean([np.mean(runs) for runs in scores]))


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
    methods: list[Method], games: list[str], out: Markdown = MARKDOWN, to: Canvas | None = None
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


def print_probe_baselines(probes: list[Method], out: Markdown = MARKDOWN) -> None:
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


def print_correlation(
    methods: list[Method], out: Markdown = MARKDOWN, to: Canvas | None = None
) -> None:
    """Appendix M. A probe goes with the agent of the same name: probe-X with rainbow-X."""
    own = [method for method in methods if method.finished and not method.table]
    agents = {m.name.removeprefix("rainbow-"): m for m in own if m.kind == "atari"}
    probes = {m.name.removeprefix("probe-"): m for m in own if m.kind == "probe"}
    pairs = [(probe, agents[name]) for name, probe in probes.items() if name in agents]
    games = [g for g in RANDOM_AND_HUMAN if all(g in m.scores for pair in pairs for m in pair)]
    if len(pairs) >= 3 and games:
        points = np.array([[mean_score(m, games) for m in pair] for pair in pairs])
        r = stats.pearsonr(*points.T)[0]
        note = f"Pearson correlation of mean F1 with mean human-normalised score: {cell(r)}"
        out.notes([f"{note} ({len(pairs)} encoders, on {', '.join(games)})."])
        if to:
            draw_correlation([probe for probe, _ in pairs], points, r, to)
    elif agents and probes:
        out.notes(
            ["No correlation: it needs three encoders with a probe and an agent on one game."]
        )


def print_rl(
    methods: list[Method], out: Markdown, to: Canvas | None, args: argparse.Namespace
) -> None:
    """The tables and figures of Atari runs, or of DMControl ones."""
    with_band = methods[0].kind == "atari" and wants_band(args)
    if with_band:
        print_on_track([method for method in methods if needs_band(method)], out)
    finished = [method for method in methods if method.finished]
    games = print_scores(finished, out) if finished else []
    if games:
        estimates = print_aggregates(finished, games, out)
        print_improvements(finished, games, out, to)
    if to:
        draw_all_curves(methods, to, with_band, args.tags)
    if to and games:
        draw_scores(finished, games, estimates, to)
        draw_iqm_by_step(finished, games, to)
    if to and games and args.against:
        draw_against(finished, games, args.against, to)


def wants_band(args: argparse.Namespace) -> bool:
    return any(table.lower() in ("official", "official:spr") for table in args.published)


def gather(args: argparse.Namespace) -> tuple[list[Method], list[str]]:
    """The methods to report, and notes on what is doubtful or left out."""
    methods, unfinished = read_paths(args.paths)
    notes = []
    for folder in unfinished:
        if wants_band(args) and (method := under_way(folder)):
            methods.append(method)
        else:
            notes.append(f"{folder} is unfinished and left out.")
    for method in methods:
        if not method.runs and looks_normalised(method):
            notes.append(
                f"{method.name} looks normalised already, and the report wants raw scores."
            )
            print(f"warning: {notes[-1]}", file=sys.stderr)
    methods += [method for table in dict.fromkeys(args.published) for method in read_table(table)]
    methods = labelled(methods, args.labels)
    if len(comparable := without_final_scores(methods)) < len(methods):
        notes.append(f"The official final scores are left out: no run ends at {WHOLE_RUN:,} steps.")
        methods = comparable
    if args.games:
        games = keep_games(methods, args.games)
        kept = [m for m in methods if m.scores or (m.table and not m.table["games"])]
        notes += [f"{m.shown} has none of --games." for m in methods if m not in kept]
        methods = kept
        found = {game for method in methods if not method.table for game in method.scores}
        if found and (absent := [game for game in games if game not in found]):
            notes.append(f"Of --games, there is no run of {', '.join(absent)}.")
    return methods, notes


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    tables = ", ".join(PUBLISHED["tables"])
    add("paths", nargs="*", type=Path, metavar="PATH", help="runs, JSON or CSV scores, or folders")
    add("--published", nargs="+", default=[], metavar="TABLE[:COLUMN]", help=f"from {tables}")
    add("--figures", "--f", type=Path, metavar="DIR", help="draw the figures into this folder")
    add("--format", choices=FORMATS, default="markdown", help="of the tables (default: markdown)")
    add("--games", nargs="+", default=[], help="only these games, or sets such as atari100k")
    add("--labels", nargs="+", default=[], metavar="NAME=LABEL", help="rename, and put in order")
    add("--tags", nargs="+", default=[], help="also draw these logged tags, such as losses/ssl")
    add("--against", metavar="FLAG", help="also draw the IQM against this flag of a sweep's --grid")
    add("--size", nargs=2, type=float, metavar=("WIDTH", "HEIGHT"), help="of the figures, inches")
    args = parser.parse_args(argv)
    if (args.tags or args.against or args.size) and not args.figures:
        parser.error("--tags, --against and --size need --figures")
    if not all(1 <= inches <= 50 for inches in args.size or []):
        parser.error("--size takes a width and a height of 1 to 50 inches")
    everything, notes = gather(args)
    if not everything:
        parser.error("there is no finished run with a score to report")
    out = FORMATS[args.format]
    to = args.figures and Canvas(args.figures.expanduser(), args.size)
    try:
        if to:
            check_choices(everything, args.tags, args.against)
            to.folder.mkdir(parents=True, exist_ok=True)
        for kind, title in TITLES.items():
            if not (methods := [method for method in everything if method.kind == kind]):
                continue
            out.heading(title)
            if kind == "probe":
                print_scores(methods, out)
                print_probe_baselines(methods, out)
                print_correlation(everything, out, to)
            else:
                print_rl(methods, out, to, args)
    except OSError as error:
        sys.exit(f"error: cannot write to {error.filename or 'stdout'} ({error.strerror})")
    out.notes(notes)


if __name__ == "__main__":
    main()
