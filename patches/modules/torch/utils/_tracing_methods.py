"""
Replace a method of a class only for the code that runs under the compile lock.
See Note [The compile lock].

Other threads go on getting the very function that they got before, so their eager
calls are not diverted and their Dynamo guards on it still pass.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch.utils._compile_lock import under_compile_lock


class _TracingMethod:
    def __init__(self, inside: Any, outside: Any) -> None:
        self.inside, self.outside = inside, outside

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        method = self.inside if under_compile_lock() else self.outside
        bind = getattr(type(method), "__get__", None)
        return method if bind is None else bind(method, instance, owner)


# Not read back from the class: traced code may have assigned the method in between.
_installed: dict[tuple[type, str], _TracingMethod] = {}


def set_method_while_tracing(cls: Any, name: str, method: Any) -> None:
    """Like setattr. Once the old method has been set back, the class is as it was."""
    if isinstance(cls, type) and under_compile_lock():
        prior = _installed.pop((cls, name), None)
        outside = getattr(cls, name) if prior is None else prior.outside
        if method is not outside:
            method = _installed[cls, name] = _TracingMethod(method, outside)
    setattr(cls, name, method)


@contextlib.contextmanager
def tracing_methods_removed() -> Iterator[None]:
    """For Dynamo, which looks into a class's __dict__ and expects functions there."""
    removed = dict(_installed)
    _installed.clear()
    for (cls, name), descriptor in removed.items():
        setattr(cls, name, descriptor.outside)
    try:
        yield
    finally:
        _installed.update(removed)
        for (cls, name), descriptor in removed.items():
            setattr(cls, name, descriptor)
