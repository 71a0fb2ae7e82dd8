"""`build` from a wheel that is at hand."""

import errno
import hashlib
import json
import re
import shlex
import signal
import zipfile
from pathlib import Path

import pytest

from miniature import (
    FRAME,
    LIBRARY,
    STATE,
    TAG,
    TRACE,
    assert_record_lists,
    commit,
    commit_edit,
    edit_file,
    make_wheel,
    patched_repository,
    read_wheel,
    snapshot,
    start_tool,
    stock_files,
)

INFO = "torch-2.10.0+cu128.threadfix1.dist-info"


def test_only_the_patched_files_change(tool, wheel):
    files = read_wheel(tool.succeeds("build", "--wheel", wheel).wheel)
    stock = stock_files("2.10.0")
    assert {name: content for name, content in files.items() if name.startswith("torch/")} == {
        **stock,
        TRACE: stock[TRACE].replace(b"shared", b"thread"),
        FRAME: stock[FRAME].replace(b"racy", b"safe"),
        STATE: b"local = True\n",
    }
    assert_record_lists(files)


def test_label_is_in_the_name_the_folder_and_the_metadata(tool, wheel):
    built = tool.succeeds("build", "--wheel", wheel)
    assert built.wheel == Path.cwd() / "dist" / f"torch-2.10.0+cu128.threadfix1-3-{TAG}.whl"
    assert f"pip install '{built.wheel}'" in built.err
    files = read_wheel(built.wheel)
    assert {name.partition("/")[0] for name in files} == {"torch", INFO}
    assert files[f"{INFO}/METADATA"].endswith(b"Version: 2.10.0+cu128.threadfix1\n\nVersion: 0\n")


def test_provenance_names_the_base_and_holds_the_patches(tool, wheel, fork):
    files = read_wheel(tool.succeeds("build", "--wheel", wheel).wheel)
    record = json.loads(files[f"{INFO}/threadfix/provenance.json"])
    sha256 = hashlib.sha256(wheel.read_bytes()).hexdigest()
    assert record["base"] == {"wheel": wheel.name, "sha256": sha256}
    assert (record["format"], record["method"], len(record["patches"])) == (1, "wheel", 3)
    texts = [files[f"{INFO}/threadfix/patches/{name}"] for name in record["patches"]]
    assert [hashlib.sha256(text).hexdigest() for text in texts] == [*record["patches"].values()]
    assert b"+local = True\n" in texts[0] and b'+guard = "safe"\n' in texts[2]


def test_label_series_changes_with_the_patched_files_alone(tool, wheel, fork, venv, tmp_path):
    def build():
        return tool.succeeds("build", "--wheel", wheel, "--label-series").wheel

    first = build()
    assert re.fullmatch(rf"torch-2.10.0\+cu128.threadfix1.s[0-9a-f]{{8}}-3-{TAG}.whl", first.name)
    edit_file(fork / "dynamo/guard-the-wrapper.patch", "Fix:", "It raced.\n\nFix:")
    assert build() == first
    venv.install(first, "pip")
    repository = patched_repository(tmp_path / "newer", "2.10.0")
    commit_edit(repository, "Improve it\n\nFix: guard", TRACE, b"thread", b"better")
    tool.succeeds("export", repository)
    assert venv.install(build(), "pip").flag() == "better"
    tool.succeeds("revert", venv.path)
    assert venv.uv("freeze") == "torch==2.10.0"


def test_advice_replaces_an_earlier_patched_wheel(tool, wheel, venv, tmp_path):
    venv.install(tool.succeeds("build", "--wheel", wheel).wheel, "pip")
    repository = patched_repository(tmp_path / "newer", "2.10.0")
    commit_edit(repository, "Improve it\n\nFix: guard", TRACE, b"thread", b"better")
    tool.succeeds("export", repository)
    advice = tool.succeeds("build", "--wheel", wheel).err.splitlines()[-1]
    venv.pip(*shlex.split(advice)[1:])
    assert venv.flag() == "better"


def test_windows_wheel_keeps_its_line_ends(tool, wheel, tmp_path):
    def for_windows(files):
        return {n: text.replace(b"\n", b"\r\n") for n, text in files.items() if n.endswith(".py")}

    expected = for_windows(read_wheel(tool.succeeds("build", "--wheel", wheel).wheel))
    crlf = for_windows(stock_files("2.10.0"))
    windows = make_wheel(tmp_path, tag="cp312-cp312-win_amd64", changes=crlf)
    files = read_wheel(tool.succeeds("build", "--wheel", windows).wheel)
    assert {name: files[name] for name in expected} == expected
    assert files[f"{INFO}/threadfix/stock/{TRACE}.orig"] == crlf[TRACE]
    assert_record_lists(files)


