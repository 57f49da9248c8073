"""gradients/rl and gradients/ssl: what they measure, and that measuring changes nothing."""

import pytest
import torch
from short_runs import SCRIPTS, curve, events, measure_gradients_every, train
from spies import Spy

pytestmark = [pytest.mark.usefixtures("toy_world"), pytest.mark.parametrize("name", ["spr", "bbf"])]


def test_each_is_the_norm_of_a_weighted_terms_gradient_at_the_encoder(name, monkeypatch):
    def random_state(_):
        return torch.get_rng_state()

    calls = Spy(monkeypatch).watch(SCRIPTS[name].Agent, "loss", note=random_state)
    agent = train(name, "--ssl vicreg --ssl-weight 0.25").agent.train()
    last = calls[-1]  # the measurement, which follows the last update

    for term, weight in ("rl", 1), ("ssl", 0.25):
        torch.set_rng_state(last.note)  # for the same augmentation
        losses, _ = agent.loss(last.replay, last.batch)
        agent.zero_grad()
        losses[term].backward()
        gradient = torch.cat([p.grad.flatten() for p in agent.online.encoder.parameters()])
        norm = weight * float(gradient.norm())
        assert norm > 0
        assert curve(f"gradients/{term}") == [(35, pytest.approx(norm, rel=1e-4))]


def test_the_last_jumps_embeddings_are_measured_and_cost_the_update_nothing(name, monkeypatch):
    spy = Spy(monkeypatch)
    losses = spy.watch(SCRIPTS[name], "barlow_loss")
    measured = spy.watch(SCRIPTS[name], "embedding_metrics")
    train(name, "--ssl barlow --batch-size 6")
    (call,) = measured
    assert torch.equal(call.predicted, losses[-1].z_a[-1])
    assert torch.equal(call.observed, losses[-1].z_b[-1])
    for tag, value in call.result.items():
        assert curve(tag) == [(35, pytest.approx(float(value)))]


def test_the_spread_runs_from_0_to_1_at_any_scale(name):
    opposite = 50 * torch.tensor([[1.0, 0], [-3, 0]])
    parallel = torch.tensor([[1.0, 1], [2, 2]])
    metrics = SCRIPTS[name].embedding_metrics(opposite, parallel)
    assert metrics["diagnostics/prediction_spread"] == pytest.approx(1)
    assert metrics["diagnostics/target_spread"] == pytest.approx(0, abs=1e-6)
    assert metrics["diagnostics/agreement"] == pytest.approx(-(0.5**0.5))


@pytest.mark.slow
@pytest.mark.parametrize("ssl", ["byol", "sigreg"])
def test_measuring_changes_no_weight_and_no_random_number(name, ssl, monkeypatch):
    seldom = train(name, f"--ssl {ssl}", "seldom").agent
    measure_gradients_every(1, name, monkeypatch)
    often = train(name, f"--ssl {ssl}", "often").agent
    assert len(curve("gradients/ssl", "often")) > 5
    torch.testing.assert_close(often.state_dict(), seldom.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
def test_they_come_every_250_steps_of_learning_and_at_the_last(name, monkeypatch):
    monkeypatch.setattr(SCRIPTS[name].Agent, "update", lambda *_: {"losses/rl": 1})
    train(name, "--ssl none --learning-starts 300 --total-timesteps 760")
    assert [step for step, _ in curve("gradients/rl")] == [500, 750, 760]
    assert "gradients/ssl" not in events().Tags()["scalars"]


def test_a_copy_with_a_frozen_encoder_still_trains(name, edit):
    edit(name, ("        self.to(device)\n", "        self.online.encoder.requires_grad_(False)\n"))
    train(name)
    assert curve("losses/ssl") and "gradients/rl" not in events().Tags()["scalars"]
