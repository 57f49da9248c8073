"""Checks, without a GPU, that a script's update can be replayed as a CUDA graph.

python benchmark/check_graphs.py my_spr.py --ssl inverse

Other flags go to the script. It runs the script's own main twice, for a few small updates: on
torch's meta device, whose tensors have no values to read, and on the CPU, recording each operation.
"""

import dataclasses
import importlib.util
import io
import re
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import tyro
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

CPU = torch.device("cpu")
SMALL = {"batch_size": 4, "ssl_batch_size": 4, "learning_starts": 30, "max_frames": 60}
UPDATES = 6  # SAC has two kinds, which take turns
FORBIDDEN = {  # a pattern for an operation's name, and why a graph cannot hold it
    "lift_fresh": "makes a tensor from Python values",
    "svd|eig|lstsq|pinv|matrix_exp|linalg_check_errors|cholesky(?!_ex)": "makes the GPU wait",
    r"multinomial|normal\.(Tensor|float)_Tensor": "reads its input back, to check it",
}
LOOKS_FOR_ZEROS = r"aten\.(cum)?prod\."  # in its backward pass, on the host


class NotReplayable(Exception):
    pass


class Checked(Exception):
    """Ends a run that has made enough updates."""


class Trace(TorchDispatchMode):
    """Records all that a capture would freeze: operations, shapes, constants and outside storage.

    It stops at a forbidden operation, and at the first one that differs from an earlier trace's.
    """

    def __init__(self, earlier: "Trace | None", forbidden: dict[str, str]) -> None:
        super().__init__()
        self.earlier = earlier
        self.forbidden = forbidden
        self.calls: list[tuple[str, list]] = []
        self.inside: set[int] = set()  # the addresses of the tensors that this call made
        self.alive: list[Any] = []

    def describe(self, x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return None if isinstance(x, torch.ScriptObject) else x
        address = x.untyped_storage().data_ptr()
        return x.shape, x.dtype, x.storage_offset(), None if address in self.inside else address

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        for pattern, reason in self.forbidden.items():
            if re.search(pattern, str(func)):
                raise NotReplayable(f"{func} {reason}")
        if re.match(LOOKS_FOR_ZEROS, str(func)) and args[0].requires_grad:
            raise NotReplayable(f"the gradient of {func} makes the GPU wait")
        inputs = tree_leaves((args, kwargs))
        call = str(func), [self.describe(x) for x in inputs]
        place = len(self.calls)
        if self.earlier and self.earlier.calls[place : place + 1] != [call]:
            raise NotReplayable(f"at {func}, a branch, Python number, shape or tensor has changed")
        self.calls.append(call)

        outputs = func(*args, **(kwargs or {}))
        old, new = (
            {x.untyped_storage().data_ptr() for x in leaves if isinstance(x, torch.Tensor)}
            for leaves in (inputs, tree_leaves(outputs))
        )
        self.inside |= new - old
        # Holding the inputs keeps a rebound tensor's address from being used again.
        self.alive += [x.untyped_storage() for x in inputs if isinstance(x, torch.Tensor)]
        return outputs


class SameEachTime:
    """Wraps a function: from its second call on, every call must leave the same trace."""

    def __init__(self, function: Callable, forbidden: dict[str, str] = FORBIDDEN) -> None:
        self.function = function
        self.forbidden = forbidden
        self.warm = False
        self.first: Trace | None = None

    def __call__(self, *inputs: Any) -> Any:
        if not self.warm:  # the optimisers make their state
            self.warm = True
            return self.function(*inputs)
        with Trace(self.first, self.forbidden) as trace:
            outputs = self.function(*inputs)
        self.first = self.first or trace
        if len(trace.calls) != len(self.first.calls):
            raise NotReplayable("one update made fewer operations than another")
        if any(x.requires_grad for x in tree_leaves(outputs) if x is not None):
            raise NotReplayable("the update returns a tensor that is not detached")
        return outputs


class OneDevice(TorchDispatchMode):
    """The meta device itself accepts a copy from the CPU, and CPU indices and scalars."""

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        outputs = func(*args, **(kwargs or {}))
        leaves = tree_leaves((args, kwargs, outputs))
        if len({x.device for x in leaves if isinstance(x, torch.Tensor)}) > 1:
            raise RuntimeError(f"{func} crosses between the CPU and the GPU")
        return outputs


def with_values(function: Callable) -> Callable:
    """Turns a function's meta outputs into zeros, which the script's loop can read."""

    def on_meta(*inputs: Any) -> Any:
        with OneDevice():
            outputs = function(*inputs)
        return tree_map_only(torch.Tensor, partial(torch.zeros_like, device=CPU), outputs)

    return on_meta


@contextmanager
def on_meta_device(script: Any) -> Iterator[None]:
    """There, reading a value is an error, and so is mixing in a tensor that was left on the CPU."""
    with ExitStack() as patches:

        def patch(owner: Any, name: str, value: Any) -> None:
            patches.enter_context(mock.patch.object(owner, name, value, create=True))

        patch(script, "set_up", lambda _: torch.device("meta"))
        patch(script.Run, "save", lambda *_, **__: None)  # a checkpoint needs values
        patch(script, "adam", partial(torch.optim.Adam, capturable=True))  # fused has no meta form
        adam_module = sys.modules[torch.optim.Adam.__module__]
        patch(adam_module, "_get_capturable_supported_devices", lambda **_: ["meta"])
        if hasattr(script, "allocate_frames"):  # pretraining reads its frames, so they stay real
            allocate = script.allocate_frames
            patch(script, "allocate_frames", lambda rows, args, _: allocate(rows, args, CPU))
        yield


def run(script: Any, args: Any, wrap: Callable, updates: int) -> None:
    """Runs main with every graphed function wrapped, until it has made so many updates."""
    update = mock.create_autospec(script.Agent.update, side_effect=script.Agent.update)

    class Wrapped(script.Graphed):
        def __init__(self, function: Callable, device: torch.device, enabled: bool) -> None:
            super().__init__(wrap(function), device, enabled)

        def __call__(self, *values: Any) -> Any:
            outputs = super().__call__(*values)
            if update.call_count >= updates:
                raise Checked
            return outputs

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(script, "Graphed", Wrapped),
        mock.patch.object(script.Agent, "update", update),
        redirect_stdout(io.StringIO()),
        redirect_stderr(io.StringIO()),
        suppress(Checked),
    ):
        script.main(dataclasses.replace(args, run_dir=folder, cuda=False, compile=False))
        sys.exit(f"error: the run ended before its update number {updates}; make it longer")


