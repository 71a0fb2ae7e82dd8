# Owner(s): ["module: inductor"]
"""The start and the end of a process, and the caches that it hands to the next."""

import subprocess
import sys
import unittest
from unittest import mock

from thread_test_utils import Gate, ThreadTestCase, TIMEOUT

import torch
from torch._dynamo.test_case import run_tests, TestCase


# The first thread stops halfway through Dynamo, until the second has either come to
# wait or begun to run the module that it imports.
IMPORTS = """
import importlib, sys, threading, time
import torch

module, stopped, go = sys.argv[1], threading.Event(), threading.Event()
file = module.replace(".", "/") + ".py"

def stop(frame, event, arg):
    if frame.f_code.co_filename.endswith("torch/_dynamo/exc.py"):
        sys.settrace(None)
        stopped.set()
        go.wait()

def watch(frame, event, arg):
    early = event == "call" and frame.f_code.co_filename.endswith(file)
    if early or arg is time.sleep:
        sys.setprofile(None)
        print("began beside a half-made package" if early else "waited", flush=True)
        go.set()

def second():
    stopped.wait()
    sys.setprofile(watch)
    importlib.import_module(module)
    print("imported", flush=True)

thread = threading.Thread(target=second, daemon=True)
thread.start()
sys.settrace(stop)
print("result", torch.compile(lambda x: x + 1, backend="eager")(torch.ones(())).item())
thread.join()
assert type(torch._dynamo) is type(torch._inductor) is type(sys)
"""

# Python 3.12 starts no thread at that point, and so that is refused on every version.
AT_EXIT = """
import os, threading
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "2"
import torch

getattr(torch._C, "_ensureCUDADeviceGuardSet", lambda: None)()

def work():
    threading.main_thread().join()
    threading.Thread.start = None
    product = torch.compile(lambda x: x @ x)(torch.ones(2, 2))
    from torch._inductor.async_compile import AsyncCompile
    print("result", product.sum().item(), AsyncCompile.submit(lambda: "ran"))

threading.Thread(target=work).start()
"""


def output_of(script, *args):
    return subprocess.run(
        [sys.executable, "-c", script, *args],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=TIMEOUT,
    ).stdout


class FirstImportTests(TestCase):
    def test_first_compile_beside_an_import_of_inductor(self):
        output = output_of(IMPORTS, "torch._inductor.compile_fx")
        for line in "waited", "imported", "result 2.0":
            self.assertIn(line, output)
        self.assertNotIn("Traceback", output)


class CompileAtExitTests(TestCase):
    def test_first_compile_after_the_main_script_has_returned(self):
        self.assertIn("result 8.0 ran", output_of(AT_EXIT))


@unittest.skipUnless(hasattr(torch.compiler, "save_cache_artifacts"), "added in 2.7")
class CacheArtifactTests(ThreadTestCase):
    def test_compile_waits_for_a_load(self):
        from torch.compiler._cache import CacheArtifactManager

        gate, order = Gate(), []

        def deserialize(blob):
            gate.hold()
            order.append("load")

        def backend(gm, example_inputs):
            order.append("compile")
            return gm.forward

        compiled = torch.compile(lambda x: x + 1, backend=backend)
        with mock.patch.object(CacheArtifactManager, "deserialize", deserialize):
            self.during(
                lambda: torch.compiler.load_cache_artifacts(b""),
                gate,
                lambda: compiled(torch.ones(1)),
                may_wait=True,
            )
        self.assertEqual(order, ["load", "compile"], msg="missed the artifacts")

    def test_graph_compiled_during_a_save_is_in_the_next(self):
        from torch._inductor.utils import fresh_inductor_cache
        from torch.compiler._cache import CacheArtifactManager

        CacheArtifactManager.clear()
        self.addCleanup(CacheArtifactManager.clear)
        gate, x = Gate(), torch.ones(2, 2)
        serializer = type(CacheArtifactManager._serializer)
        to_bytes = serializer.to_bytes

        def held_to_bytes(self):
            gate.hold()
            return to_bytes(self)

        with fresh_inductor_cache(), torch._inductor.config.patch(compile_threads=1):
            torch.compile(lambda x: x @ x)(x)
            with mock.patch.object(serializer, "to_bytes", held_to_bytes):
                self.during(
                    torch.compiler.save_cache_artifacts,
                    gate,
                    lambda: torch.compile(lambda x: x @ x @ x)(x),
                    may_wait=True,
                )
            _, info = torch.compiler.save_cache_artifacts()
        self.assertEqual(len(info.inductor_artifacts), 2, msg="lost a graph")


if __name__ == "__main__":
    run_tests()
