"""benchmark/sweep.py, over a stand-in script that starts at once and over a real one."""

import errno
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import report
import sweep
import torch
import tyro
from short_runs import ROOT, SCRIPTS, SHORT, signal_at, train
from sweeping import check as sweep_check
from sweeping import job as sweep_job
from sweeping import local as sweep_local
from sweeping import outcomes as sweep_outcomes
from sweeping import plan as sweep_plan
from sweeping import slurm as sweep_slurm

STAND_IN = """
import fcntl, json, os, signal, sys, time
from pathlib import Path

ssl: str = ""
folder = Path(sys.argv[-1])
with (folder / "starts").open("a") as file:
    signal.signal(signal.SIGTERM, lambda *_: (folder / "checkpoint.pt").touch() or sys.exit(143))
    print(os.environ["CUDA_VISIBLE_DEVICES"], file=file)
while Path("hold").exists():
    time.sleep(0.02)
if "broken" in sys.argv:
    (folder / "checkpoint.pt").touch()
    sys.exit(f"training\\rerror: broken at step {sys.argv[-3]} in {folder}")
if "large" in sys.argv:  # the card has room for one
    card = open("card", "w")
    try:
        fcntl.flock(card, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        sys.exit("error: no room")
    time.sleep(0.5)
if Path("full", os.environ["CUDA_VISIBLE_DEVICES"]).is_file():
    sys.exit("error: no room")
if "huge" in sys.argv:
    sys.exit("error: 80 GB do not fit on the cuda; lower --buffer-size")
threads = [os.environ[f"{name}_NUM_THREADS"] for name in ("OMP", "MKL", "LP")]
(folder / "threads").write_text(" ".join(threads))
if "crashing" in sys.argv:
    raise KeyError("lost")
if "killed" in sys.argv:
    os.kill(os.getpid(), signal.SIGKILL)
if "taken" in sys.argv:
    sys.exit(f"error: another process is running in {folder}; change --run-dir")
(folder / "results.json").write_text(json.dumps(sys.argv[1:]))
"""
OUT = Path("runs/sweep/stand_in")


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    monkeypatch.setattr(sweep, "check_gpus", lambda: None)  # the GPUs here are only numbers
    Path("stand_in.py").write_text(STAND_IN)


@pytest.fixture
def checked_here(monkeypatch):
    """The script's Args are tried in this process, which has torch loaded already."""
    monkeypatch.setattr(sweep_check, "ask_script", sweep_check.verdicts)


def starts():
    return {
        str(p.parent.relative_to(OUT)): p.read_text().split("\n")[:-1] for p in OUT.rglob("starts")
    }


def dry_run(command, capsys):
    sweep.main(["--dry-run", *shlex.split(command)])
    return [shlex.split(line)[2:] for line in capsys.readouterr().out.splitlines()]


def put_on_path(monkeypatch, **programs):
    Path("bin").mkdir()
    for name, text in programs.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{text}\n")
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", str(Path("bin").absolute()), prepend=os.pathsep)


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
        ("bbf", "--variants barlow --grid agent=bbf,sr-spr prioritized=True,false --games pong", 4),
        ("probe", "--games Pong PongNoFrameskip-v4 -- --epochs 3", 1),
        pytest.param("sac", "--variants vicreg --games dmc100k", 6, marks=pytest.mark.gl),
    ],
)
def test_the_scripts_accept_what_a_dry_run_prints(name, flags, count, capsys, checked_here):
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
        ("stand_in.py --seeds 5-1", "rising ranges, such as 1-10; not '5-1'"),
        ("stand_in.py --seeds 1-99999999999999999999", "at most 10,000 seeds"),
        ("stand_in.py --seeds 1-9000 20000-29000", "at most 10,000 seeds"),
        ("stand_in.py --out=-x", "must not begin with a dash"),
        ("stand_in.py --seeds", "names no seed"),
        ("stand_in.py --jobs 0", "at least 1"),
        ("stand_in.py --games atari10k", "the nearest is atari100k"),
        ("stand_in.py --slurm time=2:00:00", "whole minutes"),
        ("stand_in.py --grid tau", "takes FLAG=VALUE"),
        ("stand_in.py --grid seed=1,2", "cannot vary --seed"),
        ("stand_in.py --tau 1 --grid tau=1,2", "cannot vary --tau"),
        ("linear_probe.py --grid standardize=yes", "True or False"),
    ],
)
def test_bad_input(flags, message, capsys):
    with pytest.raises(SystemExit, match=message):
        dry_run(flags, capsys)


