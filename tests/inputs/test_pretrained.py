"""--pretrained on the files that other code saves, and the probe's --standardize."""

import argparse
import collections
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from short_runs import flatten, parse, probe, rainbow, results, signal_at, train
from toys import moving_block, write_data

CPU = torch.device("cpu")
HEAD = {"head.weight": torch.ones(10, 192), "head.0.weight": torch.ones(2, 2)}


class AttributeDict(dict):
    """As Lightning keeps hyperparameters."""


def behind(prefix, weights):
    return {prefix + key: value for key, value in weights.items()}


def encoder(name="der"):
    return rainbow.make_encoder(name, 28 if name == "vit" else None)[0].state_dict()


WRAPPERS = {
    "module": lambda w: behind("module.", w),
    "_orig_mod.module": lambda w: behind("_orig_mod.module.", w),
    ".": lambda w: w | HEAD,
    "state_dict.module.base_encoder": lambda w: {
        "epoch": 3,
        "state_dict": behind("module.base_encoder.", w | HEAD) | behind("module.predictor.", HEAD),
        "optimizer": {"state": {0: {"exp_avg": torch.ones(3)}}, "param_groups": [{"lr": 0.1}]},
    },
    "model.never_seen_before": lambda w: {
        "model": behind("never_seen_before.", w),
        "args": argparse.Namespace(out=Path("runs"), device=CPU),
        "best": np.float64(0.5),
        "rng": np.random.RandomState(0).get_state(),
        "history": collections.defaultdict(list, loss=[1.0]),
        "hyper_parameters": AttributeDict(lr=0.1, wd=0),
        "method": 7,
    },
}


LEFT_OUT = {".": 2, "state_dict.module.base_encoder": 5}


@pytest.mark.parametrize("name", ["der", "nature", "vit", "resnet"])
def test_the_encoder_is_found_by_its_keys_and_shapes(name, capsys):
    weights = encoder(name)
    for place, wrap in WRAPPERS.items():
        torch.save(wrap(weights), "theirs.pth")
        found, found_name, _, method = probe.read_encoder(Path("theirs.pth"), verbose=True)
        torch.testing.assert_close(found, weights, rtol=0, atol=0)
        assert (found_name, method) == (name, "theirs")
        said = capsys.readouterr().out
        assert said.startswith(f"Took the {name} encoder at {place!r} in theirs.pth")
        assert said.endswith(f" {LEFT_OUT.get(place, 0)} tensors\n")


def test_of_two_encoders_the_user_chooses():
    student, teacher = encoder(), encoder()
    saved = {
        "student": behind("module.backbone.", student),
        "teacher": behind("backbone.", teacher),
    }
    torch.save(saved, "dino.pth")
    listed = "'student.module.backbone', 'teacher.backbone'.* --pretrained-key"
    for key in None, "backbone", "teach":
        with pytest.raises(ValueError, match=listed):
            rainbow.Args(pretrained=Path("dino.pth"), pretrained_key=key)
    for key, weights in ("teacher", teacher), ("student.module.backbone", student):
        flags = f"--pretrained dino.pth --pretrained-key {key}"
        assert parse("rainbow", flags).exp_name == f"rainbow-der-dino-{key}"
        for taken in (
            rainbow.Agent(parse("rainbow", flags), 4, CPU).online.encoder,
            probe.Agent(parse("probe", flags), 4, CPU).encoder,
        ):
            torch.testing.assert_close(taken.state_dict(), weights, rtol=0, atol=0)
    with pytest.raises(ValueError, match="--pretrained-key needs --pretrained"):
        probe.Args(pretrained_key="teacher")


def test_a_bare_encoder_beside_another_and_equal_copies():
    weights = encoder()
    torch.save(weights | behind("ema.", encoder()), "two.pth")
    assert torch.equal(probe.read_encoder(Path("two.pth"), ".")[0]["0.bias"], weights["0.bias"])
    torch.save({"online": weights, "target": weights}, "same.pth")
    assert probe.read_encoder(Path("same.pth"))[1] == "der"


def test_an_agents_own_model(toy_world):
    trained = train("rainbow", folder="agent").agent.online.encoder.state_dict()
    taken = train("probe", "--pretrained agent/model.pt").agent.encoder.state_dict()
    torch.testing.assert_close(taken, trained, rtol=0, atol=0)


