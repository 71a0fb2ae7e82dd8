"""
Checkpoints and forks leave results, gradients and the generator as on stock, bit for bit.

THREADFIX_SEED gives other programs, and THREADFIX_PROGRAMS=10 ten times as many.
"""

import os
import random

import pytest
from checkpoint_programs import FAMILIES, write_program
from findings import differences
from sides import SLOW

COMPANY = {"alone": False, "beside an idle thread": True}
COUNTS = {"compiled": 8, "strangers": 40}  # These take longer than the others.


def programs(family):
    rng = random.Random(f"{family} {os.environ.get('THREADFIX_SEED', '0')}")
    factor = int(os.environ.get("THREADFIX_PROGRAMS", "5" if SLOW else "1"))
    return [write_program(family, rng) for _ in range(COUNTS.get(family, 50) * factor)]


def beside_stock_alone(sides, company, function, *args):
    stock, patched = sides
    stock.send(function, *args, False)
    patched.send(function, *args, COMPANY[company])
    return stock.receive(), patched.receive()


@pytest.mark.parametrize("company", COMPANY)
@pytest.mark.parametrize("family", FAMILIES)
def test_checkpoints_and_forks(sides, tier, family, company):
    sources = programs(family)
    stock, patched = beside_stock_alone(sides, company, "ask_checkpoints.run", sources)
    # Two sides that fail alike would agree.
    assert sum("step 2, gradient" in found for found in stock) > len(sources) / 4
    failures = [
        source + "\n".join(lines)
        for source, *answers in zip(sources, stock, patched)
        if (lines := [*differences(tier, *answers)])
    ]
    if failures:
        heading = f"{len(failures)} of {len(sources)} programs differ. The shortest:"
        pytest.fail(f"{heading}\n{min(failures, key=len)}", pytrace=False)


@pytest.mark.parametrize("company", COMPANY)
def test_operators_after_the_first_fork(sides, tier, fail_with, company):
    stock, patched = beside_stock_alone(sides, company, "ask_operators.run")
    results = [str(seen) for aspect, seen in stock.items() if aspect.endswith("result")]
    assert sum("raised" in result for result in results) < len(results) / 2
    fail_with(differences(tier, stock, patched))
