"""
Stock against patched. THREADFIX_STOCK names one Python. THREADFIX_PATCHED names one with
the full tier, and THREADFIX_MINIMAL one with the minimal tier; either will do.

The test_* files never import torch. They put questions to server.py, which runs in each
Python and answers from the ask_* files. Stock's answers serve both tiers.
"""

import functools
from contextlib import ExitStack

import pytest
from known_differences import is_known
from sides import PYTHONS, TIERS, Side, ask_both, touched_modules


def pytest_configure():
    if "stock" not in PYTHONS or not TIERS:
        raise pytest.UsageError(
            "Set THREADFIX_STOCK and THREADFIX_PATCHED to two Pythons."
        )


def _servers(name):
    with ExitStack() as stack:
        yield functools.cache(lambda *args: stack.enter_context(Side(name, *args)))


@pytest.fixture(scope="session", params=TIERS)
def tier(request):
    return request.param


@pytest.fixture(scope="session")
def stock_servers():
    yield from _servers("stock")


@pytest.fixture(scope="session")
def patched_servers(tier):
    yield from _servers(tier)


@pytest.fixture
def bare_sides(stock_servers, patched_servers):
    """Neither has imported torch. An answer costs seconds, so ask few questions."""
    return stock_servers(), patched_servers()


@pytest.fixture
def sides(stock_servers, patched_servers):
    """Both have compiled once, so that no answer pays for the compiler's imports."""
    modules = ("torch._dynamo", *touched_modules())
    return _warmed(stock_servers(modules), patched_servers(modules))


@pytest.fixture
def inheriting_sides(stock_servers, patched_servers):
    """Each thread starts in a copy of its starter's context. Python 3.14 can do that."""
    options = ("-X", "thread_inherit_context=1")
    return _warmed(stock_servers((), options), patched_servers((), options))


def _warmed(*sides):
    ask_both(sides, "ask_programs.warm_up", how="here")
    return sides


@pytest.fixture
def fail_with(tier):
    def fail(differences):
        if new := [line for line in differences if not is_known(tier, line)]:
            pytest.fail("\n".join(new), pytrace=False)

    return fail
