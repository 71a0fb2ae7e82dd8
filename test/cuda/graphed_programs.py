# Owner(s): ["module: cuda graphs"]
"""Small programs that use CUDA graphs, and what tests ask about them."""

import gc
from concurrent.futures import ThreadPoolExecutor

from cuda_test_utils import assert_close_on_gpus
from thread_test_utils import ThreadTestCase

import torch
from torch._inductor import cudagraph_trees


# The calls that a function needs to warm up, to record and to replay.
UNTIL_REPLAY = 3


def graphed(fn):
    return torch.compile(fn, mode="reduce-overhead")


def has_replayed():
    """Whether this thread's latest graphed call was a replay."""
    manager = cudagraph_trees.get_manager(torch.cuda.current_device(), False)
    return manager is not None and manager.path_state.name == "EXECUTION"


def call_until_replay(fn, *args):
    for _ in range(UNTIL_REPLAY):
        result = fn(*args)
    assert has_replayed(), "the function was not replayed"
    return result


def graph_memory():
    """The bytes that the pools of CUDA graphs keep from other programs."""
    gc.collect()
    torch.cuda.empty_cache()
    segments = torch.cuda.memory_snapshot()
    return sum(s["total_size"] for s in segments if any(s["segment_pool_id"]))


def captured(fn, generator=None):
    """A function that replays a manual capture of fn, and returns its result."""
    graph = torch.cuda.CUDAGraph()
    if generator:
        graph.register_generator_state(generator)
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        result = fn()
    return lambda: graph.replay() or result


def loss_of(weight, x):
    """Its backward needs cuBLAS."""
    return (x @ weight).sin().sum()


class Training:
    """Steps with CUDA graphs. Nothing runs before them that a first step could lean on."""

    def __init__(self, compiled, value=0.1):
        self.compiled = compiled
        self.weight = torch.full((8, 8), value, device="cuda", requires_grad=True)
        self.x = torch.ones(8, 8, device="cuda")

    def step(self):
        self.weight.grad = None
        self.compiled(self.weight, self.x).backward()
        expected = (self.weight.detach().sum(0).cos() * 8).expand(8, 8)
        assert_close_on_gpus(self.weight.grad, expected)

    def until_replay(self):
        call_until_replay(self.step)
        return self


class ServingTestCase(ThreadTestCase):
    def serve(self, **options):
        """A graphed model that needs no Triton kernel. Returns a call of it."""
        self.layer = torch.nn.Linear(64, 64, bias=False).cuda()
        self.x = torch.ones(8, 64, device="cuda")
        options["triton.cudagraphs"] = True
        self.model = torch.compile(self.layer, options=options)
        return torch.no_grad()(lambda: self.model(self.x))

    def warm_up(self, request):
        for _ in range(UNTIL_REPLAY):
            request()

    def workers(self, count):
        pools = [ThreadPoolExecutor(1) for _ in range(count)]
        for pool in pools:
            self.addCleanup(pool.shutdown)
        return [lambda fn, pool=pool: pool.submit(fn).result() for pool in pools]
