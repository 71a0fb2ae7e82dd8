# Owner(s): ["module: cuda graphs"]
"""CUDA's generators, beside replays and compiles."""

import contextlib
import itertools
import sys
import threading
from unittest import mock

import stand_in_cuda
from cuda_test_utils import needs_cuda, needs_stand_in
from graphed_programs import call_until_replay, captured, graphed
from thread_test_utils import (
    CountingBackend,
    Gate,
    in_thread,
    ThreadTestCase,
    WatchedLock,
    Worker,
)

import torch
from torch._dynamo.test_case import run_tests


def ones():
    return torch.ones(256, device="cuda")


def dropout(x):
    return torch.dropout(x, 0.5, True)


def draw(device="cuda", **options):
    return torch.rand(8, device=device, **options).tolist()


def manual_replay():
    x = ones()
    return captured(lambda: dropout(x))


def compiled_replay(compiled):
    """The result is kept, or another thread could take the recording meanwhile."""
    x = ones()
    result = call_until_replay(compiled, x)
    return lambda kept=result: compiled(x)


@contextlib.contextmanager
def watched_launch_lock():
    lock = WatchedLock(threading.RLock())
    if module := sys.modules.get("torch.cuda._graph_draws"):
        with mock.patch.object(module, "launch_lock", lambda device: lock):
            yield lock
    else:
        yield lock


class CudaReplayRandomTests(ThreadTestCase):
    def overlap_replays(self, make_first, make_second, held_launch):
        """The first thread is held before that launch. Says whether there was one."""
        gate, launches = Gate(), itertools.count()
        first_ready, second_ready = Gate(), Gate()

        def hook(kind):
            if threading.current_thread() is first and next(launches) == held_launch:
                gate.hold()

        def work(make_replay, ready):
            replay = make_replay()
            ready.hold()
            replay()

        first = self.start(lambda: work(make_first, first_ready), first_ready)
        second = self.start(lambda: work(make_second, second_ready), second_ready)
        earlier = len(stand_in_cuda.draws())
        with watched_launch_lock() as lock, stand_in_cuda.before_each_launch(hook):
            first_ready.open()
            first.settle()
            second_ready.open()
            second.settle()
            gate.open()
            lock.waiting.open()
            first.result(), second.result()
        draws = stand_in_cuda.draws()[earlier:]
        self.assertTrue(all(draw.replayed for draw in draws), "not replayed")
        one, other = (draw[:3] for draw in draws)
        self.assertTrue(one != other, f"drew the same numbers at launch {held_launch}")
        return gate.reached

    def check_held_at_each_launch(self, make_first, make_second):
        """A replay launches a copy of the seed, one of the offset, and the graph."""
        launch = 0
        while self.overlap_replays(make_first, make_second, launch):
            launch += 1
        self.assertGreater(launch, 0)

    @needs_stand_in
    def test_compiled_replays(self):
        compiled = graphed(dropout)
        self.check_held_at_each_launch(*[lambda: compiled_replay(compiled)] * 2)

    @needs_stand_in
    def test_manual_replays(self):
        self.check_held_at_each_launch(manual_replay, manual_replay)

    @needs_stand_in
    def test_manual_replay_beside_a_compiled_one(self):
        compiled = graphed(dropout)
        self.check_held_at_each_launch(manual_replay, lambda: compiled_replay(compiled))

    @needs_stand_in
    def test_manual_replays_that_share_a_generator_of_the_program(self):
        generator = torch.Generator("cuda")

        def make_replay():
            x = ones()
            replay = captured(lambda: x.uniform_(generator=generator), generator)
            replay()
            return replay

        self.check_held_at_each_launch(make_replay, make_replay)

    @needs_stand_in
    def test_replay_that_draws_nothing_does_not_wait(self):
        x, gate = ones(), Gate()
        drawing, plain = manual_replay(), captured(lambda: x + 1)
        plain()
        with stand_in_cuda.before_each_launch(lambda kind: gate.hold()):
            held = self.start(drawing, gate)
            in_thread(plain)
            gate.open()
            held.result()
        self.assertEqual(stand_in_cuda.counts().replays, 3)

    @needs_cuda()
    def test_masks_of_threads_on_their_own_streams(self):
        """Nothing is forced. On a GPU this sees the order between streams."""
        options = {"triton.cudagraphs": True, "fallback_random": True}
        compiled = torch.compile(dropout, options=options)
        turn, recorded = threading.Lock(), threading.Barrier(3, timeout=240)

        def work():
            with torch.cuda.stream(torch.cuda.Stream()):
                try:
                    with turn:
                        replays = [compiled_replay(compiled), manual_replay()]
                finally:
                    recorded.wait()
                masks = [replay().clone() for replay in replays * 100]
                return [tuple(mask.tolist()) for mask in masks]

        workers = [Worker(work) for _ in range(3)]
        masks = {mask for worker in workers for mask in worker.result()}
        self.assertTrue(len(masks) == 600, "drew the same numbers")


