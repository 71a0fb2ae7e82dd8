# Owner(s): ["module: dynamo"]

import asyncio
import contextlib
import queue
import unittest
from concurrent.futures import ThreadPoolExecutor

from device_test_utils import needs_devices
from thread_test_utils import (
    CountingBackend,
    Gate,
    in_pool,
    in_started_thread,
    in_thread,
    on_autograd_thread,
    ThreadTestCase,
    Worker,
)

import torch
import torch._inductor.config
from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list
from torch._dynamo import config, eval_frame
from torch.compiler import set_stance


def hold_inside(context, gate):
    def run():
        with context():
            gate.hold()

    return run


def is_verbose():
    return config.verbose


def split(x):
    x = x.sin()
    torch._dynamo.graph_break()
    return x.cos()


class ConfigPatchTests(ThreadTestCase):
    def test_patch_stays_in_its_thread(self):
        gate = Gate()
        patched = hold_inside(lambda: config.patch(verbose=True), gate)
        self.assertFalse(self.during(patched, gate, is_verbose)[1], "the patch leaked")

    def test_patches_can_overlap(self):
        a, b = Gate(), Gate()
        first, second = (
            hold_inside(lambda: config.patch(verbose=True), g) for g in (a, b)
        )
        self.crossed(first, a, second, b)
        self.assertFalse(config.verbose, "the patch leaked")

    def test_threads_can_share_a_decorated_function(self):
        @config.patch(verbose=True)
        def fn(gate):
            gate.hold()
            return config.verbose

        a, b = Gate(), Gate()
        self.assertEqual(self.crossed(lambda: fn(a), a, lambda: fn(b), b), (True, True))
        self.assertFalse(config.verbose)

    def test_hash_belongs_to_the_threads_values(self):
        plain = config.get_hash()
        with config.patch(assume_static_by_default=False):
            self.assertNotEqual(config.get_hash(), plain)
            self.assertEqual(
                in_thread(lambda: config.assume_static_by_default),
                True,
                "the patch leaked",
            )
        self.assertEqual(config.get_hash(), plain)

    def test_dynamic_false_holds_when_calls_overlap(self):
        gates, symbolic = {2: Gate(), 3: Gate()}, []
        hold = torch.compiler.disable(lambda x: gates[len(x)].hold())

        def backend(gm, example_inputs):
            symbolic.append(any(isinstance(x, torch.SymInt) for x in example_inputs))
            return gm.forward

        @torch.compile(backend=backend, dynamic=False)
        def fn(x):
            hold(x)
            return x * 2

        self.crossed(
            lambda: fn(torch.ones(2)), gates[2], lambda: fn(torch.ones(3)), gates[3]
        )
        self.assertEqual(symbolic, [False, False], "dynamic=False was lost")
        self.assertTrue(config.automatic_dynamic_shapes)


class ConfigInheritanceTests(ThreadTestCase):
    def assign(self, module, name, value):
        self.addCleanup(setattr, module, name, getattr(module, name))
        setattr(module, name, value)

    def test_assignment_reaches_worker_threads(self):
        self.assign(config, "verbose", True)
        self.assign(torch._inductor.config, "max_autotune", True)
        seen = in_thread(lambda: (config.verbose, torch._inductor.config.max_autotune))
        self.assertEqual(seen, (True, True), "the setting did not arrive")

    def test_assignment_reaches_a_thread_that_has_patched_the_key(self):
        gate = Gate()

        def work():
            with config.patch(assume_static_by_default=True):
                pass
            before = config.get_hash()
            gate.hold()
            return config.assume_static_by_default, config.get_hash() == before

        worker = self.start(work, gate)
        self.assign(config, "assume_static_by_default", False)
        gate.open()
        self.assertEqual(worker.result(), (False, False), "the setting did not arrive")

    def test_main_threads_patch_stays_its_own(self):
        with config.patch(verbose=False):
            config.verbose = True
            self.assertFalse(in_thread(is_verbose))
        self.assertFalse(config.verbose)

    def test_patch_follows_backward(self):
        with config.patch(verbose=True):
            self.assertTrue(
                on_autograd_thread(is_verbose), "the setting did not arrive"
            )
        self.assertFalse(on_autograd_thread(is_verbose))

    @needs_devices(1)
    def test_patch_reaches_device_thread(self, devices):
        seen = []
        leaf = torch.ones((), device=devices[0], requires_grad=True)
        leaf.register_hook(lambda grad: seen.append(config.verbose))
        with config.patch(verbose=True):
            (leaf * 2).backward()
        self.assertEqual(seen, [True], "the setting did not arrive")

    def test_patch_reaches_the_work_that_it_hands_on(self):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(setattr, config, "verbose", False).result()
            with config.patch(verbose=True):
                seen = pool.submit(is_verbose).result(), in_started_thread(is_verbose)
            self.assertEqual(seen, (True, True), "the setting did not arrive")
            self.assertFalse(pool.submit(is_verbose).result())

    def test_patches_can_end_out_of_order(self):
        limit = config.cache_size_limit
        first, second = (config.patch(cache_size_limit=n) for n in (21, 22))
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        seen = [config.cache_size_limit, in_pool(lambda: config.cache_size_limit)]
        second.__exit__(None, None, None)
        seen += [config.cache_size_limit, in_thread(lambda: config.cache_size_limit)]
        self.assertEqual(seen, [22, 22, limit, limit], "a patch outlived its block")

    def test_compiled_code_reads_and_guards_an_inherited_value(self):
        def fn(x):
            return x + 1 if config.verbose else x - 1

        compiled = torch.compile(fn, backend="eager", fullgraph=True)
        with config.patch(verbose=True):
            self.assertEqual(in_pool(lambda: compiled(torch.ones(()))).item(), 2)
        if torch.__version__ >= "2.14":  # Earlier releases do not guard it.
            self.assertEqual(in_pool(lambda: compiled(torch.ones(()))).item(), 0)


