"""Checkpoints and forks with one thread. A kernel's seed and offset decide its numbers."""

import contextlib
import functools
import threading
import zlib

import stand_in_cuda

import torch
from torch.nn.functional import dropout, scaled_dot_product_attention
from torch.random import fork_rng
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts


recomputed = functools.partial(checkpoint, use_reentrant=False)
reentrant = functools.partial(checkpoint, use_reentrant=True)


def block(x):
    return dropout(dropout(x).sin() * torch.rand_like(x) * torch.rand(())).sin()


def nested(x):
    x = reentrant(lambda x: block(recomputed(block, block(x))), x)
    return recomputed(lambda x: block(reentrant(block, block(x))), x)


def selective(x):
    keep = [torch.ops.aten.rand_like.default]
    return recomputed(
        block, x, context_fn=lambda: create_selective_checkpoint_contexts(keep)
    )


def attention(x):
    def attend(x):
        return block(scaled_dot_product_attention(x, x, x, dropout_p=0.5))

    return recomputed(attend, x[None, None])


def seeds_inside(x):
    def reseed(x):
        state, x = torch.cuda.get_rng_state(), block(x)
        with fork_rng(devices=[0]):
            torch.manual_seed(7)  # On the other devices too, and there it stays.
            x = block(x)
        x = block(x)
        torch.cuda.set_rng_state(state)
        return block(x)

    return recomputed(reseed, reentrant(reseed, x))


def unordered_forks(x):
    forks = [fork_rng(devices=devices) for devices in ([0], [0, 1], [], ["cuda:1"])]
    for fork in forks:
        fork.__enter__()
        x = recomputed(block, x)
        torch.rand(2, device="cuda:1")
    for index in (1, 0, 3, 2):
        forks[index].__exit__(None, None, None)
        x = block(x)
    return x


def exceptions(x):
    def fail(x):
        block(x)
        raise ValueError

    def survive(x):
        with contextlib.suppress(ValueError), fork_rng(devices=[0]):
            recomputed(fail, x)
        return block(x)

    return recomputed(survive, x)


def extension(x):
    """It takes its offsets from the generator itself, as flash-attn does."""

    def advance(x):
        generator = torch.cuda.default_generators[0]
        generator.set_offset(generator.get_offset() + 8)
        return block(x)

    return recomputed(lambda x: advance(advance(x)), reentrant(advance, x))


def second_device(x):
    def across(x, y):
        return block(block(x).to("cuda:1") * y)

    return reentrant(across, x, recomputed(block, x.to("cuda:1")))


compiled = torch.compile(lambda x: recomputed(block, block(x)), backend="aot_eager")


def two_compiled_calls(x):
    """Their backward passes come in the opposite order."""
    return compiled(compiled(x))


def _observe(program):
    torch.manual_seed(0)
    earlier = len(stand_in_cuda.draws())
    x, seen = torch.ones(8, 8, device="cuda", requires_grad=True), {}

    def note(moment):
        seen[f"{moment}, draws"] = [
            draw[:3] for draw in stand_in_cuda.draws()[earlier:]
        ]
        seen[f"{moment}, CPU"] = zlib.crc32(bytes(torch.get_rng_state().tolist()))
        seen[f"{moment}, devices"] = [
            (generator.initial_seed(), generator.get_offset())
            for generator in torch.cuda.default_generators
        ]

    for step in (1, 2):
        y = globals()[program](x)
        note(f"forward {step}")
        block(x)  # So that the recomputation has something to put back.
        y.sum().backward()
        note(f"backward {step}")
    return seen


def observe(programs, idle_thread):
    if idle_thread:
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    return {program: _observe(program) for program in programs}
