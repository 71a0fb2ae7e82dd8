# Owner(s): ["module: fx"]
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.testing._internal.common_utils import run_tests, TestCase


def lazy(fn):
    return _LazyGraphModule.from_graphmodule(torch.fx.symbolic_trace(fn))


class TestLazyGraphModuleThreads(TestCase):
    def test_parent_is_compiled_during_first_call_of_submodule(self):
        parent = lazy(lambda x: x)
        parent.body = body = lazy(lambda x: x.cos())
        generate_code = body.real_recompile

        def generate_then_let_parent_compile():
            generate_code()
            with ThreadPoolExecutor(1) as pool:
                pool.submit(parent.real_recompile).result()

        body.real_recompile = generate_then_let_parent_compile
        x = torch.randn(3)
        self.assertEqual(body(x), x.cos())


if __name__ == "__main__":
    run_tests()
