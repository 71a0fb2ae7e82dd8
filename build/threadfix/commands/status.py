"""Say whether an environment's torch is patched. Exits 0 only if it is."""

import argparse
import json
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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_environment(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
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
    leftovers = [path for found in environment.leftovers for path in found.paths]
    try:
        return _report(args, manifest, environment, leftovers)
    except ThreadfixError as error:
        hint = "\n".join([error.hint, *_describe_leftovers(leftovers)])
        raise ThreadfixError(error.cause, hint) from error


def _report(
    args: argparse.Namespace, manifest: Manifest, environment: Environment, leftovers: list[str]
) -> int:
    torch = Distribution.find(environment.require_torch())
    fit = fit_for(manifest, torch)
    series = fit.series
    release = manifest.release(series.release.version)
    status = inspect(torch, series, assumed=bool(fit.assumed_for))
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
    print(json.dumps(report, indent=2) if args.json else _describe(torch, manifest, report))
    return 0 if status.state == "patched" and not any((races or {}).values()) else 1


def _describe(torch: Distribution, manifest: Manifest, report: dict[str, Any]) -> str:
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
    left_out = report["left_out_fixes"]
    for heading, names in (
        ("Fixes in force:", report["fixes"]),
        ("Fixes that `install` adds:", [f for f in report["available_fixes"] if f not in left_out]),
        (f"Fixes that are left out, and that `install --tier {FULL}` adds:", left_out),
        ("Faults with no patch for this release:", report["unavailable_fixes"]),
    ):
        lines += [heading] if names else []
        for name in names:
            fix = manifest.fixes.get(name)
            lines.append(f"  {name}: {fix.summary}" if fix else f"  {name}")
    if report["edited_files"]:
        lines += ["Changed by something else:", *(f"  {path}" for path in report["edited_files"])]
    elif report["state"] == "modified":
        lines.append("It is partly patched. Run `install` or `revert` to make it whole.")
    elif report["state"] == "outdated":
        lines.append("It has an older series. Run `install` to replace that.")
    for race, fault in (report["races"] or {}).items():
        lines.append(f"Race {race}: {f'FAILED, {fault}' if fault else 'passed'}")
    return "\n".join([*lines, *_describe_leftovers(report["leftovers"])])


def _describe_leftovers(paths: list[str]) -> list[str]:
    heading = "Left over from an earlier patched torch, until `install` or `revert` deletes it:"
    return [heading, *(f"  {path}" for path in paths)] if paths else []
