"""Time what each pull request of the stack touches. Run it on stock and on patched.

Each figure is the least CPU time of one call, in microseconds, over several rounds.
"""

import io
import runpy
import time
import timeit
from pathlib import Path

import torch
from torch._dynamo.utils import get_items_from_dict
from torch._subclasses.fake_tensor import FakeTensorMode


def report(name, fn, number):
    fn()
    best = min(timeit.repeat(fn, timer=time.thread_time, number=number, repeat=15))
    print(f"{name}: {best / number * 1e6:.2f}")


x, saved = torch.ones(4), io.BytesIO()
torch.export.save(torch.export.export(torch.nn.Linear(4, 4), (x,)), saved)
report("export.load", lambda: torch.export.load(io.BytesIO(saved.getvalue())), 3)

graph = torch.fx.symbolic_trace(lambda x: sum([x] * 200)).graph
report("code for 200 nodes", lambda: graph.python_code("self"), 10)

table = type("Table", (dict,), {})(dict.fromkeys(range(100)))
report("items of a dict subclass", lambda: get_items_from_dict(table), 2000)

with FakeTensorMode():
    fake = torch.ones(4)
    report("fake add", lambda: fake + fake, 200)
report("fake .device", lambda: fake.device, 2000)

compiled = torch.compile(lambda x: x + 1, backend="eager")
report("warm call", lambda: compiled(x), 3000)

tests = Path(__file__).parent / "test" / "inductor" / "test_autotuner_threads.py"
tuner = runpy.run_path(tests)["tuner_with_launchers"](16)
report("tuned launch", lambda: tuner.run(stream=0), 10000)
