import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

import miniature
from local_index import LocalIndex
from threadfix import cli
from threadfix.wheels import download


@dataclass(frozen=True)
class Outcome:
    status: int
    out: str
    err: str

    @property
    def wheel(self):
        return Path(self.out.splitlines()[-1])


class Tool:
    """The command line, run in this process. An uncaught exception fails the test."""

    def __init__(self, capture):
        self._capture = capture

    def run(self, *arguments):
        self._capture.readouterr()
        status = cli.main([os.fspath(argument) for argument in arguments])
        return Outcome(status, *self._capture.readouterr())

    def succeeds(self, *arguments):
        outcome = self.run(*arguments)
        assert outcome.status == 0, outcome.out + outcome.err
        return outcome

    def refuses(self, *arguments, saying):
        outcome = self.run(*arguments)
        assert outcome.status == 1, outcome.out + outcome.err
        assert saying in outcome.err.partition("error: ")[2]
        return outcome


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("THREADFIX_CACHE_DIR", str(tmp_path / "the cache"))
    for variable in ("THREADFIX_PATCHES", "VIRTUAL_ENV", "CONDA_PREFIX"):
        monkeypatch.delenv(variable, raising=False)
    return tmp_path / "the cache"


@pytest.fixture(scope="session")
def repositories(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repositories")
    return {v: miniature.patched_repository(folder / v, v) for v in miniature.PYPI_CUDA}


@pytest.fixture(scope="session")
def pristine_fork(tmp_path_factory, repositories):
    return miniature.make_fork(tmp_path_factory.mktemp("fork") / "patches", repositories.values())


@pytest.fixture
def fork(empty_cache, pristine_fork, tmp_path, monkeypatch):
    """The miniature fork's patches/, which the tool uses in place of the real one."""
    folder = shutil.copytree(pristine_fork, tmp_path / "patches")
    monkeypatch.setenv("THREADFIX_PATCHES", str(folder))
    return folder


@pytest.fixture
def index(tmp_path, monkeypatch):
    """An empty index that is all that pip knows of. It stands in for PyTorch's own, too."""
    server = LocalIndex(tmp_path / "index")
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_INDEX_URL", f"{server.url}/simple")
    monkeypatch.setenv("PIP_RETRIES", "1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(download, "PYTORCH_INDEX", f"{server.url}/whl")
    yield server
    server.close()


@pytest.fixture
def tool(fork, index, tmp_path, monkeypatch, capfd):
    """The tool, with the miniature fork, in an empty working folder with a space in its name."""
    (tmp_path / "work dir").mkdir()
    monkeypatch.chdir(tmp_path / "work dir")
    return Tool(capfd)


@pytest.fixture
def wheel(tmp_path):
    return miniature.make_wheel(tmp_path / "official wheels", build="3")


@pytest.fixture
def venv(tmp_path, index):
    return miniature.Venv(tmp_path / "my venv")
