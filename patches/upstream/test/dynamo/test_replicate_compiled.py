# Owner(s): ["module: dynamo"]
import unittest
from unittest import mock

import torch
from torch._dynamo.test_case import run_tests, TestCase
from torch._dynamo.testing import CompileCounter
from torch.nn.parallel import replicate


def scaled_copies(tensors, factors, detach=False):
    """In place of the broadcast, which needs GPUs. Each replica gets other weights."""
    return [[tensor * factor for tensor in tensors] for factor in factors]


class Affine(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(4))

    def forward(self, x):
        return x * self.weight


@mock.patch.dict(replicate.__globals__, _broadcast_coalesced_reshape=scaled_copies)
class ReplicateCompiledTests(TestCase):
    def test_replicas_use_their_own_weights(self):
        module, counter, x = Affine(), CompileCounter(), torch.randn(4)
        compiled, weight = torch.compile(module, backend=counter), module.weight
        outputs = [replica(x) for replica in replicate(compiled, [2, 3])]
        self.assertEqual(outputs, [x * weight * 2, x * weight * 3])
        sum(outputs).sum().backward()
        self.assertEqual(weight.grad, x * 5)
        self.assertEqual(counter.frame_count, 1)
        self.assertEqual(compiled(x), x * weight)

    def test_original_is_left_as_it_was(self):
        module = torch.nn.Sequential(layer := Affine())
        weight = layer.weight
        replicate(torch.compile(module, backend="eager"), [2, 3])
        self.assertTrue(list(module.children()) == [layer], "the original was changed")
        self.assertIs(layer.weight, weight)


@unittest.skipIf(torch.cuda.device_count() < 2, "needs two GPUs")
class DataParallelTests(TestCase):
    def test_two_devices(self):
        x = torch.randn(6, 4, device="cuda")
        module = torch.compile(Affine().cuda(), backend="aot_eager")
        y = torch.nn.DataParallel(module, [0, 1])(x)
        y.sum().backward()
        self.assertEqual(y, x * module.weight)
        self.assertEqual(module.weight.grad, x.sum(0))


if __name__ == "__main__":
    run_tests()
