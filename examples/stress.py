#!/usr/bin/env python3
"""Mix compiling, tracing, exporting and eager work on 2 to 32 threads, and check every result.

Backends fail, graphs are unpickled, and signals interrupt the main thread as it waits to compile.
Checkpoints with dropout and seeded forks run beside threads that draw.
Requests reach their workers through anyio, and state changes under the compiles that read it.
The seed decides the number of threads in each round and what each does. The interpreter
switches threads far more often than usual. A round that hangs prints all stacks and exits.
"""

from __future__ import annotations

import argparse
import faulthandler
import math
import pickle
import random
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import FrameType
from typing import Any, NoReturn

import anyio
import torch
from devices import add_device_option, check_device, open_devices
from tally import Tally, configure_compiler
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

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


def dropped_twice(x: Tensor) -> Tensor:
    """For an input of ones, the gradient of its sum is twice the result."""
    return nn.functional.dropout(nn.functional.dropout(x, 0.2) * x, 0.2)


def failing_backend(gm: torch.fx.GraphModule, example_inputs: list[Any]) -> NoReturn:
    raise ZeroDivisionError


class Interrupt(BaseException):
    """Like KeyboardInterrupt."""


def interrupt_a_waiting_call(tally: Tally, x: Tensor) -> None:
    """Signal the main thread's first call while it waits for another thread's compile."""
    compiling, waiting, over = (threading.Event() for _ in range(3))
    main_thread = threading.get_ident()

    def handle(number: int, frame: FrameType | None) -> None:
        # Only inside the callback: PyTorch's wrapper around it can lose its own state this way.
        stack = (caller.f_globals.get("__name__") for caller, _ in traceback.walk_stack(frame))
        if not waiting.is_set() and "torch._dynamo.convert_frame" in stack:
            waiting.set()
            raise Interrupt

    def signalling_backend(gm: torch.fx.GraphModule, example_inputs: list[Any]) -> Any:
        compiling.set()
        while not waiting.is_set() and not over.wait(0.002):
            signal.pthread_kill(main_thread, signal.SIGUSR1)
        return gm.forward

    def compile_first() -> Tensor:
        try:
            result: Tensor = torch.compile(lambda x: x - 1, backend=signalling_backend)(x)
            return result
        finally:
            compiling.set()

    signal.signal(signal.SIGUSR1, torch.compiler.disable(handle))
    interrupted = torch.compile(lambda x: x + 1, backend="eager")
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(compile_first)
        compiling.wait()
        try:
            interrupted(x)
        except Interrupt:
            tally.add("interrupts")
        finally:
            over.set()
        tally.compare(first.result(), x - 1)
        # Another thread, which would hang if the main thread had kept the lock.
        tally.compare(pool.submit(interrupted, x).result(), x + 1)


def count_extra_graphs(tally: Tally, what: str, graphs: int, allowed: int) -> None:
    if graphs > allowed:
        print(f"{graphs} graphs for {what}, where {allowed} are enough", file=sys.stderr)
        tally.add("extra_graphs", graphs - allowed)


class ChangingState:
    """What some threads change while others compile or call the functions that read it."""

    def __init__(self, tally: Tally, device: torch.device) -> None:
        self.tally, self.device = tally, device
        self.scale, self.settings = 1, (2, 0)
        self.bank = torch.ones(1, WIDTH, device=device)
        self.change_what_no_guard_reads(self.bank)
        # Their own counts, since how many graphs they need depends on the order of the threads.
        self.lookups, self.scalings = Tally(), Tally()
        self.lookup = self.lookups.compile(
            lambda x: (self.bank @ x).amax() * self.settings[0], "eager"
        )
        self.scaled = self.scalings.compile(lambda x: x * self.scale, "eager")

    def change_what_no_guard_reads(self, x: Tensor) -> None:
        bank = torch.ones(len(self.bank) + 1, WIDTH, device=self.device)
        torch._dynamo.mark_dynamic(bank, 0)
        self.bank, self.settings = bank, (2, len(bank))
        self.tally.add("changes")

    def change_a_guarded_value(self, x: Tensor) -> None:
        self.scale = 2

    def call(self, x: Tensor) -> None:
        x, before = x.sum(0), self.scale
        self.tally.compare(self.lookup(x), x.sum() * 2)
        result = self.scaled(x)
        # A call that the change overlaps may use either value.
        self.tally.add("mismatches", not any(result.equal(x * s) for s in (before, self.scale)))

    def count_faults(self, resets: int) -> None:
        # One graph for each scale, and one more if the change fell within a compile.
        for what, own, graphs in (("lookup", self.lookups, 1), ("scaled", self.scalings, 3)):
            count_extra_graphs(self.tally, what, own.counts["graphs"], graphs * (1 + resets))
            self.tally.add("uncompiled_calls", own.counts["uncompiled_calls"])


