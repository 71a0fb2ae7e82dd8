# Owner(s): ["module: dynamo"]
import subprocess
import sys

from torch._dynamo.test_case import run_tests, TestCase


# In a process of its own, since the deadlock keeps the GIL.
SCRIPT = """
import faulthandler, sys, threading, weakref
from torch.utils._traceback import CapturedTraceback

def while_code_is_released(action):
    releasing, acting = threading.Event(), threading.Event()

    def on_release(ref):
        releasing.set()
        acting.wait()

    capture = eval("lambda: CapturedTraceback.extract()")
    code, last_holder = weakref.ref(capture.__code__, on_release), [capture()]
    del capture
    thread = threading.Thread(target=last_holder.clear)
    thread.start()
    releasing.wait()
    acting.set()
    action()
    thread.join()

CapturedTraceback.extract()
sys.setswitchinterval(100)  # The GIL changes hands only where a thread waits.
faulthandler.dump_traceback_later(5, exit=True)
while_code_is_released(CapturedTraceback.extract)
while_code_is_released([CapturedTraceback.extract()].clear)
while_code_is_released(CapturedTraceback.extract().cleanup)
faulthandler.cancel_dump_traceback_later()
"""


class CapturedTracebackTests(TestCase):
    def test_tracebacks_are_made_and_freed_while_another_releases_its_code(self):
        done = subprocess.run(
            [sys.executable, "-c", SCRIPT], capture_output=True, text=True
        )
        self.assertTrue(done.returncode == 0, done.stderr)


if __name__ == "__main__":
    run_tests()
