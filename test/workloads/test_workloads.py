"""Runs the examples, each of which checks itself."""

import importlib.util
import json
import os
import subprocess
import sys
import unittest
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
STAND_IN = EXAMPLES.with_name("test") / "stand_in_cuda" / "run"

slow = unittest.skipUnless(
    os.environ.get("THREADFIX_SLOW_TESTS"), "set THREADFIX_SLOW_TESTS=1"
)
needs_transformers = unittest.skipUnless(
    importlib.util.find_spec("transformers"), "needs transformers"
)


def run_example(name, *args, launcher=()):
    done = subprocess.run(
        [*launcher, sys.executable, EXAMPLES / name, *args],
        capture_output=True,
        text=True,
        timeout=1800,
    )
    assert done.returncode == 0, (
        f"exit {done.returncode}\n{done.stdout}\n{done.stderr[-4000:]}"
    )
    result = json.loads(done.stdout.splitlines()[-1])
    assert result["ok"] and result["graphs"] > 0
    return result


class DrafterTests(unittest.TestCase):
    def test_three_threads(self):
        run_example("drafter.py", "--device", "cpu", "--steps", "3")

    def test_three_simulated_devices(self):
        result = run_example("drafter.py", "--device", "sim", "--no-serial-run")
        # Twelve of them are flex_attention's, and the limit is eight.
        assert (result["devices"], result["graphs"]) == (3, 15)

    @slow
    def test_three_simulated_devices_against_a_serial_run(self):
        assert run_example("drafter.py", "--device", "sim")["mismatches"] == 0

    @slow
    def test_three_stand_in_gpus_with_inductor(self):
        result = run_example("drafter.py", "--backend", "inductor", launcher=[STAND_IN])
        assert (result["stand_in"], result["devices"], result["graphs"]) == (
            True,
            3,
            15,
        )

    @slow
    def test_three_threads_with_inductor(self):
        run_example("drafter.py", "--backend", "inductor")


@needs_transformers
class SteadyServerTests(unittest.TestCase):
    def test_steady_traffic(self):
        assert run_example("llama_server.py", "steady")["requests"] > 3

    @slow
    def test_steady_traffic_with_inductor(self):
        run_example("llama_server.py", "steady", "--backend", "inductor")


@needs_transformers
class BurstServerTests(unittest.TestCase):
    def test_bursts(self):
        assert run_example("llama_server.py", "burst")["requests"] == 25

    @slow
    def test_bursts_with_inductor(self):
        run_example("llama_server.py", "burst", "--backend", "inductor")


@needs_transformers
class NoWaitServerTests(unittest.TestCase):
    def check(self, *args):
        result = run_example("llama_server.py", "no-wait", *args)
        assert result["waits"] == 0 and result["eager_calls"] > 0
        return result

    def test_first_and_later_shapes(self):
        assert self.check("--shapes", "1")["graphs"] == 2

    @slow
    def test_with_inductor(self):
        self.check("--backend", "inductor")


class StressTests(unittest.TestCase):
    def test_mixed_work(self):
        seconds = os.environ.get("THREADFIX_STRESS_SECONDS", "5")
        result = run_example("stress.py", "--seconds", seconds)
        done = "rounds", "strict_exports", "unpickled", "failed_backends", "interrupts"
        assert all(result[name] > 0 for name in (*done, "anyio_requests", "changes"))
        assert result["checkpoints"] > 0
