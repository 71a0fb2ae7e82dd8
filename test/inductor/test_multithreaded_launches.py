# Owner(s): ["module: inductor"]
"""
CUDA graphs and kernel tuning. Except where a test needs a GPU, PyTorch's own logic runs
around stand-ins for a recording, a capture or a launcher.
"""

import contextlib
import importlib.util
import threading
import types
import unittest
import weakref
from unittest import mock

from device_test_utils import needs_devices
from thread_test_utils import Gate, in_thread, ThreadTestCase, WatchedLock, Worker

import torch
from torch._dynamo.test_case import run_tests
from torch._inductor import compile_fx, cudagraph_trees, output_code
from torch._inductor.cudagraph_trees import CUDAGraphTreeManager
from torch._inductor.triton_bundler import TritonBundler


needs_gpu = unittest.skipUnless(torch.cuda.is_available(), "needs a GPU")


class LaunchTestCase(ThreadTestCase):
    def patch(self, target, name, value, **options):
        patch = mock.patch.object(target, name, value, **options)
        self.addCleanup(patch.stop)
        return patch.start()


class CudaGraphTests(LaunchTestCase):
    def stand_in_graph(self, before_replay=lambda: None):
        """Doubles its input. Its recordings copy that to a fixed buffer, as CUDA's do."""
        self.recordings = []

        def record(model, inputs, *args, **kwargs):
            buffer = inputs[0].clone()
            self.recordings.append(weakref.ref(buffer))

            def replay(inputs):
                buffer.copy_(inputs[0])
                before_replay()
                return model([buffer])

            return replay, model([buffer])

        self.patch(cudagraph_trees, "cudagraphify", record)
        if importlib.util.find_spec("torch._inductor.graph_tree_backend"):
            backend = importlib.import_module("torch._inductor.graph_tree_backend")
            self.patch(backend, "is_graph_tree_backend_available", lambda: True)
            self.patch(torch.accelerator, "current_accelerator", lambda **_: None)
        graph = compile_fx.cudagraphify(
            lambda inputs: [inputs[0] * 2],
            device_index=0,
            stack_traces=[],
            is_backward=False,
            is_inference=True,
        )
        return lambda value: graph([torch.tensor(float(value))])[0].item()

    def stand_in_manager(self):
        manager = cudagraph_trees.get_container(0).tree_manager = mock.Mock()
        return manager

    def in_backward(self, fn, device):
        """Call fn on the device's autograd thread."""
        leaf, results = torch.ones((), device=device, requires_grad=True), []
        leaf.register_hook(lambda grad: results.append(fn()))
        (leaf * 2).backward()
        return results[0]

    def test_each_thread_has_its_own_state(self):
        def container():
            self.assertIsNone(cudagraph_trees.get_manager(0, False))
            return cudagraph_trees.get_container(0)

        self.assertIsNot(in_thread(container), in_thread(container))

    def test_thread_can_compile_an_optimizer(self):
        from torch._dynamo.variables import optimizer

        is_static = optimizer._is_static_for_cudagraphs
        on_gpu = types.SimpleNamespace(is_cuda=True, device=torch.device("cuda", 0))
        self.patch(optimizer, "_is_static_for_cudagraphs", lambda _: is_static(on_gpu))
        weight = torch.nn.Parameter(torch.ones(2))
        weight.grad = torch.ones(2)
        sgd = torch.optim.SGD([weight], lr=0.5)
        in_thread(torch.compile(lambda: sgd.step(), backend="eager"))
        self.assertEqual(weight.tolist(), [0.5, 0.5])

    @needs_devices(1)
    def test_backward_has_its_callers_state(self, devices):
        def container():
            return cudagraph_trees.get_container(0)

        def train():
            mine = container()
            self.assertIs(self.in_backward(container, devices[0]), mine, "not mine")

        # A caller with no state leaves the autograd thread to make its own.
        in_thread(lambda: self.in_backward(container, devices[0]))
        in_thread(train)

    def test_overlapping_replays_keep_their_inputs(self):
        gate = Gate()
        graph = self.stand_in_graph(gate.hold)
        results = self.during(lambda: (graph(0), graph(1))[1], gate, lambda: graph(50))
        self.assertEqual(results, (2, 100), "shared a recording")

    def test_one_thread_records_once(self):
        graph = self.stand_in_graph()
        self.assertEqual([graph(1), graph(2), graph(3)], [2, 4, 6])
        self.assertEqual(len(self.recordings), 1)

    @needs_devices(1)
    def test_backward_has_its_callers_recordings(self, devices):
        graph = self.stand_in_graph()

        def train():
            cudagraph_trees.get_container(0)
            return [self.in_backward(lambda: graph(1), devices[0]) for _ in range(2)]

        self.assertEqual([in_thread(train), in_thread(train)], [[2, 2], [2, 2]])
        self.assertEqual(len(self.recordings), 2, "shared a recording")

    def test_recordings_outlive_their_thread_as_long_as_its_results(self):
        graph = self.stand_in_graph()

        def work():
            manager = self.stand_in_manager()
            manager.current_node.all_outputs_are_dead.return_value = False
            graph(1)
            return manager

        manager = in_thread(work)
        in_thread(lambda: graph(1))
        self.assertIsNotNone(self.recordings[0](), "freed under its results")
        manager.shutdown.assert_not_called()
        manager.current_node.all_outputs_are_dead.return_value = True
        for _ in range(5):
            in_thread(lambda: graph(1))
        manager.shutdown.assert_called_once()
        self.assertIsNone(self.recordings[1]())

    def generations_around(self, fn):
        """The generation that this thread sees before and after fn."""
        before = CUDAGraphTreeManager.get_curr_generation()
        fn()
        return before, CUDAGraphTreeManager.get_curr_generation()

    def test_only_own_calls_begin_a_generation(self):
        def fn(x):
            return x + 1

        x = torch.ones(2)
        for compiled in torch.compile(fn, backend="eager"), torch._dynamo.run(fn):

            def call(compiled=compiled):
                compiled(x)

            call()  # reset() starts the count again, so compare two calls.
            self.assertNotEqual(*self.generations_around(call))
            before, after = self.generations_around(lambda: in_thread(call))
            self.assertEqual(before, after, "ended by another thread")

    def test_only_own_marks_begin_a_generation(self):
        self.addCleanup(cudagraph_trees.reset_cudagraph_trees)
        mark = torch.compiler.cudagraph_mark_step_begin
        before, after = self.generations_around(lambda: in_thread(mark))
        self.assertEqual(before, after, "ended by another thread")
        self.assertFalse(CUDAGraphTreeManager.user_invoked_mark_step())
        self.assertNotEqual(*self.generations_around(mark))
        compiled = torch.compile(lambda x: x + 1, backend="eager")
        self.assertEqual(*self.generations_around(lambda: compiled(torch.ones(2))))

    @needs_devices(1)
    def test_backward_is_in_its_callers_generation(self, devices):
        generation = CUDAGraphTreeManager.get_curr_generation
        compiled = torch.compile(lambda x: x + 1, backend="eager")
        compiled(torch.ones(2))
        mine = generation()
        in_thread(lambda: compiled(torch.ones(2)))
        seen = self.in_backward(generation, devices[0])
        self.assertEqual(seen, mine, "ended by another thread")

    def test_plain_backward_tells_its_callers_manager(self):
        if not hasattr(output_code, "maybe_handle_backward_generation"):
            self.skipTest("this release does it inside post_compile")
        graph = mock.Mock(fx_kwargs={"is_backward": True})
        self.addCleanup(setattr, cudagraph_trees.get_container(0), "tree_manager", None)
        compilers = self.stand_in_manager()
        output_code.maybe_handle_backward_generation(graph, mock.Mock(value=0))

        def backward():
            manager = self.stand_in_manager()
            graph.current_callable([])
            return manager

        in_thread(backward).set_to_running_backward.assert_called_once()
        compilers.set_to_running_backward.assert_not_called()

    @unittest.skipIf(torch.__version__ >= "2.13", "this release has the lock")
    def test_no_thread_synchronizes_during_a_capture(self):
        gate, capturing = Gate(), []

        @contextlib.contextmanager
        def capture(*args, **kwargs):
            capturing.append(True)
            gate.hold()
            yield
            capturing.pop()

        def synchronize():
            self.assertFalse(capturing, "invalidated a capture")

        cuda = mock.MagicMock(graph=capture, synchronize=synchronize)
        self.patch(cudagraph_trees, "torch", mock.MagicMock(cuda=cuda))
        lock = WatchedLock(threading.RLock())
        self.patch(cudagraph_trees, "graph_capture_lock", lock, create=True)

        def make_pool():
            CUDAGraphTreeManager(0)

        self.overlap(make_pool, gate, make_pool, lock)

    @needs_gpu
    def test_threads_train_with_cuda_graphs(self):
        def loss_of(weight, x):
            return (x @ weight).sin().sum()

        compiled = torch.compile(loss_of, mode="reduce-overhead")
        # A capture does not survive another thread's draw or synchronize.
        turn, together = threading.Lock(), threading.Barrier(3, timeout=240)

        def train(value):
            weight = torch.nn.Parameter(torch.full((8, 8), value, device="cuda"))
            x = torch.ones(8, 8, device="cuda")
            (expected,) = torch.autograd.grad(loss_of(weight, x), weight)

            def step():
                weight.grad = None
                compiled(weight, x).backward()
                torch.testing.assert_close(weight.grad, expected)

            with turn:
                for _ in range(3):
                    step()
            together.wait()
            for _ in range(100):
                step()
            return cudagraph_trees.get_manager(x.device.index, False)

        workers = [Worker(lambda v=v: train(v)) for v in (0.1, 0.2, 0.3)]
        managers = {worker.result() for worker in workers}
        self.assertEqual(len(managers - {None}), 3)

    @needs_gpu
    def test_result_of_a_finished_thread_survives(self):
        compiled = torch.compile(lambda x: x.sin() + 1, mode="reduce-overhead")
        x = torch.ones(1024, device="cuda")

        def replay(x):
            for _ in range(3):
                result = compiled(x)
            return result

        result = in_thread(lambda: replay(x))
        in_thread(lambda: replay(x * 2))
        torch.cuda.empty_cache()
        self.assertEqual(result, x.sin() + 1)


