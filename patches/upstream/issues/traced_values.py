import threading

import torch


model = torch.nn.Dropout()


def backend(gm, example_inputs):
    other = threading.Thread(target=model.eval)
    other.start()
    other.join()
    return gm.forward


fn = torch.compile(lambda x: model(x), backend=backend)
x = torch.ones(256)
fn(x)
assert torch.equal(fn(x), x), "dropout is still on after model.eval()"
