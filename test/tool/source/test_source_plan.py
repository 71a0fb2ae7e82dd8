"""The plan, and all that is refused before any long step."""

import os
import platform
import re
import shutil
from collections import namedtuple

import pytest
from source_project import (
    FX,
    make_repository,
    move_helper_to_submodule,
    write_program,
)

from miniature import git
from threadfix import cli
from threadfix.source import conda, machine, maths, toolkit
from threadfix.source.interpreter import Venv
from threadfix.source.machine import GIB, Machine
from threadfix.source.plan import Plan
from threadfix.source.variables import build_variables
from threadfix.system.files import write_files

DRY_RUN = ("--from-source", "--dry-run", "--torch", "2.10.0")


@pytest.fixture
def programs(tree, tmp_path, monkeypatch):
    """A PATH with compilers, and with no toolkit, GPU or micromamba until a test adds one."""
    folder = tmp_path / "programs"
    folder.mkdir()
    for name in ("as", "g++", "gcc", "git", "ld", "mkdir", "sh", "basename", "sed", "uname"):
        (folder / name).symlink_to(shutil.which(name))
    write_program(folder / "make", "exit 1")
    monkeypatch.setenv("PATH", str(folder))
    for name in ("CC", "CXX", "MAMBA_EXE", "CONDA_EXE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(toolkit, "_USUAL_FOLDERS", ())
    return folder


@pytest.fixture
def build(programs, capfd):
    def run(*options, status):
        result = cli.main(["build", *map(os.fspath, options)])
        out, err = capfd.readouterr()
        assert result == status, out + err
        return out + err

    return run


def fake_toolkit(root, version, headers=toolkit._HEADERS):
    script = f'case "$1" in --version) echo V{version};; --list-gpu-code) echo sm_80 sm_90;; esac'
    write_program(root / "bin/nvcc", script)
    (root / "include").mkdir()
    for name in headers:
        (root / "include" / f"{name}.h").touch()
    return root


def test_dry_run_prints_the_plan_and_changes_nothing(build, programs, empty_cache, monkeypatch):
    write_program(programs / "micromamba", "exit 1")
    monkeypatch.setenv("USE_NCCL", "0")
    options = ("--cuda", "12.8", "--repo", "https://ada:secret@mirror.invalid/pytorch")
    plan = build("--from-source", "--dry-run", *options, "--jobs", "3", status=0)
    assert "torch 2.10.0+cu128" in plan
    assert f"https://mirror.invalid/pytorch at {'c' * 40}" in plan
    assert "from conda-forge" in plan
    assert "7.0;7.5;8.0;8.6;9.0;10.0;12.0" in plan
    assert "Jobs:     3" in plan
    assert "USE_NCCL=0" in plan
    assert not empty_cache.exists()


def test_architectures_default_to_the_gpus_present(build, programs, tmp_path, monkeypatch):
    write_program(programs / "nvidia-smi", "echo 9.0; echo 8.0; echo 9.0")
    monkeypatch.setenv("CUDA_HOME", str(fake_toolkit(tmp_path / "cuda", "12.8.93")))
    options = ("--from-source", "--dry-run", "--cuda", "12.8")
    assert "GPUs:     8.0;9.0 " in build(*options, status=0)
    assert "GPUs:     9.0a;8.0+PTX " in build(*options, "--arch", "sm_90a, 80+ptx", status=0)
    assert "cannot compile for 12.0" in build(*options, "--arch", "12.0", status=1)


@pytest.mark.parametrize(
    ("processor", "cuda", "status", "saying"),
    [
        ("aarch64", "12.6", 0, "GPUs:     8.0;9.0 "),
        ("aarch64", "13.0", 0, "GPUs:     8.0;9.0;10.0;11.0;12.0+PTX "),
        ("x86_64", "13.0", 0, "GPUs:     7.5;8.0;8.6;9.0;10.0;12.0+PTX "),
        ("ppc64le", "12.4", 1, "Name the architectures with --arch"),
    ],
)
def test_default_architectures_follow_the_processor(
    build, programs, monkeypatch, processor, cuda, status, saying
):
    write_program(programs / "micromamba", "exit 1")
    monkeypatch.setattr(platform, "machine", lambda: processor)
    assert saying in build(*DRY_RUN, "--cuda", cuda, status=status)


@pytest.mark.parametrize(
    ("cuda", "arch"), [("13.0", "7.0"), ("12.6", "12.0"), ("12.8", "8.0a"), ("12.8", "10.0f")]
)
def test_impossible_architecture_is_refused_before_any_download(build, programs, cuda, arch):
    write_program(programs / "micromamba", "exit 1")
    text = build(*DRY_RUN, "--cuda", cuda, "--arch", f"9.0a,{arch}", status=1)
    assert f"cannot compile for {arch}." in text


@pytest.mark.parametrize(
    ("cuda", "files", "reason"),
    [
        ("12.4", ["include/cufile.h", "lib64/libcufile.so"], "PyPI has no cuFile"),
        ("12.8", ["include/cufile.h"], "has no cuFile"),
        ("12.8", ["lib64/libcufile.so"], "has no cuFile"),
        ("12.8", ["include/cufile.h", "lib64/libcufile.so"], None),
    ],
)
def test_missing_cufile_is_found_before_the_compile(
    build, tmp_path, monkeypatch, cuda, files, reason
):
    root = fake_toolkit(tmp_path / "cuda", f"{cuda}.1")
    write_files(root, dict.fromkeys(files, b""))
    monkeypatch.setenv("CUDA_HOME", str(root))
    monkeypatch.setenv("USE_CCACHE", "0")
    options = (*DRY_RUN, "--cuda", cuda, "--arch", "9.0")
    assert ("Leaving out cuFile" in build(*options, status=0)) == bool(reason)
    plan = Plan.make(cli.make_parser().parse_args(["build", *options]))
    assert build_variables(plan, Venv(tmp_path)).get("USE_CUFILE") == ("0" if reason else None)
    monkeypatch.setenv("USE_CUFILE", "1")
    assert (reason or "USE_CUFILE=1") in build(*options, status=1 if reason else 0)


def test_unfit_toolkits_are_passed_over(build, programs, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(fake_toolkit(tmp_path / "newer", "13.0.88")))
    bare = fake_toolkit(tmp_path / "bare", "12.8.93", headers=["cuda_runtime"])
    monkeypatch.setenv("PATH", f"{programs}:{bare / 'bin'}")
    fit = fake_toolkit(tmp_path / "cuda-12.8", "12.8.61")
    monkeypatch.setattr(toolkit, "_USUAL_FOLDERS", (f"{tmp_path}/cuda-{{cuda}}",))
    text = build("--from-source", "--dry-run", "--cuda", "12.8", "--arch", "9.0", status=0)
    assert "newer: it is CUDA 13.0.88" in text
    assert "bare: it lacks cublas_v2.h" in text
    assert f"CUDA 12.8.61 ({fit})" in text


def test_all_that_is_missing_is_reported_at_once(build, tree, empty_cache, monkeypatch):
    move_helper_to_submodule(tree)
    make_repository(tree)
    git(tree, "submodule", "deinit", "--all")
    (tree / FX).write_text("rewritten = True\n")
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.delenv("THREADFIX_IGNORE_RESOURCES")
    monkeypatch.setattr(Machine, "measure", lambda: Machine(cores=8, memory=GIB))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(2 * GIB))
    options = ("--source", tree, "--python", "3.99", "--out", tree / "setup.py" / "dist")
    text = build("--from-source", *options, status=1)
    for problem in (
        "flag/local.patch does not apply",
        "Submodules are empty: third_party/helper",
        "Python 3.99 was not found",
        "No compiler was found as no-such-compiler",
        "no CUDA 12.8 toolkit, and no micromamba",
        "1.0 GiB of memory is free",
        "has room for 2 GiB",
        "The wheel cannot be written",
    ):
        assert problem in text
    assert not empty_cache.exists()


