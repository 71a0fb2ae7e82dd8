"""
Note [Restoring process-wide state]

A compile saves the random generators and some settings, and puts them back when it
ends. They are process-wide, so that also undoes what other threads did in the
meantime: they draw the same dropout masks again. Nothing tells whose change is whose.
Therefore:

- The state is put back only if no other thread could have changed it.
- The compiler's own draws must not count on that, and use the scratch generators here.
"""

from __future__ import annotations

import copy
import gc
import random
import sys
import threading
from typing import Any, TYPE_CHECKING

import torch
from torch.utils._compile_lock import compile_lock


if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType


# PyTorch starts these threads behind the back of a single-threaded program. They run
# no user code. Pools are known by their name, the rest by where they start.
_HELPER_NAME = "Inductor"
_HELPER_MODULES = (
    "multiprocessing.queues",
    "torch._inductor.compile_worker.",
    "torch._subclasses.",
    "torch.utils.data._utils.pin_memory",
    "tqdm._monitor",
)


def _is_helper(thread: threading.Thread) -> bool:
    entry = getattr(thread, "_target", None) or thread.run
    module = getattr(entry, "__module__", None) or ""
    return thread.name.startswith(_HELPER_NAME) or module.startswith(_HELPER_MODULES)


def _other_threads_frames() -> dict[int, FrameType]:
    # Up to 3.11 the call can collect garbage while it holds a lock that other threads
    # wait for with the GIL held, which deadlocks as soon as a finalizer yields.
    pause_gc = sys.version_info < (3, 12) and gc.isenabled()
    if pause_gc:
        gc.disable()
    try:
        frames = sys._current_frames()
    finally:
        if pause_gc:
            gc.enable()
    # Kept in a local, our own frame would be a reference cycle.
    del frames[threading.get_ident()]
    return frames


def is_only_thread() -> bool:
    """Whether the program has a single thread, apart from PyTorch's helpers."""
    ident = threading.get_ident()
    # A dummy can outlive the native thread that it stands for.
    threads = [
        t for t in threading.enumerate() if not isinstance(t, threading._DummyThread)
    ]
    known = {thread.ident for thread in threads}
    others = sum(t.ident != ident and not _is_helper(t) for t in threads)
    # An autograd thread stands in for the thread that waits in backward().
    allowed = int(ident not in known and torch._C._current_graph_task_id() != -1)
    if others > allowed:
        return False
    # The threading module does not know of threads that were started without it.
    others += sum(
        other not in known
        and not frame.f_globals.get("__name__", "").startswith(_HELPER_MODULES)
        for other, frame in _other_threads_frames().items()
    )
    return others <= allowed


class ThreadWatch:
    """Tells whether the program stayed single-threaded from now until stop()."""

    def __init__(self) -> None:
        self._began_alone = is_only_thread()
        self._started: list[threading.Thread] = []
        self._prior_hook = threading._profile_hook  # type: ignore[attr-defined]
        if self._began_alone:
            # The one way to hear of a thread that is over again before stop().
            threading.setprofile(self._on_thread_start)

    def _on_thread_start(self, frame: FrameType, event: str, arg: Any) -> None:
        self._started.append(threading.current_thread())
        sys.setprofile(self._prior_hook)
        if self._prior_hook is not None:
            self._prior_hook(frame, event, arg)

    def stop(self) -> bool:
        if not self._began_alone:
            return False
        if threading._profile_hook == self._on_thread_start:  # type: ignore[attr-defined]
            threading.setprofile(self._prior_hook)
        return is_only_thread() and all(
            thread.is_alive() or thread.name.startswith(_HELPER_NAME)
            for thread in self._started
        )


def scratch_generator(device: str | torch.device) -> dict[str, torch.Generator]:
    """Arguments for a random op with which a compile makes up example data."""
    device = torch.device(device)
    if not compile_lock.held() or is_only_thread():
        return {}
    if device.type == "cpu" or (device.type == "cuda" and torch.cuda.is_available()):
        return {"generator": torch.Generator(device)}
    return {}


def with_scratch_random(fn: Callable[..., Any]) -> Callable[..., Any]:
    """A function of the random module, for a compile to get an example value from."""
    generator = getattr(fn, "__self__", None)
    if generator is not random._inst or is_only_thread():  # type: ignore[attr-defined]
        return fn
    return getattr(copy.copy(generator), fn.__name__)
