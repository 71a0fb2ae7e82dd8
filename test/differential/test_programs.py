"""
Seeded programs of blocks, assignments, compiles and draws, in threads, pools and tasks.

On the full tier, settings must be those of model.py. Results, random streams and global
settings must be those of stock when it does the same things in one thread. On a smaller
tier, everything must be as when stock runs the same program. An idle thread changes nothing.
THREADFIX_SEED gives other programs, and THREADFIX_PROGRAMS=10 ten times as many.
"""

import os

import hypothesis
import pytest
from known_differences import is_known
from model import STANCE
from programs import EFFECTS, KINDS, Builder, choices

# Shrinking a failure to a few steps can take minutes. THREADFIX_SHRINK=0 skips it.
PHASES = [hypothesis.Phase.generate, hypothesis.Phase.shrink][
    : 1 + int(os.environ.get("THREADFIX_SHRINK", "1"))
]
QUIET = ("read", "global_state")  # Steps that only look.
SCOPES = {"open": 5, "close": 4, "assign": 3, "start": 4, "end": 1, "backward": 1}
COMPILES = {
    "compile": 6,
    "draw": 1,
    "seed": 1,
    "set_globals": 1,
    "open": 2,
    "close": 2,
    "assign": 1,
    "start": 2,
}


@pytest.fixture
def about(sides, tmp_path_factory):
    hypothesis.configuration.set_hypothesis_home_dir(tmp_path_factory.mktemp("home"))
    return sides[0].ask("ask_programs.about")


def for_programs(count, weights, length, check):
    @hypothesis.seed(int(os.environ.get("THREADFIX_SEED", "0")))
    @hypothesis.settings(
        max_examples=count * int(os.environ.get("THREADFIX_PROGRAMS", "1")),
        deadline=None,
        database=None,
        phases=PHASES,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(choices(weights, length))
    def search(chosen):
        check(chosen)

    try:
        search()
    except AssertionError as error:  # Without the raw choices that Hypothesis adds.
        failure = str(error)
    else:
        return
    pytest.fail(failure, pytrace=False)


def wrong_settings(step, seen):
    allowed = {
        **step.settings,
        "runs_graphs": {s != "force_eager" for s in step.settings[STANCE]},
    }
    for key, value in seen.items():
        if value not in allowed[key]:
            yield f"{key} is {value}, and the model allows {allowed[key]}"


def faults(step, outcome, on_stock):
    action = step.words[1]
    if action in EFFECTS:
        if isinstance(outcome, dict) and isinstance(on_stock, dict):
            for seen in outcome.get("configs", ()):
                yield from wrong_settings(step, seen)
            for key in sorted({*outcome, *on_stock} - {"configs", "text"}):
                if outcome.get(key) != on_stock.get(key):
                    yield f"{key}: {outcome.get(key)}, and on stock {on_stock.get(key)}"
            if "raised" in outcome and "raised" not in on_stock:
                yield outcome["text"]
        elif outcome != on_stock:
            yield f"{outcome}, and on stock {on_stock}"
    elif outcome and "raised" in outcome:
        yield f"{outcome['raised']}: {outcome['text']}"
    elif outcome:
        yield from wrong_settings(step, outcome)


def listing(steps):
    shown = [*(step for step in steps[:-1] if step.words[1] not in QUIET), steps[-1]]
    return "\n".join(
        "  {}: {}".format(s.words[0], " ".join(map(str, s.words[1:]))) for s in shown
    )


def assert_as_expected(steps, side, stock, idle_threads=(False, True)):
    words = [step.words for step in steps]
    # Stock does the same things in its main thread, under the stance of the model.
    alone = []
    for step in steps:
        if step.words[1] in EFFECTS:
            (stance,) = step.settings[STANCE]
            alone += [["main", "assign", STANCE, stance], ["main", *step.words[1:]]]
    reference = stock.ask("ask_programs.run", alone, False)[1::2] if alone else []
    for idle in idle_threads:
        how = f"On {side.name}{', beside an idle thread' if idle else ''}"
        try:
            outcomes = side.ask("ask_programs.run", words, idle)
        except AssertionError as error:
            raise AssertionError(f"{how}:\n{listing(steps)}\n{error}") from None
        on_stock = iter(reference)
        for index, (step, outcome) in enumerate(zip(steps, outcomes)):
            expected = next(on_stock) if step.words[1] in EFFECTS else None
            if found := "\n".join(faults(step, outcome, expected)):
                raise AssertionError(f"{how}:\n{listing(steps[: index + 1])}\n{found}")


def assert_as_on_stock(steps, side, stock):
    words = [step.words for step in steps]
    expected = stock.ask("ask_programs.run", words, False)
    for idle in (False, True):
        how = f"On {side.name}{', beside an idle thread' if idle else ''}"
        outcomes = side.ask("ask_programs.run", words, idle)
        for index, (outcome, on_stock) in enumerate(zip(outcomes, expected)):
            if without_text(outcome) != without_text(on_stock):
                cause = [s for s in words[: index + 1] if s[1] not in QUIET][-1]
                if is_known(side.name, f"program: {' '.join(map(str, cause[1:]))}"):
                    break  # From here on, the two have other random streams.
                found = f"{outcome}, and on stock {on_stock}"
                raise AssertionError(f"{how}:\n{listing(steps[: index + 1])}\n{found}")


def without_text(outcome):
    """An error's text has paths in it."""
    return {**outcome, "text": ""} if isinstance(outcome, dict) else outcome


def assert_right(steps, sides):
    stock, patched = sides
    check = assert_as_expected if patched.name == "full" else assert_as_on_stock
    check(steps, patched, stock)


def test_the_model_is_stock_where_it_means_to_be(sides, about):
    """With nested blocks in one thread, and from 2.12 with config in tasks as well."""
    stock, keys = sides[0], list(about["defaults"])

    def check(chosen):
        in_one_task = [choice for choice in chosen if choice[0] != "start"]
        programs = [Builder(about, [STANCE, *keys], nested=True).build(in_one_task)]
        if about["contexts"]:
            programs.append(Builder(about, keys, ["task"], nested=True).build(chosen))
        for steps in programs:
            assert_as_expected(steps, stock, stock, [False])

    for_programs(15, SCOPES, 20, check)


@pytest.mark.parametrize("keys", ["stance", "one key", "all keys"])
def test_settings_follow_the_work(sides, about, keys):
    every = [*about["defaults"], STANCE]
    keys = {"stance": [STANCE], "one key": every[:1], "all keys": every}[keys]

    def check(chosen):
        assert_right(Builder(about, keys).build(chosen), sides)

    for_programs(25, SCOPES, 24, check)


@pytest.mark.parametrize("worker", ["thread", "old_pool", "to_thread"])
def test_a_workers_assignment_reaches_what_it_starts(sides, about, worker):
    chosen = [
        ("start", 0, KINDS.index(worker), 0),
        ("assign", 1, 0, 0),
        ("backward", 1, 1, 0),  # Deep enough to leave its thread.
        *(("start", 1, KINDS.index(k), 0) for k in ("thread", "old_pool", "new_pool")),
        ("start", 2, KINDS.index("thread"), 0),
        ("assign", 1, 0, 0),
    ]
    assert_right(Builder(about, [*about["defaults"]]).build(chosen), sides)


def test_compiles_leave_the_program_as_on_stock(sides, about):
    def check(chosen):
        steps = Builder(about, [*about["defaults"], STANCE]).build(chosen)
        assert_right(steps, sides)

    for_programs(12, COMPILES, 14, check)
