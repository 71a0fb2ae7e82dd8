"""
set_stance is a function, which sets the stance for the whole process, and also a context
manager and a decorator, which open a block. See Note [State follows the work]. It has to
act in its constructor, before it can tell from __enter__ which of these it is.
"""

from __future__ import annotations

import dataclasses
import dis
import sys
import threading
from typing import Any

from torch._work_local import open_block, OpenBlocks

from .eval_frame import _check_stance_can_change, _set_stance, _stance_var


def _caller_opens_with_block() -> bool:
    """Whether the object under construction goes straight into a with statement."""
    frame = sys._getframe()
    internal = ("torch._dynamo.", "torch.compiler")
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(internal):
        frame = frame.f_back
    for opcode in frame.f_code.co_code[frame.f_lasti + 2 :: 2]:
        if dis.opname[opcode] not in ("CACHE", "COPY", "EXTENDED_ARG"):
            return dis.opname[opcode] in ("SETUP_WITH", "BEFORE_WITH", "LOAD_SPECIAL")
    return False


class StanceChange:
    # Orders the changes to the process-wide stance. Calls never take it.
    _lock = threading.RLock()

    def __init__(self, stance: Any) -> None:
        self.stance = stance
        self._blocks = OpenBlocks()
        _check_stance_can_change()
        # Other threads must not see a with block's stance even for a moment.
        self._assigned = not _caller_opens_with_block()
        with self._lock:
            self.prev = _set_stance(stance) if self._assigned else _stance_var.get()

    def withdraw(self) -> None:
        """Take back what the constructor did, as this is no plain call after all."""
        if not self._assigned:
            return
        self._assigned = False
        with self._lock:
            # Others may have set a stance on top of ours, and withdrawn it.
            self.stance.withdrawn_to = self.prev
            stance = _stance_var.get()
            while hasattr(stance, "withdrawn_to"):
                stance = stance.withdrawn_to
            _set_stance(stance)

    def enter(self) -> None:
        _check_stance_can_change()
        self.withdraw()
        # A copy has not been withdrawn.
        block = {_stance_var: dataclasses.replace(self.stance)}
        self._blocks.add(open_block(block))

    def exit(self) -> None:
        _check_stance_can_change()
        self.withdraw()
        self._blocks.close()
