"""Run the tool's tests, and the fork's on a stock and a patched torch."""

import argparse
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from threadfix.commands.options import tier_option
from threadfix.installed.environment import Environment
from threadfix.series.manifest import Manifest
from threadfix.series.tier import TIERS
from threadfix.source.clone import PYTORCH_REPOSITORY
from threadfix.source.interpreter import Interpreter
from threadfix.suite.checks import Check, Outcome, run_checks, summary, with_tier
from threadfix.suite.comparison import MODES, Comparison, compare
from threadfix.suite.cuda_graph_tests import cuda_graph_suite
from threadfix.suite.library_tests import LIBRARIES, library_suite
from threadfix.suite.lookahead import one_ahead
from threadfix.suite.passes import Record
from threadfix.suite.plan import Plan
from threadfix.suite.pytorch_tests import fetch_tests, pytorch_suite
from threadfix.suite.regressions import load_regressions
from threadfix.suite.reports import write_release_reports, write_report
from threadfix.suite.venvs import DEFAULT_RELEASE, Pair, given, prepared_tiers, request_for
from threadfix.system.errors import ThreadfixError
from threadfix.system.process import background
from threadfix.system.progress import say
from threadfix.system.project import checkout_root
from threadfix.wheels.request import Request, parse_python


@dataclass(frozen=True)
class _Release:
    request: Request
    open: Callable[[Sequence[str]], AbstractContextManager[list[Pair]]]  # Given the tiers.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    releases = parser.add_mutually_exclusive_group()
    releases.add_argument(
        "--torch",
        action="append",
        metavar="RELEASE",
        help=f"may be repeated (default: {DEFAULT_RELEASE})",
    )
    releases.add_argument(
        "--all", action="store_true", help="every release in turn, but what has passed already"
    )
    releases.add_argument(
        "--stock", type=Path, metavar="PYTHON", help="with --patched: use these two environments"
    )
    parser.add_argument(
        "--patched", type=Path, action="append", metavar="PYTHON", help="once for each tier"
    )
    parser.add_argument(
        "--tier",
        type=tier_option,
        choices=TIERS,
        action="append",
        default=[],
        help="may be repeated (default: full)",
    )
    parser.add_argument("--python", help="a version such as 3.14, or a path (default: the tool's)")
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
    what.add_argument(
        "--only", choices=["fork", "tool", "differential", "libraries"], help="run just these tests"
    )
    what.add_argument("--upstream", action="store_true", help="run PyTorch's own tests instead")
    upstream = parser.add_argument_group("with --upstream")
    upstream.add_argument("--source", type=Path, metavar="DIR", help="a PyTorch tree with test/")
    upstream.add_argument("--repo", metavar="URL", help="where to fetch the pinned commit from")
    upstream.add_argument(
        "--file", action="append", default=[], help="a file below test/ (may be repeated)"
    )
    upstream.add_argument(
        "--cuda-graphs", action="store_true", help="those of CUDA graphs, on the stand-in for CUDA"
    )
    both = parser.add_argument_group("with --upstream or --only libraries")
    both.add_argument(
        "--quick", action="store_true", help="only what stock passes quickly, with no C++ compiler"
    )
    both.add_argument("--threads", choices=MODES, help="run patched in just this way")


