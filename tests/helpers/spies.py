"""Records the calls that a script's real main makes, and the step of its loop that makes each."""

import functools
import inspect
from types import SimpleNamespace

import numpy as np
import torch
from short_runs import SCRIPTS, pretrain, train
from torch import nn


def snapshot(value):
    """Copies tensors and arrays, because Graphed reuses its inputs for the next call."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if isinstance(value, np.ndarray):
        return value.copy()
    return value


class Spy:
    def __init__(self, monkeypatch):
        self.monkeypatch = monkeypatch
        self.calls = []  # to everything watched, in order
        self.step = None  # counts from 0, and is None outside the training loop

    def watch(self, owner, name, stub=None, note=None):
        """Returns a list that gains a record of each call to a function or method.

        A record holds the arguments under their names, the `step` and the `result`. `note` is
        shown the record before the call, and what it returns is kept as `note`. A `stub` is shown
        the record too, and takes the function's place.
        """
        function = getattr(owner, name)
        signature = inspect.signature(function)
        calls = []

        @functools.wraps(function)
        def watched(*args, **kwargs):
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            arguments = {key: snapshot(value) for key, value in bound.arguments.items()}
            call = SimpleNamespace(function=name, step=self.step, **arguments)
            calls.append(call)
            self.calls.append(call)
            if note:
                with torch.no_grad():
                    call.note = snapshot(note(call))
            result = stub(call) if stub else function(*args, **kwargs)
            call.result = snapshot(result)
            return result

        self.monkeypatch.setattr(owner, name, watched)
        return calls

    def skip_updates(self, script):
        """Watches an Agent.update that does nothing, for tests of its inputs alone."""
        return self.watch(script.Agent, "update", stub=lambda call: {})

    def skip_gradients(self, script):
        """SPR and BBF compute their loss once more to measure it, which would count as a call."""
        if hasattr(script, "measure_gradients"):
            self.monkeypatch.setattr(script, "measure_gradients", lambda *_: {})

    def train(self, name, flags="", **options):
        """short_runs.train, keeping count of the steps."""
        self.skip_gradients(SCRIPTS[name])
        run_class = SCRIPTS[name].Run
        steps = run_class.steps

        def counted(*args, **kwargs):
            for step in steps(*args, **kwargs):
                self.step = step
                yield step
            self.step = None

        with self.monkeypatch.context() as patch:
            patch.setattr(run_class, "steps", counted)
            return train(name, flags, **options)

    def order_at(self, step):
        return [call.function for call in self.calls if call.step == step]


def in_loop(calls):
    return [call for call in calls if call.step is not None]


def outside_loop(calls):
    return [call for call in calls if call.step is None]


def all_differ(values):
    """Whether there are several tensors, arrays or lists, and no two are equal."""
    distinct = {np.asarray(value).tobytes() for value in values}
    return len(distinct) == len(values) > 1


def watch_batch_norm(spy, script):
    """Gives a script a small encoder with batch norm; each note says if it used the batch's own."""

    def make_encoder(*args, **kwargs):
        layers = nn.Conv2d(3, 4, kernel_size=21, stride=21), nn.BatchNorm2d(4), nn.Flatten()
        return nn.Sequential(*layers), 4 * 4 * 4

    spy.monkeypatch.setattr(script, "make_encoder", make_encoder)
    return spy.watch(nn.BatchNorm2d, "forward", note=lambda call: call.self.training)


def shrink_pretraining(monkeypatch):
    """Narrow heads, and a ViT of one block."""
    mlp = pretrain.mlp
    make_encoder = pretrain.make_encoder

    def narrow_mlp(inputs, *widths, bias):
        return mlp(inputs, *(min(width, 256) for width in widths), bias=bias)

    def shallow_encoder(*args, **kwargs):
        encoder, features = make_encoder(*args, **kwargs)
        if isinstance(encoder, pretrain.ViT):
            del encoder.blocks[1:]
        return encoder, features

    narrow_head = functools.partial(pretrain.DINOHead, hidden=64, narrow=16)
    monkeypatch.setattr(pretrain, "mlp", narrow_mlp)
    monkeypatch.setattr(pretrain, "make_encoder", shallow_encoder)
    monkeypatch.setattr(pretrain, "DINOHead", narrow_head)


def transitions(calls, stack):
    """Each step's observation, action, reward and done, rebuilt from the calls to the game."""
    rebuilt = {}
    for call in calls:
        if call.function == "reset":
            frame, info = call.result
            life = [frame]
            lives = info["lives"]
        elif call.function == "step" and call.step is not None:
            frame, reward, terminated, _, info = call.result
            done = terminated or info["lives"] < lives
            padded = [np.zeros_like(frame)] * stack + life
            rebuilt[call.step] = (np.stack(padded[-stack:]), call.action, reward, done)
            life = [frame] if done else [*life, frame]
            lives = info["lives"]
    return rebuilt
