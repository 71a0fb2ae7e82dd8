"""
set_stance is a function, which sets the stance for the whole process, and also a
context manager and a decorator, which set it for the calling thread. It has to act in
its constructor, before it can tell from __enter__ which of these it is.
"""

from __future__ import annotations

import threading
import types
from typing import TYPE_CHECKING

from torch.utils import _thread_local, _thread_local_method
from torch.utils._thread_local import current_overrides, override, UndoStacks

from .eval_frame import _check_stance_can_change, _set_stance, _stance_var, skip_code


if TYPE_CHECKING:
    from collections.abc import Iterable

    from .eval_frame import DynamoStance


def _skip_frames(code: object, module: types.ModuleType) -> None:
    """Tell Dynamo now to skip all the code in a module, class or function."""
    parts: Iterable[object] = ()
    if isinstance(code, types.CodeType):
        skip_code(code)
        parts = code.co_consts
    elif code is module or getattr(code, "__module__", None) == module.__name__:
        if isinstance(code, types.FunctionType):
            parts = [code.__code__]
        elif code is module or isinstance(code, type):
            parts = vars(code).values()
    for part in parts:
        _skip_frames(part, module)


# A stance that forbids compiling refuses any frame that Dynamo has not seen yet. Some
# of these run only under a stance, or while another thread traces, so no warm-up helps.
_skip_frames(_thread_local, _thread_local)
_skip_frames(_thread_local_method, _thread_local_method)


class StanceChange:
    # Orders the changes to the process-wide stance. Calls never take it.
    _lock = threading.RLock()

    def __init__(self, stance: DynamoStance) -> None:
        self.stance = stance
        self._blocks = UndoStacks()
        _check_stance_can_change()
        self._assigned = True
        with self._lock:
            self.prev = _set_stance(stance)

    def withdraw(self) -> None:
        """Take back what the constructor did, as this is no plain call after all."""
        if not self._assigned:
            return
        self._assigned = False
        if _stance_var in current_overrides():
            _set_stance(self.prev)
            return
        with self._lock:
            # Other threads may have set a stance on top of ours, and withdrawn it.
            self.stance.withdrawn_to = self.prev  # type: ignore[attr-defined]
            stance = _stance_var.default
            while hasattr(stance, "withdrawn_to"):
                stance = stance.withdrawn_to
            _set_stance(stance)

    def enter(self) -> None:
        _check_stance_can_change()
        self.withdraw()
        self._blocks.push(override({_stance_var: self.stance}))

    def exit(self) -> None:
        _check_stance_can_change()
        self.withdraw()
        self._blocks.undo()
