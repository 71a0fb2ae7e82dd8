"""patches/manifest.json: the supported releases, their series, and the fixes."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from threadfix.errors import ThreadfixError
from threadfix.files import Files, is_inside, sha256, write_file
from threadfix.project import patches_dir
from threadfix.variant import CPU, Variant

FORMAT = 1
FILE_NAME = "manifest.json"


@dataclass(frozen=True)
class FileHashes:
    """The sha256 of a file before and after a series. None means that it does not exist."""

    before: str | None
    after: str | None


def hash_of(files: Files, path: str) -> str | None:
    return sha256(files[path]) if path in files else None


def parse_hashes(table: Mapping[str, Any]) -> dict[str, FileHashes]:
    for path in table:
        if not is_inside(path):
            raise ValueError(f"the path {path!r} leaves the tree")
    return {path: FileHashes(row["before"], row["after"]) for path, row in table.items()}


def normalize_release(text: str) -> str:
    """Read 2.10 and v2.10.0 as 2.10.0."""
    try:
        version = Version(text)
    except InvalidVersion as error:
        raise ThreadfixError(f"{text!r} is not a torch release.", "Write it as 2.10.0.") from error
    return f"{version}.0" if str(version) == f"{version.major}.{version.minor}" else str(version)


@dataclass(frozen=True)
class Fix:
    summary: str
    needed: str  # A version specifier: the releases that have the fault.
    upstream: bool = True  # Whether it belongs in the pull request.

    def is_needed_by(self, version: str) -> bool:
        return SpecifierSet(self.needed).contains(version, prereleases=True)


@dataclass(frozen=True)
class Release:
    version: str
    commit: str
    pypi_cuda: str  # Of the Linux x86_64 wheel.
    index_cuda: tuple[str, ...]  # On PyTorch's own index.
    pythons: tuple[str, ...]
    series: tuple[str, ...]  # Paths below patches/, each in the folder of its fix.
    files: Mapping[str, FileHashes]

    @property
    def pypi_variant(self) -> Variant:
        return Variant.parse(self.pypi_cuda)

    @property
    def variants(self) -> tuple[Variant, ...]:
        cudas = sorted({self.pypi_cuda, *self.index_cuda}, key=Version)
        return (*map(Variant.parse, cudas), CPU)

    @property
    def fixes(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name.partition("/")[0] for name in self.series))


@dataclass(frozen=True)
class Manifest:
    folder: Path
    revision: int  # The N of the label threadfixN.
    fixes: Mapping[str, Fix]
    releases: Mapping[str, Release]  # Oldest first.

    @classmethod
    def load(cls, folder: Path | None = None) -> "Manifest":
        folder = folder or patches_dir()
        path = folder / FILE_NAME
        try:
            # From bytes, json takes the byte order marks that Windows editors add.
            data = json.loads(path.read_bytes())
            if type(data["format"]) is not int:
                raise TypeError("'format' must be a whole number")
            if data["format"] != FORMAT:
                raise ThreadfixError(
                    f"{path} has format {data['format']!r}, and this tool reads format {FORMAT}.",
                    "Update the tool.",
                )
            fixes = {name: _parse_fix(row) for name, row in data["fixes"].items()}
            rows = data["releases"]
            releases = {v: _parse_release(v, rows[v]) for v in sorted(rows, key=Version)}
            return cls(folder, int(data["revision"]), fixes, releases)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            problem = f"it lacks the key {error}" if isinstance(error, KeyError) else error
            raise ThreadfixError(
                f"{path} is not a valid manifest: {problem}.", "Correct it, or restore it from git."
            ) from error

    def save(self) -> None:
        releases = {v: asdict(self.releases[v]) for v in sorted(self.releases, key=Version)}
        for row in releases.values():
            del row["version"]
        fixes = {name: asdict(fix) for name, fix in self.fixes.items()}
        for row in fixes.values():
            if row["upstream"]:
                del row["upstream"]
        data = {
            "format": FORMAT,
            "revision": self.revision,
            "fixes": fixes,
            "releases": releases,
        }
        text = json.dumps(data, indent=2, ensure_ascii=False) + "\n"
        write_file(self.folder / FILE_NAME, text.encode())

    def release(self, version: str) -> Release:
        version = normalize_release(version)
        if version not in self.releases:
            raise ThreadfixError(
                f"torch {version} is not a supported release.",
                f"Supported: {', '.join(self.releases)}.",
            )
        return self.releases[version]

    def nearest(self, version: str) -> Release:
        """The newest release with a series that precedes `version`, or else the oldest."""
        known = [release for release in self.releases.values() if release.series]
        if not known:
            raise ThreadfixError("no release has a series yet.", "Export one first.")
        older = [release for release in known if Version(release.version) <= Version(version)]
        return older[-1] if older else known[0]

    def upstream_fixes(self, release: Release) -> tuple[str, ...]:
        """Those of a release's fixes that belong in the pull request."""
        withheld = {name for name, fix in self.fixes.items() if not fix.upstream}
        return tuple(name for name in release.fixes if name not in withheld)

    def missing_fixes(self, release: Release) -> tuple[str, ...]:
        """The fixes that a release needs and does not get."""
        return tuple(
            name
            for name, fix in self.fixes.items()
            if fix.is_needed_by(release.version) and name not in release.fixes
        )


def _parse_fix(row: Mapping[str, Any]) -> Fix:
    fix = Fix(**row)
    SpecifierSet(fix.needed)
    if not isinstance(fix.upstream, bool):
        raise TypeError("'upstream' must be true or false")
    return fix


def _strings(row: Mapping[str, Any], key: str) -> tuple[str, ...]:
    if not isinstance(row[key], list) or not all(isinstance(item, str) for item in row[key]):
        raise TypeError(f"{key!r} must be a list of strings")
    return tuple(row[key])


def _parse_release(version: str, row: Mapping[str, Any]) -> Release:
    series = _strings(row, "series")
    for name in series:
        if name.count("/") != 1 or not is_inside(name):
            raise ValueError(f"{name!r} is not of the form FIX/NAME.patch")
    return Release(
        version=version,
        commit=row["commit"],
        pypi_cuda=str(row["pypi_cuda"]),
        index_cuda=_strings(row, "index_cuda"),
        pythons=_strings(row, "pythons"),
        series=series,
        files=parse_hashes(row["files"]),
    )
