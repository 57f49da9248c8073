"""The figures that a run publishes, against values worked out by hand."""

import time
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from short_runs import SCRIPTS, bbf, curve, parse, pretrain, probe, results, signal_at, spr, train
from spies import Spy

# Eight states, whose first three features are orthogonal and equally large. The rest are 0.
FEATURES = torch.eye(8) * (torch.arange(8) < 3)
REPLAY = SimpleNamespace(priorities=torch.ones(8), plain_obs=lambda rows: rows)


def test_srank_keeps_99_percent():
    assert spr.srank(torch.tensor([60, 30, 9.1, 0.9]).diag()) == 3
    assert spr.srank(torch.tensor([60, 30, 8.9, 1.1]).diag()) == 4
    assert spr.srank(torch.ones(9, 5)) == 1


def test_a_unit_is_dormant_by_its_mean_magnitude_beside_its_layers():
    activations = torch.tensor([[0.0, 0.04, 0.06, 7.9], [0.0, -0.04, 0.06, 7.9]])  # mean 2
    assert spr.dormant_share(activations, 0.025) == 0.5


def test_each_of_sprs_layers_is_logged_under_its_own_name():
    """One unit of the value stream is alive, and two of the advantage stream."""
    network = spr.QNetwork(actions=2)
    network.encoder.forward = lambda rows: FEATURES[rows]
    for stream, alive in (network.value, 1), (network.advantage, 2):
        stream.fc1 = spr.NoisyLinear(8, 4).requires_grad_(False)
        stream.fc1.weight_mu.copy_(torch.eye(4, 8) * (torch.arange(8) < alive))
        stream.fc1.bias_mu.fill_(-0.5)  # so that only after the ReLU are the others 0
    assert spr.diagnose(network, REPLAY, threshold=0.025) == {
        "diagnostics/srank_encoder": 3,
        "diagnostics/srank_value": 1,
        "diagnostics/srank_advantage": 2,
        "diagnostics/dormant_encoder": 5 / 8,
        "diagnostics/dormant_value": 3 / 4,
        "diagnostics/dormant_advantage": 2 / 4,
    }


def test_each_of_bbfs_layers_is_logged_under_its_own_name():
    network = SimpleNamespace(
        encoder=lambda rows: FEATURES[rows], project=lambda h: h[:, 1:5] - 0.5
    )
    assert bbf.diagnose(network, REPLAY, threshold=0.025) == {
        "diagnostics/srank_encoder": 3,
        "diagnostics/srank_hidden": 2,
        "diagnostics/dormant_encoder": 5 / 8,
        "diagnostics/dormant_hidden": 2 / 4,
    }


def test_pretrainings_representations_and_embeddings():
    y = torch.tensor([[9.0, 7], [10, 7], [11, 7]])  # deviations 1 and 0; rank 1 once centred
    z = torch.tensor([[-4.0, 2], [0, -4], [4, 2]])  # 4 and the root of 12
    losses = {"total": torch.tensor(3.0), "balanced_accuracy": torch.tensor(0.5)}
    assert pretrain.diagnostics(losses, y, z, rank=True) == {
        "losses/total": 3,
        "diagnostics/balanced_accuracy": 0.5,
        "diagnostics/collapsed": 0,
        "diagnostics/representation_std": 0.5,
        "diagnostics/representation_srank": 1,
        "diagnostics/embedding_std": pytest.approx((4 + 12**0.5) / 2),
        "diagnostics/embedding_srank": 2,
    }


@pytest.mark.parametrize("name", ["spr", "bbf"])
def test_the_largest_priority(name):
    replay = SimpleNamespace(priorities=torch.tensor([0, 3.0, 1]), plain_obs=lambda rows: rows)
    agent = torch.nn.Module()
    agent.online = lambda rows: torch.zeros(len(rows), 1, 1)
    agent.atoms = torch.ones(1)
    assert SCRIPTS[name].replay_metrics(agent, replay)["charts/max_priority"] == 3


def test_seconds_add_up_over_a_runs_starts_and_speed_leaves_out_the_pause(toy_world, monkeypatch):
    """By the script's clock, each of the ten steps takes 4 seconds, and the pause an hour."""
    clock = SimpleNamespace(now=1000.0, time=lambda: clock.now, time_ns=time.time_ns)
    monkeypatch.setattr(SCRIPTS["probe"], "time", clock)

    def four_seconds(run, agent):
        clock.now += 4
        signal_at(7)(run, agent)

    with pytest.raises(SystemExit):
        train("probe", each_step=four_seconds)
    assert torch.load("run/checkpoint.pt", weights_only=True)["seconds"] == 28
    clock.now += 3600
    train("probe", each_step=four_seconds)
    assert results()["seconds"] == 40
    assert curve("charts/SPS") == [(10, 0.25)]


@pytest.mark.parametrize("name", ["spr", "bbf"])
@pytest.mark.parametrize(("total", "interval"), [(20_000, 2_000), (125_000, 10_000)])
def test_diagnostics_come_ten_times_or_every_10_000_steps(
    name, total, interval, toy_world, monkeypatch
):
    """The loop is shown only the steps that end a thousand."""
    script = SCRIPTS[name]

    def every_thousandth(run, total, *_, **__):
        run.total = total
        run.eval_every = None
        for run.step in range(1000, total + 1, 1000):
            yield 30

    monkeypatch.setattr(script.Run, "steps", every_thousandth)
    monkeypatch.setattr(script.Run, "bar", mock.Mock(), raising=False)
    monkeypatch.setattr(script.Agent, "update", lambda *_: {"losses/rl": 1})
    for measurement in "replay_metrics", "measure_gradients":
        monkeypatch.setattr(script, measurement, lambda *_: {})
    Spy(monkeypatch).watch(script, "diagnose", stub=lambda _: {"diagnostics/any": 1})
    train(name, f"--total-timesteps {total}")
    assert [step for step, _ in curve("diagnostics/any")] == [
        *range(interval, total, interval),
        total,
    ]


def test_the_probes_baselines():
    """Action 0 is the commonest in training, and a quarter of the test set."""
    test_labels = (torch.arange(8000) % 4 > 0).long()
    data = SimpleNamespace(labels=torch.cat([torch.zeros(20).long(), test_labels]))
    agent = SimpleNamespace(
        encode=lambda data, rows: torch.eye(2)[data.labels[rows]],
        logits=lambda features: features,
        linear=torch.nn.Linear(2, 2),
    )
    # A class of share p, guessed with chance q, has an F1 of 2pq / (p + q) and a weight of p.
    assert probe.score(agent, data, parse("probe")) == {
        "f1": 1,
        "f1_majority": pytest.approx(0.25 * 0.4),
        "f1_random": pytest.approx(0.25 / 3 + 0.75 * 0.6, abs=0.02),
    }
