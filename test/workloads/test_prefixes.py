"""Whatever `run --up-to` can give imports, compiles and trains, so a bisection can stop anywhere."""

import importlib.metadata
import json
import os
import subprocess
import sys
import unittest
from pathlib import Path

import pytest

SETUP = Path(__file__).resolve().parents[2] / "setup.sh"
FIXES = SETUP.with_name("patches") / "fixes.toml"
# `./setup.sh test` keeps a stock twin beside the environment that runs the tests.
STOCK = Path(sys.prefix).with_name("stock") / "bin" / "python"
TRAINING = """
import copy, importlib.metadata, json, torch
from torch._dynamo.utils import counters

record = importlib.metadata.distribution("torch").read_text("threadfix/provenance.json")
for path in json.loads(record)["files"]:
    if not path.startswith("torch/onnx/_internal/"):  # Those need onnxscript.
        name = path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        importlib.import_module(name)

torch.manual_seed(0)
eager = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh())
compiled = torch.compile(copy.deepcopy(eager), backend="aot_eager", fullgraph=True)
x = torch.randn(2, 4)
for model in eager, compiled:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()
torch.testing.assert_close([*compiled.parameters()], [*eager.parameters()])
assert counters["stats"]["unique_graphs"] == 1
print(record)
"""


@unittest.skipUnless(
    os.environ.get("THREADFIX_SLOW_TESTS"), "set THREADFIX_SLOW_TESTS=1"
)
@unittest.skipUnless(STOCK.exists(), "needs a stock environment")
class PrefixTests(unittest.TestCase):
    def tool(self, *arguments):
        done = subprocess.run([SETUP, *arguments], capture_output=True, text=True)
        self.assertEqual(done.returncode, 0, f"{arguments[:5]}\n{done.stderr[-4000:]}")
        return json.loads(done.stdout)

    def test_every_prefix_imports_what_it_touches_and_trains(self):
        installed = importlib.metadata.distribution("torch")
        whole = json.loads(installed.read_text("threadfix/provenance.json"))
        table = pytest.importorskip("tomllib").loads(FIXES.read_text())
        included = {name for fix in table.values() for name in fix.get("includes", ())}
        fixes = whole["fixes"]
        # A fix with no patches of its own comes with the one before it.
        starts = [at for at, fix in enumerate(fixes) if fix not in included]
        for start, end in zip(starts, [*starts[1:], len(fixes)], strict=True):
            options = "--venv", STOCK, "--up-to", fixes[start]
            applied = self.tool("run", *options, "--", STOCK, "-c", TRAINING)["fixes"]
            self.assertEqual(applied, fixes[:end])
