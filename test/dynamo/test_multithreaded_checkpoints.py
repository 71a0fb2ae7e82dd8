# Owner(s): ["module: activation checkpointing"]
"""Checkpoints and fork_rng, which rewind generators that all threads share."""

import contextlib
import functools
import sys
import threading
import time
import unittest
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from thread_test_utils import (
    Gate,
    in_pool,
    in_started_thread,
    in_thread,
    ThreadTestCase,
    WatchedLock,
    Worker,
)

import torch
from torch._dynamo.test_case import run_tests
from torch._prims.rng_prims import run_and_save_rng_state, run_with_rng_state
from torch.utils.checkpoint import (
    checkpoint,
    CheckpointFunction,
    CheckpointPolicy,
    create_selective_checkpoint_contexts,
)


WRONG, REPEATED = "wrong gradient", "numbers were repeated"


def draw():
    return tuple(torch.rand(4).tolist())


def dropout(x):
    return torch.dropout(x, 0.5, True)


def fork():
    return torch.random.fork_rng(devices=[])


def save_products(ctx, op, *args, **kwargs):
    is_product = op is torch.ops.aten.mm.default
    return (
        CheckpointPolicy.MUST_SAVE if is_product else CheckpointPolicy.PREFER_RECOMPUTE
    )


def nested(outer, inner):
    return lambda fn, x: outer(lambda y: inner(fn, dropout(y)), x)


plain = functools.partial(checkpoint, use_reentrant=False)
reentrant = functools.partial(checkpoint, use_reentrant=True)
selective = functools.partial(
    plain, context_fn=lambda: create_selective_checkpoint_contexts(save_products)
)
KINDS = (
    *(plain, reentrant, selective),
    *(nested(plain, plain), nested(plain, reentrant), nested(reentrant, plain)),
)


class CheckpointTestCase(ThreadTestCase):
    def check_gradient(self, kind, fn):
        """fn multiplies by masks, so for an input of ones its gradient is its result."""
        x = torch.ones(256, requires_grad=True)
        result = kind(fn, x)
        result.backward(torch.ones(256))
        self.assertTrue(x.grad.equal(result), WRONG)

    def check_distinct(self, numbers):
        self.assertEqual(len(set(numbers)), len(numbers), msg=REPEATED)


class CheckpointDrawTests(CheckpointTestCase):
    def check_stranger(self, disturbed_run):
        for kind in KINDS:
            theirs, runs = [], []

            def block(x):
                runs.append(None)  # noqa: B023
                for _ in range(2):
                    if len(runs) == disturbed_run:  # noqa: B023
                        theirs.append(in_thread(draw))  # noqa: B023
                    x = dropout(x)
                return x

            self.check_gradient(kind, block)
            self.assertTrue(theirs)
            self.check_distinct([*theirs, *(draw() for _ in range(4))])

    def test_other_thread_draws_during_the_forward(self):
        self.check_stranger(1)

    def test_other_thread_draws_during_the_recomputation(self):
        self.check_stranger(2)

    def test_checkpoint_that_draws_nothing_leaves_a_loader_alone(self):
        shuffles = []

        def block(x):
            if torch._C._current_graph_task_id() != -1:
                shuffles.append(in_thread(lambda: tuple(torch.randperm(32).tolist())))
            return x.sin()

        plain(block, torch.ones(2, requires_grad=True)).sum().backward()
        self.check_distinct([*shuffles, tuple(torch.randperm(32).tolist())])

    def test_other_thread_seeds_during_the_forward(self):
        def block(x):
            x = dropout(x)
            if torch._C._current_graph_task_id() == -1:
                in_thread(lambda: torch.manual_seed(7))
            return dropout(x)

        self.check_gradient(plain, block)

    def test_recomputations_that_overlap(self):
        gates = Gate(), Gate()

        def train(gate):
            def block(x):
                x = dropout(x)
                if torch._C._current_graph_task_id() != -1:
                    gate.hold()
                return dropout(x)

            self.check_gradient(plain, block)

        self.crossed(
            lambda: train(gates[0]), gates[0], lambda: train(gates[1]), gates[1]
        )

    def test_subclass_with_a_forward_of_its_own(self):
        class Subclass(CheckpointFunction):
            @staticmethod
            def forward(ctx, fn, preserve_rng_state, x):
                ctx.run_function, ctx.preserve_rng_state = fn, preserve_rng_state
                ctx.device_type, ctx.had_device_in_fwd = "cpu", False
                ctx.device_autocast_kwargs = ctx.cpu_autocast_kwargs = {
                    "enabled": False
                }
                ctx.fwd_cpu_state = torch.get_rng_state()
                ctx.inputs, ctx.tensor_indices = [None], [0]
                ctx.save_for_backward(x)
                return fn(x)

        self.check_gradient(lambda fn, x: Subclass.apply(fn, True, x), dropout)

    def test_second_backward_draws_the_same_again(self):
        def block(x):
            x = dropout(x)
            if torch._C._current_graph_task_id() == -1:
                in_thread(draw)
            return dropout(x)

        x = torch.ones(256, requires_grad=True)
        result = plain(block, x)
        for _ in range(2):
            (gradient,) = torch.autograd.grad(result.sum(), x, retain_graph=True)
            self.assertTrue(gradient.equal(result), WRONG)

    def check_thread_that_draws_in_both_passes(self, while_it_waits):
        """The checkpointed code does not need what that thread draws."""
        theirs, loaders = [], []

        def block(x):
            if torch._C._current_graph_task_id() == -1:
                theirs.append(in_thread(draw))
            else:
                with reporting_waits_for_recomputations():
                    loaders.append(Worker(draw).settle())
                while_it_waits()
            return dropout(x)

        self.check_gradient(plain, block)
        self.check_distinct([*theirs, loaders[0].result(), draw(), draw()])

    def test_loader_that_draws_in_both_passes_gets_new_numbers(self):
        self.check_thread_that_draws_in_both_passes(lambda: None)

    def test_loader_that_proved_unrelated_does_not_wait_again(self):
        steps, theirs, loaders = [Gate() for _ in range(4)], [], []

        def load():
            for step in steps:
                step.hold()
                theirs.append(draw())

        def block(x):
            with reporting_waits_for_recomputations():
                next(step for step in steps if not step.is_open()).open()
                loaders[0].settle()
            return dropout(x)

        loaders.append(self.start(load, steps[0]))
        self.check_gradient(plain, block)
        loaders[0].settle()
        self.check_gradient(plain, block)
        self.assertEqual(len(theirs), 4, msg="it waited again")
        self.check_distinct(theirs)

    def test_slow_recomputation_does_not_make_the_loader_its_helper(self):
        def compute():
            # Longer than a recomputation may stand still.
            end = time.monotonic() + 1.5
            while time.monotonic() < end:
                torch.ones(64, 64) @ torch.ones(64, 64)

        self.check_thread_that_draws_in_both_passes(compute)


