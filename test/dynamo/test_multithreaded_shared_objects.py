# Owner(s): ["module: dynamo"]
"""Objects of the program that one thread changes while another compiles with them."""

import collections
import contextlib
import gc
import types
import unittest
import warnings
import weakref
from functools import partial
from unittest import mock

from thread_test_utils import (
    CountingBackend,
    Gate,
    in_started_thread,
    in_thread,
    ThreadTestCase,
    Worker,
)

import torch
from torch._dynamo import compiled_autograd
from torch._dynamo.comptime import comptime
from torch._dynamo.eval_frame import _debug_get_cache_entry_list
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.test_case import run_tests
from torch._dynamo.variables import ConstantVariable
from torch._subclasses.fake_tensor import FakeTensorMode


SCALE = 2
STALE = "ran a stale graph"


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class TracedValueTests(ThreadTestCase):
    def check(self, fn, change, **options):
        """Change something during the compile, and compare later calls with eager."""
        gate, x = Gate(), torch.arange(4.0)
        backend = CountingBackend(gate.backend)
        compiled = torch.compile(fn, backend=backend, **options)
        self.during(lambda: compiled(x), gate, change)
        for _ in range(2):
            self.assertEqual(compiled(x), fn(x), msg=STALE)
        self.assertEqual((backend.compiles, backend.runs), (2, 3))

    def test_eval(self):
        model = torch.nn.Sequential(torch.nn.Dropout(0.5))
        self.check(lambda x: model(x), model.eval)

    def check_constant(self, old, new):
        torch._dynamo.reset()
        h = Holder(value=old)
        self.check(
            lambda x: x + (1 if h.value == old else 2), lambda: setattr(h, "value", new)
        )

    def test_constants(self):
        for old, new in (2, 3), ("a", "bc"), (None, 1), ((1,), (2,)):
            self.check_constant(old, new)

    def test_global(self):
        self.addCleanup(globals().update, SCALE=2)
        self.check(lambda x: x * SCALE, lambda: globals().update(SCALE=3))

    def test_class_attribute(self):
        kind = type("Kind", (), {"factor": 2})
        h = kind()
        self.check(lambda x: x * h.factor, lambda: setattr(kind, "factor", 3))

    def test_attribute_that_hides_the_classes(self):
        h = type("Kind", (), {"factor": 2})()
        self.check(lambda x: x * h.factor, lambda: setattr(h, "factor", 3))

    def test_closure(self):
        factor = 2

        def scale(x):
            return x * factor

        def change():
            nonlocal factor
            factor = 3

        self.check(lambda x: scale(x), change)

    def test_type(self):
        h = Holder(value="a")
        self.check(
            lambda x: x + isinstance(h.value, str), lambda: setattr(h, "value", 1.5)
        )

    def test_function(self):
        h = Holder(act=lambda x: x + 1)
        self.check(lambda x: h.act(x), lambda: setattr(h, "act", lambda x: x - 1))

    @unittest.skipIf(torch.__version__ < "2.16", "methods are not guarded")
    def test_method(self):
        kind = type("Kind", (), {"step": lambda self, x: x + 1})
        h = kind()
        self.check(lambda x: h.step(x), lambda: setattr(kind, "step", lambda _, x: -x))

    def test_operator(self):
        h = Holder(act=torch.sin)
        self.check(lambda x: h.act(x), lambda: setattr(h, "act", torch.cos))

    def test_replaced_submodule(self):
        model = torch.nn.Sequential(torch.nn.Tanh())
        self.check(lambda x: model(x), lambda: setattr(model, "0", torch.nn.Sigmoid()))

    def test_appended_submodule(self):
        model = torch.nn.Sequential(torch.nn.Tanh())
        self.check(lambda x: model(x), lambda: model.append(torch.nn.Sigmoid()))

    def test_longer_list(self):
        h = Holder(steps=[1, 2])
        self.check(lambda x: x + sum(h.steps), lambda: h.steps.append(3))

    def test_new_key(self):
        h = Holder(terms={"a": 1})
        self.check(lambda x: x + sum(h.terms.values()), lambda: h.terms.update(b=2))

    def test_new_attribute(self):
        h = types.SimpleNamespace()
        self.check(lambda x: x + hasattr(h, "bias"), lambda: setattr(h, "bias", 1))

    def test_new_buffer(self):
        model = torch.nn.Module()
        self.check(
            lambda x: x + hasattr(model, "mask"),
            lambda: model.register_buffer("mask", torch.ones(1)),
        )

    def test_removed_attribute(self):
        h = Holder(bias=1)
        self.check(lambda x: x + getattr(h, "bias", 5), lambda: delattr(h, "bias"))

    def test_tensor_of_another_shape(self):
        h = Holder(table=torch.ones(2))
        self.check(
            lambda x: x * h.table.shape[0], lambda: setattr(h, "table", torch.ones(3))
        )

    def test_dicts_tensor_of_another_shape(self):
        tables = {"rotary": torch.ones(2)}
        self.check(
            lambda x: x * tables["rotary"].shape[0],
            lambda: tables.update(rotary=torch.ones(3)),
        )

    def test_dicts_tensor_is_replaced_until_its_address_could_come_again(self):
        tables = {"rotary": torch.ones(2)}
        first = id(tables["rotary"])

        def replace():
            for _ in range(100):
                if id(tables["rotary"]) != first or len(tables["rotary"]) == 2:
                    tables["rotary"] = torch.ones(3)

        self.check(lambda x: x * tables["rotary"].shape[0], replace)

    @unittest.skipIf(torch.__version__ >= "2.12", "stock may refuse such a backend")
    def test_backend_that_repacks_a_dicts_tensor_runs_once(self):
        weights, x = {"w": torch.ones(2, 3)}, torch.ones(2)

        def repack(gm, example_inputs):
            weights["w"].data = (weights["w"] / 2).t().contiguous().t()
            return lambda *args: [2 * y for y in gm(*args)]

        compiled = torch.compile(lambda x: x @ weights["w"], backend=repack)
        self.assertEqual(compiled(x), torch.full((3,), 2.0))

    def test_dicts_tensor_that_grows_during_each_attempt_of_a_compile(self):
        tables, x = {"rotary": torch.ones(2)}, torch.ones(1)

        def grow(gm, example_inputs):
            longer = torch.ones(min(len(tables["rotary"]) + 1, 6))
            in_thread(lambda: tables.update(rotary=longer))
            return gm.forward

        compiled = torch.compile(
            lambda x: x * tables["rotary"].shape[0], backend=grow, dynamic=False
        )
        # Where PyTorch's own check sees the last change, it refuses this call.
        with contextlib.suppress(AssertionError):
            compiled(x)
        self.assertEqual(compiled(x), x * 6, msg=STALE)

    def test_change_between_a_guards_read_and_its_place_in_the_tree(self):
        model, x = torch.nn.Module(), torch.ones(1)
        model.factor, model.helper = 2, Holder()
        find_place = GuardBuilder.get_guard_manager

        def change_first(builder, guard):
            if guard.name.endswith(".factor") and model.factor == 2:
                in_thread(lambda: setattr(model, "factor", 3))
            return find_place(builder, guard)

        compiled = torch.compile(lambda x: x * model.factor, backend="eager")
        with mock.patch.object(GuardBuilder, "get_guard_manager", change_first):
            compiled(x)
        self.assertEqual(model.factor, 3)
        self.assertEqual(compiled(x), x * 3, msg=STALE)

    def test_parameter_set_to_none(self):
        layer = torch.nn.Linear(4, 4)
        self.check(lambda x: layer(x), lambda: setattr(layer, "bias", None))

    def test_dtype(self):
        layer = torch.nn.Linear(4, 4)
        self.check(lambda x: x.to(layer.weight.dtype), layer.double)

    def test_requires_grad(self):
        layer = torch.nn.Linear(4, 4).requires_grad_(False)
        self.check(lambda x: layer(x) * layer.bias.requires_grad, layer.requires_grad_)

    def test_change_during_tracing(self):
        h, x = Holder(factor=2), torch.ones(1)

        def change(_):
            in_thread(lambda: setattr(h, "factor", 3))

        @torch.compile(backend="eager")
        def fn(x):
            y = x * h.factor
            comptime(change)
            return y

        fn(x)
        self.assertEqual(fn(x), x * 3, msg=STALE)

    def test_switch_during_every_compile_leaves_a_graph_for_each_value(self):
        model, x = torch.nn.Dropout(1.0), torch.ones(4)

        def switch(gm, example_inputs):
            in_thread(lambda: model.train(not model.training))
            return gm.forward

        backend = CountingBackend(switch)
        compiled = torch.compile(lambda x: model(x), backend=backend)
        for training in (True, False) * 3:
            model.train(training)
            self.assertEqual(compiled(x), x * (not training), msg=STALE)
        self.assertEqual(backend.compiles, 2)

    def test_change_that_no_guard_sees_costs_no_compile(self):
        h = Holder(state=torch.ones(4), unread=0)
        gate, x = Gate(), torch.ones(4)
        backend = CountingBackend(gate.backend)
        compiled = torch.compile(lambda x: x * h.state + 1, backend=backend)

        def change():
            h.state, h.unread = torch.zeros(4), 1

        self.during(lambda: compiled(x), gate, change)
        self.assertEqual(compiled(x), x)
        self.assertEqual(backend.compiles, 1)

    def test_lazy_module_compiles_once(self):
        model, backend = torch.nn.Sequential(torch.nn.LazyLinear(2)), CountingBackend()
        compiled = torch.compile(lambda x: model(x), backend=backend)
        for _ in range(3):
            self.assertEqual(compiled(torch.ones(4)), model(torch.ones(4)))
        self.assertEqual(backend.compiles, 1)

    def test_traced_objects_are_not_kept_alive(self):
        h = Holder(items=[Holder(factor=2)])
        ref = weakref.ref(h.items[0])
        torch.compile(lambda h, x: x * h.items[0].factor, backend="eager")(
            h, torch.ones(1)
        )
        del h
        gc.collect()
        self.assertIsNone(ref())


