"""
Note [Thread-local compiler state]

A variable that says what the compiler is doing right now ("FX is tracing", "this
config is patched") describes one thread. Held in a module global, it changes what
every other thread does, and two threads that save and restore it leave it wrong for
good. Such state belongs in a ThreadLocalVar.

Neither threading.local nor a ContextVar is enough. backward() runs on autograd's own
threads, which have to see their caller's values, and contexts are copied to unrelated
threads by asyncio.to_thread and most web servers, which must not see them.
"""

from __future__ import annotations

import functools
import importlib
import sys
import threading
from threading import get_ident
from typing import Any, Generic, TYPE_CHECKING, TypeVar
from typing_extensions import ParamSpec

import torch


if TYPE_CHECKING:
    import types
    from collections.abc import Callable, Mapping


_P = ParamSpec("_P")
_T = TypeVar("_T")

_UNSET: Any = object()
_DELETED: Any = object()
_TLS_KEY = __name__


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.values: dict[ThreadLocalVar[Any], Any] = {}


class _BackwardCaller:
    def __init__(self) -> None:
        self.ident = get_ident()
        self.inherited = _inherited()
        self.values = current_overrides()


_state = _ThreadState()
_running_backwards: set[object] = set()


def _backward_caller() -> _BackwardCaller | None:
    if _running_backwards and torch._C._is_key_in_tls(_TLS_KEY):
        return torch._C._get_obj_in_tls(_TLS_KEY)
    return None


def _inherited() -> dict[ThreadLocalVar[Any], Any]:
    """The values of the thread whose backward() this thread is working on."""
    caller = _backward_caller()
    if caller is None:
        return {}
    return caller.inherited if caller.ident == get_ident() else caller.values


class ThreadLocalVar(Generic[_T]):
    """
    A variable whose value is the calling thread's own, else that of the thread whose
    backward() it is working on, else ``default``.

    ``holders`` is empty while every thread sees ``default``, so a hot path can save
    the call with ``var.get() if var.holders else var.default``.
    """

    __slots__ = ("default", "holders")

    def __init__(self, default: _T) -> None:
        self.default = default
        self.holders: set[object] = set()

    def get(self) -> _T:
        if not self.holders:
            return self.default
        value = _state.values.get(self, _UNSET)
        if value is not _UNSET:
            return value
        if _running_backwards:
            return _inherited().get(self, self.default)
        return self.default

    def set(self, value: _T) -> None:
        """Set the calling thread's value. Setting the old one back leaves no trace."""
        fallback = self.default
        if _running_backwards:
            fallback = _inherited().get(self, fallback)
        if value is fallback:
            _state.values.pop(self, None)
            self.holders.discard(get_ident())
        else:
            _state.values[self] = value
            self.holders.add(get_ident())

    def assign(self, value: _T) -> None:
        """Set the value for all threads, or for the override() that this one is in."""
        if self in _state.values:
            _state.values[self] = value
        elif self in (inherited := _inherited()):
            inherited[self] = value
        else:
            self.default = value


def override(changes: Mapping[ThreadLocalVar[Any], Any]) -> Callable[[], None]:
    """Give variables a value in the calling thread, until the result is called."""
    values, ident = _state.values, get_ident()
    prior = []
    for var, value in changes.items():
        prior.append((var, values.get(var, _UNSET)))
        values[var] = value
        var.holders.add(ident)

    def undo() -> None:
        for var, value in prior:
            if value is _UNSET:
                values.pop(var, None)
                var.holders.discard(ident)
            else:
                values[var] = value

    return undo


def current_overrides() -> dict[ThreadLocalVar[Any], Any]:
    """The variables for which the calling thread does not use the default."""
    return {**_inherited(), **_state.values}


class UndoStacks:
    """What a context manager has to undo, when several threads may be inside it."""

    def __init__(self) -> None:
        self._stacks: dict[int, list[Callable[[], None]]] = {}

    def __bool__(self) -> bool:
        return bool(self._stacks)

    def push(self, undo: Callable[[], None]) -> None:
        self._stacks.setdefault(get_ident(), []).append(undo)

    def undo(self) -> None:
        # A generator can leave a block in another thread than it entered it in.
        for ident in (get_ident(), *self._stacks):
            if stack := self._stacks.get(ident):
                undo = stack.pop()
                if not stack:
                    del self._stacks[ident]
                return undo()


def share_with_autograd_threads(run_backward: Callable[_P, _T]) -> Callable[_P, _T]:
    """Let the threads that work on a backward pass see its caller's values."""

    @functools.wraps(run_backward)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        if not _state.values:
            return run_backward(*args, **kwargs)
        outer, caller = _backward_caller(), _BackwardCaller()
        holder_sets = [_running_backwards, *(var.holders for var in caller.values)]
        try:
            for holders in holder_sets:
                holders.add(caller)
            # The engine copies at::ThreadLocalState to every thread that it uses.
            torch._C._stash_obj_in_tls(_TLS_KEY, caller)
            return run_backward(*args, **kwargs)
        finally:
            if outer is None:
                torch._C._remove_obj_from_tls(_TLS_KEY)
            else:
                torch._C._stash_obj_in_tls(_TLS_KEY, outer)
            for holders in holder_sets:
                holders.discard(caller)
            # Futures keep a copy of at::ThreadLocalState beyond the backward pass.
            caller.values.clear()

    return wrapper


def _module_property(name: str, var: ThreadLocalVar[Any]) -> property:
    def read(module: types.ModuleType) -> Any:
        value = var.get()
        if value is _DELETED:
            raise AttributeError(
                f"module {module.__name__!r} has no attribute {name!r}"
            )
        return value

    # mock.patch deletes the attribute when it ends, and puts the old value back only
    # if the attribute is really gone.
    return property(read, lambda _, value: var.set(value), lambda _: var.set(_DELETED))


def thread_local_globals(module_name: str, **variables: ThreadLocalVar[Any]) -> Any:
    """
    Make each variable an attribute of a module, which can be read, assigned, imported
    and mocked like a global. Returns the module, for its own functions to use: Dynamo
    cannot trace ThreadLocalVar.get, but it traces and guards a module's attribute.
    """
    module = sys.modules[module_name]
    members: dict[str, Any] = {k: _module_property(k, v) for k, v in variables.items()}
    # cloudpickle only knows how to pickle ModuleType itself.
    members["__reduce__"] = lambda self: (importlib.import_module, (self.__name__,))
    module.__class__ = type("module", (type(module),), members)
    return module
