"""The environment, evaluation and video, on the real emulator."""

from functools import partial
from pathlib import Path

import ale_py
import gymnasium as gym
import numpy as np
import pytest
import torch
import toys
from PIL import Image
from short_runs import rainbow, spr
from toys import policy


@pytest.mark.parametrize(
    "text",
    [
        "KungFuMaster",
        "kung_fu_master",
        " Kung-Fu Master ",
        "kungfumaster",
        "KungFuMasterNoFrameskip-v4",
        "KungFuMasterDeterministic-v4",
        "KungFuMaster-v4",
        "ALE/KungFuMaster-v5",
    ],
)
def test_usual_spellings(text):
    assert spr.Args(env_id=text).env_id == "KungFuMasterNoFrameskip-v4"


def test_every_game_has_its_own_name():
    games = [id[4:-3] for id in gym.registry if id.startswith("ALE/") and id.endswith("-v5")]
    assert len(games) > 100 and [spr.game_name(game) for game in games] == games
    assert spr.game_name("Ms. Pac-Man") == "MsPacman"


def test_any_id_gives_four_frames_a_step_and_no_sticky_actions():
    env = spr.make_env("ALE/Pong-v5")
    before = env.reset(seed=1)[1]["episode_frame_number"]
    assert 1 <= before <= 30
    assert env.step(0)[4]["episode_frame_number"] == before + 4
    assert env.unwrapped.ale.getFloat("repeat_action_probability") == 0


def test_a_game_without_a_no_op_plays():
    assert spr.Game(spr.make_env("Backgammon"), 1).step(0)[0][0].any()


@pytest.mark.parametrize(("script", "restart"), [(spr, ()), (rainbow, ()), (rainbow, (True,))])
def test_lives_count_down_across_terminals(script, restart):
    game, lives, episode = script.Game(script.make_env("Breakout"), 1, *restart), [], {}
    while not episode:
        (*_, done), episode = game.step(1)
        if done:
            lives.append(game.lives)
            assert not game.obs[:-1].any() and game.obs[-1].any()
    assert lives == ([5] if restart else [4, 3, 2, 1, 5])
    assert episode["charts/episodic_length"] == len(game.actions)


def test_rewards_are_clipped_and_scores_are_not():
    game, rewards, episode = spr.Game(spr.make_env("MsPacman"), 1), [], {}
    while not episode:
        (_, _, reward, _), episode = game.step(3)
        rewards.append(reward)
    assert set(rewards) == {0, 1}
    assert episode["charts/episodic_return"] >= 10 * sum(rewards)


@pytest.mark.parametrize(("script", "name"), [(spr, "Pong"), (rainbow, "MsPacman")])
def test_evaluation_sees_and_scores_what_training_does(script, name, monkeypatch):
    monkeypatch.setattr(ale_py, "AtariVectorEnv", partial(ale_py.AtariVectorEnv, noop_max=0))
    env = script.make_env(name)
    env.noop_max = 0
    game, envs = script.Game(env, 1), script.make_eval_envs(name, 1)
    obs, score = envs.reset(seed=1)[0], 0
    for action in np.random.default_rng(0).integers(6, size=(120, 1)):
        assert np.array_equal(obs[0], game.obs)
        obs, reward, *_ = envs.step(action)
        score += reward[0]
        game.step(int(action[0]))
    assert score == game.score != 0


def test_a_policy_that_never_fires_is_cut_off_and_counted():
    batches = []
    idle = policy(lambda obs: batches.append(len(obs)) or torch.zeros(len(obs)).long(), 4)
    args = spr.Args(env_id="Breakout", eval_episodes=3, eval_max_frames=800)
    outcome = spr.evaluate(idle, args, epsilon=0)
    assert outcome == {"returns": [0, 0, 0], "capped_episodes": 3}
    assert batches[0] == 3 and 190 <= len(batches) <= 200


def test_only_the_games_still_being_played_are_emulated(toy_world, monkeypatch):
    make, lengths, steps = spr.make_eval_envs, [3, 10, 25], []
    step = toys.SideGame.step

    def uneven(*given, **options):
        envs = make(*given, **options)
        envs.envs[0].unwrapped.length = lengths.pop()
        return envs

    monkeypatch.setattr(spr, "make_eval_envs", uneven)
    monkeypatch.setattr(toys.SideGame, "step", lambda *given: steps.append(1) or step(*given))
    perfect = policy(lambda obs: (obs[:, -1, 30, 60] > 100).long(), 2)
    outcome = spr.evaluate(perfect, spr.Args(eval_episodes=3), epsilon=0)
    assert sorted(outcome["returns"]) == [3, 10, 25] and outcome["capped_episodes"] == 0
    assert len(steps) == 3 + 10 + 25


def test_video():
    firing = policy(lambda obs: torch.ones(len(obs)).long(), 4)
    spr.record_video(firing, spr.Args(env_id="Breakout"), Path("video.gif"))
    with Image.open("video.gif") as video:
        assert video.size == (160, 210) and video.n_frames > 50
        assert np.ptp(np.array(video.convert("RGB")), axis=2).any()  # in colour
