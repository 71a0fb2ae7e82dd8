"""
Undo a compile's use of Python's generator, and nobody else's.
See Note [A compile's own generators].

The functions of the random module are bound to one generator for good, and Dynamo knows
them by identity, so a compile cannot be given others. Instead that generator has two
states while a frame is traced, the compile's and the program's. Whoever looks a function
up in the module gets their own state loaded. The program's is the one that stays.

A function that was imported by name is not looked up. Most of those are caught as they
use the generator's getrandbits or gauss_next.
"""

import os
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch._locks import process_lock
from torch._scoped_state import ScopedVar, skip_this_module_in_dynamo
from torch.utils._forwarded_globals import ModuleWithProperties


skip_this_module_in_dynamo()

_generator: random.Random = random._inst  # type: ignore[attr-defined]
_getrandbits = _generator.getrandbits
_lock = process_lock(__name__)
_is_compile = ScopedVar(False)
# While a frame is traced: whether the compile's state is loaded, and the other state.
_states: list[Any] = []


def _load(compiles: bool) -> None:
    with _lock:
        if _states[1:] and _states[0] != compiles:
            wanted = _states.pop()  # With one item, gauss_next leaves _states alone.
            loaded = _generator.getstate()
            _generator.setstate(wanted)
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


def _get_gauss_next(generator: random.Random) -> Any:
    if generator is _generator:
        _load(_is_compile.get())
    return vars(generator).get("gauss_next")


def _set_gauss_next(generator: random.Random, value: Any) -> None:
    # seed() and setstate() replace whichever state is loaded, and both come here. The
    # new state is the caller's, and the other side goes on from the one that was saved.
    # No lock: a forked child seeds before any lock of another thread's has been reset.
    if generator is _generator and _states[1:]:
        _states[:1] = [_is_compile.get()]
    vars(generator)["gauss_next"] = value


class _WatchedModule(ModuleWithProperties):
    # From Python 3.14, a warm call site skips the properties of a class without this.
    __getattr__ = ModuleWithProperties.__getattribute__


for _name, _value in vars(random).items():
    if getattr(_value, "__self__", None) is _generator:
        setattr(_WatchedModule, _name, _watched(_name))
_module_class = type(random)


def unwatched(value: object) -> object:
    """The random module's class as it is after the compile, or any other value as it is."""
    return _module_class if value is _WatchedModule else value


def _watch(on: bool) -> None:
    with _lock:
        _load(False)
        random.__class__ = _WatchedModule if on else _module_class
        vars(_generator).pop("getrandbits", None)
        if on:
            vars(_generator)["getrandbits"] = _watched_getrandbits
            random.Random.gauss_next = property(_get_gauss_next, _set_gauss_next)  # type: ignore[attr-defined]
        elif "gauss_next" in vars(random.Random):
            del random.Random.gauss_next  # type: ignore[attr-defined]


@contextmanager
def plain_random_module() -> Iterator[None]:
    """For building guards, which have to see the module as it is after the compile."""
    try:
        if _is_compile.get():
            _watch(False)
        yield
    finally:
        if _is_compile.get():
            _watch(True)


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
            # Watch first, or a draw just after the state was saved would be made again.
            _watch(True)
            _states[:] = True, _generator.getstate()
        with _is_compile.scope(True):
            yield
    finally:
        with _lock:
            _watch(False)
            _states.clear()


if hasattr(os, "register_at_fork"):
    # The random module has just given the child a seed of its own, which must stay.
    os.register_at_fork(after_in_child=_states.clear)
    os.register_at_fork(after_in_child=lambda: _watch(False))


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


def skip_native_rewind() -> None:
    """
    From 2.12 the native frame evaluator calls random.getstate() before each callback
    and random.setstate() after it. Python can only prevent that by standing in for
    random.setstate, for the instant between the callback's return and that call.
    """
    global _real_setstate
    with _lock:
        if (current := vars(random)["setstate"]) is not _setstate_unless_skipped:
            _real_setstate, random.setstate = current, _setstate_unless_skipped
        _skipping_threads.add(threading.get_ident())
