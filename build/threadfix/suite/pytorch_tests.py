"""Find PyTorch's own tests of the patched areas."""

from collections.abc import Sequence
from pathlib import Path

from threadfix.series.manifest import Release
from threadfix.suite.comparison import Suite
from threadfix.system.cache import cache_dir
from threadfix.system.errors import ThreadfixError
from threadfix.system.files import new_folder
from threadfix.system.git import Git
from threadfix.system.locking import exclusive
from threadfix.system.progress import say

QUICK_FILES = (
    "test_fx.py",
    "test_proxy_tensor.py",
    "test_utils_config_module.py",
    "test_utils.py",
    "test_autograd.py",
    "dynamo/test_activation_checkpointing.py",
    "dynamo/test_config.py",
    "dynamo/test_ctx_manager.py",
    "dynamo/test_decorators.py",
    "dynamo/test_export.py",
    "dynamo/test_functions.py",
    "dynamo/test_higher_order_ops.py",
    "dynamo/test_hooks.py",
    "dynamo/test_misc.py",
    "dynamo/test_modules.py",
    "dynamo/test_repros.py",
    "export/test_export.py",
    "functorch/test_aotdispatch.py",
    "nn/test_module_hooks.py",
)
FILES = (
    *QUICK_FILES,
    "test_torch.py",
    "dynamo/test_aot_autograd.py",
    "dynamo/test_recompiles.py",
    "dynamo/test_subclasses.py",
    "dynamo/test_unspec.py",
    "export/test_export_nonstrict.py",
    "export/test_serialize.py",
    "fx/test_lazy_graph_module.py",
)
# These sweep every operator: thousands of slow tests that all take one path through our code.
_SWEEPS = "OpInfo", "ModuleInfo", "TestOperatorSignatures", "test_device_mode_ops"
_SELECTION = " and ".join(f"not {name}" for name in _SWEEPS)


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


def pytorch_suite(source: Path, named: Sequence[str], *, quick: bool) -> Suite:
    wanted = [name.removeprefix("test/") for name in named] or [*(QUICK_FILES if quick else FILES)]
    absent = [name for name in wanted if not (source / "test" / name).is_file()]
    if absent and (named or absent == wanted):
        raise ThreadfixError(
            f"{source} has no test/{absent[0]}.", "--source takes the top of a PyTorch tree."
        )
    if absent:
        say(f"Not in this tree: {', '.join(absent)}")
    files = [f"test/{name}" for name in wanted if name not in absent]
    return Suite(source, "test", files, ["-p", "threadfix_wheel_shim", "-k", _SELECTION])
