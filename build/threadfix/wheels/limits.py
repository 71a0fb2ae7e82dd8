"""Open and read a zip file in bounded time and memory, whatever it claims to hold."""

import zipfile
from collections.abc import Iterable
from pathlib import Path

from threadfix.system.errors import ThreadfixError
from threadfix.system.files import MAX_FILE_SIZE, MB

# A CUDA wheel has about 13,000 entries, 2 GB unpacked, and 60 MB of Python.
MAX_ENTRIES = 100_000
MAX_UNPACKED_SIZE = 50_000 * MB
MAX_READ_SIZE = 256 * MB


def open_archive(path: Path) -> zipfile.ZipFile:
    # zipfile parses all of the directory as it opens a file, and has no public way to ask first.
    with path.open("rb") as file:
        end = zipfile._EndRecData(file)  # type: ignore[attr-defined]
    if end:
        _require_size(path, "its list of files", end[zipfile._ECD_SIZE], MAX_FILE_SIZE)  # type: ignore[attr-defined]
    archive = zipfile.ZipFile(path)
    members = archive.infolist()
    if len(members) > MAX_ENTRIES:
        raise _refusal(path, f"it has {len(members):,} entries, and the limit is {MAX_ENTRIES:,}")
    _require_size(path, "its content", sum(m.file_size for m in members), MAX_UNPACKED_SIZE)
    for member in members:
        # zipfile puts no bound on what one block of another method unpacks to.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise _refusal(path, f"{member.filename} is compressed, but not with deflate")
    return archive


def read_members(archive: zipfile.ZipFile, names: Iterable[str]) -> dict[str, bytes]:
    members, files = [archive.getinfo(name) for name in names], {}
    for member in members:
        _require_size(archive.filename, member.filename, member.file_size, MAX_FILE_SIZE)
    total = sum(member.file_size for member in members)
    _require_size(archive.filename, "its metadata and Python", total, MAX_READ_SIZE)
    for member in members:
        with archive.open(member) as file:
            # With no size, zipfile would unpack gigabytes before it saw that the entry lies.
            files[member.filename] = file.read(member.file_size + 1)
    return files


def _require_size(wheel: object, what: str, size: int, limit: int) -> None:
    if size > limit:
        why = f"{what} takes {size / MB:,.1f} MB, and the limit is {limit // MB:,} MB"
        raise _refusal(wheel, why)


def _refusal(wheel: object, why: str) -> ThreadfixError:
    return ThreadfixError(
        f"{wheel} is unlike any real wheel: {why}.", "Start from an official one."
    )
