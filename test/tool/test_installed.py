"""`install`, `status` and `revert` on real venvs that hold the miniature torch."""

import errno
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from miniature import (
    FRAME,
    ROOT,
    STATE,
    TRACE,
    Venv,
    assert_record_lists,
    commit_edit,
    edit_manifest,
    git,
    make_wheel,
    output,
    patched_repository,
    snapshot,
    start_tool,
)
from threadfix.installed import in_place
from threadfix.installed.distribution import Distribution
from threadfix.installed.environment import Environment
from threadfix.installed.state import inspect
from threadfix.series.manifest import Manifest
from threadfix.series.series import Series
from threadfix.system.files import write_files

GUARD = """
from importlib.metadata import distribution
print(bool(distribution("torch").read_text("threadfix/provenance.json")))
"""


def status(tool, venv):
    outcome = tool.run("status", venv.path, "--json")
    report = json.loads(outcome.out)
    assert (outcome.status == 0) == (report["state"] == "patched")
    return report


def export_newer_series(tool, tmp_path):
    """Drops the fix `guard` and changes `flag`. The revision number stays as it is."""
    repository = patched_repository(tmp_path / "newer", "2.10.0")
    git(repository, "reset", "--hard", "HEAD^")
    commit_edit(repository, "Improve it\n\nFix: flag", TRACE, b"thread", b"better")
    tool.succeeds("export", repository)


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_install_and_revert(tool, venv, wheel, index, installer):
    venv.install(wheel, installer)
    assert (venv.flag(), output(venv.python, "-c", GUARD)) == ("shared", "False")
    before = snapshot(venv.site)
    assert status(tool, venv)["state"] == "stock"
    assert status(tool, venv)["available_fixes"] == ["flag", "guard"]

    tool.succeeds("install", venv.path)
    assert (venv.flag(), output(venv.python, "-c", GUARD)) == ("thread", "True")
    assert status(tool, venv)["fixes"] == ["flag", "guard"]
    patched = snapshot(venv.site)
    assert_record_lists({name: text for name, text in patched.items() if name.startswith("torch")})
    assert "Already patched" in tool.succeeds("install", venv.path).out
    assert snapshot(venv.site) == patched

    tool.succeeds("revert", venv.path)
    assert (snapshot(venv.site), venv.flag()) == (before, "shared")
    assert not (venv.site / STATE).parent.exists()
    assert "Already stock" in tool.succeeds("revert", venv.path).out
    assert index.requests == []


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_installers_can_still_check_and_remove_it(tool, venv, wheel, installer):
    tool.succeeds("install", venv.install(wheel, installer).path)
    run = getattr(venv, installer)
    run("check")
    run("uninstall", "torch", *(["--yes"] if installer == "pip" else []))
    assert list(venv.site.glob("torch*")) == []


def test_venv_that_shares_uvs_cache_is_untouched(tool, venv, wheel, tmp_path):
    other = Venv(tmp_path / "other").install(wheel)
    assert (venv.install(wheel).site / TRACE).samefile(other.site / TRACE)
    before = snapshot(other.site), (other.site / TRACE).stat().st_mtime_ns
    for command in ("install", "revert"):
        tool.succeeds(command, venv.path)
        assert (snapshot(other.site), (other.site / TRACE).stat().st_mtime_ns) == before


def test_bytecode_that_is_never_checked_does_not_run(tool, venv, wheel):
    venv.install(wheel)
    for command, flag in (("install", "thread"), ("revert", "shared")):
        unchecked = ["-f", "--invalidation-mode=unchecked-hash", venv.site / TRACE]
        output(venv.python, "-m", "compileall", *unchecked)
        tool.succeeds(command, venv.path)
        assert venv.flag() == flag


def test_new_files_are_as_readable_as_the_old(tool, venv, wheel):
    venv.install(wheel)
    for path in (venv.site / "torch-2.10.0.dist-info", venv.site / TRACE):
        path.chmod(0o755)
    previous = os.umask(0o77)
    try:
        tool.succeeds("install", venv.path)
    finally:
        os.umask(previous)
    assert [(venv.site / p).stat().st_mode & 0o777 for p in (TRACE, STATE)] == [0o755, 0o644]


