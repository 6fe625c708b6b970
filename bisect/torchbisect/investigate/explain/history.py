"""Which commits lie between the two sides. Nothing is run."""

from collections.abc import Iterator
from dataclasses import replace

from packaging.utils import canonicalize_name

from torchbisect.builds.revisions import git_version, source_commit, tagged
from torchbisect.git.commits import PYTORCH, compare_url
from torchbisect.git.repository import Repository
from torchbisect.investigate import messages
from torchbisect.investigate.change import Change
from torchbisect.investigate.explain.case import Case, CommitRange, History, Suspects
from torchbisect.investigate.explain.case_lab import CaseLab
from torchbisect.investigate.explain.results import (
    Follows,
    InRange,
    NoAnswer,
    Note,
    Result,
    Suspected,
)
from torchbisect.model.builds import Build
from torchbisect.model.errors import InfraError


def compare_wheels(case: Case, lab: CaseLab) -> Iterator[Result]:
    """The range that the two wheels name by themselves, with no repository."""
    old, new = (git_version(lab.catalog, end) for end in case.change.ends.values())
    if old and new:
        yield InRange(CommitRange((old, new), compare_url(PYTORCH, old, new)))


def list_commits(case: Case, lab: CaseLab) -> Iterator[Result]:
    """The history in PyTorch's repository, or why that cannot be had."""
    # A first clone takes minutes, which a search that ends above commits need not spend.
    if not lab.is_asked and lab.settings.torch_repo == "auto":
        return
    try:
        yield from _listed(case.change, torch_history(case.change, lab))
    except InfraError as error:
        if lab.is_asked:
            yield NoAnswer(stop=messages.commits_unavailable(error))


def torch_history(change: Change, lab: CaseLab) -> History:
    """The route between the sides' sources. Raises InfraError if either cannot be placed."""
    repository = lab.repositories.torch()
    start, end = (source_commit(lab.catalog, repository, e) for e in change.ends.values())
    return History(repository, repository.route(start, end))


def list_package_commits(case: Case, lab: CaseLab) -> Iterator[Result]:
    """The same under `--package`. No overlay can rule one of these out, so all are suspects."""
    package = searched_package(lab)
    yield Follows("package", package)  # since nothing else was moved
    if not lab.options.package_repo:
        yield NoAnswer(stop=messages.no_package_repo(package))
        return
    repository, (before, after) = lab.repositories.package(), case.change.ends.values()
    start, end = package_commit(lab, before), package_commit(lab, after)
    if not start or not end:
        yield NoAnswer(stop=messages.no_tag(repository.name, package, after if start else before))
        return
    yield from every_commit(case.change, repository, start, end)


def every_commit(change: Change, repository: Repository, start: str, end: str) -> Iterator[Result]:
    route = replace(repository.route(start, end), of_torch=False)
    yield from _listed(change, History(repository, route))
    if route.steps:
        yield Suspected(Suspects(tuple(route.between(0, len(route.steps))), is_evidence=False))
    else:
        yield NoAnswer(stop=messages.SAME_COMMIT)


def searched_package(lab: CaseLab) -> str:
    return canonicalize_name(lab.options.package or "")


def package_commit(lab: CaseLab, build: Build) -> str | None:
    """The commit that the build has of the searched package: its own, or its release's tag."""
    package = searched_package(lab)
    pinned = dict(pin.partition("==")[::2] for pin in build.pins)
    if build.package_commit or package not in pinned:
        return build.package_commit
    return tagged(lab.repositories.package(), package, pinned[package])


def _listed(change: Change, history: History) -> Iterator[Result]:
    """The history and its range. Between branches, that is from where each left main."""
    repository, route = history
    old, new = repository.place(route.start), repository.place(route.end)
    if (
        change.is_of_project
        or not old
        or not new
        or old == new
        or not repository.descends(new, old)
    ):
        dropped = [commit for commit in route.commits if commit.dropped]
        start = dropped[-1].parent if dropped else route.start
        yield InRange(commit_range(repository, start, route.end), history)
        return
    yield InRange(commit_range(repository, old, new), history)
    ends = zip(change.ends.values(), (route.start, route.end), (old, new), strict=True)
    for end, sha, place in ends:
        if own := len(repository.route(place, sha).commits):
            yield Note(messages.has_own_commits(end, own, place))


def commit_range(repository: Repository, old: str, new: str) -> CommitRange:
    commits = (commit for commit in repository.route(old, new).commits if not commit.dropped)
    records = tuple(commit.record(repository.web) for commit in commits)
    return CommitRange((old, new), compare_url(repository.web, old, new), records)
