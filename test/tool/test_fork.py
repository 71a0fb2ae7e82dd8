"""`checkout`, `export`, `check` and `list`."""

import codecs
import json
import signal
import subprocess
from pathlib import Path

import pytest

from miniature import (
    FRAME,
    PYPI_CUDA,
    STATE,
    TRACE,
    commit,
    commit_edit,
    edit_file,
    edit_manifest,
    git,
    make_fork,
    make_wheel,
    patched_repository,
    read_wheel,
    snapshot,
    start_tool,
    stock_files,
    stock_repository,
)
from threadfix.series.manifest import Manifest
from threadfix.system.files import write_files
from threadfix.wheels.request import running_python

GUARD = "dynamo/guard-the-wrapper.patch"
FLAG = "fx/make-the-flag-per-thread.patch"


@pytest.fixture
def published(index, tmp_path):
    for version in PYPI_CUDA:
        index.publish(make_wheel(tmp_path, version))


def built(tool, version, path):
    return read_wheel(tool.succeeds("build", "--torch", version).wheel).get(path)


def test_each_patch_module_and_list_stands_once(fork):
    assert sorted(snapshot(fork)) == [
        *(GUARD, "fixes.toml", "fx/add-thread-state.patch", FLAG, "hashes.lock"),
        *(f"modules/{STATE}", "releases.toml", "series/2.10", "series/2.9"),
    ]
    assert (fork / "modules" / STATE).read_text() == "local = True\n"
    assert (fork / "series/2.10").read_text().split() == ["fx/add-thread-state.patch", FLAG, GUARD]


def test_patch_holds_nothing_that_varies(fork):
    assert (fork / GUARD).read_text() == (
        "From: Ada <ada@example.com>\nSubject: Guard the wrapper\nContext: 2.11.0\n\n"
        "Fix: guard\n---\n"
        f"diff --git a/{FRAME} b/{FRAME}\n--- a/{FRAME}\n+++ b/{FRAME}\n"
        '@@ -1,6 +1,6 @@\n a = 1\n b = 2\n before = 2\n-guard = "racy"\n+guard = "safe"\n'
        " c = 3\n d = 4\n"
    )


def test_variant_has_only_its_lines_and_goes_when_they_agree(tool, fork, published):
    before = snapshot(fork)
    tool.succeeds("checkout", "2.10.0", "repo")
    edit_file(Path("repo", FRAME), "safe", "safer")
    git("repo", "commit", "--all", "--amend", "--no-edit")
    tool.succeeds("export", "repo")
    variant = (fork / "dynamo/guard-the-wrapper-2.10.patch").read_text()
    assert variant.startswith("Variant-Of: guard-the-wrapper.patch\nContext: 2.10.0\n---\n")
    assert b"safer" in built(tool, "2.10.0", FRAME) and b"safer" not in built(tool, "2.11.0", FRAME)
    tool.succeeds("checkout", "2.10.0", "again")
    assert git("again", "log", "-1", "--format=%an %B") == "Ada Guard the wrapper\n\nFix: guard"
    git("repo", "reset", "--hard", "HEAD@{1}")
    tool.succeeds("export", "repo")
    assert snapshot(fork) == before


def test_module_can_be_changed_one_release_at_a_time(tool, fork, published, tmp_path):
    for version in PYPI_CUDA:
        repository = stock_repository(tmp_path / version, version)
        commit(repository, "Add thread state\n\nFix: flag", {STATE: b"local = 2\n"})
        warned = "differs from modules/" in tool.succeeds("export", repository).err
        assert warned == (version != "2.11.0")
        tool.succeeds("check")
    assert sorted(name for name in snapshot(fork) if "/" in name) == [
        *("fx/add-thread-state.patch", f"modules/{STATE}", "series/2.9")
    ]
    assert (fork / "modules" / STATE).read_text() == "local = 2\n"


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 2, 0)])
def test_checkout_then_export_changes_nothing(tool, repositories, tmp_path, monkeypatch, order):
    fork = make_fork(tmp_path / "other", [list(repositories.values())[i] for i in order])
    monkeypatch.setenv("THREADFIX_PATCHES", str(fork))
    before = snapshot(fork)
    for version in PYPI_CUDA:
        tool.succeeds("checkout", version, version, "--wheel", make_wheel(tmp_path, version))
        log = ["log", "--format=%B", f"v{version}.."]
        assert git(version, *log) == git(repositories[version], *log)
        tool.succeeds("export", version)
        assert snapshot(fork) == before


