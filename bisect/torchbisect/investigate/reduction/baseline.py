"""From a finding to its uncut script: one file that shows it, with its sides and what it does."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torchbisect.failures import signatures
from torchbisect.failures.signatures.identity import traits
from torchbisect.investigate import messages
from torchbisect.investigate.explain.case_lab import raise_if_error
from torchbisect.investigate.lab import Lab, Trial
from torchbisect.investigate.reduction import program as programs
from torchbisect.investigate.reduction import sides
from torchbisect.investigate.reduction.judge import (
    Judge,
    Refused,
    Shown,
    is_own_check,
    is_same_failure,
    runs_for,
    statements_in,
)
from torchbisect.investigate.reduction.running import Runner, Task, recorded
from torchbisect.investigate.reduction.sides import Problem, Side
from torchbisect.model.errors import InfraError, UsageError
from torchbisect.model.records import Finding, Frame, Outcome, Signature
from torchbisect.reduce import numbers
from torchbisect.reduce.facts import (
    Facts,
    Instrumented,
    Vocabulary,
    words_in_code,
    words_in_settings,
)
from torchbisect.reduce.gather import MAIN, Gathered, gather
from torchbisect.reduce.script import Launch, Script, invoked


class Baseline(NamedTuple):
    shown: Shown
    judge: Judge
    good: Side  # the one of its sides that was chosen as such
    facts: Facts
    vocabulary: Vocabulary
    lines: int  # of the modules that were gathered
    notes: Sequence[str]

    @property
    def script(self) -> Script:
        return self.shown.script


def profiled(runner: Runner, script: Script, good: Side) -> Task[Facts]:
    """What the script does on the good side's build, without the compiler, in each cell."""
    instrumented = Instrumented(script.tree)
    cells = [Side("", Trial(good.trial.base)), *([good] if good.cell else [])]
    outcomes = yield [runner.probe(instrumented.text, script.launch, side) for side in cells]
    facts = instrumented.facts(*([events for _, events in recorded(o)] for o in outcomes))
    return replace(facts, is_whole=outcomes[-1].status == "pass")


def _run(runner: Runner, text: str, launch: Launch, on: Sequence[Side]) -> Task[list[Outcome]]:
    """Raises InfraError."""
    outcomes = yield [runner.probe(text, launch, side) for side in on]
    for outcome in outcomes:
        raise_if_error(outcome)
    return outcomes


