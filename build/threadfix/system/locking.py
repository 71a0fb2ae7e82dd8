"""Make two runs of the tool take turns on a folder."""

import fcntl
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from threadfix.system.progress import say

_log = logging.getLogger(__name__)


def exclusive(folder: Path, *, quiet: bool = False) -> AbstractContextManager[None]:
    """Hold the folder's lock. It leaves no file behind, and ends with the process.

    `quiet` is for work that is short, and that the lock only saves from being done twice.
    """
    tell = _log.debug if quiet else say
    return _locked(folder, fcntl.LOCK_EX, if_busy=tell, if_unlockable=tell)


def shared(folder: Path) -> AbstractContextManager[None]:
    """Read the folder while no run holds `exclusive` on it. Readers do not wait for each other."""
    return _locked(folder, fcntl.LOCK_SH, if_busy=say, if_unlockable=_log.debug)


@contextmanager
def _locked(
    folder: Path, mode: int, if_busy: Callable[[str], None], if_unlockable: Callable[[str], None]
) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            if_busy(f"Waiting for another run that uses {folder}")
            fcntl.flock(descriptor, mode)
        except OSError:
            # Some cluster file systems have no locks. Each write is still atomic.
            if_unlockable(f"warning: {folder} cannot be locked, so do not start a second run.")
        yield
    finally:
        os.close(descriptor)
