"""Runs a script over variants x games x seeds, on this machine or on Slurm.

python benchmark/sweep.py spr_ssl_atari.py --variants byol barlow --games atari100k --seeds 1-10

Other flags go to the script. The same command again skips what is finished and resumes the rest.
"""

import shlex
import signal
import sys
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated

import tyro
from sweeping.check import check
from sweeping.earlier import require_same_settings
from sweeping.job import Job
from sweeping.local import check_gpus, run_here
from sweeping.outcomes import sum_up, warn_of_other_code
from sweeping.plan import find_script, plan
from sweeping.slurm import run_on_slurm, sbatch_options
from tqdm import tqdm

NO_DEFAULT = tyro.conf.arg(help_behavior_hint="")  # --help would show an empty one


@dataclass
class Args:
    script: tyro.conf.Positional[Path]
    """one of the scripts, or your copy of one"""
    variants: Annotated[list[str], NO_DEFAULT] = field(default_factory=list)
    """values of --ssl or --encoder, or 'name=FLAGS'"""
    grid: Annotated[list[str], NO_DEFAULT] = field(default_factory=list)
    """values of other flags, in every combination, such as ssl-weight=1e-4,1e-3"""
    games: Annotated[list[str], NO_DEFAULT] = field(default_factory=list)
    """games, tasks, or the sets atari100k, pretraining, unseen and dmc100k"""
    seeds: list[str] = field(default_factory=lambda: ["1"])
    """numbers or ranges, such as 1-10"""
    out: Path = Path("runs/sweep")
    """the root of the runs' folders"""
    jobs: int | None = None
    """runs at a time; by default one for each GPU, and on Slurm 256"""
    slurm: list[str] | None = None
    """submit to Slurm, with these sbatch options, such as partition=gpu time=60"""
    dry_run: bool = False
    """print the commands that would run"""

    def __post_init__(self) -> None:
        self.out = self.out.expanduser()
        if str(self.out).startswith("-"):
            sys.exit("error: --out must not begin with a dash, which a script takes for a flag")
        if self.jobs is not None and self.jobs < 1:
            sys.exit("error: --jobs must be at least 1")
        if self.slurm and not str(sbatch_options(self.slurm).get("time")).isdigit():
            sys.exit("error: --slurm takes time= in whole minutes")


def checked_jobs(args: Args, extra: list[str]) -> list[Job]:
    try:
        jobs = plan(
            find_script(args.script),
            extra,
            args.out,
            variants=args.variants,
            grid=args.grid,
            games=args.games,
            seeds=args.seeds,
        )
    except (SyntaxError, ValueError) as error:
        sys.exit(f"error: cannot parse {args.script} or the flags in --variants: {error}")
    own_flags = [f"--{each.name}".replace("_", "-") for each in fields(Args)]
    settings = check(jobs, own_flags)
    for job in jobs:
        if job.setting:  # the report tells a grid's points apart by their names
            name = settings.get(job.folder.parent, {}).get("exp_name") or job.variant
            if name.startswith("-"):
                sys.exit("error: no run was started, because a --grid's name begins with a dash")
            job.flags += ["--exp-name", f"{name},{job.setting}"]
    require_same_settings(settings)
    return jobs


def main(argv: list[str] | None = None) -> None:
    args, extra = tyro.cli(Args, args=argv, description=__doc__, return_unknown_args=True)
    everything = checked_jobs(args, extra)
    warn_of_other_code(everything)
    jobs = [job for job in everything if not job.finished()]
    fresh = [job for job in jobs if not (job.folder / "results.json").exists()]
    if again := len(jobs) - len(fresh):
        note = "get other flags, and are evaluated again; their results.json stays as it is"
        print(f"note: {again} finished runs {note}", file=sys.stderr)
    if args.dry_run:
        for job in jobs:
            print(shlex.join(job.command()))
        return
    if args.slurm is None and any("--no-cuda" not in job.flags for job in jobs):
        check_gpus()

    stop: list[int] = []
    stop_signals = [signal.SIGINT, signal.SIGTERM]
    if args.slurm is None:  # Slurm's jobs outlive a closed terminal. Under nohup, ours do too
        others = signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2
        stop_signals += [number for number in others if signal.getsignal(number) != signal.SIG_IGN]
    for number in stop_signals:
        signal.signal(number, lambda number, _: stop.append(number))
    with tqdm(total=len(everything), initial=len(everything) - len(jobs), unit="run") as bar:
        try:
            if args.slurm is None:
                run_here(jobs, args.jobs, bar, stop)
            elif jobs:
                run_on_slurm(jobs, args.slurm, args.jobs, args.out / "slurm", bar, stop)
        except OSError as error:
            sys.exit(f"error: cannot write to {args.out}; is it full, or read-only? ({error})")
    if stop:
        print("Stopped. The same command resumes the sweep.", file=sys.stderr)
        sys.exit(128 + stop[0])
    warn_of_other_code(fresh)  # those that other code began
    sum_up(everything, args.out)


if __name__ == "__main__":
    main()