@pytest.mark.parametrize("installer", ["pip", "uv"])
@pytest.mark.parametrize("options", [[], ["--keep-version"]])
def test_revert_of_a_patched_wheel(tool, venv, wheel, fork, tmp_path, installer, options):
    venv.install(tool.succeeds("build", "--wheel", wheel, *options).wheel, installer)
    assert status(tool, venv)["method"] == "wheel"
    edit_manifest(fork, lambda data: data["releases"].pop("2.10.0"))  # It needs no patches/.
    tool.succeeds("revert", venv.path)
    restored = snapshot(venv.site)
    assert_record_lists(restored)
    stock = snapshot(Venv(tmp_path / "stock").install(wheel, installer).site)
    about_the_install = ("RECORD", "direct_url.json", "uv_cache.json")
    stock = {name: text for name, text in stock.items() if not name.endswith(about_the_install)}
    assert {name: text for name, text in restored.items() if "RECORD" not in name} == stock
    assert venv.uv("freeze") == "torch==2.10.0"


@pytest.mark.parametrize("from_wheel", [False, True])
def test_newer_series_replaces_an_older_one(tool, venv, wheel, tmp_path, from_wheel):
    venv.install(tool.succeeds("build", "--wheel", wheel).wheel if from_wheel else wheel)
    tool.succeeds("install", venv.path)
    export_newer_series(tool, tmp_path)
    assert status(tool, venv)["state"] == "outdated"
    tool.succeeds("install", venv.path)
    assert (status(tool, venv)["fixes"], venv.flag()) == (["flag"], "better")
    assert b"racy" in (venv.site / FRAME).read_bytes()
    assert_record_lists(snapshot(venv.site))


def test_older_tool_leaves_a_newer_series(tool, venv, wheel, fork, tmp_path):
    edit_manifest(fork, lambda data: data.update(revision=2))
    tool.succeeds("install", venv.install(wheel).path)
    export_newer_series(tool, tmp_path)
    edit_manifest(fork, lambda data: data.update(revision=1))
    assert "Already patched" in tool.succeeds("install", venv.path).out
    assert venv.flag() == "thread"


def test_format_1_can_be_reverted(tool, venv):
    """The fixture is a wheel that version 1.0.0 made. Never regenerate it."""
    files = json.loads(Path(__file__).with_name("patched-format-1.json").read_bytes())
    write_files(venv.site, {name: text.encode() for name, text in files.items()})
    assert (venv.flag(), status(tool, venv)["tier"]) == ("thread", "full")
    tool.succeeds("revert", venv.path)
    assert (venv.flag(), venv.uv("freeze")) == ("shared", "torch==2.10.0")


def killed_at(step, action):
    """Run `action` in a child that is killed before its `step`th change to the disk."""
    if (pid := os.fork()) == 0:
        steps = itertools.count()

        def watch(event, arguments):
            changes = event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.utime")
            # Relative names are those of rmtree. The rest are git's scratch files.
            inside = changes and (
                "site-packages" in str(arguments[0]) or "/" not in str(arguments[0])
            )
            if inside and next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)

        try:
            sys.addaudithook(watch)
            action()
            os._exit(0)
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return code != 0


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize(
    ("start", "interrupted"),
    [("stock", "install"), ("in place", "revert"), ("wheel", "revert"), ("old wheel", "install")],
)
def test_kill_at_any_moment(tool, venv, wheel, fork, tmp_path, start, interrupted):
    venv.install(tool.succeeds("build", "--wheel", wheel).wheel if "wheel" in start else wheel)
    if start == "in place":
        tool.succeeds("install", venv.path)
    if start == "old wheel":
        export_newer_series(tool, tmp_path)
    environment, manifest = Environment.find(venv.path), Manifest.load(fork)
    series = Series.load(manifest, manifest.release("2.10.0"))

    def do(command):
        getattr(in_place, command)(environment, manifest)
        return snapshot(venv.site)

    def copy(source, target):
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(source, target)

    copy(venv.site, tmp_path / "start")
    whole = {"revert": do("revert"), "install": do("install")}
    for step in itertools.count():
        copy(tmp_path / "start", venv.site)
        if not killed_at(step, lambda: do(interrupted)):
            break
        if inspect(Distribution.find(venv.site), series).state == "patched":
            assert b"thread" in (venv.site / TRACE).read_bytes() and (venv.site / STATE).exists()
        copy(venv.site, tmp_path / "killed")
        assert do("revert") == whole["revert"], step
        copy(tmp_path / "killed", venv.site)
        do("install")
        assert inspect(Distribution.find(venv.site), series).state == "patched", step
        assert_record_lists(snapshot(venv.site))
    assert step > 20


