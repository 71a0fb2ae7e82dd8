"""The command line."""

import argparse
import importlib
import logging
import sys
from collections.abc import Sequence

from threadfix import __version__
from threadfix.system.errors import exit_status

COMMANDS = (
    *("run", "build", "install", "status", "revert", "diff", "list"),
    *("test", "bench", "checkout", "export", "check", "upstream"),
)


def make_parser(names: Sequence[str] = COMMANDS) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="threadfix",
        description="Make PyTorch's compiler thread-safe.",
        epilog="Start with: run -- python train.py, or build --cuda 12.8",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in names:
        module = importlib.import_module(f"threadfix.commands.{name}")
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
        command.add_argument(
            "-v", "--verbose", action="store_true", help="show every program that is run"
        )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    # Only the one that is asked for, since importing them all takes a tenth of a second.
    parser = make_parser([name for name in argv[:1] if name in COMMANDS] or COMMANDS)
    args, unknown = parser.parse_known_args(argv)
    if "passed_through" in args:
        args.passed_through = unknown
    elif unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    if args.verbose:
        logging.basicConfig(level=logging.DEBUG, format="%(message)s")
    return exit_status(lambda: args.run(args))