class Round:
    """Compiled functions that the threads of one round share. Each action takes an input."""

    def __init__(self, tally: Tally, device: torch.device, strict_exports: bool) -> None:
        self.tally, self.device, self.strict_exports = tally, device, strict_exports
        self.shared = Net().to(device)
        self.pickled = pickle.dumps(torch.fx.symbolic_trace(torch.nn.Tanh()))
        self.failing = torch.compile(lambda x: x.tan(), backend=failing_backend, dynamic=False)
        self.inference = tally.compile(lambda x: self.shared(x), "aot_eager")
        self.training = tally.compile(lambda x: x.sin().sum(), "aot_eager")
        self.broken = tally.compile(with_graph_break, "eager")
        self.checkpointed = tally.compile(
            lambda x: checkpoint(dropped_twice, x, use_reentrant=False), "aot_eager"
        )
        self.state = ChangingState(tally, device)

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
        self.tally.add_mask(nn.functional.dropout(x.new_ones(256)))
        self.tally.add_mask(torch.tensor([random.getrandbits(1) for _ in range(256)]))
        self.tally.add("mismatches", torch.compiler.is_compiling())
        self.tally.add("mismatches", torch._dynamo.config.verbose)
        self.tally.add("mismatches", type(math.pow(2, 3)) is not float)

    def check_gradient(self, dropped: Callable[[Tensor], Tensor]) -> None:
        ones = torch.ones(256, device=self.device, requires_grad=True)
        (result := dropped(ones)).sum().backward()
        self.tally.add("wrong_gradients", not torch.allclose(ones.grad, 2 * result))
        self.tally.add_mask(result)
        self.tally.add("checkpoints")

    def checkpoint(self, x: Tensor) -> None:
        reentrant = len(x) % 2 == 0
        self.check_gradient(lambda x: checkpoint(dropped_twice, x, use_reentrant=reentrant))

    def compiled_checkpoint(self, x: Tensor) -> None:
        self.check_gradient(self.checkpointed)

    def seeded_fork(self, x: Tensor) -> None:
        own = torch.Generator().manual_seed(len(x))
        with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
            torch.manual_seed(len(x))
            for _ in range(3):
                self.tally.compare(torch.rand(8), torch.rand(8, generator=own))

    def scoped_settings(self, x: Tensor) -> None:
        with torch._dynamo.config.patch(verbose=True), torch.compiler.set_stance("force_eager"):
            self.tally.compare(with_graph_break(x), x.sin().cos())

    def serve_requests(self, x: Tensor) -> None:
        """As FastAPI does. One worker runs all three, and only the second is inside a block."""

        def in_block() -> None:
            self.tally.add("mismatches", not torch._dynamo.config.verbose)
            self.tally.compare(self.failing(x), x.tan())  # It would raise if it compiled.

        async def serve() -> None:
            await anyio.to_thread.run_sync(self.call, x)
            with torch._dynamo.config.patch(verbose=True), torch.compiler.set_stance("force_eager"):
                await anyio.to_thread.run_sync(in_block)
            await anyio.to_thread.run_sync(self.eager, x)

        anyio.run(serve)
        self.tally.add("anyio_requests", 3)

    def symbolic_trace(self, x: Tensor) -> None:
        gm = torch.fx.symbolic_trace(self.shared)
        self.tally.add("mismatches", len(gm.graph.nodes) != 5)
        self.tally.compare(gm(x), formula(self.shared, x))

    def make_fx(self, x: Tensor) -> None:
        self.tally.compare(make_fx(lambda x: x.exp() + 1)(x)(x), x.exp() + 1)

    def export(self, x: Tensor, strict: bool = False) -> None:
        # Export swaps a model's weights for fake ones, so it needs a model of its own.
        model = Net().to(self.device)
        program = torch.export.export(model, (x,), strict=strict)
        self.tally.compare(program.module()(x), formula(model, x))

    def strict_export(self, x: Tensor) -> None:
        self.tally.add("strict_exports")
        self.export(x, strict=True)

    def unpickle(self, x: Tensor) -> None:
        self.tally.compare(pickle.loads(self.pickled)(x), x.tanh())
        self.tally.add("unpickled")

    def fail_to_compile(self, x: Tensor) -> None:
        try:
            self.failing(x)
        except torch._dynamo.exc.BackendCompilerFailed as error:
            self.tally.add("mismatches", type(error.inner_exception) is not ZeroDivisionError)
            self.tally.add("failed_backends")
        else:
            self.tally.add("mismatches")

    def work(self, seed: int, actions: int) -> None:
        choices = random.Random(seed)
        weights = {
            self.call: 6,
            self.call_with_graph_break: 3,
            self.backward: 4,
            self.eager: 8,
            # Only the generators of the CPU and of CUDA are kept apart.
            self.checkpoint: 4 * (self.device.type != "sim"),
            self.compiled_checkpoint: 2 * (self.device.type != "sim"),
            self.seeded_fork: 2 * (self.device.type != "sim"),
            self.scoped_settings: 2,
            self.serve_requests: 2,
            self.state.call: 4,
            self.state.change_what_no_guard_reads: 4,
            self.state.change_a_guarded_value: 0.5,
            self.symbolic_trace: 2,
            self.make_fx: 1,
            self.export: 0.5,
            self.strict_export: 0.5 if self.strict_exports else 0,
            self.unpickle: 1,
            self.fail_to_compile: 0.5,
        }
        for action in choices.choices(list(weights), list(weights.values()), k=actions):
            with self.tally.catching():
                action(torch.randn(choices.choice((2, 3, 5)), WIDTH, device=self.device))
            self.tally.add("actions")


