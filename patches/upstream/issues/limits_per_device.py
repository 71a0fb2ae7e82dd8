import torch
from torch._dynamo.testing import CompileCounter


counter = CompileCounter()
fn = torch.compile(lambda x: x + 1, backend=counter, dynamic=False)
for size in range(2, 7):  # Five graphs for each device, and the limit is eight.
    for device in ("cpu", "meta"):  # In practice, cuda:0 and cuda:1.
        fn(torch.ones(size, device=device))
assert counter.frame_count == 10, f"{10 - counter.frame_count} calls ran uncompiled"
