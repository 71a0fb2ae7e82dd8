"""Gather what a bug report needs. It imports no torch, so it works where that import fails."""

import platform
import shutil

from threadfix import __version__
from threadfix.installed.change import fit_for
from threadfix.installed.distribution import Distribution
from threadfix.installed.environment import Environment
from threadfix.installed.state import inspect
from threadfix.series.manifest import Manifest
from threadfix.series.series import digest_of
from threadfix.system.errors import ThreadfixError
from threadfix.system.files import read_files
from threadfix.system.process import run
from threadfix.wheels.repack import LABEL
from threadfix.wheels.version_file import VERSION_FILE, VersionFile


def bug_report(environment: Environment, manifest: Manifest) -> str:
    rows = {
        "tool": __version__,
        "system": platform.platform(),
        "GPUs": _gpus(),
        "Python": f"{environment.python_version} ({environment.kind})",
    }
    try:
        with Distribution.unchanging(environment.require_torch()) as torch:
            _add_torch(rows, torch, manifest)
    except ThreadfixError as error:  # That may be the very bug.
        rows["state"] = error.cause
    return "\n".join(f"{name + ':':<11}{value}" for name, value in rows.items())


def _gpus() -> str:
    if not shutil.which("nvidia-smi"):
        return "no nvidia-smi"
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    lines = run(query, check=False).stdout.decode(errors="replace").strip().splitlines()
    return "; ".join(f"{lines.count(line)} x {line}" for line in dict.fromkeys(lines)) or "none"


def _add_torch(rows: dict[str, str], torch: Distribution, manifest: Manifest) -> None:
    about = VersionFile.parse(torch.read([VERSION_FILE])[VERSION_FILE], torch.site)
    installer = read_files(torch.dist_info, ["INSTALLER"]).get("INSTALLER", b"unknown")
    rows["torch"] = f"{torch.release}+{torch.variant.label}, commit {about.commit[:12]}"
    rows["CUDA"] = torch.variant.cuda or "none"
    rows["installer"] = installer.decode(errors="replace").strip()
    fit = fit_for(manifest, torch)
    series, record = fit.series, torch.provenance
    status = inspect(torch, series, assumed=bool(fit.assumed_for))
    rows["tier"] = (series.tier if status.state == "patched" else torch.recorded_tier) or "none"
    rows["series"] = f"{LABEL}{series.revision}.s{series.digest} of {series.release.version}"
    if record:
        up_to = f", up to {record.up_to}" if record.up_to else ""
        own = f"{LABEL}{record.revision}.s{digest_of(record.files)}"
        rows["applied"] = f"{own}{up_to} ({record.method}, by tool {record.tool_version})"
    rows["state"] = status.state
    if status.edited:
        rows["edited"] = ", ".join(status.edited)
    if torch.leftovers.paths:
        rows["leftovers"] = ", ".join(folder.name for folder in torch.leftovers.folders)
