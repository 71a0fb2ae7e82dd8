"""A second thread acts in the middle of a compile or a trace. Events force the moment."""

import pytest
from changes import CHANGES
from findings import differences
from sides import ask_both

STALE_AFTER_SECOND_COMPILE = ["right", "right", "wrong", "right", "right"]


def fault(tier, stock, patched):
    calls = patched["calls"]
    if set(stock["calls"]) == {"right"}:
        if calls != stock["calls"]:
            return "fails"
        more = patched["compiles"] - stock["compiles"]
        return more > 0 and f"compiles {more} more"
    if tier != "full":
        return patched != stock and "differs"
    if calls == STALE_AFTER_SECOND_COMPILE and stock["calls"][2] == "wrong":
        return "keeps its second graph as stock does"
    # Mending stock may cost compiles, and the two calls that the writer overlaps may raise.
    return (
        "wrong" in calls or {*calls[2:]} - {"right", "uncompiled"}
    ) and "stays wrong"


@pytest.mark.parametrize("name", CHANGES)
def test_change(sides, tier, fail_with, name):
    """Patched may not fail or compile more than stock, unless stock's result is wrong."""
    stock, patched = ask_both(sides, "ask_changes.run", name)
    fail_with(
        f"{name} {found} {moment}: {stock[moment]} on stock, {patched[moment]} on {tier}"
        for moment in stock
        if (found := fault(tier, stock[moment], patched[moment]))
    )


@pytest.mark.parametrize("first", ["symbolic_trace", "export", "compile"])
def test_warm_calls_do_not_wait(sides, tier, fail_with, first):
    fail_with(differences(tier, *ask_both(sides, "ask_beside.warm_calls", first)))


def test_draws_do_not_repeat(sides, tier, fail_with):
    fail_with(differences(tier, *ask_both(sides, "ask_beside.draws")))


def test_flags(sides, tier, fail_with):
    fail_with(differences(tier, *ask_both(sides, "ask_beside.flags")))
