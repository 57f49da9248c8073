"""benchmark/report.py: its statistics, what it refuses to compare, and its figures."""

import json
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import report
from made_up_runs import row, write_dmc, write_run
from PIL import Image
from reporting import curves as report_curves
from reporting import runs as report_runs
from reporting import statistics as statistics
from reporting import trends as report_trends
from scipy import stats
from short_runs import ROOT, SCRIPTS, curve, train
from torch.utils.tensorboard import SummaryWriter


def test_the_papers_aggregates_follow_from_its_columns(printed):
    out = printed("--published", "spr-3", "spr-4:vicreg", "tov-10")
    assert row(out, "SPR (paper)") == ["0.616", "0.396", "0.337", "0.577"]
    assert row(out, "Barlow (paper)")[0] == "0.608"
    assert row(out, "VICReg (paper)")[:2] == ["0.740", "0.751"]  # it prints 0.7505 as 0.750
    assert out.split("| Mean of 10 | ")[1].split(" | ")[4] == "0.268"
    assert "Cagatan and Akgun (2024), Table 3" in out


def test_aggregates_on_paper(printed, small_intervals):
    write_dmc("x", {"cheetah-run": [100, 200], "finger-spin": [300, 1400]})
    write_dmc("y", {"cheetah-run": [100, 150], "finger-spin": [200, 400]})
    out = printed("runs")
    assert row(out, "finger-spin") == ["850.0 ± 777.8", "300.0 ± 141.4"]
    assert row(out, "x") == [
        "0.500 [0.200, 0.800]",
        "0.500 [0.200, 0.800]",
        "0.250 [0.200, 0.800]",
        "0.600 [0.400, 0.800]",
    ]
    assert row(out, "x over y")[0].startswith(f"{(2.5 / 4 + 3 / 4) / 2:.3f} [")
    assert printed("runs", "runs/000") == out


@pytest.mark.parametrize(("games", "seeds", "shown"), [(1, 9, False), (1, 10, True), (2, 5, True)])
def test_an_interval_needs_ten_runs_of_each_method(games, seeds, shown, printed):
    tasks = ["cheetah-run", "finger-spin"][:games]
    write_dmc("many", dict.fromkeys(tasks, range(100, 300, 10)))
    write_dmc("x", dict.fromkeys(tasks, range(200, 200 + 10 * seeds, 10)))
    out = printed("runs")
    assert "[" in row(out, "many")[0]
    assert ("[" in row(out, "x")[0]) == ("[" in row(out, "many over x")[0]) == shown
    assert ("x: no intervals. They need 10 runs" in out) != shown


def test_many_methods_are_compared_with_the_first_alone(printed):
    for i in range(9):
        write_dmc(f"m{i}", {"cheetah-run": [i]})
    out = printed("runs", "--labels", "m4=first")
    assert re.findall(r"(?m)^\| (\w+) over ", out) == ["first"] * 8
    assert "--labels chooses it" in out
    assert printed("runs", "--exclude", "runs/000").count(" over m") == 8 * 7 // 2


def test_each_fact_is_given_once(printed):
    out = printed(str(ROOT / "docs/results/boxing"), "--published", "official")
    notes = re.findall(r"(?m)^- (.*)", out)
    assert len(notes) <= 6 and len({note.partition(": ")[2] for note in notes}) == len(notes)
    assert "beside SPR (official)" in out and "beside BBF" not in out


def test_other_numbers_of_episodes_and_names_alike_but_for_case_get_notes(printed):
    for name in "spr", "SPR":
        write_run(name, "Pong", 1, 0)
    amend("001", returns=[1, 2, 3])
    out = printed("runs")
    assert "numbers of evaluation episodes differ (spr: 2; SPR: 3)" in out
    assert "SPR and spr differ only in case" in out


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


def test_the_interval_leaves_out_2_and_a_half_percent_at_each_end(small_intervals):
    """The number of ones in a resample is binomial."""
    for runs, interval in [
        ([0, 0, 1], (0, 1)),  # all ones has a chance of 3.7%, so 90% would end at 2 / 3
        ([0, 0, 0, 1, 1, 1], (1 / 6, 5 / 6)),  # and here of 1.6%, so 99% would end at 1
    ]:
        found = statistics.estimate(statistics.aggregates, [np.array(runs, dtype=float)])
        assert (found.low[0], found.high[0]) == pytest.approx(interval)


def test_a_game_is_above_human_by_its_mean(printed):
    """Humans score 14.6 on Pong, 30.5 on Breakout and 29.6 on Freeway."""
    scores = {"Pong": [0, 0, 20], "Breakout": [0, 0, 93], "Freeway": [0, 0, 30]}
    for game, runs in scores.items():
        for seed, score in enumerate(runs):
            write_run("x", game, seed, score)
    (line,) = re.findall(r"(?m)^\| x \|.*", printed("runs"))
    assert line.endswith("| 1 |")  # by its best run it would be 3, and by its median 0


