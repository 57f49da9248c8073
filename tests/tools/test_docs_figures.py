"""docs_figures.py publishes any finished run, and has the report draw the manual's figures."""

from pathlib import Path

import docs_figures
import pytest
from PIL import Image
from reporting.curves import read_events
from short_runs import contents, curve, interrupt, results, train


@pytest.fixture(autouse=True)
def docs(toy_world, monkeypatch):
    monkeypatch.setattr(docs_figures, "DOCS", Path("docs"))


def test_a_finished_run_is_copied_in_and_its_folders_figures_are_redrawn():
    train("rainbow")
    figures = [Path("docs/figures", folder, "atari_curves.png") for folder in ("mine", "other")]
    for figure in figures:
        figure.parent.mkdir(parents=True)
        figure.touch()
    docs_figures.main(Path("run"), Path("mine/first"))

    copy = Path("docs/results/mine/first")
    assert results(copy) == results("run")
    tag = "charts/episodic_return"
    assert list(map(tuple, read_events(copy)[tag].T)) == curve(tag)
    with Image.open(figures[0]) as image:
        assert image.width > 300
    assert sorted(Path("docs/figures").glob("*/*")) == figures and not figures[1].read_bytes()


def test_no_run_is_replaced_and_an_unfinished_one_is_refused():
    train("probe", folder="first")
    docs_figures.main(Path("first"), Path("mine/first"))
    before = contents("docs/results/mine/first")
    interrupt("probe")
    train("probe", "--seed 2", "second")
    for run, to, message in [
        ("run", "mine/new", "has no results"),
        ("second", "mine/first", "holds a run already"),
        ("second", "../x", "FOLDER/NAME"),
    ]:
        with pytest.raises(SystemExit, match=message):
            docs_figures.main(Path(run), Path(to))
    assert list(Path("docs").glob("*/*/*")) == [Path("docs/results/mine/first")]
    assert contents("docs/results/mine/first") == before
