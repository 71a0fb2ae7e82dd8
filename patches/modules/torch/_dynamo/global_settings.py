"""
Process-wide settings, such as the default dtype, that change during a compile. See
Note [Restoring process-wide state].
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch._C._dynamo.guards import GlobalStateGuard

from .other_threads import ThreadWatch


if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import TracebackType


_MAX_ATTEMPTS = 4

# How often Dynamo has traced torch.use_deterministic_algorithms, which it applies on
# the spot and so has to undo whatever other threads do. Guarded by compile_lock.
deterministic_calls_traced = 0


class _Attempt:
    def __init__(self, is_last: bool) -> None:
        self.is_last = is_last
        self.disturbed = False

    def __enter__(self) -> None:
        self._settings, self._watch = GlobalStateGuard(), ThreadWatch()

    def __exit__(
        self,
        exc_type: type[BaseException] | None,
        exc: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        self.disturbed = not self._watch.stop() and not self._settings.check()
        # A compile that saw two sets of settings fails its own checks. An error that
        # has another cause is raised again by the next attempt.
        return self.disturbed and not self.is_last and isinstance(exc, Exception)


def compile_attempts() -> Iterator[_Attempt]:
    """
    Context managers to compile a frame under, until no other thread has changed a
    setting midway. Such a graph would be right neither before nor after the change.
    """
    for number in range(1, _MAX_ATTEMPTS + 1):
        attempt = _Attempt(is_last=number == _MAX_ATTEMPTS)
        yield attempt
        if not attempt.disturbed:
            return
