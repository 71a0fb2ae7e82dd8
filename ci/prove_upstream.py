"""Prove the output of `./setup.sh upstream`, with --stack, with --tier minimal or with neither.

The patches must apply with `git am` to a repository of the release's files: a commit on top of
those before it, and a pull request of a stack on top of only what it depends on. There its tests
must pass, and its regression tests must fail without it, for the causes that they name. Each
reproduction in a stack's issues must fail on stock and pass with the whole series.
"""

import argparse
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from packaging.specifiers import SpecifierSet

from threadfix.commands.options import add_tier
from threadfix.fork.checkout import python_files, start_repository, verified_commits
from threadfix.installed.environment import Environment
from threadfix.series.manifest import Manifest
from threadfix.series.series import Series, is_python_file
from threadfix.series.tier import MINIMAL
from threadfix.suite.cuda_graph_tests import STAND_IN, stand_in_variables
from threadfix.suite.fork_tests import patched_problems, stock_problems
from threadfix.suite.pytest_run import Run, isolated_from, start_pytest
from threadfix.suite.regressions import RegressionClass, StockFailure, load_regressions
from threadfix.suite.venvs import RUN_ENVIRONMENT, prepared
from threadfix.system.cache import cache_dir
from threadfix.system.errors import ThreadfixError, exit_status
from threadfix.system.files import Files, read_files, write_file
from threadfix.system.git import Git
from threadfix.system.process import run, tail
from threadfix.system.project import checkout_root
from threadfix.upstream.commits import changed_lines, commit_groups, goes_upstream
from threadfix.upstream.minimal import STORED_RELEASE, MinimalPlan
from threadfix.upstream.plan import Plan, PullRequest
from threadfix.upstream.stack import MAX_LINES
from threadfix.wheels.download import wheel_for_sources


@dataclass
class Bench:
    """A repository of the stock files, and a throwaway environment that can follow it."""

    git: Git
    python: Path
    logs: Path
    changed: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.stock = self.git.text("rev-parse", "HEAD")
        self.site = Environment.find(self.python).require_torch(to_change=True)

    def install(self, changes: Files) -> None:
        """Make the environment's torch stock, but for `changes`."""
        self.changed.update(changes)
        wanted = {**self.git.read(self.stock, sorted(self.changed)), **changes}
        for path in self.changed:
            file = self.site / path
            if wanted.get(path) != (file.read_bytes() if file.exists() else None):
                file.unlink(missing_ok=True)
                for cached in file.parent.glob(f"__pycache__/{file.stem}.*"):
                    cached.unlink()
                if path in wanted:
                    write_file(file, wanted[path])

    def pytest(self, revision: str, log: str, *arguments: str, **how: Any) -> Run:
        """Run HEAD's tests on the torch of `revision`."""
        paths = self.git.text("diff", "--name-only", self.stock, "HEAD").splitlines()
        self.install(self.git.read(revision, list(filter(is_python_file, paths))))
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)  # Not the repository, whose torch/ would shadow the wheel.
            shutil.copytree(self.git.folder / "test", folder / "test")
            options = [*isolated_from(folder), *arguments]
            with start_pytest(
                self.python, options, cwd=folder, timeout=300, log=self.logs / log, **how
            ) as wait:
                return wait()

    def apply(self, patches: Sequence[Path]) -> None:
        for patch in patches:
            hint = f"{patch} does not apply."
            self.git.run("am", "--keep-non-patch", patch.absolute(), hint=hint)

    def reset(self) -> None:
        self.git.run("reset", "--quiet", "--hard", self.stock)


def _report(name: str, without: Run, fixed: Run) -> None:
    print(
        f"{name}: {without.count('failed')} fail without it; with it {fixed.count('passed')} pass, "
        f"{fixed.count('failed', 'crashed')} fail, {fixed.count('skipped')} skip",
        flush=True,
    )


