#!/usr/bin/env python3
"""Count the captures, replays and memory of a server that uses CUDA graphs. Prints JSON.

It reads the counters of the stand-in for CUDA, so run it through test/stand_in_cuda/run.
The main thread warms the model up, and then workers serve the requests one at a time.
"""

from __future__ import annotations

import argparse
import importlib
import json
from concurrent.futures import ThreadPoolExecutor

import torch

REQUESTS, WORKERS = 30, 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workers", choices=["lasting", "new"], help="or one for each request")
    args = parser.parse_args()
    try:
        stand_in = importlib.import_module("stand_in_cuda")
    except ImportError:
        parser.error("run this through test/stand_in_cuda/run")
    layers = torch.nn.Linear(64, 4096, bias=False), torch.nn.Linear(4096, 8, bias=False)
    model = torch.compile(torch.nn.Sequential(*layers).cuda(), mode="reduce-overhead")
    x = torch.ones(4096, 64, device="cuda")

    def request() -> None:
        with torch.no_grad():
            model(x).cpu()

    for _ in range(3):
        request()
    before = stand_in.counts()
    lasting = [ThreadPoolExecutor(1) for _ in range(WORKERS)]
    for number in range(REQUESTS):
        if args.workers == "lasting":
            lasting[number % WORKERS].submit(request).result()
        else:
            with ThreadPoolExecutor(1) as thread:
                thread.submit(request).result()
    after = stand_in.counts()
    figures = {
        "captures": after.captures - before.captures,
        "replays": after.replays - before.replays,
        "mib": stand_in.device_bytes(0) >> 20,
    }
    print(json.dumps({"torch": torch.__version__, "stand_in": True, **figures}))


if __name__ == "__main__":
    main()
