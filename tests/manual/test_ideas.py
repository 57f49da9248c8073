"""docs/development.md's recipes beyond a loss: another encoder, resets, and each step's reward."""

from pathlib import Path

import analyze
import pytest
import torch
from graph_checks import run_until_checked, with_contract
from manual_examples import LAST_BRANCH, example
from short_runs import curve, flatten, interrupt, train
from spies import Spy

pytestmark = pytest.mark.usefixtures("toy_world")
both_scripts = pytest.mark.parametrize("name", ["spr", "bbf"])


@pytest.fixture
def with_encoder(edit):
    def edited(name):
        encoder = example("class Encoder")
        if name == "bbf":
            encoder = encoder.replace("min_max", "renormalise")
            encoder += 'ENCODERS["impala"] = lambda width: Encoder()\n'
        return edit(name, ("class QNetwork", encoder))

    return edited


@both_scripts
def test_another_encoder_is_one_edit_and_analyze_takes_it(name, with_encoder, capsys):
    file = with_encoder(name).__file__
    agent = train(name).agent
    assert agent.online.latent_shape == (32, 9, 9)
    assert curve("losses/ssl")

    command = ["run/model.pt", "--data", "data", "--samples", "8", "--stretch", "4"]
    with pytest.raises(SystemExit, match="give that script to --script"):
        analyze.main(command)
    analyze.main([*command, "--script", file])
    assert "| run/model.pt | 2,592 |" in capsys.readouterr().out


@both_scripts
def test_a_batch_norm_learns_only_from_replayed_batches(name, with_encoder, monkeypatch):
    script = with_encoder(name)
    monkeypatch.setattr(script.Agent, "update", lambda *_: {"losses/rl": 1})
    monkeypatch.setattr(script, "measure_gradients", lambda *_: {})
    agent = train(name, "--eval-every 30").agent
    assert curve("diagnostics/srank_encoder")
    for network in agent.online, agent.target:
        assert network.encoder[1].num_batches_tracked == 0

    agent.train().act(torch.zeros(1, 4, 84, 84))
    assert all(module.training for module in agent.modules())


def test_periodic_resets_happen_in_place_and_resume(edit):
    recipe = example("if run.step % 20_000", indent=12).replace("20_000", "30")
    edit("spr", ("            # 4. Measure.", recipe))
    seen = {}

    def note(run, agent):
        moments = [state["exp_avg"] for state in agent.optimizer.state.values()]
        seen[run.step] = flatten(agent.online.value), any(x.any() for x in moments)

    whole = train("spr", folder="whole", each_step=note).agent
    head, moving = zip(*(seen[step] for step in (29, 30, 31)), strict=True)  # before each step
    assert (head[2] - head[1]).norm() > 10 * (head[1] - head[0]).norm()
    assert moving == (True, True, False)
    assert not torch.equal(flatten(whole.online.value), head[2])  # the optimiser still trains it

    interrupt("spr")
    assert torch.equal(flatten(train("spr").agent), flatten(whole))


@both_scripts
def test_a_loss_on_each_steps_reward(name, edit, monkeypatch):
    row, width = {"spr": ("32, 2, 1.0", "2 * HIDDEN"), "bbf": ("1", "args.hidden")}[name]
    script = edit(
        name,
        ('    "none":  ', f'"reward": Variant("reward", True, False, {row}),'),
        ("        self.to(device)\n", f"        self.reward = nn.Linear({width}, 1)\n"),
        (LAST_BRANCH[name], example('if variant.objective == "reward"', indent=8)),
    )
    spy = Spy(monkeypatch)
    losses = spy.watch(script.Agent, "ssl_loss")
    agent = train(name, "--ssl reward --n-step 2 --gamma 0.5 --batch-size 16").agent

    # If the head always says 1, each reward of -1 costs 4. The 2-step return tells which they are.
    torch.nn.init.zeros_(agent.reward.weight)
    torch.nn.init.ones_(agent.reward.bias)
    replay, batch = losses[-1].replay, losses[-1].batch
    first = batch.returns.sign()
    second = (batch.returns - first) / 0.5
    expected = ((1 - torch.stack([first, second])).square() * batch.mask[:2]).mean()
    assert expected > 0
    torch.testing.assert_close(agent.loss(replay, batch)[0]["ssl"], expected)

    Path("run").rename("done")
    run_until_checked(monkeypatch, name, "--ssl reward", with_contract, calls=3)
