"""One configuration of the drafter benchmark. Prints its figures as JSON.

The first worker warms up and trains while the others compile, which gives the longest stall.
Then all of them train for a fixed time, which gives the throughput. With --cold-start they
start together instead, and each takes one step.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
import math
import multiprocessing
import os
import queue
import sys
import threading
import time
import traceback
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from compiler_waits import CompilerWaits

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))
from devices import add_device_option, check_device, on_stand_in, open_devices
from drafter import Drafter, Job, Loader, Trainer
from tally import Tally, configure_compiler

WORKERS = 3
WARM_UP_LIMIT = 120  # Seconds. Stock threads can fail for good.
PATIENCE = 900  # Seconds for a worker's compiles, after which it is taken to hang.
CHECK_EVERY = 8  # Steps. Checking the gradients is not part of training, and takes time.
FAULTS = ("errors", "uncompiled_calls", "repeated_masks", "repeated_batches", "wrong_gradients")
SIZES = {
    "toy": Job(context_lengths=(32,)),
    "small": Job(width=512, batch=4, drafted=128, context_lengths=(256,)),
    "card": Job(
        width=4096, drafted=2048, context_lengths=(4096,), head_width=128, dtype=torch.bfloat16
    ),
}
# For the size "card", from the shapes of its tensors, with room for the allocator to spare.
BYTES_PER_WORKER, BYTES_PER_SEQUENCE = 4.7e9, 1.8e9


def job_for(args: argparse.Namespace) -> Job:
    job = replace(SIZES[args.size], backend=args.backend)
    if args.size == "card":
        gpus = min(WORKERS, torch.cuda.device_count())
        memory = min(torch.cuda.get_device_properties(i).total_memory for i in range(gpus))
        share = memory / math.ceil(WORKERS / gpus)
        job = replace(job, batch=max(1, int((share - BYTES_PER_WORKER) / BYTES_PER_SEQUENCE)))
    return job


def set_up(args: argparse.Namespace, seed: int = 0) -> tuple[list[torch.device], CompilerWaits]:
    """What each process does once."""
    devices = open_devices(args.device, WORKERS, seed)
    configure_compiler()
    torch.set_num_threads(1)
    if args.setup == "force-compile":
        torch._dynamo.config.force_compile_during_fx_trace = True
    # Stock 2.10 and 2.11 would crash as a thread exits, which is not what this measures.
    getattr(torch._C, "_ensureCUDADeviceGuardSet", lambda: None)()
    return devices, CompilerWaits()


class Worker:
    def __init__(self, index: int, job: Job, device: torch.device, lock: Any) -> None:
        self.tally, self.job, self.lock = Tally(), job, lock
        model = Drafter(job.width + index * job.head_width, job.head_width)
        self.trainer = Trainer(index, model, job, Loader(self.tally), self.tally, device)
        self.steps = itertools.count()

    def step(self) -> bool:
        with self.tally.catching(), self.lock:
            self.trainer.step(0, check=next(self.steps) % CHECK_EVERY == 0)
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
        return steps * self.job.batch * self.job.drafted / (time.perf_counter() - start)


@dataclass(frozen=True)
class Shared:
    """Made by threading or by multiprocessing."""

    lock: Any
    warm: list[Any]
    ready: Any
    results: Any


def work(
    index: int,
    args: argparse.Namespace,
    shared: Shared,
    process: tuple[list[torch.device], CompilerWaits] | None,
) -> None:
    try:
        devices, waits = process or set_up(args, seed=index)
        torch.get_device_module(devices[index]).set_device(devices[index])
        job, lock = job_for(args), shared.lock or contextlib.nullcontext()
        worker, figures = Worker(index, job, devices[index], lock), {}
        shared.ready.wait()
        if args.cold_start:
            start = time.perf_counter()
            worker.warm_up()
            figures["first_step_s"] = time.perf_counter() - start
            figures["compiler_wait_s"] = waits.seconds
        else:
            if index:
                shared.warm[0].wait()
            worker.warm_up()
            shared.warm[index].set()
            figures["stall"] = 0.0 if index else worker.longest_step_until(shared.warm)
            shared.ready.wait()
            figures["speed"] = worker.tokens_per_second(args.seconds)
        shared.results.put((figures, worker.tally.counts, worker.tally.masks))
    except Exception:
        shared.results.put(traceback.format_exc())


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("setup", choices=["threads", "force-compile", "one-lock", "processes"])
    length = parser.add_mutually_exclusive_group(required=True)
    length.add_argument("--seconds", type=float)
    length.add_argument("--cold-start", action="store_true", help="with Inductor")
    parser.add_argument("--size", choices=SIZES, default="small")
    add_device_option(parser)
    args = parser.parse_args()
    args.backend = "inductor" if args.cold_start or args.device == "cuda" else "aot_eager"
    check_device(parser, args.device, args.backend)
    if args.size == "card" and args.device != "cuda":
        parser.error("--size card needs --device cuda")
    return args


def run_workers(args: argparse.Namespace) -> list[Any]:
    tools: Any = multiprocessing.get_context("spawn")
    if args.setup == "processes":
        start, results, process = tools.Process, tools.Queue(), None
    else:
        tools, start, results, process = threading, threading.Thread, queue.Queue(), set_up(args)
    lock = threading.Lock() if args.setup == "one-lock" else None
    shared = Shared(lock, [tools.Event() for _ in range(WORKERS)], tools.Barrier(WORKERS), results)
    for index in range(WORKERS):
        start(target=work, args=(index, args, shared, process), daemon=True).start()
    rows = []
    for _ in range(WORKERS):
        rows.append(results.get(timeout=PATIENCE + (args.seconds or 0)))
        if isinstance(rows[-1], str):
            sys.exit(f"error: a worker failed:\n{rows[-1]}")
    return rows


def main() -> None:
    args = parse_arguments()
    figures, tallies, masks = zip(*run_workers(args), strict=True)
    counts = sum(tallies, Counter[str]())
    # Each worker has counted its own repeats. These are between workers.
    counts["repeated_masks"] += sum(map(len, masks)) - len(set().union(*masks))
    faults = {name: counts[name] for name in FAULTS}
    result: dict[str, float] = {"failures": sum(faults.values()), "graphs": counts["graphs"]}
    if args.cold_start:
        elapsed = max(row["first_step_s"] for row in figures)
        # Each is its process's total so far, so this is the process that waited longest.
        waited = max(row["compiler_wait_s"] for row in figures)
        result.update(seconds=round(elapsed, 1), compiler_share=round(waited / elapsed, 2))
    else:
        result["tokens_per_second"] = round(sum(row["speed"] for row in figures))
        result["longest_stall_s"] = round(max(row["stall"] for row in figures), 2)
    if args.device == "cuda" and on_stand_in(torch.device("cuda", 0)):
        result["stand_in"] = True
        del faults["wrong_gradients"]  # It computes none.
    print(json.dumps({**result, **faults}), flush=True)
    for process in multiprocessing.active_children():
        process.join()
    # Stock's threads can leave the compiler in no state to shut down.
    os._exit(0)


if __name__ == "__main__":
    main()
