"""
Note [Resetting caches that are in use]

The native frame evaluator holds bare pointers into a code object's cache while it checks
guards and while it runs Dynamo's callback. Both can let other threads run, and nothing
marks the first. So caches are freed only while no other thread is in a compiled call.
Otherwise they stay where they are, and each of their entries is made never to match.
"""

from __future__ import annotations

import gc
import itertools
import sys
import threading
import weakref
from types import CodeType, FrameType
from typing import Any

from torch._C._dynamo import eval_frame as native

from . import eval_frame, types
from .device_limits import forget_devices
from .placeholder_entries import PlaceholderGuards, without_placeholders


# Left for the next reset. A compile that had just ended may also add an entry to them.
_not_freed: list[weakref.ref[CodeType]] = []


def _is_in_compiled_call(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_globals is not vars(eval_frame):
        frame = frame.f_back
    return frame is not None


def _contents(codes: list[CodeType]) -> list[object]:
    precompiled: Any = getattr(native, "_debug_get_precompile_entries", lambda _: [])
    return [
        getattr(entry, name, None)
        for code in codes
        for entry in (*native._debug_get_cache_entry_list(code), *precompiled(code))
        for name in ("guard_manager", "code", "backend")
    ]


def _free_if_unused(codes: list[CodeType]) -> bool:
    contents: list[object] = []
    checked: dict[int, Any] = {threading.get_ident(): sys._getframe()}
    # Before Python 3.11.9, a collection inside of _current_frames can deadlock too.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        while True:
            frames = sys._current_frames()
            new = [f for thread, f in frames.items() if checked.get(thread) is not f]
            if any(map(_is_in_compiled_call, new)):
                return False
            checked = frames
            # No finalizer may run, and let a thread in, while a cache is half freed.
            contents = contents or _contents(codes)
            # These iterators are consumed in one C call, which holds the GIL. So no thread
            # can enter a compiled call between the last check and reset_code.
            unmoved = map(frames.__eq__, itertools.starmap(sys._current_frames, [()]))
            batches = itertools.compress([codes], unmoved)
            if list(map(native.reset_code, itertools.chain.from_iterable(batches))):
                return True
    finally:
        if was_collecting:
            gc.enable()
        frames = checked = {}  # They refer to this frame, which would be a cycle.


def _empty(code: CodeType) -> None:
    for entry in without_placeholders(native._debug_get_cache_entry_list(code)):
        guards = entry.guard_manager
        if (cache := getattr(guards, "extra_state", None)) is not None:
            placeholder: Any = PlaceholderGuards()
            placeholder.replaces = guards  # Which a thread may be evaluating.
            cache.invalidate(entry, placeholder)
    # 2.6 has no way to take back a decision to skip the code.
    if hasattr(native, "set_code_exec_strategy"):
        default = types.FrameAction.DEFAULT
        native.set_code_exec_strategy(code, types.FrameExecStrategy(default, default))
    if hasattr(native, "_reset_precompile_entries"):
        native._reset_precompile_entries(code)


def reset_caches(codes: list[CodeType]) -> None:
    """The caller holds the compile lock."""
    earlier = [code for ref in _not_freed if (code := ref())]
    codes = [*{id(code): code for code in codes + earlier}.values()]
    _not_freed.clear()
    if codes and not _free_if_unused(codes):
        forget_devices()
        _not_freed.extend(map(weakref.ref, codes))
        for code in codes:
            _empty(code)
