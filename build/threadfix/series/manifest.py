"""What patches/ says: the supported releases, their series, and the fixes.

    fixes.toml, releases.toml   written by hand
    series/2.11                 the patches of 2.11.0 and of later releases, up to the next file
    hashes.lock                 generated

Format 1 had all of that in manifest.json, which is still read.
"""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from threadfix.series.hashes import LOCK_FILE, FileHashes, Locked, Steps, parse_hashes, read_lock
from threadfix.series.release_name import ReleaseName
from threadfix.series.tables import CORRECT, Table, read_lines
from threadfix.series.tier import FULL, TIERS, successor
from threadfix.series.variant import CPU, Variant
from threadfix.system.errors import ThreadfixError
from threadfix.system.files import is_inside, read_file
from threadfix.system.project import patches_dir

FORMAT = 2
FIXES_FILE, RELEASES_FILE, SERIES_FOLDER = "fixes.toml", "releases.toml", "series"
FORMAT_1_FILE = "manifest.json"
_NO_SUBJECTS = ("modules", SERIES_FOLDER, "upstream")


def normalize_release(text: str) -> str:
    """The release alone: 2.10, v2.10.0 and 2.10.0+cu128 all give 2.10.0."""
    return ReleaseName.parse(text).version


@dataclass(frozen=True)
class Fix:
    summary: str
    needed: str  # A version specifier: the releases that have the fault.
    upstream: bool = True  # Whether it belongs in the pull request.
    subject: str = ""  # The folder of its patches.
    includes: tuple[str, ...] = ()  # Other fixes whose faults its patches mend too.
    tier: str = FULL  # The smallest that holds it.

    def is_needed_by(self, version: str) -> bool:
        return SpecifierSet(self.needed).contains(version, prereleases=True)


@dataclass(frozen=True)
class Release:
    version: str
    commit: str
    pypi_cuda: str  # Of the Linux x86_64 wheel.
    index_cuda: tuple[str, ...]  # On PyTorch's own index.
    pythons: tuple[str, ...]
    series: tuple[str, ...]  # Paths below patches/.
    files: Mapping[str, FileHashes]
    fixes: tuple[str, ...] = ()  # Those that have patches, and those that they include.
    anchors: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # For each patch.
    steps: Steps = field(default_factory=dict)
    # The versions that its wheel on PyPI requires, if they are known.
    triton: str | None = None
    cudnn: str | None = None

    @property
    def pypi_variant(self) -> Variant:
        return Variant.parse(self.pypi_cuda)

    @property
    def variants(self) -> tuple[Variant, ...]:
        cudas = sorted({self.pypi_cuda, *self.index_cuda}, key=Version)
        return (*map(Variant.parse, cudas), CPU)


@dataclass(frozen=True)
class Manifest:
    folder: Path
    revision: int  # The N of the label threadfixN.
    fixes: Mapping[str, Fix]
    releases: Mapping[str, Release]  # Oldest first.

    @classmethod
    def load(cls, folder: Path | None = None) -> "Manifest":
        folder = folder or patches_dir()
        if (folder / FORMAT_1_FILE).exists() and not (folder / RELEASES_FILE).exists():
            return _load_format_1(folder)
        top = Table.load(folder / RELEASES_FILE)
        _require_format(top, FORMAT)
        top.allow(("format", "revision", "releases"))
        fixes = _parse_fixes(Table.load(folder / FIXES_FILE), has_subjects=True)
        lists, lock = _read_series(folder / SERIES_FOLDER), read_lock(folder / LOCK_FILE)
        releases = {}
        for version, row in _release_tables(top).items():
            row.allow(("commit", "pypi_cuda", "index_cuda", "pythons", "triton", "cudnn"))
            locked = lock.get(version, Locked())
            older = [start for start in lists if start <= Version(version) and version in lock]
            series = lists[max(older)] if older else ()
            own = [locked.fixes[name] for name in series if name in locked.fixes]
            releases[version] = replace(
                _parse_release(version, row),
                series=series,
                files=locked.files,
                fixes=with_included(fixes, own, version),
                anchors=locked.anchors,
                steps=locked.steps,
            )
        return cls(folder, top.get("revision", int), fixes, releases)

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

    def tier_of(self, fix: str) -> str:
        """A fix that another includes comes with that one."""
        tiers = [own.tier for name, own in self.fixes.items() if fix in (name, *own.includes)]
        return min(tiers, key=TIERS.index, default=FULL)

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


def with_included(fixes: Mapping[str, Fix], names: Iterable[str], version: str) -> tuple[str, ...]:
    """Each of `names` once, followed by those that it includes and that the release needs."""
    found = []
    for name in dict.fromkeys(names):
        included = fixes[name].includes if name in fixes else ()
        found += [name, *(other for other in included if fixes[other].is_needed_by(version))]
    return tuple(dict.fromkeys(found))


