"""Run a command on a patched torch, and change nothing in its environment."""

import argparse
from dataclasses import replace

from threadfix.commands.options import add_as_release, add_tier, note_if_empty
from threadfix.installed.change import fit_for, refuse_edits
from threadfix.installed.distribution import Distribution
from threadfix.installed.environment import Environment
from threadfix.installed.state import inspect
from threadfix.overlay.caller import undo_locale_coercion
from threadfix.overlay.launch import default_environment, leave_outer_overlay, plan_launch
from threadfix.overlay.store import overlay_for
from threadfix.report.command import run_watched
from threadfix.series.manifest import Manifest
from threadfix.system.errors import ThreadfixError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- COMMAND..."
    parser.add_argument(
        "--venv",
        help="a venv, a conda environment or a Python (default: the active one, or ./.venv)",
    )
    add_tier(parser)
    parser.add_argument(
        "--up-to", metavar="FIX", help="apply the series only as far as this fix, to bisect a fault"
    )
    parser.add_argument(
        "--report",
        action="store_true",
        help="when the command ends, say whether it needs the patches, and what was seen",
    )
    add_as_release(parser)
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="COMMAND", help="what to run")


def run(args: argparse.Namespace) -> int:
    command = args.words[1:] if args.words[:1] == ["--"] else args.words
    if not command:
        raise ThreadfixError("no command was given.", "Write it as: run -- python train.py")
    undo_locale_coercion()
    leave_outer_overlay()
    manifest = Manifest.load()
    name = default_environment(command[0]) if args.venv is None else args.venv
    environment = Environment.find(name)
    with Distribution.unchanging(environment.require_torch()) as torch:
        fit = fit_for(manifest, torch, args.as_release, args.tier, args.up_to)
        note_if_empty(fit.series)
        status = inspect(torch, fit.series, assumed=bool(fit.assumed_for))
        refuse_edits(torch, status.edited, manifest)
        overlay = None if status.state == "patched" else overlay_for(environment, torch, fit)
    launch = plan_launch(command, environment, overlay)
    if args.report:
        return run_watched(
            lambda env: replace(launch, env=env).start(command[1:]),
            launch.env,
            fit.series.release.version,
        )
    launch.start(command[1:])
    return 0
