import queue
import threading

import torch
from torch.utils.checkpoint import checkpoint


requests, masks = queue.Queue(), queue.Queue()


def other_thread():  # It has nothing to do with the code below, and draws on request.
    while requests.get():
        masks.put(torch.dropout(torch.ones(256), 0.5, True))


def other_thread_draws():
    requests.put(True)
    return masks.get()


def checkpoint_gives_a_wrong_gradient():
    drawn = []

    def block(x):
        if not drawn:  # Only during the forward.
            drawn.append(other_thread_draws())
        return torch.dropout(x, 0.5, True)

    x = torch.ones(256, requires_grad=True)
    y = checkpoint(block, x, use_reentrant=False)
    y.sum().backward()
    return not torch.equal(x.grad, y)  # Both should be the mask.


def fork_rng_repeats_a_mask():
    with torch.random.fork_rng(devices=[]):
        during = other_thread_draws()
    return torch.equal(during, other_thread_draws())


def compile_repeats_a_mask():
    during = []

    def backend(gm, example_inputs):
        during.append(other_thread_draws())
        return gm.forward

    torch.compile(lambda x: x.sin(), backend=backend)(torch.ones(4))
    return torch.equal(during[0], other_thread_draws())


thread = threading.Thread(target=other_thread, daemon=True)
thread.start()
cases = (
    checkpoint_gives_a_wrong_gradient,
    fork_rng_repeats_a_mask,
    compile_repeats_a_mask,
)
faults = [case.__name__ for case in cases if case()]
requests.put(False)
thread.join()
assert not faults, faults
