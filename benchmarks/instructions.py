#!/usr/bin/env python3
"""Count the instructions of the calls in calls.py, which load on the machine does not change."""

from __future__ import annotations

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

SCRIPT = Path(__file__).with_name("calls.py")
STAND_IN = Path(__file__).resolve().parents[1] / "test" / "stand_in_cuda" / "stand_in_launch.py"
# Without bytecode, importing takes several times as long and hides everything else.
ENVIRONMENT = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}

CALLS = (
    *("warm_call", "warm_call_static", "warm_call_beside_idle_threads"),
    *("warm_call_skipping_guards", "warm_call_through_disable"),
    *("eager_module_call", "eager_backward"),
)
ON_THE_STAND_IN = (
    *("warm_replay", "warm_replay_that_draws"),
    *("call_past_the_limit", "attention_after_a_checkpoint"),
)
COLD = ("cold_compile_of_2000_attributes",)
LONG = ("checkpointed_gpt2_step",)
# A checkpoint changes the cost of every later draw in its process, so those cases come last.
CASES = (*CALLS, *ON_THE_STAND_IN, *COLD, "draw", "draw_after_a_checkpoint", *LONG)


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


def count_instructions(counter: str, python: str, names: Sequence[str]) -> dict[str, float]:
    counts = {}
    for launcher, wanted in (
        ([], [name for name in names if name not in ON_THE_STAND_IN]),
        ([python, str(STAND_IN)], [name for name in names if name in ON_THE_STAND_IN]),
    ):
        if wanted:
            counts.update(count_in_one_process(counter, launcher, python, wanted))
    return counts


def count_in_one_process(
    counter: str, launcher: list[str], python: str, names: Iterable[str]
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
            [*launcher, *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**ENVIRONMENT, "PYTHONHASHSEED": "0"},
        ) as process:

            def answer() -> str:
                assert process.stdout
                if not (line := process.stdout.readline()):
                    sys.exit(f"error: {python} failed under {counter}. Its output is above.")
                return str(line)

            def ask(line: str) -> None:
                print(line, file=process.stdin, flush=True)
                answer()

            def count(name: str, calls: int) -> int:
                ask(f"{name} {calls}")
                total = measure(pid, Path(scratch), lambda: ask(""))
                print(file=process.stdin, flush=True)
                return total

            def per_call(name: str) -> float:
                # What it costs to start and stop counting drops out of the difference.
                few, many = (0, 1) if name in COLD else (1, 4) if name in LONG else (100, 1100)
                return round((count(name, many) - count(name, few)) / (many - few))

            try:
                pid = int(answer())
                return {name: per_call(name) for name in names}
            finally:
                process.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pythons", nargs="+", metavar="PYTHON", help="ratios are to the first")
    parser.add_argument(
        "--case", action="append", choices=CASES, help="may be repeated (default: all)"
    )
    args = parser.parse_args()
    for python in args.pythons:
        if not shutil.which(python):
            parser.error(f"there is no {python}")
    counter, first = choose_counter(), dict[str, float]()
    for python in args.pythons:
        for name, count in count_instructions(counter, python, args.case or CASES).items():
            ratio = count / first.setdefault(name, count)
            where = " (CUDA stand-in)" if name in ON_THE_STAND_IN else ""
            print(f"{python}  {name}{where}  {count:,}  {ratio:.3f}", flush=True)


if __name__ == "__main__":
    main()