def prove_commits(
    bench: Bench,
    patches: Sequence[Path],
    groups: Sequence[Sequence[str]],
    classes: Sequence[RegressionClass],
    version: str,
) -> Iterator[str]:
    """Yield each problem."""
    for patch, group in zip(patches, groups, strict=True):
        bench.apply([patch])
        own = [cls for cls in classes if cls.fix in group and goes_upstream(cls)]
        expected = [failure for cls in own for failure in cls.failures_on(version)]
        selection = [f"{cls.path}::{cls.name}" for cls in own]
        if not selection:
            yield f"{patch.name}: it has no tests"
            continue
        without = bench.pytest("HEAD^", f"{group[0]}.without.log", "--fork-each", *selection)
        if not expected and not without.count("failed"):
            yield f"{patch.name}: no test shows that it is needed"
        fixed = bench.pytest("HEAD", f"{group[0]}.with.log", *selection)
        _report(patch.name, without, fixed)
        problems = [*patched_problems(fixed, own), *stock_problems(without, fixed, expected)]
        yield from (f"{patch.name}: {problem}" for problem in problems)


def prove_stack(
    bench: Bench, folder: Path, plan: Plan, series: Series, only: Sequence[str] = ()
) -> Iterator[str]:
    """Yield each problem."""
    for request in plan.pull_requests:  # All of them must also merge, one after another.
        bench.apply(_patches(folder / request.folder))
    for request in plan.pull_requests:
        if request.folder in only or not only:
            problems = _prove_pull_request(bench, folder, request)
            yield from (f"{request.folder}: {problem}" for problem in problems)

    names = [issue.name for issue in plan.issues if issue.name in only or not only]
    patched = series.apply(bench.git.read(bench.stock, series.paths)).after
    for side, changes in (("stock", {}), ("patched", patched)):
        bench.install(changes)
        for name in names:
            # -I, or the script's neighbours could stand in for modules.
            script = folder / "issues" / f"{name}.py"
            command: list[str | Path] = ["timeout", "300", bench.python, "-I", script]
            result = run(command, env=RUN_ENVIRONMENT, check=False)
            errors = result.stderr.decode(errors="replace")
            # torch.distributed puts the rank before each line of a traceback.
            last = errors.strip().rpartition("\n")[2].removeprefix("[rank0]: ")
            print(f"{name} on {side}: {last if result.returncode else 'passes'}", flush=True)
            if side == "stock" and not (result.returncode and last.startswith("AssertionError")):
                yield f"{name}: its reproduction must fail an assertion on stock\n{tail(errors)}"
            elif side == "patched" and result.returncode:
                yield f"{name}: its reproduction fails on patched\n{tail(errors)}"


def _patches(folder: Path) -> list[Path]:
    if not (patches := sorted(folder.glob("*.patch"))):
        raise ThreadfixError(f"{folder} has no patches.", "Write the stack again.")
    return patches


def _prove_pull_request(bench: Bench, folder: Path, request: PullRequest) -> Iterator[str]:
    name = request.folder
    bench.reset()
    for needed in (folder / name / "depends").read_text().split():
        bench.apply(_patches(folder / needed))
    base = bench.git.text("rev-parse", "HEAD")
    bench.apply(_patches(folder / name))
    if (size := changed_lines(bench.git, base)) > MAX_LINES:
        yield f"it changes {size} lines"
    yield from _prove_tests(bench, base, request)


def prove_minimal(bench: Bench, patches: Sequence[Path], request: PullRequest) -> Iterator[str]:
    """Yield each problem."""
    bench.apply(patches)
    yield from _prove_tests(bench, bench.stock, request)


def _prove_tests(bench: Bench, base: str, request: PullRequest) -> Iterator[str]:
    """HEAD has the pull request, and `base` is what it was applied to."""
    name = request.folder
    expected = [
        StockFailure(test, re.compile(cause), SpecifierSet())
        for test, cause in request.fails_without.items()
    ]
    without = Run(0, {}, {})
    if expected:
        without = bench.pytest(base, f"{name}.without.log", "--fork-each", *request.fails_without)
    fixed = bench.pytest("HEAD", f"{name}.with.log", *request.tests)
    _report(name, without, fixed)
    if expected and not without.count("failed"):
        yield "no test shows that it is needed"
    yield from (*patched_problems(fixed, []), *stock_problems(without, fixed, expected))
    if request.cuda_tests:
        yield from _prove_on_the_stand_in(bench, request)


