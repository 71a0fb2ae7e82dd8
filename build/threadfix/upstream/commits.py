"""Turn a series into the commits of a pull request: one for each fix, with its tests."""

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from threadfix.errors import ThreadfixError
from threadfix.files import Files, read_files, write_files
from threadfix.fork.checkout import start_repository
from threadfix.repack import LABEL
from threadfix.series import Series
from threadfix.suite.regressions import RegressionClass
from threadfix.upstream.slicing import sibling_modules, slice_tests
from threadfix.wheel import TorchWheel

# Each with any further lines, up to the next trailer or the end of its paragraph.
_OUR_TRAILERS = re.compile(r"^(?:Status|Fix): .*\n(?:(?![\w-]+: ).+\n)*", re.MULTILINE)


def goes_upstream(cls: RegressionClass) -> bool:
    """The workloads' tests run our examples, which PyTorch's tree does not have."""
    return not cls.path.startswith("test/workloads/")


def make_patches(
    series: Series,
    fixes: Sequence[str],
    wheel: TorchWheel,
    root: Path,
    classes: Sequence[RegressionClass],
    author: str | None,
) -> Files:
    """The `git format-patch` files by name. Unlike ours, they carry what a 3-way merge needs."""
    change = series.apply_verified(wheel.read(series.paths), wheel.path.name)
    with tempfile.TemporaryDirectory(prefix="threadfix-") as scratch:
        tree, out = Path(scratch, "tree"), Path(scratch, "out")
        tree.mkdir()
        git = start_repository(tree, series.release.version, change.before)
        for count, fix in enumerate(fixes, start=1):
            patches = [patch for patch in series.patches if patch.fix == fix]
            hint = f'{fix} may depend on a fix that is marked "upstream": false.'
            for patch in patches:
                git.run("apply", "--whitespace=nowarn", stdin=patch.text, hint=hint)
            write_files(tree, _test_files(root, classes, fixes[:count]))
            git.commit_all(_OUR_TRAILERS.sub("", patches[0].message), author)
        git.run("format-patch", "--full-index", "--no-signature", "-o", out, f"-{len(fixes)}")
        files = read_files(out, sorted(path.name for path in out.iterdir()))
    for name, text in files.items():
        # The author's address is the user's own business.
        if LABEL.encode() in text.partition(b"\nSubject: ")[2].lower():
            raise ThreadfixError(
                f"{name} would name this project.", "Take the name out of that fix or its tests."
            )
    return files


def _test_files(root: Path, classes: Sequence[RegressionClass], fixes: Sequence[str]) -> Files:
    """PyTorch's test files as they are once `fixes` have landed."""
    files = {}
    landed = [c for c in classes if c.fix in fixes and goes_upstream(c)]
    for path in {cls.path for cls in landed}:
        files[path] = slice_tests(
            (root / path).read_text(encoding="utf-8"),
            path,
            wanted=[cls.name for cls in landed if cls.path == path],
            every=[cls.name for cls in classes if cls.path == path],
        )
        for helper in sibling_modules(files[path], (root / path).parent):
            files.setdefault(helper.relative_to(root).as_posix(), helper.read_bytes())
    return files
