"""
Note [Guarding the values that were traced]

A guard names a source, and reads the value that it will expect when it is built, long
after tracing read the same source. If another thread assigns in between, a graph for
the old value would be stored under guards for the new one.

So when tracing meets a source, it is also read in the way that a guard would read it.
(What Dynamo traced will not do: it reads some sources in other ways, and gets other
values.) When the guard is built, the two reads are compared in what that kind of guard
checks. If they differ:

- A constant is guarded as it was at first. The graph stays useful for that value.
- If the graph might not even run on what is there now, the frame is compiled again.
- Otherwise the graph serves the call that it was compiled for, and never matches again.

A backend's own assignment looks the same as another thread's, and would come again in
every compile. So a source that also changed during the code's last compile is guarded as
it is now. That limits the cost of any misjudgment to one more compile.
"""

import ast
import contextlib
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch

from .code_context import code_context
from .compile_attempts import compile_again
from .python_random import unwatched
from .static_reads import read_statically
from .value_notes import is_constant, Note, READS, same_constant


class TracedValues:
    """The first reads of one trace of a frame, by the names of their sources."""

    def __init__(self, output: Any, code: types.CodeType) -> None:
        # A cycle would keep the frame's arguments until the next garbage collection.
        self.output, self.code = weakref.proxy(output), code
        self.notes: dict[str, Note] = {}
        # How many of the notes were taken before tracing last ran the program's code.
        self._outdated = 0
        # By name, the notes of the sources that have changed in this compile and the last.
        self._changes: dict[str, Note] = {}
        self._last_changes: dict[str, Note] | None = None

    def note(self, name: str, traced: object = NotImplemented) -> None:
        # Nobody can assign the result of a call or of one of Dynamo's conversions.
        if name in self.notes or "()" in name or name.startswith("___"):
            return
        # Some sources can be read only once the guards are being built.
        with contextlib.suppress(Exception):
            value = self.read(name)
            # Dynamo may have fetched a constant a while ago. If a plain lookup agrees
            # that it is gone, it has been assigned since.
            if is_constant(traced) and not same_constant(traced, value):
                with contextlib.suppress(Exception):
                    source = ast.parse(name, mode="eval").body
                    if read_statically(source, self._scope()) is value:
                        value = traced
            self.notes[name] = Note(value)

    def _scope(self) -> dict[str, Any]:
        return {"L": self.output.local_scope, "G": self.output.global_scope}

    def read(self, name: str) -> Any:
        names = torch._dynamo.guards._get_closure_vars()
        return unwatched(eval(name, self._scope(), names))

    def note_own_writes(self) -> None:
        """Tracing has run the program's code for real, and that may have changed them."""
        self._outdated = len(self.notes)

    def accept_own_writes(self) -> None:
        for name in [*self.notes][: self._outdated]:
            del self.notes[name]
            self.note(name)
        self._outdated = 0

    def begin_guards(self) -> None:
        if self._last_changes is None:
            context = code_context.get_context(self.code)
            self._last_changes = context.get("changed_sources", {})
            context["changed_sources"] = self._changes

    def may_act_on_change(self, name: str, value: object, kind: str) -> bool:
        """A second time only if the value is back to the one that has a graph already."""
        self._changes[name] = self.notes[name]
        last = (self._last_changes or {}).get(name)
        return last is None or (last.is_constant and not last.differs(value, kind))


def note_guarded_function(guard: Any) -> None:
    """Methods are traced without passing through VariableBuilder."""
    if READS.get(_kind(guard)) == ("code",) or guard.name.endswith(".__code__"):
        if tx := getattr(torch._dynamo.symbolic_convert.tls, "current_tx", None):
            tx.output.traced_values.note(guard.name)


