"""sac_spr_dmc.py's own update against the PlayVirtual authors' code."""

import itertools

import pytest
import torch
from reference_values import cases, fill, match, read, under

import sac_spr_dmc as sac

CPU = torch.device("cpu")
pytestmark = cases("sac_spr_update*.json")
LOSSES = {
    "critic_loss": "critic",
    "prediction_loss": "prediction",
    "weighted_cycle_loss": "cycle",
    "actor_loss": "actor",
    "alpha_loss": "alpha",
}


@pytest.fixture
def build(case, monkeypatch):
    """Makes an agent and a buffer that hold the file's weights, batches and noise."""
    settings, tensors, expected = read(case)
    transitions = torch.stack([tensors["obs"], tensors["next_obs"]])
    frames = torch.cat([x.reshape(-1, 3, 100, 100) for x in (transitions, tensors["sequence_obs"])])
    stacks = torch.arange(len(frames)).view(-1, 3).tensor_split([2 * settings["batch_size"]])
    batches = [
        sac.Batch(stacks[0].view(2, -1, 3), tensors["action"][None], tensors["reward"].T),
        sac.Batch(stacks[1].view(settings["jumps"] + 1, -1, 3), tensors["sequence_actions"], None),
    ]

    def centre_crop(replay, stacks):
        stacks = stacks.reshape(-1, 3)
        return replay.observe(stacks, torch.full((len(stacks), 2), 8)) / 255

    def make(ssl, **flags):
        args = sac.Args(
            ssl,
            buffer_size=len(frames),
            model_width=settings["transition_width"],
            hidden_width=settings["hidden_dim"],
            **{
                k: settings[k]
                for k in (
                    "jumps",
                    "virtual_trajectories",
                    "filters",
                    "projector_width",
                    "learning_rate",
                )
            },
            **flags,
        )
        replay = sac.ReplayBuffer(args, settings["action_dim"], CPU)
        replay.frames.copy_(frames)
        replay.sample = lambda _, steps: batches[steps > 1]
        agent = sac.Agent(args, settings["action_dim"], CPU)
        fill(agent, tensors | {"log_alpha": agent.log_alpha})

        def update(i):
            noise = iter([tensors["next_action_noise"], tensors["action_noise"]])
            monkeypatch.setattr(torch, "randn_like", lambda _: next(noise))
            t = settings["env_steps"][i]
            return agent.update(replay, t // settings["action_repeat"] % 2 == 0, torch.tensor(t))

        return agent, update

    monkeypatch.setattr(sac, "task_name", str)
    monkeypatch.setattr(sac, "random_crop", centre_crop)
    monkeypatch.setattr(sac, "crop_and_scale", centre_crop)
    monkeypatch.setattr(sac, "virtual_actions", lambda *_: tensors["virtual_actions"])
    make.settings, make.tensors, make.expected = settings, tensors, expected
    return make


def match_norms(tensors, expected, tolerance=1e-4):
    for prefix, norm in expected.items():
        values = torch.cat([x.flatten() for x in under(prefix, tensors).values()])
        match(values.double().norm(), norm, prefix, tolerance)


def test_at_given_weights(build, monkeypatch):
    (agent, update), expected, gradients = (
        build("playvirtual"),
        build.expected["at_given_weights"],
        [],
    )

    def record():
        gradients.append(
            {n: p.grad.clone() for n, p in agent.named_parameters() if p.grad is not None}
        )

    clip = torch.nn.utils.clip_grad_norm_
    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", lambda *x: record() or clip(*x))
    for optimizer in sac.optimizers_of(agent):
        optimizer.step = record
    losses = update(0)

    for key, name in LOSSES.items():
        match(losses[f"losses/{name}"], expected[key], key)
    match(sac.cycle_weight(torch.tensor(build.settings["env_steps"][0])), expected["cycle_weight"])
    del gradients[2]  # between the two clips
    for got, norms in zip(gradients, expected["grad_norms"].values(), strict=True):
        match_norms(got, norms)


@pytest.mark.parametrize(("ssl", "key"), [("playvirtual", "playvirtual"), ("byol", "spr")])
def test_three_whole_updates(build, ssl, key):
    (agent, update), expected = build(ssl), build.expected[key]
    before = {name: p.detach().clone() for name, p in agent.named_parameters()}
    for i in range(3):
        losses, want = update(i), expected[f"update_{i + 1}"]
        assert losses.keys() == {f"losses/{LOSSES[name]}" for name in want}
        for name, value in want.items():
            match(losses[f"losses/{LOSSES[name]}"], value, f"{name} of update {i + 1}")
    changes = {name: p.detach() - before[name] for name, p in agent.named_parameters()}
    match_norms(changes, expected["change_norms"], tolerance=5e-4)  # Adam magnifies rounding


@pytest.mark.parametrize(
    ("objective", "head"), [*itertools.product(["barlow", "vicreg"], ["", "-pred"])]
)
def test_equation_10_one_jump_at_a_time(build, objective, head):
    agent, update = build(objective + head)
    agent.critic_optimizer.step = lambda: None
    obs, terms = build.tensors["sequence_obs"][..., 8:92, 8:92] / 255, []
    z = agent.encoder(obs[0])
    for k in range(len(obs)):
        if k:
            z = agent.forward_model(torch.cat([z, build.tensors["sequence_actions"][k - 1]], 1))
        z_a = agent.predictor(agent.projector(z))
        assert torch.equal(z_a, agent.projector(z)) == (not head)
        pair = z_a, agent.target_projector(agent.target_encoder(obs[k])), torch.ones(len(z))
        terms.append(
            sac.barlow_loss(*pair, 0.0051) if objective == "barlow" else sac.vicreg_loss(*pair, 10)
        )
    match(update(1)["losses/prediction"], (terms[0] + sum(terms[1:]) / len(terms[1:])).item())
