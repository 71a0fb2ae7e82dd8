"""Install a wheel in a clean environment, and refuse it unless it works there."""

import shutil
from pathlib import Path

from threadfix.installed.verify import run_races_with
from threadfix.series.tier import MINIMAL
from threadfix.series.variant import Variant
from threadfix.source import libraries
from threadfix.source.interpreter import Interpreter, Venv
from threadfix.system.errors import ThreadfixError
from threadfix.system.process import Overrides, run, tail
from threadfix.system.progress import say

_NO_HELP: Overrides = {"LD_LIBRARY_PATH": None, "LD_PRELOAD": None}


def verify_wheel(wheel: Path, variant: Variant, interpreter: Interpreter, folder: Path) -> None:
    say("Installing the wheel in a clean environment, to check it")
    venv = interpreter.create_venv(folder)
    venv.install(wheel, hint="Check the network and pip's settings. The compiled files are kept.")
    hint = f"No wheel was written. The environment that it failed in is {folder}"
    if strays := _stray_libraries(venv):
        raise ThreadfixError(
            "the compiled wheel needs libraries that it neither holds nor installs:\n"
            + tail("\n".join(strays)),
            hint,
        )
    ask = (venv.python, "-I", "-c", "import torch; print(torch.version.cuda or 'cpu')")
    found = run(ask, env=_NO_HELP, hint=hint).stdout.decode().split()[-1]
    if found != variant.option:
        raise ThreadfixError(f"the compiled wheel is for {found}, not {variant.option}.", hint)
    # Every tier mends these, and they need nothing that a build's switches could leave out.
    races = run_races_with([venv.python, "-I"], MINIMAL, _NO_HELP)
    if failed := [f"  {race}: {fault}" for race, fault in races.items() if fault]:
        raise ThreadfixError("\n".join(["the compiled wheel failed its check:", *failed]), hint)
    shutil.rmtree(folder)


def _stray_libraries(venv: Venv) -> list[str]:
    """Importing proves too little: the build folder and the toolkit are still here to be found."""
    inside = venv.folder.resolve()
    strays = {
        f"{soname} ({found or 'not found'})"
        for file in libraries.linked_files(venv.site_packages / "torch")
        for soname, found in libraries.resolve_libraries(file, _NO_HELP).items()
        if not libraries.is_from_machine(soname)
        and not (found and found.resolve().is_relative_to(inside))
    }
    return sorted(strays)
