"""Compares encoders on the same frames: a table, and five figures.

python benchmark/analyze.py runs/tov/encoder.pt dino.pth:teacher --data data --env-id Pong

FILE is SPR's or BBF's model.pt, or anything that convert_encoder.py reads, and KEY is its
--key. A random encoder of each architecture stands beside them.
"""

import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import tyro

try:
    from analyzing.figures import draw_all
    from analyzing.inputs import (
        Frames,
        choose_frames,
        find_file,
        frames_taken,
        load_encoders,
        played,
        recorded,
    )
    from analyzing.measures import Analysis, analyse, pictured, read_out
    from reporting.formats import Markdown
except ModuleNotFoundError as missing:
    sys.exit(f'error: {missing}; pip install -e ".[benchmark]"')

import linear_probe as probe

NO_DEFAULT = tyro.conf.arg(help_behavior_hint="")  # --help would show an empty one


@dataclass
class Args:
    files: Annotated[tyro.conf.Positional[list[str]], NO_DEFAULT] = field(default_factory=list)
    """the encoders, each as FILE or FILE:KEY"""
    random: Annotated[list[str], NO_DEFAULT] = field(default_factory=list)
    """more random encoders, by their --encoder"""
    script: Path | None = None
    """your copy of SPR or BBF, if it has another encoder"""
    data: Path | None = None
    """a folder of games; without it, the frames are of random play"""
    env_id: str | None = None
    """the game; by default the only one in --data, or MsPacman without it"""
    checkpoint: int | None = None
    """which of the game's files; by default the last"""
    max_frames: int = 10_000
    """rows to read"""
    samples: int = 1_024
    """observations among them"""
    stretch: int = 100
    """successive steps to compare"""
    seed: int = 1
    """of the random encoders, and of random play"""
    out: Path = Path("analysis")
    """the folder for the figures"""

    def __post_init__(self) -> None:
        if min(self.max_frames, self.samples, self.stretch) < 2 or self.seed < 0:
            sys.exit("error: --max-frames, --samples and --stretch must be at least 2; --seed, 0")
        if self.checkpoint is not None and not self.data:
            sys.exit("error: --checkpoint needs --data")
        if not set(self.random) <= probe.FEATURES.keys():
            sys.exit(f"error: --random takes {', '.join(probe.FEATURES)}")


def load_frames(args: Args, stack: int) -> Frames:
    if args.data:
        path = find_file(args.data.expanduser(), args.env_id, args.checkpoint)
        footage = recorded(path, args.max_frames, stack)
    else:
        footage = played(args.env_id or "MsPacman", args.seed, args.max_frames, stack)
    return choose_frames(footage, args.samples, args.stretch, stack)


def table_row(each: Analysis) -> dict[str, str]:
    others = ~np.eye(len(each.similarity), dtype=bool)
    spread = each.attention_spread
    return {
        "Encoder": Markdown().text(each.name),
        "Features": f"{len(each.stds):,}",
        "Effective rank": f"{each.rank:.1f}",
        "Mean std": f"{each.stds.mean():.3g}",
        "Constant": f"{(each.stds == 0).mean():.1%}",
        "Cosine": f"{each.similarity[others].mean():.4f}",
        "Centred, next step": f"{each.centred_similarity.diagonal(1).mean():.3f}",
        "Sparsity": f"{np.mean(each.sparsity):.1%}",
        "Attention spread": "-" if spread is None else f"{spread:.1%}",
        "Action F1": "-" if each.f1 is None else f"{each.f1:.3f}",
    }


def main(argv: list[str] | None = None) -> None:
    args = tyro.cli(Args, args=argv, description=__doc__)
    try:
        encoders = load_encoders(args.files, args.random, args.seed, args.script)
        frames = load_frames(args, max(map(frames_taken, encoders.values())))
    except ValueError as error:
        sys.exit(f"error: {error}".replace("with --key", "as FILE:KEY"))
    out = args.out.expanduser()
    try:
        out.resolve().mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"error: cannot write to {out} ({error}); change --out")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.allow_tf32 = False  # it would round away the smallest eigenvalues
    analyses = [analyse(name, encoder.to(device), frames) for name, encoder in encoders.items()]
    rows = [table_row(each) for each in analyses]
    Markdown().lines(list(rows[0]), [list(row.values()) for row in rows])
    if frames.actions is not None and analyses[0].f1 is not None:
        blind = read_out(torch.zeros(len(frames.actions), 1), frames.actions)
        print(f"The commonest action alone has an F1 of {blind:.3f}")
    try:
        draw_all(analyses, pictured(frames)[:, -1].numpy(), out)
    except OSError as error:
        sys.exit(f"error: cannot write to {out} ({error}); change --out")
    print(f"The figures are in {out}")


if __name__ == "__main__":
    main()
