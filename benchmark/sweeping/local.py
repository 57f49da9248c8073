"""Runs a sweep's jobs on this machine, sharing out its GPUs and cores."""

import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass

from tqdm import tqdm

from sweeping.job import Job, usable_cores
from sweeping.plan import ROOT, words

TRIES = 3  # starts, for a run that fails early while others are running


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
        if subprocess.run(command, cwd=ROOT, env=environment).returncode:
            sys.exit(f"error: no run was started, because of GPU {gpu}")


def mps_is_on() -> bool:
    """Whether NVIDIA's Multi-Process Service answers. With it, runs on one card work at once."""
    status, _ = subprocess.getstatusoutput("echo get_server_list | nvidia-cuda-mps-control")
    return status == 0


@dataclass(eq=False)
class Slot:
    """A place for one run at a time."""

    gpu: str | None
    job: Job | None = None
    shared: bool = False  # another run has been going beside this slot's
    paused: bool = False  # its last run failed early, so there may be no room for one


def make_slots(jobs: list[Job], at_once: int | None, bar: tqdm) -> list[Slot]:
    gpus = visible_gpus()
    if at_once is None:
        at_once = min(len(gpus), usable_cores())
    at_once = max(min(at_once, len(jobs)), 1)
    if at_once > usable_cores():
        bar.write(f"warning: {at_once} jobs share {usable_cores()} cores", file=sys.stderr)
    on_gpu = [job for job in jobs if "--no-cuda" not in job.flags]
    if 0 < len(gpus) < len(on_gpu) and not mps_is_on():
        bar.write(
            "note: NVIDIA's MPS is off, so runs that share a card only take turns on it."
            " With MPS and --jobs, a card does more: see docs/benchmark.md#one-card-many-runs",
            file=sys.stderr,
        )
    return [Slot(gpus[i % len(gpus)] if gpus else None) for i in range(at_once)]


def start(job: Job, slot: Slot, slots: list[Slot]) -> None:
    slot.job = job
    busy = [each for each in slots if each.job]
    for each in busy:
        each.shared = len(busy) > 1
    gpu = {"CUDA_VISIBLE_DEVICES": slot.gpu} if slot.gpu else {}
    job.start(usable_cores() // len(slots), **gpu)


def failed_early(job: Job) -> bool:
    """Before it had saved anything, as on a full card or when MPS refuses a client."""
    failed = job.process is not None and job.process.returncode != 0
    return failed and all(path.stat().st_mtime < job.started for path in job.folder.glob("*.pt"))


def run_here(jobs: list[Job], at_once: int | None, bar: tqdm, stop: list[int]) -> None:
    """Keeps the slots busy. A run that fails early beside others goes to the back of the queue.

    Its slot then pauses, and each run that ends wakes one paused slot. No slot wakes for a run's
    last try, which thus meets no more company than the machine has proved to hold.
    """
    waiting = list(jobs)
    slots = make_slots(jobs, at_once, bar)

    def wake(count: int) -> None:
        free = [slot for slot in slots if not slot.job and not slot.paused]
        next_jobs = waiting[: len(slots)]
        if len(waiting) > len(free) and all(job.tries < TRIES - 1 for job in next_jobs):
            for slot in [slot for slot in slots if slot.paused][:count]:
                slot.paused = False

    try:
        while not stop and (waiting or any(slot.job for slot in slots)):
            if all(slot.paused for slot in slots):
                slots[0].paused = False
                wake(len(slots))
            for slot in slots:
                job = slot.job
                if job is None and waiting and not slot.paused:
                    start(waiting.pop(0), slot, slots)
                if job is None or job.running():
                    continue
                slot.job = None
                if failed_early(job) and slot.shared and job.tries < TRIES:
                    slot.paused = True
                    waiting.append(job)
                    bar.write(f"{job.folder} failed early, and will be tried again", sys.stderr)
                else:
                    job.record()
                    bar.update()
                    wake(1)
            time.sleep(0.1)
    finally:  # each run saves when it is told to stop
        started = [slot.job.process for slot in slots if slot.job and slot.job.process]
        for process in started:
            process.terminate()
        for process in started:
            process.wait()
