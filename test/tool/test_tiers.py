"""`--tier`, `run --up-to`, `diff`, and what `patch -p1` makes of the stored patches."""

import json
import shutil
import subprocess

import pytest

from miniature import (
    FRAME,
    PYPI_CUDA,
    STATE,
    TAG,
    TRACE,
    Venv,
    commit,
    commit_edit,
    edit_file,
    edit_manifest,
    git,
    make_fork,
    make_wheel,
    output,
    patched_repository,
    snapshot,
    start_tool,
    stock_files,
    stock_repository,
)
from test_installed import status
from threadfix.source import command as source
from threadfix.system.files import write_files

TIERS = {"flag": "minimal", "guard": "full", "turns": "full", "more": "full"}
# The documented check, and what the three fixes that can be seen have made of torch.
SHOW = """
import json
from importlib.metadata import distribution
from torch._dynamo.eval_frame import guard
from torch.fx._symbolic_trace import flag

record = distribution("torch").read_text("threadfix/provenance.json")
print(json.loads(record).get("tier", "full") if record else None, flag, guard)
"""
SHOWN = {"minimal": "minimal thread racy", "full": "full turn safe"}


@pytest.fixture(scope="module")
def pristine_fork(tmp_path_factory):
    """`full` rewrites lines and a module of `minimal`, from which 2.11.0 needs nothing."""
    folder = tmp_path_factory.mktemp("tiers")
    older = patched_repository(folder / "older", "2.10.0")
    commit_edit(older, "Take turns\n\nFix: turns", TRACE, b'"thread"', b'"turn"')
    commit_edit(older, "Count turns\n\nFix: turns", STATE, b"True\n", b"True\nturns = 0\n")
    commit(
        older, "Add more\n\nFix: more", {"torch/more/__init__.py": b"", "torch/ops.py": b"a = 1"}
    )
    newer = stock_repository(folder / "newer", "2.11.0")
    commit_edit(newer, "Guard the wrapper\n\nFix: guard", FRAME, b'"racy"', b'"safe"')
    fork = make_fork(folder / "patches", [older, newer])

    def describe(data):
        for fix, tier in TIERS.items():
            row = {"subject": "other", "summary": fix, **data["fixes"].get(fix, {})}
            data["fixes"][fix] = {**row, "tier": tier, "needed": "" if fix == "guard" else "<2.11"}
        data["releases"].pop("2.9.0")

    edit_manifest(fork, describe)
    return fork


def show(venv):
    return output(venv.python, "-B", "-c", SHOW)


def run(venv, *options):
    return start_tool(
        "run", "--venv", venv.path, *options, "--", "python", "-c", SHOW
    ).communicate()


def sources(folder):
    return {name: text for name, text in snapshot(folder).items() if name.endswith(".py")}


def patch(folder, diff):
    command = ["patch", "-p1", "--force", "--no-backup-if-mismatch", "--reject-file=-"]
    return subprocess.run(command, cwd=folder, input=diff, text=True).returncode


@pytest.mark.parametrize(("tier", "label"), [("minimal", ".minimal"), ("full", "")])
def test_wheel(tool, venv, wheel, tier, label):
    tagged = tool.succeeds("build", "--wheel", wheel, "--tier", tier, "--keep-version").wheel
    assert tagged.name == f"torch-2.10.0-3threadfix1{label}-{TAG}.whl"
    built = tool.succeeds("build", "--wheel", wheel, "--tier", tier).wheel
    assert built.name == f"torch-2.10.0+cu128.threadfix1{label}-3-{TAG}.whl"
    assert (show(venv.install(built)), status(tool, venv)["tier"]) == (SHOWN[tier], tier)
    other = "full" if tier == "minimal" else "minimal"
    tool.succeeds("install", venv.path, "--tier", other)
    assert (show(venv), venv.uv("freeze")) == (SHOWN[other], "torch==2.10.0")


@pytest.mark.parametrize("command", ["build", "install", "run", "diff", "list", "test"])
def test_core_is_refused(tool, command, capfd):
    with pytest.raises(SystemExit, match="2"):
        tool.run(command, "--tier", "core")
    assert "core is now part of full. Use --tier full" in capfd.readouterr().err


def test_patch_folder_that_names_core_opens_as_full(tool, fork, venv, wheel):
    edit_manifest(fork, lambda data: data["fixes"]["guard"].update(tier="core"))
    tool.succeeds("check", "--wheel", wheel)
    assert tool.succeeds("list").out.endswith("minimal  flag\nfull     guard, turns, more\n")


