"""Checks on a CPU what a CUDA graph needs, and stands in for streams and captures."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from short_runs import SCRIPTS, measure_gradients_every, spr, train
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

HOST_READS = ("_local_scalar_dense", "nonzero", "lift_fresh")


class Checked(Exception):
    """Ends a run once every graphed function has been checked."""


class Trace(TorchDispatchMode):
    """All that a capture would freeze: operations, shapes, constants and outside storage."""

    def __init__(self):
        super().__init__()
        self.calls, self.inside, self.alive = [], set(), []

    def describe(self, x):
        if not isinstance(x, torch.Tensor):
            return None if isinstance(x, torch.ScriptObject) else x
        address = x.untyped_storage().data_ptr()
        return x.shape, x.dtype, x.storage_offset(), None if address in self.inside else address

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        inputs = tree_leaves((args, kwargs))
        self.calls.append((str(func), [self.describe(x) for x in inputs]))
        outputs = func(*args, **(kwargs or {}))
        old, new = (
            {x.untyped_storage().data_ptr() for x in leaves if isinstance(x, torch.Tensor)}
            for leaves in (inputs, tree_leaves(outputs))
        )
        self.inside |= new - old
        # Holding the inputs keeps a rebound tensor's address from being used again.
        self.alive += [x.untyped_storage() for x in inputs if isinstance(x, torch.Tensor)]
        return outputs


def with_contract(function):
    """Wraps a function: from its second call on, every call must leave the same trace."""
    traces = []

    def checked(*inputs):
        checked.calls += 1
        if checked.calls == 1:  # optimisers make their state
            return function(*inputs)
        with Trace() as trace:
            outputs = function(*inputs)
        traces.append(trace)
        for name, _ in trace.calls:
            assert not any(word in name for word in HOST_READS), name
        for now, before in zip(trace.calls, traces[0].calls, strict=True):
            assert now == before
        assert not any(x.requires_grad for x in tree_leaves(outputs) if x is not None)
        del traces[1:]
        return outputs

    checked.calls = 0
    return checked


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
