"""benchmark/check_gpu.py: its rehearsal, and its verdicts where a part fails."""

import json
import subprocess
import sys
from pathlib import Path

import check_gpu
import pytest
from short_runs import ROOT, SCRIPTS
from timing.capacity import EvaluationCost


def command(*flags):
    tool = ROOT / "benchmark/check_gpu.py"
    return subprocess.run([sys.executable, tool, *flags], capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.gl
def test_the_rehearsal_runs_every_part():
    done = command("--no-cuda", "--out", "my check.json")
    assert done.returncode == 0, done.stdout + done.stderr
    *lines, verdict = done.stdout.splitlines()
    assert len(lines) == 2 * len(SCRIPTS) + 2
    assert verdict.startswith("Every part passed in this rehearsal")

    record = json.loads(Path("my check.json").read_bytes())
    assert record["rehearsal"] and {"torch", "ale-py"} < record["versions"].keys()
    for script in SCRIPTS.values():
        assert record["parts"][f"{script.__name__}, updates"]["figures"] == {"cases": 1}
        assert record["parts"][f"{script.__name__}, speed"]["figures"]["graphed_ms"] > 0
    several = record["parts"]["several runs at once"]["figures"]
    assert list(several["steps_per_second"]) == ["1", "2"][: several["cores"]]
    assert min(*several["steps_per_second"].values(), *several["evaluation_seconds"].values()) > 0
    breakout = record["parts"]["SPR on Breakout"]["figures"]
    assert breakout["band"] == {"low": 5.3, "median": 10.0, "high": 16.9}
    assert breakout["results"]["args"]["ssl"] == "byol"


@pytest.mark.slow
def test_without_a_gpu_it_says_so_and_fails():
    done = command()
    assert done.returncode == 1
    assert done.stdout.startswith("FAILED the card: No GPU is present\n       Fix: ")
    assert list(json.loads(Path("check_gpu.json").read_bytes())["parts"]) == ["the card"]


def pretend(monkeypatch, score=10, failing=None):
    """Stands in for the parts' processes. One whose command has a key of `failing` prints that."""

    def run(command, **_):
        for word, output in (failing or {}).items():
            if word in " ".join(command):
                return subprocess.CompletedProcess(command, 1, "", output)
        if "--run-dir" in command:
            Path(command[-1]).mkdir(parents=True)
            Path(command[-1], "results.json").write_text(json.dumps({"returns": [score]}))
        return subprocess.CompletedProcess(command, 0, "3 passed, 30 deselected", "")

    monkeypatch.setattr(check_gpu.subprocess, "run", run)
    monkeypatch.setattr(check_gpu, "machine", dict)
    monkeypatch.setattr(check_gpu, "measure_apart", lambda *_, **__: {"seconds": 1, "memory": 1})
    monkeypatch.setattr(check_gpu, "evaluation_cost", lambda **_: EvaluationCost(0.25, 0.001))
    rates = {1: 200, 2: 400, 4: 500, 8: 400}
    monkeypatch.setattr(check_gpu, "steps_per_second", lambda _, runs, seconds: rates[runs])
    monkeypatch.setattr(check_gpu, "mps_is_on", lambda: True)


def verdict(capsys):
    with pytest.raises(SystemExit) as stopped:
        check_gpu.main()
    return stopped.value.code, capsys.readouterr().out


@pytest.mark.parametrize(
    ("score", "status", "said"),
    [(5.3, 0, "5.3, inside the band of 5.3 to 16.9"), (20, 0, "above"), (5.2, 1, "another --seed")],
)
def test_only_a_score_below_the_band_fails(score, status, said, monkeypatch, capsys):
    pretend(monkeypatch, score)
    code, out = verdict(capsys)
    assert code == status and said in out
    saved = json.loads(Path("check_gpu.json").read_bytes())
    assert saved["parts"]["SPR on Breakout"]["figures"]["score"] == score


@pytest.mark.parametrize(
    ("output", "fix"),
    [
        ("E   RuntimeError: CUDA graph capture failed\n1 failed", "train with --no-cudagraphs"),
        ("E   assert tensor(0.3) < (0.01 * tensor(2.))\n1 failed", "train with --no-cudagraphs"),
        ("E   torch.OutOfMemoryError: CUDA out of memory.\n1 failed", "free the card's memory"),
        ("E   torch._inductor.exc.InductorError: no compiler", "install g++"),
        ("error: the GPU fails (CUDA error: MPS server is not ready)", "MPS refuses new clients"),
        ("python: No module named pytest", 'pip install -e ".[test]"'),
    ],
)
def test_a_failing_part_gets_its_fix_and_stops_no_other(output, fix, monkeypatch, capsys):
    pretend(monkeypatch, failing={"sac_spr_dmc and": output})
    code, out = verdict(capsys)
    assert code == 1 and "1 of 15 parts failed" in out
    assert out.count("\nok ") == 13 and f"Fix: {fix}" in out


@pytest.mark.parametrize(
    ("cores", "said", "hours"),
    [
        # 26 / 4 turns of 800 s of training, 25 s of starting and 200 / 4 s of playing
        (16, "400 with --jobs 8. With the best, --jobs 4,", 1.6),
        # 26 / 2 turns of 500 s, 25 s and 200 s
        (3, "400 with --jobs 2. With the best, --jobs 2,", 2.6),
    ],
)
def test_the_best_jobs_and_the_hours_with_evaluations(cores, said, hours, monkeypatch, capsys):
    pretend(monkeypatch)
    monkeypatch.setattr(check_gpu, "usable_cores", lambda: cores)
    _, out = verdict(capsys)
    assert "MPS is on. Steps a second in all: 200 with --jobs 1, " in out and said in out
    assert f"26 games and their evaluations take about {hours} hours" in out


def test_a_small_card_is_timed_with_the_runs_that_fit(monkeypatch, capsys):
    def steps_per_second(_, runs, seconds):
        if runs > 2:
            raise RuntimeError("CUDA out of memory. Tried to allocate 808.00 MiB")
        return 200 * runs

    pretend(monkeypatch)
    monkeypatch.setattr(check_gpu, "usable_cores", lambda: 16)
    monkeypatch.setattr(check_gpu, "steps_per_second", steps_per_second)
    code, out = verdict(capsys)
    assert code == 0 and "400 with --jobs 2. With the best, --jobs 2," in out


def test_an_old_driver_gets_the_pinned_command(monkeypatch, capsys):
    said = "error: the GPU fails (The NVIDIA driver on your system is too old)\nRun benchmark"
    pretend(monkeypatch, failing={"set_up": said})
    code, out = verdict(capsys)
    assert code == 1 and 'Fix: pip install --force-reinstall "torch==2.14.*" -i https://' in out
    assert check_gpu.CUDA_12 in (ROOT / "docs/runs.md").read_text()