def test_no_git_is_needed(tool, wheel, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert STATE in read_wheel(tool.succeeds("build", "--wheel", wheel).wheel)


@pytest.mark.parametrize(("build", "expected"), [("", "0threadfix1"), ("3", "3threadfix1")])
def test_keep_version_uses_a_build_tag(tool, tmp_path, build, expected):
    wheel = make_wheel(tmp_path, "2.11.0", cuda="12.8", local="cu128", build=build)
    built = tool.succeeds("build", "--wheel", wheel, "--keep-version").wheel
    assert built.name == f"torch-2.11.0+cu128-{expected}-{TAG}.whl"
    files = read_wheel(built)
    assert files["torch-2.11.0+cu128.dist-info/WHEEL"].endswith(f"\nBuild: {expected}\n\n".encode())
    assert_record_lists(files)


@pytest.mark.parametrize("installer", ["pip", "uv"])
@pytest.mark.parametrize("options", [[], ["--keep-version"]])
def test_installers_take_the_wheel(tool, wheel, venv, installer, options):
    venv.install(tool.succeeds("build", "--wheel", wheel, *options).wheel, installer)
    assert venv.flag() == "thread"


def test_same_inputs_give_the_same_bytes_whatever_the_clock_says(tool, wheel):
    first = tool.succeeds("build", "--wheel", wheel, "--out", "a").wheel
    later = "import time; now = time.time; time.time = lambda: now() + 10**6"
    start_tool("build", "--wheel", wheel, "--out", "b", before=later, umask=0o77).communicate()
    assert first.read_bytes() == Path("b", first.name).read_bytes()


def test_file_system_without_sendfile(tool, wheel, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.EINVAL, "Invalid argument")

    expected = tool.succeeds("build", "--wheel", wheel).wheel.read_bytes()
    monkeypatch.setattr("os.sendfile", unsupported)
    assert tool.succeeds("build", "--wheel", wheel).wheel.read_bytes() == expected


def test_no_bytes_of_replaced_members_remain(tool, wheel):
    built = tool.succeeds("build", "--wheel", wheel).wheel
    with zipfile.ZipFile(built) as archive:
        assert built.read_bytes().count(b"PK\x03\x04") == len(archive.namelist())


def truncated(tool, wheel):
    wheel.write_bytes(wheel.read_bytes()[:-2000])
    return wheel


def damaged_inside(tool, wheel):
    content = bytearray(wheel.read_bytes())
    content[content.index(TRACE.encode()) + len(TRACE) + 5] ^= 0xFF
    wheel.write_bytes(content)
    return wheel


def damaged_binary(tool, wheel):
    content = bytearray(wheel.read_bytes())
    content[content.index(LIBRARY.encode()) + 1000] ^= 0xFF
    wheel.write_bytes(content)
    return wheel


def bad_offset(tool, wheel):
    content = wheel.read_bytes()
    offset = int.from_bytes(content[-6:-2], "little") + 10**6
    wheel.write_bytes(content[:-6] + offset.to_bytes(4, "little") + content[-2:])
    return wheel


def with_metadata(name, content):
    def spoil(tool, wheel):
        files = {**read_wheel(wheel), f"torch-2.10.0.dist-info/{name}": content}
        with zipfile.ZipFile(wheel, "w") as archive:
            for path in files:
                archive.writestr(path, files[path])
        return wheel

    return spoil


@pytest.mark.parametrize(
    ("spoil", "saying"),
    [
        (damaged_binary, f"damaged (Bad CRC-32 for file '{LIBRARY}')"),
        (bad_offset, "damaged (an offset leads outside the file)"),
        (with_metadata("METADATA", b""), "METADATA does not say torch 2.10.0"),
        (with_metadata("METADATA", b"Name: torch\nVersion: 2.9.0\n"), "METADATA does not say"),
        (with_metadata("WHEEL", b""), "WHEEL has no Wheel-Version"),
        (with_metadata("RECORD", b""), "RECORD does not list"),
        (with_metadata("RECORD", b"torch/version.py,\xff,\n"), "RECORD is not in UTF-8"),
        (truncated, "truncated or damaged"),
        (damaged_inside, "truncated or damaged"),
        (lambda _, w: w.with_name("absent.whl"), "is not a file"),
        (lambda _, w: w.rename(w.with_name("download.zip")), "not the name of a wheel"),
        (lambda _, w: w.rename(w.with_name(f"numpy-2.10.0-{TAG}.whl")), "not a wheel of torch"),
        (lambda _, w: w.rename(w.with_name(f"torch-2.11.0-{TAG}.whl")), "does not hold torch"),
        (lambda _, w: make_wheel(w.parent, "2.5.0"), "2.5.0 is not a supported release"),
        (lambda _, w: make_wheel(w.parent, "2.10.0.dev1"), "is not a supported release"),
        (lambda _, w: make_wheel(w.parent, changes={TRACE: b"mine\n"}), f"2.10.0 in {TRACE}"),
        (lambda _, w: make_wheel(w.parent, changes={STATE: b"mine\n"}), f"2.10.0 in {STATE}"),
        (
            lambda t, w: t.succeeds("build", "--wheel", w, "--out", w.parent).wheel,
            "already patched",
        ),
    ],
)
def test_bad_wheel_is_refused(tool, wheel, spoil, saying):
    tool.refuses("build", "--wheel", spoil(tool, wheel), saying=saying)
    assert snapshot(Path.cwd()) == {}


@pytest.mark.parametrize("option", [("--cuda", "13.0"), ("--torch", "2.11"), ("--python", "3.9")])
def test_options_must_agree_with_the_wheel(tool, wheel, option):
    tool.refuses("build", "--wheel", wheel, *option, saying=f"is for {option[0]}")


@pytest.mark.parametrize(
    ("old", "new", "saying"),
    [
        (b'"shared"', b'"other"', "make-the-flag-per-thread.patch does not apply"),
        (b'"thread"', b'"other"', "do not give the files that the manifest records"),
    ],
)
def test_changed_patch_is_refused(tool, wheel, fork, old, new, saying):
    patch = fork / "fx" / "make-the-flag-per-thread.patch"
    patch.write_bytes(patch.read_bytes().replace(old, new))
    tool.refuses("build", "--wheel", wheel, saying=saying)
    assert snapshot(Path.cwd()) == {}


def test_native_patch_needs_a_compile(tool, wheel, tmp_path):
    repository = patched_repository(tmp_path / "native", "2.10.0")
    commit(repository, "Change C++\n\nFix: guard", {"torch/csrc/a.cpp": b"int a;\n"})
    tool.succeeds("export", repository)
    tool.refuses("build", "--wheel", wheel, saying="--from-source")


def test_full_disk_leaves_the_previous_wheel(tool, wheel):
    tool.succeeds("build", "--wheel", wheel)
    before = snapshot(Path.cwd())
    # Room for the copy but not for what is added to it, as when a disk fills up halfway.
    size = wheel.stat().st_size + 100
    limit = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({size}, {size}))"
    process = start_tool("build", "--wheel", wheel, before=limit)
    out, err = process.communicate()
    assert (process.returncode, out) == (1, "")
    assert "error: File too large" in err and "Traceback" not in err
    assert snapshot(Path.cwd()) == before


def signal_while_repacking(number):
    return (
        "import os, zipfile\n"
        f"zipfile.ZipFile.writestr = lambda *_: os.kill(os.getpid(), {int(number)})"
    )


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_interrupt_leaves_nothing(tool, wheel, number):
    # A shell starts background jobs with SIGINT ignored.
    catch = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    process = start_tool("build", "--wheel", wheel, before=catch + signal_while_repacking(number))
    _, err = process.communicate()
    assert process.returncode == 130
    assert "Interrupted" in err and "Traceback" not in err
    assert snapshot(Path.cwd()) == {}


def test_kill_leaves_no_wheel_and_the_next_build_tidies_up(tool, wheel):
    start_tool("build", "--wheel", wheel, before=signal_while_repacking(9)).communicate()
    assert [path.suffix for path in Path("dist").iterdir()] == [".partial"]
    built = tool.succeeds("build", "--wheel", wheel).wheel
    assert list(built.parent.iterdir()) == [built]
    assert read_wheel(built)[LIBRARY] == stock_files("2.10.0")[LIBRARY]


def test_out_must_be_a_folder(tool, wheel):
    tool.refuses("build", "--wheel", wheel, "--out", wheel, saying="is not a folder")
