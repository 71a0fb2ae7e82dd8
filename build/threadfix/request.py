"""Decide which official wheel the user's options ask for."""

import re
import sys
import sysconfig
from dataclasses import dataclass

from threadfix.errors import ThreadfixError
from threadfix.manifest import Manifest, Release
from threadfix.progress import say
from threadfix.variant import Variant


@dataclass(frozen=True)
class Request:
    version: str
    variant: Variant | None  # None takes whichever build PyPI has.
    python: str
    on_pypi: bool = True
    index_url: str | None = None

    def __str__(self) -> str:
        variant = f"{self.variant}, " if self.variant else ""
        return f"torch {self.version} ({variant}Python {self.python})"


def running_python() -> str:
    suffix = "t" if sysconfig.get_config_var("Py_GIL_DISABLED") else ""
    return f"3.{sys.version_info.minor}{suffix}"


def parse_python(text: str) -> str:
    """Read any of 3.12, 3.12.1, 312, cp312, python3.12 and 3.13t."""
    match = re.fullmatch(r"(?:cp|python)?3\.?(\d+)(?:\.\d+)?(t?)", text.strip().lower())
    if not match:
        raise ThreadfixError(f"{text!r} is not a Python version.", "Write it as 3.12 or 3.13t.")
    return f"3.{match[1]}{match[2]}"


def default_release(manifest: Manifest, variant: Variant, python: str | None = None) -> Release:
    """The newest release that has this build on PyPI, or else on PyTorch's index."""
    built = [release for release in manifest.releases.values() if variant in release.variants]
    if not built:
        known = {v.option for release in manifest.releases.values() for v in release.variants}
        raise ThreadfixError(
            f"no supported release has an official {variant} wheel.",
            f"Use --cuda with one of {', '.join(sorted(known))}; "
            "or choose --torch and compile it with --from-source.",
        )
    usable = [release for release in built if python in release.pythons] or built
    chosen = ([release for release in usable if release.pypi_variant == variant] or usable)[-1]
    if others := [release.version for release in usable if release is not chosen]:
        choices = ", ".join(others)
        say(f"Choosing torch {chosen.version} for {variant}. --torch also takes {choices}.")
    return chosen


def resolve(
    manifest: Manifest,
    *,
    torch: str | None,
    cuda: str | None = None,
    python: str | None = None,
    index_url: str | None = None,
) -> Request:
    python = parse_python(python) if python else running_python()
    if torch:
        release = manifest.release(torch)
        variant = Variant.parse(cuda) if cuda else release.pypi_variant
    elif cuda:
        variant = Variant.parse(cuda)
        release = default_release(manifest, variant, python)
    else:
        raise ThreadfixError(
            "no torch was chosen.", "Give --cuda 12.8, --torch 2.11.0, or both. `list` shows them."
        )
    # Someone else's index may have builds that PyTorch's lacks.
    if variant not in release.variants and not index_url:
        others = [r for r in manifest.releases.values() if variant in r.variants]
        others = [r for r in others if r.pypi_variant == variant] or others
        choose = f" choose --torch {others[-1].version}," if others else ""
        raise ThreadfixError(
            f"torch {release.version} has no official {variant} wheel.",
            f"Use --cuda {release.pypi_cuda},{choose} or compile it with --from-source.",
        )
    if python not in release.pythons and not index_url:
        raise ThreadfixError(
            f"torch {release.version} has no official wheel for Python {python}.",
            f"Use --python with one of {', '.join(release.pythons)}.",
        )
    return Request(release.version, variant, python, variant == release.pypi_variant, index_url)
