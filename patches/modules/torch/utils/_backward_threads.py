"""
Keep a backward pass that may wait for the compile lock on its caller's thread. A device
has one autograd thread, and every backward on that device would wait along with it.
See Note [The compile lock].
"""

from __future__ import annotations

import functools
import weakref
from typing import Any, TYPE_CHECKING, TypeVar

import torch
from torch._work_local import task_blocks, this_thread
from torch.utils._compile_lock import in_compile_turn
from torch.utils._hand_on import backward_in_blocks


if TYPE_CHECKING:
    from collections.abc import Callable


_T = TypeVar("_T")

# The live autograd nodes whose forward ran before their backward graph was compiled.
_uncompiled: set[weakref.ref[Any]] = set()


def _any_on_a_device(values: Any) -> bool:
    """A CPU's backward is on its caller's thread as it is."""
    with torch._C.DisableTorchFunction():
        return any(torch.is_tensor(x) and not x.is_cpu for x in values)


def note_uncompiled_backward(node: Any, inputs: Any) -> None:
    if _any_on_a_device(inputs):
        _uncompiled.add(weakref.ref(node, _uncompiled.discard))


def _may_compile(outputs: Any) -> bool:
    nodes = filter(None, (ref() for ref in list(_uncompiled)))
    wanted = {node for node in nodes if node._forward_cls.compiled_bw is None}
    if not wanted:
        return False
    with torch._C.DisableTorchFunction():
        pending = [x.grad_fn if torch.is_tensor(x) else x.node for x in outputs]
    seen = {None}
    while pending:
        if (node := pending.pop()) in wanted:
            return True
        if node not in seen:
            seen.add(node)
            # The node of a custom function that nobody holds any more cannot tell.
            try:
                pending += [edge[0] for edge in node.next_functions]
            except RuntimeError:
                return True
    return False


def _on_callers_thread(
    run_backward: Callable[..., _T], *args: Any, **kwargs: Any
) -> _T:
    with torch.autograd.set_multithreading_enabled(False):
        return run_backward(*args, **kwargs)


def backward_runner(run_backward: Callable[..., _T], outputs: Any) -> Callable[..., _T]:
    """The engine's function, or what has to run it for these outputs."""
    if this_thread.own or this_thread.inherited or task_blocks.get():
        run_backward = functools.partial(backward_in_blocks, run_backward)
        # A holder has a block. The device's thread may be waiting for its turn to end.
        if in_compile_turn() and _any_on_a_device(outputs):
            return functools.partial(_on_callers_thread, run_backward)
    if _uncompiled and _may_compile(outputs):
        return functools.partial(_on_callers_thread, run_backward)
    return run_backward