@contextlib.contextmanager
def reporting_waits_for_recomputations():
    """A thread counts as settled once it waits for a recomputation to end."""
    if not (module := sys.modules.get("torch.utils._checkpoint_draws")):
        yield
        return
    wait, gate = module.Recomputation._stands_still, Gate()

    def reporting(self, draw):
        gate.hold()
        return wait(self, draw)

    with mock.patch.object(module.Recomputation, "_stands_still", reporting):
        yield
    gate.open()


class HelperThreadTests(CheckpointTestCase):
    """A thread that draws for the checkpointed code. These hold on stock too."""

    def check_helper(self, elsewhere, kinds=KINDS):
        def block(x):
            x = dropout(x) * elsewhere(lambda: dropout(torch.ones(256)))
            return dropout(x) * elsewhere(lambda: dropout(torch.ones(256)))

        for kind in kinds:
            self.check_gradient(kind, block)

    def test_pool_and_new_thread(self):
        self.check_helper(in_pool)
        self.check_helper(in_started_thread)

    def older_worker(self, **options):
        """Its jobs go through a plain list, so nothing tells whose they are."""
        jobs, ready = [], threading.Semaphore(0)

        def serve():
            while ready.acquire() and jobs:
                fn, results, done = jobs.pop()
                results.append(fn())
                done.set()

        def ask(fn, wait=threading.Event.wait):
            jobs.append((fn, results := [], done := threading.Event()))
            ready.release()
            wait(done)
            return results[0]

        self.addCleanup(Worker(serve, **options).result)
        self.addCleanup(ready.release)
        return ask

    def test_older_worker_behind_a_queue(self):
        self.check_helper(self.older_worker())

    def test_worker_that_the_forward_starts(self):
        for kind in plain, reentrant:
            workers = []

            def elsewhere(fn):
                workers[:] = workers or [self.older_worker(unrelated=False)]  # noqa: B023
                return workers[0](fn)  # noqa: B023

            self.check_helper(elsewhere, [kind])

    def test_worker_that_seeds_itself_keeps_its_seed(self):
        ask, seeds, drawn = self.older_worker(), iter(range(2)), []

        def block(x):
            drawn.append(ask(lambda: (torch.manual_seed(next(seeds)), draw())[1]))
            return x.sin()

        plain(block, torch.ones(2, requires_grad=True)).sum().backward()
        torch.manual_seed(1)
        self.assertEqual(drawn[1], draw())

    def test_worker_that_seeded_at_its_start(self):
        (ask := self.older_worker())(lambda: torch.manual_seed(5))
        self.check_gradient(plain, lambda x: x * ask(lambda: dropout(torch.ones(256))))

    def test_seeded_forks_may_run_in_another_order(self):
        def seeded_mask(seed):
            with fork():
                torch.manual_seed(seed)
                return dropout(torch.ones(256))

        def block(x):
            is_forward = torch._C._current_graph_task_id() == -1
            if is_forward:
                in_thread(draw)
            masks = {s: seeded_mask(s) for s in ((1, 2) if is_forward else (2, 1))}
            return x * (masks[1] + 2 * masks[2])

        self.check_gradient(plain, block)

    def test_older_worker_that_is_polled(self):
        def poll(done):
            while not done.wait(0.01):
                pass

        ask = self.older_worker()
        self.check_helper(lambda fn: ask(fn, poll), [plain])

    def test_older_worker_inside_a_seeded_fork(self):
        ask = self.older_worker()
        with fork():
            torch.manual_seed(3)
            self.check_helper(ask, [plain])

    @unittest.skipUnless(hasattr(torch.jit, "fork"), "no TorchScript forks")
    def test_thread_that_runs_no_python(self):
        unit = torch.jit.CompilationUnit(
            "def drop(x):\n  return torch.dropout(x, 0.5, True)\n"
            "def elsewhere(x):\n  return torch.jit.wait(torch.jit.fork(drop, x))\n"
        )
        for kind in (*KINDS, nested(reentrant, selective)):
            self.check_gradient(kind, lambda x: x * unit.elsewhere(torch.ones(256)))


