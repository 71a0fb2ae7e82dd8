"""`checkout`, `export`, `check` and `list`."""

import codecs
from pathlib import Path

import pytest

from miniature import (
    FRAME,
    PYPI_CUDA,
    TRACE,
    commit,
    commit_edit,
    edit_manifest,
    git,
    make_fork,
    make_wheel,
    patched_repository,
    snapshot,
    stock_files,
)
from threadfix.manifest import Manifest


def test_releases_share_a_file_unless_its_lines_differ(fork):
    assert sorted(snapshot(fork)) == [
        "flag/add-thread-state.patch",
        "flag/fx-make-the-flag-per-thread.patch",
        "guard/guard-the-wrapper-2.10.0.patch",
        "guard/guard-the-wrapper-2.11.0.patch",
        "manifest.json",
    ]


def test_patch_holds_nothing_that_varies(fork):
    assert (fork / "guard/guard-the-wrapper-2.10.0.patch").read_text() == (
        f"From {'0' * 40} Mon Sep 17 00:00:00 2001\n"
        "From: Ada <ada@example.com>\n"
        "Subject: [PATCH] Guard the wrapper\n\nFix: guard\n---\n"
        f"diff --git a/{FRAME} b/{FRAME}\n--- a/{FRAME}\n+++ b/{FRAME}\n"
        '@@ -3,3 +3,3 @@ b = 2\n before = 1\n-guard = "racy"\n+guard = "safe"\n c = 3\n'
    )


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


def test_export_drops_a_file_that_no_series_uses_and_its_twins_suffix(tool, fork, tmp_path):
    repository = patched_repository(tmp_path / "edited", "2.11.0")
    git(repository, "reset", "--hard", "HEAD^")
    tool.succeeds("export", repository)
    assert [path.name for path in (fork / "guard").iterdir()] == ["guard-the-wrapper.patch"]
    manifest = Manifest.load(fork)
    assert manifest.releases["2.10.0"].series[-1] == "guard/guard-the-wrapper.patch"
    assert FRAME not in manifest.releases["2.11.0"].files
    assert manifest.fixes["guard"].summary == "Mends the guard"


def test_export_does_not_reuse_a_patch_that_lands_elsewhere(tool, fork, tmp_path):
    twice = stock_files("2.9.0")[TRACE] * 2
    repository = tmp_path / "twice"
    repository.mkdir()
    git(repository, "init")
    commit(repository, "Stock", {TRACE: twice})
    git(repository, "tag", "v2.11.0")
    message = "[fx] Make the flag per thread\n\nThreads saw each other's flag.\n\nFix: flag"
    commit(repository, message, {TRACE: b"thread".join(twice.rsplit(b"shared", 1))})
    tool.succeeds("export", repository)
    series = Manifest.load(fork).releases["2.11.0"].series
    assert series == ("flag/fx-make-the-flag-per-thread-2.11.0.patch",)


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
    assert (fork / "guard/guard-the-wrapper-2.12.0.patch").is_file()
    assert tool.succeeds("check", *wheels).out == "2.12.0: ok, 3 patches\n2.11.0: ok, 3 patches\n"


def test_check_reports_every_problem(tool, fork, index, tmp_path):
    for version in PYPI_CUDA:
        index.publish(make_wheel(tmp_path, version))
    (fork / "guard/guard-the-wrapper-2.10.0.patch").rename(fork / "guard/stray.patch")
    edit_manifest(fork, lambda data: data["releases"]["2.9.0"]["files"][TRACE].update(after="0"))
    checked = tool.refuses("check", saying="no series uses")
    assert checked.out == "2.9.0: FAILED\n2.10.0: FAILED\n2.11.0: ok, 3 patches\n"
    assert "is missing" in checked.err and "that the manifest records" in checked.err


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
    ("change", "saying"),
    [
        (lambda data: data.update(format=2), "Update the tool"),
        (lambda data: data.pop("fixes"), "lacks the key 'fixes'"),
        (lambda data: data["fixes"]["flag"].update(needed="old"), "not a valid manifest"),
        (lambda data: data["releases"]["2.9.0"].update(series=["../a"]), "FIX/NAME.patch"),
        (lambda data: data["releases"]["2.10.0"].update(series=[]), "has no patches"),
    ],
)
def test_bad_manifest_is_refused(tool, fork, wheel, change, saying):
    edit_manifest(fork, change)
    tool.refuses("build", "--wheel", wheel, saying=saying)


def test_list_shows_what_a_release_goes_without(tool):
    rows = {line.split()[0]: line.split() for line in tool.succeeds("list").out.split("\n") if line}
    assert rows["2.9.0"][-2:] == ["2", "guard"]
    assert rows["2.10.0"][-2:] == ["3", "-"]
    assert rows["guard"][1] == "2.10.0-2.11.0"
