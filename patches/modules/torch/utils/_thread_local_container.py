"""
A dict or list for a module global that one call fills and then reads.
See Note [Scoped state].
"""

import threading
from collections.abc import Iterator
from typing import Any

from torch._scoped_state import AutogradScopedVar


class ThreadLocalContainer:
    """
    Each thread changes its own, which its backward passes see too. A thread that has not
    written sees the one written last, so one thread can still go on where another stopped.
    """

    def __init__(self, empty: Any) -> None:
        self._latest = empty
        self._local = threading.local()
        # Left unset until the first write, as an open scope slows backward() down.
        self._for_backward: AutogradScopedVar[Any] = AutogradScopedVar(None)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For isinstance."""
        return type(self._latest)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._to_write(), name)

    def _own(self) -> Any:
        # Autograd's threads outlive a backward pass, so its caller's comes first.
        inherited = (
            self._for_backward.inherited() if self._for_backward.open_scopes else None
        )
        return getattr(self._local, "own", None) if inherited is None else inherited

    def _to_read(self) -> Any:
        own = self._own()
        return self._latest if own is None else own

    def _to_write(self) -> Any:
        own = self._own()
        if own is None:
            own = self._local.own = self._latest.copy()
        self._for_backward.set(own)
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

    def clear(self) -> None:
        own = self._own()
        if own is None:
            self._local.own = type(self._latest)()
        else:
            own.clear()
