"""Say whether an environment's torch is patched. Exits 0 only if it is."""

import argparse
import json
from collections.abc import Sequence
from typing import Any

from threadfix.commands.options import add_environment
from threadfix.installed.bug_report import bug_report
from threadfix.installed.change import fit_for
from threadfix.installed.distribution import Distribution
from threadfix.installed.environment import Environment
from threadfix.installed.state import inspect
from threadfix.installed.verify import run_races
from threadfix.series.manifest import Manifest
from threadfix.series.tier import FULL, RETIRED, RETIRED_NOTE
from threadfix.system.errors import ThreadfixError
from threadfix.system.progress import say

_LEFT_OVER = "Left over from an earlier patched torch, until `install` or `revert` deletes it:"
_NAMES_SHOWN = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_environment(parser)
    parser.add_argument(
        "--json", action="store_true", help="print one JSON object, with every fix and file"
    )
    parser.add_argument("--verify", action="store_true", help="also run the races there")
    parser.add_argument(
        "--bug-report", action="store_true", help="print only what a bug report needs, and exit 0"
    )


def run(args: argparse.Namespace) -> int:
    manifest = Manifest.load()
    environment = Environment.find(args.venv)
    if args.bug_report:
        print(bug_report(environment, manifest))
        return 0
    try:
        return _report(args, manifest, environment)
    except ThreadfixError as error:
        hint = "\n".join([error.hint, *_listed(_LEFT_OVER, _leftovers(environment))])
        raise ThreadfixError(error.cause, hint) from error


def _leftovers(environment: Environment) -> list[str]:
    return [path for found in environment.leftovers for path in found.paths]


def _report(args: argparse.Namespace, manifest: Manifest, environment: Environment) -> int:
    with Distribution.unchanging(environment.require_torch()) as torch:
        fit = fit_for(manifest, torch)
        status = inspect(torch, fit.series, assumed=bool(fit.assumed_for))
        leftovers = _leftovers(environment)
    series = fit.series
    release = manifest.release(series.release.version)
    if args.verify:
        say("Running the races")
    races = run_races(environment, series.tier) if args.verify else None
    available = [fix for fix in release.fixes if fix not in status.fixes]
    report = {
        "format": 1,
        "state": status.state,
        "release": torch.release,
        "variant": torch.variant.label,
        "python": environment.python_version,
        "location": str(torch.site),
        "method": torch.provenance.method if torch.provenance else None,
        "patched_as": torch.provenance.patched_as if torch.provenance else None,
        "tier": series.tier if status.state == "patched" else torch.recorded_tier,
        "up_to": series.up_to,
        "fixes": status.fixes,
        "available_fixes": available,
        "left_out_fixes": [fix for fix in available if fix not in series.release.fixes],
        "unavailable_fixes": manifest.missing_fixes(release),
        "edited_files": status.edited,
        "interrupted": torch.interrupted,
        "leftovers": leftovers,
        "races": races,
    }
    print(json.dumps(report, indent=2) if args.json else _describe(torch, report))
    return 0 if status.state == "patched" and not any((races or {}).values()) else 1


def _describe(torch: Distribution, report: dict[str, Any]) -> str:
    lines = [f"{report['state']}: {torch}"]
    if report["patched_as"]:
        lines.append(f"It was given the patches of {report['patched_as']}, with --as.")
    if report["up_to"]:
        lines.append(f"It has the series up to {report['up_to']}.")
    elif report["tier"] == RETIRED:
        lines.append(f"Its {RETIRED_NOTE}, which `install` gives it.")
    elif report["tier"] not in (None, FULL):
        empty = report["state"] == "patched" and not report["fixes"]
        note = ", from which this release needs nothing" if empty else ""
        lines.append(f"Tier: {report['tier']}{note}")
    lines.append(f"Fixes in force: {len(report['fixes'])}. `list` says what each fix mends.")
    if report["state"] == "stock":
        lines.append(f"`install` adds {len(report['available_fixes'])}.")
    elif report["left_out_fixes"]:
        lines.append(f"`install --tier {FULL}` adds {len(report['left_out_fixes'])}.")
    lines += _listed("Faults with no patch for this release:", report["unavailable_fixes"])
    if report["edited_files"]:
        lines += _listed("Changed by something else:", report["edited_files"])
    elif report["state"] == "modified":
        lines.append("It is partly patched. Run `install` or `revert` to make it whole.")
    elif report["state"] == "outdated":
        lines.append("It has an older series. Run `install` to replace that.")
    for race, fault in (report["races"] or {}).items():
        lines.append(f"Race {race}: {f'FAILED, {fault}' if fault else 'passed'}")
    return "\n".join([*lines, *_listed(_LEFT_OVER, report["leftovers"])])


def _listed(heading: str, names: Sequence[str]) -> list[str]:
    shown, rest = names[:_NAMES_SHOWN], len(names) - _NAMES_SHOWN
    more = [f"and {rest} more, which --json lists"] if rest > 0 else []
    return [heading, *(f"  {name}" for name in (*shown, *more))] if names else []
