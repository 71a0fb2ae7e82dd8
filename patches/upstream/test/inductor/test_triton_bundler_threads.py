# Owner(s): ["module: inductor"]
import pickle
import unittest
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch
from torch._inductor.runtime.hints import DeviceProperties, HeuristicType
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.test_case import run_tests, TestCase
from torch._inductor.triton_bundler import TritonBundler
from torch.utils._triton import has_triton_package


def do_nothing(out_ptr):
    pass


@unittest.skipUnless(has_triton_package(), "requires Triton")
class TestTritonBundlerThreads(TestCase):
    def bundle(self, kernel, meanwhile):
        """What `meanwhile` returns in another thread, in the middle of the copy."""
        results = []

        class Pause:
            def __deepcopy__(self, memo):
                with ThreadPoolExecutor(1) as pool:
                    results.append(pool.submit(meanwhile).result())

        kernel.pause = Pause()
        with mock.patch.object(TritonBundler, "_static_autotuners", []) as bundle:
            TritonBundler.put_static_autotuner("key", kernel)
        stored = pickle.loads(pickle.dumps(bundle[0].kernel))
        self.assertEqual((stored.launchers, stored.fn.src), ([], kernel.fn.src))
        return results[0]

    def test_kernel_keeps_its_launchers_while_it_is_copied(self):
        import triton

        kernel = CachingAutotuner(
            triton.jit(do_nothing),
            {"device": DeviceProperties("cpu", 0, 1, 0), "signature": {}},
            [triton.Config({})],
            save_cache_hook=None,
            mutated_arg_names=[],
            optimize_mem=False,
            heuristic_type=HeuristicType.POINTWISE,
        )
        kernel.launchers = ["a launcher needs a device"]
        launchers, fn = self.bundle(kernel, lambda: (kernel.launchers, kernel.fn.fn))
        self.assertTrue(launchers, "its launchers were gone")
        self.assertIs(fn, do_nothing)

    @unittest.skipUnless(torch.cuda.is_available(), "requires CUDA")
    def test_compiled_kernel_runs_while_it_is_copied(self):
        x, fn = torch.ones(64, device="cuda"), torch.compile(lambda x: x.sin())
        spy = mock.patch.object(
            CachingAutotuner, "run", autospec=True, side_effect=CachingAutotuner.run
        )
        with spy as run:
            fn(x)
        with mock.patch.object(CachingAutotuner, "precompile") as precompile:
            result = self.bundle(run.call_args.args[0], lambda: fn(x))
        precompile.assert_not_called()
        self.assertEqual(result, x.sin())


if __name__ == "__main__":
    run_tests()
