"""Run PyTorch's own tests of the patched areas on stock and on patched, and compare them."""

import shutil
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from threadfix.cache import cache_dir
from threadfix.errors import ThreadfixError
from threadfix.files import new_folder
from threadfix.git import Git
from threadfix.locking import exclusive
from threadfix.manifest import Release
from threadfix.progress import say
from threadfix.suite.pytest_run import Run, start_pytest
from threadfix.suite.venvs import Pair

FILES = (
    "test_fx.py",
    "test_proxy_tensor.py",
    "test_utils_config_module.py",
    "dynamo/test_activation_checkpointing.py",
    "dynamo/test_aot_autograd.py",
    "dynamo/test_config.py",
    "dynamo/test_ctx_manager.py",
    "dynamo/test_decorators.py",
    "dynamo/test_export.py",
    "dynamo/test_functions.py",
    "dynamo/test_higher_order_ops.py",
    "dynamo/test_hooks.py",
    "dynamo/test_misc.py",
    "dynamo/test_modules.py",
    "dynamo/test_recompiles.py",
    "dynamo/test_repros.py",
    "dynamo/test_subclasses.py",
    "dynamo/test_unspec.py",
    "export/test_export.py",
    "export/test_export_nonstrict.py",
    "export/test_serialize.py",
    "functorch/test_aotdispatch.py",
    "fx/test_lazy_graph_module.py",
)
# These sweep every operator: thousands of slow tests that all take one path through our code.
_SELECTION = "not OpInfo and not ModuleInfo"
_ONE_CORE = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1", "PYTHONHASHSEED": "0"}


@dataclass(frozen=True)
class Difference:
    test: str
    stock: str
    patched: str


@dataclass(frozen=True)
class Comparison:
    stock: dict[str, str]
    patched: dict[str, str]

    @property
    def differences(self) -> list[Difference]:
        every = (
            Difference(test, self.stock.get(test, "not run"), self.patched.get(test, "not run"))
            for test in sorted({*self.stock, *self.patched})
        )
        return [one for one in every if one.stock != one.patched]

    @property
    def regressions(self) -> list[Difference]:
        return [one for one in self.differences if one.stock == "passed"]

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self), "differences": [asdict(one) for one in self.differences]}


def fetch_tests(release: Release, repository: str) -> Path:
    """A folder with the test/ of the release's pinned commit, and none of the rest."""
    home = cache_dir("pytorch-tests")
    with exclusive(home):
        if not (home / release.commit).exists():
            say(f"Fetching the tests of torch {release.version}")
            hint = "Check the network, or name a tree that has test/ with --source."
            with new_folder(home / release.commit) as folder:
                git = Git(folder, as_user=True)
                git.run("init", "--quiet")
                git.run("remote", "add", "origin", repository)
                git.run("sparse-checkout", "set", "--no-cone", "/test/", "/pytest.ini")
                git.run(
                    "fetch", "--depth=1", "--filter=blob:none", "origin", release.commit, hint=hint
                )
                git.run("checkout", "--quiet", "FETCH_HEAD", hint=hint)
    return home / release.commit


def choose_files(source: Path, named: Sequence[str]) -> list[str]:
    wanted = [name.removeprefix("test/") for name in named] or list(FILES)
    absent = [name for name in wanted if not (source / "test" / name).is_file()]
    if absent and (named or absent == wanted):
        raise ThreadfixError(
            f"{source} has no test/{absent[0]}.", "--source takes the top of a PyTorch tree."
        )
    if absent:
        say(f"Not in this tree: {', '.join(absent)}")
    return [name for name in wanted if name not in absent]


def compare(source: Path, files: Sequence[str], pair: Pair) -> Comparison:
    result = Comparison({}, {})
    with tempfile.TemporaryDirectory(dir=cache_dir("scratch")) as scratch:
        # Copies, since tests write beside themselves, and a torch/ there would shadow the wheel.
        for side in ("stock", "patched"):
            shutil.copytree(source / "test", Path(scratch, side, "test"), symlinks=True)
            Path(scratch, side, "pytest.ini").write_text("[pytest]\n")
            if (source / "pytest.ini").exists():
                shutil.copyfile(source / "pytest.ini", Path(scratch, side, "pytest.ini"))
        say(f"Running {len(files)} files on {pair.request} (logs: {pair.logs})")
        for file in files:
            stock, patched = _run_file(file, Path(scratch), pair)
            result.stock.update(stock.outcomes)
            result.patched.update(patched.outcomes)
            print(f"test/{file}: stock {_summary(stock)}; patched {_summary(patched)}", flush=True)
    return result


def _run_file(file: str, scratch: Path, pair: Pair) -> list[Run]:
    """Each file has its own process, as in PyTorch's CI. The two sides run at once."""
    arguments = ["-p", "threadfix_wheel_shim", "-k", _SELECTION, f"test/{file}"]
    with ExitStack() as stack:
        waits = [
            stack.enter_context(
                start_pytest(
                    python,
                    arguments,
                    cwd=scratch / side,
                    timeout=900,
                    log=pair.logs / f"{file.replace('/', '.')}.{side}.log",
                    env=_ONE_CORE,
                )
            )
            for side, python in (("stock", pair.stock), ("patched", pair.patched))
        ]
        return [wait() for wait in waits]


def _summary(run: Run) -> str:
    if not any("::" in test for test in run.outcomes):
        return "ran no test" if run.status in (0, 5) else "does not import"
    counts = ", ".join(f"{run.count(kind)} {kind}" for kind in ("passed", "failed", "skipped"))
    return f"{counts}, then crashed" if run.count("crashed") else counts
