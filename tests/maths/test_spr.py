"""What the reference files leave out of spr_ssl_atari.py: its other variants and augmentation."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import spr_ssl_atari as spr

CPU = torch.device("cpu")


def filled(args):
    replay = spr.ReplayBuffer(args, CPU)
    add = spr.Graphed(replay.add, CPU, False)
    for t in range(30):
        add(torch.randint(256, (84, 84), dtype=torch.uint8), t % 3, 0.0, t == 9)
    return replay


@pytest.mark.parametrize(
    ("ssl", "settings"),
    [
        ("byol", (32, 2, 5, 0)),
        ("barlow", (64, 1, 1e-3, 0)),
        ("vicreg", (64, 1, 0.01, 10)),
        ("vicreg-low", (64, 1, 0.01, 1)),
        ("infonce", (64, 1, 0.03, 0)),
        ("sigreg", (64, 1, 0.3, 0)),
    ],
)
def test_defaults_follow_the_variant(ssl, settings):
    args = spr.Args(ssl)
    assert (
        args.batch_size,
        args.updates_per_step,
        args.ssl_weight,
        args.covariance_weight,
    ) == settings
    assert spr.Args(ssl, ssl_weight=0).ssl_weight == 0
    assert spr.Args(ssl, jumps=0, stop_gradient=False).exp_name == f"spr-{ssl}-zerojump-nostopgrad"


@pytest.mark.parametrize("ssl", ["barlow", "barlow-non", "vicreg", "vicreg-low", "vicreg-non"])
@pytest.mark.parametrize("stop_gradient", [True, False])
def test_equation_10_one_jump_at_a_time(ssl, stop_gradient):
    args = spr.Args(ssl, buffer_size=30, jumps=2, stop_gradient=stop_gradient)
    replay, agent = filled(args), spr.Agent(args, 3, CPU)
    batch, net = replay.batch(torch.arange(4, 12), torch.tensor(1.0)), agent.online

    def view(replay, stacks):
        stacks = stacks.reshape(-1, 4)
        return replay.observe(stacks, torch.zeros_like(stacks[:, :2])) / 255

    with mock.patch.object(spr, "augment", view):
        got = agent.loss(replay, batch)[0]["ssl"]

    h, terms = net.encoder(view(replay, batch.stacks[0])), []
    for k in range(3):
        keep = [i for i in range(8) if not (ssl.endswith("-non") and 4 + i <= 9 <= 4 + i + k)]
        target = net.project(net.encoder(view(replay, batch.stacks[k])))[keep]
        z = (
            net.project(h)[keep],
            target.detach() if stop_gradient else target,
            torch.ones(len(keep)),
        )
        weight = 1 if ssl == "vicreg-low" else 10
        terms.append(
            spr.barlow_loss(*z, 0.0051) if "barlow" in ssl else spr.vicreg_loss(*z, weight)
        )
        h = agent.transition(h, batch.actions[k])
    want = terms[0] + (terms[1] + terms[2]) / 2
    torch.testing.assert_close(got, want, rtol=1e-4, atol=0)
    got, want = (torch.autograd.grad(x, net.encoder.conv3.weight)[0] for x in (got, want))
    assert (got - want).norm() < 1e-3 * want.norm()


def test_each_stack_gets_its_own_shift_and_intensity():
    replay = filled(spr.Args(buffer_size=30))
    rows = torch.arange(4)
    padded = F.pad(replay.frames[rows, 4:-4, 4:-4].float(), (4,) * 4, "replicate") / 255
    crops = torch.stack([padded[:, y : y + 84, x : x + 84] for y in range(9) for x in range(9)])
    views = spr.augment(replay, rows.expand(900, 4))
    shifts = (F.normalize(views.flatten(1)) @ F.normalize(crops.flatten(1)).T).argmax(1)
    scales = views.sum((1, 2, 3)) / crops[shifts].sum((1, 2, 3))
    assert torch.allclose(views, crops[shifts] * scales[:, None, None, None], atol=1e-4)
    assert len(shifts.unique()) == 81
    assert (scales.min(), scales.max()) == pytest.approx((0.9, 1.1), abs=1e-4)
    assert scales.std() == pytest.approx(0.048, abs=0.004)  # 0.05 x that of a clipped normal


def test_noise_is_factorised_and_off_in_evaluation():
    layer, x = spr.NoisyLinear(16, 4), torch.randn(3, 16)
    assert layer.weight_sigma.unique() == 0.125 and layer.bias_sigma.unique() == 0.25
    assert 0.2 < layer.weight_mu.abs().max() <= 0.25
    torch.manual_seed(1)
    spr.draw_noise(layer)
    torch.manual_seed(1)
    torch.testing.assert_close(layer.noise * layer.noise.abs(), torch.randn(20))
    assert not torch.allclose(layer(x), layer.mean(x))
    assert torch.equal(layer.eval()(x), F.linear(x, layer.weight_mu, layer.bias_mu))
