"""Runs the scripts' real main functions for a few steps, and reads what they leave."""

import json
import shlex
import signal
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import tyro
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import bbf_ssl_atari as bbf
import linear_probe as probe
import rainbow_vit_atari as rainbow
import sac_spr_dmc as sac
import spr_ssl_atari as spr
import tov_vicreg_pretrain as pretrain

ROOT = Path(__file__).parents[2]
SCRIPTS = {
    "spr": spr,
    "rainbow": rainbow,
    "pretrain": pretrain,
    "probe": probe,
    "sac": sac,
    "bbf": bbf,
}
# About ten updates each, in the toy_world fixture. A later flag overrides an earlier one.
SHORT = {
    "spr": "--total-timesteps 35 --learning-starts 25 --buffer-size 30 --batch-size 3 --jumps 2"
    " --updates-per-step 1 --eval-episodes 2",
    "rainbow": "--encoder der --total-timesteps 35 --learning-starts 25 --buffer-size 30"
    " --batch-size 3 --n-step 5 --target-network-frequency 7 --eval-episodes 2",
    "pretrain": "--encoder der --data data --max-frames 28 --batch-size 4 --epochs 2",
    "probe": "--encoder der --env-id Pong --train-size 20 --test-size 9 --batch-size 4 --epochs 2",
    "sac": "--env-id toy --total-timesteps 60 --learning-starts 15 --buffer-size 24 --batch-size 4"
    " --ssl-batch-size 3 --jumps 2 --virtual-trajectories 2 --image-size 16 --filters 4"
    " --hidden-width 16 --model-width 8 --eval-every 40 --eval-episodes 2",
    "bbf": "--total-timesteps 35 --learning-starts 28 --reset-interval 4 --batch-size 2 --jumps 2"
    " --width 1 --hidden 8 --eval-episodes 2",
}
SMALL_VIT = "--encoder vit --patch-size 28"
HALFWAY = {"spr": 31, "rainbow": 31, "pretrain": 3, "probe": 7, "sac": 47, "bbf": 31}
every_script = pytest.mark.parametrize("name", SCRIPTS)
# The block that every script ends with has the same text in all, so one or two stand for the six.
two_scripts = pytest.mark.parametrize("name", ["spr", "probe"])


def parse(name, flags=""):
    return tyro.cli(SCRIPTS[name].Args, args=shlex.split(f"{SHORT[name]} {flags}"))


def train(name, flags="", folder="run", each_step=lambda run, agent: None):
    """Calls main. Returns the agent, its weights before the first step, and the steps taken."""
    script, seen = SCRIPTS[name], SimpleNamespace(steps=0, folder=Path(folder))
    steps = script.Run.steps

    def watched(run, total, agent, **state):
        seen.agent, seen.initial = agent, flatten(agent)
        for step in steps(run, total, agent, **state):
            seen.steps += 1
            each_step(run, agent)
            yield step

    # TensorBoard orders event files by name, which is by the second in which they began.
    while list(Path(folder).glob(f"events.out.tfevents.{int(time.time())}.*")):
        time.sleep(0.05)
    with mock.patch.object(script.Run, "steps", watched):
        script.main(parse(name, f"--run-dir {shlex.quote(str(folder))} {flags}"))
    return seen


def measure_gradients_every(steps, name, monkeypatch):
    """SPR and BBF measure every 250 steps, which is longer than a test's whole run."""
    monkeypatch.setattr(SCRIPTS[name], "GRADIENTS_EVERY", steps, raising=False)


def signal_at(step, number=signal.SIGTERM):
    return lambda run, _: signal.raise_signal(number) if run.step == step else None


def flatten(agent):
    return torch.cat([p.detach().flatten().float() for p in agent.parameters()])


def results(folder="run"):
    return json.loads(Path(folder, "results.json").read_text())


def events(folder="run"):
    return EventAccumulator(str(folder)).Reload()


def curve(tag, folder="run"):
    return [(point.step, point.value) for point in events(folder).Scalars(tag)]


def interrupt(name, flags="", number=signal.SIGTERM):
    with pytest.raises(SystemExit) as stopped:
        train(name, flags, each_step=signal_at(HALFWAY[name], number))
    assert stopped.value.code == 128 + number


def contents(folder="run"):
    return {path.name: path.read_bytes() for path in Path(folder).glob("[!.]*") if path.is_file()}
