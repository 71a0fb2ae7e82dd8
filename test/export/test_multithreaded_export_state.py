# Owner(s): ["oncall: export"]

import io
import math
import unittest

from thread_test_utils import (
    check_private_flag,
    CountingBackend,
    FX_ERROR,
    Gate,
    Hooked,
    in_thread,
    inside_trace,
    ThreadTestCase,
    warm_function,
)

import torch
import torch._inductor.config
from torch._export import non_strict_utils
from torch.utils._pytree import register_pytree_node


def export(model):
    return torch.export.export(model, (torch.ones(4),), strict=False)


def inside_export(fn):
    results = []
    model = Hooked(lambda: results.append(fn()))
    torch.export.export(model, (torch.ones(4),), strict=False)
    return results[0]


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


@unittest.skipUnless(
    hasattr(non_strict_utils, "_override_builtin_ops"), "export leaves builtins alone"
)
class ExportBuiltinTests(ThreadTestCase):
    def test_pow_during_other_threads_export(self):
        self.assertIs(type(self.during_export(lambda: math.pow(2, 3))), float)

    def test_max_during_other_threads_export(self):
        small, large = torch.zeros(()), torch.ones(())
        self.assertIs(self.during_export(lambda: max(small, large)), large)

    def test_exporting_thread_keeps_the_overrides(self):
        class Model(torch.nn.Module):
            def forward(self, x):
                return max(x, -x)

        x = torch.tensor([1.0, -2.0, 3.0, -4.0])
        self.assertEqual(export(Model()).module()(x), x.abs())


class ExportLoadTests(ThreadTestCase):
    def test_two_loads_can_overlap(self):
        class Box:
            def __init__(self, content):
                self.content = content

        class Model(torch.nn.Module):
            def forward(self, x):
                return Box(x.sin())

        gates = []
        register_pytree_node(
            Box,
            lambda box: ([box.content], None),
            lambda leaves, context: Box(*leaves),
            serialized_type_name="test_multithreaded_tracing.Box",
            to_dumpable_context=lambda context: "",
            from_dumpable_context=lambda text: gates[0].hold() if gates else None,
        )
        file = io.BytesIO()
        torch.export.save(export(Model()), file)

        def load():
            return torch.export.load(io.BytesIO(file.getvalue()))

        gates.append(Gate())
        x = torch.randn(4)
        for program in self.during(load, gates[0], load, may_wait=True):
            self.assertEqual(program.module()(x).content, x.sin())


if __name__ == "__main__":
    from torch._dynamo.test_case import run_tests

    run_tests()
