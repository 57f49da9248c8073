"""What the scripts do on meeting a GPU, with stand-ins for its driver: none is needed."""

import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import sweep
import torch
from graph_checks import FakeGPU
from short_runs import (
    ROOT,
    SMALL_VIT,
    flatten,
    parse,
    pretrain,
    probe,
    sac,
    spr,
    train,
    two_scripts,
)
from spies import Spy
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map_only

CUDA = torch.device("cuda")
OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12020)."
OLD_CARD = "CUDA error: no kernel image is available for execution on the device\nFor debugging"


@pytest.fixture
def card(monkeypatch):
    """Puts a GPU in the machine, whose first kernel may fail. Restores torch's settings after."""

    def install(gigabytes=16, major=8, available=True, error=None):
        properties = SimpleNamespace(total_memory=gigabytes * 1e9, major=major)
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: available)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (gigabytes * 1e9, gigabytes * 1e9))
        monkeypatch.setattr(torch, "ones", mock.Mock(side_effect=error and RuntimeError(error)))

    yield install
    torch.set_float32_matmul_precision("highest")
    torch.backends.cuda.enable_cudnn_sdp(True)
    torch.backends.cudnn.deterministic = False


def test_a_working_card_gets_tf32_and_no_cudnn_attention(card, capsys):
    card()
    assert spr.set_up(spr.Args()) == CUDA
    assert torch.get_float32_matmul_precision() == "high"
    assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert not capsys.readouterr().err


@pytest.mark.parametrize("error", [OLD_DRIVER, OLD_CARD, "CUDA error: MPS server is not ready"])
def test_a_card_that_cannot_be_used_is_an_error_in_torchs_words(error, card):
    card(available=error != OLD_DRIVER, error=error)
    with pytest.raises(SystemExit, match=r"check_gpu\.py, or pass --no-cuda") as refused:
        spr.set_up(spr.Args())
    assert error in refused.value.code and "pip" not in refused.value.code
    assert spr.set_up(spr.Args(cuda=False)).type == "cpu"


@pytest.mark.parametrize(
    ("variables", "built", "driver", "refused"),
    [
        ({}, True, False, False),
        ({}, True, True, False),  # a cluster's node with the driver and no card
        ({}, False, False, False),
        ({}, False, True, True),  # a torch without CUDA sees no card
        ({"CUDA_VISIBLE_DEVICES": "0"}, False, True, True),
        ({"CUDA_VISIBLE_DEVICES": ""}, False, True, False),
        ({"CUDA_VISIBLE_DEVICES": "-1"}, False, True, False),
    ],
)
def test_when_torch_sees_no_card(variables, built, driver, refused, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: built)
    monkeypatch.setattr(spr.shutil, "which", lambda _: driver)
    monkeypatch.setattr(torch, "ones", mock.Mock(side_effect=RuntimeError("No CUDA GPUs")))
    outcome = pytest.raises(SystemExit, match="No CUDA GPUs") if refused else nullcontext()
    with mock.patch.dict(os.environ, variables, clear=True), outcome:
        assert spr.set_up(spr.Args()).type == "cpu"


class Elsewhere(torch.Tensor):
    """Stands for a tensor on a GPU: it can be saved only by way of cpu()."""

    def cpu(self):
        return self.as_subclass(torch.Tensor)

    def __reduce_ex__(self, _):
        raise AssertionError("a tensor was saved on its device")


@two_scripts
def test_every_tensor_is_saved_on_the_cpu(name, toy_world, monkeypatch):
    for owner in torch.nn.Module, torch.optim.Optimizer:

        def moved(*given, state_dict=owner.state_dict, **options):
            state = state_dict(*given, **options)
            return tree_map_only(torch.Tensor, lambda x: x.as_subclass(Elsewhere), state)

        monkeypatch.setattr(owner, "state_dict", moved)
    train(name)  # its last step saves a checkpoint too
    (file,) = Path("run").glob("*.pt")
    assert {type(x) for x in torch.load(file)["weights"].values()} == {torch.Tensor}


