# Owner(s): ["module: fx"]

import gc
import math
import unittest
from unittest import mock

from functorch.compile import make_boxed_func
from thread_test_utils import (
    check_private_flag,
    CountingBackend,
    FX_ERROR,
    Gate,
    Hooked,
    in_pool,
    in_thread,
    inside_trace,
    on_autograd_thread,
    ThreadTestCase,
    warm_function,
)

import torch
import torch._inductor.config
import torch.fx.traceback as fx_traceback
from torch._dynamo import config
from torch.fx import _symbolic_trace, symbolic_trace
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.proxy_tensor import make_fx


LEAF_CALL = ["placeholder", "call_module", "output"]


def operations(gm):
    return [node.op for node in gm.graph.nodes]


def module_methods():
    return [vars(torch.nn.Module)[name] for name in ("__call__", "__getattr__")]


def export(model):
    return torch.export.export(model, (torch.ones(4),), strict=False)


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


class TakingTurnsTests(ThreadTestCase):
    def overlap(self, run):
        gates = Gate(), Gate()
        a, b = (Hooked(gate.hold) for gate in gates)
        methods = module_methods()
        results = self.crossed(lambda: run(a), gates[0], lambda: run(b), gates[1])
        self.assertTrue(module_methods() == methods, "nn.Module was left patched")
        return zip((a, b), results)

    def test_two_symbolic_traces(self):
        for _, gm in self.overlap(symbolic_trace):
            self.assertEqual(operations(gm), LEAF_CALL)

    def test_tracer_made_during_other_threads_trace_wraps_math(self):
        tracer = self.during_trace(torch.fx.Tracer, may_wait=True)
        graph = tracer.trace(lambda x: math.sqrt(x))
        self.assertEqual([node.target for node in graph.nodes][1], math.sqrt)

    def test_two_make_fx_traces(self):
        x = torch.ones(4)
        for model, gm in self.overlap(lambda model: make_fx(model)(x)):
            self.assertEqual(gm(x), model(x))

    def test_two_exports(self):
        def state():
            return torch.backends.cudnn.enabled, torch.backends.mkldnn.enabled, max

        before, x = state(), torch.ones(4)
        for model, program in self.overlap(export):
            self.assertEqual(program.module()(x), model(x))
        self.assertTrue(state() == before)

    def test_two_inductor_compiles(self):
        gates, x = (Gate(), Gate()), torch.randn(4, 4)

        def compile_product(gate):
            def hold(x):
                if proxy_tensor.get_proxy_mode() is not None:
                    gate.hold()
                return x

            graph = torch.fx.Graph()
            held = graph.call_function(hold, (graph.placeholder("x"),))
            graph.output((graph.call_function(torch.mm, (held, held)),))
            gm = torch.fx.GraphModule(torch.nn.Module(), graph)
            with torch._functorch.config.patch(enable_autograd_cache=False):
                return torch._inductor.compile(gm, [x], {"compile_threads": 1})

        first, second = (lambda gate=gate: compile_product(gate) for gate in gates)
        for compiled in self.crossed(first, gates[0], second, gates[1]):
            self.assertEqual(compiled(x)[0], x @ x)

    def test_compile_leaves_other_threads_trace_alone(self):
        entered, tracing, compiling = Gate(), Gate(), Gate()
        hold = entered.in_call()

        @torch.compile(backend=compiling.backend)
        def fn(x):
            hold()
            return x.sin()

        caller = self.start(lambda: fn(torch.ones(4)), entered)
        tracer = self.start(lambda: symbolic_trace(Hooked(tracing.hold)), tracing)
        entered.open()
        caller.settle()
        tracing.open()
        traced = operations(tracer.result())
        compiling.open()
        caller.join()
        self.assertEqual(traced, LEAF_CALL, "traced into the leaf module")
        self.assertEqual(caller.result(), torch.ones(4).sin())

    def test_aot_function_runs_outside_of_its_turn(self):
        def compiler(gm, example_inputs):
            return make_boxed_func(lambda x: gate.hold() or gm(x))

        gate, x = Gate(), torch.ones(4)
        fn = torch._functorch.aot_autograd.aot_function(torch.sin, compiler)
        result, _ = self.during(
            lambda: fn(x), gate, lambda: make_fx(lambda x: x + 1)(x)
        )
        self.assertEqual(result, x.sin())


