"""What a command sees under `run`, against what it sees without."""

import os
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from miniature import ROOT, edit_file, make_wheel, output, read_wheel
from test_run import FLAG, run
from threadfix.system.files import write_files

PYTHONS = [f"python3.{minor}" for minor in range(10, 16)]
SEEN = """
import sys
print([entry for entry in sys.path if "overlays-v1" not in entry], sys.prefix, sys.ran)
"""


@pytest.mark.parametrize("options", [[], ["--system-site-packages"]])
@pytest.mark.parametrize("name", PYTHONS)
def test_same_packages_in_the_same_order(tool, tmp_path, monkeypatch, name, options):
    python = shutil.which(name)
    if not python or subprocess.run([python, "-c", ""], capture_output=True).returncode:
        pytest.skip(f"needs {name} on PATH")
    monkeypatch.setenv("PYTHONUSERBASE", str(tmp_path / "user"))
    venv = SimpleNamespace(path=tmp_path / "venv")
    output(python, "-m", "venv", "--without-pip", *options, venv.path)
    (site,) = venv.path.glob("lib/python*/site-packages")
    files = read_wheel(make_wheel(tmp_path))
    write_files(site, {name: text for name, text in files.items() if not name.endswith("/")})
    for folder, word in ((site, "venv"), (tmp_path / "user" / site.relative_to(venv.path), "user")):
        note = f"import sys; sys.ran = list(dict.fromkeys([*getattr(sys, 'ran', []), {word!r}]))"
        write_files(folder, {"more/a.py": b"", "more.pth": f"more\n{note}\n".encode()})
    expected = output(venv.path / "bin/python", "-c", SEEN)
    for command in (["python"], ["env", venv.path / "bin/python"]):
        assert run(venv, *command, "-c", f"{SEEN}\n{FLAG}") == (0, f"{expected}\nthread", "")


@pytest.mark.parametrize("ignored", [[], [signal.SIGPIPE, signal.SIGHUP], [signal.SIGXFSZ]])
def test_same_variables_and_signals_through_setup(tool, venv, wheel, tmp_path, ignored):
    # In place of the bootstrap's environment, which would need an index.
    shutil.copytree(ROOT / "build", tmp_path / "build")
    choice = "python = tool_python("
    edit_file(
        tmp_path / "build/bootstrap.py", choice, f"python = {sys.executable!r} or tool_python("
    )
    setup = shutil.copy(ROOT / "setup.sh", tmp_path)
    env = {name: os.environ[name] for name in os.environ if name.startswith(("THREADFIX_", "PATH"))}
    env |= {"THREADFIX_PYTHON": sys.executable, "PS1": "a\n$ ", "SHELLOPTS": "hashall", "root": "x"}

    def seen(*launcher):
        def ignore():
            for number in ignored:
                signal.signal(number, signal.SIG_IGN)

        command = [*launcher, "cat", "/proc/self/environ", "/proc/self/status"]
        answer = subprocess.check_output(command, env=env, preexec_fn=ignore, text=True)
        *variables, status = answer.split("\0")
        signals = [line for line in status.splitlines() if line.startswith(("SigIgn", "SigBlk"))]
        return {v for v in variables if not v.startswith(("PATH=", "PYTHONPATH="))}, signals

    venv.install(wheel)
    assert seen(setup, "run", "--venv", venv.path, "--") == seen()
