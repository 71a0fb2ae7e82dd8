import threading

import torch


compiling, resume = threading.Event(), threading.Event()


def slow_backend(gm, example_inputs):
    compiling.set()
    resume.wait(120)
    return gm.forward


fn = torch.compile(lambda x: x.sin(), backend=slow_backend)
thread = threading.Thread(target=fn, args=(torch.ones(4),))
thread.start()
compiling.wait()
during = torch.nn.functional.dropout(torch.ones(256))
resume.set()
thread.join()
after = torch.nn.functional.dropout(torch.ones(256))
assert not torch.equal(during, after), "the same dropout mask was drawn twice"
