"""From what a search saw in the table to a finding, and to the change that can be explained."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from torchbisect.investigate import messages
from torchbisect.investigate.change import Change, Found, Side, Symptom
from torchbisect.investigate.locate.failure_search import FailureSymptom, SearchResult
from torchbisect.investigate.table import Table, mark
from torchbisect.investigate.targets import FailureTarget
from torchbisect.model.builds import Build
from torchbisect.model.plans import Job
from torchbisect.model.records import Finding, Outcome, Signature, Stop
from torchbisect.plumbing.grouping import grouped
from torchbisect.search.posterior import NOTHING_KNOWN


def change_of(
    table: Table, symptom: Symptom, pair: tuple[int, int], shown: tuple[Outcome, Outcome]
) -> Change:
    """The change between two of the window's builds, oldest first, with an outcome of each."""
    old, new = pair
    before, after = (
        Side(table.labels[i], o.build, o.build) for i, o in zip(pair, shown, strict=True)
    )
    change = Change(symptom, before, after, table.window.level, table.lab.package_changes(*shown))
    if not (between := range(old + 1, new)):
        return change
    statuses = {o.status for index in between for o in table.outcomes(symptom.job, index)}
    erred = "error" in statuses or any(map(table.is_unreachable, between))
    gap = messages.gap(before.label, after.label, len(between), erred=erred, ran=bool(statuses))
    return replace(change, untested=tuple(table.labels[old + 1 : new]), gap=gap)


def inconclusive(table: Table, job: Job) -> Finding:
    return Finding(job.repro.name, job.cell, "inconclusive", level=table.window.level)


def from_first_to_last(table: Table, job: Job, seen: Sequence[int], finding: Finding) -> Finding:
    """A finding in which nothing changed, between the first and the last build with evidence."""
    return replace(
        finding,
        before=table.labels[seen[0]],
        after=table.labels[seen[-1]],
        before_build=_verdict(table, job, seen[0]).build,
        after_build=_verdict(table, job, seen[-1]).build,
    )


def always_failing(table: Table, job: Job, seen: Sequence[int], finding: Finding) -> Finding:
    stop = messages.fails_everywhere(len(seen), len(finding.untested))
    return from_first_to_last(table, job, seen, replace(finding, kind="always_failing", stop=stop))


def blocked(table: Table, jobs: Sequence[Job], indices: Iterable[int]) -> Stop:
    """Why these builds gave no evidence: the first error, or else the first other reason."""
    if table.out_of_time:
        return messages.OUT_OF_TIME
    stops = []
    for index in indices:
        label = table.labels[index]
        for outcome in (o for job in jobs for o in table.outcomes(job, index)):
            if outcome.status == "error":
                return messages.errors(label, outcome.reason)
            if outcome.status == "skip":
                stops.append(messages.skipped(label, outcome.reason))
        if why := table.unavailable(index):
            if table.is_unreachable(index):
                return messages.errors(label, why)
            stops.append(messages.skipped(label, why))
    return stops[0] if stops else messages.NO_OTHER_EVIDENCE


def with_beyond(finding: Finding, beyond: Sequence[Build]) -> Finding:
    """The finding, saying which later releases it does not speak for, and why."""
    notes = map(messages.beyond, grouped(beyond, lambda build: build.unavailable).values())
    untested = tuple(dict.fromkeys([*finding.untested, *(build.label for build in beyond)]))
    return replace(finding, untested=untested, notes=(*finding.notes, *notes))


# Of failures


def of_search(table: Table, result: SearchResult) -> Found:
    found = _located(table, result) if result.located else Found(_unlocated(table, result))
    runs = result.runs.bad
    if found.finding.kind != "inconclusive":
        found = replace(found, failure=_failure(table, result))
    return found.amended(
        trail=table.trail(result.job, result.target),
        confidence=result.confidence if found.finding.kind != "inconclusive" else None,
        failure_rate=runs.fails / sum(runs) if result.is_flaky else None,
        notes=(*_doubts(table, [result.job]), *_caveats(result)),
    )


def no_failure(
    table: Table, jobs: Sequence[Job], named: FailureTarget | None, bad_end: int | None = None
) -> Found:
    """The finding when no subject shows a failure. `bad_end` is where one was said to be."""
    target, every = named or FailureTarget(), range(table.size)
    passes = {
        job: [i for i in every if any(map(target.passed, table.outcomes(job, i)))] for job in jobs
    }
    job = max(jobs, key=lambda job: len(passes[job]))
    found = Found(inconclusive(table, job)).amended(
        untested=tuple(table.labels[i] for i in table.extent(job) if i not in passes[job]),
        cells=tuple(job.cell for job in jobs),
        trail=table.trail(job, named),
        notes=_doubts(table, jobs),
    )
    verdicts = [i for i in every if table.has_verdict(job, i)]
    if table.out_of_time or not verdicts:
        return found.amended(stop=blocked(table, jobs, reversed(every)))
    if any(table.lab.probes_left(each) <= 0 for each in jobs):
        return found.amended(stop=table.lab.spent())
    if bad_end is not None and bad_end not in verdicts:
        return found.amended(stop=blocked(table, jobs, [bad_end]))
    seen = passes[job] or verdicts
    stop = messages.never_fails(len(seen), len(found.finding.untested), passes=bool(passes[job]))
    finding = replace(found.finding, kind="no_failure", stop=stop)
    return Found(from_first_to_last(table, job, seen, finding))


