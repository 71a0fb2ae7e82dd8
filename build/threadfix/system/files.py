"""Read, hash and replace files, so that no reader ever sees half of one."""

import glob
import hashlib
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from threadfix.system.errors import ThreadfixError

# Contents by relative POSIX path. A file that does not exist has no entry.
Files = Mapping[str, bytes]

MB = 10**6
# For a file that is read whole. The largest in a real torch, its RECORD, has under 2 MB.
MAX_FILE_SIZE = 16 * MB


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Put `path` into a failed read or write, which names no file by itself."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(path)
        raise


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def sha256_file(path: Path) -> str:
    digest = hashlib.sha256()
    with naming(path), path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def is_inside(path: str) -> bool:
    """Whether a stored path stays below the folder that it is relative to."""
    return not {"", ".", ".."}.intersection(path.split("/"))


def remove_partials(path: Path) -> None:
    """Delete what killed attempts to replace `path` left beside it."""
    for stale in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
        stale.unlink(missing_ok=True)


@contextmanager
def replacing(path: Path, *, alone: bool = True) -> Iterator[Path]:
    """Yield a new file's path, and rename that over `path` if the block succeeds.

    This never writes through `path`, which may be a hard link into uv's or conda's cache.
    Unless it is `alone`, another process may be replacing the same file.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    if alone:
        remove_partials(path)
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        yield partial
        partial.replace(path)
    except OSError as error:
        if error.filename in (None, str(partial)) or error.filename2:
            error.filename, error.filename2 = str(path), None
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_file(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)
        if path.exists():
            shutil.copymode(path, partial)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a folder that becomes `path`, which is absent or empty, if the block succeeds."""
    path = path.resolve()
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    partial.mkdir(parents=True)
    try:
        yield partial
        if path.exists():  # It may be a shell's working directory, so it has to stay.
            for child in partial.iterdir():
                child.rename(path / child.name)
        else:
            partial.rename(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def read_file(path: Path) -> bytes:
    with naming(path):
        if path.stat().st_size > MAX_FILE_SIZE:
            raise ThreadfixError(
                f"{path} is larger than the limit of {MAX_FILE_SIZE // MB} MB.",
                "No intact file of its kind is that large. Restore it, or install it again.",
            )
        return path.read_bytes()


def read_files(root: Path, paths: Iterable[str]) -> dict[str, bytes]:
    return {path: read_file(root / path) for path in paths if (root / path).is_file()}


def write_files(root: Path, files: Files) -> None:
    """Fill a scratch folder. Use `write_file` for anything that someone else may read."""
    for path, content in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        with naming(root / path):
            (root / path).write_bytes(content)
