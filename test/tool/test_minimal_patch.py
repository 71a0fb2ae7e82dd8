"""patches/minimal-2.11.patch, and `upstream --tier minimal`."""

import codecs
import runpy
from pathlib import Path

import pytest

from miniature import (
    FRAME,
    ROOT,
    STATE,
    TRACE,
    Venv,
    edit_file,
    edit_manifest,
    git,
    make_wheel,
    snapshot,
    stock_repository,
)
from threadfix.fork.checkout import start_repository, verified_commits
from threadfix.series.manifest import Manifest
from threadfix.series.series import Series
from threadfix.system.files import read_files, write_files
from threadfix.system.git import Git
from threadfix.upstream.minimal import STORED_FILE, MinimalPlan
from threadfix.wheels.download import wheel_for_sources

TESTS = "test/fx/test_flag.py"
PLAN = f"""
title = "End the crash"
tests = "{TESTS}"
cost = "None."
behaviour = "No."
fails_without.test_flag = {{ cause = "shared", releases = "" }}
fails_without.test_of_old = {{ cause = "old", releases = "<2.10" }}
"""
SOURCE = (
    "from torch.fx._symbolic_trace import flag\ndef test_flag():\n    assert flag == 'thread'\n"
)
ONLY = "--torch", "2.11.0"


@pytest.fixture
def stored(tool, fork, index, tmp_path):
    edit_manifest(fork, lambda data: data["fixes"]["flag"].update(tier="minimal"))
    write_files(fork / "upstream", {"minimal.toml": PLAN.encode(), TESTS: SOURCE.encode()})
    index.publish(make_wheel(tmp_path, "2.11.0"))
    tool.succeeds("check", "--update", *ONLY)
    return fork / STORED_FILE


def applied(tmp_path, patch, version="2.11.0"):
    clone = stock_repository(tmp_path / "pytorch", version)
    git(clone, "am", patch.absolute())
    assert git(clone, "diff", "--name-only", f"v{version}").split() == [TESTS, STATE, TRACE]
    return clone


def test_git_am_applies_the_tier_and_its_test_as_one_commit(stored, tmp_path):
    clone = applied(tmp_path, stored)
    assert git(clone, "log", "--format=%B", "v2.11.0..") == "End the crash\n\nAdd thread state"
    assert 'flag = "thread"' in (clone / TRACE).read_text()
    assert (clone / TESTS).read_text() == SOURCE


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        (STORED_FILE, '"thread"', '"other"'),
        (f"upstream/{TESTS}", "def ", "# Why.\ndef "),
        ("upstream/minimal.toml", "End the crash", "Mend it"),
        ("fixes.toml", "[guard]\n", '[guard]\ntier = "minimal"\n'),
    ],
)
def test_check_fails_until_it_is_updated(tool, fork, stored, name, old, new):
    edit_file(fork / name, old, new)
    tool.refuses("check", *ONLY, saying=f"{STORED_FILE} is out of date")
    tool.succeeds("check", "--update", *ONLY)
    tool.succeeds("check", *ONLY)


def test_check_misses_it(tool, stored):
    stored.unlink()
    tool.refuses("check", *ONLY, saying=f"{STORED_FILE} is missing")


def test_check_takes_it_as_windows_saves_it(tool, stored):
    stored.write_bytes(codecs.BOM_UTF8 + stored.read_bytes().replace(b"\n", b"\r\n"))
    tool.succeeds("check", *ONLY)


def test_export_carries_a_change_into_it(tool, stored, index, tmp_path):
    for version in ("2.9.0", "2.10.0"):
        index.publish(make_wheel(tmp_path, version))
    tool.succeeds("checkout", "2.9.0", "repo")
    edit_file(Path("repo", TRACE), '"thread"', '"per thread"')
    git("repo", "commit", "--all", "--amend", "--no-edit")
    tool.succeeds("export", "repo", "--all")
    assert '"per thread"' in (applied(tmp_path, stored) / TRACE).read_text()


def test_export_with_a_bad_plan_writes_nothing(tool, fork, stored):
    tool.succeeds("checkout", "2.11.0", "repo")
    git("repo", "commit", "--amend", "-m", "Reworded\n\nFix: guard")
    (fork / "upstream" / TESTS).unlink()
    before = snapshot(fork)
    tool.refuses("export", "repo", saying="there is no file")
    assert snapshot(fork) == before


