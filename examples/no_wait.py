"""Serve a model without making any request wait for a compile. Copy this file as it is.

It needs the `full` tier: without it, one thread's set_stance block applies to all threads.
"""

from __future__ import annotations

import logging
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

log = logging.getLogger(__name__)

Signature = tuple[tuple[Any, ...], ...]  # Each input's shape, dtype and device.


class _ShortSwitchInterval:
    """Lets requests take the interpreter lock back quickly, for as long as any warm-up runs.

    Each operator gives that lock up, and a compiling thread would then keep it for 5 ms.
    """

    SECONDS = 0.0002

    def __init__(self) -> None:
        self._lock, self._warm_ups = threading.Lock(), 0
        self._before = self._ours = 0.0

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._warm_ups:
                self._before = self._ours = sys.getswitchinterval()
                if self._before > self.SECONDS:
                    sys.setswitchinterval(self.SECONDS)
                    self._ours = sys.getswitchinterval()
            self._warm_ups += 1
        try:
            yield
        finally:
            with self._lock:
                self._warm_ups -= 1
                # If the program has set its own meanwhile, that stays.
                if not self._warm_ups and sys.getswitchinterval() == self._ours != self._before:
                    sys.setswitchinterval(self._before + 1e-9)  # Python rounds it down.


_short_switch_interval = _ShortSwitchInterval()


def _forward(model: Callable[..., Any], *inputs: Tensor) -> tuple[bool, Any]:
    # The flag is a constant True in compiled code, and False in eager code.
    return torch.compiler.is_dynamo_compiling(), model(*inputs)


def _copies(inputs: Sequence[Tensor]) -> list[Tensor]:
    """A graph is for one layout and kind of tensor, so requests and warm-ups get the same."""
    with torch.inference_mode(False):
        return [x.detach().clone(memory_format=torch.contiguous_format) for x in inputs]


class _Version:
    """One model, with its graphs and the state of its warm-ups."""

    def __init__(self, model: Callable[..., Any], options: dict[str, Any]) -> None:
        # Graphs and the recompile limit belong to a code object, so each model gets its own.
        forward = FunctionType(_forward.__code__.replace(), globals())
        # With fullgraph, reaching that limit is an error, and a hit covers the whole model.
        self.compiled = torch.compile(forward, fullgraph=True, **options)
        self.model = model
        self.warm_ups: dict[Signature, Future[None]] = {}
        self.errors: dict[Signature, str] = {}

    def run(self, stance: str, inputs: Sequence[Tensor]) -> Any:
        # Grad mode is per thread, and a graph is for one mode, so the caller's must not count.
        with torch.compiler.set_stance(stance), torch.inference_mode(False), torch.no_grad():
            return self.compiled(self.model, *inputs)


class NoWait:
    """Calls a model's graph if there is one. If not, runs it eagerly and compiles in a thread.

    Any thread or task may call it, with tensors. `options` go to torch.compile.
    """

    def __init__(self, model: Callable[..., Any], **options: Any) -> None:
        self._options = options
        self._version = _Version(model, options)
        self._warmer = ThreadPoolExecutor(1, thread_name_prefix="warm-up")
        self._lock = threading.Lock()
        self._counts = Counter(hits=0, misses=0, warm_ups=0, failed_warm_ups=0)

    def __call__(self, *inputs: Tensor) -> Any:
        version = self._version
        hit, output = version.run("eager_on_recompile", _copies(inputs))
        self._count("hits" if hit else "misses")
        if not hit:
            self._request_warm_up(version, inputs)
        return output

    def swap(self, model: Callable[..., Any]) -> None:
        """Serve another model from now on. Calls that have begun finish with the old one."""
        self._version = _Version(model, self._options)

    @property
    def counts(self) -> dict[str, int]:
        with self._lock:
            return dict(self._counts)

    @property
    def errors(self) -> list[str]:
        """Why the present model's warm-ups failed. Inputs like theirs stay eager."""
        with self._lock:
            return list(self._version.errors.values())

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for the warm-ups that the present model has queued. True if none is left."""
        with self._lock:
            queued = list(self._version.warm_ups.values())
        return not wait(queued, timeout).not_done

    def close(self) -> None:
        """After the last call: drop queued warm-ups, and wait for one that is running."""
        self._warmer.shutdown(cancel_futures=True)

    def _count(self, name: str) -> None:
        with self._lock:
            self._counts[name] += 1

    def _request_warm_up(self, version: _Version, inputs: Sequence[Tensor]) -> None:
        key = tuple((tuple(x.shape), x.dtype, x.device) for x in inputs)
        copies = _copies(inputs)  # The caller may reuse its tensors.
        with self._lock:
            if key not in version.warm_ups and key not in version.errors:
                version.warm_ups[key] = self._warmer.submit(self._warm_up, version, key, copies)

    def _warm_up(self, version: _Version, key: Signature, inputs: Sequence[Tensor]) -> None:
        try:
            if version is self._version:
                # Said outright, since a pool takes on any stance that its caller has open.
                with _short_switch_interval():
                    hit, _ = version.run("default", inputs)
                if not hit:
                    raise RuntimeError("torch.compile ran the model without compiling it")
                self._count("warm_ups")
        except Exception as error:
            log.exception("The warm-up for %s failed, so such requests stay eager", key)
            self._count("failed_warm_ups")
            with self._lock:
                version.errors[key] = f"{key}: {type(error).__name__}: {error}"
        finally:
            with self._lock:
                del version.warm_ups[key]
