"""Outlive a command, and otherwise behave as if this process had become it."""

import ctypes
import os
import resource
import signal
import time
from collections.abc import Callable

from threadfix.system.errors import exit_status

# These keep their effect on this process, so that a shell sees the job stop and go on.
_JOB_CONTROL = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU, signal.SIGCONT}
_AWAITED = signal.valid_signals() - _JOB_CONTROL - {signal.SIGKILL, signal.SIGSTOP}
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_SI_KERNEL = 0x80
_LOOK_SECONDS = 0.2  # To import torch takes several times as long.
_GRACE_SECONDS = 5  # For helpers, such as multiprocessing's, which end just after their parent.


def supervise(start: Callable[[], object], look: Callable[[], object]) -> int:
    """Call `start` in a child, pass signals on, and return its exit code, or minus its signal.

    `look` is called at short intervals meanwhile. Orphans become children of this process.
    Signals stay blocked afterwards, so that a second Ctrl-C does not cost the report.
    """
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    # Where it is ignored, the kernel discards a child's status.
    on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)

    def become() -> int:
        # SIGKILL cannot be passed on, and must end the command too.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.signal(signal.SIGCHLD, on_child)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        start()
        return 1

    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    child = os.fork()
    if not child:
        os._exit(exit_status(become))
    statuses: dict[int, int] = {}
    deadline = float("inf")
    while _reap(statuses) and time.monotonic() < deadline:
        if child in statuses:
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        look()
        received = signal.sigtimedwait(_AWAITED, _LOOK_SECONDS)
        if received is None or received.si_signo == signal.SIGCHLD or child in statuses:
            continue
        if received.si_pid != child and not _is_for_the_group(received):
            os.kill(child, received.si_signo)
    return os.waitstatus_to_exitcode(statuses[child])


def _reap(statuses: dict[int, int]) -> bool:
    """Add the status of each child that has ended, and say whether any is left."""
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            statuses.setdefault(*ended)
    except ChildProcessError:
        return False
    return True


def _is_for_the_group(received: signal.struct_siginfo) -> bool:
    """Whether the terminal has sent it to the command as well."""
    if received.si_signo == signal.SIGHUP and os.getsid(0) == os.getpid():
        return False
    from_terminal = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGWINCH)
    return received.si_code == _SI_KERNEL and received.si_signo in from_terminal


def end_like(status: int) -> int:
    """Die of the signal that the command died of, or else return its exit code."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Ours would replace the command's.
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        signal.raise_signal(-status)
    return status
