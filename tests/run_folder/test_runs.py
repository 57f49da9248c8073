"""The run folder: what it holds, resuming, and what is refused."""

import json
import os
import re
import signal
from pathlib import Path

import pytest
import torch
import toys
from short_runs import (
    HALFWAY,
    ROOT,
    SCRIPTS,
    SMALL_VIT,
    contents,
    curve,
    events,
    every_script,
    flatten,
    interrupt,
    parse,
    results,
    signal_at,
    train,
    two_scripts,
)

pytestmark = pytest.mark.usefixtures("toy_world")
NO_RUN = "run holds no run that this linear_probe.py can resume"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        *((name, "") for name in SCRIPTS),
        ("spr", "--ssl barlow --tau 0.5"),
        ("pretrain", f"--ssl dino {SMALL_VIT} --max-frames 6 --batch-size 2"),
        ("probe", "--no-freeze-encoder"),
        ("bbf", "--agent sr-spr --ssl barlow --prioritized --replay-ratio 2 --reset-interval 1"),
        ("sac", "--ssl playvirtual --action-repeat 3 --learning-starts 5"),
    ],
)
def test_a_resumed_run_is_the_unbroken_run_bit_for_bit(name, flags, capsys):
    whole = train(name, flags, "whole")
    interrupt(name, flags)
    assert "To resume" in capsys.readouterr().err
    assert torch.load("run/checkpoint.pt", weights_only=True)["format"] == 1
    resumed = train(name, f"{flags} --checkpoint-every 9999 --no-cudagraphs")

    assert resumed.steps == whole.steps - HALFWAY[name]
    assert not torch.equal(flatten(whole.agent), whole.initial)
    torch.testing.assert_close(resumed.agent.state_dict(), whole.agent.state_dict(), rtol=0, atol=0)
    for key in results().keys() - {"args", "seconds", "run_id"}:
        assert results()[key] == results("whole")[key]
    for tag in set(events("whole").Tags()["scalars"]) - {"charts/SPS"}:
        assert curve(tag) == curve(tag, "whole"), tag


@pytest.mark.slow
@every_script
def test_a_finished_run(name, capsys):
    train(name)
    first, weights = results(), "encoder.pt" if name == "pretrain" else "model.pt"
    assert {n for n in contents() if not n.startswith("events")} == {weights, "results.json"}
    assert first["format"] == torch.load(f"run/{weights}", weights_only=True)["format"] == 1
    assert (first["script"], first["device"]) == (SCRIPTS[name].__name__, "cpu")
    assert {"exp_name", "env_id", "seed", "args", "versions", "seconds"} < first.keys()
    assert capsys.readouterr().out.endswith("Run folder: run\n")

    page = (ROOT / "docs/scripts" / f"{first['script']}.md").read_text()
    page += (ROOT / "docs/runs.md").read_text()  # the common tags
    tags = events().Tags()
    assert "hyperparameters/text_summary" in tags["tensors"]
    for tag in tags["scalars"] + tags["images"]:
        assert f"`{tag}`" in page

    saved = contents()[weights]
    assert train(name).steps == 0
    assert contents()[weights] == saved
    assert "Nothing was trained" in capsys.readouterr().out
    (repeat,) = Path("run").glob("repeat-*.json")
    assert json.loads(repeat.read_bytes()) | {"seconds": 0} == first | {"seconds": 0}


