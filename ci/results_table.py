"""Print the Markdown table of fixes by release from the reports of `./setup.sh test --report`.

A cell "3 → 0" says that three of the fix's tests failed on stock and none on patched.
"""

import argparse
import json
import sys
from itertools import groupby
from pathlib import Path
from typing import Any

from packaging.version import Version

from threadfix.series.tier import MINIMAL
from threadfix.system.errors import ThreadfixError, exit_status

Report = dict[str, Any]

LEGEND = (
    "`3 → 0`: three of the fix's tests fail on stock, and none on patched. "
    "`-`: the release does not have the fault. "
    "`open`: it has the fault and gets no patch."
)


def cell(report: Report, name: str) -> str:
    fix = report["fixes"].get(name)
    if fix is None:
        return "not run"
    if fix["needed"] and not fix["applied"]:
        return "open"
    stock, patched = (
        [
            outcome
            for test, outcome in report[side].items()
            if test.startswith(tuple(fix["classes"]))
        ]
        for side in ("stock", "patched")
    )
    still_failing = patched.count("failed") + patched.count("crashed")
    if not fix["applied"] and not still_failing:
        return "-"
    if not still_failing and "passed" not in patched:
        return "not run"
    return f"{stock.count('failed')} → {still_failing}"


def totals(report: Report) -> str:
    outcomes = list(report["patched"].values())
    return f"{outcomes.count('passed')} / {outcomes.count('skipped')}"


def verdict(report: Report) -> str:
    return "FAILED" if report["problems"] else "passed"


def markdown(rows: list[list[str]]) -> str:
    ruled = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "\n".join(f"| {' | '.join(row)} |" for row in ruled)


def table(reports: list[Report]) -> str:
    fixes = list(dict.fromkeys(name for report in reports for name in report["fixes"]))

    def column(report: Report) -> list[str]:
        return [*(cell(report, name) for name in fixes), totals(report), verdict(report)]

    columns = [["fix", *(f"`{name}`" for name in fixes), "all tests, passed / skipped", "run"]]
    for cells, alike in groupby(reports, key=column):
        columns.append([", ".join(report["release"] for report in alike), *cells])
    return markdown([list(row) for row in zip(*columns, strict=True)])


def minimal_table(reports: list[Report]) -> str:
    rows = [["tier", "release", "passed / skipped", "run"]]
    rows += [[MINIMAL, report["release"], totals(report), verdict(report)] for report in reports]
    return markdown(rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="what was given to --report")
    folder = parser.parse_args().folder
    reports, minimal = (
        [json.loads(path.read_bytes()) for path in folder.glob(f"{prefix}[0-9]*.json")]
        for prefix in ("", f"{MINIMAL}-")
    )
    if not reports or any(report.get("format") != 1 for report in (*reports, *minimal)):
        raise ThreadfixError(
            f"{folder} has no reports, or some in another format.",
            "Write them with `./setup.sh test --report DIR`.",
        )
    for group in (reports, minimal):
        group.sort(key=lambda report: Version(report["release"]))
    print(table(reports))
    if minimal:
        print(f"\n{minimal_table(minimal)}")
    print(f"\n{LEGEND}")
    return 0


if __name__ == "__main__":
    sys.exit(exit_status(main))