@pytest.mark.parametrize(
    ("flags", "problems"),
    [
        ("--variants byol barlwo", ["--ssl cannot be 'barlwo'; the nearest is barlow"]),
        ("--variants byol barlow --games Pnog", ["unknown game 'Pnog'; the nearest is Pong"]),
        ("--ssl-wieght 1", ["there is no flag --ssl-wieght; the nearest is --ssl-weight"]),
        ("--grid jump=0,1", ["there is no flag --jump; the nearest is --jumps"]),
        ("--grid gamma=0.9,2,3", ["--gamma must be at least 0, at most 1"]),
        ("--job 2", ["the nearest is --jobs"]),
        ("--jumps five", ["Error parsing --jumps: invalid literal"]),
        ("--variants none Byol --games Pong Alein", ["'Alein'; the nearest is Alien", "is byol"]),
    ],
)
def test_a_mistake_is_named_once_before_anything_starts(flags, problems, checked_here):
    for mode in "", "--dry-run":
        with pytest.raises(SystemExit) as stopped:
            sweep.main(
                shlex.split(f"spr_ssl_atari --games pong boxing --seeds 1-50 {flags} {mode}")
            )
        first, *lines = stopped.value.code.splitlines()
        assert first == "error: no run was started, because"
        assert all(problem in line for problem, line in zip(problems, lines, strict=True))
    assert not Path("runs").exists()


def test_a_script_that_cannot_be_imported_starts_nothing():
    Path("mine.py").write_text("import no_such_library\nclass Args: ...")
    with pytest.raises(SystemExit, match=r"(?s)no_such_library.*no run was started"):
        sweep.main(["mine.py"])


def test_a_grid_has_a_folder_and_a_name_for_each_point(capsys, checked_here):
    commands = dry_run("spr_ssl_atari --variants barlow --grid ssl_weight=1e-4,0.1 jumps=0", capsys)
    runs = [tyro.cli(SCRIPTS["spr"].Args, args=command) for command in commands]
    assert [(args.ssl_weight, args.exp_name) for args in runs] == [
        (1e-4, "spr-barlow-zerojump,ssl-weight=1e-4,jumps=0"),
        (0.1, "spr-barlow-zerojump,ssl-weight=0.1,jumps=0"),
    ]
    (command,) = dry_run("stand_in.py --grid file=../../a", capsys)
    assert Path(command[-1]) == OUT / "default,file=..%2F..%2Fa/default/seed1"


@pytest.mark.slow
def test_like_causes_are_grouped_and_a_taken_folder_is_named():
    with pytest.raises(SystemExit) as stopped:
        sweep.main(shlex.split("stand_in.py --variants broken crashing killed taken --seeds 1-2"))
    lines = stopped.value.code.splitlines()
    assert [line for line in lines if "log.txt" not in line] == [
        "6 of 8 runs failed:",
        f"  2 like this: error: broken at step 1 in {OUT}/broken/default/seed1",
        "  2 like this: KeyError: 'lost'",
        "  2 like this: killed by SIGKILL; it may have run out of memory",
        "2 of 8 runs are held by another process:",
        f"    {OUT}/taken/default/seed1",
        f"    {OUT}/taken/default/seed2",
    ]
    with pytest.raises(SystemExit, match="1 of 1 runs are held"):
        sweep.main(["stand_in.py", "--variants", "taken"])


