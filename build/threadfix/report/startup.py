"""Start the watcher when torch is imported. This file is copied as sitecustomize.py.

Every Python that the command starts runs it, of whatever version, so it keeps to old syntax and to
modules that load at once.
"""
# ruff: noqa: PTH100, PTH110, PTH118, PTH119, PTH120

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.basename(_FOLDER)


class _Finder:
    """Hands each module of torch that the watcher asks for to it, as soon as that has run."""

    def __init__(self) -> None:
        self.report_folder = _FOLDER
        self._hooks: dict[str, Any] = {}
        self._asking = False  # Python holds its import lock around each finder.

    def find_spec(self, name: str, *args: "Any", **kwargs: "Any") -> "ModuleSpec | None":
        if self._asking or (name != "torch" and name not in self._hooks):
            return None
        self._asking = True
        try:
            others = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, (f.find_spec(name, *args, **kwargs) for f in others)), None)
        finally:
            self._asking = False
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            self._follow(spec.loader, name)
        return spec

    def _follow(self, loader: "Any", name: str) -> None:
        run = loader.exec_module

        def exec_module(module: "ModuleType") -> None:
            vars(loader).pop("exec_module", None)
            # A daemon can outlive the report, and its folder.
            if name == "torch" and not self._hooks and os.path.exists(_FOLDER):
                self._hooks = _load_watcher().hooks(_FOLDER)
            run(module)
            if name in self._hooks:
                self._hooks[name](module)

        loader.exec_module = exec_module


def _load_watcher() -> "Any":
    from importlib import import_module
    from importlib.util import module_from_spec

    spec = ModuleSpec(_PACKAGE, None, is_package=True)
    spec.submodule_search_locations = [os.path.join(_FOLDER, "threadfix_watcher")]
    sys.modules[_PACKAGE] = module_from_spec(spec)
    return import_module(".hooks", _PACKAGE)


def _start() -> None:
    # The folder stays on the path, which Inductor gives to its own processes as PYTHONPATH.
    later = sys.path[sys.path.index(_FOLDER) + 1 :] if _FOLDER in sys.path else []
    if not any(getattr(finder, "report_folder", None) == _FOLDER for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
    hidden = PathFinder.find_spec("sitecustomize", [entry for entry in later if entry != _FOLDER])
    if hidden and hidden.loader:
        from importlib.util import module_from_spec

        sys.modules["sitecustomize"] = module = module_from_spec(hidden)
        hidden.loader.exec_module(module)


if __name__ == "sitecustomize":
    _start()