def test_users_git_settings_do_not_reach_the_patches(tool, fork, wheel, tmp_path, monkeypatch):
    settings = "[diff]\nnoprefix=true\n[core]\nautocrlf=true\n[format]\nsignOff=true\n"
    (tmp_path / "gitconfig").write_text(settings)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    monkeypatch.setenv("GIT_DIR", str(tmp_path / "elsewhere"))
    before = snapshot(fork)
    tool.succeeds("checkout", "2.10.0", ".", "--wheel", wheel)
    tool.succeeds("export", ".")
    assert snapshot(fork) == before


@pytest.mark.parametrize(
    "change",
    [
        lambda text: b"thread".join(text.rsplit(b"shared", 1)),
        lambda text: text.replace(b"shared", b"thread", 1),
        lambda text: b"\n" + text + b"no line end",
        lambda text: b"",
        lambda text: b"--- a\n+++ b\n" + text.replace(b"b = 2\n", b"\x0c\xc3\xa9 \xff\n"),
    ],
    ids=["last of many", "first of many", "both ends", "emptied", "odd lines"],
)
def test_commit_comes_back_exactly(tool, tmp_path, change):
    stock = {TRACE: stock_files("2.9.0")[TRACE] * 9}
    repository = tmp_path / "repeats"
    repository.mkdir()
    git(repository, "init")
    commit(repository, "Stock", {**stock_files("2.11.0"), **stock})
    git(repository, "tag", "v2.11.0")
    (repository / FRAME).unlink()
    commit(repository, "Ändern\n\nFix: flag", {TRACE: change(stock[TRACE]), STATE: b""})
    tool.succeeds("export", repository)
    tool.succeeds(
        "checkout", "2.11", "back", "--wheel", make_wheel(tmp_path, "2.11.0", changes=stock)
    )
    show = ["diff", "--raw", "HEAD^", "HEAD"]
    assert git("back", *show) == git(repository, *show)
    assert git("back", "log", "-1", "--format=%s") == "Ändern"


def test_two_checkouts_of_one_release_are_refused(tool, repositories):
    tool.refuses("export", *[repositories["2.9.0"]] * 2, saying="are both torch 2.9.0")


@pytest.mark.parametrize(
    ("spoil", "saying"),
    [
        (lambda r: commit(r, "No trailer", {"torch/a.py": b"a\n"}), "needs one trailer"),
        (lambda r: commit(r, "Again\n\nFix: flag", {"torch/a.py": b"a\n"}), "not consecutive"),
        (lambda r: commit(r, "Empty\n\nFix: guard", {}), "is empty"),
        (lambda r: commit(r, "A\n\n---\n\nFix: guard", {"torch/a.py": b"a\n"}), "reads as a diff"),
        (
            lambda r: commit(r, "Guard the wrapper\n\nFix: guard", {"torch/a.py": b"a\n"}),
            "two subjects",
        ),
        (lambda r: (r / TRACE).write_text("draft"), "has uncommitted changes"),
        (lambda r: git(r, "tag", "-d", "v2.10.0"), "has a release's tag"),
        (lambda r: git(r, "reset", "--hard", "v2.10.0"), "has no commits"),
        (lambda r: (r / ".git").rename(r / "git"), "not the top of a git repository"),
    ],
)
def test_export_refuses_and_changes_nothing(tool, fork, tmp_path, spoil, saying):
    repository = patched_repository(tmp_path / "edited", "2.10.0")
    spoil(repository)
    before = snapshot(fork)
    tool.refuses("export", repository, saying=saying)
    assert snapshot(fork) == before


def test_checkout_keeps_out_of_a_folder_in_use(tool, wheel):
    Path("notes").write_text("mine")
    tool.refuses("checkout", "2.10.0", ".", "--wheel", wheel, saying="not an empty folder")
    assert snapshot(Path.cwd()) == {"notes": b"mine"}


def test_new_release_gets_the_nearest_series(tool, fork, index, tmp_path):
    for version in ("2.11.0", "2.12.0"):
        index.publish(make_wheel(tmp_path, version))
    patches = sorted(snapshot(fork))
    assert "Rebasing that of 2.11.0" in tool.succeeds("checkout", "2.12.0", "new").err
    tool.succeeds("export", "new")
    releases = Manifest.load(fork).releases
    assert releases["2.12.0"].series == releases["2.11.0"].series
    assert sorted(snapshot(fork)) == patches
    assert tool.succeeds("build", "--cuda", "13.0").wheel.name.startswith("torch-2.12.0+")


