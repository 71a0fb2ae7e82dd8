import importlib
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import torch


begun, resume = threading.Event(), threading.Event()


def pause_in_dynamos_init(frame, event, arg):
    if frame.f_globals["__name__"].startswith("torch._dynamo."):
        sys.settrace(None)
        begun.set()
        resume.wait(120)


def first_compile():
    sys.settrace(pause_in_dynamos_init)
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(2))


with ThreadPoolExecutor(2) as pool:
    jobs = [pool.submit(first_compile)]
    begun.wait()
    jobs.append(pool.submit(importlib.import_module, "torch._inductor.compile_fx"))
    wait(jobs[1:], timeout=20)  # It ends, or stops at a module that the first holds.
    resume.set()
errors = [repr(job.exception()) for job in jobs if job.exception()]
assert not errors, errors
