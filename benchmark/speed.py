"""Times the real training step of each script, inside its own main, on the device that is here.

python benchmark/speed.py

The floor is the step's counted FLOPs at the best rate that large matrix products and convolutions
reach beside it.
"""

import sys
from dataclasses import dataclass, field
from typing import Any

import torch
import tyro
from timing.measure import GPU, MODES, Case, measure_apart

SPR = "--learning-starts 200"
DER = "--learning-starts 200 --encoder der"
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


COLUMNS = "Eager", "Graphed", "Compiled", "Peak GB", "GFLOP", "GFLOP/s", "Floor", "Best / floor"
CaseName: Any = tyro.extras.literal_type_from_choices(CASES)
Mode: Any = tyro.extras.literal_type_from_choices(MODES)


@dataclass
class Args:
    cases: list[CaseName] = field(
        default_factory=lambda: [name for name, case in CASES.items() if not case.only_if_named]
    )
    """the steps to time"""
    modes: list[Mode] = field(default_factory=lambda: list(MODES))
    """graphed needs a GPU"""
    seconds: float = 10
    """of timing for each cell"""
    profile: bool = False
    """also print where two steps' time goes"""


def cells(found: dict[str, dict[str, Any]]) -> list[str]:
    """One case's COLUMNS, from what was measured in each mode. Only an eager run counts FLOPs."""
    times = [f"{1000 * found[mode]['seconds']:.2f}" if mode in found else "-" for mode in MODES]
    if not (eager := found.get("eager")):
        return times + ["-"] * (len(COLUMNS) - len(times))
    floor = eager["flops"] / eager["rate"]
    best = min(each["seconds"] for each in found.values())
    return [
        *times,
        f"{eager['memory'] / 1e9:.2f}",
        f"{eager['flops'] / 1e9:.2f}",
        f"{eager['rate'] / 1e9:.0f}",
        f"{1000 * floor:.2f}",
        f"{best / floor:.2f}",
    ]


def main(argv: list[str] | None = None) -> None:
    args = tyro.cli(Args, args=argv, description=__doc__)
    modes = [mode for mode in MODES if mode in args.modes and (GPU or mode != "graphed")]

    device = torch.cuda.get_device_name() if GPU else f"CPU, {torch.get_num_threads()} threads"
    print(f"{device}; torch {torch.__version__}; median milliseconds a step\n")
    print(f"| Case | {' | '.join(COLUMNS)} |")
    print("| --- |" + " ---: |" * len(COLUMNS), flush=True)
    notes = []
    failures = []
    for name in args.cases:
        found = {}
        for mode in modes:
            try:
                found[mode] = measure_apart(CASES[name], mode, args.seconds, args.profile)
            except (Exception, SystemExit) as error:
                failures.append(f"{name}, {mode}, failed: {error!r}")
        print(f"| {name} | {' | '.join(cells(found))} |", flush=True)
        for mode, each in found.items():
            if "augment" in each:
                notes.append(f"{name}, {mode}: augmentation takes {1000 * each['augment']:.1f} ms.")
            if args.profile:
                notes.append(f"{name}, {mode}:\n{each['profile']}")
    print("", *notes, *failures, sep="\n")
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