def test_rebase_stops_at_a_conflict_and_can_be_finished(tool, fork, tmp_path):
    changed = {FRAME: stock_files("2.12.0")[FRAME].replace(b"racy", b"worse")}
    wheels = ["--wheel", make_wheel(tmp_path, "2.12.0", changes=changed)]
    wheels += ["--wheel", make_wheel(tmp_path, "2.11.0")]
    tool.refuses("checkout", "2.12.0", "new", *wheels, saying=f"conflicts in {FRAME}")
    assert "<<<<<<<" in Path("new", FRAME).read_text()
    tool.refuses("export", "new", saying="in the middle of a rebase")
    git("new", "rebase", "--skip")
    commit_edit(Path("new"), "Guard the wrapper\n\nFix: guard", FRAME, b"worse", b"safe")
    tool.succeeds("export", "new")
    assert (fork / "dynamo/guard-the-wrapper-2.10.patch").is_file()
    assert tool.succeeds("check", *wheels).out == "2.12.0: ok, 3 patches\n2.11.0: ok, 3 patches\n"


def test_check_reports_every_problem(tool, fork, published):
    (fork / GUARD).rename(fork / "dynamo/stray.patch")
    (fork / "modules/torch/stray.py").touch()
    (fork / "modules" / STATE).write_text("local = 2\n")
    checked = tool.refuses("check", saying="stray.patch")
    assert checked.out == "2.9.0: FAILED\n2.10.0: FAILED\n2.11.0: FAILED\n"
    for problem in ("stray.py", f"{GUARD} is missing", f"records, starting with {STATE}"):
        assert problem in checked.err


def test_update_takes_in_edits_by_hand(tool, fork, published):
    (fork / "modules" / STATE).write_text("local = 2\n")
    edit_file(fork / FLAG, '"thread"', '"edited"')
    edit_file(fork / "series/2.10", f"{GUARD}\n", "")
    edit_file(fork / "series/2.9", f"{FLAG}\n", f"{FLAG}\n\n{GUARD}  # It needs this too.\n")
    tool.refuses("build", "--torch", "2.9.0", saying="check --update")
    tool.succeeds("check", "--update")
    assert built(tool, "2.11.0", STATE) == b"local = 2\n"
    assert b"edited" in built(tool, "2.10.0", TRACE) and b"racy" in built(tool, "2.10.0", FRAME)
    assert b"safe" in built(tool, "2.9.0", FRAME)
    assert "It needs this too" in (fork / "series/2.9").read_text()


def test_update_after_dropping_a_patch_beside_another(tool, fork, published, tmp_path):
    repository = patched_repository(tmp_path / "edited", "2.11.0")
    commit_edit(repository, "Next to it\n\nFix: guard", FRAME, b"c = 3\n", b"new = 1\nc = 3\n")
    tool.succeeds("export", repository)
    edit_file(fork / "series/2.11", f"{GUARD}\n", "")
    tool.succeeds("check", "--update")
    assert b'"racy"\nnew = 1\nc = 3\n' in built(tool, "2.11.0", FRAME)


def test_update_writes_nothing_if_a_patch_does_not_apply(tool, fork, published):
    edit_file(fork / GUARD, "racy", "absent")
    before = snapshot(fork)
    tool.refuses("check", "--update", saying=f"torch 2.10.0: the patch {GUARD} does not apply")
    assert snapshot(fork) == before


def test_format_1_folder_opens_and_is_converted_by_export(tool, tmp_path, published, monkeypatch):
    """The fixture is a folder that version 1.0.0 wrote. Never regenerate it."""
    expected = {version: built(tool, version, FRAME) for version in PYPI_CUDA}
    files = json.loads(Path(__file__).with_name("patches-format-1.json").read_bytes())
    old = tmp_path / "old"
    write_files(old, {name: text.encode() for name, text in files.items()})
    edit_file(old / "manifest.json", '"3.11"', json.dumps(running_python()))
    monkeypatch.setenv("THREADFIX_PATCHES", str(old))
    listing = tool.succeeds("list").out
    for converted in (False, True):
        assert (old / "manifest.json").exists() != converted
        assert {version: built(tool, version, FRAME) for version in PYPI_CUDA} == expected
        assert tool.succeeds("list").out == listing
        tool.succeeds("check")
        tool.succeeds("checkout", "2.10.0", f"repo-{converted}")
        tool.succeeds("export", f"repo-{converted}")


