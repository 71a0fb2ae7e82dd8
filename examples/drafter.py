#!/usr/bin/env python3
"""Train a drafter in each of three threads, and check every step.

A drafter is the small model that proposes tokens for a large one in speculative decoding. Each
has compiled attention and two checkpointed blocks with dropout, of which one is compiled. A
loader thread shuffles the data. Each trainer starts once the one before it is warm, and the
context length keeps changing, so some thread is always compiling while the others train. With
several devices, each takes its own.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import itertools
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from devices import add_device_option, check_device, describe, on_stand_in, open_devices
from tally import Tally, configure_compiler
from torch import Tensor, nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

HEAD_WIDTH = 16
BLOCK = 8
SEQUENCES = 32  # In the data. They have too many orders for one to come up twice by chance.


@dataclass(frozen=True)
class Job:
    width: int = 32
    batch: int = 2
    drafted: int = 32  # Tokens per sequence.
    context_lengths: tuple[int, ...] = (32, 64, 96)
    backend: str = "aot_eager"
    head_width: int = HEAD_WIDTH
    dtype: torch.dtype = torch.float32


class FeedForward(nn.Module):
    """It returns its dropout mask too, and can be given one, so that a step can be checked."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.up = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU())
        self.dropout, self.down = nn.Dropout(0.1), nn.Linear(2 * width, width)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        hidden = self.up(x)
        mask = self.dropout(torch.ones_like(hidden)) if mask is None else mask
        return x + self.down(hidden * mask), mask


class Drafter(nn.Module):
    """One layer that predicts blocks of tokens from the hidden states of a target model."""

    def __init__(self, width: int, head_width: int = HEAD_WIDTH) -> None:
        super().__init__()
        self.head_width = head_width
        self.query, self.key_value = nn.Linear(width, width), nn.Linear(width, 2 * width)
        self.mlp, self.head = FeedForward(width), FeedForward(width)

    def project(self, context: Tensor, draft: Tensor) -> list[Tensor]:
        parts = self.query(draft), *self.key_value(torch.cat([context, draft], 1)).chunk(2, -1)
        return [x.unflatten(-1, (-1, self.head_width)).transpose(1, 2).contiguous() for x in parts]

    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        output: tuple[Tensor, Tensor] = checkpoint(self.mlp, hidden, use_reentrant=False)
        return output


class Loader:
    """A thread that shuffles the sequences with the default generator, as a sampler does."""

    def __init__(self, tally: Tally) -> None:
        self._tally, self._orders = tally, queue.Queue[Tensor](2)
        self._closed = False
        self._thread = threading.Thread(target=self._shuffle, name="loader", daemon=True)
        self._thread.start()

    def _shuffle(self) -> None:
        while not self._closed:
            order = torch.randperm(SEQUENCES)
            self._tally.add_batch(order)
            self._orders.put(order)

    def next_order(self) -> Tensor:
        return self._orders.get()

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(queue.Empty):
            self._orders.get_nowait()  # This makes room for its last order.
        self._thread.join()