def _require_format(top: Table, known: int) -> None:
    if (found := top.get("format", int)) != known:
        raise ThreadfixError(
            f"{top.path} has format {found}, and this tool reads format {known}.",
            "Update the tool.",
        )


def _parse_fixes(top: Table, *, has_subjects: bool) -> dict[str, Fix]:
    fixes = {}
    for name, row in top.tables().items():
        row.allow(("subject", "summary", "needed", "upstream", "includes", "tier"))
        fixes[name] = fix = Fix(
            summary=" ".join(row.get("summary", str).split()),
            needed=row.parsed("needed", SpecifierSet, ">=2.8,<2.14"),
            upstream=row.get("upstream", bool, True),
            subject=row.get("subject", str, None if has_subjects else name),
            includes=row.texts("includes", optional=True),
            tier=successor(row.get("tier", str, FULL)),
        )
        if fix.tier not in TIERS:
            raise row.error(f"'tier' must be one of {', '.join(TIERS)}, not {fix.tier!r}")
        if not re.fullmatch(r"[\w-]+", fix.subject) or fix.subject in _NO_SUBJECTS:
            raise row.error(f"the subject {fix.subject!r} cannot be a folder of patches")
        if unknown := [other for other in fix.includes if other not in top.rows]:
            raise row.error(f"it includes {unknown[0]!r}, which has no entry")
    return fixes


def _release_tables(top: Table) -> dict[str, Table]:
    rows = top.table("releases").tables()
    for version, row in rows.items():
        if not re.fullmatch(r"\d+\.\d+\.\d+(\.?(a|b|rc|dev|post)\d+)*", version):
            raise row.error('a release\'s entry is named like [releases."2.10.0"]')
    return {version: rows[version] for version in sorted(rows, key=Version)}


def _parse_release(version: str, row: Table) -> Release:
    release = Release(
        version=version,
        commit=row.get("commit", str),
        pypi_cuda=row.parsed("pypi_cuda", _parse_cuda, "12.8"),
        index_cuda=row.texts("index_cuda", optional=True),
        pythons=row.texts("pythons"),
        series=(),
        files={},
        triton=row.parsed("triton", Version, "3.6.0") if "triton" in row.rows else None,
        cudnn=row.parsed("cudnn", Version, "9.10.2.21") if "cudnn" in row.rows else None,
    )
    if not all(re.fullmatch(r"\d\d\.\d", cuda) for cuda in release.index_cuda):
        raise row.error("each of 'index_cuda' must be like '12.8'")
    if not release.pythons or not all(re.fullmatch(r"3\.\d+t?", py) for py in release.pythons):
        raise row.error("'pythons' must be like ['3.12', '3.13t']")
    return release


def _parse_cuda(text: str) -> tuple[Variant, Version]:
    return Variant.parse(text), Version(text)


def _is_patch_name(name: str) -> bool:
    return name.count("/") == 1 and is_inside(name) and name.endswith(".patch")


def series_files(folder: Path) -> list[Path]:
    """Editors leave backups and swap files, which are not series."""
    return sorted(path for path in folder.glob("*") if re.fullmatch(r"\d[\w.]*\d", path.name))


def _read_series(folder: Path) -> dict[Version, tuple[str, ...]]:
    lists = {}
    for path in series_files(folder):
        names: list[str] = []
        for number, line in enumerate(read_lines(path), start=1):
            if not (name := line.partition("#")[0].strip()):
                continue
            if name in names or not _is_patch_name(name):
                problem = "is there twice" if name in names else "is not like SUBJECT/NAME.patch"
                raise ThreadfixError(f"{path}, line {number}: {name!r} {problem}.", CORRECT)
            names.append(name)
        try:
            lists[Version(path.name)] = tuple(names)
        except InvalidVersion as error:
            raise ThreadfixError(f"{path} is not named for a release.", "Rename it.") from error
    return lists


def _load_format_1(folder: Path) -> Manifest:
    path = folder / FORMAT_1_FILE
    try:
        # From bytes, json takes the byte order marks that Windows editors add.
        top = Table(path, {**json.loads(read_file(path))})
        _require_format(top, 1)
        releases = {}
        for version, row in _release_tables(top).items():
            series = row.texts("series")
            if wrong := [name for name in series if not _is_patch_name(name)]:
                raise row.error(f"{wrong[0]!r} is not of the form FIX/NAME.patch")
            row = replace(row, rows={**row.rows, "pypi_cuda": str(row.rows["pypi_cuda"])})
            releases[version] = replace(
                _parse_release(version, row),
                series=series,
                files=parse_hashes(row.table("files").rows),
                fixes=tuple(dict.fromkeys(name.partition("/")[0] for name in series)),
            )
        fixes = _parse_fixes(top.table("fixes"), has_subjects=False)
        return Manifest(folder, int(top.rows["revision"]), fixes, releases)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        problem = f"it lacks the key {error}" if isinstance(error, KeyError) else error
        raise ThreadfixError(f"{path} is not a valid manifest: {problem}.", CORRECT) from error
