"""
Note [Captures and other threads]

Synchronizing a device invalidates any capture on it, whichever thread's. So each device has
a lock. It is held to capture, and by whatever in PyTorch synchronizes of its own accord:
the start of a capture, a CUDA graph's warm-up, and the benchmarks that tune a kernel.
Work that the holder starts, such as a backward pass, counts as holding it too.

torch.cuda imports this before torch.utils can be imported.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._locks import process_lock
from torch._scoped_state import Scope, ScopedVar, skip_this_module_in_dynamo


skip_this_module_in_dynamo()

_POLL_SECONDS = 0.05

# The devices whose locks the calling code holds.
_held = ScopedVar[frozenset[int]](frozenset())
_postponed: list[Callable[[], None]] = []


def _scopes_that_may_wait_for_us() -> list[Scope]:
    """Those of threads that want our compile lock, or this thread of autograd's."""
    waiting = []
    if torch.utils._compile_lock.under_compile_lock():
        waiting += [*torch.utils._compile_waits.waiters.values()]
    if torch._C._current_graph_task_id() != -1:
        waiting += [
            b.scopes for b in torch.utils._backward_threads.running_backwards[:]
        ]
    return [scope for scopes in waiting for scope in scopes]


def _wait_for(lock: Any, device: int) -> bool:
    """Acquire it, or return False where that would be a deadlock."""
    while not lock.acquire(timeout=_POLL_SECONDS):
        if any(device in s.get(_held, ()) for s in _scopes_that_may_wait_for_us()):
            return False
    return True


@contextlib.contextmanager
def excluding_captures(*devices: int) -> Iterator[None]:
    """On these devices and the current one, which torch.cuda.synchronize() acts on."""
    if not torch.cuda.is_initialized():
        yield
        return
    wanted = {*devices, torch.cuda.current_device()}
    with contextlib.ExitStack() as stack:
        stack.callback(_call_postponed)
        for device in sorted(wanted - _held.get()):
            lock = process_lock((__name__, device))
            if lock.acquire(False) or _wait_for(lock, device):
                stack.callback(lock.release)
                stack.enter_context(_held.scope(_held.get() | {device}))
        yield


def is_capture_lock_held() -> bool:
    """By any thread, on any device."""
    return bool(_held.open_scopes)


def call_between_captures(fn: Callable[[], None]) -> None:
    """Now, or else in the thread that releases the last capture lock. It never waits."""
    _postponed.append(fn)
    _call_postponed()


def _call_postponed() -> None:
    while not is_capture_lock_held():
        try:
            fn = _postponed.pop()
        except IndexError:
            return
        fn()


def benchmark_excluding_captures(make: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that returns a benchmark."""
    return functools.wraps(make)(lambda *a, **kw: excluding_captures()(make(*a, **kw)))


def holds_capture_lock(cls: Any) -> Any:
    """For torch.cuda.graph."""
    enter, leave = cls.__enter__, cls.__exit__

    @functools.wraps(enter)
    def __enter__(self: Any) -> Any:
        # The default mode forbids other threads to allocate on any device.
        everywhere = self.capture_error_mode == "global"
        devices = range(torch.cuda.device_count()) if everywhere else ()
        with contextlib.ExitStack() as stack:
            own = self.capture_stream.device_index
            stack.enter_context(excluding_captures(own, *devices))
            result = enter(self)
            self._capture_lock = stack.pop_all()
        return result

    @functools.wraps(leave)
    def __exit__(self: Any, *args: Any) -> Any:
        with vars(self).pop("_capture_lock", contextlib.nullcontext()):
            return leave(self, *args)

    cls.__enter__, cls.__exit__ = __enter__, __exit__
    return cls


@functools.cache
def capture_stream(device: int) -> Any:
    """torch.cuda.graph's default on a device other than that of its first capture."""
    return torch.cuda.Stream(device)


def capture_begin_lock() -> Any:
    """Held for the instant in which a stream starts to be captured."""
    return process_lock(__name__)


def is_external(raw_stream: tuple[int, int, int]) -> bool:
    """Its owner may destroy it at any time. Its id is its address, and others' are 0 or odd."""
    return raw_stream[0] != 0 and raw_stream[0] % 2 == 0


def wait_for_stream(device: int, raw_stream: tuple[int, int, int]) -> None:
    """
    Make the current stream wait for one that torch._C._cuda_getCurrentStream returned.
    To wait for a stream that is being captured is to join its capture. There is no need:
    its earlier work ended when the capture began.
    """
    names = ("stream_id", "device_index", "device_type")
    earlier = torch.cuda.Stream(**dict(zip(names, raw_stream)))
    with capture_begin_lock():
        with torch.cuda.stream(earlier):
            if torch.cuda.is_current_stream_capturing():
                return
        torch.cuda.current_stream(device).wait_stream(earlier)
