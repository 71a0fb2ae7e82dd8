# Owner(s): ["module: dynamo"]
import sys
import threading
from types import MappingProxyType

import torch
from torch._dynamo.test_case import run_tests, TestCase
from torch._dynamo.testing import CompileCounter
from torch._dynamo.utils import get_items_from_dict


def in_other_thread(fn, *args):
    thread = threading.Thread(target=fn, args=args)
    thread.start()
    thread.join()


class DictThreadTests(TestCase):
    def test_dict_subclass_grows_while_its_items_are_read(self):
        class Table(dict):
            pass

        class Key:
            def __hash__(self):
                if table:
                    in_other_thread(table.setdefault, "new", 0)
                return 0

        table, key = Table(), Key()
        table[key] = 1
        self.assertIn((key, 1), get_items_from_dict(table))

    def test_mapping_grows_while_its_keys_are_checked(self):
        table = {"scale": 3, "unused": 0}

        def grow_during_walk(frame, event, arg):
            if event == "call" and frame.f_code.co_name == "is_literal":
                if frame.f_locals.get("obj") == "scale":
                    in_other_thread(table.setdefault, "new", 0)

        counter = CompileCounter()
        fn = torch.compile(lambda d, x: x * d["scale"], backend=counter)
        x = torch.ones(2)
        self.addCleanup(sys.setprofile, sys.getprofile())
        sys.setprofile(grow_during_walk)
        self.assertEqual(fn(MappingProxyType(table), x), x * 3)
        self.assertIn("new", table)
        self.assertEqual(counter.frame_count, 1)


if __name__ == "__main__":
    run_tests()
