"""Count the frames that reach stock's recompile limit only because devices share it."""

import gc
import threading
import types
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .records import Kind, Recorder
from .wrapping import End

# Everything in the process can be reached through these.
_NOT_FOLLOWED = (type, types.ModuleType, types.FunctionType, types.FrameType, types.GeneratorType)
_DEPTH, _WIDTH = 8, 2000


def name_of_frame(code: types.CodeType) -> str:
    return f"{code.co_name} ({code.co_filename}:{code.co_firstlineno})"


def _nearest_devices(roots: list[Any]) -> frozenset[str]:
    """The devices, other than the CPU, of the tensors that lie nearest. It runs no user code."""
    import torch

    level = roots
    for _ in range(_DEPTH):
        with torch._C.DisableTorchFunction():
            devices = [x.device for x in level if issubclass(type(x), torch.Tensor)]
        devices += [x for x in level if type(x) is torch.device]
        if found := frozenset(str(device) for device in devices if device.type != "cpu"):
            return found
        followed = (x for x in level if not issubclass(type(x), (*_NOT_FOLLOWED, torch.Tensor)))
        level = list({id(x): x for x in gc.get_referents(*followed)}.values())[:_WIDTH]
    return frozenset(["cpu"])


@dataclass
class _History:
    compiles: Counter[frozenset[str]] = field(default_factory=Counter)
    threads: set[str] = field(default_factory=set)
    counted: bool = False


class _Verdict(threading.local):
    exceeded: bool | None = None


class Limits:
    def __init__(self, recorder: Recorder, check: Callable[..., tuple[bool, str]]) -> None:
        self._recorder, self._check = recorder, check
        # By frame id. Dynamo would take the callbacks of weak references for the program's frames.
        self._histories: dict[int | None, _History] = {}
        self._verdict = _Verdict()

    def check(self, *args: Any, **kwargs: Any) -> tuple[bool, str]:
        """Stands in for torch's check, which a patched torch gives only one device's share."""
        answer = self._check(*args, **kwargs)
        self._verdict.exceeded = answer[0]
        return answer

    def begin_compile(self, arguments: Mapping[str, Any]) -> End:
        """`arguments` are those of Dynamo's _compile, whose counts cover all devices."""
        code, size, compile_id = (arguments[name] for name in ("code", "cache_size", "compile_id"))
        if not compile_id.frame_compile_id:  # The first, also after reset().
            self._histories.pop(compile_id.frame_id, None)
        history = self._histories.setdefault(compile_id.frame_id, _History())
        named = filter(arguments["globals"].__contains__, code.co_names)
        devices = _nearest_devices(
            [*arguments["locals"].values(), *map(arguments["globals"].get, named)]
        )
        own = history.compiles[devices]
        share = type(size)(**{name: min(count, own) for name, count in vars(size).items()})
        own_id = type(compile_id)(frame_id=compile_id.frame_id, frame_compile_id=own)
        on_stock = self._check(size, compile_id)[0]
        alone = self._check(share, own_id)[0]
        history.compiles[devices] += 1
        history.threads.add(threading.current_thread().name)
        outer, self._verdict.exceeded = self._verdict.exceeded, None

        def end() -> None:
            # The fork finds devices that lie too deep for _nearest_devices.
            spared, self._verdict.exceeded = self._verdict.exceeded is False, outer
            if on_stock and (spared or (len(history.compiles) > 1 and not alone)):
                details = {
                    "frames": {name_of_frame(code)},
                    "threads": history.threads,
                    "devices": set().union(*history.compiles),
                }
                self._recorder.add(Kind.LIMIT, details, count=int(not history.counted))
                history.counted = True

        return end
