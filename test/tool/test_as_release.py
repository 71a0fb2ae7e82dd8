"""`--as`, on builds whose version is not listed."""

import json
import shutil
from pathlib import Path

import pytest

from miniature import (
    FRAME,
    TAG,
    TRACE,
    assert_record_lists,
    make_wheel,
    read_wheel,
    snapshot,
    start_tool,
    stock_files,
)
from test_installed import export_newer_series, status
from test_run import FLAG
from threadfix.installed import verify
from threadfix.system.files import write_files

STOCK = stock_files("2.11.0")
# The miniature torch compiles nothing, so its one race is whether it has the patch.
RACES = """
import json, os
from torch.fx._symbolic_trace import flag
print(json.dumps({"flag": os.environ.get("FAULT") or ("shared" if flag == "shared" else None)}))
"""


@pytest.fixture(autouse=True)
def races(tmp_path, monkeypatch):
    (tmp_path / "races.py").write_text(RACES)
    monkeypatch.setattr(verify, "_PROBE", tmp_path / "races.py")
    return f"import threadfix.installed.verify as v; v._PROBE = {str(verify._PROBE)!r}"


@pytest.fixture
def vendor(tmp_path):
    def make(changes=None, version="2.11.0a0", **options):
        return make_wheel(tmp_path / "vendor", version, local="vendor", changes=changes, **options)

    return make


def run(venv, before, *options):
    arguments = ["run", "--venv", venv.path, *options, "--", "python", "-c", FLAG]
    return start_tool(*arguments, before=before).communicate()


@pytest.mark.parametrize("changes", [{}, {TRACE: b"# Tuned.\n" + STOCK[TRACE] + b"more = 1\n"}])
@pytest.mark.parametrize("version", ["2.11.0a0", "2.11.1"])
def test_install_and_revert(tool, venv, vendor, changes, version):
    before = snapshot(venv.install(vendor(changes, version)).site)
    for command in ("install", "status"):
        tool.refuses(command, venv.path, saying="add --as 2.11.0")
    tool.succeeds("install", venv.path, "--as", "2.11")
    report = status(tool, venv)
    assert (report["release"], report["patched_as"], venv.flag()) == (version, "2.11.0", "thread")
    tool.succeeds("status", venv.path, "--verify")
    assert "Already patched" in tool.succeeds("install", venv.path).out
    tool.succeeds("revert", venv.path)
    assert snapshot(venv.site) == before


def test_listed_release_that_a_distribution_changed(tool, venv, vendor):
    changed = {TRACE: STOCK[TRACE] + b"more = 1\n"}
    tool.refuses("build", "--wheel", vendor(changed, "2.11.0"), saying="add --as 2.11.0")
    write_files(venv.install(vendor(version="2.11.0"), "pip").site, changed)  # RECORD is now wrong.
    before = snapshot(venv.site)
    tool.refuses("install", venv.path, saying="add --as 2.11.0")
    tool.succeeds("install", venv.path, "--as", "2.11.0")
    assert status(tool, venv)["state"] == "patched"
    tool.succeeds("revert", venv.path)
    assert snapshot(venv.site) == before


def test_condas_own_changes_need_no_flag(tool, venv, vendor):
    packaged = STOCK[TRACE] + b"more = 1\n"
    (info,) = venv.install(vendor({TRACE: packaged}, "2.11.0"), "pip").site.glob("torch-*")
    tool.refuses("install", venv.path, saying="add --as 2.11.0")
    (info / "INSTALLER").write_text("conda")
    before = snapshot(venv.site)
    assert status(tool, venv)["state"] == "stock"
    assert status(tool, venv)["patched_as"] is None
    tool.succeeds("revert", venv.path)
    tool.succeeds("install", venv.path)
    assert (venv.flag(), status(tool, venv)["patched_as"]) == ("thread", "2.11.0")
    tool.succeeds("revert", venv.path)
    assert snapshot(venv.site) == before
    write_files(venv.site, {TRACE: packaged + b"mine = 1\n"})
    tool.refuses("install", venv.path, saying="changes that this tool did not make")


def test_torch_with_no_record(tool, venv, wheel):
    (info,) = venv.install(wheel).site.glob("torch-*")
    (info / "RECORD").unlink()
    shutil.move(info, venv.site / "torch-2.10.0-py3.egg-info")
    before = snapshot(venv.site)
    assert run(venv, "") == ("thread\n", "")
    tool.succeeds("install", venv.path)
    tool.succeeds("revert", venv.path)
    assert snapshot(venv.site) == before


