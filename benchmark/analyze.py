"""Compares encoders on the same frames: a table, and five figures.

    python benchmark/analyze.py runs/tov/encoder.pt dino.pth:teacher --data data --env-id Pong

FILE is SPR's or BBF's model.pt, or anything that --pretrained reads, and KEY is its
--pretrained-key. A random encoder of each architecture stands beside them.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from analyze_figures import Analysis, draw_all
from report import print_table, text
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "extras"))
import bbf_ssl_atari as bbf
import linear_probe as probe
import spr_ssl_atari as spr
import tov_vicreg_pretrain as pretrain

PICTURED = 4  # frames in the figure of attention
TRAINING_SHARE = 0.8  # of the samples, the earliest, for the read-out


class Frames(NamedTuple):
    """uint8 [N, frames, 84, 84], with as many frames as any of the encoders takes."""

    samples: Tensor  # spread evenly over the data
    stretch: Tensor  # successive steps of one game
    actions: Tensor | None = None  # [N], taken at the samples' newest frames, if the data has them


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


def read_out(features: Tensor, actions: Tensor) -> float | None:
    """The F1 on later samples of a ridge regression from standardised features to the actions."""
    known = actions != probe.NO_ACTION
    features = features[known]
    actions = actions[known]
    cut = int(TRAINING_SHARE * len(actions))
    if cut < 2:
        return None
    standardizer = probe.Standardizer(features.shape[1])
    standardizer.fit(features[:cut])
    x = standardizer(features).double()
    kernel = x @ x[:cut].T / x.shape[1]  # [N, cut]; a ridge of 1 then suits any number of features
    targets = F.one_hot(actions)[:cut].double()
    shares = targets.mean(dim=0)
    weights = torch.linalg.solve(kernel[:cut] + torch.eye(cut), targets - shares)
    return probe.weighted_f1((kernel[cut:] @ weights + shares).argmax(dim=1), actions[cut:])


class Sparsity(TorchFunctionMode):
    """Notes the share of each ReLU's or GELU's outputs that is not positive, module or not."""

    def __init__(self) -> None:
        super().__init__()
        self.shares: list[float] = []

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if func.__name__ in ("relu", "relu_", "gelu"):
            self.shares.append(float((output <= 0).float().mean()))
        return output


def frames_taken(encoder: nn.Module) -> int:
    return spr.STACK if isinstance(encoder, (spr.Encoder, *bbf.ENCODERS.values())) else probe.STACK


@torch.no_grad()
def encode(encoder: nn.Module, stacks: Tensor) -> tuple[Tensor, list[float]]:
    """The features of each stack's newest frames, and each nonlinearity's sparsity."""
    device = next(encoder.parameters()).device
    features = []
    shares = []
    batches = stacks[:, -frames_taken(encoder) :].split(64)
    for batch in probe.progress(batches, "encoding", leave=False, unit="batch"):
        with Sparsity() as sparsity:
            features.append(encoder(batch.to(device) / 255).flatten(1).cpu())
        shares.append(np.multiply(sparsity.shares, len(batch) / len(stacks)))
    return torch.cat(features), np.sum(shares, axis=0).tolist()


@torch.no_grad()
def analyse(name: str, encoder: nn.Module, frames: Frames) -> Analysis:
    features, sparsity = encode(encoder.eval(), frames.samples)
    stretch, _ = encode(encoder, frames.stretch)
    spectrum = covariance_spectrum(features)
    attention = None
    spread = None
    if isinstance(encoder, probe.ViT):
        obs = pictured(frames)[:, -probe.STACK :].to(encoder.cls_token.device) / 255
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
        f1=None if frames.actions is None else read_out(features, frames.actions),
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
        "Action F1": "-" if each.f1 is None else f"{each.f1:.3f}",
    }


# --- The encoders and the frames ---


def architecture(name: str, patch_size: int | None) -> tuple[str, Callable]:
    """The label of one of --pretrained's encoders, and a function that makes it."""
    label = name if patch_size in (None, probe.PATCH_SIZE) else f"{name}{patch_size}"
    return label, lambda: probe.make_encoder(name, patch_size)[0]


def read_encoder(path: Path, key: str | None) -> tuple[dict[str, Tensor], str, Callable]:
    """A file's weights, and their architecture."""
    saved = probe.load_foreign(path)
    flags = saved["args"] if "script" in saved else {}
    if "dormant_threshold" not in flags:  # which only SPR and BBF have
        weights, name, patch_size, _ = probe.read_encoder(path, key, verbose=True)
        return weights, *architecture(name, patch_size)
    prefix = "weights.encoder." if "weights" in saved else "agent.online.encoder."  # a checkpoint's
    tensors = probe.named_tensors(saved)
    weights = {name.removeprefix(prefix): x for name, x in tensors if name.startswith(prefix)}
    if "agent" not in flags:
        return weights, "spr", spr.Encoder
    encoder = bbf.ENCODERS[bbf.AGENTS[flags["agent"]].encoder]
    return weights, f"{flags['agent']}, width {flags['width']}", partial(encoder, flags["width"])


def load_encoders(files: list[str], random: list[str], seed: int) -> dict[str, nn.Module]:
    encoders = {}
    makers = {}
    for given in files:
        path, key = Path(given).expanduser(), None
        if not path.exists() and ":" in given:
            file, _, key = given.rpartition(":")
            path = Path(file).expanduser()
        weights, label, make = read_encoder(path, key)
        makers[label] = make
        encoders[given] = make()
        try:
            encoders[given].load_state_dict(weights)
        except RuntimeError:
            raise ValueError(f"{path} is from a script with another encoder than {label}") from None
    makers |= dict(architecture(name, None) for name in random or ([] if files else ["vit"]))
    for label, make in makers.items():
        torch.manual_seed(seed)
        encoders[f"random {label}"] = make()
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


def allocate(rows: int) -> Tensor:
    probe.require_memory(rows * 84 * 84, torch.device("cpu"), "--max-frames")
    return torch.empty(rows, 84, 84, dtype=torch.uint8)


def load_frames(args: argparse.Namespace, stack: int) -> Frames:
    actions = None
    if args.data:
        path = find_file(args.data.expanduser(), args.env_id, args.checkpoint)
        rows = allocate(min(probe.valid_rows(path), args.max_frames))
        starts = probe.read_frames(path, rows, stack)
        source = str(path)
        if probe.beside(path, "action").exists():
            actions = torch.as_tensor(probe.read_column(path, "action").astype(np.int64))
    else:
        game = probe.game_name(args.env_id or "MsPacman")
        rows = allocate(args.max_frames)
        starts = pretrain.play_at_random(game, args.seed, rows, stack)
        source = f"random play of {game}"

    # The middle of the longest game: many games open with a wait in which nothing moves.
    longest = max(np.split(starts, np.flatnonzero(np.diff(starts) > 1) + 1), key=len)
    if len(longest) < 2:
        raise ValueError(f"{source} gives no two successive observations; raise --max-frames")
    stretch = longest[max(len(longest) - args.stretch, 0) // 2 :][: args.stretch]
    samples = starts[np.linspace(0, len(starts) - 1, min(args.samples, len(starts)), dtype=int)]
    print(f"{len(samples):,} samples, and a stretch of {len(stretch)} steps, from {source}\n")
    return Frames(
        samples=rows[samples[:, None] + np.arange(stack)],
        stretch=rows[stretch[:, None] + np.arange(stack)],
        actions=None if actions is None else actions[samples + stack - 1],
    )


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
        frames = load_frames(args, max(map(frames_taken, encoders.values())))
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
