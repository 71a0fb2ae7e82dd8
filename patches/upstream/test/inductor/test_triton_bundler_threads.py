# Owner(s): ["module: inductor"]
import threading
from unittest import mock

from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.test_case import run_tests, TestCase
from torch._inductor.triton_bundler import TritonBundler


class TritonFunction:
    def __init__(self):
        self.fn, self.repr, self._hash_lock = abs, repr, None
        self.__globals__, self.used_global_vals = {}, {}


class TestTritonBundlerThreads(TestCase):
    def test_kernel_keeps_its_launchers_while_it_is_copied(self):
        seen_by_other_thread = []

        def look():
            seen_by_other_thread.extend([*kernel.launchers, kernel.fn.fn])

        class LooksWhileCopied:
            def __deepcopy__(self, memo):
                thread = threading.Thread(target=look)
                thread.start()
                thread.join()

        # Only what pickling touches, so that the test needs no device.
        kernel = object.__new__(CachingAutotuner)
        kernel.fn = TritonFunction()
        kernel.inductor_meta, kernel.payload = {}, LooksWhileCopied()
        kernel.launchers, kernel._cached_launcher = ["launcher"], None
        kernel.benchmark_failure_reasons, kernel.compile_results = {}, []

        with mock.patch.object(TritonBundler, "_static_autotuners", []) as bundle:
            TritonBundler.put_static_autotuner("key", kernel)

        self.assertIn("launcher", seen_by_other_thread, "its launchers were gone")
        self.assertIn(abs, seen_by_other_thread, "its function was gone")
        self.assertEqual(kernel.launchers, ["launcher"])
        self.assertEqual(bundle[0].kernel.launchers, [])


if __name__ == "__main__":
    run_tests()