class ConfigAssignmentTests(ThreadTestCase):
    def test_eager_operators_settings_stay_in_their_thread(self):
        from torch._dynamo.utils import disable_cache_limit
        from torch._higher_order_ops.utils import _set_compilation_env

        before = in_thread(config.get_config_copy)
        with disable_cache_limit(), _set_compilation_env():
            seen = in_thread(config.get_config_copy)
            self.assertGreater(config.cache_size_limit, 10**6)
        self.assertTrue(seen == before, "the settings leaked")


class StanceTests(ThreadTestCase):
    def setUp(self):
        super().setUp()
        self.addCleanup(set_stance, "default")
        self.backend = CountingBackend()
        self.compiled = torch.compile(lambda x: x.sin(), backend=self.backend)

    def runs_compiled(self):
        runs = self.backend.runs
        self.compiled(torch.ones(4))
        return self.backend.runs > runs

    def test_block_stays_in_its_thread(self):
        with set_stance("force_eager"):
            self.assertFalse(self.runs_compiled())
            self.assertTrue(in_thread(self.runs_compiled), "the stance leaked")

    def test_decorator_stays_in_its_thread(self):
        @set_stance("force_eager")
        def fn():
            return self.runs_compiled(), in_thread(self.runs_compiled)

        self.assertTrue(self.runs_compiled())
        self.assertEqual(fn(), (False, True), "the stance leaked")

    def test_blocks_can_overlap(self):
        a, b = Gate(), Gate()
        first, second = (
            hold_inside(lambda: set_stance("force_eager"), g) for g in (a, b)
        )
        self.crossed(first, a, second, b)
        self.assertTrue(self.runs_compiled(), "the stance leaked")

    def test_stances_made_before_either_is_entered(self):
        first, second = set_stance("force_eager"), set_stance("force_eager")
        for stance in (first, second):
            with contextlib.ExitStack() as stack:
                stack.enter_context(stance)
                self.assertFalse(self.runs_compiled())
        self.assertTrue(self.runs_compiled(), "the stance leaked")

    def test_plain_call_is_process_wide(self):
        in_thread(lambda: set_stance("force_eager"))
        self.assertFalse(self.runs_compiled())

    def test_block_follows_backward(self):
        with set_stance("force_eager"):
            self.assertFalse(on_autograd_thread(self.runs_compiled))

    def test_other_threads_guards_are_evaluated(self):
        scale = torch.compile(lambda x, n: x * n, backend="eager", dynamic=False)
        x = torch.ones(1)
        scale(x, 2)
        with set_stance(skip_guard_eval_unsafe=True):
            self.assertEqual(
                in_thread(lambda: scale(x, 3)).item(), 3, "skipped a guard"
            )

    def test_backward_in_a_warm_function_under_skipped_guards(self):
        @torch.compile(backend="eager")
        def step(x):
            x.sin().sum().backward()
            return x.grad + 1

        def fresh():
            return torch.ones(4, requires_grad=True)

        expected = step(fresh())
        with set_stance(skip_guard_eval_unsafe=True):
            self.assertEqual(step(fresh()), expected)

    def test_block_reaches_the_work_that_it_hands_on(self):
        with set_stance("force_eager"):
            self.assertFalse(in_pool(self.runs_compiled))
            self.assertFalse(in_started_thread(self.runs_compiled))
        self.assertTrue(in_pool(self.runs_compiled))

    def test_blocks_of_two_tasks_can_overlap(self):
        async def request(steps):
            with set_stance("force_eager"):
                for _ in range(steps):
                    await asyncio.sleep(0)

        async def serve():
            await asyncio.gather(request(1), request(2))

        asyncio.run(serve())
        self.assertTrue(self.runs_compiled(), "the stance leaked")
        set_stance("force_eager")
        self.assertFalse(self.runs_compiled())


