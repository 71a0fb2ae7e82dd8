"""
Note [CUDA graphs belong to a thread]

A recording reads its inputs from fixed buffers and writes its outputs to fixed buffers,
which the next generation reuses. So each thread has recordings and generations of its
own. A backward belongs to the thread that called backward(), and not to the autograd
thread that runs it: that one serves every caller on its device.
"""

from __future__ import annotations

import threading
import weakref
from typing import Any, TYPE_CHECKING

from torch._dynamo.mutation_guard import latest_call


if TYPE_CHECKING:
    from .cudagraph_trees import TreeManagerContainer


class _Lifetime:
    """Held by nothing but a threading.local, so that it dies with its thread."""


_local = threading.local()

# The outputs of a replay do not own their memory, and a thread's results outlive the
# thread. Its recordings are kept here until nothing uses their outputs.
_recorders: set[ThreadState] = set()
_recorders_lock = threading.RLock()


class ThreadState:
    """Made in the thread that it describes, and then shared with its backward."""

    def __init__(self, containers: dict[int, TreeManagerContainer]) -> None:
        self.containers = containers
        self._lifetime = weakref.ref(vars(_local).setdefault("lifetime", _Lifetime()))
        # MarkStepBox's counter as of this thread's latest mark_step_begin(), or 0.
        self.marked_step = 0
        # Unlike the threading.local itself, its dict reads the same from any thread.
        self._latest_call = vars(latest_call)

    def generation(self) -> int:
        return self.marked_step or self._latest_call.get("generation", 0)

    def _is_finished(self) -> bool:
        if self._lifetime() is not None:
            return False
        managers = [c.tree_manager for c in self.containers.values()]
        nodes = [manager.current_node for manager in managers if manager is not None]
        return all(node is None or node.all_outputs_are_dead() for node in nodes)

    def _release(self) -> None:
        for container in self.containers.values():
            if (manager := container.tree_manager) is not None:
                manager.shutdown()
        self.containers.clear()


class Recordings:
    """One compiled graph's recordings: a dict for each thread."""

    def __init__(self) -> None:
        self._by_thread: weakref.WeakKeyDictionary[ThreadState, dict[Any, Any]] = (
            weakref.WeakKeyDictionary()
        )

    def of(self, thread: ThreadState) -> dict[Any, Any]:
        recorded = self._by_thread.get(thread)
        if recorded is None:
            with _recorders_lock:
                for finished in [t for t in _recorders if t._is_finished()]:
                    _recorders.discard(finished)
                    finished._release()
                _recorders.add(thread)
                recorded = self._by_thread.setdefault(thread, {})
        return recorded
