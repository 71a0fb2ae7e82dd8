"""
A *note* is a snapshot of what guards can tell about a value. It keeps no object alive
but a constant. See Note [Guarding the values that were traced].
"""

from __future__ import annotations

import collections
import enum
import sys
import types
import weakref
from typing import Any

import torch


_CONSTANTS = (type(None), bool, int, float, str, bytes, torch.dtype, torch.device)
_SEQUENCES = (list, tuple, collections.deque, set, frozenset)

# What each kind of guard reads from the value of its source.
READS = {
    kind: reads
    for reads, kinds in {
        (): "HASATTR",
        ("type",): "TYPE_MATCH",
        ("type", "length"): "SEQUENCE_LENGTH",
        ("type", "tensor"): "TENSOR_MATCH",
        ("value",): "CONSTANT_MATCH CONSTANT_SUBCLASS_MATCH EQUALS_MATCH",
        ("code",): "CLOSURE_MATCH FUNCTION_CODE_MATCH FUNCTION_MATCH",
        ("contents",): "DICT_KEYS DICT_CONST_KEYS DICT_KEYS_MATCH MAPPING_KEYS_CHECK "
        "ORDERED_DICT_KEYS_MATCH ORDERED_DICT_ORDER_MATCH",
        ("identity",): "ID_MATCH BUILTIN_MATCH CLASS_MATCH MODULE_MATCH NN_MODULE "
        "PYMODULE_MATCH",
    }.items()
    for kind in kinds.split()
}


def is_constant(value: Any) -> bool:
    if type(value) in (tuple, frozenset):
        return all(map(is_constant, value))
    return type(value) in _CONSTANTS or issubclass(type(value), enum.Enum)


def same_constant(a: Any, b: Any) -> bool:
    if type(a) is not type(b) or not is_constant(b):
        return False
    if type(a) is tuple:
        return len(a) == len(b) and all(map(same_constant, a, b))
    return bool(a == b or (a != a and b != b))


def _contents(value: Any) -> list[object] | None:
    """The items or keys of a container, in one step that runs no code of the user's."""
    if issubclass(type(value), dict):
        # Compiling adds names to modules' globals, and imports modules.
        if value is sys.modules or dict.__contains__(value, "__builtins__"):
            return None
        value = list(dict.keys(value))
    if type(value) not in _SEQUENCES:
        return None
    return [(type(x), x) if is_constant(x) else id(x) for x in list(value)]


def _attribute_dicts(value: Any) -> list[Any] | None:
    """Where an object stores its own attributes, if it cannot make up others."""
    kind: Any = type(value)
    is_module = issubclass(kind, torch.nn.Module)
    usual = torch.nn.Module.__getattr__ if is_module else None
    is_native = isinstance(kind.__getattribute__, types.WrapperDescriptorType)
    if not is_native or getattr(kind, "__getattr__", None) is not usual:
        return None
    if issubclass(kind, type):
        return [*map(vars, value.__mro__)]
    stored = None if issubclass(kind, torch.Tensor) else getattr(value, "__dict__", 0)
    if type(stored) is not dict or "__getattr__" in stored:
        return None
    members = ("_parameters", "_buffers", "_modules") if is_module else ()
    return [stored, *(x for x in map(stored.get, members) if type(x) is dict)]


class Note:
    contents = length = attributes = identity = code = value = ref = None
    tensor = shape = None

    def __init__(self, value: Any, *, with_attributes: bool = True) -> None:
        if type(value) in _CONSTANTS:  # Most are, and these have no parts.
            self.is_constant, self.constant, self.type = True, value, id(type(value))
            return
        self.is_constant = is_constant(value)
        self.constant = value if self.is_constant else None
        # A module's class can be replaced for the length of a compile, as random's is.
        is_module = issubclass(type(value), types.ModuleType)
        self.type = id(types.ModuleType if is_module else type(value))
        self.contents = _contents(value)
        self.length = None if self.contents is None else len(self.contents)
        dicts = _attribute_dicts(value) if with_attributes else None
        self.attributes = dicts and frozenset().union(*dicts)

        # A method is bound anew each time that it is read.
        target = value.__func__ if type(value) is types.MethodType else value
        kind = type(target)
        self.identity = id(target)
        self.code = id(target.__code__) if kind is types.FunctionType else id(target)
        self.value = self.identity if self.contents is None else self.contents
        # The address of an object that has died can be another's. A tensor gets no
        # weak reference, which would keep swap_tensors from working on it.
        has_ref = kind.__weakrefoffset__ and not issubclass(kind, torch.Tensor)
        self.ref = weakref.ref(target) if has_ref else None

        if kind in (torch.Tensor, torch.nn.Parameter):
            with torch._C.DisableTorchFunction():
                self.tensor = value.dtype, value.device, value.requires_grad
                if value.layout is torch.strided and not value.is_nested:
                    self.shape = str(value.shape), str(value.stride())

    def differs(self, value: Any, kind: str, member: str = "") -> bool:
        """Whether a guard of this kind would tell the value from the noted one."""
        if kind == "HASATTR":
            dicts = _attribute_dicts(value)
            if not (dicts and self.attributes is not None):
                return False
            changed = (member in self.attributes) != any(member in d for d in dicts)
            return changed and all(member not in vars(c) for c in type(value).__mro__)
        if self.is_constant and "type" not in READS[kind]:
            return not same_constant(self.constant, value)
        if self.tensor and _was_frozen(value):
            return False
        if READS[kind] == ("identity",) and self.ref and self.ref() is None:
            return True
        now = Note(value, with_attributes=False)
        return any(getattr(self, part) != getattr(now, part) for part in READS[kind])

    def can_stand_in(self, value: Any) -> bool:
        """Whether a graph that was traced with the noted value is sure to run on this."""
        now = Note(value, with_attributes=False)
        if self.tensor and now.tensor:
            return (self.tensor[:2], self.shape) == (now.tensor[:2], now.shape)
        return self.type == now.type or _was_frozen(value)


def _was_frozen(value: object) -> bool:
    """Inductor's freezing can discard the parameters that it has folded."""
    freezing = sys.modules.get("torch._inductor.freezing")
    return type(value) is getattr(freezing, "ErasedTensor", None)
