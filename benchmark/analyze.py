"""Compares encoders on the same frames: a table, and five figures.

    python benchmark/analyze.py runs/tov/encoder.pt dino.pth:teacher --data data --env-id Pong

FILE is anything that --pretrained reads, and KEY is its --pretrained-key. A random encoder of each
architecture stands beside them.
"""

import argparse
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from analyze_figures import Analysis, draw_all
from report import print_table, text
from torch import Tensor, nn
from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import linear_probe as probe
import tov_vicreg_pretrain as pretrain

STACK = probe.STACK
PICTURED = 4  # frames in the figure of attention


class Frames(NamedTuple):
    """uint8 [N, STACK, 84, 84]."""

    samples: Tensor  # spread evenly over the data
    stretch: Tensor  # successive steps of one game


# --- The measures. Features are [N, F] ---


def covariance_spectrum(features: Tensor) -> Tensor:
    """The covariance's eigenvalues, largest first. N samples give at most N - 1."""
    centred = features.double() - features.double().mean(dim=0)
    return torch.linalg.svdvals(centred)[: len(features) - 1].square() / (len(features) - 1)


def effective_rank(spectrum: Tensor) -> float:
    """e to the entropy of the singular values (Roy and Vetterli, 2007): k, if k are equal."""
    singular_values = spectrum.sqrt()
    if not singular_values.any():
        return 0.0
    return float(torch.special.entr(singular_values / singular_values.sum()).sum().exp())


def cosine_similarities(features: Tensor) -> Tensor:
    unit = F.normalize(features.double(), dim=1)
    return unit @ unit.T


def attention_spread(attention: Tensor) -> float:
    """Over how many patches in effect [..., patches] is spread, as a share: 1 if it is uniform."""
    shares = attention / attention.sum(dim=-1, keepdim=True)
    return float(torch.special.entr(shares).sum(dim=-1).exp().mean() / shares.shape[-1])


@torch.no_grad()
def encode(encoder: nn.Module, stacks: Tensor) -> tuple[Tensor, list[float]]:
    """The features, and the share of each nonlinearity's outputs that is not positive."""
    layers = [layer for layer in encoder.modules() if isinstance(layer, nn.ReLU | nn.GELU)]
    sparsity = dict.fromkeys(layers, 0.0)

    def count(layer: nn.Module, _: tuple, output: Tensor) -> None:
        assert isinstance(layer, nn.ReLU | nn.GELU)
        sparsity[layer] += float((output <= 0).float().mean()) * len(output) / len(stacks)

    hooks = [layer.register_forward_hook(count) for layer in layers]
    device = next(encoder.parameters()).device
    batches = tqdm(stacks.split(64), "encoding", leave=False, unit="batch", mininterval=1)
    features = torch.cat([encoder(batch.to(device) / 255).cpu() for batch in batches])
    for hook in hooks:
        hook.remove()
    return features, list(sparsity.values())


@torch.no_grad()
def analyse(name: str, encoder: nn.Module, frames: Frames) -> Analysis:
    features, sparsity = encode(encoder.eval(), frames.samples)
    stretch, _ = encode(encoder, frames.stretch)
    spectrum = covariance_spectrum(features)
    attention = None
    spread = None
    if isinstance(encoder, probe.ViT):
        obs = pictured(frames).to(encoder.cls_token.device) / 255
        attention = pretrain.attention_maps(encoder, obs).cpu().numpy()
        spread = attention_spread(pretrain.class_attention(encoder, obs))
    return Analysis(
        name=name,
        spectrum=spectrum.numpy(),
        rank=effective_rank(spectrum),
        stds=features.double().std(dim=0).numpy(),
        similarity=cosine_similarities(stretch).numpy(),
        centred_similarity=cosine_similarities(stretch - stretch.mean(dim=0)).numpy(),
        sparsity=sparsity,
        attention=attention,
        attention_spread=spread,
    )


def pictured(frames: Frames) -> Tensor:
    return frames.samples[np.linspace(0, len(frames.samples) - 1, PICTURED + 2, dtype=int)[1:-1]]


def table_row(each: Analysis) -> dict[str, str]:
    others = ~np.eye(len(each.similarity), dtype=bool)
    return {
        "Encoder": text(each.name),
        "Features": f"{len(each.stds):,}",
        "Effective rank": f"{each.rank:.1f}",
        "Mean std": f"{each.stds.mean():.3g}",
        "Constant": f"{(each.stds == 0).mean():.1%}",
        "Cosine": f"{each.similarity[others].mean():.4f}",
        "Centred, next step": f"{each.centred_similarity.diagonal(1).mean():.3f}",
        "Sparsity": f"{np.mean(each.sparsity):.1%}",
        "Attention spread": "-"
        if each.attention_spread is None
        else f"{each.attention_spread:.1%}",
    }


# --- The encoders and the frames ---


