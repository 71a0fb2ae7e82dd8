"""Count the compiled calls that stock would take for part of another thread's FX trace."""

import os
import threading
from threading import Thread

from .records import Kind, Recorder
from .wrapping import End


class _Spans(dict[object, Thread]):
    """The stretches of one kind of work that are open now, each with its thread."""

    def __init__(self) -> None:
        os.register_at_fork(after_in_child=self._keep_own)

    def _keep_own(self) -> None:
        for key, thread in self.copy().items():
            if thread is not threading.current_thread():
                del self[key]

    def begin(self, *_: object, **__: object) -> End:
        key = object()
        self[key] = threading.current_thread()
        return lambda: self.pop(key, None)

    def threads(self) -> list[Thread]:
        return list(self.copy().values())


class Traces:
    def __init__(self, recorder: Recorder, release: tuple[int, ...]) -> None:
        self._recorder = recorder
        self._release = release
        self.running = _Spans()
        self.compiles = _Spans()
        # An eager cond or flex_attention clears the flag before it calls torch.compile.
        self.cleared = _Spans()

    def begin_trace(self, *_: object, **__: object) -> End | None:
        import torch

        # From 2.9 the check passes during is_compiling(), which on stock holds for all threads.
        if self._release >= (2, 9) and torch.compiler.is_compiling():
            return None
        return self.running.begin()

    def count_call(self) -> None:
        import torch

        config, caller = torch._dynamo.config, threading.current_thread()
        tracing = self.running.threads()
        if (
            not tracing
            or caller in (*tracing, *self.cleared.threads())
            or (self._release >= (2, 9) and torch.compiler.is_compiling())
            # On 2.13 any thread's compile makes is_compiling() true.
            or (self._release >= (2, 13) and self.compiles)
            or getattr(config, "force_compile_during_fx_trace", False)
        ):
            return
        self._recorder.add(
            Kind.FX_ERROR if config.error_on_nested_fx_trace else Kind.UNCOMPILED,
            {"calling threads": [caller.name], "tracing threads": [t.name for t in tracing]},
        )
