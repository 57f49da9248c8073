"""Runs a script over variants x games x seeds, on this machine or on Slurm.

    python benchmark/sweep.py spr_ssl_atari.py --variants byol barlow --games atari100k --seeds 1-10

Other flags go to the script. The same command again skips what is finished and resumes the rest.
"""

import argparse
import ast
import fcntl
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

HERE = Path(__file__).parent
TABLES = json.loads((HERE / "published.json").read_text())["tables"]
SETS = {"atari100k": "spr-3", "pretraining": "tov-2", "unseen": "tov-9", "dmc100k": "spr-4"}
SBATCH = {"time": "120", "gpus-per-node": "1", "cpus-per-task": "4", "mem": "32G"}


@dataclass
class Job:
    """One run. On Slurm, submitit calls it, and calls checkpoint() before requeueing it."""

    script: Path
    flags: list[str]
    folder: Path
    process: subprocess.Popen | None = None

    def command(self) -> list[str]:
        return [sys.executable, str(self.script), *self.flags, "--run-dir", str(self.folder)]

    def finished(self) -> bool:
        """With other flags it runs again, and the script refuses any that change the result."""
        record, results = self.folder / "flags.json", self.folder / "results.json"
        return results.exists() and record.exists() and record.read_text() == json.dumps(self.flags)

    def start(self, **environment: str) -> subprocess.Popen | None:
        """None if another sweep is running it."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / "log.txt").open("a") as log:
            try:  # the script inherits the log, and so holds the lock for as long as it lives
                fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return None
            print(shlex.join(self.command()), file=log, flush=True)
            self.process = subprocess.Popen(
                self.command(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | environment,
                start_new_session=True,  # Ctrl-C reaches the sweep, which passes it on
                preexec_fn=lambda: signal.signal(signal.SIGUSR2, signal.SIG_IGN),  # Slurm's warning
            )
        return self.process

    def record(self) -> None:
        if self.process and self.process.returncode == 0:
            (self.folder / "flags.json").write_text(json.dumps(self.flags))

    def __call__(self) -> None:
        if self.finished() or not (process := self.start()):
            return
        while process.poll() is None:
            time.sleep(1)
        self.record()
        if process.returncode in (-signal.SIGTERM, 128 + signal.SIGTERM):
            time.sleep(600)  # pre-empted: a job that returned now might count as complete

    def checkpoint(self) -> Any:
        from submitit.helpers import DelayedSubmission

        if self.process:
            self.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(60)
        return DelayedSubmission(replace(self, process=None))


def seeds(text: str) -> list[int]:
    """3, 1-10 or 1,2,5."""
    found: list[int] = []
    for part in filter(None, text.split(",")):
        first, _, last = part.partition("-")
        if int(last or first) < int(first):
            raise ValueError(text)
        found += range(int(first), int(last or first) + 1)
    return found


def words(texts: list[str]) -> list[str]:
    return [word.strip() for text in texts for word in text.split(",") if word.strip()]


def plan(args: argparse.Namespace, extra: list[str]) -> list[Job]:
    """A job for each variant, game and seed, in {out}/{script}/{variant}/{game}/seed{seed}."""
    file = args.script.with_suffix(".py").name
    places = args.script, HERE.parent / file, HERE.parent / "extras" / file
    if not (script := next((path for path in places if path.is_file()), None)):
        sys.exit(f"error: there is no script {args.script}")
    nodes = ast.walk(ast.parse(script.read_bytes()))
    fields = {ast.unparse(node.target) for node in nodes if isinstance(node, ast.AnnAssign)}
    if clash := {"--seed", "--env-id", "--run-dir"} & {flag.split("=")[0] for flag in extra}:
        sys.exit(f"error: the sweep sets {min(clash)} itself; use --seeds, --games and --out")

    variants: dict[str, list[str]] = {} if args.variants else {"default": []}
    for text in args.variants:
        name, named, rest = text.partition("=")
        option = "--ssl" if "ssl" in fields else "--encoder"
        for label in [name] if named else words([text]):
            flags = [*shlex.split(rest), "--exp-name", name] if named else [option, label]
            if (
                not re.fullmatch(r"\w[\w .+-]*", label)
                or variants.setdefault(label, flags) != flags
            ):
                sys.exit(f"error: give {text!r} a plain name of its own, as in 'name=--flag value'")

    names = [
        g
        for word in words(args.games)
        for g in (TABLES[SETS[word]]["games"] if word in SETS else [word])
    ]
    if not names:
        games: dict[str, list[str]] = {"default": []}
    elif "games" in fields:  # pretraining reads all its games in one run
        games = {re.sub(r"\W", "-", "-".join(args.games))[:100]: ["--games", *names]}
    else:
        noise = r"^ale/|^dm_control/|noframeskip|deterministic|-v\d$|[\W_]"
        games = {re.sub(noise, "", name.lower()): ["--env-id", name] for name in names}

    root = args.out.expanduser() / script.stem
    return [
        Job(script, [*extra, *own, *game, "--seed", str(seed)], root / name / key / f"seed{seed}")
        for seed in sorted({seed for group in args.seeds for seed in group})
        for name, own in variants.items()
        for key, game in games.items()
    ]


def visible_gpus() -> list[str]:
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return words([listed])
    import torch

    return [str(index) for index in range(torch.cuda.device_count())]


def check_gpus() -> None:
    """Has the scripts' own check try each GPU once, and say here what is wrong with it."""
    gpus = visible_gpus()
    if not gpus and shutil.which("nvidia-smi"):  # a torch without CUDA counts none
        gpus = [os.environ.get("CUDA_VISIBLE_DEVICES", "0")]
    command = [sys.executable, "-c", "import linear_probe as x; x.set_up(x.Args())"]
    for gpu in gpus:
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": gpu}
        if subprocess.run(command, cwd=HERE.parent, env=environment).returncode:
            sys.exit(f"error: no run was started, because of GPU {gpu}")


