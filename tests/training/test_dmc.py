"""sac_spr_dmc.py on the control suite's real tasks, which need a GL library."""

import os
import subprocess
import sys

import numpy as np
import pytest
from short_runs import ROOT, sac


@pytest.mark.slow
@pytest.mark.gl
@pytest.mark.parametrize("name", [*sac.TASKS, "quadruped-walk", "lqr-lqr_2_1"])
def test_real_tasks_step_render_and_resume(name):
    args = sac.Args(env_id=name)
    task = sac.Task(args, stream=0)
    first = task.obs
    for _ in range(2 * args.action_repeat + 1):
        task.step(np.ones(task.action_dim, np.float32))
    assert task.obs.shape == (9, 100, 100) and task.obs[-3:].std() > 5
    assert not np.array_equal(task.obs, first)
    highest = np.where(task.env.action_spec().maximum < 1e9, task.env.action_spec().maximum, 1)
    assert np.allclose(task.env.physics.data.ctrl, highest)

    obs, state, physics = task.obs, task.state_dict(), task.env.physics.get_state()
    task.reset(1)
    task.load_state_dict(state)
    assert np.array_equal(task.obs, obs) and np.array_equal(task.env.physics.get_state(), physics)
    task.env.physics.free()


@pytest.mark.gl
def test_task_names():
    for text in "ball_in_cup-catch", "Ball in cup, catch", "dm_control/ball_in_cup-catch-v0":
        args = sac.Args(env_id=text)
        assert (args.env_id, args.action_repeat, args.learning_rate) == (
            "ball_in_cup-catch",
            4,
            1e-3,
        )
    assert sac.task_name("humanoid_CMU-stand") == "humanoid_CMU-stand"
    assert sac.Args(env_id="cheetah_run").learning_rate == 2e-4
    with pytest.raises(ValueError, match="nearest is cheetah-run"):
        sac.Args(env_id="cheeta-run")


@pytest.mark.slow
@pytest.mark.gl
@pytest.mark.parametrize("backend", ["off", "glfw"])  # glfw, with no screen, fails at exit too
def test_a_users_backend_is_respected_and_its_failure_explained(backend):
    command = [sys.executable, ROOT / "sac_spr_dmc.py"]
    env = os.environ | {"MUJOCO_GL": backend, "DISPLAY": "", "WAYLAND_DISPLAY": "none"}
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert f"MUJOCO_GL={backend}" in result.stderr and "libegl1" in result.stderr


@pytest.mark.slow
@pytest.mark.gl
def test_the_camera_follows_the_dog_and_not_its_ball():
    task = sac.Task(sac.Args(env_id="dog-fetch"), stream=0)
    for episode in range(4):
        task.reset(episode)
        red, _, blue = task.obs[-3:].astype(int)
        assert ((red > blue + 40) & (red > 120)).mean() > 0.002  # only the dog is orange
    task.env.physics.free()
