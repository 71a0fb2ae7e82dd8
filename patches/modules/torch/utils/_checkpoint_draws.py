"""
Note [Drawing the same numbers in a recomputation]

A checkpoint saves the generators' states before its forward, and recomputes in a fork
that starts from them, see Note [Sharing the default generators]. That is not enough if
another thread drew between two draws of the forward. So once a forward has been disturbed,
it notes the state at each of its draws, and the recomputation jumps there.

The checkpointed code may also have its numbers drawn by a *helper*: a thread that is older
than the checkpoint, and gets requests through a queue. At the gate it looks just like an
unrelated thread. So the forward notes the outside draws too. If a like one comes during the
recomputation, it waits. Should the recomputation end, it was unrelated and gets new numbers.
Should the recomputation stand still, it is taken for a helper and gets the forward's.
Either finding is remembered, so that the thread need not wait as long again.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import _generator_gates
from torch._generator_gates import Draw, Fork, Gate, gate_of, READ, Region, watchers
from torch._private_generators import uses_clones
from torch._scoped_state import skip_this_module_in_dynamo
from torch.utils import _compile_waits


skip_this_module_in_dynamo()

# How long a recomputation must stand still before an outside draw counts as its helper's.
_STILL_SECONDS, _STILL_SECONDS_FOR_KNOWN_HELPER = 1.0, 0.01
# It stands still if it uses less than this share of a processor, as polling does,
_IDLE_SHARE = 0.03
# or if it has kept an outside draw waiting for this long, as a busy loop would.
_LONGEST_SECONDS = 30.0
# A state takes 5 kB. A helper that draws more often continues from its last noted one.
_MOST_OUTSIDE_DRAWS = 1024


class _Findings(threading.local):
    """What waiting has shown about the calling thread."""

    def __init__(self) -> None:
        self.is_helper = False
        self.unrelated_draws: collections.deque[Any] = collections.deque(maxlen=64)


_findings = _Findings()


def _refusal(gate: Gate, reason: str) -> RuntimeError:
    return RuntimeError(
        "A checkpoint cannot draw the same random numbers again, because another thread "
        f"used the generator of {gate.generator.device} meanwhile, and {reason}. Give "
        "each thread its own device, or keep that draw outside the checkpoint."
    )


class _OutsideDraw(NamedTuple):
    """One that a thread other than the forward's own has made."""

    thread: int
    state: Any
    was_counted: bool  # Whether it was one of the forward's draws as well.


class _Checkpointed(Region):
    def __init__(self) -> None:
        super().__init__()
        self._counts: dict[Any, int] = {}
        # The ranges of offsets that were drawn without passing a CUDA generator's gate.
        self.bypasses: set[tuple[Gate, int, int]] = set()

    def __enter__(self) -> Any:
        super().__enter__()
        watchers.append(self)
        return self

    def __exit__(self, *exc_info: object) -> None:
        super().__exit__()
        if self in watchers:
            watchers.remove(self)

    def _count(self, draw: Draw) -> tuple[Gate, object, int]:
        gate, op, _ = draw
        count = self._counts[gate, op] = self._counts.get((gate, op), 0) + 1
        return gate, op, count

    def is_helped_by(self, draw: Draw, regions: tuple[Region, ...]) -> bool:
        return False

    def before_outside_draw(self, draw: Draw, regions: tuple[Region, ...]) -> None:
        pass

    def before_outside_write(self, gate: Gate, is_seed: bool) -> None:
        pass

    def note_bypass(self, gate: Gate, start: int, end: int) -> None:
        self.bypasses.add((gate, start, end))


