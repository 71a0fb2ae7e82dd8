"""Make a patched torch wheel."""

import argparse
import shlex
from pathlib import Path

from threadfix.commands.active import follow_active_torch
from threadfix.commands.options import (
    add_as_release,
    add_tier,
    add_wheel_choice,
    note_if_empty,
    require_match,
)
from threadfix.commands.trial import patch_and_try
from threadfix.series.manifest import Manifest
from threadfix.series.series import Series
from threadfix.source import command as source
from threadfix.system.errors import ThreadfixError
from threadfix.system.progress import say
from threadfix.wheels.download import official_wheel, releases_on_index
from threadfix.wheels.fit import Fit, advise
from threadfix.wheels.repack import patch_wheel
from threadfix.wheels.request import resolve
from threadfix.wheels.wheel import TorchWheel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_wheel_choice(parser)
    parser.add_argument(
        "--python",
        metavar="VERSION",
        help="3.12 or 3.13t (default: the active torch's, or this one)",
    )
    parser.add_argument(
        "--wheel", type=Path, metavar="FILE", help="patch this official wheel, offline"
    )
    parser.add_argument(
        "--out", type=Path, default=Path("dist"), metavar="DIR", help="default: ./dist"
    )
    parser.add_argument(
        "--keep-version",
        action="store_true",
        help="mark the wheel with a build tag, for pins such as torch==2.11.0+cu128",
    )
    parser.add_argument(
        "--label-series",
        action="store_true",
        help="give each series a version label of its own, for private indexes and lock files",
    )
    add_tier(parser)
    add_as_release(parser)
    source.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if args.out.exists() and not args.out.is_dir():
        raise ThreadfixError(f"{args.out} is not a folder.", "Choose another --out.")
    if args.as_release is not None and not args.wheel:
        raise ThreadfixError(
            "--as is for a wheel that you have.", "Add --wheel FILE, or choose with --torch."
        )
    if not args.wheel:
        follow_active_torch(args)
    path = source.run(args) if args.from_source else _from_official_wheel(args)
    if path is not None:
        quoted = shlex.quote(str(path))
        say(f"Install it with:\n  pip install {quoted}")
        if args.keep_version or not args.label_series:
            held = "the official wheel or " if args.keep_version else ""
            say(
                f"pip keeps a torch that has the same version. To replace {held}an earlier patched "
                f"wheel:\n  pip install --force-reinstall --no-deps {quoted}"
            )
        print(path)
    return 0


def _from_official_wheel(args: argparse.Namespace) -> Path:
    source.reject_options(args)
    manifest = Manifest.load()
    if args.wheel:
        wheel = TorchWheel.open(args.wheel)
        require_match(args, wheel.path.name, wheel.release, wheel.variant, wheel.python)
        wheel.require_intact()
        fit = Fit.choose(manifest, wheel.release, args.as_release, wheel.read, args.tier)
    else:
        request = resolve(
            manifest,
            torch=args.torch,
            cuda=args.cuda,
            python=args.python,
            index_url=args.index_url,
            ask=releases_on_index,
        )
        fit = Fit(Series.load(manifest, manifest.release(request.version), args.tier))
        wheel = official_wheel(request)
    series = fit.series
    note_if_empty(series)
    say(
        f"Applying {len(series.patches)} patches to {len(series.paths)} Python files. "
        "The official native binaries stay byte for byte."
    )
    patch = patch_and_try if fit.assumed_for else patch_wheel
    try:
        return patch(
            wheel, fit, args.out, keep_version=args.keep_version, label_series=args.label_series
        )
    except ThreadfixError as error:
        if fit.assumed_for or not series.altered(wheel.read(series.paths)):
            raise
        advice = advise(manifest, wheel.release, wheel.read, args.tier)
        raise ThreadfixError(error.cause, f"{error.hint}\n{advice}".strip()) from error
