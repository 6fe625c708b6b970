"""The loop of a reduction: try cuts side by side, keep the best script, and confirm it cold."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from packaging.utils import canonicalize_name

from torchbisect.investigate import messages
from torchbisect.investigate.reduction.baseline import Baseline, limit_after, profiled
from torchbisect.investigate.reduction.judge import Overtaken, Refused, Shown
from torchbisect.investigate.reduction.running import Tasks
from torchbisect.investigate.reduction.sides import Side
from torchbisect.model.errors import InfraError
from torchbisect.model.records import Frame, Reduced, Signature
from torchbisect.probes.probe_queue import CANDIDATE
from torchbisect.reduce import finishing, numbers
from torchbisect.reduce.facts import Facts
from torchbisect.reduce.script import SWITCH, Script
from torchbisect.reduce.shrinker import Attempt, Shrinker

LIKELY = 0.75  # the chance from which all of an attempt's sides start at once
OUT_OF_DATE = 0.85  # of the size that was last profiled
MOST_ERRORS = 5  # in a row
COLD_START = 8.0  # seconds, roughly, that a cold run takes beyond a warm one
MOST_CONFIRMED = 4  # scripts, ever further back
_PROFILE = "profile"
_ASSERTION = Signature(
    "", "exception", "AssertionError", "", frames=(Frame(CANDIDATE, "<module>"),)
)


class Scrubber(Protocol):
    def __call__(self, text: str) -> str: ...

    def python(self, source: str) -> str: ...


@dataclass(frozen=True)
class Wording:
    """What only the command knows of the script's heading."""

    file: str
    scrub: Scrubber
    packages: dict[str, str]  # the version of each on the bad side
    headline: Callable[[Signature], str]


