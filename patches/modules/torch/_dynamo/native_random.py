"""
The native frame evaluator calls random.getstate() before each callback and
random.setstate() after it, which rewinds the draws of other threads. See
Note [Restoring process-wide state].

Python code can only prevent that by standing in for random.setstate, for the instant
between the callback's return and that call.
"""

from __future__ import annotations

import random
import threading
from typing import Any


_lock = threading.RLock()
_skipping_threads: set[int] = set()
_real_setstate = random.setstate


def _setstate_unless_skipped(state: Any) -> None:
    with _lock:
        if threading.get_ident() not in _skipping_threads:
            return _real_setstate(state)
        _skipping_threads.remove(threading.get_ident())
        if not _skipping_threads:
            random.setstate = _real_setstate


def skip_next_rewind() -> None:
    """Ignore the calling thread's next random.setstate()."""
    global _real_setstate
    with _lock:
        if random.setstate is not _setstate_unless_skipped:
            _real_setstate, random.setstate = random.setstate, _setstate_unless_skipped
        _skipping_threads.add(threading.get_ident())
