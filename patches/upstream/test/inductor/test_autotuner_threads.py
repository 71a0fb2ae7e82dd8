# Owner(s): ["module: inductor"]
import copy
import functools
import threading
import unittest
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

from torch._inductor.runtime.hints import DeviceProperties, HeuristicType
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.test_case import run_tests, TestCase
from torch.utils._triton import has_triton_package


TIMEOUT = 240


def tuner_with_launchers(*block_sizes):
    """A tuner whose launchers return their block size, so that it needs no device."""
    import triton

    kernel = SimpleNamespace(__name__="k", src="", arg_names=[], repr=repr, fn=None)
    kernel.__globals__, kernel.used_global_vals = {}, {}
    tuner = CachingAutotuner(
        kernel,
        {"device": DeviceProperties("cpu", 0, 1, 0), "signature": {}},
        [triton.Config({"XBLOCK": size}) for size in block_sizes],
        save_cache_hook=None,
        mutated_arg_names=[],
        optimize_mem=False,
        heuristic_type=HeuristicType.POINTWISE,
    )
    for config in tuner.configs:
        launcher = functools.partial(lambda size, **_: size, config.kwargs["XBLOCK"])
        launcher.config, launcher.cache_hash, launcher.store_cubin = config, None, False
        launcher.n_regs = launcher.n_spills = launcher.shared = 0
        tuner.launchers.append(launcher)
    return tuner


@unittest.skipUnless(has_triton_package(), "requires Triton")
class TestAutotunerThreads(TestCase):
    def test_overlapping_first_launches_tune_once(self):
        tuner, timed, second = tuner_with_launchers(16, 32), [], []
        lock, done_or_waiting = tuner.lock, threading.Event()

        def acquire():
            if not lock.acquire(blocking=False):
                done_or_waiting.set()
                lock.acquire()

        def bench(launcher, *args, **kwargs):
            timed.append(launcher())
            if len(timed) == 1:
                second.append(pool.submit(tuner.run, stream=0))
                second[0].add_done_callback(lambda _: done_or_waiting.set())
                self.assertTrue(done_or_waiting.wait(TIMEOUT))
            return 1 / launcher()

        tuner.bench, tuner.lock = bench, mock.MagicMock()
        tuner.lock.__enter__.side_effect = acquire
        tuner.lock.__exit__.side_effect = lambda *exc_info: lock.release()
        with ThreadPoolExecutor(1) as pool:
            results = [tuner.run(stream=0), second[0].result()]
        self.assertTrue(timed == [16, 32], f"tuned twice: {timed}")
        self.assertEqual(results, [32, 32])

    def test_later_launches_take_no_lock(self):
        tuner = tuner_with_launchers(16)
        tuner.run(stream=0)
        tuner.lock = None
        self.assertEqual(tuner.run(stream=0), 16)

    def test_copy_for_the_cache_holds_no_launcher(self):
        tuner = tuner_with_launchers(16)
        tuner.run(stream=0)
        tuner.prepare_for_pickle()
        held = vars(copy.deepcopy(tuner)).values()
        self.assertFalse(any(isinstance(value, functools.partial) for value in held))


if __name__ == "__main__":
    run_tests()
