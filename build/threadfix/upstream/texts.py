"""The stack's texts, under the headings of PyTorch's templates."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from threadfix.series.manifest import Manifest, Release, with_included
from threadfix.series.series import Series
from threadfix.upstream.plan import Issue, Plan, PullRequest

_FIRST_ISSUES = 3
_LABEL = (
    "> This text and the code with it are machine-written, by a language model. The person who\n"
    "> submits them has read them and answers for them."
)


def _document(*paragraphs: str) -> bytes:
    return ("\n\n".join(filter(None, paragraphs)) + "\n").encode()


def steps(name: str, **values: str) -> bytes:
    """One of the SUBMITTING files beside this module, with its blanks filled in."""
    return Path(__file__).with_name(name).read_text(encoding="utf-8").format(**values).encode()


def stack_steps(plan: Plan) -> bytes:
    first = [
        f"{number}. `issues/{issue.name}.md`: {issue.title}"
        for number, issue in enumerate(plan.issues[:_FIRST_ISSUES], start=1)
    ]
    return steps("SUBMITTING-STACK.md", first_issues="\n".join(first) or "There are none.")


def pull_request_text(request: PullRequest, release: Release) -> bytes:
    related = f" Related: {', '.join(request.reports)}." if request.reports else ""
    commands = "\n".join(f"python {path}" for path in request.tests)
    regressions = [f"`{test.rpartition('::')[2]}`" for test in request.fails_without]
    return _document(
        f"# {request.title}",
        _LABEL,
        "## Issue",
        f"Fixes #ISSUE.{related}",
        "## Summary",
        request.summary,
        f"It goes on top of {', '.join(request.depends)}." if request.depends else "",
        f"**Cost on {release.version}.** {request.cost}",
        "## Test plan",
        f"```\n{commands}\n```",
        f"Without the change, these fail: {', '.join(regressions)}." if regressions else "",
        "It has not been run on a GPU, or in a build from source.",
        "## Checklist",
        "- [ ] Passes lint (`spin fixlint`)\n- [x] Added/updated tests",
        "## BC-breaking?",
        request.behaviour,
    )


def issue_text(issue: Issue, release: Release) -> bytes:
    return _document(
        f"# {issue.title}",
        _LABEL,
        "### Describe the bug",
        issue.problem,
        f"This fails on {release.version}, and needs no GPU:",
        f"```python\n{issue.reproduction.decode().strip()}\n```",
        "### Proposed design",
        issue.design,
        "### Reports that this would close",
        ", ".join(issue.reports) or "None is known.",
        "### Versions",
        f"torch {release.version} from PyPI ({release.commit}), on Linux x86_64.",
    )


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(' '.join(cell.split()) for cell in row)} |" for row in lines)


def overview(plan: Plan, manifest: Manifest, series: Series, sizes: Sequence[int]) -> bytes:
    """Where each fix went."""
    version = series.release.version

    def names(fixes: Iterable[str]) -> str:
        return ", ".join(f"`{fix}`" for fix in with_included(manifest.fixes, fixes, version)) or "-"

    requests = [
        (
            request.folder,
            request.title,
            names(patch.fix for patch in series.patches if patch.subject in request.subjects),
            str(size),
            ", ".join(request.depends) or "-",
        )
        for request, size in zip(plan.pull_requests, sizes, strict=True)
    ]
    issues = [(f"issues/{issue.name}.md", issue.title, names(issue.fixes)) for issue in plan.issues]
    reasons = [(names([fix]), reason) for fix, reason in plan.left_out.items()]
    return _document(
        f"# Pull requests and issues for torch {version}",
        "The easiest to accept comes first. SUBMITTING.md has the steps.",
        _table(("folder", "title", "fixes", "changed lines", "needs"), requests),
        "## Issues",
        "These change public behaviour or belong in C++, so their design should be agreed first.\n"
        "Do not file them all at once: SUBMITTING.md says where to start.",
        _table(("text", "title", "fixes"), issues) if issues else "None.",
        "## Left out",
        _table(("fix", "why"), reasons) if reasons else "Nothing.",
    )
