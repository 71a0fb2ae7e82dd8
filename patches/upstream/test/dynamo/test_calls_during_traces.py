# Owner(s): ["module: dynamo"]
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch._dynamo.test_case import run_tests, TestCase
from torch._dynamo.testing import CompileCounter
from torch.fx.experimental.proxy_tensor import get_proxy_mode


TIMEOUT = 240

FIRST_COMPILE_IN_A_THREAD = """
import threading, torch

def train():
    torch.compiler.reset()
    x = torch.ones(4, requires_grad=True)
    torch.compile(lambda x: x.sin().sum(), backend="aot_eager")(x).backward()

thread = threading.Thread(target=train)
thread.start()
thread.join()
train()
"""


class Calls(torch.nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, x):
        self.fn()
        return x + 1


class CallsDuringTracesTests(TestCase):
    def setUp(self):
        super().setUp()
        self.x, self.counter = torch.ones(4), CompileCounter()
        self.warm = torch.compile(lambda x: x.sin(), backend=self.counter)
        self.warm(self.x)

    def during(self, trace, fn):
        """Call fn() while another thread is held in the middle of trace(pause)."""
        paused, resume = threading.Event(), threading.Event()

        def pause():
            paused.set()
            resume.wait(TIMEOUT)

        with ThreadPoolExecutor(1) as pool:
            traced = pool.submit(trace, pause)
            try:
                self.assertTrue(paused.wait(TIMEOUT))
                return fn()
            finally:
                resume.set()
                traced.result()

    def check_warm_call_during(self, trace):
        self.assertEqual(self.during(trace, lambda: self.warm(self.x)), self.x.sin())
        self.assertEqual(self.counter.frame_count, 1)

    def test_warm_call_during_compile(self):
        def compile_another(pause):
            @torch.compiler.allow_in_graph
            def pause_in_fx_trace(x):
                if get_proxy_mode() is not None:
                    pause()
                return x + 1

            torch.compile(lambda x: pause_in_fx_trace(x), backend="aot_eager")(self.x)

        self.check_warm_call_during(compile_another)

    def test_warm_call_during_symbolic_trace(self):
        self.check_warm_call_during(lambda pause: torch.fx.symbolic_trace(Calls(pause)))

    def test_call_inside_own_trace_still_raises(self):
        with self.assertRaisesRegex(RuntimeError, "using FX to symbolically trace"):
            torch.fx.symbolic_trace(Calls(lambda: self.warm(self.x)))

    def test_is_compiling_during_export(self):
        def export(pause):
            torch.export.export(Calls(pause), (self.x,), strict=False)

        seen = self.during(export, torch.compiler.is_compiling)
        self.assertFalse(seen, "the flag leaked")

    def test_first_compiling_thread_can_exit(self):
        # With no GPU. glibc overwrites freed memory, so that a use of it crashes.
        env = {
            **os.environ,
            "CUDA_VISIBLE_DEVICES": "",
            "MALLOC_PERTURB_": "165",
            "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0",
        }
        command = [sys.executable, "-c", FIRST_COMPILE_IN_A_THREAD]
        status = subprocess.run(command, env=env).returncode
        self.assertTrue(status == 0, f"exit {status}")


if __name__ == "__main__":
    run_tests()