def test_missing_games_uneven_seeds_and_single_seeds_are_named(printed, small_intervals):
    write_dmc("x", {"cheetah-run": [100] * 6, "finger-spin": [500, 500], "walker-walk": [9] * 6})
    write_dmc("a|b", {"cheetah-run": [100], "finger-spin": [200]})
    Path("runs/stopped").mkdir()
    Path("runs/stopped/checkpoint.pt").touch()
    out = printed("runs", "--published", "spr-4:SPR")
    assert r"a\|b: no walker-walk" in out and "on the 2 tasks that all methods have" in out
    assert "x: uneven seeds, 6 a game, but finger-spin has 2" in out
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


def amend(folder, **keys):
    path = Path("runs", folder, "results.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


@pytest.mark.parametrize(
    ("last_run", "group"),
    [
        ({"script_sha256": ["b" * 64]}, "code bbbbbbbb"),
        ({"script_sha256": ["b" * 64, "a" * 64]}, "code bbbbbbbb then aaaaaaaa"),
        ({"script_sha256": None}, "code unrecorded"),
        ({"args": {"seed": 2, "my_bonus": 1}}, "code aaaaaaaa with --my-bonus"),
    ],
)
def test_runs_of_different_code_are_pooled_only_on_purpose(last_run, group, printed):
    for seed in range(3):
        write_run("x", "Pong", seed, seed)
        amend(f"{seed:03}", script_sha256=["a" * 64])
    assert "x: 3 seeds" in printed("runs")
    amend("002", **last_run)
    with pytest.raises(SystemExit) as refused:
        printed("runs")
    groups = refused.value.code.splitlines()[1:3]
    assert groups == ["  code aaaaaaaa: runs/000, runs/001", f"  {group}: runs/002"]
    out = printed("runs", "--pool-versions")
    assert "x: 3 seeds" in out and f"2 of code aaaaaaaa; 1 of {group}." in out


def test_exclude_leaves_out_a_second_run_of_one_seed(printed):
    for score in 3, 9:
        write_run("x", "Pong", 1, score)
    with pytest.raises(SystemExit, match=r"--exclude runs/001$"):
        printed("runs")
    for path in "runs/001", "./runs/001/", str(Path("runs/001/results.json").absolute()):
        assert row(printed("runs", "--exclude", path), "Pong") == ["3.0"]
    with pytest.raises(SystemExit, match="--exclude runs/00 is none of the runs"):
        printed("runs", "--exclude", "runs/00")


@pytest.mark.parametrize("tool", ["report", "analyze", "docs_figures"])
def test_a_missing_package_is_named_with_its_extra(tool, monkeypatch):
    for name in list(sys.modules):
        if name.startswith(("reporting", "analyzing", "matplotlib.")) or name == "report":
            monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(SystemExit, match=r'matplotlib.*pip install -e "\.\[benchmark\]"'):
        runpy.run_path(str(ROOT / f"benchmark/{tool}.py"))


@pytest.mark.parametrize("name", ["spr", "rainbow", "probe", "sac", "bbf"])
def test_the_flags_that_may_differ_on_resuming_are_those_pooled(name):
    flags = SCRIPTS[name].Args.__dataclass_fields__
    free = {flag for flag in flags if re.fullmatch(SCRIPTS[name].FREE_FLAGS, flag)}
    pooled = {flag for flag in flags if re.fullmatch(report_runs.POOLED, flag)}
    assert pooled == free | {"seed", "env_id"}


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"returns": [1, 2, 3]}, "the number of evaluation episodes"),
        ({"protocol": {"max_frames": 400}}, "the protocol's max_frames"),
        ({"protocol": {"action_set": "full"}}, "the protocol's action_set"),
        ({"pretrained_sha256": "other"}, "the contents of --pretrained"),
        ({"data_checksum": 2}, "their data"),
    ],
)
def test_other_encoders_data_and_protocols_are_not_pooled(changed, message, printed):
    for seed in range(3):
        write_run("x", "Pong", seed, 0)
    for folder in "001", "002":  # the first is as old runs are, with none of these
        amend(folder, pretrained_sha256="same", data_checksum=1, protocol={"max_frames": 108_000})
    assert "x: 3 seeds" in printed("runs")
    amend("002", **changed)
    with pytest.raises(SystemExit, match=f"and runs/002 are both x but differ in {message};"):
        printed("runs")


def test_linked_run_folders_are_followed_once(printed, capsys):
    for seed in range(2):
        write_run("x", "Pong", seed, seed)
    Path("runs/001").rename("scratch")
    for name, target in {
        "001": "../scratch",
        "again": "../scratch",
        "loop": "..",
        "gone": "no",
    }.items():
        Path("runs", name).symlink_to(target)
    report.main(["runs"])
    out, err = capsys.readouterr()
    assert "x: 2 seeds" in out and "runs/gone links to nothing" in err


