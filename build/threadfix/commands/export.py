"""Write a checkout's commits back to patches/, for its release or for all."""

import argparse
from pathlib import Path

from threadfix.commands.options import add_source_wheels
from threadfix.fork.export import export
from threadfix.series.manifest import Manifest
from threadfix.system.locking import exclusive
from threadfix.system.project import patches_dir
from threadfix.upstream.minimal import MinimalPlan


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders",
        type=Path,
        nargs="+",
        metavar="DIR",
        help="a repository made by checkout; at most one for each release",
    )
    parser.add_argument(
        "--all", action="store_true", help="carry the change to every release that has its fix"
    )
    add_source_wheels(parser)


def run(args: argparse.Namespace) -> int:
    folder = patches_dir(writable=True)
    with exclusive(folder):
        manifest = Manifest.load(folder)
        minimal = MinimalPlan.load_if_present(manifest)
        fresh = export(manifest, *args.folders, to_all=args.all, wheels=args.wheel)
        if minimal:
            minimal.store(fresh)
        written = Manifest.load(folder).releases
    for release in (written[version] for version in fresh):
        print(f"torch {release.version}: {len(release.series)} patches, {len(release.files)} files")
    return 0
