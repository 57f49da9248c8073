"""The real commands, each script copied alone into an empty folder, on the real environments."""

import signal
import time
from pathlib import Path

import pytest
import torch
from PIL import Image
from processes import run, start
from short_runs import SHORT, curve, results

pytestmark = pytest.mark.slow


def test_play_pretrain_probe_and_fine_tune():
    rl = "--env-id ms_pacman --total-timesteps 60 --learning-starts 57"
    rl += " --batch-size 2 --eval-episodes 1 --eval-max-frames 200"
    run("rainbow_vit_atari", f"{rl} --encoder der --save-replay data --collect-steps 80")
    run(
        "tov_vicreg_pretrain",
        "--data data --patch-size 28 --max-frames 20 --batch-size 8 --epochs 1 --run-dir tov",
    )
    out = run(
        "linear_probe", "--pretrained tov/encoder.pt --train-size 40 --test-size 20 --batch-size 8"
    )
    assert "majority class" in out
    run("rainbow_vit_atari", f"{rl} --pretrained tov/encoder.pt --freeze-encoder --run-dir tuned")

    names = sorted(results(folder)["exp_name"] for folder in [*Path("runs").iterdir(), "tuned"])
    assert names == [
        "probe-vit28-tov-vicreg-standardized",
        "rainbow-der",
        "rainbow-vit28-tov-vicreg-frozen",
    ]
    tuned = torch.load("tuned/model.pt", weights_only=True)["weights"]
    for key, value in torch.load("tov/encoder.pt", weights_only=True)["weights"].items():
        assert torch.equal(tuned[f"encoder.{key}"], value)


def test_spr_survives_ctrl_c_and_a_kill():
    flags = f"{SHORT['spr']} --ssl barlow --env-id MsPacman --eval-episodes 1"
    flags += " --total-timesteps 200 --learning-starts 150 --eval-max-frames 800"
    assert "device cpu" in run("spr_ssl_atari", f"{flags} --run-dir whole")

    flags, checkpoint = (
        f"{flags} --run-dir 'my run' --checkpoint-every 10",
        Path("my run/checkpoint.pt"),
    )
    for number, step in (signal.SIGKILL, 160), (signal.SIGINT, 180):
        process = start("spr_ssl_atari", flags)
        while not checkpoint.exists() or torch.load(checkpoint)["step"] < step:
            assert process.poll() is None, process.communicate()
            time.sleep(0.05)
        process.send_signal(number)
        _, err = process.communicate()
    assert process.returncode == 130 and "Traceback" not in err
    assert err.endswith("--run-dir my run\n")
    run("spr_ssl_atari", flags)

    weights = [torch.load(f"{folder}/model.pt")["weights"] for folder in ("whole", "my run")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert results("my run")["returns"] == results("whole")["returns"]
    assert curve("losses/ssl", "my run") == curve("losses/ssl", "whole")


@pytest.mark.parametrize("flags", ["--agent bbf --ssl barlow", "--agent sr-spr --replay-ratio 1"])
def test_bbf_and_sr_spr(flags):
    flags += " --env-id Breakout --eval-episodes 1 --eval-max-frames 200 --run-dir run"
    run("extras/bbf_ssl_atari", f"{SHORT['bbf']} {flags}")
    assert results()["exp_name"] in ("bbf-barlow", "sr-spr-byol-rr1")
    assert curve("losses/ssl")[-1][1] > 0


@pytest.mark.gl
def test_sac_renders_with_nothing_set_and_does_not_segfault():
    flags = "--env-id cartpole-swingup --action-repeat 50 --total-timesteps 1000 --eval-every 1000"
    flags += " --eval-episodes 1 --capture-video --run-dir run"
    out = run("sac_spr_dmc", f"{SHORT['sac']} {flags}")
    protocol = results()["protocol"]
    assert protocol["gl_backend"] in ("egl", "osmesa")
    assert f"Rendering with {protocol['gl_renderer']}" in out and "unknown" not in out
    assert 0 < results()["returns"][0] < 1000
    assert curve("charts/episodic_length") == [(1000, 1000)]
    with Image.open("run/video.gif") as video:
        assert video.size == (240, 240) and video.n_frames > 10
