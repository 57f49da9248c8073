"""Runs a script over variants x games x seeds, on this machine or on Slurm.

    python benchmark/sweep.py spr_ssl_atari.py --variants byol barlow --games atari100k --seeds 1-10

Other flags go to the script. The same command again skips what is finished and resumes the rest.
"""

import argparse
import ast
import difflib
import fcntl
import itertools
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
from urllib.parse import quote

from sweep_outcomes import failures, from_other_code, is_held, some_of
from tqdm import tqdm

HERE = Path(__file__).parent
PUBLISHED = json.loads((HERE / "published.json").read_text())
TABLES = PUBLISHED["tables"]
SETS = PUBLISHED["sets"]  # each names the table whose games it is
SBATCH = {"time": "120", "gpus-per-node": "1", "cpus-per-task": "4", "mem": "32G"}
RIVALS = {  # what sbatch refuses beside a default, or adds to it
    "gpus-per-node": ["gpus", "gpus-per-task", "gpus-per-socket"],
    "cpus-per-task": ["cpus-per-gpu"],
    "mem": ["mem-per-cpu", "mem-per-gpu"],
}


@dataclass
class Job:
    """One run. On Slurm, submitit calls it, and calls checkpoint() before requeueing it."""

    script: Path
    flags: list[str]
    folder: Path
    process: subprocess.Popen | None = None
    setting: str = ""  # its place in --grid, such as ssl-weight=0.1
    held: bool = False  # another sweep was running it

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
                self.held = True
                return None
            except OSError:  # a file system without locks; the script says if it needs one
                pass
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


def grid_points(texts: list[str], fields: dict[str, str], given: list[str]) -> dict[str, list[str]]:
    """The flags of each combination, by its name: {"jumps=0,tau=1": ["--jumps=0", "--tau=1"]}."""
    axes: dict[str, dict[str, str]] = {}
    taken = {word.split("=")[0].replace("_", "-") for word in given}
    for text in texts:
        name, _, values = text.partition("=")
        name = name.strip(" -").replace("_", "-")
        if not re.fullmatch(r"\w[\w-]*", name) or not words([values]):
            sys.exit(
                f"error: --grid takes FLAG=VALUE,VALUE, such as ssl-weight=0.1,1; not {text!r}"
            )
        if name in (*axes, "seed", "env-id", "run-dir", "exp-name") or f"--{name}" in taken:
            sys.exit(f"error: --grid cannot vary --{name}, which the sweep or another flag sets")
        axes[name] = {f"{name}={value}": f"--{name}={value}" for value in words([values])}
        if fields.get(name.replace("-", "_")) == "bool":  # such a flag takes no value
            switches = {"true": f"--{name}", "false": f"--no-{name}"}
            if not set(words([values.lower()])) <= switches.keys():
                sys.exit(f"error: in --grid, {name} may be True or False")
            axes[name] = {f"{name}={value}": switches[value] for value in words([values.lower()])}
    points = itertools.product(*(axis.items() for axis in axes.values()))
    return {",".join(name for name, _ in point): [flag for _, flag in point] for point in points}


