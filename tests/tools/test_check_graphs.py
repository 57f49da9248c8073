"""benchmark/check_graphs.py, on copies of the scripts with a line added to their loss."""

import re
from pathlib import Path

import check_graphs
import pytest
import torch
import toys
from manual_examples import LAST_BRANCH
from short_runs import SCRIPTS, SHORT


@pytest.fixture
def check(toy_world, monkeypatch):
    """Checks a copy of a script, on the toy environments."""
    import_script = check_graphs.import_script

    def with_toys(name, path):
        monkeypatch.setitem(SCRIPTS, name, import_script(path))
        toys.install(monkeypatch)
        return SCRIPTS[name]

    def checked(name, flags="", loss=None):
        source = Path(SCRIPTS[name].__file__).read_text()
        if loss:
            row = '    "new": Variant("new", False, False, 4, 1, 1.0),\n    "none":  '
            source = source.replace('    "none":  ', row)
            source = source.replace(
                LAST_BRANCH[name], f"        return {loss}\n{LAST_BRANCH[name]}"
            )
        Path("mine.py").write_text(source)
        monkeypatch.setattr(check_graphs, "import_script", lambda path: with_toys(name, path))
        check_graphs.main(["mine.py", *SHORT[name].split(), *flags.split()])

    return checked


@pytest.mark.slow
@pytest.mark.parametrize("name", SCRIPTS)
def test_each_script_passes_and_leaves_no_run(name, check, capsys):
    check(name)
    assert re.search("mine.py keeps to the rules.*\n.*later step", capsys.readouterr().out)
    assert not Path("runs").exists()


def test_a_loss_that_leaves_the_transition_model_unused_passes(check, capsys):
    check("spr", "--ssl new", "h.square().mean()")
    assert "keeps to the rules" in capsys.readouterr().out


def test_what_reads_values_only_on_a_cpu_passes(check, capsys):
    chosen = "F.one_hot(batch.actions[0], 2) * predicted[0, :, :2]"
    check("spr", "--ssl new", f"({chosen}).mean() * mask.cumprod(0).mean()")  # with no gradient
    assert "keeps to the rules" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "reason"),
    [
        ("torch.linalg.svdvals(predicted).mean()", "svd.* makes the GPU wait"),
        ("predicted.mean() * torch.tensor(2.0)", "from Python values"),
        ("predicted.mean() * int(replay.count)", "Python number, shape or tensor has changed"),
        ("predicted.mean() * (mask.sum().item() > 0)", "reads a tensor's values"),
        ("predicted.mean() * len(mask.tolist())", "reads a tensor's values"),
        ("predicted[mask > 0].mean()", "reads a tensor's values"),
        ("(predicted + torch.randn(512)).mean()", "a tensor on the CPU"),
        ("(predicted @ torch.eye(512).to(predicted.device)).mean()", "crosses between the CPU"),
        ("predicted[:, torch.randperm(2)].mean()", "crosses between the CPU"),
        ("predicted.mean() * torch.rand(())", "crosses between the CPU"),
        ("predicted.prod(dim=0).mean()", "gradient of aten.prod"),
        ("torch.normal(predicted, predicted.exp()).mean()", "reads its input back"),
        ("predicted.mean() * torch.multinomial(batch.weights, 1).sum()", "reads its input back"),
    ],
)
def test_a_fault_is_named_with_its_line(loss, reason, check):
    with pytest.raises(SystemExit, match=reason) as refused:
        check("spr", "--ssl new", loss)
    assert refused.value.code.splitlines()[1].endswith(f"return {loss}")


ONE_MATRIX = "cholesky cond eig eigh eigvals eigvalsh inv ldl_factor lu_factor matrix_exp"
ONE_MATRIX += " matrix_rank pinv svd svdvals"


@pytest.mark.parametrize("name", [*ONE_MATRIX.split(), "solve", "lstsq"])
def test_linear_algebra_that_synchronises_is_caught(name):
    matrices = [torch.eye(3)] * (1 if name in ONE_MATRIX.split() else 2)
    checked = check_graphs.SameEachTime(getattr(torch.linalg, name))
    checked(*matrices)
    with pytest.raises(check_graphs.NotReplayable, match="makes the GPU wait"):
        checked(*matrices)


def test_a_missing_script():
    with pytest.raises(SystemExit, match="there is no script"):
        check_graphs.main(["nothing.py"])
