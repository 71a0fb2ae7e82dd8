# Owner(s): ["module: activation checkpointing"]
"""Checkpoints on CUDA, whose recomputations run on autograd's threads."""

import contextlib
import sys
import threading
import types
import unittest
from unittest import mock

import stand_in_cuda
from cuda_test_utils import needs_cuda, needs_stand_in
from graphed_programs import captured
from thread_test_utils import Gate, in_thread, ThreadTestCase, TIMEOUT, WatchedLock

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.test_case import run_tests
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils.checkpoint import checkpoint


WRONG, REPEATED = "the recomputation drew other numbers", "numbers were repeated"


def leaf(device="cuda"):
    return torch.ones(256, device=device, requires_grad=True)


def mask(device="cuda"):
    return tuple(torch.dropout(torch.ones(256, device=device), 0.5, True).tolist())


def extension():
    """As flash-attn does: it takes an offset from the generator, with no operator."""
    generator = torch.cuda.default_generators[0]
    generator.set_offset((offset := generator.get_offset()) + 4)
    return offset


def attention():
    q = torch.ones(1, 1, 32, 32, device="cuda")
    attend = torch.ops.aten._scaled_dot_product_efficient_attention
    return tuple(x.item() for x in attend(q, q, q, None, True, 0.5)[2:])


@contextlib.contextmanager
def watched_checkpoint_locks():
    """The locks that checkpoints make inside are all this one."""
    lock = WatchedLock(threading.RLock())
    if module := sys.modules.get("torch.utils._checkpoint_draws"):
        shim = types.SimpleNamespace(**{**vars(threading), "RLock": lambda: lock})
        with mock.patch.object(module, "threading", shim):
            yield lock
    else:
        yield lock


class CudaCheckpointTests(ThreadTestCase):
    def both_passes(self, draw, disturbed, *, reentrant=False):
        """What the forward and the recomputation draw, if a stranger draws in that one."""
        passes, theirs = [], []

        def block(x):
            passes.append([])
            for _ in range(2):
                if len(passes) == disturbed:
                    theirs.append(in_thread(mask))
                passes[-1].append(draw())
            return x.sin()

        checkpoint(block, leaf(), use_reentrant=reentrant).sum().backward()
        theirs += [mask() for _ in range(4)]
        self.assertTrue(passes[0] == passes[1], WRONG)
        self.assertEqual(len(set(theirs)), len(theirs), msg=REPEATED)

    def check_beside_a_stranger(self, draw):
        for disturbed in 1, 2:
            for reentrant in False, True:
                self.both_passes(draw, disturbed, reentrant=reentrant)

    @needs_cuda()
    def test_dropout(self):
        self.check_beside_a_stranger(mask)

    @needs_cuda()
    def test_attention(self):
        self.check_beside_a_stranger(attention)

    @needs_cuda()
    def test_replay_of_a_graph_that_draws(self):
        x = torch.ones(256, device="cuda")
        replay = captured(lambda: torch.dropout(x, 0.5, True))
        self.check_beside_a_stranger(lambda: tuple(replay().tolist()))

    @needs_cuda()
    def test_extension_is_rewound_with_one_thread(self):
        self.both_passes(lambda: (mask(), extension(), extension()), disturbed=None)

    @needs_cuda()
    def test_extension_beside_a_stranger_raises(self):
        for disturbed in 1, 2:
            with self.assertRaisesRegex(RuntimeError, "each thread its own device"):
                self.both_passes(extension, disturbed)

    @needs_cuda()
    def test_extension_before_the_strangers_draw_does_not_raise(self):
        offsets = []

        def block(x):
            offsets.append(extension())
            if len(offsets) == 1:
                in_thread(mask)
            return x.sin()

        checkpoint(block, leaf(), use_reentrant=False).sum().backward()
        self.assertEqual(offsets[0], offsets[1])

    @needs_cuda()
    def test_loader_on_the_cpu_is_left_alone(self):
        theirs = []

        def block(x):
            if torch._C._current_graph_task_id() != -1:
                theirs.append(in_thread(lambda: mask("cpu")))
            return x.sin()

        checkpoint(block, leaf(), use_reentrant=False).sum().backward()
        self.assertTrue(theirs[0] != mask("cpu"), REPEATED)

    @needs_cuda()
    def test_seeded_fork_reaches_a_gradient_hook_and_no_stranger(self):
        def seeded(meanwhile):
            drawn, x = [], leaf()
            x.register_hook(lambda _: (meanwhile(), drawn.append(mask()))[1])
            with torch.random.fork_rng(devices=[0]):
                torch.cuda.manual_seed(1)
                x.sum().backward()
            return drawn

        alone, beside = seeded(lambda: None), seeded(lambda: in_thread(mask))
        self.assertTrue(alone == beside, "the seed's numbers were lost")

    @needs_cuda(2)
    def test_checkpoint_on_two_devices_is_recomputed_once(self):
        runs, second_came = [], threading.Event()

        def block(a, b):
            runs.append(None)
            if len(runs) == 2:
                self.assertTrue(second_came.wait(TIMEOUT))
            elif len(runs) == 3:
                second_came.set()
            return a.sin(), b.sin()

        with watched_checkpoint_locks() as lock:
            lock.waiting.hold = second_came.set
            a, b = checkpoint(block, leaf(0), leaf(1), use_reentrant=False)
            try:
                torch.autograd.backward([a, b], [*map(torch.ones_like, (a, b))])
            finally:
                self.assertEqual(len(runs), 2, msg="recomputed twice")

    @unittest.skipIf(torch.__version__ < "2.7", "it has no generators of its own")
    @needs_stand_in
    def test_threads_that_share_a_compiled_checkpoint(self):
        gate, armed = Gate(), []

        def compiler(graph, inputs):
            def run(args):
                if armed:
                    gate.hold()
                return graph(*args)

            run._boxed_call = True
            return run

        @torch.compile(
            backend=aot_autograd(
                fw_compiler=compiler, partition_fn=min_cut_rematerialization_partition
            )
        )
        def step(x):
            block = lambda x: torch.dropout(x, 0.5, True).sin()  # noqa: E731
            return checkpoint(block, x, use_reentrant=False)

        def forward():
            result, me = step(leaf()), threading.get_native_id()
            return result, [d[:3] for d in stand_in_cuda.draws() if d.thread == me][-1]

        with watched_checkpoint_locks() as lock:
            step(leaf()).sum().backward()
        armed.append(True)
        for result, drawn in self.overlap(forward, gate, forward, lock):
            result.sum().backward()
            self.assertTrue(stand_in_cuda.draws()[-1][:3] == drawn, WRONG)


if __name__ == "__main__":
    run_tests()
