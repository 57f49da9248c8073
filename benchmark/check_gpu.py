"""The first thing to run on a GPU: do the scripts work on it, how fast, and does SPR learn?

    python benchmark/check_gpu.py

It is meant to take about a quarter of an hour, and needs pip install -e ".[test]".
"""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import distributions
from pathlib import Path
from statistics import fmean
from typing import Any

import speed
import torch
import tyro
from sweeping.job import usable_cores
from sweeping.local import mps_is_on
from timing.capacity import evaluation_cost, hours_for_all_games, steps_per_second
from timing.measure import ROOT, measure_apart

import spr_ssl_atari as spr

TIMED = {  # each script's case in speed.py, and the flags that make it tiny for a rehearsal
    "spr_ssl_atari": ("spr-barlow", "--batch-size 2 --buffer-size 300"),
    "sac_spr_dmc": ("playvirtual", "--batch-size 2 --ssl-batch-size 2 --image-size 16 --filters 4"),
    "rainbow_vit_atari": ("rainbow-vit", "--patch-size 42 --batch-size 2 --buffer-size 300"),
    "tov_vicreg_pretrain": ("tov-vicreg", "--patch-size 42 --batch-size 2"),
    "linear_probe": ("probe", "--encoder der"),
    "bbf_ssl_atari": ("bbf-byol", "--width 1 --hidden 8 --batch-size 2 --total-timesteps 300"),
}
STEPS = 20_000
BREAKOUT = f"--ssl byol --env-id Breakout --total-timesteps {STEPS} --eval-episodes 30"
TINY_BREAKOUT = "--total-timesteps 60 --learning-starts 55 --eval-episodes 1 --eval-max-frames 400"
LIBRARIES = ("torch", "triton", "numpy", "gymnasium", "ale-py", "dm_control", "mujoco")
NO_ROOM = "out of memory|ALLOC_FAILED|do not fit"  # torch, cuBLAS and we each have our own words
CUDA_12 = 'pip install --force-reinstall "torch==2.14.*" -i https://download.pytorch.org/whl/cu126'
FIXES = {  # the first whose pattern is in a failure's first line
    "No GPU": "use a machine with one, or ask your cluster for one; --no-cuda only rehearses",
    "not compiled with CUDA": "pip install --force-reinstall torch",
    "No CUDA GPUs|no NVIDIA driver": "see that nvidia-smi and CUDA_VISIBLE_DEVICES name a card",
    "MPS": "MPS refuses new clients after one has faulted; wait for the others, or restart MPS",
    "busy or unavailable": "wait until the card is free; nvidia-smi lists what is running on it",
    "driver.* too old|driver version is insufficient|no kernel image": CUDA_12,
    "dm_control|cannot render": "with Python 3.11 or 3.12: apt-get install libegl1 libgl1-mesa-dri",
    "No module named": 'pip install -e ".[test]"',
    NO_ROOM: "free the card's memory, or lower --batch-size in that script",
    r"Inductor|BackendCompiler|C(\+\+)? compiler": "install g++, or leave out --compile",
    "below the band": "about one run of SPR in twenty is; run this check again with another --seed",
    "": "train with --no-cudagraphs, and report the fault with this check's file",
}


class Failed(Exception):
    """Its first line says what went wrong. Figures may follow the text."""


def python(*arguments: Any) -> str:
    """Each part has a process of its own, since a CUDA error spoils the rest of its process."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        output = f"{done.stdout}\n{done.stderr}".strip()
        pattern = r"(?m)^(?:E +)?(?:SystemExit: )?((?:error|[\w.]*(?:Error|Failed)): .*|assert .*)"
        errors = re.findall(pattern, output)
        raise Failed(f"{(errors or output.splitlines() or ['it was killed'])[-1]}\n{output}")
    return done.stdout.strip()


def card() -> tuple[str, dict[str, Any]]:
    name = "torch.cuda.get_device_name() if x.set_up(x.Args()).type == 'cuda' else ''"
    if not (found := python("-c", f"import torch, spr_ssl_atari as x; print({name})")):
        raise Failed("No GPU is present")
    return found, {"name": found}


def agreement(script: str, cuda: bool) -> tuple[str, dict[str, Any]]:
    """The script's cases in tests/gpu/test_cuda.py. Compiling is slow, so it is tried in one."""
    cases = "no-compile or (quick and spr_ssl_atari)" if cuda else "no-compile and quick"
    options = "tests/gpu/test_cuda.py", "-q", "--tb=short", "-p", "no:cacheprovider"
    output = python("-m", "pytest", *options, "-k", f"{script} and ({cases})")
    if not (passed := re.search(r"(?m)^(\d+) passed(?!.*skipped)", output)):
        raise Failed(f"some cases did not run\n{output}")
    return f"graphed, eager and resumed runs agree in {passed[1]}", {"cases": int(passed[1])}


def timing(script: str, cuda: bool) -> tuple[str, dict[str, Any]]:
    name, tiny = TIMED[script]
    case = speed.CASES[name]._replace(cpu_flags=tiny)
    figures: dict[str, Any] = {"case": name}
    for mode in ("eager", "graphed") if cuda else ("graphed",):  # a CPU runs both eagerly
        found = measure_apart(case, mode, seconds=2 if cuda else 0, floor=False)
        figures |= {f"{mode}_ms": 1000 * found["seconds"], f"{mode}_gb": found["memory"] / 1e9}
    eager = f", against {figures['eager_ms']:.1f} eagerly" if cuda else ""
    return f"{figures['graphed_ms']:.1f} ms a step{eager}", figures


