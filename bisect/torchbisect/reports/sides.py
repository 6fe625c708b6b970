"""The two probes that stand for a finding or a failure: a good one and a bad one."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from torchbisect.failures import changes, suites
from torchbisect.failures.signatures import same
from torchbisect.model.builds import Build
from torchbisect.model.errors import UsageError
from torchbisect.model.records import LOCATED, Finding, Outcome, Result, Run, Signature
from torchbisect.model.words import count
from torchbisect.search.rules import distance
from torchbisect.store import Store


@dataclass(frozen=True)
class Sides:
    run: Run
    good: Result | None
    bad: Result | None
    finding: Finding | None = None
    test: str = ""
    signature: Signature | None = None

    def of(self, side: str) -> Result:
        if result := self.good if side == "good" else self.bad:
            return result
        raise UsageError(f"run {self.run.id} has no {side} side. `bisect logs` lists its probes.")


def is_probe(id: str | None) -> bool:
    return bool(id and re.fullmatch(r"[0-9a-f]{8}", id))


def probe(store: Store, id: str) -> tuple[Run, Result] | None:
    """The probe with this ID, and the run that ran it."""
    run_id = store.run_of_probe(id)
    results = store.outcomes_of(run_id) if run_id else ()
    found = next((r for r in results if Path(r.outcome.log).name.startswith(f"{id}-")), None)
    return (store.load_run(run_id), found) if found else None


def finding_of(run: Run, number: int | None) -> Finding | None:
    """That of this number, from 1. By default the first that is located."""
    if number is None:
        return min(run.findings, key=lambda finding: finding.kind not in LOCATED, default=None)
    if not 1 <= number <= len(run.findings):
        raise UsageError(f"--finding: run {run.id} has {count(len(run.findings), 'finding')}.")
    return run.findings[number - 1]


def sides(store: Store, run: Run, number: int | None = None) -> Sides:
    finding = finding_of(run, number)
    return of_finding(run, finding, used(store, run)) if finding else _of_failure(run)


def used(store: Store, run: Run) -> list[Result]:
    """The probes that the run ran, or took from the store."""
    whole = {run.id, *(finding.run for finding in run.findings if finding.run)}
    logs = {line.log for id in whole for line in store.used_probes(id) if line.log}
    ids = sorted({*whole, *(Path(log).parent.name for log in logs)}, reverse=True)
    return [r for id in ids for r in store.outcomes_of(id) if id in whole or r.outcome.log in logs]


def of_finding(run: Run, finding: Finding, results: Sequence[Result]) -> Sides:
    test = next(iter(finding.tests), "")
    own = [
        r for r in results if (r.repro, r.cell) == (finding.repro, finding.cell) and r.outcome.log
    ]
    signature = finding.signature or finding.signature_before

    def on(build: Build | None, *, bad: bool) -> Result | None:
        def rank(result: Result) -> tuple[bool, ...]:
            shown = suites.part(result.outcome, test) if test else result.outcome
            shows = bool(signature and any(same(signature, s) for s in shown.signatures))
            is_kept = Path(result.outcome.log).is_dir()
            return (
                shown.status in ("pass", "fail"),
                shows == bad,
                is_kept,
                _is_plain(result.outcome),
            )

        alike = (
            r for r in own if (_identity(r.outcome.build) == _identity(build) if build else bad)
        )
        return max(alike, key=rank, default=None)

    good, bad = finding.before_build, finding.searched_to or finding.after_build
    good, bad = (bad, good) if finding.kind == "fix" else (good, bad)
    good_side = on(good, bad=False) if finding.kind in LOCATED else None
    return Sides(run, good_side, on(bad, bad=True), finding, test, signature)


def _identity(build: Build) -> tuple[object, ...]:
    return build.label, build.variant, build.pins, build.interpreter


def _is_plain(outcome: Outcome) -> bool:
    return outcome.launcher == "cold" and not any(Path(outcome.log).glob("recording*"))


def _of_failure(run: Run) -> Sides:
    """Of a matrix's most urgent failure. Its good side is the nearest build or cell that passes."""
    failures = [(result, *each) for result in run.results for each in changes.failures(result)]
    if not failures:
        return Sides(run, next((r for r in reversed(run.results) if r.outcome.log), None), None)
    bad, test, signature, _ = min(failures, key=lambda f: (f[3].expected, f[3].change == "still"))
    return Sides(run, next(_passing(run, bad, test), None), bad, None, test, signature)


def _passing(run: Run, bad: Result, test: str) -> Iterator[Result]:
    at, build = run.results.index(bad), bad.outcome.build
    nearest = [*run.results[at::-1], *run.results[at:]]
    passing = [
        result
        for result in nearest
        if result.repro == bad.repro and suites.part(result.outcome, test).status == "pass"
    ]
    yield from (result for result in passing if result.cell == bad.cell)
    beside = (result for result in passing if result.outcome.build.label == build.label)
    yield from sorted(beside, key=lambda result: distance(bad.cell, result.cell))
