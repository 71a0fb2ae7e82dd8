"""Measures what a line on stdin names, and answers with one number.

It stays up between requests, so that stock and patched can be measured in turns a few
milliseconds apart, under the same load. The argument is the core to measure on.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import torch
import torch._dynamo
from calls import CASES

CALLS = 2000
THREADS = 8


def time_per_call(name: str) -> float:
    with CASES[name]() as call:
        return timeit.timeit(call, timer=time.thread_time, number=CALLS) / CALLS


def cold_compile() -> float:
    torch.compiler.reset()
    layer = torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    x = torch.ones(2, 4, 32)
    start = time.process_time()
    torch.compile(lambda x: layer(x), backend="aot_eager")(x).sum().backward()
    return time.process_time() - start


def graphs_for(threads: int) -> float:
    """Graphs compiled when this many threads make the same first call together."""
    graphs, together = [], threading.Barrier(threads)

    def backend(gm: torch.fx.GraphModule, example_inputs: list[Any]) -> Any:
        graphs.append(gm)
        time.sleep(0.3)  # A real backend takes at least this long.
        return gm.forward

    def call(_: int) -> None:
        together.wait()
        compiled(torch.ones(8))

    torch.compiler.reset()
    compiled = torch.compile(lambda x: x.sin(), backend=backend)
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(call, range(threads)))
    return len(graphs)


def warm_calls_held_up() -> float:
    """Warm calls, one per thread, that fail or wait while a compile stands still in its trace."""
    tracing, over = threading.Event(), threading.Event()
    x = torch.ones(8)
    warm = torch.compile(lambda x: x.cos(), backend="aot_eager")
    warm(x)

    def stand_still(x: torch.Tensor) -> torch.Tensor:
        if torch.fx.experimental.proxy_tensor.get_proxy_mode() is not None:
            tracing.set()
            over.wait()
        return x.clone()

    pause = torch.compiler.allow_in_graph(stand_still)
    with ThreadPoolExecutor(THREADS + 1) as pool:
        compiling = pool.submit(torch.compile(lambda x: pause(x), backend="aot_eager"), x)
        compiling.add_done_callback(lambda _: tracing.set())
        tracing.wait()
        # From here and not from the trace, since what a trace submits is part of it.
        done, _ = wait([pool.submit(warm, x) for _ in range(THREADS)], timeout=10)
        over.set()
        compiling.result()
    return THREADS - sum(call.exception() is None for call in done)


def main() -> None:
    torch.set_num_threads(1)
    torch._functorch.config.enable_autograd_cache = False
    measures: dict[str, Callable[[], float]] = {
        **{name: functools.partial(time_per_call, name) for name in CASES},
        "cold_compile": cold_compile,
        "graphs_for_one_thread": lambda: graphs_for(1),
        "graphs_for_eight_threads": lambda: graphs_for(THREADS),
        "warm_calls_held_up": warm_calls_held_up,
    }
    os.sched_setaffinity(0, [int(sys.argv[1])])
    for line in sys.stdin:
        print(measures[line.strip()](), flush=True)


if __name__ == "__main__":
    main()
