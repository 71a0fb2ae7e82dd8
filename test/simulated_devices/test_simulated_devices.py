# Owner(s): ["module: dynamo"]
"""What other tests rely on. With enough GPUs, this shows that CUDA does the same."""

import copy
import threading

from device_test_utils import needs_devices

import torch
from torch._dynamo.test_case import run_tests, TestCase


class DeviceTests(TestCase):
    @needs_devices(2)
    def test_each_device_has_an_autograd_thread(self, devices):
        threads = {threading.get_ident()}
        for device in devices:
            leaf = torch.ones(2, device=device, requires_grad=True)
            leaf.register_hook(lambda grad: threads.add(threading.get_ident()))
            (leaf * 3).sum().backward()
            self.assertEqual(leaf.grad.tolist(), [3, 3])
        self.assertEqual(len(threads), 3)

    @needs_devices(2)
    def test_each_device_has_a_generator(self, devices):
        first, second = devices
        module = torch.get_device_module(first)

        def draw(device):
            dropped = torch.nn.functional.dropout(torch.ones(64, device=device))
            return dropped.tolist(), torch.randn(4, device=device).tolist()

        torch.manual_seed(1)
        on_cpu, start = torch.get_rng_state(), module.get_rng_state(first)
        drawn = draw(first)
        self.assertEqual(draw(second), drawn)
        self.assertNotEqual(draw(first), drawn)
        module.set_rng_state(start, first)
        self.assertEqual(draw(first), drawn)
        self.assertEqual(torch.get_rng_state(), on_cpu)

    @needs_devices(2)
    def test_given_generator_replaces_the_default(self, devices):
        device = devices[1]
        default = torch.get_device_module(device).default_generators[1].manual_seed(2)
        state = default.get_state()
        generators = default.clone_state(), torch.Generator(device).manual_seed(2)
        drawn = [torch.rand(4, device=device, generator=g) for g in generators]
        self.assertEqual(default.get_state(), state)
        self.assertEqual(drawn, [torch.rand(4, device=device)] * 2)

    @needs_devices(2)
    def test_devices_do_not_mix(self, devices):
        model = copy.deepcopy(torch.nn.Linear(2, 2).to(devices[1]))
        compiled = torch.compile(lambda x: model(x), backend="aot_eager")
        x = torch.ones(3, 2, device=devices[1])
        compiled(x).sum().backward()
        self.assertEqual(model.bias.grad.tolist(), [3, 3])
        self.assertEqual(model.bias.grad.device, devices[1])
        with self.assertRaisesRegex(RuntimeError, "same device"):
            x + x.to(devices[0])


if __name__ == "__main__":
    run_tests()
