"""Turn the options and the state of the machine into a plan, changing nothing."""

import argparse
import os
import shlex
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from threadfix.series.manifest import Manifest, Release
from threadfix.series.release_name import chosen_variant
from threadfix.series.series import Series
from threadfix.series.tier import FULL
from threadfix.series.variant import CPU, Variant
from threadfix.source.architectures import Architectures
from threadfix.source.clone import PYTORCH_REPOSITORY, Clone
from threadfix.source.compiler import Compilers
from threadfix.source.interpreter import Interpreter
from threadfix.source.machine import GIB, Machine
from threadfix.source.maths import missing_maths
from threadfix.source.nccl import NCCL_REPOSITORY, clones_nccl
from threadfix.source.pins import pinned_triton
from threadfix.source.switches import is_off, user_switches
from threadfix.source.toolkit import Toolkit, cached_prefix, find_toolkit
from threadfix.source.tree import Tree
from threadfix.system.cache import cache_path
from threadfix.system.errors import ThreadfixError
from threadfix.wheels.request import default_release, parse_python, running_python


@dataclass(frozen=True)
class Plan:
    series: Series
    source: Tree | Clone
    variant: Variant
    python: str
    interpreter: Interpreter | None
    compilers: Compilers
    toolkit: Toolkit | None  # None for a CPU build, and until a missing one is set up.
    architectures: Architectures | None  # None for a CPU build.
    machine: Machine
    jobs: int

    @classmethod
    def make(cls, args: argparse.Namespace) -> "Plan":
        manifest = Manifest.load()
        tree = Tree.open(args.source) if args.source else None
        python = parse_python(args.python) if args.python else running_python()
        release = _release(manifest, args, tree, python)
        variant = chosen_variant(args.torch, args.cuda) or release.pypi_variant
        cuda = variant.cuda
        if not cuda and variant != CPU:
            raise ThreadfixError(
                f"--from-source cannot compile for {variant}.",
                "Choose a CUDA version or cpu with --cuda, or use `install`.",
            )
        if cuda and is_off("USE_CUDA"):
            raise ThreadfixError(
                f"USE_CUDA turns CUDA off, but the build is for {variant}.",
                "Unset USE_CUDA, or use --cuda cpu.",
            )
        if args.arch is not None and not cuda:
            raise ThreadfixError("a CPU build has no GPU architecture.", "Leave out --arch.")
        machine = Machine.measure()
        return cls(
            series=Series.load(manifest, release, args.tier),
            source=tree or Clone.of(args.repo or PYTORCH_REPOSITORY, release.commit),
            variant=variant,
            python=python,
            interpreter=Interpreter.find(python),
            compilers=Compilers.find(),
            architectures=Architectures.choose(args.arch, cuda, release.version) if cuda else None,
            toolkit=find_toolkit(cuda) if cuda else None,
            machine=machine,
            jobs=_jobs(args.jobs) or machine.jobs(cuda),
        )

    @property
    def version(self) -> str:
        """The version to compile in. A tree from another line of releases keeps its own."""
        version = Version(self.series.release.version)
        if isinstance(self.source, Tree) and self.source.version.release[:2] != version.release[:2]:
            version = self.source.version
        return f"{version.public}+{self.variant.label}"

    @property
    def clones_nccl(self) -> bool:
        return clones_nccl(self.version, self.variant.cuda, self.source)

    @property
    def folder(self) -> Path:
        """Where the build runs. The same release, CUDA and Python always resume there."""
        python = self.python.replace(".", "")
        name = f"{self.series.release.version}-{self.variant.label}-cp{python}"
        return cache_path("source-builds") / name

    @property
    def mirror(self) -> Path:
        return self.folder / "pytorch"

    @property
    def log(self) -> Path:
        return self.folder / "build.log"

    def describe(self) -> str:
        source, machine = self.source, self.machine
        rows = {
            "Build": f"torch {self.version}, patches: {len(self.series.patches)}",
            "Source": f"a copy of {source.folder} ({source.backend})"
            if isinstance(source, Tree)
            else f"{source.public_url} at {source.commit}",
            "Python": f"{self.python} ({self.interpreter.path if self.interpreter else 'missing'})",
            "Compiler": f"{self.compilers.describe()} ({self.compilers.cxx})",
        }
        if self.series.tier != FULL:
            note = "" if self.series.patches else ", from which this release needs nothing"
            rows["Tier"] = f"{self.series.tier}{note}"
        if self.variant.cuda and self.architectures:
            rows["Toolkit"] = (
                f"CUDA {self.toolkit.version()} ({self.toolkit.root})"
                if self.toolkit
                else f"from conda-forge, into {cached_prefix(self.variant.cuda).path}"
            )
            rows["GPUs"] = f"{self.architectures} ({self.architectures.reason})"
            tree = source.folder if isinstance(source, Tree) else None
            unknown = "no version is known, so install it yourself for Inductor"
            rows["Triton"] = pinned_triton(tree, self.series.release) or unknown
        if missing := list(missing_maths(self.compilers, self.variant.cuda)):
            heading = "these were not found, and the official wheels have them:"
            rows["Lacks"] = f"\n{'':<12}".join([heading, *missing])
        if self.clones_nccl:
            rows["NCCL"] = f"PyTorch's build clones it from {NCCL_REPOSITORY}"
        rows["Jobs"] = f"{self.jobs} ({machine.cores} cores, {machine.memory / GIB:.0f} GiB free)"
        if switches := user_switches():
            rows["Switches"] = shlex.join(f"{name}={value}" for name, value in switches.items())
        rows["Folder"] = f"{self.folder}{' (resuming)' if self.log.exists() else ''}"
        return "\n".join(f"{name + ':':<10}{value}" for name, value in rows.items())


def _release(
    manifest: Manifest, args: argparse.Namespace, tree: Tree | None, python: str
) -> Release:
    if args.torch:
        return manifest.release(args.torch)
    if tree:
        if tree.version.base_version not in manifest.releases:
            raise ThreadfixError(
                f"{tree.folder} is torch {tree.version}, which has no series of its own.",
                f"Try another release's with --torch: {', '.join(manifest.releases)}.",
            )
        return manifest.release(tree.version.base_version)
    if not args.cuda:
        raise ThreadfixError("no torch was chosen.", "Give --cuda 12.8, --torch or --source.")
    variant = Variant.parse(args.cuda)
    if not any(variant in release.variants for release in manifest.releases.values()):
        raise ThreadfixError(
            f"no release is the default for {variant}.",
            f"Choose one with --torch: {', '.join(manifest.releases)}.",
        )
    return default_release(manifest, variant, python)


def _jobs(option: str | None) -> int | None:
    origin, text = "--jobs", option
    if text is None:
        origin, text = "MAX_JOBS", os.environ.get("MAX_JOBS") or None
    if text is None:
        return None
    if not text.isdecimal() or int(text) < 1:
        raise ThreadfixError(f"{origin} is {text!r}.", "Give a whole number, 1 or more.")
    return int(text)
