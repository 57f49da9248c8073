"""Every flag is either refused when a run resumes with another value, or changes no weight."""

import re
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from short_runs import SCRIPTS, every_script, parse, train

pytestmark = pytest.mark.usefixtures("toy_world")
# These act only on a GPU or in the compiler, so test_cuda.py and test_graphs.py compare their runs.
SPEED_FLAGS = {"cuda", "cudagraphs", "compile", "torch_deterministic", "recompute"}
OTHER_VALUES = {  # of the other flags that may differ
    "run_dir": "--run-dir other",
    "checkpoint_every": "--checkpoint-every 4",
    "track": "--track",
    "wandb_project_name": "--wandb-project-name other",
    "wandb_entity": "--wandb-entity other",
    "eval_episodes": "--eval-episodes 1",
    "eval_every": "--eval-every 16",
    "eval_max_frames": "--eval-max-frames 40",
    "capture_video": "--capture-video",
    "dormant_threshold": "--dormant-threshold 0.5",
    "save_replay": "--save-replay out",
    "collect_steps": "--collect-steps 5",
}


def is_free(name, flag):
    return re.fullmatch(SCRIPTS[name].FREE_FLAGS, flag)


@every_script
def test_each_of_the_other_flags_is_refused(name):
    script = SCRIPTS[name]
    args = parse(name)
    flags = script.as_json(vars(args))
    for flag in flags.keys() - OTHER_VALUES.keys() - SPEED_FLAGS:
        saved = {"script": script.SCRIPT, "format": 1, "args": flags | {flag: "another"}}
        torch.save(saved, "checkpoint.pt")
        with pytest.raises(SystemExit, match=f"--{flag.replace('_', '-')} was another"):
            script.read_run(args, Path("checkpoint.pt"))


@pytest.mark.slow
@every_script
def test_the_free_flags_change_no_weight(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", mock.Mock())
    monkeypatch.setattr(SCRIPTS[name], "record_video", lambda *_: None, raising=False)
    monkeypatch.setattr(SCRIPTS[name], "save_gif", lambda *_, **__: None, raising=False)
    monkeypatch.setattr("toys.ColourTask.control_timestep", lambda _: 0.1, raising=False)
    free = [flag for flag in SCRIPTS[name].Args.__dataclass_fields__ if is_free(name, flag)]
    plain = train(name).agent.state_dict()
    other = train(
        name, " ".join(OTHER_VALUES[flag] for flag in set(free) - SPEED_FLAGS)
    ).agent.state_dict()
    torch.testing.assert_close(other, plain, rtol=0, atol=0)
