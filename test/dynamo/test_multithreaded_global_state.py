# Owner(s): ["module: dynamo"]

import _thread
import contextlib
import gc
import random
import sys
import threading
import unittest
from unittest import mock

from thread_test_utils import (
    CountingBackend,
    Gate,
    in_thread,
    on_autograd_thread,
    ThreadTestCase,
)

import torch
from torch._dynamo.testing import rand_strided


def draw(device="cpu"):
    return torch.rand(8, device=device).tolist()


def compile_with(hook, fn=lambda x: x.sin()):
    """Compile and call a function, with a backend that calls the hook."""

    def backend(gm, example_inputs):
        hook()
        return gm.forward

    torch._dynamo.reset()
    return torch.compile(fn, backend=backend)(torch.ones(4))


@contextlib.contextmanager
def idle_thread():
    done = threading.Event()
    thread = threading.Thread(target=done.wait)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


class RandomGeneratorTests(ThreadTestCase):
    def check_not_rewound(self, during, draw):
        first = during(draw)
        self.assertFalse(first == draw(), "drew the same numbers again")

    def test_compile_does_not_rewind(self):
        self.check_not_rewound(self.during_compile, draw)

    @unittest.skipUnless(torch.cuda.is_available(), "needs a GPU")
    def test_compile_does_not_rewind_cuda(self):
        self.check_not_rewound(self.during_compile, lambda: draw("cuda"))

    def test_aot_autograd_does_not_rewind(self):
        from functorch.compile import aot_function, nop

        gate = Gate()
        fn = aot_function(lambda x: gate.hold() or x.sin(), nop)
        self.check_not_rewound(
            lambda draw: self.during(lambda: fn(torch.ones(4)), gate, draw)[1], draw
        )

    def test_thread_that_lives_only_during_the_compile(self):
        def during(draw):
            drawn = []
            compile_with(lambda: drawn.append(in_thread(draw)))
            return drawn[0]

        self.check_not_rewound(during, draw)

    def check_stream_is_kept(self, compile_something):
        def seed():
            torch.manual_seed(0)
            random.seed(0)

        seed()
        expected = draw(), random.random()
        seed()
        compile_something()
        self.assertEqual((draw(), random.random()), expected)

    def test_single_thread_keeps_its_stream(self):
        self.check_stream_is_kept(
            lambda: compile_with(lambda: (draw(), random.random()))
        )

    def test_single_thread_keeps_its_stream_beside_inductors_pool(self):
        from torch._inductor.async_compile import AsyncCompile

        with torch._inductor.config.patch(compile_threads=2):
            AsyncCompile.submit(lambda: None).result()
        self.check_stream_is_kept(lambda: compile_with(draw))

    def test_thread_that_the_threading_module_did_not_start(self):
        def during(draw):
            drawn, ask, answered = [], threading.Event(), threading.Event()
            started = threading.Event()

            def run():
                started.set()
                ask.wait()
                drawn.append(draw())
                answered.set()

            _thread.start_new_thread(run, ())
            started.wait()
            compile_with(lambda: ask.set() or answered.wait())
            return drawn[0]

        self.check_not_rewound(during, draw)

    @unittest.skipIf(sys.version_info >= (3, 12), "collects only between bytecodes")
    def test_no_garbage_is_collected_while_threads_are_listed(self):
        could_collect, current_frames = [], sys._current_frames

        def listing():
            could_collect.append(gc.isenabled())
            return current_frames()

        with mock.patch.object(sys, "_current_frames", listing):
            compile_with(lambda: None)
        self.assertEqual(set(could_collect), {False}, "can deadlock")
        self.assertTrue(gc.isenabled())

    def test_benchmark_inputs_leave_the_stream_alone(self):
        with idle_thread():
            self.check_stream_is_kept(
                lambda: compile_with(lambda: rand_strided([4], [1]))
            )

    def test_traced_random_call_draws_once(self):
        with idle_thread():
            random.seed(0)
            expected = random.random(), random.random()
            random.seed(0)
            out = compile_with(lambda: None, lambda x: x * random.uniform(0, 1))
            self.assertEqual(
                (out[0].item(), random.random()), expected, atol=1e-6, rtol=0
            )


class PythonRandomTests(ThreadTestCase):
    def test_compile_does_not_rewind(self):
        setstate = random.setstate
        first = self.during_compile(random.random)
        self.assertFalse(first == random.random(), "drew the same numbers again")
        self.assertIs(random.setstate, setstate)

    def test_setstate_works_after_a_compile(self):
        with idle_thread():
            compile_with(lambda: None)
        state, first = random.getstate(), random.random()
        random.setstate(state)
        self.assertEqual(random.random(), first)