class ForkTests(CheckpointTestCase):
    def seeded(self, seed, meanwhile=lambda: None):
        with fork():
            torch.manual_seed(seed)
            first = draw()
            meanwhile()
            return first, draw()

    def test_seed_is_private(self):
        theirs = []
        for _ in range(2):
            beside = self.seeded(1, lambda: theirs.append(in_thread(draw)))
            self.assertTrue(beside == self.seeded(1), "the seed's numbers were lost")
        self.check_distinct([*theirs, *beside, draw()])

    def test_forks_that_cross_keep_their_seeds_and_the_programs_state(self):
        gates, before = (Gate(), Gate()), torch.get_rng_state()
        together = self.crossed(
            lambda: self.seeded(1, gates[0].hold),
            gates[0],
            lambda: self.seeded(2, gates[1].hold),
            gates[1],
        )
        alone = self.seeded(1), self.seeded(2)
        self.assertTrue(together == alone, "the seed's numbers were lost")
        self.assertEqual(torch.get_rng_state(), before)

    def test_other_thread_saves_the_programs_state(self):
        before = torch.get_rng_state()
        with fork():
            torch.manual_seed(1)
            saved = in_thread(torch.get_rng_state)
        self.assertTrue(saved.equal(before), "saw the fork's state")

    def test_fork_that_ends_in_another_thread_rewinds_nobody(self):
        def stream():
            with fork():
                yield

        steps = stream()
        with ThreadPoolExecutor(1) as worker:
            worker.submit(next, steps).result()
            mine = draw()
            next(steps, None)
        self.check_distinct([mine, draw()])

    def test_seed_reaches_threads_that_are_started_inside(self):
        expected = self.seeded(1)[0]
        for elsewhere in in_started_thread, in_pool:
            with fork():
                torch.manual_seed(1)
                self.assertEqual(elsewhere(draw), expected)

    def test_one_thread_can_use_the_generator_directly(self):
        expected, before = self.seeded(1)[0], torch.get_rng_state()
        with fork():
            torch.default_generator.manual_seed(1)
            self.assertEqual(draw(), expected)
        self.assertEqual(torch.default_generator.get_state(), before)


class CompiledCheckpointTests(CheckpointTestCase):
    def beside(self, call, name):
        """Another thread tries to draw just after the call's first use of that function."""
        gate, function = Gate(), getattr(torch, name)
        lock = WatchedLock(threading.RLock())

        def then_hold(*args):
            result = function(*args)
            gate.hold()
            return result

        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(torch, name, then_hold))
            if gates := sys.modules.get("torch._generator_gates"):
                stack.enter_context(mock.patch.object(gates.gate_of(-1), "lock", lock))
            return self.overlap(call, gate, draw, lock)

    def test_draw_between_saving_the_state_and_using_it(self):
        op = torch.ops.aten.rand.default
        (state, forward), _ = self.beside(
            lambda: run_and_save_rng_state(op, [4], device="cpu"), "get_rng_state"
        )
        again = run_with_rng_state(state, op, [4], device="cpu")
        self.assertTrue(again.equal(forward), WRONG)

    def test_draw_while_the_state_is_swapped(self):
        op = torch.ops.aten.rand.default
        state, forward = run_and_save_rng_state(op, [4], device="cpu")
        again, theirs = self.beside(
            lambda: run_with_rng_state(state, op, [4], device="cpu"), "set_rng_state"
        )
        self.assertTrue(again.equal(forward), WRONG)
        self.check_distinct([theirs, tuple(forward.tolist()), draw()])

    def test_programs_own_operator_may_wait_for_a_thread_that_draws(self):
        def op(x):
            return x * in_pool(lambda: torch.rand(4))

        state, forward = run_and_save_rng_state(op, torch.ones(4))
        self.assertEqual(run_with_rng_state(state, op, torch.ones(4)), forward)

    def test_programs_own_operator_raises_if_it_was_disturbed(self):
        def op(x):
            in_thread(draw)
            return dropout(x)

        with self.assertRaisesRegex(RuntimeError, "Give each thread its own device"):
            run_and_save_rng_state(op, torch.ones(4))


if __name__ == "__main__":
    run_tests()
