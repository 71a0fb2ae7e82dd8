"""
Note [Sharing the default generators]

fork_rng and a checkpoint's recomputation save the state of the default generators and put
it back later. That also rewinds what other threads have drawn meanwhile, so they get the
same numbers again, and their draws take numbers that the rewinding code was counting on.

The rewinding cannot move to a clone: CUDA's dropout and attention take no generator, and
extensions such as flash-attn read the default one. So it stays on the real generator, and
the other threads step aside. From the first fork or checkpoint on, each random operator,
and each function that gets, sets or seeds a state, passes that generator's *gate*.

A *fork* has a state of its own. The gate lets one call through at a time, and first loads
the state of the caller's innermost fork, or the program's if it is in none. With a single
thread the right state is always loaded already, and the gate only counts.

Forks and checkpoints are *regions*: a region is a scope, so it also covers the work that
is started inside it, see Note [Scoped state]. Checkpoints are in
torch/utils/_checkpoint_draws.py.
"""

from __future__ import annotations

import ctypes
import functools
import os
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._locks import native_process_lock, process_lock
from torch._scoped_state import open_scope, Scope, ScopedVar, skip_this_module_in_dynamo


skip_this_module_in_dynamo()

# What a call does at a gate, unless it draws. A draw gives its operator instead.
READ, WRITE = "read", "write"

# A draw's gate, its operator, and the shape of its first tensor.
Draw = tuple["Gate", object, object]

# On CUDA these draw from the default generator, and take no other.
_WITHOUT_GENERATOR = re.compile(
    r"native_dropout|_(cudnn|efficient|flash)_attention_forward"
    r"|_scaled_dot_product_cudnn_attention"
)

gates: dict[int, Gate] = {}  # By CUDA device index, and -1 for the CPU.
installed: list[Any] = []  # Empty until operators pass the gates.

# The regions that the calling code is inside, the innermost first.
current_regions = ScopedVar[tuple["Region", ...]](())
# The checkpoints, of all threads, that want to hear of draws made outside of them.
watchers: list[Any] = []


class Region:
    """A context manager that knows whether other code has used a gate since it was made."""

    # Whether the draws inside are no business of the checkpoints around it.
    hides_draws = False

    def __init__(self) -> None:
        self.outer = current_regions.get()
        self.states: dict[Gate, Any] = {}  # A fork's, for when they are not loaded.
        self.seeded: set[Gate] = set()  # Those of a fork that its code has seeded.
        self.passes = {gate: gate.passes for gate in [*gates.values()]}

    def __enter__(self) -> Any:
        self._scope: Scope = {current_regions: (self, *self.outer)}
        self._close = open_scope(self._scope)
        return self

    def __exit__(self, *exc_info: object) -> None:
        # dict.clear() is one C call, so Ctrl-C cannot leave the region active.
        self._scope.clear()
        self._close()

    def is_disturbed(self, gate: Gate) -> bool:
        """Whether the gate has counted a pass that was not made inside this region."""
        return self.passes.get(gate, 0) != gate.passes

    def before_draw(self, draw: Draw) -> None:
        """Called for a draw inside the region, while its state is loaded."""


_program = Region()


