"""
Stock against patched. THREADFIX_STOCK and THREADFIX_PATCHED name the two Pythons.

The test_* files never import torch. They put questions to server.py, which runs in each
of the two and answers from the ask_* files.
"""

import pytest
from sides import Side


@pytest.fixture(scope="session")
def sides():
    with Side("stock") as stock, Side("patched") as patched:
        yield stock, patched


@pytest.fixture(scope="session")
def warm_sides(sides):
    """Both have compiled once, so that no answer pays for the compiler's imports."""
    for side in sides:
        side.send("ask_programs.warm_up", fork=False)
    for side in sides:
        side.receive()
    return sides
