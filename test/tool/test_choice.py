"""Which torch the options and the active environment choose."""

import dataclasses

import pytest

from miniature import TAG, make_wheel
from threadfix.commands import active
from threadfix.source import command as source


@pytest.fixture
def cu128(index, tmp_path):
    """2.11.0 for a CUDA that is not PyPI's. 2.10.0, which has that CUDA there, is on offer too."""
    index.publish(make_wheel(tmp_path, "2.10.0"))
    index.publish(wheel := make_wheel(tmp_path, "2.11.0", cuda="12.8", local="cu128"))
    return wheel


@pytest.fixture
def activate(venv, monkeypatch):
    monkeypatch.setenv("VIRTUAL_ENV", str(venv.path))
    return venv.install


@pytest.fixture
def plan(tool, monkeypatch):
    monkeypatch.setattr(source, "require_ready", lambda plan, out: None)
    return lambda *options: tool.succeeds("build", "--from-source", "--dry-run", *options).out


@pytest.mark.parametrize("name", ["2.11.0+cu128", "v2.11+CU128", "2.11.0+cu128.threadfix1.minimal"])
def test_label_names_the_build(tool, cu128, plan, name):
    built = tool.succeeds("build", "--torch", name).wheel
    assert built.name == f"torch-2.11.0+cu128.threadfix1-{TAG}.whl"
    assert "torch 2.11.0+cu128" in plan("--torch", name, "--arch", "9.0")


def test_every_command_takes_a_label(tool, cu128, venv):
    name = "2.11.0+cu128"
    tool.succeeds("build", "--wheel", cu128, "--torch", name, "--cuda", "12.8")
    tool.succeeds("check", "--wheel", cu128, "--torch", name)
    tool.succeeds("checkout", name, "tree", "--wheel", cu128)
    tool.succeeds("diff", "--wheel", cu128, "--torch", name, "--as", name)
    tool.succeeds("install", venv.path, "--torch", name)
    assert venv.uv("freeze") == f"torch=={name}.threadfix1"
    tool.succeeds("install", venv.path, "--torch", name)
    tool.refuses("install", venv.path, "--torch", "2.11+cpu", saying=f"{name}, not 2.11.0+cpu")


@pytest.mark.parametrize(
    ("options", "saying"),
    [
        (["2.11.0+cu128", "--cuda", "13.0"], "is for CUDA 12.8, and --cuda for CUDA 13.0"),
        (["2.11.0+cu12"], "+cu12 is not one of PyTorch's builds"),
        (["2.11.0+rocm6.4", "--from-source"], "cannot compile for ROCM6.4"),
    ],
)
def test_label_is_never_ignored(tool, options, saying):
    tool.refuses("build", "--torch", *options, saying=saying)


@pytest.mark.parametrize("options", [[], ["--cuda", "12.8"]])
def test_build_keeps_the_active_release(tool, cu128, activate, plan, options):
    activate(cu128)
    built = tool.succeeds("build", *options)
    assert built.wheel.name.startswith("torch-2.11.0+cu128.")
    assert "Keeping the active environment's torch 2.11.0" in built.err
    assert "torch 2.11.0+cu128" in plan(*options, "--arch", "9.0")
    assert tool.succeeds("build", "--torch", "2.10").wheel.name.startswith("torch-2.10.0+")


def test_build_keeps_the_active_python(tool, cu128, activate, index, tmp_path, monkeypatch):
    activate(cu128)
    other = dataclasses.replace(active.Environment.find(None), python_version="3.13t")
    monkeypatch.setattr(active.Environment, "find", lambda name: other)
    tag = f"cp313-cp313t-{TAG.rpartition('-')[2]}"
    index.publish(make_wheel(tmp_path, "2.11.0", cuda="12.8", local="cu128", tag=tag))
    assert tool.succeeds("build", "--cuda", "12.8").wheel.name.endswith(f"{tag}.whl")


def test_active_release_that_has_no_such_wheel(tool, cu128, activate, tmp_path):
    activate(cu128)
    tool.refuses("build", "--cuda", "11.8", saying="Use --cuda 13.0, choose --torch 2.9.0, or")
    activate(make_wheel(tmp_path, "2.5.0"))
    tool.refuses("build", "--cuda", "12.8", saying="Choose another with --torch")


def test_active_environment_without_torch_changes_nothing(tool, cu128, activate, monkeypatch):
    assert tool.succeeds("build", "--cuda", "12.8").wheel.name.startswith("torch-2.10.0+")
    monkeypatch.setenv("VIRTUAL_ENV", "deleted")
    assert tool.succeeds("build", "--cuda", "12.8").wheel.name.startswith("torch-2.10.0+")
