"""
A dict or list for a module global that one call fills and then reads.
See Note [Thread-local compiler state].
"""

from __future__ import annotations

import threading
from typing import Any, cast, TYPE_CHECKING, TypeVar

from torch.utils._thread_local import _inherited, ThreadLocalVar


if TYPE_CHECKING:
    from collections.abc import Iterator


_T = TypeVar("_T")


class _ThreadLocalContainer:
    def __init__(self, empty: Any) -> None:
        self._latest = empty
        self._local = threading.local()
        # Left unset until there is something to lend, as it slows backward() down.
        self._lent: ThreadLocalVar[Any] = ThreadLocalVar(None)

    def _own(self) -> Any:
        # Autograd's threads outlive a backward pass, so its caller's comes first.
        lent = _inherited().get(self._lent) if self._lent.holders else None
        return getattr(self._local, "own", None) if lent is None else lent

    def _to_read(self) -> Any:
        own = self._own()
        return self._latest if own is None else own

    def _to_write(self) -> Any:
        own = self._own()
        if own is None:
            own = self._local.own = self._latest.copy()
        self._lent.set(own)
        self._latest = own
        return own

    def __len__(self) -> int:
        return len(self._to_read())

    def __contains__(self, item: Any) -> bool:
        return item in self._to_read()

    def __getitem__(self, key: Any) -> Any:
        return self._to_read()[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._to_write()[key] = value

    def __iter__(self) -> Iterator[Any]:
        return iter(self._to_read().copy())

    def items(self) -> Any:
        return self._to_read().copy().items()

    def append(self, item: Any) -> None:
        self._to_write().append(item)

    def update(self, items: Any) -> None:
        self._to_write().update(items)

    def clear(self) -> None:
        own = self._own()
        if own is None:
            self._local.own = type(self._latest)()
        else:
            own.clear()


def thread_local_container(empty: _T) -> _T:
    """
    A container of which each thread changes its own, and lends it to its backward
    passes. Until a thread changes it, it sees the one that was written last, so that
    work can still be handed from one thread to another.
    """
    return cast(_T, _ThreadLocalContainer(empty))
