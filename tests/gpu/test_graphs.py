"""What a CUDA graph needs of the functions that each main hands to Graphed, checked on a CPU."""

import traceback
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from check_graphs import Checked, NotReplayable, on_meta_device, with_values
from graph_checks import FakeGPU, run_until_checked, with_contract
from short_runs import SCRIPTS, SMALL_VIT, bbf, every_script, sac, spr, train

CASES = [
    *(("spr", f"--ssl {ssl}") for ssl in spr.VARIANTS),
    ("spr", "--jumps 0"),
    ("spr", "--ssl vicreg --no-stop-gradient --tau 0.5 --bootstrap-through-terminals"),
    *(("rainbow", f"--encoder {encoder}") for encoder in ("der", "nature", "resnet")),
    ("rainbow", SMALL_VIT),
    ("rainbow", "--freeze-encoder"),
    ("pretrain", f"{SMALL_VIT} --max-frames 12 --batch-size 2"),
    ("pretrain", f"--ssl dino {SMALL_VIT} --max-frames 6 --batch-size 2"),
    ("pretrain", "--ssl vicreg"),
    ("pretrain", "--ssl moco"),
    ("probe", ""),
    ("probe", "--no-freeze-encoder"),
    *(("sac", f"--ssl {ssl}") for ssl in sac.VARIANTS),
    *(("bbf", f"--ssl {ssl}") for ssl in bbf.VARIANTS if not ssl.startswith("naked-")),
    ("bbf", "--agent sr-spr --replay-ratio 1 --prioritized --early-bootstrap"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "flags"), CASES)
def test_every_call_would_replay_the_same_graph(name, flags, toy_world, monkeypatch):
    """Beta, rates, momenta, the write position and DINO's frozen layer all move between calls."""
    run_until_checked(monkeypatch, name, flags, with_contract, calls=3)


@pytest.mark.parametrize("fault", ["python float", "rebound tensor", "host read", "constant"])
def test_the_contract_catches(fault):
    state = {"x": torch.ones(3), "beta": 0.4}

    def update():
        if fault == "python float":
            state["beta"] += 0.1
        if fault == "rebound tensor":
            state["x"] = state["x"] + 1
        if fault == "host read":
            state["x"].sum().item()
        if fault == "constant":
            torch.tensor([1.0])
        return state["x"] * state["beta"]

    checked = with_contract(update)
    with pytest.raises(NotReplayable):
        for _ in range(3):
            checked()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "flags"), CASES)
def test_nothing_is_left_on_the_host(name, flags, toy_world, monkeypatch):
    """On the meta device, a tensor on the CPU or a read of any value is an error."""
    with on_meta_device(SCRIPTS[name]):
        run_until_checked(monkeypatch, name, flags, with_values, calls=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("spr", "--ssl barlow-non"),
        ("rainbow", ""),
        ("pretrain", ""),
        ("probe", ""),
        ("sac", "--ssl playvirtual"),
        ("bbf", "--prioritized --reset-interval 1 --total-timesteps 31"),
    ],
)
def test_compile_sees_whole_losses_and_compiles_once(name, flags, toy_world, monkeypatch):
    graphs = []

    def backend(graph, _, options):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend, fullgraph=True))
    compiled = train(name, f"{flags} --compile", "compiled").agent.state_dict()
    torch.testing.assert_close(compiled, train(name, flags).agent.state_dict())
    if name == "sac":  # its convolutions alone, for each batch size, with and without a gradient
        assert 1 <= len(graphs) < torch._dynamo.config.recompile_limit
        calls = [node.target for graph in graphs for node in graph.graph.nodes]
        assert calls.count(torch.conv2d) == 4 * len(graphs) and F.linear not in calls
    else:
        assert len(graphs) == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["spr", "bbf"])
