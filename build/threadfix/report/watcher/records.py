"""Keep counts in files as they change, since a process can end without warning.

Each process maps a file of counters, so a count costs no system call. The names that go with the
counts are appended to a second file, each once.
"""

import enum
import json
import mmap
import os
import struct
import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path


class Kind(enum.IntEnum):
    PROCESS = 0
    FX_ERROR = 1
    UNCOMPILED = 2
    REWIND = 3
    OVERLAP = 4
    DUPLICATE = 5
    LIMIT = 6
    THREAD = 7
    UNWATCHED = 8
    FAILURE = 9


_COUNTERS = struct.Struct(f"{len(Kind)}Q")
# A server with a thread for each request would otherwise fill the disk with their names.
_MOST_DETAILS = 10_000


class Recorder:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._counts: memoryview | None = None
        self._forget()
        os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self._lock = threading.RLock()
        self._stem = self._folder / os.urandom(8).hex()  # Process ids are used again.
        self._has_own_counts = False
        self._written: set[tuple[int, str, str]] = set()

    def open(self) -> None:
        """Count this process as watched."""
        self.add(Kind.PROCESS, {}, count=0)

    def add(self, kind: Kind, details: Mapping[str, Iterable[str]], count: int = 1) -> None:
        with self._lock, suppress(OSError):  # A daemon can outlive the folder.
            if not self._has_own_counts:
                self._map_counts()
            if self._counts is not None:
                self._counts[kind] += count
            rows = [(int(kind), label, name) for label in details for name in details[label]]
            new = [row for row in rows if row not in self._written]
            if new and len(self._written) < _MOST_DETAILS:
                self._written.update(new)
                with self._stem.with_suffix(".details").open("ab") as log:
                    log.write(json.dumps(new).encode() + b"\n")

    def _map_counts(self) -> None:
        """If this fails, a forked child counts in its parent's file.

        Any other process then has no counters, and the tool takes it for one that it did not reach.
        """
        with suppress(OSError), self._stem.with_suffix(".counts").open("w+b", buffering=0) as file:
            file.write(bytes(_COUNTERS.size))
            self._counts = memoryview(mmap.mmap(file.fileno(), 0)).cast("Q")
            self._counts[Kind.PROCESS], self._has_own_counts = 1, True


@dataclass
class Total:
    count: int = 0
    details: dict[str, set[str]] = field(default_factory=dict)

    def add(self, label: str, names: set[str]) -> None:
        if names:
            self.count += len(names)
            self.details[label] = names


def read(folder: Path) -> dict[Kind, Total]:
    """The sum over all processes. One that was killed may have left a file or a line unfinished."""
    totals = {kind: Total() for kind in Kind}
    for path in folder.glob("*.counts"):
        with suppress(struct.error):
            for kind, count in zip(Kind, _COUNTERS.unpack(path.read_bytes()), strict=True):
                totals[kind].count += count
    for path in folder.glob("*.details"):
        for line in path.read_bytes().split(b"\n")[:-1]:
            for kind, label, name in json.loads(line):
                totals[kind].details.setdefault(label, set()).add(name)
    return totals
