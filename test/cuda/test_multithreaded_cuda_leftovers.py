# Owner(s): ["module: cuda graphs"]
"""What a request's thread leaves behind does no harm to later requests."""

import ctypes
import unittest
from unittest import mock

import stand_in_cuda
from cuda_test_utils import needs_stand_in
from graphed_programs import captured, graph_memory, ServingTestCase, UNTIL_REPLAY
from thread_test_utils import in_thread

import torch
from torch._dynamo.test_case import run_tests


class CudaGraphLeftoverTests(ServingTestCase):
    def copies_with_gradients(self, count):
        """Each refers to its request's saved activations, as a kept loss would."""
        self.serve()
        layers = torch.nn.Sequential(self.layer, torch.nn.ReLU())
        model = torch.compile(layers, mode="reduce-overhead")

        def request():
            torch.compiler.cudagraph_mark_step_begin()
            return model(self.x).clone()

        self.warm_up(request)
        return [in_thread(request) for _ in range(count)]

    @needs_stand_in
    def test_kept_copies_with_gradients_do_not_pile_graphs_up(self):
        kept = self.copies_with_gradients(40)
        self.assertLess(stand_in_cuda.counts().live_graphs, len(kept) / 2)

    @needs_stand_in
    def test_backward_outlives_the_recording_of_its_forward(self):
        kept = self.copies_with_gradients(16)
        nodes = [copy.grad_fn.next_functions[0][0] for copy in kept]
        for number, node in enumerate(nodes):
            node.saved_tensors[-1].data.fill_(number % 2)
        graph_memory()
        for _ in range(UNTIL_REPLAY):
            in_thread(torch.no_grad()(lambda: self.model(self.x).fill_(1).shape))
        saved = [node.saved_tensors[-1] for node in nodes]
        self.assertEqual(len({x.data_ptr() for x in saved}), len(kept))
        self.assertEqual([bool(x.cpu().any()) for x in saved], [False, True] * 8)
        del saved
        for copy in kept:
            self.layer.zero_grad()
            copy.sum().backward()
            self.assertEqual(self.layer.weight.grad.shape, (64, 64))

    @needs_stand_in
    def test_native_thread_that_enters_python_for_each_request(self):
        self.serve()
        model = torch.compile(self.layer, mode="reduce-overhead", dynamic=True)
        served, libc = [], ctypes.CDLL(None)

        @torch.no_grad()
        def request(rows):
            served.append(len(model(torch.ones(rows, 64, device="cuda"))))

        self.warm_up(lambda: request(4))
        callback = ctypes.CFUNCTYPE(None, ctypes.c_long)(request)
        for rows in (sizes := [4, 4, 4, 4, 5, 4]):
            thread = ctypes.c_ulong()
            libc.pthread_create(ctypes.byref(thread), None, callback, rows)
            libc.pthread_join(thread, None)
        self.assertEqual(served[UNTIL_REPLAY:], sizes)

    def serve_on_external_streams(self, request):
        runtime = ctypes.CDLL(None)

        def on_a_new_stream():
            runtime.cudaStreamCreate(ctypes.byref(handle := ctypes.c_void_p()))
            with torch.cuda.stream(torch.cuda.ExternalStream(handle.value)):
                request().cpu()
            runtime.cudaStreamDestroy(handle)

        before = stand_in_cuda.counts()
        for _ in range(2 * UNTIL_REPLAY):
            in_thread(on_a_new_stream)
        request()
        self.assertEqual(stand_in_cuda.counts().errors, before.errors)
        self.assertGreater(stand_in_cuda.counts().replays, before.replays)

    @needs_stand_in
    def test_request_may_destroy_its_stream(self):
        self.warm_up(request := self.serve())
        with mock.patch("torch.cuda.synchronize", wraps=torch.cuda.synchronize) as wait:
            self.serve_on_external_streams(request)
        wait.assert_any_call(0)

    @unittest.skipIf(
        torch.__version__ >= "2.14" and torch.__version__ < "2.16",
        "stock too uses the stream again, when it frees the graph",
    )
    @needs_stand_in
    def test_replay_that_draws_may_destroy_its_stream(self):
        self.serve_on_external_streams(captured(lambda: torch.rand(4, device="cuda")))


if __name__ == "__main__":
    run_tests()
