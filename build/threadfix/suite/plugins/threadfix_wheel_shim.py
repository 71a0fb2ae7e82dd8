"""A pytest plugin that lets PyTorch 2.6's own tests run on a wheel, of that release or a later one.

It only gives back what is absent, and stock and patched both get it.
"""

import gc
import importlib
import re
import sys
import unittest
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch

_TESTING = "torch.testing._internal"
# TestFX.setUp loads it for the sake of a few tests, and would fail all the others with them.
_TEST_LIBRARY = "libtorchbind_test.so"
_load_library = torch.ops.load_library


def _load_unless_absent(path: str) -> None:
    if Path(path).name != _TEST_LIBRARY or Path(path).exists():
        _load_library(path)


def _locate(name: str) -> Path:
    return Path(torch.__file__).with_name("lib") / name


def _reset_config_entries(case: Any) -> None:
    """TestConfigModule.tearDown, for releases whose entries keep their value in a ContextVar."""
    module = sys.modules[type(case).__module__]
    for entry in module.config._config.values():
        entry.user_override.set(module._UNSET_SENTINEL)


def _unchanged(test: Any) -> Any:
    return test


def _has_tf32() -> bool:
    return bool(torch.cuda.is_available() and torch.cuda.is_tf32_supported())


def _for_operator_sweeps(*args: Any, **kwargs: Any) -> Any:
    return _unchanged  # They are never selected, so their marks do not matter.


# By module and name, a function that gives the stand-in.
_REMOVED: dict[tuple[str, str], Callable[[], object]] = {
    ("torch.export", "export_for_training"): lambda: torch.export.export,
    ("torch.autograd._functions.utils", "check_onnx_broadcast"): lambda: _unchanged,
    ("torch._dynamo.exc", "IncorrectUsage"): lambda: RuntimeError,
    ("torch._dynamo.testing", "requiresPy310"): lambda: _unchanged,
    (f"{_TESTING}.common_utils", "disable_translation_validation_if_dynamic_shapes"): (
        lambda: _unchanged
    ),
    (f"{_TESTING}.common_cuda", "tf32_is_not_fp32"): lambda: _has_tf32,
    (f"{_TESTING}.common_mkldnn", "bf32_on_and_off"): (
        lambda: sys.modules[f"{_TESTING}.common_mkldnn"].reduced_f32_on_and_off
    ),
    (f"{_TESTING}.inductor_utils", "HAS_CUDA"): lambda: torch.cuda.is_available(),
    (f"{_TESTING}.triton_utils", "HAS_CUDA"): lambda: torch.cuda.is_available(),
    (f"{_TESTING}.triton_utils", "requires_cuda"): (
        lambda: unittest.skipUnless(torch.cuda.is_available(), "needs CUDA")
    ),
    (f"{_TESTING}.common_methods_invocations", "skip"): lambda: _for_operator_sweeps,
    (f"{_TESTING}.common_methods_invocations", "skipOps"): lambda: _for_operator_sweeps,
    (f"{_TESTING}.common_methods_invocations", "xfail"): lambda: _for_operator_sweeps,
}
# Test files import one another, so these are given back whichever file runs.
_ALWAYS = ("torch.export", "torch._dynamo.exc", "torch._dynamo.testing", f"{_TESTING}.common_utils")


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> None:
    if not parent.session.isinitpath(file_path):
        return
    source = file_path.read_text(encoding="utf-8")
    for (module_name, name), stand_in in _REMOVED.items():
        if module_name in _ALWAYS or module_name in source:  # The others take seconds to import.
            try:
                module = importlib.import_module(module_name)
            except ImportError:
                continue  # The file's own import will report it.
            if not hasattr(module, name):
                setattr(module, name, stand_in())
    if file_path.parent.name == "export" and (helper := file_path.with_name("testing.py")).exists():
        _stand_in_for_named_overloads(helper.read_text(encoding="utf-8"))


def _stand_in_for_named_overloads(source: str) -> None:
    """export/testing.py lists operators, some for named tensors. Those become its first one."""
    for operator, overload in re.findall(r"aten\.(\w+)\.(\w*name\w*)", source, re.IGNORECASE):
        if not hasattr(packet := getattr(torch.ops.aten, operator), overload):
            setattr(packet, overload, torch.ops.aten.arctan2.default)


def _adapt(cls: Any) -> None:
    """Mend what would fail in the setUp or tearDown of every test of a class."""
    if cls.__name__ == "TestFX":  # Later releases raise if they do not find the library.
        vars(sys.modules[cls.__module__])["find_library_location"] = _locate
    elif cls.__name__ == "TestConfigModule" and torch.__version__ >= (2, 12):
        cls.tearDown = _reset_config_entries
    elif cls.__name__ == "ReproTests" and (hook := vars(cls).get("guard_manager_clone_hook_fn")):
        count = hook.__code__.co_argcount  # Later releases pass it one more argument.
        cls.guard_manager_clone_hook_fn = lambda *args: hook(*args[:count])


def pytest_collection_finish(session: pytest.Session) -> None:
    for cls in {getattr(item, "cls", None) for item in session.items} - {None}:
        _adapt(cls)
    gc.freeze()  # Or each full collection walks all that the imports made.


def pytest_sessionfinish() -> None:
    gc.unfreeze()  # Or Triton's bindings report their objects as leaked.


torch.ops.load_library = _load_unless_absent
