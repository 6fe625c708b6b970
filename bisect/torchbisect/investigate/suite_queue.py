"""Answers the probes of single tests from runs of several, so that searches share them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import inf

from torchbisect.failures import suites
from torchbisect.model.plans import Job, Probe
from torchbisect.model.protocols import Prober
from torchbisect.model.records import Outcome, cell_text

Choice = tuple[str, ...]  # the tests of one run
WHOLE: Choice = ()
Subject = tuple[str, str | None]  # a cell, and a test in it
MOST_RESTARTS = 10  # of one run, after a test that stops it


def subject_of(job: Job) -> Subject:
    return cell_text(job.cell), job.test


class SuiteQueue:
    """Stands before a prober, and passes on as it is each probe whose job is no single test."""

    def __init__(self, inner: Prober) -> None:
        self._inner = inner
        # In whose company a test counts, apart from the whole suite's. New runs take the last.
        self.choices: dict[Subject, list[Choice]] = {}
        self.independent: set[Subject] = set()  # they were seen to need no company
        self.limits: dict[tuple[str, Choice], float] = {}  # of time, below the whole suite's
        self._jobs: dict[object, Job] = {}
        self._known: dict[Probe, Outcome] = {}
        self._unknown: set[Probe] = set()
        self._payers: dict[Probe, Subject] = {}
        self._test_seconds: dict[Probe, float] = {}
        self._waiting: dict[Probe, Probe] = {}  # each with the run that it waits for
        self._ready: dict[Probe, Outcome] = {}

    def submit(self, probe: Probe) -> None:
        step = self._next(probe, paying=True)
        if isinstance(step, Outcome):
            self._ready[probe] = step
            return
        if step not in self._waiting.values():
            self._inner.submit(step)
        self._waiting[probe] = step

    def wait(self) -> list[tuple[Probe, Outcome]]:
        while not self._ready and (arrived := dict(self._inner.wait())):
            self._learn(arrived)
            for probe in [probe for probe, run in self._waiting.items() if run in arrived]:
                if self._waiting.pop(probe) is probe:
                    self._ready[probe] = arrived[probe]
                else:
                    self.submit(probe)
        ready, self._ready = self._ready, {}
        return list(ready.items())

    def pending(self) -> list[Probe]:
        return [*self._ready, *self._waiting]

    def cancel(self, probe: Probe) -> None:
        self._ready.pop(probe, None)
        if (run := self._waiting.pop(probe, None)) and run not in self._waiting.values():
            self._inner.cancel(run)

    def run(self, probes: Sequence[Probe]) -> list[Outcome]:
        plain = {probe: None for probe in probes if probe.job.test is None}
        answers = self._run(list(plain))
        while True:
            steps = [answers.get(probe) or self._next(probe, paying=True) for probe in probes]
            if not (runs := [step for step in steps if isinstance(step, Probe)]):
                return [step for step in steps if isinstance(step, Outcome)]
            self._run(runs)

    def stored(self, probe: Probe) -> Outcome | None:
        if probe.job.test is None:
            return self._inner.stored(probe)
        step = self._next(probe, paying=False)
        return step if isinstance(step, Outcome) else None

    def completed(self, probe: Probe, choice: Choice = WHOLE) -> list[Outcome]:
        """The outcome of these tests, and then those of the ones that it kept from running."""
        return [self._stored(run) or self._run([run])[run] for run in self._restarts(probe, choice)]

    def _next(self, probe: Probe, *, paying: bool) -> Probe | Outcome:
        """The probe's answer, or else the run that it needs."""
        test, needed = probe.job.test, probe
        if test is None:
            return probe
        for choice in self._choices(probe):
            for needed in self._restarts(probe, choice):
                if not (whole := self._stored(needed)):
                    break
                shown = suites.part(whole, test)
                if shown.status != "error" or not whole.tests:
                    return self._answer(probe, needed, shown, paying)
            else:
                return self._answer(probe, needed, replace(shown, status="skip"), paying)
        if paying:
            self._payers.setdefault(needed, subject_of(probe.job))
        return needed

    def _answer(self, probe: Probe, run: Probe, shown: Outcome, paying: bool) -> Outcome:
        """With the time that the test would take alone. Only its first test pays for a run."""
        subject, tests = subject_of(probe.job), self._known[run].tests
        if paying and run not in self._payers:
            self._payers[run] = subject
            self._inner.run([run])  # it is stored, and is now listed among the probes in use
        if run not in self._test_seconds:
            self._test_seconds[run] = sum(test.seconds for test in tests.values())
        if own := tests.get(probe.job.test or ""):
            around = max(0.0, shown.seconds - self._test_seconds[run])
            shown = replace(shown, seconds=around + own.seconds)
        return replace(shown, cached=shown.cached or self._payers.get(run) != subject)

    def _choices(self, probe: Probe) -> list[Choice]:
        job, subject = probe.job, subject_of(probe.job)
        choices = [WHOLE, *self.choices.get(subject, ())]
        # No other search will want a recording, or torch with this one's edits.
        is_private = job.record or probe.build.overlay
        is_control = job.record and subject not in self.choices and not job.junit
        if job.test and is_private and (subject in self.independent or is_control):
            choices.append((job.test,))
        return choices

    def _restarts(self, probe: Probe, choice: Choice) -> Iterator[Probe]:
        """The run of these tests. Once that is known, the run of those that it left, and so on."""
        done = probe.job.tests_done
        for _ in range(MOST_RESTARTS):
            run = replace(probe, job=self._job(probe.job, choice, done))
            yield run
            outcome = self._known[run]
            if probe.job.junit or not suites.unrun(outcome):
                return
            more = tuple(id for id, test in outcome.tests.items() if test.status != "error")
            if not more:
                return
            done += more

    def _job(self, job: Job, choice: Choice, done: tuple[str, ...]) -> Job:
        baseline = None if choice or done else job.baseline  # a part has other metrics
        tests = choice or job.tests
        cell = cell_text(job.cell)
        limit = (
            job.timeout if job.record else min(job.timeout, self.limits.get((cell, choice), inf))
        )
        key = (cell, limit, job.record, baseline, tests, done, *job.env.items())
        if key not in self._jobs:
            self._jobs[key] = replace(
                job, timeout=limit, test=None, tests=tests, tests_done=done, baseline=baseline
            )
        return self._jobs[key]

    def _stored(self, run: Probe) -> Outcome | None:
        if run not in self._known and run not in self._unknown:
            if outcome := self._inner.stored(run):
                self._known[run] = outcome
            else:
                self._unknown.add(run)
        return self._known.get(run)

    def _run(self, runs: Sequence[Probe]) -> dict[Probe, Outcome]:
        distinct = list(dict.fromkeys(runs))
        outcomes = dict(zip(distinct, self._inner.run(distinct), strict=True)) if runs else {}
        self._learn(outcomes)
        return outcomes

    def _learn(self, outcomes: dict[Probe, Outcome]) -> None:
        self._known |= outcomes
        if outcomes:
            self._unknown.clear()
