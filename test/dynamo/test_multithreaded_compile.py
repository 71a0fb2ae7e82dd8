# Owner(s): ["module: dynamo"]

import contextlib
import contextvars
import os
import pickle
import subprocess
import sys
import textwrap
import unittest
from unittest import mock

from thread_test_utils import (
    CountingBackend,
    Gate,
    Hooked,
    in_thread,
    on_autograd_thread,
    ThreadTestCase,
    Worker,
)

import torch
from torch._dynamo import config
from torch._inductor.utils import fresh_inductor_cache
from torch.fx import _symbolic_trace, symbolic_trace
from torch.nn.attention.flex_attention import create_block_mask, flex_attention


FX_ERROR = "using FX to symbolically trace a dynamo-optimized function"


def warm_function():
    backend = CountingBackend()
    compiled = torch.compile(lambda x: x.sin(), backend=backend)
    compiled(torch.ones(4))
    backend.runs = 0
    return lambda x=torch.ones(4): compiled(x), backend  # noqa: B008


def inside_trace(fn):
    results = []
    symbolic_trace(Hooked(lambda: results.append(fn())))
    return results[0]


def inside_export(fn):
    results = []
    model = Hooked(lambda: results.append(fn()))
    torch.export.export(model, (torch.ones(4),), strict=False)
    return results[0]


def check_private_flag(test, module, name, query, while_set):
    def check(expected):
        scope = {}
        exec(f"from {module.__name__} import {name} as imported", scope)
        for value in (getattr(module, name), scope["imported"], query()):
            test.assertIs(value, expected)

    check(False)
    while_set(lambda: check(True))
    with mock.patch.object(module, name, True):
        with mock.patch(f"{module.__name__}.{name}", False):
            check(False)
        check(True)
    check(False)
    for value in (True, False):
        setattr(module, name, value)
        check(value)


class ThreadLocalVarTests(ThreadTestCase):
    def setUp(self):
        super().setUp()
        from torch.utils import _thread_local

        self.module = _thread_local
        self.var = _thread_local.ThreadLocalVar("default")

    def override(self, value):
        stack = contextlib.ExitStack()
        stack.callback(self.module.override({self.var: value}))
        return stack

    def test_value_belongs_to_its_thread(self):
        with self.override("mine"):
            context = contextvars.copy_context()
            self.assertEqual(in_thread(lambda: context.run(self.var.get)), "default")
            self.assertEqual(self.var.get(), "mine")

    def test_setting_the_default_back_leaves_no_trace(self):
        self.var.set("mine")
        self.var.set("default")
        self.assertFalse(self.var.holders)

    def test_assign_is_process_wide_outside_an_override(self):
        with self.override("mine"):
            self.var.assign("still mine")
            self.assertEqual(in_thread(self.var.get), "default")
        self.var.assign("shared")
        self.assertEqual(in_thread(self.var.get), "shared")

    def test_value_follows_backward_and_ends_with_it(self):
        with self.override("mine"):
            self.assertEqual(on_autograd_thread(self.var.get), "mine")
        self.assertEqual(on_autograd_thread(self.var.get), "default")

    def test_hook_can_change_and_restore_its_callers_value(self):
        def toggle(grad):
            self.var.set("default")
            self.assertEqual(self.var.get(), "default")
            self.var.set("mine")

        leaf = torch.ones((), requires_grad=True)
        leaf.register_hook(toggle)
        with self.override("mine"):
            (leaf * 2).backward()
            self.assertEqual(self.var.get(), "mine")

    def test_backward_does_not_leak_or_steal_a_reference(self):
        value = object()
        references = sys.getrefcount(value)
        with self.override(value):
            for _ in range(3):
                on_autograd_thread(lambda: None)
        self.assertEqual(sys.getrefcount(value), references)

    def test_module_with_thread_local_globals_can_be_pickled(self):
        module = type(sys)("module_for_thread_local_test")
        with mock.patch.dict(sys.modules, {module.__name__: module}):
            self.module.thread_local_globals(module.__name__, flag=self.var)
            self.assertIs(pickle.loads(pickle.dumps(module)), module)
            self.assertEqual(module.flag, "default")

    def test_compiled_code_can_import_from_a_module_with_thread_local_globals(self):
        def fn(x):
            from torch.compiler import is_compiling
            from torch.fx._symbolic_trace import is_fx_tracing

            return x + 1 if is_compiling() and not is_fx_tracing() else x

        compiled = torch.compile(fn, backend="eager", fullgraph=True)
        self.assertEqual(compiled(torch.zeros(2)), torch.ones(2))

    @unittest.skipUnless(torch.cuda.is_available(), "needs a GPU")
    def test_value_reaches_device_thread(self):
        seen = []
        leaf = torch.ones((), device="cuda", requires_grad=True)
        leaf.register_hook(lambda grad: seen.append(self.var.get()))
        with self.override("mine"):
            (leaf * 2).backward()
        self.assertEqual(seen, ["mine"])


