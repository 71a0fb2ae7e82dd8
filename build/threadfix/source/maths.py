"""Foresee which of the official wheels' maths libraries a build will quietly go without."""

import os
from collections.abc import Iterator
from pathlib import Path

from threadfix.source.compiler import Compilers
from threadfix.source.switches import is_off

_PREFIX_VARIABLES = ("CMAKE_PREFIX_PATH", "MKLROOT", "MAGMA_HOME", "OpenBLAS_HOME")
_USUAL_PREFIXES = ("/usr/local", "/usr/local/magma", "/opt/intel/oneapi/mkl/latest", "/opt/intel")


def missing_maths(compilers: Compilers, cuda: str | None) -> Iterator[str]:
    """Each with what its lack costs. CMake has the last word, and looks in a few more places."""
    named = [path for name in _PREFIX_VARIABLES for path in os.getenv(name, "").split(os.pathsep)]
    prefixes = [Path(path) for path in (*named, *_USUAL_PREFIXES) if path]
    folders = [prefix / lib for prefix in prefixes for lib in ("lib", "lib64", "lib/intel64")]
    folders += compilers.library_folders()

    def has(*names: str) -> bool:
        files = [f"lib{name}{suffix}" for name in names for suffix in (".so", ".a")]
        return any(os.access(folder / file, os.R_OK) for folder in folders for file in files)

    if not has("lapack", "openblas", "flexiblas", "mkl_core"):
        yield "LAPACK, so torch.linalg's factorisations will raise on the CPU"
    if not has("mkl_core") or is_off("USE_MKL"):
        yield "MKL, so matrix products and FFTs may be slower on the CPU"
    if cuda and (not has("magma") or is_off("USE_MAGMA")):
        yield "MAGMA, so the few torch.linalg functions that need it will raise on a GPU"
