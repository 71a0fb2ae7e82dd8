"""The state of a FakeTensorMode that mirrors the calling thread's dispatch state."""

from __future__ import annotations

from threading import get_ident
from typing import Any


class ThreadFlag:
    """A bool attribute that is true only in the threads that set it."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.key = f"_{name}_threads"

    def __get__(self, obj: object, owner: type | None = None) -> bool:
        return obj is not None and get_ident() in obj.__dict__.get(self.key, ())

    def __set__(self, obj: object, value: bool) -> None:
        threads = obj.__dict__.setdefault(self.key, set())
        if value:
            threads.add(get_ident())
        else:
            threads.discard(get_ident())

    def __delete__(self, obj: object) -> None:
        self.__set__(obj, False)


class ThreadStacks:
    """A stack for each thread. Its length counts all, as a mode can be inherited."""

    def __init__(self) -> None:
        self.stacks: dict[int, list[Any]] = {}

    def __len__(self) -> int:
        return sum(map(len, [*self.stacks.values()]))

    def append(self, item: Any) -> None:
        self.stacks.setdefault(get_ident(), []).append(item)

    def pop(self) -> Any:
        thread = get_ident()
        if thread not in self.stacks:
            # A generator can leave a mode in another thread than it entered it in.
            thread = [*self.stacks].pop()
        stack = self.stacks[thread]
        if len(stack) == 1:
            del self.stacks[thread]
        return stack.pop()
