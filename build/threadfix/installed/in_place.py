"""Patch and restore an installed torch so that a kill at any moment can be recovered from.

Both directions follow one rule: no file of torch changes unless dist-info holds the originals
and a pending record. Every write is a rename, so each file is then either stock or patched, and
`_restore` takes any mixture of the two back to stock.
"""

import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from threadfix.installed.change import (
    changed_by_conda,
    fit_for,
    planned_change,
    refuse_edits,
    saved_originals,
)
from threadfix.installed.distribution import REINSTALL, Distribution
from threadfix.installed.environment import Environment
from threadfix.installed.leftovers import Leftovers
from threadfix.installed.state import edited_files, inspect
from threadfix.series.manifest import Manifest
from threadfix.series.series import Change, Series
from threadfix.system.errors import ThreadfixError
from threadfix.system.files import Files, read_file, read_files, remove_partials, write_file
from threadfix.system.locking import exclusive
from threadfix.system.process import run
from threadfix.wheels.dist_info import edit_record, record_paths
from threadfix.wheels.fit import Fit
from threadfix.wheels.provenance import (
    FOLDER,
    PENDING_FILE,
    RECORD_FILE,
    Provenance,
    stock_copy,
    supporting_files,
)

# These say which file an installer took torch from, which is untrue once it is restored.
_ORIGIN_FILES = ("direct_url.json", "uv_cache.json")


def install(environment: Environment, manifest: Manifest, tier: str | None = None) -> None:
    """Bring an official torch up to the current series, by default in its tier."""
    with locked(environment) as torch:
        fit = fit_for(manifest, torch, tier=tier)
        if fit.assumed_for:
            raise ThreadfixError(f"{torch} is not an official build.", "Use `install` on it.")
        if change := prepare(torch, fit, manifest):
            apply(environment, torch, fit, change)


def prepare(torch: Distribution, fit: Fit, manifest: Manifest) -> Change | None:
    """What `apply` has to do, or None if it is done. Whatever would stop that raises here."""
    status = inspect(torch, fit.series, assumed=bool(fit.assumed_for))
    refuse_edits(torch, status.edited, manifest)
    if status.state == "patched":
        return None
    change, _ = planned_change(torch, fit)
    _require_writable(torch, _paths(torch, change))
    record_paths(read_files(torch.dist_info, ["RECORD"]).get("RECORD", b""))  # Or it raises.
    return change


def apply(environment: Environment, torch: Distribution, fit: Fit, change: Change) -> None:
    """Call it in the same `locked` block as `prepare`."""
    with _changing(environment, torch, _paths(torch, change)):
        _restore(torch)
        _patch(Distribution.find(torch.site), fit, change)


def _paths(torch: Distribution, change: Change) -> list[str]:
    return sorted({*(torch.provenance.files if torch.provenance else ()), *change.paths})


def revert(environment: Environment, manifest: Manifest) -> bool:
    """Restore the stock files. Return whether there was anything to restore."""
    with locked(environment) as torch:
        if torch.provenance:
            refuse_edits(torch, edited_files(torch, torch.provenance.files))
        else:
            series = Series.load(manifest, manifest.release(torch.release))
            status = inspect(torch, series, assumed=changed_by_conda(torch, series))
            refuse_edits(torch, status.edited)
            if status.state != "stock":
                raise ThreadfixError(f"{torch} was patched by other means.", REINSTALL)
        if torch.provenance or torch.debris:
            paths = list(torch.provenance.files) if torch.provenance else []
            _require_writable(torch, paths)
            with _changing(environment, torch, paths):
                _restore(torch)
        return torch.provenance is not None


def clear_leftovers(environment: Environment) -> list[str]:
    """Return what was deleted. The record goes last, so that a second run can finish."""
    cleared = []
    for site in (found.site for found in environment.leftovers):
        with exclusive(site):
            leftovers = Leftovers.find(site)
            for path in (*leftovers.modules, *leftovers.vanished):
                _put(site / path, None)
                for folder in Path(path).parents[:-1]:
                    with suppress(OSError):  # An empty torch/ would import as an empty package.
                        (site / folder).rmdir()
            for folder in leftovers.folders:
                shutil.rmtree(folder)
            cleared += leftovers.paths
    return cleared


@contextmanager
def locked(environment: Environment) -> Iterator[Distribution]:
    site = environment.require_torch(to_change=True)
    with exclusive(site):
        yield Distribution.find(site)


def _require_writable(torch: Distribution, paths: list[str]) -> None:
    folders = {torch.site, torch.dist_info, *((torch.site / path).parent for path in paths)}
    folders |= {folder / "__pycache__" for folder in folders}
    for folder in filter(Path.exists, sorted(folders)):
        # The mode counts even for root, who could ignore it: someone froze this environment.
        if not os.access(folder, os.W_OK) or not folder.stat().st_mode & 0o222:
            raise ThreadfixError(
                f"{folder} is read-only.",
                "Nothing was changed. Run this as its owner. `run -- COMMAND` needs no writing.",
            )


