"""Verify that every series applies exactly to its release, and each of its prefixes too."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from threadfix.commands.options import add_source_wheels
from threadfix.fork.checkout import verified_commits
from threadfix.fork.prefixes import check_prefixes, stale_contexts
from threadfix.fork.store import unused_files
from threadfix.fork.update import update
from threadfix.series.manifest import FIXES_FILE, Manifest, Release
from threadfix.series.series import Series
from threadfix.system.errors import ThreadfixError
from threadfix.system.locking import exclusive
from threadfix.system.progress import say
from threadfix.system.project import patches_dir
from threadfix.upstream.minimal import STORED_FILE, STORED_RELEASE, MinimalPlan
from threadfix.wheels.download import wheel_for_sources
from threadfix.wheels.wheel import TorchWheel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--torch",
        action="append",
        default=[],
        metavar="RELEASE",
        help="check only this release (may be repeated; default: those of --wheel, or else all)",
    )
    parser.add_argument(
        "--update",
        action="store_true",
        help=f"after an edit by hand, first rewrite hashes.lock, the contexts and {STORED_FILE}",
    )
    add_source_wheels(parser)


def run(args: argparse.Namespace) -> int:
    versions = args.torch or [TorchWheel.open(path).release for path in args.wheel]
    if args.update:
        with exclusive(folder := patches_dir(writable=True)):
            manifest = Manifest.load(folder)
            minimal = MinimalPlan.load_if_present(manifest)
            releases = [manifest.release(version) for version in versions or manifest.releases]
            fresh = update(manifest, releases, args.wheel)
            if minimal:
                minimal.store(fresh)
    manifest = Manifest.load()
    problems = [f"no series uses {path}." for path in unused_files(manifest)]
    for release in [manifest.release(version) for version in versions or manifest.releases]:
        try:
            prefixes = _check(manifest, release, args.wheel)
            print(f"{release.version}: ok, {len(release.series)} patches", flush=True)
            say(f"  {prefixes}")
        except ThreadfixError as error:
            print(f"{release.version}: FAILED", flush=True)
            problems.append(f"torch {release.version}: {error}")
    if not problems and (stale := stale_contexts(manifest)):
        say(
            f"warning: {len(stale)} patches, such as {stale[0]}, lack the context of a release "
            "that uses them. `check --update` adds it."
        )
    if problems:
        raise ThreadfixError("\n".join(problems))
    return 0


def _check(manifest: Manifest, release: Release, wheels: Sequence[Path]) -> str:
    series = Series.load(manifest, release)
    fixes = dict.fromkeys(patch.fix for patch in series.patches)
    if unknown := [fix for fix in fixes if fix not in manifest.fixes]:
        raise ThreadfixError(f"{FIXES_FILE} does not describe {', '.join(unknown)}.")
    wheel = wheel_for_sources(manifest, release.version, wheels)
    commits = verified_commits(series, wheel)
    prefixes = check_prefixes(manifest, series, commits)
    if release.version == STORED_RELEASE and (minimal := MinimalPlan.load_if_present(manifest)):
        minimal.check_stored(commits)
    return prefixes
