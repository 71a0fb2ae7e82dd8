#!/usr/bin/env python3
"""Serve a compiled Hugging Face Llama from a thread pool, then check it serially.

steady: requests of a warm length keep coming while requests of new lengths compile.
burst:  every thread gets the same new length at once, under fullgraph=True.

The model is small and has random weights, so nothing is downloaded. It uses a GPU if there
is one.
"""

from __future__ import annotations

import argparse
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from tally import Tally, configure_compiler
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

VOCABULARY = 128
WARM_LENGTH = 8
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Server:
    def __init__(self, model: nn.Module, backend: str, fullgraph: bool) -> None:
        def next_token_logits(tokens: Tensor) -> Tensor:
            logits: Tensor = model(tokens, use_cache=False).logits
            return logits[:, -1]

        self.tally = Tally()
        self.answers: list[tuple[int, Tensor]] = []
        self._forward = self.tally.compile(next_token_logits, backend, fullgraph=fullgraph)

    def request(self, length: int) -> None:
        prompt = torch.arange(length, device=DEVICE)[None] * length % VOCABULARY
        with self.tally.catching(), torch.no_grad():
            self.answers.append((length, self._forward(prompt).cpu()))


def steady(server: Server, threads: int, new_lengths: range) -> float:
    """Returns the longest that a warm request took."""
    finished = threading.Event()

    def warm_traffic() -> float:
        longest = 0.0
        while not finished.wait(0.01):
            start = time.perf_counter()
            server.request(WARM_LENGTH)
            longest = max(longest, time.perf_counter() - start)
        return longest

    with ThreadPoolExecutor(threads + 1) as pool:
        traffic = [pool.submit(warm_traffic) for _ in range(threads - 1)]
        try:
            list(pool.map(server.request, new_lengths))
        finally:
            finished.set()
    return max(future.result() for future in traffic)


def burst(server: Server, threads: int, new_lengths: range) -> None:
    with ThreadPoolExecutor(threads) as pool:
        for length in new_lengths:
            list(pool.map(server.request, [length] * threads))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("mode", choices=["steady", "burst"])
    parser.add_argument("--threads", type=int, help="default: 4 for steady, 12 for burst")
    parser.add_argument("--shapes", type=int, default=2, help="how many new lengths arrive")
    parser.add_argument("--backend", choices=["aot_eager", "inductor"], default="aot_eager")
    args = parser.parse_args()
    if args.threads is not None and args.threads < 2:
        parser.error("--threads must be at least 2")
    configure_compiler()
    # PyTorch's default, which duplicate compiles would use up.
    torch._dynamo.config.cache_size_limit = max(8, args.shapes + 1)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    model = LlamaForCausalLM(config).to(DEVICE).eval()
    new_lengths = range(WARM_LENGTH + 1, WARM_LENGTH + 1 + args.shapes)
    details = {"device": DEVICE, "backend": args.backend}

    server = Server(model, args.backend, fullgraph=args.mode == "burst")
    server.request(WARM_LENGTH)
    if args.mode == "steady":
        longest = steady(server, args.threads or 4, new_lengths)
        details["longest_warm_request_s"] = round(longest, 3)
    else:
        burst(server, args.threads or 12, new_lengths)

    torch.compiler.reset()
    serial = Server(model, args.backend, fullgraph=args.mode == "burst")
    for length in (WARM_LENGTH, *new_lengths):
        serial.request(length)
    expected = dict(serial.answers)
    for length, logits in server.answers:
        server.tally.compare(logits, expected.get(length, torch.tensor(torch.nan)))
    server.tally.add_serial_run(serial.tally)
    server.tally.report({"requests": len(server.answers), **details})


if __name__ == "__main__":
    main()
