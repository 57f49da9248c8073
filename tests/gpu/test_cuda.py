"""Graphed against eager on a real GPU, with noise, augmentation and schedules moving."""

import os
from pathlib import Path

import pytest
import torch
from short_runs import (
    SCRIPTS,
    SMALL_VIT,
    bbf,
    curve,
    flatten,
    measure_gradients_every,
    pretrain,
    results,
    sac,
    signal_at,
    spr,
    train,
)

pytestmark = pytest.mark.cuda


def objectives(script):
    """Each is also the name of a variant, and every case runs with and without --compile."""
    return list(dict.fromkeys(variant.objective for variant in script.VARIANTS.values()))


CASES = [  # a few dozen updates each, and the step at which to stop halfway
    *(("spr", f"--ssl {ssl} --total-timesteps 60", 42) for ssl in [*objectives(spr), "vicreg-non"]),
    *(
        ("rainbow", f"{encoder} --total-timesteps 60", 42)
        for encoder in ("--encoder der", "--encoder resnet", SMALL_VIT)
    ),
    *(("pretrain", f"--ssl {ssl} {SMALL_VIT} --epochs 5", 12) for ssl in pretrain.BASE_RATES),
    ("pretrain", f"{SMALL_VIT} --epochs 5 --bf16", 12),
    ("pretrain", f"--ssl dino {SMALL_VIT} --epochs 5 --recompute True", 12),
    ("spr", "--total-timesteps 60 --eval-every 9", 42),
    *(
        ("bbf", f"{flags} --replay-ratio 2 --total-timesteps 62 --reset-interval 12", 45)
        for flags in [
            "--prioritized",
            "--agent sr-spr --ssl vicreg",
            *(f"--ssl {ssl}" for ssl in objectives(bbf)),
        ]
    ),
    ("probe", "--epochs 6", 12),
    ("probe", "--epochs 6 --no-freeze-encoder", 12),
    *(
        ("sac", f"--ssl {ssl} --total-timesteps 110", 71)
        for ssl in ["playvirtual", *objectives(sac)]
    ),
]


def named(name, flags, halfway):
    """benchmark/check_gpu.py picks cases by their script, and each script's first as quick."""
    is_first = (name, flags, halfway) == next(case for case in CASES if case[0] == name)
    marks = [pytest.mark.quick] if is_first else []
    return pytest.param(name, flags, halfway, marks=marks, id=f"{SCRIPTS[name].__name__} {flags}")


@pytest.mark.parametrize("compile", ["--no-compile", "--compile"])
@pytest.mark.parametrize(("name", "flags", "halfway"), [named(*case) for case in CASES])
def test_graphed_and_resumed_follow_eager(name, flags, halfway, compile, toy_world, monkeypatch):
    monkeypatch.setattr(pretrain, "RECOMPUTED_VIEWS", 8)
    torch.compiler.reset()  # past its limit of recompilations, torch would quietly run eagerly
    flags = f"{flags} {compile}"
    eager = train(name, f"{flags} --no-cudagraphs", "eager")
    graphed = train(name, flags, "graphed")
    with pytest.raises(SystemExit):
        train(name, flags, "resumed", signal_at(halfway))
    resumed = train(name, flags, "resumed")

    assert (results("graphed")["device"] == "cpu") == ("REHEARSE_CUDA" in os.environ)
    (file,) = Path("graphed").glob("*.pt")
    assert all(x.is_cpu for x in torch.load(file, weights_only=True)["weights"].values())
    # Some GPU kernels add in any order. One lost update of 35 would move the weights by about 3%.
    travelled = (flatten(eager.agent) - eager.initial).norm()
    for run in graphed, resumed:
        assert (flatten(run.agent) - flatten(eager.agent)).norm() < 0.01 * travelled


@pytest.mark.parametrize("compile", ["--no-compile", "--compile"])
@pytest.mark.parametrize("name", ["spr", "bbf"])
def test_a_graph_of_the_gradients_leaves_training_alone(name, compile, toy_world, monkeypatch):
    flags = f"--ssl sigreg --total-timesteps 60 {compile}"
    unmeasured = train(name, flags, "unmeasured")
    measure_gradients_every(4, name, monkeypatch)
    train(name, f"{flags} --no-cudagraphs", "eager")
    graphed = train(name, flags, "graphed")

    travelled = (flatten(unmeasured.agent) - unmeasured.initial).norm()
    assert (flatten(graphed.agent) - flatten(unmeasured.agent)).norm() < 0.01 * travelled
    for tag in "gradients/rl", "gradients/ssl":
        assert dict(curve(tag, "graphed")) == pytest.approx(dict(curve(tag, "eager")), rel=0.05)


@pytest.mark.parametrize(
    ("name", "ssl"), [(name, ssl) for name in ("spr", "bbf") for ssl in objectives(SCRIPTS[name])]
)
def test_each_objective_compiles_at_the_default_size(name, ssl, toy_world):
    """Triton fuses other kernels at this size, and can fail where a toy's size passes."""
    script = SCRIPTS[name]
    torch.compiler.reset()
    short = {"total_timesteps": 36, "learning_starts": 28, "eval_episodes": 1}
    script.main(script.Args(ssl=ssl, compile=True, run_dir="run", **short))
    assert curve("losses/total")[-1][1] > 0


def test_frames_on_the_host_give_the_same_run(toy_world, monkeypatch):
    on_gpu = train("pretrain", "--epochs 5", "gpu")
    monkeypatch.setattr(pretrain, "require_memory", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (0, 0))
    on_host = train("pretrain", "--epochs 5", "host")
    travelled = (flatten(on_gpu.agent) - on_gpu.initial).norm()
    assert (flatten(on_host.agent) - flatten(on_gpu.agent)).norm() < 0.01 * travelled
