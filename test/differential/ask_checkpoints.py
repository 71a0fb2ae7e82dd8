"""Runs the programs of checkpoint_programs.py. Their threads take turns."""

import contextlib
import functools
import queue
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import torch
from blocks import in_thread
from torch.utils import checkpoint as checkpoints


class Failure(Exception):
    pass


def digest(tensor):
    """Of all its bits."""
    flat = tensor.detach().contiguous().view(-1).view(torch.uint8)
    return zlib.crc32(flat.numpy().tobytes())


def fail_if(condition):
    if condition:
        raise Failure


def noise():
    return torch.rand(8) + torch.randn(8)


def _noise_like(x):
    return torch.rand_like(x)


def _forked_noise():
    return torch.jit.wait(torch.jit.fork(_noise_like, torch.ones(8)))


def _torchscript_worker():
    """The newest releases have no TorchScript, and there the caller draws."""
    return torch.jit.script(_forked_noise) if hasattr(torch.jit, "script") else noise


def in_new_pool(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def _queue_worker():
    requests, replies = queue.SimpleQueue(), queue.SimpleQueue()

    def serve():
        while True:
            replies.put(requests.get()())

    threading.Thread(target=serve, daemon=True).start()
    return lambda function: requests.put(function) or replies.get()


def _old_pool(size=8):
    """Each depth of nested calls has a worker of its own.

    Autograd orders nodes by a counter of the thread that made them. So if luck chose the
    worker, stock would differ from itself.
    """
    idle = [ThreadPoolExecutor(1) for _ in range(size)]
    for pool in idle:
        pool.submit(int).result()

    def in_old_pool(*call):
        pool = idle.pop()
        try:
            return pool.submit(*call).result()
        finally:
            idle.append(pool)

    return in_old_pool


def _keeping(*operators):
    return functools.partial(
        checkpoints.create_selective_checkpoint_contexts, list(operators)
    )


_aten = torch.ops.aten
_NAMES = {
    **{
        f.__name__: f for f in (Failure, digest, fail_if, noise, in_new_pool, in_thread)
    },
    "__name__": __name__,
    "torch": torch,
    "contextlib": contextlib,
    "dropout": torch.nn.functional.dropout,
    "fork_rng": torch.random.fork_rng,
    "checkpoint": checkpoints.checkpoint,
    "checkpoint_sequential": checkpoints.checkpoint_sequential,
    "set_checkpoint_early_stop": checkpoints.set_checkpoint_early_stop,
    "keep_products": _keeping(_aten.mm.default),
    "keep_draws": _keeping(_aten.rand_like.default, _aten.randperm.default),
    "in_backward": lambda: torch._C._current_graph_task_id() != -1,
}
# Each starts threads, so it is made only for programs that name it.
_WORKERS = {
    "in_old_pool": _old_pool,
    "behind_a_queue": _queue_worker,
    "noise_from_torchscript": _torchscript_worker,
}


class _Run:
    def __init__(self, source, workers):
        self.leaf = torch.linspace(0.1, 0.8, 8, requires_grad=True)
        self.forks, self.seen = [], []
        methods = self.open_fork, self.close_fork, self.backward, self.gradient
        self.names = {**_NAMES, **workers, **{m.__name__: m for m in methods}}
        self.names.update(seen=self.seen, states=[torch.Generator().get_state()])
        exec(source, self.names)

    def open_fork(self):
        self.forks.append(torch.random.fork_rng(devices=[]))
        self.forks[-1].__enter__()

    def close_fork(self, number):
        if self.forks:
            self.forks.pop(number % len(self.forks)).__exit__(None, None, None)

    def may_differentiate(self, x):
        """A backward pass inside a recomputation could start that again, for ever."""
        return x.requires_grad and not self.names["in_backward"]()

    def backward(self, x):
        if self.may_differentiate(x):
            x.sum().backward(retain_graph=True)

    def gradient(self, x):
        if self.may_differentiate(x):
            with contextlib.suppress(RuntimeError):  # Reentrant checkpoints refuse it.
                (found,) = torch.autograd.grad(x.sum(), self.leaf, create_graph=True)
                self.seen.append(digest(found))

    def step(self):
        found = {}
        try:
            y = self.names["program"](self.leaf * 1)
            found["result"] = digest(y)
            found["generator after the forward"] = _state()
            torch.rand(1)  # So that the recomputation has something to put back.
            y.sum().backward()
            found["gradient"] = digest(self.leaf.grad)
        except Exception as error:
            found["error"] = f"{type(error).__name__}: {str(error)[:60]}"
        found["generator after the backward"] = _state()
        while self.forks:
            self.close_fork(0)
        found["generator after its last fork"] = _state()
        return {**found, "seen inside": self.seen[:], "next draw": digest(noise())}


def _state():
    return digest(torch.default_generator.get_state())


def run(sources, idle_thread):
    """For each program, what its first and its second step leave."""
    if idle_thread:
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    text, found = "".join(sources), []
    workers = {name: make() for name, make in _WORKERS.items() if name in text}
    for source in sources:
        torch.manual_seed(100)
        program = _Run(source, workers)
        steps = [(n, item) for n in (1, 2) for item in program.step().items()]
        found.append({f"step {n}, {aspect}": value for n, (aspect, value) in steps})
    return found
