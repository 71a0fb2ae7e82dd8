"""Lead a starting Python to the overlay's torch, and keep it from any unpatched one.

This file is copied into the overlay. Every Python that the command starts runs it, of whatever
version and environment, so it keeps to old syntax and to modules that load at once.
"""
# ruff: noqa: PTH100, PTH110, PTH112, PTH118, PTH120, PTH123, PTH207

import os
import site
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader

SITE = os.path.dirname(os.path.abspath(__file__))
ROOT = os.path.dirname(os.path.dirname(os.path.dirname(SITE)))
PYTHON = os.path.join(ROOT, "bin", "python")


def _other_paths() -> "list[str]":
    return [entry for entry in sys.path if entry != SITE]


def _come_first() -> None:
    sys.path[:] = [SITE, *_other_paths()]


class _Refusal(SourceFileLoader):
    """Fails on import, and not before: a program may well ask only whether torch exists."""

    def exec_module(self, module: object) -> None:
        raise ImportError(
            f"{sys.executable} would import {self.path}, which `threadfix run` did not patch. "
            "Name the environment that has that torch with --venv."
        )


def _tier(site_packages: str) -> "str | None":
    import glob
    import json

    pattern = os.path.join(glob.escape(site_packages), "torch-*", "threadfix", "provenance.json")
    for path in glob.glob(pattern):
        with open(path, "rb") as file:
            tier: str | None = json.load(file).get("tier", "full")
            return tier
    return None


def _is_patched(package: str) -> bool:
    """Whether another torch has all of the overlay's tier."""
    if os.path.exists(os.path.join(package, "utils", "_compile_lock.py")):  # Only `full` has it.
        return True
    other = _tier(os.path.dirname(package))
    return other == "full" or (other is not None and _tier(SITE) != "full")


class _Guard:
    """Looks again when torch is imported, since a program can change sys.path until then."""

    def __init__(self, stock: str, python: str) -> None:
        self._stock, self._python = stock, python

    def find_spec(self, name: str, *_: object, **__: object) -> "ModuleSpec | None":
        if name == "pip._internal.cli.main" and "torch" not in sys.modules:
            # pip would take the overlay for the torch to remove, and write our Python into scripts.
            sys.path[:] = _other_paths()
            if sys.executable == PYTHON:
                sys.executable = self._python
        spec = PathFinder.find_spec(name, _other_paths()) if name == "torch" else None
        if spec is None or spec.origin is None or not spec.has_location:
            return None
        folder = os.path.dirname(spec.origin)
        if os.path.realpath(folder) == self._stock:
            _come_first()
            return None
        if not _is_patched(folder):
            spec.loader = _Refusal(name, spec.origin)
        return spec


def _take_prefix(prefix: str, exec_prefix: str) -> None:
    _come_first()
    own, sys.prefix, sys.exec_prefix = sys.prefix, prefix, exec_prefix
    site.PREFIXES[:] = [prefix if entry == own else entry for entry in site.PREFIXES]


def become(prefix: str, exec_prefix: str) -> None:
    """Turn the overlay's Python into the real environment's. Not even -I skips this."""
    if sys.prefix != prefix:  # site reads a .pth file twice.
        _take_prefix(prefix, exec_prefix)
        if prefix != sys.base_prefix:
            site.addsitepackages(set(sys.path), [prefix])


def become_with_system_packages(prefix: str, exec_prefix: str) -> None:
    """From Python 3.15, site lists every folder before it runs a .pth file (PEP 829).

    That is too late to put the venv before the system. So the overlay's own settings leave the
    system's packages out, and this adds them all, in the order that site would.
    """
    if sys.prefix != prefix:
        _take_prefix(prefix, exec_prefix)
        site.PREFIXES += [sys.base_prefix, sys.base_exec_prefix]
        site.ENABLE_USER_SITE = site.check_enableusersite()
        state = site.StartupState(set())  # type: ignore[attr-defined]
        state.addsitepackages([prefix])
        state.addusersitepackages()
        state.addsitepackages()
        state.process()


def start(prefix: str, stock: str, python: str) -> None:
    """What the overlay's sitecustomize does."""
    site.removeduppaths()
    sys.meta_path.insert(0, _Guard(stock, python))
    if os.path.realpath(sys.prefix) == os.path.realpath(prefix):
        sys.executable = PYTHON
        inherited = os.environ.get("PYTHONPATH", "")
        if SITE not in inherited.split(os.pathsep):
            os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [SITE, inherited]))
    else:
        sys.path[:] = _other_paths()
    # `run --report` starts its watcher from a sitecustomize too, and PYTHONPATH may be gone.
    report = os.environ.get("THREADFIX_REPORT", "")
    if os.path.isdir(report):
        sys.path[:] = [entry for entry in sys.path if entry != report]
        sys.path.insert(1 if sys.path[:1] == [SITE] else 0, report)
    _run_hidden_sitecustomize()


def _run_hidden_sitecustomize() -> None:
    spec = PathFinder.find_spec("sitecustomize", _other_paths())
    # One that is running already has found and run ours in the same way.
    running = getattr(sys.modules.get("sitecustomize"), "__file__", None)
    if spec and spec.loader and spec.origin != running:
        from importlib.util import module_from_spec

        sys.modules["sitecustomize"] = module = module_from_spec(spec)
        spec.loader.exec_module(module)
