"""A cache that other users can write."""

import hashlib
import os
import pwd
import tempfile
from pathlib import Path

import pytest

from miniature import TRACE, make_wheel, read_wheel
from test_run import flag, run
from threadfix.system.cache import cache_dir

OTHER = 54321
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    previous = os.umask(0o022)
    yield tmp_path / "home"
    os.umask(previous)


@pytest.mark.parametrize("opened", [".", "tool", "tool/key", "tool/key/lib", "tool/key/lib/a.py"])
@pytest.mark.parametrize(
    "how", ["mode", pytest.param("group", marks=as_root), pytest.param("owner", marks=as_root)]
)
def test_folder_that_another_could_have_written_is_passed_over(empty_cache, opened, how):
    folder, path = cache_dir("tool", "key"), empty_cache / opened
    (folder / "lib").mkdir()
    (folder / "lib/a.py").touch()
    assert cache_dir("tool", "key") == folder
    path.chmod({"mode": 0o757, "group": 0o775, "owner": 0o755}[how])
    os.chown(path, OTHER if how == "owner" else -1, OTHER if how == "group" else -1)
    private = cache_dir("tool", "key")
    assert private != folder and not any(private.iterdir())
    assert cache_dir("tool", "key") == private


def test_open_folder_above_counts_unless_it_is_sticky(tmp_path, home, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("THREADFIX_CACHE_DIR", str(tmp_path / "scratch/cache"))
    for mode, place in ((0o1777, tmp_path / "scratch"), (0o777, home)):
        (tmp_path / "scratch").chmod(mode)
        assert cache_dir("tool").is_relative_to(place)


def test_open_umask_leaves_the_cache_in_use(empty_cache):
    os.umask(0)
    (cache_dir("tool", "key") / "a.py").touch()
    assert cache_dir("tool", "key") == empty_cache / "tool/key"
    assert (empty_cache / "tool").stat().st_mode & 0o777 == 0o700


def test_no_home_and_no_passwd_entry(tmp_path, monkeypatch):
    for name in ("HOME", "XDG_CACHE_HOME", "THREADFIX_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    first = cache_dir("tool")
    assert first.is_relative_to(tmp_path / "tmp")
    first.parent.chmod(0o777)
    assert not cache_dir("tool").is_relative_to(first.parent)


def test_run_takes_no_overlay_from_there(tool, venv, wheel, empty_cache):
    assert flag(venv.install(wheel)) == "thread"
    (theirs,) = empty_cache.glob(f"overlays-v1/*/lib/*/site-packages/{TRACE}")
    empty_cache.chmod(0o777)
    theirs.write_text("flag = 'theirs'")
    code = "import torch; print(torch.__file__)"
    status, out, err = run(venv, "python", "-c", code)
    assert status == 0 and not Path(out).is_relative_to(empty_cache) and "not yours alone" in err
    assert (flag(venv), theirs.read_text()) == ("thread", "flag = 'theirs'")


def test_users_share_a_wheel_whose_hash_matches(
    tool, index, wheel, empty_cache, tmp_path, monkeypatch
):
    def build_as(user):
        monkeypatch.setenv("HOME", str(tmp_path / user))
        built = tool.succeeds("build", "--cuda", "12.8")
        assert "torch/extra.py" not in read_wheel(built.wheel)
        return built.err

    empty_cache.mkdir()
    empty_cache.chmod(0o777)
    index.publish(wheel)
    build_as("ada")
    assert "warning" not in build_as("bo") and len(index.downloads) == 1

    (shared,) = empty_cache.rglob("*.whl")
    receipt = Path(f"{shared}.sha256")
    saved = receipt.read_bytes()
    make_wheel(shared.parent, build="3", changes={"torch/extra.py": b""})
    build_as("cy")
    receipt.write_text(hashlib.sha256(shared.read_bytes()).hexdigest())
    build_as("di")
    assert len(index.downloads) == 3

    shared.write_bytes(wheel.read_bytes())
    receipt.write_bytes(saved)
    index.close()
    assert "only a hash that other users could have written" in build_as("ed")
