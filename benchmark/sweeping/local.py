"""Runs a sweep's jobs on this machine, sharing out its GPUs and cores."""

import multiprocessing
import os
import shutil
import subprocess
import sys
import time

from tqdm import tqdm

from sweeping.job import Job
from sweeping.plan import ROOT, words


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


def usable_cores() -> int:
    """Those that this process may run on, which on a cluster's node are not all."""
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return multiprocessing.cpu_count()


def run_here(jobs: list[Job], at_once: int | None, bar: tqdm, stop: list[int]) -> None:
    gpus = visible_gpus()
    waiting = list(jobs)
    if at_once is None:
        at_once = min(len(gpus), usable_cores())
    at_once = min(at_once, len(jobs))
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
