"""The options of `build --from-source`, and its steps."""

import argparse
import dataclasses
import shutil
from pathlib import Path

from threadfix.source.backend import compile_wheel
from threadfix.source.build_tools import prepare_build_tools
from threadfix.source.clone import Clone
from threadfix.source.cudnn import cudnn_build_requirements
from threadfix.source.mirror import update_mirror
from threadfix.source.plan import Plan
from threadfix.source.preflight import require_ready
from threadfix.source.relocate import relocate_wheel
from threadfix.source.switches import user_switches
from threadfix.source.toolkit import install_toolkit
from threadfix.source.tree import Tree
from threadfix.source.variables import build_variables
from threadfix.source.verify import verify_wheel
from threadfix.system.cache import cache_dir
from threadfix.system.errors import ThreadfixError
from threadfix.system.files import replacing
from threadfix.system.locking import exclusive
from threadfix.system.progress import say
from threadfix.wheels.repack import label_compiled_wheel
from threadfix.wheels.wheel import TorchWheel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("compiling from source")
    group.add_argument(
        "--from-source", action="store_true", help="compile all of PyTorch, which takes hours"
    )
    origin = group.add_mutually_exclusive_group()
    origin.add_argument(
        "--source", type=Path, metavar="DIR", help="compile a copy of this tree, git or not"
    )
    origin.add_argument("--repo", metavar="URL", help="clone from here (default: PyTorch's)")
    group.add_argument(
        "--arch", metavar="LIST", help="9.0 or 8.0,9.0+PTX (default: this machine's GPUs)"
    )
    group.add_argument("--jobs", metavar="N", help="default: from the cores and the memory")
    group.add_argument("--dry-run", action="store_true", help="print and check the plan, and stop")


def reject_options(args: argparse.Namespace) -> None:
    """For a build that is not from source: refuse the options that it would ignore."""
    for name in ("source", "repo", "arch", "jobs", "dry_run"):
        if getattr(args, name) not in (None, False):
            option = "--" + name.replace("_", "-")
            raise ThreadfixError(
                f"{option} is only for compiling.", f"Add --from-source, or leave out {option}."
            )


def run(args: argparse.Namespace) -> Path | None:
    """Compile the wheel and return its path. A dry run returns None."""
    for option, value in (("--wheel", args.wheel), ("--index-url", args.index_url)):
        if value:
            raise ThreadfixError(
                f"{option} names an official wheel, and --from-source uses none.",
                "Leave out one of the two.",
            )
    plan = Plan.make(args)
    (print if args.dry_run else say)(plan.describe())
    require_ready(plan, args.out)
    if args.dry_run:
        return None

    if plan.variant.cuda and plan.toolkit is None:
        plan = dataclasses.replace(plan, toolkit=install_toolkit(plan.variant.cuda))
        require_ready(plan, args.out)
    if isinstance(plan.source, Clone):
        plan.source.fetch()
    with exclusive(cache_dir("source-builds", plan.folder.name)):
        return _build(plan, Tree.open(plan.source.folder), args)


def _build(plan: Plan, tree: Tree, args: argparse.Namespace) -> Path:
    assert plan.interpreter is not None
    change, base = tree.change(plan.series), _describe_base(plan, tree)
    say(f"Copying the sources, with the patches, to {plan.mirror}")
    update_mirror(tree, change, plan.mirror)
    cudnn = cudnn_build_requirements(
        plan.variant.cuda, tree.folder, plan.series.release, plan.architectures
    )
    venv = prepare_build_tools(plan.folder / "venv", plan.interpreter, tree, cudnn)

    scratch = plan.folder / "scratch"
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    compiled = compile_wheel(plan, tree, venv, build_variables(plan, venv), scratch)
    relocated = TorchWheel.open(relocate_wheel(compiled, plan, venv, scratch))
    wheel = label_compiled_wheel(
        relocated,
        plan.series,
        change,
        scratch,
        base=base,
        keep_version=args.keep_version,
        label_series=args.label_series,
    )
    verify_wheel(wheel, plan.variant, plan.interpreter, scratch / "venv")

    target: Path = args.out.absolute() / wheel.name
    with replacing(target) as partial:
        shutil.move(wheel, partial)
    shutil.rmtree(scratch)
    return target


def _describe_base(plan: Plan, tree: Tree) -> dict[str, str]:
    """What the provenance says was compiled, and how. It names no folder of this machine."""
    base = {
        "commit": tree.commit(),
        "backend": tree.backend,
        "compiler": plan.compilers.describe(),
        "nvcc": plan.toolkit.version() if plan.toolkit else None,
        "arch": str(plan.architectures or ""),
        "switches": " ".join(f"{name}={value}" for name, value in user_switches().items()),
    }
    return {key: value for key, value in base.items() if value}