class FxTracingFlagTests(ThreadTestCase):
    def test_flag_is_false_during_other_threads_trace(self):
        seen = self.during_trace(_symbolic_trace.is_fx_tracing)
        self.assertFalse(seen, "the flag leaked")

    def test_warm_call_during_other_threads_trace(self):
        call, backend = warm_function()
        self.assertEqual(self.during_trace(call), torch.ones(4).sin())
        self.assertEqual((backend.compiles, backend.runs), (1, 1))

    def test_warm_call_during_other_threads_compile(self):
        call, backend = warm_function()
        self.assertEqual(self.during_compile(call), torch.ones(4).sin())
        self.assertEqual((backend.compiles, backend.runs), (1, 1))

    def test_warm_call_stays_compiled_with_the_error_off(self):
        call, backend = warm_function()
        self.during_trace(config.patch(error_on_nested_fx_trace=False)(call))
        self.assertEqual(backend.runs, 1, "the call ran uncompiled")

    def test_tracing_a_compiled_function_raises(self):
        compiled = torch.compile(lambda x: x.sin(), backend="eager")

        def trace():
            self.assertExpectedRaisesInline(
                RuntimeError,
                lambda: symbolic_trace(lambda x: compiled(x)),
                """Detected that you are using FX to symbolically trace a dynamo-optimized function. This is not supported at the moment.""",  # noqa: E501
            )

        trace()
        compiled(torch.ones(4))
        in_thread(trace)

    def test_error_is_not_hidden_by_other_threads_eager_operator(self):
        from torch._higher_order_ops.utils import _set_compilation_env

        call, _ = warm_function()
        gate = Gate()

        def operator():
            with _set_compilation_env():
                gate.hold()

        def traced():
            worker = self.start(operator, gate)
            try:
                call()
            finally:
                gate.open()
                worker.result()

        with self.assertRaisesRegex(RuntimeError, FX_ERROR):
            inside_trace(traced)

    def test_error_off_traces_through_the_function(self):
        compiled = torch.compile(lambda x: x.sin(), backend="eager")
        with config.patch(error_on_nested_fx_trace=False):
            gm = symbolic_trace(lambda x: compiled(x))
        self.assertExpectedInline(
            gm.code.strip(),
            """\
def forward(self, x):
    sin = x.sin();  x = None
    return sin""",
        )

    @unittest.skipUnless(
        hasattr(config, "force_compile_during_fx_trace"), "needs the option"
    )
    def test_force_compile_during_fx_trace(self):
        call, backend = warm_function()
        with config.patch(force_compile_during_fx_trace=True):
            self.assertEqual(inside_trace(call), torch.ones(4).sin())
        self.assertEqual(backend.runs, 1)

    @unittest.skipUnless(
        hasattr(_symbolic_trace, "_is_fx_tracing_flag"), "needs the private flag"
    )
    def test_private_flag(self):
        query = _symbolic_trace.is_fx_tracing
        args = (self, _symbolic_trace, "_is_fx_tracing_flag", query, inside_trace)
        check_private_flag(*args)
        in_thread(lambda: check_private_flag(*args))

    def test_reading_the_flag_does_not_break_the_graph(self):
        def fn(x):
            flag = getattr(_symbolic_trace, "_is_fx_tracing_flag", False)
            return x + 1 if flag or _symbolic_trace.is_fx_tracing() else x - 1

        compiled = torch.compile(fn, backend="eager", fullgraph=True)
        self.assertEqual(compiled(torch.ones(1)), torch.zeros(1))


class CompilingFlagTests(ThreadTestCase):
    def test_is_compiling_during_other_threads_export(self):
        seen = self.during_export(torch.compiler.is_compiling)
        self.assertFalse(seen, "the flag leaked")

    def test_is_compiling_during_other_threads_compile(self):
        seen = self.during_compile(torch.compiler.is_compiling)
        self.assertFalse(seen, "the flag leaked")

    @unittest.skipUnless(hasattr(torch.compiler, "is_exporting"), "needs is_exporting")
    def test_is_exporting_during_other_threads_export(self):
        seen = self.during_export(torch.compiler.is_exporting)
        self.assertFalse(seen, "the flag leaked")

    def test_compile_during_other_threads_export_compiles(self):
        backend = CountingBackend()
        compiled = self.during_export(
            lambda: torch.compile(lambda x: x.exp(), backend=backend)
        )
        compiled(torch.ones(4))
        self.assertEqual(backend.runs, 1, "the call ran uncompiled")

    def test_warm_call_during_other_threads_export(self):
        call, backend = warm_function()
        self.during_export(call)
        self.assertEqual((backend.compiles, backend.runs), (1, 1))

    def test_error_is_not_hidden_by_other_threads_export(self):
        from torch._export import utils

        if not hasattr(utils, "_compiling_state_context"):
            self.skipTest("export sets the flags inline")
        call, _ = warm_function()
        gate = Gate()

        def export():
            with utils._compiling_state_context():
                gate.hold()

        def trace():
            with self.assertRaisesRegex(RuntimeError, FX_ERROR):
                inside_trace(call)

        self.during(export, gate, trace)

    @unittest.skipUnless(
        hasattr(torch.compiler, "_is_compiling_flag"), "needs the private flags"
    )
    def test_private_flags(self):
        for query in ("is_compiling", "is_exporting"):
            if hasattr(torch.compiler, query):
                fn = getattr(torch.compiler, query)
                args = (self, torch.compiler, f"_{query}_flag", fn, inside_export)
                check_private_flag(*args)
                in_thread(lambda args=args: check_private_flag(*args))

    def test_reading_the_flag_does_not_break_the_graph(self):
        def fn(x):
            getattr(torch.compiler, "_is_compiling_flag", False)
            return x + 1 if torch.compiler.is_compiling() else x - 1

        compiled = torch.compile(fn, backend="eager", fullgraph=True)
        self.assertEqual(compiled(torch.ones(1)), torch.full((1,), 2.0))


