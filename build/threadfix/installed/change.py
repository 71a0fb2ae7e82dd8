"""Work out what a series does to an installed torch, whatever has been done to it before."""

from threadfix.errors import ThreadfixError
from threadfix.files import Files, read_files
from threadfix.installed.distribution import REINSTALL, Distribution
from threadfix.manifest import hash_of
from threadfix.series import Change, Series


def refuse_edits(torch: Distribution, edited: tuple[str, ...]) -> None:
    if edited:
        raise ThreadfixError(
            f"{torch} has changes that this tool did not make, in {', '.join(edited)}.",
            f"Nothing was changed. Copy any work that you want to keep. {REINSTALL}",
        )


def saved_originals(torch: Distribution) -> Files:
    files = torch.provenance.files if torch.provenance else {}
    originals = torch.saved(list(files))
    for path, hashes in files.items():
        if hash_of(originals, path) != hashes.before:
            raise ThreadfixError(f"the saved original of {path} is lost or damaged.", REINSTALL)
    return originals


def planned_change(torch: Distribution, series: Series) -> tuple[Change, Files]:
    """The change from stock, and the originals of files that only an earlier series touched."""
    recorded = torch.provenance.files if torch.provenance else {}
    paths, originals = set(series.paths), saved_originals(torch)
    stock = read_files(torch.site, paths.difference(recorded))
    stock |= {path: content for path, content in originals.items() if path in paths}
    restored = {path: content for path, content in originals.items() if path not in paths}
    return series.apply_verified(stock, torch), restored
