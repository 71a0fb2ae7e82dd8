"""The process around `run --report`. test/report tries the watcher on a real torch."""

import os
import pty
import re
import resource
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
# It stays until the tool, which is the parent of its parent, has looked twice and waited again.
LOADS_TORCH = """
import mmap, os, re, time
library = mmap.mmap(os.open("libtorch_python.so", os.O_RDWR), 0)
def field(pid, name):
    return int(re.search(rf"^{name}:\\s*(\\d+)", open(f"/proc/{pid}/status").read(), re.M)[1])
tool = field(os.getppid(), "PPid")
waits = field(tool, "voluntary_ctxt_switches")
for _ in range(200):  # Some sandboxes do not count.
    if field(tool, "voluntary_ctxt_switches") < waits + 3:
        time.sleep(0.05)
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
    assert err.startswith("no newline\n") and err.endswith("\ntier: full\n")
    assert "Nothing was watched" in err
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
    assert (process.returncode, out) == (0, "") and err.endswith("tier: full\n")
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
    path = "[entry for entry in sys.path if 'threadfix_report_' not in entry]"
    code = f"import sys, sitecustomize; print({path}, sitecustomize.__file__)"
    plain = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert start(code).communicate()[0] == plain


def test_torch_that_the_watcher_does_not_fit_still_imports(start, tmp_path):
    (tmp_path / "torch/fx").mkdir(parents=True)
    for name in ("__init__.py", "fx/_symbolic_trace.py"):
        (tmp_path / "torch" / name).touch()
    process = start("import torch.fx._symbolic_trace", cwd=tmp_path)
    err = process.communicate()[1]
    assert "warning: the watcher failed" in err and err.endswith("\ntier: full\n")
    assert process.returncode == 0


def test_child_that_the_watcher_does_not_reach_is_named(start, tmp_path):
    (tmp_path / "libtorch_python.so").write_text("library")
    (tmp_path / "child.py").write_text(LOADS_TORCH)
    code = "import subprocess, sys; subprocess.run([sys.executable, '-I', 'child.py'])"
    err = start(code, cwd=tmp_path).communicate()[1]
    assert re.search(r"did not reach: python\S* -I child.py\n", err)


def test_process_that_outlives_the_command_is_named(start):
    code = "import os; os.system('exec 3<&0; cat <&3 >/dev/null 2>&1 &')"
    process = start(code, stdin=subprocess.PIPE)
    assert "processes that outlived the command: cat\n" in process.stderr.read()
    process.communicate()


def test_forked_child_that_cannot_write_counts_in_its_parents_file(tmp_path):
    recorder = records.Recorder(tmp_path)
    recorder.open()
    if not (child := os.fork()):
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))
            recorder.add(Kind.THREAD, {"drew": ["worker"]})
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert describe(records.read(tmp_path), "2.11.0").endswith("\ntier: full")


@pytest.mark.parametrize("kind", Kind)
def test_anything_seen_in_any_process_means_full(tmp_path, kind):
    records.Recorder(tmp_path).open()
    records.Recorder(tmp_path).add(kind, {"threads": ["a\udcff\n"]})
    (tmp_path / "killed.counts").touch()
    (tmp_path / "killed.details").write_text('[[1, "thr')
    report = describe(records.read(tmp_path), "2.11.0")
    if kind is Kind.PROCESS:
        assert report.endswith("\ntier: none") and "Not watched:" in report
    else:
        assert report.endswith("\ntier: full") and "    threads: a" in report
