"""Which tensor reaches which argument of each loss: the prediction first, and then its target."""

import pytest
import torch
from short_runs import SCRIPTS, SMALL_VIT, pretrain, train
from spies import shrink_pretraining

pytestmark = pytest.mark.usefixtures("toy_world")


def first_two_arguments(script, function, monkeypatch):
    """For each call, whether they have a gradient. Only the online networks give one."""
    seen = []
    loss = getattr(script, function)

    def watched(first, second, *rest):
        seen.append((first.requires_grad, second.requires_grad))
        assert first.shape[-2:] == second.shape[-2:] and not torch.equal(first, second)
        return loss(first, second, *rest)

    monkeypatch.setattr(script, function, watched)
    return seen


@pytest.mark.parametrize("name", ["spr", "bbf", "sac"])
@pytest.mark.parametrize("ssl", ["byol", "barlow", "vicreg", "infonce", "sigreg"])
def test_the_agents(name, ssl, monkeypatch):
    seen = first_two_arguments(SCRIPTS[name], f"{ssl}_loss", monkeypatch)
    train(name, f"--ssl {ssl} --total-timesteps {32 if name == 'sac' else 30}")
    assert set(seen) == {(True, False)}


def test_playvirtuals_cycle(monkeypatch):
    seen = first_two_arguments(SCRIPTS["sac"], "byol_loss", monkeypatch)
    train("sac", "--ssl playvirtual --total-timesteps 32")
    assert seen == [(True, False)] * 2


@pytest.mark.parametrize("ssl", ["moco", "dino"])
def test_pretraining(ssl, monkeypatch):
    shrink_pretraining(monkeypatch)
    seen = first_two_arguments(pretrain, f"{ssl}_loss", monkeypatch)
    train("pretrain", f"--ssl {ssl} {SMALL_VIT} --max-frames 6 --batch-size 2 --epochs 1")
    assert set(seen) == {(True, False)}
