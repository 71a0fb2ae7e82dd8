"""An installed torch: its release, its dist-info, and what the tool recorded there."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from threadfix.installed.leftovers import Leftovers, dist_infos
from threadfix.series.variant import Variant
from threadfix.system.errors import ThreadfixError
from threadfix.system.files import Files, read_file, read_files
from threadfix.system.locking import shared
from threadfix.wheels.provenance import FOLDER, PENDING_FILE, RECORD_FILE, Provenance, stock_copy
from threadfix.wheels.repack import LABEL
from threadfix.wheels.version_file import VERSION_FILE, VersionFile

REINSTALL = "Reinstall torch, as in `pip install --force-reinstall --no-deps torch==VERSION`."


@dataclass(frozen=True)
class Distribution:
    site: Path
    dist_info: Path
    release: str
    variant: Variant
    provenance: Provenance | None
    interrupted: bool
    debris: tuple[Path, ...]  # Folders that a killed run had yet to fill, or to delete.
    leftovers: Leftovers  # Of a torch that was there before. They count as absent.

    @classmethod
    def find(cls, site: Path) -> "Distribution":
        version_file = read_files(site, [VERSION_FILE]).get(VERSION_FILE, b"")
        about = VersionFile.parse(version_file, site)
        build, leftovers = (about.release, about.variant), Leftovers.find(site)
        folders = [folder for folder in dist_infos(site) if folder not in leftovers.folders]
        live = [folder for folder in folders if folder / FOLDER not in leftovers.folders]
        records = [folder / name for folder in live for name in (PENDING_FILE, RECORD_FILE)]
        record = next(filter(Path.is_file, records), None)
        if record:
            provenance = Provenance.parse(read_file(record), record)
            dist_info, interrupted = record.parent.parent, record.name != Path(RECORD_FILE).name
            return cls(site, dist_info, *build, provenance, interrupted, (), leftovers)

        labelled = [folder for folder in folders if f".{LABEL}" in folder.name]
        plain = [folder for folder in folders if folder not in labelled]
        # System packages and `setup.py install` leave no RECORD.
        stock = [folder for folder in plain if (folder / "RECORD").is_file()] or plain
        if len(stock) != 1:
            raise ThreadfixError(
                f"the torch in {site} has {len(stock)} usable dist-info folders, not one.",
                f"{REINSTALL} For a source tree, use build --from-source.",
            )
        debris = tuple(filter(Path.exists, [*labelled, stock[0] / FOLDER]))
        return cls(site, stock[0], *build, None, False, debris, leftovers)

    @classmethod
    @contextmanager
    def unchanging(cls, site: Path) -> Iterator["Distribution"]:
        """No `install` or `revert` runs during the block, so none is seen half done."""
        with shared(site):
            yield cls.find(site)

    @property
    def recorded_tier(self) -> str | None:
        return self.provenance.tier if self.provenance else None

    def read(self, paths: Iterable[str]) -> dict[str, bytes]:
        return read_files(self.site, (path for path in paths if path not in self.leftovers.modules))

    def saved(self, paths: list[str]) -> Files:
        """The originals of those of `paths` that the provenance keeps."""
        copies = read_files(self.dist_info, map(stock_copy, paths))
        return {path: copies[stock_copy(path)] for path in paths if stock_copy(path) in copies}

    def __str__(self) -> str:
        return f"torch {self.release} ({self.variant}) in {self.site}"