@pytest.mark.slow
def test_more_jobs_than_fit_on_the_card_fail_no_run(monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    sweep.main(shlex.split("stand_in.py --variants large --seeds 1-4 --jobs 3"))
    out, err = capsys.readouterr()
    assert "All 4 runs are finished" in out and "will be tried again" in err
    with pytest.raises(SystemExit, match=r"3 of 3 runs failed:\n.*lower --buffer-size"):
        sweep.main(shlex.split("stand_in.py --variants huge --seeds 1-3 --jobs 2"))
    assert max(len(tries) for run, tries in starts().items() if "huge" in run) <= sweep_local.TRIES


def test_a_run_that_fails_alone_or_after_saving_is_not_tried_again():
    for flags in "--variants huge --jobs 1", "--variants broken --jobs 2":
        with pytest.raises(SystemExit, match="2 of 2 runs failed"):
            sweep.main(shlex.split(f"stand_in.py --seeds 1-2 {flags}"))
    assert [len(tries) for tries in starts().values()] == [1] * 4


@pytest.mark.slow
def test_runs_that_are_refused_until_another_ends_all_finish():
    """As MPS refuses new clients after one has faulted."""
    Path("client.py").write_text(
        "import pathlib, sys, time\n"
        "if sys.argv[2] == '1':\n"
        "    time.sleep(2)\n"
        "    open('over', 'w')\n"
        "open('over')\n"
        "pathlib.Path(sys.argv[-1], 'results.json').write_text('[]')\n"
    )
    sweep.main(shlex.split("client.py --seeds 1-8 --jobs 2"))
    assert len(list(Path("runs").rglob("results.json"))) == 8


LEAKS = 'nanobind: leaked 2 types!\n - leaked type "ALE"\nnanobind: this is likely a bug.\n'
TRACEBACK = 'Traceback (most recent call last):\n  File "x.py", line 1\n    f()\n'


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        ("error: resume with --run-dir job\n" + LEAKS, "error: resume with --run-dir job"),
        (f"{TRACEBACK}x.BackendFailed: no\nSet TORCH_LOGS\n{LEAKS}", "x.BackendFailed: no"),
        (f"error: no room\nException ignored in: f\n{TRACEBACK}EGLError: x\n", "error: no room"),
        ("╭─ Bad flag ─╮\n│ no --x     │\n╰────────────╯\n", "Bad flag no --x"),
        ("Aborting\n" + LEAKS, "Aborting"),
    ],
)
def test_the_cause_is_the_runs_own_error(log, cause):
    job = sweep.Job(Path("stand_in.py"), [], Path("job"))
    job.folder.mkdir()
    command = shlex.join(job.command())
    (job.folder / "log.txt").write_text(f"{command}\nerror: an old one\n{command}\n{log}")
    assert sweep_outcomes.cause(job) == cause


@pytest.mark.parametrize("finished", [True, False])
@pytest.mark.parametrize("more", ["--games Pong", "--games Pong --seeds 2", "--games Alien"])
def test_a_sweep_is_not_continued_with_another_default(more, finished, toy_world, checked_here):
    flags = "--ssl vicreg --ssl-weight 1"
    folder = "runs/sweep/spr_ssl_atari/vicreg/pong/seed1"
    with suppress(SystemExit):
        train("spr", flags, folder, signal_at(None if finished else 27))
    command = shlex.split(f"spr_ssl_atari --variants vicreg {more} {SHORT['spr']} --dry-run")
    with pytest.raises(SystemExit, match=rf"--ssl-weight was 1\.0, and .* 0\.01\n +{folder}"):
        sweep.main(command)
    command += ["--ssl-weight", "1", "--no-cuda"]
    sweep.main(command)
    with pytest.raises(SystemExit, match="--eval-episodes was 2") if finished else nullcontext():
        sweep.main([*command, "--eval-episodes", "3"])


def test_a_finished_sweep_refuses_another_pretrained_file(toy_world, checked_here):
    def save_random_encoder():
        torch.save(SCRIPTS["probe"].make_encoder("der", None)[0].state_dict(), "own.pt")

    save_random_encoder()
    train("probe", "--pretrained own.pt", "runs/sweep/linear_probe/default/pong/seed1")
    flags = SHORT["probe"].replace("--env-id", "--games")
    command = shlex.split(f"linear_probe {flags} --pretrained own.pt --dry-run")
    sweep.main(command)
    save_random_encoder()
    with pytest.raises(SystemExit, match=r"the contents of own\.pt have changed"):
        sweep.main(command)


