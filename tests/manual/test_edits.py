"""A copy of a script does what its edit looks like, and docs/development.md's recipes work."""

import hashlib
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from graph_checks import FakeGPU, run_until_checked, with_contract
from manual_examples import LAST_BRANCH, example
from short_runs import (
    SCRIPTS,
    contents,
    curve,
    every_script,
    flatten,
    interrupt,
    parse,
    results,
    spr,
    train,
)
from spies import Spy

pytestmark = pytest.mark.usefixtures("toy_world")
POST_INIT = "    def __post_init__"


@every_script
def test_a_new_flag_may_be_zero_or_negative(name, edit):
    edit(name, (POST_INIT, "    bonus: float = 0.0\n    offset: int = -3\n\n"))
    args = parse(name)
    assert (args.bonus, args.offset) == (0, -3)
    assert parse(name, "--bonus -0.5").bonus == -0.5


def test_a_new_flag_on_an_old_folder_must_have_its_default(edit):
    train("probe")
    before = contents()
    flags = "    bonus: float = 0.0\n"
    flags += "    sizes: tuple[int, ...] = field(default_factory=lambda: (1, 2))\n\n"
    edit("probe", (POST_INIT, flags), ("asdict, data", "field, "))
    with pytest.raises(SystemExit, match=r"--bonus was 0\.0, --sizes was \[1, 2\]"):
        train("probe", "--bonus 1 --sizes 3")
    assert contents() == before
    assert train("probe").steps == 0


def test_going_on_with_other_code_says_so_and_records_both(edit, capsys):
    files = [SCRIPTS["probe"].__file__]
    interrupt("probe")
    files.append(edit("probe", (POST_INIT, "    # a remark\n")).__file__)
    hashes = [hashlib.sha256(Path(file).read_bytes()).hexdigest() for file in files]
    Path(files[-1]).write_text("# an edit that this process never runs")
    train("probe")
    assert "linear_probe.py has changed since this run was saved" in capsys.readouterr().err
    assert results()["script_sha256"] == hashes
    for digest in hashes:  # the folder keeps each version as it was when it ran
        copy = Path("run/code", digest[:8], "linear_probe.py")
        assert hashlib.sha256(copy.read_bytes()).hexdigest() == digest


def test_an_edit_does_not_take_the_credit_for_a_finished_run(edit, capsys):
    train("probe")
    hashes = results()["script_sha256"]
    edit("probe", (POST_INIT, "    # a new loss\n"))
    Path("run/results.json").unlink()  # so that it is written again
    train("probe")
    assert "Nothing was trained" in capsys.readouterr().out
    assert results()["script_sha256"] == hashes
    assert [path.name for path in Path("run/code").iterdir()] == [hashes[0][:8]]


def test_a_run_resumes_after_its_flag_is_removed(edit, capsys):
    original = SCRIPTS["probe"]
    whole = train("probe", folder="whole")
    edit("probe", (POST_INIT, "    bonus: float = 0.0\n\n"))
    interrupt("probe", "--bonus 2")
    SCRIPTS["probe"] = original
    assert torch.equal(flatten(train("probe").agent), flatten(whole.agent))
    assert "warning: this run had bonus=2.0" in capsys.readouterr().err


def test_an_error_in_your_own_code_keeps_its_traceback():
    with pytest.raises(FileNotFoundError, match=r"mine\.txt"):
        train("probe", each_step=lambda *_: Path("mine.txt").read_text())


def test_an_error_in_your_own_thread_is_shown(monkeypatch):
    def start_a_loader(*_):
        thread = threading.Thread(target=lambda: 1 / 0)
        thread.start()
        thread.join()

    shown = []
    monkeypatch.setattr(threading, "excepthook", lambda failure: shown.append(failure.exc_type))
    train("probe", each_step=start_a_loader)
    assert shown == [ZeroDivisionError] * 10


def test_main_runs_outside_the_main_thread():
    with ThreadPoolExecutor() as pool:
        pool.submit(SCRIPTS["probe"].main, parse("probe", "--run-dir run")).result()
    assert "f1" in results()


