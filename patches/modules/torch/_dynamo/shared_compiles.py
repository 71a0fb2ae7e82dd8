"""
Note [Sharing a compile between threads]

A thread looks a frame up in the cache before it waits for the compile lock. By the time
it has that, another thread may have compiled just what it needs, so it looks again.
"""

import sys
import weakref
from typing import Any

from torch._C._dynamo import eval_frame as native
from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list as entries_of
from torch._private_generators import drop_stale_key, has_key, key_included
from torch.utils._compile_lock import (
    depths_replacing_functions,
    wait_for_running_compile,
    with_dynamo_lock,
)

from . import distributed, types
from .code_context import code_context
from .compile_attempts import retry_if_disturbed
from .placeholder_entries import placeholder_for


def callback_depth() -> int:
    """How many frames lie between _convert, included, and the code that it compiles."""
    frame: Any = sys._getframe(1)
    home, depth = frame.f_globals, 0
    while frame.f_code is not compile_once.__code__:
        frame, depth = frame.f_back, depth + 1
    while frame.f_back and frame.f_back.f_globals is home:
        frame, depth = frame.f_back, depth + 1
    return depth + 1


def _cache_key(callback: Any) -> object:
    """What the native lookup compares before it looks at an entry's guards."""
    newer = hasattr(callback, "_torchdynamo_orig_backend")
    link = "_torchdynamo_orig_backend" if newer else "_torchdynamo_orig_callable"
    while hasattr(callback, link):
        callback = getattr(callback, link)
    return callback, getattr(native, "get_eval_frame_isolate_recompiles_id", int)()


def _latest_compiles(frame: Any) -> list[weakref.ref[Any]]:
    # A result enters the cache only after the lock is released. Until then it is kept
    # alive by the frame that it was compiled for.
    context = code_context.get_context(frame.f_code)
    return context.setdefault("latest_compiles", [])


def _record(frame: Any, key: object, result: Any) -> None:
    compiled = getattr(result, "guarded_code", result)  # 2.6 returns the code itself.
    if isinstance(compiled, types.GuardedCode):
        compiled.guard_manager.shared_key = key
        latest = _latest_compiles(frame)
        latest[:] = [*(ref for ref in latest if ref()), weakref.ref(compiled)]


def _guards_pass(guards: Any, f_locals: Any) -> bool:
    return bool(guards.check(f_locals))


def find_cached(
    callback: Any, frame: Any, matches: Any = _guards_pass, *, lasting: bool = False
) -> Any:
    """The callback's result if the frame has been compiled already, or None."""
    # With guard collectives, a rank recompiles because another rank missed.
    if getattr(distributed, "_GUARD_PG", None) is not None:
        return None
    key = _cache_key(callback)
    candidates = [ref() for ref in _latest_compiles(frame)]
    for entry in (*candidates, *entries_of(frame.f_code)):
        guards = getattr(entry, "guard_manager", None)
        is_ours = getattr(guards, "shared_key", None) == key
        if is_ours and matches(guards, frame.f_locals):
            found = placeholder_for(entry, matches if lasting else None)
            # An entry can be invalidated, and lose its code, while it is checked.
            if found.code is not None:
                return getattr(types, "wrap_guarded_code", lambda code: code)(found)
    return None


def _passes_inside_a_compile(guards: Any, f_locals: Any) -> bool:
    # Tensor guards see the dispatch key of Note [A compile's own generators].
    with key_included(False) as had_key:
        return had_key and _guards_pass(guards, f_locals)


def compile_once(callback: Any, frame: Any, frame_state: Any) -> Any:
    """Call callback._convert under the compile lock, unless the cache has the code."""
    drop_stale_key()
    if has_key():
        if found := find_cached(
            callback, frame, _passes_inside_a_compile, lasting=True
        ):
            return found
    # If one of these matches after the wait, it was a replaced function that failed it.
    failed = [e.code for e in entries_of(frame.f_code) if depths_replacing_functions]

    def convert() -> Any:
        first = next(iter(entries_of(frame.f_code)), None)
        return callback._convert(frame, first, frame_state)

    @with_dynamo_lock
    def find_or_convert() -> Any:
        if found := find_cached(callback, frame):
            if getattr(found, "guarded_code", found).code in failed:
                callback.guards_replaced_functions = True
            return found
        result = retry_if_disturbed(convert)
        _record(frame, _cache_key(callback), result)
        return result

    with key_included(False):
        return find_cached(callback, frame) or find_or_convert()


def wait_for_replaced_functions(callback: Any) -> None:
    """
    symbolic_trace and export replace functions such as math.sqrt and max, which fails
    the guards on them for as long as they run. A call that is known to have such guards
    waits before its lookup. If it waited in the callback, it would add a placeholder
    each time.
    """
    if getattr(callback, "guards_replaced_functions", False):
        wait_for_running_compile()
