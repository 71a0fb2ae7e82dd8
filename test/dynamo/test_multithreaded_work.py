# Owner(s): ["module: dynamo"]

import asyncio
import contextvars
import inspect
import pickle
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from device_test_utils import needs_devices
from thread_test_utils import (
    CountingBackend,
    Gate,
    in_pool,
    in_started_thread,
    in_thread,
    on_autograd_thread,
    ThreadTestCase,
)

import torch
import torch._inductor.config
from torch.utils._python_dispatch import is_in_torch_dispatch_mode, TorchDispatchMode


class ScopedVarTests(ThreadTestCase):
    def setUp(self):
        super().setUp()
        from torch._scoped_state import ScopedVar

        self.var = ScopedVar("default")

    def test_value_stays_out_of_unrelated_threads(self):
        with self.var.scope("mine"):
            self.assertEqual(in_thread(self.var.get), "default")
            self.assertEqual(self.var.get(), "mine")

    def test_worker_has_the_value_of_each_context(self):
        earlier = contextvars.copy_context()
        with self.var.scope("mine"):
            context = contextvars.copy_context()
            self.assertEqual(in_thread(lambda: context.run(self.var.get)), "mine")
            seen = in_started_thread(lambda: earlier.run(self.var.get))
            self.assertEqual(seen, "default")
        self.assertEqual(in_thread(lambda: context.run(self.var.get)), "default")

    def test_value_follows_the_work(self):
        for elsewhere in (in_started_thread, in_pool, on_autograd_thread):
            with self.var.scope("mine"):
                self.assertEqual(elsewhere(self.var.get), "mine")
                self.assertEqual(in_pool(lambda: elsewhere(self.var.get)), "mine")  # noqa: B023
            self.assertEqual(elsewhere(self.var.get), "default")
        self.assertFalse(self.var.open_scopes)

    @needs_devices(1)
    def test_value_reaches_device_thread(self, devices):
        seen = []
        leaf = torch.ones((), device=devices[0], requires_grad=True)
        leaf.register_hook(
            lambda _: seen.extend([self.var.get(), threading.get_ident()])
        )
        with self.var.scope("mine"):
            (leaf * 2).backward()
        self.assertEqual(seen[0], "mine")
        self.assertNotEqual(seen[1], threading.get_ident())

    def test_value_ends_for_work_that_goes_on(self):
        ended = threading.Event()
        with ThreadPoolExecutor(1) as pool:
            with self.var.scope("mine"):
                later = pool.submit(lambda: ended.wait() and self.var.get())
            ended.set()
            self.assertEqual(later.result(), "default")

    def test_worker_has_the_value_of_each_call(self):
        with ThreadPoolExecutor(1) as pool, self.var.scope("mine"):
            self.assertEqual(pool.submit(self.var.get).result(), "mine")
            self.assertEqual(in_thread(pool.submit(int).result), 0)
            others = in_thread(lambda: pool.submit(self.var.get))
            self.assertEqual(others.result(), "default")

    def test_value_reaches_initializers_and_callbacks(self):
        seen, go = [], threading.Event()

        def note(*_):
            seen.append(self.var.get())

        with self.var.scope("mine"), ThreadPoolExecutor(1, "", note) as pool:
            pool.submit(go.wait).add_done_callback(note)
            go.set()
        self.assertEqual(seen, ["mine", "mine"])

    def test_threads_can_be_mocked(self):
        with mock.patch("threading.Thread"), self.var.scope("mine"):
            self.assertEqual(self.var.get(), "mine")
        with mock.patch.object(threading.Thread, "start") as start:
            with self.var.scope("mine"):
                threading.Thread().start()
        start.assert_called_once_with()
        with self.var.scope("mine"):
            self.assertEqual(in_started_thread(self.var.get), "mine")

    def test_submit_can_be_older_than_the_first_block(self):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(int).result()
            submit = inspect.unwrap(ThreadPoolExecutor.submit)
            with self.var.scope("mine"):
                self.assertEqual(submit(pool, self.var.get).result(), "mine")

    def test_loops_worker_has_a_block_that_is_younger_than_the_task(self):
        async def in_worker():
            context = contextvars.copy_context()
            return in_started_thread(lambda: context.run(self.var.get))

        loop = asyncio.new_event_loop()
        self.addCleanup(loop.close)
        task = loop.create_task(in_worker())
        with self.var.scope("mine"):
            self.assertEqual(loop.run_until_complete(task), "mine")

    def test_blocks_can_end_in_any_order(self):
        first, second = self.var.scope(1), self.var.scope(2)
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        self.assertEqual(self.var.get(), 2)
        second.__exit__(None, None, None)
        self.assertEqual(self.var.get(), "default")

    def test_value_that_is_set_back_after_its_block_does_not_stay(self):
        changed, ended = threading.Event(), threading.Event()

        def save_and_restore():
            saved = self.var.get()
            self.var.set("temporary")
            changed.set()
            ended.wait()
            self.var.set(saved)
            return self.var.get()

        with ThreadPoolExecutor(1) as pool:
            with self.var.scope("mine"):
                later = pool.submit(save_and_restore)
                changed.wait()
            ended.set()
            self.assertEqual(later.result(), "default")
        self.assertFalse(self.var.open_scopes)

    def test_assign_is_process_wide_outside_a_block(self):
        with self.var.scope("mine"):
            self.var.assign("still mine")
            self.assertEqual(in_thread(self.var.get), "default")
        self.var.assign("shared")
        self.assertEqual(in_thread(self.var.get), "shared")

    def test_backward_does_not_leak_or_steal_a_reference(self):
        value = object()
        references = sys.getrefcount(value)
        with self.var.scope(value):
            for _ in range(3):
                on_autograd_thread(lambda: None)
        self.assertEqual(sys.getrefcount(value), references)

    def test_modules_can_be_pickled_and_imported_from(self):
        def fn(x):
            from torch.compiler import is_compiling
            from torch.fx._symbolic_trace import is_fx_tracing

            return x + 1 if is_compiling() and not is_fx_tracing() else x

        compiled = torch.compile(fn, backend="eager", fullgraph=True)
        self.assertEqual(compiled(torch.zeros(2)), torch.ones(2))
        if type(torch.compiler) is not types.ModuleType:
            self.assertIs(pickle.loads(pickle.dumps(torch.compiler)), torch.compiler)


class DispatchModeFlagTests(ThreadTestCase):
    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    def hold_in_mode(self, gate):
        with self.Mode():
            gate.hold()

    def test_other_threads_mode_does_not_stop_a_compile(self):
        gate, backend = Gate(), CountingBackend()
        compiled = torch.compile(lambda x: x.sin(), backend=backend)

        def call():
            self.assertFalse(is_in_torch_dispatch_mode(), "the flag leaked")
            compiled(torch.ones(4))

        self.during(lambda: self.hold_in_mode(gate), gate, call)
        self.assertEqual(backend.runs, 1)

    def test_modes_can_overlap(self):
        a, b = Gate(), Gate()
        self.crossed(lambda: self.hold_in_mode(a), a, lambda: self.hold_in_mode(b), b)
        self.assertFalse(is_in_torch_dispatch_mode(), "the flag leaked")

    def test_flag_follows_backward(self):
        with self.Mode():
            self.assertTrue(on_autograd_thread(is_in_torch_dispatch_mode))


if __name__ == "__main__":
    from torch._dynamo.test_case import run_tests

    run_tests()
