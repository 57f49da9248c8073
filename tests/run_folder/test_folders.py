"""A run folder never lies or loses: other processes, edits, kills, links and full disks."""

import errno
import fcntl
import hashlib
import json
import multiprocessing
import os
import signal
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from reporting.inputs import read_paths
from short_runs import (
    HALFWAY,
    SCRIPTS,
    contents,
    curve,
    every_script,
    interrupt,
    parse,
    probe,
    rainbow,
    results,
    sac,
    signal_at,
    train,
    two_scripts,
)
from tensorboard.summary.writer.record_writer import RecordWriter

pytestmark = pytest.mark.usefixtures("toy_world")


def sha256(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def hold(folder, ready):
    args = parse("probe", f"--run-dir {folder}")
    with probe.open_run(args, "Pong", "model.pt", torch.device("cpu")):
        ready.set()
        time.sleep(60)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_second_process_is_refused_until_the_first_is_killed():
    context = multiprocessing.get_context("fork")
    ready = context.Event()
    owner = context.Process(target=hold, args=("run", ready))
    owner.start()
    try:
        assert ready.wait(60)
        before = contents().keys()
        for name in SCRIPTS:
            with pytest.raises(SystemExit, match="another process is running in run"):
                train(name)
        assert contents().keys() == before
    finally:
        owner.kill()
        owner.join()
    assert train("probe").steps == 10


@pytest.mark.slow
@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, 524])  # Lustre, NFS and Cray's DVS
def test_without_locks_a_run_says_so_once_and_resumes_on_any_node(number, monkeypatch, capsys):
    monkeypatch.setattr(fcntl, "flock", mock.Mock(side_effect=OSError(number, "no locks here")))
    flags = "--env-id Alien --collect-steps 5 --save-replay out"
    interrupt("rainbow", flags)
    Path("run/.lock").write_text("1\nanother-node\n")  # as a killed run of an earlier release left
    capsys.readouterr()
    assert train("rainbow", flags).steps == 4
    assert capsys.readouterr().err.count("has no locks") == 1
    assert Path("out/Alien/observation_1.gz").exists()


@two_scripts
def test_a_failure_frees_the_folder_and_the_signals(name):
    handlers = [signal.getsignal(number) for number in probe.STOP_SIGNALS]
    with pytest.raises(ZeroDivisionError):
        train(name, each_step=lambda *_: 1 / 0)
    assert [signal.getsignal(number) for number in probe.STOP_SIGNALS] == handlers
    assert train(name).steps > 0


def test_drafts_that_a_kill_left_do_not_pile_up():
    Path("run").mkdir()
    Path("run/.checkpoint.pt.partial").touch()
    interrupt("probe")
    assert not list(Path("run").glob("*.partial"))


@two_scripts
def test_results_record_the_hash_of_the_script(name, capsys):
    train(name)
    assert results()["script_sha256"] == [sha256(SCRIPTS[name].__file__)]
    assert "has changed" not in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rainbow", "probe"])
def test_other_pretrained_weights_are_refused(name):
    def save_random_encoder():
        torch.save(rainbow.make_encoder("der", None)[0].state_dict(), "own.pt")

    save_random_encoder()
    first = Path("own.pt").read_bytes()
    interrupt(name, "--pretrained own.pt")
    save_random_encoder()
    with pytest.raises(SystemExit, match=r"own\.pt has changed since run began"):
        train(name, "--pretrained own.pt")
    Path("own.pt").write_bytes(first)
    train(name, "--pretrained own.pt")
    assert results()["pretrained_sha256"] == sha256("own.pt")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["spr", "rainbow", "sac"])
def test_a_later_evaluation_leaves_the_results_and_the_curves_alone(name, capsys):
    train(name, "--eval-episodes 5")
    first = Path("run/results.json").read_bytes()
    evaluations = curve("eval/episodic_return")
    for episodes in 3, 1:
        assert train(name, f"--eval-episodes {episodes}").steps == 0
    assert Path("run/results.json").read_bytes() == first
    assert curve("eval/episodic_return") == evaluations

    files = sorted(Path("run").glob("repeat-*.json"))
    assert [len(json.loads(file.read_bytes())["returns"]) for file in files] == [3, 1]
    assert files[-1].name in capsys.readouterr().out
    ((method,), _) = read_paths([Path("run")])
    assert method.all_runs == [results()]


@pytest.mark.parametrize(
    ("link", "flags"),
    [("runs", ""), ("runs", "--run-dir runs/a/b"), ("out", "--run-dir run --save-replay out")],
)
def test_a_link_to_purged_space_gets_its_folder_again(link, flags):
    Path(link).symlink_to("purged")
    rainbow.main(parse("rainbow", f"{flags} --collect-steps 0"))
    assert list(Path("purged").iterdir())


@pytest.mark.parametrize("during", ["save", "close"])
def test_a_second_signal_while_stopping_leaves_a_whole_checkpoint(during, monkeypatch):
    owner = torch if during == "save" else probe.SummaryWriter
    function = getattr(owner, during)
    calls = []

    def interrupted(*args):
        calls.append(during)
        assert len(calls) == 1  # the writer's lock would never be released
        signal.raise_signal(signal.SIGTERM)
        return function(*args)

    monkeypatch.setattr(owner, during, interrupted)
    interrupt("probe")
    assert calls == [during]
    assert torch.load("run/checkpoint.pt", weights_only=True)["step"] == HALFWAY["probe"]


