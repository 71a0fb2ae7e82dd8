"""Write a repository's commits back to patches/, sharing files between releases."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from packaging.version import Version

from threadfix.errors import ThreadfixError
from threadfix.files import Files, write_file
from threadfix.git import Git
from threadfix.manifest import Manifest, Release, normalize_release
from threadfix.patch import Patch, PatchError, apply_patches, touched_paths
from threadfix.progress import say
from threadfix.series import Change
from threadfix.version_file import VERSION_FILE, VersionFile

# Less than git's 3, so that a nearby change upstream less often forces a release to have its
# own copy of a patch. The manifest's hashes catch a hunk that lands in the wrong place.
CONTEXT_LINES = 1

_FORMAT_PATCH = (
    *("format-patch", "--stdout", "--zero-commit", "--no-signature", "--no-stat", "--no-renames"),
    *("--no-numbered", "--subject-prefix=PATCH", "--diff-algorithm=myers"),
    f"--unified={CONTEXT_LINES}",
)
_REWORD = "Mend the commit with `git rebase --interactive`."


def export(manifest: Manifest, folder: Path) -> Release:
    git = Git(folder)
    tag = _base_tag(git)
    version = normalize_release(tag)
    commits = git.text("rev-list", "--reverse", f"{tag}..HEAD").split()
    messages = git.text("log", "--reverse", "-z", "--format=%B", f"{tag}..HEAD").split("\0")
    fresh = [_patch_of(git, *pair) for pair in zip(commits, messages, strict=False)]
    runs = [fix for fix, _ in groupby(patch.fix for patch in fresh)]
    if split := [fix for fix in runs if runs.count(fix) > 1]:
        raise ThreadfixError(f"the commits of the fix {split[0]} are not consecutive.", _REWORD)

    series = {
        known.version: [Patch.load(manifest.folder, name) for name in known.series]
        for known in manifest.releases.values()
    }
    # The release's own files come first, or an export that changes nothing could switch files.
    candidates = [*series.get(version, []), *(p for ps in series.values() for p in ps)]
    candidates = list(dict.fromkeys(candidates))
    series[version] = [
        _choose(git, commit, patch, candidates)
        for commit, patch in zip(commits, fresh, strict=True)
    ]

    paths = touched_paths(fresh)
    change = Change(git.read(tag, paths), git.read("HEAD", paths))
    if apply_patches(series[version], change.before) != change.after:
        raise ThreadfixError("the commits cannot be written as plain patches.", _REWORD)
    release = replace(_release_facts(manifest, git, tag, version), files=change.hashes)
    releases = {**manifest.releases, version: release}
    names = _file_names(series)
    for known, patches in series.items():
        listed = tuple(names[patch.text] for patch in patches)
        releases[known] = replace(releases[known], series=listed)
    _write(replace(manifest, releases=releases), {name: text for text, name in names.items()})
    for fix in runs:
        if fix not in manifest.fixes:
            say(f'warning: describe the fix {fix} under "fixes" in the manifest.')
    return releases[version]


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


def _patch_of(git: Git, commit: str, message: str) -> Patch:
    subject = message.partition("\n")[0]
    fixes = re.findall(r"^Fix: *([a-z0-9]+(?:-[a-z0-9]+)*) *$", message, re.MULTILINE)
    if len(fixes) != 1:
        raise ThreadfixError(f'"{subject}" needs one trailer "Fix: kebab-case-name".', _REWORD)
    if re.search(r"^(---(\s|$)|diff -|Index: )", message, re.MULTILINE):
        raise ThreadfixError(f'"{subject}" has a line that git am reads as a diff.', _REWORD)
    text = git.run(*_FORMAT_PATCH, "-1", commit).stdout
    head, separator, diff = text.partition(b"\ndiff --git ")
    if not diff or b"\r" in diff or b"\nGIT binary patch\n" in diff:
        raise ThreadfixError(f'"{subject}" is empty, binary or has CRLF line endings.', _REWORD)
    head = re.sub(rb"(?m)^Date: .*\n", b"", head, count=1)
    diff = re.sub(rb"(?m)^index \w+\.\.\w+.*\n", b"", diff)
    return Patch(f"{fixes[0]}/", head + b"---" + separator + diff)


def _choose(git: Git, commit: str, fresh: Patch, candidates: Sequence[Patch]) -> Patch:
    """An existing patch that says and does the same as the commit, or else its own."""
    paths = list(fresh.paths)
    for patch in candidates:
        if patch.text == fresh.text:
            return patch
        if patch.paths == fresh.paths and patch.message == fresh.message:
            with suppress(PatchError):
                if apply_patches([patch], git.read(f"{commit}^", paths)) == git.read(commit, paths):
                    return patch
    return fresh


def _release_facts(manifest: Manifest, git: Git, tag: str, version: str) -> Release:
    content = git.read(tag, [VERSION_FILE]).get(VERSION_FILE)
    about = VersionFile.parse(content, tag) if content else None
    if about and about.release != version:
        raise ThreadfixError(f"the tag {tag} holds torch {about.release}.", "Correct the tag.")
    if version in manifest.releases:
        return manifest.releases[version]
    nearest = manifest.nearest(version)
    say(
        f'Adding torch {version}. Its "index_cuda" and "pythons" are copied from '
        f"{nearest.version}: check them in the manifest."
    )
    return replace(
        nearest,
        version=version,
        commit=about.commit if about else git.text("rev-parse", f"{tag}^{{commit}}"),
        pypi_cuda=(about.variant.cuda if about else None) or nearest.pypi_cuda,
    )


def _file_names(series: Mapping[str, Sequence[Patch]]) -> dict[bytes, str]:
    """Name each distinct text by its subject and, among variants, its oldest release."""
    variants: dict[str, dict[bytes, str]] = defaultdict(dict)
    for version in sorted(series, key=Version):
        stems = [f"{patch.fix}/{_slug(patch.subject)}" for patch in series[version]]
        for stem, patch in zip(stems, series[version], strict=True):
            if stems.count(stem) > 1:
                raise ThreadfixError(f'two subjects begin as "{patch.subject}" does.', _REWORD)
            variants[stem].setdefault(patch.text, version)
    return {
        text: f"{stem}-{oldest}.patch" if len(texts) > 1 else f"{stem}.patch"
        for stem, texts in variants.items()
        for text, oldest in texts.items()
    }


def _slug(subject: str) -> str:
    words = "-".join(re.findall(r"[a-z0-9]+", subject.lower())) or "patch"
    return words if len(words) <= 64 else words[:65].rpartition("-")[0]


def _write(manifest: Manifest, patches: Files) -> None:
    for name, text in patches.items():
        path = manifest.folder / name
        if not path.exists() or Patch.load(manifest.folder, name).text != text:
            write_file(path, text)
    if manifest != Manifest.load(manifest.folder):
        manifest.save()
    for path in unused_patches(manifest):
        path.unlink()
        if not any(path.parent.iterdir()):
            path.parent.rmdir()


def unused_patches(manifest: Manifest) -> list[Path]:
    used = {manifest.folder / name for r in manifest.releases.values() for name in r.series}
    return sorted(set(manifest.folder.glob("*/*.patch")) - used)
