"""A pytest plugin that lets PyTorch's own tests run on a wheel, which has no test libraries.

TestFX.setUp loads one for the sake of a few tests, and would fail all the others with them.
"""

from pathlib import Path

import torch

_load_library = torch.ops.load_library


def _load_unless_absent(path: str) -> None:
    if Path(path).name != "libtorchbind_test.so" or Path(path).exists():
        _load_library(path)


torch.ops.load_library = _load_unless_absent
