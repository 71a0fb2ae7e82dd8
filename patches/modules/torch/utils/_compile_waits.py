"""
Wait for the compile lock, and make the wait visible. See Note [The compile lock].

TORCH_LOGS=compile_waits logs each wait, torch._dynamo.utils.counters["compile_lock"]
counts them, and the profiler shows each as a range.
"""

from __future__ import annotations

import functools
import gc
import importlib
import sys
import threading
import time
import traceback
from typing import Any

import torch
from torch._scoped_state import Scope, visible_scopes


WARN_AFTER_SECONDS = 60.0
_POLL_SECONDS = 0.05

# The thread that has each lock. One that takes it by `with compile_lock` is not known.
holders: dict[Any, int | None] = {}
# The threads that are waiting for one, and the scopes of each.
waiters: dict[int, list[Scope]] = {}


def is_compiling_or_waiting(thread: int) -> bool:
    return thread in waiters or thread in [*holders.values()]


def _waits_for_our_import(thread: int | None) -> bool:
    """Whether a thread is blocked until the calling thread has finished an import."""
    # importlib keeps this table for its own deadlock detection, which cannot see
    # other locks. A row is a module lock, or from Python 3.12 a list of them.
    blocked_on = getattr(importlib._bootstrap, "_blocking_on", {})  # type: ignore[attr-defined]
    seen = set()
    while thread is not None and thread not in seen:
        seen.add(thread)
        row = blocked_on.get(thread)
        for lock in row[-1:] if isinstance(row, list) else [row]:
            thread = getattr(lock, "owner", None)
        if thread == threading.get_ident():
            return True
    return False


def _name(ident: int | None) -> str:
    names = (thread.name for thread in threading.enumerate() if thread.ident == ident)
    return next(names, f"thread {ident}" if ident else "another thread")


def current_frame(ident: int | None) -> Any:
    """What another thread is running, or None."""
    # Up to 3.11 the call can collect garbage while it holds a lock that other threads
    # wait for with the GIL held, which deadlocks as soon as a finalizer yields.
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return sys._current_frames().get(ident or 0)
    finally:
        if was_enabled:
            gc.enable()


def _stack(ident: int | None) -> str:
    frame = current_frame(ident)
    return "".join(traceback.format_stack(frame)) if frame else ""


def wait_for(lock: Any) -> bool:
    """
    Acquire a lock, and return True. Return False if its holder is waiting for an import
    that the calling thread is making, which would be a deadlock.
    """
    try:
        waiters[threading.get_ident()] = visible_scopes()
        return _wait_and_report(lock)
    finally:
        waiters.pop(threading.get_ident(), None)


@functools.cache
def _logger() -> Any:
    """Not at each wait: Ctrl-C inside getLogger can leave logging's lock held for good."""
    return torch._logging.getArtifactLogger("torch._dynamo", "compile_waits")


def _wait_and_report(lock: Any) -> bool:
    log = _logger()
    waiter, first = _name(threading.get_ident()), _name(holders.get(lock))
    # FX takes the lock without Dynamo, and an import here could wait for the holder's.
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", None)
    if counters is not None:
        counters["compile_lock"]["waits"] += 1
    start, warned = time.monotonic(), False
    with torch._C._profiler._RecordFunctionFast("compile_lock wait"):
        while not lock.acquire(timeout=_POLL_SECONDS):
            holder, seconds = holders.get(lock), time.monotonic() - start
            if _waits_for_our_import(holder):
                return False
            if seconds >= WARN_AFTER_SECONDS and not warned:
                warned = True
                log.warning(
                    "%s has waited %.0f s for the compile lock. If %s, "
                    "which has it, needs a lock that %s holds, they are "
                    "deadlocked: do not hold that lock around a first call. It is at:"
                    "\n%s",
                    *(waiter, seconds, _name(holder), waiter, _stack(holder)),
                )
    seconds = time.monotonic() - start
    log.debug("%s waited %.3f s for %s to trace or compile", waiter, seconds, first)
    return True
