"""Progress and errors, as read from the build's output."""

import itertools

from threadfix.source.build_output import BuildProgress, first_error


def test_time_left_forgets_a_run_of_cache_hits(capsys):
    seconds = itertools.accumulate([0] * 500 + [36] * 500)
    progress = BuildProgress(clock=lambda: next(seconds))
    for step in range(1, 801):
        progress.read(f"[{step}/1000] Building CXX object")
        progress.read("warning: not a step")
    assert capsys.readouterr().err.endswith("80% 800/1000, about 2 h 0 min left\n")


def test_first_error_skips_the_command_and_its_warnings():
    log = [
        "-- Performing Test HAS_WERROR - Failed",
        "FAILED: a.o",
        "c++ -Werror=format -c a.cpp",
        "a.cpp:1: warning: unused variable",
        "a.cpp:2: error: the cause",
        "FAILED: b.o",
        "c++ -c b.cpp",
        "b.cpp:1: error: a later one",
    ]
    assert first_error(log) == "  FAILED: a.o\n  a.cpp:2: error: the cause"


def test_first_error_of_cmake():
    log = ["CMake Error at a.cmake:1:", "  no such library", "", "-- Configuring incomplete"]
    assert first_error(log) == "  CMake Error at a.cmake:1:\n    no such library"


def test_unknown_failure_shows_the_end_of_the_log():
    assert first_error([*["noise"] * 50, "ImportError: yaml", ""]).endswith("ImportError: yaml")