def test_newer_series_keeps_the_assumed_release(tool, venv, vendor, tmp_path):
    files = stock_files("2.10.0")
    venv.install(vendor({TRACE: files[TRACE] + b"more = 1\n", FRAME: files[FRAME]}))
    tool.succeeds("install", venv.path, "--as", "2.10.0")
    export_newer_series(tool, tmp_path)
    assert status(tool, venv)["state"] == "outdated"
    tool.succeeds("install", venv.path)
    assert (venv.flag(), status(tool, venv)["patched_as"]) == ("better", "2.10.0")


@pytest.mark.parametrize(
    "text", [STOCK[TRACE].replace(b"a = 1", b"a = 9"), STOCK[TRACE] * 2], ids=["context", "twice"]
)
def test_hunk_must_match_in_exactly_one_place(tool, venv, vendor, races, text):
    wheel = vendor({TRACE: text})
    before = snapshot(venv.install(wheel).site)
    tool.refuses("install", venv.path, saying="No release's patches fit")
    tool.refuses("install", venv.path, "--as", "2.11.0", saying=TRACE)
    tool.refuses("build", "--wheel", wheel, "--as", "2.11.0", saying=TRACE)
    out, err = run(venv, races, "--as", "2.11.0")
    assert out == "" and TRACE in err
    assert (snapshot(venv.site), snapshot(Path.cwd())) == (before, {})


def test_races_must_pass(tool, venv, vendor, races, monkeypatch):
    monkeypatch.setenv("FAULT", "it still races")
    before = snapshot(venv.install(vendor()).site)
    tool.refuses("install", venv.path, "--as", "2.11.0", saying="it still races")
    tool.refuses("build", "--wheel", vendor(), "--as", "2.11.0", saying="it still races")
    for _ in range(2):
        out, err = run(venv, races, "--as", "2.11.0")
        assert out == "" and "it still races" in err
    assert (snapshot(venv.site), snapshot(Path.cwd())) == (before, {})


def test_run_tries_the_races_once(tool, venv, vendor, races):
    venv.install(vendor())
    assert "Running the races" in run(venv, races, "--as", "2.11.0")[1]
    assert run(venv, races, "--as=2.11.0") == ("thread\n", "")
    out, err = run(venv, races)
    assert out == "" and "add --as 2.11.0" in err


def test_build(tool, venv, vendor):
    wheel = vendor({TRACE: STOCK[TRACE] + b"more = 1\n"})
    tool.refuses("build", "--wheel", wheel, saying="add --as 2.11.0")
    built = tool.succeeds("build", "--wheel", wheel, "--as", "2.11.0").wheel
    assert built.name == f"torch-2.11.0a0+vendor.threadfix1-{TAG}.whl"
    files = read_wheel(built)
    assert_record_lists(files)
    record = json.loads(next(files[name] for name in files if name.endswith("provenance.json")))
    assert (record["release"], record["patched_as"]) == ("2.11.0a0", "2.11.0")
    assert status(tool, venv.install(built))["state"] == "patched"
    tool.succeeds("revert", venv.path)
    assert (venv.flag(), venv.uv("freeze")) == ("shared", "torch==2.11.0a0+vendor")


def test_misuse_is_refused(tool, venv, vendor):
    tool.refuses("build", "--cuda", "12.8", "--as", "2.11.0", saying="Add --wheel")
    tool.refuses("install", venv.path, "--cuda", "12.8", "--as", "2.11.0", saying="Leave out --as")
    tool.refuses("build", "--wheel", vendor(), "--as", "2.5.0", saying="2.5.0 is not a supported")
    foreign = vendor(tag=TAG.rpartition("-")[0] + "-win_amd64")
    tool.refuses("build", "--wheel", foreign, "--as", "2.11.0", saying="has to run the races here")


@pytest.mark.parametrize(
    ("tag", "newline"),
    [
        ("cp312-cp312-manylinux_2_28_aarch64", b"\n"),
        ("cp312-none-macosx_11_0_arm64", b"\n"),
        ("cp312-cp312-win_amd64", b"\r\n"),
    ],
)
def test_wheels_of_other_platforms_need_no_flag(tool, tmp_path, wheel, tag, newline):
    def sources(files):
        return {n: text.replace(b"\n", newline) for n, text in files.items() if n.endswith(".py")}

    other = make_wheel(tmp_path, tag=tag, changes=sources(stock_files("2.10.0")))
    files = read_wheel(tool.succeeds("build", "--wheel", other, "--python", "3.12").wheel)
    assert_record_lists(files)
    assert (
        sources(read_wheel(tool.succeeds("build", "--wheel", wheel).wheel)).items() <= files.items()
    )
