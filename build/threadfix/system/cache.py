"""Where the tool keeps what it can fetch or make again.

Most of that is code, so a folder is handed out only if nobody but this user and root could have
written it. Where the named cache fails that test, the same folder is taken in a private place.
The first part of a folder's name is its area, such as `tool`.
"""

import os
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from threadfix.system.errors import ThreadfixError
from threadfix.system.progress import say
from threadfix.system.trust import is_closed, is_safe, is_safe_tree, is_safe_way

OVERLAYS = "overlays-v1"
_NAME = "torch-threadfix"
# Others may read these: an image that root has prepared serves every user, and a job may drop its
# privileges. All other areas are closed, since conda and uv leave files that a group can write.
_READABLE = ("tool", OVERLAYS, "wheels-v1")
_ELSEWHERE = "Set THREADFIX_CACHE_DIR to a folder with room that you can write to."

# Says whether a folder holds all that is wanted, so that it serves although it is read-only.
Ready = Callable[[Path], bool]


def cache_root() -> Path:
    """The cache that was named, which anyone may have written. `cache_dir` gives safe folders."""
    named = os.environ.get("THREADFIX_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME", "")
    root = _expanded(named or "~/.cache") or next(_temporary_roots())
    return root if os.environ.get("THREADFIX_CACHE_DIR") else root / _NAME


def cache_path(*parts: str, ready: Ready | None = None) -> Path:
    """A folder that is safe to run code from. It need not exist."""
    return _choose(parts, ready).joinpath(*parts)


def cache_dir(*parts: str, ready: Ready | None = None) -> Path:
    """The same, created if need be."""
    while True:
        root = _choose(parts, ready)
        folder = root.joinpath(*parts)
        is_new = not folder.is_dir()
        try:
            if is_new:
                _create(root, parts)
            if os.access(root / parts[0], os.W_OK) and not _may_be_read(parts[0]):
                _close(root / parts[0])
        except OSError as error:
            raise ThreadfixError(
                f"cannot create the cache folder {folder}: {error.strerror}.", _ELSEWHERE
            ) from error
        if not is_new or _choose(parts, ready) == root:  # Someone else may have been quicker.
            return folder


def _expanded(path: str) -> Path | None:
    try:
        return Path(path).expanduser().absolute()
    except RuntimeError:  # There is neither HOME nor a passwd entry, as in many containers.
        return None


def _temporary_roots() -> Iterator[Path]:
    name = f"{tempfile.gettempdir()}/{_NAME}-{os.geteuid()}"
    yield Path(name)
    yield from (Path(f"{name}-{number}") for number in range(1, 1000))  # If others took it.


def _choose(parts: tuple[str, ...], ready: Ready | None) -> Path:
    named = cache_root()
    own, default = named / f"user-{os.geteuid()}", _expanded(f"~/.cache/{_NAME}")
    for root in filter(None, (named, own, default)):
        with suppress(OSError, RuntimeError):
            is_planted = root == own and root.is_symlink()
            if not is_planted and is_safe_way(root) and _serves(root, parts, ready):
                return root
    # The way there is not checked: in a user namespace, not even / belongs to root.
    for root in _temporary_roots():
        with suppress(OSError):
            if _serves(root.parent, (root.name, *parts), ready):
                return root
    raise ThreadfixError(f"other users can write to {named}, or you cannot.", _ELSEWHERE)


def _serves(root: Path, parts: tuple[str, ...], ready: Ready | None) -> bool:
    folder, closed = root, False
    for part in parts:
        folder /= part
        if not os.path.lexists(folder):
            nearest = next(filter(os.path.lexists, folder.parents))
            return os.access(nearest, os.W_OK) or not nearest.is_dir()  # mkdir reports the latter.
        status = folder.lstat()
        if stat.S_ISLNK(status.st_mode) and is_safe(folder, status):
            if not is_safe_way(folder):
                return False
            status = folder.stat()
        if not stat.S_ISDIR(status.st_mode) or not is_safe(folder, status):
            return False
        closed |= is_closed(status)
    if not closed and not is_safe_tree(folder) and not _is_out_of_reach(root, parts[0]):
        return False
    return os.access(folder, os.W_OK) or bool(ready and ready(folder))


def _is_out_of_reach(root: Path, area: str) -> bool:
    """Earlier versions closed no area. In a closed home, their toolkits and builds still serve."""
    return area not in _READABLE and any(is_closed(up.stat()) for up in root.resolve().parents)


def _may_be_read(area: str) -> bool:
    """Only if the umask keeps others from writing the files that programs will add."""
    umask = os.umask(0o077)
    os.umask(umask)
    return area in _READABLE and umask & 0o022 == 0o022


def _create(root: Path, parts: tuple[str, ...]) -> None:
    folder, is_private = root.joinpath(*parts), root != cache_root()
    if is_private and not root.exists():
        say(f"Using {root}, since {cache_root()} is not yours alone")
    closed = [root] if is_private else []
    closed += [root / parts[0]] if is_private or not _may_be_read(parts[0]) else []
    for path in reversed([folder, *folder.parents]):
        if not path.is_dir():
            path.mkdir(0o700 if path in closed else 0o755, exist_ok=True)


def _close(area: Path) -> None:
    """What others could write until now must not be hidden from the next check."""
    if not is_closed(area.stat()) and (
        _is_out_of_reach(area.parent, area.name) or is_safe_tree(area)
    ):
        area.chmod(0o700)
