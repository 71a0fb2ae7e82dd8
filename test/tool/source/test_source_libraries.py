"""Where a wheel's libraries come from."""

import pytest

from miniature import make_wheel, output
from threadfix.errors import ThreadfixError
from threadfix.request import running_python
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
