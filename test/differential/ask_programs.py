"""
Runs a program: a list of steps [actor, action, *arguments], strictly one after another.

Every actor but "main" is a task, a thread or a call in a pool that waits for its turn,
so a program has one outcome however the threads are scheduled.
"""

import asyncio
import functools
import gc
import itertools
import operator
import queue
import random
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import torch
import torch._dynamo
import torch._inductor.config
from compiles import Compiles

# An alias on most releases, a plain key, and a nested one.
CONFIGS = {
    "accumulated_cache_size_limit": torch._dynamo.config,
    "max_fusion_size": torch._inductor.config,
    "cpp.min_chunk_size": torch._inductor.config,
}
_ONE = torch.ones(1)
_graph_calls = []


def _counting_backend(gm, example_inputs):
    return lambda *args: _graph_calls.append(None) or gm(*args)


@torch.compile(backend=_counting_backend)
def _probe(x):
    return x + 1


def warm_up():
    for dtype, deterministic, grad in itertools.product(
        (torch.float64, torch.float32), (True, False), (False, True)
    ):
        set_globals(dtype == torch.float64, deterministic)
        with torch.set_grad_enabled(grad):
            _probe(_ONE)
    for function in Compiles.FUNCTIONS:
        # Autograd refuses to run in the fork of a process in which it has run.
        with torch.no_grad():
            Compiles(dict).compile(function, "aot_eager", backward=False)
    gc.collect()


def about():
    return {"contexts": torch.__version__ >= (2, 12), "defaults": read_config()}


def read_config():
    return {key: operator.attrgetter(key)(config) for key, config in CONFIGS.items()}


def read():
    _graph_calls.clear()
    _probe(_ONE)
    return {**read_config(), "runs_graphs": bool(_graph_calls)}


def assign(key, value):
    if key == "stance":
        torch.compiler.set_stance(value)
    else:
        *path, name = key.split(".")
        setattr(functools.reduce(getattr, path, CONFIGS[key]), name, value)


def set_globals(double, deterministic):
    torch.set_default_dtype(torch.float64 if double else torch.float32)
    torch.use_deterministic_algorithms(deterministic)


def global_state():
    return {
        "torch stream": zlib.crc32(bytes(torch.get_rng_state().tolist())),
        "torch seed": torch.initial_seed(),
        "Python stream": zlib.crc32(repr(random.getstate()).encode()),
        "default dtype": str(torch.get_default_dtype()),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "grad mode": torch.is_grad_enabled(),
    }


def backward(depth):
    """What a backward() sees. Past a depth of 60, autograd runs it in another thread."""
    seen = []

    class Nested(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, depth):
            ctx.depth = depth
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            run(ctx.depth - 1) if ctx.depth else seen.append(read())
            return grad, None

    def run(depth):
        with torch.enable_grad():
            Nested.apply(torch.ones((), requires_grad=True), depth).backward()

    run(depth)
    return seen[0]


def seed(value):
    torch.manual_seed(value)
    random.seed(value)


class Program:
    def __init__(self, steps):
        self.loop = asyncio.new_event_loop()
        self.blocks, self.inboxes, self.joins = {}, {}, {}
        self.replies = queue.Queue()
        self.pools = {name: ThreadPoolExecutor(1) for name in ("old_pool", "new_pool")}
        if any(step[1] == "start" and step[3] == "old_pool" for step in steps):
            self.pools["old_pool"].submit(int).result()
        self.actions = {
            **{f.__name__: f for f in (read, assign, backward, seed, set_globals)},
            **{f.__name__: f for f in (self.open, self.close, self.start)},
            "draw": lambda: [torch.rand(2).tolist(), random.random()],
            "compile": Compiles(read_config).compile,
            "global_state": global_state,
        }

    def open(self, number, key, value):
        if key == "stance":
            self.blocks[number] = torch.compiler.set_stance(value)
        else:
            self.blocks[number] = CONFIGS[key].patch({key: value})
        self.blocks[number].__enter__()

    def close(self, number):
        self.blocks.pop(number).__exit__(None, None, None)

    def start(self, name, kind):
        inbox = self.inboxes[name] = (
            asyncio.Queue() if kind == "task" else queue.Queue()
        )

        def serve():
            while step := inbox.get():
                self.replies.put(self.attempt(*step))

        async def serve_as_task():
            while step := await inbox.get():
                self.replies.put(self.attempt(*step))

        if kind == "thread":
            thread = threading.Thread(target=serve)
            thread.start()
            self.joins[name] = thread.join
        elif kind in self.pools:
            self.joins[name] = self.pools[kind].submit(serve).result
        else:
            work = serve_as_task() if kind == "task" else asyncio.to_thread(serve)
            task = self.loop.create_task(work)
            self.joins[name] = lambda: self.loop.run_until_complete(task)

    def attempt(self, action, *args):
        try:
            return self.actions[action](*args)
        except Exception as error:
            return {"raised": type(error).__name__, "text": str(error)[:300]}

    def step(self, actor, action, *args):
        if action == "end":
            self.inboxes.pop(actor).put_nowait(None)
            return self.joins.pop(actor)()
        if actor == "main":
            self.replies.put(self.attempt(action, *args))
        else:
            self.inboxes[actor].put_nowait((action, *args))
        if action == "start" or isinstance(self.inboxes.get(actor), asyncio.Queue):
            for _ in range(
                2
            ):  # The task's turn, then that of one which it has created.
                self.loop.call_soon(self.loop.stop)
                self.loop.run_forever()
        return self.replies.get()


def run(steps, idle_thread):
    if idle_thread:
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    seed(0)
    program = Program(steps)
    asyncio.set_event_loop(program.loop)
    return [program.step(*step) for step in steps]
