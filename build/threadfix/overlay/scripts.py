"""Find out which Python a program runs on."""

import filecmp
import re
import shlex
from os import fsdecode
from pathlib import Path

from threadfix.installed.environment import Environment

_PYTHON = re.compile(r"python[\d.]*t?")
# What pip and uv write when the Python's path does not fit a #! line, or has to be relative.
_THROUGH_SH = re.compile(r"""#!/bin/sh\n'''exec' (.+) "\$0" "\$@"\n""")
_OWN_FOLDER = '"$(dirname -- "$(realpath -- "$0")")"'


def python_command(program: Path) -> list[str]:
    """The Python, options and script that `program` stands for. Empty if it is no such thing."""
    if _PYTHON.fullmatch(program.name):
        return [str(program)]
    try:
        with program.open("rb") as file:
            head = fsdecode(file.read(4096))
        if match := _THROUGH_SH.match(head):
            folder = shlex.quote(str(program.resolve().parent))
            words = shlex.split(match[1].replace(_OWN_FOLDER, folder))
        else:
            words = head[2:].partition("\n")[0].split() if head.startswith("#!") else []
    except (OSError, ValueError):
        return []
    return [*words, str(program)] if words and _PYTHON.fullmatch(Path(words[0]).name) else []


def is_python_of(environment: Environment, python: Path) -> bool:
    """Where it lies counts too: the Pythons of many environments are links to one file."""
    own = environment.executable
    return (
        python.parent.resolve() == own.parent.resolve()
        and python.is_file()
        and filecmp.cmp(python, own)
    )


def own_programs(environment: Environment) -> dict[str, list[str]]:
    """By name, the environment's Pythons and scripts, each with what it passes to Python."""
    programs: dict[str, list[str]] = {"python": [], "python3": []}
    for folder in reversed(environment.program_folders):
        for program in filter(Path.is_file, folder.iterdir()):
            words = python_command(program)
            if words and is_python_of(environment, Path(words[0])):
                programs[program.name] = words[1:]
    return programs


def forwarder(python: Path, arguments: list[str]) -> str:
    """A script that runs another on `python`. It is Python too, for `python $(which NAME)`."""
    return (
        f"#!/bin/sh\n''':'\nexec {shlex.join([str(python), *arguments])} \"$@\"\n'''\n"
        f"import runpy\nrunpy.run_path({arguments[-1]!a}, run_name='__main__')\n"
    )
