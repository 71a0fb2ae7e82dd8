"""Run pytest with another Python, and collect the outcome of each test."""

import json
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from threadfix.process import Overrides, background
from threadfix.suite.venvs import RUN_ENVIRONMENT

_PLUGINS = Path(__file__).with_name("plugins")


@dataclass(frozen=True)
class Run:
    status: int
    outcomes: Mapping[str, str]  # passed, failed, skipped or crashed, by node id.
    texts: Mapping[str, str]  # Why a test failed or was skipped.

    def count(self, *outcomes: str) -> int:
        counts = Counter(self.outcomes.values())
        return sum(counts[outcome] for outcome in outcomes)


def isolated_from(root: Path) -> list[str]:
    """Options under which no configuration file applies, and node ids are relative to `root`."""
    return ["-c", os.devnull, f"--rootdir={root}", f"--confcutdir={root}"]


@contextmanager
def start_pytest(
    python: Path,
    arguments: Sequence[str],
    *,
    cwd: Path,
    timeout: int,
    log: Path | None = None,
    env: Overrides | None = None,
) -> Iterator[Callable[[], Run]]:
    """Yield a function that waits for the run. `timeout` is in seconds, for each test."""
    with tempfile.TemporaryDirectory(prefix="threadfix-", ignore_cleanup_errors=True) as scratch:
        outcomes = Path(scratch, "outcomes.jsonl")
        outcomes.touch()
        command: list[str | Path] = [
            *(python, "-m", "pytest", "-q", "--tb=native"),
            *("-p", "no:cacheprovider", "-p", "threadfix_outcomes"),
            # Around the test alone, the timer starts in the process that a test is forked into.
            *(f"--timeout={timeout}", "-o", "timeout_func_only=true"),
            *arguments,
        ]
        settings = {
            **RUN_ENVIRONMENT,
            "PYTHONPATH": str(_PLUGINS),
            "PYTEST_ADDOPTS": None,
            "PYTORCH_PRINT_REPRO_ON_FAILURE": "0",  # It would bury the end of each traceback.
            "THREADFIX_OUTCOMES": str(outcomes),
            # A hit in a cache from an earlier run would skip the compile that is under test.
            "TORCHINDUCTOR_CACHE_DIR": str(Path(scratch, "inductor")),
            **(env or {}),
        }
        with background(command, cwd=cwd, env=settings, log=log) as process:
            yield lambda: _read(process.wait(), outcomes)


def _read(status: int, path: Path) -> Run:
    outcomes: dict[str, str] = {}
    texts = {}
    for test, outcome, text in map(json.loads, path.read_text().splitlines()):
        if outcomes.get(test) != "failed":  # Of a test's phases and subtests, a failure counts.
            outcomes[test], texts[test] = outcome, text
    return Run(status, outcomes, texts)
