"""The encoders against the authors' code, loading them, and Rainbow's use of them."""

import sys
from pathlib import Path

import pytest
import torch
from convert_encoder import find_encoder
from reference_values import cases, fill, match, read
from short_runs import SMALL_VIT, flatten, rainbow, results, train

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("name", "count"),
    [("nature", 75_936), ("resnet", 4_932_524), ("vit", 5_526_720), ("der", 53_696)],
)
def test_table_7(name, count):
    encoder, features = rainbow.make_encoder(name, None)
    assert len(flatten(encoder)) == count
    assert encoder(torch.rand(2, 3, 84, 84)).shape == (2, features)


@pytest.mark.parametrize("patch", [6, 10, 12])
def test_table_1(patch):
    vit = rainbow.ViT(patch)
    assert vit.pos_embed.shape[1] == 1 + (224 // patch) ** 2
    assert vit.tokens(torch.rand(1, 3, 84, 84)).shape == (1, 1 + (84 // patch) ** 2, 192)


@cases("tov_update*.json")
def test_vit(case):
    settings, tensors, expected = read(case)
    vit = rainbow.ViT(settings["patch_size"])
    fill(vit, tensors, "backbone.")
    match(
        vit.positions(84 // settings["patch_size"])[0, :24, 0],
        expected["position_table_channel0_first24"],
    )
    with torch.no_grad():
        for view, values in expected["representations_first8"].items():
            match(vit(tensors[view] / 255)[:, :8], values, view)


def test_resnet():
    settings, tensors, expected = read("resnet")
    resnet, norms = rainbow.ResNet(), []
    fill(resnet, tensors)
    for group in resnet.layers:
        group.register_forward_hook(lambda _, __, output: norms.append(output.norm()))
    features = resnet(tensors["obs"] / 255)
    match(features[:, settings["feature_indices"]], expected["features"])
    match(features.norm(dim=1), expected["row_norms"])
    match(torch.stack(norms), expected["group_output_norms"])


def test_resnet_initialisation():
    block = rainbow.InvertedResidual(128, 256, 2).requires_grad_(False)
    assert block.downsample.weight.std() == pytest.approx((2 / 256 / 9) ** 0.5, rel=0.02)
    assert block.conv[6].weight.std() == pytest.approx((2 / 256) ** 0.5 / 12**0.25, rel=0.02)
    assert not block.conv[7].weight.any()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "patch", "label"),
    [
        ("vit", 8, "vit"),
        ("vit", 12, "vit12"),
        ("resnet", None, "resnet"),
        ("nature", None, "nature"),
    ],
)
def test_a_bare_state_dict_needs_no_other_flag(name, patch, label, monkeypatch):
    weights = rainbow.make_encoder(name, patch)[0].state_dict()
    torch.save(weights, "final_encoder.pth")
    args = rainbow.Args(pretrained=Path("final_encoder.pth"))
    assert (args.encoder, args.patch_size) == (name, patch)
    assert args.exp_name == f"rainbow-{label}-final_encoder"
    monkeypatch.setattr(rainbow.Run, "steps", lambda _, __, agent, **___: sys.exit(agent))
    with pytest.raises(SystemExit) as started:
        rainbow.main(args)
    agent = started.value.code
    for network in agent.online, agent.target:
        torch.testing.assert_close(network.encoder.state_dict(), weights, rtol=0, atol=0)


def test_loading_is_strict():
    path, weights = Path("encoder.pt"), rainbow.ViT(12).state_dict()
    torch.save(weights, path)
    with pytest.raises(SystemExit, match=r"encoder\.pt holds --encoder vit --patch-size 12"):
        rainbow.Args(pretrained=path, patch_size=8)
    with pytest.raises(SystemExit, match=r"encoder\.pt holds --encoder vit"):
        rainbow.Args(pretrained=path, encoder="resnet")
    for key, changed in {
        "norm.bias": {k: v for k, v in weights.items() if k != "norm.bias"},
        "blocks.12.norm1.bias": weights | {"blocks.12.norm1.bias": torch.ones(192)},
        "blocks.0.ls1.gamma": weights | {"blocks.0.ls1.gamma": torch.ones(192)},
        "cls_token": weights | {"cls_token": torch.ones(1, 1, 384)},
    }.items():
        torch.save(changed, path)
        with pytest.raises(SystemExit, match="is not exactly one of our encoders"):
            rainbow.Args(pretrained=path)
        with pytest.raises(ValueError, match=f"for vit, {key} is"):
            find_encoder(path)
    torch.save(weights | {"norm.bias": torch.full([192], torch.nan)}, path)
    with pytest.raises(SystemExit, match="not finite"):
        rainbow.Args(pretrained=path)
    torch.save({"epoch": 3, "weights": [1, 2]}, path)
    with pytest.raises(SystemExit, match="is not exactly one"):
        rainbow.Args(pretrained=path)


@pytest.mark.slow
@pytest.mark.parametrize("freeze", ["--freeze-encoder", "--no-freeze-encoder"])
def test_freezing_holds_weights_and_batch_statistics(freeze, toy_world):
    weights = rainbow.ResNet().state_dict()
    torch.save(weights, "own.pt")
    flags = f"--encoder None --pretrained own.pt {freeze} --total-timesteps 27 --eval-episodes 1"
    after = train("rainbow", flags).agent.online.encoder.state_dict()
    for key in "layers.0.0.downsample.weight", "layers.0.0.conv.1.running_mean":
        assert torch.equal(after[key], weights[key]) == (freeze == "--freeze-encoder")


def test_our_own_file_says_what_it_is(toy_world):
    train("pretrain", f"--ssl vicreg {SMALL_VIT} --max-frames 6 --epochs 1", "vicreg")
    train("probe", "--encoder None --pretrained vicreg/encoder.pt")
    assert results()["exp_name"] == "probe-vit28-vicreg-standardized"
    assert rainbow.Args(pretrained=Path("run/model.pt")).exp_name == "rainbow-vit28-model"


def test_rainbow_picks_with_the_online_network_and_values_with_the_target():
    """Online prefers action 1; there the target says 4, so 1 + 4 / 2 falls between two atoms."""
    agent = rainbow.Agent(rainbow.Args("der"), 2, CPU)
    online = torch.stack([-torch.arange(51.0), torch.arange(51.0)]).div(10).log_softmax(1)
    agent.online.forward = lambda _: online[None]
    agent.target.forward = lambda _: torch.eye(51)[None, [50, 35]].log()
    one = torch.ones(1)
    batch = rainbow.Batch(None, None, None, torch.tensor([0]), one, one / 2, one)
    match(agent.loss(batch)[0], -(online[0, 32] + online[0, 33]) / 2)


def test_rainbow_copies_its_target_on_schedule(toy_world):
    changes, last = [], {}

    def watch(run, agent):
        if not torch.equal(now := flatten(agent.target), last.get("target", now)):
            changes.append(run.step - 1)
            assert torch.equal(now, flatten(agent.online))
        last["target"] = now

    train("rainbow", "--total-timesteps 45", each_step=watch)
    assert changes == [28, 35, 42]