class Kernel:
    """A loaded binary, which cannot be launched once it is closed."""

    closed = False

    def launch(self):
        if self.closed:
            raise RuntimeError("launched a closed kernel")

    def close(self):
        self.closed = True


def make_launcher(config):
    # Inductor finds the kernel to close in its generated launcher's globals.
    scope = {"runner": Kernel().launch}
    launcher = eval("lambda *args, **kwargs: runner()", scope)
    vars(launcher).update(config=config, n_regs=0, n_spills=0, shared=0)
    vars(launcher).update(cache_hash=None, store_cubin=False, _is_static=True)
    return launcher


@unittest.skipUnless(importlib.util.find_spec("triton"), "needs Triton")
class AutotunerTests(LaunchTestCase):
    def make_tuner(self, sizes, **inductor_meta):
        import triton

        from torch._inductor.runtime.hints import DeviceProperties, HeuristicType
        from torch._inductor.runtime.triton_heuristics import CachingAutotuner

        fn = types.SimpleNamespace(__name__="kernel", src="", repr=repr)
        vars(fn).update(fn=None, __globals__={}, used_global_vals={})
        fn.arg_names = ["XBLOCK"]
        configs = [triton.Config({"XBLOCK": size}) for size in sizes]
        device = DeviceProperties("cpu", 0, multi_processor_count=1, cc=0)
        tuner = CachingAutotuner(
            fn,
            {"device": device, "signature": {}},
            configs,
            save_cache_hook=None,
            mutated_arg_names=[],
            optimize_mem=False,
            heuristic_type=HeuristicType.POINTWISE,
            inductor_meta=inductor_meta,
        )
        tuner.launchers = [make_launcher(config) for config in configs]
        tuner.lock = WatchedLock(tuner.lock)
        grid = {"grid": (1,)} if torch.__version__ < "2.7" else {}
        return tuner, lambda: tuner.run(stream=0, **grid)

    def test_overlapping_first_launches_tune_once(self):
        (tuner, launch), gate, timed = self.make_tuner([16, 32]), Gate(), []

        def bench(launcher, *args, **kwargs):
            timed.append(size := launcher.config.kwargs["XBLOCK"])
            gate.hold()
            launcher()
            return 1 / size

        tuner.bench = bench
        self.overlap(launch, gate, launch, tuner.lock)
        self.assertTrue(timed == [16, 32], f"tuned twice: {timed}")

    def test_overlapping_first_launches_descend_once(self):
        tuner, launch = self.make_tuner([16], coordinate_descent_tuning=True)
        gate, descents = Gate(), []

        def descend(launcher, *args, **kwargs):
            descents.append(launcher)
            gate.hold()
            with tuner.lock:  # As it does to compile each candidate.
                launcher.config.found_by_coordesc = True
            return launcher

        tuner.coordinate_descent_tuning = descend
        self.overlap(launch, gate, launch, tuner.lock)
        self.assertEqual(len(descents), 1, "tuned twice")

    def test_failed_tuning_is_tried_again(self):
        tuner, launch = self.make_tuner([16, 32])
        tuner.bench = mock.Mock(side_effect=[MemoryError, 2.0, 1.0])
        self.assertRaises(MemoryError, launch)
        in_thread(launch)
        self.assertEqual(tuner.launchers[0].config.kwargs, {"XBLOCK": 32})

    def test_tuned_launch_takes_no_lock(self):
        # A template is never marked as found by coordinate descent.
        for descends in False, True:
            tuner, launch = self.make_tuner([16], coordinate_descent_tuning=descends)
            tuner.coordinate_descent_tuning = lambda launcher, **kwargs: launcher
            launch()
            tuner.lock = mock.MagicMock()
            launch()
            tuner.lock.__enter__.assert_not_called()

    @unittest.skipUnless(hasattr(TritonBundler, "put_static_autotuner"), "no bundles")
    def test_launch_while_the_kernel_is_bundled(self):
        (tuner, launch), gate, bundle = self.make_tuner([16]), Gate(), []
        launch()

        class SlowToCopy:
            def __deepcopy__(self, memo):
                gate.hold()

        tuner.payload = SlowToCopy()
        tuner.precompile = lambda: self.fail("its launchers were gone")
        self.patch(TritonBundler, "_static_autotuners", bundle)
        self.during(lambda: TritonBundler.put_static_autotuner("", tuner), gate, launch)
        self.assertEqual(bundle[0].kernel.launchers, [])
        self.assertEqual(len(tuner.launchers), 1)


if __name__ == "__main__":
    run_tests()
