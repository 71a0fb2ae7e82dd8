"""Where a wheel's libraries come from."""

from pathlib import Path

import pytest

from miniature import make_wheel, output
from threadfix.errors import ThreadfixError
from threadfix.files import write_files
from threadfix.request import running_python
from threadfix.source.cudnn import cudnn_requirement, expose_cudnn
from threadfix.source.interpreter import Interpreter
from threadfix.source.libraries import pypi_folders
from threadfix.source.verify import verify_wheel
from threadfix.variant import CPU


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