def change_at_key(key, change):
    """Have another thread make a change, once, when Dynamo's walk is at this key."""
    is_literal, pending = ConstantVariable.is_literal, [change]

    def changing(value):
        if value is key and pending:
            in_thread(pending.pop())
        return is_literal(value)

    return mock.patch.object(ConstantVariable, "is_literal", staticmethod(changing))


class ChangingDictTests(ThreadTestCase):
    def test_key_is_added_during_the_walk(self):
        for kind in dict, collections.OrderedDict:
            table, x = kind(first=1, second=2, third=3), torch.ones(1)
            compiled = torch.compile(lambda d, x: x * d["third"], backend="eager")
            with change_at_key("second", partial(table.update, fourth=4)):
                self.assertEqual(compiled(table, x), x * 3)
            self.assertIn("fourth", table)


@unittest.skipIf(torch.__version__ >= "2.16", "the lookup works on a snapshot")
class ResetUnderCallsTests(ThreadTestCase):
    def setUp(self):
        super().setUp()
        self.backend, self.x = CountingBackend(), torch.ones(2)

    def hold_a_call(self):
        gate = Gate()
        hold = gate.in_call()
        compiled = torch.compile(lambda: hold(), backend="eager")
        return gate, self.start(compiled, gate)

    def test_guards_outlive_a_reset_while_they_are_checked(self):
        gate, armed = Gate(), []

        class Backend(CountingBackend):
            __hash__ = CountingBackend.__hash__

            # The native lookup calls this while it walks the cache.
            def __eq__(self, other):
                if armed:
                    with contextlib.suppress(TimeoutError):
                        gate.hold()
                    gate._opened.wait()
                return True

        def fn(x):
            return x + 1

        first, second = (torch._dynamo.optimize(Backend())(fn) for _ in range(2))
        first(self.x)
        armed.append(True)
        call = Worker(lambda: second(self.x)).settle()
        self.assertTrue(gate.reached)
        torch._dynamo.reset()
        if not _debug_get_cache_entry_list(fn.__code__):
            # To go on would crash the process, so the thread is never let go.
            self.fail("the cache was freed under a lookup")
        gate.open()
        self.assertEqual(call.result(), self.x + 1)

    def test_reset_beside_a_call_forgets_graphs_and_limits(self):
        compiled = torch.compile(lambda x: x + 1, backend=self.backend)
        gate, call = self.hold_a_call()
        for _ in range(12):
            compiled(self.x)
            torch._dynamo.reset()
        gate.open()
        call.result()
        self.assertEqual((self.backend.compiles, self.backend.runs), (12, 12))

    def test_reset_beside_an_idle_thread_frees_the_cache(self):
        def fn(x):
            return x + 1

        gate = Gate()
        torch.compile(fn, backend=self.backend)(self.x)
        self.during(gate.hold, gate, torch._dynamo.reset)
        self.assertEqual(_debug_get_cache_entry_list(fn.__code__), [])

    def test_recompile_after_a_reset_that_missed_an_entry(self):
        compiled = torch.compile(lambda x: x + 1, backend="eager", dynamic=False)
        compiled(torch.ones(2))
        # What such a reset leaves. A real one in that window would crash stock PyTorch.
        torch._dynamo.utils.orig_code_map.clear()
        self.assertEqual(compiled(torch.ones(3)), torch.full((3,), 2.0))


