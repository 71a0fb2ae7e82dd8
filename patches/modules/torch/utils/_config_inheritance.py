"""
Note [Config and threads]

A config value belongs to the context that set it. A context that has no value of its own
takes that of a patch which was open where its work was handed on, see Note [State
follows the work]. Failing that, threads take what the main thread assigned outside of a
patch, so that settings made at start-up reach the workers.
"""

from __future__ import annotations

import functools
import sys
import threading
from contextvars import ContextVar
from dataclasses import dataclass
from types import ModuleType
from typing import Any, TYPE_CHECKING

from torch._work_local import open_block, task_blocks, WorkLocal


if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator

    from torch._work_local import Block


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def _current_task() -> object:
    asyncio: Any = sys.modules.get("asyncio")
    loop = asyncio and asyncio._get_running_loop()
    return threading.get_ident(), id(loop and asyncio.current_task(loop))


class _Shared(WorkLocal[Any]):
    """What other contexts get of one key. Its default is the main thread's value."""

    __slots__ = ("own", "unset")

    def __init__(self, own: ContextVar[Any]) -> None:
        self.own, self.unset = own, own.get()
        super().__init__(self.unset)

    def handed_on(self) -> _OwnValueHidden:
        return _OwnValueHidden(self)


class _OwnValueHidden:
    """What a pool's worker assigned in an earlier call yields to this call's patch."""

    def __init__(self, shared: _Shared) -> None:
        self.shared = shared

    def __enter__(self) -> None:
        self.given = self.shared.get()
        self.token = self.shared.own.set(self.shared.unset)

    def __exit__(self, *exc_info: object) -> None:
        # The second means that the call has saved the value and put it back.
        value = self.shared.own.get()
        if value is self.shared.unset or value is self.given:
            self.shared.own.reset(self.token)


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
        if value is shared.unset and (shared.holders or shared.default is not value):
            return value if _is_main_thread() else shared.get()
        return value

    def share(self) -> None:
        """Pass on what the calling context has just assigned."""
        shared = self.shared
        for patch in _open_patches.get():
            if shared in patch.block:
                # Tasks that were made inside a patch have it in their context too.
                if patch.owner == _current_task() and not _leaving.get():
                    patch.block[shared] = shared.own.get()
                return
        if _is_main_thread():
            shared.default = shared.own.get()


def distrust_caches(config: Any) -> None:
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
    block: Block
    close: Callable[[], None]

    def end(self) -> None:
        """Leave each key as it would be if this patch had never been entered."""
        patches = _open_patches.get()
        later = patches[: patches.index(self)][::-1]
        for shared, value in self.before.items():
            if covering := [patch for patch in later if shared in patch.block]:
                covering[0].before[shared] = value
                value = covering[-1].block[shared]
            shared.own.set(value)
        self.close()
        _set_open_patches(patch for patch in patches if patch is not self)


# The latest first.
_open_patches: ContextVar[tuple[_OpenPatch, ...]] = ContextVar("patches", default=())
_leaving = ContextVar("leaving a patch", default=False)


def _set_open_patches(patches: Iterable[_OpenPatch]) -> None:
    _open_patches.set(tuple(patches))
    task_blocks.set(tuple(patch.block for patch in _open_patches.get()))


def handed_on_as_block(cls: Any) -> Any:
    """For the class of a patch, which has the attributes config and changes."""
    enter, leave = cls.__enter__, cls.__exit__

    @functools.wraps(enter)
    def __enter__(self: Any) -> None:
        before = {var: var.own.get() for var in _variables(self.config, self.changes)}
        block: Block = {**before}  # type: ignore[dict-item]
        mine = _OpenPatch(self, _current_task(), before, block, open_block(block, []))
        _set_open_patches((mine, *_open_patches.get()))
        try:
            enter(self)
        except BaseException:
            mine.end()
            raise
        block.update({var: var.own.get() for var in before})

    @functools.wraps(leave)
    def __exit__(self: Any, exc_type: Any, exc_val: Any, exc_tb: Any) -> None:
        mine = next((p for p in _open_patches.get() if p.patch is self), None)
        if mine is None:
            leave(self, exc_type, exc_val, exc_tb)
            return
        # What it assigns on its way out is not to reach any other block.
        token = _leaving.set(True)
        try:
            leave(self, exc_type, exc_val, exc_tb)
        finally:
            _leaving.reset(token)
            mine.end()

    cls.__enter__, cls.__exit__ = __enter__, __exit__
    return cls
