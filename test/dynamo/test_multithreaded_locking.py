# Owner(s): ["module: dynamo"]

import gc
import importlib
import logging
import os
import pathlib
import signal
import sys
import tempfile
import threading
import unittest
from unittest import mock

from device_test_utils import needs_devices
from functorch.compile import make_boxed_func
from thread_test_utils import (
    Gate,
    Hooked,
    in_pool,
    in_started_thread,
    in_thread,
    inside_trace,
    on_autograd_thread,
    ThreadTestCase,
    TIMEOUT,
    Worker,
)

import torch
import torch._inductor.config
from torch._dynamo import convert_frame
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters
from torch.fx import symbolic_trace
from torch.fx.experimental.proxy_tensor import make_fx


# For the last, short step of a test that deadlocks without its fix.
DEADLOCK_TIMEOUT = 20


def try_lock():
    acquired = convert_frame.compile_lock.acquire(blocking=False)
    if acquired:
        convert_frame.compile_lock.release()
    return acquired


def compile_and_call():
    return torch.compile(lambda x: x.cos(), backend="eager")(torch.ones(4))


def in_backend(fn):
    """Call fn in the middle of a compile."""
    results = []

    def backend(gm, example_inputs):
        results.append(fn())
        return gm.forward

    torch.compile(lambda x: x.tanh(), backend=backend)(torch.ones(4))
    return results[0]


def with_backward_hook(hook):
    def forward_compiler(gm, example_inputs):
        return make_boxed_func(gm.forward)

    def backward_compiler(gm, example_inputs):
        hook()
        return make_boxed_func(gm.forward)

    return aot_autograd(fw_compiler=forward_compiler, bw_compiler=backward_compiler)


class CompileLockTests(ThreadTestCase):
    def test_is_reentrant_and_excludes_other_threads(self):
        self.assertEqual(
            in_backend(lambda: (try_lock(), in_thread(try_lock))), (True, False)
        )
        self.assertTrue(in_thread(try_lock))

    def test_backend_can_wait_for_work_that_traces(self):
        def trace():
            return make_fx(lambda x: x + 1)(torch.ones(4))(torch.ones(4))

        for elsewhere in (in_started_thread, in_pool, on_autograd_thread):
            torch._dynamo.reset()
            result = in_backend(lambda: elsewhere(trace))  # noqa: B023
            self.assertEqual(result, torch.full((4,), 2.0))

    def test_trace_can_wait_for_work_that_compiles(self):
        def compile_anyway():
            with torch._higher_order_ops.utils._set_compilation_env():
                return compile_and_call()

        self.assertEqual(
            inside_trace(lambda: in_pool(compile_anyway)), torch.ones(4).cos()
        )

    def test_compile_that_a_backend_hands_on_waits_for_its_end(self):
        order = []

        def later_backend(gm, example_inputs):
            order.append("handed on")
            return gm.forward

        def hand_on():
            later = torch.compile(lambda x: x.exp(), backend=later_backend)
            worker = Worker(lambda: later(torch.ones(4)), unrelated=False).settle()
            order.append("first")
            return worker

        in_backend(hand_on).result()
        self.assertEqual(order, ["first", "handed on"])

    def test_next_turn_waits_for_work_that_outlives_its_turn(self):
        gate = Gate()
        self.addCleanup(gate.open)

        def trace():
            return symbolic_trace(Hooked(gate.hold))

        straggler = in_backend(lambda: Worker(trace, unrelated=False).settle())
        next_one = Worker(compile_and_call).settle()
        self.assertFalse(next_one.done, "the turns overlapped")
        gate.open()
        self.assertEqual(len(straggler.result().graph.nodes), 3)
        self.assertEqual(next_one.result(), torch.ones(4).cos())

    @unittest.skipUnless(hasattr(signal, "setitimer"), "needs timers")
    def test_no_signal_leaves_the_lock_held(self):
        from torch.utils._compile_lock import under_compile_lock, with_dynamo_lock

        if threading.current_thread() is not threading.main_thread():
            self.skipTest("needs the main thread")

        def interrupt(*_):
            raise InterruptedError

        take_turn = with_dynamo_lock(int)
        prior = signal.signal(signal.SIGVTALRM, interrupt)
        self.addCleanup(signal.signal, signal.SIGVTALRM, prior)
        # Python drops an exception that lands in a finalizer, and the loop would never end.
        self.addCleanup(gc.enable)
        gc.disable()
        # All but a sliver of this loop is the taking and leaving of turns.
        for _ in range(200):
            with self.assertRaises(InterruptedError):
                signal.setitimer(signal.ITIMER_VIRTUAL, 1e-4)
                while True:
                    take_turn()
            self.assertFalse(under_compile_lock())
        self.assertEqual(Worker(take_turn).result(DEADLOCK_TIMEOUT), 0)