class DeviceGuardTests(ThreadTestCase):
    def test_process_survives_exit_of_first_compiling_thread(self):
        script = """
            import threading
            from unittest import mock

            import torch

            with mock.patch.object(torch._C, "_ensureCUDADeviceGuardSet", create=True) as ensure:
                import torch._dynamo
            assert not ensure.called and not torch.cuda.is_initialized()

            def train():
                torch.compiler.reset()
                x = torch.ones(4, requires_grad=True)
                torch.compile(lambda x: x.sin().sum(), backend="aot_eager")(x).backward()

            thread = threading.Thread(target=train)
            thread.start()
            thread.join()
            assert all(t.daemon for t in threading.enumerate()[1:])
            train()
        """  # noqa: E501
        done = subprocess.run(
            [sys.executable, "-c", textwrap.dedent(script)],
            # Has glibc overwrite freed memory, so that a use of it always crashes.
            env={
                **os.environ,
                "CUDA_VISIBLE_DEVICES": "",
                "MALLOC_PERTURB_": "165",
                "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0",
            },
            capture_output=True,
            text=True,
        )
        self.assertEqual(done.returncode, 0, f"exit {done.returncode}: {done.stderr}")


class FlexAttentionThreadTests(ThreadTestCase):
    """Three threads share compiled flex_attention: one is warm while two compile."""

    def run_job(self, places, backend, backward):
        gate = Gate()
        hold = gate.in_aot_trace()
        counting = CountingBackend(torch._dynamo.lookup_backend(backend))

        def attention(q, k, v, block_mask):
            return flex_attention(
                hold(q) if q.size(2) == 256 else q, k, v, None, block_mask
            )

        compiled = torch.compile(attention, backend=counting, dynamic=False)

        def make_step(place, length):
            device, stream = place
            mask = create_block_mask(
                lambda b, h, q, kv: q >= kv, 1, 1, length, length, device=device
            )
            data = torch.randn(3, 1, 2, length, 16, device=device)

            def step():
                with torch.cuda.stream(stream), torch.set_grad_enabled(backward):
                    inputs = [x.clone().requires_grad_(backward) for x in data]
                    out = compiled(*inputs, mask)
                    grads = torch.autograd.grad(out.sum(), inputs) if backward else ()
                    return [x.detach().cpu() for x in (out, *grads)]

            return step

        steps = [make_step(*args) for args in zip(places, (128, 256, 384))]
        for device, stream in places:
            if stream is not None:
                torch.cuda.synchronize(device)
        steps[0]()
        held = self.start(steps[1], gate)
        queued = Worker(steps[2]).settle()
        warm = Worker(steps[0]).settle()
        gate.open()
        for worker in (held, queued):
            worker.join()
        threaded = [worker.result() for worker in (warm, held, queued)]
        self.assertFalse(warm.waited_for_lock)
        self.assertEqual((counting.compiles, counting.runs), (3, 4))

        torch._dynamo.reset()
        self.assertEqual(threaded, [step() for step in steps])

    def run_cuda_job(self, devices):
        places = [(device, torch.cuda.Stream(device)) for device in devices]
        for backward in (False, True):
            torch._dynamo.reset()
            # A cache hit would skip the trace that holds the second thread.
            with self.subTest(backward=backward), fresh_inductor_cache():
                self.run_job(places, "inductor", backward)

    def test_cpu(self):
        self.run_job([("cpu", None)] * 3, "aot_eager", backward=False)

    @unittest.skipUnless(torch.cuda.is_available(), "needs a GPU")
    def test_cuda_one_stream_per_thread(self):
        self.run_cuda_job(["cuda:0"] * 3)

    @unittest.skipUnless(torch.cuda.device_count() >= 3, "needs three GPUs")
    def test_cuda_one_device_per_thread(self):
        self.run_cuda_job(["cuda:0", "cuda:1", "cuda:2"])


if __name__ == "__main__":
    from torch._dynamo.test_case import run_tests

    run_tests()
