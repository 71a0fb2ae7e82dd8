"""
Note [The compile lock]

Tracing and compiling change state that cannot be kept apart: they patch functions and
classes, and fill caches. Whatever traces or compiles therefore holds the compile lock,
through with_compile_lock. Running compiled or eager code must never take it. State that
is also read without the lock has to be scoped instead, see Note [Scoped state].

The holder may start threads that trace too, and wait for them. So the lock is really a
stack of locks. Dynamo's compile_lock is the one at *depth* 0, and code that inherits a
holder's scopes takes the one at the next depth. Dynamo's compiles never overlap even
then: they hold a second lock as well, through with_dynamo_lock.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar
from typing_extensions import ParamSpec

from torch._locks import process_lock
from torch._scoped_state import open_scope, Scope, ScopedVar, skip_this_module_in_dynamo
from torch.utils._compile_waits import holders, wait_for


_P = ParamSpec("_P")
_T = TypeVar("_T")

skip_this_module_in_dynamo()

# Each has a lock for every depth that has been reached.
_compile_locks: dict[int, Any] = {}
_dynamo_locks: dict[int, Any] = {}

# The depth of the lock that the calling code would take.
_depth = ScopedVar(0)

# The depths whose holders have replaced functions that Dynamo's guards may check.
depths_replacing_functions: set[int] = set()


def _owned_depth(locks: dict[int, Any]) -> int | None:
    depths = reversed(range(len(locks)))
    return next((depth for depth in depths if locks[depth]._is_owned()), None)


def _lock(locks: dict[int, Any], depth: int) -> Any:
    for missing in range(len(locks), depth + 1):
        locks[missing] = process_lock((id(locks), missing))
    return locks[depth]


def under_compile_lock() -> bool:
    """Whether the calling thread holds the compile lock, or inherits its holder's scopes."""
    return _depth.get() > 0 or _owned_depth(_compile_locks) is not None


def is_compile_lock_held() -> bool:
    """By any thread."""
    return bool(_depth.open_scopes)


def current_compile_lock(*, outermost: bool = False) -> Any:
    """The lock that the calling thread holds, to stand in for `with compile_lock`."""
    return _lock(_compile_locks, 0 if outermost else _owned_depth(_compile_locks) or 0)


def _holding(locks: dict[int, Any], depth: int, fn: Callable[[int], _T]) -> _T:
    """Call fn with the depth of the lock that it has, which must not be held yet."""
    while True:
        lock = _lock(locks, depth)
        # This is what `with lock` does, but with a wait that can be watched. Python
        # runs a signal handler only after a call, so none can come before the release.
        try:
            if lock.acquire(False) or wait_for(lock):
                try:
                    holders[lock] = threading.get_ident()
                    return fn(depth)
                finally:
                    holders[lock] = None
        finally:
            try:  # noqa: SIM105
                lock.release()
            except RuntimeError:
                pass  # The wait ended without it.
        # The owner is blocked on our import. Take the next nested lock, or both would
        # wait for ever.
        depth += 1


def _wait_until_free(locks: dict[int, Any], depth: int) -> None:
    _holding(locks, depth, lambda _: None)


def _run_as_holder(fn: Callable[[], _T], depth: int) -> _T:
    scope: Scope = {_depth: depth + 1}
    close = None
    try:
        close = open_scope(scope)
        return fn()
    finally:
        # dict.clear() is one C call, so Ctrl-C cannot leave the scope active.
        scope.clear()
        depths_replacing_functions.discard(depth)
        if close:
            close()


def _acquire_and_run(fn: Callable[[], _T]) -> _T:
    if (owned := _owned_depth(_compile_locks)) is not None:
        return _run_as_holder(fn, owned)
    results = []

    def attempt(wanted: int, depth: int) -> None:
        # The holder whose scopes we inherited may have finished during the wait.
        if _depth.get() == wanted:
            # A thread that an earlier holder started may still hold a deeper lock.
            for deeper in range(depth + 1, len(_compile_locks)):
                _wait_until_free(_compile_locks, deeper)
            results.append(_run_as_holder(fn, depth))

    while not results:
        wanted = _depth.get()
        _holding(_compile_locks, wanted, functools.partial(attempt, wanted))
    return results.pop()


def with_compile_lock(fn: Callable[_P, _T]) -> Callable[_P, _T]:
    @functools.wraps(fn)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        if _owned_depth(_compile_locks) == _depth.get() - 1:
            return fn(*args, **kwargs)
        return _acquire_and_run(functools.partial(fn, *args, **kwargs))

    return wrapper


@with_compile_lock
def wait_for_running_compile() -> None:
    """Return once no other thread is tracing or compiling."""


def with_dynamo_lock(fn: Callable[_P, _T]) -> Callable[_P, _T]:
    """Like with_compile_lock, for what must not overlap with any compile by Dynamo."""

    @functools.wraps(fn)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        if _owned_depth(_dynamo_locks) is not None:
            return fn(*args, **kwargs)
        if _depth.get():
            # Before we take our own lock, which that compile's other threads may need.
            _wait_until_free(_dynamo_locks, 0)
        holding = with_compile_lock(_holding)
        return holding(_dynamo_locks, 0, lambda _: fn(*args, **kwargs))

    return wrapper


def note_replaced_function() -> None:
    """The caller holds the lock, and has replaced a function for the whole process."""
    if (depth := _owned_depth(_compile_locks)) is not None:
        depths_replacing_functions.add(depth)
