"""A pytest plugin that logs each outcome as it happens, so that a crash loses none of them."""

import faulthandler
import json
import os
import sys
from pathlib import Path

import pytest

# Taken out of the environment, or a pytest that a test starts would write here too.
_LOG = Path(os.environ.pop("THREADFIX_OUTCOMES", os.devnull))


def _write(test: str, outcome: str, text: str = "") -> None:
    with _LOG.open("a") as log:
        print(json.dumps([test, outcome, text]), file=log)


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if report.failed:
        _write(report.nodeid, "failed", report.longreprtext)


def pytest_runtest_logstart(nodeid: str) -> None:
    _write(nodeid, "crashed")


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.when == "call" or not report.passed:
        _write(report.nodeid, report.outcome, report.longreprtext)


def pytest_unconfigure() -> None:
    # A thread that a failed test left hanging must not hold up the run for ever.
    faulthandler.dump_traceback_later(120, exit=True, file=sys.__stderr__ or sys.stderr)
