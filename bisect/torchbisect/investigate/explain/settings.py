"""The level that searches the settings which the failing run reads, for a line to paste."""

from collections.abc import Iterator, Sequence

from torchbisect.compiler import candidates
from torchbisect.compiler.activity import Activity, Setting, Shortcut, shortcut
from torchbisect.failures.printed import differences_between, output_of
from torchbisect.investigate import messages
from torchbisect.investigate.explain.case import Case
from torchbisect.investigate.explain.case_lab import CaseLab
from torchbisect.investigate.explain.compiler_trials import CompilerTrials, GroupSearch
from torchbisect.investigate.explain.results import Note, Result, RuledOut
from torchbisect.investigate.explain.workarounds import Proof, in_job
from torchbisect.investigate.lab import OutOfProbesError, Trial
from torchbisect.investigate.targets import crashed
from torchbisect.model.plans import Job
from torchbisect.model.records import Workaround

PROBES_AFTER = 30  # for the search among later releases
REFERENCE_RUNS = 3  # to learn what varies in the output


def find_setting(case: Case, lab: CaseLab) -> Iterator[Result]:
    """Settings with which it passes, up to the first that mends every cell."""
    if lab.symptom.is_timed:  # it could be quicker by leaving out any work at all
        return
    trials = CompilerTrials(case, lab)
    try:
        with lab.holding_back(PROBES_AFTER):
            end, run = trials.watched()
            if run and end == "after":
                yield from SettingSearch(case, trials, run).results()
            elif run and run.backends and end and lab.is_steadily_good(trials.as_it_is()):
                yield from SettingSearch(case, trials, run).proven(candidates.UNCACHED)
    except OutOfProbesError:
        yield Note(messages.SETTINGS_OUT_OF_PROBES)


class SettingSearch:
    def __init__(self, case: Case, trials: CompilerTrials, run: Activity) -> None:
        self._case, self._trials, self._lab, self._run = case, trials, trials.lab, run
        self._shortcuts: dict[str, Shortcut] = {}  # by the names of the settings that take one
        self._is_done = False

    def results(self) -> Iterator[Result]:
        compiler, lab = self._case.answer.compiler, self._lab
        steps = (*compiler.steps, *compiler.by_fusion) if compiler else ()
        files = {step.place.file for step in steps if step.place}
        if not (groups := candidates.setting_groups(self._run, lab.symptom.signatures, files)):
            return
        total = sum(map(len, groups))
        lab.say(messages.trying_settings(total))
        search = GroupSearch[Setting](self._trials, self._trials.forcing, self._is_fair)
        for settings in search.among(groups):
            yield from self.proven(settings)
            if self._is_done:
                return
        yield RuledOut(messages.settings_ruled_out(len(search.cleared), total))
        if self._shortcuts:
            yield Note(messages.no_answers(self._shortcuts))

    def proven(self, settings: Sequence[Setting]) -> Iterator[Result]:
        """The line that sets these, with the cells that it mends."""
        for line in candidates.spellings(settings):
            trial = self._trials.pasting(line)
            if end := self._lab.behaves_like(trial, cold=True):  # else the line may not have run
                break
        if end != "before":
            yield Note(messages.not_when_pasted(line))
            return
        if printed := self._unlike_eager(trial):
            # Dropout and half precision give other numbers than eager does, with or without it.
            is_new = not self._unlike_eager(self._trials.as_it_is())
            yield Note(messages.unlike_eager(line, *printed, is_offered=not is_new))
            if is_new:
                return
        own = next(filter(None, (self._run.assigned.get(each.name) for each in settings)), None)
        proof = Proof(self._case, self._lab, Workaround("setting", line, replaces=own))
        yield from proof.in_each_cell(lambda job: in_job(job, trial), self._is_fair_in)
        self._is_done = proof.is_whole

    def _is_fair(self, trial: Trial, settings: Sequence[Setting]) -> bool:
        how = self._shortcut(trial, self._trials.as_it_is())
        if how and len(settings) == 1:
            self._shortcuts[settings[0].name] = how
        return not how

    def _is_fair_in(self, job: Job, trial: Trial) -> bool:
        failing = in_job(job, self._trials.as_it_is())
        self._lab.behaves_like(failing)
        return not self._shortcut(trial, failing)

    def _shortcut(self, trial: Trial, failing: Trial) -> Shortcut | None:
        run, reference = map(self._trials.activity, (trial, failing))
        if run is None or reference is None:
            return "compiles less"
        is_own_check = not any(map(crashed, self._lab.outcomes(failing)))
        return shortcut(run, reference, self._lab.symptom.signatures, is_own_check=is_own_check)

    def _unlike_eager(self, trial: Trial) -> tuple[str, str] | None:
        """The first line that it prints otherwise than without the compiler, and that one."""
        lab, eager = self._lab, self._trials.as_it_is("eager")
        for runs in (1, REFERENCE_RUNS):
            if lab.each_behaves_like([eager, trial], runs=runs)[0] != "before":
                return None
            old, new = ([output_of(o) for o in lab.outcomes(t) if o.log] for t in (eager, trial))
            found = differences_between(old, new) if old and new else []
            changed = [each.lines for each in found if each.size == "real" and each.lines]
            if not changed:
                return None
        eagers, own = changed[0]
        return own.text, eagers.text
