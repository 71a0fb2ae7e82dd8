#!/usr/bin/env python3
"""Mix compiling, tracing, exporting and eager work on 2 to 32 threads, and check every result.

The seed decides the number of threads in each round and what each does. The interpreter
switches threads far more often than usual. A round that hangs prints all stacks and exits.
"""

from __future__ import annotations

import argparse
import faulthandler
import math
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from tally import Tally, configure_compiler
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx

WIDTH = 4
ROUND_TIMEOUT = 600


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return torch.tanh(self.linear(x)) * math.sqrt(2)


def formula(model: Net, x: Tensor) -> Tensor:
    """What Net computes, with nothing in it that a trace could intercept."""
    weight, bias = model.linear.parameters()
    return torch.tanh(x @ weight.T + bias) * 2**0.5


def with_graph_break(x: Tensor) -> Tensor:
    x = x.sin()
    torch._dynamo.graph_break()
    return x.cos()


class Round:
    """Compiled functions that the threads of one round share. Each action takes an input."""

    def __init__(self, tally: Tally) -> None:
        self.tally = tally
        self.shared = Net()
        self.inference = tally.compile(lambda x: self.shared(x), "aot_eager")
        self.training = tally.compile(lambda x: x.sin().sum(), "aot_eager")
        self.broken = tally.compile(with_graph_break, "eager")

    def call(self, x: Tensor) -> None:
        with torch.no_grad():
            self.tally.compare(self.inference(x), formula(self.shared, x))

    def call_with_graph_break(self, x: Tensor) -> None:
        self.tally.compare(self.broken(x), x.sin().cos())

    def backward(self, x: Tensor) -> None:
        (grad,) = torch.autograd.grad(self.training(x.requires_grad_()), x)
        self.tally.compare(grad, x.cos())

    def eager(self, x: Tensor) -> None:
        self.tally.compare(self.shared(x), formula(self.shared, x))
        self.tally.add_mask(nn.functional.dropout(torch.ones(256)))
        self.tally.add_mask(torch.tensor([random.getrandbits(1) for _ in range(256)]))
        leaked = torch.compiler.is_compiling() or torch._dynamo.config.verbose
        self.tally.add("mismatches", leaked or type(math.pow(2, 3)) is not float)

    def scoped_settings(self, x: Tensor) -> None:
        with torch._dynamo.config.patch(verbose=True), torch.compiler.set_stance("force_eager"):
            self.tally.compare(with_graph_break(x), x.sin().cos())

    def symbolic_trace(self, x: Tensor) -> None:
        gm = torch.fx.symbolic_trace(self.shared)
        self.tally.add("mismatches", len(gm.graph.nodes) != 5)
        self.tally.compare(gm(x), formula(self.shared, x))

    def make_fx(self, x: Tensor) -> None:
        self.tally.compare(make_fx(lambda x: x.exp() + 1)(x)(x), x.exp() + 1)

    def export(self, x: Tensor) -> None:
        # Export swaps a model's weights for fake ones, so it needs a model of its own.
        model = Net()
        program = torch.export.export(model, (x,), strict=False)
        self.tally.compare(program.module()(x), formula(model, x))

    def work(self, seed: int, actions: int) -> None:
        choices = random.Random(seed)
        weights = {
            self.call: 6,
            self.call_with_graph_break: 3,
            self.backward: 4,
            self.eager: 8,
            self.scoped_settings: 2,
            self.symbolic_trace: 2,
            self.make_fx: 1,
            self.export: 0.5,
        }
        for action in choices.choices(list(weights), list(weights.values()), k=actions):
            with self.tally.catching():
                action(torch.randn(choices.choice((2, 3, 5)), WIDTH))
            self.tally.add("actions")


def shared_state() -> tuple[object, ...]:
    module = vars(nn.Module)
    config = torch._dynamo.config.get_config_copy()
    return module["__call__"], module["__getattr__"], math.sqrt, max, random.setstate, config


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=15)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    configure_compiler()
    torch.set_num_threads(1)
    tally, choices = Tally(), random.Random(args.seed)
    # One of everything first, for the patches and settings that PyTorch makes only once.
    Round(tally).work(0, 100)
    before = shared_state()
    sys.setswitchinterval(1e-5)
    deadline = time.monotonic() + args.seconds
    while time.monotonic() < deadline:
        faulthandler.dump_traceback_later(ROUND_TIMEOUT, exit=True)
        torch.compiler.reset()
        threads, graphs = choices.choice((2, 3, 4, 8, 16, 32)), tally.counts["graphs"]
        seeds = [choices.getrandbits(32) for _ in range(threads)]
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(Round(tally).work, seeds, [256 // threads] * threads))
        # Three shapes, each with one graph for inference, one for training and two for the break.
        tally.add("extra_graphs", max(0, tally.counts["graphs"] - graphs - 12))
        tally.add("mismatches", shared_state() != before)
        tally.add("rounds")
    faulthandler.cancel_dump_traceback_later()
    tally.report({"seed": args.seed})


if __name__ == "__main__":
    main()
