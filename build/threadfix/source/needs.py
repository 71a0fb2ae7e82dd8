"""What each line of releases asks of the toolchain, as its CMake files and README say."""

from dataclasses import dataclass

from packaging.version import Version


@dataclass(frozen=True)
class Needs:
    standard: int  # Of C++.
    gcc: Version
    cuda: Version

    @classmethod
    def of(cls, version: str) -> "Needs":
        line = Version(version).release[:2]
        return next(needs for first, needs in _FROM_RELEASE.items() if line >= first)


_FROM_RELEASE = {
    (2, 14): Needs(20, Version("11.3"), Version("12.6")),
    (2, 12): Needs(20, Version("11.3"), Version("12.1")),
    (2, 9): Needs(17, Version("9.4"), Version("12.0")),
    (0, 0): Needs(17, Version("9.4"), Version("11.0")),
}
