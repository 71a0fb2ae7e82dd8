"""Write a checkout's commits back to patches/ and update the manifest."""

import argparse
from pathlib import Path

from threadfix.fork.export import export
from threadfix.locking import exclusive
from threadfix.manifest import Manifest
from threadfix.project import patches_dir


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a repository made by checkout")


def run(args: argparse.Namespace) -> int:
    folder = patches_dir(writable=True)
    with exclusive(folder):
        release = export(Manifest.load(folder), args.folder)
    print(f"torch {release.version}: {len(release.series)} patches, {len(release.files)} files")
    return 0