class Forward(_Checkpointed):
    def __init__(self) -> None:
        super().__init__()
        self.notes: dict[Any, Any] = {}
        self.outside: dict[Draw, list[_OutsideDraw]] = {}
        self._thread = threading.get_ident()
        self.disturbed: set[Gate] = set()
        self._outside_count = 0

    def could_be_helped_from(self, regions: tuple[Region, ...]) -> bool:
        """A thread that is in a fork or checkpoint of its own draws for itself."""
        return not regions or regions[0] in self.outer

    def before_draw(self, draw: Draw) -> None:
        gate, counted = draw[0], self._count(draw)
        if self.is_disturbed(gate):
            self.notes[counted] = gate.generator.get_state()
        # A thread that the forward has started is an older one for the recomputation.
        if threading.get_ident() != self._thread:
            self._note_outside(draw, was_counted=True)

    def before_outside_draw(self, draw: Draw, regions: tuple[Region, ...]) -> None:
        if self.could_be_helped_from(regions):
            self._note_outside(draw, was_counted=False)

    def _note_outside(self, draw: Draw, was_counted: bool) -> None:
        self._outside_count += 1
        if self._outside_count <= _MOST_OUTSIDE_DRAWS:
            state = draw[0].generator.get_state()
            note = _OutsideDraw(threading.get_ident(), state, was_counted)
            self.outside.setdefault(draw, []).append(note)

    def __exit__(self, *exc_info: object) -> None:
        super().__exit__()
        for gate in [*_generator_gates.gates.values()]:
            if self.is_disturbed(gate):
                self.disturbed.add(gate)
            # With no lock, to wait for no other device. A false range excuses nothing.
            if (start := gate.offset) is not None and not gate.is_capturing():
                if (end := gate.generator.get_offset()) != start:
                    self.note_bypass(gate, start, end)

    def is_incomplete(self) -> bool:
        return self._outside_count > _MOST_OUTSIDE_DRAWS


def _processor_seconds(native_id: int) -> float:
    """That a thread has used. pthread_getcpuclockid would crash on a greenlet's id."""
    try:
        return time.clock_gettime(~native_id << 3 | 6)  # Linux's clock for that thread.
    except (AttributeError, OSError):
        return 0.0


class Recomputation(_Checkpointed):
    """Made inside the fork that rewinds the generators."""

    hides_draws = True

    def __init__(self, forward: Forward) -> None:
        super().__init__()
        self._forward = forward
        self._rewound = self.outer[0].states if self.outer else {}
        self._helpers: set[int] = set()
        # The thread that has just seeded the program's state of each generator.
        self._seeders: dict[Gate, int | None] = {}
        self._outside: dict[Draw, list[_OutsideDraw]] = {}
        self._ended: Any = None
        # Outside of a backward pass no gradient depends on it, so nobody need repeat.
        if forward.outside and torch._C._current_graph_task_id() != -1:
            self._outside = {
                draw: [*notes] for draw, notes in forward.outside.copy().items()
            }
            self._ended = threading.Event()
            self._ident = threading.get_ident()
            self._native_id = threading.get_native_id()

    def _jump(self, gate: Gate, state: Any) -> None:
        gate.generator.set_state(state)
        gate.passes += 1  # This disturbs the forwards of nested checkpoints.

    def before_draw(self, draw: Draw) -> None:
        gate, state = draw[0], self._forward.notes.get(self._count(draw))
        if state is not None and gate in self._rewound:
            self._jump(gate, state)

    def before_outside_write(self, gate: Gate, is_seed: bool) -> None:
        self._seeders[gate] = threading.get_ident() if is_seed else None

    def is_helped_by(self, draw: Draw, regions: tuple[Region, ...]) -> bool:
        if not (self._outside and draw[0] in self._rewound):
            return False
        if not self._forward.could_be_helped_from(regions):
            return False
        # What a thread draws from a seed of its own is the same every time.
        if self._seeders.get(draw[0]) == threading.get_ident():
            return False
        if threading.get_ident() not in self._helpers:
            if not self._outside.get(draw) or draw in _findings.unrelated_draws:
                return False
            if not self._stands_still(draw):
                return False
            self._helpers.add(threading.get_ident())
        return bool(self._outside.get(draw)) or self._forward.is_incomplete()

    def _stands_still(self, draw: Draw) -> bool:
        is_known = _findings.is_helper
        seconds = _STILL_SECONDS_FOR_KNOWN_HELPER if is_known else _STILL_SECONDS
        waited = 0.0
        while True:
            before = _processor_seconds(self._native_id)
            if self._ended.wait(seconds):
                _findings.is_helper = False
                _findings.unrelated_draws.append(draw)
                return False
            if not _compile_waits.is_compiling_or_waiting(self._ident):
                used = _processor_seconds(self._native_id) - before
                waited += seconds
                if used < _IDLE_SHARE * seconds or waited >= _LONGEST_SECONDS:
                    _findings.is_helper = True
                    return True

    def before_helpers_draw(self, draw: Draw) -> None:
        if notes := self._outside.get(draw):
            # A pool may give the job to another of its workers this time.
            threads, me = [note.thread for note in notes], threading.get_ident()
            note = notes.pop(threads.index(me) if me in threads else 0)
            self._jump(draw[0], note.state)
            if note.was_counted:
                self._count(draw)

    def note_bypass(self, gate: Gate, start: int, end: int) -> None:
        forward_had_any = any(bypass[0] is gate for bypass in [*self._forward.bypasses])
        if forward_had_any or gate.loaded is self.outer[0]:
            super().note_bypass(gate, start, end)

    def __exit__(self, *exc_info: object) -> None:
        try:
            for gate in [*self._rewound]:
                if gate.is_cuda:
                    gate.run(READ, bool)  # This finds a bypass after the last draw.
        finally:
            super().__exit__()
            if self._ended:
                self._ended.set()
        # One that stops early ends in an exception, so this is checked then too.
        for gate, start, end in [*self.bypasses]:
            was_disturbed = gate in self._forward.disturbed or self.is_disturbed(gate)
            if gate in self._rewound and was_disturbed:
                earlier = [*self._forward.bypasses]
                if not any((g, s) == (gate, start) and e >= end for g, s, e in earlier):
                    raise _refusal(gate, "an extension drew from it directly")


