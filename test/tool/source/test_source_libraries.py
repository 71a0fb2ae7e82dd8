"""Where a wheel's libraries come from."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from source_project import write_program

from miniature import make_wheel, output
from threadfix.series.manifest import Manifest, Release
from threadfix.series.variant import CPU
from threadfix.source.architectures import Architectures
from threadfix.source.cudnn import cudnn_build_requirements, cudnn_requirement, expose_cudnn
from threadfix.source.interpreter import Interpreter
from threadfix.source.libraries import pypi_folders
from threadfix.source.relocate import _bundle_libraries, _cuda_requirements
from threadfix.source.verify import verify_wheel
from threadfix.system.errors import ThreadfixError
from threadfix.system.files import write_files
from threadfix.wheels.request import running_python

RELEASE = Release("2.10.0", "c" * 40, "12.8", (), ("3.12",), (), {})


def test_nvidias_folders_changed_with_cuda_13():
    sonames = ["libcublasLt.so.12", "libcudnn.so.9", "libnvrtc.so.12"]
    assert pypi_folders(sonames, "12.8") == [
        "nvidia/cublas/lib",
        "nvidia/cuda_nvrtc/lib",
        "nvidia/cudnn/lib",
    ]
    assert pypi_folders(sonames, "13.0") == ["nvidia/cu13/lib", "nvidia/cudnn/lib"]


def test_wheel_that_reaches_into_the_build_folder_is_refused(tree, tmp_path):
    link = ("g++", "-shared", "-fPIC", "-o")
    output(*link, "libhelper.so", "third_party/helper/helper.cpp", cwd=tree)
    output(*link, "libtorch.so", "csrc/early.cpp", "-L.", "-lhelper", f"-Wl,-R,{tree}", cwd=tree)
    changes = {"torch/lib/libtorch.so": (tree / "libtorch.so").read_bytes()}
    wheel = make_wheel(tmp_path / "wheels", cuda="cpu", changes=changes)
    with pytest.raises(ThreadfixError, match=r"libhelper.so \(.*my pytorch"):
        verify_wheel(wheel, CPU, Interpreter.find(running_python()), tmp_path / "venv")


def test_cudnn_from_pypi_is_linkable_and_pinned(tmp_path, monkeypatch):
    venv = Interpreter.find(running_python()).create_venv(tmp_path / "venv")
    metadata = b"Name: nvidia-cudnn-cu12\nVersion: 9.10.2.21\n"
    write_files(
        venv.site_packages,
        {
            "nvidia_cudnn_cu12-9.10.2.21.dist-info/METADATA": metadata,
            "nvidia/cudnn/lib/libcudnn.so.9": b"code",
        },
    )
    monkeypatch.delenv("USE_CUDNN")
    assert Path(expose_cudnn(venv)["CUDNN_LIBRARY"], "libcudnn.so").read_bytes() == b"code"
    assert cudnn_requirement(venv, "12.8", "libcudnn.so.9") == "nvidia-cudnn-cu12==9.10.2.21"

    monkeypatch.setenv("CUDNN_ROOT", str(tmp_path / "my own"))
    assert expose_cudnn(venv) == {}
    assert cudnn_requirement(venv, "12.8", "libcudnn.so.8") == "nvidia-cudnn-cu12==8.*"


# It searches the same places as PyTorch's module of this name, in the same order.
FIND_CUDNN = """
list(APPEND CMAKE_PREFIX_PATH ${TOOLKIT})
find_path(header cudnn.h HINTS $ENV{CUDNN_INCLUDE_DIR} PATH_SUFFIXES include)
find_library(library cudnn PATHS $ENV{CUDNN_LIBRARY} PATH_SUFFIXES lib)
file(WRITE ${CMAKE_BINARY_DIR}/found "${header}\\n${library}")
"""
PROJECT = """
cmake_minimum_required(VERSION 3.18)
project(probe NONE)
set(CMAKE_FIND_LIBRARY_PREFIXES lib)
set(CMAKE_FIND_LIBRARY_SUFFIXES .so)
set(CMAKE_MODULE_PATH ${CMAKE_SOURCE_DIR})
find_package(CUDNN)
"""


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs cmake")
def test_cmake_takes_the_pinned_cudnn_and_not_the_toolkits(tmp_path, monkeypatch):
    venv = Interpreter.find(running_python()).create_venv(tmp_path / "venv")
    pinned = venv.site_packages / "nvidia/cudnn"
    write_files(pinned, {"include/cudnn.h": b"", "lib/libcudnn.so.9": b""})
    write_files(tmp_path / "toolkit", {"include/cudnn.h": b"", "lib/libcudnn.so": b""})
    write_files(
        tmp_path, {"CMakeLists.txt": PROJECT.encode(), "FindCUDNN.cmake": FIND_CUDNN.encode()}
    )
    monkeypatch.delenv("USE_CUDNN")
    command = ["cmake", "-S", tmp_path, "-B", tmp_path / "out", f"-DTOOLKIT={tmp_path}/toolkit"]
    subprocess.run(command, env=os.environ | expose_cudnn(venv), check=True)
    found = (tmp_path / "out/found").read_text().splitlines()
    assert found == [f"{pinned}/include", f"{pinned}/lib/libcudnn.so"]


@pytest.fixture
def pins(tmp_path):
    table = """
