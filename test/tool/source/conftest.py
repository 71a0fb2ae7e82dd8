import os
import shutil

import pytest
from source_project import REAL_CACHE, copy_project, write_series

from threadfix.source.conda import find_installer
from threadfix.source.toolkit import find_toolkit, install_toolkit


@pytest.fixture(scope="session")
def cuda_toolkit():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("THREADFIX_CACHE_DIR", str(REAL_CACHE))
        if found := find_toolkit("12.8"):
            return found
        if not find_installer():
            pytest.skip("needs micromamba or a CUDA 12.8 toolkit")
        return install_toolkit("12.8")


@pytest.fixture(autouse=True)
def plain_settings(monkeypatch):
    settings = ("USE_", "CUDA", "CUDNN_", "CMAKE_", "CCACHE_", "TORCH_CUDA_", "MAX_JOBS")
    for name in [name for name in os.environ if name.startswith(settings)]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("THREADFIX_IGNORE_RESOURCES", "1")
    monkeypatch.setenv("USE_CUDNN", "0")
    # git refuses submodules with local paths unless it is told otherwise.
    monkeypatch.setenv("GIT_CONFIG_COUNT", "1")
    monkeypatch.setenv("GIT_CONFIG_KEY_0", "protocol.file.allow")
    monkeypatch.setenv("GIT_CONFIG_VALUE_0", "always")


@pytest.fixture
def patches(empty_cache, tmp_path, monkeypatch):
    write_series(tmp_path / "series")
    monkeypatch.setenv("THREADFIX_PATCHES", str(tmp_path / "series"))
    return tmp_path / "series"


@pytest.fixture
def tree(patches, tmp_path, monkeypatch):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    monkeypatch.chdir(tmp_path)
    return copy_project(tmp_path / "my pytorch")