def test_folder_from_before_there_was_one_goes_without(tool, fork, stored):
    stored.unlink()
    (fork / "upstream/minimal.toml").unlink()
    tool.succeeds("check", *ONLY)
    tool.succeeds("check", "--update", *ONLY)
    assert not stored.exists()
    tool.refuses("upstream", "--tier", "minimal", "--out", "pr", saying="minimal.toml is missing")


@pytest.mark.parametrize("version", ["2.9.0", "2.11.0"])
def test_pull_request_for_a_release(tool, stored, tmp_path, version):
    options = "--torch", f"{version}+cu128", "--wheel", make_wheel(tmp_path, version)
    tool.succeeds("upstream", "--tier", "minimal", *options, "--out", "pr")
    (patch,) = Path("pr").glob("*.patch")
    applied(tmp_path, patch, version)
    text = Path("pr/pull-request.md").read_text()
    assert "machine-written" in text and "`test_flag`" in text
    assert ("`test_of_old`" in text) == (version == "2.9.0")
    assert f"`release/{version[:-2]}`" in Path("pr/SUBMITTING.md").read_text()


def test_pull_request_goes_on_a_branch(tool, stored, tmp_path):
    clone = stock_repository(tmp_path / "pytorch", "2.11.0")
    git(clone, "config", "user.name", "Grace")
    git(clone, "config", "user.email", "grace@example.com")
    tool.succeeds("upstream", "--tier", "minimal", "--repo", clone)
    assert git(clone, "log", "--format=%an: %s", "v2.11.0..") == "Grace: End the crash"
    assert "racy" in (clone / FRAME).read_text()


def test_release_that_needs_none_is_told_which_do(tool, fork):
    edit_manifest(fork, lambda data: data["fixes"]["guard"].update(tier="minimal"))
    arguments = "upstream", "--tier", "minimal", "--out", "pr"
    outcome = tool.refuses(*arguments, "--torch", "2.9", saying="2.9.0 needs nothing from the tier")
    assert "needs it: 2.10.0, 2.11.0." in outcome.err
    tool.refuses(*arguments, "--stack", saying="one pull request, not a stack")
    assert not Path("pr").exists()


@pytest.mark.parametrize(("cause", "problems"), [("shared", 0), ("another", 1)])
def test_proof(tool, fork, stored, tmp_path, cause, problems):
    edit_file(fork / "upstream/minimal.toml", "shared", cause)
    venv = Venv(tmp_path / "v", with_our_packages=True).install(make_wheel(tmp_path, "2.11.0"))
    script = runpy.run_path(ROOT / "ci/prove_upstream.py")
    bench = script["Bench"](Git(stock_repository(tmp_path / "t", "2.11.0")), venv.python, tmp_path)
    manifest = Manifest.load()
    series, plan = Series.load(manifest, manifest.release("2.11.0")), MinimalPlan.load(manifest)
    commit = plan.commit(verified_commits(series, wheel_for_sources(manifest, "2.11.0", [])))
    request = plan.pull_request(commit, "2.11.0")
    assert len(list(script["prove_minimal"](bench, [stored], request))) == problems


class TestOurOwnPatch:
    @pytest.fixture
    def empty_cache(self):
        """The user's cache stays in use, so that the official wheel is downloaded only once."""

    def test_it_is_short(self):
        rows = git(ROOT, "apply", "--numstat", ROOT / "patches" / STORED_FILE).splitlines()
        assert 0 < sum(int(row.split()[0]) for row in rows) <= 500

    def test_git_am_applies_it_to_the_official_files(self, tmp_path):
        manifest = Manifest.load(ROOT / "patches")
        series = Series.load(manifest, manifest.release("2.11.0"), "minimal")
        wheel = wheel_for_sources(manifest, "2.11.0", [])
        stock = wheel.read(series.paths)
        start_repository(tmp_path, "2.11.0", stock)
        git(tmp_path, "am", ROOT / "patches" / STORED_FILE)
        assert read_files(tmp_path, series.paths) == series.apply_verified(stock, "the wheel").after