@pytest.mark.parametrize("patched_first", [False, True])
def test_hand_edit_is_never_overwritten(tool, venv, wheel, patched_first):
    venv.install(wheel, "pip")
    if patched_first:
        tool.succeeds("install", venv.path)
    with (venv.site / TRACE).open("a") as file:
        file.write("my_own_fix = True\n")
    before = snapshot(venv.site)
    report = status(tool, venv)
    assert (report["state"], report["edited_files"]) == ("modified", [TRACE])
    for command in ("install", "revert"):
        tool.refuses(command, venv.path, saying=f"did not make, in {TRACE}")
    assert snapshot(venv.site) == before


@pytest.mark.parametrize(
    ("name", "content", "saying"),
    [
        (f"stock/{TRACE}.orig", "other", "is lost or damaged"),
        ("provenance.json", "{", "is damaged"),
        ("provenance.json", '{"format": 2, "tool_version": "9"}', "Update the tool"),
    ],
)
def test_revert_refuses_a_record_that_it_cannot_trust(tool, venv, wheel, name, content, saying):
    tool.succeeds("install", venv.install(wheel).path)
    (venv.site / "torch-2.10.0.dist-info/threadfix" / name).write_text(content)
    before = snapshot(venv.site)
    tool.refuses("revert", venv.path, saying=saying)
    assert snapshot(venv.site) == before


def test_record_in_another_encoding_is_kept(tool, venv, wheel):
    record = venv.install(wheel, "pip").site / "torch-2.10.0.dist-info/RECORD"
    record.write_bytes(before := record.read_bytes() + b"torch/caf\xe9.txt,,\n")
    tool.succeeds("install", venv.path)
    assert b"torch/caf\xe9.txt" in record.read_bytes()
    tool.succeeds("revert", venv.path)
    assert record.read_bytes() == before


def test_bug_report_needs_no_working_torch(tool, venv, wheel):
    def report():
        lines = tool.succeeds("status", venv.path, "--bug-report").out.splitlines()
        return {name: text.strip() for name, _, text in (line.partition(":") for line in lines)}

    assert "has no torch" in report()["state"]
    tool.succeeds("install", venv.install(wheel).path)
    rows = report()
    assert (rows["CUDA"], rows["tier"], rows["state"]) == ("12.8", "full", "patched")
    assert rows["torch"].startswith("2.10.0+cu128") and rows["Python"].endswith("(venv)")
    assert rows["series"].split()[0] == rows["applied"].split()[0]


def test_read_only_venv(tool, venv, wheel):
    before = snapshot(venv.install(wheel).site)
    (venv.site / FRAME).parent.chmod(0o555)
    tool.refuses("install", venv.path, saying="is read-only")
    assert snapshot(venv.site) == before


@pytest.mark.parametrize("command", ["install", "status", "revert"])
def test_what_is_not_a_supported_torch_is_refused(tool, venv, tmp_path, command):
    tool.refuses(command, saying="none is active")
    tool.refuses(command, tmp_path, saying="is not a Python environment")
    tool.refuses(command, venv.path, saying="has no torch")
    venv.install(make_wheel(tmp_path, "2.5.0"))
    tool.refuses(command, venv.path, saying="2.5.0 is not a supported release")


