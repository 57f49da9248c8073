"""docs/development.md's loss with a learned head, followed from its text in three scripts."""

from pathlib import Path

import pytest
import torch
from graph_checks import run_until_checked, with_contract
from manual_examples import LAST_BRANCH, example
from short_runs import SCRIPTS, curve, interrupt, parse, train
from spies import Spy

pytestmark = pytest.mark.usefixtures("toy_world")
three_scripts = pytest.mark.parametrize("name", ["spr", "bbf", "sac"])
INVERSE = "--ssl inverse"
HEADS = {"inverse.weight", "inverse.bias", "offsets", "temperature"}
# Beside the page's network, a vector and a 0-D parameter, which scale what the network reads.
MORE_HEADS = """\
            self.offsets = nn.Parameter(torch.tensor([0.25, 0.5]))
            self.temperature = nn.Parameter(torch.tensor(0.75))
            self.inverse.register_forward_pre_hook(
                lambda _, x: (x[0] + self.offsets.sum()) / self.temperature
            )
            nn.init.constant_(self.inverse.bias, 0.125)
"""


@pytest.fixture
def follow(edit):
    def followed(name, before="        self.to(device)\n"):
        def lines_for_the_script(start):
            """The example's lines, less those that are marked for another script."""
            lines = example(start, indent=8).splitlines(keepends=True)
            return "".join(x for x in lines if "#" not in x or x.endswith(f"# {name.upper()}\n"))

        branch = example(
            "elif objective" if name == "sac" else 'if variant.objective == "inv', indent=8
        )
        return edit(
            name,
            ('    "none":  ', lines_for_the_script('"inverse"')),
            (before, lines_for_the_script("if VARIANTS") + MORE_HEADS),
            (LAST_BRANCH[name], branch),
        )

    return followed


def heads_of(state):
    return {name: state[name].clone() for name in HEADS}


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["spr", "bbf", "sac"])
def test_a_head_keeps_its_first_values_trains_logs_resumes_and_is_saved(name, follow):
    first_line = {"spr": "        self.online = ", "bbf": "        self.online = "}
    follow(name, before=first_line.get(name, "        self.encoder = Pixel"))
    states = []
    whole = train(name, INVERSE, "whole", lambda _, x: states.append(heads_of(x.state_dict())))
    last = heads_of(whole.agent.state_dict())
    assert states[0]["offsets"].tolist() == [0.25, 0.5] and states[0]["temperature"] == 0.75
    assert (states[0]["inverse.bias"] == 0.125).all()
    assert not any(torch.equal(last[head], states[0][head]) for head in HEADS)
    assert 0 <= curve("losses/accuracy", "whole")[-1][1] <= 1

    interrupt(name, INVERSE)
    assert_same(train(name, INVERSE).agent.state_dict(), whole.agent.state_dict())
    saved = torch.load("run/model.pt", weights_only=True)
    assert_same(heads_of(saved["weights"]) if name == "sac" else saved["heads"], last)


@pytest.mark.slow
@three_scripts
def test_the_baselines_keep_their_seeds_and_their_old_runs(name, follow):
    original = train(name, folder="original").agent.state_dict()
    interrupt(name)
    follow(name)
    assert_same(train(name, folder="fresh").agent.state_dict(), original)
    assert_same(train(name).agent.state_dict(), original)


@three_scripts
def test_the_example_can_be_captured(name, follow, monkeypatch):
    follow(name)
    run_until_checked(monkeypatch, name, INVERSE, with_contract, calls=3)


@three_scripts
def test_a_head_made_after_the_optimisers_stops_the_run_by_name(name, follow):
    follow(name, before="        if args.compile:" if name == "sac" else "        self.loss_fn = ")
    with pytest.raises(SystemExit, match="no optimiser trains offsets"):
        train(name, INVERSE, each_step=lambda *_: pytest.fail("it took a step"))
    assert not list(Path("run").glob("*.pt"))


def test_bbfs_reset_returns_a_head_to_its_first_values(follow):
    follow("bbf")
    agent = train("bbf", INVERSE).agent
    torch.manual_seed(1)
    first = SCRIPTS["bbf"].Agent(parse("bbf", INVERSE), 2, torch.device("cpu"))
    assert agent.temperature != first.temperature
    agent.reset()
    assert_same(heads_of(agent.state_dict()), heads_of(first.state_dict()))


def test_spr_clips_the_heads_gradient(follow, monkeypatch):
    def norm(_):
        gradients = [p.grad for name, p in seen[-1].named_parameters() if name in HEADS]
        return torch.nn.utils.get_total_norm(gradients)

    follow("spr")
    seen = []
    steps = Spy(monkeypatch).watch(torch.optim.Adam, "step", note=norm)
    train("spr", f"{INVERSE} --ssl-weight 1e4", each_step=lambda _, agent: seen.append(agent))
    assert [float(call.note) for call in steps] == pytest.approx([10] * 10, rel=1e-3)
