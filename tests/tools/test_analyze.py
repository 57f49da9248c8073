"""benchmark/analyze.py, on features whose answer is known."""

import math
import re
import shlex
from pathlib import Path

import analyze
import numpy as np
import pytest
import torch
from analyzing import figures as analyze_figures
from analyzing import measures as measures
from short_runs import ROOT, flatten, probe, spr, train
from torch import nn
from toys import moving_block, write_data


def with_spectrum(variances, samples=200, width=12):
    """Features in a random basis, far from the origin, with exactly these eigenvalues."""
    noise = torch.randn(samples, len(variances), dtype=torch.float64)
    unit = torch.linalg.qr(noise - noise.mean(dim=0)).Q * math.sqrt(samples - 1)
    basis = torch.linalg.qr(torch.randn(width, len(variances), dtype=torch.float64)).Q
    return 50 + unit * torch.tensor(variances).sqrt() @ basis.T


@pytest.mark.parametrize(
    ("variances", "rank"), [([9.0], 1), ([2.0] * 5, 5), ([4.0, 1.0, 1.0], 2**1.5)]
)
def test_spectrum_and_rank(variances, rank):
    spectrum = measures.covariance_spectrum(with_spectrum(variances))
    assert spectrum.tolist() == pytest.approx(variances + [0] * (12 - len(variances)), abs=1e-5)
    assert measures.effective_rank(spectrum) == pytest.approx(rank)
    assert measures.effective_rank(measures.covariance_spectrum(torch.ones(5, 3))) == 0


class Circle(nn.Module):
    """Reads a frame's value as an angle: (3 + cos, sin, 7). Its two layers are 25% and 10% off."""

    def __init__(self):
        super().__init__()
        self.offset = nn.Parameter(torch.tensor([3.0, 0.0, 7.0]))
        self.first, self.second = nn.ReLU(), nn.GELU()

    def forward(self, obs):
        self.first(torch.tensor([-1.0, 1, 1, 1]).expand(len(obs), 4))
        self.second(obs[:, -1, 0, :1] - 7.5 / 255)  # negative for the first eight frames
        angle = obs[:, -1, 0, 0] * 255 * 2 * math.pi / 80
        return self.offset + torch.stack([angle.cos(), angle.sin(), 0 * angle], dim=1)


def test_every_measure_of_an_encoder_that_goes_round_a_circle():
    stacks = torch.arange(80, dtype=torch.uint8).view(80, 1, 1, 1).expand(80, 3, 84, 84)
    found = analyze.analyse("a|b", Circle(), analyze.Frames(stacks, stacks[::10]))
    std = math.sqrt(40 / 79)
    assert found.stds == pytest.approx([std, std, 0], abs=1e-6)
    assert found.sparsity == pytest.approx([0.25, 0.1])
    angles = np.arange(8) * math.pi / 4
    assert found.centred_similarity == pytest.approx(np.cos(angles[:, None] - angles), abs=1e-5)
    assert found.similarity[0, 4] == pytest.approx((4 * 2 + 49) / math.sqrt(65 * 53))
    row = analyze.table_row(found)
    del row["Cosine"]
    assert list(row.values()) == [r"a\|b", "3", "2.0", "0.474", "33.3%", "0.707", "17.5%", "-", "-"]


def test_attention_finds_the_one_bright_patch():
    """Tokens carry their patch's brightness along one direction, which every key reads."""
    vit = probe.ViT(28).requires_grad_(False)
    for weight in vit.parameters():
        weight.zero_()
    vit.patch_embed["proj"].weight[0] = 1
    vit.blocks[-1].norm1.weight[:] = 1
    vit.blocks[-1].attn["qkv"].bias[:192] = 1
    stacks = torch.zeros(8, 3, 84, 84, dtype=torch.uint8)
    stacks[..., 28:56, 56:] = 255
    for strength, spread in (1.0, 1 / 9), (1e-4, 1.0):
        vit.blocks[-1].attn["qkv"].weight[192:384, 0] = strength
        found = analyze.analyse("vit", vit, analyze.Frames(stacks, stacks))
        assert found.attention_spread == pytest.approx(spread, rel=1e-3)
        assert np.array_equal(found.attention, stacks[:4] / 255)  # however faint the preference

    picture = analyze_figures.overlay(np.full((84, 84), 200), found.attention[0, 0])
    assert picture[0, 0] == pytest.approx([0.6] * 3)
    assert picture[40, 70] == pytest.approx([0.92, 0.92, 0.12])


def test_the_stretch_lies_in_one_game():
    times = np.arange(1, 101, dtype=np.uint8)
    observation = np.tile(times[:, None, None], (1, 84, 84))
    write_data(Path("data/Pong"), 0, observation=observation, terminal=np.isin(times, [10, 82]))
    frames = analyze.load_frames(analyze.Args(data=Path("data"), samples=2, stretch=10), 3)
    assert frames.stretch[:, 0, 0, 0].tolist() == list(range(41, 51))
    assert frames.samples[:, :, 0, 0].tolist() == [[1, 2, 3], [98, 99, 100]]