@contextmanager
def _changing(environment: Environment, torch: Distribution, paths: list[str]) -> Iterator[None]:
    had_bytecode = any(_bytecode(torch.site / "torch" / "__init__.py"))
    # New files must be as readable as the rest of a shared environment.
    previous = os.umask(0o777 & ~stat.S_IMODE(torch.dist_info.stat().st_mode))
    try:
        yield
        sources = [torch.site / path for path in paths if (torch.site / path).exists()]
        if had_bytecode and sources:
            # Or a job that cannot write here compiles these files at every start.
            run([environment.python, "-I", "-B", "-m", "compileall", "-q", *sources], check=False)
    finally:
        os.umask(previous)


def _bytecode(source: Path) -> Iterable[Path]:
    return (source.parent / "__pycache__").glob(f"{source.stem}.*.pyc*")


def _put(source: Path, content: bytes | None) -> None:
    """Replace or delete a module. Its bytecode goes too: some kinds are never checked."""
    for cached in _bytecode(source):
        cached.unlink(missing_ok=True)
    if content is not None:
        write_file(source, content)
        return
    source.unlink(missing_ok=True)
    remove_partials(source)
    for folder in (source.parent / "__pycache__", source.parent):
        with suppress(OSError):  # Only empty ones go.
            folder.rmdir()


def _copy_times(source: Path, target: Path) -> None:
    times = source.stat()
    os.utime(target, ns=(times.st_atime_ns, times.st_mtime_ns))


def _write_record(old: Path, new: Path, written: Files, gone: set[str]) -> None:
    """Write `new`'s RECORD from `old`'s, less any provenance and the files that are `gone`."""
    if not (old / "RECORD").exists():  # A system's package manager keeps its own list.
        return
    stale = (
        f"{old.name}/{FOLDER}/",
        *(f"{Path(path).parent}/__pycache__/{Path(path).stem}." for path in gone),
    )

    def rename(path: str) -> str | None:
        if path in gone or path.startswith(stale):
            return None
        return path.replace(f"{old.name}/", f"{new.name}/")

    write_file(new / "RECORD", edit_record(read_file(old / "RECORD"), written, rename))


def _patch(torch: Distribution, fit: Fit, change: Change) -> None:
    info, series = torch.dist_info, fit.series
    provenance = Provenance.describe(series, change, "in-place", torch.variant, info.name, {})
    provenance = fit.noted_in(provenance)
    added = supporting_files(series, {**change.before, **read_files(info, ["RECORD"])})
    for name, content in added.items():
        write_file(info / name, content)
    for path in change.before:
        _copy_times(torch.site / path, info / stock_copy(path))
    added[RECORD_FILE] = provenance.to_json()
    write_file(info / PENDING_FILE, added[RECORD_FILE])

    written = {**change.after, **{f"{info.name}/{name}": text for name, text in added.items()}}
    _write_record(info, info, written, change.before.keys() - change.after.keys())
    # New modules first, so that a file never imports one that is not there yet.
    for path in sorted(provenance.files, key=lambda path: path in change.before):
        _put(torch.site / path, change.after.get(path))
    (info / PENDING_FILE).replace(info / RECORD_FILE)


def _restore(torch: Distribution) -> None:
    for folder in torch.debris:
        shutil.rmtree(folder)
    if torch.provenance is None:
        return
    originals = saved_originals(torch)
    old, new = torch.dist_info, torch.site / torch.provenance.stock_dist_info
    if not torch.interrupted:
        (old / RECORD_FILE).replace(old / PENDING_FILE)
    for path in sorted(torch.provenance.files, key=lambda path: path not in originals):
        _put(torch.site / path, originals.get(path))
        if path in originals:
            _copy_times(old / stock_copy(path), torch.site / path)

    gone = torch.provenance.files.keys() - originals.keys()
    written = dict(originals)
    if torch.provenance.method != "in-place":
        gone |= {f"{old.name}/{name}" for name in _ORIGIN_FILES}
        written |= {f"{new.name}/{n}": text for n, text in _restore_metadata(torch, new).items()}
    # A vendor's RECORD may be wrong about its own files, and only a copy gives that back.
    if record := torch.saved(["RECORD"]):
        write_file(new / "RECORD", record["RECORD"])
    else:
        _write_record(old, new, written, gone)
    (old / PENDING_FILE).unlink()
    shutil.rmtree(old / FOLDER if new == old else old)


def _restore_metadata(torch: Distribution, new: Path) -> Files:
    """Take the label off a patched wheel's dist-info. Return the files that this changes."""
    old = torch.dist_info
    for name in _ORIGIN_FILES:
        (old / name).unlink(missing_ok=True)
    # Copied, because a Docker layer cannot rename a folder of an earlier layer.
    names = [str(path.relative_to(old)) for path in old.rglob("*")] if new != old else []
    kept = [name for name in names if name != "RECORD" and not name.startswith(f"{FOLDER}/")]
    restored = torch.saved(["METADATA", "WHEEL"])
    for name, content in {**read_files(old, kept), **restored}.items():
        write_file(new / name, content)
    return restored
