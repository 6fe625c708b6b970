"""One failure's several findings: a commit, the package that it moves, and what else it takes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import permutations

from torchbisect.investigate import messages
from torchbisect.investigate.change import Found
from torchbisect.investigate.explain.case import Lead
from torchbisect.investigate.explain.packages import in_repro
from torchbisect.model.records import Finding, Related


def followed(
    bare: Found, own: Found, leads: Sequence[Lead], explain: Callable[[Found], list[Found]]
) -> list[Found]:
    """`own`, and the findings of its leads. `bare` is what was known before it was explained."""
    found = [(lead, explain(_of_lead(bare, lead))) for lead in leads]
    rest: list[Found] = []
    for lead, (first, *others) in found:
        rest += others
        if lead.how == "instead":
            own = _in_place_of(own, first)
    beside = [(lead.how, each[0]) for lead, each in found if lead.how != "instead"]
    for how, other in beside:
        if how == "moves":
            own = own.amended(cause=other.finding.cause, package=other.finding.package)
    return [*_related([("own", own), *beside]), *rest]


def _of_lead(bare: Found, lead: Lead) -> Found:
    """Only the finding that stands for the failure is diagnosed."""
    assert bare.change
    job, searched = lead.change.job, bare.change.job
    jobs = bare.jobs
    if job.repro is not searched.repro:
        jobs = tuple(job if each is searched else in_repro(each, job.repro) for each in jobs)
    failure = bare.failure if lead.how == "instead" else None
    return replace(bare, change=lead.change, jobs=jobs, failure=failure).amended(trail=(), notes=())


def _in_place_of(own: Found, other: Found) -> Found:
    ours, theirs = own.finding, other.finding
    mends = (*ours.diagnosis.workarounds, *theirs.diagnosis.workarounds)
    return other.amended(
        trail=(*ours.trail, *theirs.trail),
        notes=tuple(dict.fromkeys([*ours.notes, *theirs.notes])),
        diagnosis=replace(theirs.diagnosis, workarounds=mends),
    )


def _related(found: Sequence[tuple[str, Found]]) -> list[Found]:
    """Each names the others. A commit that only moves a package stands for that package."""
    links: list[list[Related]] = [list(each.finding.related) for _, each in found]
    for (at, (how, _)), (_, (other_how, other)) in permutations(enumerate(found), 2):
        name, place = _subject(other.finding)
        if (how, other_how) == ("own", "moves"):
            links[at].append(Related("moves", name, place))
        elif (how, other_how) == ("moves", "own"):
            links[at].append(Related("moved_by", name, place))
        elif "also" in (how, other_how):
            links[at].append(Related("also", name, place))
        elif other_how != "own" or all(each != "moves" for each, _ in found):
            links[at].append(Related("together", name, place))
    return [each.amended(related=tuple(own)) for (_, each), own in zip(found, links, strict=True)]


def _subject(finding: Finding) -> tuple[str | None, str | None]:
    if finding.evidence == "revision":
        return None, finding.culprit.commit if finding.culprit else None
    return finding.package or "torch", finding.after


def without_made_commits(finding: Finding, uncommitted: set[str]) -> Finding:
    """A commit that stands for the working tree is in no repository of the user's."""

    def named(sha: str) -> str:
        return messages.WORKING_TREE if sha in uncommitted else sha

    if (culprit := finding.culprit) and culprit.commit in uncommitted:
        finding = replace(finding, culprit=replace(culprit, commit=None, url=None))
    if (ends := finding.commit_range) and uncommitted.intersection(ends):
        finding = replace(finding, commit_range=(named(ends[0]), named(ends[1])), compare_url=None)
    return replace(
        finding,
        candidates=tuple(map(named, finding.candidates)),
        commits=tuple(each for each in finding.commits if each.commit not in uncommitted),
        related=tuple(replace(each, at=each.at and named(each.at)) for each in finding.related),
    )
