# Owner(s): ["module: inductor"]
import threading
import unittest
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch
from torch._dynamo.test_case import run_tests, TestCase
from torch._inductor import cudagraph_trees
from torch.testing._internal.common_cuda import TEST_CUDA


generation = cudagraph_trees.CUDAGraphTreeManager.get_curr_generation


def in_new_thread(fn, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(fn, *args).result()


def in_autograd_thread(fn):
    """Past a depth of nested backward() calls, the engine hands over to a thread."""
    caller, results = threading.current_thread(), []

    @torch.enable_grad()
    def nest(_=None):
        if threading.current_thread() is caller:
            leaf = torch.zeros(1, requires_grad=True)
            leaf.register_hook(nest)
            leaf.sum().backward()
        else:
            results.append(fn())

    nest()
    return results.pop()


class CudaGraphThreadTests(TestCase):
    def tearDown(self):
        cudagraph_trees.reset_cudagraph_trees()
        super().tearDown()

    def check_begins_only_own_generation(self, step):
        first = generation()
        in_new_thread(step)
        self.assertTrue(generation() == first, "ended by another thread")
        step()
        self.assertNotEqual(generation(), first)

    def test_compiled_call_begins_only_own_generation(self):
        fn = torch.compile(lambda x: x.sin(), backend="eager")
        self.check_begins_only_own_generation(lambda: fn(torch.ones(2)))

    def test_mark_step_begins_only_own_generation(self):
        self.check_begins_only_own_generation(torch.compiler.cudagraph_mark_step_begin)

    def test_each_thread_has_its_own_recording_which_its_backward_shares(self):
        def record(model, inputs, *args, **kwargs):
            owner = threading.current_thread()
            return lambda inputs: owner, owner

        def forward_and_backward():
            return fn([]), in_autograd_thread(lambda: fn([]))

        with mock.patch.object(cudagraph_trees, "cudagraphify", record):
            fn = cudagraph_trees.cudagraphify_impl(None, [], ())
            first = in_new_thread(forward_and_backward)
            second = in_new_thread(forward_and_backward)
        self.assertTrue(first[0] is not second[0], "shared a recording")
        self.assertIs(first[1], first[0])
        self.assertIs(second[1], second[0])

    @unittest.skipUnless(TEST_CUDA, "requires CUDA")
    def test_result_outlives_its_thread(self):
        fn = torch.compile(lambda x: x.cos() * 2, mode="reduce-overhead")
        x = torch.randn(256, device="cuda")

        def replay(x):
            fn(x)
            fn(x)
            return fn(x)

        result = in_new_thread(replay, x)
        in_new_thread(replay, x + 1)
        self.assertEqual(result, x.cos() * 2)


if __name__ == "__main__":
    run_tests()
