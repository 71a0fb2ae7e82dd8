"""
set_stance is a function, which sets the stance for the whole process, and also a context
manager and a decorator, which open a scope. See Note [Scoped state]. It has to act in its
constructor, before it can tell from __enter__ which of these it is.
"""

import dataclasses
import dis
import sys
from typing import Any

import torch
from torch._locks import process_lock
from torch.utils._scope_propagation import open_for_all_tasks, OpenScopes

from .eval_frame import _check_stance_can_change, _set_stance, _stance_var


def _caller_is_with_statement() -> bool:
    """
    Whether the object under construction goes straight into a with statement. Only the
    caller's bytecode tells: a plain call may keep its result too, as a notebook does.
    """
    frame: Any = sys._getframe(2).f_back  # Past StanceChange and set_stance.
    if frame and frame.f_globals is vars(torch.compiler):
        frame = frame.f_back
    if frame is None:  # As when it is the target of a native thread, or of atexit.
        return False
    for opcode in frame.f_code.co_code[frame.f_lasti + 2 :: 2]:
        if dis.opname[opcode] not in ("CACHE", "COPY", "EXTENDED_ARG"):
            return dis.opname[opcode] in ("SETUP_WITH", "BEFORE_WITH", "LOAD_SPECIAL")
    return False


class StanceChange:
    def __init__(self, stance: Any) -> None:
        self.stance = stance
        self._scopes = OpenScopes()
        _check_stance_can_change()
        # Other threads must not see the stance of a with statement even for a moment.
        self._assigned = not _caller_is_with_statement()
        # The lock orders the changes to the process-wide stance. Calls never take it.
        with process_lock(__name__):
            self.prev = _set_stance(stance) if self._assigned else _stance_var.get()

    def withdraw(self) -> None:
        """Take back what the constructor did, as this is no plain call after all."""
        if not self._assigned:
            return
        self._assigned = False
        with process_lock(__name__):
            # Others may have set a stance on top of ours, and withdrawn it.
            self.stance.withdrawn_to = self.prev
            stance = _stance_var.get()
            while hasattr(stance, "withdrawn_to"):
                stance = stance.withdrawn_to
            _set_stance(stance)

    def enter(self) -> None:
        _check_stance_can_change()
        self.withdraw()
        # A copy, which lacks the mark that withdraw() leaves.
        scope = {_stance_var: dataclasses.replace(self.stance)}
        self._scopes.add(open_for_all_tasks(scope))

    def exit(self) -> None:
        _check_stance_can_change()
        self.withdraw()
        self._scopes.close()
