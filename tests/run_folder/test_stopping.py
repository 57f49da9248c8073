"""A run saves however it is told to stop, and whether or not it can still print."""

import os
import pty
import select
import shlex
import signal
import subprocess
import sys
import termios
import time
from pathlib import Path

import pytest
import torch
from short_runs import (
    HALFWAY,
    ROOT,
    SCRIPTS,
    contents,
    curve,
    flatten,
    interrupt,
    probe,
    signal_at,
    train,
    two_scripts,
)

RUN = f"{shlex.join([sys.executable, str(ROOT / 'rainbow_vit_atari.py')])} --encoder der"
RUN += " --env-id Asterix --learning-starts 30 --batch-size 4 --total-timesteps 9999 --run-dir run"


def saved_step(folder="run"):
    return torch.load(f"{folder}/checkpoint.pt", weights_only=True)["step"]


@two_scripts
@pytest.mark.parametrize("number", ["SIGHUP", "SIGUSR1", "SIGUSR2"])
def test_a_signal_saves_although_nothing_can_be_printed(name, number, toy_world, monkeypatch):
    def broken(*_):
        raise BrokenPipeError

    signal.signal(getattr(signal, number), lambda *_: pytest.fail("the run did not take it"))
    monkeypatch.setattr(sys.stderr, "write", broken)
    interrupt(name, number=getattr(signal, number))
    assert saved_step() == HALFWAY[name]


@two_scripts
def test_an_ignored_signal_stays_so(name, toy_world):
    """As nohup ignores SIGHUP, and a sweep's jobs Slurm's warning."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    train(name, each_step=signal_at(HALFWAY[name], signal.SIGHUP))
    assert Path("run/results.json").exists()


def test_sigint_stops_a_shells_background_job(toy_world):
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # as `command &` has it
    interrupt("probe", number=signal.SIGINT)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["spr", "rainbow", "bbf", "sac"])
def test_a_signal_in_the_middle_of_an_evaluation(name, toy_world, monkeypatch):
    """It ends that evaluation at once, and so does another when the resumed run repeats it."""
    script = SCRIPTS[name]
    step = 40 if name == "sac" else 30
    whole = train(name, f"--eval-every {step}", "whole")

    def signalled(*_):
        signal.raise_signal(signal.SIGTERM)
        pytest.fail("the evaluation went on")

    with monkeypatch.context() as patch:
        patch.setattr(script, "play_episode" if name == "sac" else "play", signalled)
        for _ in range(2):
            with pytest.raises(SystemExit, match="143"):
                train(name, f"--eval-every {step}")
            assert saved_step() == step - 1
    assert torch.equal(flatten(train(name, f"--eval-every {step}").agent), flatten(whole.agent))
    assert curve("eval/episodic_return") == curve("eval/episodic_return", "whole")


@pytest.mark.slow
@pytest.mark.parametrize("file", ["run/checkpoint.pt", "run/model.pt", "own.pt"])
def test_damaged_bytes_are_refused(file, toy_world):
    torch.save(probe.make_encoder("der", None)[0].state_dict(), "own.pt")
    interrupt("probe", "--pretrained own.pt")
    if file == "run/model.pt":
        train("probe", "--pretrained own.pt")
    data = bytearray(Path(file).read_bytes())
    data[len(data) // 2 : len(data) // 2 + 4096] = bytes(4096)
    Path(file).write_bytes(data)
    before = contents()
    with pytest.raises(SystemExit, match=f"{file} is damaged"):
        train("probe", "--pretrained own.pt", "new" if file == "own.pt" else "run")
    assert contents() == before


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None
        time.sleep(0.05)


@pytest.fixture
def start():
    """Starts a shell command in a session of its own, and ends that session afterwards."""
    processes = []

    def started(command, **streams):
        processes.append(subprocess.Popen(command, shell=True, start_new_session=True, **streams))
        return processes[-1]

    yield started
    for process in processes:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.slow
def test_a_closed_terminal(start):
    terminal, its_end = pty.openpty()
    termios.tcsetwinsize(its_end, (24, 80))
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # which the command inherits
    process = start(f"exec {RUN}", stdout=its_end, stderr=its_end)
    os.close(its_end)
    shown = b""
    while shown.count(b"training") < 2:
        assert select.select([terminal], [], [], 60)[0], shown
        shown += os.read(terminal, 1000)
    os.close(terminal)
    process.send_signal(signal.SIGHUP)
    assert process.wait(60)
    assert saved_step() > 0


@pytest.mark.slow
def test_ctrl_c_under_tee_during_an_evaluation(start):
    flags = "--eval-every 40 --eval-episodes 50"
    process = start(f"trap : INT; {RUN} {flags} 2>&1 | tee log >/dev/null")
    wait_for(lambda: Path("log").exists() and "evaluating" in Path("log").read_text(), process)
    os.killpg(process.pid, signal.SIGINT)
    process.wait(60)
    assert saved_step() == 39


@pytest.mark.slow
def test_a_closed_pipe(start):
    flags = "--total-timesteps 60 --eval-episodes 1 --eval-max-frames 100"
    start(f"{RUN} {flags} 2>&1 | head -n 2").wait(120)
    assert Path("run/results.json").exists()
