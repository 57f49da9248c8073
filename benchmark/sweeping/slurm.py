"""Submits a sweep's jobs to Slurm as arrays, and waits for them."""

import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from tqdm import tqdm

from sweeping import job as sweep_job
from sweeping.job import Job

ARRAY_SIZE = 1000  # Slurm's usual limit
AT_ONCE = 256  # without --jobs
SBATCH = {"time": "120", "gpus-per-node": "1", "cpus-per-task": "4", "mem": "32G"}
CONFLICTS = {  # what sbatch refuses beside a default, or adds to it
    "gpus-per-node": ["gpus", "gpus-per-task", "gpus-per-socket"],
    "cpus-per-task": ["cpus-per-gpu"],
    "mem": ["mem-per-cpu", "mem-per-gpu"],
}


def sbatch_options(words: list[str]) -> dict[str, Any]:
    """A bare word is a switch. An empty value, or a conflicting option, removes a default."""
    given: dict[str, Any] = {}
    for word in words:
        key, has_value, value = word.lstrip("-").partition("=")
        given[key.replace("_", "-")] = value if has_value else True
    keys = {*given, *(["gpus"] if "gpu" in str(given.get("gres")) else [])}
    defaults = {key: x for key, x in SBATCH.items() if keys.isdisjoint(CONFLICTS.get(key, []))}
    return {key: value for key, value in (defaults | given).items() if value}


def submit(
    jobs: list[Job], options: dict[str, Any], at_once: int, logs: Path, bar: tqdm
) -> list[str]:
    """The numbers of the arrays that Slurm has taken."""
    try:
        import cloudpickle
        import submitit
    except ModuleNotFoundError as error:
        sys.exit(f'error: {error}; pip install -e ".[benchmark]"')

    cloudpickle.register_pickle_by_value(sweep_job)  # a node has no benchmark/ on its path
    for job in jobs:
        job.old_log = job.log_size()
    others = dict(options)
    executor = submitit.SlurmExecutor(logs, max_num_timeout=100)
    executor.update_parameters(
        job_name=others.pop("job-name", jobs[0].script.stem),
        time=int(others.pop("time")),
        array_parallelism=at_once,
    )
    # If the sweep runs inside a job, sbatch must not see that job's memory, cores or array.
    # The site's configuration, and the user's own defaults for sbatch, must stay.
    kept = {name: x for name, x in os.environ.items() if re.fullmatch("SLURM_CONF|SBATCH_.*", name)}
    arrays: list[str] = []
    try:
        with submitit.helpers.clean_env():
            os.environ.update(kept)
            for at in range(0, len(jobs), ARRAY_SIZE):
                if arrays:  # Slurm limits each array on its own, so they take turns
                    others["dependency"] = f"afterany:{arrays[-1]}"
                executor.update_parameters(additional_parameters=others)
                submitted = executor.submit_array(jobs[at : at + ARRAY_SIZE])
                for job, slurms in zip(jobs[at:], submitted, strict=False):
                    job.slurm_log = slurms.paths.stderr
                arrays.append(submitted[0].job_id.split("_")[0])
                bar.write(f"Submitted Slurm job {arrays[-1]}; Slurm's own logs are in {logs}")
    except submitit.core.utils.FailedJobError as error:
        bar.write(f"error: sbatch refused the job: {error}")
    return arrays


def run_on_slurm(
    jobs: list[Job], words: list[str], at_once: int | None, logs: Path, bar: tqdm, stop: list[int]
) -> None:
    if not shutil.which("sbatch"):
        sys.exit("error: --slurm needs sbatch on the PATH")
    arrays = submit(jobs, sbatch_options(words), AT_ONCE if at_once is None else at_once, logs, bar)
    while arrays and not stop:
        queue = subprocess.run(["squeue", "--me", "-rho", "%F"], stdout=subprocess.PIPE, text=True)
        if queue.returncode == 0:
            left = sum(array in arrays for array in queue.stdout.split())
            bar.update(bar.total - left - bar.n)
            if not left:
                return
        time.sleep(5)
    if arrays:
        subprocess.run(["scancel", *arrays])
