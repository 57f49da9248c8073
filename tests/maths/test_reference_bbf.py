"""bbf_ssl_atari.py against the official code, from replay to the weights after a reset."""

import pytest
import torch
from reference_values import cases, fill, match, read, under
from spies import Spy

import bbf_ssl_atari as bbf

CPU = torch.device("cpu")
FIRST = bbf.STACK - 1  # the row of the first step
pytestmark = cases("bbf_update*.json", "sr_spr_update*.json")
both_bootstraps = pytest.mark.parametrize("official", [False, True], ids=["corrected", "official"])


def make_args(settings, **flags):
    """Only the sizes and the rate are given: all else must be the agent's defaults."""
    sizes = {"width": settings["width"], "hidden": settings["hidden_size"]}
    sizes |= {name: settings[name] for name in ("batch_size", "learning_rate")}
    return bbf.Args(settings["agent"], total_timesteps=200, learning_starts=20, **sizes | flags)


def filled(args, frames, actions, rewards, dones):
    replay = bbf.ReplayBuffer(args, CPU)
    add = bbf.Graphed(replay.add, CPU, False)
    for frame, action, reward, done in zip(frames, actions, rewards, dones, strict=True):
        add(frame.byte(), int(action), float(reward), bool(done))
    return replay


def centre_crop(replay, stacks):
    stacks = stacks.reshape(-1, bbf.STACK)
    return replay.observe(stacks, torch.full((len(stacks), 2), bbf.PAD)) / 255


def pixels(replay, stacks):
    return (centre_crop(replay, stacks) * 255).round().long().unflatten(0, stacks.shape[:-1])


class Case:
    """An agent and a buffer that hold the file's weights and trajectories."""

    def __init__(self, case, official, monkeypatch, **flags):
        monkeypatch.setattr(bbf, "augment", centre_crop)
        self.settings, self.tensors, expected = read(case)
        self.expected = expected if official else expected | expected["fixed_bootstrap"]
        args = make_args(self.settings, early_bootstrap=official, prioritized=True, **flags)
        names = "frames", "actions", "rewards", "dones"
        self.replay = filled(args, *(self.tensors[f"batch.{x}"].flatten(0, 1) for x in names))
        count, length = self.tensors["batch.actions"].shape
        self.rows = (FIRST + torch.arange(count) * length + self.settings["start_index"]).chunk(2)

        self.agent = bbf.Agent(args, self.settings["num_actions"], CPU)
        for network in self.agent.online, self.agent.target:
            fill(network, self.tensors)
        for name, delta in under("target_delta.", self.tensors).items():
            self.agent.target.get_parameter(name).add_(delta)
        fill(self.agent.transition, self.tensors, "transition.")
        fill(self.agent.predictor, self.tensors, "predictor.")

    def prepare(self, half):
        self.replay.priorities[torch.cat(self.rows)] = self.tensors["batch.priorities"]
        self.replay.draw = lambda _: self.rows[half]
        self.agent.updates.fill_(self.settings["updates_since_reset"])

    def update(self, half):
        self.prepare(half)
        return self.agent.update(self.replay)

    def online(self):
        named = self.agent.named_parameters()
        return {name.removeprefix("online."): p for name, p in named if p.requires_grad}

    def target(self):
        return dict(self.agent.target.named_parameters())


def copied(weights):
    return {name: x.detach().clone() for name, x in weights.items()}


def minus(weights, others):
    return {name: weights[name] - others[name] for name in weights.keys() & others.keys()}


def norm(tensors):
    return torch.cat([x.flatten() for x in tensors]).double().norm()


def match_modules(weights, expected):
    assert {name.split(".")[0] for name in weights} == expected.keys()
    for module, value in expected.items():
        match(norm(under(f"{module}.", weights).values()), value, module, 1e-3)


@both_bootstraps
def test_batches(case, official, monkeypatch):
    made = Case(case, official, monkeypatch)
    calls = Spy(monkeypatch).watch(bbf.ReplayBuffer, "batch")
    for half in 0, 1:
        made.update(half)
    assert calls[0].n == made.settings["n_step"]
    match(calls[0].gamma, made.settings["gamma"])

    def joined(field, dim=0):
        return torch.cat([getattr(call.result, field) for call in calls], dim)

    expected = made.expected
    match(joined("returns"), expected["n_step_returns"])
    match(joined("discounts"), [expected["discount"] * (1 - d) for d in expected["n_step_done"]])
    match(joined("weights"), expected["importance_weights"])
    assert joined("mask", 1)[1:].tolist() == expected["ssl_mask"]
    for stacks, key in (joined("stacks", 1), "observation"), (joined("next_stacks"), "bootstrap"):
        assert pixels(made.replay, stacks).sum((-3, -2, -1)).tolist() == expected[f"{key}_sums"]


