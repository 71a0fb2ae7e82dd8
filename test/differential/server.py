"""Imports the named modules, then answers each question in a fork, which it may wreck."""

import faulthandler
import gc
import importlib
import json
import logging
import os
import signal
import sys
import traceback
import warnings

HANG = 240  # Seconds.


def answer(function, args):
    module, name = function.split(".")
    try:
        value = getattr(importlib.import_module(module), name)(*args)
        return json.dumps({"value": value})
    except BaseException:
        return json.dumps({"error": traceback.format_exc()})


def main():
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    faulthandler.enable()
    faulthandler.register(signal.SIGALRM, chain=True)
    for module in ["torch._dynamo", *sys.argv[1:]]:
        try:
            importlib.import_module(module)
        except ImportError:
            pass  # It may need a package that is not here. ask_names compares that too.
    for function, args, fork in map(json.loads, sys.stdin):
        gc.freeze()  # A collection in a fork would copy every page.
        if not fork:
            print(answer(function, args), file=answers)
        elif (child := os.fork()) == 0:
            signal.alarm(HANG)
            print(answer(function, args), file=answers)
            os._exit(0)
        elif status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
            end = "hung" if status == -signal.SIGALRM else f"ended with status {status}"
            print(json.dumps({"error": f"the process {end}"}), file=answers)


if __name__ == "__main__":
    main()
