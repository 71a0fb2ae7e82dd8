"""The kinds of block that scenarios open, and how work tells that it is inside one."""

import threading

import torch
import torch._dynamo

_ONE = torch.ones(1)


def in_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]


class Counting:
    """A backend that counts its compiles and the calls of its graphs."""

    def __init__(self, while_compiling=bool):
        self.while_compiling = while_compiling
        self.compiles = self.runs = 0

    def __call__(self, gm, example_inputs):
        self.compiles += 1
        self.while_compiling()

        def run(*args):
            self.runs += 1
            return gm(*args)

        return run


_backend = Counting()
_probe = torch.compile(lambda x: x + 1, backend=_backend)


def _stance_applies():
    runs = _backend.runs
    _probe(_ONE)
    return _backend.runs == runs


# Each has a function that makes the block, and one that says whether it applies.
BLOCKS = {
    "stance": (lambda: torch.compiler.set_stance("force_eager"), _stance_applies),
    "config": (
        lambda: torch._dynamo.config.patch(verbose=True),
        lambda: torch._dynamo.config.verbose,
    ),
}
