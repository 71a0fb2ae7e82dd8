"""Foresee what PyTorch's build does about NCCL, which it fetches and compiles by itself."""

import os

from packaging.version import Version

from threadfix.source.clone import Clone
from threadfix.source.switches import is_off
from threadfix.source.tree import Tree

NCCL_REPOSITORY = "https://github.com/NVIDIA/nccl"


def compiles_nccl(cuda: str | None) -> bool:
    system = os.environ.get("USE_SYSTEM_NCCL") and not is_off("USE_SYSTEM_NCCL")
    return bool(cuda) and not (system or is_off("USE_NCCL") or is_off("USE_DISTRIBUTED"))


def clones_nccl(version: str, cuda: str | None, source: Tree | Clone) -> bool:
    if isinstance(source, Tree) and (source.folder / "third_party" / "nccl").exists():
        return False
    # It was a submodule up to 2.6, and 2.7 clones it even where it goes unused.
    line = Version(version).release[:2]
    return line == (2, 7) or (line > (2, 7) and compiles_nccl(cuda))