FULL_VERSIONS = {
    "12.6": "12.6.3",
    "12.8": "12.8.1",
}
REQUIREMENTS = {
    "12.6": (
        "nvidia-cudnn-cu12==9.10.2.21; platform_system == 'Linux' | "
    ),
    "12.8": (
        "nvidia-cudnn-cu12==9.19.0.56; platform_system == 'Linux' | "
        "nvidia-nvshmem-cu12==3.4.5; platform_system == 'Linux'"
    ),
}
"""
    write_files(tmp_path, {".github/scripts/generate_binary_build_matrix.py": table.encode()})
    return tmp_path


@pytest.mark.parametrize(
    ("cuda", "gpus", "wanted"),
    [
        ("12.8", "7.5 9.0a", "cu12==9.19.0.56"),
        ("12.9", "12.0+PTX", "cu12==9.19.0.56"),
        ("12.6", "6.0", "cu12==9.10.2.21"),
        ("12.4", "9.0", "cu12==9.10.2.21"),
        ("12.8", "7.0 10.0", "cu12>=9,<9.11"),
        ("13.0", "9.0", "cu13==9.*"),
    ],
)
def test_cudnn_is_the_releases_if_that_takes_the_gpus(pins, monkeypatch, cuda, gpus, wanted):
    monkeypatch.delenv("USE_CUDNN")
    requirements = cudnn_build_requirements(cuda, pins, RELEASE, Architectures.parse(gpus, ""))
    assert requirements == [f"nvidia-cudnn-{wanted}"]


def test_source_archive_gets_the_releases_pins(tmp_path, monkeypatch):
    monkeypatch.delenv("USE_CUDNN")
    releases = Manifest.load().releases
    assert all(release.triton and release.cudnn for release in releases.values())

    def pins(version, cuda):
        cudnn = cudnn_build_requirements(cuda, tmp_path, releases[version], None)
        return [*cudnn, _cuda_requirements({}, cuda, tmp_path, releases[version], None)[-1]]

    assert pins("2.11.0", "12.8") == ["nvidia-cudnn-cu12==9.19.0.56", "triton==3.6.0"]
    write_files(tmp_path, {".ci/docker/triton_version.txt": b"3.6.1\n"})
    assert pins("2.10.0", "13.0") == ["nvidia-cudnn-cu13==9.*", "triton==3.6.1"]


def test_nccl_cusparselt_and_nvshmem_are_required_and_not_bundled(tree, pins, tmp_path):
    link = ("g++", "-shared", "-fPIC", "-Wl,--no-as-needed", "third_party/helper/helper.cpp")
    sonames = ["libnccl.so.2", "libcusparseLt.so.0", "libnvshmem_host.so.3", "libother.so.1"]
    for soname in sonames:
        output(*link, f"-Wl,-soname,{soname}", "-o", soname, cwd=tree)
    (tree / "libnccl.so.2").symlink_to((tree / "libnccl.so.2").rename(tree / "libnccl.so.2.28.9"))
    lib = tmp_path / "unpacked/torch/lib"
    lib.mkdir(parents=True)
    output(*link, *sonames, f"-Wl,-R,{tree}", "-o", lib / "libtorch.so", cwd=tree)
    needed = write_program(tmp_path / "patchelf", 'objdump -p "$2" | sed -n "s/ *NEEDED *//p"')

    _, from_pypi = _bundle_libraries(lib.parent.parent, needed)
    assert sorted(path.name for path in lib.iterdir()) == ["libother.so.1", "libtorch.so"]
    assert _cuda_requirements(from_pypi, "12.8", pins, RELEASE, venv=None) == [
        "nvidia-cusparselt-cu12==0.*",
        "nvidia-nccl-cu12==2.28.9.*",
        "nvidia-nvshmem-cu12==3.4.5",
    ]
    folders = {f"nvidia/{name}/lib" for name in ("cusparselt", "nccl", "nvshmem")}
    assert folders <= set(pypi_folders(from_pypi, "13.0"))
