"""The manual's scores are those of the files in docs/results, and no run there is left out."""

import json
import re

import numpy as np
import pytest
from short_runs import ROOT

RUNS = sorted(path.parent for path in ROOT.glob("docs/results/*/*/results.json"))
IN_THE_README = "boxing/*", "cartpole-full/*", "der/*-h100"


def score(run):
    results = json.loads((run / "results.json").read_bytes())
    if "returns" in results:
        return f"{np.mean(results['returns']):.1f}"
    if "f1" in results:
        return f"{results['f1']:.3f}"
    return f"{results['metrics']['diagnostics/representation_std']:.2f}"


def numbers(page):
    text = (ROOT / page).read_text().replace("\N{MINUS SIGN}", "-")
    return re.findall(r"-?\d+\.\d+", text)


@pytest.mark.parametrize("run", RUNS, ids=lambda run: f"{run.parent.name}/{run.name}")
def test_each_run_is_published(run):
    assert score(run) in numbers("docs/results.md")
    if any(map(run.match, IN_THE_README)):
        assert score(run) in numbers("README.md")


@pytest.mark.parametrize("folder", sorted({run.parent.name for run in RUNS} - {"der"}))
def test_the_report_opens_each_folder(folder, printed):
    """The runs in der have one seed, so the report would refuse to average them."""
    out = printed(str(ROOT / "docs/results" / folder), "--published", "tov-1")
    for run in ROOT.glob(f"docs/results/{folder}/*/results.json"):
        assert folder == "pretraining" or json.loads(run.read_bytes())["exp_name"] in out
