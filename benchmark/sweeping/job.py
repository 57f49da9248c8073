"""One run of a sweep: its command, its log and lock, and how Slurm calls and requeues it."""

import fcntl
import json
import multiprocessing
import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

THREAD_LIMITS = "OMP_NUM_THREADS", "MKL_NUM_THREADS", "LP_NUM_THREADS"  # the last is llvmpipe's


def usable_cores() -> int:
    """Those that this process may run on, which on a cluster's node are not all."""
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return multiprocessing.cpu_count()


def killed(status: int) -> str:
    hint = "; it may have run out of memory" if -status == signal.SIGKILL else ""
    return f"killed by {signal.Signals(-status).name}{hint}"


@dataclass
class Job:
    """One run. On Slurm, submitit calls it, and calls checkpoint() before requeueing it."""

    script: Path
    flags: list[str]
    folder: Path
    process: subprocess.Popen | None = None
    variant: str = ""
    setting: str = ""  # its place in --grid, such as ssl-weight=0.1
    tries: int = 0  # how often this sweep has started it
    started: float = 0.0  # the time of the latest start
    held: bool = False  # another sweep was running it
    slurm_log: Path | None = None
    old_log: int = 0  # the size of log.txt when the job went to Slurm

    def command(self) -> list[str]:
        return [sys.executable, str(self.script), *self.flags, "--run-dir", str(self.folder)]

    def finished(self) -> bool:
        """With other flags it runs again, and the script refuses any that change the result."""
        record = self.folder / "flags.json"
        same_flags = record.exists() and record.read_text() == json.dumps(self.flags)
        return same_flags and (self.folder / "results.json").exists()

    def log_size(self) -> int:
        log = self.folder / "log.txt"
        return log.stat().st_size if log.is_file() else 0

    def running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def start(self, cores: int, **environment: str) -> subprocess.Popen | None:
        """Starts the run on its share of the cores. Returns None if another sweep is running it."""
        limit = os.environ.get("OMP_NUM_THREADS", "")
        threads = min(cores, int(limit)) if limit.isdecimal() else cores
        environment |= dict.fromkeys(THREAD_LIMITS, str(max(threads, 1)))
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / "log.txt").open("a") as log:
            try:  # the script inherits the log, and so holds the lock for as long as it lives
                fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self.held = True
                return None
            except OSError:  # a file system without locks; the script warns of it
                pass
            print(shlex.join(self.command()), file=log, flush=True)
            self.tries += 1
            self.started = os.fstat(log.fileno()).st_mtime  # by the file system's own clock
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
        if self.finished() or not (process := self.start(usable_cores())):
            return
        while process.poll() is None:
            time.sleep(1)
        self.record()
        if process.returncode < 0:  # the sweep is on another machine, and sees only the log
            with (self.folder / "log.txt").open("a") as log:
                print(f"\nerror: {killed(process.returncode)}", file=log)
        if process.returncode in (-signal.SIGTERM, 128 + signal.SIGTERM):
            time.sleep(600)  # pre-empted: a job that returned now might count as complete

    def checkpoint(self) -> Any:
        from submitit.helpers import DelayedSubmission

        if self.process:
            self.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(60)
        return DelayedSubmission(replace(self, process=None))
