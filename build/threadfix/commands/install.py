"""Patch the torch that an environment has, or install a patched one."""

import argparse
import tempfile
from pathlib import Path

from threadfix.commands.options import (
    add_as_release,
    add_environment,
    add_tier,
    add_wheel_choice,
    note_cleared,
    note_if_empty,
    require_match,
)
from threadfix.installed import in_place
from threadfix.installed.change import fit_for
from threadfix.installed.distribution import Distribution
from threadfix.installed.environment import Environment
from threadfix.overlay.store import try_out
from threadfix.series.manifest import Manifest
from threadfix.series.series import Series
from threadfix.series.tier import FULL, RETIRED, RETIRED_NOTE
from threadfix.system.cache import cache_dir
from threadfix.system.errors import ThreadfixError
from threadfix.system.process import stream
from threadfix.system.progress import say
from threadfix.wheels.download import official_wheel, releases_on_index
from threadfix.wheels.pip_client import PIP, UNCONSTRAINED
from threadfix.wheels.repack import patch_official_wheel
from threadfix.wheels.request import resolve


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_environment(parser)
    add_wheel_choice(parser)
    add_tier(parser, keeps=True)
    add_as_release(parser)


def run(args: argparse.Namespace) -> int:
    manifest = Manifest.load()
    environment = Environment.find(args.venv)
    note_cleared(in_place.clear_leftovers(environment))
    if environment.torch_site is None and (args.cuda or args.torch):
        if args.as_release is not None:
            raise ThreadfixError(
                f"--as is for a torch that is installed, and {environment.python} has none.",
                "Leave out --as.",
            )
        _install_wheel(environment, manifest, args)
        site = Environment.find(args.venv).require_torch()
        print(f"Installed a patched {Distribution.find(site)}")
        return 0
    with in_place.locked(environment) as torch:
        require_match(args, "the installed torch", torch.release, torch.variant)
        fit = fit_for(manifest, torch, args.as_release, args.tier)
        note_if_empty(fit.series)
        if change := in_place.prepare(torch, fit, manifest):
            if fit.assumed_for:
                try_out(environment, torch, fit)
            in_place.apply(environment, torch, fit, change)
    tier = "" if fit.series.tier == FULL else f" (tier {fit.series.tier})"
    print(f"{'Patched' if change else 'Already patched:'} {torch}{tier}")
    if change:
        if torch.recorded_tier == RETIRED and fit.series.tier == FULL:
            say(f"Its {RETIRED_NOTE}, so it has {FULL}.")
        say("Restart any process that has imported it. `revert` undoes this.")
    return 0


def _install_wheel(environment: Environment, manifest: Manifest, args: argparse.Namespace) -> None:
    request = resolve(
        manifest,
        torch=args.torch,
        cuda=args.cuda,
        python=environment.python_version,
        index_url=args.index_url,
        ask=releases_on_index,
    )
    series = Series.load(manifest, manifest.release(request.version), args.tier or FULL)
    note_if_empty(series)
    with tempfile.TemporaryDirectory(dir=cache_dir("scratch")) as scratch:
        wheel = patch_official_wheel(official_wheel(request), series, Path(scratch))
        say(f"Installing {wheel.name} and its dependencies")
        # By version, not by path, or `pip freeze` would name a file that is gone.
        wanted = [f"--find-links={scratch}", f"torch==={wheel.name.split('-')[1]}"]
        command = [*PIP, f"--python={environment.python}", "install", *wanted]
        if stream(command, say, env=UNCONSTRAINED):
            raise ThreadfixError(
                "pip could not install the patched wheel.", "Its own message is above."
            )
