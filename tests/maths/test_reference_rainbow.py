"""rainbow_vit_atari.py against Kaixhin/Rainbow, from the replay buffer to the changed weights."""

from functools import partial

import torch
from reference_values import cases, fill, match, read

import rainbow_vit_atari as rainbow

CPU = torch.device("cpu")
FIRST_TOLERANCE = 1e-4
LATER_TOLERANCE = 1e-3  # Adam's first step magnifies rounding


def filled_replay(args, settings, tensors):
    replay = rainbow.ReplayBuffer(args, CPU)
    add = rainbow.Graphed(replay.add, CPU, False)
    for t, frame in enumerate(tensors["history.frames"]):
        action = int(tensors["history.actions"][t])
        reward = float(tensors["history.rewards"][t])
        add(frame.byte(), action, reward, t in settings["dones"])
    priorities = tensors["history.priorities_x10"] / 10
    replay.priorities.copy_(priorities)
    replay.max_priority.fill_(priorities.max())
    return replay


def filled_agent(args, settings, tensors):
    agent = rainbow.Agent(args, settings["num_actions"], CPU)
    fill(agent, tensors)
    for name, layer in agent.named_modules():
        if isinstance(layer, rainbow.NoisyLinear):
            layer.noise.copy_(tensors[f"{name}.noise"])
    return agent


def observe_update(agent, replay, rows, beta):
    """Updates on the given rows, and returns what happened under the file's names."""
    replay.draw = lambda batch_size: rows
    batch = replay.batch(rows, beta)
    cross_entropy = agent.loss(batch)

    norms = {}  # hooks see each gradient before it is clipped

    def keep_norm(name, gradient):
        norms[name] = gradient.norm()

    parameters = agent.online.named_parameters()
    hooks = [parameter.register_hook(partial(keep_norm, name)) for name, parameter in parameters]
    metrics = agent.update(replay, beta)
    for hook in hooks:
        hook.remove()

    return {
        "obs_sums": (batch.obs * 255).round().sum(dim=(1, 2, 3)),
        "returns": batch.returns,
        "discounts": batch.discounts,
        "weights": batch.weights,
        "cross_entropy": cross_entropy,
        "loss": metrics["losses/rl"],
        "grad_norm": metrics["losses/grad_norm"],
        "grad_norms": norms,
        "priorities_after": replay.priorities[rows],
        "max_priority_after": replay.max_priority.item(),
    }


def match_all(got, want, tolerance):
    assert got.keys() == want.keys()
    for name, value in want.items():
        if isinstance(value, dict):
            match_all(got[name], value, tolerance)
        else:
            match(got[name], value, name, tolerance)


@cases("rainbow_update*.json")
def test_whole_updates(case, monkeypatch):
    settings, tensors, expected = read(case)
    assert expected.keys() == {"updates", "change"}
    args = rainbow.Args(
        encoder=settings["encoder"],
        n_step=settings["n_step"],
        gamma=settings["gamma"],
        learning_rate=settings["learning_rate"],
        batch_size=len(settings["rows"][0]),
        buffer_size=len(tensors["history.frames"]),
    )
    replay = filled_replay(args, settings, tensors)
    agent = filled_agent(args, settings, tensors)
    monkeypatch.setattr(rainbow, "draw_noise", lambda network: None)  # the file's noise stays

    beta = torch.tensor(settings["beta"])
    tolerance = FIRST_TOLERANCE
    for rows, want in zip(settings["rows"], expected["updates"], strict=True):
        got = observe_update(agent, replay, torch.tensor(rows), beta)
        match_all(got, want, tolerance)
        tolerance = LATER_TOLERANCE

    change = {
        name: (parameter - tensors[f"online.{name}"]).norm()
        for name, parameter in agent.online.named_parameters()
    }
    match_all(change, expected["change"], LATER_TOLERANCE)
