"""Work out what a series does to an installed torch, whatever has been done to it before."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from threadfix.installed.distribution import REINSTALL, Distribution
from threadfix.series.hashes import hash_of
from threadfix.series.manifest import Manifest
from threadfix.series.series import Change, Series
from threadfix.series.tier import FULL, TIERS, successor
from threadfix.system.errors import ThreadfixError
from threadfix.system.files import Files, read_files
from threadfix.wheels.dist_info import record_lists
from threadfix.wheels.fit import Fit, advise


def fit_for(
    manifest: Manifest,
    torch: Distribution,
    as_release: str | None = None,
    tier: str | None = None,
    up_to: str | None = None,
) -> Fit:
    """A patched torch keeps its tier, and the release that --as named, until another is given."""
    if as_release is None and torch.provenance:
        as_release = torch.provenance.patched_as
    if tier is None:
        tier, up_to = _present_prefix(manifest, torch)
    read = partial(_read_stock, torch)
    fit = Fit.choose(manifest, torch.release, as_release, read, tier, up_to)
    if not fit.assumed_for and changed_by_conda(torch, fit.series):
        return Fit(fit.series, torch.release)
    return fit


def _present_prefix(manifest: Manifest, torch: Distribution) -> tuple[str, str | None]:
    if record := torch.provenance:
        if not record.up_to:
            return successor(record.tier or FULL), None
        recorded = manifest.releases.get(record.patched_as or record.release)
        return FULL, record.up_to if recorded and record.up_to in recorded.fixes else None
    # The output of `diff` leaves no record, so the files have to tell.
    release = manifest.releases.get(torch.release)
    found = torch.read(release.files if release else ())
    if release and any(hash_of(found, path) != h.before for path, h in release.files.items()):
        with suppress(ThreadfixError):  # A series that cannot be cut has no smaller tier.
            for tier in reversed(TIERS):
                files = Series.load(manifest, release, tier).release.files
                if files and all(hash_of(found, path) == h.after for path, h in files.items()):
                    return tier, None
    return FULL, None


def changed_by_conda(torch: Distribution, series: Series) -> bool:
    """Whether touched files differ from the official ones only as conda's packagers made them."""
    about = read_files(torch.dist_info, ["INSTALLER", "RECORD"])
    if about.get("INSTALLER", b"").strip() != b"conda":
        return False
    # The RECORD's rows for the files that we have patched are ours.
    recorded = torch.provenance.files if torch.provenance else {}
    files = torch.read(set(series.paths).difference(recorded))
    changed = {path: files[path] for path in series.altered(files) if path in files}
    return bool(changed) and record_lists(about.get("RECORD", b""), changed)


def refuse_edits(
    torch: Distribution, edited: tuple[str, ...], manifest: Manifest | None = None
) -> None:
    """With a `manifest`, the message says whether --as would take the files as they are."""
    if not edited:
        return
    hint = f"Nothing was changed. Copy any work that you want to keep. {REINSTALL}"
    if manifest and not torch.provenance:
        hint += f"\n{advise(manifest, torch.release, partial(_read_stock, torch))}"
    raise ThreadfixError(
        f"{torch} has changes that this tool did not make, in {', '.join(edited)}.", hint.strip()
    )


def saved_originals(torch: Distribution) -> Files:
    files = torch.provenance.files if torch.provenance else {}
    originals = torch.saved(list(files))
    for path, hashes in files.items():
        if hash_of(originals, path) != hashes.before:
            raise ThreadfixError(f"the saved original of {path} is lost or damaged.", REINSTALL)
    return originals


def _read_stock(torch: Distribution, paths: Sequence[str]) -> Files:
    recorded = torch.provenance.files if torch.provenance else {}
    originals = {path: text for path, text in saved_originals(torch).items() if path in paths}
    return torch.read(set(paths).difference(recorded)) | originals


def planned_change(torch: Distribution, fit: Fit) -> tuple[Change, Files]:
    """The change from stock, and the originals of files that only an earlier series touched."""
    paths = fit.series.paths
    restored = {path: text for path, text in saved_originals(torch).items() if path not in paths}
    return fit.apply(_read_stock(torch, paths), torch), restored
