"""Turn a series into the commits of a pull request: one for each fix, with its tests."""

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from threadfix.fork.checkout import start_repository, verified_commits
from threadfix.fork.commit import Commit, changed, overall
from threadfix.fork.transplant import ConflictError, transplant
from threadfix.series.manifest import Manifest, with_included
from threadfix.series.series import Series
from threadfix.suite.regressions import RegressionClass
from threadfix.system.errors import ThreadfixError
from threadfix.system.files import Files, read_files
from threadfix.system.git import Git
from threadfix.upstream.slicing import helper_files, slice_tests
from threadfix.wheels.repack import LABEL
from threadfix.wheels.wheel import TorchWheel

# Each with any further lines, up to the next trailer or the end of its paragraph.
_OUR_TRAILERS = re.compile(r"^(?:Status|Fix): .*\n(?:(?![\w-]+: ).+\n)*", re.MULTILINE)


def goes_upstream(cls: RegressionClass) -> bool:
    """The workloads' tests run our examples, which PyTorch's tree does not have."""
    return not cls.path.startswith("test/workloads/")


def commit_groups(manifest: Manifest, series: Series) -> list[tuple[str, ...]]:
    """For each commit of the pull request, its fix and then those that it includes."""
    own = list(dict.fromkeys(patch.fix for patch in series.patches))
    version = series.release.version
    # A fault that takes several fixes to mend is gone, and tested, only with the last of them.
    last = {name: fix for fix in own for name in with_included(manifest.fixes, [fix], version)}
    return [
        (fix, *(name for name in last if last[name] == fix and name not in own))
        for fix in own
        if fix in manifest.upstream_fixes(series.release)
    ]


def make_patches(
    manifest: Manifest,
    series: Series,
    wheel: TorchWheel,
    root: Path,
    classes: Sequence[RegressionClass],
    author: str | None,
) -> Files:
    """The `git format-patch` files by name. Unlike ours, they carry what a 3-way merge needs."""
    commits = verified_commits(series, wheel)
    files = overall(commits).before
    landed: list[str] = []
    result = []
    for group in commit_groups(manifest, series):
        own = [commit for commit in commits if commit.fix == group[0]]
        before, landed = files, [*landed, *group]
        try:
            for commit in own:
                files = transplant(commit.change, files)
        except ConflictError as error:
            hint = f"{group[0]} may depend on a fix that has `upstream = false`."
            raise ThreadfixError(f"{error}.", hint) from error
        files = {**files, **_test_files(root, classes, landed, group)}
        result.append(Commit(group[0], "", public_message(own[0].message), changed(before, files)))
    return as_patches(result, series.release.version, author)[0]


def public_message(message: str) -> str:
    return _OUR_TRAILERS.sub("", message)


def as_patches(commits: Sequence[Commit], version: str, author: str | None) -> tuple[Files, int]:
    """The `git format-patch` files by name, and how many lines they change together."""
    with tempfile.TemporaryDirectory(prefix="threadfix-") as scratch:
        git = start_repository(Path(scratch), version, overall(commits).before)
        for commit in commits:
            change = commit.change
            _create_scripts(git.folder, change.after)
            git.commit_change(change.after, change.paths, commit.message, author or "")
        patches, size = _format_patches(git, len(commits)), changed_lines(git, f"v{version}")
    for name, text in patches.items():
        refuse_project_name(name, text)
    return patches, size


def changed_lines(git: Git, base: str) -> int:
    rows = [line.split() for line in git.text("diff", "--numstat", base, "HEAD").splitlines()]
    return sum(int(added) + int(removed) for added, removed, *_ in rows)


def _format_patches(git: Git, count: int) -> Files:
    """The last commits as files, by name."""
    with tempfile.TemporaryDirectory(prefix="threadfix-") as out:
        git.run("format-patch", "--full-index", "--no-signature", "-o", out, f"-{count}")
        return read_files(Path(out), sorted(path.name for path in Path(out).iterdir()))


def refuse_project_name(name: str, text: bytes) -> None:
    if name.endswith(".patch"):  # The author's address is the user's own business.
        text = text.partition(b"\nSubject: ")[2]
    if LABEL.encode() in text.lower():
        raise ThreadfixError(
            f"{name} would name this project.", "Take the name out of that fix or its tests."
        )


def _create_scripts(folder: Path, files: Files) -> None:
    """A file keeps its mode when it is written, and git records that."""
    for path, content in files.items():
        if content.startswith(b"#!"):
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).touch(mode=0o755)


def _test_files(
    root: Path, classes: Sequence[RegressionClass], fixes: Sequence[str], newest: Sequence[str]
) -> Files:
    """The test files of the `newest` of `fixes`, as they are once all of those have landed."""
    files = {}
    landed = [c for c in classes if c.fix in fixes and goes_upstream(c)]
    for path in {cls.path for cls in landed if cls.fix in newest}:
        files[path] = slice_tests(
            (root / path).read_text(encoding="utf-8"),
            path,
            wanted=[cls.name for cls in landed if cls.path == path],
            every=[cls.name for cls in classes if cls.path == path],
        )
        # PyTorch runs each test file as a script, which can import only what lies beside it.
        folder = (root / path).parent
        shared = sorted({helper.parent for helper in root.glob("test/*/*_test_utils.py")})
        for name, content in helper_files(files[path], [folder, *shared]).items():
            files.setdefault((folder / name).relative_to(root).as_posix(), content)
    return files
