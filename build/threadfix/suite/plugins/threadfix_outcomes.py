"""A pytest plugin that logs each outcome as it happens, so that a crash loses none of them.

With --fork-each, each test runs in a fork of the process that collected it. A failure on stock
can corrupt a process, and importing torch afresh for each test would take most of the run.
Hide the GPUs from such a run: collecting asks CUDA for them, after which no fork can use them.
"""

import faulthandler
import json
import os
import sys
import threading
import time
from pathlib import Path

import pytest

# Taken out of the environment, or a pytest that a test starts would write here too.
_LOG = Path(os.environ.pop("THREADFIX_OUTCOMES", os.devnull))
_COLLECTOR = os.getpid()


def _write(test: str, outcome: str, text: str = "") -> None:
    with _LOG.open("a") as log:
        print(json.dumps([test, outcome, text, time.process_time()]), file=log)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--fork-each", action="store_true")
    parser.addoption("--idle-thread", action="store_true", help="as Jupyter or a logger has")
    parser.addoption("--choice", type=Path, help='JSON: node ids to run "only", and to "omit"')


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("--idle-thread"):
        threading.Thread(target=threading.Event().wait, daemon=True).start()


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if path := config.getoption("--choice"):
        choice = json.loads(path.read_bytes())
        every = {item.nodeid for item in items}
        wanted = (every if choice["only"] is None else {*choice["only"]}) - {*choice["omit"]}
        items[:] = [item for item in items if item.nodeid in wanted]


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item: pytest.Item) -> bool | None:
    if not item.config.getoption("--fork-each") or os.getpid() != _COLLECTOR:
        return None
    sys.stdout.flush()
    if (child := os.fork()) == 0:
        try:
            item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
            sys.stdout.flush()
            os._exit(0)
        finally:
            os._exit(1)
    if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
        text = f"CRASHED with signal {-status}" if status < 0 else f"EXITED with status {status}"
        _write(item.nodeid, "failed", text)
    return True


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if report.failed:
        _write(report.nodeid, "failed", report.longreprtext)


def pytest_runtest_logstart(nodeid: str) -> None:
    _write(nodeid, "crashed")


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.when == "call" or not report.passed:
        _write(report.nodeid, report.outcome, report.longreprtext)
        if os.getpid() != _COLLECTOR:  # The collector's closing summary will not have it.
            print(f"\n{report.nodeid} {report.outcome}\n{report.longreprtext}")


def pytest_unconfigure() -> None:
    # A thread that a failed test left hanging must not hold up the run for ever.
    faulthandler.dump_traceback_later(120, exit=True, file=sys.__stderr__ or sys.stderr)
