"""Have `build` make a wheel that fits the active environment, so that it downgrades nothing."""

import argparse

from threadfix.installed.environment import Environment
from threadfix.series.manifest import Manifest
from threadfix.system.errors import ThreadfixError
from threadfix.system.files import read_file
from threadfix.system.progress import say
from threadfix.wheels.version_file import VERSION_FILE, VersionFile


def follow_active_torch(args: argparse.Namespace) -> None:
    """Fill in --torch and --python, where they were left out."""
    try:
        environment = Environment.find(None)
        site = environment.require_torch()
        torch = VersionFile.parse(read_file(site / VERSION_FILE), site)
    except (ThreadfixError, OSError):  # A wheel may be wanted because that torch is broken.
        return
    kept = {}
    if not (args.torch or args.source):
        releases = Manifest.load().releases
        if torch.release not in releases:
            raise ThreadfixError(
                f"the active environment has torch {torch.release}, which is not supported.",
                f"Choose another with --torch: {', '.join(releases)}. "
                "`install` says whether some release's patches fit the one that you have.",
            )
        args.torch = torch.release if args.cuda else f"{torch.release}+{torch.variant.label}"
        kept["--torch"] = f"torch {args.torch}"
    if not args.python:
        args.python = environment.python_version
        kept["--python"] = f"Python {args.python}"
    if kept:
        say(
            f"Keeping the active environment's {' and '.join(kept.values())}. "
            f"Use {' or '.join(kept)} for another."
        )
