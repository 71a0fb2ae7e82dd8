"""Open a torch wheel, and refuse a file that is not an intact, unpatched one."""

import email
import errno
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from packaging.utils import InvalidWheelFilename, canonicalize_version, parse_wheel_filename
from packaging.version import Version

from threadfix.series.variant import Variant
from threadfix.system.errors import ThreadfixError
from threadfix.system.files import naming, sha256_file
from threadfix.wheels.limits import open_archive, read_members
from threadfix.wheels.provenance import RECORD_FILE
from threadfix.wheels.version_file import VERSION_FILE, VersionFile

_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    struct.error,
    EOFError,
    ValueError,
    OverflowError,
    RuntimeError,
)
_THREADS = 4
_METADATA = ("METADATA", "WHEEL", "RECORD")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        with naming(path):
            yield
    except (OSError, *_DAMAGE) as error:
        if isinstance(error, OSError) and error.errno not in (errno.EINVAL, None):
            raise
        why = "an offset leads outside the file" if getattr(error, "errno", None) else error
        raise _damaged(path, why) from error


def _damaged(path: Path, why: object) -> ThreadfixError:
    return ThreadfixError(f"{path} is truncated or damaged ({why}).", "Download it again.")


def _require_metadata(path: Path, version: Version, files: Mapping[str, bytes]) -> None:
    about = email.message_from_string(files["METADATA"].decode("utf-8-sig"))
    stated = canonicalize_version(about.get("Version", "").strip())
    if about.get("Name", "").strip().lower() != "torch" or stated != canonicalize_version(version):
        raise _damaged(path, f"its METADATA does not say torch {version}")
    if "Wheel-Version" not in email.message_from_string(files["WHEEL"].decode("utf-8-sig")):
        raise _damaged(path, "its WHEEL has no Wheel-Version")
    try:
        listed = files["RECORD"].decode()
    except UnicodeError as error:
        raise _damaged(path, "its RECORD is not in UTF-8") from error
    if VERSION_FILE not in listed:
        raise _damaged(path, "its RECORD does not list its files")


def _is_dist_info_of(folder: str, version: Version) -> bool:
    spelled = folder.removeprefix("torch-").removesuffix(".dist-info")
    return canonicalize_version(spelled) == canonicalize_version(version)


@dataclass(frozen=True)
class TorchWheel:
    path: Path
    version: Version  # As the file name has it. PyPI's wheels have no local label.
    build_number: int | None
    release: str
    variant: Variant
    dist_info: str
    # Stays open as long as this object lives: reading its 12,000 entries takes 0.1 s each time.
    archive: zipfile.ZipFile

    @classmethod
    def open(cls, path: Path) -> "TorchWheel":
        if not path.is_file():
            raise ThreadfixError(f"{path} is not a file.", "Give the path of a torch wheel.")
        try:
            project, version, build, _ = parse_wheel_filename(path.name)
        except InvalidWheelFilename as error:
            raise ThreadfixError(
                f"{path.name} is not the name of a wheel.",
                "Give a torch wheel, under the name that it was published with.",
            ) from error
        with _reading(path):
            archive = open_archive(path)
            names = set(archive.namelist())
            folders = {name.partition("/")[0] for name in names if ".dist-info/" in name}
            # A vendor's folder need not spell its version in the normal form: nv26.02.
            named = (f for f in sorted(folders) if _is_dist_info_of(f, version))
            dist_info = next(named, f"torch-{version}.dist-info")
            if project != "torch" or VERSION_FILE not in names:
                raise ThreadfixError(f"{path.name} is not a wheel of torch.", "Give one that is.")
            if any(f"{folder}/{RECORD_FILE}" in names for folder in folders):
                raise ThreadfixError(
                    f"{path.name} is already patched.",
                    "Install it as it is, or start from the official wheel.",
                )
            about = VersionFile.parse(read_members(archive, [VERSION_FILE])[VERSION_FILE], path)
        metadata = {f"{dist_info}/{name}" for name in _METADATA}
        if not metadata.issubset(names) or Version(about.release).release != version.release:
            raise ThreadfixError(
                f"{path.name} does not hold torch {version} with its metadata.",
                "Download it again, and keep its name.",
            )
        with _reading(path):
            files = read_members(archive, metadata)
            _require_metadata(path, version, {n: files[f"{dist_info}/{n}"] for n in _METADATA})
        number = build[0] if build else None
        return cls(path, version, number, about.release, about.variant, dist_info, archive)

    @property
    def names(self) -> list[str]:
        return self.archive.namelist()

    @property
    def tag(self) -> str:
        """The last part of the file name, such as cp312-cp312-manylinux_2_28_x86_64."""
        return "-".join(self.path.stem.split("-")[-3:])

    @property
    def python(self) -> str:
        """The Python that it is for, such as 3.12 or 3.13t."""
        interpreter, abi, _ = self.tag.split("-")  # Some wheels for macOS have the ABI "none".
        return "3." + (abi if abi.startswith("cp3") else interpreter).removeprefix("cp3")

    @cached_property
    def sha256(self) -> str:
        return sha256_file(self.path)

    def require_intact(self) -> None:
        """Check each member's CRC. Repacking copies most of them without looking inside."""

        def check(members: list[zipfile.ZipInfo]) -> None:
            with zipfile.ZipFile(self.path) as archive:  # One is not safe to share among threads.
                for member in members:
                    with archive.open(member) as file:
                        while file.read(1 << 20):
                            pass

        members = sorted(self.archive.infolist(), key=lambda member: -member.file_size)
        with _reading(self.path), ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(check, (members[start::_THREADS] for start in range(_THREADS))))

    def read(self, paths: Iterable[str]) -> dict[str, bytes]:
        """The content of those of `paths` that the wheel holds."""
        present = set(self.names)
        with _reading(self.path):
            return read_members(self.archive, (path for path in paths if path in present))
