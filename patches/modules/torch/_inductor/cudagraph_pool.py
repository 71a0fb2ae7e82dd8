"""
Note [A pool of CUDA graph trees]

A recording reads its inputs from fixed buffers and writes its outputs to fixed buffers, so
it can serve one caller at a time. Recording again for every thread would cost memory, and
a late capture disturbs other threads. So each device has a pool of *slots*, much like a
pool of connections. A slot is a tree manager with its recordings.

A caller keeps the slot that it used last, until another takes it. That is possible only
while no call runs there and nothing refers to its outputs, as a pending backward does.
Only a caller that finds none to take gets a new one.

The slot of a thread that has ended can always be taken. Where programs count on all threads
replaying one recording, that is with Inductor up to 2.12 and with backend="cudagraphs", so
can a *shared* slot: one that the main thread or an ended thread has made, or that was added
because the shared ones were busy. A worker that warms up by itself keeps its slot, so that
it need not record again when it first overlaps.

Where programs do not count on that, they count on a thread's memory being freed when it
ends. There a slot outlives its thread only if earlier threads ran the same functions on
the same few shapes, as they do in a server that starts a thread for each request.

A slot that others make unnecessary is closed once it has gone unused for a few calls. Each
time that this turns out to be premature, the pool waits longer.
"""

from __future__ import annotations

import itertools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor.cudagraph_callers import call_for, Caller, current_caller, local
from torch._inductor.cudagraph_slots import references, Slot
from torch._locks import process_lock
from torch.cuda._capture_locks import excluding_captures, is_capture_lock_held
from torch.utils._backward_threads import running_backwards


_INDUCTOR_SHARES = torch.__version__ < "2.13"
_FIRST_PATIENCE, _MOST_PATIENCE = 2, 8192  # In calls on the device.
_MOST_ABANDONED = 2  # Slots that are kept only for the results of ended threads.
_MOST_PENDING = 8  # The same, where a backward may still come. It can do without.
_MOST_VARIANTS = 16  # Of one function, in a slot that outlives its thread.


