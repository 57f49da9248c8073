"""The README's figure and the Pong run's come from the files in docs/results."""

import json
import shutil
from pathlib import Path

import docs_figures
import pytest
from short_runs import ROOT, curve, signal_at, train


@pytest.fixture
def docs(toy_world, monkeypatch):
    shutil.copytree(ROOT / "docs/results", "docs/results")
    Path("docs/figures").mkdir()
    monkeypatch.setattr(docs_figures, "DOCS", Path("docs"))
    return Path("docs")


def pong_curves(docs):
    return json.loads((docs / "results/spr-barlow-Pong/curves.json").read_text())


def test_the_readmes_table_has_the_figures_numbers():
    readme = (ROOT / "README.md").read_text().replace("\N{MINUS SIGN}", "-")
    curves = pong_curves(ROOT / "docs")
    assert f"{curves['step']:,} of 100,000 steps" in readme
    for panel in docs_figures.summary_panels(curves, ROOT / "docs/results"):
        assert "| " + " and ".join(f"{x:.{panel.digits}f}" for x in panel.ours) + " " in readme


def test_a_stopped_runs_curves_are_taken_in_and_drawn(docs):
    with pytest.raises(SystemExit):
        train("spr", "--ssl barlow", "run", signal_at(32))
    docs_figures.main(Path("run"))
    curves = pong_curves(docs)
    assert curves["step"] == 32
    assert [tuple(point) for point in curves[docs_figures.SCORES]] == curve(docs_figures.SCORES)
    assert {path.name for path in (docs / "figures").iterdir()} == {"pong.png", "summary.png"}


@pytest.mark.parametrize(
    ("flags", "stop", "folder", "message"),
    [
        ("--ssl barlow", 32, "nowhere", "has no checkpoint"),
        ("--ssl byol", 32, "run", "is another run"),
        ("--ssl barlow", 5, "run", "has not finished a game"),
    ],
)
def test_a_wrong_folder_changes_nothing(docs, flags, stop, folder, message):
    with pytest.raises(SystemExit):
        train("spr", flags, "run", signal_at(stop))
    with pytest.raises(SystemExit, match=message):
        docs_figures.main(Path(folder))
    assert pong_curves(docs) == pong_curves(ROOT / "docs")
