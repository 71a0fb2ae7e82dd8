"""
Note [Config and threads]

A config value belongs to the context that set it. A thread that has no value of its
own uses that of the thread whose backward() it is working on, and failing that the one
that the main thread assigned, so that settings made at start-up reach worker threads.
What the main thread sets inside ConfigModule.patch stays its own.
"""

from __future__ import annotations

import contextvars
import functools
import threading
from typing import Any, TYPE_CHECKING, TypeVar
from typing_extensions import ParamSpec

from torch.utils._thread_local import override, ThreadLocalVar


if TYPE_CHECKING:
    from collections.abc import Callable, Iterable


_P = ParamSpec("_P")
_T = TypeVar("_T")

# The contexts of the backward() calls that a thread is working on, innermost first.
_callers: ThreadLocalVar[tuple[contextvars.Context, ...]] = ThreadLocalVar(())


def is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


class UserOverride:
    """The value that the user gave to one config key. Used like a ContextVar."""

    def __init__(self, name: str, *, default: object) -> None:
        # The value, and whether a patch has pinned it to this context.
        self.own: contextvars.ContextVar[tuple[Any, bool] | None] = (
            contextvars.ContextVar(name, default=None)
        )
        self._default = self._from_main_thread = default

    def get(self) -> Any:
        own = self.own.get()
        if own is not None:
            return own[0]
        if _callers.holders:
            for context in _callers.get():
                if (own := context.get(self.own)) is not None:
                    return own[0]
        if self._from_main_thread is self._default or is_main_thread():
            return self._default
        return self._from_main_thread

    def set(self, value: object) -> contextvars.Token[Any]:
        own = self.own.get()
        pinned = own is not None and own[1]
        if not pinned and is_main_thread():
            self._from_main_thread = value
        return self.own.set((value, pinned))

    def reset(self, token: contextvars.Token[Any]) -> None:
        self.own.reset(token)


def pin(config: Any, keys: Iterable[str]) -> Callable[[], None]:
    """Keep what is assigned to these keys in this context, until the result is called."""
    prior = []
    for key in keys:
        module, seen = config, []
        # Unknown keys and alias cycles are for the caller to report.
        while entry := getattr(module, "_config", {}).get(key):
            if entry.alias is None:
                own = entry.user_override.own
                prior.append((own, own.get(), entry.user_override.get()))
            if entry.alias is None or entry.alias in seen:
                break
            seen.append(entry.alias)
            module, key = module._get_alias_module_and_name(entry)
    for own, _, value in prior:
        own.set((value, True))

    def unpin() -> None:
        for own, state, _ in prior:
            own.set(state)

    return unpin


def share_config_with_autograd_threads(
    run_backward: Callable[_P, _T],
) -> Callable[_P, _T]:
    """The engine itself passes the context to autograd.Function only, not to hooks."""

    @functools.wraps(run_backward)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        undo = override({_callers: (contextvars.copy_context(), *_callers.get())})
        try:
            return run_backward(*args, **kwargs)
        finally:
            undo()

    return wrapper
