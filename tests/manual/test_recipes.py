"""docs/recipes.md, followed from its own text."""

import os
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import sweep
from short_runs import ROOT, parse, results, spr, train
from sweeping import job as sweep_job

PAGE = (ROOT / "docs/recipes.md").read_text()


def test_coming_from_cleanrl():
    rows = re.findall(r"(?m)^\| `(.*?)` \| (?:`(.*?)` )?\|", PAGE)
    assert len(rows) == 5
    for theirs, ours in rows:
        with pytest.raises(SystemExit, match="2"):
            parse("spr", theirs)
        assert (parse("spr", ours) != parse("spr")) == bool(ours)


def test_your_own_environment(monkeypatch):
    for name in "game_name", "make_env", "make_eval_envs":  # so that they are put back
        monkeypatch.setattr(spr, name, getattr(spr, name))

    def looks(agent, obs):
        return (obs[:, -1, 0, -1] > 0).long()  # whether the right half is lit

    monkeypatch.setattr(spr.Agent, "act", looks)
    exec(re.search(r"```python\n(.*?)```", PAGE, re.S)[1], {})
    (folder,) = Path("runs").glob("Pointing*")
    assert results(folder)["returns"] == [20, 20]


def test_training_further(toy_world):
    train("rainbow", folder="old")
    with pytest.raises(SystemExit, match="--total-timesteps was 35"):
        train("rainbow", "--total-timesteps 40", "old")
    assert train("rainbow", "--pretrained old/model.pt").steps == 35


def test_without_what_a_mac_lacks(toy_world, monkeypatch, capsys):
    mac = SimpleNamespace(**vars(sys) | {"platform": "darwin"})
    monkeypatch.setattr(spr, "sys", mac)
    monkeypatch.setattr(spr.ctypes, "CDLL", None)
    monkeypatch.delattr(os, "sched_getaffinity")
    train("spr")
    assert results()["device"] == "cpu"
    monkeypatch.setattr(sweep_job, "sys", mac)
    monkeypatch.setattr(sweep, "check_gpus", lambda: None)
    Path("job.py").write_text("import sys; open(sys.argv[-1] + '/results.json', 'w').write('[]')")
    sweep.main(["job.py"])
    assert "All 1 runs are finished" in capsys.readouterr().out
