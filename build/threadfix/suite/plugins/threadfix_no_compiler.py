"""A pytest plugin for quick runs. One C++ compile takes as long as a hundred other tests.

torch.compile's default backend becomes aot_eager, and a test that names Inductor fails if it
needs the compiler.
"""

import os

os.environ["CXX"] = "false"  # Read when Inductor's config is imported.

import torch

if hasattr(torch, "compile"):
    torch.compile.__kwdefaults__["backend"] = "aot_eager"