def test_a_grids_name_may_not_begin_with_a_dash(capsys, checked_here):
    with pytest.raises(SystemExit, match="begins with a dash"):
        dry_run("spr_ssl_atari --grid tau=1 --exp-name=-x", capsys)


@pytest.mark.parametrize(("room", "fault", "most_lengths"), [(8, 1, 7), (1, 0, 30), (3, 0, 12)])
def test_the_sweep_keeps_as_many_runs_going_as_fit(room, fault, most_lengths, monkeypatch):
    """26 runs of about 100 ticks, in 8 slots. After a fault, none starts until all have ended."""
    clock = mock.Mock(now=0, refusing=False)
    going = []

    class Simulated(sweep.Job):
        def start(self, *_, **__):
            self.tries += 1
            clock.refusing &= bool(going)
            fails = clock.refusing or len(going) == room
            self.process = mock.Mock(returncode=int(fails))
            self.end = clock.now + (1 if fails else 100 + 3 * len(going))
            if not fails:
                going.append(id(self))
            clock.refusing |= bool(fault) and clock.now == 0 and len(going) == 7

        def running(self):
            if clock.now >= self.end and id(self) in going:
                going.remove(id(self))
            return clock.now < self.end

        def record(self):
            pass

    monkeypatch.setattr(sweep_local.time, "sleep", lambda _: setattr(clock, "now", clock.now + 1))
    jobs = [Simulated(Path("x.py"), [], Path(f"seed{seed}")) for seed in range(26)]
    sweep_local.run_here(jobs, 8, mock.Mock(), stop=[])
    assert [job.process.returncode for job in jobs] == [0] * 26
    assert clock.now < 110 * most_lengths


