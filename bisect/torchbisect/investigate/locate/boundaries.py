"""One search's answer as several, where a failure turned into another on the way."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations, pairwise

from torchbisect.failures.signatures import matches, same, same_subject, wordings
from torchbisect.investigate.locate.failure_search import FailureSearch, SearchResult
from torchbisect.investigate.table import Table
from torchbisect.investigate.targets import FailureTarget
from torchbisect.model.plans import Job
from torchbisect.model.records import Signature

STEADY_RUNS = 3  # in which a build names one thing, before that is taken for its own


def split(table: Table, result: SearchResult) -> list[SearchResult]:
    """Each boundary in the result's span. The last is that of the failure at the span's end."""
    # A project's commit that fails in another way is no evidence, as one of torch's is none.
    is_of_commits = table.window.level == "commit" and table.window.builds[-1].is_of_project
    parts = [result] if is_of_commits and not result.rival else _in_turn(table, result)
    return [*_on_other_ranks(table, parts[-1]), *parts]


def _on_other_ranks(table: Table, result: SearchResult) -> Iterator[SearchResult]:
    """Where a second failure comes or goes, while the first goes on in the same runs."""
    if not result.settled or result.bad is None or result.is_flaky:
        return
    job, span = result.job, _part(result.span, result.bad, result.span[-1])
    shown = {index: seen for index in span if (seen := table.failures(job, index))}
    for pair in pairwise(shown):
        ways = [pair, pair[::-1]] if table.options.find == "all" else [pair]
        for clear, has in ways:
            old = FailureTarget(tuple(shown[clear]))
            both = (outcome for outcome in table.outcomes(job, has) if old.find(outcome))
            added = [s for outcome in both for s in outcome.signatures if not old.covers(s)]
            for bug in wordings(s for s in added if not _is_known(job, s)):
                step = 1 if clear < has else -1
                between = range(clear, has + step, step)
                target = FailureTarget(bug)
                found = FailureSearch(table, job, target, between, rivals=shown[clear]).run()
                if found.located and not found.is_flaky:  # else the ranks only raced
                    yield _against_its_rank(table, found)


def _is_known(job: Job, signature: Signature) -> bool:
    """Whether the config expects it in this cell, on any build."""
    entries = (k for k in job.repro.known if k.match and not k.torch and k.covers(job.cell))
    return any(matches(entry.match or "", signature) for entry in entries)


def _against_its_rank(table: Table, found: SearchResult) -> SearchResult:
    """A change, if its rank had a failure of its own that it replaced. Else it is a new one."""
    assert found.good is not None and found.bad is not None
    old, new = (table.failures(found.job, index) for index in (found.good, found.bad))
    ranks = {rank for s in new if found.target.covers(s) for rank in s.ranks}
    replaced = (s for s in old if ranks & {*s.ranks} and not FailureTarget(tuple(new)).covers(s))
    earlier = next(replaced, None)
    return replace(found, rival=earlier) if earlier else replace(found, rival_is="beside")


def _in_turn(table: Table, result: SearchResult) -> list[SearchResult]:
    """Each boundary from the result's good side to the end of its span, in that order."""
    if not result.settled or result.bad is None:
        return [result]
    last = _after_another_failure(table, result) or _after_another_subject(table, result)
    if last is None:
        return [result]
    if not last.settled:  # a budget ran out, and the end's own failure must still be reported
        return [result, last]
    if last.rival is None or last.good is None:  # the other failure was chance
        return [last]
    span = _part(result.span, result.span[0] if result.good is None else result.good, last.good)
    earlier = FailureSearch(table, result.job, FailureTarget((last.rival,)), span).run()
    parts = [part for part in _in_turn(table, earlier) if part.located or not part.settled]
    is_forwards = last.span[0] < last.span[-1]
    return [*parts, replace(last, rival_is="hiding") if is_forwards else last]


def keeps_subject(table: Table, job: Job, target: FailureTarget, *indices: int) -> bool:
    """Whether the failure is about the same thing on these builds, as far as they show it."""
    shown = filter(None, (_subjects(table, job, target, index) for index in indices))
    return all(
        any(same_subject(a, b) or not same(a, b) for a in one for b in another)
        for one, another in combinations(shown, 2)
    )


def _after_another_failure(table: Table, result: SearchResult) -> SearchResult | None:
    """Where the target began, if the builds just before it fail in another way."""
    if result.good is None or result.bad is None:
        return None
    for index in reversed(_part(result.span, result.good, result.bad)[1:-1]):
        if shown := table.failures(result.job, index):
            return _from(table, result, index, result.target, shown)
    return None


def _after_another_subject(table: Table, result: SearchResult) -> SearchResult | None:
    """Where the end's own failure began, if the first bad build's names another thing."""
    job, target, first, end = result.job, result.target, result.bad, result.span[-1]
    if first is None or result.is_flaky or keeps_subject(table, job, target, first, end):
        return None
    table.repeat(job, STEADY_RUNS, first, end)
    if any(_wavers(table, job, target, index) for index in result.span):
        return None
    own = FailureTarget(tuple(_subjects(table, job, target, end)), one_subject=True)
    found = _from(table, result, first, own, _subjects(table, job, target, first))
    return found if found and not found.is_flaky and (found.rival or not found.settled) else None


def _from(
    table: Table,
    result: SearchResult,
    start: int,
    target: FailureTarget,
    rivals: Sequence[Signature],
) -> SearchResult | None:
    span = _part(result.span, start, result.span[-1])
    found = FailureSearch(table, result.job, target, span, rivals=rivals).run()
    return found if found.located or not found.settled else None


def _subjects(table: Table, job: Job, target: FailureTarget, index: int) -> list[Signature]:
    return list(filter(None, map(target.find, table.outcomes(job, index))))


def _wavers(table: Table, job: Job, target: FailureTarget, index: int) -> bool:
    shown = _subjects(table, job, target, index)
    return not all(same_subject(shown[0], signature) for signature in shown)


def _part(span: Sequence[int], first: int, last: int) -> Sequence[int]:
    return span[span.index(first) : span.index(last) + 1]
