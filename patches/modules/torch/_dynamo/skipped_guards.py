"""
Up to 2.14 the native switch behind skip_guard_eval_unsafe is process-wide, so a `with`
statement cannot use it: a call that is under way in another thread would skip its guards
too. Calls inside it evaluate all of their guards instead, and come here if they all fail.
"""

from typing import Any

import torch

from .shared_compiles import find_cached


def skips_guards() -> bool:
    return bool(torch._dynamo.eval_frame._stance_var.get().skip_guard_eval_unsafe)


def _remaining_guards_pass(guards: Any, f_locals: Any) -> bool:
    remaining = guards.diff_guard_root
    return skips_guards() and remaining is not None and remaining.check(f_locals)


def find_or_refuse(callback: Any, frame: Any) -> Any:
    """What the native lookup would have done with the switch on."""
    if found := find_cached(callback, frame, _remaining_guards_pass, lasting=True):
        return found
    raise RuntimeError(
        "Recompilation triggered with skip_guard_eval_unsafe stance. Warm the model up "
        "with every kind of input before entering that stance."
    )
