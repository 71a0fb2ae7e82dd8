"""
Note [Backward passes and autograd's threads]

A backward pass on a device runs on that device's one autograd thread, which needs two
things from the caller of backward().

Its scopes, see Note [Scoped state]. They cannot travel in at::ThreadLocalState: freeing a
Python object there takes the GIL after Thread.join() has returned, which aborts a process
that is exiting. Instead a hook on the pass's roots notes the id of its graph task.

That it never waits for the compile lock, as every backward on the device would wait along
with it. So a pass that will compile waits in its caller's thread, before the engine starts.
It must still run on autograd's thread: a CUDA graph's warm-up makes the cuBLAS handle that
the thread needs to record.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import _scoped_state
from torch._scoped_state import all_open_scopes, Scope, scope_additions
from torch.utils._compile_lock import (
    is_compile_lock_held,
    under_compile_lock,
    wait_for_running_compile,
)


_scoped_state.skip_this_module_in_dynamo()


class _Backward:
    """A call of the engine that carries scopes."""

    def __init__(self, outputs: Iterable[Any], scopes: list[Scope]) -> None:
        self.roots, self.scopes = _start_nodes(outputs), scopes
        self.graph_tasks: set[int] = set()


running_backwards: list[_Backward] = []

# Each of these is given the autograd node of every compiled forward.
forward_listeners: list[Callable[[Any], None]] = []

# The live autograd nodes whose forward ran before their backward graph was compiled.
_uncompiled: set[weakref.ref[Any]] = set()


def _start_nodes(tensors_or_edges: Iterable[Any]) -> list[Any]:
    """The node of each. A leaf tensor stands for its own AccumulateGrad."""
    with torch._C.DisableTorchFunction():
        return [
            (x.grad_fn or x) if torch.is_tensor(x) else x[0] for x in tensors_or_edges
        ]


def _id(node: Any) -> int:
    is_leaf = isinstance(node, torch._C._functions.AccumulateGrad)
    return id(node.variable if is_leaf else node)


def _scopes_of_current_backward() -> Sequence[Scope]:
    if not running_backwards or (task := torch._C._current_graph_task_id()) == -1:
        return ()
    backwards = running_backwards[::-1]
    for backward in backwards:
        if task in backward.graph_tasks:
            return backward.scopes
    # No other node of a pass runs before a root has.
    node = _id(torch._C._current_autograd_node())
    for backward in backwards:
        if node in map(_id, backward.roots):
            backward.graph_tasks.add(task)
            return backward.scopes
    return ()


_scoped_state.scope_sources.insert(0, _scopes_of_current_backward)


def _note_graph_task(gradients: object) -> None:
    _scopes_of_current_backward()


def _without_dynamo(fn: Callable[..., Any], *args: Any) -> Any:
    """Older releases refuse the frames of hooks' handles under "fail_on_recompile"."""
    prior = torch._C._dynamo.eval_frame.set_eval_frame(None)
    try:
        return fn(*args)
    finally:
        torch._C._dynamo.eval_frame.set_eval_frame(prior)


def _run_in_scopes(run: Callable[..., Any], outputs: Any, *args: Any, **kw: Any) -> Any:
    # Otherwise the pass stays on this thread, which already sees what it has to.
    is_nested = torch._C._current_graph_task_id() != -1
    needs_scopes = is_nested or torch._C._is_multithreading_enabled()
    if not (needs_scopes and (scopes := _scoped_state.scopes_to_propagate())):
        return run(outputs, *args, **kw)
    backward, hooks = _Backward(outputs, scopes), []
    try:
        running_backwards.append(backward)
        for root in backward.roots:
            if not torch.is_tensor(root):
                hooks.append(_without_dynamo(root.register_prehook, _note_graph_task))
        return run(outputs, *args, **kw)
    finally:
        running_backwards.remove(backward)
        for hook in hooks:
            _without_dynamo(hook.remove)


def _any_on_a_device(values: Any) -> bool:
    """A CPU's backward is on its caller's thread as it is."""
    with torch._C.DisableTorchFunction():
        return any(torch.is_tensor(x) and not x.is_cpu for x in values)


def note_uncompiled_backward(node: Any, inputs: Any) -> None:
    if _any_on_a_device(inputs):
        _uncompiled.add(weakref.ref(node, _uncompiled.discard))


def _reachable(nodes: Iterable[Any]) -> set[int]:
    found, pending = dict[int, Any](), [*nodes]
    while pending:
        if (node := pending.pop()) is not None and _id(node) not in found:
            found[_id(node)] = node  # Kept alive, or another could get its id.
            # The node of a custom function that nobody holds any more has no edges.
            with contextlib.suppress(RuntimeError):
                pending += [edge[0] for edge in getattr(node, "next_functions", ())]
    return {*found}


def _will_compile(outputs: Any, inputs: Any) -> bool:
    nodes = filter(None, (ref() for ref in list(_uncompiled)))
    if not (cold := [node for node in nodes if node._forward_cls.compiled_bw is None]):
        return False
    graph = _reachable(_start_nodes(outputs))
    cold = [node for node in cold if id(node) in graph]
    if not inputs:
        return bool(cold)
    # The engine runs only what leads to an input.
    targets = _start_nodes(inputs)
    below = _reachable(edge[0] for node in cold for edge in node.next_functions)
    return not below.isdisjoint(map(_id, targets))


def _run(run: Callable[..., Any], outputs: Any, *args: Any, **kwargs: Any) -> Any:
    if under_compile_lock():
        # The device's thread may be waiting for this very compile to end.
        if torch.cuda.is_initialized() or _any_on_a_device(outputs):
            with torch.autograd.set_multithreading_enabled(False):
                return _run_in_scopes(run, outputs, *args, **kwargs)
    elif (
        _uncompiled and is_compile_lock_held() and torch._C._is_multithreading_enabled()
    ):
        if _will_compile(outputs, args[3] if args[3:] else kwargs.get("inputs")):
            wait_for_running_compile()
    return _run_in_scopes(run, outputs, *args, **kwargs)


def backward_runner(run: Callable[..., Any]) -> Callable[..., Any]:
    """The engine's function, or what has to run it. A held compile lock is a scope."""
    return functools.partial(_run, run) if all_open_scopes or scope_additions else run
