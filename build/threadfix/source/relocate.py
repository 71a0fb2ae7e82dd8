"""Make a freshly compiled wheel independent of the folders that it was compiled in.

PyTorch's build leaves absolute search paths in its libraries and declares no CUDA packages, so its
wheel would import here and nowhere else. auditwheel is no remedy: it renames the libraries that it
copies, and knows nothing of those that other wheels bring.
"""

import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from threadfix.series.manifest import Release
from threadfix.source import libraries
from threadfix.source.cudnn import cudnn_requirement
from threadfix.source.interpreter import Venv
from threadfix.source.pins import pinned_triton
from threadfix.source.plan import Plan
from threadfix.system.errors import ThreadfixError
from threadfix.system.files import naming, write_file
from threadfix.system.process import run
from threadfix.system.progress import say


def relocate_wheel(wheel: Path, plan: Plan, venv: Venv, out: Path) -> Path:
    """Write the independent wheel to `out`, and delete `wheel`."""
    say("Making the wheel independent of the build folder and the toolkit")
    wheel_tool = (venv.python, "-I", "-m", "wheel")
    run([*wheel_tool, "unpack", "--dest", out / "unpacked", wheel])
    wheel.unlink()
    (root,) = (out / "unpacked").iterdir()

    patchelf = venv.bin / "patchelf"
    files, from_pypi = _bundle_libraries(root, patchelf)
    folders = ["torch/lib"]
    if cuda := plan.variant.cuda:
        folders += libraries.pypi_folders(from_pypi, cuda)
        _declare(root, _cuda_requirements(from_pypi, cuda, plan.mirror, plan.series.release, venv))
    for file in files:
        paths = (Path("$ORIGIN", os.path.relpath(root / name, file.parent)) for name in folders)
        # RPATH rather than RUNPATH, as in the official wheels: it outranks an LD_LIBRARY_PATH
        # that leads to another CUDA, and it also serves the libraries' own dependencies.
        run([patchelf, "--force-rpath", "--set-rpath", ":".join(map(str, paths)), file])

    run([*wheel_tool, "pack", "--dest-dir", out, root])
    shutil.rmtree(root.parent)
    return next(out.glob("*.whl"))


def _bundle_libraries(root: Path, patchelf: Path) -> tuple[list[Path], dict[str, Path]]:
    """Copy in each library that nothing else will provide.

    Returns the files that link any library, and the libraries that are left to PyPI, each with a
    file that links it.
    """
    pending = list(libraries.linked_files(root))
    held = {file.name for file in pending}
    origins = {file: file for file in pending}  # A copy's relative search paths lead nowhere.
    linking: list[Path] = []
    from_pypi: dict[str, Path] = {}
    while pending:
        file = pending.pop()
        needed = run([patchelf, "--print-needed", file], check=False).stdout.decode().split()
        if needed:
            linking.append(file)
        from_pypi |= dict.fromkeys(filter(libraries.is_from_pypi, needed), origins[file])
        for soname in needed:
            if soname in held or soname in from_pypi or libraries.is_from_machine(soname):
                continue
            found = libraries.resolve_libraries(origins[file], {}).get(soname)
            if found is None:
                raise ThreadfixError(
                    f"{file.name} needs {soname}, which was not found.",
                    "Add its folder to LD_LIBRARY_PATH, and run the same command again.",
                )
            say(f"  Bundling {found}")
            copy = root / "torch" / "lib" / soname
            with naming(copy):
                shutil.copyfile(found, copy)
            held.add(soname)
            origins[copy] = found
            pending.append(copy)
    return linking, from_pypi


def _cuda_requirements(
    sonames: Mapping[str, Path], cuda: str, tree: Path, release: Release, venv: Venv
) -> list[str]:
    requirements = [cudnn_requirement(venv, cuda, n) for n in filter(libraries.is_cudnn, sonames)]
    for soname in filter(libraries.separate_package, sorted(sonames)):
        linked = libraries.resolve_libraries(sonames[soname], {}).get(soname)
        requirements.append(libraries.separate_requirement(soname, linked, cuda, tree))
    if extras := sorted(set(filter(None, map(libraries.toolkit_extra, sonames)))):
        requirements.append(f"cuda-toolkit[{','.join(extras)}]=={cuda}.*")
    if triton := pinned_triton(tree, release):  # Inductor compiles for a GPU with it.
        requirements.append(f"triton=={triton}")
    return requirements


def _declare(root: Path, requirements: list[str]) -> None:
    """Add requirements, except on packages that the build has already named."""
    (metadata,) = root.glob("*.dist-info/METADATA")
    head, gap, body = metadata.read_text("utf-8").partition("\n\n")
    declared = re.findall(r"^Requires-Dist: (.+)$", head, re.MULTILINE)
    names = {canonicalize_name(Requirement(text).name) for text in declared}
    added = [text for text in requirements if Requirement(text).name not in names]
    lines = [head.rstrip("\n"), *(f"Requires-Dist: {text}" for text in added)]
    write_file(metadata, ("\n".join(lines) + (gap or "\n") + body).encode())