def test_tables_1_and_2_stand_only_beside_all_26_games(printed):
    out = printed("--published", "spr-1", "spr-2", "spr-3:SPR")
    assert row(out, "Barlow+Non (paper's Table 2)") == ["-0.171", "-0.009", "-0.011", "1.171"]
    assert row(out, "No Stop-Gradient (paper's Table 1)") == ["0.595", "0.266", "0.282", "0.611"]
    assert row(printed("--published", "spr-2"), "ZeroJump (paper's Table 2)")[2] == "0.262"
    write_run("x", "Pong", 1, 0)
    out = printed("runs", "--published", "spr-2:Barlow")
    assert row(out, "Barlow (paper's Table 2)") == ["-"] * 4 and row(out, "x")[0] == "0.586"


def test_one_run_beside_the_official_spread(printed):
    for game, score in {"Pong": -19, "Alien": 800, "Amidar": 300}.items():
        write_run("x", game, 1, score)
    out = printed("runs", "--published", "official:SPR")
    assert row(out, "Pong") == ["-19.0", "-5.4 [-17.4, 17.3]"]
    assert row(out, "x beside SPR (official)") == ["1", "1", "1"]
    assert "its median is below them in Pong." in out and "is above them in Amidar." in out


def test_probes_and_their_correlation(printed):
    for name, f1, score in ("vit", 0.1, 0), ("vit-dino", 0.2, 20), ("vit-moco", 0.3, 10):
        write_run(f"probe-{name}", "FreewayNoFrameskip-v4", 1, f1, "probe")
        write_run(f"rainbow-{name}", "FreewayNoFrameskip-v4", 1, score)
    out = printed("runs", "--figures", "figures", "--labels", "probe-vit=Random")
    drawn = {path.stem for path in Path("figures").glob("*.pdf")}
    assert drawn == {"atari_improvement", "atari_intervals", "atari_profiles", "probe_correlation"}
    assert row(out, "Freeway") == ["0.100", "0.200", "0.300"]
    assert row(out, "Random on Freeway") == ["0.250", "0.125"]
    assert "human-normalised score: 0.500" in out


def test_standardised_probes_are_kept_apart_from_the_others(printed):
    for name, f1, score in ("vit", 0.1, 0), ("vit-dino", 0.2, 20), ("vit-moco", 0.3, 10):
        write_run(f"probe-{name}-standardized", "Freeway", 1, f1, "probe", standardize=True)
        write_run(f"probe-{name}", "Freeway", 1, 0.5 - f1, "probe")
        write_run(f"rainbow-{name}", "Freeway", 1, score)
    out = printed("runs")
    assert "human-normalised score: 0.500" in out  # the others' is -0.500
    assert "leaves out the probes that do not standardise" in out
    assert "not comparable, as the protocol's standardisation differs" in out

    write_run("probe-vit", "Freeway", 2, 0.9, "probe", standardize=True)
    with pytest.raises(SystemExit, match="differ in --standardize"):
        printed("runs", "--pool-versions")


def test_curves_are_binned_onto_one_grid():
    grid, values = report_trends.on_one_grid(
        [np.array([[1, 2, 8], [1, 3, 9]]), np.array([[3], [5]])], 2
    )
    assert grid.tolist() == [2, 6] and np.array_equal(values, [[2, 9], [5, np.nan]], equal_nan=True)


def test_curves_are_smoothed_over_the_latest_episodes():
    curve = np.array([[5, 9, 20, 30], [1.0, 3, 8, 1]])
    assert report_curves.smoothed(curve, 3).tolist() == [[5, 9, 20, 30], [1, 2, 4, 4]]


def test_curves_are_tensorboards_own_after_a_kill_and_a_resume():
    for part, (first, last) in enumerate([(0, 9), (4, 7)]):
        with SummaryWriter("run", purge_step=first, filename_suffix=f".{part}") as writer:
            for step in range(first, last):
                writer.add_scalar("charts/episodic_return", 10 * part + step, step)
                writer.add_scalar("losses/rl", 1, step)
    expected = curve("charts/episodic_return")
    assert [value for _, value in expected] == [0, 1, 2, 3, 14, 15, 16]
    with max(Path("run").iterdir()).open("ab") as file:
        file.write(b"\x40" + bytes(20))  # a record that was cut short
    (found,) = report_curves.read_events(Path("run")).values()
    assert list(map(tuple, found.T)) == expected


@pytest.mark.slow
def test_figures_from_real_runs(toy_world, printed):
    for seed in 1, 2:
        train("spr", f"--seed {seed} --exp-name '$a_$' --eval-every 30", f"runs/{seed}")
    assert "--total-timesteps 35" in printed(
        "runs", "--published", "spr-3:SPR", "--figures", "figures"
    )
    names = {"intervals", "profiles", "curves", "evaluations", "iqm_by_step"}
    names |= {name for name in report_trends.DIAGNOSTICS if "hidden" not in name}  # BBF's
    names -= {"representation_std"}  # pretraining's
    for suffix in "png", "pdf":
        drawn = {path.stem for path in Path("figures").glob(f"*.{suffix}")}
        assert drawn == {f"atari_{name}" for name in names}
    assert b"/Type3" not in Path("figures/atari_curves.pdf").read_bytes()
    for path in Path("figures").glob("*.png"):
        with Image.open(path) as image:
            assert np.ptp(np.array(image)[..., :3], axis=2).any(), path  # something in colour
