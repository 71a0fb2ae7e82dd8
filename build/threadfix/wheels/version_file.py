"""Read torch/version.py without running it."""

import re
from dataclasses import dataclass

from packaging.version import InvalidVersion, Version

from threadfix.series.variant import CPU, Variant
from threadfix.system.errors import ThreadfixError

VERSION_FILE = "torch/version.py"
_MAX_SIZE = 10_000  # A real one has about 300 bytes.


@dataclass(frozen=True)
class VersionFile:
    release: str
    variant: Variant
    commit: str

    @classmethod
    def parse(cls, content: bytes, origin: object) -> "VersionFile":
        if len(content) > _MAX_SIZE:
            raise ThreadfixError(
                f"{VERSION_FILE} in {origin} is larger than the limit of {_MAX_SIZE:,} bytes.",
                "Get a fresh copy of torch.",
            )
        assignment = r"""^(\w+)(?::[^=\n]+)? *= *['"](.*)['"]\s*$"""
        values = dict(re.findall(assignment, content.decode(errors="replace"), re.MULTILINE))
        try:
            version = Version(values.get("__version__", ""))
        except InvalidVersion as error:
            raise ThreadfixError(
                f"{VERSION_FILE} in {origin} names no version.", "Get a fresh copy of torch."
            ) from error
        if "cuda" in values:
            variant = Variant("cu" + "".join(values["cuda"].split(".")[:2]))
        elif version.local and version.local.startswith(("rocm", "xpu")):
            variant = Variant(version.local)
        elif "hip" in values:
            variant = Variant("rocm" + ".".join(values["hip"].split(".")[:2]))
        else:
            variant = CPU
        # A nightly is not the release that it precedes. A distribution's .postN rebuild is.
        release = version.public if version.is_prerelease else version.base_version
        return cls(release, variant, values.get("git_version", ""))
