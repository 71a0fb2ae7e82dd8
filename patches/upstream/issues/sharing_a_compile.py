import sys
import threading
import time
import traceback

import torch


def in_callback(thread):
    stack = traceback.extract_stack(sys._current_frames()[thread.ident])
    return any(entry.filename.endswith("convert_frame.py") for entry in stack)


def backend(gm, example_inputs):
    compiles.append(gm)
    if len(compiles) == 1:
        first_is_compiling.set()
        second_has_missed.wait(120)
    return gm.forward


compiles = []
first_is_compiling, second_has_missed = threading.Event(), threading.Event()
fn = torch.compile(lambda x: x + 1, backend=backend)
first, second = (threading.Thread(target=fn, args=(torch.ones(2),)) for _ in range(2))
first.start()
first_is_compiling.wait()
second.start()
while not in_callback(second):
    time.sleep(0.01)
second_has_missed.set()
first.join()
second.join()
assert len(compiles) == 1, f"one graph was compiled {len(compiles)} times"