@pytest.mark.slow
def test_a_sweep_tries_each_gpu_before_it_starts(tmp_path, monkeypatch, capfd):
    """In the checking process, a sitecustomize module makes GPU 5 one without kernels."""
    (tmp_path / "sitecustomize.py").write_text(
        "import os, torch\n"
        "from unittest import mock\n"
        "if os.environ['CUDA_VISIBLE_DEVICES'] == '5':\n"
        "    torch.cuda.is_available = torch.cuda.device_count = lambda: 1\n"
        "    ones = torch.ones\n"
        f"    fail = mock.Mock(side_effect=RuntimeError({OLD_CARD!r}))\n"
        "    torch.ones = lambda *x, **k: (fail if k.get('device') == 'cuda' else ones)(*x, **k)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,6")
    with pytest.raises(SystemExit, match="no run was started, because of GPU 5"):
        sweep.main(["spr_ssl_atari.py", "--seeds", "1-3"])
    assert capfd.readouterr().err.count("no kernel image is available") == 1
    assert not (tmp_path / "runs").exists()


def test_garbage_is_collected_before_a_capture(monkeypatch):
    gpu = FakeGPU(monkeypatch)
    monkeypatch.setattr(spr.gc, "collect", lambda: gpu.log.append("collect"))
    update = gpu.graphed(lambda: None)
    for _ in range(6):
        update()
    assert gpu.log[-2:] == ["collect", "capture on side"] and gpu.log.count("collect") == 1


def test_a_size_that_the_card_cannot_hold_names_its_flag(card):
    card(gigabytes=10)
    spr.require_memory(9e9, CUDA, "--size")
    with pytest.raises(SystemExit, match=r"9\.1 GB do not fit on the cuda; lower --size"):
        spr.require_memory(9.1e9, CUDA, "--size")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs taskset")
def test_threads_follow_the_affinity():
    """Evaluation and the emulator take their count from torch."""
    code = "import sweeping.job as job, torch; print(job.usable_cores(), torch.get_num_threads())"
    command = ["taskset", "-c", str(min(os.sched_getaffinity(0))), sys.executable, "-c", code]
    environment = {k: v for k, v in os.environ.items() if not k.endswith("_NUM_THREADS")}
    assert subprocess.check_output(command, cwd=ROOT / "benchmark", env=environment) == b"1 1\n"


# --- Precision ---


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags", "mixed"),
    [
        ("rainbow", f"{SMALL_VIT} --total-timesteps 26 --eval-episodes 1", False),
        ("probe", f"{SMALL_VIT} --epochs 1", False),
        ("pretrain", f"{SMALL_VIT} --max-frames 12 --epochs 1", False),
        ("pretrain", f"{SMALL_VIT} --max-frames 12 --epochs 1 --bf16", True),
    ],
)
def test_only_the_flag_asks_for_bfloat16(name, flags, mixed, toy_world, monkeypatch):
    asked = []
    monkeypatch.setattr(pretrain, "uses_bf16", lambda args, _: args.bf16)  # as on a new card
    monkeypatch.setattr(torch, "autocast", lambda *_, **x: asked.append(x) or nullcontext())
    train(name, flags)
    assert any(options["enabled"] for options in asked) == mixed


def test_in_mixed_precision_the_losses_still_get_float32(monkeypatch):
    on_cpu = torch.autocast("cpu", torch.bfloat16)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: on_cpu)
    encoder, _ = pretrain.make_encoder("der", None)
    views = torch.rand(2, 3, 84, 84)
    y = pretrain.encode(encoder, views, pretrain.Args(encoder="der", bf16=True))
    assert y.dtype == torch.float32
    assert 1e-4 < (y - encoder(views)).norm() / y.norm() < 0.05


def test_the_probe_encodes_without_tf32(toy_world, monkeypatch):
    def tf32(_):
        return torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32

    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    torch.set_float32_matmul_precision("high")
    passes = Spy(monkeypatch).watch(probe.Agent, "encode", note=tf32)
    train("probe")
    assert [call.note for call in passes] == [("highest", False)] * 2


