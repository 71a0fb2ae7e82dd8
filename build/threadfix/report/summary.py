"""Put the watcher's records into words."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass

from threadfix.report.watcher.records import Kind, Total


@dataclass(frozen=True)
class _Finding:
    noun: str
    outcome: str
    tier: str
    always_shown: bool = True


# The smaller tier first.
_FINDINGS = {
    Kind.FX_ERROR: _Finding("call", "would have raised the FX error", "minimal"),
    Kind.UNCOMPILED: _Finding(
        "call", "would have run uncompiled during another thread's FX trace", "minimal", False
    ),
    Kind.REWIND: _Finding("compile", "would have rewound other threads' random numbers", "full"),
    Kind.POSSIBLE_REWIND: _Finding(
        "compile", "rewound random numbers while other threads were running", "full", False
    ),
    Kind.LIMIT: _Finding("frame", "would have hit the recompile limit across devices", "full"),
}
_POSSIBLE = "The numbers may be the compile's own. Run the report on the default tier to tell."
_NOT_WATCHED = (
    "Not watched: CUDA graphs, kernel tuning, first backward passes and the crash with no GPU; "
    "and the faults that only the full tier mends, such as those of Python's random module, "
    "config.patch, set_stance, overlapping exports and objects that change during a compile. "
    "This report does not clear them, nor a race that this run happened to miss."
)
_NAMES_SHOWN = 8


def describe(totals: dict[Kind, Total], release: str) -> str:
    processes = totals[Kind.PROCESS].count
    # The command's own output may have ended in the middle of a line.
    lines = ["", f"What stock torch {release} would have done in this run:"]
    tier = "none"
    for kind, finding in _FINDINGS.items():
        total = totals[kind]
        if total.count or finding.always_shown:
            lines.append(f"  {_count(total.count, finding.noun)} {finding.outcome}")
        if total.count:
            lines += _details(total)
            lines += [f"    {_POSSIBLE}"] if kind is Kind.POSSIBLE_REWIND else []
            tier = finding.tier
    if processes:
        lines.append(f"Watched {_count(processes, 'process')} with torch.")
    else:
        lines.append("Nothing was watched: no Python that the watcher reached imported torch.")
    if totals[Kind.FAILURE].count:
        lines.append("warning: the watcher failed, so these counts may be too low.")
        lines += _details(totals[Kind.FAILURE])
    return "\n".join([*lines, *textwrap.wrap(_NOT_WATCHED, 100), f"tier: {tier}"])


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 'es' if noun.endswith('s') else 's'}"


def _details(total: Total) -> Iterator[str]:
    for label, values in total.details.items():
        names = sorted(values)
        more = f" and {len(names) - _NAMES_SHOWN} more" if names[_NAMES_SHOWN:] else ""
        yield f"    {label}: {', '.join(names[:_NAMES_SHOWN])}{more}"
