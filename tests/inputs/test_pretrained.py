"""What --pretrained loads and refuses, and the probe's --standardize."""

import argparse
from pathlib import Path

import pytest
import torch
from short_runs import flatten, parse, probe, rainbow, results, signal_at, train
from toys import moving_block, write_data

CPU = torch.device("cpu")


def encoder(name="der"):
    return rainbow.make_encoder(name, None)[0].state_dict()


def test_an_agents_own_model(toy_world):
    trained = train("rainbow", folder="agent").agent.online.encoder.state_dict()
    taken = train("probe", "--pretrained agent/model.pt").agent.encoder.state_dict()
    torch.testing.assert_close(taken, trained, rtol=0, atol=0)


def test_an_entry_of_a_dictionary_of_state_dicts(toy_world):
    teacher = encoder()
    torch.save({"student": encoder(), "teacher": teacher}, "both.pth")
    taken = train("probe", "--pretrained both.pth --pretrained-key teacher").agent.encoder
    torch.testing.assert_close(taken.state_dict(), teacher, rtol=0, atol=0)
    assert results()["exp_name"] == "probe-der-both-teacher-standardized"
    with pytest.raises(ValueError, match="--pretrained-key needs --pretrained"):
        probe.Args(pretrained_key="teacher")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda weights: {"model": weights},
        lambda weights: weights | {"head.weight": torch.ones(2)},
        lambda weights: {"weights": weights, "args": argparse.Namespace()},
    ],
)
def test_another_programs_checkpoint_gets_the_converters_command(wrap):
    torch.save(wrap(encoder()), "my file.pth")
    with pytest.raises(SystemExit) as refused:
        probe.Args(pretrained=Path("my file.pth"))
    assert refused.value.code.endswith("\npython benchmark/convert_encoder.py 'my file.pth'")


PROBING = "--train-size 200 --test-size 60 --batch-size 20 --epochs 5 --pretrained faint.pt"


@pytest.fixture
def faint_features():
    """An encoder that sees the block's side perfectly, at a thousandth of the usual scale."""
    write_data(Path("data/Pong"), 0, **moving_block(300))
    torch.save({k: x / 1000 if k[0] == "2" else x for k, x in encoder().items()}, "faint.pt")


def test_the_default_score_does_not_depend_on_the_features_scale(faint_features):
    weights = torch.load("faint.pt")
    torch.save({k: x * 4096 if k[0] == "2" else x for k, x in weights.items()}, "strong.pt")
    for name in "faint", "strong":
        train("probe", f"{PROBING} --pretrained {name}.pt", name)
    assert results("faint")["f1"] == results("strong")["f1"] > 0.9
    assert results("faint")["exp_name"] == "probe-der-faint-standardized"

    train("probe", f"{PROBING} --no-standardize", "raw")
    assert results("raw")["f1"] < 0.6
    assert results("raw")["exp_name"] == "probe-der-faint"


def test_an_unfrozen_encoder_is_not_standardised(faint_features):
    train("probe", "--no-freeze-encoder")
    assert results()["args"]["standardize"] is False
    assert results()["exp_name"] == "probe-der-unfrozen"


@pytest.mark.slow
def test_the_statistics_are_the_training_sets_and_last(faint_features):
    flags = PROBING
    agent = train("probe", flags, "whole").agent
    features = agent.encode(probe.Dataset(parse("probe", flags), CPU), torch.arange(200))
    scaled = agent.standardizer(features)
    varies = (features != features[0]).any(dim=0)
    assert 0 < varies.sum() < len(varies)
    assert scaled.mean(dim=0).abs().max() < 1e-3
    torch.testing.assert_close(scaled.std(dim=0, correction=0), varies.float(), atol=1e-3, rtol=0)

    with pytest.raises(SystemExit):
        train("probe", flags, each_step=signal_at(20))
    assert torch.equal(flatten(train("probe", flags).agent), flatten(agent))
    assert torch.equal(train("probe", flags).agent.standardizer.std, agent.standardizer.std)
