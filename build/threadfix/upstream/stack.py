"""Turn a plan into small pull requests, each on top of only those that it needs."""

from collections.abc import Sequence
from dataclasses import replace

from threadfix.fork.checkout import verified_commits
from threadfix.fork.commit import Commit, changed, overall
from threadfix.fork.transplant import ConflictError, transplant
from threadfix.series.manifest import Manifest
from threadfix.series.series import Change, Series
from threadfix.system.errors import ThreadfixError
from threadfix.system.files import Files
from threadfix.upstream.commits import as_patches, public_message, refuse_project_name
from threadfix.upstream.plan import Plan, PullRequest
from threadfix.upstream.texts import issue_text, overview, pull_request_text, stack_steps
from threadfix.wheels.wheel import TorchWheel

MAX_LINES = 400


def make_stack(
    manifest: Manifest, series: Series, plan: Plan, wheel: TorchWheel, author: str | None
) -> Files:
    """Every file of the output, by its path."""
    commits = verified_commits(series, wheel)
    stock = overall(commits).before
    by_folder = {request.folder: request for request in plan.pull_requests}
    output: dict[str, bytes] = {}
    sizes = []
    for request in plan.pull_requests:
        files = stock
        for folder in request.depends:
            files, _ = _rebased(by_folder[folder], commits, files)
        _, own = _rebased(request, commits, files)
        patches, size = as_patches(own, series.release.version, author)
        contents = dict(patches)
        sizes.append(size)
        if size > MAX_LINES:
            raise ThreadfixError(
                f"{request.folder} changes {size} lines, and {MAX_LINES} is the most.",
                "Split it with `commits` in stack.toml, or shorten its tests.",
            )
        contents["pull-request.md"] = pull_request_text(request, series.release)
        contents["depends"] = "".join(f"{folder}\n" for folder in request.depends).encode()
        output |= {f"{request.folder}/{name}": content for name, content in contents.items()}
    for issue in plan.issues:
        output[f"issues/{issue.name}.md"] = issue_text(issue, series.release)
        output[f"issues/{issue.name}.py"] = issue.reproduction
    for name, content in output.items():
        refuse_project_name(name, content)
    output["README.md"] = overview(plan, manifest, series, sizes)
    return {**output, "SUBMITTING.md": stack_steps(plan)}


def _rebased(
    request: PullRequest, commits: Sequence[Commit], files: Files
) -> tuple[Files, list[Commit]]:
    """The files after a pull request, and its commits. The last of them has the tests."""
    own = [commit for commit in commits if commit.subject in request.subjects]
    own = own or [Commit("", "", f"{request.title}\n\n{request.summary}\n", Change({}, {}))]
    result = []
    for commit in own:
        try:
            after = transplant(commit.change, files)
        except ConflictError as error:
            raise ThreadfixError(
                f"{request.folder} does not apply on what it depends on: {error}.",
                "Add the pull request that it needs to its `depends` in stack.toml.",
            ) from error
        after = {**after, **request.tests} if commit is own[-1] else after
        message = public_message(commit.message)
        result.append(replace(commit, message=message, change=changed(files, after)))
        files = after
    return files, result
