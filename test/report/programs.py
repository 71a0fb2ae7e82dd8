"""Programs to report on: python programs.py NAME. Events force each interleaving."""

import _thread
import os
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib import import_module
from queue import SimpleQueue

import torch
from torch._dynamo.testing import CompileCounter
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

LIMIT = 8  # Dynamo's default.


def in_thread(name, function):
    with ThreadPoolExecutor(1, name) as pool:
        return pool.submit(function).result()


@contextmanager
def paused(name, work):
    """Runs work(pause) in another thread, which stays in pause() for the length of the block."""
    reached, resume = threading.Event(), threading.Event()

    def pause():
        reached.set()
        resume.wait()

    with ThreadPoolExecutor(1, name) as pool:
        future = pool.submit(work, pause)
        future.add_done_callback(lambda _: reached.set())
        reached.wait()
        try:
            yield
        finally:
            resume.set()
        future.result()


def trace(pause):
    torch.fx.symbolic_trace(lambda x: (pause(), x + 1)[1])


def compile_with(action, device="cpu"):
    def backend(graph, inputs):
        action()
        return graph

    torch._dynamo.reset()
    torch.compile(lambda x: x.cos(), backend=backend)(torch.ones(2, device=device))


def warm():
    function = torch.compile(lambda x: x.sin(), backend="eager")
    function(torch.ones(2))
    return lambda: function(torch.ones(2))


def calls_beside_a_trace():
    call = warm()
    with paused("tracer", trace):
        for _ in range(3):
            call()
        with torch._dynamo.config.patch(error_on_nested_fx_trace=False):
            call()
        # As an eager cond or flex_attention does, which keeps stock from raising.
        with torch._higher_order_ops.utils._set_compilation_env():
            call()
    call()


def calls_beside_a_compile():
    call = warm()

    def work(pause):
        def backend(graph, inputs):
            trace(pause)
            return graph

        torch.compile(lambda x: x.cos(), backend=backend)(torch.ones(2))

    with paused("compiler", work):
        call()
        call()


def draws_beside_compiles(device="cpu"):
    def draw():
        return torch.rand(4, device=device)

    with paused("idle", lambda pause: pause()):
        warm()
        compile_with(draw, device)  # Its own draw does not count.
    with paused("compiler", lambda pause: compile_with(pause, device)):
        draw()
    with paused("compiler", lambda pause: compile_with(pause, device)):
        in_thread("brief", draw)
    with paused("compiler", lambda pause: compile_with(pause, device)):
        torch.rand(4, device=device, generator=torch.Generator(device))
    with paused(
        "tuner", torch._dynamo.utils.preserve_rng_state()(lambda pause: pause())
    ):
        draw()


def draws_on_cuda():
    draws_beside_compiles("cuda")


def each_use_by_a_second_thread():
    """Nothing overlaps here. It prints what the watcher could disturb in such a thread."""
    counter, x = CompileCounter(), torch.ones(4)
    compiled = torch.compile(lambda x: x.sin(), backend=counter)
    compiled(x)
    torch.manual_seed(0)

    def call():
        with torch.inference_mode():  # Its exit puts the thread's dispatch keys back.
            warm_in_inference_mode(x)
        return compiled(x)

    def harmless():
        wrapped = torch.ops.higher_order.wrap_with_set_grad_enabled(False, torch.cos, x)
        return wrapped + torch.rand(4, generator=torch.Generator())

    warm_in_inference_mode = torch.compile(lambda x: x.tan(), backend=counter)
    with torch.inference_mode():
        warm_in_inference_mode(x)
    import_module("torch._higher_order_ops.wrap")
    for name, work in {
        "caller": call,
        "compiler": lambda: compile_with(bool),
        "tracer": lambda: trace(bool),
        "dropper": lambda: torch.dropout(x, 0.5, True),
        "shuffler": lambda: torch.randperm(8),
        "harmless": harmless,
    }.items():
        print(in_thread(name, work))
    done = threading.Event()
    _thread.start_new_thread(lambda: (print(torch.rand(2)), done.set()), ())
    done.wait()
    print(counter.frame_count, torch.rand(2))


def draws_beside_checkpoints(device="cpu"):
    x = torch.ones(4, device=device, requires_grad=True)

    def draw():
        return torch.dropout(x, 0.5, True)

    def train(pause, passes, reentrant=False):
        calls = []

        def block(x):
            calls.append(None)
            if len(calls) in passes:
                pause()
            return torch.dropout(x, 0.5, True).sin()

        checkpoint(block, x, use_reentrant=reentrant).sum().backward()

    def fork(pause):
        with torch.random.fork_rng(devices=[0] * x.is_cuda):
            pause()

    with paused("forward", lambda pause: train(pause, [1])):
        draw()
        draw()
    with paused("recomputation", lambda pause: train(pause, [2], reentrant=True)):
        draw()
    with paused("fork", fork):
        draw()
    with ThreadPoolExecutor(1, "older") as pool:
        pool.submit(bool).result()
        # One checkpoint counts once, though both of its passes overlap a draw.
        requests, answers = SimpleQueue(), SimpleQueue()
        pool.submit(
            lambda: [answers.put(torch.rand(2)) for _ in iter(requests.get, None)]
        )
        train(lambda: (requests.put(1), answers.get()), [1, 2])
        requests.put(None)
    with paused("undisturbed", fork):
        torch.get_rng_state()
    fork(
        lambda: in_thread("helper", draw)
    )  # It was started inside, so draws for the fork.


