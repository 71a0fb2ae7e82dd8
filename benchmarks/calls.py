"""The small calls whose cost is held against stock's.

Each case is a context manager that gives a function with no arguments, already warm. Run as a
script, this makes as many calls of a case as each line on stdin asks for, to be counted.
"""

from __future__ import annotations

import functools
import gc
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
import torch._dynamo

Call = Callable[[], object]
IDLE_THREADS = 500
X = torch.ones(8)

not_recursively: Callable[..., Any] = torch.compiler.disable(lambda x: x, recursive=False)
plain = torch.compile(lambda x: x + 1, backend="eager")
static = torch.compile(lambda x: x + 2, backend="eager", dynamic=False)
through_disable = torch.compile(lambda x: not_recursively(x + 3), backend="eager")
linear = torch.nn.Linear(8, 8)


@contextmanager
def warm(fn: Callable[..., object], x: torch.Tensor = X) -> Iterator[Call]:
    call = functools.partial(fn, x)
    for _ in range(50):  # Enough for the interpreter to specialize its bytecode.
        call()
    yield call


@contextmanager
def beside_idle_threads() -> Iterator[Call]:
    over = threading.Event()
    threads = [threading.Thread(target=over.wait, daemon=True) for _ in range(IDLE_THREADS)]
    for thread in threads:
        thread.start()
    with warm(plain) as call:
        yield call
    over.set()
    for thread in threads:
        thread.join()


@contextmanager
def skipping_guards() -> Iterator[Call]:
    plain(X)
    with torch.compiler.set_stance("default", skip_guard_eval_unsafe=True), warm(plain) as call:
        yield call


CASES: dict[str, Callable[[], AbstractContextManager[Call]]] = {
    "warm_call": lambda: warm(plain),
    "warm_call_static": lambda: warm(static),
    "warm_call_beside_idle_threads": beside_idle_threads,
    "warm_call_skipping_guards": skipping_guards,
    "warm_call_through_disable": lambda: warm(through_disable),
    "eager_module_call": lambda: warm(linear),
    "eager_backward": lambda: warm(lambda x: (x * 2).backward(), torch.ones(1, requires_grad=True)),
}


def main() -> None:
    """Says "ready" before the calls and "done" after them, and waits for a line after each."""
    torch.set_num_threads(1)
    gc.disable()
    for line in sys.stdin:
        name, count = line.split()
        with CASES[name]() as call:
            print("ready", flush=True)
            sys.stdin.readline()
            for _ in range(int(count)):
                call()
            print("done", flush=True)
            sys.stdin.readline()


if __name__ == "__main__":
    main()
