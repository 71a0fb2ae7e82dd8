"""patches/upstream/stack.toml: which fixes go to PyTorch in which pull request or issue."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from threadfix.series.manifest import Manifest
from threadfix.series.patch import FIX_NAME, Patch, read_text
from threadfix.series.series import Series
from threadfix.series.tables import Table
from threadfix.system.files import Files, is_inside

FOLDER = "upstream"


@dataclass(frozen=True)
class PullRequest:
    folder: str  # NN-name
    title: str
    subjects: tuple[str, ...]  # Of the series' commits that it has.
    depends: tuple[str, ...]  # Every earlier folder that it needs, directly or not, in order.
    tests: Files
    fails_without: Mapping[str, str]  # By pytest's node id, a pattern of the failure.
    cuda_tests: tuple[str, ...]  # The node ids of those that need CUDA.
    summary: str
    behaviour: str
    cost: str
    reports: tuple[str, ...]


@dataclass(frozen=True)
class Issue:
    name: str
    title: str
    fixes: tuple[str, ...]
    problem: str
    design: str
    reproduction: bytes
    reports: tuple[str, ...]


@dataclass(frozen=True)
class Plan:
    pull_requests: tuple[PullRequest, ...]
    issues: tuple[Issue, ...]  # In the order in which to file them.
    left_out: Mapping[str, str]  # The reason for each fix.

    @classmethod
    def load(cls, manifest: Manifest, series: Series) -> "Plan":
        folder = manifest.folder / FOLDER
        top = Table.load(folder / "stack.toml")
        top.allow(("pull-requests", "issues", "left-out"))
        requests: dict[str, PullRequest] = {}
        for name, row in _named_tables(top, "pull-requests").items():
            requests[name] = _pull_request(name, row, folder, series, requests)
        issues = [_issue(n, row, folder, series) for n, row in _named_tables(top, "issues").items()]
        reasons = top.table("left-out", optional=True)
        left_out = {fix: prose(reasons, fix) for fix in _fixes(reasons, [*reasons.rows], series)}

        # A fix with no commit of its own goes wherever the one that includes it does.
        proposed = {subject for request in requests.values() for subject in request.subjects}
        explained = {*left_out, *(fix for issue in issues for fix in issue.fixes)}
        for patch in series.patches:
            if patch.subject not in proposed and patch.fix not in explained:
                raise top.error(
                    f'"{patch.subject}", of the fix {patch.fix}, is in no pull request or issue, '
                    "and [left-out] gives no reason"
                )
        return cls(tuple(requests.values()), tuple(issues), left_out)


def _named_tables(top: Table, key: str) -> dict[str, Table]:
    rows = top.table(key, optional=True).tables()
    for name, row in rows.items():
        if not re.fullmatch(FIX_NAME, name):
            raise row.error("its name must be lower-case words with hyphens")
    return rows


def prose(row: Table, key: str) -> str:
    if not (text := row.get(key, str).strip()):
        raise row.error(f"{key!r} is empty")
    return text


def _fixes(row: Table, names: Sequence[str], series: Series) -> tuple[str, ...]:
    if unknown := [name for name in names if name not in series.release.fixes]:
        raise row.error(f"torch {series.release.version} gets no fix {unknown[0]!r}")
    return tuple(names)


def file_in(row: Table, folder: Path, path: str) -> bytes:
    if not is_inside(path) or not (folder / path).is_file():
        raise row.error(f"there is no file {folder / path}")
    return read_text(folder / path)


def _commits(row: Table, series: Series) -> list[Patch]:
    fixes = _fixes(row, [row.get("fix", str)] if "fix" in row.rows else [], series)
    patches = [patch for patch in series.patches if patch.fix in fixes]
    chosen = row.texts("commits", optional=True)
    if unknown := set(chosen).difference(patch.subject for patch in patches):
        raise row.error(f'its fix has no commit "{min(unknown)}"')
    if fixes and not patches:
        raise row.error(f"the fix {fixes[0]} has no commits of its own")
    return [patch for patch in patches if patch.subject in chosen or not chosen]


def _pull_request(
    name: str, row: Table, folder: Path, series: Series, earlier: Mapping[str, PullRequest]
) -> PullRequest:
    texts = ("title", "summary", "behaviour", "cost", "unfinished", "reports")
    row.allow(("fix", "commits", "depends", "tests", "fails_without", "cuda_tests", *texts))
    subjects = tuple(patch.subject for patch in _commits(row, series))
    for other in earlier.values():
        if twice := set(subjects).intersection(other.subjects):
            raise row.error(f'"{min(twice)}" is already in {other.folder}')
    depends: set[str] = set()
    for needed in row.texts("depends", optional=True):
        if needed not in earlier:
            raise row.error(f"it depends on {needed!r}, which is not an earlier pull request")
        depends.update([earlier[needed].folder, *earlier[needed].depends])

    path, failures = row.get("tests", str), row.table("fails_without", optional=True)
    if any(path in other.tests for other in earlier.values()):
        raise row.error(f"an earlier pull request already adds {path}")
    if subjects and not failures.rows:
        raise row.error("'fails_without' names no test that shows the fault")
    summary = prose(row, "summary")
    if "unfinished" in row.rows:  # Stored plans may have this key.
        summary += f"\n\n**Still to do.** {prose(row, 'unfinished')}"
    return PullRequest(
        folder=f"{len(earlier) + 1:02}-{name}",
        title=row.get("title", str, subjects[0] if subjects else None),
        subjects=subjects,
        depends=tuple(sorted(depends)),
        tests={path: file_in(row, folder, path)},
        fails_without={f"{path}::{test}": cause_in(failures, test) for test in failures.rows},
        cuda_tests=tuple(f"{path}::{test}" for test in row.texts("cuda_tests", optional=True)),
        summary=summary,
        behaviour=prose(row, "behaviour"),
        cost=prose(row, "cost"),
        reports=row.texts("reports", optional=True),
    )


def cause_in(row: Table, key: str) -> str:
    return row.parsed(key, _pattern, "has .* leaked")


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise ValueError(text) from error


def _issue(name: str, row: Table, folder: Path, series: Series) -> Issue:
    row.allow(("title", "fixes", "problem", "design", "reports"))
    return Issue(
        name=name,
        title=prose(row, "title"),
        fixes=_fixes(row, row.texts("fixes"), series),
        problem=prose(row, "problem"),
        design=prose(row, "design"),
        reproduction=file_in(row, folder, f"issues/{name.replace('-', '_')}.py"),
        reports=row.texts("reports", optional=True),
    )
