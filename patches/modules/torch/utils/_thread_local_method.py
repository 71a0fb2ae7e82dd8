"""
Replace a method of a class for the calling thread only.

Other threads go on getting the very function that they got before, so their eager
calls are not diverted and their Dynamo guards on it still pass.
"""

from __future__ import annotations

import contextlib
from typing import Any, TYPE_CHECKING

from torch.utils._thread_local import ThreadLocalVar


if TYPE_CHECKING:
    from collections.abc import Iterator


class _ThreadLocalMethod:
    def __init__(self, shared: Any) -> None:
        self.var = ThreadLocalVar(shared)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        method = self.var.get()
        bind = getattr(type(method), "__get__", None)
        return method if bind is None else bind(method, instance, owner)


_installed: dict[tuple[type, str], _ThreadLocalMethod] = {}


def set_thread_local_method(cls: Any, name: str, method: Any) -> None:
    """Like setattr. Once every thread has set the old method back, it is as it was."""
    if not isinstance(cls, type):
        setattr(cls, name, method)
        return
    descriptor = vars(cls).get(name)
    if not isinstance(descriptor, _ThreadLocalMethod):
        descriptor = _ThreadLocalMethod(getattr(cls, name))
    descriptor.var.set(method)
    if descriptor.var.holders:
        _installed[cls, name] = descriptor
        setattr(cls, name, descriptor)
    elif _installed.pop((cls, name), None) is not None:
        setattr(cls, name, descriptor.var.default)


@contextlib.contextmanager
def thread_local_methods_removed() -> Iterator[None]:
    """For Dynamo, which looks into a class's __dict__ and expects functions there."""
    removed = dict(_installed)
    _installed.clear()
    for (cls, name), descriptor in removed.items():
        setattr(cls, name, descriptor.var.default)
    try:
        yield
    finally:
        _installed.update(removed)
        for (cls, name), descriptor in removed.items():
            setattr(cls, name, descriptor)
