"""Hear of one thread's random operators, and leave those of all other threads as they are.

A thread is *marked* by a dispatch key in its include set, and only a random operator has a kernel
for that key. A kernel that all threads pass would need the GIL, which hangs an extension that
keeps it while a thread of its own draws. Autograd hands a caller's keys on to its own threads.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

# Nothing in PyTorch uses it. The patches use TESTING_ONLY_GenericMode.
_KEY_NAME = "TESTING_ONLY_GenericWrapper"


@functools.cache
def key() -> Any:
    import torch

    return torch._C._parse_dispatch_key(_KEY_NAME)


def is_marked() -> bool:
    import torch

    return bool(torch._C._dispatch_tls_is_dispatch_key_included(key()))


def set_mark(marked: bool) -> None:
    import torch

    torch._C._dispatch_tls_set_dispatch_key_included(key(), marked)


def call_on_marked_draws(listener: Callable[[], object]) -> None:
    import torch

    native = torch._C
    others, aten = (native._dispatch_library("IMPL", name, _KEY_NAME) for name in ("_", "aten"))
    for library in (others, aten):  # A marked daemon thread may still dispatch at exit.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))
    others.fallback_fallthrough()
    has_kernel = native._dispatch_has_kernel_for_dispatch_key
    for full_name in native._dispatch_get_all_op_names():
        # The other operators that draw do so by calling one of these.
        if full_name.startswith("aten::") and (
            has_kernel(full_name, "CPU") or has_kernel(full_name, "CUDA")
        ):
            name, _, overload = full_name.partition(".")
            op = native._dispatch_find_schema_or_throw(name, overload)
            names = [argument.name for argument in op.schema().arguments]
            if "generator" in names or "dropout_p" in names or name == "aten::native_dropout":
                aten.impl(full_name, key(), kernel_for(op, names, listener), True)


def kernel_for(op: Any, names: list[str], listener: Callable[[], object]) -> Callable[..., Any]:
    import torch

    def is_default(generator: Any) -> bool:
        defaults = (torch.default_generator, *torch.cuda.default_generators)
        return generator is None or generator._cdata in [each._cdata for each in defaults]

    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False), **kwargs)
        if given.get("dropout_p") if "dropout_p" in names else is_default(given.get("generator")):
            listener()
        return op.redispatch_boxed(keys.remove(key()), *args, **kwargs)

    return kernel
