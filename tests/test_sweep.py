"""benchmark/sweep.py, over a stand-in script that starts at once and over a real one."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import report
import sweep
import tyro
from short_runs import ROOT, SCRIPTS, SHORT

STAND_IN = """
import json, os, signal, sys, time
from pathlib import Path

ssl: str = ""
folder = Path(sys.argv[-1])
with (folder / "starts").open("a") as file:
    signal.signal(signal.SIGTERM, lambda *_: (folder / "checkpoint.pt").touch() or sys.exit(143))
    print(os.environ["CUDA_VISIBLE_DEVICES"], file=file)
while Path("hold").exists():
    time.sleep(0.02)
if "broken" in sys.argv:
    sys.exit("error: broken")
(folder / "results.json").write_text(json.dumps(sys.argv[1:]))
"""
OUT = Path("runs/sweep/stand_in")


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    monkeypatch.setattr(sweep, "check_gpus", lambda: None)  # the GPUs here are only numbers
    Path("stand_in.py").write_text(STAND_IN)


def starts():
    return {
        str(p.parent.relative_to(OUT)): p.read_text().split("\n")[:-1] for p in OUT.rglob("starts")
    }


def dry_run(command, capsys):
    sweep.main(["--dry-run", *shlex.split(command)])
    return [shlex.split(line)[2:] for line in capsys.readouterr().out.splitlines()]


def wait_for(condition):
    for _ in range(1500):
        if condition():
            return
        time.sleep(0.02)
    pytest.fail("it never happened")


@pytest.mark.parametrize(
    ("name", "flags", "count"),
    [
        ("spr", "--variants byol,barlow 'zero=--jumps 0' --games atari100k --seeds 1-2", 156),
        ("rainbow", "--variants der resnet --games pretraining unseen pong --seeds 3,5 3", 60),
        ("pretrain", "--variants dino moco --games atari100k", 2),
        ("probe", "--games Pong PongNoFrameskip-v4 -- --epochs 3", 1),
        pytest.param("sac", "--variants vicreg --games dmc100k", 6, marks=pytest.mark.gl),
    ],
)
def test_the_scripts_accept_what_a_dry_run_prints(name, flags, count, capsys):
    commands = dry_run(f"{SCRIPTS[name].__name__} {flags}", capsys)
    assert len({command[-1] for command in commands}) == len(commands) == count
    for command in commands[:: 1 + count // 30]:
        args = tyro.cli(SCRIPTS[name].Args, args=command)
        assert name != "pretrain" or len(args.games) == 26
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("nothing.py", "no script nothing.py"),
        ("stand_in.py --seed 3", "use --seeds"),
        ("stand_in.py --variants ../up", "plain name"),
        ("stand_in.py --variants a=--x a=--y", "name of its own"),
        ('stand_in.py --variants "a=--x \'y"', "quot"),
        ("stand_in.py --seeds 5-1", "2"),
    ],
)
def test_bad_input(flags, message, capsys):
    with pytest.raises(SystemExit, match=message):
        dry_run(flags, capsys)


def test_failures_do_not_stop_the_rest_and_finished_runs_are_skipped(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    text = "$(touch oops); a b"
    command = ["stand_in.py", "--variants", "broken", "fine", "--seeds", "1-2", "--note", text]
    for _ in range(2):
        with pytest.raises(SystemExit, match=r"2 of 4 runs failed.*\n.*broken/default/seed1/log"):
            sweep.main(command)
    assert {name: len(gpus) for name, gpus in starts().items()} == {
        f"{variant}/default/seed{seed}": count
        for variant, count in (("broken", 2), ("fine", 1))
        for seed in (1, 2)
    }
    assert [starts()[f"{v}/default/seed1"][0] for v in ("broken", "fine")] == ["3", "5"]
    assert "error: broken" in (OUT / "broken/default/seed1/log.txt").read_text()
    assert text in json.loads((OUT / "fine/default/seed1/results.json").read_text())
    assert not Path("oops").exists()

    sweep.main(["stand_in.py", "--variants", "fine", "--other-flag"])  # for the script to judge
    assert len(starts()["fine/default/seed1"]) == 2


def test_ctrl_c_leaves_runs_resumable_and_two_sweeps_never_share_one():
    Path("hold").touch()
    flags = ["stand_in.py", "--seeds", "1-3", "--jobs", "2"]
    with subprocess.Popen([sys.executable, ROOT / "benchmark/sweep.py", *flags]) as first:
        try:
            wait_for(lambda: sum(map(len, starts().values())) == 2)
            with pytest.raises(SystemExit, match="2 of 2"):
                sweep.main(["stand_in.py", "--seeds", "1-2"])
        finally:
            first.send_signal(signal.SIGINT)
    assert first.returncode == 130 and len(list(OUT.rglob("checkpoint.pt"))) == 2
    Path("hold").unlink()
    sweep.main(flags)
    assert [len(starts()[f"default/default/seed{seed}"]) for seed in (1, 2, 3)] == [2, 2, 1]


def test_a_job_saves_before_slurm_requeues_it():
    Path("hold").touch()
    job = sweep.Job(Path("stand_in.py"), [], OUT / "job")
    job.start()
    wait_for(lambda: starts().get("job"))
    os.kill(job.process.pid, signal.SIGUSR2)  # Slurm warns every process of the job
    requeued = job.checkpoint().function
    assert job.process.returncode == 143 and not job.finished()
    Path("hold").unlink()
    requeued()
    assert job.finished()


def test_a_real_sweep_feeds_the_report(toy_world, capsys):
    flags = SHORT["probe"].replace("--env-id", "--games")
    sweep.main(shlex.split(f"linear_probe.py --seeds 1-2 --jobs 2 {flags}"))
    report.main(["runs"])
    out = capsys.readouterr().out
    assert "probe-der: 2 seeds a game" in out and "| Pong | 0." in out
