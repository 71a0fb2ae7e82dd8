# Owner(s): ["oncall: export"]
import io
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch
from torch._export.serde.serialize import GraphModuleDeserializer
from torch.testing._internal.common_utils import run_tests, TestCase


def saved(module, *args):
    buffer = io.BytesIO()
    torch.export.save(torch.export.export(module, args), buffer)
    buffer.seek(0)
    return buffer


class TestLoadThreads(TestCase):
    def test_load_while_another_thread_loads(self):
        x = torch.randn(2, 4)
        modules = [torch.nn.Linear(4, 3), torch.nn.Linear(4, 5)]
        outer, inner = (saved(module, x) for module in modules)
        deserialize_graph, waiting, loaded = (
            GraphModuleDeserializer.deserialize_graph,
            [inner],
            [],
        )

        def let_other_thread_load(deserializer, graph):
            if waiting:
                with ThreadPoolExecutor(1) as pool:
                    loaded.append(pool.submit(torch.export.load, waiting.pop()))
            return deserialize_graph(deserializer, graph)

        with mock.patch.object(
            GraphModuleDeserializer, "deserialize_graph", let_other_thread_load
        ):
            programs = [torch.export.load(outer), loaded[0].result()]

        for program, module in zip(programs, modules):
            self.assertEqual(program.module()(x), module(x))


if __name__ == "__main__":
    run_tests()
