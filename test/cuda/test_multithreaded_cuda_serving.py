# Owner(s): ["module: cuda graphs"]
"""Recordings grow with the overlap of requests, and not with the number of threads."""

import copy
import functools
import gc
import threading
import unittest
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import stand_in_cuda
from cuda_test_utils import needs_cuda, needs_stand_in
from graphed_programs import graph_memory, ServingTestCase, UNTIL_REPLAY
from thread_test_utils import in_thread

import torch
from torch._dynamo.test_case import run_tests


SHARED = "shared a recording"
shares_main_recordings = unittest.skipIf(
    torch.__version__ >= "2.13", "a living thread keeps its recordings, as on stock"
)
frees_with_the_thread = unittest.skipIf(
    torch.__version__ < "2.13", "recordings outlive their threads, as on stock"
)


def captures():
    return stand_in_cuda.counts().captures


class CudaGraphPoolTests(ServingTestCase):
    def check_only_replays(self, request, threads):
        before = stand_in_cuda.counts()
        for elsewhere in threads:
            elsewhere(lambda: request().shape)
        after = stand_in_cuda.counts()
        made = after.captures - before.captures, after.replays - before.replays
        self.assertTrue(made == (0, len(threads)), f"not replayed: {made}")

    @shares_main_recordings
    @needs_stand_in
    def test_warm_up_on_the_main_thread_serves_any_worker(self):
        self.warm_up(request := self.serve())
        self.check_only_replays(request, self.workers(4) * 2 + [in_thread] * 4)

    @shares_main_recordings
    @needs_stand_in
    def test_warm_up_without_trees_serves_any_worker(self):
        self.warm_up(request := self.serve(**{"triton.cudagraph_trees": False}))
        self.check_only_replays(request, self.workers(2) + [in_thread] * 2)
        mine = request()
        self.assertNotEqual(in_thread(request).data_ptr(), mine.data_ptr(), SHARED)

    @shares_main_recordings
    @needs_stand_in
    def test_warm_up_without_trees_and_with_gradients_serves_any_worker(self):
        self.serve()
        model = torch.compile(
            lambda x: self.layer(self.layer(x)),
            options={"triton.cudagraphs": True, "triton.cudagraph_trees": False},
        )
        self.warm_up(request := lambda: model(self.x))
        self.check_only_replays(request, [in_thread] * 3)

    @needs_stand_in
    def test_warm_up_with_the_cudagraphs_backend_serves_any_worker(self):
        self.serve()
        model = torch.compile(self.layer, backend="cudagraphs")
        self.warm_up(request := torch.no_grad()(lambda: model(self.x)))
        self.check_only_replays(request, self.workers(3) * 2)

    @needs_stand_in
    def test_thread_for_each_request_comes_to_replay(self):
        request = self.serve()
        self.warm_up(lambda: in_thread(lambda: request().shape))
        self.check_only_replays(request, [in_thread] * 4)

    @needs_stand_in
    def test_workers_that_warm_up_in_turn_can_overlap_with_no_capture(self):
        request, workers = self.serve(), self.workers(2)
        for worker in workers:
            worker(lambda: self.warm_up(request))
        before, results = captures(), [worker(request) for worker in workers]
        self.assertEqual(captures(), before)
        self.assertNotEqual(*(x.data_ptr() for x in results), SHARED)

    @shares_main_recordings
    @needs_stand_in
    def test_cudnn_benchmark_leaves_recorded_functions_replayed(self):
        torch._C._set_cudnn_benchmark(True)  # The test has a process of its own.
        self.warm_up(request := self.serve())
        with torch.no_grad():
            torch.compile(lambda x: x @ x.T, mode="reduce-overhead")(self.x)
        self.check_only_replays(request, [in_thread] * 3)

    def check_burst(self, workers):
        self.warm_up(request := self.serve())
        quiet = graph_memory()
        held = [w(lambda: self.warm_up(request) or request()) for w in workers]
        self.assertEqual(len({x.data_ptr() for x in held}), len(held), msg=SHARED)
        self.assertGreater(graph_memory(), quiet)
        return request, quiet

    @needs_cuda()
    def test_memory_of_ended_workers_comes_back(self):
        request, quiet = self.check_burst([in_thread] * 3)
        self.warm_up(lambda: self.warm_up(request))
        self.assertTrue(graph_memory() <= quiet, "the memory did not come back")

    @frees_with_the_thread
    @needs_stand_in
    def test_jobs_that_run_once_leave_no_graph(self):
        request, workers = self.serve(), [ThreadPoolExecutor(1) for _ in range(2)]
        for worker in workers:
            worker.submit(self.warm_up, request).result()
        self.assertGreater(stand_in_cuda.counts().live_graphs, 0)
        for worker in workers:
            worker.shutdown()
        gc.collect()
        self.assertEqual(stand_in_cuda.counts().live_graphs, 0)

    @frees_with_the_thread
    @needs_stand_in
    def test_job_that_never_runs_its_backward_leaves_no_graph(self):
        self.serve()
        in_thread(lambda: self.warm_up(lambda: self.model(self.x)))
        self.assertEqual(stand_in_cuda.counts().live_graphs, 0)

    @frees_with_the_thread
    @needs_stand_in
    def test_job_that_ends_during_a_capture_is_freed_after_it(self):
        worker, by_hand = ThreadPoolExecutor(1), torch.cuda.CUDAGraph()
        worker.submit(self.warm_up, self.serve()).result()
        before = stand_in_cuda.counts().live_graphs
        with torch.cuda.graph(by_hand):
            self.x.add_(1)
            worker.shutdown()
            self.assertEqual(stand_in_cuda.counts().live_graphs, before)
        self.assertEqual(stand_in_cuda.counts().live_graphs, 1)

    @needs_cuda()
    def test_results_that_a_side_stream_reads_can_be_freed(self):
        request, side = self.serve(), torch.cuda.Stream()

        def read_on_the_side():
            (result := request()).record_stream(side)
            return result

        for keep in False, True:
            (worker,) = self.workers(1)
            worker(lambda: self.warm_up(read_on_the_side))
            kept = worker(read_on_the_side) if keep else None
            torch._inductor.cudagraph_trees.reset_cudagraph_trees()
            self.assertEqual(graph_memory() > 0, kept is not None)

    def most_graphs_left_by(self, requests):
        left = []
        for request in requests:
            in_thread(torch.no_grad()(lambda: self.warm_up(request)))  # noqa: B023
            left.append(stand_in_cuda.counts().live_graphs)
        return max(left)

    @frees_with_the_thread
    @needs_stand_in
    def test_threads_with_ever_new_shapes_do_not_pile_graphs_up(self):
        self.serve()
        model = torch.compile(self.layer, mode="reduce-overhead", dynamic=True)
        inputs = [torch.ones(rows, 64, device="cuda") for rows in range(2, 42)]
        requests = [functools.partial(model, x) for x in inputs * 3]
        self.assertLess(self.most_graphs_left_by(requests), len(inputs) / 2)

    @frees_with_the_thread
    @needs_stand_in
    def test_threads_with_a_model_each_do_not_pile_graphs_up(self):
        self.serve()
        layers = [copy.deepcopy(self.layer) for _ in range(40)]
        models = [torch.compile(layer, mode="reduce-overhead") for layer in layers]
        requests = [functools.partial(model, self.x) for model in models]
        self.assertLess(self.most_graphs_left_by(requests), len(models) / 2)

    @shares_main_recordings
    @needs_cuda()
    def test_memory_of_a_burst_on_lasting_workers_comes_back(self):
        request, quiet = self.check_burst(workers := self.workers(3))
        for worker in workers * 3:
            worker(lambda: request().shape)
        self.assertTrue(graph_memory() <= quiet, "the memory did not come back")

    @needs_stand_in
    def test_bursts_that_keep_coming_stop_recording(self):
        request = self.serve()

        def waves(count):
            for _ in range(count):
                held = [in_thread(request) for _ in range(3)]
                del held
                for _ in range(5):
                    in_thread(lambda: request().shape)

        waves(8)
        before = captures()
        waves(4)
        self.assertTrue(0 < captures() == before, "not replayed")

    @needs_stand_in
    def test_keeping_the_last_threads_result_stops_recording(self):
        request, kept = self.serve(), []

        def serve(count):
            for _ in range(count):
                kept[:] = [in_thread(lambda: self.warm_up(request) or request())]

        serve(6)
        before = captures()
        serve(4)
        self.assertEqual(captures(), before)

    @needs_cuda()
    def test_result_that_only_autograd_holds_is_left_alone(self):
        self.warm_up(request := self.serve())
        features, weight = request(), torch.ones(64, device="cuda", requires_grad=True)
        address, loss = features.data_ptr(), (features * weight).sum()
        del features
        written = [in_thread(lambda: request().data_ptr()) for _ in range(UNTIL_REPLAY)]
        self.assertNotIn(address, written, SHARED)
        loss.backward()

    @needs_cuda()
    def test_recording_that_changes_hands_waits_for_the_earlier_stream(self):
        request, streams = self.serve(), [torch.cuda.Stream(), torch.cuda.Stream()]

        def on(stream):
            with torch.cuda.stream(stream):
                return request().data_ptr()

        for _ in range(UNTIL_REPLAY):
            read = in_thread(lambda: on(streams[0]))
        wait = torch.cuda.Stream.wait_stream
        with mock.patch.object(
            torch.cuda.Stream, "wait_stream", autospec=True, side_effect=wait
        ) as waits:
            self.assertEqual(in_thread(lambda: on(streams[1])), read)
        waits.assert_called_once_with(streams[1], streams[0])


