"""Make two runs of the tool take turns on a folder."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from threadfix.progress import say


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Hold the folder's lock. It leaves no file behind, and ends with the process."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say(f"Waiting for another run that uses {folder}")
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        except OSError:
            # Some cluster file systems have no locks. Each write is still atomic.
            say(f"warning: {folder} cannot be locked, so do not start a second run on it.")
        yield
    finally:
        os.close(descriptor)
