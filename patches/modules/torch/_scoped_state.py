"""
Note [Scoped state]

Some variables say what the compiler is doing right now, such as "FX is tracing" or "this
config is patched". As a module global, such a variable changes what every other thread
does, and two threads that save and restore it leave it wrong for good. A threading.local
is too narrow: programs wrap `with config.patch(...)` around a thread pool, and backward()
runs on autograd's own threads.

Such state belongs in a ScopedVar. A *scope* gives values to one or more of them, usually
for the length of a `with` statement. It applies to the thread that opened it. It is also
*propagated* to work that this thread starts while it is open: backward passes (see
torch/utils/_backward_threads.py), and new threads, executor calls and copied contexts
(see torch/utils/_scope_propagation.py).

All of them share the one scope object, so closing it ends it for all. Scopes can close
in any order, and the latest that is still open wins.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Generic, TypeVar


_T = TypeVar("_T")

# Closing a scope empties it.
Scope = dict["ScopedVar[Any]", Any]

_UNSET: Any = object()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.own: list[Scope] = []  # The scopes that it has opened, the latest first.


this_thread = _Thread()

# This has one item for each open scope. While it is empty, hot paths skip their lookups.
all_open_scopes: list[None] = []

# Each of these returns scopes that were propagated to the calling thread.
scope_sources: list[Callable[[], Sequence[Scope]]] = []
# Each of these may add to the scopes that are about to be propagated.
scope_additions: list[Callable[[list[Scope]], list[Scope]]] = []
# Each of these is told of a scope that has just been opened.
open_listeners: list[Callable[[Scope], None]] = []

_code_to_skip = [sys._getframe().f_code]


def skip_this_module_in_dynamo() -> None:
    """For a module that eager code calls into, and that Dynamo must never compile."""
    _code_to_skip.append(sys._getframe(1).f_code)


def apply_dynamo_skips(skip_code: Callable[[Any], None]) -> None:
    """
    A stance that forbids compiling refuses any frame that Dynamo has not seen yet. Some
    functions run only inside a scope, so no warm-up reaches them. Skip them up front.
    """
    while _code_to_skip:
        skip_code(code := _code_to_skip.pop())
        _code_to_skip.extend(c for c in code.co_consts if type(c) is type(code))


def inherited_scopes() -> Sequence[Scope]:
    """The scopes that were propagated to what the calling thread is doing now."""
    for source in scope_sources:
        if scopes := source():
            return scopes
    return ()


def visible_scopes() -> list[Scope]:
    """Each open scope that applies to the calling thread, the winning one first."""
    scopes = (*this_thread.own, *inherited_scopes())
    return [*{id(scope): scope for scope in scopes if scope}.values()]


def scopes_to_propagate() -> list[Scope]:
    scopes = visible_scopes()
    for add in scope_additions:
        scopes = add(scopes)
    return scopes


class ScopedVar(Generic[_T]):
    """
    A variable that has the value of the latest scope that sets it, or ``default``.

    ``open_scopes`` is empty while no thread has such a scope, so a hot path can save the
    call with ``var.get() if var.open_scopes else var.default``.
    """

    __slots__ = ("default", "open_scopes")
    reaches_threads = True  # Whether it is propagated to more than backward passes.

    def __init__(self, default: _T) -> None:
        self.default = default
        self.open_scopes: list[None] = []

    def get(self) -> _T:
        if not self.open_scopes:
            return self.default
        for scope in this_thread.own:
            if (value := scope.get(self, _UNSET)) is not _UNSET:
                return value
        return self.inherited()

    def inherited(self) -> _T:
        """The value that it has without the calling thread's own scopes."""
        for scope in inherited_scopes():
            if (value := scope.get(self, _UNSET)) is not _UNSET:
                return value
        return self.default

    @contextmanager
    def scope(self, value: _T = _UNSET) -> Iterator[None]:
        """With no value, it only keeps what is assigned inside from other threads."""
        scope: Scope = {self: self.get() if value is _UNSET else value}
        close: Callable[[], None] | None = None
        try:
            close = open_scope(scope)
            yield
        finally:
            # dict.clear() is one C call, so Ctrl-C cannot leave the scope active.
            scope.clear()
            if close is not None:
                close()

    def set(self, value: _T) -> None:
        """For code that saves and restores: opens a scope until the old value is set."""
        for scope in this_thread.own:
            if self in scope:
                replaced, close = scope.get(_OPENED_BY_SET) or (_UNSET, scope.clear)
                if value is replaced:
                    close()
                else:
                    scope[self] = value
                return
        if value is not (replaced := self.get()):
            scope = {self: value, _OPENED_BY_SET: None}
            scope[_OPENED_BY_SET] = replaced, open_scope(scope)

    def assign(self, value: _T) -> None:
        """Set the value in the scope that sets it now, or else for all threads."""
        for scope in visible_scopes() if self.open_scopes else ():
            if self in scope:
                scope[self] = value
                return
        self.default = value

    def while_propagated(self) -> AbstractContextManager[object]:
        """What a thread enters around a call that inherits a value for this variable."""
        return nullcontext()


class AutogradScopedVar(ScopedVar[_T]):
    """Like at::ThreadLocalState, this reaches backward passes, and no new thread."""

    __slots__ = ()
    reaches_threads = False


# In a scope that set() has opened: the value that it replaced, and how to close it.
_OPENED_BY_SET: ScopedVar[Any] = AutogradScopedVar(None)


def open_scope(scope: Scope, scopes: Any = None, notify: bool = True) -> Any:
    """Apply a scope, until any thread calls the result."""
    scopes = this_thread.own if scopes is None else scopes
    counts = [all_open_scopes, *(var.open_scopes for var in scope)]
    for count in counts:
        count.append(None)
    scopes.insert(0, scope)
    if notify:
        for listener in open_listeners:
            listener(scope)

    def close() -> None:
        scope.clear()
        scopes.remove(scope)  # Or another empty one, which comes to the same.
        for count in counts:
            count.pop()

    return close
