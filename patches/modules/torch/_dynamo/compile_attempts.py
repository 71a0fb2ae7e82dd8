"""Compile a frame again if another thread has changed what it was being traced under."""

from collections.abc import Callable
from typing import Any

from torch._process_settings import watch_settings
from torch._scoped_state import AutogradScopedVar


_RETRIES = 3
_may_retry = AutogradScopedVar(False)


class _Disturbed(BaseException):
    """Not an Exception, which Dynamo would take for a fault of the frame."""


def compile_again(reason: str) -> None:
    """Returns in the last attempt, which goes on as it would with no other thread."""
    if _may_retry.get():
        raise _Disturbed(reason)


def compile_again_if_iteration_failed(error: Exception) -> None:
    """For a dict, set or deque that changes while Dynamo walks it. Only the text tells."""
    if type(error) is RuntimeError and str(error).endswith(" during iteration"):
        compile_again(str(error))


def retry_if_disturbed(attempt: Callable[[], Any]) -> Any:
    for _ in range(_RETRIES):
        with watch_settings() as settings, _may_retry.scope(True):
            try:
                result = attempt()
            except _Disturbed:
                continue
            except Exception:
                # A compile that saw two sets of settings fails its own checks. An error
                # that has another cause is raised again by the next attempt.
                if not settings.saw_change:
                    raise
            else:
                if not settings.saw_change:
                    return result
    with _may_retry.scope(False):
        return attempt()
