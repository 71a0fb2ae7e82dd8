"""Read the files that people edit, so that a slip gets a message with the file and the entry."""

import json
import re
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from threadfix.system.errors import ThreadfixError
from threadfix.system.files import read_file

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_T = TypeVar("_T")
_KINDS = {str: "text in quotes", int: "a whole number", bool: "true or false", dict: "a table"}
CORRECT = "Correct it, or restore it from git."


def read_lines(path: Path) -> list[str]:
    try:
        return re.split(r"\r\n?|\n", read_file(path).decode("utf-8-sig"))
    except FileNotFoundError as error:
        raise ThreadfixError(f"{path} is missing.", "Restore it from git.") from error
    except UnicodeError as error:
        raise ThreadfixError(f"{path} is not in UTF-8.", "Save it with that encoding.") from error


@dataclass(frozen=True)
class Table:
    path: Path
    rows: Mapping[str, Any]
    name: str = ""

    @classmethod
    def load(cls, path: Path) -> "Table":
        lines = read_lines(path)
        try:
            return cls(path, tomllib.loads("\n".join(lines)))
        except RecursionError as error:
            raise ThreadfixError(f"{path} is nested too deeply.", CORRECT) from error
        except tomllib.TOMLDecodeError as error:
            words = str(error).partition("(at line ")[2].partition(",")[0]
            upto = lines[: int(words)] if words.isdigit() else lines
            entries = [line.strip() for line in upto if line.startswith("[")]
            where = f"{path}, in {entries[-1]}" if entries else path
            raise ThreadfixError(f"{where}: {error}: {upto[-1].strip()}", CORRECT) from error

    def error(self, problem: str) -> ThreadfixError:
        where = f"{self.path}, in [{self.name}]" if self.name else self.path
        return ThreadfixError(f"{where}: {problem}.", CORRECT)

    def allow(self, keys: Collection[str]) -> None:
        if unknown := [key for key in self.rows if key not in keys]:
            raise self.error(f"{unknown[0]!r} is not one of {', '.join(keys)}")

    def get(self, key: str, kind: type[_T], default: _T | None = None) -> _T:
        if key not in self.rows and default is None:
            raise self.error(f"it lacks the key {key!r}")
        value = self.rows.get(key, default)
        if type(value) is not kind:
            raise self.error(f"{key!r} must be {_KINDS.get(kind, 'a list')}, not {value!r}")
        return value

    def parsed(self, key: str, parse: Callable[[str], object], example: str) -> str:
        """A text that `parse` accepts."""
        text = self.get(key, str)
        try:
            parse(text)
        except (ValueError, ThreadfixError) as error:
            raise self.error(f"{key!r} must be like {example!r}, not {text!r}") from error
        return text

    def texts(self, key: str, *, optional: bool = False) -> tuple[str, ...]:
        values = self.get(key, list, [] if optional else None)
        if not all(isinstance(value, str) for value in values):
            raise self.error(f"each of {key!r} must be {_KINDS[str]}")
        return tuple(values)

    def table(self, key: str, *, optional: bool = False) -> "Table":
        rows = self.get(key, dict, {} if optional else None)
        name = json.dumps(key) if "." in key else key
        return Table(self.path, rows, f"{self.name}.{name}" if self.name else name)

    def tables(self) -> dict[str, "Table"]:
        return {key: self.table(key) for key in self.rows}


def format_table(name: str, rows: Mapping[str, object]) -> str:
    """JSON's strings, numbers and lists are TOML's too."""
    lines = [f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in rows.items()]
    return (f"\n[{name}]\n" if name else "") + "".join(lines)