def test_the_default_folder_is_named_on_stopping(capsys, monkeypatch):
    script = SCRIPTS["probe"]
    monkeypatch.setattr(script.Run, "log", lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(SystemExit):
        script.main(parse("probe", "--seed 3 --exp-name '../a b|c'"))
    (folder,) = Path("runs").iterdir()
    assert re.fullmatch(r"PongNoFrameskip-v4__\.\.-a b\|c__3__\d+", folder.name)
    assert capsys.readouterr().err.endswith(f" --run-dir {folder}\n")
    table = events(folder).Tensors("hyperparameters/text_summary")[0].tensor_proto.string_val[0]
    assert rb"|exp_name|../a b\|c|" in table


@two_scripts
def test_other_settings_are_refused_by_name(name):
    interrupt(name, number=signal.SIGINT)
    before = contents()
    with pytest.raises(SystemExit, match=r"--learning-rate was .*, --seed was 1"):
        train(name, "--seed 2 --learning-rate 0.123")
    assert contents() == before


@pytest.mark.parametrize("name", ["spr", "bbf"])
def test_an_ablation_does_not_pass_for_the_default(name):
    interrupt(name, "--ssl-weight 0")
    with pytest.raises(SystemExit, match=r"--ssl-weight was 0\.0"):
        train(name)


@pytest.mark.slow
def test_an_optimiser_that_is_assigned_midway_resumes():
    def reset(run, agent):
        if run.step == 28:
            agent.optimizer = SCRIPTS["spr"].adam(agent.optimizer.param_groups[0]["params"], 0.01)

    def reset_and_stop(run, agent):
        reset(run, agent)
        signal_at(31)(run, agent)

    whole = train("spr", folder="whole", each_step=reset)
    with pytest.raises(SystemExit):
        train("spr", each_step=reset_and_stop)
    assert torch.equal(flatten(train("spr").agent), flatten(whole.agent))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "zip archive|Invalid argument"),
        (lambda path: torch.save(torch.nn.Linear(1, 1), path), "Weights only load failed"),
        (lambda path: torch.save(torch.ones(1), path), NO_RUN),
        (lambda path: torch.save({"w": torch.ones(1)}, path), NO_RUN),
        (lambda path: torch.save(torch.load(path) | {"format": 2}, path), NO_RUN),
        (lambda path: path.rename("run/results.json"), NO_RUN),
    ],
)
def test_damaged_and_foreign_files_are_left_alone(damage, message):
    interrupt("probe")
    damage(Path("run/checkpoint.pt"))
    before = contents()
    with pytest.raises((SystemExit, Exception), match=message):
        train("probe")
    assert contents() == before


def test_a_file_in_place_of_the_folder():
    Path("run").write_text("notes")
    with pytest.raises(FileExistsError):
        train("probe")
    assert Path("run").read_text() == "notes"


@pytest.mark.parametrize("name", ["pretrain", "probe"])
def test_changed_data_is_noticed(name):
    interrupt(name)
    toys.write_data(Path("data/Pong"), 1, **{k: v[::-1] for k, v in toys.moving_block(300).items()})
    with pytest.raises(SystemExit, match="has changed"):
        train(name)


def test_a_changed_emulator_is_noticed(monkeypatch):
    interrupt("rainbow")
    monkeypatch.setattr(toys.SideGame, "length", 7)
    with pytest.raises(SystemExit, match="other frames"):
        train("rainbow")


@every_script
def test_a_non_finite_loss_keeps_the_last_good_checkpoint(name):
    def poison(run, agent):
        if run.step == HALFWAY[name] + 1:
            next(p for p in agent.parameters() if p.requires_grad).data.fill_(float("nan"))
            list(agent.parameters())[-1].data.fill_(float("nan"))

    flags = "--eval-every 99" if name == "sac" else ""  # which would bring a checkpoint of its own
    with pytest.raises(SystemExit, match="is nan at step"):
        train(name, f"--checkpoint-every {HALFWAY[name]} {flags}", each_step=poison)
    saved = torch.load("run/checkpoint.pt", weights_only=True)
    assert saved["step"] == HALFWAY[name]
    assert all(x.isfinite().all() for x in saved["agent"].values())
    assert not Path("run/results.json").exists()


def test_a_failed_write_keeps_the_old_file():
    Path("file").write_bytes(b"old")
    with pytest.raises(OSError, match="disk full"), SCRIPTS["spr"].atomic(Path("file")) as file:
        file.write(b"new")
        raise OSError("disk full")
    assert Path("file").read_bytes() == b"old" and not list(Path().glob("*.partial"))


