"""Give the build cuDNN, which no toolkit includes and PyTorch would quietly go without."""

import os
from importlib.metadata import distributions

from threadfix.source.interpreter import Venv
from threadfix.source.switches import is_off


def cudnn_package(cuda: str) -> str:
    return f"nvidia-cudnn-cu{cuda.partition('.')[0]}"


def _is_ours_to_supply() -> bool:
    return not (is_off("USE_CUDNN") or any(name.startswith("CUDNN_") for name in os.environ))


def cudnn_build_requirements(cuda: str | None) -> list[str]:
    return [f"{cudnn_package(cuda)}==9.*"] if cuda and _is_ours_to_supply() else []


def expose_cudnn(venv: Venv) -> dict[str, str]:
    """Make the environment's cuDNN linkable, and return the variables that lead CMake to it."""
    if not _is_ours_to_supply():
        return {}
    folder = venv.site_packages / "nvidia" / "cudnn"
    link = folder / "lib" / "libcudnn.so"
    if not link.is_symlink():
        link.symlink_to("libcudnn.so.9")
    return {"CUDNN_INCLUDE_DIR": str(folder / "include"), "CUDNN_LIBRARY": str(folder / "lib")}


def cudnn_requirement(venv: Venv, cuda: str, soname: str) -> str:
    """What a wheel that links `soname` needs. PyTorch refuses a cuDNN older than its headers."""
    name = cudnn_package(cuda)
    ours = next(iter(distributions(name=name, path=[str(venv.site_packages)])), None)
    if ours and _is_ours_to_supply():
        return f"{name}=={ours.version}"
    return f"{name}=={soname.rpartition('.')[2]}.*"
