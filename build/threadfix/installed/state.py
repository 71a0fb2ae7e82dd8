"""Decide from the hashes of its files what state an installed torch is in."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from threadfix.installed.distribution import Distribution
from threadfix.series.hashes import FileHashes, hash_of
from threadfix.series.series import Series
from threadfix.wheels.provenance import Provenance, patch_hashes

State = Literal["stock", "patched", "outdated", "modified"]


@dataclass(frozen=True)
class Status:
    state: State
    fixes: tuple[str, ...] = ()  # Those in force.
    edited: tuple[str, ...] = ()  # Files that someone else changed. We never overwrite them.


def _hashes_on_disk(torch: Distribution, files: Mapping[str, FileHashes]) -> dict[str, str | None]:
    contents = torch.read(files)
    return {path: hash_of(contents, path) for path in files}


def edited_files(torch: Distribution, files: Mapping[str, FileHashes]) -> tuple[str, ...]:
    """Those of `files` that are neither stock nor as patched."""
    found = _hashes_on_disk(torch, files)
    return tuple(p for p, known in files.items() if found[p] not in (known.before, known.after))


def _is_current(provenance: Provenance, series: Series) -> bool:
    if (provenance.tier, provenance.up_to) != (series.tier, series.up_to):
        return False
    if provenance.revision > series.revision:  # An old tool must not undo a newer one's work.
        return True
    own_hashes = provenance.method == "source" or provenance.patched_as
    if own_hashes and [*provenance.patches.values()] == [*patch_hashes(series).values()]:
        return True  # Someone's own tree or build has hashes of its own.
    return provenance.files == series.release.files


def inspect(torch: Distribution, series: Series, *, assumed: bool = False) -> Status:
    """If the release is only `assumed`, a file that is not that release's is no sign of an edit."""
    provenance = torch.provenance
    if provenance is None:
        files = dict(series.release.files)
    elif assumed or _is_current(provenance, series):
        files = dict(provenance.files)
    else:
        untouched = {p: FileHashes(h.before, h.before) for p, h in series.release.files.items()}
        files = {**untouched, **provenance.files}

    found = _hashes_on_disk(torch, files)
    changed = tuple(path for path in files if found[path] != files[path].before)
    if not torch.interrupted:
        # A release may need nothing from a tier. Then the record is all that there is.
        if not changed and (provenance is None or provenance.files):
            return Status("stock")
        if all(found[path] == files[path].after for path in files):
            if provenance is None:
                return Status("patched", series.release.fixes)
            if not _is_current(provenance, series):
                return Status("outdated", provenance.fixes)
            # The same files may have been recorded while the fixes had other names.
            is_same = provenance.files == series.release.files
            return Status("patched", series.release.fixes if is_same else provenance.fixes)
        if assumed and provenance is None:
            return Status("stock")
    # Without a record there is no original to go back to, whatever a changed file holds.
    return Status("modified", edited=edited_files(torch, files) if provenance else changed)
