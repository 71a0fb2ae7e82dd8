"""The code in docs/training.md, as it stands there."""

import io
import re
import threading
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

from cuda_test_utils import needs_cuda

import torch

PAGE = Path(__file__).resolve().parents[2] / "docs" / "training.md"
TIMEOUT = 120  # Only turns a hang into a failure.


def recipe():
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.S)), names)
    return names["train"]


def through_a_file(saved):
    torch.save(saved, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


class TrainingRecipeTests(unittest.TestCase):
    def check(self, devices, compared):
        """Threads that alternate at every dropout, and resume, end as each does alone."""
        train, together = recipe(), threading.Barrier(len(devices), timeout=TIMEOUT)
        alone = [train(device, seed, 4) for seed, device in enumerate(devices)]
        program, forward = torch.get_rng_state(), torch.nn.Dropout.forward

        def in_step(module, x):
            # A device's one autograd thread cannot wait for itself.
            if not x.is_cuda or torch._C._current_graph_task_id() == -1:
                together.wait()
            return forward(module, x)

        def resumed(seed, device):
            return train(device, 99, 2, through_a_file(train(device, seed, 2)))

        with (
            mock.patch.object(torch.nn.Dropout, "forward", in_step),
            ThreadPoolExecutor(len(devices)) as pool,
        ):
            threaded = list(pool.map(resumed, range(len(devices)), devices))
        for name in compared:
            for got, expected in zip(threaded, alone):
                torch.testing.assert_close(got[name], expected[name], rtol=0, atol=0)
        self.assertFalse(alone[0]["cpu"].equal(alone[1]["cpu"]))
        self.assertTrue(torch.get_rng_state().equal(program))

    def test_on_the_cpu(self):
        self.check([torch.device("cpu")] * 3, ["model", "cpu"])

    @needs_cuda(2)
    def test_on_own_and_shared_gpus(self):
        # The stand-in for CUDA computes no weights, but its generators are real.
        self.check([torch.device("cuda", index) for index in (0, 0, 1)], ["cpu", "gpu"])
