# Owner(s): ["module: cuda graphs"]
"""Threads that overlap have CUDA graphs of their own, and so have their backward passes."""

import threading
from concurrent.futures import ThreadPoolExecutor

import stand_in_cuda
from cuda_test_utils import assert_close_on_gpus, needs_cuda, needs_stand_in
from graphed_programs import call_until_replay, graph_memory, graphed, loss_of, Training
from thread_test_utils import Gate, in_thread, ThreadTestCase, Worker

import torch
from torch._dynamo.test_case import run_tests


def wave(x):
    return x.sin() + 1


def filled(value):
    return torch.full((1024,), float(value), device="cuda")


class CudaGraphThreadTests(ThreadTestCase):
    @needs_cuda()
    def test_worker_can_compile_an_optimizer(self):
        weight = torch.nn.Parameter(filled(1))
        weight.grad = filled(1)
        sgd = torch.optim.SGD([weight], lr=0.5)
        in_thread(torch.compile(lambda: sgd.step(), backend="eager"))
        assert_close_on_gpus(weight.detach(), filled(0.5))

    @needs_cuda()
    def test_threads_train_together(self):
        compiled = graphed(loss_of)
        # A capture does not survive another thread's draw or synchronize.
        turn, recorded = threading.Lock(), threading.Barrier(3, timeout=240)

        def train(value):
            try:
                with turn:
                    training = Training(compiled, value).until_replay()
            finally:
                recorded.wait()
            for _ in range(10):
                training.until_replay()
            return training.weight.grad

        workers = [Worker(lambda v=v: train(v)) for v in (0.1, 0.2, 0.3)]
        gradients = {worker.result().data_ptr() for worker in workers}
        self.assertEqual(len(gradients), 3, "shared a recording")

    @needs_stand_in
    def test_backward_replays_its_callers_recording(self):
        compiled = graphed(loss_of)
        mine = Training(compiled).until_replay()
        self.assertEqual(stand_in_cuda.counts().live_graphs, 3)  # One keeps the pool.
        its = in_thread(lambda: Training(compiled).until_replay())
        mine.until_replay()
        self.assertEqual(stand_in_cuda.counts().captures, 6, "shared a recording")
        self.assertNotEqual(mine.weight.grad.data_ptr(), its.weight.grad.data_ptr())

    @needs_cuda()
    def test_other_threads_replays_leave_a_result_alone(self):
        def step(compiled, x):
            # Up to 2.10, the cudagraphs backend records only after this.
            torch.compiler.cudagraph_mark_step_begin()
            return compiled(x)

        for backend in ({"mode": "reduce-overhead"}, {"backend": "cudagraphs"}):
            compiled = torch.compile(wave, **backend)
            mine = call_until_replay(step, compiled, filled(1))
            its = in_thread(lambda f=compiled: call_until_replay(step, f, filled(2)))
            self.assertNotEqual(mine.data_ptr(), its.data_ptr(), "shared a recording")
            assert_close_on_gpus(mine, wave(filled(1)))

    @needs_cuda()
    def test_recordings_outlive_their_thread_as_long_as_its_results(self):
        compiled = graphed(wave)

        def work(value):
            return call_until_replay(compiled, filled(value))

        result = in_thread(lambda: work(1))
        of_one_thread = graph_memory()
        in_thread(lambda: work(2).shape)
        graph_memory()
        assert_close_on_gpus(result, wave(filled(1)))
        del result
        for _ in range(4):
            in_thread(lambda: work(2).shape)
        self.assertLessEqual(graph_memory(), 2 * of_one_thread, "graphs pile up")

    @needs_stand_in
    def test_first_call_waits_for_another_threads_capture(self):
        compiled, gate = graphed(wave), Gate()
        # In a worker, since the others could take the main thread's recording.
        other = ThreadPoolExecutor(1)
        self.addCleanup(other.shutdown)
        other.submit(call_until_replay, compiled, filled(0)).result()

        def hold_capture(kind):
            if torch.cuda.is_current_stream_capturing():
                gate.hold()

        def work():
            call_until_replay(compiled, filled(1))

        with stand_in_cuda.before_each_launch(hold_capture):
            self.during(work, gate, work, may_wait=True)
        self.assertEqual(stand_in_cuda.counts().errors, 0)


if __name__ == "__main__":
    run_tests()