class CudaGraphStepTests(ServingTestCase):
    @needs_cuda()
    def test_step_marked_by_another_thread_keeps_two_results_apart(self):
        request, (worker,) = self.serve(), self.workers(1)

        def step():
            first, second = request(), request()
            self.assertNotEqual(first.data_ptr(), second.data_ptr())

        for elsewhere in [lambda fn: fn()] * UNTIL_REPLAY + [worker] * UNTIL_REPLAY:
            torch.compiler.cudagraph_mark_step_begin()
            elsewhere(step)

    @needs_cuda()
    def test_pending_backward_survives_other_threads_marks_and_calls(self):
        self.warm_up(request := self.serve())
        (server,) = self.workers(1)
        for _ in range(UNTIL_REPLAY + 1):
            self.layer.zero_grad()
            first = self.model(self.x)
            server(torch.compiler.cudagraph_mark_step_begin)
            theirs = server(lambda: request().data_ptr())
            second = self.model(self.x)
            addresses = {first.data_ptr(), second.data_ptr(), theirs}
            self.assertEqual(len(addresses), 3, msg=SHARED)
            (first.sum() + second.sum()).backward()
            del first, second

    @needs_stand_in
    def test_forward_in_a_worker_and_backward_here_stop_recording(self):
        self.serve()
        (worker,) = self.workers(1)

        def train(elsewhere):
            for _ in range(UNTIL_REPLAY + 1):
                self.layer.zero_grad()
                elsewhere(lambda: self.model(self.x)).sum().backward()

        train(lambda fn: fn())
        train(worker)
        before = captures()
        train(worker)
        self.assertEqual(captures(), before)

    @needs_stand_in
    def test_forwards_in_ended_threads_stop_recording(self):
        self.serve()

        def train():
            for _ in range(UNTIL_REPLAY + 1):
                self.layer.zero_grad()
                results = [in_thread(lambda: self.model(self.x)) for _ in range(4)]
                sum(map(torch.sum, results)).backward()
                del results

        train()
        before = captures()
        train()
        self.assertEqual(captures(), before)

    @needs_stand_in
    def test_kept_evaluation_leaves_the_trainer_its_recordings(self):
        self.warm_up(request := self.serve())

        def train():
            self.model(self.x).sum().backward()
            self.layer.zero_grad()

        self.warm_up(train)
        kept, before = self.workers(1)[0](request), captures()
        self.warm_up(train)
        self.assertEqual((captures(), len(kept)), (before, 8))

    @needs_stand_in
    def test_reset_forgets_a_workers_mark(self):
        (worker,) = self.workers(1)
        self.warm_up(self.serve())
        worker(torch.compiler.cudagraph_mark_step_begin)
        torch.compiler.reset()
        request, kept = self.serve(), []

        def loop():
            for _ in range(UNTIL_REPLAY):
                kept[:] = [request()]
            return stand_in_cuda.counts()

        before, after = worker(loop), worker(loop)
        self.assertEqual(after.replays - before.replays, UNTIL_REPLAY)
        self.assertEqual(after.captures, before.captures)

    @needs_cuda()
    def test_all_recordings_use_one_stream(self):
        streams, lock = set(), threading.Lock()
        begin = torch.cuda.CUDAGraph.capture_begin

        def note_stream(graph, *args, **kwargs):
            with lock:
                streams.add(torch.cuda.current_stream())
            begin(graph, *args, **kwargs)

        request = self.serve()
        with mock.patch.object(torch.cuda.CUDAGraph, "capture_begin", note_stream):
            for worker in self.workers(3):
                worker(lambda: self.warm_up(request))
        self.assertEqual(len(streams), 1)


if __name__ == "__main__":
    run_tests()
