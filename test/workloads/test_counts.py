"""Each count of each workload is above zero without the fix that it stands for."""

import importlib.util
import json
import os
import subprocess
import sys
import unittest
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[2]
# `./setup.sh test` keeps a stock twin beside the environment that runs the tests.
STOCK = Path(sys.prefix).with_name("stock") / "bin" / "python"
# Stock 2.10 and 2.11 would otherwise crash as a thread exits, before they had counted.
SURVIVING = """
import runpy, sys, torch
getattr(torch._C, "_ensureCUDADeviceGuardSet", lambda: None)()
sys.argv.pop(0)
sys.path.insert(0, sys.argv[0].rpartition("/")[0])
runpy.run_path(sys.argv[0], run_name="__main__")
"""
# As when another thread's block ends just after this one's has begun, and so ends both.
STANCE_ENDED = """
import contextlib, torch
torch.compiler.set_stance = contextlib.nullcontext
"""
# Without the fix, threads that compile together miscount, and can get 12 graphs past a limit of 8.
# Four is what one drafter needs. An assignment would not reach other threads on every release.
TIGHT_LIMIT = """
import torch._dynamo
entries = torch._dynamo.config._config
entries.get("recompile_limit", entries["cache_size_limit"]).default = 4
"""

needs_transformers = unittest.skipUnless(
    importlib.util.find_spec("transformers"), "needs transformers"
)
has_fx_error = unittest.skipIf(torch.__version__ >= "2.13", "stock has no FX error")


@unittest.skipUnless(
    os.environ.get("THREADFIX_SLOW_TESTS"), "set THREADFIX_SLOW_TESTS=1"
)
@unittest.skipUnless(STOCK.exists(), "needs a stock environment")
class CountTests(unittest.TestCase):
    def check(self, tier, workload, *counts, prelude=""):
        script, *arguments = workload.split()
        command = [STOCK, "-c", prelude + SURVIVING, ROOT / script, *arguments]
        if "--device=cuda" in arguments:
            command.insert(0, ROOT / "test" / "stand_in_cuda" / "run")
        if tier != "stock":
            command[:0] = (
                ROOT / "setup.sh",
                "run",
                "--venv",
                STOCK,
                "--tier" if tier == "minimal" else "--up-to",
                tier,
                "--",
            )
        done = subprocess.run(command, capture_output=True, text=True, timeout=1800)
        self.assertTrue(done.stdout, done.stderr[-4000:])
        result = json.loads(done.stdout.splitlines()[-1])
        self.assertEqual([name for name in counts if not result[name]], [], result)

    @has_fx_error
    def test_drafter_on_stock(self):
        # Enough steps that one thread is still training while the next compiles.
        drafter = "examples/drafter.py --device=cpu --steps=100"
        self.check("stock", drafter, "errors", "wrong_gradients")

    def test_drafter_without_private_checkpoints(self):
        drafter = "examples/drafter.py --no-serial-run --steps=200"
        before = "duplicate-backward"  # The fix before checkpoint-generators.
        counts = "wrong_gradients", "repeated_masks", "repeated_batches"
        self.check(before, f"{drafter} --device=cpu", *counts)
        on_gpus = f"{drafter} --device=cuda --backend=inductor"
        self.check(before, on_gpus, "repeated_batches")
        self.check(before, f"{on_gpus} --share-device", "repeated_masks")

    def test_drafter_without_limits_per_device(self):
        drafter = "examples/drafter.py --device=sim --no-serial-run"
        self.check("minimal", drafter, "uncompiled_calls", prelude=TIGHT_LIMIT)

    def test_drafter_without_shared_compiles(self):
        self.check("minimal", "examples/drafter.py --device=cpu", "extra_graphs")

    def test_drafter_on_stand_in_gpus(self):
        drafter = "examples/drafter.py --device=cuda --backend=inductor --no-serial-run"
        # On stock, the FX error can end so many calls that the limit is not reached.
        self.check("minimal", drafter, "uncompiled_calls", prelude=TIGHT_LIMIT)

    @has_fx_error
    @needs_transformers
    def test_steady_server_on_stock(self):
        self.check("stock", "examples/llama_server.py steady --device=cpu", "errors")

    @needs_transformers
    def test_steady_server_without_private_generators(self):
        server = "examples/llama_server.py steady --device=cpu"
        self.check("minimal", server, "repeated_masks")

    @needs_transformers
    def test_bursts_without_shared_compiles(self):
        server = "examples/llama_server.py burst --device=cpu --shapes=1 --threads=4"
        self.check("minimal", server, "extra_graphs")

    @needs_transformers
    def test_server_that_must_not_wait_without_stances_per_thread(self):
        server = "examples/llama_server.py no-wait --device=cpu --shapes=1"
        self.check("minimal", server, "uncompiled_calls")
        self.check("minimal", server, "waits", prelude=STANCE_ENDED)

    @unittest.skipIf(torch.__version__ >= "2.13", "stock's workers can use CUDA graphs")
    def test_features_on_stock(self):
        features = "ci/gpu/gpu_features.py {} --device=cuda"
        self.check(
            "stock", features.format("cuda-graphs"), "errors", "uncompiled_calls"
        )
        self.check("stock", features.format("optimizer"), "errors")
