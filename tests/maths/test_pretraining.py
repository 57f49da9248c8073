"""TOV-VICReg against the authors' code, and each method's schedule and second network."""

from unittest import mock

import pytest
import torch
from analyzing.measures import attention_maps, class_attention
from reference_values import cases, fill, match, read
from short_runs import flatten, pretrain

CPU = torch.device("cpu")


def stacks(views=1, batch=2):
    return torch.randint(256, (views, batch, 3, 84, 84), dtype=torch.uint8)


@pytest.mark.slow
@cases("tov_update*.json")
def test_tov_vicreg_update(case, monkeypatch):
    settings, tensors, expected = read(case)
    args = pretrain.Args(patch_size=settings["patch_size"], clip_gradients=False)  # as the authors
    agent = pretrain.Agent(args, CPU)
    method = agent.method
    fill(method, tensors)
    views = [tensors[f"view_{name}"] / 255 for name in ("a", "b", "prev", "next")]
    method.augment = lambda _: views
    monkeypatch.setattr(torch, "randint", lambda *_, **__: tensors["permutation"])

    temporal = method(views)[0]["temporal"]
    for name, norm in expected["temporal_only_grad_norms"].items():
        match(torch.autograd.grad(temporal, method.get_parameter(name))[0].norm(), norm, name)
    losses, *_ = agent.update(torch.zeros(1), torch.tensor(0.0))
    for name in "temporal", "invariance", "variance", "covariance", "total":
        match(losses[name], expected[f"{name}_loss"], name)
    for name, norm in expected["grad_norms"].items():
        match(method.get_parameter(name).grad.norm(), norm, name)


def test_balanced_accuracy_by_hand():
    method = pretrain.TOVVICReg(pretrain.Args(), None, features=1)
    method.temporal_order_predictor.forward = lambda _: torch.tensor([[-1.0, 1, 1, 1, 1, -1]]).T
    scores = method.order_loss(torch.zeros(6, 3, 1), torch.tensor([0, 0, 1, 2, 5, 3]))
    assert scores["balanced_accuracy"] == (1 / 2 + 3 / 4) / 2


@pytest.mark.parametrize(
    ("ssl", "peak", "end"), [("tov-vicreg", 0.4, 0), ("vicreg", 0.4, 4e-4), ("moco", 1.2, 0)]
)
def test_the_rate_warms_up_for_two_epochs_and_falls_on_a_cosine(ssl, peak, end):
    method, optimizer = (
        pretrain.Agent(pretrain.Args(ssl, "der"), CPU).method,
        mock.Mock(param_groups=[{}]),
    )
    for epoch, rate in {0: 0, 1: peak / 2, 2: peak, 6: (peak + end) / 2, 10: end}.items():
        method.step(optimizer, torch.tensor(float(epoch)))
        assert optimizer.param_groups[0]["lr"] == pytest.approx(rate, abs=1e-6)


def test_moco_keys_follow_the_queries():
    agent = pretrain.Agent(pretrain.Args("moco", "der"), CPU)
    moco = agent.method
    pairs = (moco.key_backbone, moco.backbone), (moco.key_projector, moco.projector)
    for key, _ in pairs:
        for parameter in key.parameters():
            parameter.fill_(0.5)
    agent.update(stacks(batch=4), torch.tensor(2.0))
    for key, query in pairs:
        torch.testing.assert_close(flatten(key), 0.99 * 0.5 + 0.01 * flatten(query))


def test_dino_steps_like_adamw_with_a_last_layer_that_waits_an_epoch():
    agent = pretrain.Agent(pretrain.Args("dino", patch_size=28, learning_rate=0.05, epochs=4), CPU)
    dino = agent.method
    names = ["student.pos_embed", "student.norm.bias", "head.last_layer.weight_v"]
    copies = [dino.get_parameter(name).detach().clone() for name in names]
    teacher = dino.backbone.pos_embed.clone()
    adamw = torch.optim.AdamW([{"params": [w]} for w in copies])

    for epoch, rate, decay, momentum in (0.4, 0.05, 0.04881, 0.996098), (2, 0.069134, 0.22, 0.998):
        for parameter in agent.parameters():
            parameter.grad = torch.randn_like(parameter) if parameter.requires_grad else None
        for name, w, group in zip(names, copies, adamw.param_groups, strict=True):
            group.update(lr=rate, weight_decay=decay * (w.ndim > 1))
            if epoch >= 1 or "last_layer" not in name:
                w.grad = dino.get_parameter(name).grad.clone()
                torch.nn.utils.clip_grad_norm_(w, 3)
        adamw.step()
        dino.step(agent.optimizer, torch.tensor(float(epoch)))
        teacher = momentum * teacher + (1 - momentum) * copies[0]
        for name, w in zip(names, copies, strict=True):
            match(dino.get_parameter(name), w, name)
        match(dino.backbone.pos_embed, teacher)


def test_dino_crops_centre_and_stochastic_depth():
    agent = pretrain.Agent(pretrain.Args("dino", patch_size=28), CPU)
    dino = agent.method
    shapes = [view.shape for view in dino.augment(stacks() / 255)]
    assert shapes == [(2, 3, 84, 84), (2, 3, 84, 84), (16, 3, 36, 36)]
    agent.update(stacks(), torch.tensor(0.0))
    assert dino.center.any() and not dino.center.requires_grad
    x = torch.ones(4000, 2, 2)
    dropped = dino.student.blocks[11].drop_path(x)
    assert dropped.unique().tolist() == pytest.approx([0, 1 / 0.9])
    assert not dropped.std((1, 2)).any() and dropped.mean() == pytest.approx(1, abs=0.02)
    for block in dino.student.blocks[0], dino.backbone.blocks[11]:
        assert torch.equal(block.drop_path(x), x)


def test_attention_maps_are_the_last_blocks():
    vit, obs = pretrain.ViT(16).requires_grad_(False), torch.rand(2, 3, 84, 84)
    vit.blocks[-1].attn["qkv"].weight *= 5
    q, k, _ = vit.blocks[-1].qkv(vit.tokens(obs))
    attention = pretrain.F.scaled_dot_product_attention(q, k, torch.eye(26).expand(2, 3, 26, 26))
    patches = attention[:, :, 0, 1:]
    maps = attention_maps(vit, obs)
    match(class_attention(vit, obs), patches)
    least, most = patches.aminmax(dim=2, keepdim=True)
    match(maps[..., :80:16, :80:16].flatten(2), (patches - least) / (most - least))
    assert maps.shape == (2, 3, 84, 84) and not maps[..., 80:].any()
