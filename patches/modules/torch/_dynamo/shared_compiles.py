"""
Note [Sharing a compile between threads]

A thread looks a frame up in the cache before it waits for compile_lock. By the time it
has the lock, another thread may have compiled just what it needs, so it looks again.

The only way for the callback to run code is to add a cache entry for it. A thread that
finds the code therefore returns it in a placeholder entry, which is used this once,
never matches, and does not count towards the recompile limits.
"""

from __future__ import annotations

import weakref
from typing import Any, TYPE_CHECKING

from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list
from torch.utils._ordered_set import OrderedSet

from . import distributed
from .code_context import code_context
from .guards import DeletedGuardManagerWrapper
from .types import GuardedCode


if TYPE_CHECKING:
    from .types import CacheEntry, DynamoFrameType


class _PlaceholderGuards(DeletedGuardManagerWrapper):
    def __init__(self) -> None:
        super().__init__("Placeholder for a compile by another thread")
        self.root = None  # type: ignore[assignment]

    def collect_diff_guard_sources(self) -> OrderedSet[str]:
        return OrderedSet()


def without_placeholders(entries: list[CacheEntry]) -> list[CacheEntry]:
    return [e for e in entries if not isinstance(e.guard_manager, _PlaceholderGuards)]


def _latest_compiles(frame: DynamoFrameType) -> list[weakref.ref[GuardedCode]]:
    # A result enters the cache only after the lock is released. Until then it is kept
    # alive by the frame that it was compiled for.
    context = code_context.get_context(frame.f_code)
    return context.setdefault("latest_compiles", [])


def record(frame: DynamoFrameType, key: object, result: object) -> None:
    """Offer a compile's result to other threads. The caller holds compile_lock."""
    if isinstance(result, GuardedCode):
        result.guard_manager.shared_key = key  # type: ignore[attr-defined]
        latest = _latest_compiles(frame)
        latest[:] = [ref for ref in latest if ref() is not None]
        latest.append(weakref.ref(result))


def lookup(frame: DynamoFrameType, key: object) -> GuardedCode | None:
    """Code that was recorded under an equal key and whose guards pass, if any."""
    # With guard collectives, a rank recompiles because another rank missed.
    if getattr(distributed, "_GUARD_PG", None) is not None:
        return None
    candidates: list[Any] = [ref() for ref in _latest_compiles(frame)]
    candidates += _debug_get_cache_entry_list(frame.f_code)
    for found in candidates:
        # An entry can be invalidated, and lose its code, while its guards are checked.
        code = getattr(found, "code", None)
        guards: Any = getattr(found, "guard_manager", None)
        if code is None or getattr(guards, "shared_key", None) != key:
            continue
        if guards.check(frame.f_locals):
            return GuardedCode(
                code, _PlaceholderGuards(), found.compile_id, found.trace_annotation
            )
    return None