class Pool:
    """Its methods are called under process_lock(__name__)."""

    def __init__(self, device: int) -> None:
        self.device = device
        self.slots: list[Slot] = []
        self.stream: Any = None  # All of them warm up and record on it.
        # Calls are counted only while there are several slots.
        self.calls, self.next_trim = 0, 0
        self.patience, self.has_trimmed = _FIRST_PATIENCE, False
        # Slot.shapes() of the slots that were closed with their threads. Never mutated.
        self.recent_shapes: dict[int, frozenset[object]] = {}

    def lease(
        self, caller: Caller, key: object, is_inference: bool, can_share: bool
    ) -> Slot:
        """A slot for a caller that has none, to run the function that has this key."""
        has_shared = self.device in caller.slots and caller.slots[self.device].is_shared
        offered = [
            slot
            for slot in sorted(self.slots, key=lambda slot: key not in slot.recordings)
            if slot.holder is not None
            and (
                slot.holder.has_ended
                or (
                    can_share
                    and slot.is_shared
                    and (has_shared or key in slot.recordings)
                )
            )
        ]
        # A result that is kept would make a trainer record all of its graphs again.
        suitable = (
            slot
            for slot in offered
            if slot.holder.has_ended or not (is_inference and slot.is_training())
        )
        if slot := next((slot for slot in suitable if slot.try_take(caller)), None):
            slot.is_shared = can_share
        else:
            self._prepare_to_grow()
            is_shared = can_share and (
                caller.is_main or (is_inference and bool(offered))
            )
            self.slots.append(slot := Slot(self, caller, is_shared))
        slot.is_surplus = slot.is_shared and bool(self._shared_before(slot))
        slot.reusable_shapes = None if can_share else self.recent_shapes
        caller.slots[self.device], self.next_trim = slot, 0
        return slot

    def close_unless_reusable(self, slot: Slot, ending: Caller) -> None:
        """Unlike the other methods, this takes the lock itself."""
        with process_lock(__name__):
            known = slot.reusable_shapes
            if known is None or slot.holder is not ending or slot.awaits_backward():
                return
            shapes = slot.shapes()
            if slot.most_roots() <= _MOST_VARIANTS and all(
                ran <= known.get(key, frozenset()) for key, ran in shapes.items()
            ):
                return
            self.recent_shapes = recent = {**self.recent_shapes}
            for key, ran in shapes.items():
                both = ran | recent.get(key, frozenset())
                recent[key] = both if len(both) <= _MOST_VARIANTS else frozenset()
            slot.try_close()

    def _prepare_to_grow(self) -> None:
        ended = [slot for slot in self.slots if slot.holder and slot.holder.has_ended]
        pending = [slot for slot in ended if slot.awaits_backward()]
        abandoned = [slot for slot in ended if slot not in pending]
        for slot in abandoned[_MOST_ABANDONED:] + pending[_MOST_PENDING:]:
            slot.try_close()
        if self.has_trimmed:
            self.patience = min(4 * self.patience, _MOST_PATIENCE)
            self.has_trimmed = False

    def _shared_before(self, slot: Slot) -> list[Slot]:
        earlier = itertools.takewhile(lambda other: other is not slot, self.slots)
        return [other for other in earlier if other.is_shared]

    def move_forward(self, own: Slot, key: object) -> Slot:
        """Once a burst has passed, callers gather in the first slots and leave the rest."""
        caller, earlier = own.holder, self._shared_before(own)
        own.is_surplus = bool(earlier)
        earlier = [slot for slot in earlier if key in slot.recordings]
        if earlier and not own.has_trained and own.is_free():
            for slot in earlier:
                if not slot.is_training() and slot.try_take(caller):
                    caller.slots[self.device], self.next_trim = slot, 0
                    return slot
        return own

    def _is_unnecessary(self, slot: Slot) -> bool:
        if slot.holder is None or slot.holder.has_ended:
            others = [other for other in self.slots if other is not slot]
        elif slot.is_surplus and not slot.has_trained:
            others = self._shared_before(slot)
        else:
            return False
        return all(
            any(key in s.recordings for s in others) for key in [*slot.recordings]
        )

    def trim(self) -> None:
        self.next_trim = sys.maxsize
        for slot in self.slots[::-1]:
            if not self._is_unnecessary(slot):
                continue
            # Freeing graphs is not safe during a capture.
            if (
                self.calls - slot.last_call > self.patience
                and not is_capture_lock_held()
            ):
                has_ended = not slot.holder or slot.holder.has_ended
                is_abandoned = has_ended and not slot.awaits_backward()
                if (is_abandoned or slot.is_free()) and slot.try_close():
                    self.has_trimmed = True
                    continue
                slot.last_call = self.calls
            self.next_trim = min(self.next_trim, slot.last_call + self.patience + 1)


_pools: dict[int, Pool] = {}


def _pool(device: int) -> Pool:
    return _pools.get(device) or _pools.setdefault(device, Pool(device))


def held_slot(device: int) -> Slot | None:
    """The slot in which the caller's latest call ran, unless it has lost that since."""
    slot: Slot | None = (caller := current_caller()).slots.get(device)
    is_held = slot and slot.holder in (caller, None) and slot in slot.pool.slots
    return slot if is_held else None


def current_container(device: int) -> Any:
    if (slot := held_slot(device)) is None:
        with process_lock(__name__):
            slot = _pool(device).lease(current_caller(), None, False, _INDUCTOR_SHARES)
    return slot.container


def recording_stream(device: int, create: Callable[[], Any]) -> Any:
    """Streams come from a ring of 32, so each new one may be one that the program uses."""
    if (pool := _pool(device)).stream is None:
        pool.stream = create()
    return pool.stream


