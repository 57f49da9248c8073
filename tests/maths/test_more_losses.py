"""InfoNCE and SIGReg: outside values, values worked out by hand, and their place in each agent."""

import math

import pytest
import torch
from reference_values import cases, match, read
from short_runs import SCRIPTS, curve, spr
from spies import Spy, all_differ


@cases("more_losses*.json")
@pytest.mark.parametrize("name", ["infonce", "sigreg_statistic_of_z_a", "sigreg"])
def test_the_reference_values(name, case):
    settings, tensors, expected = read(case)
    ours = {"temperature": spr.TEMPERATURE, "sigreg_lambda": spr.SIGREG_LAMBDA, "knots": spr.KNOTS}
    assert settings == ours | {"t_max": 3}
    z_b = tensors["z_a"] + tensors["noise"]
    z_a = tensors["z_a"].requires_grad_()
    mask, directions = tensors["mask"], tensors["directions"]
    values = {
        "infonce": spr.infonce_loss(z_a, z_b, mask),
        "sigreg_statistic_of_z_a": spr.epps_pulley(z_a, mask, directions),
        "sigreg": spr.sigreg_loss(z_a, z_b, mask, directions),
    }[name]
    match(values, expected[name])
    match(torch.autograd.grad(values.sum(), z_a)[0].norm(), expected[f"{name}_grad_norm"])


def test_infonce_is_ln_n_at_chance_and_0_for_an_empty_jump():
    alike = torch.ones(3, 8, 4)
    mask = (torch.arange(8) < torch.tensor([[8], [3], [0]])).float()
    match(spr.infonce_loss(alike, alike, mask), [math.log(8), math.log(3), 0])


def test_a_standard_normal_sample_has_a_statistic_of_about_1():
    """Its expectation is the integral of (1 - exp(-t^2)) exp(-t^2 / 2): 1.06, less the tails."""
    statistic = spr.epps_pulley(torch.randn(40, 64, 200), torch.ones(40, 64), torch.eye(200))
    assert statistic.mean() == pytest.approx(math.sqrt(2 * math.pi) * (1 - 3**-0.5), abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["spr", "bbf", "sac"])
@pytest.mark.parametrize("ssl", ["infonce", "sigreg"])
def test_each_agent_sums_them_by_equation_10(name, ssl, toy_world, monkeypatch):
    spy = Spy(monkeypatch)
    calls = spy.watch(SCRIPTS[name], f"{ssl}_loss")
    agent = spy.train(name, f"--ssl {ssl}").agent
    now, *later = calls[-1].result
    assert len(later) == 2 and all(call.mask.all() for call in calls)
    tag = "losses/prediction" if name == "sac" else "losses/ssl"
    assert curve(tag)[-1][1] == pytest.approx(float(now + sum(later) / 2))
    assert bool(list(agent.predictor.parameters())) == (ssl == "infonce")
    if ssl == "sigreg":
        assert calls[0].directions.shape[1] == 256
        assert all_differ([call.directions for call in calls])
