"""
A stance that forbids compiling refuses any frame that Dynamo has not seen yet. Some of
the helpers that stand between eager code and its state run only inside a block, or while
another thread traces, so no warm-up reaches them. Have Dynamo skip them from the start.
"""

from __future__ import annotations

import sys
import types
from typing import TYPE_CHECKING

from . import trace_rules
from .eval_frame import skip_code


if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator


_HELPERS = (
    "torch._dynamo.python_random",
    "torch._process_settings",
    "torch.fx._node_repr",
    "torch.utils._backward_threads",
    "torch.utils._compile_lock",
    "torch.utils._config_inheritance",
    "torch.utils._hand_on",
    "torch._private_generators",
    "torch.utils._turn_method",
    "torch._work_local",
    "torch.utils._work_local_globals",
)


def _code_objects(value: object, module: str) -> Iterator[types.CodeType]:
    parts: Iterable[object] = ()
    if isinstance(value, types.CodeType):
        yield value
        parts = value.co_consts
    elif isinstance(value, property):
        parts = [value.fget]
    elif getattr(value, "__module__", None) == module:
        if isinstance(value, type):
            parts = vars(value).values()
        elif isinstance(value, types.FunctionType):
            parts = [getattr(value, "__wrapped__", value).__code__]
    for part in parts:
        yield from _code_objects(part, module)


def skip_helper_frames() -> None:
    # Unlike those in its packages, Dynamo would trace into these modules of torch.
    for name in ("torch._private_generators", "torch._work_local"):
        trace_rules.add(name)
    for name in filter(sys.modules.__contains__, _HELPERS):
        for value in list(vars(sys.modules[name]).values()):
            for code in _code_objects(value, name):
                skip_code(code)
