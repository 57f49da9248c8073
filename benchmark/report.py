"""Turns run folders, and files of other people's scores, into a paper's tables and figures.

python benchmark/report.py runs/sweep --published spr-3:SPR spr-3:Barlow --figures figures
"""

import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

import tyro

try:
    from reporting.band import needs_band, print_on_track, under_way, without_final_scores
    from reporting.canvas import Canvas
    from reporting.figures import draw_scores
    from reporting.formats import FORMATS, Markdown
    from reporting.games import WHOLE_RUN
    from reporting.inputs import read_paths
    from reporting.methods import (
        Method,
        differing_in_case,
        keep_games,
        labelled,
        mark_unknown_budgets,
        read_table,
    )
    from reporting.runs import check_versions
    from reporting.score_files import looks_normalised
    from reporting.statistics import can_normalise
    from reporting.tables import (
        print_aggregates,
        print_correlation,
        print_improvements,
        print_official_spread,
        print_probe_baselines,
        print_scores,
    )
    from reporting.trends import check_choices, draw_against, draw_all_curves, draw_iqm_by_step
except ModuleNotFoundError as missing:
    sys.exit(f'error: {missing}; pip install -e ".[benchmark]"')

TITLES = {"atari": "Atari", "dmc": "DMControl", "probe": "Linear probe, weighted F1"}

NO_DEFAULT = tyro.conf.arg(help_behavior_hint="")  # --help would show an empty one


@dataclass
class Args:
    paths: Annotated[tyro.conf.Positional[list[Path]], NO_DEFAULT] = field(default_factory=list)
    """folders of runs, JSON or CSV files of scores, or folders of those"""
    published: Annotated[list[str], NO_DEFAULT] = field(default_factory=list)
    """tables to set beside them, as TABLE or TABLE:COLUMN, such as official or spr-3:Barlow"""
    format: Literal["markdown", "csv", "latex"] = "markdown"
    """of the tables"""
    games: Annotated[list[str], NO_DEFAULT] = field(default_factory=list)
    """only these games, or sets such as atari100k"""
    exclude: Annotated[list[Path], NO_DEFAULT] = field(default_factory=list)
    """leave out the runs in these folders"""
    pool_versions: bool = False
    """average runs of one name although they are from different versions of the script"""
    labels: Annotated[list[str], NO_DEFAULT] = field(default_factory=list)
    """NAME=LABEL renames a method, and puts it first"""
    figures: Path | None = None
    """draw the figures into this folder"""
    tags: Annotated[list[str], NO_DEFAULT] = field(default_factory=list)
    """also draw these logged tags, such as losses/ssl"""
    log: bool = False
    """give the figures of --tags a logarithmic axis"""
    against: str | None = None
    """also draw the IQM against this flag of a sweep's --grid"""
    size: tuple[float, float] | None = None
    """the figures' width and height in inches"""

    def __post_init__(self) -> None:
        if (self.tags or self.against or self.size) and not self.figures:
            sys.exit("error: --tags, --against and --size need --figures")
        if self.log and not self.tags:
            sys.exit("error: --log needs --tags")
        if self.size and not all(1 <= inches <= 50 for inches in self.size):
            sys.exit("error: --size takes a width and a height of 1 to 50 inches")

    @property
    def wants_band(self) -> bool:
        return any(table.lower() in ("official", "official:spr") for table in self.published)


def gather(args: Args) -> tuple[list[Method], list[str]]:
    """The methods to report, and notes on what is doubtful or left out."""
    methods, unfinished = read_paths(args.paths, args.exclude)
    notes = []
    for folder in unfinished:
        if args.wants_band and (method := under_way(folder)):
            methods.append(method)
        elif (folder / "checkpoint.pt").exists():
            notes.append(f"{folder} is unfinished and left out.")
        else:
            notes.append(f"{folder} has not reached its first checkpoint, and is left out.")
    notes += [f"{x.name} has no run of {', '.join(x.unplayed)}." for x in methods if x.unplayed]
    methods = [method for method in methods if method.scores or (args.figures and method.runs)]
    for method in methods:
        if not method.runs and looks_normalised(method):
            notes.append(
                f"{method.name} looks normalised already, and the report wants raw scores."
            )
            print(f"warning: {notes[-1]}", file=sys.stderr)
    methods += [method for table in dict.fromkeys(args.published) for method in read_table(table)]
    methods = labelled(methods, args.labels, notes if unfinished else None)
    if len(comparable := without_final_scores(methods)) < len(methods):
        notes.append(f"The official final scores are left out: no run ends at {WHOLE_RUN:,} steps.")
        methods = comparable
    if args.games:
        games = keep_games(methods, args.games)
        kept = [m for m in methods if m.scores or m.runs or (m.table and not m.table["games"])]
        notes += [f"{m.shown} has none of --games." for m in methods if m not in kept]
        methods = kept
        found = {game for method in methods if not method.table for game in method.scores}
        if found and (absent := [game for game in games if game not in found]):
            notes.append(f"Of --games, there is no run of {', '.join(absent)}.")
    mark_unknown_budgets(methods)
    for note in differing_in_case(methods):
        notes.append(note)
        print(f"warning: {note}", file=sys.stderr)
    return methods, notes + check_versions(methods, args.pool_versions)


def print_rl(methods: list[Method], out: Markdown, to: Canvas | None, args: Args) -> None:
    """The tables and figures of Atari runs, or of DMControl ones."""
    with_band = methods[0].kind == "atari" and args.wants_band
    if with_band:
        print_on_track([method for method in methods if needs_band(method)], out)
    finished = [method for method in methods if method.finished]
    common = print_scores(finished, out) if finished else []
    print_official_spread(finished, out)
    games = [game for game in common if can_normalise(game, methods[0].kind)]
    if games:
        estimates = print_aggregates(finished, games, out)
    if common:
        print_improvements(finished, common, out, to)
    if to:
        draw_all_curves(methods, to, with_band, args.tags, args.log)
    if to and games:
        draw_scores(finished, games, estimates, to)
        draw_iqm_by_step(finished, games, to)
    if to and games and args.against:
        draw_against(finished, games, args.against, to)


def main(argv: list[str] | None = None) -> None:
    args = tyro.cli(Args, args=argv, description=__doc__)
    everything, notes = gather(args)
    if not everything:
        sys.exit("\n".join(["error: there is no finished run with a score to report", *notes[:10]]))
    out = FORMATS[args.format]
    to = Canvas(args.figures.expanduser(), args.size) if args.figures else None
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
        if to and (methods := [x for x in everything if x.kind == "pretraining"]):
            draw_all_curves(methods, to, with_band=False, tags=args.tags, log=args.log)
    except OSError as error:
        sys.exit(f"error: cannot write to {error.filename or 'stdout'} ({error.strerror})")
    out.notes(notes)


if __name__ == "__main__":
    main()
