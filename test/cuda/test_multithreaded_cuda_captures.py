# Owner(s): ["module: cuda graphs"]
"""Captures by hand, beside what synchronizes the device in other threads."""

import unittest

import stand_in_cuda
from cuda_test_utils import needs_cuda, needs_stand_in
from graphed_programs import captured, graphed
from thread_test_utils import Gate, in_thread, ThreadTestCase, Worker

import torch
from torch._dynamo.test_case import run_tests


def ones(device="cuda"):
    return torch.ones(4096, device=device)


def untuned(fn, x):
    traced = torch.fx.symbolic_trace(lambda x: (fn(x),))
    return torch._inductor.compile(traced, [x], {"fx_graph_cache": False})


class CudaCaptureTests(ThreadTestCase):
    def during_capture(self, other, **options):
        x, gate = ones(), Gate()
        capture = lambda: captured(lambda: (x.neg(), gate.hold()))  # noqa: E731
        self.during(capture, gate, other, **options)
        self.assertEqual(stand_in_cuda.counts().errors, 0)

    @needs_stand_in
    def test_second_capture_waits(self):
        x = ones()
        self.during_capture(lambda: captured(x.neg), may_wait=True)

    @needs_stand_in
    def test_kernel_tuning_waits(self):
        kernel = untuned(torch.sin, x := ones())
        self.during_capture(lambda: kernel(x), may_wait=True)

    @needs_stand_in
    def test_warm_up_waits(self):
        compiled, x = graphed(lambda x: x @ x), torch.ones(8, 8, device="cuda")
        compiled(x)
        self.during_capture(lambda: compiled(x), may_wait=True)

    @needs_stand_in
    def test_benchmark_inside_a_compile_waits(self):
        from torch._inductor.runtime.benchmarking import benchmarker

        x = ones()

        def backend(gm, example_inputs):
            benchmarker.benchmark_gpu(x.neg)
            return gm.forward

        compiled = torch.compile(lambda x: x + 1, backend=backend)
        self.during_capture(lambda: compiled(torch.ones(2)), may_wait=True)

    @needs_stand_in
    def test_capture_on_another_device_does_not_wait(self):
        def capture():
            torch.cuda.set_device(1)
            graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
            mode = {"capture_error_mode": "thread_local"}
            with torch.cuda.graph(graph, stream=stream, **mode):
                x.neg()

        if torch.__version__ < "2.8":
            self.skipTest("empty_cache() refuses to run during any capture")
        x = ones(1)
        self.during_capture(capture)

    @needs_stand_in
    def test_capture_that_traces_and_compile_that_tunes_both_end(self):
        kernel = untuned(torch.sin, far := ones(1))
        in_backend, in_capture = Gate(), Gate()

        def backend(gm, example_inputs):
            in_backend.hold()
            kernel(far)  # This asks for the lock of the current device too.
            return gm.forward

        def trace_in_capture():
            in_capture.hold()
            torch.fx.symbolic_trace(lambda x: x + 1)  # This takes the compile lock.

        outer = torch.compile(lambda x: x - 1, backend=backend)
        compiling = self.start(lambda: outer(torch.ones(2)), in_backend)
        capturing = self.start(lambda: captured(trace_in_capture), in_capture)
        in_capture.open()
        capturing.settle()
        in_backend.open()
        compiling.result()
        capturing.result()

    @needs_cuda(2)
    def test_default_stream_is_on_the_current_device(self):
        def copy_through_a_graph(device):
            torch.cuda.set_device(device)
            source, target = ones(), ones()
            replay = captured(lambda: target.copy_(source))
            source.fill_(7)
            return replay()[0].item()

        got = [in_thread(lambda i=i: copy_through_a_graph(i)) for i in range(2)]
        self.assertTrue(got == [7, 7], "the replay did nothing")

    @needs_cuda(2)
    def test_worker_that_sets_no_device_captures_on_the_only_one_in_use(self):
        torch.cuda.set_device(1)
        source, target = ones(), ones()
        captured(source.neg)
        replay = in_thread(lambda: captured(lambda: target.copy_(source)))
        source.fill_(7)
        self.assertEqual(replay()[0].item(), 7)

    @unittest.skipIf(torch.__version__ < "2.10", "no graph replays during a capture")
    @needs_stand_in
    def test_replay_stays_out_of_a_capture_on_the_stream_that_drew_last(self):
        x, stream = ones(), torch.cuda.Stream()
        sample, other = captured(lambda: torch.rand_like(x)), captured(x.neg)
        with torch.cuda.stream(stream):
            sample()

        def replay_elsewhere():
            with torch.cuda.stream(theirs):
                other()

        theirs, mode = torch.cuda.Stream(), {"capture_error_mode": "thread_local"}
        with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream, **mode):
            x.neg()
            Worker(replay_elsewhere).result()
        self.assertEqual(stand_in_cuda.counts().errors, 0)


if __name__ == "__main__":
    run_tests()
