"""The tiers: `full` is a release's whole series, and `minimal` is its first few fixes."""

MINIMAL, FULL = TIERS = ("minimal", "full")
# Stored records and patch folders may name this tier, whose fixes are all in `full`.
RETIRED = "core"
RETIRED_NOTE = f"tier {RETIRED} is now part of {FULL}"


def covers(tier: str | None, other: str) -> bool:
    """None stands for less than the smallest tier."""
    return tier is not None and TIERS.index(tier) >= TIERS.index(other)


def successor(stored: str) -> str:
    """The tier that holds the fixes of one that a stored file names."""
    return FULL if stored == RETIRED else stored