class TracedValueCheck:
    """Builds the guards of one GuardBuilder, and compares each source with its note."""

    def __init__(self, output: Any) -> None:
        # An export keeps no guards, and loaded guards have no trace.
        is_traced = hasattr(output, "traced_values") and not output.export
        self.traced: Any = output.traced_values if is_traced else None
        self.checked: list[tuple[str, Note, str, str]] = []
        self.saw_change = False
        self._dealt_with: set[str] = set()
        if self.traced:
            self.traced.begin_guards()

    def create(self, guard: Any, builder: Any) -> None:
        source, member = _subject(guard, kind := _kind(guard))
        name = _name(source) if source is not None and kind in READS else ""
        note = self.traced and self.traced.notes.get(name)
        if note is None or ("G[" in name and _belongs_to_torch(source, builder)):
            guard.create(builder)
            return
        self.checked.append((name, note, kind, member))
        value = _get(source, builder)
        if not note.differs(value, kind, member):
            guard.create(builder)
            # Unless the builder keeps what it reads, the guard may have seen another.
            if hasattr(source, "get_value") or not note.differs(
                _get(source, builder), kind, member
            ):
                return
            self._after_change(name, kind, member, builder, lambda: None, can_pin=False)
        else:
            self._after_change(
                name, kind, member, builder, lambda: guard.create(builder)
            )

    def _after_change(
        self,
        name: str,
        kind: str,
        member: str,
        builder: Any,
        create: Callable[[], None],
        can_pin: bool = True,
    ) -> None:
        self._dealt_with.add(name)
        note, value = self.traced.notes[name], self.traced.read(name)
        # Some sources make a new object each time that they are read.
        is_steady = not Note(value).differs(self.traced.read(name), kind, member)
        if not (note.is_constant or is_steady):
            return create()
        self.saw_change = True
        if not self.traced.may_act_on_change(name, value, kind):
            return create()
        is_pinned = note.is_constant and can_pin
        # Saved guards are built again, from the values that are there then.
        is_saved = getattr(builder, "save_guards", False)
        if is_saved or not (note.is_constant or note.can_stand_in(value)):
            compile_again(f"{name} changed")
        if is_saved or not is_pinned:
            create()
        if not is_saved:
            _guard_change(builder, name, note, kind, is_pinned)

    def accepts(self, guards: Any, builder: Any) -> bool:
        """Whether the new guards pass, or fail because a value has since changed."""
        # A value that is switched back and forth may be caught at either end.
        for _ in range(10 if self.checked else 1):
            # check() skips the constants and tensors of a dict that is as it was when
            # their guards were built. They may have been assigned just before that.
            passes = guards.check(builder.scope["L"])
            if passes and guards.check_verbose(builder.scope["L"]).result:
                return True
            for name, note, kind, member in self.checked:
                try:
                    value = self.traced.read(name)
                except Exception:
                    value = None
                if passes and id(value) == note.identity:
                    continue  # Not assigned. A backend may have repacked it in place.
                differs = note.differs(value, kind, member)
                self.saw_change |= differs
                may_not_run = not (note.is_constant or note.can_stand_in(value))
                if may_not_run:
                    compile_again(f"{name} changed")
                if (differs or may_not_run) and name not in self._dealt_with:
                    self._dealt_with.add(name)
                    _guard_change(builder, name, note, kind, note.is_constant)
            if passes or self.saw_change:
                return True
        compile_again("its guards failed as soon as they were built")
        return False


def _guard_change(builder: Any, name: str, note: Note, kind: str, pin: bool) -> None:
    """Add a guard that passes for the noted value if that is pinned, and else never."""
    names = torch._dynamo.guards._get_closure_vars()
    builder.add_python_lambda_leaf_guard_to_root(
        [f"not ___differs({name}, {kind!r})" if pin else "False"],
        [f"False  # {name} changed while it was being compiled"],
        closure_vars={**names, "___differs": note.differs},
        is_epilogue=False,
    )


def _kind(guard: Any) -> str:
    return getattr(getattr(guard.create_fn, "func", guard.create_fn), "__name__", "")


def _name(source: Any) -> str:
    return source.name() if callable(source.name) else source.name


def _subject(guard: Any, kind: str) -> tuple[Any, str]:
    """The source of the value that a guard looks at, and the attribute it asks for."""
    source = guard.originating_source
    if kind != "HASATTR":
        return source, ""
    if attribute := getattr(guard.create_fn, "keywords", {}).get("attr"):
        return source, attribute
    # Older releases put it on the attribute's source, which an nn.Module's wraps.
    while not hasattr(source, "member") and hasattr(source, "base"):
        source = source.base
    return getattr(source, "base", None), getattr(source, "member", "")


def _get(source: Any, builder: Any) -> Any:
    try:
        return builder.get(source if hasattr(source, "get_value") else _name(source))
    except (AttributeError, LookupError, TypeError):
        compile_again(f"{_name(source)} was removed")
        raise


def _belongs_to_torch(source: Any, builder: Any) -> bool:
    """Tracing itself changes PyTorch's settings, and has put them back by now."""
    while getattr(source, "base", None) is not None:
        source = source.base
    if not hasattr(source, "global_name"):
        return False
    scope = builder.scope["G"]
    value = scope.get(source.global_name)
    if issubclass(type(value), types.ModuleType):
        scope = vars(value)
    elif type(value) is dict and "__builtins__" in value:
        scope = value
    return str(scope.get("__name__")).partition(".")[0] == "torch"
