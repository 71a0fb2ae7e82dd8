"""
Undo a compile's use of Python's generator, and nobody else's.
See Note [A compile's own generators].

The functions of the random module are bound to one generator for good, and Dynamo knows
them by identity, so a compile cannot be given others. Instead that generator has two
states while a frame is traced, the compile's and the program's. Whoever looks a function
up in the module gets their own state loaded. The program's is the one that stays.
"""

from __future__ import annotations

import functools
import os
import random
import threading
from contextlib import contextmanager
from typing import Any, TYPE_CHECKING, TypeVar

from torch._work_local import WorkLocal
from torch.utils._work_local_globals import Globals


if TYPE_CHECKING:
    from collections.abc import Callable, Iterator


_T = TypeVar("_T")

_generator: random.Random = random._inst  # type: ignore[attr-defined]
_getrandbits = _generator.getrandbits
_lock = threading.RLock()
_is_compile = WorkLocal(False)
# While a frame is traced: whether the compile's state is loaded, and the other state.
_states: list[Any] = []


def _load(compiles: bool) -> None:
    with _lock:
        if _states and _states[0] != compiles:
            loaded = _generator.getstate()
            _generator.setstate(_states[1])
            _states[:] = compiles, loaded


def _watched(name: str) -> property:
    def read(module: Any) -> Any:
        _load(_is_compile.get())
        return vars(module)[name]

    return property(
        read,
        lambda module, value: vars(module).__setitem__(name, value),
        lambda module: vars(module).__delitem__(name),
    )


def _watched_getrandbits(bits: int) -> int:
    # This catches shuffle, choice, randint and the like even if imported by name.
    with _lock:
        _load(_is_compile.get())
        return _getrandbits(bits)


_functions = (
    k for k, v in vars(random).items() if getattr(v, "__self__", 0) is _generator
)
_WatchedModule = type(
    "module", (Globals,), {name: _watched(name) for name in _functions}
)
_module_class = type(random)


def _stop_watching() -> None:
    with _lock:
        _load(False)
        _states.clear()
        random.__class__ = _module_class
        vars(_generator).pop("getrandbits", None)


@contextmanager
def private_python_random() -> Iterator[None]:
    """The caller holds the compile lock."""
    if _is_compile.get():
        with _lock:
            state = random.getstate()
        try:
            yield
        finally:
            with _lock:
                random.setstate(state)
        return
    try:
        with _lock:
            _load(False)
            # Watch first, or a draw just after the state was saved would be made again.
            random.__class__ = _WatchedModule
            vars(_generator)["getrandbits"] = _watched_getrandbits
            _states[:] = True, _generator.getstate()
        with _is_compile.block(True):
            yield
    finally:
        _stop_watching()


def _after_fork() -> None:
    _lock._at_fork_reinit()  # type: ignore[attr-defined]
    # The random module has just given the child a seed of its own.
    _states.clear()
    _stop_watching()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


_skipping_threads: set[int] = set()
_real_setstate = random.setstate


def _setstate_unless_skipped(state: Any) -> None:
    with _lock:
        if threading.get_ident() not in _skipping_threads:
            _load(_is_compile.get())
            return _real_setstate(state)
        _skipping_threads.remove(threading.get_ident())
        if not _skipping_threads:
            random.setstate = _real_setstate


def without_native_rewind(callback: Callable[..., _T]) -> Callable[..., _T]:
    """
    From 2.12 the native frame evaluator calls random.getstate() before each callback
    and random.setstate() after it. Python can only prevent that by standing in for
    random.setstate, for the instant between the callback's return and that call.
    """

    @functools.wraps(callback)
    def wrapper(*args: Any, **kwargs: Any) -> _T:
        global _real_setstate
        try:
            return callback(*args, **kwargs)
        finally:
            with _lock:
                if (
                    current := vars(random)["setstate"]
                ) is not _setstate_unless_skipped:
                    _real_setstate, random.setstate = current, _setstate_unless_skipped
                _skipping_threads.add(threading.get_ident())

    return wrapper