class CudaBackendRandomTests(ThreadTestCase):
    @needs_cuda()
    def test_warm_function_stays_warm_inside_a_recording(self):
        backend = CountingBackend()
        inner = torch.compile(lambda x: x.sin(), backend=backend)

        @torch.library.custom_op("test_threads::inner", mutates_args=())
        def operator(x: torch.Tensor) -> torch.Tensor:
            return inner(x)

        operator.register_fake(torch.empty_like)
        outer, x = graphed(lambda x: operator(x * 2)), ones()
        with torch.inference_mode():
            outer(x)
            compiles = backend.compiles
            with torch.compiler.set_stance("fail_on_recompile"):
                call_until_replay(outer, x)
        self.assertEqual(backend.compiles, compiles)

    def check(self, backend_draws, device="cuda"):
        """The backend draws before and after a thread of the program does."""

        def backend(gm, example_inputs):
            backend_draws()
            drawn.append(in_thread(lambda: draw(device)))
            backend_draws()
            return gm.forward

        torch.manual_seed(0)
        expected, drawn = [draw(device), draw(device)], []
        torch.manual_seed(0)
        torch.compile(lambda x: x.sin(), backend=backend)(ones())
        drawn.append(draw(device))
        self.assertTrue(drawn == expected, "the program's stream moved")

    @needs_cuda()
    def test_plain_draws(self):
        self.check(lambda: (draw(), dropout(ones()), ones().bernoulli_(0.5)))

    @needs_cuda()
    def test_attention_with_dropout(self):
        qkv = torch.ones(3, 1, 2, 16, 16, device="cuda")
        attention = torch.nn.functional.scaled_dot_product_attention
        self.check(lambda: attention(*qkv, dropout_p=0.5))

    @needs_cuda()
    def test_default_generator_by_name(self):
        torch.cuda.init()
        named = {"generator": torch.cuda.default_generators[0]}
        self.check(lambda: (draw(**named), ones().normal_(**named)))

    @needs_cuda()
    def test_default_generator_of_the_cpu_by_name(self):
        self.check(lambda: draw("cpu", generator=torch.default_generator), "cpu")

    @needs_cuda()
    def test_replay_of_an_earlier_capture(self):
        self.check(manual_replay())

    @needs_cuda()
    def test_capture_and_replay(self):
        self.check(lambda: manual_replay()())

    @needs_cuda()
    def test_replay_of_a_compiled_graph(self):
        traced = torch.fx.symbolic_trace(lambda x: (dropout(x),))
        graph = torch._inductor.compile(traced, [ones()], {"triton.cudagraphs": True})

        def step():
            torch.compiler.cudagraph_mark_step_begin()
            graph(ones())

        call_until_replay(step)
        self.check(step)


if __name__ == "__main__":
    run_tests()
