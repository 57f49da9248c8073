"""Runs a sweep's jobs on this machine, sharing out its GPUs and cores."""

import os
import re
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from sweeping.job import Job, usable_cores
from sweeping.outcomes import cause
from sweeping.plan import ROOT, words

NO_ROOM = "do not fit on the cuda|CUDA.* out of memory|ALLOC_FAILED|other processes hold the GPU"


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
    shared: bool = False  # another slot's run has been on the same GPU beside this one's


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
    busy = [each for each in slots if each.job and each.gpu == slot.gpu]
    for each in busy:
        each.shared = len(busy) > 1
    gpu = {"CUDA_VISIBLE_DEVICES": slot.gpu} if slot.gpu else {}
    job.start(usable_cores() // len(slots), **gpu)


def found_no_room(job: Job) -> bool:
    failed = job.process is not None and job.process.returncode != 0
    return failed and bool(re.search(NO_ROOM, cause(job)))


def may_try_again(job: Job, slot: Slot, slots: list[Slot], closed: dict[Path, Slot]) -> bool:
    """Closes the slot in which a run found no room, if another could do better.

    `closed` holds each slot that a run had to itself and still found full, by that run's folder.
    """
    if slot.shared:  # our own runs crowded it out
        if sum(each.gpu == slot.gpu for each in slots) > 1:
            slots.remove(slot)
        return True
    if job.folder in closed:  # it is too large for a second card too, so the first was not to blame
        slots.append(closed.pop(job.folder))
        return False
    if any(each.gpu != slot.gpu for each in slots):  # other people's processes may fill this card
        slots.remove(slot)
        closed[job.folder] = slot
        return True
    return False


def run_here(jobs: list[Job], at_once: int | None, bar: tqdm, stop: list[int]) -> None:
    """Keeps every slot busy. A run that finds its card full waits for another slot."""
    waiting = list(jobs)
    slots = make_slots(jobs, at_once, bar)
    closed: dict[Path, Slot] = {}
    try:
        while not stop and (waiting or any(slot.job for slot in slots)):
            for slot in list(slots):
                job = slot.job
                if job is None and waiting:
                    start(waiting.pop(0), slot, slots)
                if job is None or job.running():
                    continue
                slot.job = None
                if found_no_room(job) and may_try_again(job, slot, slots, closed):
                    waiting.insert(0, job)
                    bar.write(f"GPU {slot.gpu} is full; --jobs is now {len(slots)}", sys.stderr)
                else:
                    job.record()
                    bar.update()
            time.sleep(0.1)
    finally:  # each run saves when it is told to stop
        started = [slot.job.process for slot in slots if slot.job and slot.job.process]
        for process in started:
            process.terminate()
        for process in started:
            process.wait()
