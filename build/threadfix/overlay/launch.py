"""Work out how to start a command so that it reaches no torch but the patched one."""

import logging
import os
import shlex
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from threadfix.installed.environment import Environment, active_environment
from threadfix.overlay.caller import execute
from threadfix.overlay.scripts import is_python_of, python_command
from threadfix.overlay.store import Overlay
from threadfix.system.cache import OVERLAYS
from threadfix.system.errors import ThreadfixError
from threadfix.system.trust import is_ours

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Launch:
    found: str  # The file that the command names.
    program: str
    words: list[str]  # In place of the command's name.
    env: dict[str, str]

    def start(self, arguments: Sequence[str]) -> None:
        """This does not return."""
        _log.debug("$ %s", shlex.join([*self.words, *arguments]))
        try:
            execute(self.program, [*self.words, *arguments], self.env)
        except OSError as error:
            raise ThreadfixError(
                f"{self.found} cannot be run: {error.strerror}.",
                "If it is a script, check its #! line, and that it has Unix line endings.",
                status=126,
            ) from error


def leave_outer_overlay() -> None:
    """Undo what an enclosing `run` did to the search paths."""
    for name in {"PATH", "PYTHONPATH"}.intersection(os.environ):
        entries = os.environ[name].split(os.pathsep)
        os.environ[name] = os.pathsep.join(e for e in entries if OVERLAYS not in e.split("/"))


def default_environment(program: str) -> str:
    """The active one, a project's .venv, or else the command's own Python, as in a container."""
    if active := active_environment():
        return active
    found = shutil.which(program)
    words = python_command(Path(found)) if found else []
    if words and "/" in program:  # It names its Python.
        return words[0]
    looked_in = [Path("../" * up, ".venv") for up in range(len(Path.cwd().parts))]
    for venv in looked_in:
        # Anyone can put one into a folder above, such as /tmp.
        with suppress(OSError):
            if (venv / "pyvenv.cfg").is_file() and (venv == looked_in[0] or is_ours(venv.lstat())):
                return os.path.abspath(venv)  # noqa: PTH100 (Path would keep the dots)
    return words[0] if words else shutil.which("python") or "python3"


def plan_launch(command: list[str], environment: Environment, overlay: Overlay | None) -> Launch:
    """With no `overlay`, the environment's own torch is patched."""
    path = os.get_exec_path()
    own = [str(folder) for folder in environment.program_folders]
    # A folder such as /usr/bin keeps its place, or the command would get other compilers.
    path = [*(folder for folder in own if environment.is_venv or folder not in path), *path]
    is_own = overlay is not None and (overlay.root / "bin" / Path(command[0]).name).exists()
    found = shutil.which(command[0], path=os.pathsep.join([*own, *path] if is_own else path))
    if found is None:
        if "/" in command[0] and Path(command[0]).exists():
            raise ThreadfixError(f"{command[0]} cannot be run.", "Make it executable.", status=126)
        raise ThreadfixError(f"{command[0]} was not found.", "Check its name.", status=127)

    env = {}
    if overlay:
        path.insert(0, str(overlay.python.parent))
        inherited = os.environ.get("PYTHONPATH")
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(overlay.site), inherited]))
    env["PATH"] = os.pathsep.join(path)
    words = python_command(Path(found))
    if words and _runs_in(environment, [*words, *command[1:]]):
        python = str(overlay.python if overlay else environment.executable)
        return Launch(found, python, [python, *words[1:]], env)
    return Launch(found, found, command[:1], env)


def _runs_in(environment: Environment, words: list[str]) -> bool:
    """Whether a Python command is the environment's. Refuse one that has a torch of its own."""
    if is_python_of(environment, Path(words[0])):
        return True
    other = Environment.find(words[0])
    if other.prefix.resolve() == environment.prefix.resolve():  # Through a shim, such as pyenv's.
        return True
    shares_torch = other.torch_site == environment.torch_site and not _is_isolated(words[1:])
    if other.torch_site is None or shares_torch:
        return False
    raise ThreadfixError(
        f"the command runs on {words[0]}, which is not the Python of {environment.prefix}.",
        f"It would not get the patched torch. Use --venv {words[0]}.",
    )


def _is_isolated(arguments: list[str]) -> bool:
    """Whether Python's options make it pass over PYTHONPATH or sitecustomize."""
    words = iter(arguments)
    for word in words:
        if not word.startswith("-") or word == "-":
            break
        for position, letter in enumerate(word[1:], 2):
            if letter in "IEScm":
                return letter in "IES"
            if letter in "WX-":  # These take a value.
                if position == len(word) or word == "--check-hash-based-pycs":
                    next(words, None)
                break
    return False
