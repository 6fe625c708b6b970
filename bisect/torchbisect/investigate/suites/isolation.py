"""Decides in whose company a test is run, after checking that it does the same there."""

import math
from collections.abc import Iterable, Mapping, Sequence

from torchbisect.investigate.suites.overview import Overview, turns, verdicts
from torchbisect.investigate.suites.prober import Choice, Subject, SuiteProber, subject_of
from torchbisect.investigate.targets import FailureTarget, timed_out
from torchbisect.investigate.trials import Trials
from torchbisect.model.builds import Build
from torchbisect.model.plans import Job, Probe
from torchbisect.model.records import Outcome, cell_text

SLOWER = 10  # than its passes, before a test that runs by itself has hung
Expected = Mapping[Build, Sequence[Outcome]]  # what a test showed on some builds


class Company:
    def __init__(self, trials: Trials, prober: SuiteProber) -> None:
        self._trials, self._prober = trials, prober
        self.dependent: set[Subject] = set()  # they need the whole suite

    def arrange(
        self, overview: Overview, job: Job, tests: Sequence[str], wanted: Iterable[str]
    ) -> None:
        """Let the tests run together, and without the rest. Only the `wanted` are checked."""
        if job.junit:  # its command cannot be told what to run
            return
        expected = {
            test: {
                self._trials.build(index): overview.shown(job, test, index)
                for index in turns(overview.profiles[job, test])
            }
            for test in filter(None, tests)
        }
        # One that crashes or hangs would keep the others waiting, or from running.
        apart = [test for test, shown in expected.items() if _stops_others(shown)]
        together = tuple(test for test in expected if test not in apart)
        for test in apart:
            if limit := _limit(overview, job, test):
                self._prober.limits[cell_text(job.cell), (test,)] = limit
        for test in filter(None, wanted):
            choice, subject = (test,) if test in apart else together, (cell_text(job.cell), test)
            odd = self._disagreeing(job, test, choice, expected[test])
            # If the whole suite does not repeat itself either, the test is only flaky.
            if odd and not self._disagreeing(job, test, (), {b: expected[test][b] for b in odd}):
                self.dependent.add(subject)
                self._prober.choices[subject] = []
            else:
                self._prober.choices[subject] = [choice]
                self._prober.independent |= {subject} if choice == (test,) else set()

    def thin_out(self, lead: Job, ends: Iterable[Build], peers: Iterable[Job]) -> None:
        """Before narrowing: keep no company but the peers, which changed between the same ends."""
        subject, prober = subject_of(lead), self._prober
        if not lead.test or not prober.choices.get(subject):
            return
        if subject not in prober.independent:
            shown = {end: self._trials.first_outcome(lead, end) for end in ends}
            expected = {end: [outcome] for end, outcome in shown.items() if outcome}
            if self._disagreeing(lead, lead.test, (lead.test,), expected):
                return
            prober.independent.add(subject)
        before = prober.choices[subject][-1]
        kept = {peer.test for peer in peers if peer.cell == lead.cell}
        prober.choices[subject].append(tuple(test for test in before if test in kept))

    def _disagreeing(self, job: Job, test: str, choice: Choice, expected: Expected) -> list[Build]:
        """The builds on which the test does something else in this company.

        The runs are cold, so that the search can count them too.
        """
        odd = []
        for build, before in expected.items():
            probe = Probe(job, build, cold=True, alone=any(map(timed_out, before)))
            now = verdicts(self._prober.completed(probe, choice), test)
            failure = FailureTarget(tuple(s for outcome in before for s in outcome.signatures))
            if not any(map(failure.find if failure.signatures else failure.passed, now)):
                odd.append(build)
        return odd


def _limit(overview: Overview, job: Job, test: str) -> float | None:
    """Time enough for the test by itself, so that a hang does not cost that of the whole suite."""
    needed = [
        outcome.seconds - sum(t.seconds for id, t in outcome.tests.items() if id != test)
        for outcomes in overview.runs[job].values()
        for outcome in outcomes[:1]
        if test in outcome.tests and outcome.tests[test].status == "pass"
    ]
    # In whole minutes, so that a stored run still answers on another day
    return 60.0 * max(1, math.ceil(SLOWER * max(needed) / 60)) if needed else None


def _stops_others(expected: Expected) -> bool:
    shown = (s for outcomes in expected.values() for o in outcomes for s in o.signatures)
    return any(signature.kind != "exception" for signature in shown)
