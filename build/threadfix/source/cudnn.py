"""Give the build cuDNN, which no toolkit includes and PyTorch would quietly go without."""

import os
from importlib.metadata import distributions
from pathlib import Path

from packaging.version import Version

from threadfix.series.manifest import Release
from threadfix.source.architectures import Architectures
from threadfix.source.interpreter import Venv
from threadfix.source.pins import pinned_cudnn
from threadfix.source.switches import is_off

# From this cuDNN on, torch raises an error on any GPU that is older than this.
_FIRST_TO_REFUSE = Version("9.11")
_OLDEST_GPU = Version("7.5")


def cudnn_package(cuda: str) -> str:
    return f"nvidia-cudnn-cu{cuda.partition('.')[0]}"


def _is_ours_to_supply() -> bool:
    return not (is_off("USE_CUDNN") or any(name.startswith("CUDNN_") for name in os.environ))


def cudnn_build_requirements(
    cuda: str | None, tree: Path, release: Release, architectures: Architectures | None
) -> list[str]:
    """The cuDNN that the release pins, unless that would refuse a GPU that the build is for."""
    if not cuda or not _is_ours_to_supply():
        return []
    name = cudnn_package(cuda)
    pin = pinned_cudnn(tree, release, cuda, name)
    has_old_gpu = architectures is not None and architectures.oldest < _OLDEST_GPU
    if has_old_gpu and (pin is None or Version(pin) >= _FIRST_TO_REFUSE):
        return [f"{name}>=9,<{_FIRST_TO_REFUSE}"]
    return [f"{name}=={pin or '9.*'}"]


def expose_cudnn(venv: Venv) -> dict[str, str]:
    """Make the environment's cuDNN linkable, and return the variables that lead CMake to it."""
    if not _is_ours_to_supply():
        return {}
    folder = venv.site_packages / "nvidia" / "cudnn"
    link = folder / "lib" / "libcudnn.so"
    if not link.is_symlink():
        link.symlink_to("libcudnn.so.9")
    return {
        # CMake searches the toolkit's folder before the other two, and only this one before that.
        "CUDNN_ROOT": str(folder),
        "CUDNN_INCLUDE_DIR": str(folder / "include"),
        "CUDNN_LIBRARY": str(folder / "lib"),
    }


def cudnn_requirement(venv: Venv, cuda: str, soname: str) -> str:
    """What a wheel that links `soname` needs. PyTorch refuses a cuDNN older than its headers."""
    name = cudnn_package(cuda)
    ours = next(iter(distributions(name=name, path=[str(venv.site_packages)])), None)
    if ours and _is_ours_to_supply():
        return f"{name}=={ours.version}"
    return f"{name}=={soname.rpartition('.')[2]}.*"
