"""`upstream --stack`, and the script that proves its output."""

import runpy
from pathlib import Path

import pytest

from miniature import (
    FRAME,
    ROOT,
    STATE,
    TRACE,
    Venv,
    commit,
    commit_edit,
    edit_file,
    edit_manifest,
    git,
    make_wheel,
    patched_repository,
    snapshot,
    stock_repository,
)
from threadfix.series.manifest import Manifest
from threadfix.series.series import Series
from threadfix.system.files import write_files
from threadfix.system.git import Git
from threadfix.upstream.plan import Plan

TEXTS = 'summary = "It raced."\nbehaviour = "No."\ncost = "None."'
PLAN = f"""
[pull-requests.only-a-test]
title = "Test the operators"
tests = "test/test_ops.py"
{TEXTS}

[pull-requests.flag]
fix = "flag"
tests = "test/fx/test_flag.py"
fails_without.test_flag = "shared"
reports = ["#1"]
unfinished = "Rename it."
{TEXTS}

[pull-requests.guard]
fix = "guard"
commits = ["Guard the wrapper"]
tests = "test/dynamo/test_guard.py"
fails_without.test_guard = "racy"
{TEXTS}

[pull-requests.safer]
fix = "guard"
commits = ["Guard it better"]
depends = ["guard"]
tests = "test/dynamo/test_safer.py"
fails_without.test_safer = "'safe'"
{TEXTS}

[issues.big-change]
title = "It should be bigger"
fixes = ["big"]
problem = "It is small."
design = "Grow it."
reports = ["#2"]

[left-out]
hack = "It is a hack."
"""
GUARD = "from torch._dynamo.eval_frame import guard\n"
FILES = {
    "stack.toml": PLAN,
    "test/test_ops.py": "import torch\ndef test_ops():\n    assert torch.ops.load_library\n",
    "test/fx/test_flag.py": (
        "from torch.fx._symbolic_trace import flag\ndef test_flag():\n    assert flag == 'thread'\n"
    ),
    "test/dynamo/test_guard.py": f"{GUARD}def test_guard():\n    assert guard == 'safe'\n",
    "test/dynamo/test_safer.py": f"{GUARD}def test_safer():\n    assert guard == 'safer'\n",
    "issues/big_change.py": "import torch\nassert hasattr(torch.ops, 'big')\n",
}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = patched_repository(tmp_path_factory.mktemp("stack") / "repo", "2.11.0")
    commit_edit(folder, "Guard it better\n\nFix: guard", FRAME, b"safe", b"safer")
    commit_edit(folder, "Grow\n\nFix: big", "torch/ops.py", b"print\n", b"print\nbig = 1\n")
    commit(folder, "Hack\n\nFix: hack", {"torch/hack.py": b"x = 1\n"})
    return folder


@pytest.fixture
def data(tool, fork, index, repository, tmp_path):
    row = {"subject": "fx", "summary": "More", "needed": ">=2.11"}
    edit_manifest(fork, lambda data: data["fixes"].update(big=row, hack=row))
    tool.succeeds("export", repository)
    write_files(fork / "upstream", {name: text.encode() for name, text in FILES.items()})
    index.publish(make_wheel(tmp_path, "2.11.0"))
    return fork / "upstream"


def test_each_pull_request_applies_on_only_what_it_needs(tool, data, tmp_path):
    tool.succeeds("upstream", "--stack", "--out", "pr")
    depends = {path.parent.name: path.read_text() for path in Path("pr").glob("*/depends")}
    assert depends == {
        "01-only-a-test": "",
        "02-flag": "",
        "03-guard": "",
        "04-safer": "03-guard\n",
    }
    expected = {
        "01-only-a-test": ["test/test_ops.py"],
        "02-flag": ["test/fx/test_flag.py", STATE, TRACE],
        "03-guard": ["test/dynamo/test_guard.py", FRAME],
        "04-safer": ["test/dynamo/test_guard.py", "test/dynamo/test_safer.py", FRAME],
    }
    for name, needs in depends.items():
        clone = stock_repository(tmp_path / name, "2.11.0")
        for folder in [*needs.split(), name]:
            git(clone, "am", *sorted(Path.cwd().glob(f"pr/{folder}/*.patch")))
        assert git(clone, "diff", "--name-only", "v2.11.0").split() == expected[name]
        log = git(clone, "log", "--format=%B")
        assert "Fix:" not in log and "Status:" not in log
    assert "\n before = 2\n" in next(Path("pr/03-guard").glob("*.patch")).read_text()


