"""Copies of the miniature project in project/, and series of patches for it."""

import difflib
import json
import shutil
from pathlib import Path

from miniature import commit, git
from threadfix.system.cache import cache_root
from threadfix.wheels.request import running_python

# Read before each test gets an empty one: the toolkit is too large to download for every run.
REAL_CACHE = cache_root()
PROJECT = Path(__file__).with_name("project")
RELEASE = "2.10.0"
FX = "torch/fx/__init__.py"
STOCK = (PROJECT / FX).read_text()
FIXED = STOCK.replace("import types", "import threading").replace(
    "types.SimpleNamespace", "threading.local"
)

SCIKIT_BUILD = f"""
[build-system]
requires = ["scikit-build-core"]
build-backend = "scikit_build_core.build"

[project]
name = "torch"
version = "{RELEASE}+cpu"
"""


def copy_project(folder):
    return shutil.copytree(PROJECT, folder, ignore=shutil.ignore_patterns("__pycache__"))


def make_repository(folder):
    git(folder, "init")
    commit(folder, "Everything", {})
    return git(folder, "rev-parse", "HEAD")


def move_helper_to_submodule(tree):
    """The submodule lies beside `tree`, which names it by a relative URL."""
    helper = shutil.move(tree / "third_party/helper", tree.with_name("helper"))
    make_repository(helper)
    git(tree, "init")
    git(tree, "submodule", "add", "../helper", "third_party/helper")


def write_series(folder, fixed=FIXED, pinned="c" * 40):
    lines = difflib.unified_diff(
        STOCK.splitlines(True), fixed.splitlines(True), f"a/{FX}", f"b/{FX}"
    )
    (folder / "flag").mkdir(parents=True, exist_ok=True)
    (folder / "flag/local.patch").write_text(f"diff --git a/{FX} b/{FX}\n{''.join(lines)}")
    release = {
        "commit": pinned,
        "pypi_cuda": "12.8",
        "index_cuda": [],
        "pythons": [running_python()],
        "series": ["flag/local.patch"],
        "files": {},
    }
    manifest = {"format": 1, "revision": 1, "fixes": {}, "releases": {RELEASE: release}}
    (folder / "manifest.json").write_text(json.dumps(manifest))


def write_program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path
