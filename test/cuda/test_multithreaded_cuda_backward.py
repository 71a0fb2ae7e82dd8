# Owner(s): ["module: cuda graphs"]
"""Backward passes, which CUDA's devices run on threads of their own."""

import threading

from cuda_test_utils import assert_close_on_gpus, needs_cuda
from graphed_programs import graphed, has_replayed, loss_of, Training, UNTIL_REPLAY
from thread_test_utils import Gate, in_thread, ThreadTestCase, Worker

import torch
from torch._dynamo.test_case import run_tests


def watched_leaf(threads):
    leaf = torch.ones(4, device="cuda", requires_grad=True)
    leaf.register_hook(lambda grad: threads.append(threading.get_ident()))
    return leaf


class CudaBackwardThreadTests(ThreadTestCase):
    @needs_cuda()
    def test_one_thread_trains_with_cuda_graphs(self):
        Training(graphed(loss_of)).until_replay()

    @needs_cuda()
    def test_first_backward_runs_on_autograds_thread(self):
        threads = []
        for backward in (
            lambda loss, leaf: loss.backward(),
            lambda loss, leaf: loss.backward(retain_graph=True, inputs=[leaf]),
            torch.autograd.grad,
        ):
            torch._dynamo.reset()
            leaf = watched_leaf(threads)
            compiled = torch.compile(lambda x: x.sin().sum(), backend="aot_eager")
            backward(compiled(leaf), leaf)
        watched_leaf(threads).sum().backward()
        self.assertTrue(threads == threads[-1:] * 4, "ran on another thread")
        self.assertNotEqual(threads[-1], threading.get_ident())

    @needs_cuda()
    def test_backward_that_waited_for_a_compile_can_be_recorded(self):
        training, gate = Training(graphed(loss_of)), Gate()
        before_backward = Gate()
        forward = training.compiled
        training.compiled = lambda *args: (forward(*args), before_backward.hold())[0]
        trainer = self.start(training.until_replay, before_backward)
        other = torch.compile(lambda x: x.cos(), backend=gate.backend)
        compiling = self.start(lambda: other(torch.ones(4)), gate)
        before_backward.open()
        trainer.settle()
        Worker(lambda: watched_leaf([]).sum().backward()).result()
        gate.open()
        compiling.result()
        trainer.result()

    @needs_cuda()
    def test_backends_backward_from_a_loss_on_the_cpu(self):
        threads = []

        def backend(gm, example_inputs):
            watched_leaf(threads).cpu().sum().backward()
            return gm

        torch.compile(lambda x: x.sin(), backend=backend)(torch.ones(4))
        self.assertEqual(threads, [threading.get_ident()], "it could wait for the lock")


class CudaGraphHookTests(ThreadTestCase):
    """The hook keeps its latest result, so only a new generation lets it record."""

    def check(self, attach):
        scaled, latest = graphed(lambda x: x.cos() * 3), {}

        def hook(value):
            latest.update(result=scaled(value.detach()), replayed=has_replayed())

        leaf = torch.full((8,), 2.0, device="cuda", requires_grad=True)
        source = attach(leaf, hook)
        for _ in range(UNTIL_REPLAY):
            source().mul(2).sum().backward()
        self.assertTrue(latest["replayed"], "the hook's function was not replayed")
        assert_close_on_gpus(latest["result"], torch.full((8,), 2.0).cos() * 3)

    def check_gradient_hook(self):
        self.check(lambda leaf, hook: leaf.register_hook(hook) and (lambda: leaf))

    @needs_cuda()
    def test_gradient_hook(self):
        self.check_gradient_hook()

    @needs_cuda()
    def test_gradient_hook_of_a_worker(self):
        in_thread(self.check_gradient_hook)

    @needs_cuda()
    def test_backward_of_a_custom_function(self):
        def attach(leaf, hook):
            class Hooked(torch.autograd.Function):
                @staticmethod
                def forward(ctx, x):
                    return x.clone()

                @staticmethod
                def backward(ctx, grad):
                    hook(grad)
                    return grad

            return lambda: Hooked.apply(leaf)

        self.check(attach)

    @needs_cuda()
    def test_hook_leaves_other_threads_results_alone(self):
        scaled, x = graphed(lambda x: x.cos() * 3), torch.ones(8, device="cuda")
        results, between_steps = [], Gate()

        def train(value, pause=lambda: None):
            leaf = torch.ones(8, device="cuda", requires_grad=True)
            leaf.register_hook(lambda grad: results.append(scaled(grad)))
            for _ in range(UNTIL_REPLAY):
                results.clear()
                leaf.backward(x * value)
            mine = results[0]
            pause()
            assert_close_on_gpus(mine, (x * value).cos() * 3)
            return mine.data_ptr()

        first, second = self.during(
            lambda: train(1, between_steps.hold), between_steps, lambda: train(2)
        )
        self.assertNotEqual(first, second, "shared a recording")


if __name__ == "__main__":
    run_tests()
