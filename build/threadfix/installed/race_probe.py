"""Run the races of the tiers that are named, each with its interleaving forced, and print JSON.

It runs as a script, on the Python of the torch that it checks. The tool never imports it.
"""

import faulthandler
import json
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

WAIT_SECONDS = 120


def while_parked(first: Callable[[Callable[[], None]], object], second: Callable[[], Any]) -> Any:
    """Run `second` here while `first`, on another thread, waits in the function that it gets."""
    reached, released = threading.Event(), threading.Event()

    def park() -> None:
        reached.set()
        released.wait(WAIT_SECONDS)

    with ThreadPoolExecutor(1) as pool:
        parked = pool.submit(first, park)
        parked.add_done_callback(lambda _: reached.set())
        try:
            reached.wait(WAIT_SECONDS)
            result = second()
            if parked.done():
                parked.result()
                raise TimeoutError("the two threads did not overlap")
        finally:
            released.set()
        parked.result()
    return result


def trace(park: Callable[[], None]) -> object:
    def traced(x: Any) -> Any:
        park()
        return x

    return torch.fx.symbolic_trace(traced)


def compiled_call_during_trace() -> str | None:
    runs = []

    def backend(graph: Any, _inputs: Any) -> Any:
        def run(*args: Any) -> Any:
            runs.append(args)
            # Calling a module during a trace is the next race, which only `full` mends. The first
            # call generates `forward`, so it is looked up each time.
            return getattr(graph, "forward", graph)(*args)

        return run

    compiled = torch.compile(lambda x: x + 1, backend=backend)
    compiled(torch.ones(2))
    if (result := while_parked(trace, lambda: compiled(torch.ones(2))).tolist()) != [2, 2]:
        return f"1 + 1 gave {result}"
    return None if len(runs) == 2 else "the call ran uncompiled"


def module_call_during_trace() -> str | None:
    layer = torch.nn.Linear(2, 2)
    result = while_parked(trace, lambda: layer(torch.ones(2)))
    return None if isinstance(result, torch.Tensor) else "the call was drawn into the trace"


def random_numbers_during_compile() -> str | None:
    def compile_one(park: Callable[[], None]) -> object:
        def backend(graph: Any, _inputs: Any) -> Any:
            park()
            return graph

        return torch.compile(lambda x: x.cos(), backend=backend)(torch.ones(2))

    drawn = while_parked(compile_one, lambda: torch.rand(16))
    return "the same numbers were drawn again" if torch.equal(drawn, torch.rand(16)) else None


def main() -> None:
    faulthandler.dump_traceback_later(5 * WAIT_SECONDS, exit=True)  # A deadlock is a failure too.
    faults = {}
    for race, tier in (
        (compiled_call_during_trace, "minimal"),
        (module_call_during_trace, "full"),
        (random_numbers_during_compile, "full"),
    ):
        if tier not in sys.argv:
            continue
        try:
            faults[race.__name__] = race()
        except Exception as error:
            faults[race.__name__] = f"{type(error).__name__}: {error}".splitlines()[0]
    print(json.dumps(faults), flush=True)
    os._exit(0)  # Stock releases can crash at exit after threads have compiled.


if __name__ == "__main__":
    main()
