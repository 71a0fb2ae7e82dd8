"""Decide which official wheel the user's options ask for."""

import re
import sys
import sysconfig
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from packaging.version import Version

from threadfix.series.manifest import Manifest, Release
from threadfix.series.release_name import chosen_variant
from threadfix.series.variant import Variant
from threadfix.system.errors import ThreadfixError
from threadfix.system.progress import say

# Gives the releases that have a wheel of this build, for this Python, on this index.
AskIndex = Callable[[Variant, str, str | None], Collection[str]]


@dataclass(frozen=True)
class Request:
    version: str
    variant: Variant | None  # None takes whichever build PyPI has.
    python: str
    on_pypi: bool = True
    index_url: str | None = None
    if_absent: str = ""  # What to try if no index has it.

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
    """With no network: the newest release that is known to have this build, best on PyPI."""
    built = [release for release in manifest.releases.values() if variant in release.variants]
    if not built:
        known = {v.option for release in manifest.releases.values() for v in release.variants}
        raise ThreadfixError(
            f"no supported release has an official {variant} wheel that could be found.",
            f"Use --cuda with one of {', '.join(sorted(known))}; "
            "or choose --torch and compile it with --from-source.",
        )
    return _newest([release for release in built if python in release.pythons] or built, variant)


def _newest(usable: Sequence[Release], variant: Variant) -> Release:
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
    ask: AskIndex | None = None,
) -> Request:
    python = parse_python(python) if python else running_python()
    if torch:
        release = manifest.release(torch)
        variant = chosen_variant(torch, cuda) or release.pypi_variant
    elif cuda:
        variant = Variant.parse(cuda)
        releases = manifest.releases.values()
        on_pypi = any(known.pypi_variant == variant for known in releases)
        offered = ask(variant, python, index_url) if ask and not on_pypi else ()
        usable = [known for known in releases if known.version in offered]
        # With no answer, as when offline, a release that we know of may be in the cache.
        release = _newest(usable, variant) if usable else default_release(manifest, variant, python)
    else:
        raise ThreadfixError(
            "no torch was chosen.", "Give --cuda 12.8, --torch 2.11.0, or both. `list` shows them."
        )
    other_python = f"Use --python with one of {', '.join(release.pythons)}."
    oldest = min(Version(known.removesuffix("t")) for known in release.pythons)
    if Version(python.removesuffix("t")) < oldest and not index_url:
        raise ThreadfixError(
            f"torch {release.version} has no official wheel for Python {python}.", other_python
        )
    # Only the index knows what exists. The builds that we know of serve as advice.
    if_absent = "" if python in release.pythons else other_python
    if variant not in release.variants:
        others = [r for r in manifest.releases.values() if variant in r.variants]
        others = [r for r in others if r.pypi_variant == variant] or others
        choose = f" choose --torch {others[-1].version}," if others else ""
        if_absent = f"Use --cuda {release.pypi_cuda},{choose} or compile it with --from-source."
    on_pypi = variant == release.pypi_variant
    return Request(release.version, variant, python, on_pypi, index_url, if_absent)