@pytest.mark.parametrize("upgraded", [False, True])
def test_venv_that_has_core(tool, venv, wheel, upgraded):
    before = snapshot(venv.install(wheel).site)
    tool.succeeds("install", venv.path, "--tier", "minimal")
    edit_file(next(venv.site.glob("*/threadfix/provenance.json")), '"minimal"', '"core"')
    assert (status(tool, venv)["state"], status(tool, venv)["tier"]) == ("outdated", "core")
    if upgraded:
        assert "core is now part of full" in tool.succeeds("install", venv.path).err
        assert show(venv) == SHOWN["full"]
    tool.succeeds("revert", venv.path)
    assert snapshot(venv.site) == before


def test_install_changes_the_tier_only_when_asked(tool, venv, wheel):
    before = snapshot(venv.install(wheel).site)
    assert (show(venv), status(tool, venv)["tier"]) == ("None shared racy", None)
    for tier in ("full", "minimal"):
        tool.succeeds("install", venv.path, "--tier", tier)
        assert "Already patched" in tool.succeeds("install", venv.path).out
        assert show(venv) == SHOWN[tier]
    report = status(tool, venv)
    assert (report["fixes"], report["left_out_fixes"]) == (["flag"], ["guard", "turns", "more"])
    text = tool.succeeds("status", venv.path).out
    assert "Tier: minimal" in text and "`install --tier full` adds 3." in text
    tool.succeeds("revert", venv.path)
    assert snapshot(venv.site) == before


def test_newer_series_keeps_the_tier(tool, fork, venv, wheel):
    tool.succeeds("install", venv.install(wheel).path, "--tier", "minimal")
    (fork / "modules" / STATE).write_text("new = 1\nlocal = True\n")
    tool.succeeds("check", "--update", "--wheel", wheel)
    assert (status(tool, venv)["state"], status(tool, venv)["tier"]) == ("outdated", "minimal")
    tool.succeeds("install", venv.path)
    assert (venv.site / STATE).read_text() == "new = 1\nlocal = True\n"


def test_verify_runs_the_races_of_the_tier(tool, venv, wheel):
    venv.install(wheel)
    for tier, count in (("minimal", 1), ("full", 3)):
        tool.succeeds("install", venv.path, "--tier", tier)
        races = json.loads(tool.run("status", venv.path, "--verify", "--json").out)["races"]
        assert len(races) == count and ("module_call_during_trace" in races) == (tier == "full")


@pytest.mark.parametrize("installed", [None, "minimal", "full"])
def test_run(tool, venv, wheel, installed):
    venv.install(wheel)
    if installed:
        tool.succeeds("install", venv.path, "--tier", installed)
    assert run(venv, "--tier", "minimal") == (f"{SHOWN['minimal']}\n", "")
    assert run(venv) == (f"{SHOWN['full']}\n", "")


def test_run_up_to_a_fix_claims_only_a_whole_tier(tool, fork, venv, wheel):
    venv.install(wheel)
    assert run(venv, "--up-to", "flag") == (f"{SHOWN['minimal']}\n", "")
    assert run(venv, "--up-to", "turns") == ("minimal turn safe\n", "")
    edit_manifest(fork, lambda data: data["fixes"]["guard"].update(tier="minimal"))
    assert run(venv, "--up-to", "flag") == ("None thread racy\n", "")
    assert "in order: flag, guard, turns, more" in run(venv, "--up-to", "other")[1]
    assert "tier full, not minimal" in run(venv, "--up-to", "turns", "--tier", "minimal")[1]


def test_release_that_needs_nothing_from_a_tier(tool, venv, tmp_path):
    wheel, note = make_wheel(tmp_path, "2.11.0"), "needs nothing"
    before = sources(venv.install(wheel).site)
    for _ in range(2):
        out, err = run(venv, "--tier", "minimal")
        assert out == "minimal shared racy\n" and note in err
    assert note in tool.succeeds("build", "--wheel", wheel, "--tier", "minimal").err
    difference = tool.succeeds("diff", venv.path, "--tier", "minimal")
    assert difference.out == "" and note in difference.err
    assert note in tool.succeeds("install", venv.path, "--tier", "minimal").err
    assert note in tool.succeeds("status", venv.path).out
    assert sources(venv.site) == before
    assert run(venv)[0] == "full shared safe\n"


def test_list(tool):
    listing = tool.succeeds("list", "--tier", "minimal").out
    assert "flag" in listing and "guard" not in listing
    assert listing.endswith("nothing from the tier minimal: torch 2.11.0.\n")
    assert tool.succeeds("list").out.endswith("minimal  flag\nfull     guard, turns, more\n")


def test_store_without_tiers_gives_no_smaller_one(tool, fork, wheel):
    (fork / "fixes.toml").write_text("")
    tool.refuses("build", "--wheel", wheel, "--tier", "minimal", saying="so it has no minimal")


