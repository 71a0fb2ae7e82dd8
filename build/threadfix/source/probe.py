"""Check the installed torch. This runs as a script in the new wheel's environment.

Usage: python probe.py CUDA_VERSION|cpu
"""

import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor


def check_variant(expected: str) -> None:
    import torch

    if (found := torch.version.cuda or "cpu") != expected:
        sys.exit(f"torch.version.cuda says that it was built for {found}, not {expected}")


def check_compiling_beside_a_trace() -> None:
    """Call a compiled function while another thread is in the middle of an FX trace."""
    import torch
    import torch.fx

    tracing, release = threading.Event(), threading.Event()
    graphs = []

    def traced(x: object) -> object:
        tracing.set()
        release.wait()
        return x

    def backend(graph: Callable[..., object], _inputs: object) -> Callable[..., object]:
        graphs.append(graph)
        return graph

    compiled = torch.compile(lambda x: x + 1, backend=backend)
    with ThreadPoolExecutor() as pool:
        trace = pool.submit(torch.fx.symbolic_trace, traced)
        trace.add_done_callback(lambda _: tracing.set())
        try:
            tracing.wait()
            result = compiled(torch.ones(2)).tolist()
        finally:
            release.set()
        trace.result()
    if result != [2, 2] or len(graphs) != 1:
        sys.exit(f"beside a trace, 1 + 1 gave {result} from {len(graphs)} compiled graphs")


if __name__ == "__main__":
    check_variant(sys.argv[1])
    check_compiling_beside_a_trace()
