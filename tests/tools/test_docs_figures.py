"""The figures and scores of SPR's runs in the docs come from the files in docs/results."""

import json
import shutil
from pathlib import Path

import docs_figures
import numpy as np
import pytest
from PIL import Image
from reporting.curves import read_events
from short_runs import ROOT, curve, results, signal_at, train


@pytest.fixture
def docs(toy_world, monkeypatch):
    shutil.copytree(ROOT / "docs/results", "docs/results")
    Path("docs/figures").mkdir()
    monkeypatch.setattr(docs_figures, "DOCS", Path("docs"))
    monkeypatch.setitem(docs_figures.PONG_RUN, "total_timesteps", 35)
    return Path("docs")


def pong_files(docs):
    return {path.name: path.read_bytes() for path in (docs / "results/spr-barlow-Pong").iterdir()}


@pytest.mark.parametrize("page", ["README.md", "docs/results.md"])
def test_the_tables_have_the_runs_scores(page):
    text = (ROOT / page).read_text().replace("\N{MINUS SIGN}", "-")
    files = list(ROOT.glob("docs/results/spr-*/results.json"))
    assert len(files) >= 2
    for file in files:
        assert f"| {np.mean(json.loads(file.read_bytes())['returns']):.1f} " in text


def test_a_finished_run_is_taken_in_and_drawn(docs, monkeypatch):
    monkeypatch.setattr(docs_figures, "GIF_FRAMES", 3)
    train("spr", "--ssl barlow")
    first, *rest = (Image.new("L", (4, 4), 40 * i) for i in range(5))
    first.save("run/video.gif", save_all=True, append_images=rest, duration=70)
    docs_figures.main(Path("run"))

    copy = docs / "results/spr-barlow-Pong"
    assert results(copy) == results("run")
    assert list(map(tuple, read_events(copy)[docs_figures.SCORES].T)) == curve(docs_figures.SCORES)
    drawn = {path.name for path in (docs / "figures").iterdir()}
    assert drawn == {"pong.png", "pong.gif", "pong_diagnostics.png", "breakout.png"}
    with Image.open(docs / "figures/pong.gif") as video:
        assert (video.n_frames, video.info["duration"]) == (3, 70)


def test_a_wrong_folder_changes_nothing(docs):
    with pytest.raises(SystemExit):
        train("spr", "--ssl barlow", "unfinished", signal_at(32))
    train("spr", "--ssl byol", "other")
    for folder, message in ("unfinished", "has no results"), ("other", "is another run"):
        with pytest.raises(SystemExit, match=message):
            docs_figures.main(Path(folder))
    assert pong_files(docs) == pong_files(ROOT / "docs")
