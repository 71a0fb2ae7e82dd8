"""
Note [Weights that an export has swapped]

An export puts fake tensors in place of the model's own parameters and buffers while it
traces. Another thread that uses the model meanwhile picks them up, and would compute
fake results. Its operators are given the real tensors instead. That cannot be done for
autograd, which has recorded the fake one by then, so that raises.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch._scoped_state import ScopedVar
from torch.utils import _pytree as pytree


# By the id of each fake tensor: that tensor, and the real one.
_Swaps = dict[int, tuple[torch.Tensor, torch.Tensor]]

_own_swaps: ScopedVar[_Swaps | None] = ScopedVar(None)
# Those of every export that is running.
running_exports: dict[int, _Swaps] = {}


@contextmanager
def swapping_weights() -> Iterator[None]:
    swaps: _Swaps = {}
    try:
        with _own_swaps.scope(swaps):
            running_exports[id(swaps)] = swaps
            yield
    finally:
        running_exports.pop(id(swaps), None)


def note_swaps(fakes: Mapping[str, Any], reals: Mapping[str, Any]) -> None:
    if (swaps := _own_swaps.get()) is not None:
        for name, fake in fakes.items():
            if fake is not reals[name]:
                swaps[id(fake)] = fake, reals[name]


def real_arguments(func: object, args: object, kwargs: object) -> Any:
    """The arguments with another thread's swaps undone, or None if they have none."""
    if _own_swaps.get() is not None:
        return None
    leaves, spec = pytree.tree_flatten((args, dict(kwargs)))  # type: ignore[call-overload]
    found = False
    for swaps in [*running_exports.values()]:
        for i, leaf in enumerate(leaves):
            if id(leaf) in swaps:
                found, leaves[i] = True, swaps[id(leaf)][1]
                is_recorded = leaf.requires_grad and torch.is_grad_enabled()
                if is_recorded and func is not torch.ops.aten.detach.default:
                    raise RuntimeError(
                        "Another thread is exporting this model, and has put fake "
                        "tensors in place of its parameters, so they can get no "
                        "gradients. Export a copy.deepcopy() of the model, or call it "
                        "under torch.no_grad()."
                    )
    return pytree.tree_unflatten(leaves, spec) if found else None
