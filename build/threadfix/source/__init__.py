"""Compile a patched wheel from PyTorch's sources. `command.run` shows the steps in order."""
