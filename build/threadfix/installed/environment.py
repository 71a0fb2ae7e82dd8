"""Find an environment's Python, and ask it where it would import torch from."""

import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from threadfix.installed.leftovers import Leftovers
from threadfix.system.cache import OVERLAYS
from threadfix.system.errors import ThreadfixError
from threadfix.system.process import run

_PROBE = """
import sys
sys.path[:] = filter(None, sys.path)  # Not the working directory.
import importlib.util, json, site, sysconfig
spec = importlib.util.find_spec("torch")
own = [sysconfig.get_path("purelib"), sysconfig.get_path("platlib")]
if sys.prefix == sys.base_prefix:
    own.append(site.getusersitepackages())
threading = "t" if sysconfig.get_config_var("Py_GIL_DISABLED") else ""
version = "%d.%d%s" % (*sys.version_info[:2], threading)
places = [sys.executable, sys.prefix, sys.exec_prefix, sysconfig.get_path("scripts")]
is_venv = sys.prefix != sys.base_prefix
print(json.dumps([version, spec and spec.origin, own, is_venv, places]))
"""
_WHAT_TO_GIVE = "Give the folder of a venv or conda environment, or the path of its Python."


@dataclass(frozen=True)
class Environment:
    python: Path
    python_version: str
    torch_site: Path | None  # The folder that holds the torch package.
    own_sites: tuple[Path, ...]  # Not what comes through PYTHONPATH or --system-site-packages.
    is_venv: bool
    executable: Path  # What `python` starts, which differs if that is a shim.
    prefix: Path
    exec_prefix: Path
    scripts: Path

    @classmethod
    def find(cls, name: str | Path | None) -> "Environment":
        python = _python_of(name)
        output = run([python, "-B", "-c", _PROBE], hint=_WHAT_TO_GIVE).stdout
        try:
            version, origin, own, is_venv, places = json.loads(output.splitlines()[-1])
        except (ValueError, IndexError, TypeError) as error:
            raise ThreadfixError(f"{python} is not a Python.", _WHAT_TO_GIVE) from error
        site = Path(origin).parent.parent.resolve() if origin else None
        own_sites = tuple(dict.fromkeys(Path(folder).resolve() for folder in own))
        return cls(python, version, site, own_sites, is_venv, *map(Path, places))

    @property
    def kind(self) -> str:
        if self.is_venv:
            return "venv"
        return "conda" if (self.prefix / "conda-meta").is_dir() else "system"

    @property
    def leftovers(self) -> list[Leftovers]:
        return [found for found in map(Leftovers.find, self.own_sites) if found.paths]

    @property
    def program_folders(self) -> list[Path]:
        return list(filter(Path.is_dir, dict.fromkeys([self.scripts, self.executable.parent])))

    def require_torch(self, *, to_change: bool = False) -> Path:
        if self.torch_site is None:
            raise ThreadfixError(
                f"{self.python} has no torch.",
                "`install VENV --cuda 12.8` builds a patched one and installs it.",
            )
        if to_change and self.torch_site not in self.own_sites:
            raise ThreadfixError(
                f"{self.python} gets its torch from {self.torch_site}, which is not its own.",
                "Use `run -- COMMAND`. To change it for all its users, name the environment "
                "that owns that folder.",
            )
        return self.torch_site


def active_environment() -> str | None:
    """That of an enclosing `run` comes first."""
    overlays = [folder for folder in os.get_exec_path() if OVERLAYS in folder.split("/")]
    if overlays:
        return f"{overlays[0]}/python"
    return os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX")


def _python_of(name: str | Path | None) -> Path:
    if name is None:
        name = active_environment()
    if not name:
        raise ThreadfixError("no environment was named, and none is active.", _WHAT_TO_GIVE)
    # Never resolved: a venv's Python is a link, and its target is outside the venv.
    path = Path(name if Path(name).exists() else shutil.which(name) or name).absolute()
    for python in (path, path / "bin" / "python", path / "bin" / "python3"):
        if python.name.startswith("python") and python.is_file():
            return python
    raise ThreadfixError(f"{name} is not a Python environment.", _WHAT_TO_GIVE)
