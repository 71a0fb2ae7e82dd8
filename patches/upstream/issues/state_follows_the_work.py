import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch._dynamo import config
from torch._dynamo.testing import CompileCounter


faults = []

# A block should reach the work that is handed on inside it.
with ThreadPoolExecutor(1) as pool, config.patch(recompile_limit=99):
    if pool.submit(lambda: config.recompile_limit).result() != 99:
        faults.append("config.patch did not reach the pool")

# It should not reach a thread that has nothing to do with it.
opened, close = threading.Event(), threading.Event()


def unrelated():
    with torch.compiler.set_stance("force_eager"):
        opened.set()
        close.wait(120)


threading.Thread(target=unrelated).start()
opened.wait()
counter = CompileCounter()
torch.compile(lambda x: x + 1, backend=counter)(torch.ones(2))
close.set()
if counter.frame_count == 0:
    faults.append("another thread's set_stance block stopped a compile")

assert not faults, faults
