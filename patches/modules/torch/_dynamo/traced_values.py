"""
Note [Guarding the values that were traced]

A guard names a source, and reads the value that it will expect when it is built, long
after tracing read the same source. If another thread assigns in between, a graph for
the old value would be stored under guards for the new one.

So tracing notes what it read, and each guard is held against that note:

- A constant is guarded as it was traced. The graph stays useful for that value.
- If another object, or the contents of one, changed in a way that the guard would see,
  the graph serves the call that it was compiled for, and never matches again.
- If the graph might not even run on what is there now, the frame is compiled again.

Notes keep no object alive but constants.
"""

from __future__ import annotations

import collections
import enum
import sys
import types
import weakref
from typing import Any, Callable, TYPE_CHECKING

import torch
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import UninitializedTensorMixin

from .compile_attempts import Disturbed


if TYPE_CHECKING:
    from torch._guards import Guard, Source

    from .guards import GuardBuilder


_CONSTANTS = (type(None), bool, int, float, str, bytes, torch.dtype, torch.device)
_SEQUENCES = (list, tuple, collections.deque, set, frozenset)
_MODULE_DICTS = ("_parameters", "_buffers", "_modules")
_FUNCTION_GUARDS = ("CLOSURE_MATCH", "FUNCTION_CODE_MATCH", "FUNCTION_MATCH")

# What each kind of guard reads from the value of its source.
_READS = {
    "TYPE_MATCH": ("type",),
    "TENSOR_MATCH": ("type", "requires_grad"),
    "SEQUENCE_LENGTH": ("type", "length"),
    "DICT_KEYS": ("contents",),
    "DICT_CONST_KEYS": ("contents",),
    "DICT_KEYS_MATCH": ("contents",),
    "ORDERED_DICT_KEYS_MATCH": ("contents",),
    "ORDERED_DICT_ORDER_MATCH": ("contents",),
    "MAPPING_KEYS_CHECK": ("contents",),
    "CONSTANT_MATCH": ("value",),
    "CONSTANT_SUBCLASS_MATCH": ("value",),
    "EQUALS_MATCH": ("value",),
    "ID_MATCH": ("identity",),
    "BUILTIN_MATCH": ("identity",),
    "CLASS_MATCH": ("identity",),
    "FUNCTION_MATCH": ("identity",),
    "MODULE_MATCH": ("identity",),
    "PYMODULE_MATCH": ("identity",),
    "NN_MODULE": ("identity",),
    "CLOSURE_MATCH": ("code",),
    "FUNCTION_CODE_MATCH": ("code",),
}


# How often the frame that is being compiled has been started again from here.
_retries = 0


def _compile_again(reason: str) -> None:
    """Returns if that has not helped, so that a fault with another cause is seen."""
    global _retries
    _retries = (_retries + 1) % 4
    if _retries:
        raise Disturbed(reason)


def compile_again_if_iteration_failed(error: Exception) -> None:
    """For the errors of a dict, set or deque that changes while Dynamo walks it."""
    if type(error) is RuntimeError and str(error).endswith(" during iteration"):
        _compile_again(str(error))


def _is_constant(value: object) -> bool:
    if type(value) in (tuple, frozenset):
        return all(map(_is_constant, value))  # type: ignore[call-overload]
    return type(value) in _CONSTANTS or issubclass(type(value), enum.Enum)


