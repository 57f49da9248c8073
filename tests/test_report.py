"""benchmark/report.py: its statistics, what it refuses to compare, and its figures."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import report
import report_figures
import report_inputs
import report_statistics as statistics
from PIL import Image
from scipy import stats
from short_runs import ROOT, spr, train


def write_run(name, game, seed, score, kind="atari", **args):
    folder = Path("runs", f"{len(list(Path().glob('runs/*'))):03}")
    folder.mkdir(parents=True)
    outcome = {"returns": [score - 1, score + 1]}
    if kind == "probe":
        outcome = {"f1": score, "f1_majority": 0.25, "f1_random": 0.125}
    run = {"format": 1, "script": kind, "exp_name": name, "env_id": game, "seed": seed}
    (folder / "results.json").write_text(
        json.dumps(run | {"args": args | {"seed": seed}} | outcome)
    )


def write_dmc(name, scores):
    for task, runs in scores.items():
        for seed, score in enumerate(runs):
            write_run(name, task, seed, score, "dmc", action_repeat=len(task))


@pytest.fixture
def printed(capsys):
    def run(*arguments):
        capsys.readouterr()
        report.main([*arguments])
        return capsys.readouterr().out

    return run


def row(out, name):
    return re.findall(rf"(?m)^\| {re.escape(name)} \| (.*) \|$", out)[-1].split(" | ")


def test_the_papers_aggregates_follow_from_its_columns(printed):
    out = printed("--published", "spr-3", "spr-4:vicreg", "tov-10")
    assert row(out, "SPR (paper)") == ["0.616", "0.396", "0.337", "0.577"]
    assert row(out, "Barlow (paper)")[0] == "0.608"
    assert row(out, "VICReg (paper)")[:2] == ["0.740", "0.751"]  # it prints 0.7505 as 0.750
    assert row(out, "Mean of 10")[4] == "0.268"
    assert "Cagatan and Akgun (2024), Table 3" in out


def test_aggregates_on_paper(printed):
    write_dmc("x", {"cheetah-run": [100, 200], "finger-spin": [300, 1400]})
    write_dmc("y", {"cheetah-run": [100, 150], "finger-spin": [200, 400]})
    out = printed("runs")
    assert row(out, "finger-spin") == ["850.000", "300.000"]
    assert row(out, "x") == [
        "0.500 [0.200, 0.800]",
        "0.500 [0.200, 0.800]",
        "0.250 [0.200, 0.800]",
        "0.600 [0.400, 0.800]",
    ]
    assert row(out, "x over y")[0].startswith(f"{(2.5 / 4 + 3 / 4) / 2:.3f} [")
    assert printed("runs", "runs/000") == out


def test_statistics_against_scipy():
    rng = np.random.default_rng(0)
    for games, runs in (1, 1), (3, 1), (26, 5), (4, 7):
        x, y = rng.integers(9, size=(2, games, runs)) / 4
        assert statistics.interquartile_mean(*x) == pytest.approx(stats.trim_mean(x.ravel(), 0.25))
        u = stats.mannwhitneyu(x, y, axis=1).statistic
        assert statistics.improvement(*x, *y) == pytest.approx(u.mean() / runs**2)
        assert statistics.profile(np.array([0.5, 1]), *x) == pytest.approx(
            [(x > 0.5).mean(), (x > 1).mean()]
        )


def test_the_bootstrap_resamples_within_games_and_is_seeded():
    games = list(np.random.default_rng(0).normal(np.arange(0, 100, 10)[:, None], 1, (10, 40)))
    first, again = (statistics.estimate(statistics.aggregates, games) for _ in range(2))
    assert first.high[0] - first.low[0] == pytest.approx(2 * 1.96 / 20, rel=0.15)
    assert np.array_equal(first, again)


def test_missing_games_uneven_seeds_and_single_seeds_are_named(printed):
    write_dmc("x", {"cheetah-run": [100] * 6, "finger-spin": [500, 500], "walker-walk": [9] * 6})
    write_dmc("a|b", {"cheetah-run": [100], "finger-spin": [200]})
    Path("runs/stopped").mkdir()
    Path("runs/stopped/checkpoint.pt").touch()
    out = printed("runs", "--published", "spr-4:SPR")
    assert r"a\|b has no walker-walk" in out and "over 2 in common" in out
    assert "x has uneven seeds: 6 a game, but finger-spin has 2" in out
    assert "runs/stopped is unfinished" in out
    assert row(out, "x")[2].startswith("0.300 [")  # more seeds do not make a game weigh more
    assert row(out, r"a\|b") == ["0.150", "0.150", "0.150", "0.850"]
    assert row(out, "SPR (paper)") == ["0.596", "0.596", "-", "-"]


@pytest.mark.parametrize(
    ("game", "seed", "args", "message"),
    [
        ("Pong", 2, {"jumps": 0}, "differ in --jumps"),
        ("Alien", 1, {"jumps": 5, "learning_rate": 1}, "differ in --learning-rate"),
        ("Pong", 1, {"jumps": 5}, "with seed 1"),
    ],
)
def test_different_settings_are_not_pooled(game, seed, args, message, printed):
    write_run("x", "Pong", 1, 0, jumps=5, learning_rate=0.1, cuda=True)
    write_run("x", "Pong", 3, 0, jumps=5, learning_rate=0.1, cuda=False)
    assert "x: 2 seeds" in printed("runs")
    write_run("x", game, seed, 0, **args)
    with pytest.raises(SystemExit, match=message):
        printed("runs")
    assert report_inputs.POOLED.startswith(spr.FREE_FLAGS)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_scores(encoding, printed):
    scores = {"ms_pacman": [307.3, 6951.6], "ALE/Pong-v5": [14.6, 14.6], "Zaxxon": 5}
    Path("Theirs.json").write_text(json.dumps(scores), encoding)
    out = printed("Theirs.json")
    assert row(out, "Theirs")[0] == "0.750 [0.500, 1.000]"
    assert "No human score is listed for Zaxxon" in out


@pytest.mark.parametrize(
    "contents",
    [
        '{"Pong": [1,',
        "[1]",
        '{"Pong": [NaN]}',
        '{"Pong": ["1,5"]}',
        '{"Pong": [1], "pong": [2]}',
        '{"format": 2}',
        '{"a": 1}',
    ],
)
def test_a_bad_file_is_named(contents, printed):
    Path("bad.json").write_text(contents)
    with pytest.raises(SystemExit, match=r"cannot read bad\.json"):
        printed("bad.json")


def test_probes_and_their_correlation(printed):
    for name, f1, score in ("vit", 0.1, 0), ("vit-dino", 0.2, 20), ("vit-moco", 0.3, 10):
        write_run(f"probe-{name}", "FreewayNoFrameskip-v4", 1, f1, "probe")
        write_run(f"rainbow-{name}", "FreewayNoFrameskip-v4", 1, score)
    out = printed("runs")
    assert row(out, "Freeway") == ["0.100", "0.200", "0.300"]
    assert row(out, "probe-vit on Freeway") == ["0.250", "0.125"]
    assert "human-normalised score: 0.500" in out


def test_curves_are_binned_onto_one_grid():
    grid, values = report_figures.on_one_grid(
        [np.array([[1, 2, 8], [1, 3, 9]]), np.array([[3], [5]])], 2
    )
    assert grid.tolist() == [2, 6] and values.tolist() == [[2, 9], [5, 5]]


def test_figures_from_real_runs(toy_world, printed):
    for seed in 1, 2:
        train("spr", f"--seed {seed} --exp-name '$a_$'", f"runs/{seed}")
    assert "--total-timesteps 35" in printed(
        "runs", "--published", "spr-3:SPR", "--figures", "figures"
    )
    names = {"intervals", "profiles", "curves", *report_figures.DIAGNOSTICS}
    assert {path.name for path in Path("figures").iterdir()} == {f"atari_{x}.png" for x in names}
    for path in Path("figures").iterdir():
        with Image.open(path) as image:
            assert np.ptp(np.array(image)[..., :3], axis=2).any(), path  # something in colour


def test_the_results_in_the_docs_still_open(printed):
    out, page = printed(str(ROOT / "docs/results")), (ROOT / "docs/results.md").read_text()
    for game in "Freeway", "cartpole-swingup":
        (score,) = {cell for cell in row(out, game) if cell != "-"}
        assert f"{float(score):.1f}" in page
