"""
Note [State follows the work]

A variable that says what the compiler is doing right now ("FX is tracing", "this
config is patched") describes one piece of work. Held in a module global, it changes
what every other thread does, and two threads that save and restore it leave it wrong
for good. A threading.local goes too far: programs wrap a block around a thread pool,
and backward() runs on autograd's own threads.

Such state belongs in a WorkLocal, which gets its values from blocks. A block applies
to the thread that opened it, and to the work that this thread hands on while it is
open: see _hand_on.py. All of them share the one block, so it ends for all at once.
Blocks can end in any order, and the latest that is still open wins.
"""

from __future__ import annotations

import threading
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, Generic, TYPE_CHECKING, TypeVar

import torch


if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Mapping
    from contextlib import AbstractContextManager


_T = TypeVar("_T")

# Closing a block empties it.
Block = dict["WorkLocal[Any]", Any]

_UNSET: Any = object()

# The key in at::ThreadLocalState under which autograd's threads find their caller's.
BACKWARD_KEY = __name__


class _Thread(threading.local):
    def __init__(self) -> None:
        # Both have the latest first.
        self.own: list[Block] = []
        self.inherited: list[Block] = []


this_thread = _Thread()
# Blocks that belong to an asyncio task. Only the work that it hands on looks at them.
task_blocks: ContextVar[tuple[Block, ...]] = ContextVar("task_blocks", default=())
# Has an item for each backward() that carries blocks, to spare the lookup otherwise.
running_backwards: list[None] = []


def inherited_blocks() -> list[Block]:
    """The blocks that came with the work that the calling thread is doing."""
    if running_backwards and torch._C._is_key_in_tls(BACKWARD_KEY):
        return torch._C._get_obj_in_tls(BACKWARD_KEY) or this_thread.inherited
    return this_thread.inherited


class WorkLocal(Generic[_T]):
    """
    A variable that has the value of the latest block that covers it, or ``default``.

    ``holders`` is empty while no thread has such a block, so a hot path can save the
    call with ``var.get() if var.holders else var.default``.
    """

    __slots__ = ("default", "holders")

    # Whether it reaches other threads than autograd's.
    follows_threads = True

    def __init__(self, default: _T) -> None:
        self.default = default
        self.holders: list[None] = []

    def get(self) -> _T:
        if not self.holders:
            return self.default
        value: _T
        for block in this_thread.own:
            if (value := block.get(self, _UNSET)) is not _UNSET:
                return value
        return self.inherited()

    def inherited(self) -> _T:
        """The value that it has without the calling thread's own blocks."""
        value: _T
        for block in inherited_blocks():
            if (value := block.get(self, _UNSET)) is not _UNSET:
                return value
        return self.default

    @contextmanager
    def block(self, value: _T) -> Iterator[None]:
        block: Block = {self: value}
        close: Callable[[], None] | None = None
        try:
            close = open_block(block)
            yield
        finally:
            block.clear()  # First, and natively: a signal may cut the rest short.
            if close is not None:
                close()

    def set(self, value: _T) -> None:
        """For code that saves and restores: a block, until the old value is set back."""
        for block in this_thread.own:
            if self in block:
                replaced, close = block.get(_OPENED_BY_SET) or (_UNSET, block.clear)
                if value is replaced:
                    close()
                else:
                    block[self] = value
                return
        if value is not (replaced := self.get()):
            block = {self: value, _OPENED_BY_SET: None}
            block[_OPENED_BY_SET] = replaced, open_block(block)

    def assign(self, value: _T) -> None:
        """Set the value for all threads, or until the end of the block that covers it."""
        if self.holders:
            for block in (*this_thread.own, *inherited_blocks()):
                if self in block:
                    block[self] = value
                    return
        self.default = value

    def handed_on(self) -> AbstractContextManager[object]:
        """What a thread does around work that comes with a value for this variable."""
        return nullcontext()


class BackwardLocal(WorkLocal[_T]):
    """For a variable that goes with at::ThreadLocalState, which a new thread lacks."""

    __slots__ = ()

    follows_threads = False


_OPENED_BY_SET: WorkLocal[Any] = WorkLocal(None)


def open_block(block: Block, blocks: list[Block] | None = None) -> Callable[[], None]:
    """Apply a block, until any thread calls the result."""
    if blocks is None:
        blocks = this_thread.own
    variables = [*block]
    for var in variables:
        var.holders.append(None)
    blocks.insert(0, block)

    def close() -> None:
        block.clear()
        blocks.remove(block)  # Or another empty one, which comes to the same.
        for var in variables:
            var.holders.pop()

    return close


def opener(values: Mapping[WorkLocal[Any], Any]) -> Callable[[], Callable[[], None]]:
    """A function that opens a new block with these values."""
    return lambda: open_block({**values})


class OpenBlocks:
    """What a context manager has to close, when several threads may be inside it."""

    def __init__(self) -> None:
        self._open: list[tuple[int, Callable[[], None]]] = []

    def add(self, close: Callable[[], None]) -> None:
        self._open.append((threading.get_ident(), close))

    def close(self) -> None:
        # A generator can leave a block in another thread than it entered it in.
        blocks = self._open[:]
        own = [block for block in blocks if block[0] == threading.get_ident()]
        for block in (own or blocks)[-1:]:
            self._open.remove(block)
            block[1]()
