"""The record, kept in torch's dist-info, of what was patched and how to undo it.

    threadfix/provenance.json     the record
    threadfix/patches/NAME        the text of each patch
    threadfix/stock/PATH.orig     each changed file as it was

Wheels and environments outlive the tool that made them. Add keys freely; raise FORMAT for any
other change, and go on reading the older formats.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Literal

from threadfix import __version__
from threadfix.series.hashes import FileHashes, parse_hashes
from threadfix.series.series import Change, Series
from threadfix.series.tier import FULL, RETIRED, TIERS
from threadfix.series.variant import Variant
from threadfix.system.errors import ThreadfixError
from threadfix.system.files import Files, is_inside, sha256

FORMAT = 1
FOLDER = "threadfix"
RECORD_FILE = f"{FOLDER}/provenance.json"
# The record has this name while files are being changed, and its own only when all are patched.
PENDING_FILE = f"{FOLDER}/pending.json"

Method = Literal["wheel", "source", "in-place", "overlay"]


def stock_copy(path: str) -> str:
    """Where the original of a file is kept. The suffix stops installers from compiling it."""
    return f"{FOLDER}/stock/{path}.orig"


def patch_hashes(series: Series) -> dict[str, str]:
    return {patch.name: sha256(patch.text) for patch in series.patches}


@dataclass(frozen=True)
class Provenance:
    tool_version: str
    method: Method
    release: str
    variant: str
    revision: int
    stock_dist_info: str  # The folder's name before any label was added.
    patches: Mapping[str, str]  # The sha256 of each, in order.
    files: Mapping[str, FileHashes]
    base: Mapping[str, str] = field(default_factory=dict)  # The wheel or source that was patched.
    fixes: tuple[str, ...] = ()
    patched_as: str | None = None  # The release that --as named. `release` is the build's own.
    tier: str | None = FULL  # May be RETIRED. None if `up_to` ends before the smallest does.
    up_to: str | None = None

    @classmethod
    def describe(
        cls,
        series: Series,
        change: Change,
        method: Method,
        variant: Variant,
        stock_dist_info: str,
        base: Mapping[str, str],
    ) -> "Provenance":
        return cls(
            tool_version=__version__,
            method=method,
            release=series.release.version,
            variant=variant.label,
            revision=series.revision,
            stock_dist_info=stock_dist_info,
            patches=patch_hashes(series),
            files=change.hashes,
            base=base,
            fixes=series.release.fixes,
            tier=series.tier,
            up_to=series.up_to,
        )

    @classmethod
    def parse(cls, content: bytes, origin: object) -> "Provenance":
        try:
            data = json.loads(content)
            if data["format"] > FORMAT:
                raise ThreadfixError(
                    f"{origin} was written by a newer tool, version {data['tool_version']}.",
                    "Update the tool.",
                )
            if "/" in data["stock_dist_info"] or not is_inside(data["stock_dist_info"]):
                raise ValueError("stock_dist_info is not the name of a folder")
            # A record with no "fixes" has each patch in a folder that is named for its fix.
            named = dict.fromkeys(name.partition("/")[0] for name in data["patches"])
            data["fixes"] = tuple(data.get("fixes", named))
            data = {"patched_as": None, "tier": FULL, "up_to": None, **data}
            if data["tier"] not in (*TIERS, RETIRED, None):
                raise ValueError(f"there is no tier {data['tier']}")
            values = {name: data[name] for name in cls.__dataclass_fields__}
            record = cls(**{**values, "files": parse_hashes(data["files"])})
            record._require_plain_values()
            return record
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            why = "it is nested too deeply" if isinstance(error, RecursionError) else repr(error)
            raise ThreadfixError(f"{origin} is damaged: {why:.200}.", "Reinstall torch.") from error

    def _require_plain_values(self) -> None:
        texts = [self.tool_version, self.method, self.release, self.variant, *self.fixes]
        texts += [*self.patches.values(), *self.base.values()]
        optional = [self.patched_as, self.up_to]
        optional += [value for row in self.files.values() for value in (row.before, row.after)]
        texts += [value for value in optional if value is not None]
        if not isinstance(self.revision, int) or not all(isinstance(text, str) for text in texts):
            raise ValueError("a value is nested, or of the wrong type")

    def to_json(self) -> bytes:
        return (json.dumps({"format": FORMAT, **asdict(self)}, indent=2) + "\n").encode()


def supporting_files(series: Series, originals: Files) -> dict[str, bytes]:
    """What goes into dist-info beside the record."""
    return {
        **{f"{FOLDER}/patches/{patch.name}": patch.text for patch in series.patches},
        **{stock_copy(path): content for path, content in originals.items()},
    }
