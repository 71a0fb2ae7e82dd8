import re
from importlib.util import find_spec

import pytest

needs_cuda_wheel = pytest.mark.skipif(
    not find_spec("triton"), reason="the stand-in needs a CUDA wheel of torch"
)


def count(report, words):
    return sum(map(int, re.findall(rf"^  (\d+) .*{words}", report, re.MULTILINE)))


def names(report, label):
    return set(re.search(rf"^    {label}: (.*)", report, re.MULTILINE)[1].split(", "))


def line_of(release):
    return tuple(map(int, release.split(".")[:2]))


def tier(report):
    return report.splitlines()[-1].removeprefix("tier: ")


def test_calls_beside_a_trace(run, release):
    _, report = run("calls_beside_a_trace")
    found = count(report, "FX error"), count(report, "uncompiled"), tier(report)
    if line_of(release) >= (2, 14):
        assert found == (0, 0, "full")
    else:
        assert found == (3, 1, "full")
        assert "calling threads: MainThread\n    tracing threads: tracer_0" in report


def test_calls_beside_a_compile(run, release):
    _, report = run("calls_beside_a_compile")
    expected = 0 if line_of(release) >= (2, 13) else 2
    assert (count(report, "FX error"), tier(report)) == (expected, "full")


def test_each_use_by_a_second_thread_is_listed_and_left_alone(run):
    output, report = run("each_use_by_a_second_thread")
    assert "No fault of stock" in report and tier(report) == "full"
    assert names(report, "called compiled code") == {"caller_0", "compiler_0"}
    assert names(report, "compiled") == {"compiler_0"}
    assert names(report, "traced") == {"tracer_0"}
    drew = {name.partition("-")[0] for name in names(report, "drew random numbers")}
    assert drew == {"dropper_0", "shuffler_0", "Dummy"}
    unwatched, _ = run("each_use_by_a_second_thread", watched=False)
    assert output == unwatched


@pytest.mark.parametrize(
    ("program", "device"),
    [
        ("draws_beside_compiles", "cpu"),
        pytest.param("draws_on_cuda", "cuda:0", marks=needs_cuda_wheel),
    ],
)
def test_draws_beside_compiles(run, on_full, program, device):
    _, report = run(program, cuda=device != "cpu")
    assert (count(report, "rewound"), tier(report)) == (3 * on_full, "full")
    assert "brief_0" in names(report, "drew random numbers")
    if on_full:
        assert names(report, "compiling threads") == {"compiler_0", "tuner_0"}
        assert names(report, "devices") == {device}


@pytest.mark.parametrize(
    ("program", "cuda"),
    [
        ("draws_beside_checkpoints", False),
        pytest.param("checkpoints_on_cuda", True, marks=needs_cuda_wheel),
    ],
)
def test_draws_beside_checkpoints_and_forks(run, on_full, program, cuda):
    _, report = run(program, cuda=cuda)
    assert (count(report, "overlapped"), tier(report)) == (4 * on_full, "full")
    if on_full:
        checkpointing = {"forward_0", "recomputation_0", "MainThread"}
        assert names(report, "threads with checkpoints") == checkpointing
        assert names(report, "threads with forks") == {"fork_0"}
        assert names(report, "threads that drew meanwhile") == {"MainThread", "older_0"}


def test_each_compile_that_stock_would_repeat_is_counted(run, on_full):
    compiles, report = run("misses_together")
    assert (count(report, "just compiled"), tier(report)) == (3 * on_full, "full")
    assert int(compiles) + count(report, "just compiled") == 4


@pytest.mark.parametrize(
    ("program", "cuda"),
    [("trainer", False), pytest.param("trainer_on_cuda", True, marks=needs_cuda_wheel)],
)
def test_trainer_with_a_loader_and_an_idle_thread_is_cleared(run, program, cuda):
    _, report = run(program, cuda=cuda)
    assert "Watched 2 processes " in report and tier(report) == "none"


@needs_cuda_wheel
def test_autograds_thread_counts_as_a_second_thread_that_calls_it(run):
    _, report = run("backward_of_a_second_thread", cuda=True)
    assert names(report, "drew random numbers") == {"(the caller of a backward pass)"}
    assert tier(report) == "full"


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
    assert count(report, "recompile limit") == 3 and "Watched 3 processes " in report
    assert len(names(report, "drew random numbers")) == 3