def usable_cores() -> int:
    """Those that this process may run on, which on a cluster's node are not all."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def run_here(jobs: list[Job], at_once: int | None, bar: tqdm, stop: list[int]) -> None:
    gpus, waiting = visible_gpus(), list(jobs)
    slots: list[Job | None] = [None] * (at_once or len(gpus) or 1)
    threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, usable_cores() // len(slots)))
    while any(slots) or (waiting and not stop):
        for i, job in enumerate(slots):
            if job and job.process and job.process.poll() is None:
                if stop:
                    job.process.terminate()
                    job.process.wait()
            elif job:
                job.record()
                slots[i] = None
                bar.update(not stop)
            elif waiting and not stop:
                slots[i] = job = waiting.pop(0)
                gpu = {"CUDA_VISIBLE_DEVICES": gpus[i % len(gpus)]} if gpus else {}
                if not job.start(OMP_NUM_THREADS=threads, **gpu):
                    bar.write(f"{job.folder} is running in another sweep")
        time.sleep(0.1)


def run_on_slurm(jobs: list[Job], args: argparse.Namespace, bar: tqdm, stop: list[int]) -> None:
    import submitit

    options = SBATCH | {
        k.lstrip("-"): v for k, _, v in (text.partition("=") for text in args.slurm)
    }
    if not shutil.which("sbatch") or not options["time"].isdigit():
        sys.exit("error: --slurm needs sbatch on the PATH, and time= in whole minutes")
    executor = submitit.SlurmExecutor(args.out.expanduser() / "slurm", max_num_timeout=100)
    executor.update_parameters(
        job_name=jobs[0].script.stem,
        time=int(options.pop("time")),
        array_parallelism=args.jobs or 256,
        additional_parameters={key: value for key, value in options.items() if value},
    )
    arrays = []
    try:
        for at in range(0, len(jobs), 1000):  # Slurm's usual limit on an array
            arrays.append(executor.submit_array(jobs[at : at + 1000])[0].job_id.split("_")[0])
            bar.write(f"Submitted Slurm job {arrays[-1]}")
    except submitit.core.utils.FailedJobError as error:
        bar.write(f"error: sbatch refused the job: {error}")
    while arrays and not stop:
        queue = subprocess.run(["squeue", "--me", "-rho", "%F"], capture_output=True, text=True)
        if queue.returncode == 0:
            left = sum(array in arrays for array in queue.stdout.split())
            bar.update(bar.total - left - bar.n)
            if not left:
                return
        time.sleep(5)
    if arrays:
        subprocess.run(["scancel", *arrays])


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, allow_abbrev=False, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("script", type=Path, help="one of the five, or your copy of one")
    add("--variants", nargs="+", default=[], help="values of --ssl or --encoder, or 'name=FLAGS'")
    add("--games", nargs="+", default=[], help=f"games, tasks or sets: {', '.join(SETS)}")
    add("--seeds", nargs="+", type=seeds, default=[[1]], help="numbers or ranges, such as 1-10")
    add("--out", type=Path, default=Path("runs/sweep"), help="default: runs/sweep")
    add("--jobs", type=int, help="runs at a time (default: one for each GPU; on Slurm, 256)")
    add("--slurm", nargs="*", metavar="KEY=VALUE", help=f"sbatch options, over {SBATCH}")
    add("--dry-run", action="store_true", help="print the commands that would run")
    args, extra = parser.parse_known_args(argv)
    if args.jobs is not None and args.jobs < 1:
        parser.error("--jobs must be at least 1")
    try:
        everything = plan(args, [word for word in extra if word != "--"])
    except (SyntaxError, ValueError) as error:
        sys.exit(f"error: cannot parse {args.script} or the flags in --variants: {error}")
    jobs = [job for job in everything if not job.finished()]
    if args.dry_run:
        for job in jobs:
            print(shlex.join(job.command()))
        return
    if args.slurm is None and any("--no-cuda" not in job.flags for job in jobs):
        check_gpus()

    stop: list[int] = []
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda number, _: stop.append(number))
    with tqdm(total=len(everything), initial=len(everything) - len(jobs), unit="run") as bar:
        if args.slurm is None:
            run_here(jobs, args.jobs, bar, stop)
        elif jobs:
            run_on_slurm(jobs, args, bar, stop)
    if stop:
        print("Stopped. The same command goes on from here.", file=sys.stderr)
        sys.exit(128 + stop[0])
    if failed := [f"  {job.folder / 'log.txt'}" for job in jobs if not job.finished()]:
        sys.exit("\n".join([f"{len(failed)} of {len(everything)} runs failed; see", *failed]))
    print(f"All {len(everything)} runs are finished, in {args.out}")


if __name__ == "__main__":
    main()
