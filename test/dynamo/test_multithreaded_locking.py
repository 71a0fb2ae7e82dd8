# Owner(s): ["module: dynamo"]

import importlib
import io
import os
import pathlib
import sys
import tempfile
import unittest
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

from functorch.compile import make_boxed_func
from thread_test_utils import (
    CountingBackend,
    Gate,
    in_thread,
    on_autograd_thread,
    ThreadTestCase,
    Worker,
)

import torch
from torch._dynamo import convert_frame
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import get_metrics_context


# For the last, short step of a test that deadlocks without its fix.
DEADLOCK_TIMEOUT = 20


def try_lock():
    acquired = convert_frame.compile_lock.acquire(blocking=False)
    if acquired:
        convert_frame.compile_lock.release()
    return acquired


def compile_and_call():
    return torch.compile(lambda x: x.cos(), backend="eager")(torch.ones(4))


def with_backward_hook(hook):
    def forward_compiler(gm, example_inputs):
        return make_boxed_func(gm.forward)

    def backward_compiler(gm, example_inputs):
        hook()
        return make_boxed_func(gm.forward)

    return aot_autograd(fw_compiler=forward_compiler, bw_compiler=backward_compiler)


class CompileLockTests(ThreadTestCase):
    def test_is_reentrant_and_excludes_other_threads(self):
        with convert_frame.compile_lock:
            self.assertTrue(try_lock())
            self.assertFalse(in_thread(try_lock))
            with self.assertRaisesRegex(RuntimeError, "un-acquired"):
                in_thread(convert_frame.compile_lock.release)
        self.assertTrue(in_thread(try_lock))

    def test_autograd_thread_works_under_the_holder(self):
        with convert_frame.compile_lock:
            self.assertTrue(on_autograd_thread(try_lock), "would deadlock")
            self.assertEqual(on_autograd_thread(compile_and_call), torch.ones(4).cos())

    def test_autograd_thread_does_not_work_under_another_holder(self):
        with convert_frame.compile_lock:
            self.assertFalse(in_thread(lambda: on_autograd_thread(try_lock)))

    def test_holders_backward_stays_off_device_threads(self):
        seen = []
        device = "cuda" if torch.cuda.is_available() else "cpu"
        leaf = torch.ones((), device=device, requires_grad=True)
        leaf.register_hook(
            lambda grad: seen.append(torch._C._is_multithreading_enabled())
        )
        with convert_frame.compile_lock:
            (leaf * 2).backward()
        (leaf * 2).backward()
        self.assertEqual(seen, [False, True], "may need a device thread")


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
        with convert_frame.compile_lock:
            self.assertTrue(self.run_in_child(lambda: not in_thread(try_lock)))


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


class DuplicateCompileTests(ThreadTestCase):
    def call_together(self, calls, gate):
        workers = [self.start(calls[0], gate)]
        workers += [Worker(call).settle() for call in calls[1:]]
        gate.open()
        return [worker.result() for worker in workers]

    def test_threads_share_one_compile(self):
        gate, x = Gate(), torch.ones(4)
        backend = CountingBackend(gate.backend)
        compiled = torch.compile(lambda x: x.sin(), backend=backend)
        results = self.call_together([lambda: compiled(x)] * 12, gate)
        self.assertEqual(results, [x.sin()] * 12)
        self.assertEqual(backend.compiles, 1, "duplicate compiles")

        # Sharing has used up none of the recompile limit.
        for dtype in (torch.float64, torch.float16, torch.bfloat16, torch.int32):
            compiled(x.to(dtype))
        self.assertEqual((backend.compiles, backend.runs), (5, 16))

    def test_threads_share_the_compile_after_a_graph_break(self):
        gate, x = Gate(), torch.ones(4)
        backend = CountingBackend(gate.backend)

        @torch.compile(backend=backend)
        def fn(x):
            torch._dynamo.graph_break()
            return x.cos()

        self.assertEqual(self.call_together([lambda: fn(x)] * 3, gate), [x.cos()] * 3)
        self.assertEqual((backend.compiles, backend.runs), (1, 3), "duplicate compiles")

    def test_other_inputs_get_their_own_compile(self):
        gate, x = Gate(), torch.ones(1)
        backend = CountingBackend(gate.backend)
        scale = torch.compile(lambda x, n: x * n, backend=backend, dynamic=False)
        calls = [lambda n=n: scale(x, n).item() for n in (2, 3, 2, 3)]
        self.assertEqual(self.call_together(calls, gate), [2, 3, 2, 3])
        self.assertEqual([call() for call in calls], [2, 3, 2, 3])
        self.assertEqual(backend.compiles, 2, "duplicate compiles")

    def test_other_backends_get_their_own_compile(self):
        def fn(x):
            return x.sin()

        gate, x = Gate(), torch.ones(4)
        backends = CountingBackend(gate.backend), CountingBackend()
        compiled = [torch.compile(fn, backend=backend) for backend in backends]
        self.call_together([lambda fn=fn: fn(x) for fn in compiled], gate)
        self.assertEqual([(b.compiles, b.runs) for b in backends], [(1, 1), (1, 1)])

    def test_nothing_is_shared_across_a_reset(self):
        gate, x = Gate(), torch.ones(4)
        backend = CountingBackend(gate.backend)
        compiled = torch.compile(lambda x: x.sin(), backend=backend)
        self.call_together([lambda: compiled(x)] * 2, gate)
        compiles = backend.compiles
        torch._dynamo.reset()
        compiled(x)
        self.assertEqual(backend.compiles, compiles + 1)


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

    @unittest.skipUnless(torch.cuda.is_available(), "needs a GPU")
    def test_threads_share_one_cuda_backward_compile(self):
        self.check_one_backward_compile(["cuda", "cuda"])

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


class MetricsContextTests(ThreadTestCase):
    def test_other_threads_compile_is_not_in_progress_here(self):
        seen = self.during_compile(lambda: get_metrics_context().in_progress())
        self.assertFalse(seen, "the metrics context is shared")


class NonrecursiveDisableTests(ThreadTestCase):
    def test_warm_call_during_other_threads_compile(self):
        backend = CountingBackend()

        def inner(x):
            return x.cos()

        @torch._dynamo.disable(recursive=False)
        def skipped(x):
            return inner(x.sin())

        gate, x = Gate(), torch.ones(4)
        warm = torch.compile(lambda x: skipped(x), backend=backend)
        cold = torch.compile(lambda x: x.tan(), backend=gate.backend)
        warm(x)
        _, result = self.during(lambda: cold(x), gate, lambda: warm(x))
        self.assertEqual(result, x.sin().cos())
        # Only inner is compiled, and it runs compiled both times.
        self.assertEqual((backend.compiles, backend.runs), (1, 2))


class WorkerShutdownTests(ThreadTestCase):
    def test_pool_has_stopped_before_its_process_exits(self):
        from torch._inductor.compile_worker import subproc_pool

        if not hasattr(subproc_pool, "SubprocKind"):
            self.skipTest("the pool is never restarted")
        main = subproc_pool.SubprocMain(
            subproc_pool.SubprocPickler(),
            subproc_pool.SubprocKind.FORK,
            1,
            io.BytesIO(),
            io.BytesIO(),
        )
        pool = main.pool = ProcessPoolExecutor(1)
        with mock.patch.object(pool, "shutdown", wraps=pool.shutdown) as shutdown:
            main.main()  # Its input ends at once, as when the user's process exits.
        self.assertTrue(shutdown.call_args.kwargs.get("wait", True), "did not wait")


if __name__ == "__main__":
    from torch._dynamo.test_case import run_tests

    run_tests()
