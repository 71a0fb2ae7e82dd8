"""
Note [Config and threads]

Assigning to a config sets it for the whole process. ConfigModule.patch opens a scope, see
Note [Scoped state]. An assignment to a key inside a patch of that key lasts as long as
the patch.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._scoped_state import open_scope, ScopedVar
from torch.utils._scope_propagation import open_for_all_tasks


def _variable(config: Any, key: str) -> ScopedVar[Any] | None:
    """Where a key's value is kept, or None if it is an alias for a plain global."""
    entry = getattr(config, "_config", {}).get(key)
    if entry is None:
        return None
    if getattr(entry, "alias", None) is None:
        variable: ScopedVar[Any] = entry.override
        return variable
    return _variable(*config._get_alias_module_and_name(entry))


def apply_patch(config: Any, changes: dict[str, Any]) -> Callable[[], None]:
    """Change a config, until the result is called."""
    prior = {key: config.__getattr__(key) for key in changes}
    variables = {key: _variable(config, key) for key in changes}
    close = open_for_all_tasks({var: var.get() for var in variables.values() if var})

    def undo() -> None:
        close()
        config._is_dirty = True
        for key, var in variables.items():
            if var is None:
                config.__setattr__(key, prior[key])

    for key, value in changes.items():
        config.__setattr__(key, value)
    return undo


def scope_opener(values: dict[ScopedVar[Any], Any]) -> Callable[[], Callable[[], None]]:
    """A function that opens a new scope with these values, around a warm call."""
    return lambda: open_scope({**values}, notify=False)


def invalidate_hash_if_patched(config: Any) -> None:
    """Threads share the cached hash, but not their values while a patch is open."""
    if any(entry.override.open_scopes for entry in config._config.values()):
        config._is_dirty = True
