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
torch.use_deterministic_algorithms(True)
resume.set()
thread.join()
assert torch.are_deterministic_algorithms_enabled(), "the compile undid the setting"
