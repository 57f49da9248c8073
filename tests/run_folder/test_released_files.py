"""What each release's own scripts wrote, today's open, resume and compute again."""

import argparse
import importlib.util
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
import toys
from reporting import inputs as report_inputs
from short_runs import HALFWAY, ROOT, SCRIPTS, SMALL_VIT, flatten, results, signal_at, train

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("toy_world")]
RELEASES = {"f5528cc": SCRIPTS.keys() - {"bbf"}, "df1ced9": SCRIPTS.keys()}  # and their scripts
RELEASES["4ecdcb9"] = SCRIPTS.keys()
RELEASES["d0f2411"] = SCRIPTS.keys()
# The flags with which today's scripts do what those releases did by default.
OLD_DEFAULTS = {"pretrain": "--no-clip-gradients", "probe": "--no-standardize"}
# Each run, and a step about halfway through its updates.
RUNS = [
    ("spr", "", 31),
    ("spr", "--ssl barlow-non --tau 0.5", 31),
    ("spr", "--ssl vicreg --no-stop-gradient", 31),
    ("rainbow", "", 31),
    ("rainbow", f"{SMALL_VIT} --total-timesteps 29", 27),
    ("pretrain", "", 3),
    ("pretrain", "--ssl moco --max-frames 12", 2),
    ("pretrain", f"--ssl dino {SMALL_VIT} --max-frames 6 --batch-size 2", 3),
    ("probe", "", 7),
    ("sac", "--ssl playvirtual", 47),
    ("sac", "--ssl barlow-pred", 47),
]
LATER_RUNS = [  # that f5528cc could not make
    ("probe", "--standardize", 7),
    ("bbf", "--prioritized", 31),
    ("bbf", "--agent sr-spr --ssl vicreg --replay-ratio 2 --early-bootstrap", 31),
]
LATEST_RUNS = [
    ("spr", "--ssl infonce", 31),
    ("spr", "--ssl sigreg", 31),
    ("bbf", "--ssl sigreg", 31),
    ("sac", "--ssl infonce", 47),
    ("rainbow", "", 31),
    ("pretrain", "--ssl moco --max-frames 12", 2),
    ("probe", "", 7),
]
oldest = pytest.mark.parametrize("old_scripts", ["f5528cc"], indirect=True)


@pytest.fixture(scope="module")
def old_scripts(request, tmp_path_factory):
    """A release's scripts, read from git's history."""
    if not shutil.which("git"):
        pytest.skip("needs git")
    folder = tmp_path_factory.mktemp(request.param)
    scripts = {}
    for name in RELEASES[request.param]:
        file = Path(SCRIPTS[name].__file__).relative_to(ROOT)
        command = ["git", "-C", ROOT, "show", f"{request.param}:{file}"]
        shown = subprocess.run(command, capture_output=True)
        if shown.returncode:
            pytest.skip(f"needs a clone with commit {request.param}")
        (folder / file.name).write_bytes(shown.stdout)
        spec = importlib.util.spec_from_file_location(f"{name}_{request.param}", folder / file.name)
        scripts[name] = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(scripts[name])
    return scripts


@pytest.fixture
def released(old_scripts):
    """Inside `with released():`, train() runs the release's scripts."""

    @contextmanager
    def swapped():
        with pytest.MonkeyPatch.context() as patch:
            for name, script in old_scripts.items():
                patch.setitem(SCRIPTS, name, script)
            toys.install(patch)
            yield

    return swapped


def outcome(folder):
    saved = results(folder)
    return saved.get("returns") or saved.get("f1") or saved["metrics"]


@pytest.mark.parametrize(
    ("old_scripts", "name", "flags", "halfway"),
    [
        *(("f5528cc", *run) for run in RUNS),
        *(("df1ced9", *run) for run in RUNS + LATER_RUNS),
        *(("4ecdcb9", *run) for run in LATEST_RUNS),
        *(("d0f2411", name, "", HALFWAY[name]) for name in SCRIPTS),
    ],
    indirect=["old_scripts"],
)
def test_a_released_run(name, flags, halfway, released, request, monkeypatch):
    monkeypatch.setattr(SCRIPTS["spr"], "BETA_STEPS", 35)  # so that 35 steps are a whole run
    if (name, flags) == ("pretrain", ""):  # VICReg on four samples magnifies float32's rounding
        torch.set_default_dtype(torch.float64)
        request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    with released():
        old = train(name, flags, "finished")
        with pytest.raises(SystemExit):
            train(name, flags, "stopped", signal_at(halfway))
    old_outcome = outcome("finished")
    old_results = results("finished")

    # The same seed gives the same weights, from the start or from the old checkpoint.
    # A default weight may have changed since. It must then be given as a flag.
    flags = f"{OLD_DEFAULTS.get(name, '')} {flags}"
    weight = old_results["args"].get("ssl_weight")
    if weight is not None:
        flags += f" --ssl-weight {weight}"
    fresh = train(name, flags, "fresh")
    resumed = train(name, flags, "stopped")
    assert torch.equal(fresh.initial, old.initial)
    assert resumed.steps == old.steps - halfway
    travelled = (flatten(old.agent) - old.initial).norm()
    for run in fresh, resumed:
        assert run.agent.state_dict().keys() == old.agent.state_dict().keys()
        assert (flatten(run.agent) - flatten(old.agent)).norm() < 1e-3 * travelled

    # The report reads the old results, and the old model scores what it scored.
    methods, _ = report_inputs.read_paths([Path("finished")])
    assert len(methods) == 1
    Path("finished/results.json").unlink()
    assert train(name, flags, "finished").steps == 0
    assert outcome("finished") == pytest.approx(old_outcome, rel=1e-5)
    assert old_results.keys() - {"earlier_evaluations"} <= results("finished").keys()


