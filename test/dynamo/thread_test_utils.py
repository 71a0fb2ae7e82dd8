# Owner(s): ["module: dynamo"]
"""
Helpers that force threads into a chosen interleaving.

A test holds one thread at a Gate and lets another run until it is done, is held at a
gate of its own, or has to wait for the compile lock or a device's capture lock. Nothing depends on timing: the
timeouts only turn a hang into a failure.
"""

import _thread
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch
import torch._dynamo.test_case
from torch._dynamo import convert_frame
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import get_proxy_mode


TIMEOUT = 240
FX_ERROR = "using FX to symbolically trace a dynamo-optimized function"

_progress = threading.Condition()


def _report(**state):
    with _progress:
        vars(threading.current_thread()).update(state)
        _progress.notify_all()


class Gate:
    """Holds the first thread that passes, until it is opened."""

    def __init__(self):
        self.reached = False
        self._opened = threading.Event()

    def hold(self):
        if not self.reached:
            self.reached = True
            _report(held_at=self)
            if not self._opened.wait(TIMEOUT):
                raise TimeoutError("the gate was never opened")

    def open(self):
        self._opened.set()

    def is_open(self):
        return self._opened.is_set()

    def backend(self, gm, example_inputs):
        """A backend that holds its compile."""
        self.hold()
        return gm.forward

    def in_aot_trace(self):
        """An identity for compiled code that holds AOTAutograd's FX trace of it."""

        def hold_in_trace(x):
            if get_proxy_mode() is not None:
                self.hold()
            return x.clone()

        return torch.compiler.allow_in_graph(hold_in_trace)

    def in_call(self):
        """A function for compiled code that breaks the graph and holds the call."""
        return torch.compiler.disable(lambda: self.hold())


class WatchedLock:
    """Holds a thread at `waiting` when it would have to wait for the lock."""

    def __init__(self, lock):
        self.lock, self.waiting = lock, Gate()

    def __enter__(self):
        if not self.lock.acquire(blocking=False):
            self.waiting.hold()
            self.lock.acquire()

    def __exit__(self, *exc_info):
        self.lock.release()

    def _is_owned(self):
        return self.lock._is_owned()


class Worker(threading.Thread):
    """By default a thread that has nothing to do with the blocks of its creator."""

    def __init__(self, fn, *, unrelated=True):
        super().__init__(daemon=True)
        self.fn = fn
        self.value = self.error = self.held_at = None
        self.done = self.waiting_for_lock = self.waited_for_lock = False
        if unrelated:
            started = threading.Event()
            _thread.start_new_thread(lambda: self.start() or started.set(), ())
            started.wait()
        else:
            self.start()

    def run(self):
        try:
            self.value = self.fn()
        except BaseException as error:
            self.error = error
        finally:
            _report(done=True)

    def settle(self):
        """Wait until this thread can get no further by itself."""

        def is_stuck():
            is_held = self.held_at is not None and not self.held_at.is_open()
            return self.done or is_held or self.waiting_for_lock

        with _progress:
            if not _progress.wait_for(is_stuck, TIMEOUT):
                raise TimeoutError("the thread made no progress")
        return self

    def result(self, timeout=TIMEOUT):
        self.join(timeout)
        if self.is_alive():
            raise TimeoutError("the thread is deadlocked")
        if self.error is not None:
            raise self.error
        return self.value


def in_thread(fn):
    return Worker(fn).result()


def in_started_thread(fn):
    return Worker(fn, unrelated=False).result()


def in_pool(fn):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(fn).result()


def on_autograd_thread(fn):
    """Call fn from one of autograd's own threads, which a deep backward() reaches."""
    caller, results = threading.get_ident(), []

    def descend(grad=None):
        if threading.get_ident() != caller:
            results.append(fn())
            return
        with torch.enable_grad():
            leaf = torch.ones((), requires_grad=True)
            leaf.register_hook(descend)
            (leaf * 2).backward()

    descend()
    return results[0]


def run_forward(gm, example_inputs):
    # A lazy forward that is looked up only once goes through Module.__call__ each time.
    return lambda *args: gm.forward(*args)


class CountingBackend:
    """Counts the graphs that it compiles, and the calls of them."""

    def __init__(self, inner=run_forward):
        self.inner = inner
        self.compiles = self.runs = 0

    def __call__(self, gm, example_inputs):
        compiled = self.inner(gm, example_inputs)
        self.compiles += 1

        def run(*args):
            self.runs += 1
            return compiled(*args)

        return run


class Hooked(torch.nn.Module):
    """Calls a hook, then a submodule."""

    def __init__(self, hook):
        super().__init__()
        self.hook = hook
        self.linear = torch.nn.Linear(4, 4)

    def forward(self, x):
        self.hook()
        return self.linear(x)


