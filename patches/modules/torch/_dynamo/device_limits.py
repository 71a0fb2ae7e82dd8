"""
Note [Recompile limits count per device]

A graph is specialized on its devices, so a process that runs one function on N devices
needs N times the graphs of a process with one. The limits are therefore held against
only those earlier compiles of a code object that were made for the same devices as the
frame at hand.

The devices of a frame are the ones found at the sources on which those compiles put
guards. That covers arguments, parameters, attributes and globals alike, with no search
of the frame. The CPU is never listed: a CPU tensor beside a device's does not open a
new count, and frames that use nothing else share the count of the empty set.
"""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import re
import weakref
from typing import Any

import torch
from torch._guards import CompileId

from .cache_size import _get_weakref_from_f_locals
from .static_reads import read_statically
from .types import DynamoFrameType


_KEY = "_device_history"
_GUARDS_ON_DEVICES = ("CONSTANT_MATCH", "EQUALS_MATCH", "TENSOR_MATCH")
_NUMBERS = [*map(weakref.ref, (bool, int, float))]


@dataclasses.dataclass(frozen=True)
class _Compile:
    devices: frozenset[torch.device]
    region: int
    id_matched_objs: dict[str, weakref.ref[object]]

    def has_same_id_matched_objs(self, frame: DynamoFrameType) -> bool:
        return all(
            ref() is None or ref is _get_weakref_from_f_locals(frame, name)
            for name, ref in self.id_matched_objs.items()
        )


@dataclasses.dataclass(eq=False)
class _History:
    """Kept in a code object's frame_state, so it is reset with the code's cache."""

    # Replaced and never changed in place: it is read without the compile lock.
    sources: dict[str, ast.expr] = dataclasses.field(default_factory=dict)
    compiles: list[_Compile] = dataclasses.field(default_factory=list)
    # A few of the sources, which are enough to tell the compiles' devices apart.
    telling_sources: dict[str, ast.expr] = dataclasses.field(default_factory=dict)
    # The callback's result where a limit has been reached, by devices and region.
    stopped: dict[Any, Any] = dataclasses.field(default_factory=dict)

    def devices_of(self, frame: DynamoFrameType) -> frozenset[torch.device]:
        return _not_cpu(_find_devices(frame, self.sources))

    def stop_key(self, frame: DynamoFrameType) -> object:
        """Each call past a limit computes this, so it must not visit every parameter."""
        return _not_cpu(_find_devices(frame, self.telling_sources)), _region()

    def note_telling_sources(self, frame: DynamoFrameType) -> frozenset[torch.device]:
        """Keep one source for each of the frame's devices, and return those."""
        found = _find_devices(frame, self.sources)
        known = {found.get(name) for name in self.telling_sources}
        by_device = {found[name]: name for name in sorted(found, key=len, reverse=True)}
        new = {
            name: self.sources[name] for d, name in by_device.items() if d not in known
        }
        self.telling_sources = {**self.telling_sources, **new}
        return _not_cpu(found)


def _not_cpu(found: dict[str, torch.device]) -> frozenset[torch.device]:
    return frozenset(device for device in found.values() if device.type != "cpu")


_histories: weakref.WeakSet[_History] = weakref.WeakSet()


def forget_devices() -> None:
    """For reset(), which cannot always free the frame_state."""
    for history in _histories:
        history.compiles, history.stopped = [], {}


def _find_devices(frame: Any, sources: dict[str, ast.expr]) -> dict[str, torch.device]:
    found = {}
    scope = {"G": frame.f_globals, "L": frame.f_locals}
    with torch._C.DisableTorchFunction():
        for name, source in sources.items():
            # A source of one call need not exist in another, as when a list is shorter.
            with contextlib.suppress(Exception):
                value = read_statically(source, scope)
                if issubclass(type(value), torch.Tensor):
                    found[name] = value.device
                elif type(value) is torch.device or (
                    type(value) is str and re.fullmatch(r"[a-z_]+:\d+", value)
                ):
                    found[name] = torch.device(value)
    return found