def checkpoints_on_cuda():
    draws_beside_checkpoints("cuda")


def misses_together():
    """Three threads miss the cache while a fourth compiles."""
    missed, counter, x = threading.Semaphore(0), CompileCounter(), torch.ones(2)

    def note_a_miss(frame, event, _):
        if event == "call" and frame.f_code.co_filename.endswith("convert_frame.py"):
            sys.setprofile(None)
            missed.release()

    def request():
        sys.setprofile(note_a_miss)
        return compiled(x)

    def backend(graph, inputs):
        pauses.pop()() if pauses else None
        return counter(graph, inputs)

    def serve(x):
        return x.sin()

    torch._dynamo.eval_frame.skip_code(note_a_miss.__code__)
    warm()
    compiled, pauses = torch.compile(serve, backend=backend), []
    with (
        ThreadPoolExecutor(3, "late") as pool,
        paused("first", lambda pause: (pauses.append(pause), compiled(x))),
    ):
        for _ in range(3):
            pool.submit(request)
            missed.acquire()
    print(counter.frame_count)


def trainer(device="cpu"):
    """One thread of its own, beside an idle one, a loader's and autograd's."""

    def block(x):
        return torch.dropout(compiled(x), 0.5, True)

    compiled = torch.compile(lambda x: x.sin(), backend="aot_eager")
    weight = torch.ones(2, device=device, requires_grad=True)
    loader = DataLoader(
        torch.ones(4, 2), 2, shuffle=True, num_workers=1, pin_memory=device == "cuda"
    )
    with paused("idle", lambda pause: pause()):
        for reentrant, batch in enumerate(loader):
            x = batch.to(device) * weight
            checkpoint(block, x, use_reentrant=bool(reentrant)).sum().backward()
    # As Inductor starts its own processes.
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", "import torch"], env=env, check=True)


def trainer_on_cuda():
    trainer("cuda")


def backward_of_a_second_thread():
    """Its only draw is made for it by autograd's thread."""
    x = torch.ones(2, device="cuda", requires_grad=True)
    x.register_hook(lambda gradient: torch.dropout(gradient, 0.5, True))
    in_thread("caller", lambda: x.sum().backward())


def one_thread():
    """Prints all that the watcher could disturb: numbers, graphs, guards and frames."""

    def backend(graph, inputs):
        print(graph.code, torch.rand(1).shape)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def step(x):
        y = torch.nn.functional.dropout(x)
        torch._dynamo.graph_break()
        torch.fx.symbolic_trace(torch.nn.ReLU())
        return inner(y).sum()

    torch.manual_seed(0)
    inner = torch.compile(lambda x: x * 2, backend=backend)
    compiled = torch.compile(step, backend=backend)
    x = torch.ones(4, requires_grad=True)
    with paused("idle", lambda pause: pause()):
        for _ in range(2):
            compiled(x).backward()
            print(x.grad, torch.rand(2))
        inner(x * 1)
        with torch.compiler.set_stance("fail_on_recompile"):
            inner(x * 1)
        too_many_compiles(["cpu"], LIMIT + 1)
    for entry in torch._dynamo.eval_frame._debug_get_cache_entry_list(step):
        print(
            re.sub(r"0x\w+|\d{6,}|Guard eval latency.*", "", str(entry.guard_manager))
        )
    seen = filter(
        None, (code() for code in torch._dynamo.convert_frame.input_codes.seen)
    )
    # When the garbage collector runs decides which of Python's own frames Dynamo meets.
    print([code.co_name for code in seen if "/lib/python" not in code.co_filename])
    print(threading.getprofile(), sys.getprofile())


def too_many_compiles(devices, each):
    def shift(state, name):
        return state["x"][0] + len(name)

    counter = CompileCounter()
    compiled = torch.compile(shift, backend=counter)
    for device in devices:
        for length in range(each):
            compiled({"x": [torch.ones(2, device=device)]}, "a" * length)
    print(counter.frame_count)


def two_devices():
    too_many_compiles(["cpu", "meta"], LIMIT - 2)


def children():
    """Two children are counted once each, however they end, and inherit no count."""

    def fault():
        torch._dynamo.reset()
        in_thread(f"drawer{os.getpid()}", lambda: torch.rand(4))
        two_devices()

    fault()
    for end in (lambda: os._exit(0), lambda: os.kill(os.getpid(), signal.SIGKILL)):
        if not os.fork():
            fault()
            end()
        assert os.waitstatus_to_exitcode(os.wait()[1]) in (0, -signal.SIGKILL)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