class CheckpointDraws:
    """What a checkpoint needs besides the first states. Make it before reading those."""

    def __init__(self, preserve_rng_state: bool) -> None:
        self._forward = None
        if preserve_rng_state and not uses_clones():
            _generator_gates.install()
            self._forward = Forward()

    def forward(self) -> Any:
        return self._forward or contextlib.nullcontext()

    def recomputation(self) -> Any:
        if self._forward is None or uses_clones():
            return contextlib.nullcontext()
        return Recomputation(self._forward)


def one_thread_per_backward(unpack: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Two of autograd's threads would both recompute a checkpoint that spans two devices."""
    locks: dict[int, Any] = {}

    def unpack_exclusively(holder: Any) -> Any:
        with locks.setdefault(torch._C._current_graph_task_id(), threading.RLock()):
            return unpack(holder)

    return functools.wraps(unpack)(unpack_exclusively)


def as_one_draw(device_type: str | None = None) -> Callable[..., Any]:
    """
    For a compiled checkpoint's kernels, which save or swap a generator's state around one
    operator. With no device type, the generator is that of the argument `rng_state`.
    """

    def run(kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        device = torch.device(device_type or kwargs["rng_state"].device)
        is_traced = uses_clones() or torch._C._len_torch_dispatch_stack()
        if is_traced or device.type not in ("cpu", "cuda"):
            return kernel(*args, **kwargs)
        _generator_gates.install()
        index = torch.cuda.current_device() if device_type == "cuda" else device.index
        rewinds = isinstance(args[0], torch.Tensor)  # Then the operator comes second.
        gate, op = gate_of(index), args[rewinds]
        if device_type is None or getattr(op, "namespace", None) in ("aten", "prims"):
            return gate.run(op, kernel, *args, **kwargs)
        # The program's own operator may wait for another thread, so it holds no gate.
        with Fork([index]) if rewinds else Region() as region:
            result = kernel(*args, **kwargs)
        if region.is_disturbed(gate) and not rewinds:
            raise _refusal(gate, f"that was during {op}")
        return result

    def decorate(kernel: Callable[..., Any]) -> Callable[..., Any]:
        return functools.wraps(kernel)(lambda *a, **kw: run(kernel, *a, **kw))

    return decorate


def one_call_at_a_time(has_generators: object) -> Callable[..., Any]:
    """For a compiled forward or backward, whose own generators all its callers share."""

    def decorate(fn: Callable[..., Any]) -> Callable[..., Any]:
        lock = threading.RLock()

        def exclusively(*args: Any) -> Any:
            with lock:
                return fn(*args)

        return functools.wraps(fn)(exclusively) if has_generators else fn

    return decorate


def must_save_generators(forward: int, next_backward: int) -> bool:
    """Another thread's backward may come first, but a capture cannot read the state."""
    is_capturing = (
        torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    )
    return forward != next_backward or not is_capturing
