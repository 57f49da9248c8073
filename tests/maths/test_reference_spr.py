"""spr_ssl_atari.py against the official SPR code, from the replay buffer to clipped gradients."""

import pytest
import torch
from reference_values import cases, fill, match_each, read, under

import spr_ssl_atari as spr

CPU = torch.device("cpu")
pytestmark = [
    cases("spr_update*.json"),
    pytest.mark.parametrize("official", [False, True], ids=["corrected", "official"]),
]


@pytest.fixture
def build(case, official, monkeypatch):
    """Makes an agent and a buffer that hold the file's weights, noise and trajectories."""
    settings, tensors, expected = read(case)
    batch_size, length = tensors["batch.actions"].shape
    rows = torch.arange(batch_size) * length + settings["start_index"]

    def centre_crop(replay, stacks):
        stacks = stacks.reshape(-1, spr.STACK)
        return replay.observe(stacks, torch.full((len(stacks), 2), spr.PAD)) / 255

    def set_noise(network, which="online"):
        for name, layer in network.named_modules():
            if isinstance(layer, spr.NoisyLinear):
                e = torch.cat([tensors[f"noise.{which}.{name}.{end}"] for end in ("in", "out")])
                layer.noise.copy_(e.sign() * e.abs().sqrt())

    def make(**flags):
        args = spr.Args(buffer_size=200, bootstrap_through_terminals=official, **flags)
        replay = spr.ReplayBuffer(args, CPU)
        add = spr.Graphed(replay.add, CPU, False)
        fields = [tensors[f"batch.{name}"] for name in ("frames", "actions", "rewards", "dones")]
        for frame, action, reward, done in zip(*(x.flatten(0, 1) for x in fields), strict=True):
            add(frame.byte(), int(action), float(reward), bool(done))
        replay.priorities[rows] = tensors["batch.priorities"]
        replay.draw = lambda _: rows

        agent = spr.Agent(args, settings["num_actions"], CPU)
        fill(agent.online, tensors)
        fill(agent.target, tensors)
        fill(agent.transition, tensors, "transition.")
        fill(agent.predictor, tensors, "predictor.")
        set_noise(agent.online)
        set_noise(agent.target, "target")
        return agent, replay, replay.batch(rows, make.beta)

    monkeypatch.setattr(spr, "augment", centre_crop)
    monkeypatch.setattr(spr, "draw_noise", set_noise)
    make.beta, make.tensors = torch.tensor(settings["priority_beta"]), tensors
    make.expected = expected if official else expected["fixed_n_step_done"]
    return make


def trained(agent):
    return {n.removeprefix("online."): p for n, p in agent.named_parameters() if p.requires_grad}


def record_byol(monkeypatch):
    """Keeps what byol_loss returns inside the agent."""
    outputs, byol_loss = [], spr.byol_loss
    monkeypatch.setattr(spr, "byol_loss", lambda *z: outputs.append(byol_loss(*z)) or outputs[-1])
    return outputs


def test_batch(build):
    _, replay, batch = build()
    match_each(batch.returns, build.expected["n_step_returns"])
    match_each(1 - batch.discounts / 0.99**10, build.expected["n_step_done"])
    match_each(batch.weights, build.expected["importance_weights"])
    assert batch.mask.tolist() == build.expected["ssl_mask"]
    pixels = (spr.augment(replay, batch.stacks[:-1]) * 255).round().long()
    assert pixels.sum((1, 2, 3)).view(6, -1).tolist() == build.expected["observation_sums"]


def test_losses_per_sample(build, monkeypatch):
    matrices = record_byol(monkeypatch)
    for jumps in (0, 5):  # only ZeroJump computes row 0 of the matrix
        agent, replay, batch = build(jumps=jumps)
        agent.loss(replay, batch)
    match_each(torch.cat(matrices), build.expected["ssl_loss_matrix"])
    h = agent.online.encoder(spr.augment(replay, batch.stacks[0]))
    cross_entropy, kl = agent.rl_loss(h, replay, batch)
    match_each(cross_entropy, build.expected["rl_loss_per_sample"])
    match_each(kl, build.expected["kl_priority"])


def test_whole_update(build):
    agent, replay, batch = build()
    expected, norms = build.expected, {}
    for name, parameter in trained(agent).items():
        parameter.register_hook(lambda grad, name=name: norms.update({name: grad.norm()}))
    metrics = agent.update(replay, build.beta)

    for name in ("rl", "ssl", "total"):
        match_each(metrics[f"losses/{name}"], expected[f"{name}_loss"], name)
    match_each(metrics["losses/grad_norm"], expected["clip_group_norms"]["encoder_and_heads"])
    match_each(replay.priorities[batch.rows] ** 2, expected["kl_priority"])
    assert norms.keys() == expected["grad_norms"].keys()
    for name, parameter in trained(agent).items():
        match_each(norms[name], expected["grad_norms"][name], name)
        match_each(parameter.grad.norm(), expected["grad_norms_clipped"][name], name)
    for name, value in agent.online.state_dict().items():  # noise included
        assert torch.equal(agent.target.state_dict()[name], value), name


def test_variants(build):
    for ssl, key in {
        "naked": "total_loss_both_off",
        "naked-non": "total_loss_weights_off",
        "naked-prio": "total_loss_mask_off",
        "none": "rl_loss",
    }.items():
        agent, replay, batch = build(ssl=ssl)
        match_each(agent.loss(replay, batch)[0]["total"], build.expected[key], ssl)


def test_ssl_targets_come_from_the_target_network(build):
    agent, replay, batch = build()
    expected = build.expected["separate_ssl_target"]
    h = agent.online.encoder(spr.augment(replay, batch.stacks[0]))
    rl = (batch.weights * agent.rl_loss(h, replay, batch)[0]).mean()
    for name, delta in under("ssl_target_delta.", build.tensors).items():
        agent.target.get_parameter(name).add_(delta)
    total = rl + agent.args.ssl_weight * agent.ssl_loss(h, replay, batch, {})
    total.backward()
    match_each(total, expected["total_loss"])
    for name, parameter in trained(agent).items():
        match_each(parameter.grad.norm(), expected["grad_norms"][name], name)