def prepare_to_record(device: int) -> None:
    """Another thread may have warmed up, and a capture cannot make a cuBLAS handle."""
    if (slot := held_slot(device)) and slot.has_changed_hands:
        if torch.cuda.is_initialized():
            with torch.cuda.device(device):
                torch.cuda.current_blas_handle()


def pooled(
    run: Callable[..., Any], options: dict[str, Any], marks: Any = None
) -> Callable[[Any], Any]:
    """Call run with the inputs, and with a dict for its recordings in the caller's slot."""
    key, device = weakref.ref(run), options["device_index"]
    is_backward, is_inference = options["is_backward"], options["is_inference"]
    # Only trees have marks, and only those of backend="cudagraphs" have no compile_id.
    can_share = _INDUCTOR_SHARES or (marks is not None and "compile_id" not in options)
    pool = _pool(device)
    slots = pool.slots
    is_cuda = torch.cuda.is_initialized()
    current_stream = torch._C._cuda_getCurrentRawStream if is_cuda else bool

    def call(inputs: Any) -> Any:
        caller = local.caller
        if is_backward or running_backwards:
            if (owner := current_caller()) is not caller:
                return call_for(owner, weak_call(), inputs, is_backward)  # type: ignore[arg-type]
        if (
            marks
            and not caller.marked_step
            and (marks.mark_step_counter or caller.followed_step)
        ):
            caller.follow_marks(marks.mark_step_counter)
        slot = caller.slots.get(device)
        while True:
            if slot is None or slot.holder is not caller or slot.is_surplus:
                with process_lock(__name__):
                    if slot is None or slot.holder is not caller:
                        slot = pool.lease(caller, key, is_inference, can_share)
                    elif is_inference:
                        slot = pool.move_forward(slot, key)
            try:
                with slot.running:
                    if slot.holder is not caller:
                        continue
                    if (recorded := slot.recordings.get(key)) is None:
                        until_freed = weakref.ref(run, slot.recordings.pop)
                        recorded = slot.recordings[until_freed] = {}
                        slot.has_trained |= not is_inference
                        pool.next_trim = 0
                    stream = current_stream(device)
                    if stream != slot.stream_handle or slot.follows_another:
                        slot.use_current_stream(stream)
                    if len(slots) > 1:
                        slot.last_call = pool.calls = pool.calls + 1
                        if pool.calls >= pool.next_trim:
                            with process_lock(__name__):
                                pool.trim()
                    return run(inputs, recorded)
            finally:
                if slot.holder is None:  # reset() found this call running.
                    with process_lock(__name__):
                        slot.try_close()

    # A cycle would keep the recordings after their function.
    weak_call = weakref.ref(call)
    return call


def pooled_without_trees(
    run: Callable[..., Any], **options: Any
) -> Callable[[Any], Any]:
    """Such a recording returns the same tensors each time, so their references are counted."""

    def run_and_count(inputs: Any, recorded: dict[str, Any]) -> Any:
        if "outputs" in recorded:
            # A new list refers to them before the slot is released.
            return [*run(inputs, recorded)]
        with excluding_captures(options["device_index"]):
            outputs = run(inputs, recorded)
        recorded.update(references=references(outputs), outputs=outputs)
        return [*outputs]

    return pooled(run_and_count, options)


def reset() -> None:
    """A slot in which a call runs is closed by that call. Others' results stay usable."""
    with process_lock(__name__):
        slots = [slot for pool in [*_pools.values()] for slot in pool.slots]
        for slot in slots:
            holder, slot.holder = slot.holder, None
            slot.try_close(keep_results=holder is not current_caller())
            slot.pool.patience, slot.pool.has_trimmed = _FIRST_PATIENCE, False
        if slots and hasattr(torch._C, "_set_cached_tensors_enabled"):
            # The switch is process-wide, and every recording that is left needs it on.
            torch._C._set_cached_tensors_enabled(any(p.slots for p in _pools.values()))
