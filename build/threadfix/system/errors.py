"""The one error type that users see, and the one handler that prints it."""

import errno
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress

_NO_ROOM = {
    errno.ENOSPC: "Free some space on that disk, and run the same command again.",
    errno.EDQUOT: "Free some of your quota on that disk, and run the same command again.",
    errno.EFBIG: "Raise `ulimit -f`, and run the same command again.",
}
_HINTS = {
    **_NO_ROOM,
    errno.EACCES: "Check the permissions, or choose another folder.",
    errno.EROFS: "Choose a folder that can be written to.",
}


class ThreadfixError(Exception):
    """A failure that the user can act on: its cause, and the next step."""

    def __init__(self, cause: str, hint: str = "", *, status: int = 1) -> None:
        super().__init__(f"{cause}\n{hint}" if hint else cause)
        self.cause = cause
        self.hint = hint
        self.status = status


def hint_for_output(output: str) -> str | None:
    """The next step, if a program that failed says that it had no room to write."""
    return next((hint for code, hint in _NO_ROOM.items() if os.strerror(code) in output), None)


def exit_status(main: Callable[[], int]) -> int:
    """Run `main`, turning expected failures into a message and a non-zero status."""
    # A scheduler's SIGTERM then unwinds, and cleans up, as Ctrl-C does.
    if signal.getsignal(signal.SIGTERM) != signal.SIG_IGN:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    status = 1
    try:
        result = main()
        print(end="", flush=True)  # Here, and not as Python exits, a reader that has left is seen.
        return result
    except ThreadfixError as error:
        message, status = str(error), error.status
    except BrokenPipeError:
        with suppress(OSError):
            sys.stdout.close()
        return 128 + signal.SIGPIPE
    except OSError as error:
        names = [str(name) for name in (error.filename, error.filename2) if name]
        where = f": {' -> '.join(names)}" if names else ""
        message = f"{error.strerror or error}{where}.\n{_HINTS.get(error.errno or 0, '')}".strip()
    except KeyboardInterrupt:
        print("\nInterrupted. Run the same command again to finish.", file=sys.stderr)
        return 128 + signal.SIGINT
    print(f"error: {message}", file=sys.stderr)
    return status
