"""The self-supervised losses against their authors' code, and the equations by hand."""

import pytest
import torch
from reference_values import fill, match, read
from short_runs import pretrain, spr

SETTINGS, TENSORS, EXPECTED = read("ssl_losses")
ATOMS = torch.linspace(-10, 10, 51)
DECORRELATING = {
    "barlow": lambda a, b, mask: spr.barlow_loss(a, b, mask, spr.Args.barlow_lambda),
    "vicreg": lambda a, b, mask: spr.vicreg_loss(a, b, mask, 1.0),
}


def leaves(*names):
    return [TENSORS[name].clone().requires_grad_() for name in names]


def match_gradients(loss, inputs, expected):
    match(loss, expected["loss"])
    gradients = torch.autograd.grad(loss, inputs)
    for gradient, norm in zip(gradients, expected["grad_norms"].values(), strict=True):
        match(gradient.norm(), norm)


@pytest.mark.parametrize("name", DECORRELATING)
def test_barlow_and_vicreg(name):
    z = leaves("z_a", "z_b")
    match_gradients(DECORRELATING[name](*z, torch.ones(8)), z, EXPECTED[name])


def test_their_single_terms():
    z = (*leaves("z_a", "z_b"), torch.ones(8))
    match(spr.barlow_loss(*z, 0.0), EXPECTED["barlow"]["on_diagonal"])
    match(spr.barlow_loss(*z, 1.0) - spr.barlow_loss(*z, 0.0), EXPECTED["barlow"]["off_diagonal"])
    for script, mask in (spr, z[2:]), (pretrain, ()):
        variances = [script.variance_term(view, *mask) for view in z[:2]]
        covariances = [script.covariance_term(view, *mask) for view in z[:2]]
        match(script.invariance_term(*z[:2], *mask), EXPECTED["vicreg"]["invariance"])
        match(sum(variances) / 2, EXPECTED["vicreg"]["variance"])
        match(sum(covariances), EXPECTED["vicreg"]["covariance"])


@pytest.mark.parametrize("name", DECORRELATING)
def test_masking_is_removing_the_samples(name):
    z = torch.randn(2, 5, 12, 7, dtype=torch.float64, requires_grad=True)
    mask = torch.rand(5, 12) < 0.6
    masked = DECORRELATING[name](*z, mask.double())
    removed = torch.stack(
        [DECORRELATING[name](*z[:, k, keep], mask[k, keep].double()) for k, keep in enumerate(mask)]
    )
    torch.testing.assert_close(masked, removed)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), z) for x in (masked, removed)))


@pytest.mark.parametrize("name", DECORRELATING)
@pytest.mark.parametrize("kept", [0, 1])
def test_a_batch_without_statistics_stays_finite(name, kept):
    z = torch.randn(2, 4, 3, requires_grad=True)
    loss = DECORRELATING[name](*z, (torch.arange(4) < kept).float())
    assert loss.isfinite() and torch.autograd.grad(loss, z)[0].isfinite().all()


def test_equation_10():
    assert spr.sum_over_jumps(torch.tensor([1.0, 2, 4, 9])) == 6
    assert spr.sum_over_jumps(torch.tensor([7.0])) == 7


def test_dino(monkeypatch):
    (student,) = leaves("dino.student")
    loss, center = pretrain.dino_loss(student, TENSORS["dino.teacher"], TENSORS["dino.center"])
    match_gradients(loss, [student], EXPECTED["dino"])
    match(center[0], EXPECTED["dino"]["new_center"])
    monkeypatch.setattr(pretrain, "DINO_OUTPUTS", 10)
    head = pretrain.DINOHead(12, 16, 6)
    fill(head, TENSORS, "dino.head.")
    match(head(TENSORS["z_a"])[:2], EXPECTED["dino"]["head_of_z_a_first2_rows"])


@pytest.mark.parametrize("temperature", SETTINGS["moco"]["temperatures"])
def test_moco(temperature):
    q, k = leaves("moco.q1", "moco.q2"), leaves("moco.k1", "moco.k2")
    loss = pretrain.moco_loss(torch.stack(q), torch.stack(k), temperature)
    match_gradients(loss, q, EXPECTED[f"moco_temperature_{temperature}"])


def test_lars():
    parameters = dict(zip(["weight", "bias"], leaves("lars.weight", "lars.bias"), strict=True))
    lars = pretrain.LARS(parameters.values(), SETTINGS["lars"]["weight_decay"])
    for i, rate in enumerate(SETTINGS["lars"]["learning_rates"], 1):
        for name, parameter in parameters.items():
            parameter.grad = TENSORS[f"lars.{name}_grad_{i}"]
        lars.param_groups[0]["lr"] = torch.tensor(rate)
        lars.step()
        for name, parameter in parameters.items():
            match(parameter, EXPECTED["lars"][f"step_{i}"][name])


@pytest.mark.parametrize(
    ("atom", "reward", "discount", "masses"),
    [
        (25, 0.0, 1.0, {25: 1}),  # lands on an atom
        (25, 0.1, 1.0, {25: 0.75, 26: 0.25}),
        (35, 1.0, 0.5, {32: 0.5, 33: 0.5}),  # 1 + 4 / 2
        (3, -1.0, 0.0, {22: 0.5, 23: 0.5}),  # a terminal
        (50, 1.0, 0.99, {50: 1}),
        (0, -1.0, 0.99, {0: 1}),
    ],
)
def test_c51_target_by_hand(atom, reward, discount, masses):
    target = spr.c51_target(torch.eye(51)[[atom]], *torch.tensor([[reward], [discount]]), ATOMS)
    torch.testing.assert_close(
        target[0], torch.tensor([masses.get(i, 0.0) for i in range(51)]).float()
    )


def test_c51_target_loses_no_mass():
    returns = torch.cat([ATOMS, 15 * torch.randn(149)])
    discounts = torch.tensor([0.0, 1.0, 0.99**10, 0.5]).repeat(50)
    target = spr.c51_target(torch.randn(200, 51).softmax(1), returns, discounts, ATOMS)
    torch.testing.assert_close(target.sum(1), torch.ones(200))


def test_a_constant_latent_stays_finite():
    h = torch.zeros(2, 64, 7, 7, requires_grad=True)
    latent = spr.min_max(h.relu())
    assert not latent.any() and not torch.autograd.grad(latent.sum(), h)[0].any()
