"""The answer to "Does a loss help?" is the report's, of exactly the runs that its command makes."""

import json
import re
import shlex
from dataclasses import asdict

import numpy as np
import pytest
import sweep
import tyro
from short_runs import ROOT, results
from sweeping.plan import plan

import sac_spr_dmc

RUNS = ROOT / "docs/results/cartpole-seeds"
on_each_page = pytest.mark.parametrize("page", ["README.md", "docs/results.md"])


def section(page):
    return re.search(r"(?ms)^#+ Does a loss help\?$(.*?)^#", (ROOT / page).read_text())[1]


@pytest.mark.gl
@on_each_page
def test_the_command_makes_the_published_runs_and_no_others(page):
    command = re.search(r"sweep\.py (.*)", section(page).replace("\\\n", ""))[1]
    args, extra = tyro.cli(sweep.Args, args=shlex.split(command), return_unknown_args=True)
    axes = {name: getattr(args, name) for name in ("variants", "grid", "games", "seeds")}
    planned = {}
    for job in plan(ROOT / args.script, extra, args.out, **axes):
        flags = tyro.cli(sac_spr_dmc.Args, args=[*job.flags, "--run-dir", str(job.folder)])
        planned[f"{flags.ssl}-seed{flags.seed}"] = json.loads(
            json.dumps(asdict(flags), default=str)
        )
    assert planned == {run.name: results(run)["args"] for run in RUNS.iterdir()}


@on_each_page
def test_the_table_is_the_reports(page, printed):
    losses = "byol", "barlow", "vicreg", "none"
    out = printed(str(RUNS), "--labels", *(f"sac-{loss}={loss}" for loss in losses))
    means = re.findall(r"([\d.]+)\** ±", out)
    chances = dict(re.findall(r"(\w+) over none \| ([\d.]+)", out))
    for loss, mean in zip(losses, means, strict=True):
        scores = [np.mean(results(run)["returns"]) for run in sorted(RUNS.glob(f"{loss}-*"))]
        row = f"| `{loss}` | {', '.join(f'{score:.1f}' for score in scores)} | {mean} |"
        if loss != "none":
            row += f" {float(chances[loss]):.2f} |"
        assert row in section(page)
