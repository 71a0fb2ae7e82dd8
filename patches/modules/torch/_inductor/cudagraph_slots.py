"""One set of recordings on one device. See Note [A pool of CUDA graph trees]."""

from __future__ import annotations

import itertools
import sys
import threading
import weakref
from typing import Any

import torch
from torch.cuda._capture_locks import excluding_captures, is_external, wait_for_stream


def references(outputs: Any) -> list[tuple[int, int, int]]:
    """How often each tensor, and its memory, is referred to from Python and from C++."""
    return [
        (sys.getrefcount(x), x._use_count(), torch._C._storage_Use_Count(_storage(x)))
        for x in outputs
        if isinstance(x, torch.Tensor)
    ]


def _storage(x: torch.Tensor) -> int:
    return int(x.untyped_storage()._cdata)


def _static_outputs_are_live(recorded: dict[str, Any]) -> bool:
    """For a recording without trees, which returns the same tensors each time."""
    outputs, at_rest = recorded["outputs"], recorded["references"]
    is_dropped = [
        now[:2] == then[:2] for now, then in zip(references(outputs), at_rest)
    ]
    _detach([x for x in outputs if isinstance(x, torch.Tensor)], is_dropped)
    return bool(references(outputs) != at_rest)


def _detach(outputs: list[Any], is_dropped: list[bool]) -> None:
    """A dropped output would keep its backward, and so all that was saved for it."""
    for output in itertools.compress(outputs, is_dropped):
        if output.grad_fn is not None and not output._is_view():
            output.detach_()


def _is_held(node: Any, index: int) -> bool:
    """The manager's own test overlooks a reference from C++, such as a saved activation."""
    if node.get_output_refcount(index) > 2:
        return True
    return bool(node.cached_tensor_outputs[index]._use_count() > 1)


def _tree_has_live_outputs(manager: Any) -> bool:
    if manager is None or manager.current_node is None:
        return False
    for node in reversed([*manager.current_node._path_from_root]):
        cached = getattr(node, "cached_tensor_outputs", ())
        indices = [i for i in range(len(cached)) if cached[i] is not None]
        is_dropped = [not _is_held(node, i) for i in indices]
        _detach([cached[i] for i in indices], is_dropped)
        if any(_is_held(node, i) for i in indices):
            return True
    return any(manager.current_node.path_live_weakrefs())


def _forget_unrecorded_warm_ups(manager: Any) -> None:
    nodes = [*manager.get_roots()]
    for node in nodes:
        nodes += (child for children in node.children.values() for child in children)
    recorded = {node.wrapped_function.id for node in nodes}
    for function in {*manager.warmed_up_functions} - recorded:
        manager.warmed_up_functions.discard(function)


class Slot:
    def __init__(self, pool: Any, holder: Any, is_shared: bool) -> None:
        from torch._inductor.cudagraph_trees import TreeManagerContainer

        self.pool, self.container = pool, TreeManagerContainer(pool.device)
        # The caller that used it last, or None once it is to close.
        self.holder = holder
        self._past_holders = weakref.WeakSet([holder])
        self.is_shared = is_shared  # Whether it can be taken from a living thread.
        self.is_surplus = False  # Whether its holder should look for an earlier one.
        self.has_trained = self.has_changed_hands = False
        self.running = threading.RLock()
        self.last_call = pool.calls
        # What each function has recorded here, by a weak reference to the function.
        self.recordings: dict[Any, dict[Any, Any]] = {}
        # The shapes() with which it may outlive its thread, or None for any.
        self.reusable_shapes: dict[int, frozenset[object]] | None = None
        # The stream of the latest call, and whether that call was another caller's.
        self.stream: Any = None
        self.stream_handle: int | None = None  # The same, and quicker to compare.
        self.follows_another = False

    def shapes(self) -> dict[int, frozenset[object]]:
        """The dynamic sizes that each function has run with here, by its hash."""
        recordings = self.recordings.copy()
        return {hash(key): frozenset(ran) for key, ran in recordings.items()}

    def most_roots(self) -> int:
        """A function records again, for one shape, for each model that it is given."""
        roots = getattr(self.container.tree_manager, "roots", {})
        return max(map(len, roots.values()), default=0)

    def has_live_outputs(self) -> bool:
        """The caller holds `running`."""
        for recorded in [*self.recordings.values()]:
            if "outputs" in recorded and _static_outputs_are_live(recorded):
                return True
        return _tree_has_live_outputs(self.container.tree_manager)

    def is_training(self) -> bool:
        """Whether its latest call was a forward that records gradients, or a backward."""
        mode = getattr(self.container.tree_manager, "mode", None)
        return mode is not None and mode.name != "INFERENCE"

    def awaits_backward(self) -> bool:
        """The manager's flag stays set if a forward's results are dropped instead."""
        manager = self.container.tree_manager
        is_pending = manager and manager.running_forwards_with_pending_backwards
        return bool(is_pending) and not self.is_free()

    def try_lock(self) -> bool:
        """Acquire `running` if no call runs here, not even the calling thread's own."""
        return not self.running._is_owned() and self.running.acquire(False)  # type: ignore[attr-defined]

    def is_free(self) -> bool:
        if not self.try_lock():
            return False
        try:
            return not self.has_live_outputs()
        finally:
            self.running.release()

    def try_take(self, caller: Any) -> bool:
        if not self.try_lock():
            return False
        try:
            if self.holder is None or self.has_live_outputs():
                return False
            if (manager := self.container.tree_manager) is not None:
                # cuDNN keeps its benchmarks for each thread, and a capture cannot run them.
                if torch.backends.cudnn.benchmark and caller not in self._past_holders:
                    _forget_unrecorded_warm_ups(manager)
                manager.running_forwards_with_pending_backwards = False
            self.holder = caller
            self._past_holders.add(caller)
            self.has_changed_hands = self.follows_another = True
            return True
        finally:
            self.running.release()

    def use_current_stream(self, handle: int) -> None:
        """The last holder may still have work queued that reads the outputs."""
        if self.follows_another and self.stream_handle not in (None, handle):
            if is_external(self.stream):
                with excluding_captures(self.pool.device):
                    torch.cuda.synchronize(self.pool.device)
            else:
                wait_for_stream(self.pool.device, self.stream)
        if torch.cuda.is_initialized():
            self.stream = torch._C._cuda_getCurrentStream(self.pool.device)
        self.stream_handle, self.follows_another = handle, False

    def try_close(self, keep_results: bool = True) -> bool:
        """Free the recordings. Results that are still in use come to own their memory."""
        if not self.try_lock():
            return False
        try:
            self.holder = None
            if (manager := self.container.tree_manager) is not None:
                has_replayed = manager.path_state.name == "EXECUTION"
                if keep_results and has_replayed and _tree_has_live_outputs(manager):
                    # Only an allocation returns blocks that record_stream() held back.
                    torch.empty(1, device=torch.device("cuda", self.pool.device))
                    manager.apply_checkpoint_execution_state_in_allocator()
                manager.shutdown()
            self.container.tree_manager = None
            self.recordings.clear()
            self.pool.slots[:] = [slot for slot in self.pool.slots if slot is not self]
            return True
        finally:
            self.running.release()
