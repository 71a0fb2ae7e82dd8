"""`test`, `bench` and their reports, on the miniature torch and a miniature test folder."""

import json
import sys
from contextlib import contextmanager

import pytest

from miniature import ROOT, TRACE, Venv, commit, edit_manifest, git, make_wheel, output
from threadfix import project
from threadfix.commands import bench
from threadfix.commands import test as test_command
from threadfix.manifest import Manifest
from threadfix.request import resolve
from threadfix.suite import venvs

TESTS = "test/dynamo/test_threads.py"
SOURCE = """
import os, signal, unittest
from torch._dynamo import eval_frame
from torch.fx import _symbolic_trace

class FlagTests(unittest.TestCase):
    def test_a_corrupts_the_process(self):
        if _symbolic_trace.flag != "thread":
            _symbolic_trace.flag = "thread"
            raise RuntimeError("another thread is tracing")

    def test_b_flag(self):
        self.assertEqual(_symbolic_trace.flag, "thread")

    def test_c_crash(self):
        if _symbolic_trace.flag != "thread":
            os.kill(os.getpid(), signal.SIGKILL)

    @unittest.skip("needs a GPU")
    def test_gpu(self):
        self.fail()

class GuardTests(unittest.TestCase):
    def test_guard(self):
        self.assertEqual(eval_frame.guard, "safe")
"""
REGRESSIONS = f"""
["{TESTS}::FlagTests"]
fix = "flag"
["{TESTS}::FlagTests".fails_on_stock]
test_a_corrupts_the_process = {{ cause = "RuntimeError: another thread" }}
test_b_flag = {{ cause = "'shared' != 'thread'" }}
test_c_crash = {{ cause = "signal 9", releases = ">=2.10" }}
test_gpu = {{ cause = "never seen here" }}

["{TESTS}::GuardTests"]
fix = "guard"
fails_on_stock.test_guard = {{ cause = "'racy' != 'safe'" }}
"""


@pytest.fixture
def root(tool, tmp_path, monkeypatch):
    """A checkout with those tests, whose environments borrow pytest from ours."""
    root = tmp_path / "checkout"
    (root / TESTS).parent.mkdir(parents=True)
    (root / "setup.sh").touch()
    (root / TESTS).write_text(SOURCE)
    (root / "test/regressions.toml").write_text(REGRESSIONS)
    monkeypatch.setattr(project, "_PACKAGE", root / "build" / "threadfix")

    @contextmanager
    def prepared(manifest, version, cuda=None, *, keep=True):
        wheel = make_wheel(tmp_path, version)
        stock, patched = (
            Venv(tmp_path / version / side, with_our_packages=True).install(wheel)
            for side in ("stock", "patched")
        )
        venvs.in_place.install(venvs.Environment.find(patched.path), manifest)
        yield venvs.Pair(stock.python, patched.python, resolve(manifest, torch=version), tmp_path)

    monkeypatch.setattr(test_command, "prepared", prepared)
    monkeypatch.setattr(bench, "prepared", prepared)
    return root


def test_all_releases_and_their_table(tool, root, tmp_path):
    ran = tool.succeeds("test", "--only", "fork", "--all", "--report", "reports")
    assert "torch-2.9.0: 3 passed, 0 failed, 1 skipped" in ran.out
    assert "torch-2.11.0: 4 passed, 0 failed, 1 skipped" in ran.out
    assert output(sys.executable, ROOT / "ci/results_table.py", "reports").splitlines()[:6] == [
        "| fix | 2.9.0 | 2.10.0, 2.11.0 |",
        "| --- | --- | --- |",
        "| `flag` | 2 → 0 | 3 → 0 |",
        "| `guard` | open | 1 → 0 |",
        "| all tests, passed / skipped | 3 / 1 | 4 / 1 |",
        "| run | passed | passed |",
    ]


@pytest.mark.parametrize(
    ("file", "old", "new", "saying"),
    [
        (TESTS, 'guard, "safe")', "guard, eval_frame.guard)", "must fail on stock, but passed"),
        (TESTS, '"safe"', '"other"', "test_guard failed on patched"),
        (TESTS, 'flag != "thread":\n            os', "flag:\n            os", "crashed on patched"),
        (TESTS, "\nclass ", '\n@unittest.skip("")\nclass ', "no test passed on patched"),
        (TESTS, "class GuardTests", "class Renamed", "GuardTests, which has no tests"),
        ("test/regressions.toml", "'racy' != ", "deadlock", "but not with \"deadlock'safe'\""),
        ("test/regressions.toml", '"guard"', '"unknown"', "GuardTests]: KeyError('unknown')"),
    ],
)
def test_what_fails_the_run(tool, root, file, old, new, saying):
    (root / file).write_text((root / file).read_text().replace(old, new))
    tool.refuses("test", "--only", "fork", saying=saying)


def test_upstream_reports_each_difference(tool, root, fork, tmp_path):
    source = tmp_path / "pytorch"
    source.mkdir()
    git(source, "init")
    tests = """
from torch.fx._symbolic_trace import flag
def test_same(): assert flag
def test_regresses(): assert flag == "shared"
def test_mended(): assert flag == "thread"
"""
    files = {"test/test_fx.py": tests.encode(), "test/dynamo/test_misc.py": b"import removed"}
    commit(source, "Release", {**files, TRACE: b"flag = None"})
    pinned = git(source, "rev-parse", "HEAD")
    commit(source, "Later", {"test/test_fx.py": b""})
    edit_manifest(fork, lambda data: data["releases"]["2.10.0"].update(commit=pinned))

    options = ["--upstream", "--repo", source.as_uri(), "--report", tmp_path]
    ran = tool.refuses("test", *options, saying="test_fx.py::test_regresses passes on stock only")
    assert "test_misc.py: stock does not import; patched does not import" in ran.out
    assert json.loads((tmp_path / "upstream-2.10.0.json").read_text())["differences"] == [
        {"test": "test/test_fx.py::test_mended", "stock": "failed", "patched": "passed"},
        {"test": "test/test_fx.py::test_regresses", "stock": "passed", "patched": "failed"},
    ]
    options = ["--upstream", "--source", source, "--file"]
    tool.refuses("test", *options, "test_fx.py", saying="no test passed on stock")
    tool.refuses("test", *options, "absent.py", saying="has no test/absent.py")


def test_bench_passes_options_and_status_through(tool, root):
    (root / "benchmarks").mkdir()
    (root / "benchmarks/compare.py").write_text("import sys; print(*sys.argv[1::2]); sys.exit(3)")
    ran = tool.run("bench", "--json", "--rounds", "2")
    assert (ran.status, ran.out) == (3, "--stock --patched --json 2\n")


def test_pair_is_one_install_and_is_discarded(tool, fork, index, wheel, empty_cache, monkeypatch):
    monkeypatch.setattr(venvs, "REQUIREMENTS", ())
    monkeypatch.setattr(venvs, "WORKLOAD_REQUIREMENTS", ())
    index.publish(wheel)
    code = "from torch.fx._symbolic_trace import flag; print(flag)"
    with venvs.prepared(Manifest.load(fork), "2.10.0", keep=False) as pair:
        assert [output(p, "-c", code) for p in (pair.stock, pair.patched)] == ["shared", "thread"]
        stock, patched = empty_cache.rglob("libtorch.so")
        assert stock.samefile(patched)
    assert [path for path in empty_cache.rglob("*") if path.is_file()] == []