def test_compiler_is_checked_against_nvcc(cuda_toolkit, build, programs, monkeypatch):
    future = write_program(programs / "g++-99", 'exec g++ -U__GNUC__ -D__GNUC__=99 "$@"')
    write_program(programs / "micromamba", "exit 1")
    monkeypatch.setenv("CUDAHOSTCXX", str(future))
    options = ("--from-source", "--cuda", "12.8")
    assert "it is gcc 99" in build(*options, status=1)
    monkeypatch.setenv("CUDA_HOME", str(cuda_toolkit.root))
    assert "unsupported GNU version" in build(*options, status=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((), "no torch was chosen"),
        (("--cuda", "12.1"), "Choose one with --torch"),
        (("--cuda", "12.8", "--arch", "hopper"), "not a GPU architecture"),
        (("--cuda", "12.8", "--arch", ""), "not a GPU architecture"),
        (("--cuda", "cpu", "--arch", "9.0"), "Leave out --arch"),
        (("--cuda", "cpu", "--jobs", "0"), "1 or more"),
        (("--cuda", "cpu", "--wheel", "torch.whl"), "--from-source uses none"),
        (("--cuda", "cpu", "--repo", "no such repository"), "give a mirror with --repo"),
        (("--source", "nowhere"), "is not a folder"),
        (("--source", "."), "is not PyTorch's source"),
    ],
)
def test_bad_options_are_refused(build, options, message):
    assert message in build("--from-source", *options, status=1)


def test_options_for_compiling_need_from_source(build):
    assert "Add --from-source" in build("--cuda", "12.8", "--dry-run", status=1)


def test_use_cuda_cannot_contradict_the_option(build, monkeypatch):
    monkeypatch.setenv("USE_CUDA", "off")
    assert "use --cuda cpu" in build("--from-source", "--cuda", "12.8", status=1)


