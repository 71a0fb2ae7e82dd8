"""ci/gpu.sh, on the stand-in for CUDA whatever the machine has."""

import json
import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

SCRIPT = Path(__file__).resolve().parents[2] / "ci" / "gpu.sh"
# `./setup.sh test` keeps a stock twin beside the environment that runs the tests.
STOCK = Path(sys.prefix).with_name("stock") / "bin" / "python"
FAULTS = "errors", "uncompiled_calls", "repeated_masks", "repeated_batches"


class GpuProofTests(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.out = Path(folder.name, "out")

    def start(self, python):
        return subprocess.Popen(
            [SCRIPT, self.out, python],
            env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )

    def report(self):
        report = json.loads((self.out / "report.json").read_text())
        patched = report["steps"]["patched"]
        self.assertEqual(patched["status"], "ok", (self.out / "step1.log").read_text())
        self.assertEqual([patched[name] for name in FAULTS], [0] * len(FAULTS))
        self.assertGreater(patched["tokens_per_second"], 0)
        for name in ("CUDA graphs", "compiled optimizer"):
            skipped = report["steps"][name]["status"] == "skipped"
            self.assertEqual(skipped, not report["stand_in"])
        self.assertEqual(report["cards"], [])
        self.assertIn("There is no GPU here", (self.out / "report.md").read_text())
        return report

    def test_report_is_whole_up_to_where_it_is_stopped(self):
        with self.start(STOCK if STOCK.exists() else sys.executable) as proof:
            for line in proof.stderr:
                if line.startswith("Step") and not line.startswith("Step 1 "):
                    proof.terminate()
        report = self.report()
        self.assertFalse(report["complete"] or report["passed"] or not proof.returncode)
        self.assertEqual(report["steps"]["GPU tests"]["status"], "not run")

    @unittest.skipUnless(
        os.environ.get("THREADFIX_SLOW_TESTS"), "set THREADFIX_SLOW_TESTS=1"
    )
    @unittest.skipUnless(STOCK.exists(), "needs a stock environment")
    def test_whole_proof(self):
        proof = self.start(STOCK)
        proof.communicate()
        report = self.report()
        self.assertTrue(report["passed"] and proof.returncode == 0, report)
        self.assertGreater(report["throughput_ratio"], 0)
        self.assertIn(report["steps"]["stock"]["status"], ("ok", "faults"))

    def test_python_without_torch(self):
        bare = self.out.with_name("bare")
        subprocess.run(
            [sys.executable, "-m", "venv", "--without-pip", bare], check=True
        )
        proof = self.start(bare / "bin" / "python")
        errors = proof.communicate()[1]
        self.assertRegex(errors, r"^error: .* has no torch")
        self.assertNotEqual(proof.returncode, 0)
        self.assertFalse((self.out / "report.json").exists())
