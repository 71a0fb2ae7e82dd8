"""Find the host compiler, and try it alone and under nvcc."""

import os
import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from threadfix.source.toolkit import Toolkit
from threadfix.system.files import write_files
from threadfix.system.process import Command, run, tail

# The newest gcc and clang that nvcc takes, by the first CUDA version that takes them. Only for a
# toolkit that is still to be downloaded: one that is here gets asked.
_NEWEST = {
    "12.0": {"gcc": 12, "clang": 16},
    "12.4": {"gcc": 13, "clang": 18},
    "12.8": {"gcc": 14, "clang": 19},
}

_PROGRAMS = {
    17: "#include <optional>\nint main() { return std::optional<int>(0).value(); }\n",
    20: "#include <concepts>\nint main() { return !std::integral<int>; }\n",
}


@dataclass(frozen=True)
class Compilers:
    """Each is a path, or else the name that could not be found."""

    c: str
    cxx: str
    cuda_host: str

    @classmethod
    def find(cls) -> "Compilers":
        def locate(variable: str, default: str) -> str:
            name = os.environ.get(variable) or default
            return str(Path(found).absolute()) if (found := shutil.which(name)) else name

        cxx = locate("CXX", "g++")
        return cls(locate("CC", "gcc"), cxx, locate("CUDAHOSTCXX", cxx))

    def missing(self) -> list[str]:
        names = dict.fromkeys((self.c, self.cxx, self.cuda_host))
        return [name for name in names if not shutil.which(name)]

    def describe(self) -> str:
        return "not found" if self.missing() else "{} {}".format(*_identify(self.cxx))

    def library_folders(self) -> list[Path]:
        if self.missing():
            return []
        answer = run([self.cxx, "-print-search-dirs"], env={"LC_ALL": "C"}, check=False).stdout
        listed = os.fsdecode(answer).partition("libraries: =")[2].strip()
        return [Path(folder) for folder in listed.split(os.pathsep) if folder]

    def failure_alone(self, standard: int = 17) -> str | None:
        return _failure([self.cxx], "check.cpp", standard)

    def failure_under(self, toolkit: Toolkit, standard: int = 17) -> str | None:
        return _failure([toolkit.nvcc, "-ccbin", self.cuda_host, "-c"], "check.cu", standard)

    def is_gcc_before(self, oldest: Version) -> bool:
        family, version = _identify(self.cxx)
        return family == "gcc" and version < oldest

    def too_new_for(self, cuda: str) -> str | None:
        rows = [row for first, row in _NEWEST.items() if Version(first) <= Version(cuda)]
        if not rows or Version(cuda).major != 12:
            return None
        family, version = _identify(self.cuda_host)
        if version.major <= rows[-1][family]:
            return None
        return f"  it is {family} {version}, and nvcc stops at {family} {rows[-1][family]}"


def _identify(compiler: str) -> tuple[str, Version]:
    output = run([compiler, "-dM", "-E", "-x", "c++", os.devnull], check=False).stdout.decode()
    macros = dict(re.findall(r"#define (\w+) (\d+)\n", output))
    if "__clang__" in macros:
        return "clang", Version(f"{macros['__clang_major__']}.{macros['__clang_minor__']}")
    return "gcc", Version(f"{macros.get('__GNUC__', 0)}.{macros.get('__GNUC_MINOR__', 0)}")


def _failure(compiler: Command, file_name: str, standard: int) -> str | None:
    """What the compiler says if it cannot build a small program of that C++ standard."""
    with tempfile.TemporaryDirectory(prefix="threadfix-") as scratch:
        write_files(Path(scratch), {file_name: _PROGRAMS[standard].encode()})
        result = run([*compiler, f"-std=c++{standard}", file_name], cwd=Path(scratch), check=False)
    if result.returncode == 0:
        return None
    lines = result.stderr.decode(errors="replace").splitlines()
    errors = [line for line in lines if "error" in line.lower()][:1]
    return tail("\n".join(errors or lines), 3) or f"  it exits with status {result.returncode}"
