"""The report's figures for a paper: any tag, a grid's flag, the IQM by step, and a chosen size."""

import itertools
import re
from pathlib import Path

import numpy as np
import pytest
import report
from made_up_runs import row, write_dmc, write_run
from matplotlib.text import Text
from PIL import Image
from reporting.canvas import Canvas, panels
from short_runs import curve, train
from torch.utils.tensorboard import SummaryWriter


def log(folder, curves):
    with SummaryWriter(folder) as writer:
        for tag, points in curves.items():
            for step, value in points.items():
                writer.add_scalar(tag, value, step)


def lines_of(figure):
    return [line.get_xydata() for line in figure.axes[0].lines]


def test_any_logged_tag_by_name(printed, figures):
    for seed in 0, 1:
        write_run("x", "Pong", seed, 0)
        log(f"runs/{seed:03}", {"losses/my.own": {100: 4 + 2 * seed, 200: 1}, "losses/rl": {9: 9}})
    printed("runs", "--figures", "figures", "--tags", "losses/my.own")
    assert lines_of(figures["atari_losses_my_own"])[0].tolist() == [[100, 5], [200, 1]]
    (band,) = figures["atari_losses_my_own"].axes[0].collections
    assert {y for x, y in band.get_paths()[0].vertices if x == 100} == {
        4,
        6,
    }  # a standard error of 1
    with pytest.raises(SystemExit, match=r"logged losses/myXown; .*'losses/my.own', 'losses/rl'"):
        printed("runs", "--figures", "figures", "--tags", "losses/myXown")


def test_the_iqm_against_a_grids_flag(printed, figures):
    for name, score in {"a,w=1e-1": 300, "a,w=1e-3": 100, "a,w=0.01": 200, "b,w=0.01": 50}.items():
        write_dmc(f"{name},jumps=3", {"cheetah-run": [0, score, score, 1000]})
    printed("runs", "--figures", "figures", "--against", "w")
    figure = figures["dmc_against_w"]
    first, second = lines_of(figure)
    np.testing.assert_allclose(first, [[0.001, 0.1], [0.01, 0.2], [0.1, 0.3]])
    np.testing.assert_allclose(second, [[0.01, 0.05]])
    assert [text.get_text() for text in figure.legends[0].texts] == ["a,jumps=3", "b,jumps=3"]
    assert figure.axes[0].get_xscale() == "log"
    with pytest.raises(SystemExit, match="no agent's name has ,tau= in it"):
        printed("runs", "--figures", "figures", "--against", "tau")


def test_a_grid_with_a_zero_keeps_its_log_axis_and_the_zero(printed, figures):
    for weight in "0", "1e-3", "1e-2", "1e-1":
        write_dmc(f"a,w={weight}", {"cheetah-run": [1, 2]})
    printed("runs", "--figures", "figures", "--against", "w")
    (ax,) = figures["dmc_against_w"].axes
    places = ax.transData.transform(ax.lines[0].get_xydata())[:, 0]
    gaps = np.diff(places)
    assert ax.bbox.x0 < places[0] and gaps[1] == pytest.approx(gaps[2]) and gaps[0] > gaps[1] / 2


def test_tags_on_a_log_axis(printed, figures):
    write_run("x", "Pong", 1, 0)
    log("runs/000", {"gradients/ssl": {1: 0.01, 2: 50}, "charts/episodic_return": {1: 1, 2: 2}})
    printed("runs", "--figures", "figures", "--tags", "gradients/ssl", "--log")
    assert figures["atari_gradients_ssl"].axes[0].get_yscale() == "log"
    assert figures["atari_curves"].axes[0].get_yscale() == "linear"


def test_a_figure_that_cannot_be_written_is_named(printed):
    write_run("x", "Pong", 1, 0)
    Path("figures").mkdir()
    Path("figures/atari_intervals.png").symlink_to("/dev/full")
    with pytest.raises(SystemExit, match=r"cannot write figures/atari_intervals\.png \(No space"):
        printed("runs", "--figures", "figures")


def test_the_iqm_by_step_takes_the_steps_that_every_run_has(printed, figures):
    write_dmc("x", {"cheetah-run": [0, 200, 400, 1000]})
    for run, score in enumerate([0, 200, 400, 1000]):
        log(f"runs/{run:03}", {"eval/episodic_return": {10: score / 2, 11 + run: 0, 20: score}})
    printed("runs", "--figures", "figures")
    np.testing.assert_allclose(lines_of(figures["dmc_iqm_by_step"])[0], [[10, 0.15], [20, 0.3]])


@pytest.mark.slow
def test_at_a_chosen_size_no_text_is_cut_off(printed, figures):
    for i in range(4):
        write_dmc(f"sac-playvirtual,learning-rate=1e-{i}", {"cheetah-run": [i, 500]})
    for folder in Path("runs").iterdir():
        log(folder, {"eval/episodic_return": {10: 1, 20: 2}})
    printed("runs", "--figures", "figures", "--size", "3.25", "2.4", "--against", "learning-rate")
    assert len(figures) == 6
    for name, figure in figures.items():
        assert b"/MediaBox [ 0 0 234 172.8 ]" in Path(f"figures/{name}.pdf").read_bytes()
        with Image.open(f"figures/{name}.png") as image:
            ink = np.array(image.convert("L")) < 200
        assert not (ink[[0, -1]].any() or ink[:, [0, -1]].any()), name
        figure.draw_without_rendering()  # at the PNG's resolution again
        for text in figure.findobj(Text):
            if "sac-" in text.get_text() or "score" in text.get_text():
                box = text.get_window_extent(dpi=figure.dpi)
                assert 0 <= box.x0 < box.x1 <= figure.bbox.width + 1, (name, text)


