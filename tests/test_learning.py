"""Each script learns a toy task through its real main."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import toys
from short_runs import SMALL_VIT, curve, flatten, pretrain, results, sac, signal_at, spr, train

pytestmark = pytest.mark.usefixtures("toy_world")
BANDIT = "--gamma 0 --learning-rate 1e-3 --buffer-size 1000 --eval-episodes 5"


def record_updates(script, monkeypatch):
    losses, update = [], script.Agent.update
    monkeypatch.setattr(script.Agent, "update", lambda *x: losses.append(update(*x)) or losses[-1])
    return lambda tag: np.array([float(each[tag]) for each in losses])


@pytest.mark.parametrize("ssl", ["byol", "barlow", "vicreg"])
def test_spr(ssl, monkeypatch):
    history = record_updates(spr, monkeypatch)
    flags = "--total-timesteps 250 --learning-starts 99 --batch-size 16 --jumps 1 --n-step 1"
    run = train("spr", f"--ssl {ssl} {BANDIT} {flags}")
    assert np.mean(results()["returns"]) >= 18  # of 20; blind play gets 0
    # No more can be asked of VICReg: 16 samples cannot decorrelate 512 features below about 42.
    assert history("losses/ssl")[-20:].mean() < history("losses/ssl")[0]
    assert run.agent.transition.bn.bias.any()  # it starts at 0, and only the SSL loss reaches it


def test_rainbow():
    train("rainbow", f"{BANDIT} --total-timesteps 400 --batch-size 16 --n-step 1")
    assert np.mean(results()["returns"]) >= 18


def test_sac(monkeypatch):
    history = record_updates(sac, monkeypatch)
    flags = "--total-timesteps 600 --learning-starts 100 --action-repeat 1 --batch-size 32"
    train("sac", f"{BANDIT} {flags} --filters 8 --hidden-width 64 --eval-every 1000")
    assert np.mean(results()["returns"]) >= 16  # of 20; blind play gets 0
    assert history("losses/prediction")[-20:].mean() < 0.5 * history("losses/prediction")[0]


@pytest.mark.parametrize(
    ("ssl", "flags"),
    [("tov-vicreg", "--batch-size 8"), ("vicreg", "--batch-size 8"), ("moco", "--batch-size 32")],
)
def test_pretraining_lowers_its_loss_without_collapsing(ssl, flags):
    toys.write_data(Path("scenes/Pong"), 0, **toys.scenes(300))
    flags += " --data scenes --max-frames 300 --epochs 4 --learning-rate 20"
    run = train("pretrain", f"--ssl {ssl} {flags}")
    (_, first), *_, (_, last) = curve("losses/total")
    assert last < first
    spread = curve("diagnostics/representation_std")
    assert spread[-1][1] > 0.3 * spread[0][1]
    assert results()["metrics"]["diagnostics/representation_srank"] >= 5
    # For unrelated views, invariance is twice the variance. Four scenes can make three of a
    # batch's seven directions agree, which leaves 4 / 7 of that; we ask for halfway there.
    if ssl != "moco":
        invariance, std = (
            np.array(curve(tag))[-5:, 1]
            for tag in ("losses/invariance", "diagnostics/embedding_std")
        )
        assert invariance.mean() < (1 + 4 / 7) / 2 * 2 * (std**2).mean()
    saved = torch.load("run/encoder.pt", weights_only=True)["weights"]
    torch.testing.assert_close(saved, run.agent.method.backbone.state_dict())
    size = len(flatten(run.agent.method.backbone))
    assert not torch.equal(flatten(run.agent)[:size], run.initial[:size])


def test_dino_leaves_its_plateau(monkeypatch):
    """Its loss first rises to that of a uniform guess, ln 1024, for as long as the teacher lags."""

    def one_block(_, patch_size):
        vit = pretrain.ViT(patch_size)
        del vit.blocks[1:]
        return vit, 192

    monkeypatch.setattr(pretrain, "make_encoder", one_block)
    monkeypatch.setattr(pretrain, "DINOHead", partial(pretrain.DINOHead, hidden=128, narrow=32))
    toys.write_data(Path("scenes/Pong"), 0, **toys.scenes(300))
    flags = "--data scenes --max-frames 300 --batch-size 16 --epochs 45 --learning-rate 0.01"
    with pytest.raises(SystemExit, match="143"):
        train("pretrain", f"--ssl dino {SMALL_VIT} {flags}", each_step=signal_at(261))
    assert np.mean([loss for _, loss in curve("losses/total")[-3:]]) < np.log(1024) - 1
    spread = curve("diagnostics/representation_std")
    assert spread[-1][1] > spread[0][1]


@pytest.mark.parametrize(
    "flags", ["--learning-rate 0.1", "--learning-rate 0.02 --no-freeze-encoder"]
)
def test_probe(flags):
    run = train("probe", f"--train-size 200 --test-size 50 --batch-size 20 --epochs 20 {flags}")
    assert results()["f1"] > 0.95
    assert results()["f1_majority"] < 0.5 and results()["f1_random"] < 0.4
    size = len(flatten(run.agent.encoder))
    assert torch.equal(flatten(run.agent.encoder), run.initial[:size]) == ("no-freeze" not in flags)
