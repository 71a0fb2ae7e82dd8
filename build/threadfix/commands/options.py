"""Options that several commands share."""

import argparse
from pathlib import Path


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
        "--torch", metavar="RELEASE", help="default: the newest whose PyPI wheel has that CUDA"
    )
    parser.add_argument(
        "--index-url", metavar="URL", help="default: pip's configured index, then PyTorch's"
    )


def add_environment(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "venv",
        nargs="?",
        metavar="VENV",
        help="a venv, a conda environment or a Python (default: the active environment)",
    )