def _prove_on_the_stand_in(bench: Bench, request: PullRequest) -> Iterator[str]:
    root, name = checkout_root(), request.folder
    cuda = bench.pytest(
        *("HEAD", f"{name}.stand-in.log", "-p", "stand_in_no_values", *request.cuda_tests),
        env=stand_in_variables(root, bench.python),
        imports=[root / STAND_IN],
    )
    print(f"{name}: {cuda.count('passed')} pass on the CUDA stand-in", flush=True)
    yield from patched_problems(cuda, [])
    if cuda.count("skipped"):
        yield "a test that needs CUDA skips on the stand-in"


def _throwaway(stock: Path, series: Series, folder: Path) -> Path:
    """A copy of a venv that shares its files. `Bench` replaces them, and never writes to them."""
    environment = Environment.find(stock)
    if not environment.is_venv or series.altered(
        read_files(environment.require_torch(), series.paths)
    ):
        raise ThreadfixError(
            f"{stock} is not a venv with a stock torch {series.release.version}.",
            "Give --python one that is, or leave it out.",
        )
    same_disk = environment.prefix.stat().st_dev == folder.parent.stat().st_dev
    copy = os.link if same_disk else shutil.copy2
    shutil.copytree(environment.prefix, folder, symlinks=True, copy_function=copy)
    return folder / "bin" / "python"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="what was given to `upstream --out`")
    parser.add_argument("--torch", help="the release, with the default that `upstream` has")
    add_tier(parser)
    parser.add_argument("--cuda", help="default: that of the PyPI wheel")
    parser.add_argument(
        "--python",
        type=Path,
        help="a venv with that stock torch, pytest, pytest-timeout, expecttest and numpy, "
        "which is left as it is (default: make one in the cache)",
    )
    parser.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="NAME",
        help="of a stack, only this folder or issue (may be repeated)",
    )
    args = parser.parse_args()
    manifest = Manifest.load()
    default = STORED_RELEASE if args.tier == MINIMAL else list(manifest.releases)[-1]
    release = manifest.release(args.torch or default)
    series = Series.load(manifest, release, args.tier)
    plan = Plan.load(manifest, series) if any(args.folder.glob("*/depends")) else None
    patches, groups = sorted(args.folder.glob("*.patch")), commit_groups(manifest, series)
    wanted = len(groups[:1] if args.tier == MINIMAL else groups)
    if not plan and (len(patches) != wanted or not patches):
        raise ThreadfixError(
            f"{args.folder} has {len(patches)} patches, and this release and tier have {wanted}.",
            f"Write it with `./setup.sh upstream --torch {release.version} --tier {args.tier}`.",
        )
    known = (
        [*(r.folder for r in plan.pull_requests), *(i.name for i in plan.issues)] if plan else []
    )
    if unknown := set(args.only).difference(known):
        raise ThreadfixError(f"{args.folder} has no {min(unknown)}.", "Correct --only.")

    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=cache_dir("scratch"))))
        stock = args.python
        if stock is None:
            stock = stack.enter_context(prepared(manifest, release.version, args.cuda)).stock
        python = _throwaway(stock, series, scratch / "venv")
        (scratch / "tree").mkdir()
        wheel = wheel_for_sources(manifest, release.version, [])
        git = start_repository(scratch / "tree", release.version, python_files(wheel))
        bench = Bench(git, python, cache_dir("logs", f"upstream-{release.version}"))
        if plan:
            problems = list(prove_stack(bench, args.folder, plan, series, args.only))
        elif args.tier == MINIMAL:
            minimal = MinimalPlan.load(manifest)
            commit = minimal.commit(verified_commits(series, wheel))
            assert commit is not None
            request = minimal.pull_request(commit, release.version)
            problems = list(prove_minimal(bench, patches, request))
        else:
            classes = load_regressions(checkout_root(), manifest)
            problems = list(prove_commits(bench, patches, groups, classes, release.version))
    if problems:
        raise ThreadfixError("\n".join(problems), f"The logs are in {bench.logs}.")
    what = "pull requests and issues" if plan else "commits"
    print(f"Proved on torch {release.version}, {what}: {len(args.only or known or patches)}")
    return 0


if __name__ == "__main__":
    sys.exit(exit_status(main))
