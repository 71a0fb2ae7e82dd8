"""Print what `install` would change, as a unified diff for `patch -p1` in site-packages."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from threadfix.commands.options import (
    add_as_release,
    add_environment,
    add_tier,
    note_if_empty,
    require_match,
)
from threadfix.installed.change import fit_for, planned_change, refuse_edits
from threadfix.installed.distribution import Distribution
from threadfix.installed.environment import Environment
from threadfix.installed.state import inspect
from threadfix.series.edit import Edit
from threadfix.series.manifest import Manifest
from threadfix.series.series import Change
from threadfix.series.tier import FULL
from threadfix.system.errors import ThreadfixError
from threadfix.system.files import read_files
from threadfix.system.progress import say
from threadfix.wheels.download import wheel_for_sources
from threadfix.wheels.fit import Fit
from threadfix.wheels.wheel import TorchWheel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_environment(parser)
    parser.add_argument(
        "--torch", metavar="RELEASE", help="with no VENV, compare with this official release"
    )
    parser.add_argument("--wheel", type=Path, metavar="FILE", help="compare with this wheel")
    add_tier(parser, keeps=True)
    add_as_release(parser)
    parser.add_argument("--stat", action="store_true", help="only count the changed lines")
    parser.set_defaults(cuda=None)


def run(args: argparse.Namespace) -> int:
    if args.venv and args.wheel:
        raise ThreadfixError("both VENV and --wheel name a torch.", "Leave out one of the two.")
    of_wheel = args.venv is None and (args.torch or args.wheel)
    change = (_of_wheel if of_wheel else _of_environment)(Manifest.load(), args)
    edits = [
        Edit.between(path, change.before.get(path), change.after.get(path))
        for path in change.paths
        if change.before.get(path) != change.after.get(path)
    ]
    if args.stat:
        print(_stat(edits))
    else:
        sys.stdout.buffer.writelines(edit.text for edit in edits)
    sys.stdout.flush()
    return 0


def _of_wheel(manifest: Manifest, args: argparse.Namespace) -> Change:
    if args.wheel:
        wheel = TorchWheel.open(args.wheel)
        require_match(args, wheel.path.name, wheel.release, wheel.variant)
    else:
        wheel = wheel_for_sources(manifest, manifest.release(args.torch).version, [])
    fit = Fit.choose(manifest, wheel.release, args.as_release, wheel.read, args.tier or FULL)
    note_if_empty(fit.series)
    return fit.apply(wheel.read(fit.series.paths), wheel.path.name)


def _of_environment(manifest: Manifest, args: argparse.Namespace) -> Change:
    with Distribution.unchanging(Environment.find(args.venv).require_torch()) as torch:
        return _of_installed(manifest, torch, args)


def _of_installed(manifest: Manifest, torch: Distribution, args: argparse.Namespace) -> Change:
    require_match(args, "the installed torch", torch.release, torch.variant)
    fit = fit_for(manifest, torch, args.as_release, args.tier)
    note_if_empty(fit.series)
    status = inspect(torch, fit.series, assumed=bool(fit.assumed_for))
    refuse_edits(torch, status.edited, manifest)
    if status.state == "patched":
        say(f"Already patched: {torch}")
        return Change({}, {})
    change, restored = planned_change(torch, fit)
    recorded = torch.provenance.files if torch.provenance else {}
    paths = {*change.paths, *recorded, *torch.leftovers.modules}
    return Change(read_files(torch.site, paths), {**restored, **change.after})


def _stat(edits: Sequence[Edit]) -> str:
    rows = [
        (edit.path, sum(len(h.added) for h in edit.hunks), sum(len(h.removed) for h in edit.hunks))
        for edit in edits
    ]
    width = max((len(path) for path, _, _ in rows), default=0)
    lines = [f" {path:<{width}} | {f'+{plus}':>5} -{minus}" for path, plus, minus in rows]
    plus, minus = sum(row[1] for row in rows), sum(row[2] for row in rows)
    total = f" {len(rows)} files changed, {plus} insertions(+), {minus} deletions(-)"
    return "\n".join([*lines, total])
