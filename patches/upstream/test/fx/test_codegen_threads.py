# Owner(s): ["module: fx"]
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.testing._internal.common_utils import run_tests, TestCase


TIMEOUT = 240


class Pause(int):
    """A constant whose nth repr waits until resume[n] is set."""

    def __init__(self, value):
        self.reached = [threading.Event(), threading.Event()]
        self.resume = [threading.Event(), threading.Event()]

    def __repr__(self):
        for reached, resume in zip(self.reached, self.resume):
            if not reached.is_set():
                reached.set()
                resume.wait(TIMEOUT)
                break
        return str(int(self))


class TestCodegenThreads(TestCase):
    def generate_twice(self):
        """The first thread to start generating code is also the first to finish."""
        graph, pause = torch.fx.Graph(), Pause(3)
        x = graph.placeholder("x")
        a = graph.call_function(torch.mul, (x, 2))
        b = graph.call_function(torch.mul, (x, pause))
        graph.output(graph.call_function(torch.sub, (a, b)))
        b.name = a.name  # Each run's namespace has to tell them apart.

        with ThreadPoolExecutor(2) as pool:
            runs = []
            for reached in pause.reached:
                runs.append(pool.submit(graph.python_code, "self"))
                self.assertTrue(reached.wait(TIMEOUT))
            for run, resume in zip(runs, pause.resume):
                resume.set()
                run.exception(TIMEOUT)
        return graph, [run.result().src for run in runs]

    def test_overlapping_runs_give_the_serial_code(self):
        graph, sources = self.generate_twice()
        serial = graph.python_code("self").src
        self.assertTrue(sources == [serial, serial], f"names are mixed: {sources}")

    def test_overlapping_runs_leave_repr_as_it_was(self):
        graph, _ = self.generate_twice()
        node = graph.find_nodes(op="placeholder")[0]
        node.name = "renamed"
        self.assertTrue(repr(node) == "renamed", "repr is still overridden")


if __name__ == "__main__":
    run_tests()
