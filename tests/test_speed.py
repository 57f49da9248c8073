"""benchmark/speed.py counts a real step's work. No time is asserted."""

import pytest
import speed
from short_runs import rainbow


def test_it_counts_the_flops_of_one_step(monkeypatch):
    monkeypatch.setattr(rainbow.Run, "steps", rainbow.Run.steps)  # measure replaces it
    monkeypatch.setattr(speed, "GPU", False)
    monkeypatch.setattr(speed, "matmul_rate", lambda _: 1.0)
    case = speed.CASES["rainbow-der-buffer-10k"]
    found = speed.measure(case, "eager", seconds=0, profile=False)

    conv1, conv2 = 2 * 16 * 16 * 32 * 75, 2 * 3 * 3 * 64 * 800
    forward = conv1 + conv2 + 2 * 2 * (2 * 576 * 256 + 256 * 51 * 10)
    backward = 2 * forward - conv1
    assert found["flops"] == pytest.approx((1 + 3 * 32) * forward + 32 * backward, rel=0.01)