def load_encoders(files: list[str], random: list[str], seed: int) -> dict[str, nn.Module]:
    encoders = {}
    architectures: list[tuple[str, int | None]] = []
    for given in files:
        path, key = Path(given).expanduser(), None
        if not path.exists() and ":" in given:
            file, _, key = given.rpartition(":")
            path = Path(file).expanduser()
        weights, name, patch_size, _ = probe.read_encoder(path, key, verbose=True)
        encoders[given], _ = probe.make_encoder(name, patch_size)
        encoders[given].load_state_dict(weights)
        architectures.append((name, patch_size))
    architectures += [(name, None) for name in random]
    for name, patch_size in architectures or [("vit", None)]:
        torch.manual_seed(seed)
        label = name if patch_size in (None, probe.PATCH_SIZE) else f"{name}{patch_size}"
        encoders[f"random {label}"], _ = probe.make_encoder(name, patch_size)
    return encoders


def find_file(data: Path, env_id: str | None, checkpoint: int | None) -> Path:
    if not (found := probe.list_data(data)):
        raise ValueError(f"{data} {probe.NO_DATA}")
    game = probe.data_name(env_id, found) if env_id else next(iter(found))
    if game not in found or (not env_id and len(found) > 1):
        raise ValueError(f"{data} holds {', '.join(found)}; name one with --env-id")
    if checkpoint not in (None, *found[game]):
        raise ValueError(f"--checkpoint must be one of {sorted(found[game])}")
    return found[game][probe.in_time_order(found[game])[-1] if checkpoint is None else checkpoint]


def load_frames(args: argparse.Namespace) -> Frames:
    if args.data:
        path = find_file(args.data.expanduser(), args.env_id, args.checkpoint)
        rows = torch.empty(min(probe.valid_rows(path), args.max_frames), 84, 84, dtype=torch.uint8)
        starts = probe.read_frames(path, rows, STACK)
        source = str(path)
    else:
        game = probe.game_name(args.env_id or "MsPacman")
        rows = torch.empty(args.max_frames, 84, 84, dtype=torch.uint8)
        starts = pretrain.play_at_random(game, args.seed, rows, STACK)
        source = f"random play of {game}"

    # The middle of the longest game: many games open with a wait in which nothing moves.
    longest = max(np.split(starts, np.flatnonzero(np.diff(starts) > 1) + 1), key=len)
    if len(longest) < 2:
        raise ValueError(f"{source} gives no two successive observations; raise --max-frames")
    stretch = longest[max(len(longest) - args.stretch, 0) // 2 :][: args.stretch]
    samples = starts[np.linspace(0, len(starts) - 1, min(args.samples, len(starts)), dtype=int)]
    print(f"{len(samples):,} samples, and a stretch of {len(stretch)} steps, from {source}\n")
    return Frames(*(rows[each[:, None] + np.arange(STACK)] for each in (samples, stretch)))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("files", nargs="*", metavar="FILE[:KEY]", help="the encoders")
    add("--random", nargs="+", default=[], choices=probe.FEATURES, help="more random encoders")
    add("--data", type=Path, help="a folder of games (default: play at random instead)")
    add("--env-id", help="the game (default: the only one in --data, or MsPacman without it)")
    add("--checkpoint", type=int, help="which of its files (default: the last)")
    add("--max-frames", type=int, default=10_000, help="rows to read (default: 10000)")
    add("--samples", type=int, default=1_024, help="observations among them (default: 1024)")
    add("--stretch", type=int, default=100, help="successive steps to compare (default: 100)")
    add("--seed", type=int, default=1, help="of the random encoders, and of random play")
    add("--out", type=Path, default=Path("analysis"), help="for the figures (default: analysis)")
    args = parser.parse_args(argv)
    if min(args.max_frames, args.samples, args.stretch) < 2 or args.seed < 0:
        parser.error("--max-frames, --samples and --stretch must be at least 2, and --seed 0")
    if args.checkpoint is not None and not args.data:
        parser.error("--checkpoint needs --data")
    try:
        encoders = load_encoders(args.files, args.random, args.seed)
        frames = load_frames(args)
    except ValueError as error:
        sys.exit(f"error: {error}".replace("with --pretrained-key", "as FILE:KEY"))
    out = args.out.expanduser()
    try:
        out.resolve().mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"error: cannot write to {out} ({error}); change --out")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.allow_tf32 = False  # it would round away the smallest eigenvalues
    analyses = [analyse(name, encoder.to(device), frames) for name, encoder in encoders.items()]
    rows = [table_row(each) for each in analyses]
    print_table(list(rows[0]), [list(row.values()) for row in rows])
    try:
        draw_all(analyses, pictured(frames)[:, -1].numpy(), out)
    except OSError as error:
        sys.exit(f"error: cannot write to {out} ({error}); change --out")
    print(f"The figures are in {out}")


if __name__ == "__main__":
    main()
