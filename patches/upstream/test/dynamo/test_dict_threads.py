# Owner(s): ["module: dynamo"]
import contextlib
import enum
import gc
import sys
import threading
from collections.abc import Iterator
from types import MappingProxyType

import torch
from torch._dynamo.test_case import run_tests, TestCase


@contextlib.contextmanager
def growing_during_walks(table):
    """Another thread adds a key if Python code runs while `table` is being iterated.

    That is wherever the interpreter could switch to such a thread.
    """
    references, size = 0, len(table)

    def on_event(frame, event, arg):
        nonlocal references
        if event != "call" or len(table) > size:
            return
        # An iterator holds a reference, so most calls need no search for one.
        before, references = references, sys.getrefcount(table)
        if references != before:
            if any(issubclass(type(r), Iterator) for r in gc.get_referrers(table)):
                thread = threading.Thread(target=table.setdefault, args=("new", 0))
                thread.start()
                thread.join()

    profile = sys.getprofile()
    sys.setprofile(on_event)
    try:
        yield
    finally:
        sys.setprofile(profile)


class Key(enum.Enum):
    OTHER = 0  # Looking it up runs Python code, in Enum.__hash__.


class DictThreadTests(TestCase):
    def check(self, fn, table, wrap=lambda table: table):
        table.update(scale=3, unused=0)
        compiled, x = torch.compile(fn, backend="eager", fullgraph=True), torch.ones(2)
        with growing_during_walks(table):
            result = compiled(wrap(table), x)
        self.assertEqual(result, x * 3)

    def test_dict_subclass(self):
        class Table(dict):
            pass

        self.check(lambda d, x: x * d["scale"], Table({Key.OTHER: 0}))

    def test_mapping_proxy(self):
        self.check(lambda d, x: x * d["scale"], {}, MappingProxyType)

    def test_guard_on_keys(self):
        self.check(lambda d, x: x * (len(d) + 1), {})

    def test_guard_on_order_of_keys(self):
        self.check(lambda d, x: x * next(iter(d.values())), {})


if __name__ == "__main__":
    run_tests()
