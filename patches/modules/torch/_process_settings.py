"""
Note [Process-wide settings and compiles]

A compile ends by putting the default dtype and the like back to what they were when it
began. That is meant for its own changes, but also undoes those of other threads. So the
functions that change them say when they do, and the compile puts back what the program
set last. A graph that may have seen two values is right for neither, and is compiled again.

torch/__init__.py imports this before the rest of torch exists.
"""

import functools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch._locks import process_lock
from torch._scoped_state import skip_this_module_in_dynamo


_F = TypeVar("_F", bound="Callable[..., Any]")

skip_this_module_in_dynamo()


def _progress(thread: int) -> object:
    """This stays the same while a compile is inside one call of code that is not torch's."""
    frame = torch.utils._compile_waits.current_frame(thread)
    home = os.path.dirname(__file__) + os.sep
    while frame and not frame.f_code.co_filename.startswith(home):
        frame = frame.f_back
    # That code may itself trace, and then the counts of fake operators go up.
    return frame, frame and frame.f_lasti, dict(torch.utils._stats.simple_call_counter)


class _Watch:
    """What the rest of the program does to the settings during one compile."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.last_writes: dict[str, Callable[[], Any]] = {}
        # From before the first change: the settings, and how far the compile had got.
        self._before_change: Any = None

    @property
    def saw_change(self) -> bool:
        return self._before_change is not None

    def note(self, before: Any, progress: object) -> None:
        if self._before_change is None:
            self._before_change = None if before.check() else (before, progress)
        elif self._before_change[0].check():
            # They are as they were. The compile has seen nothing if it has stood still.
            if self._before_change[1] == _progress(self.thread):
                self._before_change = None


_watches: list[_Watch] = []


@contextmanager
def watch_settings() -> Iterator[_Watch]:
    """The caller holds the compile lock."""
    try:
        _watches.append(watch := _Watch())
        yield watch
    finally:
        _watches[:] = [other for other in _watches if other is not watch]


def _write(setting: str, write: Callable[[], Any]) -> Any:
    with process_lock(__name__):
        if not _watches or torch.utils._compile_lock.under_compile_lock():
            return write()
        before = torch._C._dynamo.guards.GlobalStateGuard()
        progress = {watch: _progress(watch.thread) for watch in _watches[:]}
        result = write()
        for watch in progress:
            watch.last_writes[setting] = write
            watch.note(before, progress[watch])
        return result


def changes_setting(setting: str) -> Callable[[_F], _F]:
    def decorate(fn: Any) -> Any:
        @functools.wraps(fn)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return _write(setting, functools.partial(fn, *args, **kwargs))

        wrapper._torchdynamo_inline = fn  # type: ignore[attr-defined]
        return wrapper

    return decorate


def restore_setting(setting: str, restore: _F) -> _F:
    """`restore`, for a compile to put a setting back without undoing others' writes."""

    def restore_or_repeat(*args: Any, **kwargs: Any) -> None:
        with process_lock(__name__):
            if write := _watches[-1].last_writes.get(setting):
                write()
            else:
                restore(*args, **kwargs)

    return restore_or_repeat  # type: ignore[return-value]