def test_check_covers_the_prefixes_and_their_order(tool, fork, wheel):
    assert "4 prefixes applies" in tool.succeeds("check", "--wheel", wheel).err
    lock = (fork / "hashes.lock").read_text()
    edit_file(fork / "hashes.lock", f"step {TRACE} 2.10.0 flag ", f"step {TRACE} 2.10.0 flag 0")
    tool.refuses("check", "--wheel", wheel, saying=f"another hash for {TRACE} after flag")
    tool.refuses("build", "--wheel", wheel, "--tier", "minimal", saying="check --update")
    (fork / "hashes.lock").write_text(lock)
    edit_manifest(fork, lambda data: data["fixes"]["more"].update(tier="minimal"))
    saying = "not in tier order: more (minimal) comes after turns (full)"
    tool.refuses("check", "--wheel", wheel, saying=saying)
    tool.refuses("build", "--wheel", wheel, "--tier", "minimal", saying=saying)
    tool.succeeds("checkout", "2.10.0", "repo", "--wheel", wheel)
    assert saying in tool.succeeds("export", "repo").err


def test_tier_reaches_a_build_from_source(tool, monkeypatch):
    plans = []
    monkeypatch.setattr(source, "require_ready", lambda plan, out: plans.append(plan))
    options = ("build", "--from-source", "--dry-run", "--cuda", "cpu", "--tier", "minimal")
    assert "Tier:     minimal\n" in tool.succeeds(*options, "--torch", "2.10.0").out
    assert plans[0].series.paths == sorted([STATE, TRACE])
    assert "needs nothing" in tool.succeeds(*options, "--torch", "2.11.0").out


@pytest.mark.parametrize(
    ("start", "tier"), [(None, "minimal"), (None, "full"), ("full", "minimal")]
)
def test_diff_gives_what_install_does(tool, venv, wheel, tmp_path, monkeypatch, start, tier):
    venv.install(wheel)
    if start:
        tool.succeeds("install", venv.path, "--tier", start)
    copy, before = shutil.copytree(venv.site, tmp_path / "copy"), snapshot(venv.site)
    with monkeypatch.context() as no_git:
        no_git.setenv("PATH", "")
        difference = tool.succeeds("diff", venv.path, "--tier", tier).out
    assert snapshot(venv.site) == before
    tool.succeeds("install", venv.path, "--tier", tier)
    assert patch(copy, difference) == 0 and sources(copy) == sources(venv.site)
    assert tool.succeeds("diff", venv.path).out == ""


def test_diff_of_a_release(tool, wheel, index, tmp_path):
    index.publish(wheel)
    counts = tool.succeeds("diff", "--torch", "2.10", "--tier", "minimal", "--stat").out
    assert counts.endswith(" 2 files changed, 2 insertions(+), 1 deletions(-)\n")
    packaged = Venv(tmp_path / "packaged").install(wheel)
    assert (
        patch(packaged.site, tool.succeeds("diff", "--wheel", wheel, "--tier", "minimal").out) == 0
    )
    assert (status(tool, packaged)["state"], status(tool, packaged)["tier"]) == (
        "patched",
        "minimal",
    )
    tool.refuses("diff", packaged.path, "--torch", "2.11", saying="is for --torch 2.10.0")


def test_stored_patch_is_placed_by_its_context_or_refused(tool, fork, tmp_path):
    """Three lines around this change also occur earlier in the file."""
    repeated = b"x = 0\n" * 4
    stock = {**stock_files("2.11.0"), FRAME: b"first = 1\n" + repeated + b"last = 1\n" + repeated}
    repository = stock_repository(tmp_path / "repository", "2.11.0")
    commit(repository, "Stock", stock)
    git(repository, "tag", "--force", "v2.11.0")
    wanted = stock[FRAME].removesuffix(b"x = 0\n" * 2) + b"new = 1\n" + b"x = 0\n" * 2
    commit(repository, "Insert\n\nFix: guard", {FRAME: wanted})
    tool.succeeds("export", repository)
    text, moved = (fork / "dynamo/insert.patch").read_text(), b"moved = 1\n" * 5
    for before, after in ((stock[FRAME], wanted), (moved + stock[FRAME], moved + wanted)):
        write_files(tmp_path / "tree", {FRAME: before})
        assert patch(tmp_path / "tree", text) == 0
        assert (tmp_path / "tree" / FRAME).read_bytes() == after
    write_files(tmp_path / "tree", {FRAME: b"first = 1\n" + repeated * 3})
    assert patch(tmp_path / "tree", text) == 1


def test_patch_with_no_context_still_loads_and_gains_it(tool, fork, index, tmp_path):
    for version in PYPI_CUDA:
        index.publish(make_wheel(tmp_path, version))
    stored = fork / "dynamo/guard-the-wrapper.patch"
    text = stored.read_text()
    head = text.partition("@@")[0].replace("Context: 2.11.0\n", "")
    stored.write_text(f'{head}@@ -4 +4 @@\n-guard = "racy"\n+guard = "safe"\n')
    assert "lack the context" in tool.succeeds("check").err
    assert "lack the context" not in tool.succeeds("check", "--update").err
    assert stored.read_text() == text
