"""Run the fork's tests: all must pass on patched, and the regression tests fail on stock."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from threadfix.manifest import Manifest
from threadfix.process import tail
from threadfix.progress import say
from threadfix.suite.pytest_run import Run, isolated_from, start_pytest
from threadfix.suite.regressions import RegressionClass, StockFailure, load_regressions
from threadfix.suite.venvs import Pair

FOLDERS = ("test/dynamo", "test/fx", "test/export", "test/workloads")


@dataclass(frozen=True)
class Result:
    stock: Run
    patched: Run
    fixes: dict[str, dict[str, Any]]
    problems: list[str]

    def to_json(self) -> dict[str, Any]:
        return {
            "fixes": self.fixes,
            "stock": self.stock.outcomes,
            "patched": self.patched.outcomes,
            "problems": self.problems,
        }


def run_fork_tests(root: Path, manifest: Manifest, pair: Pair, *, slow: bool = False) -> Result:
    release = manifest.release(pair.request.version)
    classes = load_regressions(root, manifest)
    missing = manifest.missing_fixes(release)
    included = [cls for cls in classes if cls.fix not in missing]
    expected = [failure for cls in included for failure in cls.failures_on(release.version)]
    selection = [
        *(folder for folder in FOLDERS if (root / folder).is_dir()),
        *(f"--deselect={cls.prefix}" for cls in classes if cls.fix in missing),
    ]
    log = pair.logs / "stock.log"
    say(f"Testing {pair.request}: all tests on patched, and {len(expected)} on stock (log: {log})")
    with ExitStack() as stack:
        forked = [*isolated_from(root), "--fork-each", *(failure.test for failure in expected)]
        on_stock = start_pytest(pair.stock, forked, cwd=root, timeout=300, log=log)
        wait_for_stock = stack.enter_context(on_stock) if expected else None
        wait_for_patched = stack.enter_context(
            start_pytest(
                pair.patched,
                [*isolated_from(root), "-ra", "--durations=5", *selection],
                cwd=root,
                timeout=3600 if slow else 600,
                env={"THREADFIX_SLOW_TESTS": "1"} if slow else None,
            )
        )
        patched = wait_for_patched()
        stock = wait_for_stock() if wait_for_stock else Run(0, {}, {})

    fixes = {
        name: {
            "needed": fix.is_needed_by(release.version),
            "applied": name in release.fixes,
            "classes": [cls.prefix for cls in classes if cls.fix == name],
        }
        for name, fix in manifest.fixes.items()
    }
    problems = [*patched_problems(patched, included), *stock_problems(stock, patched, expected)]
    return Result(stock, patched, fixes, problems)


def patched_problems(run: Run, classes: Sequence[RegressionClass]) -> Iterator[str]:
    for test, outcome in run.outcomes.items():
        if outcome not in ("passed", "skipped"):
            yield f"{test} {outcome} on patched"
    if run.status and not run.count("failed", "crashed"):
        yield f"pytest ended with status {run.status} on patched"
    if not run.count("passed"):
        yield "no test passed on patched"
    elif not run.count("crashed"):
        for cls in classes:
            if not any(test.startswith(cls.prefix) for test in run.outcomes):
                yield f"regressions.toml names {cls.path}::{cls.name}, which has no tests"


def stock_problems(stock: Run, patched: Run, expected: Sequence[StockFailure]) -> Iterator[str]:
    if expected and not stock.outcomes:
        yield f"no test ran on stock: pytest ended with status {stock.status}; see its log"
        return
    for failure in expected:
        outcome = stock.outcomes.get(failure.test, "did not run")
        if outcome == "skipped" == patched.outcomes.get(failure.test):
            continue  # It needs something that this machine lacks, such as a GPU.
        if outcome != "failed":
            yield f"{failure.test} must fail on stock, but {outcome}"
        elif not failure.cause.search(stock.texts[failure.test]):
            yield (
                f"{failure.test} fails on stock, but not with {failure.cause.pattern!r}:\n"
                + tail(stock.texts[failure.test], 8)
            )
