"""What a finished or stopped run can be used for, as the manual shows it."""

import re
import subprocess
from pathlib import Path

import pytest
import torch
from short_runs import ROOT, SCRIPTS, interrupt, rainbow, results, signal_at, train

pytestmark = pytest.mark.usefixtures("toy_world")
PATHS = {
    "rainbow": "--pretrained own.pt --save-replay out --collect-steps 5",
    "probe": "--pretrained own.pt",
    "pretrain": "--games Pong --checkpoints 1",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SCRIPTS)
def test_main_takes_the_args_of_every_saved_file(name):
    script = SCRIPTS[name]
    torch.save(rainbow.make_encoder("der", None)[0].state_dict(), "own.pt")
    interrupt(name, PATHS.get(name, ""))
    flags = torch.load("run/checkpoint.pt", weights_only=True)["args"]
    script.main(script.Args(**flags))
    assert results()["args"] == flags

    (weights,) = Path("run").glob("*.pt")
    for saved in torch.load(weights, weights_only=True), results():
        Path("run/results.json").unlink()
        script.main(script.Args(**saved["args"]))
        assert results()["args"] == flags


def test_model_pt_keeps_the_transition_model_and_the_predictor():
    agent = train("spr").agent
    saved = torch.load("run/model.pt", weights_only=True)
    for key, network in ("weights", agent.online), ("transition", agent.transition):
        torch.testing.assert_close(saved[key], network.state_dict(), rtol=0, atol=0)
    assert torch.equal(saved["predictor"]["weight"], agent.predictor.weight)


@pytest.mark.parametrize("tau", [0.5, 1])
def test_the_manuals_examples(tau):
    trained = train("spr", f"--tau {tau}", "runs/pong").agent
    if tau == 1:  # as an earlier release saved it
        saved = torch.load("runs/pong/model.pt", weights_only=True)
        del saved["target"]
        torch.save(saved, "runs/pong/model.pt")
    page = (ROOT / "docs/runs.md").read_text()
    names = {}
    for example in re.findall(r"```python\n(.*?)```", page, re.S):
        exec(example, names)
    for part in "online", "target", "transition", "predictor":
        loaded = getattr(names["agent"], part).state_dict()
        torch.testing.assert_close(loaded, getattr(trained, part).state_dict())
    assert names["episode"]["charts/episodic_length"] == 20
    assert len(results("runs/pong")["returns"]) == 2
    (count_it,) = [x for x in re.findall(r"```bash\n(.*?)```", page, re.S) if "repeat-" in x]
    subprocess.run(["bash", "-ec", count_it], check=True)
    assert len(results("runs/pong")["returns"]) == 10


def test_the_manual_scores_an_unfinished_run():
    page = (ROOT / "docs/scripts/spr_ssl_atari.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", page, re.S)
    with pytest.raises(SystemExit):
        train("spr", "--ssl barlow", "runs/pong", signal_at(32))
    path = Path("runs/pong/checkpoint.pt")
    saved = torch.load(path, weights_only=True)

    names = {}
    exec(example, names)
    torch.testing.assert_close(names["agent"].state_dict(), saved["agent"], rtol=0, atol=0)
    assert len(names["returns"]) == 2
