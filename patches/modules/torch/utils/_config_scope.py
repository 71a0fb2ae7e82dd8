"""
Note [Config and threads]

Assigning to a config sets it for the whole process. ConfigModule.patch sets it for the
calling thread and its backward passes only, and so does an assignment to a key inside
a patch of that key. See Note [Thread-local compiler state].
"""

from __future__ import annotations

from typing import Any, TYPE_CHECKING, TypeVar

from torch.utils._thread_local import current_overrides, override, ThreadLocalVar


if TYPE_CHECKING:
    from collections.abc import Callable


_T = TypeVar("_T")


def _variable(config: Any, key: str) -> ThreadLocalVar[Any] | None:
    """Where a key's value is kept, or None if it is an alias for a plain global."""
    entry = getattr(config, "_config", {}).get(key)
    if entry is None:
        return None
    if getattr(entry, "alias", None) is None:
        return entry.override
    return _variable(*config._get_alias_module_and_name(entry))


def apply_patch(config: Any, changes: dict[str, Any]) -> Callable[[], None]:
    """Change a config for the calling thread, until the result is called."""
    prior = {key: config.__getattr__(key) for key in changes}
    variables = {key: _variable(config, key) for key in changes}
    end_override = override({var: var.get() for var in variables.values() if var})

    def undo() -> None:
        end_override()
        config._is_dirty = True
        for key, var in variables.items():
            if var is None:
                config.__setattr__(key, prior[key])

    for key, value in changes.items():
        config.__setattr__(key, value)
    return undo


def is_patched(config: Any) -> bool:
    """Whether the calling thread sees other values than the rest of the process."""
    overrides = current_overrides()
    return any(entry.override in overrides for entry in config._config.values())


def in_callers_patches(task: Callable[..., _T]) -> Callable[..., _T]:
    """Wrap a task for a thread pool, so that it sees what the submitter has patched."""
    overrides = current_overrides()

    def run(*args: Any, **kwargs: Any) -> _T:
        undo = override(overrides)
        try:
            return task(*args, **kwargs)
        finally:
            undo()

    return run
