"""Give the tool a virtual environment of its own in the cache, then run it there.

This runs on the user's Python, so it needs nothing but the standard library. It installs only
the files whose hashes are in build/requirements, which ci/pin.sh writes.
"""
# ruff: noqa: E402

import hashlib
import os
import shutil
import sys
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "build"))

from threadfix.overlay.caller import undo_locale_coercion
from threadfix.system.cache import cache_dir
from threadfix.system.errors import ThreadfixError, exit_status
from threadfix.system.files import write_file
from threadfix.system.locking import exclusive
from threadfix.system.process import run
from threadfix.system.progress import say
from threadfix.wheels.pip_client import UNCONSTRAINED

# Their extra packages are ten times the size of the rest, so others go without.
DEVELOPER_COMMANDS = {"test", "bench", "upstream", "--python-path"}

PINS = ROOT / "build" / "requirements"
_INSTALL = ("install", "--require-hashes", "--only-binary=:all:", "--no-warn-script-location")
# Settings that send a user's own installs elsewhere must not apply here.
_HERE_ONLY = {"PIP_USER": "0", "PIP_TARGET": None, "PIP_PREFIX": None, "PIP_ROOT": None}


def bundled_pip() -> Path:
    """Only pip knows all of pip's settings, and some Pythons have none, not even in ensurepip."""
    pins = (PINS / "tool.txt").read_text("utf-8-sig")
    for wheel in PINS.glob("pip-*.whl"):
        if f"--hash=sha256:{hashlib.sha256(wheel.read_bytes()).hexdigest()}" in pins:
            return wheel / "pip"
    raise ThreadfixError(
        f"pip's wheel in {PINS} is missing, or does not have the hash that tool.txt gives.",
        "Restore that folder with git, or download the project again.",
    )


def create_environment(venv: Path, site_config: Path | None) -> None:
    shutil.rmtree(venv, ignore_errors=True)
    run([sys.executable, "-I", "-m", "venv", "--without-pip", venv])
    (site,) = venv.glob("lib/*/site-packages")
    # All that an editable install would do, with no build backend to fetch and run.
    write_file(site / "threadfix.pth", os.fsencode(ROOT / "build"))
    if site_config:
        (venv / "pip.conf").symlink_to(site_config)


def tool_python(pins: str) -> Path:
    """`pins` names a file in PINS. The packages of "dev" include those of "tool"."""
    # pip also reads the settings in its own environment, which the tool's stands in for.
    config = Path(sys.executable).parent.parent / "pip.conf"
    site_config = config if config.is_file() else None
    identity = os.fsencode(f"{ROOT}\0{sys.base_prefix}\0{sys.version}\0{site_config}")
    both = b"".join((PINS / name).read_bytes() for name in ("tool.txt", "dev.txt"))
    wanted = hashlib.sha256(both).hexdigest().encode()

    def has(name: str, home: Path) -> bool:
        stamp = home / "venv" / f"installed-{name}"
        return (
            (home / "venv/bin/python").exists() and stamp.exists() and stamp.read_bytes() == wanted
        )

    home = cache_dir("tool", hashlib.sha256(identity).hexdigest()[:16], ready=partial(has, pins))
    venv = home / "venv"
    python = venv / "bin" / "python"
    if has(pins, home):  # With no lock, so that jobs which start together do not queue.
        return python
    with exclusive(home):
        if has(pins, home):
            return python
        say("Setting up the tool's own environment")
        pip = bundled_pip()
        if not has("tool", home):
            create_environment(venv, site_config)
        run(
            [python, "-I", pip, *_INSTALL, "--requirement", PINS / f"{pins}.txt"],
            env={**UNCONSTRAINED, **_HERE_ONLY},
            hint="The first run needs a package index. Check the network and pip's settings.",
        )
        for name in {"tool", pins}:
            write_file(venv / f"installed-{name}", wanted)
    return python


def main() -> int:
    arguments = sys.argv[1:]
    python = tool_python("dev" if DEVELOPER_COMMANDS.intersection(arguments[:1]) else "tool")
    if arguments == ["--python-path"]:  # How the scripts in ci/ find ruff, mypy and the tool.
        print(python)
        return 0
    if arguments[:1] == ["run"]:
        undo_locale_coercion()
    os.execv(python, [str(python), "-I", "-m", "threadfix", *arguments])


if __name__ == "__main__":
    sys.exit(exit_status(main))
