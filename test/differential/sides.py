"""The two torches under comparison, and the modules in which they differ."""

import filecmp
import functools
import json
import os
import subprocess
from pathlib import Path

import pytest

_WHERE = "import importlib.util as u; print(u.find_spec('torch').origin)"


def _python(side):
    return os.environ[f"THREADFIX_{side.upper()}"]


@functools.cache
def touched_modules():
    """Found from the files, so it does not rest on what the patches claim."""
    stock, patched = (
        Path(subprocess.check_output([_python(side), "-c", _WHERE], text=True)).parent
        for side in ("stock", "patched")
    )
    modules = []
    for file in sorted(stock.rglob("*.py")):
        path = file.relative_to(stock)
        if not (patched / path).exists() or not filecmp.cmp(file, patched / path):
            name = ".".join(("torch", *path.with_suffix("").parts))
            modules.append(name.removesuffix(".__init__"))
    assert modules, f"{stock} and {patched} have the same Python files"
    return modules


class Side:
    def __init__(self, name):
        self.name = name
        self._pending = 0
        self._server = subprocess.Popen(
            [_python(name), Path(__file__).with_name("server.py"), *touched_modules()],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, "PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1"},
        )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._server.kill()
        self._server.wait()

    def send(self, function, *args, fork=True):
        while self._pending:  # A failed test left its answer unread.
            self._read()
        print(json.dumps([function, args, fork]), file=self._server.stdin, flush=True)
        self._pending += 1

    def _read(self):
        line = self._server.stdout.readline()
        self._pending -= 1
        return json.loads(line) if line else {"error": "the server has ended"}

    def receive(self):
        answer = self._read()
        assert "error" not in answer, f"on {self.name}: {answer['error']}"
        return answer["value"]

    def ask(self, function, *args):
        self.send(function, *args)
        return self.receive()


def fail_with(differences):
    if differences:
        pytest.fail("\n".join(differences), pytrace=False)


def ask_both(sides, function, *args):
    for side in sides:
        side.send(function, *args)
    return [side.receive() for side in sides]