def plan(args: argparse.Namespace, extra: list[str]) -> list[Job]:
    """A job for each variant, game and seed, in {out}/{script}/{variant}/{game}/seed{seed}."""
    file = args.script.with_suffix(".py").name
    places = args.script, HERE.parent / file, HERE.parent / "extras" / file
    if not (script := next((path for path in places if path.is_file()), None)):
        sys.exit(f"error: there is no script {args.script}")
    nodes = ast.walk(ast.parse(script.read_bytes()))
    annotated = (node for node in nodes if isinstance(node, ast.AnnAssign))
    fields = {ast.unparse(node.target): ast.unparse(node.annotation) for node in annotated}
    given = {flag.split("=")[0].replace("_", "-") for flag in extra}
    if clash := {"--seed", "--env-id", "--run-dir"} & given:
        sys.exit(f"error: the sweep sets {min(clash)} itself; use --seeds, --games and --out")

    variants: dict[str, list[str]] = {} if args.variants else {"default": []}
    for text in args.variants:
        name, named, rest = text.partition("=")
        option = "--ssl" if "ssl" in fields else "--encoder"
        for label in [name] if named else words([text]):
            if not named and option in given:
                print(f"warning: the variant {label} overrides {option}", file=sys.stderr)
            flags = [*shlex.split(rest), "--exp-name", name] if named else [option, label]
            if (
                not re.fullmatch(r"\w[\w .+-]*", label)
                or variants.setdefault(label, flags) != flags
            ):
                sys.exit(f"error: give {text!r} a plain name of its own, as in 'name=--flag value'")

    for word in words(args.games):
        if word not in SETS and (near := difflib.get_close_matches(word.lower(), SETS, cutoff=0.8)):
            sys.exit(f"error: there is no set of games {word!r}; the nearest is {near[0]}")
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

    points = grid_points(
        getattr(args, "grid", []), fields, [*extra, *itertools.chain(*variants.values())]
    )
    jobs = []
    for seed in sorted({seed for group in args.seeds for seed in group}):
        for name, setting, game in itertools.product(variants, points, games):
            flags = [*extra, *variants[name], *points[setting], *games[game], "--seed", str(seed)]
            variant = f"{name},{quote(setting, safe='=,+')}" if setting else name
            folder = args.out.expanduser() / script.stem / variant / game / f"seed{seed}"
            jobs.append(Job(script, flags, folder, setting=setting))
    return jobs


def ask_script(script: Path, commands: list[list[str]]) -> list[dict[str, Any]]:
    """sweep_check.py's verdict on each command. Checking a task's name needs no renderer."""
    checked = subprocess.run(
        [sys.executable, HERE / "sweep_check.py", script],
        input=json.dumps(commands),
        capture_output=True,
        text=True,
        env=os.environ | {"MUJOCO_GL": "disable"},
    )
    if checked.returncode:
        sys.exit(f"{checked.stderr}error: no run was started, because {script} fails as above")
    return json.loads(checked.stdout.splitlines()[-1])


def check_and_name(jobs: list[Job]) -> None:
    """Stops at any mistake in the flags, naming each once. Gives a grid's runs their own names."""
    latest = {job.folder.parent: job for job in jobs}  # of those that differ only in their seed
    verdicts: dict[Path, dict[str, Any]] = {}
    if re.search(rb"(?m)^class Args\b", jobs[0].script.read_bytes()):
        commands = [job.flags for job in latest.values()]
        verdicts = dict(zip(latest, ask_script(jobs[0].script, commands), strict=True))
    problems = dict.fromkeys(problem for each in verdicts.values() for problem in each["problems"])
    if problems:
        sys.exit("\n  ".join(["error: no run was started, because", *problems]))
    for job in jobs:
        if job.setting:
            variant = job.folder.parents[1].name.split(",")[0]
            name = verdicts.get(job.folder.parent, {}).get("exp_name") or variant
            job.flags += ["--exp-name", f"{name},{job.setting}"]
    variants = {job.folder.parents[1].name.split(",")[0] for job in jobs}
    if len(variants) > 1 and len({each["exp_name"] for each in verdicts.values()}) == 1:
        print("warning: the report cannot tell variants of one --exp-name apart", file=sys.stderr)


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
    at_once = min(at_once or min(len(gpus), usable_cores()), len(jobs))
    if at_once > usable_cores():
        bar.write(f"warning: {at_once} jobs share {usable_cores()} cores", file=sys.stderr)
    slots: list[Job | None] = [None] * max(at_once, 1)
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
                job.start(OMP_NUM_THREADS=threads, **gpu)
        time.sleep(0.1)


def sbatch_options(words: list[str]) -> dict[str, Any]:
    """A bare word is a switch. An empty value, or a rival option, removes a default."""
    given: dict[str, Any] = {}
    for word in words:
        key, has_value, value = word.lstrip("-").partition("=")
        given[key.replace("_", "-")] = value if has_value else True
    keys = {*given, *(["gpus"] if "gpu" in str(given.get("gres")) else [])}
    defaults = {key: x for key, x in SBATCH.items() if keys.isdisjoint(RIVALS.get(key, []))}
    return defaults | given