class Reducer:
    def __init__(
        self,
        baseline: Baseline,
        wording: Wording,
        on_better: Callable[[Reduced, Sequence[str]], None],
    ) -> None:
        """`on_better` gets each smaller script, and the passes that made it."""
        self._judge, self._runner = baseline.judge, baseline.judge.runner
        self._lab, self._wording, self._on_better = self._runner.lab, wording, on_better
        self._good = baseline.good
        self._history = [baseline.shown]
        self._shrinker = Shrinker(
            baseline.shown.script,
            baseline.facts,
            baseline.vocabulary,
            keeps_numbers=bool(self._judge.kept),
        )
        self._profiled = baseline.shown.script
        self._errors = 0
        self.is_out_of_time = False
        on_better(self._draft(baseline.shown), ())

    # Shrinking

    def shrink(self) -> None:
        """Until no cut is left, or only the time to confirm the script is."""
        with Tasks(self._lab) as tasks:
            while not self._is_late():
                self._runner.timeout = limit_after(max(each.seconds for each in self._history[-3:]))
                self._fill(tasks)
                if not tasks:
                    if not self._shrinker.sweep_again():
                        return
                elif result := tasks.step():
                    self._take(*result)
        self.is_out_of_time = True

    def _fill(self, tasks: Tasks) -> None:
        shrinker, runner = self._shrinker, self._runner
        best = shrinker.best
        if best.size < OUT_OF_DATE * self._profiled.size:
            self._profile(tasks)
        width = self._lab.width(replace(runner.job, ranks=best.launch.ranks))
        while tasks.probes < width and (attempt := shrinker.next()):
            attempt = self._scrubbed(attempt)
            trial = self._judge.trial(
                attempt.script,
                keeps_numbers=not attempt.replaces_data,
                is_likely=attempt.chance > LIKELY and width > 1,
                is_overtaken=partial(shrinker.is_overtaken, attempt),
            )
            tasks.start(attempt, trial)
        if not tasks:
            self._profile(tasks)

    def _profile(self, tasks: Tasks) -> None:
        if _PROFILE not in tasks and self._profiled is not self._shrinker.best:
            self._profiled = self._shrinker.best
            tasks.start(_PROFILE, profiled(self._runner, self._profiled, self._good))

    def _scrubbed(self, attempt: Attempt) -> Attempt:
        """A script that goes alone must do so without its secrets and private paths."""
        script, scrub = attempt.script, self._wording.scrub
        if not script.launch.is_alone or attempt.base.launch.is_alone:
            return attempt
        script = finishing.with_strings_of(script, scrub.python(script.text))
        variables = tuple((name, scrub(text)) for name, text in script.launch.variables)
        return replace(
            attempt, script=replace(script, launch=script.launch._replace(variables=variables))
        )

    def _take(self, attempt: object, result: object) -> None:
        shrinker = self._shrinker
        if isinstance(result, Facts):
            if result.is_whole or not shrinker.facts.is_whole:
                shrinker.learn(result)
            return
        assert isinstance(attempt, Attempt)
        is_error = isinstance(result, Refused) and result.outcome.status == "error"
        self._errors = self._errors + 1 if is_error else 0
        if isinstance(result, Refused):
            if self._errors >= MOST_ERRORS:
                raise InfraError(
                    messages.errors(result.outcome.build.name, result.outcome.reason).text
                )
            shrinker.rejected(attempt, next((each.id for each in result.outcome.signatures), None))
        elif isinstance(result, Overtaken) or shrinker.is_overtaken(attempt):
            shrinker.promising(attempt)
        elif isinstance(result, Shown):
            shrinker.accepted(attempt, result.script)
            self._history.append(result)
            self._judge.kept = self._judge.kept and result
            self._on_better(self._draft(result), attempt.names)

    def _is_late(self) -> bool:
        lab, judge = self._lab, self._judge
        runs = len(judge.sides) * judge.runs
        rounds = math.ceil(
            runs / lab.width(replace(self._runner.job, ranks=self._shrinker.best.launch.ranks))
        )
        needed = (rounds + 1) * (2 * self._history[-1].seconds + COLD_START)
        budget = lab.settings.budget or math.inf
        return time.monotonic() - lab.context.began > budget - min(needed, budget / 3)

    # The result

    def confirmed(self) -> Reduced:
        """The smallest script that holds when launched cold, or else the smallest of all."""
        alone = [each for each in reversed(self._history) if each.script.launch.is_alone]
        for back in (2**n - 1 for n in range(MOST_CONFIRMED)):
            for shown in alone[back : back + 1]:
                self._lab.say(messages.CONFIRMING_SCRIPT)
                for script in self._endings(shown):
                    reduced = self._written(shown, script, is_confirmed=True)
                    judge = replace(
                        self._judge, signature=self._judge.signature or _ASSERTION, kept=None
                    )
                    task = judge.of_failure(script, reduced.script, cold=True, is_likely=True)
                    if isinstance(cold := self._runner.finish(task), Shown):
                        return replace(reduced, signature=cold.signature)
        return self._draft(self._history[-1])

    def _endings(self, shown: Shown) -> Iterator[Script]:
        """The script as it could be handed over, the best way first."""
        script = shown.script
        endings = [script]
        if shown.difference:
            endings = [numbers.against_good_value(script, shown.difference)]
            is_numeric = not isinstance(shown.difference.good, str)
            if (
                any(side.is_eager for side in self._judge.sides)
                and is_numeric
                and not script.launch.ranks
            ):
                endings.insert(0, numbers.against_eager(script, shown.difference))
        return map(finishing.with_variables_inside, endings)

    def _draft(self, shown: Shown) -> Reduced:
        *_, plainest = self._endings(shown)
        return self._written(shown, plainest, is_confirmed=False)

    def _written(self, shown: Shown, script: Script, *, is_confirmed: bool) -> Reduced:
        wording, (bad, *others) = self._wording, self._judge.sides
        ranks = script.launch.ranks
        command = (
            f"torchrun --nproc_per_node={ranks} {wording.file}"
            if ranks
            else f"python {wording.file}"
        )
        seen = wording.headline(shown.signature) if shown.signature else ""
        if shown.difference:
            seen = messages.value_differs(shown.difference.bad, shown.difference.good)
        reads = () if script.launch.is_alone else self._shrinker.facts.names_of("read")
        reduced = Reduced(
            script="",
            command=command,
            seen=wording.scrub(seen),
            fails=tuple(side.name for side in (bad, *others) if side.fails),
            passes=tuple(self._name_of(side) for side in others if not side.fails),
            is_alone=script.launch.is_alone,
            is_confirmed=is_confirmed,
            reads=tuple(map(wording.scrub, reads)),
            requires=self._requirements(script),
            ranks=ranks,
        )
        sentences = map(wording.scrub, messages.script_heading(reduced, bad.trial.base))
        code = finishing.formatted(wording.scrub.python(script.text))
        return replace(reduced, script=finishing.heading(sentences, reduced.requires) + code)

    def _name_of(self, side: Side) -> str:
        if not side.cell:
            return side.name
        return messages.with_the_switch(side.name, SWITCH, self._runner.ranks_of_cell)

    def _requirements(self, script: Script) -> tuple[str, ...]:
        """With any other package come all that the repro asks for, since one may need another."""
        imported, packages = finishing.other_packages(script), self._wording.packages
        asked = [need.name for need in self._runner.job.repro.requires] if imported else []
        names = dict.fromkeys([*map(canonicalize_name, sorted(imported)), *asked])
        return tuple(f"{name}=={packages[name]}" for name in names if name in packages)
