"""Record all that an overlay holds, so that any damage to it shows.

Python adds bytecode while jobs run. Such a file is loaded once on trial, and recorded from then on.
"""

import json
import os
import stat
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from threadfix.system.files import replacing, sha256
from threadfix.system.process import run

FILE = "receipt.json"
FOLDER = "folder"

_LOAD_BYTECODE = """
import importlib.util, marshal, os, sys, types
for path in sys.stdin.buffer.read().split(b"\\0"):
    try:
        with open(path, "rb") as file:
            assert file.read(16)[:4] == importlib.util.MAGIC_NUMBER
            assert isinstance(marshal.loads(file.read()), types.CodeType)
        # Python renames a finished file into place, so a later write was someone else's.
        assert os.stat(path).st_mtime_ns <= os.stat(os.path.dirname(path)).st_mtime_ns
    except Exception:
        sys.stdout.buffer.write(path + b"\\0")
"""

# By path below the root: FOLDER, a link's target, or a file's mode and hash.
Entries = dict[str, str]


@dataclass(frozen=True)
class Receipt:
    inputs: str
    entries: Entries

    @classmethod
    def read(cls, root: Path) -> "Receipt":
        try:
            data = json.loads((root / FILE).read_bytes())
            return cls(data["inputs"], {**data["entries"]})
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            return cls("", {})

    def write(self, root: Path) -> None:
        with replacing(root / FILE, alone=False) as partial:
            partial.write_text(json.dumps(asdict(self)))

    def new_bytecode(self, found: Entries) -> set[str]:
        """What Python has written, where there was nothing or a link to stale bytecode."""
        return {
            path
            for path, entry in found.items()
            if is_bytecode(path) and _is_file(entry) and not _is_file(self.entries.get(path, ""))
        }


def is_bytecode(path: str) -> bool:
    return path.endswith(".pyc") and path.rpartition("/")[0].endswith("/__pycache__")


def _is_file(entry: str) -> bool:
    return entry.startswith("file ")


def survey(root: Path) -> Entries:
    found = dict(_entries(str(root), ""))
    if found.get(FILE) != FOLDER:
        found.pop(FILE, None)
    return found


def _entries(folder: str, prefix: str) -> Iterator[tuple[str, str]]:
    with os.scandir(folder) as entries:
        for entry in entries:
            path = prefix + entry.name
            if path.endswith(".partial") or path.rstrip("0123456789").endswith(".pyc."):
                continue  # Another process is writing it.
            with suppress(FileNotFoundError):
                if entry.is_symlink():
                    yield path, f"link {os.readlink(entry.path)}"  # noqa: PTH115 (thousands of them)
                elif entry.is_dir():
                    yield path, FOLDER
                    yield from _entries(entry.path, f"{path}/")
                elif entry.is_file() and os.access(entry.path, os.R_OK):
                    mode = entry.stat().st_mode & stat.S_IRWXU
                    yield path, f"file {mode:o} {sha256(Path(entry.path).read_bytes())}"
                else:
                    yield path, "unreadable"


def unloadable(python: Path, root: Path, paths: Collection[str]) -> set[str]:
    """Those of some bytecode files that are damaged. Damage can even crash the Python."""
    if not paths:
        return set()
    listed = os.fsencode("\0".join(paths))
    command: list[str | Path] = [python, "-I", "-S", "-B", "-c", _LOAD_BYTECODE]
    result = run(command, cwd=root, stdin=listed, check=False)
    return set(paths if result.returncode else filter(None, os.fsdecode(result.stdout).split("\0")))