@pytest.mark.parametrize("old_scripts", ["f5528cc", "d0f2411"], indirect=True)
@pytest.mark.parametrize("name", OLD_DEFAULTS)
def test_an_old_run_does_not_resume_with_a_new_default(name, released):
    with released(), pytest.raises(SystemExit):
        train(name, each_step=signal_at(HALFWAY[name]))
    with pytest.raises(SystemExit, match=f"{OLD_DEFAULTS[name].replace('--no-', '--')} was False"):
        train(name)


@pytest.mark.parametrize("old_scripts", ["4ecdcb9"], indirect=True)
def test_an_old_run_refuses_todays_default_weight(released):
    with released(), pytest.raises(SystemExit):
        train("spr", "--ssl vicreg", each_step=signal_at(31))
    with pytest.raises(SystemExit, match=r"--ssl-weight was 1\.0"):
        train("spr", "--ssl vicreg")


@pytest.mark.parametrize("old_scripts", ["4ecdcb9"], indirect=True)
@pytest.mark.parametrize("name", ["rainbow", "probe"])
def test_a_run_that_began_from_another_programs_checkpoint(name, released):
    weights = SCRIPTS[name].make_encoder("der", None)[0].state_dict()
    teacher = {f"module.backbone.{key}": x for key, x in weights.items()}
    torch.save({"teacher": teacher, "args": argparse.Namespace()}, "dino.pth")
    flags = "--encoder None --pretrained dino.pth --pretrained-key teacher"
    with released():
        old = train(name, flags, "whole")
        with pytest.raises(SystemExit):
            train(name, flags, each_step=signal_at(HALFWAY[name]))
    flags += f" {OLD_DEFAULTS.get(name, '')} --encoder der --exp-name {name}-der-dino-teacher"
    assert torch.equal(flatten(train(name, flags).agent), flatten(old.agent))
    assert results()["pretrained_sha256"] == results("whole")["pretrained_sha256"]

    Path("dino.pth").unlink()  # the stored model opens without it, and away from its folder
    saved = torch.load("whole/model.pt", weights_only=True)
    args = SCRIPTS[name].Args(**saved["args"] | {"run_dir": None})
    assert args.exp_name == f"{name}-der-dino-teacher"


@oldest
@pytest.mark.parametrize("shape", ["sgi", "ring"])
@pytest.mark.parametrize("name", ["pretrain", "probe"])
def test_a_run_that_misread_its_data_is_refused_with_the_reason(name, shape, released):
    for number in (1, 25, 50, 501) if shape == "sgi" else (0,):
        toys.write_data(Path("copy/Pong"), number, **toys.moving_block(40 + number % 7))
    if shape == "sgi":
        toys.write_data(Path("copy/Pong"), 501, action=np.arange(44) % 2, **toys.scenes(44))
    else:
        toys.write_array(Path("copy/Pong/add_count_0.gz"), np.array(55))
    flags = "--data copy --epochs 1" + (" --max-frames 99" if name == "pretrain" else "")
    with released(), pytest.raises(SystemExit):
        train(name, flags, each_step=signal_at(2))
    with pytest.raises(SystemExit, match="or the way it is read, has changed"):
        train(name, f"{flags} {OLD_DEFAULTS[name]}")
    assert SCRIPTS[name].load(Path("run/checkpoint.pt"))["step"] == 2


@pytest.mark.parametrize("old_scripts", RELEASES, indirect=True)
def test_released_data_and_encoders(released):
    saving = "--env-id Pong --collect-steps 60 --save-replay"
    with released():
        train("rainbow", f"{saving} old", "player")
        train("pretrain", "--data old", "tov")
        train("probe", "--data old --pretrained tov/encoder.pt", "probe")

    train("rainbow", f"{saving} new", "player")
    old, new = ({x.name: x.read_bytes() for x in Path(d, "Pong").iterdir()} for d in ("old", "new"))
    assert len(old) == 8
    assert new == old

    train("probe", "--data old --pretrained tov/encoder.pt --no-standardize", "probe again")
    assert outcome("probe again") == outcome("probe")
    tuned = train("rainbow", "--pretrained tov/encoder.pt --freeze-encoder").agent
    weights = torch.load("tov/encoder.pt", weights_only=True)["weights"]
    torch.testing.assert_close(tuned.online.encoder.state_dict(), weights, rtol=0, atol=0)
