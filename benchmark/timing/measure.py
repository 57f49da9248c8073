"""Times steps of a script's real main, and counts their work, for speed.py and check_gpu.py."""

import importlib
import io
import multiprocessing
import resource
import shlex
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir, nullcontext, redirect_stderr, redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import tyro
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

ROOT = Path(__file__).resolve().parents[2]
sys.path[:0] = [str(ROOT), str(ROOT / "extras")]
GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"

MODES = {"eager": "--no-cudagraphs", "graphed": "", "compiled": "--compile"}


class Case(NamedTuple):
    script: str
    flags: str
    cpu_flags: str = ""  # a smaller batch
    idle: int = 0  # turns of the loop before the first update
    turns: int = 1  # turns of the loop in one step
    bf16: bool = False  # on a GPU, most of the work is in bfloat16
    only_if_named: bool = False


class Measured(Exception):
    """Ends the script."""


def clock() -> float:
    if GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def median_seconds(work: Callable[[], Any], repeats: int = 7) -> float:
    times = []
    for _ in range(repeats):
        began = clock()
        work()
        times.append(clock() - began)
    return statistics.median(times)


def matmul_rate(bf16: bool) -> float:
    """The machine's best FLOP/s, in the precision that the step uses.

    One sample can come out low, and a processor may convolve faster than it multiplies. So this is
    the fastest single call among several of each.
    """
    dtype = torch.bfloat16 if GPU and bf16 else torch.float32
    random = partial(torch.randn, dtype=dtype, device=DEVICE)
    scale = 8 if GPU else 1
    kernels = []  # each with its FLOPs
    for side in 512 * scale, 1024 * scale, 2048 * scale:
        x = random(side, side)
        kernels.append((partial(torch.mm, x, x), 2 * side**3))
    for channels in 64, 128:
        x = random(16 * scale**2, channels, 34, 34).contiguous(memory_format=torch.channels_last)
        weight = random(channels, channels, 3, 3)
        kernels.append((partial(torch.conv2d, x, weight), 2 * len(x) * 32 * 32 * weight.numel()))
    return max(flops / median_seconds(work, repeats=1) for work, flops in kernels * 12)


def peak_bytes() -> int:
    """The GPU's, or else the whole process's."""
    if GPU:
        return torch.cuda.max_memory_reserved()
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def write_data(folder: Path, rows: int) -> None:
    import rainbow_vit_atari as rainbow

    folder.mkdir(parents=True)
    game = rainbow.Game(rainbow.make_env(folder.name), seed=1)
    rainbow.save_data(folder, 0, (game.step(t // 9 % 9) for t in range(rows)))


def measure(
    case: Case,
    mode: str,
    seconds: float,
    profile: bool,
    floor: bool = True,
    ready: Callable = lambda: None,
) -> dict[str, Any]:
    """Runs the script's main, and takes over the iterator that drives its loop.

    `ready` is called between the warm-up and the timing.
    """
    script: Any = importlib.import_module(case.script)
    real_steps = script.Run.steps
    found: dict[str, Any] = {}

    def steps(run: Any, total: int, agent: Any, **state: Any) -> Iterator[int]:
        loop = real_steps(run, total, agent, **state)

        def take(turns: int) -> Iterator[int]:
            for _ in range(turns):
                yield next(loop)

        pair = 2 * case.turns  # SAC's actor has every other step
        turns = 5 * pair if GPU else pair  # in one timing
        yield from take(case.idle + turns)  # past compiling and capturing
        ready()
        began = clock()
        times: list[float] = []
        while len(times) < 3 or (clock() < began + seconds and run.step + 9 * turns < total):
            start = clock()
            yield from take(turns)
            times.append((clock() - start) * case.turns / turns)
        found.update(seconds=statistics.median(times), memory=peak_bytes())
        if profile:
            with torch.profiler.profile() as profiler:
                yield from take(pair)
            key = "self_device_time_total" if GPU else "self_cpu_time_total"
            found["profile"] = profiler.key_averages().table(sort_by=key, row_limit=15)
        if floor and mode == "eager":
            found["rate"] = matmul_rate(case.bf16)
            countable = nullcontext() if GPU else sdpa_kernel(SDPBackend.MATH)
            with FlopCounterMode(display=False) as counter, countable:
                yield from take(pair)
            found["flops"] = counter.get_total_flops() / 2
            if hasattr(agent, "method"):
                stacks = torch.rand(3, run.args.batch_size, 3, 84, 84, device=DEVICE)
                found["augment"] = median_seconds(lambda: agent.method.augment(stacks))
        raise Measured

    script.Run.steps = steps
    flags = f"{case.flags} {MODES[mode]} --checkpoint-every 999999999"
    if not GPU:
        flags += f" {case.cpu_flags}"
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        chdir(folder),
        redirect_stdout(io.StringIO()),
        redirect_stderr(io.StringIO()),
        suppress(Measured),
    ):
        if "data" in script.Args.__dataclass_fields__:
            write_data(Path("data/MsPacman"), 20_000 if GPU else 1_000)
        script.main(tyro.cli(script.Args, args=shlex.split(flags)))
    return found


def measure_apart(
    case: Case, mode: str, seconds: float, profile: bool = False, floor: bool = True
) -> dict[str, Any]:
    """In a process of its own, for its peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, case, mode, seconds, profile, floor).result()
