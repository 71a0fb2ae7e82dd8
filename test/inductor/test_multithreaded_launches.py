# Owner(s): ["module: inductor"]
"""The state of CUDA graphs that needs no CUDA. The rest is in test/cuda."""

from unittest import mock

from device_test_utils import needs_devices
from thread_test_utils import Gate, in_thread, ThreadTestCase

import torch
from torch._dynamo.test_case import run_tests
from torch._inductor import cudagraph_trees, output_code
from torch._inductor.cudagraph_trees import CUDAGraphTreeManager


class CudaGraphTests(ThreadTestCase):
    def mock_manager(self):
        manager = cudagraph_trees.get_container(0).tree_manager = mock.Mock()
        return manager

    def in_backward(self, fn, device):
        """Call fn on the device's autograd thread."""
        leaf, results = torch.ones((), device=device, requires_grad=True), []
        leaf.register_hook(lambda grad: results.append(fn()))
        (leaf * 2).backward()
        return results[0]

    def test_each_thread_has_its_own_state(self):
        def container():
            self.assertIsNone(cudagraph_trees.get_manager(0, False))
            return cudagraph_trees.get_container(0)

        gate = Gate()
        first, second = self.during(lambda: (container(), gate.hold()), gate, container)
        self.assertIsNot(first[0], second)

    @needs_devices(1)
    def test_backward_has_its_callers_state(self, devices):
        def container():
            return cudagraph_trees.get_container(0)

        def train():
            mine = container()
            self.assertIs(self.in_backward(container, devices[0]), mine, "not mine")

        # A caller with no state leaves the autograd thread to make its own.
        in_thread(lambda: self.in_backward(container, devices[0]))
        in_thread(train)

    def generations_around(self, fn):
        """The generation that this thread sees before and after fn."""
        before = CUDAGraphTreeManager.get_curr_generation()
        fn()
        return before, CUDAGraphTreeManager.get_curr_generation()

    def test_only_own_calls_begin_a_generation(self):
        def fn(x):
            return x + 1

        x = torch.ones(2)
        for compiled in torch.compile(fn, backend="eager"), torch._dynamo.run(fn):

            def call(compiled=compiled):
                compiled(x)

            call()  # reset() starts the count again, so compare two calls.
            self.assertNotEqual(*self.generations_around(call))
            before, after = self.generations_around(lambda: in_thread(call))
            self.assertEqual(before, after, "ended by another thread")

    def test_others_marks_end_no_running_generation(self):
        self.addCleanup(cudagraph_trees.reset_cudagraph_trees)
        mark = torch.compiler.cudagraph_mark_step_begin
        before, after = self.generations_around(lambda: in_thread(mark))
        self.assertEqual(before, after, "ended by another thread")
        self.assertFalse(CUDAGraphTreeManager.user_invoked_mark_step())
        self.assertNotEqual(*self.generations_around(mark))
        compiled = torch.compile(lambda x: x + 1, backend="eager")
        self.assertEqual(*self.generations_around(lambda: compiled(torch.ones(2))))

    @needs_devices(1)
    def test_backward_is_in_its_callers_generation(self, devices):
        generation = CUDAGraphTreeManager.get_curr_generation
        compiled = torch.compile(lambda x: x + 1, backend="eager")
        compiled(torch.ones(2))
        mine = generation()
        in_thread(lambda: compiled(torch.ones(2)))
        seen = self.in_backward(generation, devices[0])
        self.assertEqual(seen, mine, "ended by another thread")

    def test_plain_backward_tells_its_callers_manager(self):
        if not hasattr(output_code, "maybe_handle_backward_generation"):
            self.skipTest("this release does it inside post_compile")
        graph = mock.Mock(fx_kwargs={"is_backward": True})
        self.addCleanup(setattr, cudagraph_trees.get_container(0), "tree_manager", None)
        compilers = self.mock_manager()
        output_code.maybe_handle_backward_generation(graph, mock.Mock(value=0))

        def backward():
            manager = self.mock_manager()
            graph.current_callable([])
            return manager

        in_thread(backward).set_to_running_backward.assert_called_once()
        compilers.set_to_running_backward.assert_not_called()


if __name__ == "__main__":
    run_tests()
