"""Prepare two environments that differ only in the patches."""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from threadfix import __version__
from threadfix.cache import cache_dir
from threadfix.download import cache_folder, official_wheel
from threadfix.errors import ThreadfixError
from threadfix.files import read_files, write_file
from threadfix.installed import in_place
from threadfix.installed.distribution import Distribution
from threadfix.installed.environment import Environment
from threadfix.installed.state import inspect
from threadfix.locking import exclusive
from threadfix.manifest import Manifest
from threadfix.pip_client import settings_for_uv
from threadfix.process import Overrides, run
from threadfix.progress import say
from threadfix.provenance import patch_hashes
from threadfix.repack import patch_official_wheel
from threadfix.request import Request, resolve, running_python
from threadfix.series import Series

DEFAULT_RELEASE = "2.10.0"  # What `build --cuda 12.8` gives.
SLOW_RELEASES = ("2.11.0", "2.16.0")  # Where --all runs the workloads' slow modes.

# The Llama workloads run on those three releases, and skip on the others for lack of this.
WORKLOAD_REQUIREMENTS = ("transformers",)
REQUIREMENTS = (
    "pytest<9",  # PyTorch's own conftest.py does not load in 9.
    *("pytest-timeout", "expecttest", "numpy"),
    "setuptools",  # Inductor's C++ backend imports it, and not every release declares it.
    *("hypothesis", "parameterized"),  # For PyTorch's own tests.
)

# Without its bytecode, torch takes several times as long to import.
RUN_ENVIRONMENT: Overrides = {"PYTHONDONTWRITEBYTECODE": None, "PYTHONPATH": None}


@dataclass(frozen=True)
class Pair:
    stock: Path
    patched: Path  # Both are Pythons.
    request: Request
    logs: Path


@contextmanager
def prepared(
    manifest: Manifest, version: str, cuda: str | None = None, *, keep: bool = True
) -> Iterator[Pair]:
    """Yield the pair for a release. Unless `keep`, what this adds to the cache goes afterwards."""
    release = manifest.release(version)
    if running_python() not in release.pythons:
        raise ThreadfixError(
            f"torch {release.version} has no wheel for Python {running_python()}.",
            f"Set THREADFIX_PYTHON to a Python of version {', '.join(release.pythons)}.",
        )
    series = Series.load(manifest, release)
    request = resolve(manifest, torch=version, cuda=cuda)
    downloads = cache_folder(request)
    home, logs = cache_dir("test", downloads.name), cache_dir("logs", downloads.name)
    with exclusive(home):
        added = [] if keep else [f for f in (home, downloads) if not any(f.iterdir())]
        try:
            _install(request, series, home)
            pair = Pair(_stock_twin(manifest, home), home / "patched/bin/python", request, logs)
            for python, state in ((pair.stock, "stock"), (pair.patched, "patched")):
                torch = Distribution.find(Environment.find(python).require_torch(to_change=True))
                if inspect(torch, series).state != state:
                    raise ThreadfixError(f"{torch} is not {state}.", f"Delete {home}.")
            yield pair
        finally:
            for path in [child for folder in added for child in folder.iterdir()]:
                shutil.rmtree(path) if path.is_dir() else path.unlink()


def _install(request: Request, series: Series, home: Path) -> None:
    """Install the patched wheel, as a user would, unless that one is there already."""
    venv = home / "patched"
    with_workloads = request.version in (DEFAULT_RELEASE, *SLOW_RELEASES)
    packages = [*REQUIREMENTS, *(WORKLOAD_REQUIREMENTS if with_workloads else ())]
    wanted = json.dumps([__version__, sys.version, packages, patch_hashes(series)]).encode()
    if read_files(home, ["installed.json"]).get("installed.json") == wanted:
        return
    (home / "installed.json").unlink(missing_ok=True)
    shutil.rmtree(home / "stock", ignore_errors=True)
    shutil.rmtree(home / "scratch", ignore_errors=True)
    (home / "scratch").mkdir()
    with tempfile.TemporaryDirectory(dir=home / "scratch") as scratch:
        wheel = patch_official_wheel(official_wheel(request), series, Path(scratch))
        say(f"Installing {wheel.name} in {venv}")
        # uv's own cache would keep several GB of CUDA libraries for each release.
        uv = [sys.executable, "-I", "-m", "uv", "--cache-dir", scratch]
        env = settings_for_uv()
        run([*uv, "venv", "--allow-existing", "--python", sys.executable, venv], cwd=home, env=env)
        install = ["pip", "install", "--reinstall-package=torch", "--no-compile-bytecode"]
        run(
            [*uv, *install, "--python", venv, wheel, *packages],
            cwd=home,
            env={**env, "UV_LINK_MODE": "hardlink"},
            hint="This needs a package index and about 8 GB of disk.",
        )
    write_file(home / "installed.json", wanted)


def _stock_twin(manifest: Manifest, home: Path) -> Path:
    """Hard links to the patched environment's files, reverted: it takes almost no room."""
    twin, partial = home / "stock", home / "stock.partial"
    if not twin.exists():
        shutil.rmtree(partial, ignore_errors=True)
        shutil.copytree(home / "patched", partial, symlinks=True, copy_function=os.link)
        in_place.revert(Environment.find(partial), manifest)
        partial.rename(twin)
    return twin / "bin" / "python"
