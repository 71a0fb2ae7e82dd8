"""Run the fork's tests. A tier passes those of its own fixes.

The regression tests of these fixes must fail on stock.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from threadfix.series.manifest import Manifest
from threadfix.series.tier import FULL, TIERS, covers
from threadfix.suite.pytest_run import WITHOUT_GPUS, Run, isolated_from, merged, start_pytest
from threadfix.suite.regressions import RegressionClass, StockFailure, load_regressions
from threadfix.suite.side_by_side import Job, side_by_side
from threadfix.suite.venvs import Pair
from threadfix.system.process import tail

# Each group has a process of its own. The longest come first.
GROUPS = {
    "workloads": ("test/simulated_devices", "test/workloads"),
    "dynamo": ("test/fx", "test/export", "test/dynamo", "test/inductor"),
    "cuda": ("test/stand_in_cuda", "test/cuda"),
    "report": ("test/report",),
}
_ON_EVERY_TIER = ("test/report",)
_SELF_ISOLATING = "test/cuda/"  # Each test there has a process of its own anyway.
HELPERS = ("test/dynamo", "test/simulated_devices", "test/stand_in_cuda")

# The name of a log: the tier or "stock", and what runs there.
Key = tuple[str, str]
_FORKED, _UNFORKED = ("stock", "failures"), ("stock", "failures-cuda")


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


class ForkTests:
    """Those of one release on some of its tiers, which share one run on stock."""

    def __init__(self, root: Path, manifest: Manifest, pairs: Sequence[Pair], slow: bool) -> None:
        self._root, self._manifest, self._slow = root, manifest, slow
        self._modes = {"THREADFIX_SLOW_TESTS": "1"} if slow else None
        self._release = manifest.release(pairs[0].request.version)
        self._logs = pairs[0].logs
        self._tiers = [pair.tier for pair in pairs]
        self._pythons = {"stock": pairs[0].stock, **{pair.tier: pair.patched for pair in pairs}}
        self._classes = load_regressions(root, manifest)
        missing = manifest.missing_fixes(self._release)
        self._included = [cls for cls in self._classes if cls.fix not in missing]

    def jobs(self) -> dict[Key, Job]:
        jobs = {}
        for group, folders in GROUPS.items():
            for tier in self._tiers:
                if chosen := self._chosen(tier, folders):
                    jobs[tier, group] = self._must_pass((tier, group), chosen)
        tests = [failure.test for failure in self._failures(max(self._tiers, key=TIERS.index))]
        if forked := [test for test in tests if not test.startswith(_SELF_ISOLATING)]:
            jobs[_FORKED] = self._start(_FORKED, ["--fork-each", *forked], 300, env=WITHOUT_GPUS)
        if others := [test for test in tests if test not in forked]:
            jobs[_UNFORKED] = self._start(_UNFORKED, others, 600)
        return jobs

    def results(self, runs: Mapping[Key, Run]) -> dict[str, Result]:
        """For each tier, from what `jobs` gave."""
        passing = {
            tier: merged(runs[tier, group] for group in GROUPS if (tier, group) in runs)
            for tier in self._tiers
        }
        stock = self._on_stock(runs, merged(passing.values()))
        return {tier: self._result(tier, passing[tier], stock) for tier in self._tiers}

    def _own(self, tier: str) -> list[RegressionClass]:
        return [cls for cls in self._included if covers(tier, cls.tier)]

    def _failures(self, tier: str) -> list[StockFailure]:
        return [
            failure
            for cls in self._own(tier)
            for failure in cls.failures_on(self._release.version)
            if failure.test not in cls.tests_beyond(tier)
        ]

    def _chosen(self, tier: str, folders: Sequence[str]) -> list[str]:
        """Only `full` runs the classes that regressions.toml does not list."""
        whole = [f for f in folders if tier == FULL or f in _ON_EVERY_TIER]
        parts = tuple(f"{folder}/" for folder in folders if folder not in whole)
        return [
            *(folder for folder in whole if (self._root / folder).is_dir()),
            *(f"{cls.path}::{cls.name}" for cls in self._own(tier) if cls.path.startswith(parts)),
        ]

    def _must_pass(self, key: Key, chosen: Sequence[str]) -> Job:
        missing = [f"--deselect={c.prefix}" for c in self._classes if c not in self._included]
        return self._start(
            key,
            ["-ra", "--durations=5", *chosen, *missing],
            3600 if self._slow else 600,
            env=self._modes,
            omit=[test for cls in self._classes for test in cls.tests_beyond(key[0])],
        )

    def _start(self, key: Key, arguments: Sequence[str], timeout: int, **options: Any) -> Job:
        return start_pytest(
            self._pythons[key[0]],
            [*isolated_from(self._root), *arguments],
            cwd=self._root,
            timeout=timeout,
            log=self._logs / f"{'.'.join(key)}.log",
            imports=[self._root / folder for folder in HELPERS],
            **options,
        )

    def _on_stock(self, runs: Mapping[Key, Run], patched: Run) -> Run:
        run = merged(runs[key] for key in (_FORKED, _UNFORKED) if key in runs)
        # These need a GPU or are slow, so each gets a new process in place of a fork.
        again = {
            test: self._start(
                ("stock", test.partition("::")[2].replace("::", ".")), [test], 600, env=self._modes
            )
            for test, outcome in run.outcomes.items()
            if outcome == "skipped" != patched.outcomes.get(test, "skipped")
        }
        return merged([run, *map(_crash_as_failure, side_by_side(again).values())])

    def _result(self, tier: str, patched: Run, stock: Run) -> Result:
        expected = self._failures(tier)
        on_stock = stock.only(failure.test for failure in expected)
        problems = [
            *patched_problems(patched, self._own(tier)),
            *stock_problems(on_stock, patched, expected),
        ]
        fixes = {
            name: {
                "needed": fix.is_needed_by(self._release.version),
                "applied": name in self._release.fixes,
                "classes": [cls.prefix for cls in self._classes if cls.fix == name],
            }
            for name, fix in self._manifest.fixes.items()
            if covers(tier, self._manifest.tier_of(name))
        }
        return Result(on_stock, patched, fixes, problems)


def _crash_as_failure(run: Run) -> Run:
    """In the words of --fork-each."""
    if not run.count("crashed"):
        return run
    status = run.status
    text = f"CRASHED with signal {-status}" if status < 0 else f"EXITED with status {status}"
    return Run(status, dict.fromkeys(run.outcomes, "failed"), dict.fromkeys(run.outcomes, text))


def patched_problems(run: Run, classes: Sequence[RegressionClass]) -> Iterator[str]:
    for test, outcome in run.outcomes.items():
        if outcome not in ("passed", "skipped"):
            yield f"{test} {outcome} on patched:\n{tail(run.texts.get(test, ''), 8)}".strip(":\n")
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
