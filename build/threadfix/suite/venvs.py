"""Prepare environments that differ only in the patches."""

import fnmatch
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from threadfix import __version__
from threadfix.installed import in_place
from threadfix.installed.distribution import Distribution
from threadfix.installed.environment import Environment
from threadfix.installed.state import inspect
from threadfix.series.manifest import Manifest
from threadfix.series.series import Series
from threadfix.series.tier import FULL, RETIRED, TIERS, successor
from threadfix.system.cache import cache_dir
from threadfix.system.errors import ThreadfixError
from threadfix.system.files import read_files, write_file
from threadfix.system.locking import exclusive
from threadfix.system.process import Overrides, run
from threadfix.system.progress import say
from threadfix.wheels.download import cache_folder, official_wheel
from threadfix.wheels.pip_client import settings_for_uv
from threadfix.wheels.provenance import patch_hashes
from threadfix.wheels.repack import patch_official_wheel
from threadfix.wheels.request import Request, resolve

DEFAULT_RELEASE = "2.10.0"  # What `build --cuda 12.8` gives.
DIFFERENTIAL_RELEASES = (DEFAULT_RELEASE, "2.16.0")  # Config works differently from 2.12.
SLOW_RELEASES = ("2.11.0", "2.16.0")  # Where --all runs the workloads' slow modes.

# The Llama workloads run on those three releases, and skip on the others for lack of this.
WORKLOAD_REQUIREMENTS = ("transformers",)
REQUIREMENTS = (
    "pytest<9",  # PyTorch's own conftest.py does not load in 9.
    *("pytest-timeout", "expecttest", "numpy"),
    "setuptools",  # Inductor's C++ backend imports it, and not every release declares it.
    *("hypothesis", "parameterized", "psutil"),  # For PyTorch's own tests.
    *("anyio", "trio", "gevent", "eventlet"),  # Runtimes for the differential check.
)

# Without its bytecode, torch takes several times as long to import.
RUN_ENVIRONMENT: Overrides = {"PYTHONDONTWRITEBYTECODE": None, "PYTHONPATH": None}
_COMMON_IMPORTS = "import pytest, torch._dynamo.test_case, torch._inductor.compile_fx"


@dataclass(frozen=True)
class Pair:
    stock: Path
    patched: Path  # Both are Pythons.
    request: Request
    logs: Path
    tier: str = FULL


def given(manifest: Manifest, stock: Path, patched: Path) -> Pair:
    """The pair of two environments that the user has made. Neither is changed."""
    environments = [Environment.find(stock), Environment.find(patched)]
    torches = [Distribution.find(one.require_torch()) for one in environments]
    requests = {
        Request(torch.release, torch.variant, one.python_version)
        for torch, one in zip(torches, environments, strict=True)
    }
    if len(requests) > 1:
        both = " and ".join(sorted(map(str, requests)))
        raise ThreadfixError(
            f"--stock and --patched differ in more than the patches: {both}.",
            "Give two environments with the same torch and the same Python.",
        )
    request = requests.pop()
    series = Series.load(manifest, manifest.release(request.version))
    if inspect(torches[0], series).state != "stock":
        raise ThreadfixError(f"{torches[0]} is not stock.", "Give --stock an unchanged torch.")
    if inspect(torches[1], series).state == "stock":
        raise ThreadfixError(f"{torches[1]} is not patched.", "`install` patches it.")
    tier = successor(torches[1].recorded_tier or FULL)
    logs = cache_dir("logs", f"given-{request.version}")
    return Pair(environments[0].python, environments[1].python, request, logs, tier)


def request_for(manifest: Manifest, version: str, cuda: str | None, python: Environment) -> Request:
    release = manifest.release(version)
    if python.python_version not in release.pythons:
        raise ThreadfixError(
            f"torch {release.version} has no wheel for Python {python.python_version}.",
            f"Choose another --torch, or a --python of version {', '.join(release.pythons)}.",
        )
    return resolve(manifest, torch=version, cuda=cuda, python=python.python_version)


@contextmanager
def prepared(manifest: Manifest, version: str, cuda: str | None = None) -> Iterator[Pair]:
    """Yield stock and the full tier, on the tool's own Python."""
    python = Environment.find(sys.executable)
    request = request_for(manifest, version, cuda, python)
    with prepared_tiers(manifest, request, python, [FULL]) as pairs:
        yield pairs[0]