def test_vicregs_terms_stay_out_of_what_is_compiled(name, toy_world, monkeypatch):
    calls = []

    def backend(graph, _, options):
        calls.extend(node.target for node in graph.graph.nodes)
        return graph.forward

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    compiled = train(name, "--ssl vicreg --compile", "compiled").agent.state_dict()
    torch.testing.assert_close(compiled, train(name, "--ssl vicreg").agent.state_dict())
    assert torch.conv2d in calls and F.linear in calls
    assert torch.sqrt not in calls  # which only the variance term takes


@pytest.mark.parametrize("deterministic", [True, False])
@every_script
def test_the_compiler_is_as_deterministic_as_cudnn(name, deterministic, toy_world, monkeypatch):
    monkeypatch.setattr(torch, "compile", mock.Mock(side_effect=Checked))
    with pytest.raises(Checked):
        train(name, "--compile" if deterministic else "--compile --no-torch-deterministic")
    assert torch.compile.call_args.kwargs["options"] == {"deterministic": deterministic}
    assert "deterministic" in torch._inductor.list_options()


@pytest.mark.parametrize("calls", [1, 3, 4, 9])
def test_n_calls_make_n_updates_each_with_its_own_input(calls, monkeypatch):
    gpu = FakeGPU(monkeypatch)
    update = gpu.graphed(lambda x: gpu.launch(lambda: gpu.log.append((int(x), gpu.current.name))))
    expected = []
    for i in range(calls):
        update(i)
        if i < 3:  # libraries set up their workspace for each stream, so it is the capture's own
            expected += ["side waits for main", (i, "side"), "main waits for side"]
        else:
            expected += ["capture on side"] * (i == 3) + [(i, "main")]
    assert gpu.log == expected


ACROSS_A_RESET = "--replay-ratio 1 --learning-starts 10 --reset-interval 13 --total-timesteps 27"


@pytest.mark.slow
@pytest.mark.parametrize("check", ["contract", "meta", "fake graph"])
def test_bbfs_update_on_each_side_of_a_reset(check, toy_world, monkeypatch):
    """Five updates come before the reset at step 15 and two after, with n and gamma moving."""
    monkeypatch.setattr(bbf, "ANNEALING_UPDATES", 4)
    gpu = FakeGPU(monkeypatch)
    n_steps = []
    reset = bbf.Agent.reset
    monkeypatch.setattr(bbf.Agent, "reset", lambda agent: n_steps.append("reset") or reset(agent))

    class Watched(bbf.Graphed):
        def __init__(self, function, device, enabled):
            super().__init__(function, device, enabled)
            self.is_update = isinstance(function, partial)
            if check == "contract":
                self.function = with_contract(function)
            if check == "fake graph" and self.is_update:
                self.stream = gpu.side
                self.function = lambda: gpu.launch(
                    lambda: n_steps.append(function()["charts/n_step"])
                )

        def __call__(self, *values):
            outputs = super().__call__(*values)
            if self.is_update and check != "fake graph":
                n_steps.append(outputs["charts/n_step"])
            if len(n_steps) == 8:
                raise Checked
            return torch.zeros(()) if check == "meta" else outputs

    monkeypatch.setattr(bbf, "Graphed", Watched)
    with on_meta_device(bbf) if check == "meta" else nullcontext(), pytest.raises(Checked):
        train("bbf", f"{ACROSS_A_RESET} --prioritized")
    assert n_steps.pop(5) == "reset"
    if check == "meta":
        assert all(n.is_meta for n in n_steps)
    else:
        assert n_steps == [10, 7, 5, 4, 3, 10, 7]
    assert gpu.log.count("capture on side") == (check == "fake graph")


def test_a_failed_capture_names_the_way_out(monkeypatch):
    gpu = FakeGPU(monkeypatch)
    update = gpu.graphed(mock.Mock(side_effect=[1, 2, 3, RuntimeError("not permitted")]))
    assert [update(), update(), update()] == [1, 2, 3]
    with pytest.raises(RuntimeError, match="not permitted") as failed:
        update()
    assert "--no-cudagraphs" in "".join(traceback.format_exception(failed.value))
