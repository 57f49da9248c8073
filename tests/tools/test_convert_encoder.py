"""benchmark/convert_encoder.py, on the files that other code saves."""

import argparse
import collections
import pickle
from pathlib import Path

import convert_encoder
import numpy as np
import pytest
import torch
from convert_encoder import find_encoder
from safetensors.torch import save_file
from short_runs import parse, probe, rainbow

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
        found, found_name, _ = find_encoder(Path("theirs.pth"))
        torch.testing.assert_close(found, weights, rtol=0, atol=0)
        assert found_name == name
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
    listed = "'student.module.backbone', 'teacher.backbone'.* --key"
    for key in None, "backbone", "teach":
        with pytest.raises(SystemExit, match=listed):
            convert_encoder.main(Path("dino.pth"), key)
    for key, weights in ("teacher", teacher), ("student.module.backbone", student):
        convert_encoder.main(Path("dino.pth"), key)
        args = parse("rainbow", f"--pretrained dino-{key}-encoder.pt")
        assert args.exp_name == f"rainbow-der-dino-{key}"
        torch.testing.assert_close(rainbow.read_pretrained(args)[0], weights, rtol=0, atol=0)
    with pytest.raises(SystemExit, match=r"dino\.pth exists; change --out"):
        convert_encoder.main(Path("dino.pth"), "teacher", out=Path("dino.pth"))


def test_a_bare_encoder_beside_another_and_equal_copies():
    weights = encoder()
    torch.save(weights | behind("ema.", encoder()), "two.pth")
    assert torch.equal(find_encoder(Path("two.pth"), ".")[0]["0.bias"], weights["0.bias"])
    torch.save({"online": weights, "target": weights}, "same.pth")
    assert find_encoder(Path("same.pth"))[1] == "der"


def test_a_partial_match_names_the_key_as_the_file_has_it():
    weights = encoder("nature")
    torch.save({"model": weights | {"0.weight": torch.ones(32, 4, 8, 8)}}, "four.pth")
    problem = r"of 3 frames .*nature, model.0.weight is \(32, 4, 8, 8\) and not \(32, 3, 8, 8\)"
    with pytest.raises(ValueError, match=problem):
        find_encoder(Path("four.pth"))
    del weights["4.bias"]
    torch.save(behind("module.", weights), "short.pth")
    with pytest.raises(ValueError, match=r"module\.4\.bias is missing"):
        find_encoder(Path("short.pth"))


@pytest.mark.parametrize(
    ("name", "key"), [("nature", "6.weight"), ("vit", "register_tokens"), ("vit", "norm_pre.bias")]
)
def test_more_layers_inside_are_no_head(name, key):
    torch.save(encoder(name) | {key: torch.ones(1, 1, 1, 1)}, "more.pth")
    with pytest.raises(ValueError, match=f"{key} is extra"):
        find_encoder(Path("more.pth"))


def test_another_dqn_is_held_against_the_encoder_that_begins_like_it():
    dqn = {"0.weight": (16, 4, 8, 8), "0.bias": (16,), "2.weight": (32, 16, 4, 4), "2.bias": (32,)}
    torch.save({f"conv.{key}": torch.ones(shape) for key, shape in dqn.items()}, "dqn.pth")
    with pytest.raises(ValueError, match=r"for nature, conv\.0\.weight is \(16, 4, 8, 8\)"):
        find_encoder(Path("dqn.pth"))


@pytest.mark.parametrize("folder", ["vit-tiny", "hub/models--lab--vit-tiny/snapshots/0a1b2c3d"])
def test_a_hubs_files_are_named_after_the_model(folder):
    weights = encoder("vit")
    Path(folder).mkdir(parents=True)
    file = Path(folder, "model.safetensors")
    save_file(weights | {"head.weight": torch.ones(10, 192)}, "blob")
    file.symlink_to(Path("blob").absolute())
    convert_encoder.main(file)
    torch.save(weights, f"{folder}/pytorch_model.bin")
    for path in "vit-tiny-encoder.pt", f"{folder}/pytorch_model.bin":
        args = probe.Args(pretrained=Path(path))
        assert args.exp_name == "probe-vit28-vit-tiny-standardized"
        torch.testing.assert_close(probe.read_pretrained(args)[0], weights)
    file.write_text("version 1: a pointer, and not the file")
    with pytest.raises(SystemExit, match=r"cannot read .*model\.safetensors"):
        find_encoder(file)


def test_torchs_old_format():
    saved = {"model": encoder(), "args": argparse.Namespace(lr=1)}
    torch.save(saved, "old.pth", _use_new_zipfile_serialization=False)
    assert find_encoder(Path("old.pth"))[1] == "der"


def test_loading_runs_nothing_that_the_file_names():
    class Toucher:
        def __reduce__(self):
            return open, ("touched", "w")

    torch.save({"model": encoder(), "extra": Toucher()}, "theirs.pth")
    assert find_encoder(Path("theirs.pth"))[1] == "der"
    assert not Path("touched").exists()
    with pytest.raises(pickle.UnpicklingError):
        probe.load(Path("theirs.pth"))  # the stand-ins are gone again
    torch.save(rainbow.make_encoder("der", None)[0], "whole_model.pth")
    with pytest.raises(SystemExit, match="not a dictionary of tensors"):
        find_encoder(Path("whole_model.pth"))
