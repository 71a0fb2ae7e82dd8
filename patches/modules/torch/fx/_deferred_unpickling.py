"""
Unpickling a GraphModule traces its code, and so needs the compile lock. It must not wait for
that: a process pool unpickles all results in one thread, and the lock's holder may be waiting
for the next result. While the lock is taken, the tracing is therefore left to the first use.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch.utils._compile_lock import (
    current_compile_lock,
    under_compile_lock,
    with_compile_lock,
)


@with_compile_lock
def _complete(module: Any) -> None:
    state = object.__getattribute__(module, "__dict__")
    if deserialize := state.get("_deserialize"):
        real = deserialize()
        state.update(vars(real))
        real.graph.owning_module = module
        object.__setattr__(module, "__class__", type(real))
        del state["_deserialize"]


@functools.cache
def _deferred_class() -> type:
    from torch.fx.graph_module import GraphModule

    class DeferredGraphModule(GraphModule):  # type: ignore[misc]
        def __getattribute__(self, name: str) -> Any:
            _complete(self)
            return getattr(self, name)

    return DeferredGraphModule


def deferred_while_locked(deserialize: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(deserialize)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if under_compile_lock():
            return deserialize(*args, **kwargs)
        if (lock := current_compile_lock(outermost=True)).acquire(False):
            try:
                return deserialize(*args, **kwargs)
            finally:
                lock.release()
        module: Any = object.__new__(_deferred_class())
        later = functools.partial(deserialize, *args, **kwargs)
        object.__setattr__(module, "_deserialize", later)
        return module

    return wrapper
