"""The levels inside `torch.compile`: the first stage that fails, and the steps that it needs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from torchbisect.compiler import candidates
from torchbisect.compiler.activity import Activity
from torchbisect.investigate import messages
from torchbisect.investigate.explain.case import Case
from torchbisect.investigate.explain.case_lab import CaseLab
from torchbisect.investigate.explain.compiler_trials import CompilerTrials
from torchbisect.investigate.explain.results import Compiles, Note, Result, RuledOut
from torchbisect.model.records import InCompiler
from torchbisect.search.delta import separate_sets
from torchbisect_workers.inside.compiler.protocol import Stage

Steps = tuple[str, ...]


def find_stage(case: Case, lab: CaseLab) -> Iterator[Result]:
    """The first stage at which the failure shows, if every compile of the job ends there."""
    trials = CompilerTrials(case, lab)
    shows = lab.behaves_like(trials.as_it_is()) == "after"
    if not (run := trials.activity(trials.as_it_is())):
        yield Note(messages.COMPILER_NOT_RECORDED)
        return
    earlier, first = candidates.stages_before(run)
    if not run.backends:
        yield RuledOut(messages.NEVER_COMPILES)
        return
    if not shows:
        yield Note(messages.NOT_WHILE_WATCHED)
        return
    ends = lab.each_behaves_like([trials.as_it_is(stage) for stage in earlier])
    if "after" in ends:
        at = ends.index("after")
        first, earlier, ends = earlier[at], earlier[:at], ends[:at]
    passing = [stage for stage, end in zip(earlier, ends, strict=True) if end == "before"]
    proof = {trials.as_it_is(stage): "before" for stage in passing[-1:]}
    if stage := _early(first, run):
        proof[trials.as_it_is(stage)] = "after"
    if lab.each_behaves_like(list(proof), cold=True) != list(proof.values()):
        yield Note(messages.STAGE_UNCONFIRMED)
        return
    yield Compiles(InCompiler(first))
    if unclear := earlier[earlier.index(passing[-1]) + 1 :] if passing else earlier:
        yield Note(messages.stages_told_nothing(unclear))
    if first == "eager":
        yield RuledOut(messages.FAILS_UNCOMPILED)


def _early(stage: str, run: Activity) -> Stage | None:
    """The stage, unless it is the last that the job's own backend has."""
    return next((each for each in candidates.stages_before(run)[0] if each == stage), None)


def find_steps(case: Case, lab: CaseLab) -> Iterator[Result]:
    """The least set of steps without which it passes, and then a second such set."""
    trials, found = CompilerTrials(case, lab), case.answer.diagnosis.compiler
    whole = trials.activity(trials.as_it_is())
    if not (found and whole) or found.stage == "eager":
        return
    stage = _early(found.stage, whole)
    search = StepSearch(trials, stage, trials.activity(trials.as_it_is(stage)) or whole)
    for names in search.sets():
        steps = tuple(map(search.run.step, names))
        if search.only_changes_fusion(names):
            found = replace(found, by_fusion=found.by_fusion or steps)
        elif not search.holds(names):
            continue
        elif found.steps:
            yield Compiles(replace(found, other_steps=steps))
            return
        else:
            found, search.has_cause = replace(found, steps=steps), True
            if stage and lab.behaves_like(trials.without(names, None)) != "before":
                yield Note(messages.only_up_to(stage))
        yield Compiles(found)
    if search.run.places and not (found.steps or found.by_fusion):
        yield RuledOut(messages.steps_ruled_out(len(search.cleared), len(search.run.places)))


class StepSearch:
    def __init__(self, trials: CompilerTrials, stage: Stage | None, run: Activity) -> None:
        self._trials, self._stage, self.run = trials, stage, run
        self.cleared: set[str] = set()  # it fails without them too
        self.has_cause = False
        self._is_by_fusion = False

    def sets(self) -> Iterator[Steps]:
        run = self.run
        if run.places:
            self._trials.lab.say(messages.trying_steps(len(run.places)))
        yield from self._among(candidates.step_groups(run))
        # What is left says less, so it is tried only if nothing else is found.
        if not self.has_cause and not self._is_by_fusion:
            yield from self._among([candidates.outer_passes(run), candidates.fusions(run)])
        if not self.has_cause and not self._is_by_fusion:  # it may take steps of several kinds
            yield from self._among([[name for name in run.places if name in self.cleared]])

    def only_changes_fusion(self, steps: Steps) -> bool:
        """Whether it also passes with these steps, as long as their operators are not fused."""
        fusions = candidates.fusions_like(steps, self.run)
        is_by_fusion = bool(fusions and self._mend([tuple(fusions)])[0])
        self._is_by_fusion |= is_by_fusion
        return is_by_fusion

    def holds(self, steps: Steps) -> bool:
        trials, trial = self._trials, self._trials.without(steps, self._stage)
        is_steady = trials.is_steady(trials.hasty(trial))
        return is_steady and trials.lab.behaves_like(trial, cold=True) == "before"

    def _among(self, groups: Sequence[Sequence[str]]) -> Iterator[Steps]:
        return separate_sets(list(filter(None, groups)), self._mend, width=self._trials.width)

    def _mend(self, subsets: list[Steps]) -> list[bool | None]:
        trials = self._trials
        seen = trials.mend([trials.hasty(trials.without(s, self._stage)) for s in subsets])
        for steps, mends in zip(subsets, seen, strict=True):
            if mends is False:
                self.cleared.update(steps)
        # A second set is not worth the halving of groups that break the run.
        return [bool(mends) for mends in seen] if self.has_cause else seen
