"""Attach the watcher to torch.

Second threads are found through names that stock has, so on any tier. Only the counts of overlaps
and of repeated compiles use modules of the full tier.
"""

import atexit
import functools
import inspect
import sys
import threading
from _thread import get_ident
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from . import draws
from .generators import Generators
from .limits import Limits, name_of_frame
from .records import Kind, Recorder
from .regions import Regions
from .threads import CALLED, COMPILED, TRACED, Threads
from .traces import Traces
from .wrapping import Begin, End, Wrapper, hide

_FX_FLAG_PER_THREAD = (2, 14)


def hooks(folder: str) -> dict[str, Callable[[Any], object]]:
    """What to call with each of torch's modules once it has run, before others import from it."""
    release = tuple(map(int, Path(folder, "release").read_text().split(".")[:2]))
    recorder = Recorder(Path(folder))
    recorder.open()
    watcher = _Watcher(recorder, release)
    waiting = watcher.by_module()

    def attach(name: str, hook: Callable[[Any], object], module: Any) -> None:
        waiting.pop(name, None)
        watcher.wrapper.quietly(hook, module)

    @atexit.register
    def note_missed_modules() -> None:
        """Another import hook can load a module without asking ours."""
        if missed := [name for name in waiting if name in sys.modules]:
            recorder.add(Kind.UNWATCHED, {"modules that another import hook loaded": missed})

    return {name: functools.partial(attach, name, hook) for name, hook in waiting.items()}


class _Watcher:
    def __init__(self, recorder: Recorder, release: tuple[int, ...]) -> None:
        self.recorder, self.release, self.wrapper = recorder, release, Wrapper(recorder)
        self.threads, self.traces = Threads(recorder, self.wrapper), Traces(recorder, release)
        self.generators, self.regions = Generators(recorder), Regions(recorder)

    def by_module(self) -> dict[str, Callable[[Any], object]]:
        found: dict[str, Callable[[Any], object]] = {
            "torch": lambda _: self.threads.watch_draws(),
            "torch._ops": self.ops,
            "torch.fx._symbolic_trace": self.symbolic_trace,
            "torch.jit._trace": self.jit_trace,
            "torch._dynamo.convert_frame": self.convert_frame,
            "torch._dynamo.eval_frame": self.eval_frame,
            "torch._dynamo.utils": self.dynamo_utils,
            # The full tier's own.
            "torch._dynamo.shared_compiles": self.shared_compiles,
            "torch._generator_gates": self.generator_gates,
            "torch.utils._checkpoint_draws": self.checkpoint_draws,
        }
        if self.release < _FX_FLAG_PER_THREAD:
            found["torch._higher_order_ops.utils"] = self.higher_order_ops
        if self.release >= (2, 10):
            found["torch._dynamo.aot_compile"] = self.aot_compile
        return found

    def wrap(self, owner: Any, name: str, *begins: Begin) -> None:
        for begin in begins:
            setattr(owner, name, self.wrapper.around(getattr(owner, name), begin))

    def ops(self, module: Any) -> None:
        # Such operators are dispatched in Python, and refuse a key that they do not know.
        module._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(draws.key())

    def symbolic_trace(self, module: Any) -> None:
        self.wrap(module.Tracer, "trace", self.threads.noting(TRACED))
        if self.release < _FX_FLAG_PER_THREAD:
            self.wrap(module.Tracer, "trace", self.traces.begin_trace)

    def jit_trace(self, module: Any) -> None:
        self.wrap(module.ONNXTracedModule, "forward", self.threads.noting(TRACED))

    def higher_order_ops(self, module: Any) -> None:
        clear = module._set_compilation_env
        module._set_compilation_env = self.wrapper.inside(clear, self.traces.cleared.begin)

    def aot_compile(self, module: Any) -> None:
        self.wrap(module, "aot_compile_fullgraph", self.threads.noting(COMPILED))
        for compiled in (module.AOTCompiledFunction, module.AOTCompiledModel):
            self.wrap(compiled, "__call__", self.threads.noting(CALLED))

    def eval_frame(self, module: Any) -> None:
        threads, running_traces, quietly = self.threads, self.traces.running, self.wrapper.quietly

        def enter() -> End:  # All that a warm call pays for. It runs after the FX check.
            if get_ident() != threads.main:
                quietly(threads.note, CALLED)
            if running_traces:
                quietly(self.traces.count_call)
            return tuple

        def begin(context: Any, *_: object, **__: object) -> End:
            return lambda: context.enter_exit_hooks.append(enter)

        for function in (Wrapper.quietly, Wrapper.around, Wrapper.inside, draws.kernel_for, enter):
            hide(module.skip_code, function.__code__)
        self.wrap(module._TorchDynamoContext, "__init__", begin)

    def dynamo_utils(self, module: Any) -> None:
        preserve = module.preserve_rng_state
        module.preserve_rng_state = self.wrapper.inside(preserve, self.generators.begin_saved)

    def convert_frame(self, module: Any) -> None:
        # preserve_global_state opens this stack just after it has saved the generators, and closes
        # it before it restores them. Its own name is bound too early to be replaced.
        open_stack, quietly = module.setup_compile_debug, self.wrapper.quietly

        def setup_compile_debug() -> ExitStack:
            stack: ExitStack = open_stack()
            stack.callback(quietly, quietly(self.generators.begin_saved))
            return stack

        check = "exceeds_recompile_limit" if self.release >= (2, 7) else "exceeds_cache_size_limit"
        limits = Limits(self.recorder, getattr(module, check))
        signature = inspect.signature(module._compile)

        def begin_limits(*args: Any, **kwargs: Any) -> End:
            return limits.begin_compile(signature.bind(*args, **kwargs).arguments)

        module.setup_compile_debug = setup_compile_debug
        setattr(module, check, limits.check)
        self.wrap(module, "_compile", begin_limits, self.generators.begin_compile)
        self.wrap(module, "_compile", self.traces.compiles.begin, self.threads.noting(COMPILED))

    def shared_compiles(self, module: Any) -> None:
        find = module.find_cached

        def find_cached(callback: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
            found = find(callback, frame, *args, **kwargs)
            # With no more arguments it repeats the native lookup, after whose miss stock compiles.
            if found and not args:
                details = {
                    "frames": [name_of_frame(frame.f_code)],
                    "threads": [threading.current_thread().name],
                }
                self.recorder.add(Kind.DUPLICATE, details)
            return found

        module.find_cached = find_cached

    def generator_gates(self, module: Any) -> None:
        self.wrap(module.Gate, "run", self.regions.pass_gate)
        self.wrap(module.Fork, "__enter__", self.regions.enter_fork)
        self.wrap(module.Fork, "__exit__", self.regions.leave)

    def checkpoint_draws(self, module: Any) -> None:
        self.wrap(module.Forward, "__enter__", self.regions.enter_forward)
        self.wrap(module.Forward, "__exit__", self.regions.leave)
        self.wrap(module.Recomputation, "__enter__", self.regions.enter_recomputation)
