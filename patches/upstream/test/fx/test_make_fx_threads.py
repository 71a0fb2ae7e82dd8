# Owner(s): ["module: fx"]
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.fx.experimental.proxy_tensor import make_fx, PythonKeyTracer
from torch.testing._internal.common_utils import run_tests, TestCase


def module_methods():
    return torch.nn.Module.__call__, torch.nn.Module.__getattr__


class TestMakeFxThreads(TestCase):
    def test_other_thread_sees_the_real_module_methods(self):
        linear, x, seen = torch.nn.Linear(2, 2), torch.ones(2), []

        def fn(x):
            with ThreadPoolExecutor(1) as pool:
                seen.append(pool.submit(module_methods).result())
            return linear(x)

        traced = make_fx(fn)(x)
        self.assertTrue(seen == [module_methods()], "nn.Module was patched")
        self.assertEqual(traced(x + 1), linear(x + 1))

    def test_enclosing_trace_does_not_see_its_module_calls(self):
        linear, graphs = torch.nn.Linear(2, 2), []
        ones = torch.ones(2)

        def outer(x):
            graphs.append(make_fx(linear)(ones))
            return x

        nodes = torch.fx.symbolic_trace(outer).graph.nodes
        self.assertEqual([node.op for node in nodes], ["placeholder", "output"])
        self.assertEqual(graphs[0](ones), linear(ones))

    def test_subclass_of_its_tracer_still_sees_module_calls(self):
        model, seen = torch.nn.Sequential(torch.nn.Identity()), []

        class Watching(PythonKeyTracer):
            def call_module(self, m, forward, args, kwargs):
                seen.append(m)
                return forward(*args, **kwargs)

        Watching().trace(model)
        self.assertEqual(seen, [model[0]])


if __name__ == "__main__":
    run_tests()