def warm_function():
    backend = CountingBackend()
    compiled = torch.compile(lambda x: x.sin(), backend=backend)
    compiled(torch.ones(4))
    backend.runs = 0
    return lambda x=torch.ones(4): compiled(x), backend  # noqa: B008


def inside_trace(fn):
    results = []
    torch.fx.symbolic_trace(Hooked(lambda: results.append(fn())))
    return results[0]


def check_private_flag(test, module, name, query, while_set):
    def check(expected):
        scope = {}
        exec(f"from {module.__name__} import {name} as imported", scope)
        for value in (getattr(module, name), scope["imported"], query()):
            test.assertIs(value, expected)

    check(False)
    while_set(lambda: check(True))
    with mock.patch.object(module, name, True):
        with mock.patch(f"{module.__name__}.{name}", False):
            check(False)
        check(True)
    check(False)
    for value in (True, False):
        setattr(module, name, value)
        check(value)


def _reporting(wait):
    def reporting_wait(*args):
        _report(waiting_for_lock=True, waited_for_lock=True)
        try:
            return wait(*args)
        finally:
            _report(waiting_for_lock=False)

    return reporting_wait


class _ReportingRLock:
    def __init__(self):
        self._lock = threading.RLock()
        self.acquire, self.release = self._lock.acquire, self._lock.release
        self._is_owned = self._lock._is_owned

    def __enter__(self):
        self.acquire(blocking=False) or _reporting(self.acquire)()

    def __exit__(self, *exc_info):
        self.release()


class ThreadTestCase(torch._dynamo.test_case.TestCase):
    def setUp(self):
        super().setUp()
        if not hasattr(torch._subclasses, "_device_guard"):
            # Stock 2.10 and 2.11 crash if the first one belongs to a thread that exits,
            # which would hide the failure that a test is about.
            with FakeTensorMode():
                pass
        if captures := getattr(torch.cuda, "_capture_locks", None):
            waits = mock.patch.object(
                captures, "_wait_for", _reporting(captures._wait_for)
            )
            waits.start()
            self.addCleanup(waits.stop)
        if lock := getattr(torch.utils, "_compile_lock", None):
            patch = mock.patch.object(lock, "wait_for", _reporting(lock.wait_for))
        else:
            patch = mock.patch.object(convert_frame, "compile_lock", _ReportingRLock())
        patch.start()
        self._stop_reporting = patch.stop

    def tearDown(self):
        self._stop_reporting()
        super().tearDown()

    def start(self, fn, gate):
        """Run fn in a thread, up to the gate."""
        self.addCleanup(gate.open)
        worker = Worker(fn).settle()
        if worker.held_at is not gate:
            worker.result()
            self.fail("the thread did not reach the gate")
        return worker

    def during(self, first, gate, second, *, may_wait=False):
        """Run second while first is held at the gate, and return both results."""
        a = self.start(first, gate)
        b = Worker(second).settle()
        gate.open()
        a.join(TIMEOUT)
        results = b.result(), a.result()
        if not may_wait:
            self.assertFalse(b.waited_for_lock, "waited for the compile lock")
        return results[::-1]

    def overlap(self, first, gate, second, lock):
        """Like during(), where second may have to wait for this lock."""
        a = self.start(first, gate)
        b = Worker(second).settle()
        gate.open()
        lock.waiting.open()
        return a.result(), b.result()

    def crossed(self, first, first_gate, second, second_gate):
        """First enters, second enters or waits its turn, first leaves, second leaves."""
        a = self.start(first, first_gate)
        b = Worker(second).settle()
        first_gate.open()
        a.join(TIMEOUT)
        second_gate.open()
        b.join(TIMEOUT)
        results = a.result(), b.result()
        self.assertTrue(second_gate.reached)
        return results

    def during_trace(self, fn, **kwargs):
        gate = Gate()
        model = Hooked(gate.hold)
        return self.during(lambda: torch.fx.symbolic_trace(model), gate, fn, **kwargs)[
            1
        ]

    def during_compile(self, fn, **kwargs):
        """Run fn while another thread's compile is inside AOTAutograd's trace."""
        gate = Gate()
        hold = gate.in_aot_trace()
        compiled = torch.compile(lambda x: hold(x).cos(), backend="aot_eager")
        return self.during(lambda: compiled(torch.ones(4)), gate, fn, **kwargs)[1]

    def during_export(self, fn, **kwargs):
        gate = Gate()
        model = Hooked(gate.hold)

        def export():
            return torch.export.export(model, (torch.ones(4),), strict=False)

        return self.during(export, gate, fn, **kwargs)[1]
