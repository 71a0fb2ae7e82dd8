"""Run the tool's tests, and the fork's on a stock and a patched torch."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from threadfix.errors import ThreadfixError
from threadfix.files import write_file
from threadfix.manifest import Manifest
from threadfix.process import attach
from threadfix.project import checkout_root
from threadfix.source.clone import PYTORCH_REPOSITORY
from threadfix.suite import pytorch_tests
from threadfix.suite.fork_tests import run_fork_tests
from threadfix.suite.regressions import load_regressions
from threadfix.suite.venvs import DEFAULT_RELEASE, SLOW_RELEASES, Pair, prepared


def add_arguments(parser: argparse.ArgumentParser) -> None:
    releases = parser.add_mutually_exclusive_group()
    releases.add_argument(
        "--torch",
        action="append",
        metavar="RELEASE",
        help=f"may be repeated (default: {DEFAULT_RELEASE})",
    )
    releases.add_argument(
        "--all", action="store_true", help="every release in turn, with the slow workloads"
    )
    parser.add_argument(
        "--slow", action="store_true", help="the workloads' slow modes, on any release"
    )
    parser.add_argument("--cuda", metavar="VERSION", help="default: that of the PyPI wheel")
    parser.add_argument(
        "--discard", action="store_true", help="delete new venvs and downloads, as --all does"
    )
    parser.add_argument(
        "--report", type=Path, metavar="DIR", help="write each release's outcomes there as JSON"
    )
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--only", choices=["fork", "tool"], help="run just these tests")
    what.add_argument("--upstream", action="store_true", help="run PyTorch's own tests instead")
    upstream = parser.add_argument_group("with --upstream")
    upstream.add_argument("--source", type=Path, metavar="DIR", help="a PyTorch tree with test/")
    upstream.add_argument("--repo", metavar="URL", help="where to fetch the pinned commit from")
    upstream.add_argument(
        "--file", action="append", default=[], help="a file below test/ (may be repeated)"
    )


def run(args: argparse.Namespace) -> int:
    if not args.upstream and (args.source or args.repo or args.file):
        raise ThreadfixError("--source, --repo and --file go with --upstream.", "Add that.")
    problems = []
    if not args.upstream and args.only != "fork":
        tool_tests = [sys.executable, "-I", "-m", "pytest", "-q", "-ra", "test/tool"]
        if attach(tool_tests, cwd=checkout_root()):
            problems.append("the tool's tests failed")
    if args.only != "tool":
        manifest = Manifest.load()
        wanted = manifest.releases if args.all else args.torch or [DEFAULT_RELEASE]
        test = _test_upstream if args.upstream else _test_fork
        for version in [manifest.release(version).version for version in wanted]:
            try:
                found = test(manifest, version, args)
            except ThreadfixError as error:  # One release's trouble must not cost the others.
                found = [str(error)]
            problems += [f"torch {version}: {problem}" for problem in found]
    if problems:
        raise ThreadfixError("\n".join(problems))
    return 0


def _test_fork(manifest: Manifest, version: str, args: argparse.Namespace) -> list[str]:
    root = checkout_root()
    load_regressions(root, manifest)  # A mistake there should not wait for the downloads.
    with prepared(manifest, version, args.cuda, keep=not (args.all or args.discard)) as pair:
        slow = args.slow or (args.all and version in SLOW_RELEASES)
        result = run_fork_tests(root, manifest, pair, slow=slow)
    _report(args.report, f"{version}.json", pair, result.to_json())
    patched = result.patched
    print(f"Regression tests that fail on stock {version}: {result.stock.count('failed')}")
    print(
        f"torch-{version}: {patched.count('passed')} passed, "
        f"{patched.count('failed', 'crashed')} failed, {patched.count('skipped')} skipped",
        flush=True,
    )
    return result.problems


def _test_upstream(manifest: Manifest, version: str, args: argparse.Namespace) -> list[str]:
    repository = args.repo or PYTORCH_REPOSITORY
    source = args.source or pytorch_tests.fetch_tests(manifest.release(version), repository)
    files = pytorch_tests.choose_files(source, args.file)
    with prepared(manifest, version, args.cuda, keep=not (args.all or args.discard)) as pair:
        comparison = pytorch_tests.compare(source, files, pair)
    _report(args.report, f"upstream-{version}.json", pair, comparison.to_json())
    for one in comparison.differences:
        print(f"differs: {one.test}: {one.stock} on stock, {one.patched} on patched")
    passed = list(comparison.stock.values()).count("passed")
    print(f"{passed} tests pass on stock {version}; {len(comparison.regressions)} of them regress")
    if not passed:
        return [f"no test passed on stock; see the logs in {pair.logs}"]
    return [f"{one.test} passes on stock only" for one in comparison.regressions]


def _report(folder: Path | None, name: str, pair: Pair, outcomes: dict[str, Any]) -> None:
    if folder:
        request = pair.request
        about = {
            "release": request.version,
            "variant": str(request.variant),
            "python": request.python,
        }
        text = json.dumps({"format": 1, **about, **outcomes}, indent=2) + "\n"
        write_file(folder / name, text.encode())
