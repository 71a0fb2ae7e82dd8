"""One `git format-patch` file, and its exact application."""

import codecs
import email
import email.policy
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from threadfix.errors import ThreadfixError
from threadfix.files import Files, read_files, write_files
from threadfix.git import Git
from threadfix.process import tail

_FILE_HEADER = re.compile(rb"^diff --git a/(.+) b/\1$", re.MULTILINE)


class PatchError(ThreadfixError):
    """A patch does not fit the files that it was given."""


@dataclass(frozen=True)
class Patch:
    name: str  # FIX/NAME.patch
    text: bytes

    @classmethod
    def load(cls, folder: Path, name: str) -> "Patch":
        hint = "Restore it from git, or export the series again."
        try:
            text = (folder / name).read_bytes()
        except FileNotFoundError as error:
            raise ThreadfixError(f"the patch {folder / name} is missing.", hint) from error
        # Undo what a Windows checkout or editor does. PyTorch's sources have no CR to lose.
        text = text.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
        patch = cls(name, text if text.endswith(b"\n") else text + b"\n")
        if not patch.paths:
            raise ThreadfixError(f"{folder / name} is not a git patch in UTF-8.", hint)
        return patch

    @property
    def fix(self) -> str:
        return self.name.partition("/")[0]

    @cached_property
    def paths(self) -> tuple[str, ...]:
        return tuple(path.decode() for path in _FILE_HEADER.findall(self.text))

    @cached_property
    def message(self) -> str:
        """The commit message: subject, blank line, body."""
        head = re.split(rb"^(?:---$|diff --git )", self.text, maxsplit=1, flags=re.MULTILINE)[0]
        headers, _, body = head.partition(b"\n\n")
        subject = email.message_from_bytes(headers, policy=email.policy.default)["Subject"]
        title = str(subject or "").removeprefix("[PATCH] ")
        return f"{title}\n\n{body.decode(errors='replace').strip()}\n"

    @property
    def subject(self) -> str:
        return self.message.partition("\n")[0]


def touched_paths(patches: Sequence[Patch]) -> list[str]:
    return sorted({path for patch in patches for path in patch.paths})


def apply_patches(patches: Sequence[Patch], files: Files, *, reverse: bool = False) -> Files:
    """Return `files` with every patch applied. Lines may have moved, but none may differ."""
    ordered = list(reversed(patches) if reverse else patches)
    with tempfile.TemporaryDirectory(prefix="threadfix-") as scratch:
        tree = Path(scratch, "tree")
        tree.mkdir()
        write_files(tree, files)
        texts = {f"{number}.patch": patch.text for number, patch in enumerate(ordered)}
        write_files(Path(scratch), texts)
        options = ["--whitespace=nowarn", *(["--reverse"] if reverse else [])]
        result = Git(tree).run("apply", *options, *(f"../{name}" for name in texts), check=False)
        if result.returncode == 0:
            return read_files(tree, sorted({*files, *touched_paths(patches)}))
    if len(ordered) > 1:  # One call is faster, but git does not say which patch it stopped at.
        for patch in ordered:
            files = apply_patches([patch], files, reverse=reverse)
        return files
    raise PatchError(
        f"the patch {ordered[0].name} does not apply:\n"
        + tail(result.stderr.decode(errors="replace")),
        "Restore patches/ from git, and check that these sources are that release's.",
    )
