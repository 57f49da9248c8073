"""With --published official, a run is judged by SPR's spread at its own step."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from made_up_runs import row, write_run
from reporting import band as report_band
from reporting.games import PUBLISHED
from short_runs import ROOT, curve, signal_at, train
from torch.utils.tensorboard import SummaryWriter

OFFICIAL = "--published", "official"


@pytest.mark.parametrize(
    ("game", "steps", "score", "side", "band"),
    [
        ("Pong", 20_000, -20, "inside", ["-21.0", "-20.0", "-17.4"]),  # far below the final band
        ("Pong", 20_000, -10, "above", ["-21.0", "-20.0", "-17.4"]),  # inside the final one
        ("Breakout", 20_000, 5.2, "below", ["5.3", "10.0", "16.9"]),
        ("Breakout", 15_000, 4.3, "inside", ["4.2", "7.3", "13.1"]),  # halfway from 3, 4.6 and 9.3
    ],
)
def test_a_shorter_run_is_judged_at_its_own_step(game, steps, score, side, band, printed):
    write_run("x", game, 1, score, total_timesteps=steps)
    out = printed("runs", *OFFICIAL)
    assert row(out, f"x on {game}, at {steps:,} steps: {side} the band") == [f"{score:.1f}", *band]
    assert "Nikishin" in out
    assert ("random play, at -20.7, is inside" in out) == (game == "Pong" and side == "inside")
    assert "(official)" not in out and "middle 90%" not in out


@pytest.mark.parametrize(
    ("game", "flags"),
    [
        ("Pong", {"total_timesteps": 9_999}),
        ("Pong", {"total_timesteps": 100_001}),
        ("Venture", {"total_timesteps": 20_000}),
        ("Pong", {"total_timesteps": 20_000, "sticky_actions": True}),
    ],
)
def test_where_there_is_no_band_there_is_no_verdict(game, flags, printed):
    write_run("x", game, 1, -20, **flags)
    out = printed("runs", *OFFICIAL)
    assert "cannot be judged" in out
    assert " the band |" not in out and "middle 90%" not in out


def test_two_lengths_of_one_name_are_kept_apart(printed):
    write_run("x", "Pong", 1, -20, total_timesteps=20_000)
    write_run("x", "Pong", 1, 0, total_timesteps=100_000)
    out = printed("runs", *OFFICIAL)
    assert row(out, "Pong")[:2] == ["-20.0", "0.0"]
    assert row(out, "x beside SPR (official)") == ["0", "1", "0"]
    assert "x (20,000 steps) beside" not in out and "at 100,000 steps" not in out


def test_whole_runs_at_the_official_median_are_all_inside(printed):
    games = PUBLISHED["tables"]["official"]["games"]
    for game in games:
        write_run("x", game, 1, report_band.official_spread(game).median)
    out = printed("runs", *OFFICIAL)
    assert row(out, "x beside SPR (official)") == ["0", "26", "0"] and "band" not in out


def test_a_whole_run_with_sticky_actions_is_not_judged(printed):
    write_run("x", "Pong", 1, 0, sticky_actions=True)
    assert "x beside" not in printed("runs", *OFFICIAL)


def test_no_verdict_where_the_band_ends_away_from_the_official_spr(printed):
    for game in PUBLISHED["tables"]["official"]["games"]:
        write_run("x", game, 1, 0, total_timesteps=20_000)
    out = printed("runs", *OFFICIAL)
    unjudged = ["Assault", "CrazyClimber", "DemonAttack", "Freeway", "Qbert"]
    assert re.findall(r"(\w+) gets no verdict", out) == unjudged
    assert out.count(" the band |") == 26 - len(unjudged)


def test_an_unfinished_run_is_judged_by_its_latest_games(toy_world, printed, monkeypatch):
    monkeypatch.setattr(report_band, "STEPS", list(range(20, 220, 20)))
    monkeypatch.setattr(report_band, "RECENT", 21)  # two games of the toy's three
    with pytest.raises(SystemExit):
        train("spr", "--learning-starts 70 --total-timesteps 80", each_step=signal_at(65))
    Path("never began").mkdir()
    Path("never began/log.txt").touch()
    out = printed(".", *OFFICIAL)
    (_, _), (_, second), (_, third) = curve("charts/episodic_return")
    name = "spr-byol, seed 1, unfinished on Pong, at 60 steps: above the band"
    assert row(out, name) == [f"{(second + third) / 2:.1f}", "-20.2", "-18.0", "-11.6"]
    assert "never began has not reached its first checkpoint" in out
    assert "run is unfinished and left out" in printed(".", "--published", "spr-3")


def write_unfinished(folder, game, scores, name="x"):
    with SummaryWriter(folder) as writer:
        for step, score in scores.items():
            writer.add_scalar("charts/episodic_return", score, step)
    torch.save({"args": {"exp_name": name, "env_id": game, "seed": 1}}, f"{folder}/checkpoint.pt")


def test_an_unfinished_runs_early_games_do_not_count(printed):
    write_unfinished("run", "Breakout", {1_000: 0, 14_000: 0, 16_000: 9, 20_000: 13})
    name = "x, seed 1, unfinished on Breakout, at 20,000 steps: inside the band"
    assert row(printed("run", *OFFICIAL), name)[0] == "11.0"


def test_a_games_median_run_is_judged_and_not_its_best_or_mean(printed):
    for seed, score in enumerate([1, 2, 16]):
        write_run("x", "Breakout", seed, score, total_timesteps=20_000)
    name = "x on Breakout, at 20,000 steps: below the band"
    assert row(printed("runs", *OFFICIAL), name)[0] == "2.0"


def test_labels_on_an_unfinished_sweep(printed):
    for game in "Pong", "Breakout":
        write_unfinished(f"runs/{game}", game, {20_000: 0})
    out = printed("runs", *OFFICIAL, "--labels", "x=Ours", "y=Not begun")
    assert out.count("| Ours, seed 1, unfinished on ") == 2
    assert "y=Not begun names no method that has a score yet" in out


def test_a_run_before_its_first_checkpoint_is_called_that(printed):
    SummaryWriter("run").close()
    with pytest.raises(SystemExit, match="run has not reached its first checkpoint"):
        printed("run")


def test_whole_runs_final_scores_stand_apart_beside_the_official_ones(printed, figures):
    printed(str(ROOT / "docs/results/boxing"), *OFFICIAL, "--figures", "figures")
    (finals,) = figures["atari_curves"].axes[0].child_axes
    points = np.concatenate([line.get_xydata() for line in finals.lines[:6]])
    assert len(set(points[:, 0])) == 9 and points[:, 1].max() == pytest.approx(46.4, abs=0.05)
    (official,) = finals.collections
    assert official.get_segments()[0][:, 1] == pytest.approx([15.7, 61.0])
    assert "JAX SPR" not in [text.get_text() for text in figures["atari_curves"].legends[0].texts]


def test_an_unfinished_run_is_drawn_over_the_band(printed, figures):
    write_unfinished("run", "Breakout", {1_000: 0, 20_000: 13})
    printed("run", *OFFICIAL, "--figures", "figures")
    (band,) = figures["atari_curves"].axes[0].collections
    (outline,) = band.get_paths()
    assert outline.contains_point((20_000, 5.4)) and not outline.contains_point((20_000, 5.2))
