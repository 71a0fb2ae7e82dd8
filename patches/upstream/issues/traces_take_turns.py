import threading

import torch


tracing, resume = threading.Event(), threading.Event()


def traced(x):
    tracing.set()
    resume.wait(120)
    return x + 1


unrelated = torch.nn.Linear(2, 2)
thread = threading.Thread(target=torch.fx.symbolic_trace, args=(traced,))
thread.start()
tracing.wait()
try:
    result = unrelated(torch.ones(2))
except NameError as error:
    result = error
finally:
    resume.set()
    thread.join()
assert isinstance(result, torch.Tensor), f"an eager call joined the trace: {result}"
