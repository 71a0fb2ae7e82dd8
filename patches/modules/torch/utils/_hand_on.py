"""
Hand a thread's open blocks on to its backward passes, to the threads that it starts and
to the calls that it submits to an executor. See Note [State follows the work].
"""

from __future__ import annotations

import functools
import sys
import threading
from contextlib import ExitStack, suppress
from types import MethodType
from typing import Any, TYPE_CHECKING, TypeVar

import torch
from torch._work_local import (
    BACKWARD_KEY,
    inherited_blocks,
    running_backwards,
    task_blocks,
    this_thread,
)


if TYPE_CHECKING:
    from collections.abc import Callable

    from torch._work_local import Block


_T = TypeVar("_T")

_submitting = threading.local()
_can_unstash = hasattr(torch._C, "_remove_obj_from_tls")


def _open_blocks() -> list[Block]:
    return [*filter(None, (*task_blocks.get(), *this_thread.own, *inherited_blocks()))]


def _blocks_for_a_thread() -> list[Block]:
    return [b for b in _open_blocks() if all(var.follows_threads for var in [*b])]


def _run_in(
    blocks: list[Block], fn: Callable[..., _T], /, *args: Any, **kwargs: Any
) -> _T:
    prior = this_thread.inherited
    this_thread.inherited = blocks
    try:
        with ExitStack() as stack:
            for var in {var for block in blocks for var in [*block]}:
                stack.enter_context(var.handed_on())
            return fn(*args, **kwargs)
    finally:
        this_thread.inherited = prior


def _hand_on_to_threads(start: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(start)
    def start_in_blocks(self: threading.Thread) -> None:
        # An executor's worker has the blocks of each call, not of whoever started it.
        blocks = [] if vars(_submitting) else _blocks_for_a_thread()
        if blocks:
            run = self.run

            def run_in_blocks(thread: threading.Thread) -> None:
                vars(thread).pop("run", None)  # A reference cycle.
                _run_in(blocks, run)

            # A method, because other libraries' wrappers take it apart.
            self.run = MethodType(run_in_blocks, self)  # type: ignore[method-assign]
        start(self)

    return start_in_blocks


def _in_open_blocks(fn: Any, executor: object = None) -> Any:
    """A function for another thread to call."""
    blocks, origin = _blocks_for_a_thread(), threading.get_ident()
    # An InterpreterPoolExecutor comes here too, and has to pickle the function.
    if not (blocks and callable(fn)) or "Interpreter" in type(executor).__name__:
        return fn

    def call(*args: Any, **kwargs: Any) -> Any:
        if executor is None and threading.get_ident() == origin:
            return fn(*args, **kwargs)
        return _run_in(blocks, fn, *args, **kwargs)

    return call


def _hand_on_argument(
    method: Callable[..., None], name: str, index: int
) -> Callable[..., None]:
    @functools.wraps(method)
    def with_blocks(self: Any, *args: Any, **kwargs: Any) -> None:
        executor = self if name == "initializer" else None
        if name in kwargs:
            kwargs[name] = _in_open_blocks(kwargs[name], executor)
        elif index < len(args):
            fn = _in_open_blocks(args[index], executor)
            args = (*args[:index], fn, *args[index + 1 :])
        method(self, *args, **kwargs)

    return with_blocks


def _hand_on_to_executors(submit: Callable[..., _T]) -> Callable[..., _T]:
    @functools.wraps(submit)
    def submit_in_blocks(self: Any, fn: Any, /, *args: Any, **kwargs: Any) -> _T:
        fn = _in_open_blocks(fn, self)
        try:
            _submitting.now = True
            return submit(self, fn, *args, **kwargs)
        finally:
            vars(_submitting).clear()

    return submit_in_blocks


def _stash(blocks: list[Block]) -> None:
    references = sys.getrefcount(blocks)
    torch._C._stash_obj_in_tls(BACKWARD_KEY, blocks)
    if sys.getrefcount(blocks) == references:
        # Up to 2.11 the binding keeps a reference that it does not take.
        import ctypes

        ctypes.pythonapi.Py_IncRef(ctypes.py_object(blocks))


def backward_in_blocks(
    run_backward: Callable[..., _T], *args: Any, **kwargs: Any
) -> _T:
    """Let the threads that work on a backward pass see its caller's blocks."""
    # Up to 2.12 a stashed object stays, and makes its thread wait for the GIL as it
    # exits. AOTAutograd keeps backward on one thread, so that spares every compile.
    if not (_can_unstash or torch._C._is_multithreading_enabled()):
        return run_backward(*args, **kwargs)
    blocks, outer = _open_blocks(), []
    if torch._C._is_key_in_tls(BACKWARD_KEY):
        outer = torch._C._get_obj_in_tls(BACKWARD_KEY)
    running_backwards.append(None)
    try:
        # The engine copies at::ThreadLocalState to every thread that it uses.
        _stash(blocks)
        return run_backward(*args, **kwargs)
    finally:
        # Futures keep their copy of that beyond the backward pass.
        blocks.clear()
        if outer:
            _stash(outer)
        elif _can_unstash:
            torch._C._remove_obj_from_tls(BACKWARD_KEY)
        running_backwards.pop()


threading.Thread.start = _hand_on_to_threads(threading.Thread.start)  # type: ignore[method-assign]
# Once the main script has returned, Python refuses this import to everybody.
with suppress(RuntimeError):
    from concurrent.futures import Future, ThreadPoolExecutor

    _pool: Any = ThreadPoolExecutor
    _future: Any = Future
    _pool.submit = _hand_on_to_executors(_pool.submit)
    _pool.__init__ = _hand_on_argument(_pool.__init__, "initializer", 2)
    _future.add_done_callback = _hand_on_argument(_future.add_done_callback, "fn", 0)
