"""`test`, `bench` and their reports, on the miniature torch and a miniature test folder."""

import io
import json
import re
import shutil
import sys
import tarfile
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

from miniature import ROOT, TRACE, Venv, commit, edit_file, edit_manifest, git, make_wheel, output
from threadfix.commands import test as test_command
from threadfix.series.manifest import Manifest
from threadfix.series.tier import TIERS
from threadfix.suite import plan, venvs
from threadfix.suite.checks import Check
from threadfix.suite.library_tests import Library
from threadfix.suite.lookahead import one_ahead
from threadfix.suite.passes import Record
from threadfix.suite.pytest_run import isolated_from, start_pytest
from threadfix.system import project
from threadfix.system.files import sha256
from threadfix.wheels.request import resolve, running_python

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
    def prepared_tiers(manifest, request, python, tiers, *, keep=True):
        wheel = make_wheel(tmp_path, request.version)
        home = Path(tempfile.mkdtemp(dir=tmp_path))
        sides = {
            side: Venv(home / side, with_our_packages=True).install(wheel)
            for side in ("stock", *tiers)
        }
        for tier in tiers:
            venvs.in_place.install(venvs.Environment.find(sides[tier].path), manifest, tier=tier)
        yield [venvs.Pair(sides["stock"].python, sides[t].python, request, home, t) for t in tiers]

    monkeypatch.setattr(test_command, "prepared_tiers", prepared_tiers)
    monkeypatch.setattr(venvs, "prepared_tiers", prepared_tiers)
    return root


@pytest.fixture
def tiers(fork):
    def assign(data):
        data["fixes"]["flag"]["tier"] = "minimal"

    edit_manifest(fork, assign)


def test_all_releases_and_their_table(tool, root, tiers, monkeypatch):
    monkeypatch.setattr(plan, "SLOW_RELEASES", ())
    ran = tool.succeeds("test", "--only", "fork", "--all", "--report", "reports")
    assert "torch-2.9.0: 3 passed, 0 failed, 1 skipped" in ran.out
    assert "torch-2.11.0: 4 passed, 0 failed, 1 skipped" in ran.out
    assert output(sys.executable, ROOT / "ci/results_table.py", "reports").splitlines()[:-2] == [
        "| fix | 2.9.0 | 2.10.0, 2.11.0 |",
        "| --- | --- | --- |",
        "| `flag` | 2 → 0 | 3 → 0 |",
        "| `guard` | open | 1 → 0 |",
        "| all tests, passed / skipped | 3 / 1 | 4 / 1 |",
        "| run | passed | passed |",
        "",
        "| tier | release | passed / skipped | run |",
        "| --- | --- | --- | --- |",
        "| minimal | 2.10.0 | 3 / 1 | passed |",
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
        ("test/regressions.toml", 'fix = "guard"', 'tier = "most"', "there is no tier most"),
    ],
)
def test_what_fails_the_run(tool, root, file, old, new, saying):
    (root / file).write_text((root / file).read_text().replace(old, new))
    tool.refuses("test", "--only", "fork", saying=saying)


def test_a_cause_for_each_release(tool, root):
    rows = """[
        { cause = "'shared' != 'thread'", releases = ">=2.10" },
        { cause = "deadlock", releases = "<2.10" },
    ]"""
    edit_file(root / "test/regressions.toml", """{ cause = "'shared' != 'thread'" }""", rows)
    tool.succeeds("test", "--only", "fork", "--torch", "2.10")
    tool.refuses("test", "--only", "fork", "--torch", "2.9", saying="but not with 'deadlock'")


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
    assert "test_regresses passes on stock only beside an idle thread" in ran.err
    assert json.loads((tmp_path / "upstream-2.10.0.json").read_text())["differences"] == [
        {"test": "test/test_fx.py::test_mended", "stock": "failed", "patched": "passed"},
        {"test": "test/test_fx.py::test_regresses", "stock": "passed", "patched": "failed"},
    ]
    options = ["--upstream", "--source", source, "--file"]
    tool.refuses("test", *options, "test_fx.py", saying="no test passed on stock")
    tool.refuses("test", *options, "absent.py", saying="has no test/absent.py")


