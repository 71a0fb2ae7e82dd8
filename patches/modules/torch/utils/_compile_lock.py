"""
Note [The compile lock]

Tracing and compiling change state that cannot be made thread-local: they patch
functions and classes, and fill caches. Whatever traces or compiles therefore holds
compile_lock, and threads take turns. Running compiled or eager code must never take
it. State that is also read outside the lock has to be per thread instead, see
Note [Thread-local compiler state].
"""

from __future__ import annotations

import functools
import threading
from typing import TYPE_CHECKING, TypeVar
from typing_extensions import ParamSpec

import torch
from torch.utils._thread_local import ThreadLocalVar


if TYPE_CHECKING:
    from collections.abc import Callable


_P = ParamSpec("_P")
_T = TypeVar("_T")


class _Level:
    """The lock for one depth of nesting."""

    def __init__(self, outer: _Level | None) -> None:
        self.lock = threading.RLock()
        self.owner: int | None = None
        self.outer = outer
        self.inner: _Level | None = None
        self.owners_prior_level = self


class CompileLock:
    """
    A re-entrant lock that its holder shares with the autograd threads that it waits
    for. Each nested acquire takes a lock of its own, so those threads get in while the
    holder is blocked, and still take turns among themselves.
    """

    def __init__(self) -> None:
        self._next_level = ThreadLocalVar(_Level(None))

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        level = prior = self._next_level.get()
        if not level.lock.acquire(blocking, timeout):
            return False
        level.owner = threading.get_ident()
        level.owners_prior_level = prior
        if level.inner is None:
            level.inner = _Level(level)
        self._next_level.set(level.inner)
        return True

    def release(self) -> None:
        level = self._next_level.get().outer
        if level is None or level.owner != threading.get_ident():
            raise RuntimeError("cannot release un-acquired lock")
        self._next_level.set(level.owners_prior_level)
        level.owner = None
        level.lock.release()

    def held(self) -> bool:
        """Whether the calling thread holds the lock, or works for its holder."""
        return self._next_level.get().outer is not None

    _is_owned = held  # RLock's name for it

    def __enter__(self) -> bool:
        return self.acquire()

    def __exit__(self, *exc_info: object) -> None:
        self.release()


compile_lock = CompileLock()


def with_compile_lock(fn: Callable[_P, _T]) -> Callable[_P, _T]:
    @functools.wraps(fn)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        with compile_lock:
            return fn(*args, **kwargs)

    return wrapper


def keep_holder_off_device_threads(run_backward: Callable[_P, _T]) -> Callable[_P, _T]:
    """
    Run the lock holder's backward passes on its own thread. A device has one autograd
    thread, and that may be waiting for the lock to compile another thread's backward.
    """

    @functools.wraps(run_backward)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        if not compile_lock.held():
            return run_backward(*args, **kwargs)
        with torch.autograd.set_multithreading_enabled(False):
            return run_backward(*args, **kwargs)

    return wrapper