class Gate:
    def __init__(self, index: int) -> None:
        self.is_cuda = index >= 0
        cuda = torch.cuda.default_generators
        self.generator: Any = cuda[index] if self.is_cuda else torch.default_generator
        self.lock = native_process_lock((__name__, index))
        self.loaded = _program  # Whose state the generator has.
        self.passes = 0
        # Where the last pass left a CUDA generator. An extension moves it unannounced.
        self.offset: int | None = None

    def is_capturing(self) -> bool:
        """During the capture of a CUDA graph, draws are recorded and not made."""
        return self.is_cuda and torch._C._cuda_isCurrentStreamCapturing()

    def owner(self, regions: tuple[Region, ...]) -> Region:
        for region in regions:
            if self in region.states:
                return region
        return _program

    def run(self, op: Any, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call fn, which must not wait for another thread, with the caller's state."""
        if self.lock._is_owned():  # One operator calls another.
            return fn(*args, **kwargs)
        if not current_regions.open_scopes and op is not READ:
            with self.lock:
                if not current_regions.open_scopes and self.loaded is _program:
                    self.passes, self.offset = self.passes + 1, None
                    return fn(*args, **kwargs)
        if self.is_capturing():
            return fn(*args, **kwargs)
        regions, draw, helped = current_regions.get(), None, None
        if op is not READ and op is not WRITE:
            draw = self, op, _shape(args)
            for watcher in watchers[::-1]:
                if watcher.is_helped_by(draw, regions):
                    regions, helped = (watcher, *watcher.outer), watcher
                    break
        with self.lock:
            try:
                self._admit(op, regions)
                if draw:
                    self._announce(draw, regions, helped)
                return fn(*args, **kwargs)
            finally:
                if self.is_cuda:
                    self.offset = self.generator.get_offset()

    def _admit(self, op: object, regions: tuple[Region, ...]) -> None:
        self.look_for_bypass()
        owner = self.owner(regions)
        if op is not READ or owner is not self.loaded:
            self.passes += 1
            for region in regions:
                region.passes[self] = region.passes.get(self, 0) + 1
        if owner is not self.loaded:
            self.loaded.states[self] = self.generator.get_state()
            self.generator.set_state(owner.states[self])
            self.loaded = owner

    def _announce(self, draw: Draw, regions: tuple[Region, ...], helped: Any) -> None:
        if helped:
            helped.before_helpers_draw(draw)
        else:
            counting = []
            for region in regions:
                if self in region.seeded:  # It gives the same numbers again by itself.
                    break
                counting.append(region)
                if region.hides_draws:
                    break
            # From the outside in, as a recomputation may move the generator.
            for region in reversed(counting):
                region.before_draw(draw)
        for watcher in watchers[:]:
            if helped or watcher not in regions:
                watcher.before_outside_draw(draw, () if helped else regions)

    def look_for_bypass(self) -> None:
        """Tell the checkpoints if the generator has moved since the last pass."""
        if (start := self.offset) is not None and watchers:
            if (end := self.generator.get_offset()) != start:
                for watcher in watchers[:]:
                    watcher.note_bypass(self, start, end)


def _shape(args: tuple[Any, ...]) -> object:
    for arg in args:
        if isinstance(arg, torch.Tensor):
            with torch._C.DisableTorchFunction():
                return None if arg.is_nested else arg.shape
    return None


def gate_of(index: int | None) -> Gate:
    index = -1 if index is None else index
    return gates.get(index) or gates.setdefault(index, Gate(index))


class GatedGenerator:
    """A default generator, for the functions that get, set and seed it."""

    def __init__(self, default: Any) -> None:
        self._gate = gate_of(default.device.index)

    def __getattr__(self, name: str) -> Any:
        gate, is_read = self._gate, name in ("get_state", "clone_state", "initial_seed")

        def call(*args: Any) -> Any:
            if not is_read and gate.loaded is _program:
                for watcher in watchers[:]:
                    watcher.before_outside_write(gate, is_seed=name == "manual_seed")
            elif name == "manual_seed":
                gate.loaded.seeded.add(gate)
            return getattr(gate.generator, name)(*args)

        return functools.partial(gate.run, READ if is_read else WRITE, call)


def gated(default: Any) -> Any:
    return GatedGenerator(default) if installed else default


class Fork(Region):
    """Around code that restores these generators. No other thread sees them change."""

    def __init__(
        self, indices: Iterable[int | None], hides_draws: bool = False
    ) -> None:
        self._gates, self.hides_draws = {*map(gate_of, indices)}, hides_draws
        if self._gates:
            install()
        super().__init__()

    def __enter__(self) -> Any:
        super().__enter__()
        try:
            for gate in self._gates:
                if not gate.is_capturing():
                    gate.run(WRITE, self._split, gate)
        except BaseException:
            self.__exit__()
            raise
        return self

    def _split(self, gate: Gate) -> None:
        gate.loaded.states[gate] = self.states[gate] = gate.generator.get_state()
        gate.loaded = self

    def cover_this_thread(self) -> None:
        """A Python generator can leave a fork in another thread than it entered it in."""
        if self not in current_regions.get():
            super().__exit__()
            super().__enter__()

    def __exit__(self, *exc_info: object) -> None:
        try:
            for gate in [*self.states]:
                with gate.lock:
                    self._join(gate)
        finally:
            super().__exit__()

    def _join(self, gate: Gate) -> None:
        del self.states[gate]
        if gate.loaded is self:
            gate.loaded = gate.owner(self.outer)
            if self.is_disturbed(gate):  # Otherwise the code inside has restored it.
                gate.generator.set_state(gate.loaded.states[gate])
                gate.offset = None


def _may_draw_for_anybody(caller: object) -> bool:
    """
    Nothing tells whom an extension's own thread works for, nor one of torch.jit.fork's,
    which runs Python only for a dispatch mode. They get the state that is loaded.
    """
    if caller is None or not current_regions.open_scopes:
        return caller is None
    return bool(torch._C._get_thread_name() == "PTThreadPool")


def _cuda_index(args: Iterable[Any]) -> int:
    with torch._C.DisableTorchFunction():
        return max([x.get_device() for x in args if isinstance(x, torch.Tensor)])


def _kernel(op: Any) -> Callable[..., Any]:
    key = torch._C.DispatchKey
    names = [argument.name for argument in op._schema.arguments]
    switch = "dropout_p" if "dropout_p" in names else "generator"
    position = names.index(switch) if switch in names else len(names)
    call, routes = op._handle.redispatch_boxed, {}

    def route(keys: Any) -> tuple[Any, bool, bool]:
        # Under the Python dispatcher, as in a compile, higher keys are still there.
        below = keys & torch._C._dispatch_keyset_full_after(key.BackendSelect)
        backend = below.remove(key.PythonDispatcher).highestPriorityTypeId()
        on_cpu = backend == key.CPU and "generator" in names
        return keys.remove(key.BackendSelect), on_cpu, backend == key.CUDA

    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (bits := keys.raw_repr()) not in routes:
            routes[bits] = route(keys)
        rest, on_cpu, on_cuda = routes[bits]
        given: Any = args[position] if position < len(args) else kwargs.get(switch)
        draws = (on_cpu or on_cuda) and (given or switch == "generator")
        if draws and not _may_draw_for_anybody(sys._getframe().f_back):
            gate = gate_of(_cuda_index((*args, *kwargs.values())) if on_cuda else -1)
            # Not `is`: the dispatcher wraps a generator anew.
            if not hasattr(given, "_cdata") or given._cdata == gate.generator._cdata:
                return gate.run(op, call, rest, *args, **kwargs)
        return call(rest, *args, **kwargs)

    return kernel


def install() -> None:
    """
    Make operators pass the gates. BackendSelect is in every thread's dispatch keys, so no
    guard changes, and it is below autograd and all modes. Filling that empty slot is safe
    while other threads dispatch. Emptying it is not, so the kernels stay even at exit.
    """
    if installed:
        return
    with process_lock(__name__):
        if installed:
            return
        library = torch._C._dispatch_library("IMPL", "aten", "BackendSelect")
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))
        has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
        for full_name in torch._C._dispatch_get_all_op_names():
            name, _, overload = full_name.removeprefix("aten::").partition(".")
            if "::" in name or has_kernel(full_name, "BackendSelect"):
                continue
            if has_kernel(full_name, "CPU") or has_kernel(full_name, "CUDA"):
                schema = torch._C._get_schema(f"aten::{name}", overload)
                if "Generator" in str(schema) or _WITHOUT_GENERATOR.fullmatch(name):
                    op = getattr(getattr(torch.ops.aten, name), overload or "default")
                    key = torch._C.DispatchKey.BackendSelect
                    library.impl(full_name, key, _kernel(op), True)
        installed.append(library)


def _forget_after_fork() -> None:
    """A child process has neither the other threads' checkpoints nor CUDA."""
    watchers.clear()
    for index in {*gates} - {-1}:
        del gates[index]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_after_fork)
