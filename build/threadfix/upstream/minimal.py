"""The tier `minimal` as one commit with its test: a pull request, and a patch kept in patches/."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.specifiers import SpecifierSet

from threadfix.fork.checkout import start_repository
from threadfix.fork.commit import Commit, changed, overall
from threadfix.series.edit import Edit
from threadfix.series.manifest import Manifest
from threadfix.series.patch import Patch, read_text
from threadfix.series.tables import Table
from threadfix.series.tier import MINIMAL
from threadfix.system.errors import ThreadfixError
from threadfix.system.files import Files, read_files, write_file
from threadfix.upstream.commits import public_message
from threadfix.upstream.plan import FOLDER, PullRequest, cause_in, file_in, prose

PLAN_FILE = f"{FOLDER}/minimal.toml"
STORED_FILE, STORED_RELEASE = "minimal-2.11.patch", "2.11.0"


@dataclass(frozen=True)
class Failure:
    """How a test fails without the patch."""

    cause: str
    releases: SpecifierSet


@dataclass(frozen=True)
class MinimalPlan:
    """patches/upstream/minimal.toml, which adds a title and a test to the tier's commits."""

    manifest: Manifest
    title: str
    tests: Files
    fails_without: Mapping[str, Failure]  # By pytest's node id.
    behaviour: str
    cost: str

    @classmethod
    def load(cls, manifest: Manifest) -> "MinimalPlan":
        top = Table.load(manifest.folder / PLAN_FILE)
        top.allow(("title", "tests", "behaviour", "cost", "fails_without"))
        path, failures = top.get("tests", str), {}
        for test, row in top.table("fails_without").tables().items():
            row.allow(("cause", "releases"))
            releases = SpecifierSet(row.parsed("releases", SpecifierSet, ">=2.8,<2.14"))
            failures[f"{path}::{test}"] = Failure(cause_in(row, "cause"), releases)
        tests = {path: file_in(top, manifest.folder / FOLDER, path)}
        title, behaviour, cost = (prose(top, key) for key in ("title", "behaviour", "cost"))
        return cls(manifest, title, tests, failures, behaviour, cost)

    @classmethod
    def load_if_present(cls, manifest: Manifest) -> "MinimalPlan | None":
        """A folder that has neither the plan nor the patch needs no patch kept for it."""
        if any((manifest.folder / name).exists() for name in (PLAN_FILE, STORED_FILE)):
            return cls.load(manifest)
        return None

    def commit(self, series: Sequence[Commit]) -> Commit | None:
        """The tier's part of a release's `series` as one commit. None if the release needs none."""
        own = [commit for commit in series if self.manifest.tier_of(commit.fix) == MINIMAL]
        if not own:
            return None
        # A fix's first commit says what breaks and why.
        firsts = {commit.fix: commit for commit in reversed(own)}
        reasons = [public_message(c.message).strip() for c in own if c is firsts[c.fix]]
        message = "\n\n".join([self.title, *reasons]) + "\n"
        change = overall(own)
        with_tests = changed(change.before, {**change.after, **self.tests})
        return Commit("", own[0].author, message, with_tests)

    def pull_request(self, commit: Commit, version: str) -> PullRequest:
        failures = self.fails_without.items()
        return PullRequest(
            folder=MINIMAL,
            title=self.title,
            subjects=(commit.subject,),
            depends=(),
            tests=self.tests,
            fails_without={test: how.cause for test, how in failures if version in how.releases},
            cuda_tests=(),
            summary=commit.message.removeprefix(commit.subject).strip(),
            behaviour=self.behaviour,
            cost=self.cost,
            reports=(),
        )

    def store(self, fresh: Mapping[str, Sequence[Commit]]) -> None:
        """Rewrite the stored patch, if its release is among those whose series are `fresh`."""
        if STORED_RELEASE not in fresh:
            return
        path = self.manifest.folder / STORED_FILE
        if commit := self.commit(fresh[STORED_RELEASE]):
            write_file(path, _stable_patch(commit))
        else:
            path.unlink(missing_ok=True)

    def check_stored(self, series: Sequence[Commit]) -> None:
        """The stored patch must be that of `series`, and git must read it as the tool means it."""
        path, commit = self.manifest.folder / STORED_FILE, self.commit(series)
        stored = read_text(path) if path.exists() else b""
        if stored != (_stable_patch(commit) if commit else b""):
            problem = "out of date" if path.exists() else "missing"
            hint = f"Run `check --update --torch {STORED_RELEASE}`, which writes it."
            raise ThreadfixError(f"{path} is {problem}.", hint)
        if commit is None:
            return
        hint = f"{path} is no patch for git am. Simplify the commits of the tier {MINIMAL}."
        with tempfile.TemporaryDirectory(prefix="threadfix-") as scratch:
            git = start_repository(Path(scratch), STORED_RELEASE, commit.change.before)
            git.run("am", stdin=stored, hint=hint)
            if read_files(git.folder, commit.change.paths) != commit.change.after:
                raise ThreadfixError("git am gives other files than the series does.", hint)


def _stable_patch(commit: Commit) -> bytes:
    """Not from `git format-patch`, whose bytes depend on the date and on git's version."""
    before, after = commit.change.before, commit.change.after
    edits = [Edit.between(path, before.get(path), after.get(path)) for path in commit.change.paths]
    head = Patch("", commit.fix, commit.author, commit.message, ()).mail()
    return head + b"".join(edit.text for edit in edits)