def capacity(cuda: bool) -> tuple[str, dict[str, Any]]:
    """Several runs of SPR-Barlow at once, and the hours that the benchmark's games would take."""
    name, tiny = TIMED["spr_ssl_atari"]
    case = speed.CASES[name]._replace(cpu_flags=tiny)
    cores = usable_cores()
    cost = evaluation_cost(episodes=20 if cuda else 2, frames=2000 if cuda else 200)
    counts = [runs for runs in (1, 2, 4, 8) if runs <= (cores if cuda else min(cores, 2))]
    rates = {}
    for runs in counts:
        try:
            rates[runs] = steps_per_second(case, runs, seconds=3 if cuda else 0)
        except (RuntimeError, SystemExit) as error:
            if runs == 1 or not re.search(NO_ROOM, str(error)):
                raise
            break  # so many runs do not fit on the card
    hours = {runs: hours_for_all_games(runs, rates[runs], cost, cores) for runs in rates}
    best = min(rates, key=lambda runs: hours[runs])
    mps = mps_is_on()
    said = (
        f"MPS is {'on' if mps else 'off'}. Steps a second in all: "
        + ", ".join(f"{rate:.0f} with --jobs {runs}" for runs, rate in rates.items())
        + f". With the best, --jobs {best}, 26 games and their evaluations take about"
        f" {hours[best]:.1f} hours"
    )
    figures = {"mps": mps, "cores": cores, "steps_per_second": rates, "hours": hours}
    return said, figures | {"best_jobs": best, "evaluation_seconds": cost._asdict()}


def breakout(seed: int, cuda: bool) -> tuple[str, dict[str, Any]]:
    from reporting.band import band_at  # it needs the benchmark extra

    folder = Path(f"runs/check_gpu__{seed}__{int(time.time())}").absolute()
    flags = BREAKOUT if cuda else f"{BREAKOUT} {TINY_BREAKOUT} --exp-name rehearsal"
    python("spr_ssl_atari.py", *flags.split(), "--seed", seed, "--run-dir", folder)
    results = json.loads((folder / "results.json").read_bytes())
    score = fmean(results["returns"])
    band: Any = band_at("Breakout", STEPS)
    side = f"{band.side(score)} the band" if cuda else "too short a run to be judged by the band"
    said = f"{score:.1f}, {side} of {band.low} to {band.high} (median {band.median})"
    figures = {"score": score, "band": band._asdict(), "folder": str(folder), "results": results}
    if side == "below the band":
        raise Failed(said, figures)
    return said, figures


def attempt(name: str, part: Callable) -> dict[str, Any]:
    print(f"Checking {name}", file=sys.stderr, flush=True)
    try:
        said, figures = part()
        return {"ok": True, "said": said, "figures": figures}
    except (Exception, SystemExit) as error:
        text, *figures = error.args if isinstance(error, Failed) else [repr(error)]
        said = text.splitlines()[0][:300]
        fix = next(fix for pattern, fix in FIXES.items() if re.search(pattern, said))
        failure = {"ok": False, "said": said, "fix": fix, "log": text[-5000:]}
        return failure | {"figures": figures[0] if figures else {}}


def machine() -> dict[str, Any]:
    versions = {x.name: x.version for x in distributions() if x.name in LIBRARIES}
    versions |= {"python": platform.python_version(), "cuda": torch.version.cuda or "none"}
    driver = None
    if shutil.which("nvidia-smi"):
        query = "--query-gpu=name,driver_version,memory.total"
        driver = subprocess.getoutput(f"nvidia-smi {query} --format=csv")
    return {"system": platform.platform(), "nvidia_smi": driver, "versions": versions}


def main(out: Path = Path("check_gpu.json"), cuda: bool = True, seed: int = 1) -> None:
    """Checks and times each script on this machine's GPU, and has SPR learn Breakout.

    Args:
        out: the file for the card, the versions and the figures; attach it to a report
        cuda: --no-cuda rehearses every part on the CPU, at a tiny size
        seed: of the Breakout run
    """
    out = spr.as_path(out)
    parts: dict[str, Callable] = {"the card": card} if cuda else {}
    for script in TIMED:
        parts[f"{script}, updates"] = partial(agreement, script, cuda)
        parts[f"{script}, speed"] = partial(timing, script, cuda)
    parts["several runs at once"] = partial(capacity, cuda)
    parts["SPR on Breakout"] = partial(breakout, seed, cuda)
    if not cuda:  # for the parts' processes
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        os.environ["REHEARSE_CUDA"] = "1"

    found: dict[str, dict[str, Any]] = {}
    record = {"rehearsal": not cuda, **machine(), "parts": found}
    for name, part in parts.items():
        found[name] = attempt(name, part)
        with spr.atomic(out) as file:  # after each part, so that a stopped check leaves its share
            file.write(json.dumps(record, indent=1).encode() + b"\n")
        if name == "the card" and not found[name]["ok"]:
            break

    for name, each in found.items():
        print(f"{'ok' if each['ok'] else 'FAILED':6} {name}: {each['said']}")
        if not each["ok"]:
            print(f"       Fix: {each['fix']}")
    failures = sum(not each["ok"] for each in found.values())
    verdict = f"{failures} of {len(found)} parts failed" if failures else "Every part passed"
    where = "" if cuda else " in this rehearsal, which says nothing about a GPU"
    print(f"{verdict}{where}. The details are in {out}")
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    tyro.cli(main)