def test_at_a_columns_size_no_ticks_overlap(printed, figures):
    for name, scores in {"ours": [1.01, 1.02], "a method with a long name": [1.015, 1.03]}.items():
        for seed, score in enumerate(scores):
            write_run(name, "Pong", seed, score)
    printed("runs", "--figures", "figures", "--size", "3.25", "2.4")
    for name, figure in figures.items():
        figure.draw_without_rendering()
        ticks = [
            text.get_window_extent(dpi=figure.dpi)
            for ax in figure.axes
            for text in ax.get_xticklabels()
            if ax.get_xlim()[0] <= text.get_position()[0] <= ax.get_xlim()[1]
        ]
        assert len(ticks) >= 2
        assert not any(a.overlaps(b) for a, b in itertools.combinations(ticks, 2)), name


def test_a_figure_that_cannot_fit_is_named_and_stops_no_other(capsys):
    write_run("a name that is far too long for so small a figure " * 3, "Pong", 1, 0)
    report.main(["runs", "--figures", "figures", "--size", "2", "2"])
    warnings = capsys.readouterr().err
    assert "atari_intervals does not fit" in warnings and "atari_profiles does not fit" in warnings


def test_latex_tables_have_labels_and_whole_captions(printed):
    for name in "a", "b":
        write_run(name, "Pong", 1, 0)
    out = printed("runs", "--format", "latex")
    labels = re.findall(r"\\caption\{.*\}\n\\label\{(.*)\}", out)
    assert labels == ["tab:atari-scores", "tab:atari-aggregates", "tab:atari-improvement"]
    assert "Human-normalised scores on the one game that all methods have.}" in out


def test_the_second_papers_own_errors_times_and_iqms(printed):
    out = printed("--published", "tov-1")
    assert row(out, "MsPacman") == [
        "305.7 ± 71.0",
        "801.9 ± 523.9",
        "778.0 ± 324.0",
        "627.0 ± 284.0",
    ]
    assert "4:56.33, 3:22.4, 3:10.2 and 3:12.8" in out
    out = printed("--published", "tov-9")
    assert row(out, "Venture") == ["4.0 ± 28.0", "76.0 ± 152.4"]
    assert [row(out, f"{x} (paper)")[2] for x in ("ViT", "ViT+TOV-VICReg")] == ["0.017", "0.019"]
    assert row(printed("--published", "tov-2"), "Pong") == ["-19.3", "-18.6 ± 4.4"]


def test_a_long_legend_takes_no_room_from_the_panel():
    heights = []
    for entries in 1, 9:
        figure, (ax,) = panels(1, 1, (4.2, 2.8))
        (line,) = ax.plot([0, 1])
        Canvas(Path()).save(figure, "x", {f"{i} {'long ' * 7}": line for i in range(entries)})
        heights.append(ax.get_position().height * figure.get_figheight())
    assert heights[1] == pytest.approx(heights[0], rel=0.02)


def test_twelve_methods_have_twelve_looks_and_a_small_legend(printed, figures):
    for i in range(12):
        write_dmc(f"sac-variant-{i}", {"cheetah-run": [i]})
        log(f"runs/{i:03}", {"charts/episodic_return": {10: 1, 20: i}})
    printed("runs", "--figures", "figures", "--size", "3.25", "2.4")
    figure = figures["dmc_training"]
    lines = figure.axes[0].lines
    assert len({x.get_color() for x in lines}) == len({x.get_marker() for x in lines}) == 12
    figure.draw_without_rendering()
    assert figure.legends[0].get_window_extent().height < figure.bbox.height / 3


def test_a_seed_adds_nothing_before_its_first_point(printed, figures):
    write_dmc("x", {"cheetah-run": [0, 0]})
    log("runs/000", {"eval/episodic_return": {10: 1, 20: 2, 30: 3}})
    log("runs/001", {"eval/episodic_return": {20: 4, 30: 5}})
    printed("runs", "--figures", "figures")
    assert lines_of(figures["dmc_curves"])[0].tolist() == [[10, 1], [20, 3], [30, 4]]


def test_pretrainings_curves_are_drawn_run_by_run(toy_world, printed, figures):
    for seed in 1, 2:
        train("pretrain", f"--seed {seed}", f"runs/{seed}")
    printed("runs", "--figures", "figures", "--games", "Alien")
    for name in "agreement", "representation_std":
        first, second = lines_of(figures[f"pretraining_{name}"])
        np.testing.assert_allclose(second, curve(f"diagnostics/{name}", "runs/2"))
        assert not np.array_equal(first, second)
