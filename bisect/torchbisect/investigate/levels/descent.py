"""The way down from a located pair, as a list of steps. Each gives its reason for stopping."""

from dataclasses import replace

from torchbisect.builds import published
from torchbisect.git.commits import PYTORCH, Route, compare_url
from torchbisect.git.open_repository import torch_repository
from torchbisect.git.repository import Repository
from torchbisect.investigate.levels import blame, nightly
from torchbisect.investigate.levels.cause import find_cause
from torchbisect.investigate.levels.commit import find_commit
from torchbisect.investigate.levels.file import between_wheels
from torchbisect.investigate.levels.narrowing import Narrowing
from torchbisect.investigate.levels.package import deepen_package
from torchbisect.model.errors import InfraError, OutOfBudgetError
from torchbisect.model.protocols import Boundary, Context
from torchbisect.model.records import Finding


def deepen(context: Context, boundary: Boundary, finding: Finding) -> Finding:
    before, after = finding.before_build, finding.after_build
    if finding.kind not in ("regression", "fix", "changed") or not before or not after:
        return finding
    inquiry = Narrowing(context, boundary, finding, {"before": before, "after": after})
    try:
        reason = deepen_package(inquiry) if context.options.package else _deepen_torch(inquiry)
    except OutOfBudgetError:
        reason = "the time budget ran out; `bisect resume` goes on from here"
    except InfraError as error:
        reason = str(error)
    if finding.stopped_because and inquiry.finding.level == finding.level:
        inquiry.note(finding.stopped_because)  # what the search said of its pair still holds
    return replace(inquiry.finding, stopped_because=reason)


def _deepen_torch(inquiry: Narrowing) -> str:
    _compare_wheels(inquiry)
    no_nightly = _to_nightlies(inquiry) if inquiry.allows("nightly") else None
    if no_nightly:
        inquiry.note(no_nightly)
    reason = _below_nightlies(inquiry)
    if no_nightly and inquiry.finding.level == "release":
        inquiry.update(notes=tuple(note for note in inquiry.finding.notes if note != no_nightly))
        return f"{no_nightly}; {reason}"
    return reason


def _to_nightlies(inquiry: Narrowing) -> str | None:
    """Returns why there is no answer in nightlies, when one could have been hoped for."""
    before, after = inquiry.ends.values()
    kinds = {before.kind, after.kind}
    if kinds == {"nightly"}:
        inquiry.update(level="nightly")
    if kinds == {"nightly"} or kinds & {"wheel", "interpreter"}:
        return None
    if nightly.same_series(before, after) or inquiry.finding.level == "commit":
        return None
    try:
        if "commit" in kinds:
            builds = published.nightlies_on(inquiry.context.catalog, *_route(inquiry))
        else:
            builds = inquiry.context.catalog.nightlies_between(before, after)
        reason = nightly.narrow_to_nightlies(inquiry, builds)
    except InfraError as error:
        return f"nightlies were not searched: {_clause(error)}"
    _compare_wheels(inquiry)
    return reason


def _clause(error: InfraError) -> str:
    text = str(error).rstrip(".")
    return f"t{text[1:]}" if text.startswith("The") else text


def _below_nightlies(inquiry: Narrowing) -> str:
    context = inquiry.context
    found, no_commits = None, ""
    # A first clone takes minutes, which a search that ends above commits need not spend.
    if inquiry.allows("commit") or context.settings.torch_repo != "auto":
        try:
            found = _route(inquiry)
            blame.set_range_on_main(inquiry, *found)
        except InfraError as error:
            found, no_commits = None, f"commits were not searched: {error}"
    if reason := find_cause(inquiry):
        return reason
    if not inquiry.allows("commit"):
        return f"--depth is {context.options.depth}"
    if found:
        return find_commit(inquiry, *found)
    if not inquiry.allows("file"):
        return no_commits
    return f"{no_commits}; {between_wheels(inquiry)}"


def _route(inquiry: Narrowing) -> tuple[Repository, Route]:
    repository = torch_repository(inquiry.context)
    catalog = inquiry.context.catalog
    start, end = (published.sources(catalog, repository, end) for end in inquiry.ends.values())
    return repository, repository.route(start, end)


def _compare_wheels(inquiry: Narrowing) -> None:
    """What the two wheels say by themselves, with no repository."""
    old, new = (published.git_version(inquiry.context.catalog, e) for e in inquiry.ends.values())
    if old and new:
        inquiry.update(commit_range=(old, new), compare_url=compare_url(PYTORCH, old, new))