@contextmanager
def prepared_tiers(
    manifest: Manifest,
    request: Request,
    python: Environment,
    tiers: Sequence[str],
    *,
    keep: bool = True,
) -> Iterator[list[Pair]]:
    """Yield a pair for each tier. Unless `keep`, what this adds to the cache goes afterwards."""
    release = manifest.release(request.version)
    series = Series.load(manifest, release)
    downloads = cache_folder(request)
    home, logs = cache_dir("test", downloads.name), cache_dir("logs", downloads.name)
    with exclusive(home):
        added = [] if keep else [f for f in (home, downloads) if not any(f.iterdir())]
        try:
            _install(manifest, request, python, home)
            stock = _twin(manifest, home, "stock")
            _require_state(stock, series, "stock", home)
            pairs = []
            for tier in tiers:
                patched = _twin(manifest, home, "patched" if tier == FULL else tier)
                _require_state(patched, Series.load(manifest, release, tier), "patched", home)
                pairs.append(Pair(stock, patched, request, logs, tier))
            yield pairs
        finally:
            for path in [child for folder in added for child in folder.iterdir()]:
                shutil.rmtree(path) if path.is_dir() else path.unlink()


def _require_state(python: Path, series: Series, state: str, home: Path) -> None:
    torch = Distribution.find(Environment.find(python).require_torch(to_change=True))
    if inspect(torch, series).state != state:
        raise ThreadfixError(f"{torch} is not {state}.", f"Delete {home}.")


def _install(manifest: Manifest, request: Request, python: Environment, home: Path) -> None:
    """Install the patched wheel, as a user would, unless that one is there already."""
    venv, series = home / "patched", Series.load(manifest, manifest.release(request.version))
    tiers = [manifest.tier_of(fix) for fix in series.release.fixes]
    with_workloads = request.version in (DEFAULT_RELEASE, *SLOW_RELEASES)
    packages = [*REQUIREMENTS, *(WORKLOAD_REQUIREMENTS if with_workloads else ())]
    base = python.executable.resolve()
    wanted = json.dumps([__version__, str(base), packages, patch_hashes(series), tiers]).encode()
    if read_files(home, ["installed.json"]).get("installed.json") == wanted:
        return
    (home / "installed.json").unlink(missing_ok=True)
    for name in ("stock", *TIERS, RETIRED, "scratch"):
        shutil.rmtree(home / name, ignore_errors=True)
    (home / "scratch").mkdir()
    if not venv.exists():
        _start_from_neighbour(home)
    with tempfile.TemporaryDirectory(dir=home / "scratch") as scratch:
        wheel = patch_official_wheel(official_wheel(request), series, Path(scratch))
        say(f"Installing {wheel.name} in {venv}")
        # uv's own cache would keep several GB of CUDA libraries for each release.
        uv = [sys.executable, "-I", "-m", "uv", "--cache-dir", scratch]
        env = settings_for_uv()
        run([*uv, "venv", "--allow-existing", "--python", base, venv], cwd=home, env=env)
        install = ["pip", "install", "--exact", "--reinstall-package=torch"]
        install.append("--no-compile-bytecode")
        run(
            [*uv, *install, "--python", venv, wheel, *packages],
            cwd=home,
            env={**env, "UV_LINK_MODE": "hardlink"},
            hint="This needs a package index and about 8 GB of disk.",
        )
    # The twins then share this bytecode. Whatever is wrong, the tests will say it better.
    run([venv / "bin/python", "-c", _COMMON_IMPORTS], cwd=home, env=RUN_ENVIRONMENT, check=False)
    write_file(home / "installed.json", wanted)


def _start_from_neighbour(home: Path) -> None:
    """Link to another release's environment for the same CUDA: most of its gigabytes will do.

    uv replaces files and never writes through them, so the neighbour stays as it is.
    """
    build = home.name.partition("-")[2]
    for record in sorted(home.parent.glob(f"*-{build}/installed.json"), key=os.path.getmtime)[-1:]:
        partial = home / "scratch" / "venv"
        try:
            shutil.copytree(
                record.with_name("patched"),
                partial,
                symlinks=True,
                copy_function=os.link,
                ignore=_torch_and_scripts,
            )
        except OSError:  # Another run has just discarded it.
            shutil.rmtree(partial, ignore_errors=True)
        else:
            partial.rename(home / "patched")


def _torch_and_scripts(folder: str, names: list[str]) -> list[str]:
    """What a new venv must not share: uv does write through the files that make it one."""
    if Path(folder).name == "site-packages":
        own = ("torch", "torch-*", "functorch", "torchgen", "_virtualenv.*")
        return [name for pattern in own for name in fnmatch.filter(names, pattern)]
    return [name for name in names if not name.startswith("lib")] if "pyvenv.cfg" in names else []


def _twin(manifest: Manifest, home: Path, name: str) -> Path:
    """Hard links to the patched environment's files, as stock or `minimal` has them."""
    twin, partial = home / name, home / "twin.partial"
    if not twin.exists():
        shutil.rmtree(partial, ignore_errors=True)
        shutil.copytree(home / "patched", partial, symlinks=True, copy_function=os.link)
        if name == "stock":
            in_place.revert(Environment.find(partial), manifest)
        else:
            in_place.install(Environment.find(partial), manifest, tier=name)
        partial.rename(twin)
    return twin / "bin" / "python"