def test_a_card_that_others_fill_fails_no_run(monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    Path("full").mkdir()
    Path("full/1").touch()
    sweep.main(shlex.split("stand_in.py --seeds 1-4 --jobs 2"))
    assert "All 4 runs are finished" in capsys.readouterr().out


def test_a_run_too_large_for_any_card_closes_none(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    with pytest.raises(SystemExit, match="1 of 9 runs failed"):
        sweep.main(shlex.split("stand_in.py --variants huge a b c d e f g h --jobs 2"))
    assert {gpus[0] for run, gpus in starts().items() if "huge" not in run} == {"0", "1"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpus", "flags", "mps_status", "notes"),
    [
        ("0", "", 1, 1),
        ("0", "", 0, 0),
        ("0,1,2", "", 1, 0),
        ("", "", 1, 0),
        ("0", "--no-cuda", 1, 0),
    ],
)
def test_more_runs_than_cards_without_mps_get_one_note(
    gpus, flags, mps_status, notes, monkeypatch, capsys
):
    put_on_path(monkeypatch, **{"nvidia-cuda-mps-control": f"exit {mps_status}"})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpus)
    sweep.main(shlex.split(f"stand_in.py --seeds 1-3 {flags}"))
    assert capsys.readouterr().err.count("docs/benchmark.md#one-card-many-runs") == notes


def test_the_manuals_recipe_for_mps(monkeypatch):
    page = (ROOT / "docs/benchmark.md").read_text()
    (recipe,) = [x for x in re.findall(r"(?s)```bash\n(.*?)```", page) if "mps-control" in x]
    record = 'echo "{} $CUDA_MPS_PIPE_DIRECTORY" >> calls'
    control = record.format('$([ "$1" = -d ] && echo start || cat)')
    put_on_path(monkeypatch, python=record.format("$1"), **{"nvidia-cuda-mps-control": control})
    subprocess.run(["bash", "-c", recipe], check=True, env=os.environ | {"TMPDIR": os.getcwd()})
    calls, folders = zip(*map(str.split, Path("calls").read_text().splitlines()), strict=True)
    assert calls == ("start", "benchmark/sweep.py", "quit")
    (folder,) = set(folders)
    assert Path(folder).stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("slurm", ["", "--slurm"])
def test_an_out_that_cannot_be_written(slurm, monkeypatch):
    put_on_path(monkeypatch, sbatch="echo Submitted batch job 41", srun="")
    Path("file").touch()
    with pytest.raises(SystemExit, match="cannot write to file/runs"):
        sweep.main(shlex.split(f"stand_in.py --out file/runs {slurm}"))


def test_a_disk_that_fills_stops_the_other_runs(monkeypatch):
    Path("hold").touch()
    real_start = sweep.Job.start

    def start(job, *given, **environment):
        if job.folder.name == "seed2":
            wait_for(lambda: starts().get("default/default/seed1"))
            raise OSError(errno.ENOSPC, "No space left on device")
        return real_start(job, *given, **environment)

    monkeypatch.setattr(sweep.Job, "start", start)
    with pytest.raises(SystemExit, match="No space left"):
        sweep.main(shlex.split("stand_in.py --seeds 1-2 --jobs 2"))
    assert (OUT / "default/default/seed1/checkpoint.pt").exists()


def test_a_sweep_inside_a_slurm_job(monkeypatch):
    """This sbatch starts nothing, and writes Slurm's log for the first job alone."""
    sbatch = 'env > seen.env; cp "$1" seen.sh; echo oops > runs/sweep/slurm/41_0_0_log.err'
    sbatch += "; echo Submitted batch job 41"
    put_on_path(monkeypatch, sbatch=sbatch, srun="", squeue="")
    for name in "SLURM_JOB_ID", "SLURM_MEM_PER_CPU", "SLURM_CONF", "SBATCH_ACCOUNT":
        monkeypatch.setenv(name, "7")
    (OUT / "default/default/seed2").mkdir(parents=True)
    (OUT / "default/default/seed2/log.txt").write_text("error: that of an earlier start\n")
    with pytest.raises(SystemExit, match="it never started") as stopped:
        sweep.main(shlex.split("stand_in.py --seeds 1-2 --slurm job-name=mine"))
    seen = re.findall(r"(?m)^(?:SLURM|SBATCH)\w+", Path("seen.env").read_text())
    assert sorted(seen) == ["SBATCH_ACCOUNT", "SLURM_CONF"]
    assert re.findall("--job-name=.*", Path("seen.sh").read_text()) == ["--job-name=mine"]
    first, second = (Path(line.strip()) for line in stopped.value.code.splitlines()[-2:])
    assert first.read_text() == "oops\n" and second == OUT / "default/default/seed2"


def test_a_run_killed_on_a_node_names_the_cause_and_both_logs():
    job = sweep.Job(Path("stand_in.py"), ["killed"], OUT / "job", slurm_log=Path("stand_in.py"))
    replace(job)()  # a copy, as on another machine
    with pytest.raises(SystemExit, match=r"killed by SIGKILL.*\n.*log\.txt and stand_in\.py"):
        sweep.sum_up([job], OUT)


@pytest.mark.parametrize(("limit", "threads"), [("64", "4 4 4"), ("2", "2 2 2")])
def test_omp_num_threads_only_lowers_a_runs_share(limit, threads, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", limit)
    sweep.Job(Path("stand_in.py"), [], OUT / "job").start(cores=4).wait()
    assert (OUT / "job/threads").read_text() == threads


@pytest.mark.parametrize(
    ("cores", "gpus", "seeds", "expected"),
    [
        (2, "4,5,6", "1-3", {("4", "1 1 1"), ("5", "1 1 1")}),
        (8, "4,5", "1-2", {("4", "4 4 4"), ("5", "4 4 4")}),
        (8, "4,5", "1", {("4", "8 8 8")}),
    ],
)
def test_jobs_and_threads_follow_the_affinity(cores, gpus, seeds, expected, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setenv("MKL_NUM_THREADS", "64")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpus)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cores)))
    sweep.main(["stand_in.py", "--seeds", seeds])
    given = {(gpu, (OUT / run / "threads").read_text()) for run, (gpu,) in starts().items()}
    assert given == expected


