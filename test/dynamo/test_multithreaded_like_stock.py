# Owner(s): ["module: dynamo"]
"""Programs that work on stock PyTorch, and that a fix for threads could easily break."""

import _thread
import gc
import pickle
import random
import sys
import threading
import types
import unittest
import weakref
from random import getstate, seed, setstate, shuffle
from unittest import mock

from cuda_test_utils import needs_cuda
from thread_test_utils import (
    CountingBackend,
    Gate,
    in_pool,
    in_started_thread,
    in_thread,
    on_autograd_thread,
    ThreadTestCase,
    TIMEOUT,
)

import torch
from torch._dynamo.test_case import run_tests


def python_calls(fn):
    events = []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        fn()
    finally:
        sys.setprofile(None)
    return events.count("call")


class CompileCountTests(ThreadTestCase):
    def compiles(self, fn, inner=None):
        backend = CountingBackend(*filter(None, [inner]))
        compiled = torch.compile(fn, backend=backend, dynamic=False)
        for _ in range(5):
            compiled(torch.ones(4))
        return backend.compiles

    def test_prepended_hook(self):
        layer = torch.nn.Tanh()
        layer.register_forward_hook(lambda module, args, result: result + 1)
        layer.register_forward_hook(lambda m, args, result: result * 2, prepend=True)
        self.assertEqual(self.compiles(lambda x: layer(x)), 1)

    def test_argument_of_a_compile_is_freed_without_a_collection(self):
        gc.disable()
        self.addCleanup(gc.enable)
        argument = weakref.ref(x := torch.ones(4))
        torch.compile(lambda x: None, backend="eager")(x)
        del x
        self.assertIsNone(argument())

    def test_attribute_that_is_filled_in_as_it_is_read(self):
        class Settings:
            def __init__(self):
                self.scale = None

            def __getattribute__(self, name):
                value = super().__getattribute__(name)
                return 3 if value is None else value

        settings = Settings()
        # Older releases do not compile it at all.
        self.assertLessEqual(self.compiles(lambda x: x * settings.scale), 1)

    def test_backend_that_always_changes_what_was_read_costs_one_compile(self):
        state = types.SimpleNamespace(count=1, log=[])

        def backend(gm, example_inputs):
            state.count += 1
            state.log.append(None)
            return gm.forward

        self.assertEqual(self.compiles(lambda x: x * state.count, backend), 2)
        self.assertEqual(self.compiles(lambda x: x * len(state.log), backend), 2)

    def test_constant_that_changes_between_its_fetch_and_its_use(self):
        state = {"scale": 2, "other": 0}

        def change(_):
            in_thread(lambda: state.update(scale=3))

        @torch.compile(backend="eager")
        def fn(x):
            scale = state["scale"]
            torch._dynamo.comptime.comptime(change)
            return x * scale

        fn(torch.ones(1))
        self.assertEqual(fn(torch.ones(1)).item(), 3)


class SwitchedBackTests(ThreadTestCase):
    def setUp(self):
        super().setUp()
        self.addCleanup(torch.set_default_dtype, torch.float32)

    def test_dtype_that_the_compile_did_not_see_costs_nothing(self):
        def load():
            torch.set_default_dtype(torch.bfloat16)
            torch.set_default_dtype(torch.float32)

        backend = CountingBackend((gate := Gate()).backend)
        compiled = torch.compile(lambda x: x + 1, backend=backend)
        self.during(lambda: compiled(torch.ones(2)), gate, load)
        self.assertEqual(backend.compiles, 1)

    def test_dtype_that_the_backend_traced_with_is_not_kept(self):
        dtypes = [torch.float32, torch.float64]

        def backend(gm, example_inputs):
            switch = lambda: dtypes and torch.set_default_dtype(dtypes.pop())  # noqa: E731
            in_thread(switch)
            graph = torch._dynamo.lookup_backend("aot_eager")(gm, example_inputs)
            in_thread(switch)
            return graph

        def fn(x):
            return x + torch.ones(2).to(torch.int64).sin().type_as(torch.empty(0))

        x = torch.ones(2)
        self.assertEqual(torch.compile(fn, backend=backend)(x), fn(x))


class RandomByNameTests(ThreadTestCase):
    def shuffled(self, prepare):
        items = list(range(20))
        prepare()
        shuffle(items)
        return items

    def test_seed_and_state_hold_during_another_threads_compile(self):
        state = getstate()
        for prepare in lambda: seed(5), lambda: setstate(state):
            gate = Gate()

            def backend(gm, example_inputs):
                random.random()
                return gate.backend(gm, example_inputs)  # noqa: B023

            compiled = torch.compile(lambda x: x + 1, backend=backend)
            _, beside = self.during(
                lambda: compiled(torch.ones(2)),  # noqa: B023
                gate,
                lambda: self.shuffled(prepare),  # noqa: B023
            )
            self.assertEqual(beside, self.shuffled(prepare))

    def test_backends_seed_is_undone(self):
        def backend(gm, example_inputs):
            seed(0)
            return gm.forward

        before = getstate()
        torch.compile(lambda x: x + 1, backend=backend)(torch.ones(2))
        self.assertTrue(getstate() == before)
        self.assertNotIn("gauss_next", vars(random.Random))


class UnpicklingTests(ThreadTestCase):
    def test_backend_can_wait_for_a_thread_that_unpickles(self):
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh())
        traced = torch.fx.symbolic_trace(model)
        saved, x = pickle.dumps(traced), torch.ones(2)
        copies = self.during_compile(lambda: [pickle.loads(saved) for _ in range(3)])
        self.assertIsInstance(copies[0], torch.fx.GraphModule)
        self.assertEqual(copies[0](x), model(x))
        self.assertEqual(copies[1].code, traced.code)
        self.assertIs(copies[1].graph.owning_module, copies[1])
        self.assertEqual(pickle.loads(pickle.dumps(copies[2]))(x), model(x))


