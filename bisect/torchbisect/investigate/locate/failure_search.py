"""The search for one failure of one job: what each run means to the bisection."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from torchbisect.investigate import messages
from torchbisect.investigate.change import End, Located, Symptom
from torchbisect.investigate.locate.driver import Search
from torchbisect.investigate.run_log import ProbeRun, timed_out
from torchbisect.investigate.table import Table
from torchbisect.investigate.targets import FailureTarget, lacks_api
from torchbisect.model.plans import Job, Probe
from torchbisect.model.records import FindingKind, Signature, Stop
from torchbisect.search.bisection import Answer, Ask, Bisection, Seen, Told
from torchbisect.search.posterior import NOTHING_KNOWN, Count, Known, is_bad

SLOW_PROBE = 120  # seconds, from which installing both possible next builds pays


@dataclass(frozen=True)
class SearchResult:
    """How a search ended. `good` and `bad` are indices in the window."""

    job: Job
    target: FailureTarget
    span: Sequence[int]
    good: int | None
    bad: int | None
    confidence: float
    settled: bool
    runs: Known  # on bad builds, and on good ones
    rival: Signature | None  # how the good build fails, if it does
    # hiding: it began in the range, and may hide the target. beside: it goes on, on another rank.
    rival_is: Literal["replaced", "hiding", "beside"] = "replaced"

    @property
    def beside(self) -> bool:
        return self.rival_is == "beside"

    @property
    def located(self) -> bool:
        return self.settled and self.good is not None and self.bad is not None

    @property
    def is_flaky(self) -> bool:
        return bool(self.runs.bad.fails) and self.runs.flaky

    @property
    def kind(self) -> FindingKind:
        if not self.settled:
            return "inconclusive"
        if self.bad is None:
            return "inconclusive" if self.good is None else "no_failure"
        if self.good is None:
            return "always_failing"
        if self.rival and not self.beside:
            return "changed"
        return "regression" if self.good < self.bad else "fix"


class FailureSearch(Search[Bisection]):
    def __init__(
        self,
        table: Table,
        job: Job,
        target: FailureTarget,
        span: Sequence[int],
        *,
        open_ended: bool = False,
        known: Known = NOTHING_KNOWN,
        rivals: Sequence[Signature] | None = None,
        is_moot: Callable[[], bool] = lambda: False,
    ) -> None:
        """`span` runs from the end that should be good to the one that should be bad.

        `rivals` are the other failures that count as good. By default they are found on the way.
        `is_moot` says when the runs so far call for another search in place of this one.
        """
        super().__init__(table, job, span)
        self.target, self.open_ended, self.known = target, open_ended, known
        self._rivals, self._finds_rivals = tuple(rivals or ()), rivals is None
        self._gaps = table.gaps(span)
        self._shown: dict[int, bool] = {}
        self._is_moot = is_moot

    def run(self) -> SearchResult:
        self.table.recall(self.job, self.span)
        core = self.drive()
        while rivals := self._failures_just_before(core.answer):
            self._rivals += rivals
            core = self.drive()
        if core.evidence.distrusts_fast:
            self.distrust_warm()
        answer = core.answer
        good, bad = (None if at is None else self.span[at] for at in (answer.before, answer.after))
        return SearchResult(
            self.job,
            self.target,
            self.span,
            good,
            bad,
            answer.confidence,
            answer.settled,
            core.learned,
            None if answer.before is None else self._rival_at(answer.before),
        )

    def expect_good_start(self) -> None:
        """Install what comes next if the span's first build, which is yet to run, is good."""
        if not self._runs(0):
            future = self.core().tell([Told(0, "pass", True)])
            self.table.prefetch(self.job, [self.span[0], *self._asked_by([future])])

    # For the driver

    def core(self) -> Bisection:
        table = self.table
        told = tuple(self._told())
        unavailable = (at for at, index in enumerate(self.span) if table.unavailable(index))
        return Bisection(
            self._gaps,
            table.options.confidence,
            len(told) + table.lab.probes_left(self.job),
            self.open_ended,
            frozenset(unavailable),
            self.known,
            told,
        )

    def choose(self, core: Bisection, running: Sequence[Ask]) -> list[Ask]:
        if core.settled or self._is_moot():
            return []
        width, cheap = self.table.lab.width(self.job), self.installed()
        asks = core.ask(width, running, cheap)
        if width > 2:
            return asks
        # An install keeps a small machine busy, so a second one at once only adds work.
        first = [] if running else asks[:1]
        return first + [ask for ask in asks[len(first) :] if ask.build in cheap]

    def launch(self, ask: Ask) -> tuple[bool, bool]:
        hangs = self.target.is_hang or any(timed_out(t.outcome) for t in self._runs(ask.build))
        return ask.plain, ask.plain and hangs

    def narrowing(self, core: Bisection, asks: Sequence[Ask]) -> tuple[int, int] | None:
        return core.bracket

    def matters(self, core: Bisection, ask: Ask) -> bool:
        return core.matters(ask)

    def likely_next(self, core: Bisection, running: dict[Probe, Ask]) -> list[int]:
        """The build that follows a pass and the one that follows a failure, if probes are slow."""
        seconds = [run.outcome.seconds for run in self._runs(len(self.span) - 1)]
        (probe, ask), *others = running.items()
        if others or probe.alone or min(seconds, default=0) < SLOW_PROBE:
            return []
        ends: tuple[Seen, Seen] = ("pass", "fail")
        return self._asked_by([core.tell([Told(ask.build, seen, ask.plain)]) for seen in ends])

    def _asked_by(self, futures: Sequence[Bisection]) -> list[int]:
        """The window's build that each of these cores would probe."""
        cheap = self.installed()
        return [self.span[ask.build] for future in futures for ask in future.ask(cheap=cheap)]

    # What the runs mean

    def _runs(self, at: int) -> list[ProbeRun]:
        return self.table.runs(self.job, self.span[at])

    def _shows(self, run: ProbeRun) -> bool:
        if id(run) not in self._shown:
            self._shown[id(run)] = self.target.find(run.outcome) is not None
        return self._shown[id(run)]

    def _other(self, run: ProbeRun) -> bool:
        outcome = run.outcome
        return outcome.status == "fail" and not self._shows(run) and not self._passes(run)

    def _passes(self, run: ProbeRun) -> bool:
        return self.target.passed(run.outcome)

    def _told(self) -> list[Told]:
        """Each run, as the core counts it.

        Another failure is no evidence, unless it is what the target turned from: a rival with
        neither a pass nor the target anywhere before it.
        """
        told: list[Told] = []
        rivals = FailureTarget(self._rivals + self._first_failure())
        passed = shown = False
        for at in range(len(self.span)):
            if not (runs := self._runs(at)):
                continue
            here = any(map(self._shows, runs))
            for run in runs:
                seen: Seen = "skip" if run.outcome.status == "skip" else "unclear"
                if self._shows(run):
                    seen = "fail"
                elif self._passes(run) or (
                    not passed and (here or not shown) and rivals.find(run.outcome)
                ):
                    seen = "pass"
                told.append(Told(at, seen, run.plain))
            shown = shown or here
            passed = passed or any(map(self._passes, runs))
        return told

    def _first_failure(self) -> tuple[Signature, ...]:
        """How the far end fails, or a build that lacks an API, which no older one will have."""
        if not self._finds_rivals:
            return ()
        first = next((i for i in self.span if not self.table.unavailable(i)), None)
        for at, index in enumerate(self.span):
            for run in filter(self._other, self._runs(at)):
                if index == first or (self.open_ended and lacks_api(run.outcome.signatures)):
                    return run.outcome.signatures
        return ()

    def _failures_just_before(self, answer: Answer) -> tuple[Signature, ...]:
        """What the target turned from, if no build before it passes: the last other failure."""
        if not self._finds_rivals or not answer.settled or answer.after is None:
            return ()
        earlier = [run for at in range(answer.after) for run in self._runs(at)]
        if any(map(self._passes, earlier)):
            return ()
        last = next(filter(self._other, reversed(earlier)), None)
        if last is None or FailureTarget(self._rivals + self._first_failure()).find(last.outcome):
            return ()
        return last.outcome.signatures

    def _rival_at(self, at: int) -> Signature | None:
        runs = self._runs(at)
        if any(map(self._passes, runs)):
            return None
        return next((s for t in runs if self._other(t) for s in t.outcome.signatures), None)


