"""
Turn a module's globals into ScopedVar variables that keep their names.
See Note [Scoped state].
"""

import sys
from types import ModuleType
from typing import Any

from torch._scoped_state import ScopedVar, skip_this_module_in_dynamo
from torch.utils._forwarded_globals import add_property, forward_global


skip_this_module_in_dynamo()

_DELETED: Any = object()


def _property(name: str, var: ScopedVar[Any]) -> property:
    def read(module: ModuleType) -> Any:
        value = var.get() if var.open_scopes else var.default
        if value is _DELETED:
            raise AttributeError(name)
        return value

    # mock.patch deletes the attribute when it ends, and puts the old value back only
    # if the attribute is really gone.
    return property(read, lambda _, value: var.set(value), lambda _: var.set(_DELETED))


def _holder(module_name: str, values: dict[str, Any]) -> ModuleType:
    # A module, because Dynamo reads and guards a module's attributes as they are.
    # In sys.modules, because guards name a module by its import.
    local = sys.modules.setdefault(key := f"{module_name}._local", ModuleType(key))
    for name, value in values.items():
        if not isinstance(value, property):
            is_variable = isinstance(value, ScopedVar)
            value = _property(name, value if is_variable else ScopedVar(value))
        add_property(local, name, value)
    return local


def scoped_globals(module_name: str, /, **values: Any) -> Any:
    """
    Return an object with each name as an attribute, for the module's own functions to
    read and set. Others still read them from the module. A value is a ScopedVar, the
    default of a new one, or a property.
    """
    local, scope = _holder(module_name, values), vars(sys.modules[module_name])

    def __getattr__(name: str) -> Any:
        if name.startswith("__") or not hasattr(local, name):
            raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
        return getattr(local, name)

    scope.update(__getattr__=__getattr__, __dir__=lambda: [*{*scope, *dir(local)}])
    return local


def assignable_scoped_globals(module_name: str, /, **values: Any) -> Any:
    """For names that other packages assign and mock. This changes the module's class."""
    local = _holder(module_name, values)
    for name in values:
        forward_global(module_name, name, local)
    return local