@unittest.skipUnless(hasattr(os, "fork"), "needs fork")
class LockAfterForkTests(ThreadTestCase):
    def run_in_child(self, check):
        pid = os.fork()
        if pid == 0:
            passed = False
            try:
                passed = check()
            finally:
                os._exit(0 if passed else 1)
        return os.waitpid(pid, 0)[1] == 0

    @unittest.skipIf(torch.cuda.is_available(), "a child cannot use its parent's CUDA")
    def test_child_forked_during_compile_can_compile(self):
        def can_compile():
            return try_lock() and torch.equal(compile_and_call(), torch.ones(4).cos())

        gate = Gate()
        compiled = torch.compile(lambda x: x.sin(), backend=gate.backend)
        _, passed = self.during(
            lambda: compiled(torch.ones(4)),
            gate,
            lambda: self.run_in_child(can_compile),
        )
        self.assertTrue(passed, "the child would hang")

    def test_holder_that_forks_keeps_the_lock(self):
        self.assertTrue(
            in_backend(lambda: self.run_in_child(lambda: not in_thread(try_lock)))
        )


class LockAndImportTests(ThreadTestCase):
    def test_module_can_compile_while_a_compile_imports_it(self):
        name, importing, compiling = "compiles_on_import", Gate(), Gate()
        compile_and_call()

        def on_import():
            importing.hold()
            torch.compile(lambda x: x.exp(), backend="eager")(torch.ones(4))

        def backend(gm, example_inputs):
            compiling.hold()
            importlib.import_module(name)
            return gm.forward

        compiled = torch.compile(lambda x: x.sin(), backend=backend)
        self.addCleanup(sys.modules.pop, name, None)
        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch.object(sys, "path", [folder, *sys.path]),
            mock.patch.object(sys, "on_import", on_import, create=True),
        ):
            pathlib.Path(folder, f"{name}.py").write_text("import sys; sys.on_import()")
            importer = self.start(lambda: importlib.import_module(name), importing)
            caller = self.start(lambda: compiled(torch.ones(4)), compiling)
            importing.open()
            importer.settle()
            compiling.open()
            importer.result(DEADLOCK_TIMEOUT)
            self.assertEqual(caller.result(), torch.ones(4).sin())
        self.assertTrue(try_lock())


class CompileWaitTests(ThreadTestCase):
    def wait_behind_a_compile(self, waiter=compile_and_call, until=lambda: None):
        gate = Gate()

        def hold_the_lock():
            threading.current_thread().name = "holder"
            torch.compile(lambda x: x.sin(), backend=gate.backend)(torch.ones(4))

        def wait():
            threading.current_thread().name = "waiter"
            return waiter()

        holder, waiting = self.start(hold_the_lock, gate), Worker(wait).settle()
        until()
        gate.open()
        holder.result()
        return waiting.result()

    def test_wait_is_counted(self):
        compile_and_call()
        self.assertNotIn("compile_lock", counters)
        torch._dynamo.reset()
        self.wait_behind_a_compile()
        self.assertEqual(counters["compile_lock"]["waits"], 1, "the wait is not shown")

    def test_wait_is_logged(self):
        log = torch._logging.getArtifactLogger("torch._dynamo", "compile_waits")
        with self.assertLogs(log, "DEBUG") as logged:
            self.wait_behind_a_compile()
        self.assertRegex(logged.output[0], r"waiter waited [\d.]+ s for holder")

    def test_later_waits_fetch_no_logger(self):
        """Ctrl-C in getLogger can keep logging's lock, and so hang every thread."""
        self.wait_behind_a_compile()
        torch._dynamo.reset()
        with mock.patch("logging.getLogger", wraps=logging.getLogger) as fetch:
            self.wait_behind_a_compile()
        self.assertNotIn(mock.call("torch._dynamo.__compile_waits"), fetch.mock_calls)

    def test_wait_is_a_range_in_the_profiler(self):
        def profiled():
            with torch.profiler.profile() as profile:
                compile_and_call()
            return [event.name for event in profile.events()]

        self.assertIn("compile_lock wait", self.wait_behind_a_compile(profiled))

    def test_long_wait_names_the_holder_once(self):
        from torch.utils import _compile_waits

        log = torch._logging.getArtifactLogger("torch._dynamo", "compile_waits")
        warned = threading.Event()
        with (
            mock.patch.object(_compile_waits, "WARN_AFTER_SECONDS", 0),
            mock.patch.object(
                log, "warning", side_effect=lambda *_: warned.set()
            ) as warn,
        ):
            self.wait_behind_a_compile(until=lambda: warned.wait(TIMEOUT))
        ((text, *values),) = (call.args for call in warn.call_args_list)
        self.assertRegex(
            text % tuple(values), r"(?s)waiter has waited.*holder.*in backend"
        )


