"""Input past a limit gets a refusal, from a process that has 1 GB and 10 s of processor time."""

import json
import zipfile
import zlib

import pytest

from miniature import edit_file, read_wheel, start_tool
from threadfix.system.files import MAX_FILE_SIZE

LIMITS = """
import resource
resource.setrlimit(resource.RLIMIT_DATA, (10**9, 10**9))
resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
"""
VERSION = "torch/version.py"


def outcome(*arguments):
    process = start_tool(*arguments, before=LIMITS)
    err = process.communicate()[1]
    assert "Traceback" not in err
    return process.returncode, err


def assert_refused(*arguments, saying):
    status, err = outcome(*arguments)
    assert status == 1 and saying in err, err


def add_entries(wheel, names):
    with zipfile.ZipFile(wheel, "a") as archive:
        for name in names:
            archive.writestr(name, b"")


def replace_member(wheel, name, content, **claims):
    """The zip's directory says `claims` of the member, whatever is true."""
    files = {**read_wheel(wheel), name: content}
    with zipfile.ZipFile(wheel, "w") as archive:
        for path in files:
            archive.writestr(path, files[path])
        for attribute, value in claims.items():
            setattr(archive.getinfo(name), attribute, value)


@pytest.fixture(scope="module")
def bomb():
    """Deflated data that unpacks to 2.5 GB."""
    deflate = zlib.compressobj(wbits=-15)
    block = deflate.compress(b" " * 10**7) + deflate.flush(zlib.Z_FULL_FLUSH)
    return block * 250 + deflate.flush()


@pytest.mark.parametrize(
    ("name", "size", "saying"),
    [
        (VERSION, 2_500_000_000, "takes 2,500.0 MB, and the limit is 16 MB"),
        (VERSION, 100, "Bad CRC-32"),
        ("torch/lib/libtorch.so", 10**12, "the limit is 50,000 MB"),
    ],
)
def test_member_that_unpacks_to_gigabytes(tool, wheel, bomb, name, size, saying):
    replace_member(wheel, name, bomb, compress_type=zipfile.ZIP_DEFLATED, file_size=size)
    assert_refused("build", "--wheel", wheel, saying=saying)


def test_other_method_of_compression(tool, wheel):
    replace_member(wheel, VERSION, b"", compress_type=zipfile.ZIP_BZIP2)
    assert_refused("build", "--wheel", wheel, saying="not with deflate")


def test_long_line_in_the_version_file(tool, wheel):
    replace_member(wheel, VERSION, b"cuda:" + b" " * 10**6)
    assert_refused("build", "--wheel", wheel, saying="limit of 10,000 bytes")


@pytest.mark.parametrize(
    ("count", "length", "saying"),
    [(100_000, 1, "entries, and the limit is 100,000"), (300, 60_000, "its list of files takes")],
)
def test_too_many_entries(tool, wheel, count, length, saying):
    add_entries(wheel, (f"{number:0{length}}" for number in range(count)))
    assert_refused("build", "--wheel", wheel, saying=saying)


def test_many_dist_info_folders_are_read_quickly(tool, wheel):
    add_entries(wheel, (f"other-{number}.dist-info/METADATA" for number in range(40_000)))
    assert outcome("diff", "--wheel", wheel)[0] == 0


@pytest.mark.parametrize(
    ("spoil", "saying"),
    [
        (lambda record: " " * MAX_FILE_SIZE + record, "larger than the limit of 16 MB"),
        (lambda record: "[" * 10**6, "nested too deeply"),
        (lambda record: json.dumps({**json.loads(record), "revision": [[1]]}), "is nested"),
    ],
)
def test_provenance_record(tool, venv, wheel, spoil, saying):
    tool.succeeds("install", venv.install(wheel).path)
    (record,) = venv.site.glob("*/threadfix/provenance.json")
    record.write_text(spoil(record.read_text()))
    for command in ("status", "install", "revert"):
        assert_refused(command, venv.path, saying=saying)


def test_nested_table_in_a_patch_folder(tool, fork):
    edit_file(fork / "fixes.toml", "[guard]", "[guard]\nincludes = " + "[" * 10**4)
    assert_refused("list", saying="nested too deeply")
