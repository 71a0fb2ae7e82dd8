"""How nodes print while the calling thread generates code for their graph."""

from __future__ import annotations

import threading
from contextlib import contextmanager
from typing import TYPE_CHECKING


if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator

    from .node import Node


class _ReprOverrides(threading.local):
    def __init__(self) -> None:
        self.by_node: dict[Node, Callable[[Node], str]] = {}


repr_overrides = _ReprOverrides()


@contextmanager
def override_node_repr(
    nodes: Iterable[Node], repr_fn: Callable[[Node], str]
) -> Iterator[None]:
    prior = repr_overrides.by_node
    repr_overrides.by_node = {**prior, **dict.fromkeys(nodes, repr_fn)}
    try:
        yield
    finally:
        repr_overrides.by_node = prior