def shared_state() -> tuple[object, ...]:
    module = vars(nn.Module)
    config = torch._dynamo.config.get_config_copy()
    return module["__call__"], module["__getattr__"], math.sqrt, max, random.setstate, config


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=15)
    parser.add_argument("--seed", type=int, default=0)
    add_device_option(parser, default="cpu")
    args = parser.parse_args()
    check_device(parser, args.device)
    (device,) = open_devices(args.device, 1, args.seed)
    configure_compiler()
    torch.set_num_threads(1)
    tally, choices = Tally(), random.Random(args.seed)
    # One of everything first, for the patches and settings that PyTorch makes only once.
    first, x = Round(tally, device, strict_exports=False), torch.ones(2, WIDTH, device=device)
    first.work(0, 100)
    for rare_action in (first.strict_export, first.unpickle, first.fail_to_compile):
        rare_action(x)
    before = shared_state()
    sys.setswitchinterval(1e-5)
    deadline = time.monotonic() + args.seconds
    while time.monotonic() < deadline:
        faulthandler.dump_traceback_later(ROUND_TIMEOUT, exit=True)
        torch.compiler.reset()
        threads, graphs = choices.choice((2, 3, 4, 8, 16, 32)), tally.counts["graphs"]
        seeds = [choices.getrandbits(32) for _ in range(threads)]
        # A strict export can reset Dynamo, so every second round has none and counts exactly.
        current = Round(tally, device, strict_exports=tally.counts["rounds"] % 2 == 0)
        exports = tally.counts["strict_exports"]
        with ThreadPoolExecutor(threads) as pool:
            running = pool.map(current.work, seeds, [256 // threads] * threads)
            with tally.catching():
                interrupt_a_waiting_call(tally, x)
            list(running)
        resets = tally.counts["strict_exports"] - exports
        current.state.count_faults(resets)
        # Three shapes, each with one graph for inference, one for training and two for the break.
        # The checkpoint has one shape. A call that is at the break during a reset goes on in the
        # code from before it, which then needs its own graph for that shape.
        allowed = 13 + (13 + 3) * resets
        count_extra_graphs(tally, "the shared functions", tally.counts["graphs"] - graphs, allowed)
        tally.add("mismatches", shared_state() != before)
        tally.add("rounds")
    faulthandler.cancel_dump_traceback_later()
    tally.report({"seed": args.seed, "device": args.device})


if __name__ == "__main__":
    main()
