"""The tool outside the checkout, and ./setup.sh before the tool exists."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import tomli
from packaging.requirements import Requirement
from packaging.version import Version

from miniature import ROOT, STATE, Venv, commit, git, output, read_wheel
from threadfix import __version__


@pytest.fixture
def project(fork, tmp_path):
    """A git repository of this project, with the miniature fork as its patches."""
    project = tmp_path / "the project"
    shutil.copytree(ROOT / "build", project / "build", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(fork, project / "patches")
    for name in ("pyproject.toml", "setup.sh", "LICENSE", ".gitignore", ".gitattributes"):
        shutil.copy(ROOT / name, project)
    git(project, "init")
    commit(project, "All", {})
    return project


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_tool_has_the_patches(tool, project, wheel, index, tmp_path, monkeypatch, source):
    monkeypatch.delenv("THREADFIX_PATCHES")
    if source == "wheel":  # By way of the sdist, as a distribution would.
        output(sys.executable, "-m", "hatchling", "build", "-t", "sdist", cwd=project)
        (sdist,) = project.glob("dist/*.tar.gz")
        output(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", sdist)
        (target,) = Path.cwd().glob("torch_threadfix-*.whl")
    else:
        target = f"git+{project.as_uri()}"
    venv = Venv(tmp_path / "tool", with_our_packages=True)
    venv.pip("install", "--no-deps", "--no-build-isolation", "--ignore-installed", target)
    shutil.rmtree(project)

    index.publish(wheel)
    threadfix = venv.path / "bin" / "threadfix"
    assert STATE in read_wheel(output(threadfix, "build", "--cuda", "12.8"))
    refused = subprocess.run([threadfix, "export", "."], capture_output=True, text=True)
    assert refused.returncode == 1 and "Clone the repository" in refused.stderr


def test_recipes_pin_this_version():
    pinned = re.findall(r"torch_threadfix-(.+?)-py3", (ROOT / "docs/install.md").read_text())
    assert set(pinned) == {__version__}


def test_windows_checkout_keeps_line_endings(project, tmp_path):
    git(tmp_path, "-c", "core.autocrlf=true", "clone", project, "clone")
    files = [tmp_path / "clone/setup.sh", *tmp_path.glob("clone/patches/**/*.*")]
    assert [path for path in files if b"\r" in path.read_bytes()] == []


def setup_sh(script, **env):
    env = {**os.environ, "THREADFIX_PYTHON": sys.executable, **env}
    result = subprocess.run([script, "list"], env=env, capture_output=True, text=True)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    return result.stderr


def test_setup_without_a_python(project):
    assert "is not Python 3.10 or later" in setup_sh(project / "setup.sh", THREADFIX_PYTHON="false")


def test_setup_through_a_link_without_packages_to_install(project, index, tmp_path):
    (tmp_path / "link").symlink_to(project / "setup.sh")
    assert "The first run needs a package index" in setup_sh(tmp_path / "link")


@pytest.fixture
def pinned_wheels():
    return [*ROOT.glob("build/requirements/*.whl"), *ROOT.glob("ci/gpu/wheels/*.whl")]


def pins(name):
    """Each pinned requirement of a file, with its hashes."""
    text = (ROOT / "build/requirements" / name).read_text().replace("\\\n", "")
    rows = (line.split("--hash=sha256:") for line in text.splitlines() if not line.startswith("#"))
    return {Requirement(row[0].strip()): set(map(str.strip, row[1:])) for row in rows}


def test_pins_have_hashes_and_meet_the_projects_requirements():
    project = tomli.loads((ROOT / "pyproject.toml").read_text())
    tool = project["project"]["dependencies"]
    dev = project["project"]["optional-dependencies"]["dev"] + project["build-system"]["requires"]
    for name, asked in (("tool.txt", tool), ("dev.txt", tool + dev)):
        assert all(hashes and not pin.url for pin, hashes in pins(name).items())
        versions = {pin.name: str(pin.specifier).removeprefix("==") for pin in pins(name)}
        for requirement in map(Requirement, asked):
            assert Version(versions[requirement.name]) in requirement.specifier, "Run ci/pin.sh."
    in_dev = {pin.name: hashes for pin, hashes in pins("dev.txt").items()}
    assert all(in_dev[pin.name] == hashes for pin, hashes in pins("tool.txt").items())


def test_kept_wheels_have_the_pinned_hashes(pinned_wheels):
    wanted = {pin.name: hashes for pin, hashes in pins("tool.txt").items()}
    found = {w.name.partition("-")[0]: hashlib.sha256(w.read_bytes()) for w in pinned_wheels}
    assert len(pinned_wheels) == len(wanted)
    assert all(found[name].hexdigest() in hashes for name, hashes in wanted.items())


def test_setup_refuses_a_package_that_differs_from_its_pin(project, index, pinned_wheels, tmp_path):
    for wheel in pinned_wheels:
        copy = Path(shutil.copy(wheel, tmp_path))
        if wheel.name.startswith("unidiff"):
            with zipfile.ZipFile(copy, "a") as archive:
                archive.writestr("unidiff/extra.py", "")
        index.publish(copy)
    assert "DO NOT MATCH THE HASHES" in setup_sh(project / "setup.sh")


def test_setup_with_no_room_does_not_blame_the_network(project, index, pinned_wheels):
    for wheel in pinned_wheels:
        index.publish(wheel)
    limited = project / "limited.sh"
    limited.write_text('#!/bin/bash\nulimit -f 50\nexec "${0%/*}/setup.sh" "$@"\n')
    limited.chmod(0o755)
    message = setup_sh(limited, PYTHONDONTWRITEBYTECODE="1")
    assert "pip" in message and "Raise `ulimit -f`" in message and "network" not in message


def test_setup_refuses_a_changed_pip(project):
    (wheel,) = project.glob("build/requirements/pip-*.whl")
    wheel.write_bytes(wheel.read_bytes()[:-1])
    assert "does not have the hash" in setup_sh(project / "setup.sh")


@pytest.mark.parametrize("where", ["variable", "environment's pip.conf"])
def test_setup_uses_pips_index_and_credentials(
    project, index, pinned_wheels, tmp_path, monkeypatch, where
):
    for wheel in pinned_wheels:
        index.publish(wheel, "private")
    index.require_login("user", "se@cret")
    url = index.url.replace("//", "//user:se%40cret@") + "/private"
    output(sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare")
    if where == "variable":
        monkeypatch.setenv("PIP_INDEX_URL", url)
    else:
        (tmp_path / "bare/pip.conf").write_text(f"[global]\nindex-url = {url}\n")
        (tmp_path / "empty.conf").touch()  # Unlike /dev/null, it lets pip read the other files.
        monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "empty.conf"))
        monkeypatch.delenv("PIP_INDEX_URL")
    (tmp_path / "constraints.txt").write_text("packaging<20")
    monkeypatch.setenv("PIP_CONSTRAINT", str(tmp_path / "constraints.txt"))
    monkeypatch.setenv("THREADFIX_PYTHON", str(tmp_path / "bare/bin/python"))

    assert "usage: threadfix" in output(project / "setup.sh", "--help")
    assert any("unidiff" in path for path in index.downloads)
    index.requests.clear()
    output(project / "setup.sh", "--help")
    assert index.requests == []


def test_tool_never_imports_torch(wheel, venv, tool):
    venv.install(wheel)
    code = (
        "import sys, threadfix.cli; sys.path.append(sys.argv[1]); "
        "threadfix.cli.main(['install', sys.argv[2]]); print('torch' in sys.modules)"
    )
    lines = output(sys.executable, "-c", code, venv.site, venv.path).splitlines()
    assert lines[0].startswith("Patched") and lines[1] == "False"