def test_tree_of_another_release_keeps_its_version(build, tree):
    (tree / "version.txt").write_text("2.17.0a0\n")
    options = ("--from-source", "--dry-run", "--source", tree, "--cuda", "cpu")
    assert "has no series of its own" in build(*options, status=1)
    assert "torch 2.17.0a0+cpu" in build(*options, "--torch", "2.10.0", status=0)


def test_nccl_needs_make_and_a_clone(build, programs, tree, monkeypatch):
    write_program(programs / "micromamba", "exit 1")
    options = ("--from-source", "--dry-run", "--source", tree, "--cuda", "12.8")
    assert "clones it from https://github.com/NVIDIA/nccl" in build(*options, status=0)
    (programs / "make").unlink()
    (tree / "third_party/nccl").mkdir()
    text = build(*options, status=1)
    assert "make was not found" in text and "clones" not in text
    monkeypatch.setenv("USE_NCCL", "0")
    build(*options, status=0)


def test_build_is_told_which_nccl_to_take(tree, tmp_path, monkeypatch):
    monkeypatch.setenv("USE_CCACHE", "0")
    monkeypatch.setenv("DESIRED_CUDA", "cu130")
    plan = Plan.make(cli.make_parser().parse_args(["build", "--torch=2.10.0", "--cuda=12.6"]))
    assert build_variables(plan, Venv(tmp_path))["DESIRED_CUDA"] == "12.6"


def test_later_releases_need_more_of_the_toolchain(build, programs, tree, monkeypatch):
    write_program(programs / "micromamba", "exit 1")
    options = ("--from-source", "--dry-run", "--source", tree, "--torch", "2.10.0", "--cuda")
    compilers = {
        "cannot build a C++20": 'case "$1" in -std=c++20) exit 1;; esac; exec g++ "$@"',
        "needs gcc 11.3": 'case "$1" in -dM) echo "#define __GNUC__ 10";; *) exec g++ "$@";; esac',
    }
    for saying, script in compilers.items():
        monkeypatch.setenv("CXX", str(write_program(programs / "old-g++", script)))
        (tree / "version.txt").write_text("2.11.0a0\n")
        build(*options, "12.4", status=0)
        (tree / "version.txt").write_text("2.16.0a0\n")
        text = build(*options, "12.4", status=1)
        assert saying in text and "needs CUDA 12.6 or later" in text


def test_jobs_leave_room_for_flash_attention(build, programs, monkeypatch):
    write_program(programs / "micromamba", "exit 1")
    monkeypatch.setattr(Machine, "measure", lambda: Machine(cores=32, memory=48 * GIB))
    assert "Jobs:     6 " in build(*DRY_RUN, status=0)
    assert "Jobs:     16 " in build(*DRY_RUN, "--cuda", "cpu", status=0)
    monkeypatch.setenv("USE_FLASH_ATTENTION", "0")
    assert "Jobs:     16 " in build(*DRY_RUN, status=0)


def test_plan_names_the_maths_libraries_that_are_missing(build, programs, tmp_path, monkeypatch):
    def lacks():
        return re.findall(r"(\w+), so ", build(*DRY_RUN, status=0).partition("Lacks:")[2])

    write_program(programs / "micromamba", "exit 1")
    script = f'case "$1" in -print*) echo "libraries: ={tmp_path}/lib";; *) exec g++ "$@";; esac'
    monkeypatch.setenv("CXX", str(write_program(programs / "bare-g++", script)))
    monkeypatch.setattr(maths, "_USUAL_PREFIXES", ())
    for name in maths._PREFIX_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    assert lacks() == ["LAPACK", "MKL", "MAGMA"]
    write_files(tmp_path, {"lib/libopenblas.so": b"", "magma/lib/libmagma.a": b""})
    monkeypatch.setenv("MAGMA_HOME", str(tmp_path / "magma"))
    assert lacks() == ["MKL"]


def test_jobs_follow_a_containers_limits(tmp_path, monkeypatch):
    assert Machine(cores=64, memory=12 * GIB).jobs(None) == 4
    assert Machine(cores=2, memory=64 * GIB).jobs(None) == 2
    (tmp_path / "cpu.max").write_text("150000 100000\n")
    (tmp_path / "memory.max").write_text("1048576\n")
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    assert Machine.measure() == Machine(cores=1, memory=1048576)


def test_half_installed_prefix_is_installed_again(programs, tmp_path):
    prefix = conda.CondaPrefix(tmp_path / "prefixes/tool", ("tool",))
    write_program(programs / "micromamba", 'mkdir "$3" "$3/half"; echo no network >&2; exit 1')
    with pytest.raises(conda.ThreadfixError, match="no network"):
        prefix.install(hint="")
    assert not prefix.is_ready
    write_program(programs / "micromamba", 'mkdir "$3"')
    prefix.install(hint="")
    assert prefix.is_ready
    assert not (prefix.path / "half").exists()
