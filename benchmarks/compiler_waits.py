"""Times how long a compile does nothing but wait for a C++ or Triton compiler."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable
from typing import Any

from torch._guards import CompileContext
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.cpp_builder import CppBuilder
from torch._inductor.cpu_vec_isa import VecISA

# Each waits for Inductor's pool of compilers, or runs one itself.
WAITS = (
    (AsyncCompile, "wait"),
    (AsyncCompile, "triton"),
    (CppBuilder, "build"),
    (VecISA, "check_build"),
)


class CompilerWaits:
    """Only Dynamo's compiles and their backwards count, which are what holds the compile lock."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._thread = threading.local()
        for owner, name in WAITS:
            setattr(owner, name, self._timed(getattr(owner, name)))

    def _timed(self, wait: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(wait)
        def timed(*args: Any, **kwargs: Any) -> Any:
            if CompileContext.try_get() is None or getattr(self._thread, "waiting", False):
                return wait(*args, **kwargs)
            self._thread.waiting, start = True, time.perf_counter()
            try:
                return wait(*args, **kwargs)
            finally:
                self._thread.waiting = False
                self.seconds += time.perf_counter() - start

        return timed
