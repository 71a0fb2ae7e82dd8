import re
from importlib.util import find_spec

import pytest


def count(report, words):
    return sum(map(int, re.findall(rf"^  (\d+) \w+ .*{words}", report, re.MULTILINE)))


def line_of(release):
    return tuple(map(int, release.split(".")[:2]))


def tier(report):
    return report.splitlines()[-1].removeprefix("tier: ")


def test_calls_beside_a_trace(run, release):
    _, report = run("calls_beside_a_trace")
    found = count(report, "FX error"), count(report, "uncompiled"), tier(report)
    if line_of(release) >= (2, 14):
        assert found == (0, 0, "none")
    else:
        assert found == (3, 1, "minimal")
        assert "calling threads: MainThread\n    tracing threads: tracer_0" in report


def test_calls_beside_a_compile(run, release):
    _, report = run("calls_beside_a_compile")
    expected = (0, "none") if line_of(release) >= (2, 13) else (2, "minimal")
    assert (count(report, "FX error"), tier(report)) == expected


def test_draws_beside_compiles(run):
    _, report = run("draws_beside_compiles")
    assert (count(report, "rewound"), tier(report)) == (3, "full")
    assert "compiling threads: compiler_0, tuner_0" in report
    assert "brief_0" in report and "devices: cpu\n" in report


@pytest.mark.skipif(
    not find_spec("triton"), reason="the stand-in needs a CUDA wheel of torch"
)
def test_draws_on_the_stand_in_for_cuda(run):
    _, report = run("draws_on_cuda", cuda=True)
    assert (count(report, "rewound"), tier(report)) == (3, "full")
    assert "devices: cuda:0\n" in report


def test_limit_across_devices(run):
    _, report = run("two_devices")
    assert (count(report, "recompile limit"), tier(report)) == (1, "full")
    assert "frames: shift (" in report and "devices: cpu, meta\n" in report


def test_one_thread_is_left_alone_and_needs_no_tier(run):
    output, report = run("one_thread")
    assert "TENSOR_MATCH" in output and output == run("one_thread", watched=False)[0]
    assert "Watched 1 process " in report and tier(report) == "none"


def test_children_are_summed(run):
    _, report = run("children")
    assert count(report, "rewound") == 3 and "Watched 3 processes " in report