class ModulePatchTests(ThreadTestCase):
    def test_eager_module_during_other_threads_trace(self):
        model, x = torch.nn.Linear(4, 4), torch.ones(4)
        self.assertEqual(self.during_trace(lambda: model(x)), model(x))

    def test_parameter_during_other_threads_trace_of_its_module(self):
        gate = Gate()
        model = Hooked(gate.hold)
        gm, weight = self.during(
            lambda: symbolic_trace(model), gate, lambda: model.linear.weight
        )
        self.assertIs(type(weight), torch.nn.Parameter)
        self.assertEqual(operations(gm), LEAF_CALL)

    def test_guards_on_module_methods_pass(self):
        class Layer(torch.nn.Linear):
            def __call__(self, x):
                return super().__call__(x).relu()

            def __getattr__(self, name):
                return super().__getattr__(name)

        layer, backend, x = Layer(4, 4), CountingBackend(), torch.ones(4)
        compiled = torch.compile(lambda x: layer(x), backend=backend, fullgraph=True)
        expected = compiled(x)
        for during in (self.during_compile, self.during_trace, self.during_export):
            self.assertEqual(during(lambda: compiled(x)), expected)
        self.assertEqual((backend.compiles, backend.runs), (1, 4))

    def test_make_fx_inside_a_trace_keeps_its_module_calls(self):
        inner, x = torch.nn.Linear(4, 4), torch.ones(4)
        graphs = []
        gm = symbolic_trace(Hooked(lambda: graphs.append(make_fx(inner)(x))))
        self.assertEqual(operations(gm), LEAF_CALL)
        self.assertEqual(graphs[0](x), inner(x))

    def test_trace_follows_forward_into_a_pool(self):
        class Model(torch.nn.Linear):
            def forward(self, x):
                return in_pool(lambda: self.dropout(x))

        model = Model(4, 4)
        model.dropout = torch.nn.Dropout()
        self.assertEqual(operations(symbolic_trace(model)), LEAF_CALL)

    def test_traced_code_can_wrap_the_call_and_put_it_back(self):
        def wrap_and_restore():
            saved = torch.nn.Module.__call__
            torch.nn.Module.__call__ = lambda *args: saved(*args)
            torch.nn.Module.__call__ = saved

        methods = module_methods()
        self.assertEqual(
            operations(symbolic_trace(Hooked(wrap_and_restore))), LEAF_CALL
        )
        self.assertTrue(module_methods() == methods)


class MakeFxPatchTests(ThreadTestCase):
    def test_compile_does_not_touch_the_class(self):
        seen = self.during_compile(module_methods)
        self.assertTrue(seen == module_methods(), "nn.Module was patched")


class LiveGlobalsTests(ThreadTestCase):
    def test_global_is_added_during_the_search(self):
        scope = {"first": len, "second": len}

        def add_one(value):
            if value is len:
                in_thread(lambda: scope.update(added=1))
            return callable(value)

        tracing = torch.fx._symbolic_trace
        with mock.patch.object(tracing, "callable", add_one, create=True):
            traced = torch.fx.symbolic_trace(eval("lambda x: x + 1", scope))
        self.assertEqual((traced(1), scope["added"]), (2, 1))

    def test_global_is_added_in_each_garbage_collection(self):
        # Before Python 3.12 one can start inside list(scope.items()), and run any code.
        scope = {f"name{number}": number for number in range(10_000)}

        def add_one(phase, info):
            scope[f"name{len(scope)}"] = None

        gc.callbacks.append(add_one)
        self.addCleanup(gc.callbacks.remove, add_one)
        traced = torch.fx.symbolic_trace(eval("lambda x: x + 1", scope))
        self.assertEqual(traced(1), 2)


class CurrentTracerTests(ThreadTestCase):
    def test_other_threads_tracer_is_not_current(self):
        seen = self.during_compile(lambda: proxy_tensor._CURRENT_MAKE_FX_TRACER)
        self.assertIsNone(seen, "the tracer leaked")


