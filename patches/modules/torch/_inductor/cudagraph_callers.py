"""
On whose behalf a CUDA graph runs, and in which generation.
See Note [A pool of CUDA graph trees].

A *caller* is a thread. A compiled backward counts as a call by whoever ran its forward.
Anything else that autograd's threads call, such as a hook, counts as a call by whoever
called backward(): those threads serve every caller on their device.

A new generation may overwrite the results of the last one, so each caller has its own.
"""

from __future__ import annotations

import ctypes
import functools
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.mutation_guard import latest_call
from torch._locks import process_lock
from torch._scoped_state import AutogradScopedVar, scope_additions
from torch.cuda._capture_locks import call_between_captures
from torch.utils._backward_threads import forward_listeners


class Caller:
    def __init__(self) -> None:
        self.is_main = threading.get_ident() == threading.main_thread().ident
        self.has_ended = False
        self.slots: dict[int, Any] = {}  # The one that it used last, by device.
        # Unlike the threading.local itself, its dict reads the same from any thread.
        self.latest_call = vars(latest_call)
        # MarkStepBox's counter as of this caller's latest mark_step_begin(), or 0.
        self.marked_step = 0
        # The same for the latest mark by anybody, as of this caller's latest compiled call.
        self.followed_step = self._followed_in = 0

    def follow_marks(self, step: int) -> None:
        """Others' marks count for a caller that makes none, but never within a call."""
        if (call := self.latest_call.get("generation", 0)) != self._followed_in:
            self._followed_in, self.followed_step = call, step


class _Lifetime:
    """Held by nothing but a threading.local, so that it dies with its thread."""

    def __init__(self, caller: Caller) -> None:
        self.caller, self.thread = caller, threading.get_ident()

    def __del__(self) -> None:
        self.caller.has_ended = True
        for slot in [*self.caller.slots.values()]:
            slot.pool.next_trim = 0
            # A forked child and an exiting interpreter end threads too, and must not free.
            if not self.caller.is_main and threading.get_ident() == self.thread:
                if sys.version_info < (3, 12, 4):
                    # Freeing retakes the GIL, and on a native thread that would delete
                    # its dying state twice (python/cpython#119585). This pins the state.
                    ctypes.pythonapi.PyGILState_Ensure()
                close = slot.pool.close_unless_reusable
                call_between_captures(functools.partial(close, slot, self.caller))


class _Local(threading.local):
    def __init__(self) -> None:
        self.caller = Caller()  # While a graph runs here, that graph's caller.
        self.lifetime = _Lifetime(self.caller)


local = _Local()
_caller_of_backward: AutogradScopedVar[Caller | None] = AutogradScopedVar(None)
_markers: weakref.WeakSet[Caller] = weakref.WeakSet()  # All who have marked a step.


def current_caller() -> Caller:
    if torch._C._current_graph_task_id() == -1:
        return local.caller
    of_forward = getattr(torch._C._current_autograd_node(), "_cudagraph_caller", None)
    return of_forward or _caller_of_backward.inherited() or local.caller


def mark_step(step: int) -> None:
    if not (caller := current_caller()).marked_step:
        with process_lock(__name__):
            _markers.add(caller)
    caller.marked_step = step


def forget_marks() -> None:
    with process_lock(__name__):
        for caller in _markers:
            caller.marked_step = 0


def call_for(
    caller: Caller, fn: Callable[[Any], Any], inputs: Any, is_backward: bool
) -> Any:
    """For autograd's threads."""
    if not is_backward:  # A hook's compiled call begins a generation of its caller's.
        caller.latest_call.update(vars(latest_call))
    own, local.caller = local.caller, caller
    try:
        return fn(inputs)
    finally:
        local.caller = own


def _note_forward(node: Any) -> None:
    node._cudagraph_caller = current_caller()


forward_listeners.append(_note_forward)
scope_additions.append(
    lambda scopes: [{_caller_of_backward: current_caller()}, *scopes]
)
