"""The torches under comparison, and the modules in which they differ."""

import filecmp
import functools
import json
import os
import subprocess
from pathlib import Path

_VARIABLES = {
    "stock": "THREADFIX_STOCK",
    "minimal": "THREADFIX_MINIMAL",
    "full": "THREADFIX_PATCHED",
}
PYTHONS = {name: os.environ[v] for name, v in _VARIABLES.items() if os.environ.get(v)}
TIERS = [name for name in PYTHONS if name != "stock"]
SLOW = bool(os.environ.get("THREADFIX_SLOW_TESTS"))
_WHERE = "import importlib.util as u; print(u.find_spec('torch').origin)"


@functools.cache
def torch_folder(name):
    return Path(
        subprocess.check_output([PYTHONS[name], "-c", _WHERE], text=True)
    ).parent


@functools.cache
def touched_modules():
    """By any of the tiers. Found from the files, so it does not rest on what patches claim."""
    stock, modules = torch_folder("stock"), []
    for file in sorted(stock.rglob("*.py")):
        path = file.relative_to(stock)
        others = [torch_folder(tier) / path for tier in TIERS]
        if not all(other.exists() and filecmp.cmp(file, other) for other in others):
            name = ".".join(("torch", *path.with_suffix("").parts))
            modules.append(name.removesuffix(".__init__"))
    assert modules, f"{stock} has the same Python files as {', '.join(TIERS)}"
    return modules


class Side:
    """A server.py that has imported some modules. It gets each question only once."""

    def __init__(self, name, modules=(), options=()):
        self.name = name
        self._answers, self._pending = {}, None
        self._server = subprocess.Popen(
            [PYTHONS[name], *options, Path(__file__).with_name("server.py"), *modules],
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

    def send(self, function, *args, how="fork"):
        self._read()  # A failed test may have left its answer unread.
        self._question = json.dumps([function, args, how])
        if self._question not in self._answers:
            print(self._question, file=self._server.stdin, flush=True)
            self._pending = self._question

    def _read(self):
        if self._pending:
            line = self._server.stdout.readline() or '{"error": "the server has ended"}'
            self._answers[self._pending], self._pending = json.loads(line), None

    def receive(self):
        self._read()
        answer = self._answers[self._question]
        assert "error" not in answer, f"on {self.name}: {answer['error']}"
        return answer["value"]

    def ask(self, function, *args, how="fork"):
        self.send(function, *args, how=how)
        return self.receive()


def ask_both(sides, function, *args, how="fork"):
    for side in sides:
        side.send(function, *args, how=how)
    return [side.receive() for side in sides]
