"""examples/no_wait.py, on a tiny model."""

import asyncio
import sys
import threading
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "examples"))
from no_wait import NoWait

TIMEOUT = 120  # Only turns a hang into a failure.


class Backend:
    """Notes the threads that compile, and holds them while `resume` is clear."""

    def __init__(self):
        self.threads, self.runs = [], 0
        self.compiling, self.resume = threading.Event(), threading.Event()
        self.resume.set()

    def __call__(self, gm, example_inputs):
        self.threads.append(threading.current_thread().name)
        self.compiling.set()
        assert self.resume.wait(TIMEOUT)

        def run(*args):
            self.runs += 1
            return gm.forward(*args)

        return run


class ServingTests(unittest.TestCase):
    def setUp(self):
        torch.manual_seed(0)
        self.addCleanup(torch._dynamo.reset)
        self.model, self.backend = torch.nn.Linear(4, 2), Backend()
        self.served = NoWait(self.model, backend=self.backend, dynamic=False)
        self.addCleanup(self.served.close)
        self.addCleanup(self.backend.resume.set)

    def hits(self, x):
        """Make a request, and say whether a graph served it."""
        before = self.served.counts["hits"]
        output = self.served(x)
        self.assertFalse(output.requires_grad)
        with torch.no_grad():
            torch.testing.assert_close(output, self.model(x))
        return self.served.counts["hits"] > before

    def check_warms_up(self, x):
        self.assertFalse(self.hits(x))
        self.assertTrue(self.served.wait(TIMEOUT))
        self.assertTrue(self.hits(x), self.served.errors)

    def swap(self, model):
        self.model = model
        self.served.swap(model)

    def test_no_request_waits_for_a_compile(self):
        warm, cold = torch.randn(2, 4), torch.randn(3, 4)
        self.check_warms_up(warm)
        self.backend.compiling.clear()
        self.backend.resume.clear()
        self.assertFalse(self.hits(cold))
        self.assertTrue(self.backend.compiling.wait(TIMEOUT))
        with ThreadPoolExecutor(1) as pool:
            answers = pool.map(self.hits, [warm, cold, cold], timeout=TIMEOUT / 2)
            self.assertEqual(list(answers), [True, False, False])
        self.assertFalse(self.served.wait(0))
        self.backend.resume.set()
        self.assertTrue(self.served.wait(TIMEOUT))
        self.assertTrue(self.hits(cold))
        counts = {"hits": 3, "misses": 4, "warm_ups": 2, "failed_warm_ups": 0}
        self.assertEqual(self.served.counts, counts)
        self.assertEqual(self.backend.runs, counts["hits"] + counts["warm_ups"])
        self.assertEqual(self.backend.threads, ["warm-up_0"] * 2)

    def test_switch_interval_is_short_only_while_a_warm_up_runs(self):
        before, other_backend = sys.getswitchinterval(), Backend()
        other = NoWait(torch.nn.Linear(4, 2), backend=other_backend)
        self.addCleanup(other.close)
        self.addCleanup(other_backend.resume.set)
        self.backend.resume.clear()
        other_backend.resume.clear()
        self.hits(torch.randn(2, 4))
        self.assertTrue(self.backend.compiling.wait(TIMEOUT))
        other(torch.randn(2, 4))
        self.backend.resume.set()
        self.assertTrue(self.served.wait(TIMEOUT))
        self.assertTrue(other_backend.compiling.wait(TIMEOUT))
        self.assertLess(sys.getswitchinterval(), before / 10)
        other_backend.resume.set()
        self.assertTrue(other.wait(TIMEOUT))
        self.assertEqual(sys.getswitchinterval(), before)

    def test_more_swaps_than_the_recompile_limit(self):
        for width in range(1, 11):
            self.swap(torch.nn.Linear(4, width))
            self.check_warms_up(torch.randn(2, 4))

    def test_swap_drops_the_old_models_queue(self):
        self.backend.resume.clear()
        for rows in (2, 3):
            self.hits(torch.randn(rows, 4))
        self.assertTrue(self.backend.compiling.wait(TIMEOUT))
        self.swap(torch.nn.Linear(4, 5))
        self.backend.resume.set()
        self.check_warms_up(torch.randn(2, 4))
        self.assertEqual(len(self.backend.threads), 2)

    def test_model_that_changes_in_place_is_compiled_again(self):
        self.swap(torch.nn.Sequential(self.model))
        self.check_warms_up(torch.randn(2, 4))
        self.model.append(torch.nn.Tanh())
        self.check_warms_up(torch.randn(2, 4))

    def test_async_handlers_while_a_task_keeps_a_stance_open(self):
        async def other_task(done):
            with torch.compiler.set_stance("eager_on_recompile"), torch.no_grad():
                await done.wait()

        async def handlers():
            done = asyncio.Event()
            task = asyncio.create_task(other_task(done))
            for _ in range(2):  # It opens its block, which then reaches all tasks.
                await asyncio.sleep(0)
            self.check_warms_up(torch.randn(2, 4))
            await asyncio.to_thread(self.check_warms_up, torch.randn(3, 4))
            done.set()
            await task

        asyncio.run(handlers())

    def test_one_graph_serves_every_grad_mode_and_layout(self):
        with torch.inference_mode():
            self.check_warms_up(torch.randn(2, 4))
        with torch.no_grad():
            self.assertTrue(self.hits(torch.randn(2, 8)[:, ::2]))
        self.assertTrue(self.hits(torch.randn(2, 4, requires_grad=True)))
        self.assertTrue(torch.is_grad_enabled())

    def check_fails_once(self, x, cause):
        with self.assertLogs("no_wait", "ERROR") as logs:
            for _ in range(2):
                self.assertFalse(self.hits(x))
                self.assertTrue(self.served.wait(TIMEOUT))
        (logged,), (error,) = logs.output, self.served.errors
        self.assertRegex(logged, cause)
        self.assertRegex(error, cause)
        self.assertEqual(self.served.counts["failed_warm_ups"], 1)

    def test_failed_warm_up_is_reported_and_forgotten_at_a_swap(self):
        def breaks_the_graph(x):
            torch._dynamo.graph_break()
            return x + 1

        self.swap(breaks_the_graph)
        self.check_fails_once(torch.randn(2, 4), "graph_break")
        self.swap(torch.nn.Linear(4, 2))
        self.check_warms_up(torch.randn(2, 4))
        self.assertEqual(self.served.errors, [])

    def test_recompile_limit_is_reported_and_leaves_the_graphs_in_use(self):
        for rows in range(1, 9):
            self.check_warms_up(torch.randn(rows, 4))
        self.check_fails_once(torch.randn(9, 4), "(?i)limit")
        self.assertTrue(self.hits(torch.randn(8, 4)))

    def test_bad_request_raises_and_starts_no_warm_up(self):
        with self.assertRaisesRegex(RuntimeError, "cannot be multiplied"):
            self.served(torch.randn(2, 5))
        self.assertTrue(self.served.wait(TIMEOUT))
        self.assertFalse(any(self.served.counts.values()))


if __name__ == "__main__":
    unittest.main()