def test_a_file_is_on_the_disk_before_it_takes_its_name(monkeypatch):
    synced = []

    def fsync(descriptor):
        synced.append((os.fstat(descriptor).st_size, Path("file").exists()))

    monkeypatch.setattr(os, "fsync", fsync)
    with SCRIPTS["spr"].atomic(Path("file")) as file:
        file.write(b"new")
    assert synced == [(3, False)]


def test_runs_that_start_in_the_same_second_get_their_own_folders():
    for _ in range(3):
        with SCRIPTS["probe"].open_run(parse("probe"), "x", "model.pt", torch.device("cpu")):
            pass
    assert len(list(Path("runs").iterdir())) == 3


def test_a_signal_does_not_wait_for_sacs_evaluation(monkeypatch):
    monkeypatch.setattr(SCRIPTS["sac"], "play_episode", lambda *_: pytest.fail("it evaluated"))
    with pytest.raises(SystemExit, match="143"):
        train("sac", each_step=signal_at(40))


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        *((name, "--learning-rate nan", "--learning-rate must be") for name in SCRIPTS),
        *((name, "--batch-size 0", "--batch-size must be") for name in SCRIPTS),
        ("spr", "--env-id Pnog", "nearest is Pong"),
        ("spr", "--gamma 1.5", "--gamma must be at least 0, at most 1"),
        ("spr", "--ssl none --ssl-weight 1", "no loss for --ssl-weight"),
        ("bbf", "--ssl none --ssl-weight 1", "no loss for --ssl-weight"),
        ("spr", "--seed -1", "--seed must be"),
        ("spr", "--ssl-weight inf", "--ssl-weight must be"),
        ("spr", "--total-timesteps 25", "must exceed --learning-starts"),
        ("spr", "--buffer-size 13", "at least 14"),
        ("spr", "--buffer-size 2000000000 --total-timesteps 2000000000", "lower --buffer-size"),
        ("rainbow", "--patch-size 8", "needs --encoder vit"),
        ("rainbow", "--save-replay new --collect-steps 2000000000", "lower --collect-steps"),
        ("rainbow", "--collect-steps 5", "needs --save-replay"),
        ("rainbow", "--pretrained nowhere.pt", "cannot read nowhere.pt (FileNotFoundError)"),
        ("pretrain", "--ssl dino", "need --encoder vit"),
        ("pretrain", "--data nowhere", "nowhere holds no"),
        ("pretrain", "--games Alien", "the checkpoints of Alien in data are []"),
        ("pretrain", "--checkpoints 2", "are [1]"),
        ("pretrain", "--max-frames 10", "less than a batch"),
        ("pretrain", "--data None --max-frames 2000000000", "lower --max-frames"),
        ("pretrain", "--encoder resnet --batch-size 500000", "lower --batch-size"),
        ("probe", "--train-size 2", "--train-size must be at least 4"),
        (
            "probe",
            "--no-freeze-encoder --train-size 9000000 --batch-size 9000000",
            "or --batch-size",
        ),
        ("bbf", "--ssl barlow --replay-ratio 3", "--replay-ratio must be even"),
        ("bbf", "--replay-ratio 0 --reset-interval None", "--replay-ratio must be"),
        ("bbf", "--gamma 1", "--gamma must be at least 0, at most 0.999999"),
        ("bbf", "--n-step 1 --early-bootstrap", "its own target"),
        ("bbf", "--learning-starts 9", "at least 10"),
        ("bbf", "--total-timesteps 29", "must exceed --learning-starts + 1"),
        ("bbf", "--total-timesteps 2000000000", "lower --total-timesteps"),
        ("bbf", "--width 2048", "--width must be"),
        ("sac", "--total-timesteps 30", "must exceed 2 x --learning-starts"),
        ("sac", "--image-size 14", "at least 15"),
        ("sac", "--jumps 16", "--jumps must be at least 1, at most 15"),
    ],
)
def test_bad_input(name, flags, message, capsys):
    with pytest.raises(SystemExit) as stopped:
        train(name, flags)
    said = " ".join(f"{stopped.value.code} {capsys.readouterr().err}".replace("│", "").split())
    assert stopped.value.code and message in said
    assert not list(Path().glob("run/*.pt"))
