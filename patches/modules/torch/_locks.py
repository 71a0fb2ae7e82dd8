"""
Locks that survive a fork. None is made at import: gevent and eventlet may replace the
threading module later, and a lock from before that lets every greenlet in at once.
"""

import _thread
import os
import threading
from typing import Any

from torch._scoped_state import skip_this_module_in_dynamo


skip_this_module_in_dynamo()

_locks: dict[object, Any] = {}


def process_lock(name: object) -> Any:
    """The process's one RLock of this name."""
    return _locks.get(name) or _locks.setdefault(name, threading.RLock())


def native_process_lock(name: object) -> Any:
    """
    The same, for code that never yields to another greenlet while it holds the lock.
    gevent's own loses wake-ups when the workers of its thread pool contend for it.
    """
    return _locks.get(name) or _locks.setdefault(name, _thread.RLock())


def _forget_other_threads() -> None:
    # Only the thread that forked lives on, so nobody else will ever release.
    for lock in _locks.values():
        if not lock._is_owned():
            lock._at_fork_reinit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