def test_texts_are_labelled_and_account_for_every_fix(tool, data):
    tool.succeeds("upstream", "--stack", "--out", "pr")
    request = Path("pr/02-flag/pull-request.md").read_text()
    for part in ("machine-written", "Related: #1", "**Cost on 2.11.0.** None.", "BC-breaking?"):
        assert part in request
    assert "**Still to do.** Rename it." in request
    assert "Still to do" not in Path("pr/03-guard/pull-request.md").read_text()
    issue = Path("pr/issues/big-change.md").read_text()
    for part in ("machine-written", FILES["issues/big_change.py"], "Grow it.", "#2"):
        assert part in issue
    overview = Path("pr/README.md").read_text()
    assert all(f"`{fix}`" in overview for fix in Manifest.load().releases["2.11.0"].fixes)
    assert "It is a hack." in overview


def test_steps_name_only_the_first_three_issues(tool, data):
    for name in ("second", "third", "fourth"):
        (data / f"issues/{name}.py").touch()
        row = f'[issues.{name}]\ntitle = "The {name}"\nfixes = []\nproblem = "P"\ndesign = "D"\n'
        edit_file(data / "stack.toml", "[left-out]", f"{row}[left-out]")
    tool.succeeds("upstream", "--stack", "--out", "pr")
    steps = Path("pr/SUBMITTING.md").read_text()
    assert "1. `issues/big-change.md`: It should be bigger" in steps
    assert "3. `issues/third.md`: The third" in steps
    assert "fourth" not in steps and Path("pr/issues/fourth.md").is_file()


@pytest.mark.parametrize(
    ("name", "old", "new", "saying"),
    [
        ("stack.toml", 'hack = "It is a hack."', "", "fix hack, is in no pull request or issue"),
        ("stack.toml", 'depends = ["guard"]', "", "04-safer does not apply on what it depends"),
        ("stack.toml", '["guard"]', '["safer"]', "'safer', which is not an earlier"),
        ("stack.toml", "Guard it better", "Guard the wrapper", "is already in 03-guard"),
        ("stack.toml", "Guard it better", "Reworded", 'safer]: its fix has no commit "Reworded"'),
        ("stack.toml", '["big"]', '["gone"]', "[issues.big-change]: torch 2.11.0 gets no fix"),
        ("stack.toml", "fx/test_flag", "fx/absent", "there is no file"),
        ("stack.toml", 'fails_without.test_flag = "shared"', "", "names no test"),
        ("stack.toml", '"shared"', '"("', "'test_flag' must be like"),
        ("stack.toml", "Grow it.", "Use threadfix.", "would name this project"),
        ("test/fx/test_flag.py", "def", "\n" * 400 + "def", "02-flag changes 406 lines"),
    ],
)
def test_bad_plan_is_refused(tool, data, name, old, new, saying):
    edit_file(data / name, old, new)
    tool.refuses("upstream", "--stack", "--out", "pr", saying=saying)
    assert snapshot(Path.cwd()) == {}


def test_our_own_plan_accounts_for_the_newest_series():
    manifest = Manifest.load(ROOT / "patches")
    plan = Plan.load(manifest, Series.load(manifest, [*manifest.releases.values()][-1]))
    assert plan.pull_requests and plan.issues


def test_stack_is_for_a_folder_and_the_newest_release(tool, data):
    tool.refuses("upstream", "--stack", "--repo", ".", saying="Give --out DIR, and no --repo")
    tool.refuses("upstream", "--stack", "--out", "pr", "--torch", "2.10", saying="newest release")


@pytest.mark.parametrize(
    ("name", "old", "new", "only", "problem"),
    [
        ("stack.toml", "", "", [], None),
        ("test/fx/test_flag.py", "== 'thread'", "", ["02-flag"], "no test shows"),
        ("stack.toml", '"racy"', '"another"', ["03-guard"], "but not with 'another'"),
        ("test/test_ops.py", "load_library", "big", ["01-only-a-test"], "failed on patched"),
        ("issues/big_change.py", "'big'", "'load_library'", ["big-change"], "must fail"),
        ("issues/big_change.py", "'big'", "'huge'", ["big-change"], "fails on patched"),
    ],
    ids=["sound", "no fault", "other cause", "needs more", "no reproduction", "not fixed"],
)
def test_proof(tool, data, tmp_path, name, old, new, only, problem):
    edit_file(data / name, old, new)
    tool.succeeds("upstream", "--stack", "--out", "pr")
    venv = Venv(tmp_path / "v", with_our_packages=True).install(make_wheel(tmp_path, "2.11.0"))
    script = runpy.run_path(ROOT / "ci/prove_upstream.py")
    bench = script["Bench"](Git(stock_repository(tmp_path / "t", "2.11.0")), venv.python, tmp_path)
    manifest = Manifest.load()
    series = Series.load(manifest, manifest.release("2.11.0"))
    found = list(
        script["prove_stack"](bench, Path("pr"), Plan.load(manifest, series), series, only)
    )
    assert problem in found[0] if problem else found == []
