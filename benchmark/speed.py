"""Times the real training step of each script, inside its own main, on the device that is here.

    python benchmark/speed.py

The floor is the step's counted FLOPs at the best rate that large matrix products and convolutions
reach beside it.
"""

import argparse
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

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "extras")]
GPU = torch.cuda.is_available()


class Case(NamedTuple):
    script: str
    flags: str
    cpu_flags: str = ""  # a smaller batch
    idle: int = 0  # turns of the loop before the first update
    turns: int = 1  # turns of the loop in one step
    bf16: bool = False  # on a GPU, most of the work is in bfloat16
    only_if_named: bool = False


SPR, DER = "--learning-starts 200", "--learning-starts 200 --encoder der"
BBF = "--learning-starts 40"
TOV = "--data data --epochs 1000"
CASES = {
    "spr-byol": Case("spr_ssl_atari", SPR, idle=200),
    "spr-byol-buffer-10k": Case("spr_ssl_atari", f"{SPR} --buffer-size 10000", idle=200),
    "spr-barlow": Case("spr_ssl_atari", f"{SPR} --ssl barlow", idle=200),
    "rainbow-der": Case("rainbow_vit_atari", DER, idle=200),
    "rainbow-der-buffer-10k": Case("rainbow_vit_atari", f"{DER} --buffer-size 10000", idle=200),
    "rainbow-vit": Case("rainbow_vit_atari", "--learning-starts 40", idle=40),
    "tov-vicreg": Case("tov_vicreg_pretrain", TOV, "--batch-size 16"),
    "tov-vicreg-bf16": Case(
        "tov_vicreg_pretrain", f"{TOV} --bf16", "--batch-size 16", bf16=True, only_if_named=True
    ),
    "probe": Case("linear_probe", "--train-size 512 --test-size 9 --epochs 1000000"),
    "playvirtual": Case(
        "sac_spr_dmc",
        "--ssl playvirtual --learning-starts 20 --eval-every 100000",
        "--batch-size 16 --ssl-batch-size 8",
        idle=80,
        turns=4,
    ),
    "bbf-byol": Case("bbf_ssl_atari", BBF, idle=41, only_if_named=True),
    "bbf-barlow": Case("bbf_ssl_atari", f"{BBF} --ssl barlow", idle=41, only_if_named=True),
    "sr-spr-byol": Case("bbf_ssl_atari", f"{BBF} --agent sr-spr", idle=41, only_if_named=True),
}
MODES = {"eager": "--no-cudagraphs", "graphed": "", "compiled": "--compile"}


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
    random = partial(torch.randn, dtype=dtype, device="cuda" if GPU else "cpu")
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
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return (
        torch.cuda.max_memory_reserved()
        if GPU
        else host * (1 if sys.platform == "darwin" else 1024)
    )


def measure(
    case: Case, mode: str, seconds: float, profile: bool, floor: bool = True
) -> dict[str, Any]:
    """Runs the script's main, and takes over the iterator that drives its loop."""
    script: Any = importlib.import_module(case.script)
    real_steps = script.Run.steps
    found: dict[str, Any] = {}

    def steps(run: Any, total: int, agent: Any, **state: Any) -> Iterator[int]:
        loop = real_steps(run, total, agent, **state)

        def take(turns: int) -> Iterator[int]:
            for _ in range(turns):
                yield next(loop)

        pair = 2 * case.turns  # SAC's actor has every other step
        yield from take(case.idle + (5 if GPU else 1) * pair)  # past compiling and capturing
        began, turns = clock(), pair * (5 if GPU else 1)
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
                shape, device = (3, run.args.batch_size, 3, 84, 84), "cuda" if GPU else "cpu"
                stacks = torch.rand(shape, device=device)
                found["augment"] = median_seconds(lambda: agent.method.augment(stacks))
        raise Measured

    script.Run.steps = steps
    flags = (
        f"{case.flags} {'' if GPU else case.cpu_flags} {MODES[mode]} --checkpoint-every 999999999"
    )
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


def write_data(folder: Path, rows: int) -> None:
    import rainbow_vit_atari as rainbow

    folder.mkdir(parents=True)
    game = rainbow.Game(rainbow.make_env(folder.name), seed=1)
    rainbow.save_data(folder, 0, (game.step(t // 9 % 9) for t in range(rows)))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add(
        "--cases",
        nargs="+",
        choices=CASES,
        default=[name for name, case in CASES.items() if not case.only_if_named],
        metavar="CASE",
        help=", ".join(CASES),
    )
    add("--modes", nargs="+", choices=MODES, default=list(MODES), help="graphed needs a GPU")
    add("--seconds", type=float, default=10, help="of timing for each cell")
    add("--profile", action="store_true", help="also print where two steps' time goes")
    args = parser.parse_args(argv)
    modes = [mode for mode in MODES if mode in args.modes and (GPU or mode != "graphed")]

    device = torch.cuda.get_device_name() if GPU else f"CPU, {torch.get_num_threads()} threads"
    print(f"{device}; torch {torch.__version__}; median milliseconds a step\n")
    print(
        "| Case | Eager | Graphed | Compiled | Peak GB | GFLOP | GFLOP/s | Floor | Best / floor |"
    )
    print("| --- |" + " ---: |" * 8, flush=True)
    notes = []
    for name in args.cases:
        found = {}
        for mode in modes:
            try:
                found[mode] = measure_apart(CASES[name], mode, args.seconds, args.profile)
            except (Exception, SystemExit) as error:
                notes.append(f"{name}, {mode}, failed: {error!r}")
        cells = [f"{1000 * found[m]['seconds']:.2f}" if m in found else "-" for m in MODES]
        if eager := found.get("eager"):
            floor, best = eager["flops"] / eager["rate"], min(x["seconds"] for x in found.values())
            cells += [f"{eager['memory'] / 1e9:.2f}", f"{eager['flops'] / 1e9:.2f}"]
            cells += [f"{eager['rate'] / 1e9:.0f}", f"{1000 * floor:.2f}", f"{best / floor:.2f}"]
            if "augment" in eager:
                notes.append(
                    f"{name}: augmentation takes {1000 * eager['augment']:.1f} ms, eagerly."
                )
        print("| " + " | ".join([name, *cells, *["-"] * (8 - len(cells))]) + " |", flush=True)
        notes += [f"{name}, {mode}:\n{x['profile']}" for mode, x in found.items() if args.profile]
    print("", *notes, sep="\n")
    sys.exit(any("failed: " in note for note in notes))


if __name__ == "__main__":
    main()