class GraphModuleModeTests(ThreadTestCase):
    def test_module_built_during_other_threads_compile_is_not_lazy(self):
        from torch.fx._lazy_graph_module import _get_graph_module_cls

        self.assertIs(self.during_compile(_get_graph_module_cls), torch.fx.GraphModule)

    def test_module_built_during_other_threads_compile_can_be_compiled(self):
        graph, backend = symbolic_trace(lambda x: x.sin()).graph, CountingBackend()
        gm = self.during_compile(lambda: torch.fx.GraphModule(torch.nn.Module(), graph))

        # Skipping the caller leaves it to Dynamo to pick up the frame of forward.
        @torch.compiler.disable(recursive=False)
        def call(x):
            return gm.forward(x)

        torch.compile(lambda x: call(x), backend=backend)(torch.ones(4))
        self.assertEqual(backend.runs, 1, "the call ran uncompiled")


class NodeMetaTests(ThreadTestCase):
    def test_stack_trace_stays_in_its_thread(self):
        gate = Gate()

        def mark():
            with fx_traceback.preserve_node_meta():
                fx_traceback.set_stack_trace(["from the other thread"])
                gate.hold()

        _, gm = self.during(mark, gate, lambda: symbolic_trace(lambda x: x + 1))
        self.assertNotIn("from the other thread", str([n.meta for n in gm.graph.nodes]))

    @unittest.skipUnless(hasattr(fx_traceback, "annotate"), "needs annotate")
    def test_annotations_can_overlap(self):
        gates = Gate(), Gate()

        def annotate(index):
            with fx_traceback.annotate({"index": index}):
                gates[index].hold()
                return fx_traceback.get_current_meta().get("custom")

        seen = self.crossed(
            lambda: annotate(0), gates[0], lambda: annotate(1), gates[1]
        )
        self.assertEqual(seen, ({"index": 0}, {"index": 1}), "an annotation leaked")

    def test_meta_follows_backward(self):
        with fx_traceback.preserve_node_meta():
            fx_traceback.set_stack_trace(["mine"])
            self.assertEqual(on_autograd_thread(fx_traceback.format_stack), ["mine"])
        self.assertNotIn("stack_trace", fx_traceback.get_current_meta())

    def test_reading_the_state_does_not_break_the_graph(self):
        def fn(x):
            return x + 1 if fx_traceback.has_preserved_node_meta() else x - 1

        if "torch.fx.traceback" not in torch._dynamo.trace_rules.MOD_INLINELIST:
            self.skipTest("Dynamo does not trace torch.fx.traceback")
        compiled = torch.compile(fn, backend="eager", fullgraph=True)
        self.assertEqual(compiled(torch.ones(1)), torch.zeros(1))

    def test_compiled_code_can_preserve_node_meta(self):
        def fn(x):
            with fx_traceback.preserve_node_meta():
                return x + 1

        if "torch.fx.traceback" not in torch._dynamo.trace_rules.MOD_INLINELIST:
            self.skipTest("Dynamo does not trace torch.fx.traceback")
        compiled = torch.compile(fn, backend="eager", fullgraph=True)
        self.assertEqual(compiled(torch.zeros(1)), torch.ones(1))


class CodegenTests(ThreadTestCase):
    def test_first_calls_can_overlap(self):
        gates = [Gate(), Gate()]
        unreached = list(gates)

        class Three(int):
            def __repr__(self):
                if unreached:
                    unreached.pop(0).hold()
                return "3"

        graph = torch.fx.Graph()
        x = graph.placeholder("x")
        twice = graph.call_function(torch.mul, (x, 2))
        thrice = graph.call_function(torch.mul, (x, Three(3)))
        graph.output(graph.call_function(torch.add, (twice, thrice)))
        # It is up to the namespace of each generated source to tell them apart.
        thrice.name = twice.name
        gm = _LazyGraphModule({}, graph)

        def call():
            return gm(torch.ones(())).item()

        results = self.crossed(call, gates[0], call, gates[1])
        self.assertTrue(results == (5, 5), f"the code is corrupt: {results}")

    def test_parent_gets_its_code_during_a_submodules_first_call(self):
        gate, from_graphmodule = Gate(), _LazyGraphModule.from_graphmodule
        parent = from_graphmodule(symbolic_trace(lambda x: x))
        child = parent.child = from_graphmodule(symbolic_trace(lambda x: x + 1))
        recompile = child.real_recompile
        child.real_recompile = lambda: recompile() or gate.hold()
        result, _ = self.during(lambda: child(1), gate, parent.real_recompile)
        self.assertEqual(result, 2)


if __name__ == "__main__":
    from torch._dynamo.test_case import run_tests

    run_tests()