class CudaRngStubTests(ThreadTestCase):
    def test_set_rng_state_works_during_other_threads_compile(self):
        gate = Gate()

        @torch.compiler.allow_in_graph
        def hold_while_stubbed(x):
            if torch.cuda.set_rng_state is not real:
                torch.cuda.set_rng_state("from the compile")
                gate.hold()
            return x.clone()

        compiled = torch.compile(lambda x: hold_while_stubbed(x), backend="aot_eager")
        with mock.patch("torch.cuda.set_rng_state") as real:
            self.during(
                lambda: compiled(torch.ones(4)),
                gate,
                lambda: torch.cuda.set_rng_state("from the other thread"),
            )
        states = [c.args[0] for c in real.call_args_list if isinstance(c.args[0], str)]
        self.assertEqual(states, ["from the other thread"], "the call was dropped")


class GlobalSettingTests(ThreadTestCase):
    def setUp(self):
        super().setUp()
        self.addCleanup(torch.set_default_dtype, torch.get_default_dtype())
        self.addCleanup(torch.use_deterministic_algorithms, False)

    def change_during_compile(self, change):
        gate = Gate()
        backend = CountingBackend(gate.backend)
        compiled = torch.compile(lambda x: x + torch.ones(4), backend=backend)
        x = torch.ones(4)
        self.during(lambda: compiled(x), gate, change)
        return lambda: compiled(x), backend

    def test_default_dtype_is_kept(self):
        self.change_during_compile(lambda: torch.set_default_dtype(torch.float64))
        self.assertIs(torch.get_default_dtype(), torch.float64, "the change was undone")

    def test_determinism_is_kept(self):
        self.change_during_compile(lambda: torch.use_deterministic_algorithms(True))
        enabled = torch.are_deterministic_algorithms_enabled()
        self.assertTrue(enabled, "the change was undone")

    def test_compile_is_repeated_under_the_new_setting(self):
        matmul, name = (
            torch.backends.cuda.matmul,
            "allow_bf16_reduced_precision_reduction",
        )
        self.addCleanup(setattr, matmul, name, getattr(matmul, name))
        call, backend = self.change_during_compile(lambda: setattr(matmul, name, False))
        self.assertEqual(call(), torch.full((4,), 2.0))
        self.assertEqual((backend.compiles, backend.runs), (2, 2))

    def test_backend_error_is_not_hidden_by_a_change(self):
        def fail():
            in_thread(lambda: torch.set_default_dtype(torch.float64))
            raise ValueError("broken backend")

        with self.assertRaisesRegex(Exception, "broken backend"):
            compile_with(fail)

    def test_traced_change_does_not_outlive_the_compile(self):
        def fn(x):
            torch.use_deterministic_algorithms(True)
            return x.sin()

        def backend(gm, example_inputs):
            return lambda x: (x,)

        with idle_thread():
            torch.compile(fn, backend=backend)(torch.ones(4))
        self.assertFalse(torch.are_deterministic_algorithms_enabled())


class ExternalObjectTests(ThreadTestCase):
    def setUp(self):
        super().setUp()
        try:
            from torch._dynamo import graph_bytecode_inputs
        except ImportError:
            self.skipTest("graphs do not take streams")
        self.lookup = graph_bytecode_inputs.get_external_object_by_index

    def compile_stream_user(self):
        """A function that tells whether its graph gets the stream that it was given."""
        call, streams = threading.local(), []

        def backend(gm, example_inputs):
            nodes = [node for node in gm.graph.nodes if node.target is self.lookup]

            def run(*args):
                call.objects = call.run(lambda: [self.lookup(*n.args) for n in nodes])
                return gm.forward(*args)

            return run

        @torch.compile(backend=backend, fullgraph=True)
        def fn(x, stream):
            stream.synchronize()
            return x + 1

        def gets_its_stream(run=lambda look_up: look_up()):
            call.run, stream = run, torch.Stream(device="cpu")
            streams.append(stream)
            fn(torch.ones(4), stream)
            return any(found is stream for found in call.objects)

        self.assertTrue(gets_its_stream())
        return gets_its_stream

    def test_call_during_other_threads_compile(self):
        gate, gets_its_stream = Gate(), self.compile_stream_user()
        compiled = torch.compile(lambda x: x.sin(), backend="eager")
        got, _ = self.during(
            lambda: gets_its_stream(lambda look_up: gate.hold() or look_up()),
            gate,
            lambda: compiled(torch.ones(4)),
        )
        self.assertTrue(got)

    def test_calls_can_overlap(self):
        gates, gets_its_stream = (Gate(), Gate()), self.compile_stream_user()

        def call(gate):
            return lambda: gets_its_stream(lambda look_up: gate.hold() or look_up())

        got = self.crossed(call(gates[0]), gates[0], call(gates[1]), gates[1])
        self.assertTrue(all(got), "got another thread's stream")

    def test_objects_follow_backward(self):
        gets_its_stream = self.compile_stream_user()

        def after_other_threads_call(look_up):
            in_thread(gets_its_stream)
            return on_autograd_thread(look_up)

        got = gets_its_stream(after_other_threads_call)
        self.assertTrue(got, "got another thread's stream")

    def test_graph_can_be_handed_to_another_thread(self):
        self.assertTrue(self.compile_stream_user()(in_thread))


if __name__ == "__main__":
    from torch._dynamo.test_case import run_tests

    run_tests()
