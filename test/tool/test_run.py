"""`run` on real venvs that hold the miniature torch."""

import json
import os
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pip
import pytest
from uv import find_uv_bin as uv_program

from miniature import FRAME, STATE, TRACE, Venv, make_wheel, output, snapshot, start_tool
from test_installed import GUARD, export_newer_series
from threadfix.system.files import write_files

FLAG = "from torch.fx._symbolic_trace import flag; print(flag)"


def run(venv, *command, stdin="", **options):
    chosen = ["--venv", venv.path] if venv else []
    process = start_tool("run", *chosen, "--", *command, stdin=subprocess.PIPE, **options)
    out, err = process.communicate(stdin)
    return process.returncode, out.strip(), err


def flag(venv, **options):
    status, out, err = run(venv, "python", "-c", FLAG, **options)
    assert (status, err) == (0, "")
    return out


def script(path, head, body=FLAG):
    path.write_text(f"{head}\n{body}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def stock(tool, venv, wheel, monkeypatch):
    for variable in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE"):
        monkeypatch.delenv(variable, raising=False)
    script(
        venv.path / "bin/show", f"#!/bin/sh\n'''exec' \"{venv.python}\" \"$0\" \"$@\"\n' '''"
    )  # As pip writes it, for a path with a space.
    return venv.install(wheel)


@pytest.fixture
def overlay(stock, empty_cache):
    assert flag(stock) == "thread"
    (site,) = empty_cache.glob("overlays-v1/*/lib/*/site-packages")
    return site


def test_command_is_patched_and_the_environment_is_not(stock):
    def everything():
        return {path: path.lstat().st_mtime_ns for path in stock.path.rglob("*")}

    before = everything()
    assert flag(stock) == "thread"
    assert everything() == before
    assert stock.flag() == "shared"


def test_program_sees_one_torch_in_its_own_environment(stock):
    code = f"""
import inspect, os, sys, torch.fx._symbolic_trace as trace, torch._threads.state, torch.ops
modules = (torch.ops, trace, torch._threads.state)
print(all(m.__file__.startswith(os.path.dirname(torch.__file__)) for m in modules))
print('"thread"' in inspect.getsource(trace), sys.prefix, len(sys.path) - len(set(sys.path)))
print(os.path.realpath(os.path.dirname(torch.__file__) + "/lib/../.."))
{GUARD}"""
    expected = ["True", f"True {stock.path} 0", str(stock.site), "True"]
    assert run(stock, "python", "-c", code)[1].splitlines() == expected


@pytest.mark.parametrize(
    "command",
    [
        'python -I -c "$FLAG"',
        '"$PYTHON" -c "$FLAG"',
        'PYTHONPATH=. python3 -c "$FLAG"',
        "PYTHONPATH=. show",
        'python "$(command -v show)"',
        'PYTHONPATH="$SITE:$PYTHONPATH" "$PYTHON" -c "$FLAG"',
        'cd "$SITE" && python -c "$FLAG"',
        '"$PYTHON" -c "import os, sys; os.execve(sys.executable, [sys.executable, *sys.argv[1:]], '
        '{})" -E -c "$FLAG"',
        'PYTHONPATH=. python -c "import os, sys; os.execv(sys.argv[1], sys.argv[1:])" '
        '"$PYTHON" -c "$FLAG"',
    ],
)
def test_children_get_the_patched_torch(stock, command):
    env = {**os.environ, "FLAG": FLAG, "PYTHON": str(stock.python), "SITE": str(stock.site)}
    assert run(stock, "sh", "-c", command, env=env) == (0, "thread", "")


def test_python_that_ignores_pythonpath(stock, tmp_path):
    (tmp_path / "short").symlink_to(stock.path)
    isolated = script(tmp_path / "isolated", f"#!{tmp_path}/short/bin/python3 -sE")
    for command in ([stock.python, "-I", "-c", FLAG], [isolated]):
        assert run(stock, *command) == (0, "thread", "")


def test_existing_sitecustomize_and_pth_files_still_run(stock):
    (stock.site / "sitecustomize.py").write_text("print('custom')\nmine = 1\n")
    (stock.site / "early.pth").write_text("import torch.fx._symbolic_trace\n")
    code = f"from sitecustomize import mine; {FLAG}"
    for python in ('python -I -c "$1"', '"$0" -c "$1"'):
        outcome = run(stock, "sh", "-c", python, stock.python, code)
        assert outcome == (0, "custom\nthread", "")


def test_default_environment(stock, monkeypatch):
    assert run(None, stock.path / "bin/show")[1] == "thread"
    monkeypatch.setenv("VIRTUAL_ENV", str(stock.path))
    assert flag(None) == "thread"


def test_projects_venv_is_the_default(stock, wheel):
    assert "no torch" in run(None, "python", "-c", FLAG)[2]
    project = Venv(Path.cwd() / ".venv").install(wheel)
    Path("below").mkdir()
    uv = [uv_program(), "--offline", "--no-config", "--no-cache", "run", "python"]
    for folder, python in ((".", ["python"]), ("below", ["python"]), (".", uv)):
        code = f"import sys; print(sys.prefix); {FLAG}"
        assert run(None, *python, "-c", code, cwd=folder) == (0, f"{project.path}\nthread", "")
    assert run(None, stock.path / "bin/show")[1] == "thread"


def test_pip_acts_on_the_environment(stock, overlay):
    (stock.site / "pip").symlink_to(Path(pip.__file__).parent)
    assert run(stock, "python", "-m", "pip", "uninstall", "--yes", "torch")[0] == 0
    assert not list(stock.site.glob("torch*"))


def test_report_keeps_the_status_and_comes_at_every_start(stock):
    arguments = ["run", "--report", "--venv", stock.path, "--", "sh", "-c", "exit 3"]
    for _ in range(2):
        process = start_tool(*arguments)
        assert process.communicate()[1].endswith("tier: full\n") and process.returncode == 3


def test_borrowed_torch(stock, tmp_path, monkeypatch):
    borrower = Venv(tmp_path / "borrower")
    (borrower.site / "base.pth").write_text(str(stock.site))
    assert flag(borrower) == "thread"
    assert run(borrower, stock.path / "bin/show") == (0, "thread", "")
    assert "Use --venv" in run(borrower, stock.python, "-W", "error", "-I", "-c", FLAG)[2]
    monkeypatch.setenv("PYTHONPATH", str(stock.site))
    assert flag(Venv(tmp_path / "through the path")) == "thread"


def test_another_environments_torch_never_runs(stock, wheel, tmp_path):
    other, empty = Venv(tmp_path / "other").install(wheel), Venv(tmp_path / "empty")
    status, out, err = run(stock, other.python, "-c", FLAG)
    assert (status, out) == (1, "") and f"Use --venv {other.python}" in err
    assert "did not patch" in run(stock, "env", other.python, "-c", FLAG)[2]
    assert "No module named 'torch'" in run(stock, empty.python, "-c", FLAG)[2]
    inner = [sys.executable, "-m", "threadfix", "run", "--venv", other.path, "--"]
    assert run(stock, "env", *inner, "python", "-c", FLAG) == (0, "thread", "")


def test_status_inside_says_patched(stock):
    _, out, _ = run(stock, "env", sys.executable, "-m", "threadfix", "status", "--json")
    assert (json.loads(out)["state"], json.loads(out)["method"]) == ("patched", "overlay")


def test_streams_status_and_signals_are_the_commands(stock):
    command = 'cat; echo "$@" >&2; exit 7'
    outcome = run(stock, "sh", "-c", command, "sh", "--", "-v", stdin="in")
    assert outcome == (7, "in", "-- -v\n")
    for number in (signal.SIGTERM, signal.SIGPIPE):
        assert run(stock, "sh", "-c", f"kill -{number:d} $$") == (-number, "", "")


def test_command_that_cannot_run(stock, tmp_path):
    (tmp_path / "text").touch()
    crlf = script(tmp_path / "crlf", "#!/bin/sh\r")
    for command, status, saying in (
        ([], 1, "no command was given"),
        (["nonesuch"], 127, "nonesuch was not found"),
        ([tmp_path / "text"], 126, "Make it executable"),
        ([crlf], 126, "Unix line endings"),
    ):
        outcome = run(stock, *command)
        assert outcome[0] == status and saying in outcome[2]


def test_torch_that_cannot_be_patched_runs_nothing(stock, overlay, tmp_path):
    edited = (stock.site / TRACE).read_text() + "mine = 1\n"
    (stock.site / TRACE).unlink()
    (stock.site / TRACE).write_text(edited)
    old = Venv(tmp_path / "old").install(make_wheel(tmp_path, "2.5.0"))
    for venv, saying in ((stock, TRACE), (old, "2.5.0 is not"), (Venv(tmp_path / "v"), "no torch")):
        status, out, err = run(venv, "python", "-c", "print(1)")
        assert (status, out) == (1, "") and saying in err


def test_patched_and_outdated_torch(tool, stock, tmp_path, empty_cache):
    tool.succeeds("install", stock.path)
    assert flag(stock) == "thread"
    assert not list(empty_cache.glob("overlays-v1/*/lib"))
    tool.succeeds("revert", stock.path)
    assert flag(stock) == "thread"
    tool.succeeds("install", stock.path)
    export_newer_series(tool, tmp_path)
    before = snapshot(stock.path)
    assert flag(stock) == "better"
    code = "from torch._dynamo.eval_frame import guard; print(guard)"
    assert run(stock, "python", "-c", code)[1] == "racy"
    assert snapshot(stock.path) == before


def test_overlay_follows_the_patches_and_the_environment(tool, stock, overlay, tmp_path):
    (stock.site / "torch/fx/plugin.py").write_text("print('new')")
    assert run(stock, "python", "-c", "import torch.fx.plugin")[1] == "new"
    export_newer_series(tool, tmp_path)
    assert flag(stock) == "better"
    stock.install(make_wheel(tmp_path, "2.11.0"))
    assert flag(stock) == "thread"


@pytest.mark.parametrize("path", [TRACE, STATE, "torch/__init__.py", "sitecustomize.py", "torch"])
def test_purged_cache_is_mended(stock, overlay, path):
    (shutil.rmtree if path == "torch" else Path.unlink)(overlay / path)
    assert flag(stock) == "thread"
    assert (overlay / path).exists()


def replace(path, make):
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    make(path)


def bytecode(overlay, module):
    (path,) = (overlay / module).parent.glob(f"__pycache__/{Path(module).stem}.*.pyc")
    return path


DAMAGE = {
    "edited": lambda site: (site / TRACE).write_text("flag = 'other'"),
    "our bytecode cut": lambda site: os.truncate(bytecode(site, TRACE), 30),
    "our bytecode changed": lambda site: bytecode(site, TRACE).write_bytes(
        bytecode(site, TRACE).read_bytes().replace(b"thread", b"broken")
    ),
    "start-up bytecode cut": lambda site: os.truncate(bytecode(site, "sitecustomize.py"), 30),
    "job's bytecode cut": lambda site: replace(
        path := bytecode(site, "torch/__init__.py"),
        partial(Path.write_bytes, data=path.read_bytes()[:30]),
    ),
    "job's bytecode changed": lambda site: bytecode(site, "torch/ops.py").write_bytes(
        bytecode(site, "torch/ops.py").read_bytes().replace(b"print", b"wrong")
    ),
    "stray file": lambda site: (site / "stray.pth").write_text("import sys; print('stray')"),
    "stray package": lambda site: write_files(site, {TRACE[:-3] + "/__init__.py": b"flag = 1"}),
    "folder for a file": lambda site: replace(site / TRACE, Path.mkdir),
    "file for a folder": lambda site: replace(site / "torch/fx", Path.touch),
    "mode": lambda site: (site.parents[2] / "bin/show").chmod(0o644),
    "receipt": lambda site: (site.parents[2] / "receipt.json").write_text("["),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_overlay_is_mended(stock, overlay, damage):
    DAMAGE[damage](overlay)
    assert run(stock, "sh", "-c", "show") == (0, "thread", "")


def test_stock_bytecode_serves_only_stock_files(stock, monkeypatch):
    output(stock.python, "-m", "compileall", "--invalidation-mode=unchecked-hash", stock.site)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    _, out, err = run(stock, "python", "-v", "-c", f"import torch._dynamo.eval_frame; {FLAG}")
    loaded = [line for line in err.splitlines() if "code object from" in line and "/torch/" in line]
    assert out == "thread" and all(".pyc" in line for line in loaded)
    assert any(Path(FRAME).stem in line for line in loaded)


@pytest.mark.parametrize(
    "before", ["", "import fcntl, os\nfcntl.flock = lambda *_: os.close(-1)"], ids=["locks", "none"]
)
def test_many_first_starts_at_once(stock, before):
    arguments = ["run", "--venv", stock.path, "--", "python", "-c", FLAG]
    processes = [start_tool(*arguments, before=before) for _ in range(6)]
    assert [process.communicate() for process in processes] == [("thread\n", "")] * 6