class BackwardThreadTests(ThreadTestCase):
    def loss(self, device, fn=lambda x: (x * 2).sum()):
        """A loss, and the threads that its backward passes have run on."""
        leaf, threads = torch.ones(4, device=device, requires_grad=True), []
        leaf.register_hook(lambda grad: threads.append(threading.get_ident()))
        return fn(leaf), threads

    @needs_devices(1)
    def test_first_backward_does_not_hold_up_its_device(self, devices):
        compiled = torch.compile(lambda x: x.sin().sum(), backend="aot_eager")
        cold, _ = self.loss(devices[0], lambda x: compiled(x) * 3)
        eager, _ = self.loss(devices[0])
        gate = Gate()
        other = torch.compile(lambda x: x.cos(), backend=gate.backend)
        compiling = self.start(lambda: other(torch.ones(4)), gate)
        waiting = Worker(cold.backward).settle()
        Worker(eager.backward).result(DEADLOCK_TIMEOUT)
        gate.open()
        compiling.result()
        waiting.result()

    @needs_devices(1)
    def test_backward_that_skips_the_cold_graph_does_not_wait(self, devices):
        compiled = torch.compile(lambda x: x.sin().sum(), backend="aot_eager")
        head = torch.ones((), device=devices[0], requires_grad=True)
        loss, _ = self.loss(devices[0], lambda x: compiled(x) * head)
        self.during_compile(lambda: torch.autograd.grad(loss, head))

    @needs_devices(1)
    def test_backward_passes_keep_their_device_thread(self, devices):
        compiled = torch.compile(lambda x: x.sin().sum(), backend="aot_eager")
        cold, cold_threads = self.loss(devices[0], compiled)
        eager, eager_threads = self.loss(devices[0])
        eager.backward()
        cold.backward()
        warm, warm_threads = self.loss(devices[0], compiled)
        warm.backward()
        threads = eager_threads + cold_threads + warm_threads
        self.assertNotIn(threading.get_ident(), threads)

    @needs_devices(1)
    def test_holders_backward_stays_off_device_threads(self, devices):
        loss, threads = self.loss(devices[0])
        in_backend(loss.backward)
        self.assertEqual(threads, [threading.get_ident()], "may need a device thread")


class DuplicateBackwardTests(ThreadTestCase):
    def check_one_backward_compile(self, devices):
        gate, compiles = Gate(), []
        backend = with_backward_hook(lambda: (compiles.append(1), gate.hold()))
        compiled = torch.compile(lambda x: x.sin().sum(), backend=backend)
        x, y = (torch.ones(4, device=d, requires_grad=True) for d in devices)

        def backward(loss):
            def run():
                # A device's one thread would serialize the two passes.
                with torch.autograd.set_multithreading_enabled(False):
                    loss.backward()

            return run

        self.during(backward(compiled(x)), gate, backward(compiled(y)), may_wait=True)
        self.assertEqual([x.grad, y.grad], [x.cos(), y.cos()])
        self.assertEqual(len(compiles), 1, "duplicate compiles")

    def test_threads_share_one_backward_compile(self):
        self.check_one_backward_compile(["cpu", "cpu"])

    @needs_devices(1)
    def test_threads_share_one_backward_compile_on_a_device(self, devices):
        self.check_one_backward_compile(devices * 2)

    def test_backward_compile_takes_its_turn(self):
        seen = []
        backend = with_backward_hook(lambda: seen.append(in_thread(try_lock)))
        x = torch.ones(4, requires_grad=True)
        torch.compile(lambda x: x.sin().sum(), backend=backend)(x).backward()
        self.assertEqual(seen, [False], "compiled without the lock")

    def test_warm_backward_does_not_wait(self):
        compiled = torch.compile(lambda x: x.sin().sum(), backend="aot_eager")
        x = torch.ones(4, requires_grad=True)
        compiled(x).backward()
        self.during_compile(compiled(x).backward)
        self.assertEqual(x.grad, 2 * x.cos())


if __name__ == "__main__":
    from torch._dynamo.test_case import run_tests

    run_tests()
