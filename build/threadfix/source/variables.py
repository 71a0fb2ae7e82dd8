"""The environment variables that configure PyTorch's build. It has no other interface."""

import os

from threadfix.source.ccache import ccache_defaults
from threadfix.source.cudnn import expose_cudnn
from threadfix.source.cufile import why_no_cufile
from threadfix.source.interpreter import Venv
from threadfix.source.plan import Plan
from threadfix.system.process import Overrides

# Another environment's packages and compiler must not take the place of those in the plan.
_REMOVED = ("PYTHONHOME", "PYTHONPATH", "CMAKE_CUDA_COMPILER", "CUDA_NVCC_EXECUTABLE")


def build_variables(plan: Plan, venv: Venv) -> Overrides:
    # The official wheels leave out the C++ tests too.
    defaults = {"BUILD_TEST": "0", "USE_ROCM": "0", "USE_XPU": "0", **ccache_defaults()}
    if why_no_cufile(plan):
        defaults["USE_CUFILE"] = "0"
    programs = [venv.bin, *(plan.toolkit.program_folders if plan.toolkit else ())]
    variables: dict[str, str | None] = {
        **{name: value for name, value in defaults.items() if name not in os.environ},
        **dict.fromkeys(_REMOVED),
        "PATH": os.pathsep.join([*map(str, programs), *os.get_exec_path()]),
        "CC": plan.compilers.c,
        "CXX": plan.compilers.cxx,
        "CMAKE_GENERATOR": "Ninja",
        "MAX_JOBS": str(plan.jobs),
        "CMAKE_BUILD_PARALLEL_LEVEL": str(plan.jobs),
        "NINJA_STATUS": "[%f/%t] ",
        "PYTHONUNBUFFERED": "1",
        "PYTORCH_BUILD_VERSION": plan.version,
        "PYTORCH_BUILD_NUMBER": "1",  # Any higher number becomes a .postN.
        # The copy is no repository, and must not take its commit from one that encloses it.
        "GIT_CEILING_DIRECTORIES": str(plan.folder.resolve()),
        "DESIRED_CUDA": plan.variant.option,  # It picks the version of NCCL.
        "USE_CUDA": "1" if plan.toolkit else "0",
    }
    if plan.toolkit:
        libraries = [str(plan.toolkit.home / name) for name in ("lib64", "lib")]
        # CMake takes these folders from nvcc's output, and cuts them off at any space. Once they
        # are on the linker's path it gives them no RPATH, and its test programs need the loader's.
        for name in ("LIBRARY_PATH", "LD_LIBRARY_PATH"):
            variables[name] = os.pathsep.join(filter(None, [os.getenv(name), *libraries]))
        variables |= {
            "CUDA_HOME": str(plan.toolkit.home),
            "CUDA_TOOLKIT_ROOT_DIR": str(plan.toolkit.home),
            # What PyTorch's FindCUDA reads. From 2.14 its build does not copy CUDA_HOME there.
            "CUDA_BIN_PATH": str(plan.toolkit.home),
            "CUDA_PATH": None,
            "CUDACXX": str(plan.toolkit.nvcc),
            "CUDAHOSTCXX": plan.compilers.cuda_host,
            "TORCH_CUDA_ARCH_LIST": str(plan.architectures),
            **expose_cudnn(venv),
        }
    return variables