def test_gpu_tests_on_stock_are_not_forked_from_a_process_that_asked_cuda(tool, root, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    like_cuda = """
import os, signal, unittest
from torch.fx._symbolic_trace import flag

ASKED_IN, HAS_GPU = os.getpid(), bool(os.environ["CUDA_VISIBLE_DEVICES"])

class FlagTests(unittest.TestCase):
    def setUp(self):  # As PyTorch's does, to seed each device.
        if HAS_GPU and os.getpid() != ASKED_IN:
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")

    def test_anywhere(self):
        self.assertEqual(flag, "thread")

    @unittest.skipUnless(HAS_GPU, "needs a GPU")
    def test_gpu(self):
        self.assertEqual(flag, "thread")

    @unittest.skipUnless(HAS_GPU, "needs a GPU")
    def test_gpu_crash(self):
        if flag != "thread":
            os.kill(os.getpid(), signal.SIGKILL)
"""
    (root / TESTS).write_text(like_cuda)
    (root / "test/regressions.toml").write_text(f"""
["{TESTS}::FlagTests"]
fix = "flag"
fails_on_stock.test_anywhere.cause = "'shared' != 'thread'"
fails_on_stock.test_gpu.cause = "'shared' != 'thread'"
fails_on_stock.test_gpu_crash.cause = "CRASHED with signal 9"
""")
    assert "fail on stock 2.10.0: 3" in tool.succeeds("test", "--only", "fork").out


def test_slow_regression_tests_run_on_stock_too(tool, root, monkeypatch):
    monkeypatch.delenv("THREADFIX_SLOW_TESTS", raising=False)
    slow = '@unittest.skipUnless(os.environ.get("THREADFIX_SLOW_TESTS"), "")\nclass GuardTests'
    (root / TESTS).write_text(SOURCE.replace("class GuardTests", slow))
    assert "fail on stock 2.10.0: 3" in tool.succeeds("test", "--only", "fork").out
    assert "fail on stock 2.10.0: 4" in tool.succeeds("test", "--only", "fork", "--slow").out


def test_every_folder_runs_and_finds_the_helpers(tool, root):
    folders = ["fx", "export", "inductor", "workloads", "simulated_devices"]
    folders += ["cuda", "stand_in_cuda", "report"]
    for name in folders:
        (root / "test" / name).mkdir()
        source = "def test_imports():\n    import thread_helper, device_helper, cuda_helper\n"
        (root / "test" / name / f"test_{name}.py").write_text(source)
    (root / "test/dynamo/thread_helper.py").touch()
    (root / "test/simulated_devices/device_helper.py").touch()
    (root / "test/stand_in_cuda/cuda_helper.py").touch()
    assert "torch-2.10.0: 12 passed" in tool.succeeds("test", "--only", "fork").out


@pytest.fixture
def pythons(tool, tmp_path, wheel):
    """The options that name two environments of the user's."""
    stock, patched = (
        Venv(tmp_path / side, with_our_packages=True).install(wheel) for side in ("one", "other")
    )
    tool.succeeds("install", patched.path)
    return ["--stock", stock.python, "--patched", patched.python]


def test_given_environments_must_be_a_pair(tool, pythons, tmp_path):
    stock, patched = pythons[1::2]
    other = Venv(tmp_path / "third").install(make_wheel(tmp_path, "2.11.0")).python
    for options, saying in [
        (["--stock", stock], "go together"),
        (["--stock", stock, "--patched", stock], "is not patched"),
        (["--stock", patched, "--patched", patched], "is not stock"),
        (["--stock", other, "--patched", patched], "differ in more than the patches"),
        (["--stock", stock, "--patched", patched, "--tier", "minimal"], "has the tier full"),
        (["--quick"], "go with --upstream"),
    ]:
        tool.refuses("test", "--only", "fork", *options, saying=saying)


def test_quick_upstream_run(tool, pythons, tmp_path):
    (tmp_path / "tree/test").mkdir(parents=True)
    ran = tmp_path / "ran"
    (tmp_path / "tree/test/test_fx.py").write_text(f"""
import os, threading, time
from torch.fx._symbolic_trace import flag
left_behind = []
def note(text): print(flag, text, file=open({str(ran)!r}, "a"), flush=True)
def test_fails(): note("fails"); left_behind.append(1); assert False
def test_needs_the_one_before(): assert left_behind
def test_crashes(): os._exit(1)
def test_slow():
    note("slow")
    start = time.process_time()
    while time.process_time() < start + 1.1: pass
def test_idle_thread(): assert flag == "shared" or threading.active_count() == 1
""")
    options = ["test", "--upstream", "--quick", "--source", tmp_path / "tree", *pythons]
    alone = tool.succeeds(*options, "--threads", "alone")
    assert "stock 3 passed, 1 failed, 0 skipped, 1 crashed" in alone.out
    assert "1 tests pass on stock 2.10.0; 0 of them regress" in alone.out
    assert "test_needs_the_one_before failed on stock too" in alone.err
    both = tool.refuses(*options, saying="test_idle_thread passes on stock only beside an idle")
    assert both.err.count("passes on stock only") == 1
    assert ran.read_text() == "shared fails\nshared slow\n"  # Once, and never on patched.


def test_run_of_pytest_takes_its_temporary_files_with_it(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "def test_it(tmp_path):\n    with open('used', 'w') as file: file.write(str(tmp_path))\n"
    )
    arguments = [*isolated_from(tmp_path), "test_it.py"]
    with start_pytest(Path(sys.executable), arguments, cwd=tmp_path, timeout=60) as wait:
        assert wait().outcomes == {"test_it.py::test_it": "passed"}
    assert not Path((tmp_path / "used").read_text()).exists()


def test_library_from_its_sdist(tool, pythons, index, tmp_path, monkeypatch):
    files = {
        "pyproject.toml": '[build-system]\nrequires=[]\nbuild-backend="lib"\nbackend-path=["."]',
        "lib.py": """
import os
def prepare_metadata_for_build_wheel(folder, config_settings=None):
    os.mkdir(f"{folder}/lib-1.dist-info")
    with open(f"{folder}/lib-1.dist-info/METADATA", "w") as file:
        file.write("Metadata-Version: 2.1\\nName: lib\\nVersion: 1\\n")
    return "lib-1.dist-info"
""",
        "tests/test_lib.py": """
import lib
from torch.fx._symbolic_trace import flag
def test_compile(): assert flag == "shared"
def test_other(): pass
""",
    }
    sdist = tmp_path / "sdists" / "lib-1.tar.gz"
    sdist.parent.mkdir()
    with tarfile.open(sdist, "w:gz") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(f"lib-1/{name}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    monkeypatch.setenv("PIP_FIND_LINKS", sdist.parent.as_uri())
    options = ["test", "--only", "libraries", "--threads", "alone", *pythons]
    for digest, saying in [
        ("0" * 64, "DO NOT MATCH THE HASHES"),
        (sha256(sdist.read_bytes()), "test_lib.py::test_compile passes on stock only"),
    ]:
        library = Library("lib", "1", digest, "tests", "compile")
        monkeypatch.setattr(test_command, "LIBRARIES", [library])
        ran = tool.refuses(*options, saying=saying)
    assert "1 tests pass on stock" in ran.out


@pytest.fixture
def differential(root):
    """The real check's machinery, with two tests. Only `full` has a difference."""
    folder = root / "test/differential"
    folder.mkdir()
    for name in ("conftest.py", "sides.py", "known_differences.py"):
        shutil.copy(ROOT / "test/differential" / name, folder)
    (folder / "test_names.py").write_text("""
from sides import touched_modules
def test_same(tier): assert "torch.fx._symbolic_trace" in touched_modules()
def test_differs(tier, fail_with): fail_with(["a name is gone"] * (tier == "full"))
""")


def test_default_run(tool, root, differential, monkeypatch):
    monkeypatch.setattr(plan, "DIFFERENTIAL_RELEASES", ("2.10.0", "2.11.0"))
    (root / "test/tool").mkdir()
    (root / "test/tool/test_it.py").write_text("def test_it(): assert False")
    ran = tool.refuses("test", saying="torch 2.11.0: test/differential/test_names.py::test_differs")
    assert "a name is gone" in ran.err
    assert "the tool's tests failed" in ran.err
    assert ran.out.count("1 checks agree, 1 differ") == 2
    assert "torch-2.10.0: 4 passed" in ran.out
    assert "torch-2.11.0" not in ran.out


def test_each_tier_has_its_own_differences(tool, root, tiers, differential):
    (root / "test/cuda_differential").mkdir()
    (root / "test/cuda_differential/test_cuda.py").write_text("""
import os
def test_side(): assert "/minimal/" not in os.environ["THREADFIX_PATCHED"]
""")
    options = ["--only", "differential", "--torch", "2.10", *(f"--tier={t}" for t in TIERS)]
    ran = tool.refuses("test", *options, saying="torch 2.10.0 (minimal): test/cuda_differential")
    assert ran.out.splitlines() == [
        "Stock against patched 2.10.0 (minimal): 2 checks agree, 1 differ",
        "Stock against patched 2.10.0: 2 checks agree, 1 differ",
    ]


def test_tier_passes_its_own_tests(tool, root, tiers, tmp_path):
    added = """
class UnlistedTests(unittest.TestCase):
    def test_on_full_only(self):
        self.fail()

class PlainTests(unittest.TestCase):
    def test_without_a_fix(self):
        pass

    def test_later(self):
        self.fail()
"""
    (root / TESTS).write_text(SOURCE + added)
    listed = f'["{TESTS}::PlainTests"]\ntier = "minimal"\ntiers.test_later = "full"\n'
    (root / "test/regressions.toml").write_text(REGRESSIONS + listed)
    options = ["--only", "fork", "--tier", "minimal", "--report", tmp_path]
    assert tool.succeeds("test", *options).out.splitlines() == [
        "Regression tests that fail on stock 2.10.0 (minimal): 3",
        "torch-2.10.0 (minimal): 4 passed, 0 failed, 1 skipped",
    ]
    assert json.loads((tmp_path / "minimal-2.10.0.json").read_text())["tier"] == "minimal"


def test_all_resumes(tool, root, fork, tmp_path):
    edit_manifest(fork, lambda data: data["releases"].pop("2.11.0"))
    trouble = tmp_path / "trouble"
    trouble.touch()
    (root / "test/fx").mkdir()
    (root / "test/fx/test_machine.py").write_text(f"""
import os, torch.version
def test_it(): assert not (os.path.exists({str(trouble)!r}) and "2.10" in torch.version.__version__)
""")
    options = ["test", "--only", "fork", "--all", "--tier", "full"]

    def to_run(ran):
        return re.findall("Still to run: (.*)", ran.err)

    failed = tool.refuses(*options, saying="test_it failed on patched")
    assert to_run(failed) == ["2.9.0, 2.10.0", "2.10.0", "2.10.0"]
    trouble.unlink()
    assert to_run(tool.succeeds(*options)) == ["2.10.0", "nothing"]
    again = tool.succeeds(*options, "--report", "reports")
    assert to_run(again) == ["nothing"]
    assert "torch-2.9.0: 4 passed" in again.out
    assert sorted(path.name for path in Path("reports").iterdir()) == ["2.10.0.json", "2.9.0.json"]


def test_a_pass_holds_only_for_the_same_patches_and_tests(root, fork, empty_cache):
    def record(tier="full"):
        manifest = Manifest.load()
        return Record.of(root, manifest, Check(resolve(manifest, torch="2.10"), tier, "fork"))

    for file in (root / TESTS, next(fork.glob("dynamo/*.patch"))):
        record().keep({"problems": []})
        assert record().passed()
        assert not record("minimal").passed()
        file.write_text(file.read_text().replace("safe", "sound"))
        assert not record().passed()
    (root / "test/dynamo/__pycache__").mkdir()
    running = record()
    (root / "test/dynamo/__pycache__/test_threads.pyc").touch()
    running.keep({"problems": []})
    assert running.passed()
    for path in empty_cache.glob("test-passes-v1/*"):
        path.write_text("{")
    (root / "test/dynamo/new.py").touch()
    running.keep({"problems": []})
    assert not running.passed()


def test_a_pass_outlives_changes_to_what_other_releases_must_do(root, fork, empty_cache):
    def record(version):
        manifest = Manifest.load()
        return Record.of(root, manifest, Check(resolve(manifest, torch=version), "full", "fork"))

    for version in ("2.9", "2.10"):
        record(version).keep({"problems": []})
    edit_file(root / "test/regressions.toml", "signal 9", "signal 11")
    assert record("2.9").passed()
    assert not record("2.10").passed()


def test_python(tool, root, fork):
    tool.refuses("test", "--python", "3.99", saying="python3.99 is not on PATH")
    tool.refuses("test", "--python", "no/python", saying="not a Python environment")
    edit_manifest(fork, lambda data: data["releases"]["2.9.0"].update(pythons=["3.9"]))
    edit_manifest(fork, lambda data: data["releases"].pop("2.11.0"))
    options = ["test", "--only", "fork", "--tier", "full", "--python"]
    tool.refuses(*options, sys.executable, "--torch", "2.9", saying="a --python of version 3.9.")
    ran = tool.succeeds(*options, running_python(), "--all")
    assert "Leaving out torch 2.9.0" in ran.err
    assert "torch-2.10.0: 4 passed" in ran.out


def test_next_release_is_prepared_meanwhile():
    events, entered = [], {name: threading.Event() for name in "abc"}

    @contextmanager
    def context(name):
        entered[name].set()
        if name == "b":
            raise ValueError
        yield name
        events.append(f"left {name}")

    for name, ready in one_ahead({name: context(name) for name in "abc"}):
        if name == "a":
            assert entered["b"].wait(60)
            assert not entered["c"].is_set()
        events.append("failed" if ready.exception() else ready.result())
    assert events == ["a", "left a", "failed", "c", "left c"]


def test_bench_passes_options_and_status_through(tool, root):
    (root / "benchmarks").mkdir()
    (root / "benchmarks/compare.py").write_text("import sys; print(*sys.argv[1::2]); sys.exit(3)")
    ran = tool.run("bench", "--json", "--rounds", "2")
    assert (ran.status, ran.out) == (3, "--stock --patched --json 2\n")


def test_tiers_are_one_install_and_are_discarded(
    tool, tiers, index, wheel, empty_cache, monkeypatch
):
    monkeypatch.setattr(venvs, "REQUIREMENTS", ())
    monkeypatch.setattr(venvs, "WORKLOAD_REQUIREMENTS", ())
    index.publish(wheel)
    code = "from torch.fx._symbolic_trace import *; from torch._dynamo.eval_frame import *"
    manifest, python = Manifest.load(), venvs.Environment.find(sys.executable)
    request = venvs.request_for(manifest, "2.10.0", None, python)
    with venvs.prepared_tiers(manifest, request, python, TIERS, keep=False) as pairs:
        pythons = [pairs[0].stock, *(pair.patched for pair in pairs)]
        shown = [output(python, "-c", f"{code}; print(flag, guard)") for python in pythons]
        assert shown == ["shared racy", "thread racy", "thread safe"]
        assert len({path.stat().st_ino for path in empty_cache.rglob("libtorch.so")}) == 1
    assert [path for path in empty_cache.rglob("*") if path.is_file()] == []


def test_pair_starts_from_a_neighbour(tool, fork, index, tmp_path, empty_cache, monkeypatch):
    monkeypatch.setattr(venvs, "REQUIREMENTS", ())
    monkeypatch.setattr(venvs, "WORKLOAD_REQUIREMENTS", ())
    for version in ("2.9.0", "2.10.0"):
        index.publish(make_wheel(tmp_path, version))
    manifest = Manifest.load(fork)
    with venvs.prepared(manifest, "2.9.0") as first:
        venv = first.patched.parent.parent
        (library := next(venv.glob("lib/*/site-packages")) / "libcublas.so").touch()
        before = {path: path.read_bytes() for path in venv.rglob("*") if path.is_file()}
    with venvs.prepared(manifest, "2.10.0") as second:
        code = "import torch.version; print(torch.version.__version__)"
        assert output(second.patched, "-c", code).startswith("2.10.0")
        assert (second.patched.parent.parent / library.relative_to(venv)).samefile(library)
    assert {path: path.read_bytes() for path in before} == before
