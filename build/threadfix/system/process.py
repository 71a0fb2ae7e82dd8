"""Run external programs. Every one goes through here, so that -v shows them all."""

import logging
import os
import shlex
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from threadfix.system.errors import ThreadfixError, hint_for_output
from threadfix.system.process_tree import stop_tree

Command = Sequence[str | Path]
# Changes to this process's environment. None removes a variable.
Overrides = Mapping[str, str | None]

_log = logging.getLogger(__name__)


@contextmanager
def _started(
    command: Command, cwd: Path | None, env: Overrides | None, **streams: Any
) -> Iterator["subprocess.Popen[bytes]"]:
    words = [str(word) for word in command]
    _log.debug("$ %s", shlex.join(words))
    merged = {k: v for k, v in {**os.environ, **(env or {})}.items() if v is not None}
    try:
        process = subprocess.Popen(words, cwd=cwd, env=merged, **streams)
    except FileNotFoundError as error:
        raise ThreadfixError(
            f"{error.filename} was not found.", "Install it, or check the path."
        ) from error
    with process:
        try:
            yield process
        except BaseException:
            if process.returncode is None:  # Otherwise its id may be someone else's by now.
                stop_tree(process.pid)
            process.wait()
            raise


def tail(output: str, lines: int = 15) -> str:
    """The end of a program's output, indented for use in a message."""
    return "\n".join(f"  {line}" for line in output.strip().splitlines()[-lines:])


def run(
    command: Command,
    *,
    cwd: Path | None = None,
    env: Overrides | None = None,
    stdin: bytes = b"",
    check: bool = True,
    hint: str = "",
) -> "subprocess.CompletedProcess[bytes]":
    """Run a program to its end and capture its output. With `check`, a failure is an error."""
    pipe = subprocess.PIPE
    with _started(command, cwd, env, stdin=pipe, stdout=pipe, stderr=pipe) as process:
        stdout, stderr = process.communicate(stdin)
    if check and process.returncode:
        name = shlex.join([Path(command[0]).name, *map(str, command[1:5])])
        output = (stderr or stdout).decode(errors="replace")
        raise ThreadfixError(
            f"`{name}` failed with status {process.returncode}:\n{tail(output)}",
            hint_for_output(output) or hint,
        )
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def stream(
    command: Command,
    on_line: Callable[[str], object],
    *,
    cwd: Path | None = None,
    env: Overrides | None = None,
) -> int:
    """Run a program, hand over each line of its stdout and stderr, and return its status."""
    with _started(
        command,
        cwd,
        env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as process:
        for line in process.stdout or ():
            on_line(line.decode(errors="replace").rstrip("\n"))
        return process.wait()


@contextmanager
def background(
    command: Command,
    *,
    cwd: Path | None = None,
    env: Overrides | None = None,
    log: Path | None = None,
) -> Iterator["subprocess.Popen[bytes]"]:
    """Start a program that writes to our terminal, or to `log`. It ends with the block."""
    with (
        log.open("wb") if log else nullcontext() as file,
        _started(command, cwd, env, stdin=subprocess.DEVNULL, stdout=file, stderr=file) as process,
    ):
        yield process


def attach(
    command: Command,
    *,
    cwd: Path | None = None,
    env: Overrides | None = None,
    log: Path | None = None,
) -> int:
    """Run a program that writes to our terminal, or to `log`, and return its status."""
    with background(command, cwd=cwd, env=env, log=log) as process:
        return process.wait()