def run_on_slurm(jobs: list[Job], args: argparse.Namespace, bar: tqdm, stop: list[int]) -> None:
    import submitit

    options = {key: value for key, value in sbatch_options(args.slurm).items() if value}
    if not shutil.which("sbatch") or not str(options.get("time")).isdigit():
        sys.exit("error: --slurm needs sbatch on the PATH, and time= in whole minutes")
    executor = submitit.SlurmExecutor(args.out.expanduser() / "slurm", max_num_timeout=100)
    executor.update_parameters(
        job_name=jobs[0].script.stem,
        time=int(options.pop("time")),
        array_parallelism=args.jobs or 256,
    )
    arrays: list[str] = []
    try:
        for at in range(0, len(jobs), 1000):  # Slurm's usual limit on an array
            if arrays:  # Slurm limits each array on its own, so they take turns
                options = options | {"dependency": f"afterany:{arrays[-1]}"}
            executor.update_parameters(additional_parameters=options)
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


def warn_of_other_code(jobs: list[Job]) -> None:
    if jobs and (folders := from_other_code([job.folder for job in jobs], jobs[0].script)):
        print(
            f"warning: {len(folders)} finished runs are from another version of the script."
            " They are kept; to run them again, change --out",
            *(f"    {folder}" for folder in folders),
            sep="\n",
            file=sys.stderr,
        )


def sum_up(everything: list[Job], out: Path) -> None:
    held = []
    failed = {}
    for job in everything:
        if job.finished():
            continue
        if job.held or is_held(job.folder):
            held.append(job.folder)
        else:
            failed[job.folder] = job.process.returncode if job.process else None
    if held:
        print(f"{len(held)} of {len(everything)} runs are left to the process that holds them:")
        print(*some_of(held), sep="\n")
    if failed:
        sys.exit("\n".join([f"{len(failed)} of {len(everything)} runs failed:", *failures(failed)]))
    if not held:
        print(f"All {len(everything)} runs are finished, in {out}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, allow_abbrev=False, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("script", type=Path, help="one of the scripts, or your copy of one")
    add("--variants", nargs="+", default=[], help="values of --ssl or --encoder, or 'name=FLAGS'")
    add("--games", nargs="+", default=[], help=f"games, tasks or sets: {', '.join(SETS)}")
    add("--seeds", nargs="+", type=seeds, default=[[1]], help="numbers or ranges, such as 1-10")
    add("--out", type=Path, default=Path("runs/sweep"), help="default: runs/sweep")
    add("--jobs", type=int, help="runs at a time (default: one for each GPU; on Slurm, 256)")
    add("--slurm", nargs="*", metavar="KEY=VALUE", help=f"sbatch options, over {SBATCH}")
    add("--dry-run", action="store_true", help="print the commands that would run")
    add("--grid", nargs="+", default=[], metavar="FLAG=A,B", help="such as ssl-weight=1e-4,1e-3")
    args, extra = parser.parse_known_args(argv)
    if args.jobs is not None and args.jobs < 1:
        parser.error("--jobs must be at least 1")
    if any(re.fullmatch(r"-*time=(?!\d+$).*", text) for text in args.slurm or []):
        parser.error("--slurm takes time= in whole minutes")
    try:
        everything = plan(args, [word for word in extra if word != "--"])
    except (SyntaxError, ValueError) as error:
        sys.exit(f"error: cannot parse {args.script} or the flags in --variants: {error}")
    if not everything:
        parser.error("--seeds names no seed")
    check_and_name(everything)
    jobs = [job for job in everything if not job.finished()]
    warn_of_other_code(everything)
    fresh = [job for job in jobs if not (job.folder / "results.json").exists()]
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
    warn_of_other_code(fresh)  # those that other code began
    sum_up(everything, args.out)


if __name__ == "__main__":
    main()
