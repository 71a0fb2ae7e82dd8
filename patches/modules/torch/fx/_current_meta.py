"""The dict behind torch.fx.traceback.current_meta. See Note [State follows the work]."""

from __future__ import annotations

import threading
from collections.abc import MutableMapping
from contextlib import contextmanager
from typing import Any, TYPE_CHECKING

import torch
from torch._work_local import WorkLocal


if TYPE_CHECKING:
    from collections.abc import Iterator


@contextmanager
def in_block(var: WorkLocal[Any], value: object) -> Iterator[None]:
    # Traced code makes no nodes of its own, and Dynamo could not follow a block.
    if torch.compiler.is_dynamo_compiling():
        yield
    else:
        with var.block(value):
            yield


class MetaVariable(WorkLocal[Any]):
    """The dict is changed in place, so outside of a block each thread has its own."""

    def __init__(self) -> None:
        self.holders = []
        self._local = threading.local()

    @property
    def default(self) -> dict[str, Any]:  # type: ignore[override]
        return vars(self._local)


class CurrentMeta(MutableMapping[str, Any], dict[str, Any]):  # type: ignore[metaclass, misc]
    """Stands for `local.current_meta`, whichever dict that is at the time."""

    def __init__(self, local: Any) -> None:
        self._local = local

    def __getitem__(self, key: str) -> Any:
        return self._local.current_meta[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._local.current_meta[key] = value

    def __delitem__(self, key: str) -> None:
        del self._local.current_meta[key]

    def __contains__(self, key: object) -> bool:
        return key in self._local.current_meta

    def __iter__(self) -> Iterator[str]:
        return iter(self._local.current_meta)

    def __len__(self) -> int:
        return len(self._local.current_meta)

    def __repr__(self) -> str:
        return repr(self._local.current_meta)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self._local.current_meta,)

    def get(self, key: str, default: Any = None) -> Any:
        return self._local.current_meta.get(key, default)

    def copy(self) -> dict[str, Any]:
        return {**self._local.current_meta}