class Trainer:
    def __init__(
        self,
        index: int,
        model: Drafter,
        job: Job,
        loader: Loader,
        tally: Tally,
        device: torch.device,
    ) -> None:
        self.index, self.job, self.loader = index, job, loader
        self.tally, self.device = tally, device
        self.model = copy.deepcopy(model).to(device, job.dtype)
        if device.type == "sim":  # PyTorch cannot compile a checkpoint's dropout for these.
            self.model.mlp.dropout.p = 0.0
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.05)
        self.attend = tally.compile(flex_attention, job.backend)
        self.predict = tally.compile(self.model, job.backend)
        # Each sequence has a context, the states to draft from, and those to predict.
        tokens = max(job.context_lengths) + 2 * job.drafted
        shape = SEQUENCES, tokens, model.query.in_features
        self.data = torch.randn(shape, device=device, dtype=job.dtype)

    def step(
        self, number: int, *, learn: bool = True, check: bool = True, eager_attention: bool = False
    ) -> None:
        job = self.job
        length = job.context_lengths[(self.index + number // 2) % len(job.context_lengths)]
        chosen = self.loader.next_order().tolist()
        batch = torch.stack([self.data[chosen[i % SEQUENCES]] for i in range(job.batch)])
        context, draft, wanted = (
            part.contiguous()
            for part in batch[:, -length - 2 * job.drafted :].split(
                [length, job.drafted, job.drafted], 1
            )
        )
        first_draft = torch.tensor(length, device=self.device)

        def context_or_own_block(batch: Tensor, head: Tensor, q: Tensor, kv: Tensor) -> Tensor:
            return (kv < first_draft) | ((kv - first_draft) // BLOCK == q // BLOCK)

        mask = create_block_mask(
            context_or_own_block, None, None, job.drafted, length + job.drafted, str(self.device)
        )
        # flex_attention has no backward on a CPU.
        with torch.set_grad_enabled(learn and self.device.type != "cpu"):
            attend = flex_attention if eager_attention else self.attend
            attended = attend(*self.model.project(context, draft), block_mask=mask)
        hidden = (draft + attended.transpose(1, 2).flatten(2)).requires_grad_()
        middle, compiled_mask = self.predict(hidden)
        predicted, eager_mask = checkpoint(self.model.head, middle, use_reentrant=False)
        loss: Tensor = nn.functional.mse_loss(predicted, wanted)
        self.tally.add_mask(eager_mask.flatten()[:256])
        # The stand-in for CUDA computes eager dropout, and nothing else.
        has_values = not on_stand_in(self.device)
        if has_values and self.model.mlp.dropout.p:
            self.tally.add_mask(compiled_mask.flatten()[:256])
        if learn:
            self.optimizer.zero_grad()
            loss.backward()
            if check and has_values:
                self.check(hidden.detach(), (compiled_mask, eager_mask), wanted, loss)
            self.optimizer.step()

    def check(
        self, hidden: Tensor, masks: tuple[Tensor, ...], wanted: Tensor, loss: Tensor
    ) -> None:
        """Compute the two blocks again with the same masks, with no compiler and no checkpoint."""
        blocks = self.model.mlp, self.model.head
        for block, mask in zip(blocks, masks, strict=True):
            hidden, _ = block(hidden, mask.detach())
        expected = nn.functional.mse_loss(hidden, wanted)
        weights = [block.down.weight for block in blocks]
        gradients = torch.autograd.grad(expected, weights)
        # Another mask is off by tens of percent, and bfloat16's rounding by less than one.
        limit = 1e-3 if self.job.dtype is torch.float32 else 0.05

        def is_off(got: Tensor, right: Tensor) -> bool:
            return not (got - right).float().norm() <= limit * right.float().norm()

        self.tally.add("mismatches", is_off(loss.detach(), expected.detach()))
        wrong = any(is_off(w.grad, right) for w, right in zip(weights, gradients, strict=True))
        self.tally.add("wrong_gradients", wrong)


def train(trainer: Trainer, steps: int, warm: threading.Event) -> None:
    # Stock PyTorch's compiles rewind the current device's generator, which is 0 in a new thread.
    torch.get_device_module(trainer.device).set_device(trainer.device)
    for number in range(steps):
        with trainer.tally.catching():
            trainer.step(number)
        warm.set()
    # Evaluating takes a fourth graph of attention, so three devices need more than the limit of 8.
    for eager_attention in (False, True):
        with trainer.tally.catching():
            trainer.step(0, learn=False, eager_attention=eager_attention)


def train_in_threads(trainers: list[Trainer], steps: int) -> None:
    warm = [threading.Event() for _ in trainers]
    done = [threading.Event() for _ in trainers]

    def work(index: int) -> None:
        if index:
            warm[index - 1].wait()
        trainer = trainers[index]
        try:
            train(trainer, steps, warm[index])
        finally:
            done[index].set()
        # Stay busy on warm shapes for as long as another thread may be compiling.
        for number in itertools.cycle(range(steps)):
            if done[-1].wait(0.02) and all(event.is_set() for event in done):
                break
            with trainer.tally.catching():
                trainer.step(number)

    with ThreadPoolExecutor(len(trainers)) as pool:
        list(pool.map(work, range(len(trainers))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=3)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--backend", choices=["aot_eager", "inductor"], default="aot_eager")
    parser.add_argument(
        "--no-serial-run",
        action="store_true",
        help="take half the time, and do not look for extra graphs",
    )
    parser.add_argument("--share-device", action="store_true", help="all threads use the first")
    add_device_option(parser)
    args = parser.parse_args()
    if min(args.threads, args.steps) < 1:
        parser.error("--threads and --steps must be at least 1")
    check_device(parser, args.device, args.backend)
    configure_compiler()
    torch.set_num_threads(1)
    devices = open_devices(args.device, args.threads)
    if args.share_device:
        devices = devices[:1] * args.threads
    job = Job(backend=args.backend)
    # Neighbours differ in width, and so compile their own graphs. The rest share them.
    models = [Drafter(job.width + HEAD_WIDTH * (i % 2)) for i in range(args.threads)]

    def make_trainers(tally: Tally, loader: Loader) -> list[Trainer]:
        return [Trainer(i, model, job, loader, tally, devices[i]) for i, model in enumerate(models)]

    threaded, serial = Tally(), Tally()
    with contextlib.closing(Loader(threaded)) as loader:
        train_in_threads(make_trainers(threaded, loader), args.steps)
    details = describe(args.device, devices)
    details.update(devices=len(set(devices)), backend=args.backend)
    if args.no_serial_run:
        threaded.report({**details, "extra_graphs": None})
    torch.compiler.reset()
    with contextlib.closing(Loader(serial)) as loader:
        for trainer in make_trainers(serial, loader):
            train(trainer, args.steps, threading.Event())
    threaded.add_serial_run(serial)
    threaded.report(details)


if __name__ == "__main__":
    main()
