"""Compile a frame again if another thread has changed what it was being traced under."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeVar

from torch._process_settings import watching


if TYPE_CHECKING:
    from collections.abc import Callable


_T = TypeVar("_T")

_MAX_ATTEMPTS = 4


class Disturbed(BaseException):
    """Not an Exception, which Dynamo would take for a fault of the frame."""


def until_undisturbed(attempt: Callable[[], _T]) -> _T:
    for _ in range(_MAX_ATTEMPTS - 1):
        with watching() as settings:
            try:
                result = attempt()
            except Disturbed:
                continue
            except Exception:
                # A compile that saw two sets of settings fails its own checks. An error
                # that has another cause is raised again by the next attempt.
                if not settings.changes:
                    raise
            else:
                if not settings.changes:
                    return result
    try:
        return attempt()
    except Disturbed as error:
        raise RuntimeError(
            f"Another thread changed this function's inputs during each of "
            f"{_MAX_ATTEMPTS} attempts to compile it: {error}. Give the compiled "
            "function a copy, or pause that thread for the first call."
        ) from None