# --- Memory ---


def kept_bytes(function):
    """What a function keeps for the backward pass, parameters aside."""
    storages = {}

    def pack(x):
        if not isinstance(x._base if x._is_view() else x, torch.nn.Parameter):
            storages[x.untyped_storage()._cdata] = x.untyped_storage()
        return x

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        function()
    return sum(storage.nbytes() for storage in storages.values())


@pytest.mark.parametrize(
    ("encoder", "patch"), [("vit", 8), ("vit", 12), ("resnet", None), ("nature", None)]
)
def test_the_guards_ask_for_what_an_encoder_keeps(encoder, patch):
    with FakeTensorMode():
        network, _ = pretrain.make_encoder(encoder, patch)
        kept = kept_bytes(lambda: network(torch.empty(512, 3, 84, 84)))
    asked = 4 * 512 * pretrain.activations(pretrain.Args(encoder=encoder, patch_size=patch))
    assert kept <= asked <= 1.25 * kept


@pytest.mark.parametrize(
    ("flags", "gigabytes", "major", "recomputes", "about"),
    [
        ({}, 16, 7, True, 3.8),
        ({"ssl": "dino"}, 16, 7, True, 3.8),
        ({"ssl": "moco"}, 16, 7, True, 3.8),
        ({}, 80, 9, False, 30),
        ({"bf16": True}, 24, 8, False, 17.5),
        ({"bf16": True}, 24, 7, True, 3.8),  # a card without bfloat16
        ({"recompute": True}, 80, 9, True, 3.8),
    ],
)
def test_pretraining_recomputes_where_it_must(
    flags, gigabytes, major, recomputes, about, card, monkeypatch
):
    args = pretrain.Args(**flags)
    card(gigabytes, major)
    assert pretrain.recomputes(args, CUDA) == recomputes
    asked = Spy(monkeypatch).watch(pretrain, "require_memory")
    monkeypatch.setattr(torch, "empty", mock.Mock())
    pretrain.allocate_frames(1, args, CUDA)
    assert asked[0].size == pytest.approx(about * 1e9, rel=0.03)


@pytest.mark.parametrize(("rows", "place"), [(1_000_000, "cuda"), (1_500_000, "cpu")])
def test_frames_that_do_not_fit_the_gpu_stay_on_the_host(rows, place, card, monkeypatch):
    """Of 14.4 GB, the activations and their headroom leave 9.4, and a million frames take 7.1."""
    card(gigabytes=16)
    monkeypatch.setattr(os, "sysconf", lambda _: 10**6)
    monkeypatch.setattr(torch, "empty", lambda *_, device, **__: device)
    assert pretrain.allocate_frames(rows, pretrain.Args(), CUDA).type == place


def test_on_a_cpu_frames_and_activations_must_fit_together(toy_world, monkeypatch):
    args = parse("pretrain", "--max-frames 300")  # 2.1 MB of frames and 3.2 MB of activations
    monkeypatch.setattr(os, "sysconf", lambda _: 2200)  # pages, and their size
    with pytest.raises(SystemExit, match="lower --max-frames or --batch-size"):
        pretrain.Dataset(args, torch.device("cpu"))


def test_recomputing_keeps_no_activations_and_changes_no_gradient(monkeypatch):
    monkeypatch.setattr(pretrain, "RECOMPUTED_VIEWS", 2)
    vit = pretrain.ViT(28)
    views = torch.rand(5, 3, 84, 84)
    direction = torch.randn(5, 192)
    kept, gradients = [], []
    for recompute in False, True:
        args = pretrain.Args(recompute=recompute)
        kept.append(kept_bytes(lambda args=args: pretrain.encode(vit, views, args)))
        y = pretrain.encode(vit, views, args)
        gradients += torch.autograd.grad(y, vit.pos_embed, direction)
    assert kept[1] <= views.nbytes < kept[0] / 10
    assert (gradients[1] - gradients[0]).norm() < 1e-5 * gradients[0].norm()


