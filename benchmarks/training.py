"""One configuration of the drafter benchmark. Prints its figures as JSON.

The first worker warms up and trains while the others compile, which gives the longest stall.
Then all of them train for a fixed time, which gives the throughput.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import multiprocessing
import os
import queue
import sys
import threading
import time
from collections import Counter
from pathlib import Path
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))
from drafter import HEAD_WIDTH, Drafter, Job, Trainer
from tally import Tally, configure_compiler

WORKERS = 3
WARM_UP_LIMIT = 120  # Seconds. Stock threads can fail for good.
JOB = Job(width=512, batch=4, drafted=128, context_lengths=(256,))


def set_up(setup: str) -> None:
    configure_compiler()
    torch.set_num_threads(1)
    if setup == "force-compile":
        torch._dynamo.config.force_compile_during_fx_trace = True
    # Stock 2.10 and 2.11 would crash as a thread exits, which is not what this measures.
    getattr(torch._C, "_ensureCUDADeviceGuardSet", lambda: None)()


class Worker:
    def __init__(self, index: int, lock: Any) -> None:
        self.tally, self.lock = Tally(), lock
        job = JOB if not torch.cuda.is_available() else Job(**{**vars(JOB), "backend": "inductor"})
        self.trainer = Trainer(index, Drafter(job.width + index * HEAD_WIDTH), job, self.tally)

    def step(self) -> bool:
        with self.tally.catching(), self.lock:
            self.trainer.step(0)
            return True
        time.sleep(0.05)
        return False

    def warm_up(self) -> None:
        deadline = time.monotonic() + WARM_UP_LIMIT
        while not self.step() and time.monotonic() < deadline:
            pass

    def longest_step_until(self, events: list[Any]) -> float:
        """The longest time from one successful step to the next."""
        longest, last = 0.0, time.perf_counter()
        while True:
            all_warm = all(event.is_set() for event in events)
            if self.step() or all_warm:
                longest, last = max(longest, time.perf_counter() - last), time.perf_counter()
            if all_warm:
                return longest
            time.sleep(0.01)  # Python's locks are not fair.

    def tokens_per_second(self, seconds: float) -> float:
        start, steps = time.perf_counter(), 0
        while time.perf_counter() - start < seconds:
            steps += self.step()
        return steps * JOB.batch * JOB.drafted / (time.perf_counter() - start)


def work(
    index: int, args: argparse.Namespace, lock: Any, warm: list[Any], ready: Any, results: Any
) -> None:
    if args.setup == "processes":
        set_up(args.setup)
    worker = Worker(index, lock or contextlib.nullcontext())
    ready.wait()
    if index:
        warm[0].wait()
    worker.warm_up()
    warm[index].set()
    stall = 0.0 if index else worker.longest_step_until(warm)
    ready.wait()
    speed = worker.tokens_per_second(args.seconds)
    results.put((speed, stall, worker.tally.counts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("setup", choices=["threads", "force-compile", "one-lock", "processes"])
    parser.add_argument("--seconds", type=float, required=True)
    args = parser.parse_args()
    tools: Any = multiprocessing.get_context("spawn")
    if args.setup == "processes":
        start, results = tools.Process, tools.Queue()
    else:
        set_up(args.setup)
        tools, start, results = threading, threading.Thread, queue.Queue()
    lock = threading.Lock() if args.setup == "one-lock" else None
    shared = lock, [tools.Event() for _ in range(WORKERS)], tools.Barrier(WORKERS), results
    workers = [start(target=work, args=(i, args, *shared), daemon=True) for i in range(WORKERS)]
    for worker in workers:
        worker.start()
    rows = [results.get(timeout=3 * WARM_UP_LIMIT + args.seconds) for _ in workers]
    for worker in workers:
        worker.join()
    counts = sum((row[2] for row in rows), Counter[str]())
    figures = {
        "tokens_per_second": round(sum(row[0] for row in rows)),
        "failures": counts["errors"] + counts["uncompiled_calls"] + counts["repeated_masks"],
        "graphs": counts["graphs"],
        "longest_stall_s": round(max(row[1] for row in rows), 2),
    }
    print(json.dumps(figures), flush=True)
    # Stock's threads can leave the compiler in no state to shut down.
    os._exit(0)


if __name__ == "__main__":
    main()
