"""
Turn a module's globals into WorkLocal variables that keep their names.
See Note [State follows the work].
"""

from __future__ import annotations

import importlib
import sys
from types import ModuleType
from typing import Any

from torch._work_local import WorkLocal


_DELETED: Any = object()


class Globals(ModuleType):
    """A module, because Dynamo reads and guards a module's attributes as they are."""

    def __reduce__(self) -> tuple[Any, ...]:
        # cloudpickle only knows how to pickle ModuleType itself.
        return importlib.import_module, (self.__name__,)

    def __dir__(self) -> list[str]:
        return [*{*super().__dir__(), *_names(self)}]


def _property(name: str, var: WorkLocal[Any]) -> property:
    def read(module: ModuleType) -> Any:
        value = var.get() if var.holders else var.default
        if value is _DELETED:
            raise AttributeError(
                f"module {module.__name__!r} has no attribute {name!r}"
            )
        return value

    # mock.patch deletes the attribute when it ends, and puts the old value back only
    # if the attribute is really gone.
    return property(read, lambda _, value: var.set(value), lambda _: var.set(_DELETED))


def _add_properties(module: ModuleType, values: dict[str, Any]) -> None:
    if not isinstance(module, Globals):
        module.__class__ = type("module", (Globals,), {})
    for name, value in values.items():
        if not isinstance(value, (property, WorkLocal)):
            value = WorkLocal(value)
        if not isinstance(value, property):
            value = _property(name, value)
        setattr(type(module), name, value)


def _names(module: ModuleType) -> list[str]:
    return [k for k, v in vars(type(module)).items() if isinstance(v, property)]


def work_local_globals(module_name: str, /, **values: Any) -> Any:
    """
    Return an object with each name as an attribute, for the module's own functions to
    read and set. Others still read them from the module. A value is a WorkLocal, the
    default of a new one, or a property.
    """
    # In sys.modules, because guards name a module by its import.
    name = f"{module_name}._local"
    local = sys.modules.setdefault(name, ModuleType(name))
    _add_properties(local, values)
    scope = vars(sys.modules[module_name])

    def __getattr__(name: str) -> Any:
        if name not in _names(local):
            raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
        return getattr(local, name)

    scope.update(__getattr__=__getattr__, __dir__=lambda: [*{*scope, *_names(local)}])
    return local


def assignable_work_local_globals(module_name: str, /, **values: Any) -> None:
    """For flags that other packages assign and mock. This changes the module's class."""
    _add_properties(sys.modules[module_name], values)


def is_plain_module(value: object) -> bool:
    """Whether this is a ModuleType, or would be without its work-local globals."""
    return type(value) is ModuleType or isinstance(value, Globals)
