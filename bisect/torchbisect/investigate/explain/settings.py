"""The level that searches the settings which the failing run reads, for a line to paste."""

from collections.abc import Iterator, Sequence

from torchbisect.compiler import candidates
from torchbisect.compiler.activity import Activity, Setting, Shortcut, shortcut
from torchbisect.failures.printed import Difference, differences_between, output_of
from torchbisect.investigate import messages
from torchbisect.investigate.explain.case import Case
from torchbisect.investigate.explain.case_lab import CaseLab
from torchbisect.investigate.explain.compiler_trials import CompilerTrials
from torchbisect.investigate.explain.results import Note, Result, RuledOut
from torchbisect.investigate.explain.workarounds import in_job, mends_all, where_it_holds
from torchbisect.investigate.lab import OutOfProbesError, Trial
from torchbisect.model.plans import Job
from torchbisect.model.records import Workaround
from torchbisect.search.delta import separate_sets

PROBES_AFTER = 30  # for the search among later releases
REFERENCE_RUNS = 3  # to learn what varies in the output


def find_setting(case: Case, lab: CaseLab) -> Iterator[Result]:
    """Settings with which it passes, up to the first that mends every cell."""
    if lab.symptom.is_timed:  # it could be quicker by leaving out any work at all
        return
    trials = CompilerTrials(case, lab)
    try:
        with lab.holding_back(0 if case.has_good_side else PROBES_AFTER):
            seen = lab.behaves_like(trials.as_it_is())
            if run := trials.activity(trials.as_it_is()):
                search = SettingSearch(case, trials, run)
                if seen == "after":
                    yield from search.results()
                elif seen and run.backends:
                    yield from search.proven(candidates.UNCACHED)
    except OutOfProbesError:
        yield Note(messages.SETTINGS_OUT_OF_PROBES)


class SettingSearch:
    def __init__(self, case: Case, trials: CompilerTrials, run: Activity) -> None:
        self._case, self._trials, self._lab, self._run = case, trials, trials.lab, run
        self._cleared: set[Setting] = set()
        self._shortcuts: dict[Setting, Shortcut] = {}
        self._slow: list[Setting] = []  # by themselves, they outlasted a hasty trial
        self._is_done = False

    def results(self) -> Iterator[Result]:
        compiler, lab = self._case.answer.diagnosis.compiler, self._lab
        steps = (*compiler.steps, *compiler.by_fusion) if compiler else ()
        files = {step.place.file for step in steps if step.place}
        if not (groups := candidates.setting_groups(self._run, lab.symptom.signatures, files)):
            return
        lab.say(messages.trying_settings(sum(map(len, groups))))
        for settings in self._sets(groups):
            yield from self.proven(settings)
            if self._is_done:
                return
        yield RuledOut(messages.settings_ruled_out(len(self._cleared), sum(map(len, groups))))
        if self._shortcuts:
            yield Note(messages.no_answers({s.name: how for s, how in self._shortcuts.items()}))

    def proven(self, settings: Sequence[Setting]) -> Iterator[Result]:
        """The line that sets these, with the cells that it mends."""
        trials, lab = self._trials, self._lab
        spelled = ((line, trials.pasting(line)) for line in candidates.spellings(settings))
        # A line that cannot run gives no evidence, and then the other spelling is tried.
        told = ((line, t, end) for line, t in spelled if (end := lab.behaves_like(t, cold=True)))
        line, trial, end = next(told, (candidates.spellings(settings)[0], None, None))
        if not trial or end != "before":
            yield Note(messages.not_when_pasted(line))
        elif wrong := self._unlike_eager(settings):
            assert wrong.old and wrong.new
            yield Note(messages.unlike_eager(line, wrong.new.line.text, wrong.old.line.text))
        else:
            yield from self._in_every_cell(line, trial, settings)

    def _in_every_cell(
        self, line: str, trial: Trial, settings: Sequence[Setting]
    ) -> Iterator[Result]:
        def in_cell(job: Job, trial: Trial) -> Trial:
            return trial if job is self._lab.job else in_job(job, trial)

        def is_fair(job: Job, mended: Trial) -> bool:
            failing = in_cell(job, self._trials.as_it_is())
            self._lab.behaves_like(failing)
            runs = self._trials.activity(mended), self._trials.activity(failing)
            signatures = self._lab.symptom.signatures
            return bool(runs[0] and runs[1] and not shortcut(runs[0], runs[1], signatures))

        own = next(filter(None, (self._run.assigned.get(each.name) for each in settings)), None)
        workaround, found = Workaround("setting", line, replaces=own), []
        for result in where_it_holds(
            self._case, self._lab, workaround, lambda job: in_cell(job, trial), is_fair
        ):
            found.append(result)
            yield result
        self._is_done = mends_all(self._case, found)

    def _sets(self, groups: Sequence[Sequence[Setting]]) -> Iterator[Sequence[Setting]]:
        trials = self._trials
        for settings in separate_sets(groups, self._mend, width=trials.width):
            if trials.is_steady(trials.hasty(trials.forcing(settings))):
                yield settings
        # A job that used to stop early may only have gone on to its end.
        for setting in self._slow:
            trial = trials.forcing([setting])
            is_good = self._lab.behaves_like(trial) == "before"
            if is_good and self._is_fair(trial, [setting]) and trials.is_steady(trial):
                yield [setting]

    def _mend(self, subsets: list[tuple[Setting, ...]]) -> list[bool | None]:
        hasty = [self._trials.hasty(self._trials.forcing(settings)) for settings in subsets]
        seen = self._trials.mend(hasty)
        for at, (settings, trial) in enumerate(zip(subsets, hasty, strict=True)):
            if seen[at] is False:
                self._cleared.update(settings)
            elif seen[at] and not self._is_fair(trial, settings):
                seen[at] = None
            elif len(settings) == 1 and self._trials.outlasted(trial):
                self._slow += settings
        return seen

    def _is_fair(self, trial: Trial, settings: Sequence[Setting]) -> bool:
        run = self._trials.activity(trial)
        how = shortcut(run, self._run, self._lab.symptom.signatures) if run else "compiles less"
        if how and len(settings) == 1:
            self._shortcuts[settings[0]] = how
        return not how

    def _unlike_eager(self, settings: Sequence[Setting]) -> Difference | None:
        """The first line that it prints otherwise than without the compiler.

        That is no reference if the failing run differed from it too, as dropout makes it.
        """
        trials, lab = self._trials, self._lab
        eager, mended = trials.as_it_is("eager"), trials.hasty(trials.forcing(settings))

        def first_changed(trial: Trial) -> Difference | None:
            old, new = ([output_of(o) for o in lab.outcomes(t) if o.log] for t in (eager, trial))
            found = differences_between(old, new) if old and new else []
            return next((d for d in found if d.size == "real" and d.old and d.new), None)

        for runs in (1, REFERENCE_RUNS):
            if lab.each_behaves_like([eager, mended], runs=runs) != ["before", "before"]:
                return None
            if not first_changed(mended):
                return None
        return None if first_changed(Trial(trials.bad)) else first_changed(mended)
