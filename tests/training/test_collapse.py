"""Pretraining on real frames keeps its features apart, and says so when it has not."""

from pathlib import Path

import numpy as np
import pytest
import torch
import toys
from short_runs import SMALL_VIT, curve, pretrain, results, signal_at, train
from spies import Spy, shrink_pretraining

DEFAULT_UPDATES = 1920  # of a run without --data
UPDATES = 24  # that a test waits for


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    """Flags that read 100 frames of random play from each of three games."""
    folder = tmp_path_factory.mktemp("played")
    for game in "Breakout", "MsPacman", "Pong":
        frames = torch.empty(100, 84, 84, dtype=torch.uint8)
        pretrain.play_at_random(game, seed=0, out=frames, span=3)
        toys.write_data(folder / game, 0, observation=frames.numpy())
    return f"--data {folder} --max-frames 100"


def first_updates(ssl, flags, batch_size, monkeypatch):
    """The representations early in a run that has the default run's rates, and a smaller batch."""
    updates = Spy(monkeypatch).watch(pretrain.Agent, "update")
    rate = pretrain.BASE_RATES[ssl] * 512 / batch_size
    epochs = DEFAULT_UPDATES * batch_size // 280  # the data makes about 280 samples
    size = f"--batch-size {batch_size} --learning-rate {rate} --epochs {epochs}"
    with pytest.raises(SystemExit, match="143"):
        train("pretrain", f"--ssl {ssl} {size} {flags}", each_step=signal_at(UPDATES))
    return [call.result[1] for call in updates]


def spread_stays(representations):
    """Within a factor of two. A CNN's biases can swell while its spread stays, so test both."""
    first = torch.cat(representations[:4])
    last = torch.cat(representations[-4:])
    ratio = last.std(dim=0).mean() / first.std(dim=0).mean()
    return bool(0.5 < ratio < 2 and not pretrain.is_collapsed(last))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ssl", "encoder", "batch_size"),
    [
        *((ssl, SMALL_VIT, 8) for ssl in pretrain.BASE_RATES),
        ("tov-vicreg", "--encoder nature", 8),
        ("tov-vicreg", "--encoder der", 8),
        ("tov-vicreg", "--encoder resnet", 3),
    ],
)
def test_the_spread_stays_at_the_default_rates(ssl, encoder, batch_size, played, monkeypatch):
    assert spread_stays(first_updates(ssl, f"{played} {encoder}", batch_size, monkeypatch))


@pytest.mark.slow
def test_without_clipping_it_does_not(played, monkeypatch):
    flags = f"{played} {SMALL_VIT} --no-clip-gradients"
    assert not spread_stays(first_updates("tov-vicreg", flags, 8, monkeypatch))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "collapsed"),
    [
        ("--ssl tov-vicreg", False),
        ("--ssl tov-vicreg --no-clip-gradients --learning-rate 5", True),
        ("--ssl dino", False),
        ("--ssl dino --learning-rate 2", True),
    ],
)
def test_a_collapsed_run_says_so_last_and_in_its_results(flags, collapsed, played, capsys):
    flags = f"{played} {SMALL_VIT} --games Breakout --batch-size 4 --epochs 1 {flags}"
    for _ in "trained", "repeated":
        train("pretrain", flags)
        assert ("COLLAPSED" in capsys.readouterr().out.splitlines()[-1]) == collapsed
        assert results()["metrics"]["diagnostics/collapsed"] == collapsed


@pytest.mark.parametrize("scale", [1e-4, 1, 1e4])
def test_collapse_does_not_depend_on_the_scale(scale):
    features = torch.randn(64, 10)
    assert not pretrain.is_collapsed(scale * (features + 3))
    assert pretrain.is_collapsed(scale * (features + 300))
    assert pretrain.is_collapsed(0 * features)


def test_agreement_is_the_correlation_whatever_the_means():
    signal, noise = torch.randn(2, 4000, 8)
    offset = 10 * torch.randn(8)
    assert pretrain.agreement(signal + offset, signal) == pytest.approx(1)
    assert pretrain.agreement(signal + offset, noise + offset) == pytest.approx(0, abs=0.02)
    assert pretrain.agreement(signal, signal + noise) == pytest.approx(np.sqrt(0.5), abs=0.02)
    assert pretrain.agreement(torch.ones(4, 8), torch.ones(4, 8)) == 0


@pytest.mark.parametrize("ssl", pretrain.BASE_RATES)
def test_each_method_logs_the_agreement_of_its_two_views(ssl, monkeypatch):
    toys.write_data(Path("data/Pong"), 0, **toys.moving_block(30))
    shrink_pretraining(monkeypatch)
    spy = Spy(monkeypatch)
    agreements = spy.watch(pretrain, "agreement")
    updates = spy.watch(pretrain.Agent, "update")
    train("pretrain", f"--ssl {ssl} {SMALL_VIT} --max-frames 12 --epochs 1")
    first = agreements[0]
    assert torch.equal(first.z_a, updates[0].result[2])
    assert first.z_b.shape == first.z_a.shape and not torch.equal(first.z_a, first.z_b)
    assert curve("diagnostics/agreement")[0] == (1, pytest.approx(float(first.result)))
