"""Read which versions of Triton and of NVIDIA's libraries a release's official wheels require.

A checkout has them in hidden folders. PyTorch's source archives leave those out, so releases.toml
has the two that a wheel cannot do without.
"""

import re
from pathlib import Path

from packaging.version import Version

from threadfix.series.manifest import Release

# PyTorch's release jobs take the requirements from a table in this script, by CUDA version.
_MATRIX = ".github/scripts/generate_binary_build_matrix.py"
_ROW_OR_PIN = re.compile(r"""^\s*["'](\d+\.\d+)["']\s*:|(nvidia-[\w-]+)==([\w.]+)""", re.MULTILINE)


def pinned_version(tree: Path, cuda: str, package: str) -> str | None:
    """For a CUDA that has no official wheel, that of the one before it, or else the oldest."""
    script = tree / _MATRIX
    text = script.read_text("utf-8", errors="replace") if script.is_file() else ""
    pins: dict[Version, str] = {}
    row = Version("0")
    for key, name, version in _ROW_OR_PIN.findall(text):
        row = Version(key) if key else row
        if name == package:
            pins.setdefault(row, version)
    earlier = [row for row in pins if row <= Version(cuda)]
    return pins[max(earlier) if earlier else min(pins)] if pins else None


def pinned_triton(tree: Path | None, release: Release) -> str | None:
    file = tree / ".ci" / "docker" / "triton_version.txt" if tree else None
    return file.read_text().strip() if file and file.is_file() else release.triton


def pinned_cudnn(tree: Path, release: Release, cuda: str, package: str) -> str | None:
    # A later CUDA may need a later cuDNN than that of the release's wheel on PyPI.
    listed = release.cudnn if Version(cuda) <= Version(release.pypi_cuda) else None
    return pinned_version(tree, cuda, package) or listed
