# Owner(s): ["module: cuda graphs"]
"""torch.compiler.reset(), whichever threads hold CUDA graphs."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import stand_in_cuda
from cuda_test_utils import assert_close_on_gpus, needs_cuda, needs_stand_in
from graphed_programs import (
    call_until_replay,
    graph_memory,
    graphed,
    loss_of,
    Training,
    UNTIL_REPLAY,
)
from thread_test_utils import Gate, in_thread, ThreadTestCase, WatchedLock

import torch
from torch._dynamo.test_case import run_tests
from torch._inductor import cudagraph_trees


def wave(x):
    """It needs no cuBLAS, whose workspace would stay in a graph's pool."""
    return x.sin() + 1


def use_graphs():
    """Records a forward and a backward, and returns a replay's result."""
    compiled = graphed(wave)
    leaf = torch.ones(1024, device="cuda", requires_grad=True)

    def step():
        leaf.grad = None
        result = compiled(leaf)
        result.sum().backward()
        return result.detach()

    result = call_until_replay(step)
    assert_close_on_gpus(leaf.grad, torch.ones(1024).cos())
    return result


def use_and_drop_graphs():
    use_graphs()


class CudaGraphResetTests(ThreadTestCase):
    def reset_and_check_memory(self, reset=torch.compiler.reset):
        self.assertGreater(graph_memory(), 0)
        reset()
        self.assertTrue(graph_memory() == 0, "the graphs' memory did not come back")

    def in_lasting_thread(self):
        pool = ThreadPoolExecutor(1)
        self.addCleanup(pool.shutdown)
        return lambda fn: pool.submit(fn).result()

    @needs_cuda()
    def test_worker_that_lives_on_can_train(self):
        in_worker, compiled = self.in_lasting_thread(), graphed(loss_of)
        mine, its = Training(compiled), Training(compiled, 0.2)
        mine.until_replay()
        in_worker(its.until_replay)
        torch.compiler.reset()
        in_worker(its.until_replay)
        mine.until_replay()

    @needs_cuda()
    def test_memory_of_a_worker_that_lives_on(self):
        in_worker = self.in_lasting_thread()
        use_and_drop_graphs()
        in_worker(use_and_drop_graphs)
        self.reset_and_check_memory()
        in_worker(use_and_drop_graphs)

    @needs_cuda()
    def test_memory_of_a_worker_that_has_ended(self):
        use_and_drop_graphs()
        in_thread(use_and_drop_graphs)
        self.reset_and_check_memory()
        in_thread(use_and_drop_graphs)
        use_and_drop_graphs()

    @needs_cuda()
    def test_reset_by_a_thread_that_has_no_graphs(self):
        use_and_drop_graphs()
        self.reset_and_check_memory(lambda: in_thread(torch.compiler.reset))
        use_and_drop_graphs()

    @needs_cuda()
    def test_results_that_workers_still_hold(self):
        in_worker = self.in_lasting_thread()
        use_and_drop_graphs()
        held = [in_worker(use_graphs), in_thread(use_graphs)]
        torch.compiler.reset()
        graph_memory()  # Which gives free memory back to CUDA.
        in_worker(use_and_drop_graphs)
        while held:
            assert_close_on_gpus(held.pop(), wave(torch.ones(1024)))
        self.reset_and_check_memory()

    @needs_cuda()
    def test_graphs_of_a_gradient_hook(self):
        def hook(grad):
            call_until_replay(graphed(wave), grad)

        def train():
            leaf = torch.ones(8, device="cuda", requires_grad=True)
            leaf.register_hook(hook)
            leaf.sum().backward()

        in_worker = self.in_lasting_thread()
        in_worker(train)
        self.reset_and_check_memory()
        in_worker(train)

    def check_reset_during(self, is_the_moment):
        """A worker is held before the first launch at which that is true."""
        gate = Gate()
        use_and_drop_graphs()

        def hook(kind):
            if is_the_moment(kind):
                gate.hold()

        def work():
            with stand_in_cuda.before_each_launch(hook):
                for _ in range(UNTIL_REPLAY):
                    step()
            call_until_replay(step)

        def step():
            graphed(wave)(torch.ones(1024, device="cuda")).tolist()

        lock = WatchedLock(threading.RLock())
        with mock.patch.object(
            cudagraph_trees, "graph_capture_lock", lock, create=True
        ):
            self.overlap(work, gate, torch.compiler.reset, lock)
        use_and_drop_graphs()  # From 2.13, the worker's have gone with it.
        self.reset_and_check_memory()
        self.assertEqual(stand_in_cuda.counts().live_graphs, 0)

    @needs_stand_in
    def test_reset_during_another_threads_replay(self):
        # A recording ends with a replay of its own.
        replays = itertools.count()
        self.check_reset_during(lambda kind: kind == "replays" and next(replays) == 1)

    @needs_stand_in
    def test_reset_during_another_threads_recording(self):
        self.check_reset_during(lambda kind: torch.cuda.is_current_stream_capturing())


if __name__ == "__main__":
    run_tests()