class SharedFakeModeTests(ThreadTestCase):
    def test_tensors_keep_their_device_during_another_threads_kernel(self):
        gate, mode = Gate(), FakeTensorMode()
        with torch.library._scoped_library("threads", "FRAGMENT") as library:
            library.define("held(Tensor t) -> Tensor")
            library.impl("held", lambda t: gate.hold() or torch.empty_like(t), "Meta")
            with mode:
                x = torch.ones(2)

            def devices():
                self.assertEqual(x.device.type, "cpu", msg="saw the meta device")
                return (x + 1).device.type

            seen = self.during(lambda: torch.ops.threads.held(x), gate, devices)[1]
        self.assertEqual(seen, "cpu")

    def test_threads_leave_the_mode_in_any_order(self):
        mode, gates = FakeTensorMode(), (Gate(), Gate())

        def once():
            with mode:
                gates[0].hold()
            return type(torch.ones(1))

        def twice():
            with mode, mode:
                gates[1].hold()
            return type(torch.ones(1))

        kinds = self.crossed(once, gates[0], twice, gates[1])
        self.assertTrue(kinds == (torch.Tensor,) * 2, "the mode stayed on")


class CompiledAutogradWarningTests(ThreadTestCase):
    def warnings_of(self, fn):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            fn()
        return [w for w in caught if "another thread has enabled" in str(w.message)]

    def backward(self):
        x = torch.ones(2, requires_grad=True)
        (x * x).sum().backward()
        self.assertEqual(x.grad, x * 2)

    def test_captured_backward_warns(self):
        gate = Gate()

        def enable():
            with compiled_autograd._enable(lambda gm: gm):
                gate.hold()

        caught = self.warnings_of(
            lambda: self.during(enable, gate, self.backward, may_wait=True)
        )
        self.assertTrue(caught, "captured in silence")

    def test_own_backward_and_work_handed_on_do_not_warn(self):
        def both():
            with compiled_autograd._enable(lambda gm: gm):
                self.backward()
                in_started_thread(self.backward)

        self.assertEqual(self.warnings_of(both), [])


if __name__ == "__main__":
    run_tests()