def unrun(table: Table, jobs: Sequence[Job], end: int | None) -> list[Found]:
    """The finding for the cells that errors kept from running on the end, if there are any."""
    if end is None:
        return []
    erred = [job for job in jobs if {o.status for o in table.outcomes(job, end)} == {"error"}]
    if not erred:
        return []
    stop, cells = blocked(table, erred, [end]), tuple(job.cell for job in erred)
    found = Found(inconclusive(table, erred[0]))
    return [found.amended(stop=stop, cells=cells, trail=table.trail(erred[0], None))]


def _caveats(result: SearchResult) -> Iterator[str]:
    good = result.runs.good
    if result.located and good.fails:
        yield messages.good_builds_fail(good.fails, sum(good))
    if result.beside and result.rival:
        yield messages.other_rank_fails(result.rival)
    if result.rival_is == "hiding":
        yield messages.MAY_BE_HIDDEN


def _doubts(table: Table, jobs: Sequence[Job]) -> tuple[str, ...]:
    """A note for each kind of run that was not trusted for these jobs."""
    notes = ((messages.COLD_ONLY, table.log.cold_only), (messages.ALONE_ONLY, table.log.crowded))
    return tuple(note for note, doubted in notes if doubted.intersection(jobs))


def _signature(table: Table, result: SearchResult, indices: Iterable[int]) -> Signature | None:
    """The failure as it is worded on the first of these builds, with the id of all its wordings."""
    found = (result.target.find(o) for i in indices for o in table.outcomes(result.job, i))
    signature = next(filter(None, found), None)
    if signature and result.target.signatures:
        wordings = filter(FailureTarget((signature,)).covers, result.target.signatures)
        return replace(signature, id=next(wordings, signature).id)
    return signature


def _verdict(table: Table, job: Job, index: int) -> Outcome:
    outcomes = table.outcomes(job, index)
    return next((o for o in outcomes if o.status in ("pass", "fail")), outcomes[0])


def _located(table: Table, result: SearchResult) -> Found:
    assert result.good is not None and result.bad is not None
    job, (old, new) = result.job, sorted((result.good, result.bad))
    signature, earlier = _signature(table, result, [result.bad]), result.rival
    if result.rival and result.bad == old and not result.beside:
        signature, earlier = earlier, signature
    symptom = FailureSymptom(result, tuple(filter(None, (signature, earlier))))
    shown = _verdict(table, job, old), _verdict(table, job, new)
    change = change_of(table, symptom, (old, new), shown)
    return Found(
        Finding(
            job.repro.name, job.cell, result.kind, signature, None if result.beside else earlier
        ),
        replace(change, later=_later(table, result), confidence=result.confidence),
    )


def _failure(table: Table, result: SearchResult) -> Change | None:
    """From the build that passes, or else from the bad one itself, to the bad one."""
    job, good, bad = result.job, result.good, result.bad
    if good is None:
        shown = (index for index in result.span if table.shows(job, index, result.target))
        bad = max(shown, default=None)
    if bad is None or (result.rival and good is not None and bad < good):  # it turned into another
        return None
    to_a_pass = replace(result, span=sorted(result.span), good=None, rival=None)
    symptom = FailureSymptom(to_a_pass, tuple(filter(None, [_signature(table, result, [bad])])))
    good = bad if good is None or result.rival else good
    before, after = (
        Side(table.labels[i], table.build(i), _verdict(table, job, i).build) for i in (good, bad)
    )
    later = _later(table, result) if result.good is not None and result.good < bad else ()
    return Change(symptom, before, after, table.window.level, {}, later=later)


def steady_failure(table: Table, job: Job, signature: Signature, at: int, build: Build) -> Change:
    """The same for a failure that every build has shown, and that no search has followed."""
    target = FailureTarget((signature,))
    result = SearchResult(job, target, [at], None, at, 1.0, True, NOTHING_KNOWN, None)
    side = Side(table.labels[at], table.build(at), build)
    return Change(FailureSymptom(result, (signature,)), side, side, table.window.level, {})


def _later(table: Table, result: SearchResult) -> tuple[Build, ...]:
    """The builds after the pair, up to the last that was seen to behave like the newer of it."""
    assert result.good is not None and result.bad is not None
    shows: Callable[[Outcome], object] = result.target.find
    if result.bad < result.good:
        shows = FailureTarget((result.rival,)).find if result.rival else result.target.passed
    new = max(result.good, result.bad)
    alike = (i for i in result.span if any(map(shows, table.outcomes(result.job, i))))
    return table.after(new, max(alike, default=new))


def _unlocated(table: Table, result: SearchResult) -> Finding:
    job, target = result.job, result.target
    marks = {i: {mark(target, o) for o in table.outcomes(job, i)} for i in table.extent(job)}
    shown = [index for index, seen in marks.items() if "target" in seen]
    untested = (table.labels[i] for i, seen in marks.items() if not seen & {"pass", "target"})
    signature = _signature(table, result, reversed(shown))
    finding = replace(inconclusive(table, job), signature=signature, untested=tuple(untested))
    if not result.settled:
        return _cut_short(table, result, finding)
    far = result.span[0]
    erred = "error" in marks.get(far, ()) or table.is_unreachable(far)
    if erred and far not in shown and table.window.old_end_given:
        return replace(finding, stop=blocked(table, [job], [far]))
    if len(shown) < min(2, len(result.span)) or not shown:
        return replace(finding, stop=blocked(table, [job], result.span))
    return always_failing(table, job, shown, finding)


def _cut_short(table: Table, result: SearchResult, finding: Finding) -> Finding:
    stop = table.lab.spent()
    if result.good is None or result.bad is None:
        return replace(finding, stop=stop)
    old, new = sorted((result.good, result.bad))
    before, after = table.labels[old], table.labels[new]
    return replace(
        finding,
        before=before,
        after=after,
        untested=tuple(table.labels[old + 1 : new]),
        stop=messages.so_far_between(stop, before, after),
    )
