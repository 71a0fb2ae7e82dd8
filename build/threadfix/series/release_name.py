"""Read a release as people write it, or as torch and pip print it."""

import re
from dataclasses import dataclass

from packaging.version import InvalidVersion, Version

from threadfix.series.variant import Variant
from threadfix.system.errors import ThreadfixError


@dataclass(frozen=True)
class ReleaseName:
    version: str
    label: str  # What follows the plus sign, if anything does.

    @classmethod
    def parse(cls, text: str) -> "ReleaseName":
        """Read any of 2.10, v2.10.0, 2.10.0+cu128 and 2.10.0+cu128.threadfix1."""
        try:
            version = Version(text)
        except InvalidVersion as error:
            raise ThreadfixError(
                f"{text!r} is not a torch release.", "Write it as 2.10.0 or 2.10.0+cu128."
            ) from error
        is_short = version.public == f"{version.major}.{version.minor}"
        label = (version.local or "").partition(".threadfix")[0]
        return cls(version.public + (".0" if is_short else ""), label)

    def variant(self, cuda: str | None = None) -> Variant | None:
        """The build that the label or the option --cuda names. The two must agree."""
        option = Variant.parse(cuda) if cuda else None
        if not self.label:
            return option
        if not re.fullmatch(r"cpu|xpu|cu\d{3}|rocm[\d.]+", self.label):
            raise ThreadfixError(
                f"+{self.label} is not one of PyTorch's builds, such as +cu128 or +cpu.",
                f"Correct it, or write --torch {self.version}.",
            )
        labelled = Variant(self.label)
        if option not in (None, labelled):
            raise ThreadfixError(
                f"--torch {self.version}+{self.label} is for {labelled}, and --cuda for {option}.",
                f"Leave out --cuda, or write --torch {self.version}.",
            )
        return labelled


def chosen_variant(torch: str | None, cuda: str | None) -> Variant | None:
    """The build that the options --torch and --cuda name, if they name one."""
    if torch:
        return ReleaseName.parse(torch).variant(cuda)
    return Variant.parse(cuda) if cuda else None