def run(args: argparse.Namespace) -> int:
    borrowed = args.upstream or args.only == "libraries"
    if not args.upstream and (args.source or args.repo or args.file):
        raise ThreadfixError("--source, --repo and --file go with --upstream.", "Add that.")
    if args.cuda_graphs and not args.upstream:
        raise ThreadfixError("--cuda-graphs goes with --upstream.", "Add that.")
    if not borrowed and (args.quick or args.threads):
        raise ThreadfixError(
            "--quick and --threads go with --upstream or --only libraries.", "Add one of those."
        )
    if args.only == "tool" and args.python:
        raise ThreadfixError(
            "the tool's tests run on the tool's own Python.", "Name that in THREADFIX_PYTHON."
        )
    if bool(args.stock) != bool(args.patched) or (args.stock and (args.cuda or args.python)):
        raise ThreadfixError(
            "--stock and --patched go together, and they decide the build.",
            "Give both, and neither --cuda nor --python.",
        )
    manifest = Manifest.load()
    plan, releases = _releases(manifest, args) if args.only != "tool" else (None, {})
    with ExitStack() as stack:
        problems: list[str] = []
        if plan and not borrowed:
            load_regressions(checkout_root(), manifest)  # Refused before anything starts.
        if not args.upstream and args.only in (None, "tool"):
            stack.enter_context(_tool_tests(problems, resume=args.all))
        if plan:
            problems += (_borrowed_tests if borrowed else _own_tests)(
                manifest, plan, releases, args
            )
    if problems:
        raise ThreadfixError("\n".join(problems))
    return 0


@contextmanager
def _tool_tests(problems: list[str], *, resume: bool) -> Iterator[None]:
    """They run during the block, beside the downloads and the other tests."""
    root = checkout_root()
    record = Record.of_tool(root)
    if resume and record.passed():
        say("The tool's tests have passed on these files")
        yield
        return
    command = [sys.executable, "-I", "-m", "pytest", "-q", "-ra", "test/tool"]

    def finish() -> None:
        found = ["the tool's tests failed"] if process.wait() else []
        record.keep({"problems": found})
        problems.extend(found)

    # In a thread, so that their outcome is kept even if the rest is interrupted.
    with ThreadPoolExecutor(1) as pool, background(command, cwd=root) as process:
        finished = pool.submit(finish)
        yield
        finished.result()


def _releases(manifest: Manifest, args: argparse.Namespace) -> tuple[Plan, dict[str, _Release]]:
    by_default = not (args.all or args.torch or args.stock or args.cuda or args.upstream)
    plan = Plan(args.only, args.tier, args.slow, args.all, by_default)
    if args.stock:
        pairs = [given(manifest, args.stock, patched) for patched in args.patched]
        tiers = sorted(pair.tier for pair in pairs)
        if tiers != sorted({*(args.tier or tiers)}):
            raise ThreadfixError(
                f"--patched has the tier {' and '.join(tiers)}.",
                "Give one environment for each tier to test. `install --tier` changes a tier.",
            )
        release = _Release(pairs[0].request, lambda _: nullcontext(pairs))
        return replace(plan, tiers=tiers), {release.request.version: release}
    python, releases = _find_python(args.python), {}
    for version in args.torch or plan.versions(manifest, python.python_version):
        request = request_for(manifest, version, args.cuda, python)
        keep = not (args.all or args.discard)
        prepare = partial(prepared_tiers, manifest, request, python, keep=keep)
        releases[request.version] = _Release(request, prepare)
    return plan, releases


def _find_python(name: str | None) -> Environment:
    if name is None or not re.match(r"(cp)?\d[\d.]*t?$", name):
        return Environment.find(name or sys.executable)
    version = parse_python(name)
    if not (found := Interpreter.find(version)):
        raise ThreadfixError(
            f"python{version} is not on PATH, or does not start.",
            "Install it, or give --python its path.",
        )
    return Environment.find(found.path)


def _in_turn(
    releases: Mapping[str, _Release],
    tiers: Mapping[str, Sequence[str]],
    test: Callable[[list[Pair]], list[str]],
) -> list[str]:
    """Test these tiers of each release, and return the problems."""
    problems = []
    contexts = {version: releases[version].open(own) for version, own in tiers.items() if own}
    with closing(one_ahead(contexts)) as in_turn:
        for version, pairs in in_turn:
            try:
                problems += test(pairs.result())
            except ThreadfixError as error:  # One release's trouble must not cost the others.
                problems.append(f"torch {version}: {error}")
    return problems


