"""The pretraining augmentations: each operation, then the parameters drawn for it."""

import itertools

import numpy as np
import pytest
import torch
from PIL import Image
from reference_values import match, read

import tov_vicreg_pretrain as pretrain

SETTINGS, TENSORS, EXPECTED = read("augmentations")
IMAGE = TENSORS["image"][None] / 255


def one(*values):
    return torch.tensor(values).view(1, -1, 1, 1)


def jitter_only(operation, change, x=IMAGE):
    return pretrain.jitter(x, one(0, 1, 2, 3), change * torch.eye(4)[operation].view(1, 4, 1, 1))


def test_reference_values():
    box = SETTINGS["resized_crop"]
    corners, sides = one(box["top"], box["left"]), one(box["height"], box["width"])
    got = {
        "brightness": jitter_only(0, SETTINGS["brightness"] - 1),
        "contrast": jitter_only(1, SETTINGS["contrast"] - 1),
        "saturation": jitter_only(2, SETTINGS["saturation"] - 1),
        "hue_up": jitter_only(3, SETTINGS["hue_up"]),
        "hue_down": jitter_only(3, SETTINGS["hue_down"]),
        "hue_up_of_ties": jitter_only(3, SETTINGS["hue_up"], TENSORS["ties"][None] / 255),
        "grayscale": pretrain.grayscale(IMAGE),
        "blur": pretrain.blur(IMAGE, one(SETTINGS["blur"]["sigma"])),
        "solarize": pretrain.solarize(IMAGE, one(120)),
        "resized_crop": pretrain.resized_crop(IMAGE, corners, sides, 12, cubic=False),
    }
    assert got.keys() == EXPECTED.keys()
    for name, image in got.items():
        match(image[0], EXPECTED[name], name)


def test_each_sample_is_jittered_in_its_own_order():
    orders = torch.tensor([*itertools.permutations(range(4))])
    x = torch.rand(24, 3, 8, 8)
    changes = pretrain.uniform(x, -0.4, 0.4, 4)
    got = pretrain.jitter(x, orders[..., None, None], changes)
    for i, order in enumerate(orders):
        image = x[[i]]
        for operation in order:
            image = jitter_only(operation, changes[i, operation], image)
        match(got[[i]], image)


@pytest.mark.parametrize("size", [84, 36])
def test_bicubic_crops_are_pillows(size):
    x = 0.3 + 0.4 * torch.rand(1, 1, 84, 84)
    want = (
        Image.fromarray(x[0, 0].numpy()).crop((20, 5, 51, 65)).resize((size, size), Image.BICUBIC)
    )
    match(pretrain.resized_crop(x, one(5, 20), one(60, 31), size, cubic=True)[0, 0], np.array(want))


def test_the_papers_blur_changes_no_pixel():
    pixels = 255.0 * torch.randint(2, (1, 3, 84, 84))
    assert torch.equal(pretrain.blur(pixels, one(0.2)).round(), pixels)


def test_jitter_parameters():
    order, changes = (x.flatten(1) for x in pretrain.draw_jitter(torch.empty(24_000, 0)))
    on = changes.any(1)
    assert on.float().mean() == pytest.approx(0.8, abs=0.01)
    for column, most in zip(changes[on].T, [0.4, 0.4, 0.2, 0.1], strict=True):
        quartiles = column.quantile(torch.linspace(0, 1, 5)) / most
        assert quartiles.tolist() == pytest.approx([-1, -0.5, 0, 0.5, 1], abs=0.03)
    counts = order.unique(dim=0, return_counts=True)[1]
    assert len(counts) == 24 and (counts - 1000).abs().max() < 130


@pytest.mark.parametrize("area", [(0.08, 1.0), (0.05, 0.5), (0.99, 1.0)])
def test_boxes_are_drawn_as_by_retrying(area):
    rng = np.random.default_rng(0)

    def slow():
        for _ in range(10):
            pixels, ratio = 84**2 * rng.uniform(*area), np.exp(rng.uniform(*np.log([3 / 4, 4 / 3])))
            height, width = round((pixels / ratio) ** 0.5), round((pixels * ratio) ** 0.5)
            if max(height, width) <= 84:
                return rng.integers(85 - height), rng.integers(85 - width), height, width
        return 0, 0, 84, 84

    corners, sides = pretrain.draw_boxes(torch.empty(10_000, 0, 84), area)
    assert corners.min() == 0 and (corners + sides).max() == 84
    got, want = torch.cat([corners, sides], 1).flatten(1), np.array([slow() for _ in range(10_000)])
    for column in range(4):
        ours, theirs = (
            np.bincount(np.asarray(x[:, column], int), minlength=85) for x in (got, want)
        )
        assert np.abs(np.cumsum(ours - theirs)).max() < 300  # Kolmogorov-Smirnov, p = 0.0002


def test_how_often_each_operation_applies(monkeypatch):
    monkeypatch.setattr(pretrain, "jitter", lambda x, *_: x)
    monkeypatch.setattr(pretrain, "resized_crop", lambda x, *_: x)
    monkeypatch.setattr(pretrain, "blur", lambda x, _: x * torch.tensor([[1], [1], [0]]))
    x = torch.zeros(20_000, 3, 3, 2)
    x[:, 0, 0, 0], x[:, :, 1], x[:, :, 2] = 0.4, 0.48, 0.2  # a red corner, level 122, a marker

    def frequencies(view):
        flipped, gray = view[:, 0, 0, 1] > 0, view[:, 1, 0].any(1)
        blurred, solarized = view[:, 0, 2, 0] == 0, view[:, 0, 1, 0] > 0.5
        return pytest.approx(
            [float(y.float().mean()) for y in (flipped, gray, blurred, solarized)], abs=0.015
        )

    a, b, before, after = pretrain.TOVVICReg.augment(None, torch.stack([x] * 3))
    assert frequencies(a) == [0.5, 0.2, 0, 0]
    assert frequencies(b) == [0.5, 0.2, 0, 0.2]
    assert frequencies(before) == [0, 0.2, 0, 0] == frequencies(after)
    x[:, :, 1] = 0.52
    for method in pretrain.MoCo, pretrain.DINO:
        a, b, *local = method.augment(None, x[None])
        assert frequencies(a) == [0.5, 0.2, 1, 1]  # here, solarizing takes the row below 0.5
        assert frequencies(b) == [0.5, 0.2, 0.1, 0.8]
    assert frequencies(*local) == [0.5, 0.2, 0.5, 1]