@dataclass
class Preparation:
    lab: Lab
    problem: Problem
    read: programs.Read
    inherited: dict[str, str]

    def __post_init__(self) -> None:
        """Raises UsageError if the job is not one Python program."""
        job = self.problem.bad.job
        self._program = programs.program_of(job, self.problem.test, self.read)
        self._invocation = programs.invocation_of(job, self.inherited)
        self._runner = Runner(self.lab, job, self._program.folder)
        self._bad = sides.bad_side(self.problem)
        self._notes: list[str] = []

    def baseline(self) -> Baseline:
        """Raises UsageError if no one script shows the finding and has a good side."""
        options = list(sides.good_sides(self.lab, self.problem))
        if not options:
            raise UsageError(messages.NO_GOOD_SIDE)
        self.lab.say(messages.GATHERING)
        gathered, lines = self._gathered(options[0])
        guards = list(sides.undoing_sides(self.lab, self.problem))
        refusals = []
        while options:
            good = options.pop(0)
            found = self._with_good_side(gathered, good, guards)
            if isinstance(found, Side):  # a better one
                options.insert(0, found)
            elif isinstance(found, Refused):
                refusals.append(found)
            else:
                return self._confined(*found, good, lines)
        raise UsageError(messages.not_shown(refusals[0].side.name, refusals[0].outcome))

    def _gathered(self, good: Side) -> tuple[Gathered, int]:
        runner, program, imported = self._runner, self._program, []
        for job in filter(None, (self.problem.bad.job, good.cell)):
            invocation = programs.invocation_of(job, self.inherited)
            text, side = program.surveying(invocation.arguments), Side("", Trial(good.trial.base))
            [outcome] = runner.finish(_run(runner, text, invocation.launch, [side]))
            events = (event for _, own in recorded(outcome) for event in own)
            imported += [event[1:] for event in events if event[0] == "module"]
        sources = programs.own_sources(runner.job, imported, self.read, self.lab.options.package)
        sources[MAIN] = program.main
        texts = (each.text for each in sources.values())
        lines = sum(bool(line.strip()) for text in texts for line in text.splitlines())
        try:
            return gather(sources), lines
        except SyntaxError as error:
            raise UsageError(messages.cannot_parse(str(error))) from None

    def _with_good_side(
        self, gathered: Gathered, good: Side, guards: Sequence[Side]
    ) -> tuple[Shown, Judge, Facts] | Refused | Side:
        runner, finding = self._runner, self.problem.finding
        other = programs.invocation_of(good.cell, self.inherited) if good.cell else None
        script = invoked(gathered.tree, self._invocation, other)
        pointed_at = ((frame.file.rpartition("/")[2], frame.line) for frame in _frames(finding))
        hints = frozenset(filter(None, map(gathered.places.get, pointed_at)))
        script = replace(script, hints=hints)
        runner.uncut, runner.ranks_of_cell = script.tree, other.ranks if other else None
        eager = [sides.eager_side(self.problem)] if script.may_compile and not good.is_eager else []
        if self.problem.signature:
            return self._of_failure(script, good, guards, eager if good.cell else [])
        return self._of_numbers(script, good, guards, eager)

    def _of_failure(
        self, script: Script, good: Side, guards: Sequence[Side], eager: Sequence[Side]
    ) -> tuple[Shown, Judge, Facts] | Refused | Side:
        runner, finding, wanted = self._runner, self.problem.finding, self.problem.signature
        assert wanted
        runner.hangs = wanted.kind == "timeout"
        others = [good, *guards, *eager]
        on = others if runner.hangs else [*others, self._bad]  # a hang's limit is not known yet
        tasks: list[Task[object]] = [profiled(runner, script, good)]
        tasks.append(_run(runner, script.text, script.launch, on))
        facts, outcomes = runner.finish_all(tasks)
        assert isinstance(facts, Facts) and isinstance(outcomes, list)
        ran: dict[Side, Outcome] = dict(zip(others, outcomes, strict=False))
        if eager and ran[eager[0]].status == "pass":
            return eager[0]
        if ran[good].status != "pass":
            return Refused(good, ran[good])
        if runner.hangs:
            runner.timeout = limit_after(ran[good].seconds)
        runs = runs_for(finding, self.lab.options.confidence)
        seen = self._failure_of(script, wanted, runs)
        if is_own_check(seen):
            script = replace(script, check=statements_in(seen, script, script.text)[-1])

        def holds(guard: Side) -> bool:
            if ran[guard].status == "pass":
                return not guard.fails or runs > 1  # a flaky failure may need more runs
            return guard.fails

        holding = self._holding(guards, holds)
        is_own = is_own_check(seen) or seen.kind == "exit"
        keeps_numbers = is_own and good.cell is not None
        judge = Judge(runner, [self._bad, good, *holding], seen, runs, keeps_numbers=keeps_numbers)
        verdict = runner.finish(judge.whole(script))
        return (verdict, judge, facts) if isinstance(verdict, Shown) else verdict

    def _failure_of(self, script: Script, wanted: Signature, runs: int) -> Signature:
        """As the one file shows it. Raises UsageError."""
        for attempt in range(runs):
            probe = self._runner.probe(script.text, script.launch, self._bad, attempt)
            [outcome] = self.lab.run([probe])
            for seen in outcome.signatures:
                if signatures.same(seen, wanted) or _is_same_but_for_the_file(seen, wanted):
                    return seen
        raise UsageError(messages.not_shown(self._bad.name, outcome))

    def _of_numbers(
        self, script: Script, good: Side, guards: Sequence[Side], eager: Sequence[Side]
    ) -> tuple[Shown, Judge, Facts] | Refused | Side:
        runner = self._runner
        script = numbers.with_room_for_result(script)
        facts = runner.finish(profiled(runner, script, good))
        sights = numbers.sights(script, facts)
        watched = numbers.watching(script, sights)
        on = [self._bad, good, *eager, *guards]
        probes = [runner.probe(watched.text, script.launch, side) for side in on]
        again = runner.probe(watched.text, script.launch, good, 1)
        *outcomes, repeat = self.lab.run([*probes, again])
        ran = dict(zip(on, outcomes, strict=True))
        if spoiled := [side for side in on[:2] if ran[side].status != "pass"]:
            return Refused(spoiled[0], ran[spoiled[0]])
        read = {side: numbers.readings_of(recorded(outcome)) for side, outcome in ran.items()}
        steady = [read[good], numbers.readings_of(recorded(repeat))]
        choose = numbers.last_to_differ if good.cell else numbers.first_to_differ
        if (index := choose(read[self._bad], steady)) is None:
            raise UsageError(messages.NO_VALUE_DIFFERS)

        def agrees(side: Side) -> bool:
            own = {key: values for key, values in read[self._bad].items() if key[0] == index}
            return numbers.first_to_differ(own, [*steady, read[side]]) is not None

        references = [side for side in eager if agrees(side)]
        if references and good.cell:
            return references[0]
        holding = self._holding(guards, lambda side: agrees(side) != side.fails)
        judge = Judge(runner, [self._bad, *references, good, *holding], None)
        verdict = runner.finish(judge.whole(numbers.comparing(script, sights[index])))
        if not (isinstance(verdict, Shown) and verdict.difference):
            raise UsageError(messages.NO_VALUE_DIFFERS)
        gap = numbers.gap(verdict.difference.bad, verdict.difference.good)
        return verdict, replace(judge, first_gap=gap, keeps_numbers=good.cell is not None), facts

    def _holding(self, guards: Sequence[Side], holds: Callable[[Side], bool]) -> list[Side]:
        """Those that say of the uncut script what they said of the repro. The rest get a note."""
        holding = list(filter(holds, guards))
        self._notes = [messages.guard_does_not_hold(g.name) for g in guards if g not in holding]
        return holding

    def _confined(
        self, shown: Shown, judge: Judge, facts: Facts, good: Side, lines: int
    ) -> Baseline:
        """From here on, no script may do more than this one did."""
        runner, (job, build), script = self._runner, self.problem.bad, shown.script
        runner.programs, runner.data = tuple(facts.names_of("start")), tuple(facts.names_of("read"))
        [empty] = runner.finish(_run(runner, "pass\n", Launch(is_alone=True), [self._bad]))
        if empty.status != "pass":
            raise InfraError(messages.cannot_confine(empty))
        files = (job.repro.workdir / name for name in facts.names_of("read"))
        given = [*self._invocation.arguments, *script.launch.environment().values()]
        given += script.launch.environment(is_failing=False).values()
        texts = [*programs.settings_among(files, self.read), *given, build.device]
        words = words_in_code(script.tree) | words_in_settings(texts) | set(given)
        # What a library calls a batch's keys is known from the keywords that it gives `forward`.
        for call in facts.calls.values():
            words.update(re.findall(r"(\w+)=", call.arguments))
        vocabulary = Vocabulary(words, facts.names_of("write"))
        return Baseline(shown, judge, good, facts, vocabulary, lines, self._notes)


def limit_after(seconds: float) -> float:
    """For a script that is like one which took so long. A cut may have made it hang."""
    return float(round(2.5 * seconds + 6))


def _frames(finding: Finding | None) -> list[Frame]:
    """The job's own lines that the finding points at."""
    if finding is None:
        return []
    compiler, tensor = finding.diagnosis.compiler, finding.parting and finding.parting.tensor
    frames = [frame for step in (compiler.steps if compiler else ()) for frame in step.frames]
    return [*frames, *(tensor.frames if tensor else ())]


def _is_same_but_for_the_file(seen: Signature, wanted: Signature) -> bool:
    """Gathering rewrites a check's line, and pytest had rewritten its message."""
    places = [traits(each).place for each in (seen, wanted)]
    is_there = len({place and place.function for place in places}) == 1
    return is_same_failure(seen, wanted) and (is_there or not is_own_check(wanted))
