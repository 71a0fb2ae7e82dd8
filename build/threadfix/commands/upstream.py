"""Write the series as a pull request to PyTorch, or apply it to a clone. Never pushes."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from threadfix.commands.options import add_source_wheels, add_tier
from threadfix.fork.checkout import require_empty, verified_commits
from threadfix.series.manifest import Manifest
from threadfix.series.patch import read_text
from threadfix.series.series import Series
from threadfix.series.tier import MINIMAL
from threadfix.suite.regressions import load_regressions
from threadfix.system.errors import ThreadfixError
from threadfix.system.files import Files, new_folder, write_files
from threadfix.system.progress import say
from threadfix.system.project import checkout_root
from threadfix.upstream import clone
from threadfix.upstream.commits import as_patches, make_patches
from threadfix.upstream.minimal import STORED_RELEASE, MinimalPlan
from threadfix.upstream.plan import FOLDER, Plan
from threadfix.upstream.stack import make_stack
from threadfix.upstream.texts import pull_request_text, steps
from threadfix.wheels.download import wheel_for_sources


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="a new folder for patches and texts"
    )
    parser.add_argument(
        "--repo", type=Path, metavar="PATH", help="a clone of PyTorch, which gets a new branch"
    )
    parser.add_argument(
        "--torch",
        metavar="RELEASE",
        help=f"for a backport (default: the newest, or {STORED_RELEASE} with --tier {MINIMAL})",
    )
    add_tier(parser)
    parser.add_argument(
        "--stack",
        action="store_true",
        help="write small pull requests that can be merged one at a time, and issues for the rest",
    )
    add_source_wheels(parser)


def run(args: argparse.Namespace) -> int:
    if args.stack:
        return _stack(args)
    if not (args.out or args.repo):
        raise ThreadfixError(
            "there is nowhere to put the series.", "Give --out DIR or --repo PATH."
        )
    manifest = Manifest.load()
    default = STORED_RELEASE if args.tier == MINIMAL else list(manifest.releases)[-1]
    series = Series.load(manifest, manifest.release(args.torch or default), args.tier)
    if not series.patches:
        raise _nothing_needed(manifest, series)
    if args.out:
        require_empty(args.out)
    if args.repo:
        clone.require_ready(args.repo)
    author = _author(args.repo or Path.cwd())

    prepare = _minimal if args.tier == MINIMAL else _whole
    patches, texts = prepare(manifest, series, args.wheel, author)
    commits = "1 commit" if len(patches) == 1 else f"{len(patches)} commits"
    if args.out:
        with new_folder(args.out) as folder:
            write_files(folder, {**patches, **texts})
        print(f"{commits} for torch {series.release.version}: see {args.out}/SUBMITTING.md")
    if args.repo:
        clone.apply_to_branch(args.repo, patches)
        print(f"The branch {clone.BRANCH} of {args.repo} has {commits}")
    return 0


def _nothing_needed(manifest: Manifest, series: Series) -> ThreadfixError:
    needing = [
        release.version
        for release in manifest.releases.values()
        if any(manifest.tier_of(fix) == series.tier for fix in release.fixes)
    ]
    return ThreadfixError(
        f"torch {series.release.version} needs nothing from the tier {series.tier}, "
        "so there is no pull request to make.",
        f"Leave out --tier, or give --torch a release that needs it: {', '.join(needing)}.",
    )


def _whole(
    manifest: Manifest, series: Series, wheels: Sequence[Path], author: str | None
) -> tuple[Files, Files]:
    """The patches, and the texts that go with them."""
    root = checkout_root()
    classes = load_regressions(root, manifest)
    wheel = wheel_for_sources(manifest, series.release.version, wheels)
    patches = make_patches(manifest, series, wheel, root, classes, author)
    names = "issue.md", "pull-request.md"
    texts = {name: read_text(manifest.folder / FOLDER / name) for name in names}
    return patches, {**texts, "SUBMITTING.md": steps("SUBMITTING.md")}


def _minimal(
    manifest: Manifest, series: Series, wheels: Sequence[Path], author: str | None
) -> tuple[Files, Files]:
    plan, version = MinimalPlan.load(manifest), series.release.version
    commit = plan.commit(verified_commits(series, wheel_for_sources(manifest, version, wheels)))
    assert commit is not None
    branch = f"release/{version.rpartition('.')[0]}"
    return as_patches([commit], version, author)[0], {
        "pull-request.md": pull_request_text(plan.pull_request(commit, version), series.release),
        "SUBMITTING.md": steps("SUBMITTING-MINIMAL.md", version=version, branch=branch),
    }


def _stack(args: argparse.Namespace) -> int:
    if args.repo or not args.out:
        raise ThreadfixError(
            "a stack is written to a folder, from which you apply one pull request at a time.",
            "Give --out DIR, and no --repo.",
        )
    if args.tier == MINIMAL:
        raise ThreadfixError(
            f"the tier {MINIMAL} is one pull request, not a stack.", "Leave out --stack or --tier."
        )
    manifest = Manifest.load()
    release = list(manifest.releases.values())[-1]
    if args.torch and manifest.release(args.torch) is not release:
        raise ThreadfixError(
            f"the stack is for the newest release, torch {release.version}.",
            "Leave out --torch, or leave out --stack for a backport.",
        )
    series = Series.load(manifest, release)
    plan = Plan.load(manifest, series)
    require_empty(args.out)
    author = _author(Path.cwd())
    wheel = wheel_for_sources(manifest, release.version, args.wheel)
    files = make_stack(manifest, series, plan, wheel, author)
    with new_folder(args.out) as folder:
        write_files(folder, files)
    print(
        f"{len(plan.pull_requests)} pull requests and {len(plan.issues)} issues for torch "
        f"{release.version}: see {args.out}/README.md"
    )
    return 0


def _author(folder: Path) -> str | None:
    if (author := clone.identity(folder)) is None:
        say("warning: git has no name for you, so the commits' author is a placeholder.")
    return author
