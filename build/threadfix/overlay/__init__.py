"""Give a command a patched torch, and leave its environment as it is.

An overlay is a small virtual environment in the cache:

    lib/pythonX.Y/site-packages/torch    the patched files, and links to all the others
    bin/python                           starts as the real environment, but with that torch
    bin/torchrun, ...                    the real environment's scripts, on that Python

Its torch is a whole package in one folder, so all that goes by torch's folder is right: what
Dynamo skips, what Inductor hashes, and the source that a traceback shows. Three ways lead a
process to it, since programs drop each of them: PYTHONPATH, PATH and sys.executable.
"""
