"""One failure of one job, followed along a line: the loop between the core and the lab."""

from collections.abc import Sequence
from dataclasses import dataclass

from torchbisect.investigate.ledger import Trial
from torchbisect.investigate.line import Line
from torchbisect.investigate.targets import FailureTarget, lacks_api, timed_out
from torchbisect.model.plans import Job, Probe
from torchbisect.model.records import FindingKind, Signature
from torchbisect.search.bisection import Answer, Bisection
from torchbisect.search.evidence import Ask, Seen, Told
from torchbisect.search.posterior import NO_RUNS, Count

SLOW_PROBE = 120  # seconds, from which installing both possible next builds pays


@dataclass(frozen=True)
class SearchResult:
    """How a hunt ended. `sound` and `broken` are positions in the line."""

    job: Job
    target: FailureTarget
    span: Sequence[int]
    good: int | None
    bad: int | None
    confidence: float
    settled: bool
    runs: Count  # on broken builds
    rival: Signature | None  # how the sound build fails, if it does

    @property
    def located(self) -> bool:
        return self.settled and self.good is not None and self.bad is not None

    @property
    def kind(self) -> FindingKind:
        if not self.settled:
            return "inconclusive"
        if self.bad is None:
            return "inconclusive" if self.good is None else "no_failure"
        if self.good is None:
            return "always_failing"
        if self.rival:
            return "changed"
        return "regression" if self.good < self.bad else "fix"