def _own_tests(
    manifest: Manifest, plan: Plan, releases: Mapping[str, _Release], args: argparse.Namespace
) -> list[str]:
    root = checkout_root()
    checks = {v: list(plan.checks(manifest, release.request)) for v, release in releases.items()}
    records = {check: Record.of(root, manifest, check) for own in checks.values() for check in own}
    outcomes = {c: kept for c, record in records.items() if args.all and (kept := record.passed())}

    def left(version: str) -> list[Check]:
        return [c for c in checks[version] if c not in outcomes or outcomes[c]["problems"]]

    def say_what_is_left() -> None:
        if args.all:
            names = dict.fromkeys(check.torch for version in checks for check in left(version))
            say(f"Still to run: {', '.join(names) or 'nothing'}")

    def show(version: str) -> None:
        own = {check: outcomes[check] for check in checks[version]}
        for check, outcome in own.items():
            print(summary(check, outcome), flush=True)
        write_release_reports(args.report, own)

    def test(pairs: list[Pair]) -> list[str]:
        version = pairs[0].request.version
        new: dict[Check, Outcome] = run_checks(root, manifest, left(version), pairs)
        outcomes.update(new)
        for check in new if not args.stock else ():  # The user's environments may hold anything.
            records[check].keep(new[check])
        show(version)
        say_what_is_left()
        return [f"torch {c.torch}: {problem}" for c in new for problem in new[c]["problems"]]

    if outcomes:
        say(f"{len(outcomes)} of {len(records)} checks have passed on these patches and tests")
    for version in checks:
        if not left(version):
            show(version)
    say_what_is_left()
    tiers = {version: [*dict.fromkeys(c.tier for c in left(version))] for version in checks}
    return _in_turn(releases, tiers, test)


def _borrowed_tests(
    manifest: Manifest, plan: Plan, releases: Mapping[str, _Release], args: argparse.Namespace
) -> list[str]:
    if args.source:
        pytorch_suite(args.source, args.file, quick=args.quick)  # Refused before any download.

    def test(pair: Pair) -> Iterator[str]:
        version = pair.request.version
        if args.upstream:
            repository = args.repo or PYTORCH_REPOSITORY
            source = args.source or fetch_tests(manifest.release(version), repository)
            suites = [
                cuda_graph_suite(checkout_root(), pair.stock, source, args.file)
                if args.cuda_graphs
                else pytorch_suite(source, args.file, quick=args.quick)
            ]
        else:
            suites = [library_suite(library) for library in LIBRARIES]
        results = compare(suites, pair, [args.threads] if args.threads else MODES, quick=args.quick)
        for mode, comparison in results.items():
            kind = "cuda-graphs" if args.cuda_graphs else args.only or "upstream"
            name = f"{kind}-{version}{'' if mode == 'alone' else f'-{mode}'}"
            write_report(args.report, name, pair.request, pair.tier, comparison.to_json())
            how = "" if mode == "alone" else " beside an idle thread"
            for problem in _judge(comparison, pair, how):
                yield f"torch {with_tier(version, pair.tier)}: {problem}"

    tiers = {version: plan.tiers_of(version) for version in releases}
    return _in_turn(releases, tiers, lambda pairs: [p for pair in pairs for p in test(pair)])


def _judge(comparison: Comparison, pair: Pair, how: str) -> list[str]:
    for one in comparison.differences:
        print(f"differs: {one.test}: {one.stock} on stock, {one.patched} on patched{how}")
    passed, regressions = list(comparison.stock.values()).count("passed"), comparison.regressions
    version = with_tier(pair.request.version, pair.tier)
    print(f"{passed} tests pass on stock {version}; {len(regressions)} of them regress{how}")
    if not passed:
        return [f"no test passed on stock; see the logs in {pair.logs}"]
    return [f"{one.test} passes on stock only{how}" for one in regressions]
