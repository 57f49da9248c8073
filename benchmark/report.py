"""Turns run folders, and {game: [score per run]} JSON files, into a paper's tables and figures.

python benchmark/report.py runs/sweep --published spr-3:SPR spr-3:Barlow --figures figures
"""

import argparse
import itertools
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean

import numpy as np
from report_figures import draw_all
from report_inputs import PUBLISHED, RANDOM_AND_HUMAN, Method, read_paths, read_table
from report_statistics import AGGREGATES, estimate, improvement, normalised, summarise
from scipy import stats

TITLES = {"atari": "Atari", "dmc": "DMControl", "probe": "Linear probe, weighted F1"}


def text(name: object) -> str:
    """A name that stays text in Markdown."""
    return re.sub(r"([\\|*`<\[$]|\b_|_\b)", r"\\\1", " ".join(str(name).split()))


def cell(value: float, low: float = np.nan, high: float = np.nan) -> str:
    if np.isnan(value):
        return "-"
    return f"{value:.3f}" + ("" if np.isnan(low) else f" [{low:.3f}, {high:.3f}]")


def print_table(header: list[str], rows: Iterable[list[str]]) -> None:
    for row in header, ["---"] + ["---:"] * (len(header) - 1), *rows:
        print("| " + " | ".join(row) + " |")
    print()


def print_notes(notes: Iterable[str]) -> None:
    if lines := [f"- {note}" for note in dict.fromkeys(notes)]:
        print("\n".join(lines), end="\n\n")


def describe(method: Method, games: list[str]) -> Iterable[str]:
    """What a reader must know before comparing this method with the others."""
    name, counts = text(method.name), {game: len(x) for game, x in method.scores.items()}
    if missing := [game for game in games if game not in counts]:
        yield f"{name} has no {text(', '.join(missing))}."
    if method.table:
        yield f"Marked (paper): {method.table['source']}. {method.table.get('note', '')}".strip()
        return
    most = max(counts.values())
    if fewer := [f"{game} has {n}" for game, n in sorted(counts.items()) if n < most]:
        yield f"{name} has uneven seeds: {most} a game, but {text(', '.join(fewer))}."
    else:
        yield f"{name}: " + (
            "one seed a game, so no intervals." if most == 1 else f"{most} seeds a game."
        )
    runs = [run for group in method.runs.values() for _, run in group]
    for key in "total_timesteps", "train_size":
        if runs and (size := runs[0]["args"].get(key, 100_000)) != 100_000:
            yield f"{name} has --{key.replace('_', '-')} {size}; the papers have 100000."
    if capped := sum(run.get("capped_episodes", 0) for run in runs):
        yield f"{name} had {capped} evaluation games cut off at the frame cap."


def print_scores(methods: list[Method]) -> list[str]:
    """The table of mean scores. Returns the games that every method has."""
    own = [method for method in methods if not method.table] or methods
    games = sorted({game for method in own for game in method.scores})
    common = [game for game in games if all(game in method.scores for method in methods)]
    rows = [[text(g), *(cell(fmean(m.scores.get(g, [np.nan]))) for m in methods)] for g in games]
    if methods[0].kind == "probe" and len(common) > 1:
        rows.append([f"Mean of {len(common)}", *(cell(mean_score(m, common)) for m in methods)])
    print_table(["Game", *(text(method.name) for method in methods)], rows)
    notes = [note for method in methods for note in describe(method, games)]
    if methods[0].kind == "atari" and (unknown := sorted(set(common) - set(RANDOM_AND_HUMAN))):
        notes.append(f"No human score is listed for {text(', '.join(unknown))}.")
        common = [game for game in common if game not in unknown]
    print_notes(notes + ["No game can be aggregated for all these methods."] * (not common))
    return common


def mean_score(method: Method, games: list[str]) -> float:
    scores = (
        [method.scores[g] for g in games] if method.kind == "probe" else normalised(method, games)
    )
    return float(np.mean([np.mean(runs) for runs in scores]))


def print_improvements(methods: list[Method], games: list[str]) -> None:
    rows = []
    for x, y in itertools.combinations([method for method in methods if not method.table], 2):
        chance = estimate(improvement, normalised(x, games) + normalised(y, games))
        rows.append([f"{text(x.name)} over {text(y.name)}", cell(*map(float, chance))])
    if rows:
        print_table(["Runs of", "Probability of improvement"], rows)


def print_probe_baselines(probes: list[Method]) -> None:
    rows = []
    for method in probes:
        for game, runs in sorted(method.runs.items()):
            means = [np.mean([run[key] for _, run in runs]) for key in ("f1_majority", "f1_random")]
            rows.append([f"{text(method.name)} on {text(game)}", *map(cell, means)])
    if rows:
        print_table(["Beside", "Majority class", "Random classifier"], rows)


def print_correlation(methods: list[Method]) -> None:
    """Appendix M. A probe goes with the agent of the same name: probe-X with rainbow-X."""
    own = [method for method in methods if not method.table]
    agents = {m.name.removeprefix("rainbow-"): m for m in own if m.kind == "atari"}
    probes = {m.name.removeprefix("probe-"): m for m in own if m.kind == "probe"}
    pairs = [(probe, agents[name]) for name, probe in probes.items() if name in agents]
    games = [g for g in RANDOM_AND_HUMAN if all(g in m.scores for pair in pairs for m in pair)]
    if len(pairs) >= 3 and games:
        r = stats.pearsonr(*np.array([[mean_score(m, games) for m in pair] for pair in pairs]).T)[0]
        print(f"Pearson correlation of mean F1 with mean human-normalised score: {cell(r)}")
        print(f"({len(pairs)} encoders, on {', '.join(games)})\n")
    elif agents and probes:
        print("No correlation: it needs three encoders with a probe and an agent on one game.\n")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add, tables = parser.add_argument, ", ".join(PUBLISHED["tables"])
    add("paths", nargs="*", type=Path, metavar="PATH", help="folders of runs, or JSON files")
    add("--published", nargs="+", default=[], metavar="TABLE[:COLUMN]", help=f"from {tables}")
    add("--figures", type=Path, metavar="DIR", help="draw the figures into this folder")
    args = parser.parse_args(argv)
    everything, unfinished = read_paths(args.paths)
    everything += [method for table in args.published for method in read_table(table)]
    if not everything:
        parser.error("there is no finished run with a score to report")
    if args.figures:
        try:
            args.figures.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            sys.exit(f"error: cannot write to {args.figures} ({error.strerror}); change --figures")

    for kind, title in TITLES.items():
        if not (methods := [method for method in everything if method.kind == kind]):
            continue
        print(f"## {title}\n")
        games = print_scores(methods)
        if kind == "probe":
            print_probe_baselines(methods)
            print_correlation(everything)
            continue
        estimates = [summarise(method, games) for method in methods if games]
        if games:
            scale = "Human" if kind == "atari" else "Max"
            print(f"{scale}-normalised, with 95% intervals, over {len(games)} in common:\n")
            rows = zip(methods, estimates, strict=True)
            print_table(["Method", *AGGREGATES], ([text(m.name), *map(cell, *e)] for m, e in rows))
            print_improvements(methods, games)
        if args.figures:
            draw_all(methods, games, estimates, args.figures)
    print_notes(f"{text(folder)} is unfinished and left out." for folder in unfinished)


if __name__ == "__main__":
    main()