class FailureSearch:
    def __init__(
        self,
        line: Line,
        job: Job,
        target: FailureTarget,
        span: Sequence[int],
        *,
        open_ended: bool = False,
        known: Count = NO_RUNS,
        rivals: Sequence[Signature] | None = None,
        spent: int = 0,
    ) -> None:
        """`span` runs from the end that should be sound to the one that should be broken.

        `rivals` are the other failures that count as sound. By default they are found on the way.
        """
        self.line, self.job, self.target, self.span = line, job, target, span
        self.open_ended, self.known = open_ended, known
        self._budget = line.context.options.max_probes - spent
        self._rivals, self._finds_rivals = tuple(rivals or ()), rivals is None
        self._gaps = line.gaps(span)
        self._pending: dict[Probe, Ask] = {}
        self._shown: dict[int, bool] = {}
        self._announced: tuple[int, int] | None = None

    def run(self) -> SearchResult:
        self.line.recall(self.job, self.span)
        core = self._drive()
        while rivals := self._failures_just_before(core.answer):
            self._rivals += rivals
            core = self._drive()
        if core.evidence.distrusts_fast:
            self.line.ledger.cold_only.add(self.job)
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
            core.bad_runs,
            None if answer.before is None else self._rival_at(answer.before),
        )

    def expect_good_start(self) -> None:
        """Install what comes next if the span's first build, which is yet to run, is sound."""
        if not self._trials(0):
            future = self._core().tell([Told(0, "pass", True)])
            self.line.prefetch(self.job, [self.span[0], *self._asked_next([future])])

    def _drive(self) -> Bisection:
        ledger = self.line.ledger
        while True:
            core = self._core()
            self._announce(core)
            for probe, ask in list(self._pending.items()):
                if not core.matters(ask):
                    ledger.cancel(probe)
                    del self._pending[probe]
            asks = [] if ledger.out_of_time else self._choose(core)
            # A build turns out unavailable, or has stored runs, only when it is first opened.
            if self.line.open(self.job, *(self.span[ask.build] for ask in asks)):
                continue
            for ask in asks:
                self._start(ask)
            if not self._pending:
                return core
            self._look_ahead(core)
            for probe in ledger.collect():
                self._pending.pop(probe, None)

    def _choose(self, core: Bisection) -> list[Ask]:
        if core.settled:
            return []
        width = self.line.context.prober.width(self.job)
        cheap = self._installed()
        asks = core.ask(width, list(self._pending.values()), cheap)
        if width > 2:
            return asks
        # An install keeps a small machine busy, so a second one at once only adds work.
        alone = asks[:1] if not self._pending else []
        return alone + [ask for ask in asks[len(alone) :] if ask.build in cheap]

    def _installed(self) -> set[int]:
        return {at for at, i in enumerate(self.span) if self.line.is_installed(self.job, i)}

    def _start(self, ask: Ask) -> None:
        index = self.span[ask.build]
        hangs = any(signature.kind == "timeout" for signature in self.target.signatures)
        hangs = hangs or any(map(timed_out, self.line.outcomes(self.job, index)))
        if probe := self.line.start(self.job, index, cold=ask.plain, alone=ask.plain and hangs):
            self._pending[probe] = ask

    def _look_ahead(self, core: Bisection) -> None:
        seconds = [t.outcome.seconds for t in self._trials(len(self.span) - 1)]
        if len(self._pending) > 1 or min(seconds, default=0) < SLOW_PROBE:
            return
        ((probe, ask),) = self._pending.items()
        futures = [core.tell([Told(ask.build, seen, ask.plain)]) for seen in ("pass", "fail")]
        if not probe.alone:
            self.line.prefetch(self.job, self._asked_next(futures))

    def _asked_next(self, futures: Sequence[Bisection]) -> list[int]:
        """The position in the line that each would probe."""
        cheap = self._installed()
        return [self.span[ask.build] for future in futures for ask in future.ask(cheap=cheap)]

    def _announce(self, core: Bisection) -> None:
        if (bracket := core.bracket) and bracket != self._announced:
            self._announced = bracket
            old, new = sorted(self.span[at] for at in bracket)
            labels = self.line.labels
            self.line.context.progress.narrowed(self.job, labels[old], labels[new], new - old - 1)

    # What the runs mean

    def _trials(self, at: int) -> list[Trial]:
        return self.line.trials(self.job, self.span[at])

    def _shows(self, trial: Trial) -> bool:
        if id(trial) not in self._shown:
            self._shown[id(trial)] = self.target.find(trial.outcome) is not None
        return self._shown[id(trial)]

    def _other(self, trial: Trial) -> bool:
        outcome = trial.outcome
        return outcome.status == "fail" and not self._shows(trial) and not self._passes(trial)

    def _passes(self, trial: Trial) -> bool:
        return self.target.passed(trial.outcome)

    def _core(self) -> Bisection:
        options = self.line.context.options
        everything = (trial for at in range(len(self.span)) for trial in self._trials(at))
        free = sum(trial.outcome.cached for trial in everything)
        unavailable = (at for at, index in enumerate(self.span) if self.line.unavailable(index))
        return Bisection(
            self._gaps,
            options.confidence,
            self._budget + free,
            self.open_ended,
            frozenset(unavailable),
            self.known,
            tuple(self._told()),
        )

    def _told(self) -> list[Told]:
        """Another failure is no evidence, unless it is what the target turned from.

        That needs a rival with neither a pass nor the target anywhere before it.
        """
        told: list[Told] = []
        rivals = FailureTarget(self._rivals + self._first_failure())
        passed = shown = False
        for at in range(len(self.span)):
            trials = self._trials(at)
            here = any(map(self._shows, trials))
            for trial in trials:
                seen: Seen = "skip" if trial.outcome.status == "skip" else "unclear"
                if self._shows(trial):
                    seen = "fail"
                elif self._passes(trial) or (
                    not passed and (here or not shown) and rivals.find(trial.outcome)
                ):
                    seen = "pass"
                told.append(Told(at, seen, trial.plain))
            shown = shown or here
            passed = passed or any(map(self._passes, trials))
        return told

    def _first_failure(self) -> tuple[Signature, ...]:
        """How the far end fails. A missing API is as good: nothing older will have it."""
        if not self._finds_rivals:
            return ()
        first = next((i for i in self.span if not self.line.unavailable(i)), None)
        for at, index in enumerate(self.span):
            for trial in filter(self._other, self._trials(at)):
                if index == first or (self.open_ended and lacks_api(trial.outcome.signatures)):
                    return trial.outcome.signatures
        return ()

    def _failures_just_before(self, answer: Answer) -> tuple[Signature, ...]:
        """With no pass before the target, what it turned from is the last other failure."""
        if not self._finds_rivals or not answer.settled or answer.after is None:
            return ()
        earlier = [trial for at in range(answer.after) for trial in self._trials(at)]
        if any(map(self._passes, earlier)):
            return ()
        last = next(filter(self._other, reversed(earlier)), None)
        if last is None or FailureTarget(self._rivals + self._first_failure()).find(last.outcome):
            return ()
        return last.outcome.signatures

    def _rival_at(self, at: int) -> Signature | None:
        trials = self._trials(at)
        if any(map(self._passes, trials)):
            return None
        return next((s for t in trials if self._other(t) for s in t.outcome.signatures), None)
