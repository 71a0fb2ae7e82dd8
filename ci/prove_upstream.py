"""Prove the output of `./setup.sh upstream`, commit by commit.

The patches must apply with `git am` to a repository of the release's files. With each commit,
the test classes that it adds must pass. With its tests alone, on top of the commits before it,
at least one must fail, and so must each that regressions.toml lists.
"""

import argparse
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from threadfix.cache import cache_dir
from threadfix.download import official_wheel
from threadfix.errors import ThreadfixError, exit_status
from threadfix.files import write_file
from threadfix.fork.checkout import python_files, start_repository
from threadfix.git import Git
from threadfix.installed.environment import Environment
from threadfix.manifest import Manifest
from threadfix.project import checkout_root
from threadfix.series import is_python_file
from threadfix.suite.fork_tests import patched_problems, stock_problems
from threadfix.suite.pytest_run import Run, isolated_from, start_pytest
from threadfix.suite.regressions import RegressionClass, load_regressions
from threadfix.suite.venvs import Pair, prepared
from threadfix.upstream.commits import goes_upstream


def prove(
    git: Git,
    patches: Sequence[Path],
    pair: Pair,
    fixes: Sequence[str],
    classes: Sequence[RegressionClass],
) -> Iterator[str]:
    """Yield each problem. `pair.stock` is a throwaway that takes on the commits one by one."""
    site = Environment.find(pair.stock).require_torch(to_change=True)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)  # Not the repository, whose torch/ would shadow the wheel.

        def pytest(log: str, *arguments: str) -> Run:
            options = [*isolated_from(folder), *arguments]
            with start_pytest(
                pair.stock, options, cwd=folder, timeout=300, log=pair.logs / log
            ) as wait:
                return wait()

        for patch, fix in zip(patches, fixes, strict=True):
            git.run("am", "--keep-non-patch", patch.absolute())
            own = [cls for cls in classes if cls.fix == fix and goes_upstream(cls)]
            expected = [failure for cls in own for failure in cls.failures_on(pair.request.version)]
            selection = [f"{cls.path}::{cls.name}" for cls in own]
            if not selection:
                yield f"{patch.name}: it has no tests"
                return
            shutil.copytree(git.folder / "test", folder / "test", dirs_exist_ok=True)
            without = pytest(f"{fix}.without.log", "--fork-each", *selection)
            changed = git.text("diff", "--name-only", "HEAD^", "HEAD").splitlines()
            for path in filter(is_python_file, changed):
                write_file(site / path, (git.folder / path).read_bytes())
                for cached in (site / path).parent.glob(f"__pycache__/{Path(path).stem}.*"):
                    cached.unlink()
            if not expected and not without.count("failed"):
                yield f"{patch.name}: no test shows that it is needed"
            fixed = pytest(f"{fix}.with.log", *selection)
            print(
                f"{patch.name}: {without.count('failed')} fail without it; "
                f"with it {fixed.count('passed')} pass, {fixed.count('failed', 'crashed')} fail, "
                f"{fixed.count('skipped')} skip",
                flush=True,
            )
            problems = [*patched_problems(fixed, own), *stock_problems(without, fixed, expected)]
            yield from (f"{patch.name}: {problem}" for problem in problems)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="what was given to `upstream --out`")
    parser.add_argument("--torch", help="default: the newest release")
    parser.add_argument("--cuda", help="default: that of the PyPI wheel")
    args = parser.parse_args()
    manifest = Manifest.load()
    release = manifest.release(args.torch or list(manifest.releases)[-1])
    classes = load_regressions(checkout_root(), manifest)
    fixes = manifest.upstream_fixes(release)
    patches = sorted(args.folder.glob("*.patch"))
    if len(patches) != len(fixes):
        raise ThreadfixError(
            f"{args.folder} has {len(patches)} patches for {len(fixes)} fixes.",
            f"Write it with `./setup.sh upstream --torch {release.version} --out DIR`.",
        )
    with (
        prepared(manifest, release.version, args.cuda) as pair,
        tempfile.TemporaryDirectory(dir=cache_dir("scratch")) as scratch,
    ):
        venv, tree = Path(scratch, "venv"), Path(scratch, "tree")
        shutil.copytree(pair.stock.parent.parent, venv, symlinks=True, copy_function=os.link)
        tree.mkdir()
        git = start_repository(tree, release.version, python_files(official_wheel(pair.request)))
        throwaway = Pair(venv / "bin" / "python", pair.patched, pair.request, pair.logs)
        problems = list(prove(git, patches, throwaway, fixes, classes))
    if problems:
        raise ThreadfixError("\n".join(problems), f"The logs are in {pair.logs}.")
    print(f"All {len(patches)} commits are proved on torch {release.version}")
    return 0


if __name__ == "__main__":
    sys.exit(exit_status(main))
