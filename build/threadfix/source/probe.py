"""Check the installed torch. This runs as a script in the new wheel's environment.

Usage: python probe.py CUDA_VERSION|cpu
"""

import faulthandler
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor


def check_variant(expected: str) -> None:
    import torch

    if (found := torch.version.cuda or "cpu") != expected:
        sys.exit(f"torch.version.cuda says that it was built for {found}, not {expected}")


def check_calling_beside_a_trace() -> None:
    """Call a compiled function while another thread is in the middle of an FX trace."""
    import torch
    import torch.fx

    tracing, release = threading.Event(), threading.Event()
    compiled_runs = []

    def traced(x: object) -> object:
        tracing.set()
        release.wait()
        return x

    def backend(graph: Callable[..., object], _inputs: object) -> Callable[..., object]:
        def counted(*inputs: object) -> object:
            compiled_runs.append(inputs)
            return graph(*inputs)

        return counted

    compiled = torch.compile(lambda x: x + 1, backend=backend)
    compiled(torch.ones(2))  # Compiling would wait for the trace, which waits for us.
    with ThreadPoolExecutor() as pool:
        trace = pool.submit(torch.fx.symbolic_trace, traced)
        trace.add_done_callback(lambda _: tracing.set())
        try:
            tracing.wait()
            result = compiled(torch.ones(2)).tolist()
        finally:
            release.set()
        trace.result()
    if result != [2, 2] or len(compiled_runs) != 2:
        sys.exit(f"1 + 1 gave {result}, and {len(compiled_runs)} of 2 calls ran compiled")


if __name__ == "__main__":
    faulthandler.enable()
    faulthandler.dump_traceback_later(600, exit=True)  # A deadlock is a failure too.
    check_variant(sys.argv[1])
    check_calling_beside_a_trace()
