"""The search of a whole suite: which tests changed, a search for a few of each kind, the rest."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain

from torchbisect.failures import signatures
from torchbisect.investigate import findings, sampling, stops
from torchbisect.investigate.findings import Found
from torchbisect.investigate.suites.isolation import Company
from torchbisect.investigate.suites.overview import Overview, Profile, is_steady
from torchbisect.investigate.suites.prober import SuiteProber, subject_of
from torchbisect.investigate.targets import FailureTarget
from torchbisect.investigate.trail import Mark, trail_of
from torchbisect.investigate.trials import OutOfProbesError, Trials
from torchbisect.model.builds import Window
from torchbisect.model.errors import OutOfBudgetError
from torchbisect.model.plans import Job
from torchbisect.model.records import Finding, Stop, cell_text
from torchbisect.model.words import count
from torchbisect.plumbing.grouping import grouped

MOST_KINDS = 50  # of failure, in one round
SAMPLES = (3, 10, 30)  # tests of each kind that are searched, in each round
DEPENDENT_NOTE = "{} does not do by itself what it does after other tests, so the whole suite ran."

Test = tuple[Job, str]  # in one cell
Kind = tuple[Job, Profile]  # tests that nothing has told apart yet


class SuiteSearch:
    def __init__(
        self,
        trials: Trials,
        jobs: Sequence[Job],
        named: FailureTarget | None,
        search: Callable[[Sequence[Job]], list[Found]],
        only: Container[str] | None = None,
    ) -> None:
        """`search` finds what changed for some jobs. With `only`, other tests are just company."""
        prober: object = trials.context.prober
        assert isinstance(prober, SuiteProber)
        self._trials, self._prober, self._jobs = trials, prober, jobs
        self._named, self._search, self._only = named, search, only
        self._company = Company(trials, prober)
        self._singles: dict[Test, Job] = {}
        self._taken: set[Test] = set()
        self._found: list[Found] = []
        self._overview = Overview(trials, prober, jobs, named)

    def run(self, anchor: int | None, *, looks_inside: bool) -> list[Found]:
        """What changed for the tests that fail on the anchor, or anywhere if there is none.

        With `looks_inside`, the whole suite runs on other builds until something is located.
        """
        try:
            # A fix with no old end to start from: only a test that has begun to pass will do.
            is_fix = looks_inside and anchor is None
            self._search_all([] if is_fix else self._changed(anchor))
            if looks_inside:
                for _ in self._visits(anchor):
                    self._overview = Overview(self._trials, self._prober, self._jobs, self._named)
                    profiles, changed = self._overview.profiles, self._changed(None)
                    self._search_all([t for t in changed if not (is_fix and profiles[t][-1][1])])
            if is_fix and not self._found:
                self._search_all(self._changed(None))
        except OutOfBudgetError:
            self._trials.log.out_of_time = True
        return [*self._found, *self._steady()]

    def before_narrowing(self, one: Found) -> None:
        assert one.bracket
        ends = one.bracket.ends
        peers = (f.bracket.symptom.job for f in self._found if f.bracket and f.bracket.ends == ends)
        lead = one.bracket.symptom.job
        with suppress(OutOfBudgetError):  # which the first level will meet too
            self._company.thin_out(lead, ends.values(), [lead, *peers])

    def _visits(self, anchor: int | None) -> Iterator[object]:
        trials, jobs = self._trials, self._jobs

        def again() -> Iterator[None]:
            if anchor is not None:
                for job in jobs:
                    if not any(run.probe.cold for run in trials.runs(job, anchor)):
                        trials.start(job, anchor, cold=True)
            trials.finish()
            yield

        inside = sampling.inside(
            trials, jobs, sampling.look_limit(trials, jobs), strides=anchor is None
        )
        visits = chain([None], again(), inside)
        while not any(one.bracket for one in self._found) and next(visits, self) is not self:
            yield None

    def _changed(self, anchor: int | None) -> list[Test]:
        return [
            test
            for test, profile in self._overview.profiles.items()
            if test not in self._taken and not self._always_fails(profile)
            if anchor is None or dict(profile).get(anchor)
        ]

    def _always_fails(self, profile: Profile) -> bool:
        """Whether it fails alike on both ends, and wherever else it ran."""
        ends = {0, self._trials.size - 1}
        return is_steady(profile) and ends <= dict(profile).keys()

    def _is_wanted(self, test: Test) -> bool:
        return self._only is None or test[1] in self._only

    def _single(self, test: Test) -> Job:
        if test not in self._singles:
            self._singles[test] = replace(test[0], test=test[1])
        return self._singles[test]

    def _kinds(self, tests: Iterable[Test]) -> dict[Kind, list[Test]]:
        return grouped(tests, lambda test: (test[0], self._overview.profiles[test]))

    def _search_all(self, tests: Sequence[Test]) -> None:
        self._taken.update(tests)
        for size in SAMPLES:
            if not any(map(self._is_wanted, tests)) or self._trials.out_of_time:
                break
            tests = self._round(tests, size)
        if left := list(filter(self._is_wanted, tests)):
            self._found.append(self._unsearched(left))

    def _round(self, tests: Sequence[Test], size: int) -> list[Test]:
        """Search some tests of each kind. Returns those that no finding speaks for."""
        kinds = list(self._kinds(tests).values())
        if len(kinds) > MOST_KINDS:
            kinds.sort(key=lambda alike: not any(map(self._is_wanted, alike)))
        sample = [test for alike in kinds[:MOST_KINDS] for test in self._sample(alike, size)]
        for job, own in grouped(sample, lambda test: test[0]).items():
            wanted = [test[1] for test in own if self._is_wanted(test)]
            self._company.arrange(self._overview, job, [id for _, id in own], wanted)
        searched = dict.fromkeys(filter(self._is_wanted, sample))
        left = dict.fromkeys(t for t in tests if t not in searched and self._is_wanted(t))
        followers = self._kinds(left)
        kind_of = {
            subject_of(self._single(t)): (t[0], self._overview.profiles[t]) for t in searched
        }
        for one in self._search(list(map(self._single, searched))):
            alike = dict.fromkeys(kind_of[subject_of(job)] for job in one.jobs)
            joined = [t for kind in alike for t in self._agreeing(one, followers.get(kind, []))]
            for test in joined:
                left.pop(test, None)
            if one.finding.kind != "no_failure":
                self._add(one, list(map(self._single, joined)))
        return list(left)

    def _sample(self, alike: Sequence[Test], size: int) -> list[Test]:
        spread = list(alike[:: -(-len(alike) // size)])
        wanted = [test for test in alike if self._is_wanted(test)]
        return spread if set(spread) & set(wanted) else [*spread, *wanted[:size]]

    def _agreeing(self, one: Found, tests: Sequence[Test]) -> list[Test]:
        """Those that do what the searched test did, on the builds that the finding names."""
        trials, finding = self._trials, one.finding
        choice = tuple(id for job, id in tests if id and not job.junit)
        for test in tests:
            self._prober.choices[subject_of(self._single(test))] = [choice]

        def agrees(job: Job) -> bool:
            if one.bracket:
                ends = trials.over(Window(tuple(one.bracket.ends.values())))
                return one.bracket.symptom.of(job).sides(ends, cold=False) == ["before", "after"]
            if finding.kind != "always_failing" or not finding.signature:
                return True  # nothing is claimed of it
            indices = [trials.labels.index(str(label)) for label in (finding.before, finding.after)]
            trials.survey([job], *indices)
            find = FailureTarget((finding.signature,)).find
            return all(any(map(find, trials.outcomes(job, index))) for index in indices)

        agreeing: list[Test] = []
        with suppress(OutOfBudgetError, OutOfProbesError):
            agreeing.extend(test for test in tests if agrees(self._single(test)))
        return agreeing

    def _add(self, one: Found, more: Sequence[Job]) -> None:
        """Keep a finding, joined with any that an earlier round made of the same change."""
        for at, old in enumerate(self._found):
            if _are_one_change(old, one):
                self._found[at] = self._with_jobs(old, [*old.jobs, *one.jobs, *more])
                return
        self._found.append(self._with_jobs(one, [*one.jobs, *more]) if one.jobs else one)

    def _with_jobs(self, one: Found, jobs: Sequence[Job]) -> Found:
        """The finding of these tests. Its other cells are those of the test that was searched."""
        lead = one.bracket.symptom.job if one.bracket else jobs[0]
        members = list({subject_of(job): job for job in (lead, *jobs)}.values())
        test, cells = lead.test or "", {cell_text(job.cell): job for job in self._jobs}
        own = self._overview.profile(cells[cell_text(lead.cell)], test)
        bad = [index for index, state in own if state][-1]
        states = {job: dict(self._overview.profile(job, test)).get(bad) for job in self._jobs}
        others: dict[Job, Mark] = {
            self._single((job, test)): "other" if state else "pass"
            for job, state in states.items()
            if state is not None and job.cell != lead.cell
        }
        finding = findings.with_cells(one.finding, members, others)
        if subject_of(lead) in self._company.dependent:
            notes = dict.fromkeys([*finding.notes, DEPENDENT_NOTE.format(test)])
            finding = replace(finding, notes=tuple(notes))
        return Found(finding, one.bracket, tuple(members), tuple(others.items()))

    def _steady(self) -> Iterator[Found]:
        """A finding for each failure that every build shows. None of them costs a probe."""
        profiles, trials = self._overview.profiles, self._trials
        tests = (t for t, profile in profiles.items() if self._always_fails(profile))
        wanted = (test for test in tests if test not in self._taken and self._is_wanted(test))
        for alike in list(grouped(wanted, lambda test: profiles[test][0][1]).values())[:MOST_KINDS]:
            jobs = list(map(self._single, alike))
            lead, seen = jobs[0], [index for index, _ in profiles[alike[0]]]
            trials.recall(lead, seen)
            shown = self._overview.shown(*alike[0], seen[-1])
            signature = next(s for outcome in shown for s in outcome.signatures)
            finding = Finding(
                lead.repro.name,
                lead.cell,
                "always_failing",
                signature,
                level=trials.window.level,
                untested=tuple(label for i, label in enumerate(trials.labels) if i not in seen),
                trail=trail_of(trials, lead, FailureTarget((signature,))),
            )
            yield self._with_jobs(Found(findings.ends(trials, lead, seen, finding, "fails")), jobs)

    def _unsearched(self, tests: Sequence[Test]) -> Found:
        jobs = list(map(self._single, tests))
        why = f"{count(len(jobs), 'more test')} changed, and were not searched; --test picks one"
        stop = stops.OUT_OF_TIME if self._trials.out_of_time else Stop("max_probes", why)
        finding = Finding(jobs[0].repro.name, jobs[0].cell, "inconclusive", stop=stop)
        return Found(findings.with_cells(finding, jobs, {}))


def _are_one_change(a: Found, b: Found) -> bool:
    def place(one: Found) -> object:
        finding = one.finding
        return finding.kind, one.bracket.ends if one.bracket else (finding.before, finding.after)

    x, y = a.finding.signature, b.finding.signature
    return bool(a.jobs and x and y and place(a) == place(b) and signatures.same(x, y))
