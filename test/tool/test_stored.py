"""What an earlier tool left on the disk still opens, although the patches have changed since.

test_installed.py has the oldest provenance record, test_fork.py the oldest patch folder, and
test_tiers.py the tier `core`.
"""

import hashlib
import json
import platform
import shutil

import pytest

from miniature import (
    STATE,
    TRACE,
    assert_record_lists,
    commit_edit,
    edit_manifest,
    snapshot,
    stock_repository,
)
from test_installed import status
from test_run import flag
from threadfix.system.files import write_files
from threadfix.wheels.request import running_python


def replace_the_series(tool, fork, tmp_path):
    """No fix, patch or module of the earlier series is left in patches/."""
    for name in ("fx", "dynamo", "modules", "series"):
        shutil.rmtree(fork / name)
    (fork / "hashes.lock").write_text("")
    fix = {"subject": "new", "summary": "Mends it anew", "needed": ""}
    edit_manifest(fork, lambda data: data.update(fixes={"anew": fix}))
    repository = stock_repository(tmp_path / "anew", "2.10.0")
    commit_edit(repository, "Mend it\n\nFix: anew", TRACE, b"shared", b"anew")
    tool.succeeds("export", repository)


def edit_record(site, **values):
    (record,) = site.glob("*/threadfix/provenance.json")
    record.write_text(json.dumps({**json.loads(record.read_text()), **values}))


@pytest.mark.parametrize("upgraded", [False, True])
def test_venv_outlives_its_patches(tool, fork, venv, wheel, tmp_path, upgraded):
    before = snapshot(venv.install(wheel).site)
    tool.succeeds("install", venv.path)
    replace_the_series(tool, fork, tmp_path)
    assert (status(tool, venv)["state"], flag(venv)) == ("outdated", "anew")
    if upgraded:
        tool.succeeds("install", venv.path)
        assert venv.flag() == "anew" and not (venv.site / STATE).exists()
        assert_record_lists(snapshot(venv.site))
    tool.succeeds("revert", venv.path)
    assert snapshot(venv.site) == before


def test_same_files_under_other_names_are_current(tool, venv, wheel):
    tool.succeeds("install", venv.install(wheel).path)
    edit_record(venv.site, fixes=["old-name"])
    report = status(tool, venv)
    assert (report["state"], report["available_fixes"]) == ("patched", [])


def test_vendors_build_with_patches_named_by_fix_is_current(tool, venv, wheel):
    tool.succeeds("install", venv.install(wheel).path)
    record = json.loads(next(venv.site.glob("*/threadfix/provenance.json")).read_text())
    patches = {
        f"old/{number}.patch": text for number, text in enumerate(record["patches"].values())
    }
    files = {path: row for path, row in record["files"].items() if path != STATE}
    edit_record(venv.site, patched_as="2.10.0", patches=patches, files=files)
    assert status(tool, venv)["state"] == "patched"


@pytest.mark.parametrize("recorded", [{"tier": "core"}, {"tier": "core", "up_to": "renamed"}])
def test_job_under_an_earlier_overlay_gets_its_status(tool, venv, wheel, empty_cache, recorded):
    assert flag(venv.install(wheel)) == "thread"
    (site,) = empty_cache.glob("overlays-v1/*/lib/*/site-packages")
    edit_record(site, **recorded)
    report = json.loads(tool.run("status", site.parents[2], "--json").out)
    assert (report["state"], report["method"], report["tier"]) == ("outdated", "overlay", "core")


def test_earlier_cache_serves_offline(tool, wheel, index, empty_cache):
    name = f"wheels-v1/2.10.0-cu128-{running_python()}-{platform.machine()}/{wheel.name}"
    digest = hashlib.sha256(wheel.read_bytes()).hexdigest()
    write_files(empty_cache, {name: wheel.read_bytes(), f"{name}.sha256": f"{digest}\n".encode()})
    assert "from the cache" in tool.succeeds("build", "--cuda", "12.8").err
    assert index.requests == []
