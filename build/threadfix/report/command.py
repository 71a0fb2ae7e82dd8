"""Run a command with the watcher in each of its Python processes, and print the report."""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from threadfix.report.child import end_like, supervise
from threadfix.report.processes import descendants, is_unwatched, name_of
from threadfix.report.summary import describe
from threadfix.report.watcher import records

_HERE = Path(__file__).parent


def run_watched(
    start: Callable[[dict[str, str]], object], env: Mapping[str, str], release: str
) -> int:
    """`start` becomes the command, with the variables that it is given: `env` and the watcher's."""
    with tempfile.TemporaryDirectory(prefix="threadfix_report_", ignore_cleanup_errors=True) as tmp:
        folder = Path(tmp).absolute()
        (folder / "threadfix_watcher").mkdir()
        for module in (_HERE / "watcher").glob("*.py"):
            shutil.copyfile(module, folder / "threadfix_watcher" / module.name)
        shutil.copyfile(_HERE / "startup.py", folder / "sitecustomize.py")
        (folder / "release").write_text(release)

        missed: set[str] = set()

        def look() -> None:
            missed.update(name_of(each) for each in descendants() if is_unwatched(each, folder))

        status = supervise(lambda: start({**env, **_variables(folder, env)}), look)
        left = {*map(name_of, descendants())}
        totals = records.read(folder)
        totals[records.Kind.UNWATCHED].add("processes that the watcher did not reach", missed)
        totals[records.Kind.UNWATCHED].add("processes that outlived the command", left)
        with suppress(OSError):  # A closed stderr must not change the command's status.
            print(describe(totals, release), file=sys.stderr, flush=True)
    return end_like(status)


def _variables(folder: Path, env: Mapping[str, str]) -> dict[str, str]:
    listed = env.get("PYTHONPATH", os.environ.get("PYTHONPATH"))
    entries = listed.split(os.pathsep) if listed else []
    entries.insert(1 if "PYTHONPATH" in env else 0, str(folder))  # An overlay stays first.
    return {"PYTHONPATH": os.pathsep.join(entries), "THREADFIX_REPORT": str(folder)}
