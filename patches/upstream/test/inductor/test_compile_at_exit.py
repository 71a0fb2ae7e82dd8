# Owner(s): ["module: inductor"]
import os
import subprocess
import sys
import textwrap

from torch._inductor.test_case import run_tests, TestCase


SCRIPT = """
import threading, torch
{setup}

def work():
    threading.main_thread().join()
{work}
    print("done")

threading.Thread(target=work).start()
"""


class TestCompileAtExit(TestCase):
    def run_after_main_returns(self, setup, work):
        script = SCRIPT.format(setup=setup, work=textwrap.indent(work, "    "))
        result = subprocess.run(
            [sys.executable, "-c", script],
            env={**os.environ, "TORCHINDUCTOR_COMPILE_THREADS": "2"},
            capture_output=True,
            text=True,
            timeout=240,
        )
        self.assertIn("done", result.stdout, result.stderr)

    def test_first_use_of_inductor(self):
        self.run_after_main_returns("", "import torch._inductor.async_compile")

    def test_kernel_build(self):
        setup = "from torch._inductor.async_compile import AsyncCompile"
        self.run_after_main_returns(setup, "AsyncCompile.submit(lambda: None)")


if __name__ == "__main__":
    run_tests()
