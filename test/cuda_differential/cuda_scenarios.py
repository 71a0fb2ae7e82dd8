"""
Programs with one thread, each of which takes the mode of torch.compile and gives a step.

None warms anything up: its first step is the process's first use of CUDA's libraries.
"""

import threading
import zlib

import stand_in_cuda

import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint


STEPS = 5
_backward_threads = []


def watched(leaf):
    leaf.register_hook(lambda grad: _backward_threads.append(threading.get_ident()))
    return leaf


def make_model(*middle):
    model = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), *middle).cuda()
    watched(model[0].weight)
    return model


def batch():
    return torch.ones(32, 32, device="cuda")


def training_step(model, forward):
    def step():
        model.zero_grad()
        forward(batch()).sum().backward()

    return step


def training(mode):
    model = make_model()
    return training_step(model, torch.compile(model, mode=mode))


def inference(mode):
    compiled = torch.compile(make_model(), mode=mode)
    return torch.no_grad()(lambda: compiled(batch()))


def dropout(mode):
    model = make_model(nn.Dropout())
    compiled = torch.compile(model, mode=mode)
    return training_step(model, lambda x: nn.functional.dropout(compiled(x)))


def optimizer(mode):
    model = make_model()
    adam = torch.optim.Adam(model.parameters())
    train = training_step(model, model)
    update = torch.compile(lambda: adam.step(), mode=mode)
    return lambda: (train(), update())


def checkpointing(mode):
    """Inside a compiled function, and around one, which on stock cannot have CUDA graphs."""
    model = make_model(nn.Dropout())

    def inside(x):
        return checkpoint(model, x, use_reentrant=False)

    inside = torch.compile(inside, mode=mode)
    around = torch.compile(lambda x: nn.functional.dropout(x.sin()))
    return training_step(
        model, lambda x: checkpoint(around, inside(x), use_reentrant=False)
    )


def attention_step(attend):
    qkv = watched(torch.ones(3, 1, 2, 128, 16, device="cuda", requires_grad=True))

    def step():
        qkv.grad = None
        attend(*qkv).sum().backward()

    return step


def attention(mode):
    def attend(q, k, v):
        return nn.functional.scaled_dot_product_attention(q, k, v, dropout_p=0.5)

    return attention_step(torch.compile(attend, mode=mode))


def flex(mode):
    mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, 128, 128, "cuda")
    compiled = torch.compile(flex_attention, mode=mode)
    return attention_step(lambda q, k, v: compiled(q, k, v, block_mask=mask))


def hooks(mode):
    """Compiled functions in the hooks of an eager model, which keep their results."""
    model, latest = make_model(), {}
    norm = torch.compile(lambda x: x.cos() * 3, mode=mode)
    model[0].bias.register_hook(lambda grad: latest.update(norm=norm(grad)))
    return training_step(model, model)


def hooks_of_a_compiled_model(mode):
    """On stock, CUDA graphs in the hook would overwrite the model's gradients."""
    model = make_model()
    scale = torch.compile(lambda x: x * 2)
    model[0].bias.register_hook(lambda grad: scale(grad).clone())
    model[0].register_forward_hook(lambda module, inputs, output: output + 1)
    return training_step(model, torch.compile(model, mode=mode))


def stale_result(mode):
    """With CUDA graphs it is an error to read a result after the next call."""
    compiled, results = torch.compile(lambda x: x.sin(), mode=mode), []

    def step():
        results.append(compiled(batch()))
        results[max(0, len(results) - 2)].cpu()

    return step


def manual_capture(mode):
    """The first step is the warm-up that a capture needs."""
    model, graph = make_model(nn.Dropout()), torch.cuda.CUDAGraph()
    train = training_step(model, torch.compile(model, mode=mode))

    def steps():
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            train()
        yield
        with torch.cuda.graph(graph, stream=stream):
            train()
        while True:
            yield graph.replay()

    return steps().__next__


def observe(scenario, mode):
    """What can be seen after each step."""
    torch.manual_seed(0)
    step, seen = globals()[scenario](mode), []
    for _ in range(STEPS):
        error = None
        try:
            step()
        except Exception as caught:
            error = f"{type(caught).__name__}: {str(caught)[:70]}"
        generator = torch.cuda.default_generators[0]
        counts, caller = stand_in_cuda.counts(), threading.get_ident()
        seen.append(
            {
                "error": error,
                "CUDA's errors": counts.errors,
                "CUDA's offset": None if counts.errors else generator.get_offset(),
                "CPU's generator": zlib.crc32(bytes(torch.get_rng_state().tolist())),
                "replayed draws": [d[:3] for d in stand_in_cuda.draws() if d.replayed],
                "graphs": counters["stats"]["unique_graphs"],
                "skipped CUDA graphs": counters["inductor"]["cudagraph_skips"],
                "captures": counts.captures,
                "live CUDA graphs": counts.live_graphs,
                "replays": counts.replays,
                "backward on the caller": [t == caller for t in _backward_threads],
            }
        )
        if counts.errors:  # After a failed capture, nothing means much.
            break
    return seen


def backward_inside_an_export():
    """What a hook sees inside and afterwards, and whether it runs on the caller."""
    seen = []

    class Gradient(nn.Module):
        def forward(self, x):
            y = watched(x.sin())
            y.register_hook(lambda _: seen.append(torch.compiler.is_compiling()))
            torch.autograd.grad(y.sum(), x)
            return y

    x = batch().requires_grad_()
    torch.export.export(Gradient(), (x,), strict=False)
    Gradient()(x)
    return {
        "flag": seen,
        "on the caller": [t == threading.get_ident() for t in _backward_threads],
    }