def _same_constant(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if type(a) is not type(b) or not _is_constant(b):
        return False
    if type(a) is tuple:
        return len(a) == len(b) and all(map(_same_constant, a, b))
    return a == b or (a != a and b != b)


def _contents(value: Any) -> list[object] | None:
    """The items or keys of a container, in one step that runs no code of the user's."""
    kind = type(value)
    if issubclass(kind, dict):
        # Compiling adds names to modules' globals, and imports modules.
        if value is sys.modules or dict.__contains__(value, "__builtins__"):
            return None
        items = list(dict.keys(value))
    elif kind in _SEQUENCES:
        items = list(value)
    else:
        return None
    return [(type(x), x) if _is_constant(x) else id(x) for x in items]


def _own_attributes(value: object) -> frozenset[str] | None:
    """The attributes that an object stores itself, if it cannot make up others."""
    kind = type(value)
    is_module = issubclass(kind, torch.nn.Module)
    usual = torch.nn.Module.__getattr__ if is_module else None
    if getattr(kind, "__getattr__", None) is not usual:
        return None
    if not isinstance(kind.__getattribute__, types.WrapperDescriptorType):
        return None
    if issubclass(kind, type):
        return frozenset().union(*map(vars, value.__mro__))  # type: ignore[attr-defined]
    if not kind.__dictoffset__ or issubclass(kind, torch.Tensor):
        return None
    stored = getattr(value, "__dict__", None)
    if type(stored) is not dict or "__getattr__" in stored:
        return None
    members = [stored.get(name) for name in _MODULE_DICTS] if is_module else []
    return frozenset(stored).union(*(x for x in members if type(x) is dict))


def _has_class_attribute(kind: type, name: str) -> bool:
    return any(name in vars(base) for base in kind.__mro__)


def _is_lazy(value: object) -> bool:
    return issubclass(type(value), (LazyModuleMixin, UninitializedTensorMixin))


class _Note:
    """What guards can tell about a value at one moment."""

    def __init__(self, value: Any) -> None:
        self.is_constant = _is_constant(value)
        self.constant = value if self.is_constant else None
        self.type = id(type(value))
        self.contents = _contents(value)
        self.length = None if self.contents is None else len(self.contents)
        self.attributes = _own_attributes(value)

        # A method is bound anew each time that it is read.
        target = value.__func__ if type(value) is types.MethodType else value
        self.identity = id(target)
        is_function = type(target) is types.FunctionType
        self.code = id(target.__code__) if is_function else self.identity
        self.value = self.identity if self.contents is None else self.contents
        # The address of an object that has died can be another's. A tensor gets no
        # weak reference, which would keep swap_tensors from working on it.
        kind = type(target)
        has_ref = kind.__weakrefoffset__ and not issubclass(kind, torch.Tensor)
        self.ref = weakref.ref(target) if has_ref else None

        self.requires_grad = self.storage = self.shape = None
        if type(value) in (torch.Tensor, torch.nn.Parameter):
            with torch._C.DisableTorchFunction():
                self.requires_grad = value.requires_grad
                self.storage = value.dtype, value.device
                if value.layout is torch.strided and not value.is_nested:
                    self.shape = f"{value.shape} {value.stride()}"

    def differs(self, now: _Note, read: str) -> bool:
        if read == "identity" and self.ref is not None and self.ref() is None:
            return True
        return getattr(self, read) != getattr(now, read)


class TracedValues:
    """The values that one trace of a frame read, by the names of their sources."""

    def __init__(self) -> None:
        self.notes: dict[str, _Note] = {}
        # Sources that changed between two reads, or during one.
        self.torn: set[str] = set()

    def note(self, name: str, value: object) -> None:
        known = self.notes.get(name)
        if known is None:
            # Tracing is what initializes a lazy module.
            # A metaclass's property is wrapped under the source of its result.
            if not _is_lazy(value) and not issubclass(type(value), property):
                self.notes[name] = _Note(value)
        elif known.is_constant and not _same_constant(known.constant, value):
            self.torn.add(name)

    def note_tracker(self, name: str, value: object, tracker: object) -> None:
        """See whether a container changed while its tracker was being built."""
        known, items = self.notes.get(name), vars(tracker).get("items")
        if known is not None and known.identity == id(value):
            if known.length is not None and type(items) in (list, dict):
                if len(items) != known.length:  # type: ignore[arg-type]
                    self.torn.add(name)


def note_guarded_function(guard: Guard) -> None:
    """Methods are traced without passing through VariableBuilder."""
    kind = _kind(guard)
    if kind not in _FUNCTION_GUARDS and not guard.name.endswith(".__code__"):
        return
    from .symbolic_convert import tls

    output = getattr(getattr(tls, "current_tx", None), "output", None)
    if output is None or guard.name in output.traced_values.notes:
        return
    scope = {"L": output.local_scope, "G": output.global_scope}
    try:
        value = eval(guard.name, scope, _closure_vars())
    except Exception:
        return  # Some sources can be read only once the guards are being built.
    if type(value) in (types.FunctionType, types.MethodType, types.CodeType):
        output.traced_values.note(guard.name, value)


class TracedValueCheck:
    """Holds the guards that one GuardBuilder makes against what was traced."""

    def __init__(self, output_graph: Any) -> None:
        traced = getattr(output_graph, "traced_values", None)
        # An export keeps no guards.
        self.active = traced is not None and not output_graph.export
        self.traced: TracedValues = traced if self.active else TracedValues()  # type: ignore[assignment]
        self.guards: list[Guard] = []
        self.pinned: dict[str, object] = {}
        self.saw_change = False

    def pin(self, name: str, value: object) -> object:
        """The value that a guard on this source is to expect."""
        return self.pinned.get(name, value)

    def create(self, guard: Guard, builder: GuardBuilder) -> None:
        kind, (source, _) = _kind(guard), _subject(guard)
        is_known = source is not None and (kind in _READS or kind == "HASATTR")
        name = _name(source) if is_known else ""
        note = self.traced.notes.get(name)
        if note is None:
            guard.create(builder)
            return

        self.guards.append(guard)
        value = _read(source, builder)
        changed = self._has_changed(guard, builder, value)
        is_pinned = note.is_constant and kind != "HASATTR"
        if is_pinned:
            self.pinned.setdefault(name, note.constant if changed else value)
        guard.create(builder)
        changed |= self._has_changed(guard, builder, _read_again(source, builder))
        is_torn = name in self.traced.torn and kind not in ("TYPE_MATCH", "HASATTR")
        is_torn = is_torn and not _belongs_to_torch(source, builder)
        if not changed and not is_torn:
            return

        self.saw_change = True
        if getattr(builder, "save_guards", False):
            # Saved guards are built again, from the values that are there now.
            raise Disturbed(f"{name} changed")
        # The native guard is skipped while its dict is as it was when it was built.
        if not is_pinned or is_torn:
            code = "False"
        elif kind == "TYPE_MATCH":
            code = f"type({name}) is type(___traced)"
        else:
            code = f"___same_constant(___traced, {name})"
        names = {"___traced": note.constant, "___same_constant": _same_constant}
        builder.add_python_lambda_leaf_guard_to_root(
            [code],
            [f"False  # {name} changed while it was being compiled"],
            closure_vars={**_closure_vars(), **names},
            is_epilogue=False,
        )

    def accepts(self, check: Callable[[Any], bool], builder: GuardBuilder) -> bool:
        """Whether the new guards pass, or fail because a value has since changed."""
        global _retries
        # A value that is switched back and forth may be caught at either end.
        for _ in range(10 if self.guards else 1):
            if self.saw_change or check(builder.scope["L"]):
                _retries = 0
                return True
            for guard in self.guards:
                value = _read_again(_subject(guard)[0], builder)
                self.saw_change |= self._has_changed(guard, builder, value)
        if self.active:
            _compile_again("its guards failed as soon as they were built")
        return False

    def _has_changed(self, guard: Guard, builder: GuardBuilder, value: Any) -> bool:
        kind, (source, member) = _kind(guard), _subject(guard)
        note = self.traced.notes[_name(source)]

        if kind == "HASATTR":
            attributes = _own_attributes(value)
            if note.attributes is None or attributes is None:
                return False
            changed = (member in note.attributes) != (member in attributes)
            changed = changed and not _has_class_attribute(type(value), member)
        elif note.is_constant:
            changed = not _same_constant(note.constant, value)
        elif type(value).__name__ == "ErasedTensor":
            # Inductor's freezing has discarded the parameter.
            return False
        else:
            now = _Note(value)
            reads = [read for read in _READS[kind] if note.differs(now, read)]
            if kind == "TENSOR_MATCH" and None not in (note.storage, now.storage):
                if note.storage != now.storage:
                    raise Disturbed(f"{_name(source)} got another dtype or device")
                if note.shape != now.shape:
                    _compile_again(f"{_name(source)} got another shape")
                    reads.append("shape")
            changed = bool(reads)
            if changed and note.type != now.type and note.identity != now.identity:
                if not _belongs_to_torch(source, builder):
                    _compile_again(f"{_name(source)} got another type")
            if changed and reads[0] in ("identity", "code", "value"):
                # Some sources make a new object each time that they are read.
                again = _read_again(source, builder)
                later = _Note(again)
                changed = not (
                    now.differs(later, reads[0]) and note.differs(later, reads[0])
                )
        return changed and not _belongs_to_torch(source, builder)


def _kind(guard: Guard) -> str:
    create = getattr(guard.create_fn, "func", guard.create_fn)
    return getattr(create, "__name__", "")


def _name(source: Any) -> str:
    return source.name() if callable(source.name) else source.name


def _subject(guard: Guard) -> tuple[Any, str]:
    """The source of the value that a guard looks at, and the attribute it asks for."""
    source: Any = guard.originating_source
    attribute = getattr(guard.create_fn, "keywords", {}).get("attr")
    if attribute is not None or _kind(guard) != "HASATTR":
        return source, attribute or ""
    # Older releases put it on the attribute's source, which an nn.Module's wraps.
    while not hasattr(source, "member") and hasattr(source, "base"):
        source = source.base
    return getattr(source, "base", None), getattr(source, "member", "")


def _closure_vars() -> dict[str, Any]:
    from .guards import _get_closure_vars

    return _get_closure_vars()


def _read(source: Any, builder: Any) -> Any:
    """Like GuardBuilder.get, but never what was pinned."""
    try:
        if not hasattr(source, "get_value"):
            return eval(_name(source), builder.scope, _closure_vars())
        cache = builder.src_get_value_cache
        return source.get_value(builder.scope, _closure_vars(), cache)
    except (AttributeError, LookupError, TypeError):
        _compile_again(f"{_name(source)} was removed")
        raise


def _read_again(source: Any, builder: Any) -> Any:
    """Likewise, but the last step does not come from the builder's cache."""
    cache, hidden, link = getattr(builder, "src_get_value_cache", {}), {}, source
    while link in cache and _name(link) == _name(source):
        hidden[link] = cache.pop(link)
        if (link := getattr(link, "base", None)) is None:
            break
    try:
        return _read(source, builder)
    finally:
        cache.update(hidden)


def _belongs_to_torch(source: Source, builder: GuardBuilder) -> bool:
    """Tracing itself changes PyTorch's settings, and has put them back by now."""
    root: Any = source
    while hasattr(root, "base") and root.base is not None:
        root = root.base
    if not hasattr(root, "global_name"):
        return False
    scope = builder.scope["G"]
    value = scope.get(root.global_name)
    if issubclass(type(value), types.ModuleType):
        scope = vars(value)
    elif type(value) is dict and "__builtins__" in value:
        scope = value
    return str(scope.get("__name__")).partition(".")[0] == "torch"
