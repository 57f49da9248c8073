"""Measures an encoder for analyze.py. Features are [N, F]."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

import linear_probe as probe
from analyzing.inputs import Frames, frames_taken

PICTURED = 4  # frames in the figure of attention
TRAINING_SHARE = 0.8  # of the samples, the earliest, for the read-out


class Analysis(NamedTuple):
    name: str
    spectrum: np.ndarray  # the covariance's eigenvalues
    rank: float
    stds: np.ndarray  # of each feature
    similarity: np.ndarray  # [steps, steps]
    centred_similarity: np.ndarray  # the same, after taking away the stretch's mean
    sparsity: list[float]  # of each nonlinearity, in order
    attention: np.ndarray | None  # a ViT's: [frames, heads, 84, 84], from 0 to 1
    attention_spread: float | None
    f1: float | None  # of a linear read-out of the actions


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


def class_attention(vit: Any, obs: Tensor) -> Tensor:
    """The class token's attention to each patch in the last block: [B, heads, patches]."""
    q, k, _ = vit.blocks[-1].qkv(vit.tokens(obs))
    scores = q[:, :, :1] @ k.mT / math.sqrt(q.shape[-1])
    return scores.softmax(dim=3)[:, :, 0, 1:]


def attention_maps(vit: Any, obs: Tensor) -> Tensor:
    """That attention as pictures [B, heads, 84, 84], from 0 at a map's least to 1 at its most."""
    attention = class_attention(vit, obs)
    attention = attention - attention.amin(dim=2, keepdim=True)  # it is often nearly uniform
    attention = attention / attention.amax(dim=2, keepdim=True).clamp(min=1e-12)
    patch = vit.patch_embed["proj"].stride[0]
    maps = attention.unflatten(2, (84 // patch, -1))
    unseen = 84 % patch  # the last rows and columns fill no patch
    return F.pad(F.interpolate(maps, scale_factor=patch), (0, unseen, 0, unseen))


def pictured(frames: Frames) -> Tensor:
    return frames.samples[np.linspace(0, len(frames.samples) - 1, PICTURED + 2, dtype=int)[1:-1]]


@torch.no_grad()
def analyse(name: str, encoder: nn.Module, frames: Frames) -> Analysis:
    features, sparsity = encode(encoder.eval(), frames.samples)
    stretch, _ = encode(encoder, frames.stretch)
    spectrum = covariance_spectrum(features)
    attention = None
    spread = None
    if isinstance(encoder, probe.ViT):
        obs = pictured(frames)[:, -probe.STACK :].to(encoder.cls_token.device) / 255
        attention = attention_maps(encoder, obs).cpu().numpy()
        spread = attention_spread(class_attention(encoder, obs))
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
