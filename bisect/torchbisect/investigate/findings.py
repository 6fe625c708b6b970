"""From what a search saw to the finding that is stored and reported."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Literal

from torchbisect.investigate.failure_search import SearchResult
from torchbisect.investigate.failure_survey import Searched
from torchbisect.investigate.line import Line
from torchbisect.investigate.targets import FailureTarget, headline
from torchbisect.model.plans import Job
from torchbisect.model.records import LOCATED, Finding, Outcome, Signature, Step, package_changes
from torchbisect.search import rules

# Each begins a `stopped_because` or a note, which is how a stored finding is recognised.
OUT_OF_TIME = "the time budget ran out"
INFRASTRUCTURE = "errors prevented an answer"

COLD_NOTE = "Warm and cold launches disagreed, so the search was run again with cold ones only."
CROWDED_NOTE = "A timeout went away when the probe ran alone, so only probes run alone counted."

Mark = Literal["pass", "target", "other", "skip", "error"]


def exit_code(findings: Sequence[Finding]) -> int:
    if any(finding.kind in LOCATED for finding in findings):
        return 0
    return 3 if any(f.stopped_because.startswith(INFRASTRUCTURE) for f in findings) else 1


def ran_out(findings: Sequence[Finding]) -> bool:
    """Whether `--budget` cut any of them short, so that resuming would add to it."""
    texts = (text for finding in findings for text in (finding.stopped_because, *finding.notes))
    return any(text.lower().startswith(OUT_OF_TIME) for text in texts)


def mark(target: FailureTarget | None, outcome: Outcome) -> Mark:
    if target and target.find(outcome):
        return "target"
    if target and target.passed(outcome):
        return "pass"
    return "other" if outcome.status == "fail" else outcome.status


def aside(outcome: Outcome) -> str:
    return headline(outcome.signatures[0]) if outcome.signatures else outcome.reason


def extent(line: Line, job: Job) -> range:
    """The builds that a search is about: an open window begins at the oldest one tried."""
    tried = (index for index in range(line.size) if line.trials(job, index))
    return range(0 if line.window.old_end_given else next(tried, line.size - 1), line.size)


def trail(line: Line, job: Job, target: FailureTarget | None) -> tuple[Step, ...]:
    steps = []
    for index in extent(line, job):
        marks = [(mark(target, outcome), outcome) for outcome in line.outcomes(job, index)]
        notes = (aside(outcome) for seen, outcome in marks if seen not in ("pass", "target"))
        note = next(notes, line.unavailable(index) or "")
        probes = tuple(seen for seen, _ in marks)
        steps.append(Step(line.labels[index], line.window.level, probes, note=note))
    return tuple(steps)


def between(line: Line, job: Job, old: int, new: int, shown: tuple[Outcome, Outcome]) -> Finding:
    """What every located change says about its two builds."""
    before, after = (line.context.prober.packages(outcome) for outcome in shown)
    moved = package_changes(before, after)
    return Finding(
        job.repro.name,
        job.cell,
        "changed",
        cause="torch",
        level=line.window.level,
        before=line.labels[old],
        after=line.labels[new],
        before_build=shown[0].build,
        after_build=shown[1].build,
        package_changes={name: change for name, change in moved.items() if name != "torch"},
        untested=tuple(line.labels[old + 1 : new]),
        stopped_because=_gap(line, job, old, new),
    )


def _gap(line: Line, job: Job, old: int, new: int) -> str:
    if new - old == 1:
        return ""
    statuses = {o.status for index in range(old + 1, new) for o in line.outcomes(job, index)}
    remedy = "a repro that runs there would settle it"
    if "error" in statuses:
        remedy = "mend the error there and run this again"
    elif not statuses:
        remedy = "a build of it that runs on this machine would settle it"
    return (
        f"the {_builds(new - old - 1)} between {line.labels[old]} and {line.labels[new]} gave no "
        f"evidence; {remedy}"
    )


def _builds(count: int) -> str:
    return "build" if count == 1 else f"{count} builds"


def with_cells(finding: Finding, jobs: Iterable[Job], others: dict[Job, Mark]) -> Finding:
    """`others` holds what the remaining cells did on a broken build."""
    cells = tuple(job.cell for job in jobs)
    # Cells that fail in another way are outside the rule too, or two findings would share one.
    outside = [job.cell for job, seen in others.items() if seen in ("pass", "other", "target")]
    passing = [job.cell for job, seen in others.items() if seen == "pass"]
    return replace(
        finding,
        cells=cells,
        fails_when=rules.fails_when(cells, outside),
        workaround=rules.workaround(finding.cell, passing),
        layer=rules.layer(cells),
    )


def of_search(line: Line, jobs: Sequence[Job], searched: Searched) -> Finding:
    group, caught = searched
    finding = _located(line, caught) if caught.located else _unlocated(line, caught)
    runs = caught.runs
    finding = replace(
        finding,
        trail=trail(line, caught.job, caught.target),
        confidence=caught.confidence if finding.kind != "inconclusive" else None,
        failure_rate=runs.fails / sum(runs) if runs.fails and runs.passes else None,
        notes=(*finding.notes, *doubts(line, [caught.job])),
    )
    members = set(group.jobs)
    others = {
        job: max(marks, key=("error", "skip", "pass", "other", "target").index)
        for job in jobs
        if job not in members
        and (marks := [mark(caught.target, o) for o in line.outcomes(job, group.at)])
    }
    return with_cells(finding, (job for job in jobs if job in members), others)


def doubts(line: Line, jobs: Sequence[Job]) -> tuple[str, ...]:
    ledger = line.ledger
    notes = ((COLD_NOTE, ledger.cold_only), (CROWDED_NOTE, ledger.crowded))
    return tuple(note for note, doubted in notes if doubted.intersection(jobs))


def _signature(line: Line, caught: SearchResult, indices: Iterable[int]) -> Signature | None:
    """As it is worded nearest the change, under the id that all its wordings share."""
    found = (caught.target.find(o) for i in indices for o in line.outcomes(caught.job, i))
    signature = next(filter(None, found), None)
    if signature and caught.target.signatures:
        same = FailureTarget((signature,))
        wordings = (s for s in caught.target.signatures if same.covers(s))
        return replace(signature, id=next(wordings, signature).id)
    return signature


def _verdict(line: Line, job: Job, index: int) -> Outcome:
    outcomes = line.outcomes(job, index)
    return next((o for o in outcomes if o.status in ("pass", "fail")), outcomes[0])


def _located(line: Line, caught: SearchResult) -> Finding:
    assert caught.good is not None and caught.bad is not None
    job, (old, new) = caught.job, sorted((caught.good, caught.bad))
    finding = between(line, job, old, new, (_verdict(line, job, old), _verdict(line, job, new)))
    signature, earlier = _signature(line, caught, [caught.bad]), caught.rival
    if caught.rival and caught.bad == old:
        signature, earlier = earlier, signature
    return replace(finding, kind=caught.kind, signature=signature, signature_before=earlier)


def _unlocated(line: Line, caught: SearchResult) -> Finding:
    job, target = caught.job, caught.target
    marks = {i: {mark(target, o) for o in line.outcomes(job, i)} for i in extent(line, job)}
    shown = [index for index, seen in marks.items() if "target" in seen]
    finding = Finding(
        job.repro.name,
        job.cell,
        "inconclusive",
        signature=_signature(line, caught, reversed(shown)),
        level=line.window.level,
        untested=tuple(
            line.labels[i] for i, seen in marks.items() if not seen & {"pass", "target"}
        ),
    )
    if not caught.settled:
        return _cut_short(line, caught, finding)
    far = caught.span[0]
    if "error" in marks.get(far, ()) and far not in shown and line.window.old_end_given:
        return replace(finding, stopped_because=blocked(line, [job], [far]))
    if len(shown) < min(2, len(caught.span)) or not shown:
        return replace(finding, stopped_because=blocked(line, [job], caught.span))
    return ends(line, job, shown, replace(finding, kind="always_failing"), "fails")


def ends(line: Line, job: Job, seen: Sequence[int], finding: Finding, verb: str) -> Finding:
    """A finding in which nothing changed, from the first to the last build with evidence."""
    left = len(finding.untested)
    rest = f"; {left} more gave no evidence or went untried" if left else ""
    return replace(
        finding,
        before=line.labels[seen[0]],
        after=line.labels[seen[-1]],
        before_build=_verdict(line, job, seen[0]).build,
        after_build=_verdict(line, job, seen[-1]).build,
        stopped_because=f"it {verb} on the {_builds(len(seen))} tested{rest}",
    )


def _cut_short(line: Line, caught: SearchResult, finding: Finding) -> Finding:
    reason = spent(line)
    if caught.good is None or caught.bad is None:
        return replace(finding, stopped_because=reason)
    old, new = sorted((caught.good, caught.bad))
    before, after = line.labels[old], line.labels[new]
    return replace(
        finding,
        before=before,
        after=after,
        untested=tuple(line.labels[old + 1 : new]),
        stopped_because=f"{reason}; so far the change seems to lie between {before} and {after}",
    )


def spent(line: Line) -> str:
    if line.ledger.out_of_time:
        return OUT_OF_TIME
    return f"{line.context.options.max_probes} probes were not enough; --max-probes allows more"


def blocked(line: Line, jobs: Sequence[Job], indices: Iterable[int]) -> str:
    """Why these builds gave no evidence."""
    if line.ledger.out_of_time:
        return OUT_OF_TIME
    reasons = []
    for index in indices:
        label = line.labels[index]
        for outcome in (o for job in jobs for o in line.outcomes(job, index)):
            if outcome.status == "error":
                return f"{INFRASTRUCTURE}: {label}: {outcome.reason}"
            if outcome.status == "skip":
                reasons.append(f"{label} cannot be tested: {outcome.reason or 'exit 125'}")
        if why := line.unavailable(index):
            reasons.append(f"{label} cannot be tested: {why}")
    return reasons[0] if reasons else "no other build gave evidence"


def nothing(
    line: Line, jobs: Sequence[Job], named: FailureTarget | None, bad_end: int | None = None
) -> Finding:
    """No cell showed a failure to search for. `bad_end` is where one was said to be."""
    target = named or FailureTarget()
    passes = {
        job: [i for i in range(line.size) if any(map(target.passed, line.outcomes(job, i)))]
        for job in jobs
    }
    job = max(jobs, key=lambda job: len(passes[job]))
    finding = Finding(
        job.repro.name,
        job.cell,
        "inconclusive",
        level=line.window.level,
        untested=tuple(line.labels[i] for i in extent(line, job) if i not in passes[job]),
        cells=tuple(job.cell for job in jobs),
        trail=trail(line, job, named),
        notes=doubts(line, jobs),
    )
    verdicts = [i for i in range(line.size) if line.has_verdict(job, i)]
    if line.ledger.out_of_time or not verdicts:
        return replace(finding, stopped_because=blocked(line, jobs, reversed(range(line.size))))
    if bad_end is not None and bad_end not in verdicts:
        return replace(finding, stopped_because=blocked(line, jobs, [bad_end]))
    finding = replace(finding, kind="no_failure")
    if passes[job]:
        return ends(line, job, passes[job], finding, "passes")
    return ends(line, job, verdicts, finding, "fails only in other ways")


def unrun(line: Line, jobs: Sequence[Job], index: int) -> Finding:
    """Cells that errors kept from running on an end."""
    return Finding(
        jobs[0].repro.name,
        jobs[0].cell,
        "inconclusive",
        level=line.window.level,
        stopped_because=blocked(line, jobs, [index]),
        cells=tuple(job.cell for job in jobs),
        trail=trail(line, jobs[0], None),
    )