def test_a_partial_match_names_the_key_as_the_file_has_it():
    weights = encoder("nature")
    torch.save({"model": weights | {"0.weight": torch.ones(32, 4, 8, 8)}}, "four.pth")
    problem = r"of 3 frames .*nature, model.0.weight is \(32, 4, 8, 8\) and not \(32, 3, 8, 8\)"
    with pytest.raises(ValueError, match=problem):
        probe.read_encoder(Path("four.pth"))
    del weights["4.bias"]
    torch.save(behind("module.", weights), "short.pth")
    with pytest.raises(ValueError, match=r"module\.4\.bias is missing"):
        probe.read_encoder(Path("short.pth"))


@pytest.mark.parametrize(
    ("name", "key"), [("nature", "6.weight"), ("vit", "register_tokens"), ("vit", "norm_pre.bias")]
)
def test_more_layers_inside_are_no_head(name, key):
    torch.save(encoder(name) | {key: torch.ones(1, 1, 1, 1)}, "more.pth")
    with pytest.raises(ValueError, match=f"{key} is extra"):
        probe.read_encoder(Path("more.pth"))


def test_another_dqn_is_held_against_the_encoder_that_begins_like_it():
    dqn = {"0.weight": (16, 4, 8, 8), "0.bias": (16,), "2.weight": (32, 16, 4, 4), "2.bias": (32,)}
    torch.save({f"conv.{key}": torch.ones(shape) for key, shape in dqn.items()}, "dqn.pth")
    with pytest.raises(ValueError, match=r"for nature, conv\.0\.weight is \(16, 4, 8, 8\)"):
        probe.read_encoder(Path("dqn.pth"))


def test_a_hubs_files_load_and_are_named_after_their_folders():
    weights = {name: encoder("vit") for name in ("first", "second")}
    for name, each in weights.items():
        Path(name).mkdir()
        save_file(each | {"head.weight": torch.ones(10, 192)}, f"{name}/model.safetensors")
        args = probe.Args(pretrained=Path(name, "model.safetensors"))
        assert args.exp_name == f"probe-vit28-{name}"
        torch.testing.assert_close(probe.Agent(args, 4, CPU).encoder.state_dict(), each)
    Path("first/model.safetensors").write_text("version 1: a pointer, and not the file")
    with pytest.raises(SystemExit, match=r"cannot read first/model\.safetensors"):
        probe.read_encoder(Path("first/model.safetensors"))


def test_torchs_old_format():
    saved = {"model": encoder(), "args": argparse.Namespace(lr=1)}
    torch.save(saved, "old.pth", _use_new_zipfile_serialization=False)
    assert probe.read_encoder(Path("old.pth"))[1] == "der"


def test_loading_runs_nothing_that_the_file_names():
    class Toucher:
        def __reduce__(self):
            return open, ("touched", "w")

    torch.save({"model": encoder(), "extra": Toucher()}, "theirs.pth")
    assert probe.read_encoder(Path("theirs.pth"))[1] == "der"
    assert not Path("touched").exists()
    with pytest.raises(SystemExit, match="not a dictionary of tensors"):
        probe.load(Path("theirs.pth"))  # the stand-ins are gone again
    torch.save(rainbow.make_encoder("der", None)[0], "whole_model.pth")
    with pytest.raises(SystemExit, match="not a dictionary of tensors"):
        probe.read_encoder(Path("whole_model.pth"))


PROBING = "--train-size 200 --test-size 60 --batch-size 20 --epochs 5 --pretrained faint.pt"


@pytest.fixture
def faint_features():
    """An encoder that sees the block's side perfectly, at a thousandth of the usual scale."""
    write_data(Path("data/Pong"), 0, **moving_block(300))
    torch.save({k: x / 1000 if k[0] == "2" else x for k, x in encoder().items()}, "faint.pt")


def test_standardizing_measures_information_and_not_scale(faint_features):
    train("probe", PROBING, "raw")
    train("probe", f"{PROBING} --standardize", "scaled")
    assert results("raw")["f1"] < 0.6
    assert results("scaled")["f1"] > 0.9
    assert results("scaled")["exp_name"] == "probe-der-faint-standardized"


def test_the_statistics_are_the_training_sets_and_last(faint_features):
    flags = f"{PROBING} --standardize"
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
    with pytest.raises(ValueError, match="--standardize needs a frozen encoder"):
        probe.Args(standardize=True, freeze_encoder=False)