def test_failures_do_not_stop_the_rest_and_finished_runs_are_skipped(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    monkeypatch.setattr(
        sweep_local, "usable_cores", lambda: 2
    )  # a job for each GPU, on any machine
    text = "$(touch oops); a b"
    command = ["stand_in.py", "--variants", "broken", "fine", "--seeds", "1-2", "--note", text]
    for _ in range(2):
        with pytest.raises(
            SystemExit, match=r"2 of 4 runs failed.*\n.*\n.*broken/default/seed1/log"
        ):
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


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGUSR1])
def test_a_signal_leaves_runs_resumable_and_two_sweeps_never_share_one(number):
    Path("hold").touch()
    flags = ["stand_in.py", "--seeds", "1-3", "--jobs", "2"]
    with subprocess.Popen([sys.executable, ROOT / "benchmark/sweep.py", *flags]) as first:
        try:
            wait_for(lambda: sum(map(len, starts().values())) == 2)
            with pytest.raises(SystemExit, match="2 of 2 runs are held by another process"):
                sweep.main(["stand_in.py", "--seeds", "1-2"])
        finally:
            first.send_signal(number)
    assert first.returncode == 128 + number and len(list(OUT.rglob("checkpoint.pt"))) == 2
    Path("hold").unlink()
    sweep.main(flags)
    assert [len(starts()[f"default/default/seed{seed}"]) for seed in (1, 2, 3)] == [2, 2, 1]


def test_a_job_saves_before_slurm_requeues_it():
    Path("hold").touch()
    job = sweep.Job(Path("stand_in.py"), [], OUT / "job")
    job.start(cores=1)
    wait_for(lambda: starts().get("job"))
    os.kill(job.process.pid, signal.SIGUSR2)  # Slurm warns every process of the job
    requeued = job.checkpoint().function
    assert job.process.returncode == 143 and not job.finished()
    Path("hold").unlink()
    requeued()
    assert job.finished()


@pytest.mark.parametrize(
    ("words", "present", "absent"),
    [
        ("exclusive", ["exclusive", "mem=32G", "gpus-per-node=1"], []),
        (
            "mem-per-cpu=8G gres=gpu:a100:1",
            ["mem-per-cpu=8G", "gres=gpu:a100:1"],
            ["mem=", "gpus-"],
        ),
        ("gres=scratch:10 cpus_per_gpu=8 mem=", ["gpus-per-node=1"], ["cpus-per-task", "mem="]),
    ],
)
def test_what_sbatch_is_given(words, present, absent, monkeypatch):
    """2,001 runs are three arrays, each of which waits for the one before."""
    from submitit.slurm import slurm

    scripts = []

    def submit_array(executor, jobs):
        scripts.append(slurm._make_sbatch_string("run", "out", **executor.parameters, map_count=9))
        return [mock.Mock(job_id=f"{len(scripts)}_0")]

    monkeypatch.setattr(slurm.SlurmExecutor, "submit_array", submit_array)
    monkeypatch.setattr(sweep_slurm.shutil, "which", lambda name: name)
    monkeypatch.setattr(sweep_slurm.subprocess, "run", lambda *_, **__: None)  # scancel
    jobs = [sweep.Job(Path("stand_in.py"), [], OUT)] * 2001
    sweep_slurm.run_on_slurm(jobs, words.split(), 5, OUT, sweep.tqdm(disable=True), stop=[2])
    assert all(f"#SBATCH --{option}\n" in scripts[0] for option in [*present, "array=0-8%5"])
    assert not any(f"#SBATCH --{option}" in scripts[0] for option in [*absent, "dependency"])
    assert "--dependency=afterany:1\n" in scripts[1] and "--dependency=afterany:2\n" in scripts[2]


