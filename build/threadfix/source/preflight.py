"""Find, in a few seconds, everything that would stop a build some hours in."""

import os
import shutil
import textwrap
from collections.abc import Iterator
from pathlib import Path

from packaging.version import Version

from threadfix.source.conda import INSTALL_HINT, find_installer
from threadfix.source.cufile import why_no_cufile
from threadfix.source.machine import GIB, memory_per_job, room_for
from threadfix.source.nccl import compiles_nccl
from threadfix.source.needs import Needs
from threadfix.source.plan import Plan
from threadfix.source.switches import is_off
from threadfix.source.tree import Tree
from threadfix.system.errors import ThreadfixError
from threadfix.system.progress import say

# Estimates for a default configuration. The disk holds sources, objects, ccache's copy of them,
# the wheel in three forms and the environment that it is checked in.
_MEMORY = 5 * GIB
_CPU_DISK = 15 * GIB
_CUDA_DISK = 30 * GIB
_OVERRIDE = "THREADFIX_IGNORE_RESOURCES"


def require_ready(plan: Plan, out: Path) -> None:
    problems = [
        *_source(plan),
        *_python(plan),
        *_programs(plan),
        *_compilers(plan),
        *_toolkit(plan),
        *_cufile(plan),
        *_resources(plan),
        *_output(out),
    ]
    if problems:
        items = (f"- {textwrap.indent(str(problem), '  ').lstrip()}" for problem in problems)
        raise ThreadfixError("the build cannot start:\n" + "\n".join(items))


def _source(plan: Plan) -> Iterator[ThreadfixError]:
    if not isinstance(plan.source, Tree):
        return
    if plan.source.folder.is_relative_to(plan.folder.resolve()):
        yield ThreadfixError(
            f"{plan.source.folder} is in the folder that the build overwrites.",
            "Copy it somewhere else, and give that as --source.",
        )
    try:
        plan.source.change(plan.series)
    except ThreadfixError as error:
        yield error
    # PyTorch skips its own check in the same case.
    if not os.environ.get("USE_SYSTEM_LIBS") and (empty := plan.source.empty_submodules()):
        yield ThreadfixError(
            f"Submodules are empty: {textwrap.shorten(', '.join(empty), 100)}.",
            f"Run `git submodule update --init --recursive` in {plan.source.folder}.",
        )


def _python(plan: Plan) -> Iterator[ThreadfixError]:
    if plan.interpreter is None:
        yield ThreadfixError(
            f"Python {plan.python} was not found.", f"Put python{plan.python} on PATH."
        )
    elif not plan.interpreter.has_headers:
        yield ThreadfixError(
            f"{plan.interpreter.path} has no Python.h.",
            f"Install its headers (python{plan.python}-dev on Debian and Ubuntu).",
        )


def _programs(plan: Plan) -> Iterator[ThreadfixError]:
    if compiles_nccl(plan.variant.cuda) and not shutil.which("make"):
        yield ThreadfixError(
            "make was not found, and PyTorch's build compiles NCCL with it.",
            "Install make, or set USE_NCCL=0.",
        )
    if (plan.clones_nccl or not isinstance(plan.source, Tree)) and not shutil.which("git"):
        yield ThreadfixError(
            "git was not found, and there are sources to clone.",
            "Install git, or give --source a tree that has third_party/nccl.",
        )


def _compilers(plan: Plan) -> Iterator[ThreadfixError]:
    compilers, cuda = plan.compilers, plan.variant.cuda
    needs = Needs.of(plan.version)
    if cuda and Version(cuda) < needs.cuda:
        yield ThreadfixError(
            f"torch {plan.version} needs CUDA {needs.cuda} or later.",
            "Choose a later --cuda, or an earlier --torch.",
        )
        cuda = None
    if missing := compilers.missing():
        yield ThreadfixError(
            f"No compiler was found as {', '.join(missing)}.",
            "Install gcc and g++, or name one program in each of CC and CXX.",
        )
    elif failure := compilers.failure_alone(needs.standard):
        yield ThreadfixError(
            f"{compilers.cxx} cannot build a C++{needs.standard} program:\n{failure}",
            "Name another compiler in CC and CXX.",
        )
    elif compilers.is_gcc_before(needs.gcc):
        yield ThreadfixError(
            f"{compilers.cxx} is {compilers.describe()}, and the C++{needs.standard} of torch "
            f"{plan.version} needs gcc {needs.gcc} or later.",
            "Name another compiler in CC and CXX.",
        )
    elif cuda and (
        failure := compilers.failure_under(plan.toolkit, needs.standard)
        if plan.toolkit
        else compilers.too_new_for(cuda)
    ):
        yield ThreadfixError(
            f"CUDA {cuda} does not work with {compilers.cuda_host}:\n{failure}",
            "Name a compiler that it supports in CC and CXX, and unset CUDAHOSTCXX.",
        )


def _toolkit(plan: Plan) -> Iterator[ThreadfixError]:
    if plan.architectures is None:
        return
    if unknown := plan.architectures.unknown_to(plan.variant.cuda or "0"):
        yield ThreadfixError(
            f"{plan.variant} cannot compile for {', '.join(unknown)}.",
            "Choose another --cuda, or another --arch.",
        )
    elif plan.toolkit:
        supported = plan.toolkit.architectures()
        if unknown := plan.architectures.missing_from(supported):
            yield ThreadfixError(
                f"{plan.variant} cannot compile for {', '.join(unknown)}.",
                f"Choose another --cuda, or an --arch among {', '.join(supported)}.",
            )
    if not plan.toolkit and find_installer() is None:
        yield ThreadfixError(
            f"There is no {plan.variant} toolkit, and no micromamba to set one up with.",
            f"{INSTALL_HINT} Or install the toolkit and set CUDA_HOME.",
        )


def _cufile(plan: Plan) -> Iterator[ThreadfixError]:
    reason = why_no_cufile(plan)
    if reason and "USE_CUFILE" not in os.environ:
        say(f"Leaving out cuFile (torch.cuda.gds): {reason}.")
    elif reason and not is_off("USE_CUFILE"):
        yield ThreadfixError(
            f"USE_CUFILE asks for cuFile, but {reason}.",
            "Unset USE_CUFILE, or use a CUDA 12.6 or later that has it.",
        )


def _resources(plan: Plan) -> Iterator[ThreadfixError]:
    if os.environ.get(_OVERRIDE):
        return
    anyway = f"{_OVERRIDE}=1 tries anyway."
    memory = max(_MEMORY, memory_per_job(plan.variant.cuda))
    if plan.machine.memory < memory:
        yield ThreadfixError(
            f"{plan.machine.memory / GIB:.1f} GiB of memory is free, and the largest files "
            f"take about {memory // GIB} GiB to compile.",
            f"Free some, or use a larger machine. {anyway}",
        )
    disk = _CUDA_DISK if plan.variant.cuda else _CPU_DISK
    if (room := room_for(plan.folder, disk)) < disk:
        yield ThreadfixError(
            f"{plan.folder} has room for {room / GIB:.0f} GiB, and the build takes about "
            f"{disk // GIB} GiB.",
            f"Free some space, or set THREADFIX_CACHE_DIR to a larger disk. {anyway}",
        )


def _output(out: Path) -> Iterator[ThreadfixError]:
    existing = next(path for path in (out.absolute(), *out.absolute().parents) if path.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        yield ThreadfixError(f"The wheel cannot be written to {out}.", "Choose another --out.")
