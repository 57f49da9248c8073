"""benchmark/speed.py counts a real step's work. No time is asserted."""

import pytest
import speed
from short_runs import rainbow
from timing import measure as speed_measure


def test_it_counts_the_flops_of_one_step(monkeypatch):
    monkeypatch.setattr(rainbow.Run, "steps", rainbow.Run.steps)  # measure replaces it
    monkeypatch.setattr(speed_measure, "GPU", False)
    monkeypatch.setattr(speed_measure, "matmul_rate", lambda _: 1.0)
    case = speed.CASES["rainbow-der-buffer-10k"]
    found = speed_measure.measure(case, "eager", seconds=0, profile=False)

    conv1, conv2 = 2 * 16 * 16 * 32 * 75, 2 * 3 * 3 * 64 * 800
    forward = conv1 + conv2 + 2 * 2 * (2 * 576 * 256 + 256 * 51 * 10)
    backward = 2 * forward - conv1
    assert found["flops"] == pytest.approx((1 + 3 * 32) * forward + 32 * backward, rel=0.01)


def test_the_table_and_a_failed_mode(monkeypatch, capsys):
    def measured(case, mode, *_):
        if mode == "compiled":
            raise RuntimeError("no compiler")
        eager = {"seconds": 0.5, "memory": 2e9, "flops": 30e9, "rate": 300e9}
        return eager if mode == "eager" else {"seconds": 0.25}

    monkeypatch.setattr(speed, "GPU", True)
    monkeypatch.setattr(speed.torch.cuda, "get_device_name", lambda: "a card")
    monkeypatch.setattr(speed, "measure_apart", measured)
    with pytest.raises(SystemExit, match="1"):
        speed.main(["--cases", "probe"])
    out = capsys.readouterr().out
    assert "| probe | 500.00 | 250.00 | - | 2.00 | 30.00 | 300 | 100.00 | 2.50 |" in out
    assert "probe, compiled, failed: RuntimeError('no compiler')" in out
