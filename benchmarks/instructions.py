"""Counts the instructions of the calls in calls.py, which load on the machine does not change."""

from __future__ import annotations

import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

SCRIPT = Path(__file__).with_name("calls.py")
# Two lengths, so that what it costs to start and stop counting drops out of their difference.
FEW, MANY = 100, 1100


def choose_counter() -> str:
    """perf, if the processor's counters can be read, which most virtual machines do not allow."""
    if shutil.which("perf"):
        command = ["perf", "stat", "-x,", "-e", "instructions:u", "true"]
        if subprocess.run(command, capture_output=True, text=True).stderr[:1].isdigit():
            return "perf"
    if not (shutil.which("valgrind") and shutil.which("vgdb")):
        sys.exit("error: perf cannot count instructions here. Install valgrind, which can.")
    return "callgrind"


def with_perf(pid: int, folder: Path, make_calls: Callable[[], None]) -> int:
    command = ["perf", "stat", "-x,", "-e", "instructions:u", "-p", str(pid), "--"]
    # perf counts for as long as its own command runs, and starts that once it has attached.
    with subprocess.Popen(
        [*command, "sh", "-c", "echo; read line"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as perf:
        assert perf.stdout
        perf.stdout.readline()
        make_calls()
        return int(perf.communicate("\n")[1].split(",")[0])


def with_callgrind(pid: int, folder: Path, make_calls: Callable[[], None]) -> int:
    def tell(*words: str) -> None:
        command = ["vgdb", f"--vgdb-prefix={folder}/pipe", f"--pid={pid}", *words]
        subprocess.run(command, capture_output=True, check=True)

    tell("instrumentation", "on")
    make_calls()
    tell("dump")
    tell("instrumentation", "off")
    (dump,) = folder.glob("counts.*")
    (total,) = re.findall(r"^totals: (\d+)", dump.read_text(), re.M)
    dump.unlink()
    return int(total)


def count_instructions(
    counter: str, python: str, names: Iterable[str], environment: Mapping[str, str]
) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        command = [python, str(SCRIPT)]
        if counter == "callgrind":
            # Instrumented, importing torch and compiling would take many minutes.
            options = ["--quiet", "--tool=callgrind", "--instr-atstart=no", "--max-threads=600"]
            files = [f"--callgrind-out-file={scratch}/counts", f"--vgdb-prefix={scratch}/pipe"]
            command = ["valgrind", *options, *files, *command]
        measure = with_perf if counter == "perf" else with_callgrind
        with subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**environment, "PYTHONHASHSEED": "0"},
        ) as process:

            def send(line: str, expected: str | None = None) -> None:
                assert process.stdin and process.stdout
                print(line, file=process.stdin, flush=True)
                if expected and process.stdout.readline().strip() != expected:
                    sys.exit(f"error: {python} failed under {counter}. Its output is above.")

            def count(name: str, calls: int) -> int:
                send(f"{name} {calls}", "ready")
                total = measure(process.pid, Path(scratch), lambda: send("", "done"))
                send("")
                return total

            try:
                return {n: round((count(n, MANY) - count(n, FEW)) / (MANY - FEW)) for n in names}
            finally:
                process.kill()
