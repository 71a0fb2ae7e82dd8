"""Functions to compile, and backends that meddle with the state of the process."""

import random
import types
from concurrent.futures import ThreadPoolExecutor

import torch


def pure(x):
    return x.sin() + torch.ones(4)


def dropout(x):
    return torch.nn.functional.dropout(x) + torch.rand(4)


def python_random(x):
    return x + random.random()


def graph_break(x):
    x = x + torch.rand(4)
    torch._dynamo.graph_break()
    return x * torch.rand(4)


def _draw():
    return [
        torch.randn(2).tolist(),
        torch.empty(2).uniform_().tolist(),
        random.random(),
    ]


def _reseed():
    torch.manual_seed(1337)
    random.seed(1337)
    return [torch.initial_seed(), _draw()]


def _rewind():
    state = torch.get_rng_state()
    first = _draw()
    torch.set_rng_state(state)
    with torch.random.fork_rng(devices=[]):
        second = _draw()
    return [first, second, _draw()]


def _draw_in_pool():
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(_draw).result()


def _change_dtype():
    double = torch.get_default_dtype() == torch.float64
    torch.set_default_dtype(torch.float32 if double else torch.float64)


def _change_determinism():
    torch.use_deterministic_algorithms(not torch.are_deterministic_algorithms_enabled())


def _fail():
    _reseed()
    _change_dtype()
    raise ValueError("this backend fails")


MEDDLING = {
    "eager": type(None),
    "aot_eager": type(None),
    "draws": _draw,
    "reseeds": _reseed,
    "rewinds": _rewind,
    "draws_in_pool": _draw_in_pool,
    "changes_dtype": _change_dtype,
    "changes_determinism": _change_determinism,
    "fails": _fail,
}


class Compiles:
    FUNCTIONS = ("pure", "dropout", "python_random", "graph_break", "lazy_module")

    def __init__(self, read_config):
        self.read_config = read_config
        self.compiled = {}
        self.configs, self.meddled = [], []

    def _make(self, function, backend_name):
        def backend(gm, example_inputs):
            self.configs.append(self.read_config())
            self.meddled.append(MEDDLING[backend_name]())
            inner = "aot_eager" if backend_name == "aot_eager" else "eager"
            return torch._dynamo.lookup_backend(inner)(gm, example_inputs)

        if function == "lazy_module":
            target = torch.nn.Sequential(torch.nn.LazyLinear(4), torch.nn.Dropout())
        else:
            target = types.FunctionType(
                globals()[function].__code__.replace(), globals()
            )
        return torch.compile(target, backend=backend)

    def compile(self, function, backend, backward=True):
        """Call it, forward and backward. The second call of a pair is a warm one."""
        if (function, backend) not in self.compiled:
            self.compiled[function, backend] = self._make(function, backend)
        self.configs, self.meddled = [], []
        x = torch.ones(4, requires_grad=True)
        y = self.compiled[function, backend](x)
        gradient = torch.autograd.grad(y.sum(), x)[0].tolist() if backward else None
        return {
            "result": [str(y.dtype), y.tolist(), gradient],
            "in the backend": self.meddled,
            "configs": self.configs,
        }
