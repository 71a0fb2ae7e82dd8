"""Bring hashes.lock up to date with series, modules and patches that were edited by hand."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from threadfix.fork.commit import Commit, changed
from threadfix.fork.store import store
from threadfix.series.hashes import hash_of, with_lf
from threadfix.series.manifest import Manifest, Release
from threadfix.series.patch import Patch, PatchError, touched_paths
from threadfix.series.series import load_patches
from threadfix.system.errors import ThreadfixError
from threadfix.system.files import Files
from threadfix.wheels.download import wheel_for_sources


def stock_files(
    manifest: Manifest, release: Release, paths: Sequence[str], wheels: Sequence[Path]
) -> Files:
    wheel = wheel_for_sources(manifest, release.version, wheels)
    files = {path: with_lf(content) for path, content in wheel.read(paths).items()}
    for path in sorted(release.files.keys() & paths):
        if hash_of(files, path) != release.files[path].before:
            raise ThreadfixError(
                f"{wheel.path.name} lacks the official {path} of torch {release.version}.",
                "Give an unchanged official wheel. For native files, export that release's tree.",
            )
    return files


def update(
    manifest: Manifest, releases: Sequence[Release], wheels: Sequence[Path]
) -> dict[str, list[Commit]]:
    """Return the series that were written, by release."""
    fresh: dict[str, list[Commit]] = {}
    for release in releases:
        patches = load_patches(manifest, release)
        files = stock_files(manifest, release, touched_paths(patches), wheels)
        fresh[release.version] = commits = []
        for patch in patches:
            before, files = files, _apply(manifest, release, patch, files)
            commits.append(Commit(patch.fix, patch.author, patch.message, changed(before, files)))
    store(manifest, fresh)
    return fresh


def _apply(manifest: Manifest, release: Release, patch: Patch, files: Files) -> Files:
    """A patch that is new to this release may fit where it does in another."""
    others = [other.anchors.get(patch.name, ()) for other in manifest.releases.values()]
    own = release.anchors.get(patch.name)
    problem = f"{patch.name} has hunks whose place was never recorded."
    for loosely in (False, True):
        for anchors in dict.fromkeys(others if own is None else [own]):
            try:
                with suppress(ValueError):
                    return patch.anchored(anchors).apply(files, loosely=loosely)
            except PatchError as error:
                problem = error.cause
    raise ThreadfixError(
        f"torch {release.version}: {problem}",
        "Nothing was written. Undo the edit, and make it with `checkout` and `export`.",
    )