def test_a_signal_while_tensorboard_writes_does_not_deadlock(monkeypatch):
    lock = threading.Lock()  # as its writer has

    def interrupted(_, tag, *point):
        with lock:
            if tag == "eval/f1":
                signal.raise_signal(signal.SIGTERM)

    closings = []
    monkeypatch.setattr(probe.SummaryWriter, "add_scalar", interrupted)
    monkeypatch.setattr(probe.SummaryWriter, "close", lambda _: closings.append(lock.locked()))
    with pytest.raises(SystemExit, match="143"):
        train("probe")
    assert closings == [False]


@pytest.mark.parametrize("name", ["pretrain", "probe"])
def test_ctrl_c_while_data_loads_is_a_clean_exit(name, monkeypatch):
    script = SCRIPTS[name]
    monkeypatch.setattr(script, "valid_rows", lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises((SystemExit, KeyboardInterrupt), match="130"):
        train(name)


@pytest.mark.parametrize("lost", ["observation", "terminal"])
def test_a_half_saved_set_of_data_is_completed(lost):
    flags = "--env-id Alien --collect-steps 30 --save-replay out"
    train("rainbow", flags)
    whole = contents("out/Alien")
    for checkpoint in 0, 1:
        path = Path(f"out/Alien/{lost}_{checkpoint}.gz")
        path.rename(path.with_name(f".{path.name}.partial"))
    train("rainbow", flags)
    assert contents("out/Alien") == whole


def test_someone_elses_partial_set_is_kept_and_the_run_finishes(capsys):
    train("rainbow", "--env-id Pong")
    before = contents("data/Pong")  # observations and actions alone, as checkpoint 1
    train("rainbow", "--env-id Pong --collect-steps 30 --save-replay data")
    assert "observation_1.gz holds other data and is kept" in capsys.readouterr().out
    assert {k: v for k, v in contents("data/Pong").items() if k.endswith("_1.gz")} == before


@pytest.mark.slow
@pytest.mark.parametrize("stop", [39, 40, 41, 59])
def test_sac_stopped_near_an_evaluation_or_a_log_gives_the_unbroken_curves(stop):
    train("sac", folder="whole")
    with pytest.raises(SystemExit):
        train("sac", each_step=signal_at(stop))
    train("sac")
    assert [step for step, _ in curve("eval/episodic_return")] == [40, 60]
    for tag in "eval/episodic_return", "losses/critic", "losses/actor":
        assert curve(tag) == curve(tag, "whole")


@every_script
def test_memory_is_announced_before_it_is_taken(name, monkeypatch, capsys):
    def killed_at_the_frames(allocate):
        def guarded(*shape, **options):
            if options.get("dtype") == torch.uint8:
                raise MemoryError
            return allocate(*shape, **options)

        return guarded

    for function in "zeros", "empty":
        monkeypatch.setattr(torch, function, killed_at_the_frames(getattr(torch, function)))
    with pytest.raises(MemoryError):
        train(name)
    assert "GB on the cpu, set by --" in capsys.readouterr().out


@two_scripts
@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_disk_that_fills_under_tensorboard(name, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def fill(run, _):
        if run.step == HALFWAY[name] + 1:
            patch.setattr(RecordWriter, "write", full)
            run.log({"charts/SPS": 1})

    flags = f"--checkpoint-every {HALFWAY[name]}"
    with (
        monkeypatch.context() as patch,
        pytest.raises(OSError, match="No space left on device"),
    ):
        train(name, flags, each_step=fill)
    assert torch.load("run/checkpoint.pt", weights_only=True)["step"] == HALFWAY[name]
    assert train(name, flags).steps > 0


@pytest.mark.parametrize("name", ["spr", "rainbow"])
@pytest.mark.parametrize("every", [1, 9999])
def test_a_non_finite_priority_stops_the_run_and_is_never_saved(name, every, monkeypatch):
    buffer = SCRIPTS[name].ReplayBuffer
    add = buffer.add

    def poisoned(replay, *row):
        add(replay, *row)
        if replay.count >= 32:
            replay.priorities[3] = torch.nan

    monkeypatch.setattr(buffer, "add", poisoned)
    flags = f"--total-timesteps 33 --checkpoint-every {every}"
    with pytest.raises(SystemExit, match="is nan at step"):
        train(name, flags)
    assert not Path("run/model.pt").exists()
    if every == 1:
        assert torch.load("run/checkpoint.pt", weights_only=True)["step"] == 31


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: None, "FileNotFoundError"),
        (lambda path: path.write_text(json.dumps({"a": 1})), "convert it with"),
        (lambda path: sac.np.savez(path.open("wb"), w=[1]), "convert it with"),
        (lambda path: torch.save(torch.ones(3), path), "convert it with"),
        (lambda path: torch.save({"format": "pt"}, path), "not exactly one of our encoders"),
    ],
)
def test_a_sound_file_of_another_kind_is_not_called_damaged(make, message):
    make(Path("own.pt"))
    with pytest.raises((SystemExit, ValueError), match=message) as refused:
        probe.Args(pretrained="own.pt")
    assert "damaged" not in str(refused.value)


def test_missing_data_is_not_called_damaged():
    Path("data/Pong/action_1.gz").unlink()
    with pytest.raises(SystemExit, match=r"No such file or directory: .data/Pong/action_1\.gz"):
        train("probe")