def test_a_node_runs_and_requeues_a_job_without_the_sweeps_files(monkeypatch):
    """Each process unpickles the job as submitit does, with no benchmark/ on its path."""
    import cloudpickle
    from submitit.slurm import slurm

    def submit_array(executor, jobs):
        Path("job.pkl").write_bytes(cloudpickle.dumps(jobs[0]))
        return [mock.Mock(job_id="1_0")]

    monkeypatch.setattr(slurm.SlurmExecutor, "submit_array", submit_array)
    monkeypatch.setattr(sweep_slurm.shutil, "which", lambda name: name)
    job = sweep.Job(Path("stand_in.py"), [], OUT / "job")
    sweep_slurm.submit([job], {"time": 1}, 1, OUT, sweep.tqdm(disable=True))
    load = "import cloudpickle; job = cloudpickle.load(open('job.pkl', 'rb')); "
    for act in "cloudpickle.dump(job.checkpoint().function, open('job.pkl', 'wb'))", "job()":
        subprocess.run([sys.executable, "-c", load + act], check=True)
    assert job.finished()


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_locks(number, monkeypatch):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(sweep_job.fcntl, "flock", flock)
    with pytest.raises(SystemExit, match="1 of 2 runs failed"):
        sweep.main(["stand_in.py", "--variants", "fine", "broken"])


@pytest.mark.slow
def test_a_real_sweep_feeds_the_report_and_names_runs_of_other_code(toy_world, capsys, monkeypatch):
    script = Path(shutil.copy(ROOT / "linear_probe.py", "."))
    flags = SHORT["probe"].replace("--env-id", "--games")
    command = shlex.split(f"{script} --grid standardize=False,True --jobs 2 {flags}")
    sweep.main(command)
    report.main(["runs"])
    out, err = capsys.readouterr()
    assert "| Game | probe-der,standardize=false | probe-der-standardized,standardize=true |" in out
    assert "another version" not in err

    script.write_text(script.read_text() + "# edited\n")
    monkeypatch.setattr(sweep_check, "ask_script", sweep_check.verdicts)
    sweep.main(command)
    err = capsys.readouterr().err
    assert "2 finished runs are from another version" in err
    assert "runs/sweep/linear_probe/default,standardize=true/pong/seed1" in err


@pytest.mark.slow
@pytest.mark.gl
def test_the_commands_that_reproduce_the_papers(capsys, checked_here, monkeypatch):
    """Each sweep is dry-run. Each report must name folders that an earlier sweep makes."""
    page = (ROOT / "docs/reproduce.md").read_text().replace("\\\n", "")
    commands = [shlex.split(line)[1:] for line in page.splitlines() if line.startswith("python ")]
    for game in sweep_plan.SETS["atari100k"]:
        Path("data", game).mkdir(parents=True)
        Path("data", game, "observation_1.gz").touch()
    monkeypatch.setattr(
        sweep_plan, "SETS", {name: games[:1] for name, games in sweep_plan.SETS.items()}
    )
    monkeypatch.setattr(report, "read_paths", lambda *_: ([], []))
    monkeypatch.setattr(report, "draw_scores", lambda *_: None)
    monkeypatch.setattr(report, "check_choices", lambda *_: None)
    torch.save(SCRIPTS["probe"].ViT(8).state_dict(), "vit.pt")

    folders = set()
    for tool, *flags in commands:
        if tool == "benchmark/sweep.py":
            runs = dry_run(shlex.join(flags), capsys)
            planned = [Path(command[-1]) for command in runs]
            if "--grid" in flags:  # --against draws a line for each name, so each variant has one
                names = {command[-3].partition(",")[0] for command in runs}
                assert len(names) == len({run.parts[3].partition(",")[0] for run in planned})
            folders |= {folder for run in planned for folder in (run, *run.parents)}
            for run in planned if "tov_vicreg_pretrain.py" in flags else []:
                run.mkdir(parents=True)
                (run / "encoder.pt").hardlink_to("vit.pt")
        else:
            assert tool == "benchmark/report.py"
            assert {Path(word) for word in flags if word.startswith("runs/")} <= folders
            if "--published" in flags:
                report.main(flags)
                assert "(paper" in capsys.readouterr().out or "official" in flags
    assert len(commands) > 15
