"""One patch: a commit's message and its edits, and their exact application.

A patch file is a mail, as `git format-patch` writes it, with three more headers:

    Context: 2.16.0         its context is that release's. In every release, anchors place it
    Module: torch/x.py      it adds that file, whose text is in patches/modules/
    Variant-Of: NAME.patch  its author and message are those of that file, in the same folder
"""

import codecs
import email
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from email.header import decode_header, make_header
from functools import cached_property
from pathlib import Path

from threadfix.series.edit import Edit, parse_edits, with_anchors
from threadfix.series.hunks import MisfitError
from threadfix.system.errors import ThreadfixError
from threadfix.system.files import Files, is_inside, read_file

MODULES = "modules"
FIX_NAME = r"[a-z0-9]+(?:-[a-z0-9]+)*"
_RESTORE = "Restore it from git, or export the series again."


class PatchError(ThreadfixError):
    """A patch does not fit the files that it was given."""


def read_text(path: Path) -> bytes:
    """Undo what a Windows checkout or editor does. PyTorch's sources have no CR to lose."""
    return read_file(path).removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")


def fixes_named(message: str) -> list[str]:
    return re.findall(rf"^Fix: *({FIX_NAME}) *$", message, re.MULTILINE)


@dataclass(frozen=True)
class Patch:
    name: str  # SUBJECT/NAME.patch
    fix: str
    author: str
    message: str  # Subject, blank line, body.
    edits: tuple[Edit, ...]
    context: str = field(default="", compare=False)  # The release whose lines its diff shows.

    @classmethod
    def load(cls, folder: Path, name: str) -> "Patch":
        """Its hunks have no anchors yet: those belong to a release."""
        path = folder / name
        try:
            headers, body, diff = _read_mail(path)
            context = headers.get("context", [""])[0]
            edits = [*parse_edits(diff, anchored=bool(context))]
            for module in headers.get("module", []):
                if not is_inside(module) or not (folder / MODULES / module).is_file():
                    raise ValueError(f"its module {folder / MODULES / module} is missing")
                edits.append(Edit.between(module, None, read_text(folder / MODULES / module)))
            if not edits:
                raise ValueError("it has no diff")
            for original in headers.get("variant-of", []):
                headers, body, _ = _read_mail(path.with_name(original))
        except FileNotFoundError as error:
            raise ThreadfixError(f"the patch {error.filename} is missing.", _RESTORE) from error
        except (ValueError, LookupError) as error:
            raise ThreadfixError(
                f"{path} is not a git patch in UTF-8: {error}.", _RESTORE
            ) from error
        subject = re.sub(r"^\[PATCH[ \d/]*\] ", "", headers.get("subject", [path.stem])[0])
        fix = [*fixes_named(body), name.partition("/")[0]][0]
        if not fixes_named(body):  # Format 1 asked only that it lie in its fix's folder.
            body = f"{body}\n\nFix: {fix}".strip()
        edits.sort(key=lambda edit: edit.path)
        author = headers.get("from", [""])[0]
        return cls(name, fix, author, f"{subject}\n\n{body}\n", tuple(edits), context)

    def anchored(self, anchors: Sequence[str]) -> "Patch":
        return replace(self, edits=with_anchors(self.edits, anchors))

    @property
    def anchors(self) -> tuple[str, ...]:
        return tuple(anchor for edit in self.edits for anchor in edit.anchors)

    @property
    def paths(self) -> tuple[str, ...]:
        return tuple(edit.path for edit in self.edits)

    @property
    def subject(self) -> str:
        return self.message.partition("\n")[0]

    @cached_property
    def text(self) -> bytes:
        """All of it in one piece, modules and anchors included."""
        headers = [f"Anchors: {' '.join(self.anchors)}"] if self.anchors else []
        return self.mail(headers) + b"".join(edit.text for edit in self.edits)

    def mail(self, headers: Sequence[str] = ()) -> bytes:
        """What comes before the diff."""
        author = [f"From: {self.author}"] if self.author else []
        head = "\n".join([*author, f"Subject: {self.subject}", *headers])
        return f"{head}{self.message.removeprefix(self.subject)}---\n".encode()

    def apply(self, files: Files, *, reverse: bool = False, loosely: bool = False) -> Files:
        result = dict(files)
        for edit in self.edits:
            try:
                turned = edit.reversed() if reverse else edit
                content = turned.apply(result.pop(edit.path, None), loosely=loosely)
            except (MisfitError, ValueError) as error:
                raise PatchError(
                    f"the patch {self.name} does not apply to {edit.path}: {error}.",
                    "Restore patches/ from git, and check that these sources are that release's.",
                ) from error
            if content is not None:
                result[edit.path] = content
        return result


def _read_mail(path: Path) -> tuple[dict[str, list[str]], str, bytes]:
    """The headers by their lower-case names, the body, and the diff."""
    text = read_text(path).lstrip()
    text = text if text.endswith(b"\n") else text + b"\n"
    head, *diff = re.split(rb"(?m)^(?=diff --git )", text, maxsplit=1)
    mail = email.message_from_string(re.split(r"(?m)^--- *$", head.decode())[0])
    headers: dict[str, list[str]] = {}
    for key, value in mail.items():
        unfolded = re.sub(r"\n[ \t]", " ", value).strip()
        headers.setdefault(key.lower(), []).append(str(make_header(decode_header(unfolded))))
    return headers, str(mail.get_payload()).strip(), b"".join(diff)


def touched_paths(patches: Sequence[Patch]) -> list[str]:
    return sorted({path for patch in patches for path in patch.paths})


def apply_patches(patches: Sequence[Patch], files: Files, *, reverse: bool = False) -> Files:
    """Return `files` with every patch applied. Lines may have moved, but none may differ."""
    for patch in reversed(patches) if reverse else patches:
        files = patch.apply(files, reverse=reverse)
    return files
