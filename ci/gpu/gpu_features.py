"""Three threads train with CUDA graphs, or with a compiled optimizer, beside eager twins."""

from __future__ import annotations

import argparse
import copy
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch._inductor.cudagraph_trees

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "examples"))
from devices import add_device_option, open_devices
from tally import Tally

THREADS, WIDTH = 3, 256
RECORDING_STEPS, STEPS = 3, 100


class Pair:
    """A model that is trained with the feature, and one that is trained without."""

    def __init__(self, feature: str, backend: str, device: torch.device, tally: Tally) -> None:
        layers = torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh(), torch.nn.Linear(WIDTH, 1)
        model = torch.nn.Sequential(*layers).to(device)
        self.tally, self.x = tally, torch.randn(64, WIDTH, device=device)
        self.models = [model, copy.deepcopy(model)]
        self.forwards = list(self.models)
        self.updates = [torch.optim.SGD(m.parameters(), 0.01, 0.9).step for m in self.models]
        if feature == "cuda-graphs":
            self.forwards[0] = torch.compile(model, mode="reduce-overhead", fullgraph=True)
        else:
            update = self.updates[0]
            self.updates[0] = tally.compile(lambda: update(), backend)

    def train(self, steps: int) -> None:
        for _ in range(steps):
            with self.tally.catching():
                losses = []
                for model, forward, update in zip(
                    self.models, self.forwards, self.updates, strict=True
                ):
                    model.zero_grad()
                    losses.append(forward(self.x).square().mean())
                    losses[-1].backward()
                    update()
                self.tally.compare(*losses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("feature", choices=["cuda-graphs", "optimizer"])
    add_device_option(parser)
    args = parser.parse_args()
    backend = "inductor" if args.device == "cuda" else "aot_eager"
    tally, turn, recorded = Tally(), threading.Lock(), threading.Barrier(THREADS)
    pairs = [Pair(args.feature, backend, d, tally) for d in open_devices(args.device, THREADS)]

    def work(pair: Pair) -> None:
        device = pair.x.device
        torch.get_device_module(device).set_device(device)
        # CUDA's own rule: a capture does not survive another thread's synchronizing its device.
        with turn:
            pair.train(RECORDING_STEPS)
        recorded.wait()
        pair.train(STEPS)
        if args.feature == "cuda-graphs":
            manager = torch._inductor.cudagraph_trees.get_manager(device.index, False)
            tally.add("uncompiled_calls", 0 if manager and any(manager.get_roots()) else STEPS)

    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(work, pairs))
    errors = tally.counts["errors"] + tally.counts["mismatches"]
    print(json.dumps({"errors": errors, "uncompiled_calls": tally.counts["uncompiled_calls"]}))


if __name__ == "__main__":
    main()
