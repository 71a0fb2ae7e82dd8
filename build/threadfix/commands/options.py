"""Options that several commands share."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from threadfix.series.manifest import normalize_release
from threadfix.series.release_name import chosen_variant
from threadfix.series.series import Series
from threadfix.series.tier import FULL, MINIMAL, RETIRED, RETIRED_NOTE, TIERS
from threadfix.series.variant import Variant
from threadfix.system.errors import ThreadfixError
from threadfix.system.progress import say
from threadfix.wheels.request import parse_python


def add_source_wheels(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--wheel",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="an official wheel to read instead of downloading its release (may be repeated)",
    )


def add_wheel_choice(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cuda", metavar="VERSION", help="12.8, cu128, 128 or cpu")
    parser.add_argument(
        "--torch",
        metavar="RELEASE",
        help="2.11.0 or 2.11.0+cu128 (default: the one that the environment has, "
        "or else the newest whose PyPI wheel has that CUDA)",
    )
    parser.add_argument(
        "--index-url", metavar="URL", help="default: pip's configured index, then PyTorch's"
    )


def add_as_release(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--as",
        dest="as_release",
        metavar="RELEASE",
        help="give a vendor's build or a nightly this release's patches, if they fit and work",
    )


def tier_option(text: str) -> str:
    if text == RETIRED:
        raise argparse.ArgumentTypeError(
            f"the {RETIRED_NOTE}. Use --tier {FULL}, or --tier {MINIMAL} to end only the crash."
        )
    return text


def add_tier(parser: argparse.ArgumentParser, *, keeps: bool = False) -> None:
    """If the command `keeps` an environment's tier, the default is None."""
    default = f"the one that is installed, or else {FULL}" if keeps else FULL
    parser.add_argument(
        "--tier",
        type=tier_option,
        choices=TIERS,
        default=None if keeps else FULL,
        help=f"how many of the fixes to take (default: {default})",
    )


def note_if_empty(series: Series) -> None:
    if not series.patches:
        say(
            f"torch {series.release.version} needs nothing from the tier {series.tier}, "
            "so its Python files stay stock."
        )


def note_cleared(paths: Sequence[str]) -> None:
    if paths:
        say("\n  ".join(["Deleted what was left of an earlier patched torch:", *paths]))


def require_match(
    args: argparse.Namespace, what: str, release: str, variant: Variant, python: str | None = None
) -> None:
    """Refuse options that ask for another torch than the one at hand."""
    named = chosen_variant(args.torch, args.cuda)
    for option, wanted, found in (
        ("--torch", args.torch and normalize_release(args.torch), release),
        ("--cuda", args.cuda and named and named.option, variant.option),
        ("--torch", named and f"{release}+{named.label}", f"{release}+{variant.label}"),
        ("--python", python and args.python and parse_python(args.python), python),
    ):
        if wanted and wanted != found:
            raise ThreadfixError(
                f"{what} is for {option} {found}, not {wanted}.",
                f"Leave out {option}, or start from another torch.",
            )


def add_environment(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "venv",
        nargs="?",
        metavar="VENV",
        help="a venv, a conda environment or a Python (default: the active environment)",
    )
