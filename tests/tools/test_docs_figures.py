"""The figures and scores of the runs in the docs come from the files in docs/results."""

import json
import re
import shutil
from pathlib import Path

import docs_figures
import numpy as np
import pytest
import report
from PIL import Image
from reporting.curves import read_events
from short_runs import ROOT, curve, results, signal_at, spr, train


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


def test_every_short_breakout_run_is_published_at_its_default_weight():
    page = (ROOT / "docs/results.md").read_text()
    rows = {docs_figures.table_row(run) for run in ROOT.glob("docs/results/breakout-*/*")}
    assert rows == set(re.findall(r"(?m)^\| `[\w-]+` \| [\d.]+ \| \d \| .*±.*", page)) != set()
    for run in ROOT.glob("docs/results/breakout-seeds/*"):
        args = results(run)["args"]
        assert args["ssl_weight"] == spr.VARIANTS[args["ssl"]].ssl_weight


def test_the_table_of_medians_is_the_reports(capsys):
    report.main([str(ROOT / "docs/results/breakout-seeds"), "--published", "official"])
    row = r"(?m)^\| spr-[\w-]+ on Breakout, at .*"
    page = (ROOT / "docs/results.md").read_text()
    assert re.findall(row, page) == re.findall(row, capsys.readouterr().out) != []


def test_every_run_of_sac_is_published():
    page = (ROOT / "docs/results.md").read_text()
    rows = [docs_figures.cartpole_row(run) for run in ROOT.glob("docs/results/sac-cartpole/*")]
    assert sorted(rows) == sorted(re.findall(r"(?m)^\| `[\w-]+` \| [\d.]+ ± [\d.]+ \|$", page))
    assert rows


def test_a_rows_ratio_is_of_the_means_over_the_second_half():
    args = {"ssl": "x", "ssl_weight": 0.5, "seed": 2, "total_timesteps": 100}
    Path("results.json").write_text(
        json.dumps({"args": args, "returns": [1, 3], "capped_episodes": 1})
    )
    curves = {
        "gradients/rl": [[25, 9], [50, 1], [100, 3]],
        "gradients/ssl": [[25, 99], [50, 1], [100, 0]],
        "diagnostics/srank_value": [[50, 9], [100, 7]],
    }
    Path("curves.json").write_text(json.dumps(curves))
    assert docs_figures.table_row(Path()) == "| `x` | 0.5 | 2 | 2.0 ± 1.0 | 1 | 0.25 | 7 |"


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
    assert drawn == {
        "pong.png",
        "pong.gif",
        "pong_diagnostics.png",
        "breakout.png",
        "breakout_seeds.png",
        "cartpole.png",
    }
    with Image.open(docs / "figures/pong.gif") as video:
        assert (video.n_frames, video.info["duration"]) == (3, 70)


def like_published(name, **flags):
    """A finished run that differs from a published one in these flags."""
    run = shutil.copytree(ROOT / "docs/results" / name, Path("run"))
    changed = results(run)
    changed["args"] |= flags
    changed["seed"] = changed["args"]["seed"]
    (run / "results.json").write_text(json.dumps(changed))
    return run


@pytest.mark.parametrize(
    ("published", "flags", "folder"),
    [
        ("sac-cartpole/vicreg-seed1", {"seed": 9}, "sac-cartpole/vicreg-seed9"),
        ("breakout-seeds/sigreg-seed2", {"seed": 9}, "breakout-seeds/sigreg-seed9"),
        ("breakout-seeds/sigreg-seed2", {"seed": 1}, "breakout-weights/sigreg-0.3"),
    ],
)
def test_a_new_seed_is_filed_beside_the_others(published, flags, folder, docs):
    run = like_published(published, **flags)
    wanted = docs_figures.CARTPOLE_RUN if "sac" in folder else docs_figures.BREAKOUT_RUN
    docs_figures.take_in(run, wanted)
    assert results(docs / "results" / folder) == results(run)
    assert results(docs / "results" / published) == results(ROOT / "docs/results" / published)


def test_the_full_sac_agent_cannot_replace_the_reduced_one(docs):
    name = "sac-cartpole/vicreg-seed1"
    with pytest.raises(SystemExit, match=r"is another run.*'image_size': 42"):
        docs_figures.main(cartpole=like_published(name, image_size=84))
    assert results(docs / "results" / name) == results(ROOT / "docs/results" / name)


def test_a_wrong_folder_changes_nothing(docs):
    with pytest.raises(SystemExit):
        train("spr", "--ssl barlow", "unfinished", signal_at(32))
    train("spr", "--ssl byol", "other")
    for folder, message in ("unfinished", "has no results"), ("other", "is another run"):
        with pytest.raises(SystemExit, match=message):
            docs_figures.main(Path(folder))
    assert pong_files(docs) == pong_files(ROOT / "docs")
