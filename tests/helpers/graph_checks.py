"""Checks on a CPU what a CUDA graph needs, and stands in for streams and captures."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from check_graphs import FORBIDDEN, Checked, SameEachTime
from short_runs import SCRIPTS, measure_gradients_every, spr, train

# Our own scripts are held to more than check_graphs.py asks: no read of a value even on the CPU.
HOST_READS = dict.fromkeys(["_local_scalar_dense", "nonzero"], "reads back to the host")


def with_contract(function):
    return SameEachTime(function, FORBIDDEN | HOST_READS)


def run_until_checked(monkeypatch, name, flags, wrap, calls):
    """Runs main with each graphed function wrapped, until all have had `calls` calls."""
    script, made = SCRIPTS[name], []

    class Watched(script.Graphed):
        def __init__(self, function, device, enabled):
            super().__init__(wrap(function), device, enabled)
            made.append(self)

        def __call__(self, *values):
            outputs = super().__call__(*values)
            if all(graphed.calls >= calls for graphed in made):
                raise Checked
            return outputs

    monkeypatch.setattr(script, "Graphed", Watched)
    measure_gradients_every(1, name, monkeypatch)
    with pytest.raises(Checked):
        train(name, flags)


class FakeStream:
    def __init__(self, name, log):
        self.name = name
        self.log = log

    def wait_stream(self, other):
        self.log.append(f"{self.name} waits for {other.name}")


class FakeGPU:
    """torch.cuda's streams and graphs as recorders. Like a capture, its own executes nothing."""

    def __init__(self, monkeypatch):
        self.log = []
        self.captured = []
        self.capturing = False
        self.current = FakeStream("main", self.log)
        self.side = FakeStream("side", self.log)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda: self.current)
        monkeypatch.setattr(torch.cuda, "stream", self.on)
        monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: self)
        monkeypatch.setattr(torch.cuda, "graph", self.capture)

    def on(self, stream):
        return mock.patch.object(self, "current", stream)

    @contextmanager
    def capture(self, graph, stream=None):
        self.log.append(f"capture on {stream.name if stream else 'a stream of its own'}")
        self.captured = []
        with mock.patch.object(self, "capturing", True):
            yield

    def launch(self, kernel):
        self.captured.append(kernel) if self.capturing else kernel()

    def replay(self):
        for kernel in self.captured:
            kernel()

    def graphed(self, function):
        graphed = spr.Graphed(function, torch.device("cpu"), enabled=True)
        graphed.stream = self.side
        return graphed