def test_someone_elses_torch_is_reported_but_not_changed(tool, venv, wheel, tmp_path):
    borrower = Venv(tmp_path / "borrower")
    (borrower.site / "base.pth").write_text(str(venv.install(wheel).site))
    assert status(tool, borrower)["location"] == str(venv.site.resolve())
    tool.refuses("install", borrower.path, saying="which is not its own")


@pytest.mark.parametrize("variable", ["VIRTUAL_ENV", "CONDA_PREFIX"])
def test_active_environment_and_path_of_a_python(tool, venv, wheel, monkeypatch, variable):
    monkeypatch.setenv(variable, str(venv.install(wheel).path))
    tool.succeeds("install")
    assert tool.succeeds("status", venv.python).out.startswith("patched: torch 2.10.0 (CUDA 12.8)")


def test_status_names_the_faults_that_stay(tool, venv, tmp_path):
    tool.succeeds("install", venv.install(make_wheel(tmp_path, "2.9.0", cuda="cpu")).path)
    report = status(tool, venv)
    assert (report["variant"], report["unavailable_fixes"]) == ("cpu", ["guard"])


def test_verify_fails_if_the_races_cannot_run(tool, venv, wheel):
    tool.succeeds("install", venv.install(wheel).path)
    verified = tool.run("status", venv.path, "--verify")
    assert verified.status == 1
    assert "Race compiled_call_during_trace: FAILED, AttributeError" in verified.out


def test_venv_with_no_torch_gets_a_patched_wheel(tool, venv, wheel, index):
    index.publish(wheel)
    tool.succeeds("install", venv.path, "--cuda", "12.8")
    assert (venv.flag(), venv.uv("freeze")) == ("thread", "torch==2.10.0+cu128.threadfix1")
    tool.refuses("install", venv.path, "--cuda", "13.0", saying="is for --cuda 12.8, not 13.0")


@pytest.mark.parametrize(
    ("command", "shown"),
    [(["status"], "patched: "), (["diff"], ""), (["run", "--venv"], "thread")],
)
def test_reader_waits_for_a_running_install(tool, venv, wheel, command, shown):
    pause = """
from threadfix.installed import in_place
put = in_place._put
def put_and_pause(*arguments):
    put(*arguments)
    in_place._put = put
    print("half done", flush=True)
    input()
in_place._put = put_and_pause
"""
    install = start_tool("install", venv.install(wheel).path, before=pause, stdin=subprocess.PIPE)
    assert install.stdout.readline() == "half done\n"
    code = "from torch.fx._symbolic_trace import flag; print(flag)"
    reader = start_tool(*command, venv.path, *["--", "python", "-c", code] * ("run" in command))
    waiting = reader.stderr.readline()
    install.communicate("\n")
    assert waiting.startswith("Waiting for another run")
    assert reader.communicate()[0].startswith(shown) and reader.returncode == 0


@pytest.mark.parametrize("command", ["install", "revert"])
def test_full_disk_names_no_option_of_another_command(tool, venv, wheel, monkeypatch, command):
    def no_room(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    venv.install(wheel)
    if command == "revert":
        tool.succeeds("install", venv.path)
    with monkeypatch.context() as full:
        full.setattr(Path, "write_bytes", no_room)
        assert "--out" not in tool.refuses(command, venv.path, saying="Free some space").err
    tool.succeeds(command, venv.path)
    assert venv.flag() == ("thread" if command == "install" else "shared")


def test_status_with_the_real_series_fits_on_a_screen(tool, venv, wheel, monkeypatch):
    tool.succeeds("install", venv.install(wheel).path)
    monkeypatch.setenv("THREADFIX_PATCHES", str(ROOT / "patches"))
    assert len(status(tool, venv)["edited_files"]) > 24
    lines = tool.run("status", venv.path).out.splitlines()
    assert len(lines) < 24 and lines[-1].endswith("more, which --json lists")