def import_script(path: Path) -> Any:
    spec = importlib.util.spec_from_file_location("checked_script", path)
    if not (path.is_file() and spec and spec.loader):
        sys.exit(f"error: there is no script {path}")
    sys.path.insert(0, str(path.parent))  # as when the script is run
    script = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    return script


@dataclasses.dataclass
class Args:
    script: tyro.conf.Positional[Path]
    """one of the scripts, or your copy of one"""


def main(argv: list[str] | None = None) -> None:
    own, flags = tyro.cli(Args, args=argv, description=__doc__, return_unknown_args=True)
    path = own.script.expanduser().absolute()
    script = import_script(path)
    names = SMALL.keys() & script.Args.__dataclass_fields__.keys()
    small = [f"--{name.replace('_', '-')}={SMALL[name]}" for name in names]
    args = tyro.cli(script.Args, args=[*small, *flags])
    try:
        run(script, args, SameEachTime, UPDATES)
    except NotReplayable as error:
        fail(error, path)
    try:  # the update has just worked on the CPU, so an error here is the meta device's doing
        with on_meta_device(script):
            run(script, args, with_values, updates=1)
    except (RuntimeError, TypeError) as error:
        fail(error, path, "it reads a tensor's values, or mixes in a tensor on the CPU: ")
    print(f"{own.script} keeps to the rules for a CUDA graph, as far as a CPU can tell.")
    print(f"Only its first {UPDATES} updates were checked, so a change at a later step is unseen.")


def fail(error: Exception, path: Path, meaning: str = "") -> None:
    """Exits with the reason, and the last line of the script that led to it."""
    frames = traceback.extract_tb(error.__traceback__)
    *_, last = (frame for frame in frames if frame.filename == str(path))
    sys.exit(
        f"error: a CUDA graph cannot replay this update; {meaning}{str(error).splitlines()[0]}\n"
        f"  {path.name}, line {last.lineno}: {last.line}\n"
        "See docs/development.md#the-fast-path, or train with --no-cudagraphs."
    )


if __name__ == "__main__":
    main()
