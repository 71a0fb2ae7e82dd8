"""Counts what goes wrong when threads compile, for the examples and the benchmark."""

from __future__ import annotations

import json
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
import torch._dynamo
import torch._functorch.config
import torch._inductor.config

FAULTS = (
    *("errors", "mismatches", "wrong_gradients", "repeated_masks", "repeated_batches"),
    *("uncompiled_calls", "extra_graphs"),
)


def configure_compiler() -> None:
    """Make every compile a real one: cache hits hide races."""
    torch._inductor.config.fx_graph_cache = False
    torch._functorch.config.enable_autograd_cache = False


class _ThreadState(threading.local):
    ran_graph = False
    misses_count_as = "uncompiled_calls"
    graphs = 0


class Tally:
    """Counters that any thread may add to."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._lock = threading.Lock()
        self.masks: set[bytes] = set()
        self._batches: set[tuple[int, ...]] = set()
        self._thread = _ThreadState()
        self._backends: dict[str, Callable[..., Any]] = {}

    def add(self, name: str, amount: int = 1) -> None:
        with self._lock:
            self.counts[name] += amount
            if name == "mismatches" and amount and self.counts[name] <= 3:
                print("A mismatch at", file=sys.stderr)
                traceback.print_stack(sys._getframe(1), limit=3)

    def add_mask(self, dropped: torch.Tensor) -> None:
        """Record a dropout mask that is too long to come up twice by chance."""
        mask = bytes((dropped.cpu() != 0).flatten().tolist())
        with self._lock:
            self.counts["repeated_masks"] += mask in self.masks
            self.masks.add(mask)

    def add_batch(self, order: torch.Tensor) -> None:
        """Record a shuffle that is too long to come up twice by chance."""
        batch = tuple(order.tolist())
        with self._lock:
            self.counts["repeated_batches"] += batch in self._batches
            self._batches.add(batch)

    def draw_mask(self, device: torch.device) -> None:
        """Record a mask from eager dropout, which the stand-in for CUDA also computes."""
        # Stock PyTorch rewinds no simulated device's generator, but it does rewind the CPU's.
        ones = torch.ones(256, device="cpu" if device.type == "sim" else device)
        self.add_mask(torch.nn.functional.dropout(ones, 0.5))

    def compare(self, got: torch.Tensor, expected: torch.Tensor) -> None:
        self.add("mismatches", not torch.allclose(got, expected, rtol=1e-3, atol=1e-4))

    @contextmanager
    def catching(self) -> Iterator[None]:
        """Count an exception and go on, showing the first few."""
        try:
            yield
        except Exception:
            self.add("errors")
            if self.counts["errors"] <= 3:
                traceback.print_exc()

    @contextmanager
    def never_compiling(self) -> Iterator[None]:
        """In this block a call may run uncompiled, and it is a compile that is the fault."""
        self._thread.misses_count_as, graphs = "eager_calls", self._thread.graphs
        try:
            yield
        finally:
            del self._thread.misses_count_as
            self.add("waits", self._thread.graphs - graphs)

    def compile(self, fn: Callable[..., Any], backend: str, **options: Any) -> Callable[..., Any]:
        """torch.compile, counting its graphs and the calls in which none of them ran."""
        with self._lock:
            # Dynamo shares graphs only between equal backends.
            counting = self._backends.setdefault(backend, self._counting(backend))
        compiled = torch.compile(fn, backend=counting, dynamic=False, **options)

        def call(*args: Any, **kwargs: Any) -> Any:
            self._thread.ran_graph = False
            result = compiled(*args, **kwargs)
            self.add(self._thread.misses_count_as, not self._thread.ran_graph)
            return result

        return call

    def _counting(self, name: str) -> Callable[..., Any]:
        def backend(gm: torch.fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
            graph = torch._dynamo.lookup_backend(name)(gm, example_inputs)
            self.add("graphs")
            self._thread.graphs += 1

            def run(*args: Any) -> Any:
                self._thread.ran_graph = True
                return graph(*args)

            return run

        return backend

    def add_serial_run(self, serial: Tally) -> None:
        """Hold this run against the same work done on one thread."""
        self.add("extra_graphs", max(0, self.counts["graphs"] - serial.counts["graphs"]))
        self.add("errors", serial.counts["errors"])

    def report(self, details: Mapping[str, object]) -> NoReturn:
        """Print the result as one line of JSON, and exit 0 only if nothing went wrong."""
        faults = {name: self.counts[name] for name in FAULTS}
        ok = not any(faults.values()) and not self.counts["waits"]
        print(
            json.dumps({"ok": ok, "torch": torch.__version__, **self.counts, **faults, **details})
        )
        sys.exit(0 if ok else 1)
