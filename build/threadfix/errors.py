"""The one error type that users see, and the one handler that prints it."""

import errno
import signal
import sys
from collections.abc import Callable

_HINTS = {
    errno.ENOSPC: "Free some space. --out and THREADFIX_CACHE_DIR move the large files.",
    errno.EDQUOT: "Free some quota. --out and THREADFIX_CACHE_DIR move the large files.",
    errno.EACCES: "Check the permissions, or choose another folder.",
    errno.EROFS: "Choose a folder that can be written to.",
}


class ThreadfixError(Exception):
    """A failure that the user can act on: its cause, and the next step."""

    def __init__(self, cause: str, hint: str = "") -> None:
        super().__init__(f"{cause}\n{hint}" if hint else cause)
        self.cause = cause
        self.hint = hint


def exit_status(main: Callable[[], int]) -> int:
    """Run `main`, turning expected failures into a message and a non-zero status."""
    # A scheduler's SIGTERM then unwinds, and cleans up, as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return main()
    except ThreadfixError as error:
        message = str(error)
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except OSError as error:
        where = f": {error.filename}" if error.filename else ""
        message = f"{error.strerror or error}{where}.\n{_HINTS.get(error.errno or 0, '')}".strip()
    except KeyboardInterrupt:
        print("\nInterrupted. Run the same command again to finish.", file=sys.stderr)
        return 128 + signal.SIGINT
    print(f"error: {message}", file=sys.stderr)
    return 1
