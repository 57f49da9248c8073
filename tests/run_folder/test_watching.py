"""Evaluations during training, the protocol, the progress bars, Q-values and --track."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import toys
import tqdm
from processes import run
from short_runs import SCRIPTS, SHORT, curve, results, sac, signal_at, spr, train
from spies import Spy, watch_batch_norm

atari = pytest.mark.parametrize("name", ["spr", "rainbow", "bbf"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags"), [("spr", ""), ("rainbow", ""), ("rainbow", "--freeze-encoder"), ("bbf", "")]
)
def test_evaluating_midway_changes_no_weight_and_not_the_score(name, flags, toy_world, monkeypatch):
    if name == "rainbow":  # an encoder whose mode matters
        watch_batch_norm(Spy(monkeypatch), SCRIPTS[name])
    plain = train(name, flags, "plain")
    watched = train(name, f"{flags} --eval-every 7")
    torch.testing.assert_close(watched.agent.state_dict(), plain.agent.state_dict(), rtol=0, atol=0)
    assert results()["returns"] == results("plain")["returns"]
    points = curve("eval/episodic_return")
    assert [step for step, _ in points] == [7, 14, 21, 28, 35]
    assert points[-1:] == curve("eval/episodic_return", "plain")


@pytest.mark.slow
@atari
def test_an_evaluation_that_a_signal_cuts_short_is_made_up(name, toy_world, monkeypatch):
    train(name, "--eval-every 14", "whole")
    plays = Spy(monkeypatch).watch(SCRIPTS[name], "play")
    with pytest.raises(SystemExit):
        train(name, "--eval-every 14", each_step=signal_at(28))
    assert len(plays) == toys.SideGame.length  # those of step 14 alone
    train(name, "--eval-every 14")
    assert curve("eval/episodic_return") == curve("eval/episodic_return", "whole")


def test_the_speed_is_that_since_the_last_point(toy_world, monkeypatch):
    clock = SimpleNamespace(now=0.0, time=lambda: clock.now, time_ns=lambda: 0)
    monkeypatch.setattr(SCRIPTS["probe"], "time", clock)

    def take_time(run, _):
        clock.now += 0.5 if run.step <= 100 else 0.125

    train("probe", "--epochs 50", each_step=take_time)
    assert curve("charts/SPS") == [(100, 2), (200, 8), (250, 8)]


@pytest.mark.parametrize(("terminal", "lines"), [(True, 120), (False, 2)])
def test_a_bar_refreshes_each_second_in_a_terminal_and_each_minute_in_a_log(
    terminal, lines, capsys, monkeypatch
):
    clock = [0.0]
    monkeypatch.setattr(tqdm.std, "time", lambda: clock[0])
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    for step in spr.progress(range(480), "training"):
        clock[0] = (step + 1) / 4
    assert capsys.readouterr().err.count("training") == lines + 2  # and at its start and its end


@atari
def test_the_protocol_reaches_both_emulators_and_the_results(name, monkeypatch):
    script = SCRIPTS[name]
    spy = Spy(monkeypatch)
    training = spy.watch(script, "make_env")
    evaluation = spy.watch(script.ale_py.AtariVectorEnv, "__init__")
    train(name, "--sticky-actions --eval-max-frames 200 --total-timesteps 30 --eval-episodes 1")
    assert training[0].result.unwrapped.ale.getFloat("repeat_action_probability") == 0.25
    assert evaluation[0].repeat_action_probability == 0.25
    assert results()["capped_episodes"] == 1
    assert results()["exp_name"].endswith("-sticky")
    assert results()["protocol"] == {
        "sticky_actions": 0.25,
        "frame_skip": 4,
        "action_set": "minimal",
        "max_frames": 200,
    }


def test_sac_records_both_step_counts(toy_world):
    train("sac", "--action-repeat 3 --learning-starts 5")
    protocol = results()["protocol"]
    assert (protocol["control_steps"], protocol["agent_steps"]) == (60, 3 * 7)  # episodes of 20
    assert protocol["gl_backend"] == os.environ.get("MUJOCO_GL")


@pytest.mark.parametrize("name", ["spr", "rainbow", "sac"])
def test_the_training_bar_shows_the_latest_return(name, toy_world, capsys):
    train(name)
    _, latest = curve("charts/episodic_return")[-1]
    assert f"return={latest:.3g}]" in capsys.readouterr().err


@atari
def test_the_q_value_is_the_greedy_actions_expected_return(name, toy_world, monkeypatch):
    def known(value, advantage):  # one action is worth -10, and the other 2
        return torch.eye(51)[[0, 30]].log().expand(len(value), 2, 51)

    monkeypatch.setattr(SCRIPTS[name].Agent, "update", lambda *_: {"losses/rl": torch.ones(())})
    monkeypatch.setattr(SCRIPTS[name], "dueling", known)
    train(name)
    assert curve("losses/q_values") == [(35, pytest.approx(2))]


def test_sacs_q_value_is_that_of_replayed_actions(toy_world, monkeypatch):
    values = Spy(monkeypatch).watch(sac, "twin_q")
    rows = Spy(monkeypatch).watch(sac.ReplayBuffer, "add")
    train("sac")
    assert curve("losses/q_values") == [(60, pytest.approx(float(values[-1].result.mean())))]
    assert len(values[-1].action) > 10
    assert np.isin(values[-1].action, [row.action for row in rows]).all()


@pytest.mark.slow
def test_track_mirrors_tensorboard_and_a_resumed_run_stays_one(toy_world, monkeypatch):
    pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in "CONFIG", "CACHE", "DATA":
        monkeypatch.setenv(f"WANDB_{name}_DIR", os.getcwd())
    with pytest.raises(SystemExit):
        train("probe", each_step=signal_at(7))
    run_id = torch.load("run/checkpoint.pt", weights_only=True)["run_id"]

    tracking = "--track --wandb-project-name a-project --wandb-entity a-team"
    run("linear_probe", f"{SHORT['probe']} --run-dir run {tracking}")
    (record,) = Path("wandb").glob("offline-run-*/*.wandb")
    assert record.name == f"run-{run_id}.wandb"
    name = "PongNoFrameskip-v4__probe-der-standardized__1"
    for text in "a-project", "a-team", "losses/cross_entropy", "eval/f1", "train_size", name:
        assert text.encode() in record.read_bytes()


@pytest.mark.parametrize("fails", [False, True])
def test_track_groups_runs_plots_by_our_step_and_reports_a_failure(fails, toy_world, monkeypatch):
    wandb = mock.Mock()
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    with suppress(ZeroDivisionError):
        train("probe", "--track", each_step=lambda *_: 1 / (not fails))
    assert wandb.init.call_args.kwargs["group"] == "probe-der-standardized"
    tracker = wandb.init.return_value
    tracker.define_metric.assert_called_once_with("*", step_metric="global_step")
    tracker.finish.assert_called_once_with(exit_code=int(fails))
