"""Put the watcher's records into words."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass

from threadfix.report.watcher.records import Kind, Total


@dataclass(frozen=True)
class _Finding:
    noun: str
    outcome: str
    plural: str = ""


_FINDINGS = {
    Kind.FX_ERROR: _Finding("call", "would have raised the FX error"),
    Kind.UNCOMPILED: _Finding("call", "would have run uncompiled during another thread's FX trace"),
    Kind.REWIND: _Finding("compile", "would have rewound other threads' random numbers"),
    Kind.OVERLAP: _Finding(
        "checkpoint or fork", "overlapped another thread's draws", "checkpoints or forks"
    ),
    Kind.DUPLICATE: _Finding("call", "would have compiled what another thread had just compiled"),
    Kind.LIMIT: _Finding("frame", "would have hit the recompile limit across devices"),
}
_HEADINGS = {
    Kind.THREAD: "Threads other than the main one used torch, so other runs may meet other faults:",
    Kind.UNWATCHED: "warning: some of the program was not watched, so it cannot be cleared.",
    Kind.FAILURE: "warning: the watcher failed, so the program cannot be cleared.",
}
_NOT_WATCHED = (
    "No second thread compiled, traced, called compiled code or drew torch's random numbers. "
    "Not watched: threads that only change settings or objects, import modules or use Python's "
    "random module while the main one compiles, and the draws of threads that Python did not start."
)
_NAMES_SHOWN = 8


def describe(totals: dict[Kind, Total], release: str) -> str:
    seen = {kind for kind, total in totals.items() if total.count}
    lines = [""]  # The command's own output may have ended in the middle of a line.
    if seen & _FINDINGS.keys():
        lines.append(f"What stock torch {release} would have done in this run:")
    else:
        lines.append(f"No fault of stock torch {release} was counted in this run.")
    for kind, finding in _FINDINGS.items():
        if kind in seen:
            counted = _count(totals[kind].count, finding.noun, finding.plural)
            lines += [f"  {counted} {finding.outcome}", *_details(totals[kind])]
    for kind, heading in _HEADINGS.items():
        if kind in seen:
            lines += [heading, *_details(totals[kind])]
    if processes := totals[Kind.PROCESS].count:
        lines.append(f"Watched {_count(processes, 'process', 'processes')} with torch.")
    else:
        lines.append("Nothing was watched: no Python that the watcher reached imported torch.")
    if seen == {Kind.PROCESS}:
        return "\n".join([*lines, *textwrap.wrap(_NOT_WATCHED, 100), "tier: none"])
    return "\n".join([*lines, "tier: full"])


def _count(number: int, noun: str, plural: str) -> str:
    return f"{number} {noun if number == 1 else plural or noun + 's'}"


def _details(total: Total) -> Iterator[str]:
    for label, values in total.details.items():
        names = sorted(values)
        more = f" and {len(names) - _NAMES_SHOWN} more" if names[_NAMES_SHOWN:] else ""
        yield f"    {label}: {', '.join(names[:_NAMES_SHOWN])}{more}"
