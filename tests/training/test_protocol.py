"""The settings that a score depends on, as the papers and their code give them."""

import ale_py
import numpy as np
import pytest
import torch
import toys
from short_runs import SCRIPTS, parse, spr, train
from spies import Spy
from torch.nn.utils import get_total_norm

CPU = torch.device("cpu")
atari = pytest.mark.parametrize("name", ["spr", "rainbow", "bbf"])
ATARI_100K = {"total_timesteps": 100_000, "eval_max_frames": 108_000, "sticky": 0}
RAINBOW = {"buffer_size": 100_000, "batch_size": 32, "learning_rate": 1e-4, "gamma": 0.99}
DEFAULTS = {
    "spr": {
        **ATARI_100K,
        **RAINBOW,
        "learning_starts": 2_000,
        "n_step": 10,
        "jumps": 5,
        "tau": 1,
        "barlow_lambda": 0.0051,
        "eval_episodes": 100,
        "dormant_threshold": 0.025,
    },
    "rainbow": {
        **ATARI_100K,
        **RAINBOW,
        "learning_starts": 1_600,
        "n_step": 20,
        "target_network_frequency": 2_000,
        "patch_size": 8,
        "eval_episodes": 10,
    },
    "bbf": {
        **ATARI_100K,
        "learning_starts": 2_000,
        "learning_rate": 1e-4,
        "jumps": 5,
        "barlow_lambda": 0.0051,
        "eval_episodes": 100,
        "dormant_threshold": 0.025,
    },
    "sac": {
        "total_timesteps": 100_000,
        "learning_starts": 1_000,
        "buffer_size": 100_000,
        "batch_size": 512,
        "ssl_batch_size": 128,
        "gamma": 0.99,
        "jumps": 6,
        "virtual_trajectories": 10,
        "barlow_lambda": 0.0051,
        "eval_episodes": 10,
    },
    "pretrain": {
        "epochs": 10,
        "batch_size": 512,
        "invariance_weight": 25,
        "variance_weight": 25,
        "covariance_weight": 10,
        "temporal_weight": 0.1,
        "neighbour_distance": 3,
    },
    "probe": {
        "train_size": 100_000,
        "test_size": 10_000,
        "epochs": 100,
        "batch_size": 512,
        "learning_rate": 1e-3,
    },
}
RAINBOWS_ADAM = {"eps": 1.5e-4, "betas": (0.9, 0.999)}
PLAIN_ADAM = {"eps": 1e-8, "betas": (0.9, 0.999), "weight_decay": 0}
OPTIMISERS = {  # each group of each optimiser, in order
    "spr": [RAINBOWS_ADAM | {"weight_decay": 0}],
    "rainbow": [RAINBOWS_ADAM | {"weight_decay": 0}],
    "bbf": [RAINBOWS_ADAM | {"weight_decay": 0.1}, RAINBOWS_ADAM | {"weight_decay": 0}],
    "sac": [PLAIN_ADAM] * 4 + [PLAIN_ADAM | {"lr": 1e-4, "betas": (0.5, 0.999)}],
    "probe": [{"momentum": 0.9, "weight_decay": 0, "nesterov": False}],
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_default_flags(name):
    args = SCRIPTS[name].Args()
    assert {flag: getattr(args, flag) for flag in DEFAULTS[name]} == DEFAULTS[name]


@pytest.mark.parametrize("name", OPTIMISERS)
def test_the_optimisers(name, toy_world):
    agent = SCRIPTS[name].Agent(parse(name), 2, CPU)
    groups = [
        group
        for optimizer in SCRIPTS[name].optimizers_of(agent)
        for group in optimizer.param_groups
    ]
    for group, settings in zip(groups, OPTIMISERS[name], strict=True):
        assert {key: group[key] for key in settings} == settings


@pytest.mark.parametrize(("name", "sigma"), [("spr", 0.5), ("rainbow", 0.1)])
def test_the_first_noise(name, sigma):
    layer = SCRIPTS[name].NoisyLinear(16, 4)
    assert layer.weight_sigma.unique().item() == pytest.approx(sigma / 4)
    assert layer.bias_sigma.unique().item() == pytest.approx(sigma / 2)


def test_spr_clips_the_q_network_and_the_transition_model_apart_and_not_the_predictor(toy_world):
    agent = train("spr", "--total-timesteps 26 --ssl-weight 1e6").agent
    online, transition, predictor = (
        float(get_total_norm([p.grad for p in network.parameters()]))
        for network in (agent.online, agent.transition, agent.predictor)
    )
    assert (online, transition) == pytest.approx((10, 10), rel=1e-3)
    assert predictor > 100


def test_sac_clips_its_self_supervised_gradient(toy_world, monkeypatch):
    sac = SCRIPTS["sac"]
    loss = sac.byol_loss
    monkeypatch.setattr(sac, "byol_loss", lambda *views: 1e6 * loss(*views))
    groups = train("sac").agent.ssl_optimizer.param_groups
    gradients = [p.grad for group in groups for p in group["params"]]
    assert get_total_norm(gradients) == pytest.approx(10, rel=1e-3)


@pytest.mark.slow
def test_a_training_game_opens_with_1_to_30_no_ops_and_lasts_30_minutes():
    env = spr.make_env("Breakout")  # the others have the same text
    env.reset(seed=0)
    assert {env.reset()[1]["episode_frame_number"] for _ in range(400)} == set(range(1, 31))
    assert env.unwrapped.ale.getInt("max_num_frames_per_episode") == 30 * 60 * 60


@pytest.mark.slow
def test_an_evaluation_game_opens_with_0_to_29_no_ops():
    envs = spr.make_eval_envs("Breakout", 1)
    envs.reset(seed=0)
    assert {int(envs.reset()[1]["episode_frame_number"][0]) for _ in range(400)} == set(range(30))


@atari
def test_an_evaluation_game_is_whole_and_opens_with_up_to_30_no_ops(name, monkeypatch):
    made = Spy(monkeypatch).watch(ale_py.AtariVectorEnv, "__init__")
    SCRIPTS[name].start_game(SCRIPTS[name].Args(), seed=1)
    (env,) = made
    assert (env.noop_max, env.frameskip, env.max_num_frames_per_episode) == (30, 4, 108_000)
    assert not (env.episodic_life or env.reward_clipping or env.use_fire_reset)
    assert not (env.repeat_action_probability or env.full_action_space)


@atari
def test_each_evaluation_game_has_a_seed_of_its_own_that_follows_the_runs(
    name, toy_world, monkeypatch
):
    script = SCRIPTS[name]
    resets = Spy(monkeypatch).watch(toys.SideGame, "reset")
    idle = toys.policy(lambda obs: torch.zeros(len(obs)).long(), 2)
    for seed in 1, 2, 1:
        script.evaluate(idle, parse(name, f"--seed {seed} --eval-episodes 4"))
    first, second, again = map(set, np.reshape([call.seed for call in resets], (3, 4)))
    assert first == again
    assert len(first | second | {1, 2}) == 4 + 4 + 2  # nor is any a training game's
