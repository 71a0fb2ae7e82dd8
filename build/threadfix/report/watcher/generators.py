"""Count the compiles during which other threads drew from a generator that stock then restores.

On the full tier, a compile draws from a copy, which is what get_rng_state() shows it. So if
the real generator has moved and differs from that, another thread drew. Below that tier all threads
share the generator, and the most that can be said is that it moved while another thread ran.
"""

import ctypes
import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .activity import OtherThreads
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

    def has_moved(self) -> bool:
        return _state(self._real.get_state) != self._first

    def is_shared(self) -> bool:
        return _state(self._get_own) == _state(self._real.get_state)


def _restored(device_type: str | None, device_index: int | None) -> list[_Generator]:
    import torch

    found = [_Generator("cpu", torch.default_generator, torch.random.get_rng_state)]
    if device_type in (None, "cuda") and torch.cuda.is_initialized():
        index = torch.cuda.current_device() if device_index is None else device_index
        get_own = functools.partial(torch.cuda.random.get_rng_state, index)
        found.append(_Generator(f"cuda:{index}", torch.cuda.default_generators[index], get_own))
    return found


@dataclass
class _Compile:
    kind: Kind | None = None
    devices: set[str] = field(default_factory=set)
    threads: set[str] = field(default_factory=set)


class _Current(threading.local):
    compile: _Compile | None = None


class Generators:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._current = _Current()

    def begin_compile(self, *_: object, **__: object) -> End | None:
        """A compile saves and restores the generators many times over, and counts once."""
        if self._current.compile is not None:
            return None
        self._current.compile = found = _Compile()

        def end() -> None:
            self._current.compile = None
            if found.kind is not None:
                details = {
                    "compiling threads": {threading.current_thread().name},
                    "threads that ran meanwhile": found.threads,
                    "devices": found.devices,
                }
                self._recorder.add(found.kind, details)

        return end

    def begin_saved(self, device_type: str | None = None, device_index: int | None = None) -> End:
        """For the stretch between saving the generators and restoring them."""
        generators = _restored(device_type, device_index)
        others = OtherThreads()
        end_compile = self.begin_compile()
        found = self._current.compile or _Compile()

        def end() -> None:
            try:
                for generator in filter(_Generator.has_moved, generators):
                    shared = generator.is_shared()
                    # Some sandboxes' clocks are too coarse to show a short run.
                    if threads := others.that_ran() or (not shared and others.that_existed()):
                        if found.kind is not Kind.REWIND:
                            found.kind = Kind.POSSIBLE_REWIND if shared else Kind.REWIND
                        found.devices.add(generator.device)
                        found.threads |= threads
            finally:
                others.close()
                if end_compile:
                    end_compile()

        return end
