"""Find the command's processes that the watcher did not reach, and so cannot speak for."""

import os
from contextlib import suppress
from pathlib import Path

_LONGEST_NAME = 60


def descendants() -> list[Path]:
    """The folder in /proc of each living process below this one."""
    children: dict[str, list[Path]] = {}
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, ValueError):  # It has just ended.
            state, parent = (process / "stat").read_bytes().rpartition(b")")[2].split()[:2]
            if state != b"Z":
                children.setdefault(parent.decode(), []).append(process)
    found = children.pop(str(os.getpid()), [])
    for process in found:
        found += children.pop(process.name, [])
    return found


def is_unwatched(process: Path, folder: Path) -> bool:
    """The watcher maps its counters, which are in `folder`, before torch loads its library."""
    try:
        maps = (process / "maps").read_bytes()
    except OSError as error:
        return isinstance(error, PermissionError)
    is_whole = b"[stack]" in maps  # The list breaks off if the process ends meanwhile.
    return is_whole and b"/libtorch_python.so" in maps and os.fsencode(folder.name) not in maps


def name_of(process: Path) -> str:
    try:
        words = (process / "cmdline").read_bytes().replace(b"\0", b" ").split()
    except OSError:
        words = []
    line = b" ".join([*(word.rpartition(b"/")[2] for word in words[:1]), *words[1:]])
    return line.decode(errors="replace")[:_LONGEST_NAME] or f"process {process.name}"