def test_windows_line_endings_change_nothing(tool, fork, wheel):
    expected = tool.succeeds("build", "--wheel", wheel).wheel.read_bytes()
    for name, content in snapshot(fork).items():
        (fork / name).write_bytes(codecs.BOM_UTF8 + content.replace(b"\n", b"\r\n"))
    before = snapshot(fork)
    assert tool.succeeds("build", "--wheel", wheel).wheel.read_bytes() == expected
    tool.succeeds("checkout", "2.10.0", "repo", "--wheel", wheel)
    tool.succeeds("export", "repo")
    assert snapshot(fork) == before


@pytest.mark.parametrize(
    ("name", "old", "new", "saying"),
    [
        ("releases.toml", "format = 2", "format = 3", "Update the tool"),
        ("releases.toml", "revision = 1", 'revision = "1"', "'revision' must be a whole number"),
        ("releases.toml", '"2.9.0"', "2.9.0", "in [releases.2]: a release's entry is named"),
        (
            "releases.toml",
            '= "13.0"',
            "= 13.0",
            """[releases."2.11.0"]: 'pypi_cuda' must be text""",
        ),
        ("releases.toml", '["11.8"]', '["cu118"]', "'index_cuda' must be like"),
        ("fixes.toml", '"Mends the guard"', "null", "in [guard]: Invalid value"),
        ("fixes.toml", 'summary = "Mends the guard"', "", "in [guard]: it lacks the key 'summary'"),
        ("fixes.toml", '">=2.9"', '"2.9"', "in [flag]: 'needed' must be like"),
        ("fixes.toml", "[guard]", '[guard]\ntier = "most"', "'tier' must be one of minimal"),
        ("fixes.toml", "needed", "neded", "in [flag]: 'neded' is not one of"),
        ("fixes.toml", '"dynamo"', '"../x"', "in [guard]: the subject '../x'"),
        ("fixes.toml", "[guard]", '[guard]\nincludes = ["old"]', "includes 'old', which has no"),
        ("fixes.toml", "[guard]", "[flag]", "twice"),
        ("series/2.10", GUARD, "../a.patch", "line 3: '../a.patch' is not like"),
        ("series/2.10", GUARD, FLAG, f"line 3: '{FLAG}' is there twice"),
        ("hashes.lock", "\nfile", "\n<<<<<<< HEAD\nfile", "line 5 of"),
        (GUARD, '+guard = "safe"\n', "", "Hunk is shorter"),
        (GUARD, " d = 4\n", " d = 4\n+more = 1\n", "longer than its @@ line says"),
        ("fx/add-thread-state.patch", "state.py", "absent.py", "absent.py is missing"),
    ],
)
def test_slip_is_named_with_its_file(tool, fork, wheel, name, old, new, saying):
    edit_file(fork / name, old, new)
    assert str(fork / name) in tool.refuses("build", "--wheel", wheel, saying=saying).err


def test_fix_that_another_includes_stays_listed(tool, fork, wheel, venv):
    def include(data):
        data["fixes"]["guard"]["includes"] = ["old", "later"]
        data["fixes"]["old"] = {"subject": "fx", "summary": "Old", "needed": ""}
        data["fixes"]["later"] = {"subject": "fx", "summary": "Later", "needed": ">=2.11"}

    edit_manifest(fork, include)
    tool.succeeds("install", venv.install(wheel).path)
    report = json.loads(tool.succeeds("status", venv.path, "--json").out)
    assert (report["fixes"], report["unavailable_fixes"]) == (["flag", "guard", "old"], [])


def test_list_shows_what_a_release_goes_without(tool):
    rows = {line.split()[0]: line.split() for line in tool.succeeds("list").out.split("\n") if line}
    assert rows["2.9.0"][-2:] == ["2", "guard"]
    assert rows["2.10.0"][-2:] == ["3", "-"]
    assert rows["guard"][1] == "2.10.0-2.11.0"


def test_output_to_a_reader_that_has_left(fork, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    with start_tool("list", before="input()", stdin=subprocess.PIPE) as process:
        process.stdout.close()
        process.stdin.write("\n")
        process.stdin.close()
        assert (process.stderr.read(), process.wait()) == ("", 128 + signal.SIGPIPE)
