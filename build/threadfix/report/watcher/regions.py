"""Count the checkpoints and fork_rng blocks during which another thread drew.

The full tier calls both *regions*, and makes each draw pass a *gate* while there are any. See
Note [Sharing the default generators] in patches/modules/torch/_generator_gates.py.
"""

import os
import threading
from dataclasses import dataclass
from typing import Any

from .records import Kind, Recorder
from .wrapping import End


@dataclass
class _Use:
    """One checkpoint, with its recomputations, or one fork."""

    what: str
    thread_name: str
    counted: bool = False


class Regions:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._open: dict[Any, tuple[_Use, threading.Thread]] = {}
        os.register_at_fork(after_in_child=self._open.clear)

    def enter_fork(self, fork: Any) -> None:
        if not fork.hides_draws:  # Those are a compile's.
            thread = threading.current_thread()
            self._open[fork] = _Use("forks", thread.name), thread

    def enter_forward(self, forward: Any) -> None:
        thread = threading.current_thread()
        forward.watched = _Use("checkpoints", thread.name)
        self._open[forward] = forward.watched, thread

    def enter_recomputation(self, recomputation: Any) -> None:
        """It runs in a fork, which is the checkpoint's and not one more."""
        if recomputation.outer and (fork := recomputation.outer[0]) in self._open:
            self._open[fork] = recomputation._forward.watched, threading.current_thread()

    def leave(self, region: Any, *_: object) -> End:
        return lambda: self._open.pop(region, None)

    def pass_gate(self, gate: Any, op: object, /, *_: object, **__: object) -> None:
        if not self._open:
            return
        from torch._generator_gates import READ, WRITE, Fork, current_regions

        if op is READ or op is WRITE:
            return
        # Autograd's threads, and those that were started inside a region, are inside it too.
        inside, thread = current_regions.get(), threading.current_thread()
        for region, (use, owner) in self._open.copy().items():
            is_affected = not isinstance(region, Fork) or gate in region._gates
            if is_affected and region not in inside and thread is not owner:
                details = {
                    f"threads with {use.what}": [use.thread_name],
                    "threads that drew meanwhile": [thread.name],
                    "devices": [str(gate.generator.device)],
                }
                count, use.counted = int(not use.counted), True
                self._recorder.add(Kind.OVERLAP, details, count)