@pytest.mark.slow
def test_the_command(capsys):
    write_data(Path("data/Pong"), 0, **moving_block(40))
    weights = {name: probe.make_encoder("der", None)[0].state_dict() for name in ("a", "dead")}
    weights["dead"]["2.weight"].zero_()
    torch.save(weights, "two$s$.pt")
    torch.save(probe.ViT(28).state_dict(), "vit.pt")
    analyze.main(shlex.split("two$s$.pt:dead vit.pt --data data --samples 12 --stretch 5"))
    table = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if line[:1] == "|"]
    names = [row[0].removeprefix("| ") for row in table[2:]]
    assert names == [r"two\$s\$.pt:dead", "vit.pt", "random der", "random vit28"]
    assert table[2][2:5] == ["0.0", "0", "100.0%"]
    drawn = {path.stem for path in Path("analysis").iterdir()}
    assert drawn == {"spectrum", "spread", "similarity", "sparsity", "attention"}

    for flags, message in {
        "two$s$.pt": "name one as FILE:KEY",
        "vit.pt --data data --env-id Alien": "data holds Pong",
        "vit.pt --data data --max-frames 3": "no two successive",
        "missing.pt": "No such file",
    }.items():
        with pytest.raises(SystemExit, match=message):
            analyze.main(shlex.split(flags))


def table_of(capsys):
    lines = [
        x.strip("| ").split(" | ") for x in capsys.readouterr().out.splitlines() if x[:1] == "|"
    ]
    return {row[0]: dict(zip(lines[0], row, strict=True)) for row in lines[2:]}


def test_the_read_out_is_standardised_and_scored_on_later_samples():
    actions = torch.arange(100) % 2
    faint = torch.cat([1e-4 * actions[:, None] + 7e-3, torch.randn(100, 3)], dim=1)
    assert measures.read_out(faint, actions) == 1
    assert measures.read_out(faint, torch.cat([actions[:80], 1 - actions[80:]])) == 0
    assert measures.read_out(faint, torch.where(torch.arange(100) % 5 == 0, -1, actions)) == 1
    assert measures.read_out(faint, torch.full([100], -1)) is None


@pytest.mark.slow
def test_agents_encoders_stand_beside_a_pretrained_one(toy_world, capsys):
    """The toy's action is the side of the newest frame's block."""
    agents = {"spr": train("spr", folder="spr"), "bbf": train("bbf", folder="bbf")}
    train("bbf", "--agent sr-spr --replay-ratio 1", "sr")
    train("pretrain", folder="tov")
    capsys.readouterr()
    files = ["spr/model.pt", "bbf/model.pt", "sr/model.pt", "tov/encoder.pt"]
    analyze.main([*files, "--data", "data", "--samples", "150", "--stretch", "5"])
    table = table_of(capsys)
    randoms = ["spr", "bbf, width 1", "sr-spr, width 1", "der"]
    assert list(table) == [*files, *(f"random {name}" for name in randoms)]
    assert [table[file]["Features"] for file in files] == ["3,136", "3,872", "7,744", "576"]
    assert all(float(row["Action F1"]) > 0.9 for row in table.values())
    assert all(0 < float(row["Sparsity"][:-1]) < 100 for row in table.values())
    for name, run in agents.items():
        loaded = analyze.load_encoders([f"{name}/model.pt"], [], 1)[f"{name}/model.pt"]
        assert torch.equal(flatten(loaded), flatten(run.agent.online.encoder))

    Path("data/Pong/action_1.gz").unlink()
    analyze.main(["spr/model.pt", "--data", "data", "--samples", "9", "--stretch", "5"])
    assert table_of(capsys)["spr/model.pt"]["Action F1"] == "-"


def test_too_many_frames_are_refused_by_the_flag():
    with pytest.raises(SystemExit, match="lower --max-frames"):
        analyze.main(["--random", "der", "--max-frames", "1000000000"])


PLAYING, STARTING = re.findall(
    r"```python\n(.*?)```", (ROOT / "docs/encoders.md").read_text(), re.S
)


def test_the_recipe_that_plays_an_agent_for_data(toy_world, capsys):
    train("spr", folder="runs/pong")
    exec(PLAYING.replace("10_000", "100"), {})
    analyze.main(["runs/pong/model.pt", "--data", "played", "--stretch", "5"])
    assert 0 < float(table_of(capsys)["runs/pong/model.pt"]["Action F1"]) <= 1


def test_the_recipe_that_starts_spr_from_a_pretrained_encoder(toy_world, monkeypatch):
    pretrained = train("pretrain", "--encoder nature", "runs/tov-nature").agent.method.backbone
    monkeypatch.setattr(spr, "Encoder", spr.Encoder)  # so that it is put back
    given = []
    with monkeypatch.context() as patch:
        patch.setattr(spr, "main", given.append)
        exec(STARTING, {})

    obs = torch.rand(2, 4, 84, 84)
    expected = spr.min_max(pretrained(obs[:, 1:]).view(2, 64, 7, 7))

    def check(run, agent):
        if run.step == 1:
            for network in agent.online, agent.target:
                torch.testing.assert_close(network.encoder(obs), expected)

    agent = train("spr", f"--exp-name {given[0].exp_name}", each_step=check).agent
    assert agent.online.encoder.conv1.weight[:, 0].any()  # the fourth frame is learnt