class CheapCallTests(ThreadTestCase):
    def test_asking_for_the_compile_threads_starts_none(self):
        from torch._inductor import async_compile, config

        with config.patch(compile_threads=4):
            with mock.patch.object(threading.Thread, "start") as start:
                self.assertEqual(async_compile.get_compile_threads(), 4)
        start.assert_not_called()

    def test_stance_can_be_set_with_no_python_caller(self):
        done, errors = threading.Event(), []
        self.addCleanup(torch.compiler.set_stance, "default")
        # list() makes both calls from C, so they have no frame above them.
        calls = zip(map(torch.compiler.set_stance, ["force_eager"]), iter(done.set, 0))
        with mock.patch.object(
            sys, "unraisablehook", lambda e: (errors.append(e), done.set())
        ):
            _thread.start_new_thread(list, (calls,))
            self.assertTrue(done.wait(TIMEOUT) and not errors)
        self.assertEqual(torch._dynamo.eval_frame._stance.stance, "force_eager")

    @needs_cuda()
    def test_backward_does_not_walk_its_graph_while_nothing_compiles(self):
        metric = torch.compile(lambda x: x.abs().sum(), backend="aot_eager")
        y = torch.ones(2, device="cuda", requires_grad=True)
        for _ in range(200):
            y = y.neg()
        never_differentiated, loss = metric(y), y.sum()
        self.assertLess(python_calls(loss.backward), 100)
        self.assertTrue(never_differentiated.requires_grad)

    def past_the_limit(self, *devices):
        """An eager call on the last device, and a compiled one that is past the limit."""

        def run(layers, x, name):
            return layers(x) if name else x

        compiled = torch.compile(run, backend="eager")
        with torch._dynamo.config.patch(cache_size_limit=1):
            for device in devices:
                layers = [torch.nn.Linear(2, 2, device=device) for _ in range(50)]
                args = torch.nn.Sequential(*layers), torch.ones(2, device=device)
                for name in "abc":
                    compiled(*args, name)
        return lambda: run(*args, "d"), lambda: compiled(*args, "d")

    @needs_cuda(2)
    def test_call_past_the_limit_on_one_device_of_several_skips_the_callback(self):
        _, compiled = self.past_the_limit(0)
        with mock.patch("torch._dynamo.convert_frame.input_codes") as seen:
            compiled()
        seen.add.assert_not_called()

    @needs_cuda(2)
    def test_call_past_the_limit_does_not_visit_each_parameter(self):
        eager, compiled = self.past_the_limit(0, 1)
        self.assertLess(python_calls(compiled), python_calls(eager) + 100)


@unittest.skipIf(torch.__version__ < "2.12", "an assignment is for the whole process")
class WorkersConfigTests(ThreadTestCase):
    def limit(self):
        return torch._dynamo.config.recompile_limit

    def test_assignment_reaches_the_workers_backward_and_threads(self):
        default = self.limit()

        def handle():
            torch._dynamo.config.recompile_limit = 77
            places = in_started_thread, in_pool, on_autograd_thread
            nested = in_pool(lambda: in_started_thread(self.limit))
            return [*(place(self.limit) for place in places), nested]

        self.assertTrue(in_thread(handle) == [77] * 4, "the assignment was lost")
        self.assertEqual((self.limit(), in_thread(self.limit)), (default, default))

    def test_patch_covers_an_assignment_and_the_reverse(self):
        def assign():
            torch._dynamo.config.recompile_limit = 77
            return in_pool(self.limit)

        def handle():
            assign()
            with torch._dynamo.config.patch(recompile_limit=5):
                seen = [in_pool(self.limit), in_started_thread(assign)]
            return [*seen, in_pool(self.limit)]

        self.assertTrue(in_thread(handle) == [5, 77, 77], "the assignment was lost")


class TracedBackwardTests(ThreadTestCase):
    @needs_cuda()
    def test_backward_inside_an_export_knows_that_it_is_traced(self):
        seen = []

        class Gradient(torch.nn.Module):
            def forward(self, x):
                y = x * x
                y.register_hook(lambda _: seen.append(torch.compiler.is_compiling()))
                return torch.autograd.grad(y.sum(), x)[0]

        x = torch.ones(2, device="cuda", requires_grad=True)
        torch.export.export(Gradient(), (x,), strict=False)
        self.assertEqual(set(seen), {True})


class NativeStateTests(ThreadTestCase):
    """A Python object that is left there is freed after join(), which aborts an exit."""

    @needs_cuda()
    def test_workers_leave_nothing_in_their_native_state(self):
        import torch._inductor.cudagraph_trees

        compiled = torch.compile(lambda x: x @ x, mode="reduce-overhead")
        seen = []

        def train():
            x = torch.ones(8, 8, device="cuda", requires_grad=True)
            x.register_hook(lambda _: seen.append(torch._dynamo.config.verbose))
            with torch._dynamo.config.patch(verbose=True):
                compiled(x).sum().backward()

        stash = torch._C._stash_obj_in_tls
        with mock.patch.object(torch._C, "_stash_obj_in_tls", wraps=stash) as stashes:
            in_thread(train)
        self.assertEqual(seen, [True])
        # From 2.12, stock's backward() stashes its context for as long as it runs.
        self.assertEqual(
            {c.args[0] for c in stashes.call_args_list} - {"context"}, set()
        )


if __name__ == "__main__":
    run_tests()
