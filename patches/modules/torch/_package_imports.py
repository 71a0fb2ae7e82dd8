"""
Note [Importing Dynamo and Inductor in two threads]

These packages import one another's submodules. Python makes a thread wait for a module
that another is importing, but not for its package: while one thread runs __init__.py,
a second can start on any submodule, and both then meet modules that are half made.

So while either __init__.py runs, other threads wait before they import a submodule of
either. By then such a thread has the submodule's import lock. If the first thread comes
to need that lock, it blocks, and the second imports the submodule in its place.
"""

import sys
import time
import types
from importlib import _bootstrap  # type: ignore[attr-defined]
from typing import Any


# The thread that imports the first does not wait for one that imports the second.
_PACKAGES = ("torch._dynamo", "torch._inductor")


def _must_wait() -> bool:
    locks: list[Any] = [_bootstrap._get_module_lock(name) for name in _PACKAGES]  # type: ignore[attr-defined]
    # As importlib counts threads, which under eventlet is not as threading does.
    me = _bootstrap._thread.get_ident()  # type: ignore[attr-defined]
    if locks[0].owner == me:
        return False
    held = [lock for lock in locks if lock.owner not in (None, me)]
    return bool(held) and not any(lock.has_deadlock() for lock in held)


class _PackageBeingImported(types.ModuleType):
    # From Python 3.14, a warm call site skips the properties of a class without this.
    __getattr__ = types.ModuleType.__getattribute__

    @property
    def __path__(self) -> Any:  # type: ignore[override]
        # A wait for the lock itself would make the other thread's import raise.
        while _must_wait():
            time.sleep(0.005)
        return vars(self)["__path__"]


def begin_import(name: str) -> None:
    # Inductor's package may be whole already, and its submodules still need Dynamo's.
    for package in map(sys.modules.get, {name, "torch._inductor"}):
        if type(package) is types.ModuleType:
            package.__class__ = _PackageBeingImported


def end_import(name: str) -> None:
    packages = [sys.modules.get(package) for package in _PACKAGES]
    guarded = [p for p in packages if type(p) is _PackageBeingImported]
    others = [p for p in guarded if p is not sys.modules[name]]
    if not any(getattr(p.__spec__, "_initializing", False) for p in others):
        for package in guarded:
            package.__class__ = types.ModuleType  # type: ignore[assignment]
