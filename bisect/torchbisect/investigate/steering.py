"""Earlier commands' outcomes may steer a search. What its answer rests on is then run again."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from torchbisect.failures.printed import differences_between, output_of
from torchbisect.investigate import messages
from torchbisect.investigate.context import Context
from torchbisect.investigate.table import StaleError, Table
from torchbisect.model.plans import Probe
from torchbisect.model.records import LOCATED, Finding, Outcome, cell_text
from torchbisect.plumbing.grouping import grouped
from torchbisect_workers.inside.compiler_hook import INTERVENTION

T = TypeVar("T")


def steered(context: Context, search: Callable[[], T]) -> T:
    """What the search finds. If the store turns out to have misled it, it starts again without."""
    with suppress(StaleError), context.prober.searching(steered=True):
        return search()
    context.progress.say(messages.STALE)
    with context.prober.searching(steered=False):
        return search()


def confirm(table: Table, findings: Sequence[Finding]) -> None:
    """Run afresh what these findings rest on. Raises StaleError if the store said otherwise."""
    prober, named = table.lab.prober, _ends(table)
    for finding in findings:
        ends = (finding.before, finding.after, finding.located_in)
        named.update(filter(None, (*ends, *finding.untested)))
    stored = prober.steering()
    decisive = [p for p in stored if _decides(p, stored[p], named, table.labels, findings)]
    repeats = grouped(decisive, _experiment).values()
    # One run stands for its repeats. If those disagree among themselves, it must differ from one.
    probes = [replace(max(group, key=lambda probe: probe.cold), fresh=True) for group in repeats]
    if new := [probe for probe in probes if not prober.stored(probe)]:
        table.say(messages.confirming(len(new)))
    is_of_failures = all(finding.signature for finding in findings)
    metric = table.options.metric
    for group, now in zip(repeats, prober.run(probes), strict=True):
        for probe in group:
            if _verdict(stored[probe]) != _verdict(now):
                raise StaleError
            if not is_of_failures and not _says_the_same(probe, stored[probe], now, metric):
                raise StaleError


def noted(finding: Finding, table: Table) -> Finding:
    """A finding of no change, which says where only earlier commands have looked."""
    stored = {probe.build.label for probe in table.lab.prober.steering()}
    inside = stored.intersection(table.labels) - {finding.before, finding.after}
    if not inside or finding.kind == "inconclusive":
        return finding
    return replace(finding, notes=(*finding.notes, messages.only_ends_ran_again(len(inside))))


def _ends(table: Table) -> set[str]:
    """The first and the last build of the window that a stored outcome has a verdict for."""
    stored = table.lab.prober.steering()
    tested = {p.build.label for p, outcome in stored.items() if outcome.status != "skip"}
    labels = [label for label in table.labels if label in tested]
    return {*labels[:1], *labels[-1:]}


def _decides(
    probe: Probe,
    outcome: Outcome,
    named: Collection[str],
    window: Collection[str],
    findings: Sequence[Finding],
) -> bool:
    """Whether the answer rests on it. The others only led the way there."""
    build = probe.build
    is_proven = all(f.culprit and f.culprit.proof for f in findings if f.kind in LOCATED)
    if is_proven and probe.job.record:
        return False
    if INTERVENTION in probe.job.env:  # a warm one can only rule something out
        return probe.cold or any(finding.diagnosis.ruled_out for finding in findings)
    if build.label in named or outcome.status == "skip":
        return True
    is_experiment = bool(build.overlay or build.pins or build.packages or build.kind == "commit")
    if build.label in window:
        return False
    if not is_experiment:  # of a later release, which a finding may offer
        return probe.cold and any(f.diagnosis.workarounds or f.still_in for f in findings)
    # A proof is always a cold run of a real environment. Without one, every experiment counts.
    is_cold = probe.cold or outcome.launcher == "cold"
    return not is_proven or (is_cold and not (build.overlay and build.overlay.swap))


def _experiment(probe: Probe) -> object:
    job = probe.job
    what = (cell_text(job.cell), job.commands, job.tests, job.tests_done, job.record, job.check)
    return probe.build, what, job.env.get(INTERVENTION)


def _verdict(outcome: Outcome) -> object:
    tests = {id: (t.status, {s.id for s in t.signatures}) for id, t in outcome.tests.items()}
    return outcome.status, {signature.id for signature in outcome.signatures}, tests


def _says_the_same(probe: Probe, then: Outcome, now: Outcome, searched: str | None) -> bool:
    names = [searched] if searched else [metric.name for metric in probe.repro.metrics]
    if names or now.tests or now.status != "pass":
        return all(then.metrics.get(name) == now.metrics.get(name) for name in names)
    return not differences_between([output_of(then)], [output_of(now)])
