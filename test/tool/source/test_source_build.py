"""The whole path, on the miniature project, with the real CMake, ninja, nvcc and package index."""

import json
import shutil
import signal
import time
from pathlib import Path

import pytest
from source_project import (
    FIXED,
    FX,
    SCIKIT_BUILD,
    STOCK,
    make_repository,
    move_helper_to_submodule,
    write_series,
)

from miniature import (
    TAG,
    Venv,
    assert_record_lists,
    git,
    output,
    read_wheel,
    snapshot,
    start_tool,
)


def finish(process):
    out, err = process.communicate()
    assert "Traceback" not in err.partition("error: ")[0]
    return process.returncode, out, err


def build(*options):
    status, out, err = finish(start_tool("build", "--from-source", *options))
    assert status == 0, err
    return Path(out.splitlines()[-1])


def failure(*options):
    status, out, err = finish(start_tool("build", "--from-source", *options))
    assert (status, out) == (1, ""), err
    assert not list(Path("dist").glob("*"))
    return err.partition("error: ")[2]


def provenance(files):
    (name,) = [name for name in files if name.endswith("threadfix/provenance.json")]
    return json.loads(files[name])


def compile_times(cache):
    return {path.name: path.stat().st_mtime_ns for path in cache.glob("source-builds/**/csrc/*.o")}


def gpu_code(toolkit, wheel, scratch):
    (scratch / "library.so").write_bytes(read_wheel(wheel)["torch/lib/libtorch.so"])
    listing = output(toolkit.root / "bin/cuobjdump", "--list-elf", scratch / "library.so")
    return {line.split(".")[-2] for line in listing.splitlines()}


def interrupt_at_gate(options, gate, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("MINIATURE_GATE", str(gate))
        process = start_tool("build", "--from-source", *options)
    while not (gate.exists() and gate.read_text().strip()):
        assert process.poll() is None, process.communicate()[1]
        time.sleep(0.05)
    process.send_signal(signal.SIGTERM)
    status, out, err = finish(process)
    assert (status, out) == (130, "")
    assert "Run the same command again" in err
    state = Path("/proc", gate.read_text().strip(), "stat")
    assert not state.exists() or ") Z " in state.read_text(), "a step of the build lives on"


def test_cuda_build_is_interrupted_and_resumed(
    cuda_toolkit, tree, patches, empty_cache, tmp_path, monkeypatch
):
    monkeypatch.setenv("CUDA_HOME", str(cuda_toolkit.root))
    head = make_repository(tree)
    with (tree / "torch/__init__.py").open("a") as file:
        file.write("edited = True\n")
    users_work = snapshot(tree)
    options = ("--source", tree, "--cuda", "12.8", "--out", "my wheels")

    interrupt_at_gate((*options, "--arch", "8.0"), tmp_path / "gate", monkeypatch)
    assert not list(Path("my wheels").glob("*"))
    early = compile_times(empty_cache)
    assert set(early) == {"early.cpp.o", "kernel.cu.o"}

    # The series changes meanwhile, which must reach the wheel and cost no compile.
    write_series(patches, fixed=FIXED + "revised = True\n")
    wheel = build(*options, "--arch", "8.0")
    assert early.items() < compile_times(empty_cache).items()
    assert snapshot(tree) == users_work

    assert wheel == tmp_path / "my wheels" / f"torch-2.10.0+cu128.threadfix1-{TAG}.whl"
    files = read_wheel(wheel)
    assert_record_lists(files)
    assert files[FX].decode() == FIXED + "revised = True\n"
    record = provenance(files)
    assert (record["method"], record["variant"]) == ("source", "cu128")
    assert record["base"]["commit"] == f"{head}-dirty"
    assert record["base"]["arch"] == "8.0"
    assert gpu_code(cuda_toolkit, wheel, tmp_path) == {"sm_80"}

    # A new setting reaches a folder that was configured without it.
    wheel = build(*options, "--arch", "9.0")
    assert gpu_code(cuda_toolkit, wheel, tmp_path) == {"sm_90"}

    shutil.rmtree(empty_cache)
    venv = Venv(tmp_path / "clean venv")
    venv.pip("install", wheel)
    code = "import torch; print(torch.edited, torch.ones(1) + 2, open('/proc/self/maps').read())"
    answer = output(venv.python, "-I", "-c", code)
    assert answer.startswith("True [3]")
    assert str(venv.site / "nvidia/cuda_runtime/lib/libcudart.so.12") in answer
    assert str(cuda_toolkit.root) not in answer


@pytest.fixture
def without_ccache(monkeypatch):
    monkeypatch.setenv("USE_CCACHE", "0")


def test_clone_with_a_submodule_builds_through_scikit_build_core(
    tree, patches, empty_cache, without_ccache
):
    (tree / "setup.py").unlink()
    (tree / "pyproject.toml").write_text(SCIKIT_BUILD)
    move_helper_to_submodule(tree)
    pinned = make_repository(tree)
    write_series(patches, pinned=pinned)
    (tree / "csrc/late.cpp").write_text("#error this is not the pinned commit\n")
    git(tree, "commit", "--all", "--message=Later")

    wheel = build("--repo", tree.name, "--cuda", "cpu", "--keep-version")

    assert wheel.name == f"torch-2.10.0+cpu-0threadfix1-{TAG}.whl"
    files = read_wheel(wheel)
    assert "torch/lib/libhelper.so" in files
    assert provenance(files)["base"]["commit"] == pinned
    assert provenance(files)["base"]["backend"] == "scikit_build_core.build"
    assert set(compile_times(empty_cache)) == {"early.cpp.o", "late.cpp.o"}


def test_broken_builds_give_no_wheel(tree, patches, without_ccache):
    options = ("--source", tree, "--cuda", "cpu")
    source = tree / "csrc/late.cpp"
    good = source.read_text()
    source.write_text(good + "int broken = undeclared_name;\n")
    message = failure(*options)
    assert "late.cpp:4" in message.splitlines()[2]
    assert "undeclared_name" in message.splitlines()[2]
    assert "ninja: build stopped" in Path(message.rpartition("log is ")[2].strip()).read_text()

    source.write_text(good)
    write_series(patches, fixed=STOCK + "harmless = True\n")
    assert "Detected that you are using FX" in failure(*options)
