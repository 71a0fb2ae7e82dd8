import faulthandler
import multiprocessing
import sys
import threading
import weakref

from torch.utils._traceback import CapturedTraceback


def capture_while_another_is_freed():
    releasing, capturing = threading.Event(), threading.Event()

    def on_release(ref):
        releasing.set()
        capturing.wait()

    CapturedTraceback.extract()
    capture = eval("lambda: CapturedTraceback.extract()")
    _code, last_holder = weakref.ref(capture.__code__, on_release), [capture()]
    del capture

    sys.setswitchinterval(100)  # The GIL changes hands only where a thread waits.
    faulthandler.dump_traceback_later(5, exit=True)
    thread = threading.Thread(target=last_holder.clear)
    thread.start()
    releasing.wait()
    capturing.set()
    CapturedTraceback.extract()
    thread.join()
    faulthandler.cancel_dump_traceback_later()


# In a child, since the deadlock keeps the GIL.
child = multiprocessing.get_context("fork").Process(
    target=capture_while_another_is_freed
)
child.start()
child.join()
assert child.exitcode == 0, "the process hung"
