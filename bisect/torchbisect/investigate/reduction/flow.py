"""The loop of a reduction: try cuts side by side, and keep the best script that holds.

Nearly every cut that keeps the failure also passes on the good sides. So the loop goes on from such
a script at once, and runs the other sides only on every few. If one fails there, it goes back.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from torchbisect.investigate.explain.case_lab import raise_if_error
from torchbisect.investigate.reduction.baseline import Baseline, limit_after, profiled
from torchbisect.investigate.reduction.judge import Refused, Shown, has_same_numbers
from torchbisect.investigate.reduction.results import Writer
from torchbisect.investigate.reduction.running import Tasks
from torchbisect.model.records import Reduced
from torchbisect.reduce.facts import Facts
from torchbisect.reduce.script import Script
from torchbisect.reduce.shrinker import Attempt, Shrinker

OUT_OF_DATE = 0.85  # of the size that was last profiled
MOST_UNVERIFIED = 4  # scripts, each cut from the one before
LEAP = 0.6  # of the verified size, below which a script is verified at once
MOST_ERRORS = 5  # in a row
COLD_START = 8.0  # seconds, roughly, that a cold run takes beyond a warm one
_PROFILING, _VERIFYING = "profiling", "verifying"


class Step(NamedTuple):
    attempt: Attempt
    shown: Shown


class Reducer:
    def __init__(
        self,
        baseline: Baseline,
        writer: Writer,
        on_better: Callable[[Reduced, Sequence[str]], None],
    ) -> None:
        """`on_better` gets each smaller script that holds on every side, with its passes."""
        self._judge, self._runner, self._good = baseline.judge, baseline.judge.runner, baseline.good
        self._lab, self._writer, self._on_better = self._runner.lab, writer, on_better
        script = baseline.script
        self._shrinker = Shrinker(
            script, baseline.facts, baseline.vocabulary, keeps_numbers=self._judge.keeps_numbers
        )
        self._verified = [baseline.shown]
        self._steps: list[Step] = []  # since then
        self._checked = 0  # how many of those the running verification covers
        self._wrong: tuple[int, Refused] | None = None  # the first that is known not to hold
        self._stride = 2
        self._abandoned: set[Script] = set()
        self._profiled = script
        self._errors = 0
        self.is_out_of_time = False
        on_better(writer.draft(baseline.shown, baseline.facts), ())

    def reduced(self) -> Reduced:
        """When no cut is left, or only the time to confirm the script is."""
        with Tasks(self._lab) as tasks:
            while self._goes_on(tasks):
                if result := tasks.step():
                    self._take(*result)
        scripts = [*self._verified, *(step.shown for step in self._steps if not self._wrong)]
        confirmed = self._writer.confirmed(scripts)
        return confirmed or self._writer.draft(self._verified[-1], self._shrinker.facts)

    # What to run

    def _goes_on(self, tasks: Tasks) -> bool:
        self.is_out_of_time = self._is_late()
        while not self.is_out_of_time:
            self._runner.timeout = limit_after(max(each.seconds for each in self._verified[-3:]))
            self._fill(tasks)
            if tasks:
                return True
            if not self._shrinker.sweep_again():
                break
        return False

    def _fill(self, tasks: Tasks) -> None:
        best = self._shrinker.best
        is_due = (
            len(self._steps) >= self._stride or best.size < LEAP * self._verified[-1].script.size
        )
        if is_due or self._wrong:
            self._verify(tasks)
        if self._wrong:
            return
        if best.size < OUT_OF_DATE * self._profiled.size:
            self._profile(tasks)
        while tasks.probes < self._width and (attempt := self._shrinker.next()):
            if attempt.script.is_alone and not best.is_alone:
                attempt = replace(attempt, script=self._writer.scrubbed(attempt.script))
            tasks.start(attempt, self._judge.screen(attempt.script))
        if not tasks:
            self._verify(tasks)
            self._profile(tasks)

    def _verify(self, tasks: Tasks) -> None:
        """The latest script. After one that does not hold, the one halfway to that."""
        if self._steps and _VERIFYING not in tasks:
            self._checked = (self._wrong[0] + 1) // 2 if self._wrong else len(self._steps)
            tasks.start(_VERIFYING, self._judge.verify(self._steps[self._checked - 1].shown))

    def _profile(self, tasks: Tasks) -> None:
        if _PROFILING not in tasks and self._profiled is not self._shrinker.best:
            self._profiled = self._shrinker.best
            tasks.start(_PROFILING, profiled(self._runner, self._profiled, self._good))

    @property
    def _width(self) -> int:
        launch = self._shrinker.best.launch
        return self._lab.width(replace(self._runner.job, ranks=launch.ranks))

    def _is_late(self) -> bool:
        lab, judge = self._lab, self._judge
        rounds = math.ceil(len(judge.sides) * judge.runs / self._width)
        needed = (rounds + 1) * (2 * self._verified[-1].seconds + COLD_START)
        budget = lab.settings.budget or math.inf
        return time.monotonic() - lab.context.began > budget - min(needed, budget / 3)

    # What came of it

    def _take(self, name: object, result: object) -> None:
        if isinstance(result, Facts):
            is_usable = result.is_whole or not self._shrinker.facts.is_whole
            if not is_usable:  # it ran on a good side, so that is likely to fail too
                self._stride = 1
            elif self._profiled not in self._abandoned:
                self._shrinker.learn(result)
            return
        assert isinstance(result, Shown | Refused)
        is_error = isinstance(result, Refused) and result.outcome.status == "error"
        self._errors = self._errors + 1 if is_error else 0
        if isinstance(result, Refused) and self._errors >= MOST_ERRORS:
            raise_if_error(result.outcome)
        if isinstance(name, Attempt):
            self._take_screened(name, result)
        else:
            self._take_verified(result)

    def _take_screened(self, attempt: Attempt, result: Shown | Refused) -> None:
        shrinker = self._shrinker
        if attempt.base in self._abandoned:
            shrinker.withdrawn(attempt)
        elif isinstance(result, Refused):
            shrinker.rejected(attempt, _error_of(result))
        elif self._judge.keeps_numbers and not self._keeps_numbers(attempt, result):
            shrinker.rejected(attempt)
        elif self._wrong or shrinker.is_overtaken(attempt):
            shrinker.promising(attempt)
        else:
            shrinker.accepted(attempt, result.script)
            self._steps.append(Step(attempt, result))

    def _keeps_numbers(self, attempt: Attempt, shown: Shown) -> bool:
        earlier = (*self._verified, *(step.shown for step in self._steps))
        base = next(each for each in earlier if each.script is attempt.base)
        return attempt.replaces_data or has_same_numbers(shown, base)

    def _take_verified(self, result: Shown | Refused) -> None:
        if isinstance(result, Refused):
            self._wrong, self._stride = (self._checked - 1, result), 1
        else:
            done, self._steps = self._steps[: self._checked], self._steps[self._checked :]
            self._verified += [*(step.shown for step in done[:-1]), result]
            passes = dict.fromkeys(name for step in done for name in step.attempt.names)
            self._on_better(self._writer.draft(result, self._shrinker.facts), list(passes))
            if self._wrong:
                self._wrong = self._wrong[0] - self._checked, self._wrong[1]
            else:
                self._stride = min(self._stride + 1, MOST_UNVERIFIED)
        if self._wrong and self._wrong[0] == 0:
            self._go_back(self._wrong[1])

    def _go_back(self, refusal: Refused) -> None:
        """To the last script that holds. The first step from there is what failed."""
        self._abandoned.update(step.shown.script for step in self._steps)
        self._shrinker.go_back(self._verified[-1].script)
        self._shrinker.rejected(self._steps[0].attempt, _error_of(refusal))
        self._steps, self._wrong = [], None


def _error_of(refusal: Refused) -> str | None:
    return next((signature.id for signature in refusal.outcome.signatures), None)
