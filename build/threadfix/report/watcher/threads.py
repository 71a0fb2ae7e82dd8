"""Note each thread but the main one that compiles, traces, calls compiled code or draws."""

import _thread
import functools
import os
import threading
from _thread import get_ident
from collections.abc import Callable
from typing import Any

from . import draws
from .records import Kind, Recorder
from .wrapping import Begin, Wrapper

COMPILED, TRACED, CALLED, DREW = "compiled", "traced", "called compiled code", "drew random numbers"


class _Noted(threading.local):
    def __init__(self) -> None:
        self.actions: set[str] = set()


class Threads:
    def __init__(self, recorder: Recorder, wrapper: Wrapper) -> None:
        self._recorder, self._wrapper = recorder, wrapper
        self.main = threading.main_thread().ident
        self._noted = _Noted()

    def note(self, action: str) -> None:
        """Also ends the watch on this thread's draws, since tensor guards would see its mark."""
        import torch

        marked = draws.is_marked()
        draws.set_mark(False)
        if get_ident() == self.main or action in self._noted.actions:
            return
        if torch._C._current_graph_task_id() == -1:
            self._noted.actions.add(action)
            self._recorder.add(Kind.THREAD, {action: [threading.current_thread().name]})
        # This may be autograd's thread. With no mark, its caller is the main one or a noted one.
        elif marked:
            self._recorder.add(Kind.THREAD, {action: ["(the caller of a backward pass)"]})

    def noting(self, action: str) -> Begin:
        return lambda *_, **__: self.note(action)

    def watch_draws(self) -> None:
        """Mark each thread that Python starts from now on. Only a thread can mark itself."""
        draws.call_on_marked_draws(functools.partial(self._wrapper.quietly, self.note, DREW))
        os.register_at_fork(after_in_child=self._become_main)
        thread: Any = threading.Thread
        thread._bootstrap_inner = self._wrapper.around(thread._bootstrap_inner, self._mark)
        start = _thread.start_new_thread

        def start_new_thread(function: Callable[..., Any], /, *args: Any) -> int:
            return start(self._wrapper.around(function, self._mark), *args)

        _thread.start_new_thread = start_new_thread
        self._mark()
        watched = (self.main, get_ident())
        if older := [each.name for each in threading.enumerate() if each.ident not in watched]:
            self._recorder.add(Kind.UNWATCHED, {"threads that began before `import torch`": older})

    def _mark(self, /, *_: object, **__: object) -> None:
        draws.set_mark(get_ident() != self.main)  # A thread of gevent's runs on the main one.

    def _become_main(self) -> None:
        self.main = get_ident()
        draws.set_mark(False)
