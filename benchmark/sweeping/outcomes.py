"""Reads what a sweep's runs have left in their folders, and sums it up."""

import fcntl
import hashlib
import json
import re
import shlex
import sys
from contextlib import suppress
from pathlib import Path

from sweeping.check import out_of_box
from sweeping.job import Job, killed

HELD = "another process is running in"  # a script's words for a folder that is taken
# What libraries print as Python exits, after the run's own error.
AT_EXIT = r"(?m)^Exception ignored.*\nTraceback.*\n(?:\s.*\n)*.*|^nanobind: .*(?:\n\s.*)*"
ERRORS = r"(?m)^(error: .*)|^Traceback .*\n(?:\s.*\n)*(.*)"  # ours, and a traceback's conclusion
SHOWN = 3  # folders named for each finding


def some_of(paths: list[str]) -> list[str]:
    more = [f"    and {len(paths) - SHOWN} more"] if len(paths) > SHOWN else []
    return [*(f"    {path}" for path in paths[:SHOWN]), *more]


def cause(job: Job) -> str:
    """Why the job's latest start ended, from its status and its log."""
    if job.process and job.process.returncode < 0:
        return killed(job.process.returncode)
    if job.log_size() == job.old_log:
        return "it never started"
    log = (job.folder / "log.txt").read_text(errors="replace")
    latest = re.sub(AT_EXIT, "", log.rpartition(shlex.join(job.command()) + "\n")[2])
    errors = ["".join(groups) for groups in re.findall(ERRORS, latest)]
    if "╭" in latest and not errors:
        errors = [out_of_box(latest.rpartition("╭")[2])]
    lines = [line for line in latest.splitlines() if line.strip()]
    return (errors or lines or ["it printed nothing"])[-1].strip()[:300]


def is_held(job: Job) -> bool:
    """By another sweep, which locks the log, or by a script that was started by hand."""
    with suppress(FileNotFoundError), (job.folder / "log.txt").open() as log:
        try:
            fcntl.flock(log, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:  # any other error is that of a file system without locks
            if isinstance(error, BlockingIOError):
                return True
    return HELD in cause(job)


def logs_of(job: Job) -> str:
    """The logs that the latest start wrote. Slurm's own says why it killed or refused a job."""
    logs = [job.folder / "log.txt"] if job.log_size() != job.old_log else []
    if job.slurm_log and job.slurm_log.is_file():
        logs.append(job.slurm_log)
    return " and ".join(map(str, logs or [job.folder]))


def failures(jobs: list[Job]) -> list[str]:
    """Causes that differ only in the run's folder or in numbers count as one; commonest first."""
    groups: dict[str, list[tuple[str, str]]] = {}
    for job in jobs:
        said = cause(job)
        kind = re.sub(r"\d+(\.\d+)?", "0", said.replace(str(job.folder), ""))
        groups.setdefault(kind, []).append((said, logs_of(job)))
    lines = []
    for group in sorted(groups.values(), key=len, reverse=True):
        lines += [f"  {len(group)} like this: {group[0][0]}", *some_of([log for _, log in group])]
    return lines


def from_other_code(folders: list[Path], script: Path) -> list[Path]:
    """The finished runs on which any other version of the script has worked."""
    current = hashlib.sha256(script.read_bytes()).hexdigest()
    found = []
    for folder in folders:
        with suppress(OSError, ValueError):  # unfinished, or for the script to complain of
            results = json.loads((folder / "results.json").read_bytes())
            if "format" in results and results.get("script_sha256") != [current]:
                found.append(folder)
    return found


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
    """Exits with status 1 unless every run has finished."""
    unfinished = [job for job in everything if not job.finished()]
    held = [job.folder for job in unfinished if job.held or is_held(job)]
    failed = [job for job in unfinished if job.folder not in held]
    lines = []
    if failed:
        lines += [f"{len(failed)} of {len(everything)} runs failed:", *failures(failed)]
    if held:
        heading = f"{len(held)} of {len(everything)} runs are held by another process:"
        lines += [heading, *(f"    {folder}" for folder in held)]
    if lines:
        sys.exit("\n".join(lines))
    print(f"All {len(everything)} runs are finished, in {out}")
