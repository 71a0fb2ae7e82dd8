# Owner(s): ["module: flex attention"]
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch._dynamo.test_case import run_tests, TestCase
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.testing._internal.common_device_type import instantiate_device_type_tests


TIMEOUT = 240


def causal(b, h, q_idx, kv_idx):
    return q_idx >= kv_idx


class TestFlexAttentionThreads(TestCase):
    def test_warm_call_while_two_threads_compile(self, device):
        armed, tracing, resume = (threading.Event() for _ in range(3))

        @torch.compiler.allow_in_graph
        def pause_in_fx_trace(x):
            if armed.is_set() and get_proxy_mode() is not None:
                tracing.set()
                resume.wait(TIMEOUT)
            return x.clone()

        def attend(qkv, block_mask):
            return flex_attention(*pause_in_fx_trace(qkv), block_mask=block_mask)

        warm, *cold = inputs = [
            (
                torch.randn(3, 1, 2, length, 16, device=device),
                create_block_mask(causal, 1, 1, length, length, device=device),
            )
            for length in (128, 256, 384)
        ]
        counter = CompileCounterWithBackend("aot_eager")
        compiled = torch.compile(attend, backend=counter, dynamic=False, fullgraph=True)
        compiled(*warm)
        armed.set()

        with ThreadPoolExecutor(3) as pool:
            compiles = [pool.submit(compiled, *args) for args in cold]
            try:
                self.assertTrue(tracing.wait(TIMEOUT))
                # A process-wide FX flag makes this call raise.
                results = [pool.submit(compiled, *warm).result(TIMEOUT / 2)]
            finally:
                resume.set()
            results += [future.result() for future in compiles]

        self.assertEqual(counter.frame_count, 3)
        self.assertEqual(results, [attend(*args) for args in inputs])


instantiate_device_type_tests(
    TestFlexAttentionThreads, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
