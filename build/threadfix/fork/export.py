"""Write repositories' commits back to patches/, and carry their changes to other releases."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

from packaging.version import Version

from threadfix.fork.carry import Revision, carry
from threadfix.fork.commit import Commit, changed, overall, replay
from threadfix.fork.store import REWORD, store
from threadfix.fork.transplant import ConflictError
from threadfix.fork.update import stock_files
from threadfix.series.manifest import (
    FIXES_FILE,
    RELEASES_FILE,
    Manifest,
    Release,
    normalize_release,
)
from threadfix.series.patch import fixes_named
from threadfix.series.series import Series
from threadfix.system.errors import ThreadfixError
from threadfix.system.git import Git
from threadfix.system.progress import say
from threadfix.wheels.version_file import VERSION_FILE, VersionFile


@dataclass(frozen=True)
class _Repository:
    git: Git
    tag: str
    release: Release
    commits: Sequence[Commit]


def export(
    manifest: Manifest, *folders: Path, to_all: bool = False, wheels: Sequence[Path] = ()
) -> dict[str, Sequence[Commit]]:
    """Return the series that were written, by release: those of `folders`, then those carried."""
    repositories: dict[str, _Repository] = {}
    for folder in folders:
        repository = _read(manifest, Git(folder))
        version = repository.release.version
        if version in repositories:
            other = repositories[version].git.folder
            raise ThreadfixError(f"{other} and {folder} are both torch {version}.", "Give one.")
        repositories[version] = repository
    fresh = {version: repository.commits for version, repository in repositories.items()}
    if to_all:
        fresh |= _carry_to_all(manifest, repositories, wheels)
    added = [r.release for version, r in repositories.items() if version not in manifest.releases]
    store(manifest, fresh, added)
    return fresh


def _carry_to_all(
    manifest: Manifest, repositories: Mapping[str, _Repository], wheels: Sequence[Path]
) -> dict[str, list[Commit]]:
    """Each other release follows the nearest repository: an older one, if there is any."""
    revisions = {version: _revision(manifest, r) for version, r in repositories.items()}
    carried, problems = {}, []
    for version, release in manifest.releases.items():
        if version in repositories or not release.series:
            continue
        older = [given for given in revisions if Version(given) < Version(version)]
        revision = revisions[max(older, key=Version) if older else min(revisions, key=Version)]
        new_fixes = revision.fixes - {commit.fix for commit in revision.old}
        if unknown := new_fixes - manifest.fixes.keys():
            raise ThreadfixError(
                f"nothing says which releases need the fix {min(unknown)}.",
                f"Describe it in {manifest.folder / FIXES_FILE} first.",
            )
        gained = {fix for fix in new_fixes if manifest.fixes[fix].is_needed_by(version)}
        if not gained and revision.fixes.isdisjoint(release.fixes):
            continue
        series = Series.load(manifest, release)
        paths = sorted({*series.paths, *overall(revision.new).paths})
        stock, notes = stock_files(manifest, release, paths, wheels), list[str]()
        try:
            commits = replay(series.patches, stock)
            carried[version] = carry(revision, commits, stock, gained.__contains__, notes)
        except ConflictError as error:
            problems.append(f"  torch {version}, {error}")
        else:
            if notes:
                say(f"torch {version} has other lines nearby: look at {', '.join(notes)}.")
    if problems:
        raise ThreadfixError(
            "\n".join(["the change needs a hand in these places:", *problems]),
            "Nothing was written. Make the change in a `checkout` of the oldest of them too, "
            "and give every folder to one `export --all`.",
        )
    if not any(revision.fixes for revision in revisions.values()):
        say("There is nothing to carry: patches/ already has these commits.")
    return carried


def _revision(manifest: Manifest, repository: _Repository) -> Revision:
    if not repository.release.series:
        raise ThreadfixError(
            f"torch {repository.release.version} has no series to compare with.",
            "Export it without --all.",
        )
    series = Series.load(manifest, repository.release)
    paths = sorted({*series.paths, *overall(repository.commits).paths})
    stock = repository.git.read(repository.tag, paths)
    return Revision(stock, replay(series.patches, stock), repository.commits)


def _read(manifest: Manifest, git: Git) -> _Repository:
    tag = _base_tag(git)
    fields = "--format=%x01%H%x00%an <%ae>%x00%s%x00%b"
    log = git.text("log", "--reverse", "-z", "--name-only", "--no-renames", fields, f"{tag}..HEAD")
    entries = [entry.split("\0") for entry in log.split("\x01")[1:]]
    touched = {entry[0]: list(filter(None, map(str.strip, entry[4:]))) for entry in entries}
    wanted = [f"{c}{side}:{path}" for c in touched for side in ("^", "") for path in touched[c]]
    contents = git.read_objects(wanted)
    commits = []
    for name, author, subject, body, *_ in entries:
        before, after = (
            {path: contents[key] for path in touched[name] if (key := f"{rev}:{path}") in contents}
            for rev in (f"{name}^", name)
        )
        message, change = f"{subject}\n\n{body.strip()}\n", changed(before, after)
        if len(fixes := fixes_named(body)) != 1:
            raise ThreadfixError(f'"{subject}" needs one trailer "Fix: kebab-case-name".', REWORD)
        if re.search(r"^(---(\s|$)|diff -|Index: )", message, re.MULTILINE):
            raise ThreadfixError(f'"{subject}" has a line that git am reads as a diff.', REWORD)
        if not change.paths or any(b"\r" in text or b"\0" in text for text in after.values()):
            raise ThreadfixError(f'"{subject}" is empty, binary or has CRLF line endings.', REWORD)
        if odd := [path for path in change.paths if not re.fullmatch(r"[!$-~]+", path)]:
            raise ThreadfixError(f'"{subject}" changes {odd[0]!r}, which is no plain name.', REWORD)
        commits.append(Commit(fixes[0], author, message, change))
    runs = [fix for fix, _ in groupby(commit.fix for commit in commits)]
    if split := [fix for fix in runs if runs.count(fix) > 1]:
        raise ThreadfixError(f"the commits of the fix {split[0]} are not consecutive.", REWORD)
    return _Repository(git, tag, _release_facts(manifest, git, tag), commits)


def _base_tag(git: Git) -> str:
    if not git.folder.is_dir() or not git.succeeds("rev-parse", "HEAD"):
        raise ThreadfixError(
            f"{git.folder} is not the top of a git repository.", "Make one with `checkout`."
        )
    if problem := git.unfinished_work():
        raise ThreadfixError(f"{git.folder} {problem}.", "Finish and commit that work first.")
    tag = git.run("describe", "--tags", "--abbrev=0", "--match=v[0-9]*", check=False).stdout
    if not tag:
        raise ThreadfixError(
            f"no commit below HEAD in {git.folder} has a release's tag.",
            "Tag the commit of the stock files, as in v2.10.0.",
        )
    base = tag.decode().strip()
    if git.text("rev-list", "--merges", f"{base}..HEAD"):
        raise ThreadfixError("the series has a merge commit.", f"Run `git rebase {base}`.")
    if not git.text("rev-list", f"{base}..HEAD"):
        raise ThreadfixError(f"{git.folder} has no commits on top of {base}.", "Commit a fix.")
    return base


def _release_facts(manifest: Manifest, git: Git, tag: str) -> Release:
    version = normalize_release(tag)
    content = git.read(tag, [VERSION_FILE]).get(VERSION_FILE)
    about = VersionFile.parse(content, tag) if content else None
    if about and about.release != version:
        raise ThreadfixError(f"the tag {tag} holds torch {about.release}.", "Correct the tag.")
    if version in manifest.releases:
        return manifest.releases[version]
    nearest = manifest.nearest(version)
    say(
        f'Adding torch {version}. Its "index_cuda" and "pythons" are copied from '
        f"{nearest.version}: check them in {RELEASES_FILE}."
    )
    return replace(
        nearest,
        version=version,
        series=(),
        commit=about.commit if about else git.text("rev-parse", f"{tag}^{{commit}}"),
        pypi_cuda=(about.variant.cuda if about else None) or nearest.pypi_cuda,
    )