class StanceConstructorTests(ThreadTestCase):
    def test_block_is_never_process_wide(self):
        backend = CountingBackend()
        compiled = torch.compile(lambda x: x.sin(), backend=backend)

        class Observed(torch._dynamo.decorators.set_stance):
            def __enter__(self):
                in_thread(lambda: compiled(torch.ones(4)))
                super().__enter__()

        with Observed("force_eager"):
            pass
        self.assertEqual(backend.runs, 1, "the stance leaked")


class SkipGuardSwitchTests(ThreadTestCase):
    def test_running_call_keeps_its_guards(self):
        gates, settings, x = [], {"factor": 2}, torch.ones(1)
        hold = torch.compiler.disable(lambda: gates and gates[0].hold())
        # Not a Gate: a disabled function may set the switch back as it returns.
        entered, resume = queue.SimpleQueue(), queue.SimpleQueue()

        @torch.compile(backend="eager", dynamic=False)
        def scale(x):
            entered.put(None)
            resume.get()
            return x * settings["factor"]

        @torch.compile(backend="eager", dynamic=False)
        def shift(x):
            x = x.cos()
            hold()
            return x + 1

        def unguarded():
            with set_stance(skip_guard_eval_unsafe=True):
                return shift(x)

        resume.put(None)
        scale(x)
        entered.get()
        shift(x)
        settings["factor"] = 3
        gates.append(Gate())

        running = Worker(lambda: scale(x))
        entered.get()
        other = self.start(unguarded, gates[0])
        resume.put(None)
        running.join()
        gates[0].open()
        other.result()
        self.assertEqual(running.result().item(), 3, "skipped a guard")

    def test_block_in_a_worker_still_refuses_to_compile(self):
        compiled = torch.compile(lambda x: x.sin(), backend="eager")

        def call():
            with set_stance(skip_guard_eval_unsafe=True):
                compiled(torch.ones(4))

        with self.assertRaisesRegex(RuntimeError, "[Rr]ecompil"):
            in_thread(call)

    def test_block_skips_the_guards_that_the_switch_skips(self):
        def fn(x):
            return x * settings["factor"]

        settings, x = {"factor": 2}, torch.ones(1)
        scale = torch.compile(fn, backend="eager", dynamic=False)
        scale(x)
        settings["factor"] = 3
        with set_stance(skip_guard_eval_unsafe=True):
            self.assertEqual([scale(x).item() for _ in range(4)], [2] * 4)
        self.assertLessEqual(len(_debug_get_cache_entry_list(fn.__code__)), 2)
        self.assertEqual(scale(x).item(), 3)


class FullgraphOverrideTests(ThreadTestCase):
    def fullgraph_call(self, gates):
        """A warm fullgraph=True call that is held at the next of the gates."""

        def backend(gm, example_inputs):
            def run(*args):
                if gates:
                    gates.pop(0).hold()
                return gm(*args)

            return run

        compiled = torch.compile(lambda x: x.exp(), backend=backend, fullgraph=True)
        compiled(torch.ones(4))
        return lambda: compiled(torch.ones(4))

    def graphs_run_by_split(self):
        backend = CountingBackend()
        torch.compile(split, backend=backend)(torch.ones(4))
        return backend.runs

    def test_other_threads_graph_breaks_stay_compiled(self):
        gate, gates = Gate(), []
        call = self.fullgraph_call(gates)
        gates.append(gate)
        _, runs = self.during(call, gate, self.graphs_run_by_split)
        self.assertEqual(runs, 2, "a graph ran uncompiled")

    def test_calls_can_overlap(self):
        a, b, gates = Gate(), Gate(), []
        call = self.fullgraph_call(gates)
        gates += [a, b]
        self.crossed(call, a, call, b)
        self.assertEqual(self.graphs_run_by_split(), 2, "a graph ran uncompiled")


class CallFlagTests(ThreadTestCase):
    @unittest.skipUnless(
        hasattr(torch._dynamo, "error_on_graph_break"), "needs error_on_graph_break"
    )
    def test_error_on_graph_break_stays_in_its_thread(self):
        compiled = torch.compile(split, backend="eager")
        with torch._dynamo.error_on_graph_break(True):
            out = in_thread(lambda: compiled(torch.ones(4)))
        self.assertEqual(out, split(torch.ones(4)))

    @unittest.skipUnless(
        hasattr(eval_frame, "_is_in_optimized_module"), "needs the flag"
    )
    def test_compiled_module_calls_can_overlap(self):
        a, b = Gate(), Gate()
        first, second = (
            hold_inside(eval_frame._set_in_optimized_module, g) for g in (a, b)
        )
        self.crossed(first, a, second, b)
        self.assertFalse(eval_frame._is_in_optimized_module(), "the flag leaked")


if __name__ == "__main__":
    from torch._dynamo.test_case import run_tests

    run_tests()
