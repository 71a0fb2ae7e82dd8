"""Run the project's own checks on one release."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from threadfix.series.manifest import Manifest
from threadfix.series.tier import FULL
from threadfix.suite.differential import differential_jobs, differential_result
from threadfix.suite.fork_tests import ForkTests, Key
from threadfix.suite.side_by_side import Job, side_by_side
from threadfix.suite.venvs import Pair
from threadfix.system.progress import say
from threadfix.wheels.request import Request

# The outcome of each test, and under "problems" whatever fails the run. It is stored as JSON.
Outcome = dict[str, Any]


@dataclass(frozen=True)
class Check:
    """One part of the tests on one tier of one release."""

    request: Request
    tier: str
    part: Literal["fork", "differential"]
    slow: bool = False
    # How much a differential check covers.
    names_only: bool = False
    cuda: bool = False

    @property
    def torch(self) -> str:
        return with_tier(self.request.version, self.tier)


def with_tier(version: str, tier: str) -> str:
    return version if tier == FULL else f"{version} ({tier})"


def run_checks(
    root: Path, manifest: Manifest, checks: Sequence[Check], pairs: Sequence[Pair]
) -> dict[Check, Outcome]:
    """The checks of one part differ only in their tiers."""
    by_tier = {pair.tier: pair for pair in pairs}
    compared = [check for check in checks if check.part == "differential"]
    tested = [check for check in checks if check.part == "fork"]
    jobs: dict[Key, Job] = {}
    if compared:
        how, sides = compared[0], [by_tier[check.tier] for check in compared]
        jobs |= differential_jobs(
            root, sides, names_only=how.names_only, cuda=how.cuda, slow=how.slow
        )
    if tested:
        fork = ForkTests(root, manifest, [by_tier[check.tier] for check in tested], tested[0].slow)
        jobs |= fork.jobs()
    say(f"Testing {pairs[0].request}: {', '.join(by_tier)} (logs: {pairs[0].logs})")
    runs = side_by_side(jobs)
    results = fork.results(runs) if tested else {}
    outcomes = {check: results[check.tier].to_json() for check in tested}
    for check in compared:
        run, problems = differential_result(runs, check.tier)
        outcomes[check] = {"differential": run.outcomes, "problems": problems}
    return outcomes


def summary(check: Check, outcome: Outcome) -> str:
    def count(run: str, *kinds: str) -> int:
        return sum(kind in kinds for kind in outcome[run].values())

    if check.part == "differential":
        return (
            f"Stock against patched {check.torch}: {count('differential', 'passed')} checks "
            f"agree, {count('differential', 'failed', 'crashed')} differ"
        )
    lines = [
        f"Regression tests that fail on stock {check.torch}: {count('stock', 'failed')}",
        f"torch-{check.torch}: {count('patched', 'passed')} passed, "
        f"{count('patched', 'failed', 'crashed')} failed, {count('patched', 'skipped')} skipped",
    ]
    return "\n".join(lines)