def test_dinos_recomputation_repeats_its_draws_without_the_generator(monkeypatch):
    student = pretrain.Agent(pretrain.Args("dino", patch_size=28), "cpu").method.student
    views = torch.rand(8, 3, 84, 84)
    direction = torch.randn(8, 192)
    gradients = []
    monkeypatch.setattr(torch, "get_rng_state", lambda: pytest.fail("a graph cannot read it"))
    monkeypatch.setattr(pretrain, "RECOMPUTED_VIEWS", 4)
    in_parts = lambda x: torch.cat([student(part) for part in x.split(4)])  # noqa: E731
    for forward in in_parts, lambda x: pretrain.encode(student, x, pretrain.Args(recompute=True)):
        torch.manual_seed(0)
        gradients += torch.autograd.grad(forward(views), student.pos_embed, direction)
    torch.testing.assert_close(*gradients)


def test_a_run_that_recomputes_is_the_same_run(toy_world, monkeypatch):
    monkeypatch.setattr(pretrain, "RECOMPUTED_VIEWS", 4)
    parts = mock.Mock(wraps=pretrain.checkpoint)
    monkeypatch.setattr(pretrain, "checkpoint", parts)
    flags = f"--ssl vicreg {SMALL_VIT} --max-frames 10 --epochs 1"
    plain = train("pretrain", f"{flags} --recompute False", "plain")
    assert not parts.called
    run = train("pretrain", flags)
    assert parts.call_count == 2 * 2
    travelled = (flatten(plain.agent) - plain.initial).norm()
    assert (flatten(run.agent) - flatten(plain.agent)).norm() < 1e-3 * travelled


# --- Rendering ---


@pytest.mark.parametrize(
    ("renderer", "warns"), [("llvmpipe (LLVM 15.0.6)", True), ("NVIDIA H100/PCIe/SSE2", False)]
)
def test_a_software_renderer_gets_a_warning(renderer, warns, capsys):
    sac.announce_renderer(renderer)
    said = capsys.readouterr()
    assert renderer in said.out
    assert ("software renderer" in said.err) == warns


@pytest.mark.parametrize(
    ("numbers", "visible", "chosen", "expected"),
    [
        ([None, None, 0, None], "3", None, "2"),  # a driver that numbers the visible GPUs
        ([1, 0, 3, 2, None], "3", None, "2"),  # and one that numbers them all
        ([None, 0], "GPU-8932f937", None, "1"),
        ([1, 0], "GPU-8932f937", None, "unknown"),
        ([None], "0", None, None),  # Mesa alone
        ([1, 0], "0", "0", "0"),  # the user's choice stands
    ],
)
def test_sac_renders_on_the_gpu_that_it_trains_on(numbers, visible, chosen, expected, card, capsys):
    def number(device, _):
        if numbers[device] is None:
            raise RuntimeError("EGL_BAD_ATTRIBUTE")
        return numbers[device]

    card()
    sac.render_on_the_training_gpu.cache_clear()
    egl = mock.Mock(eglQueryDevicesEXT=lambda: range(len(numbers)), eglQueryDeviceAttribEXT=number)
    environment = {"MUJOCO_GL": "egl", "CUDA_VISIBLE_DEVICES": visible}
    if chosen:
        environment["MUJOCO_EGL_DEVICE_ID"] = chosen
    with (
        mock.patch.dict(sys.modules, {"mujoco.egl": SimpleNamespace(egl_ext=egl)}),
        mock.patch.dict(os.environ, environment, clear=True),
        sac.rendering(),
        sac.rendering(),
    ):
        device = os.environ.get("MUJOCO_EGL_DEVICE_ID")
    assert device == (None if expected == "unknown" else expected)
    assert capsys.readouterr().err.count("MUJOCO_EGL_DEVICE_ID") == (expected == "unknown")
