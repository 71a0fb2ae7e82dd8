"""
Propagate a thread's open scopes to other threads. See Note [Scoped state].

A call sees the scopes of the code that asked for it, whichever worker runs it. The
contextvars.Context carries them, which serves anyio, trio and whatever else runs a call
in a copy of its caller's context. Threads, executors and their callbacks make no such
copy, so they are wrapped when the first scope opens.

The tasks of an event loop share a thread, and so see each other's scopes: a server's
lifespan keeps one open for all requests. Their contexts do not hold those. So a context
also refers to the list of its thread's scopes that have stayed open across an await.
"""

import functools
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from types import FunctionType, MethodType
from typing import Any

from torch import _scoped_state
from torch._locks import process_lock
from torch._scoped_state import Scope
from torch.utils._compile_lock import under_compile_lock


_scoped_state.skip_this_module_in_dynamo()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.awaiting: list[Scope] = []  # Its scopes that stay open across an await.
        self.given: Sequence[Scope] = ()  # Inherited, and valid in any context.
        self.notified_loop: Any = None


_thread = _Thread()
# The scopes that this context inherits, and the `awaiting` of the thread that made it.
_carried: ContextVar[tuple[Sequence[Scope], Sequence[Scope]]] = ContextVar(
    __name__, default=((), ())
)
_carried.set(((), _thread.awaiting))
# The real class, whatever may stand in for it later, and its start() as we last saw it.
_THREAD: Any = threading.Thread.__mro__[-2]
_seen_start: object = None


def _carried_scopes() -> Sequence[Scope]:
    scopes, awaiting = _carried.get()
    return (*scopes, *awaiting, *_thread.given)


def _reaches_threads(scope: Scope) -> bool:
    return any(var.reaches_threads for var in [*scope])


def _on_open(scope: Scope) -> None:
    if _reaches_threads(scope):
        wrap_standard_library()
        others = filter(_reaches_threads, _scoped_state.visible_scopes())
        _carried.set(((scope, *others), _thread.awaiting))


_scoped_state.scope_sources.append(_carried_scopes)
_scoped_state.open_listeners.append(_on_open)


def running_loop() -> Any:
    asyncio: Any = sys.modules.get("asyncio")
    return asyncio and asyncio._get_running_loop()


def _share_with_all_tasks() -> None:
    _thread.awaiting[:], _thread.notified_loop = _scoped_state.this_thread.own, None


def open_for_all_tasks(scope: Scope) -> Callable[[], None]:
    """open_scope, for a scope that the program may keep open across an await."""
    close = _scoped_state.open_scope(scope)
    if sys.get_asyncgen_hooks().firstiter and not under_compile_lock():
        if not (loop := running_loop()):
            _share_with_all_tasks()  # Another kind of loop, such as trio's.
        elif _thread.notified_loop is not loop:
            _thread.notified_loop = loop
            loop.call_soon(_share_with_all_tasks)
    return close


class OpenScopes:
    """What a context manager has to close, when several threads may be inside it."""

    def __init__(self) -> None:
        self._open: list[tuple[int, Callable[[], None]]] = []

    def add(self, close: Callable[[], None]) -> None:
        self._open.append((threading.get_ident(), close))

    def close(self) -> None:
        # A generator can leave a scope in another thread than it entered it in.
        scopes = self._open[:]
        own = [scope for scope in scopes if scope[0] == threading.get_ident()]
        for scope in (own or scopes)[-1:]:
            self._open.remove(scope)
            scope[1]()


class _PropagatedCall:
    """A function that runs in the scopes where it was made, and no others, in any thread."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn, self.origin = fn, _thread.awaiting
        self.scopes = [*filter(_reaches_threads, _scoped_state.scopes_to_propagate())]
        self.given: Sequence[Scope] = self.scopes

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _thread.awaiting is self.origin:
            return self.fn(*args, **kwargs)
        prior, token = _thread.given, _carried.set((self.scopes, ()))
        try:
            _thread.given = self.given
            with ExitStack() as stack:
                for var in {var for scope in self.scopes for var in [*scope]}:
                    stack.enter_context(var.while_propagated())
                return self.fn(*args, **kwargs)
        finally:
            _thread.given = prior
            _carried.reset(token)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self.fn,)  # For a pool of other interpreters.


def _start(start: Callable[..., None]) -> Callable[..., None]:
    def start_in_scopes(self: threading.Thread) -> None:
        call, own = _PropagatedCall(self.run), vars(self).get("run")
        if not call.scopes or self.ident is not None:
            return start(self)
        # A worker that enters its caller's context gets the scopes from there. If that
        # caller is a task of this thread's loop, it also has this thread's scopes.
        is_in_loop = sys.get_asyncgen_hooks().firstiter
        call.given = [*_scoped_state.this_thread.own] if is_in_loop else ()

        def restore() -> None:
            vars(self).pop("run", None)
            vars(self).update({"run": own} if own else {})

        def run(thread: threading.Thread) -> None:
            restore()
            call()

        # A method, because other libraries' wrappers take it apart.
        vars(self)["run"] = MethodType(run, self)
        try:
            return start(self)
        except RuntimeError:
            restore()
            raise

    return start_in_scopes


def _queue(init: Callable[..., None]) -> Callable[..., None]:
    def __init__(self: Any, future: Any, fn: Any, *args: Any, **kwargs: Any) -> None:
        # From Python 3.14 the function comes in a tuple with its arguments.
        fn = (
            (_PropagatedCall(fn[0]), *fn[1:])
            if type(fn) is tuple
            else _PropagatedCall(fn)
        )
        init(self, future, fn, *args, **kwargs)

    return __init__


def _add_callback(add: Callable[..., None]) -> Callable[..., None]:
    return lambda self, fn: add(self, _PropagatedCall(fn))


def _wrap(owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
    method = vars(owner)[name]
    # Go beneath wrapt's proxies, or their owners could not take them off again.
    while type(method) is not FunctionType and hasattr(method, "__wrapped__"):
        owner, name, method = method, "__wrapped__", method.__wrapped__
    if type(method) is FunctionType and not hasattr(method, "propagates_scopes"):
        setattr(owner, name, wrapper := functools.wraps(method)(wrap(method)))
        vars(wrapper)["propagates_scopes"] = True


def wrap_standard_library() -> None:
    """Again after a mock of start() has ended, which takes our wrapper with it."""
    global _seen_start
    if vars(_THREAD)["start"] is _seen_start:
        return
    with process_lock(__name__):
        _wrap(_THREAD, "start", _start)
        # Once the main script has returned, Python refuses this import to everybody.
        with suppress(RuntimeError):
            from concurrent.futures import _base, thread

            # Not submit(), which programs bind to a name before any scope opens.
            _wrap(thread._WorkItem, "__init__", _queue)
            _wrap(_base.Future, "add_done_callback", _add_callback)
        _seen_start = vars(_THREAD)["start"]
