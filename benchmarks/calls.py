"""The calls whose cost is held against stock's.

Each case is a context manager that gives a function with no arguments, already warm. Run as a
script, this makes as many calls of a case as each line on stdin asks for, to be counted.
"""

from __future__ import annotations

import functools
import gc
import importlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
import torch._dynamo
from torch.utils.checkpoint import checkpoint

Call = Callable[[], object]
IDLE_THREADS = 500
LAYERS, ATTRIBUTES = 100, [f"setting{i}" for i in range(20)]
X = torch.ones(8)

not_recursively: Callable[..., Any] = torch.compiler.disable(lambda x: x, recursive=False)
plain = torch.compile(lambda x: x + 1, backend="eager")
static = torch.compile(lambda x: x + 2, backend="eager", dynamic=False)
through_disable = torch.compile(lambda x: not_recursively(x + 3), backend="eager")
graphed = torch.compile(lambda x: x + 4, mode="reduce-overhead")
graphed_dropout = torch.compile(lambda x: torch.dropout(x, 0.5, True), mode="reduce-overhead")
linear = torch.nn.Linear(8, 8)


@contextmanager
def warm(fn: Callable[..., object], x: torch.Tensor = X) -> Iterator[Call]:
    call = functools.partial(fn, x)
    for _ in range(50):  # Enough for the interpreter to specialize its bytecode.
        call()
    yield call


@contextmanager
def beside_idle_threads() -> Iterator[Call]:
    over = threading.Event()
    threads = [threading.Thread(target=over.wait, daemon=True) for _ in range(IDLE_THREADS)]
    for thread in threads:
        thread.start()
    with warm(plain) as call:
        yield call
    over.set()
    for thread in threads:
        thread.join()


@contextmanager
def skipping_guards() -> Iterator[Call]:
    plain(X)
    with torch.compiler.set_stance("default", skip_guard_eval_unsafe=True), warm(plain) as call:
        yield call


def replaying(fn: Callable[..., object]) -> AbstractContextManager[Call]:
    return warm(fn, torch.ones(8, device="cuda"))


@contextmanager
def past_the_limit() -> Iterator[Call]:
    """On one GPU of several."""
    compiled = torch.compile(lambda x, name: x + len(name), backend="eager")
    x = torch.ones(8, device="cuda")
    with torch._dynamo.config.patch(cache_size_limit=1):
        for name in "a", "bc":
            compiled(x, name)
    with warm(lambda x: compiled(x, "def"), x) as call:
        yield call


def after_a_checkpoint(
    fn: Callable[..., object], x: torch.Tensor = X
) -> AbstractContextManager[Call]:
    """From the first one on, random operators pass through Python."""
    checkpoint(torch.sin, torch.ones(1, requires_grad=True), use_reentrant=False)
    return warm(fn, x)


def attention(q: torch.Tensor) -> object:
    """What scaled_dot_product_attention calls on CUDA, with no dropout."""
    return torch.ops.aten._scaled_dot_product_flash_attention(q, q, q)


@contextmanager
def checkpointed_gpt2_step() -> Iterator[Call]:
    """Two layers, 256 wide, with dropout, on 64 tokens. It needs transformers."""
    transformers = importlib.import_module("transformers")
    sizes = {"n_layer": 2, "n_embd": 256, "n_head": 4, "vocab_size": 512}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    model, tokens = transformers.GPT2LMHeadModel(config).train(), torch.arange(64)[None]
    model.gradient_checkpointing_enable()

    def step() -> None:
        model(tokens, labels=tokens, use_cache=False).loss.backward()

    for _ in range(3):
        step()
    yield step


class Settings(torch.nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        for number, name in enumerate(ATTRIBUTES):
            setattr(self, name, number)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + sum([getattr(self, name) for name in ATTRIBUTES])


@contextmanager
def cold_compile_of_attributes() -> Iterator[Call]:
    """Only its first call is cold. What a process pays once, for imports, is left out."""

    def compiled(layers: int) -> Call:
        torch.compiler.reset()
        model = torch.nn.Sequential(*(Settings() for _ in range(layers)))
        return functools.partial(torch.compile(lambda x: model(x), backend="eager"), X)

    compiled(1)()
    yield compiled(LAYERS)


CASES: dict[str, Callable[[], AbstractContextManager[Call]]] = {
    "warm_call": lambda: warm(plain),
    "warm_call_static": lambda: warm(static),
    "warm_call_beside_idle_threads": beside_idle_threads,
    "warm_call_skipping_guards": skipping_guards,
    "warm_call_through_disable": lambda: warm(through_disable),
    "eager_module_call": lambda: warm(linear),
    "eager_backward": lambda: warm(lambda x: (x * 2).backward(), torch.ones(1, requires_grad=True)),
    "warm_replay": lambda: replaying(graphed),
    "warm_replay_that_draws": lambda: replaying(graphed_dropout),
    "call_past_the_limit": past_the_limit,
    "draw": lambda: warm(torch.Tensor.uniform_, torch.ones(8)),
    "draw_after_a_checkpoint": lambda: after_a_checkpoint(torch.Tensor.uniform_, torch.ones(8)),
    "attention_after_a_checkpoint": lambda: after_a_checkpoint(
        attention, torch.ones(1, 2, 64, 64, device="cuda", dtype=torch.float16)
    ),
    "checkpointed_gpt2_step": checkpointed_gpt2_step,
    "cold_compile_of_2000_attributes": cold_compile_of_attributes,
}


def main() -> None:
    """Says its process id. Then says "ready" and "done" around calls, and waits after each."""
    print(os.getpid(), flush=True)
    torch.set_num_threads(1)
    gc.disable()
    for line in sys.stdin:
        name, count = line.split()
        with CASES[name]() as call:
            print("ready", flush=True)
            sys.stdin.readline()
            for _ in range(int(count)):
                call()
            print("done", flush=True)
            sys.stdin.readline()


if __name__ == "__main__":
    main()