class FailureSymptom(Symptom):
    def __init__(self, result: SearchResult, signatures: Sequence[Signature]) -> None:
        self.job, self.signatures, self.repeats = result.job, signatures, result.is_flaky
        self._target, self._rival, self._known = result.target, result.rival, result.runs
        self._forwards = result.span[0] <= result.span[-1]
        self.is_fix = result.kind == "fix"
        self.is_mended_before = self._forwards and not result.rival

    def locate(self, table: Table) -> Located | Stop:
        span = range(table.size) if self._forwards else range(table.size)[::-1]
        rivals = [self._rival] if self._rival else []
        search = FailureSearch(
            table, self.job, self._target, span, known=self._known, rivals=rivals
        )
        try:
            result = search.run()
        finally:
            table.log.trail += table.trail(self.job, self._target)
        if not result.settled:
            raise table.lab.exhausted()
        if result.good is None or result.bad is None:
            return _why_not(table, result)
        old, new = sorted((result.good, result.bad))
        return Located(old, new, result.confidence)

    def _needs_run(self, table: Table, index: int, cold: bool) -> bool:
        runs = self._counted(table, index, cold)
        if table.unavailable(index) or self._end(table, index, cold):
            return False
        clear = sum(self._count(runs))
        return not runs or (bool(clear) and len(runs) - clear <= 2)

    def _start(self, table: Table, index: int, cold: bool) -> None:
        runs = table.log.every(self.job, table.build(index))
        may_hang = self._target.is_hang or any(timed_out(run.outcome) for run in runs)
        table.start(self.job, index, cold=cold, alone=may_hang)

    def _end(self, table: Table, index: int, cold: bool) -> End | None:
        count = self._count(self._counted(table, index, cold))
        bad = bool(count.fails) if any(count) else None
        if self.repeats:
            bad = is_bad(count, self._known, table.options.confidence)
        return None if bad is None else "after" if bad == self._forwards else "before"

    def _counted(self, table: Table, index: int, cold: bool) -> list[ProbeRun]:
        """The runs that count. A timeout does only if the probe ran alone."""
        return [
            run
            for run in table.runs(self.job, index)
            if (run.cold or not cold) and (run.probe.alone or not timed_out(run.outcome))
        ]

    def _count(self, runs: Sequence[ProbeRun]) -> Count:
        others = [run for run in runs if not self._target.find(run.outcome)]
        return Count(len(runs) - len(others), sum(map(self._is_good, others)))

    def _is_good(self, run: ProbeRun) -> bool:
        if self._rival:
            return FailureTarget((self._rival,)).find(run.outcome) is not None
        return self._target.passed(run.outcome)


def _why_not(table: Table, result: SearchResult) -> Stop:
    def no_evidence(index: int) -> str:
        outcomes = table.outcomes(result.job, index)
        return messages.gave_no_evidence(table.labels[index], table.unavailable(index), outcomes)

    near, far = result.span[-1], result.span[0]
    if result.bad is None and result.good is not None:
        if result.good == near:
            return messages.bad_end_passes(table.labels[near])
        return messages.none_fails(no_evidence(near))
    if result.bad == far:
        return messages.good_end_fails(table.labels[far])
    return messages.none_passes(no_evidence(far))
