#!/usr/bin/env python3
"""Measure a stock and a patched PyTorch side by side. `./setup.sh bench` runs this."""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import chart

HERE = Path(__file__).resolve().parent
SIDES = ("stock", "patched")
TRAINING = {
    "stock": ("stock", "threads"),
    "stock, force_compile_during_fx_trace": ("stock", "force-compile"),
    "stock, one lock around each step": ("stock", "one-lock"),
    "stock, one process per worker": ("stock", "processes"),
    "patched": ("patched", "threads"),
}
# How many pairs of measurements each process makes. The compile resets Dynamo, so it is last.
TIMINGS = {"warm_call": 40, "warm_call_static": 40, "eager_module_call": 40, "cold_compile": 4}
COUNTS = ("graphs_for_one_thread", "graphs_for_eight_threads", "warm_calls_held_up")
IMPORT = "from time import process_time as t; s = t(); import torch; print(t() - s)"
# Without bytecode, importing takes several times as long and hides everything else.
ENVIRONMENT = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def last_line(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, env=ENVIRONMENT, check=False)
    if done.returncode:
        sys.exit(f"error: {' '.join(map(str, command))} failed:\n{done.stderr[-2000:]}")
    return done.stdout.splitlines()[-1]


@contextmanager
def measurer(python: str) -> Iterator[Callable[[str], float]]:
    command = [python, str(HERE / "overheads.py")]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, env=ENVIRONMENT, **pipes) as process:

        def measure(name: str) -> float:
            assert process.stdin and process.stdout
            print(name, file=process.stdin, flush=True)
            if not (answer := process.stdout.readline()):
                sys.exit(f"error: {python} failed to measure {name}. Its output is above.")
            return float(answer)

        yield measure


def in_turns(measure: Callable[[str], float], pairs: int) -> list[dict[str, float]]:
    """Pairs of measurements, with each side going first in half of them."""
    return [{side: measure(side) for side in SIDES[:: -1 if i % 2 else 1]} for i in range(pairs)]


def summarize(pairs: list[dict[str, float]]) -> dict[str, float]:
    medians = {side: statistics.median(pair[side] for pair in pairs) for side in SIDES}
    ratio = statistics.median(pair["patched"] / pair["stock"] for pair in pairs)
    return {**medians, "ratio": round(ratio, 3)}


def measure_overheads(pythons: dict[str, str], launches: int) -> dict[str, Any]:
    pairs: dict[str, list[dict[str, float]]] = {name: [] for name in TIMINGS}
    counts = {}
    # Memory layout shifts a process's times by a few percent, hence several launches.
    for launch in range(launches):
        progress(f"Overheads, launch {launch + 1} of {launches}")
        with ExitStack() as stack:
            sides = {side: stack.enter_context(measurer(pythons[side])) for side in SIDES}
            for name, count in TIMINGS.items():
                timed = in_turns(lambda side: sides[side](name), count + 1)  # noqa: B023
                pairs[name] += timed[1:]
            if launch == 0:
                counts = {name: {side: int(sides[side](name)) for side in SIDES} for name in COUNTS}
    progress("import torch")
    imports = in_turns(lambda side: float(last_line(pythons[side], "-c", IMPORT)), 3 * launches)
    seconds = {name: summarize(found) for name, found in {**pairs, "import_torch": imports}.items()}
    return {"seconds": seconds, "counts": counts}


def measure_training(pythons: dict[str, str], seconds: float) -> dict[str, Any]:
    rows = {}
    for name, (side, setup) in TRAINING.items():
        progress(f"Drafter: {name}")
        command = pythons[side], HERE / "training.py", setup, f"--seconds={seconds}"
        rows[name] = json.loads(last_line(*command))
    return rows


def table(heading: list[str], rows: list[list[object]]) -> str:
    lines: list[Sequence[object]] = [heading, ["---"] * len(heading), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.2f} µs" if seconds < 1e-3 else f"{seconds:.3f} s"


def tables(results: dict[str, Any]) -> str:
    training = [[name, *figures.values()] for name, figures in results["training"].items()]
    overheads = [
        [name.replace("_", " "), duration(row["stock"]), duration(row["patched"]), row["ratio"]]
        for name, row in results["seconds"].items()
    ] + [[name.replace("_", " "), *row.values(), ""] for name, row in results["counts"].items()]
    return "\n\n".join(
        [
            table(
                ["three drafters", "tokens/s", "failures", "graphs", "longest stall (s)"], training
            ),
            table(["figure", *SIDES, "ratio"], overheads),
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for side in SIDES:
        parser.add_argument(f"--{side}", required=True, metavar="PYTHON")
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also write an SVG chart")
    parser.add_argument("--seconds", type=float, default=20, help="of training per configuration")
    parser.add_argument("--launches", type=int, default=5, help="of each side, for the overheads")
    args = parser.parse_args()
    if args.launches < 1 or args.seconds <= 0:
        parser.error("--launches and --seconds must be positive")
    pythons = {side: getattr(args, side) for side in SIDES}
    results = measure_overheads(pythons, args.launches)
    results["training"] = measure_training(pythons, args.seconds)
    print(json.dumps(results, indent=2) if args.json else tables(results))
    if args.chart:
        args.chart.write_text(chart.draw(results["training"]))


if __name__ == "__main__":
    main()
