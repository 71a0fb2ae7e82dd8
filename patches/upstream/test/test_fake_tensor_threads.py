# Owner(s): ["module: meta tensors"]
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch._subclasses.fake_tensor import FakeTensorMode, in_kernel_invocation_manager
from torch.testing._internal.common_utils import run_tests, TestCase


TIMEOUT = 240


def active_fake_mode():
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)


class FakeTensorThreadTest(TestCase):
    def test_operator_while_another_thread_runs_a_kernel(self):
        mode = FakeTensorMode()
        x = mode.from_tensor(torch.ones(2))
        with ThreadPoolExecutor(1) as pool, in_kernel_invocation_manager(mode):
            self.assertEqual(x.device.type, "meta")
            device = pool.submit(lambda: x.device.type).result()
            self.assertTrue(device == "cpu", "the flag leaked")
            self.assertEqual(pool.submit(lambda: (x + x).shape).result(), (2,))

    def test_threads_leave_the_mode_in_the_order_that_they_entered(self):
        shared, outer = FakeTensorMode(), FakeTensorMode()
        entered, leave = threading.Event(), threading.Event()

        def use_shared():
            with shared:
                entered.set()
                leave.wait(TIMEOUT)
            return active_fake_mode()

        with ThreadPoolExecutor(1) as pool:
            other = pool.submit(use_shared)
            self.assertTrue(entered.wait(TIMEOUT))
            with outer, shared:
                leave.set()
                left_active = other.result()
        self.assertTrue(left_active is None, "got another thread's mode")


if __name__ == "__main__":
    run_tests()
