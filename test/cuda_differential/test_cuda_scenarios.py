"""
Stock against patched on the CUDA stand-in, with one thread.

THREADFIX_STOCK and THREADFIX_PATCHED name the two Pythons. Each scenario has a process
where CUDA has not started, and an empty Inductor cache.
"""

import contextlib
import os
from pathlib import Path

import pytest
from fresh_cuda import Server


SCENARIOS = Path(__file__).with_name("cuda_scenarios.py")
GENERATORS = SCENARIOS.with_name("cuda_generators.py")
MODES = ("default", "reduce-overhead", "max-autotune")
PROGRAMS = (
    *("training", "inference", "dropout", "optimizer", "checkpointing"),
    *("attention", "flex", "hooks", "hooks_of_a_compiled_model", "stale_result"),
)
FULL = [
    *((program, mode) for program in PROGRAMS for mode in MODES),
    ("manual_capture", "default"),
    ("manual_capture", "max-autotune-no-cudagraphs"),
]
QUICK = [
    ("training", "reduce-overhead"),
    ("checkpointing", "default"),
    ("attention", "max-autotune"),
    ("hooks", "reduce-overhead"),
    ("manual_capture", "default"),
]
CHECKPOINTS_AND_FORKS = (
    *("nested", "selective", "attention", "seeds_inside", "unordered_forks"),
    *("exceptions", "extension", "second_device", "two_compiled_calls"),
)


@pytest.fixture(scope="module")
def sides():
    with contextlib.ExitStack() as stack:
        pythons = os.environ["THREADFIX_STOCK"], os.environ["THREADFIX_PATCHED"]
        yield [
            stack.enter_context(contextlib.closing(Server(python, stand_in=True)))
            for python in pythons
        ]


def check_that_it_ran(steps, program, mode):
    """Two sides that fail alike would agree."""
    has_cuda_graphs = mode in ("reduce-overhead", "max-autotune")
    errors = [step["error"] for step in steps if step["error"]]
    if program == "stale_result" and has_cuda_graphs:
        assert errors and all("CUDAGraphs" in error for error in errors)
    else:
        assert not errors
    last = steps[-1]
    assert last["graphs"] > 0
    assert (last["replays"] > 0) == (has_cuda_graphs or program == "manual_capture")
    if program not in ("inference", "stale_result"):
        assert set(last["backward on the caller"]) == {False}


@pytest.mark.parametrize(
    "program, mode", FULL if os.environ.get("THREADFIX_SLOW_TESTS") else QUICK
)
def test_scenario(sides, program, mode):
    stock, patched = (side.call(SCENARIOS, "observe", program, mode) for side in sides)
    check_that_it_ran(stock, program, mode)
    differences = [
        f"step {number}, {name}: {expected[name]} on stock, {seen[name]} on patched"
        for number, (expected, seen) in enumerate(zip(stock, patched))
        for name in expected
        if seen[name] != expected[name]
    ]
    if differences:
        pytest.fail("\n".join(differences), pytrace=False)


@pytest.fixture(scope="module")
def generators(sides):
    """Stock's, patched's, and patched's beside an idle thread."""
    return [
        sides[side].call(GENERATORS, "observe", CHECKPOINTS_AND_FORKS, idle_thread)
        for side, idle_thread in ((0, False), (1, False), (1, True))
    ]


@pytest.mark.parametrize("program", CHECKPOINTS_AND_FORKS)
def test_checkpoints_and_forks(generators, program):
    stock, alone, beside_an_idle_thread = (seen[program] for seen in generators)
    draws = [tuple(draw) for draw in stock["backward 1, draws"]]
    assert len(set(draws)) < len(draws), "nothing was drawn again"
    assert alone == stock
    assert beside_an_idle_thread == stock


def test_backward_inside_an_export(sides):
    """Each tier keeps it on the tracing thread, so that it sees the flags as on stock."""
    stock, patched = (
        side.call(SCENARIOS, "backward_inside_an_export") for side in sides
    )
    assert stock == {"flag": [True, False], "on the caller": [False, False]}
    assert patched == {**stock, "on the caller": [True, False]}
