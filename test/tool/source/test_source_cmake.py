"""PyTorch's own search for CUDA, on the toolkit and the variables that the tool chooses.

Each official wheel holds its release's CMake files. This downloads three wheels and a toolkit.
"""

import dataclasses
import os
import subprocess

import pytest
from source_project import REAL_CACHE

from threadfix import cli
from threadfix.series.manifest import Manifest
from threadfix.source.build_tools import prepare_build_tools
from threadfix.source.plan import Plan
from threadfix.source.toolkit import install_toolkit
from threadfix.source.tree import Tree
from threadfix.source.variables import build_variables
from threadfix.system.files import write_files
from threadfix.wheels.download import wheel_for_sources

pytestmark = pytest.mark.skipif(
    not os.environ.get("THREADFIX_SLOW_TESTS"), reason="set THREADFIX_SLOW_TESTS=1"
)

PROJECT = b"""
cmake_minimum_required(VERSION 3.27)
project(Probe C CXX)
set(CAFFE2_USE_CUDA ON)
include(torch/share/cmake/Caffe2/public/utils.cmake)
include(torch/share/cmake/Caffe2/public/cuda.cmake)
file(WRITE "${CMAKE_BINARY_DIR}/found"
     "${CAFFE2_USE_CUDA}\\n${CUDA_VERSION}\\n${CUDA_CUDART}\\n${CMAKE_CUDA_COMPILER}\\n${CUDA_NVCC_FLAGS}")
"""


@pytest.mark.parametrize("version", ["2.10.0", "2.11.0", "2.16.0"])
def test_release_finds_the_toolkit_from_conda_forge(version, tmp_path, monkeypatch):
    monkeypatch.setenv("THREADFIX_CACHE_DIR", str(REAL_CACHE))
    monkeypatch.setenv("USE_CCACHE", "0")
    wheel = wheel_for_sources(Manifest.load(), version, [])
    modules = wheel.read(name for name in wheel.names if name.endswith((".cmake", ".cmake.in")))
    write_files(tmp_path, {"CMakeLists.txt": PROJECT, **modules})
    options = ["build", "--from-source", "--torch", f"{version}+cu128", "--arch", "9.0"]
    plan = Plan.make(cli.make_parser().parse_args(options))
    plan = dataclasses.replace(plan, toolkit=install_toolkit("12.8"))
    tree = Tree(tmp_path, wheel.version, "", ())
    venv = prepare_build_tools(tmp_path / "venv", plan.interpreter, tree, [])
    env = {**os.environ, **build_variables(plan, venv)}

    subprocess.run(
        [venv.bin / "cmake", "-S", tmp_path, "-B", tmp_path / "out"],
        env={name: value for name, value in env.items() if value is not None},
        check=True,
    )
    is_on, cuda, runtime, nvcc, flags = (tmp_path / "out/found").read_text().splitlines()
    assert (is_on, cuda, nvcc) == ("ON", "12.8", str(plan.toolkit.nvcc))
    assert runtime.startswith(str(plan.toolkit.root)) and "code=sm_90" in flags
