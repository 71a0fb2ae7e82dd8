"""test/regressions.toml: each test class's fix and tier, and how its tests fail without it."""

import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from packaging.specifiers import SpecifierSet

from threadfix.series.manifest import Manifest
from threadfix.series.tier import FULL, TIERS, covers
from threadfix.system.errors import ThreadfixError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


@dataclass(frozen=True)
class StockFailure:
    test: str  # pytest's node id.
    cause: re.Pattern[str]
    releases: SpecifierSet


@dataclass(frozen=True)
class RegressionClass:
    path: str
    name: str
    fix: str  # Empty if it has none.
    failures: tuple[StockFailure, ...]
    tier: str = FULL  # The smallest on which it runs.
    test_tiers: Mapping[str, str] = field(default_factory=dict)  # By node id: a later one.

    @property
    def prefix(self) -> str:
        """What the node ids of its tests start with."""
        return f"{self.path}::{self.name}::"

    def failures_on(self, version: str) -> list[StockFailure]:
        return [failure for failure in self.failures if version in failure.releases]

    def demands_on(self, version: str) -> object:
        """All that it asks of one release, as plain values."""
        causes = [(failure.test, failure.cause.pattern) for failure in self.failures_on(version)]
        return self.prefix, self.fix, self.tier, self.test_tiers, causes

    def tests_beyond(self, tier: str) -> list[str]:
        return [test for test, needed in self.test_tiers.items() if not covers(tier, needed)]


def load_regressions(root: Path, manifest: Manifest) -> list[RegressionClass]:
    path = root / "test" / "regressions.toml"
    classes, key = [], ""
    try:
        for key, table in tomllib.loads(path.read_text(encoding="utf-8-sig")).items():
            classes.append(_parse_class(key, table, manifest))
    except (ValueError, KeyError, TypeError, AttributeError, re.error) as error:
        raise ThreadfixError(
            f"{path} is not valid{f' at [{key}]' if key else ''}: {error!r}.",
            'Each table is named "FILE::CLASS" and has a "fix" that the manifest describes, or '
            f'a "tier": {", ".join(TIERS)}. Each entry of its fails_on_stock has a "cause".',
        ) from error
    return classes


def _parse_class(key: str, table: dict[str, Any], manifest: Manifest) -> RegressionClass:
    file, name = key.split("::")
    if unknown := table.keys() - {"fix", "tier", "tiers", "fails_on_stock"}:
        raise ValueError(f"there is no key {min(unknown)}")
    fix = table.get("fix", "") if "tier" in table else table["fix"]
    needed = manifest.fixes[fix].needed if fix else ""
    tier = table.get("tier", manifest.tier_of(fix))
    test_tiers = {f"{key}::{test}": own for test, own in table.get("tiers", {}).items()}
    if unknown := {tier, *test_tiers.values()} - {*TIERS}:
        raise ValueError(f"there is no tier {min(unknown)}")
    failures = tuple(
        _parse_failure(f"{key}::{test}", row, needed)
        for test, rows in table.get("fails_on_stock", {}).items()
        for row in (rows if isinstance(rows, list) else [rows])
    )
    return RegressionClass(file, name, fix, failures, tier, test_tiers)


def _parse_failure(test: str, row: dict[str, Any], needed: str) -> StockFailure:
    return StockFailure(test, re.compile(row["cause"]), SpecifierSet(row.get("releases", needed)))
