"""The levels inside `torch.compile`: the first stage that fails, and the steps that it needs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from torchbisect.compiler import candidates
from torchbisect.compiler.activity import Activity, falls_back
from torchbisect.investigate import messages
from torchbisect.investigate.explain.case import Case
from torchbisect.investigate.explain.case_lab import CaseLab
from torchbisect.investigate.explain.compiler_trials import CompilerTrials, GroupSearch
from torchbisect.investigate.explain.results import Compiles, Note, Result, RuledOut
from torchbisect.investigate.lab import Trial
from torchbisect.model.records import InCompiler
from torchbisect_workers.inside.compiler.protocol import CompilerStage

Steps = tuple[str, ...]


def find_stage(case: Case, lab: CaseLab) -> Iterator[Result]:
    """The first stage at which the failure shows, if every compile of the job ends there."""
    trials = CompilerTrials(case, lab)
    end, run = trials.watched()
    if run is None:
        yield Note(messages.COMPILER_NOT_RECORDED)
    elif not run.backends:
        yield RuledOut(messages.NEVER_COMPILES)
    elif end != "after":
        yield Note(messages.NOT_WHILE_WATCHED)
    else:
        yield from _first_stage(trials, run)


def _first_stage(trials: CompilerTrials, run: Activity) -> Iterator[Result]:
    lab, (earlier, first) = trials.lab, candidates.stages_before(run)
    ends = lab.each_behaves_like([trials.as_it_is(stage) for stage in earlier])
    if "after" in ends:
        at = ends.index("after")
        first, earlier, ends = earlier[at], earlier[:at], ends[:at]
    passing = [
        stage
        for stage, end in zip(earlier, ends, strict=True)
        if end == "before" and (stage == "eager" or _compiles(trials, trials.as_it_is(stage), run))
    ]
    if earlier and not passing:  # so the compiler may only word the job's own error anew
        yield Note(messages.no_stage_passes(lab.outcomes(trials.as_it_is("eager"))))
        return
    proof = {trials.as_it_is(stage): "before" for stage in passing[-1:]}
    is_steady = all(map(lab.is_steadily_good, proof))
    if stage := _early(first, run):
        proof[trials.as_it_is(stage)] = "after"
    if not is_steady or lab.each_behaves_like(list(proof), cold=True) != list(proof.values()):
        yield Note(messages.STAGE_UNCONFIRMED)
        return
    yield Compiles(InCompiler(first))
    if unclear := earlier[earlier.index(passing[-1]) + 1 :] if passing else []:
        yield Note(messages.stages_told_nothing(unclear))
    if first == "eager":
        yield RuledOut(messages.FAILS_UNCOMPILED)


def _early(stage: str, run: Activity) -> CompilerStage | None:
    """The stage, unless it is the last that the job's own backend has."""
    return next((each for each in candidates.stages_before(run)[0] if each == stage), None)


def _compiles(trials: CompilerTrials, trial: Trial, failing: Activity) -> bool:
    """Whether a trial that passes has compiled the same code. A job may suppress errors."""
    run = trials.activity(trial)
    return run is not None and not falls_back(run, failing, trials.signatures)


def find_steps(case: Case, lab: CaseLab) -> Iterator[Result]:
    """The least set of steps without which it passes, and then a second such set."""
    trials, found = CompilerTrials(case, lab), case.answer.compiler
    whole = trials.activity(trials.as_it_is())
    if not (found and whole) or found.stage == "eager":
        return
    stage = _early(found.stage, whole)
    listing = trials.without((), stage)
    if lab.behaves_like(listing) != "after":  # a new release may have changed a way in
        lab.require_no_error(listing)
        yield Note(messages.NOT_WHILE_LISTED)
    elif (run := trials.activity(listing)) and run.places:
        yield from StepSearch(trials, stage, run, found).results()


class StepSearch:
    def __init__(
        self, trials: CompilerTrials, stage: CompilerStage | None, run: Activity, found: InCompiler
    ) -> None:
        self._trials, self._lab, self._stage, self._run = trials, trials.lab, stage, run
        self._found = found
        self._search = GroupSearch[str](
            trials, self._without, lambda trial, _: _compiles(trials, trial, run)
        )

    def results(self) -> Iterator[Result]:
        lab, run = self._lab, self._run
        lab.say(messages.trying_steps(len(run.places)))
        for names in self._sets():
            is_by_fusion = self._only_changes_fusion(names)
            if is_by_fusion is None:
                yield Note(messages.may_be_fusion(names))
            elif is_by_fusion and self._found.by_fusion:
                continue
            elif lab.behaves_like(self._without(names), cold=True) == "before":
                yield from self._take(names, is_by_fusion)
            if self._found.other_steps:
                return
        if not self._has_any():
            yield RuledOut(messages.steps_ruled_out(len(self._search.cleared), len(run.places)))

    def _take(self, names: Steps, is_by_fusion: bool) -> Iterator[Result]:
        steps, found = tuple(map(self._run.step, names)), self._found
        if is_by_fusion:
            self._found = replace(found, by_fusion=steps)
        elif found.steps:
            self._found = replace(found, other_steps=steps)
        else:
            self._found = replace(found, steps=steps)
            self._search.halves = False  # a second set is not worth that
        yield Compiles(self._found)
        early = self._stage if self._found.steps and not found.steps else None
        if early and self._lab.behaves_like(self._trials.without(names, None)) != "before":
            yield Note(messages.only_up_to(early))

    def _sets(self) -> Iterator[Steps]:
        run, search = self._run, self._search
        yield from search.among(candidates.step_groups(run))
        # What is left says less, so it is tried only if nothing else is found.
        if not self._has_any():
            yield from search.among([candidates.outer_passes(run), candidates.fusions(run)])
        if not self._has_any():  # it may take steps of several kinds
            yield from search.among([[name for name in run.places if name in search.cleared]])

    def _has_any(self) -> bool:
        return bool(self._found.steps or self._found.by_fusion)

    def _only_changes_fusion(self, steps: Steps) -> bool | None:
        """Whether it also passes with these steps, as long as their operators are not fused."""
        if not (fusions := candidates.fusions_like(steps, self._run)):
            return False
        return self._trials.mend([self._without(fusions)])[0]

    def _without(self, steps: Sequence[str]) -> Trial:
        return self._trials.without(steps, self._stage)