@pytest.mark.parametrize(
    ("name", "anchor", "row", "function"),
    [
        ("spr", '    "none":  ', '"new": Variant("new", False, False, 64, 1, 1.0),', "ssl_loss"),
        ("sac", '    "none":  ', '"new": Variant("new", False, False),', "ssl_loss"),
        ("pretrain", '"moco": 0.6', '"new": 0.2,', "make_method"),
    ],
)
def test_a_new_row_without_its_branch_names_the_function(name, anchor, row, function, edit):
    edit(name, (anchor, row))
    with pytest.raises(ValueError, match=f"{function} has no branch for .*'new'"):
        train(name, "--ssl new")


def test_an_unknown_encoder_names_the_function():
    with pytest.raises(ValueError, match="make_encoder has no branch for 'new'"):
        SCRIPTS["probe"].make_encoder("new", None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("spr", {"batch_size": 8, "updates_per_step": 2, "ssl_weight": 0.5}),
        ("spr", {"ssl": "vicreg", "covariance_weight": 3, "ssl_weight": 1}),
        ("rainbow", {"batch_size": 8, "learning_rate": 0.01}),
        ("sac", {"learning_rate": 0.01, "action_repeat": 3, "image_size": 21}),
        ("pretrain", {"learning_rate": 3, "batch_size": 5, "covariance_weight": 2}),
        ("probe", {"batch_size": 5, "learning_rate": 0.1}),
    ],
)
def test_a_value_set_after_parsing_is_the_one_that_trains(name, changes):
    flags = " ".join(f"--{key.replace('_', '-')} {value}" for key, value in changes.items())
    train(name, flags, "typed")
    args = parse(name, "--run-dir assigned")
    for key, value in changes.items():
        setattr(args, key, value)
    SCRIPTS[name].main(args)
    typed, assigned = (torch.load(next(Path(x).glob("*.pt"))) for x in ("typed", "assigned"))
    torch.testing.assert_close(assigned["weights"], typed["weights"], rtol=0, atol=0)


@pytest.mark.parametrize("captured", [False, True])
def test_graphed_sees_each_value_as_it_is(captured, monkeypatch):
    gpu = FakeGPU(monkeypatch)
    seen = []
    graphed = gpu.graphed(lambda x: gpu.launch(lambda: seen.append(x.tolist())))
    if not captured:
        graphed = spr.Graphed(graphed.function, torch.device("cpu"), enabled=False)
    values = [False, *range(5), 0.5, 1, 1.5, 2.0, 2.5, 3.5, [1.0, 2.0], 3.0]
    for value in values:
        graphed(value)
    assert seen == values
    assert gpu.log.count("capture on side") == 2 * captured


@pytest.mark.parametrize("name", ["spr", "sac"])
def test_a_loss_without_a_head(name, edit, monkeypatch):
    loss = "sum_over_jumps(mse_loss(predicted, observed, mask))"
    row, branch = {
        "spr": ("True, False, 32, 2, 1.0", f'if variant.objective == "mse":\n    return {loss}\n'),
        "sac": ("False, False", f'elif objective == "mse":\n    loss = {loss}\n'),
    }[name]
    copy = edit(
        name,
        ("def sum_over_jumps", "def mse_loss(a, b, mask): return ((a - b)**2).mean(dim=(1, 2))\n"),
        ('    "none":  ', f'"mse": Variant("mse", {row}),'),
        (LAST_BRANCH[name], textwrap.indent(branch, " " * 8)),
    )
    losses = Spy(monkeypatch).watch(copy, "mse_loss")
    train(name, "--ssl mse")
    tag = "losses/ssl" if name == "spr" else "losses/prediction"
    last_update = losses[-2 if name == "spr" else -1]  # SPR then measures its gradients
    assert curve(tag)[-1][1] == pytest.approx(float(copy.sum_over_jumps(last_update.result)))
    assert results()["exp_name"] == f"{name}-mse"


def test_the_recipe_for_a_new_pretraining_method(edit, monkeypatch):
    edit(
        "pretrain",
        ('"moco": 0.6', '"simsiam": 0.2, '),
        ("def make_method", example("class SimSiam")),
        ('    raise ValueError(f"make_method', example("if args.ssl", indent=4)),
    )
    run = train("pretrain", "--ssl simsiam")
    assert not torch.equal(flatten(run.agent), run.initial)
    train("probe", "--pretrained run/encoder.pt", "probe")
    assert results("probe")["exp_name"] == "probe-der-simsiam-standardized"
    Path("run").rename("done")
    run_until_checked(monkeypatch, "pretrain", "--ssl simsiam", with_contract, calls=3)
