"""Small stand-ins for Atari, DMControl and DQN Replay data."""

import gzip
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import torch
from short_runs import SCRIPTS


class SideGame(gym.Env):
    """A block shows on the left or right; naming its side scores 1, and the other side -1."""

    observation_space = gym.spaces.Box(0, 255, (84, 84), np.uint8)
    action_space = gym.spaces.Discrete(2)
    length = 20

    def show(self):
        self.side = self.np_random.integers(2)
        frame = np.full((84, 84), 30, np.uint8)
        frame[20:60, 8 + 40 * self.side :][:, :28] = 220
        return frame

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.show(), {"lives": 2}

    def step(self, action):
        reward = 1.0 if action == self.side else -1.0
        self.time += 1
        return self.show(), reward, self.time == self.length, False, {"lives": 2 - self.time // 12}


class ColourTask:
    """The screen is red or green; the reward is 1 for the action 3 on red and 1 on green."""

    def __init__(self, length=20):
        self.length, self.control_steps = length, 0
        self.renderer = "a toy"
        self.task = SimpleNamespace(random=np.random.RandomState())
        self.physics = SimpleNamespace(render=self.render, free=lambda: None)

    def action_spec(self):
        return SimpleNamespace(shape=(1,), minimum=np.array([1.0]), maximum=np.array([3.0]))

    def render(self, height, width, camera_id):
        frame = np.zeros((height, width, 3), np.uint8)
        frame[..., self.green], frame[..., 2] = 255, self.time % 256
        return frame

    def reset(self):
        self.time, self.green = 0, self.task.random.randint(2)

    def step(self, action):
        reward = 1 - abs(action[0] - (1 if self.green else 3))
        self.time, self.green = self.time + 1, self.task.random.randint(2)
        self.control_steps += 1
        return SimpleNamespace(reward=reward, last=lambda: self.time == self.length)


def install(monkeypatch):
    for script in SCRIPTS["spr"], SCRIPTS["rainbow"], SCRIPTS["bbf"]:

        def eval_envs(_, count, stack=script.STACK, **options):
            def make():
                return gym.wrappers.FrameStackObservation(SideGame(), stack, padding_type="zero")

            return gym.vector.SyncVectorEnv([make] * count)

        monkeypatch.setattr(script, "make_env", lambda *_, **__: SideGame())
        monkeypatch.setattr(script, "make_eval_envs", eval_envs)
    monkeypatch.setattr(SCRIPTS["sac"], "task_name", str)
    monkeypatch.setattr(SCRIPTS["sac"], "load_task", lambda _: ColourTask())
    monkeypatch.setattr(SCRIPTS["sac"], "version", lambda _: "toy")


def moving_block(rows):
    """A block of changing size and brightness falls on one side; the action names that side."""
    rng = np.random.default_rng(0)
    frames, sides = np.full((rows, 84, 84), 30, np.uint8), rng.integers(2, size=rows)
    for t, side in enumerate(sides):
        frames[t, 3 * t % 50 :, 8 + 40 * side :][: rng.integers(20, 34), :28] = rng.integers(
            150, 256
        )
    return {"observation": frames, "action": sides.astype(np.int32)}


def scenes(rows):
    """Stretches of dark, bright and striped frames: content that survives any crop or flip."""
    stripes = np.tile(np.arange(84) // 7 % 2 * 100, (84, 1))
    kinds = np.stack([0 * stripes + 5, 0 * stripes + 105, stripes, stripes.T])
    noise = np.random.default_rng(0).integers(1, 20, (rows, 84, 84))
    return {"observation": (kinds[np.arange(rows) // 25 % 4] + noise).astype(np.uint8)}


def write_array(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    with gzip.open(path, "wb", compresslevel=1) as file:
        np.save(file, array)


def write_data(folder, checkpoint, **fields):
    for field, array in fields.items():
        write_array(folder / f"{field}_{checkpoint}.gz", array)


class DelayedGame(SideGame):
    """One choice of side, paid a step late. Meanwhile a bar shows what is on its way."""

    length = 2

    def step(self, action):
        self.time += 1
        frame = np.full((84, 84), 30, np.uint8)
        if self.time == self.length:
            return frame, self.owed, True, False, {"lives": 2}
        self.owed = 1.0 if action == self.side else -1.0
        top = 10 if self.owed > 0 else 50
        frame[top : top + 20] = 220
        return frame, 0.0, False, False, {"lives": 2}


class DelayedColourTask(ColourTask):
    """Each reward comes a step late. Meanwhile the blue channel shows what is on its way."""

    def render(self, height, width, camera_id):
        frame = super().render(height, width, camera_id)
        frame[..., 2] = round(127 * (1 + self.owed))
        return frame

    def reset(self):
        super().reset()
        self.owed = 0.0

    def step(self, action):
        timestep = super().step(action)
        earned = float(timestep.reward)
        timestep.reward = self.owed
        self.owed = earned
        return timestep


class StaticTask(ColourTask):
    """The screen is noise, so that no two frames or crops are alike."""

    def render(self, height, width, camera_id):
        return self.task.random.randint(256, size=(height, width, 3), dtype=np.uint8)


class DodgingGame(SideGame):
    """The block moves away from the side just named, so every next frame can be predicted."""

    def step(self, action):
        _, *outcome = super().step(action)
        self.side = 1 - action
        frame = np.full((84, 84), 30, np.uint8)
        left = 8 + 40 * self.side
        frame[20:60, left : left + 28] = 220
        return frame, *outcome


def policy(choose, actions):
    """In place of an agent."""
    agent = SimpleNamespace(act=choose, actions=actions, atoms=torch.zeros(1), eval=lambda: agent)
    return agent