@both_bootstraps
def test_two_updates_a_reset_and_two_more(case, official, monkeypatch):
    made = Case(case, official, monkeypatch)
    agent, expected = made.agent, made.expected
    start, target_start = copied(made.online()), copied(made.target())
    first_obs = made.replay.plain_obs(made.rows[0])
    match(bbf.q_values(agent.online(first_obs), agent.atoms), expected["q_values"])

    spy = Spy(monkeypatch)
    picks, targets, matrices = (spy.watch(bbf, x) for x in ("greedy", "c51_target", "byol_loss"))
    per_sample = spy.watch(bbf.Agent, "rl_loss")
    metrics = made.update(0)
    assert picks[0].result.tolist() == expected["next_actions"]
    match(targets[0].result @ agent.atoms, expected["target_means"])
    match(per_sample[0].result, expected["rl_loss_per_sample"])
    match(made.replay.priorities[made.rows[0]] ** 2, expected["rl_loss_per_sample"])
    match(matrices[0].result, expected["ssl_loss_matrix"])
    for name in "rl", "ssl", "total":
        match(metrics[f"losses/{name}"], expected[f"{name}_loss"], name)
    grads = {name: p.grad for name, p in made.online().items()}
    for name, value in expected["grad_norms"].items():
        match(grads[name].norm(), value, name, 1e-3)
    match_modules(grads, expected["module_grad_norms"])

    match(made.update(1)["losses/total"], expected["second_total_loss"], tolerance=1e-3)
    match(norm(p.grad for p in made.online().values()), expected["second_grad_norm"], "", 1e-3)
    change = minus(made.online(), start)
    match_modules(change, expected["online_change"])
    match_modules(minus(made.target(), target_start), expected["target_change"])
    for kind, value in expected["change_along"].items():
        along = sum((change[n].double() * start[n]).sum() for n in start if n.endswith(kind))
        match(along, value, kind, 5e-3)

    draws = {p: made.tensors.get(f"fresh.{name}") for name, p in made.online().items()}
    draws |= {p: made.tensors.get(f"fresh_target.{name}") for name, p in made.target().items()}
    fresh = bbf.fresh_weights
    monkeypatch.setattr(
        bbf, "fresh_weights", lambda name, p: fresh(name, p) if p.ndim == 1 else draws[p]
    )
    agent.reset()
    after = expected["reset"]
    assert agent.updates == 0
    match_modules(made.online(), after["online_norms"])
    match_modules(made.target(), after["target_norms"])
    match_modules(minus(made.online(), made.target()), after["online_target_distance"])
    start = copied(made.online())
    losses = torch.stack([made.update(half)["losses/total"] for half in (0, 1)])
    match(losses, after["total_losses"], tolerance=1e-3)
    match(norm(minus(made.online(), start).values()), after["online_change"], tolerance=1e-3)


@both_bootstraps
def test_variants(case, official, monkeypatch):
    for ssl, key in {
        "naked": "total_loss_both_off",
        "naked-non": "total_loss_weights_off",
        "naked-prio": "total_loss_mask_off",
        "none": "rl_loss",
    }.items():
        made = Case(case, official, monkeypatch, ssl=ssl)
        match(made.update(0)["losses/total"], made.expected[key], ssl)


@both_bootstraps
def test_a_history_row_by_row(case, official):
    settings, tensors, expected = read(case)
    history, expected = settings["history"], expected["history"]
    rewards = tensors["history.rewards"]
    times = torch.arange(len(rewards))
    dones = [t in history["dones"] + history["time_limits"] for t in times]  # a cut is a terminal
    frames = (times + 1).view(-1, 1, 1).expand(-1, 84, 84)
    replay = filled(
        make_args(settings, early_bootstrap=official), frames, 0 * times, rewards, dones
    )

    drawable = (replay.priorities.nonzero()[:, 0] - FIRST).tolist()
    assert drawable == list(range(len(rewards) - 10))
    assert set(expected["valid_rows"]) < set(drawable)
    rows = [row for row in expected["valid_rows"] if row < min(history["time_limits"])]
    n, gamma = torch.tensor(history["n_step"]), torch.tensor(history["gamma"])
    batch = replay.batch(FIRST + torch.tensor(rows), n, gamma)

    newest = pixels(replay, batch.next_stacks)[:, -1, 0, 0]
    assert (newest - int(not official)).tolist() == expected["bootstrap_frames"]
    match(batch.returns, expected["n_step_returns"])
    done = expected["n_step_done" if official else "fixed_n_step_done"]
    assert (batch.discounts == 0).tolist() == done
    assert batch.mask[1:].sum(dim=0).tolist() == expected["unmasked_jumps"]
    lit = pixels(replay, batch.stacks[0])[..., 0, 0].count_nonzero(dim=1)
    assert lit.tolist() == expected["nonzero_frames"]


def test_schedules(case):
    settings, _, expected = read(case)
    expected = expected["schedules"]
    args = bbf.Args(settings["agent"])
    progress = torch.arange(12_000, dtype=torch.float64) / bbf.ANNEALING_UPDATES
    n, gamma = bbf.annealed(args, progress)
    assert n[expected["updates"]].tolist() == expected["n_step"]
    match(1 - gamma[expected["updates"]], [1 - value for value in expected["gamma"]])
    assert (n.diff().nonzero()[:, 0] + 1).tolist() == expected["n_step_drops_at"]
    epsilon = [bbf.exploration(step, args.learning_starts) for step in expected["steps"]]
    assert epsilon == pytest.approx(expected["epsilon"])
    for ratio, steps in expected["reset_steps"].items():
        for ssl in "byol", "barlow":
            assert (
                list(bbf.reset_steps(bbf.Args(args.agent, ssl, replay_ratio=int(ratio)))) == steps
            )
