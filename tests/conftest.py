import importlib.util
import os
import signal
import sys
from pathlib import Path

import pytest
import report
import torch
import toys
from short_runs import SCRIPTS

import sac_spr_dmc

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers share the cores, and so do their commands
    torch.set_num_threads(int(os.environ.setdefault("OMP_NUM_THREADS", "1")))


def gl_problem():
    try:
        sac_spr_dmc.load_task("cartpole-swingup").physics.free()
    except SystemExit as error:
        return str(error)


def pytest_collection_modifyitems(items):
    can_run = torch.cuda.is_available() or os.environ.get("REHEARSE_CUDA")  # as check_gpu.py does
    reasons = {"cuda": None if can_run else "needs a CUDA GPU"}
    if not os.environ.get("REQUIRE_GL") and any(item.get_closest_marker("gl") for item in items):
        reasons["gl"] = gl_problem()
    for item in items:
        for marker, reason in reasons.items():
            if reason and item.get_closest_marker(marker):
                item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(autouse=True)
def isolated(request, tmp_path, monkeypatch):
    """An empty working folder, a seed, the CPU, and the signal handlers put back afterwards."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    if not request.node.get_closest_marker("cuda"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    handlers = {n: signal.getsignal(n) for n in sac_spr_dmc.STOP_SIGNALS}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture
def toy_world(monkeypatch, tmp_path):
    """Toy environments in place of the emulator and MuJoCo, and toy data in ./data."""
    toys.install(monkeypatch)
    toys.write_data(tmp_path / "data/Pong", 1, **toys.moving_block(300))


@pytest.fixture
def edit(monkeypatch):
    """Puts an edited copy in a script's place. Each edit is a text, and what to put before it."""

    def install(name, *edits):
        original = Path(SCRIPTS[name].__file__)
        source = original.read_text()
        for anchor, addition in edits:
            assert source.count(anchor) == 1, anchor
            source = source.replace(anchor, addition + anchor)
        path = Path(original.name).absolute()
        path.write_text(source)
        spec = importlib.util.spec_from_file_location("edited_copy", path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        monkeypatch.setitem(sys.modules, spec.name, module)
        monkeypatch.setitem(SCRIPTS, name, module)
        toys.install(monkeypatch)
        return module

    return install


@pytest.fixture
def printed(capsys):
    """Runs the report, and returns what it printed."""

    def run(*arguments):
        capsys.readouterr()
        report.main([*arguments])
        return capsys.readouterr().out

    return run


@pytest.fixture
def small_intervals(monkeypatch):
    """Has the report bootstrap so few runs that the result can be worked out on paper."""
    monkeypatch.setattr("reporting.statistics.FEWEST_RUNS", 2)


@pytest.fixture
def figures(monkeypatch):
    """Each figure that the report saves, by name."""
    saved = {}
    save = report.Canvas.save

    def kept(canvas, figure, name, *legend):
        saved[name] = figure
        save(canvas, figure, name, *legend)

    monkeypatch.setattr(report.Canvas, "save", kept)
    return saved
