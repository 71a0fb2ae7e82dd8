"""Remember which checks have passed, under a hash of the patches and tests that they ran."""

import json
import platform
import sys
from collections.abc import Iterable
from pathlib import Path

from threadfix.series.manifest import Manifest
from threadfix.series.series import Series
from threadfix.suite.checks import Check, Outcome
from threadfix.suite.fork_tests import GROUPS
from threadfix.suite.regressions import load_regressions
from threadfix.system.cache import cache_dir
from threadfix.system.files import sha256, sha256_file, write_file

# What each part's outcome depends on in a checkout.
_SOURCES = {
    "tool": ("build", "ci", "patches", "test", "pyproject.toml", "setup.sh"),
    "fork": (
        *(folder for group in GROUPS.values() for folder in group),
        *("examples", "ci/gpu", "ci/gpu.sh", "build/threadfix/report"),
    ),
    "differential": ("test/differential", "test/cuda_differential", "test/stand_in_cuda"),
}


class Record:
    """Where the outcome of a check is kept, for the files as they are now."""

    def __init__(self, root: Path, part: str, about: object) -> None:
        self._root, self._sources = root, _SOURCES[part]
        self._files = _hashes(root, self._sources)
        key = sha256(repr([about, platform.machine(), self._files]).encode())
        self._path = cache_dir("test-passes-v1") / f"{key}.json"

    @classmethod
    def of_tool(cls, root: Path) -> "Record":
        return cls(root, "tool", sys.version)

    @classmethod
    def of(cls, root: Path, manifest: Manifest, check: Check) -> "Record":
        series = Series.load(manifest, manifest.release(check.request.version))
        patches = [sha256(patch.text) for patch in series.patches]
        fixes = [(name, fix.needed, manifest.tier_of(name)) for name, fix in manifest.fixes.items()]
        classes = load_regressions(root, manifest) if check.part == "fork" else []
        expected = [one.demands_on(check.request.version) for one in classes]
        return cls(root, check.part, [check, series.digest, patches, fixes, expected])

    def passed(self) -> Outcome | None:
        try:
            outcome: Outcome = json.loads(self._path.read_bytes())
            return outcome if outcome["problems"] == [] else None
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None

    def keep(self, outcome: Outcome) -> None:
        """A failure replaces an earlier pass. A run during which the files changed says nothing."""
        if _hashes(self._root, self._sources) == self._files:
            write_file(self._path, json.dumps(outcome).encode())


def _hashes(root: Path, sources: Iterable[str]) -> list[tuple[str, str]]:
    paths = {path for name in sources for path in (root / name, *(root / name).rglob("*"))}
    names = sorted(path.relative_to(root) for path in paths if path.is_file())
    return [
        (str(name), sha256_file(root / name))
        for name in names
        if not any(part.startswith((".", "__pycache__")) for part in name.parts)
    ]
