"""Run pytest with another Python, and collect the outcome of each test."""

import itertools
import json
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from threadfix.suite.venvs import RUN_ENVIRONMENT
from threadfix.system.process import Overrides, background

_PLUGINS = Path(__file__).with_name("plugins")

# Once a process has asked CUDA for its devices, and found some, its forks cannot use them.
WITHOUT_GPUS = {"CUDA_VISIBLE_DEVICES": ""}


@dataclass(frozen=True)
class Run:
    status: int
    outcomes: Mapping[str, str]  # passed, failed, skipped or crashed, by node id.
    texts: Mapping[str, str]  # Why a test failed or was skipped.
    seconds: Mapping[str, float] = field(default_factory=dict)  # Of processor time.

    def count(self, *outcomes: str) -> int:
        counts = Counter(self.outcomes.values())
        return sum(counts[outcome] for outcome in outcomes)

    def only(self, tests: Iterable[str]) -> "Run":
        return replace(self, outcomes={t: self.outcomes[t] for t in tests if t in self.outcomes})


def merged(runs: Iterable[Run]) -> Run:
    """Where two runs have the same test, the later one counts."""
    whole = Run(0, {}, {})
    for run in runs:
        whole = Run(
            whole.status or run.status,
            {**whole.outcomes, **run.outcomes},
            {**whole.texts, **run.texts},
            {**whole.seconds, **run.seconds},
        )
    return whole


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
    imports: Sequence[Path] = (),
    only: Collection[str] | None = None,
    omit: Collection[str] = (),
) -> Iterator[Callable[[], Run]]:
    """Yield a function that waits for the run. `timeout` is in seconds, for each test.

    `imports` are folders for PYTHONPATH. `only` and `omit` choose tests by their exact node ids.
    """
    with tempfile.TemporaryDirectory(prefix="threadfix-", ignore_cleanup_errors=True) as scratch:
        outcomes = Path(scratch, "outcomes.jsonl")
        outcomes.touch()
        choice = Path(scratch, "choice.json")
        choice.write_text(json.dumps({"only": None if only is None else [*only], "omit": [*omit]}))
        command: list[str | Path] = [
            *(python, "-m", "pytest", "-q", "--tb=native"),
            *("-p", "no:cacheprovider", "-p", "threadfix_outcomes", f"--choice={choice}"),
            # In the shared folder, pytest would spend its time for exiting on other runs' files.
            f"--basetemp={Path(scratch, 'tmp')}",
            # Around the test alone, the timer starts in the process that a test is forked into.
            *(f"--timeout={timeout}", "-o", "timeout_func_only=true"),
            *arguments,
        ]
        settings = {
            **RUN_ENVIRONMENT,
            "PYTHONPATH": os.pathsep.join(map(str, [_PLUGINS, *imports])),
            "PYTEST_ADDOPTS": None,
            "PYTORCH_PRINT_REPRO_ON_FAILURE": "0",  # It would bury the end of each traceback.
            "THREADFIX_OUTCOMES": str(outcomes),
            # A hit in a cache from an earlier run would skip the compile that is under test.
            "TORCHINDUCTOR_CACHE_DIR": str(Path(scratch, "inductor")),
            **(env or {}),
        }
        with background(command, cwd=cwd, env=settings, log=log) as process:
            yield lambda: _read(process.wait(), outcomes)


def run_to_the_end(python: Path, arguments: Sequence[str], *, log: Path, **options: Any) -> Run:
    """Run pytest, and after each crash run it again on the tests that it had not reached."""
    whole = Run(0, {}, {})
    for crashes in itertools.count():
        part = log.with_suffix(f".{crashes}.log") if crashes else log
        with start_pytest(python, arguments, log=part, omit=whole.outcomes, **options) as wait:
            run = wait()
        whole = merged([whole, run])
        if not run.count("crashed"):
            break
    return whole


def _read(status: int, path: Path) -> Run:
    outcomes: dict[str, str] = {}
    texts, seconds = {}, {}
    started: dict[str, float] = {}
    for test, outcome, text, clock in map(json.loads, path.read_text().splitlines()):
        seconds[test] = round(clock - started.setdefault(test, clock), 3)
        if outcomes.get(test) != "failed":  # Of a test's phases and subtests, a failure counts.
            outcomes[test], texts[test] = outcome, text
    return Run(status, outcomes, texts, seconds)
