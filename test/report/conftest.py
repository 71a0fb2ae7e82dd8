"""These tests run the watcher on the torch of the Python that runs them, of any tier or stock."""

import os
import subprocess
import sys
from importlib.metadata import distribution, version
from pathlib import Path

import pytest

HERE = Path(__file__).parent
DRIVER = """
import os, sys
sys.path.insert(0, sys.argv[1])
from threadfix.report.command import run_watched
start = lambda env: os.execve(sys.executable, [sys.executable, *sys.argv[3:]], os.environ | env)
sys.exit(run_watched(start, {}, sys.argv[2]))
"""


@pytest.fixture(scope="session")
def release():
    return version("torch").partition("+")[0]


@pytest.fixture(scope="session")
def on_full():
    """1 on the full tier, which alone can count overlaps, and otherwise 0."""
    return int(distribution("torch").locate_file("torch/_generator_gates.py").exists())


@pytest.fixture(scope="session")
def run(release):
    """Runs a program of programs.py, and gives its stdout and the report."""

    def run(program, *, watched=True, cuda=False):
        driver = (
            ["-c", DRIVER, HERE.parent.parent / "build", release] if watched else []
        )
        launcher = [HERE.parent / "stand_in_cuda/run"] if cuda else []
        result = subprocess.run(
            [*launcher, sys.executable, *driver, HERE / "programs.py", program],
            capture_output=True,
            text=True,
            # With one compile thread, Inductor starts no process of its own.
            env={
                **os.environ,
                "PYTHONHASHSEED": "0",
                "TORCHINDUCTOR_COMPILE_THREADS": "1",
            },
            timeout=600,
        )
        assert result.returncode == 0, result.stderr
        assert "the watcher failed" not in result.stderr
        return result.stdout, result.stderr

    return run
