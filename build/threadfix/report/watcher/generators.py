"""Count the compiles during which other threads drew from a generator that stock then restores.

On the full tier, a compile draws from a copy, which is what get_rng_state() shows it. So if
the real generator has moved and differs from that, another thread drew. Below that tier all threads
share the generator, and nothing is counted.
"""

import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any

from .records import Kind, Recorder
from .wrapping import End


def _state(get: Callable[[], Any]) -> bytes:
    import torch

    # Read from memory, since the compile's modes would see any operator.
    with torch._C.DisableTorchFunction():
        state = get()
        return ctypes.string_at(state.data_ptr(), state.numel())


class _Generator:
    def __init__(self, device: str, real: Any, get_own: Callable[[], Any]) -> None:
        self.device, self._real, self._get_own = device, real, get_own
        self._first = _state(real.get_state)

    def was_moved_by_others(self) -> bool:
        real = _state(self._real.get_state)
        return real != self._first and real != _state(self._get_own)


def _restored(device_type: str | None, device_index: int | None) -> list[_Generator]:
    import torch

    found = [_Generator("cpu", torch.default_generator, torch.random.get_rng_state)]
    if device_type in (None, "cuda") and torch.cuda.is_initialized():
        index = torch.cuda.current_device() if device_index is None else device_index
        get_own = functools.partial(torch.cuda.random.get_rng_state, index)
        found.append(_Generator(f"cuda:{index}", torch.cuda.default_generators[index], get_own))
    return found


class _Current(threading.local):
    devices: set[str] | None = None  # Those on which others drew during this thread's compile.


class Generators:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._current = _Current()

    def begin_compile(self, *_: object, **__: object) -> End | None:
        """A compile saves and restores the generators many times over, and counts once."""
        if self._current.devices is not None:
            return None
        devices = self._current.devices = set[str]()

        def end() -> None:
            self._current.devices = None
            if devices:
                threads = {threading.current_thread().name}
                self._recorder.add(Kind.REWIND, {"compiling threads": threads, "devices": devices})

        return end

    def begin_saved(self, device_type: str | None = None, device_index: int | None = None) -> End:
        """For the stretch between saving the generators and restoring them."""
        generators = _restored(device_type, device_index)
        end_compile = self.begin_compile()
        devices = self._current.devices
        assert devices is not None

        def end() -> None:
            devices.update(each.device for each in generators if each.was_moved_by_others())
            if end_compile:
                end_compile()

        return end
