"""
Note [Config and threads]

A config value belongs to the context that set it. A context that has no value of its own
looks in two places:
1. The scopes that it inherits, see Note [Scoped state]. A patch is a scope. What a worker
   thread has assigned becomes one for the backward passes and threads that it starts.
2. What the main thread assigned outside of a patch, so that settings made at start-up
   reach all workers. That lasts as long as the context that holds the assignment, which
   inside asyncio.run() is only a task's.
"""

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from torch._scoped_state import (
    open_scope,
    Scope,
    scope_additions,
    ScopedVar,
    skip_this_module_in_dynamo,
)
from torch.utils._scope_propagation import running_loop, wrap_standard_library


skip_this_module_in_dynamo()

_THREADS_INHERIT = getattr(sys.flags, "thread_inherit_context", False)


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def _current_task() -> object:
    task = running_loop() and sys.modules["asyncio"].current_task()
    return threading.get_ident(), id(task)


@dataclass(eq=False)
class _Assignment:
    value: Any
    loop: Any


class _Shared(ScopedVar[Any]):
    """What other contexts get of one key: a scope's value, or the main thread's."""

    __slots__ = ("assigned", "assignments", "is_assigned_by_workers", "own")

    def __init__(self, own: ContextVar[Any]) -> None:
        super().__init__(own.get())
        self.own, self.is_assigned_by_workers = own, False
        # The main thread's, the latest first. Only their contexts keep them alive.
        self.assignments: list[weakref.ref[_Assignment]] = []
        self.assigned: ContextVar[_Assignment | None] = ContextVar("", default=None)

    def for_other_thread(self) -> Any:
        if (value := self.get()) is self.default:
            for made in filter(None, [ref() for ref in self.assignments]):
                if made.loop is None or made.loop.is_running():
                    return made.value
        return value

    @contextmanager
    def while_propagated(self) -> Iterator[None]:
        """What a pool's worker assigned in an earlier call yields to this call's scope."""
        given, token = self.get(), self.own.set(self.default)
        try:
            yield
        finally:
            # The second means that the call has saved the value and put it back.
            if self.own.get() is self.default or self.own.get() is given:
                self.own.reset(token)


class OverrideInForce(ModuleType):
    """
    The user's value for one key, its context's own or not. This is a module because
    Dynamo traces into ConfigModule, but reads and guards a module's attribute as it is.
    """

    def __init__(self, user_override: ContextVar[Any]) -> None:
        super().__init__(__name__)
        self.shared = _Shared(user_override)

    @property
    def value(self) -> Any:
        shared = self.shared
        value = shared.own.get()
        if _THREADS_INHERIT and (made := shared.assigned.get()) and made.value is value:
            pass  # The copy that a thread got at its start, which may be out of date.
        elif value is not shared.default or not (
            shared.open_scopes or shared.assignments
        ):
            return value
        return value if _is_main_thread() else shared.for_other_thread()

    def share(self) -> None:
        """Pass on what the calling context has just assigned."""
        shared = self.shared
        for patch in _open_patches.get():
            if shared in patch.scope:
                # Tasks that were made inside a patch have it in their context too.
                if patch.owner == _current_task() and not _leaving.get():
                    patch.scope[shared] = shared.own.get()
                return
        made = _Assignment(shared.own.get(), running_loop())
        # Nothing tells when a loop other than asyncio's has ended.
        if _is_main_thread() and (made.loop or not sys.get_asyncgen_hooks().firstiter):
            living = (ref for ref in shared.assignments if ref())
            shared.assignments = [weakref.ref(made), *living]
        shared.assigned.set(made if _is_main_thread() else None)
        if not _is_main_thread():
            _note_workers_assignment(shared)


# What this context has assigned outside of a patch, if it is not the main thread's.
_workers_assignments: ContextVar[Scope] = ContextVar("assignments", default={})  # noqa: B039


def _note_workers_assignment(shared: _Shared) -> None:
    _workers_assignments.set({**_workers_assignments.get(), shared: shared.own.get()})
    wrap_standard_library()
    if not shared.is_assigned_by_workers:
        shared.is_assigned_by_workers = True
        shared.open_scopes.append(None)  # Such a scope is never closed.
    if _with_workers_assignments not in scope_additions:
        scope_additions.append(_with_workers_assignments)


def _with_workers_assignments(scopes: list[Scope]) -> list[Scope]:
    """Those that a patch covers at present come last, for when it has ended."""
    assigned: Any = _workers_assignments.get()
    in_force = {var: value for var, value in assigned.items() if var.own.get() is value}
    return [scope for scope in (in_force, *scopes, assigned) if scope]


def invalidate_caches_off_main_thread(config: Any) -> None:
    """The values of other threads than the main one change without their knowing."""
    if _is_main_thread():
        return
    if hasattr(config, "_hash_dirty_var"):
        config._hash_dirty_var.set(True)
        config._get_dict_dirty_keys_var.set(None)
    else:
        config._is_dirty = True


def _variables(config: Any, keys: Iterable[str]) -> Iterator[_Shared]:
    for key in keys:
        module, seen = config, set()
        # Unknown keys and alias cycles are for the patch itself to report.
        while entry := getattr(module, "_config", {}).get(key):
            if entry.alias is None:
                yield entry.in_force.shared
            if entry.alias is None or entry.alias in seen:
                break
            seen.add(entry.alias)
            module, key = module._get_alias_module_and_name(entry)


@dataclass(eq=False)
class _OpenPatch:
    patch: object
    owner: object
    before: dict[_Shared, Any]
    scope: Scope
    close: Callable[[], None]

    def end(self) -> None:
        """Leave each key as it would be if this patch had never been entered."""
        patches = _open_patches.get()
        later = patches[: patches.index(self)][::-1]
        for shared, value in self.before.items():
            if covering := [patch for patch in later if shared in patch.scope]:
                covering[0].before[shared] = value
                value = covering[-1].scope[shared]
            shared.own.set(value)
        self.close()
        _open_patches.set(tuple(patch for patch in patches if patch is not self))


# The latest first.
_open_patches: ContextVar[tuple[_OpenPatch, ...]] = ContextVar("patches", default=())
_leaving = ContextVar("leaving a patch", default=False)


def propagate_patch(cls: Any) -> Any:
    """For the class of a patch, which has the attributes config and changes."""
    enter, leave = cls.__enter__, cls.__exit__

    @functools.wraps(enter)
    def __enter__(self: Any) -> Any:
        before = {var: var.own.get() for var in _variables(self.config, self.changes)}
        if not before:
            return enter(self)
        scope: Scope = {**before}  # type: ignore[dict-item]
        mine = _OpenPatch(self, _current_task(), before, scope, open_scope(scope, []))
        # A callback's context has the patches of whoever scheduled it, ended or not.
        _open_patches.set((mine, *(p for p in _open_patches.get() if p.scope)))
        try:
            enter(self)
        except BaseException:
            mine.end()
            raise
        scope.update({var: var.own.get() for var in before})

    @functools.wraps(leave)
    def __exit__(self: Any, exc_type: Any, exc_val: Any, exc_tb: Any) -> None:
        mine = next((p for p in _open_patches.get() if p.patch is self), None)
        # What it assigns on its way out is not to reach any other scope.
        token = _leaving.set(True)
        try:
            leave(self, exc_type, exc_val, exc_tb)
        finally:
            _leaving.reset(token)
            if mine:
                mine.end()

    cls.__enter__, cls.__exit__ = __enter__, __exit__
    return cls
