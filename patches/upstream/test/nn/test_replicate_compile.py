# Owner(s): ["module: nn"]
import torch
from torch._dynamo.testing import CompileCounter
from torch.testing._internal.common_utils import run_tests, TestCase


class Shift(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("offset", torch.zeros(2))

    def forward(self, x):
        return x + self.offset


class TestReplicateCompile(TestCase):
    def test_replicas_are_compiled_and_use_their_own_state(self):
        module, counter, x = Shift(), CompileCounter(), torch.ones(2)
        module.compile(backend=counter)
        for value in (1.0, 2.0):
            # What replicate() does for each device.
            replica = module._replicate_for_data_parallel()
            replica.offset = torch.full((2,), value)
            self.assertEqual(replica(x), x + value, "used the original's state")
        self.assertEqual(counter.frame_count, 1)
        self.assertEqual(module(x), x)


if __name__ == "__main__":
    run_tests()