def _region() -> int:
    """Which torch.compile(isolate_recompiles=True) is running, if there is one."""
    eval_frame = torch._C._dynamo.eval_frame
    return getattr(eval_frame, "get_eval_frame_isolate_recompiles_id", lambda: -1)()


def record_devices(frame: Any, frame_state: Any, guards: Any, manager: Any) -> None:
    """Note which devices a compile that has just succeeded was for."""
    if frame is None or frame_state is None:
        return
    history = frame_state.setdefault(_KEY, _History())
    _histories.add(history)
    candidates = {}
    for guard in guards:
        kind = getattr(guard.create_fn, "func", guard.create_fn).__name__
        # Most guards are on numbers, and following all their sources would be slow.
        if kind not in _GUARDS_ON_DEVICES or guard.guarded_class_weakref in _NUMBERS:
            continue
        if guard.name not in history.sources:
            # Guards do not evaluate these names, so not all of them are expressions.
            with contextlib.suppress(SyntaxError):
                candidates[guard.name] = ast.parse(guard.name, mode="eval").body
    found = {name: candidates[name] for name in _find_devices(frame, candidates)}
    history.sources = {**history.sources, **found}
    devices = history.note_telling_sources(frame)
    history.compiles.append(_Compile(devices, _region(), manager.id_matched_objs))


def counts_for_these_devices(
    frame: Any, frame_state: Any, cache_size: Any, compile_id: CompileId
) -> tuple[Any, CompileId]:
    """What cache_size and compile_id would be had no other device run this code."""
    history = frame_state.get(_KEY) if frame_state else None
    if frame is None or history is None:
        return cache_size, compile_id
    devices = history.devices_of(frame)
    own = [c for c in history.compiles if c.devices == devices]
    others = len(history.compiles) - len(own)
    if not others:
        return cache_size, compile_id

    in_region = [c for c in own if c.region == _region()]
    counts = {
        "total_cache_entries_all_regions": len(own),
        "num_cache_entries": len(in_region),
        "num_cache_entries_with_same_id_matched_objs": sum(
            c.has_same_id_matched_objs(frame) for c in in_region
        ),
    }
    # The smaller, since a compile that is no longer in the cache does not count.
    sizes = {name: min(size, counts[name]) for name, size in vars(cache_size).items()}
    # Attempts that failed have no known device, so they count on all.
    attempts = (compile_id.frame_compile_id or 0) - others
    own_id = CompileId(frame_id=compile_id.frame_id, frame_compile_id=attempts)
    return type(cache_size)(**sizes), own_id


def _others_are_in_use(devices: frozenset[torch.device]) -> bool:
    """Whether the process has memory on another device of the same type."""
    for kind in {device.type for device in devices}:
        module = getattr(torch, kind, None)
        reserved = getattr(module, "memory_reserved", lambda _: True)
        for index in range(getattr(module, "device_count", int)()):
            if torch.device(kind, index) not in devices and reserved(index):
                return True
    return False


def limit_only_these_devices(frame: Any, frame_state: Any, result: Any) -> Any:
    """
    Reaching a limit makes a code object run-only for good. If other devices are in use,
    apply that to this frame's devices alone. Its calls then go on reaching the callback.
    """
    history = frame_state.get(_KEY)
    run_only = torch._C._dynamo.eval_frame._FrameAction.RUN_ONLY
    if history is not None and result.frame_exec_strategy.cur_action == run_only:
        devices = history.note_telling_sources(frame)
        other_compiles = [
            c for c in history.compiles if c.devices not in (devices, frozenset())
        ]
        if other_compiles or _others_are_in_use(devices):
            result.apply_to_code = False
            history.stopped[history.stop_key(frame)] = dataclasses.replace(result)
    return result


def earlier_limit_result(frame: Any, frame_state: Any) -> Any:
    """What limit_only_these_devices() kept for this frame, if anything. Takes no lock."""
    history = frame_state.get(_KEY) if frame_state else None
    if history is None or not history.stopped:
        return None
    result = history.stopped.get(history.stop_key(frame))
    return None if result is None else dataclasses.replace(result)
