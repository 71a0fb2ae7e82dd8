"""The process around `run --report`. test/report tries the watcher on a real torch."""

import os
import pty
import signal
import subprocess
import sys

import pytest

from threadfix.report.summary import describe
from threadfix.report.watcher import records
from threadfix.report.watcher.records import Kind

DRIVER = """
import os, sys
from threadfix.report.command import run_watched
start = lambda env: os.execve(sys.executable, [sys.executable, "-c", sys.argv[1]], os.environ | env)
sys.exit(run_watched(start, {}, "2.11.0"))
"""
AWAITS_SIGNALS = """
import signal
awaited = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1}
signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
print("ready", flush=True)
while (received := signal.sigwaitinfo(awaited)).si_signo != signal.SIGTERM:
    print(signal.Signals(received.si_signo).name, bool(received.si_pid), flush=True)
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))

    def start(code, **options):
        command = [sys.executable, "-I", "-c", DRIVER, code]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, text=True, **pipes, **options)

    return start


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("pass", 0),
        ("os._exit(7)", 7),
        ("os.kill(os.getpid(), 15)", -15),
        ("os.kill(os.getpid(), 9)", -9),
    ],
)
def test_status_is_kept(start, tmp_path, code, status):
    process = start(f"import os; os.write(1, b'out'); os.write(2, b'no newline'); {code}")
    out, err = process.communicate()
    assert (process.returncode, out) == (status, "out")
    assert err.startswith("no newline\n") and err.endswith("\ntier: none\n")
    assert "Nothing was watched" in err and "Not watched:" in err
    assert not any((tmp_path / "tmp").iterdir())


def test_signals_are_passed_on_but_the_terminals_arrive_once(start):
    terminal, device = pty.openpty()

    def take_terminal():
        os.setsid()
        os.close(os.open(os.ttyname(device), os.O_RDWR))

    process = start(AWAITS_SIGNALS, preexec_fn=take_terminal)
    assert process.stdout.readline() == "ready\n"
    os.write(terminal, b"\x03")
    assert process.stdout.readline() == "SIGINT False\n"
    process.send_signal(signal.SIGUSR1)
    assert process.stdout.readline() == "SIGUSR1 True\n"
    process.terminate()
    out, err = process.communicate()
    assert (process.returncode, out) == (0, "") and err.endswith("tier: none\n")
    os.close(terminal)
    os.close(device)


def test_killing_the_tool_ends_the_command(start):
    process = start(AWAITS_SIGNALS)
    process.stdout.readline()
    process.kill()
    assert process.communicate(timeout=60) == ("", "")  # The command holds both pipes.


def test_search_path_and_sitecustomize_are_the_commands_own(start, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('own')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    code = "import sys, sitecustomize; print(sys.path, sitecustomize.__file__)"
    plain = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert start(code).communicate()[0] == plain


def test_torch_that_the_watcher_does_not_fit_still_imports(start, tmp_path):
    (tmp_path / "torch/fx").mkdir(parents=True)
    for name in ("__init__.py", "fx/_symbolic_trace.py"):
        (tmp_path / "torch" / name).touch()
    process = start("import torch.fx._symbolic_trace", cwd=tmp_path)
    assert "warning: the watcher failed" in process.communicate()[1] and process.returncode == 0


@pytest.mark.parametrize(
    ("kinds", "tier"),
    [
        ([Kind.UNCOMPILED], "minimal"),
        ([Kind.FX_ERROR, Kind.REWIND], "full"),
        ([Kind.LIMIT, Kind.FX_ERROR], "full"),
        ([Kind.FAILURE], "none"),
    ],
)
def test_smallest_tier_that_covers_all_processes(tmp_path, kinds, tier):
    for kind in kinds:
        records.Recorder(tmp_path).add(kind, {"threads": ["a\udcff\n"]})
    (tmp_path / "killed.counts").touch()
    (tmp_path / "killed.details").write_text('[[1, "thr')
    assert describe(records.read(tmp_path), "2.11.0").endswith(f"\ntier: {tier}")
