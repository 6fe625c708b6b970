"""One search among the lines of two builds. It has an answer at every moment, if cut short."""

import gc
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace

from torchbisect.git import paths
from torchbisect.investigate import messages
from torchbisect.investigate.explain.case import Case
from torchbisect.investigate.explain.case_lab import CUTTING_SHORT, CaseLab
from torchbisect.investigate.explain.lines import answer, proving
from torchbisect.investigate.explain.lines.answer import Lines
from torchbisect.investigate.explain.lines.edit_search import EditSearch, Group, differences_of
from torchbisect.investigate.explain.lines.minimise import Cut, Cutter
from torchbisect.investigate.explain.lines.study import (
    COLD_START,
    Study,
    read_runs,
    record_ends,
    recorded,
    study_of,
)
from torchbisect.investigate.explain.lines.tester import LineTester
from torchbisect.investigate.lab import OutOfTurnError
from torchbisect.lines import first_divergence
from torchbisect.lines.candidates import Candidates
from torchbisect.lines.differences import Difference, Pair, Scope
from torchbisect.lines.editing import Editor
from torchbisect.lines.origins import marks_of
from torchbisect.model.builds import Build
from torchbisect.model.records import Outcome, Parting, Stop

# What the cutting leaves for the proof: probes, and cold launches' worth of time
PROVING_PROBES, PROVING_RUNS = 24, 4
MOST_UNTRIED = 1 / 3  # of the differences that ran, for the change to be called native


def search(
    case: Case, lab: CaseLab, ends: Pair[Build], limit: AbstractContextManager[float | None]
) -> Lines | Stop:
    """The lines, or the suspects. A `Stop` says why they could not be looked for."""
    begun = None
    try:
        with limit as deadline, ExitStack() as stack:
            if isinstance(recorded_ends := record_ends(lab, ends), Stop):
                return recorded_ends
            # The collector would walk the syntax trees again and again, and double their cost.
            gc.disable()
            stack.callback(gc.enable)
            begun = LineSearch(lab, study_of(case, lab, ends, recorded_ends, stack), deadline)
            gc.freeze()
            gc.enable()
            stack.callback(gc.unfreeze)
            return begun.run()
    except OutOfTurnError:
        stop = messages.LINES_TIME_SPENT
    except CUTTING_SHORT as error:
        stop = lab.stop_for(error)
    return begun.so_far(stop) if begun else Lines(stop)


class LineSearch:
    def __init__(self, lab: CaseLab, study: Study, deadline: float | None) -> None:
        # Files cannot be laid over an interpreter, so then the older build takes the edits.
        base = 0 if study.ends[1].interpreter else 1
        self._lab, self._study, self._deadline = lab, study, deadline
        self._tester = LineTester(lab, study, Editor(study.evidence.comparison, base))
        self._candidates = Candidates(study.evidence, self._tester.editor)
        self._search = EditSearch(self._candidates, self._tester, study.trial_seconds)
        self._lead: Sequence[Difference] = ()
        self._doubt = ""  # what the lead lacks
        self._proven: Lines | None = None

    def run(self) -> Lines:
        tester = self._tester
        self._lab.say(messages.trying_differences(len(self._candidates.scores)))
        cutter = Cutter(self._candidates, tester.editor, tester, self._has_room)
        for group in self._leads():
            self._lead, self._doubt = differences_of(group), messages.NOT_CONFIRMED_COLD
            cut = cutter.cut(self._lead)
            self._lead = cut.chosen = self._in_order(cut.chosen)
            if not tester.confirms(cut.chosen, cut.guessing):
                self._doubt = messages.NOT_CONFIRMED
            elif self._may_be_damage(cut):
                self._doubt = messages.does_not_mend(tester.other.base)
            elif tester.editor.base:
                return self._proof(cut, cutter)
            else:
                self._doubt = messages.NO_UNDO_ON_INTERPRETER
                return self.so_far(messages.GIVE_ITS_WHEEL)
        self._proven = self.so_far(_no_python_cause(self._search, self._candidates))
        return replace(self._proven, parting=_where_runs_part(self._lab, self._study))

    def so_far(self, stop: Stop) -> Lines:
        if self._proven:
            return replace(self._proven, stop=stop if stop.code == "budget" else self._proven.stop)
        tester = self._tester
        why = messages.unproven_lead(tester.base, self._doubt, undone=bool(tester.editor.base))
        found = answer.suspects(self._search, self._lead, why)
        return Lines(stop, suspects=tuple(found.values()), marks=tuple(sorted(marks_of(found))))

    def _leads(self) -> Iterator[Group]:
        yield from self._search.leads()
        with self._tester.exact():
            yield from self._search.last_leads()

    def _may_be_damage(self, cut: Cut) -> bool:
        """Half of any rewrite can bring back a wrong answer or a hang. Then the redo must tell.

        An error that torch itself raises, in the same words, is not so easily come by.
        """
        old, symptom = self._study.outcomes[0], self._lab.symptom
        if not self._tester.editor.base or not (symptom.is_fix or old.status == "fail"):
            return False
        verdict = self._tester.on_other_build(cut.chosen, cut.guessing)
        raised = (s.frames[-1].file for s in old.signatures if s.kind == "exception" and s.frames)
        is_telling = any(map(paths.is_python, raised))
        return verdict == "stays" or (verdict == "breaks" and not is_telling)

    def _proof(self, cut: Cut, cutter: Cutter) -> Lines:
        tester, change = self._tester, self._study.change
        self._proven = proving.undone(tester, change, cut)
        with tester.exact():
            self._proven = proving.undone(tester, change, replace(cut, causes=cutter.causes(cut)))
        self._proven = proving.redone(tester, change, cut, self._proven)
        return proving.on_far_end(tester, change, cut, self._proven)

    def _in_order(self, chosen: Sequence[Difference]) -> list[Difference]:
        """The function with the most evidence first, as the others often follow from it."""
        points, shares = self._candidates.points, defaultdict[Scope, float](float)
        for each in chosen:
            shares[each.parts[1].scope] += 2 ** points(each)
        return sorted(chosen, key=lambda each: (-shares[each.parts[1].scope], -points(each)))

    def _has_room(self) -> bool:
        study = self._study
        if self._lab.probes_left(self._lab.job) <= PROVING_PROBES + 2 * self._tester.width:
            return False
        cold = COLD_START + max(outcome.seconds for outcome in study.outcomes)
        return self._deadline is None or time.monotonic() + PROVING_RUNS * cold < self._deadline


# When no edit flips the result


def _no_python_cause(edits: EditSearch, candidates: Candidates) -> Stop:
    ran = {c.differences[0] for c in edits.ranked if len(c.differences) == 1}
    untried = len(ran - edits.cleared())
    if untried <= MOST_UNTRIED * len(ran):
        return messages.probably_native(len(ran) - untried, len(candidates.files_left_out))
    return messages.native_or_untried(untried, len(ran))


def _where_runs_part(lab: CaseLab, study: Study) -> Parting | None:
    """The first operator that differs, or else the first line."""
    wanted = [
        (recorded(lab.job, plain.timeout, "operators"), end)
        for plain, end in zip(study.recorded_jobs, study.ends, strict=True)
    ]
    (before, old), (after, new) = read_runs(lab, wanted, first_divergence.read_operators)
    # A dispatch mode can hide the change, as when Dynamo will not compile under one.
    if old and new and all(map(_is_alike, (before, after), study.outcomes)):
        [(_, again)] = read_runs(lab, wanted[:1], first_divergence.read_operators, attempt=1)
        if found := first_divergence.first_operator(old, again or {}, new):
            return found
    return first_divergence.first_line_apart(study.evidence)


def _is_alike(one: Outcome, another: Outcome) -> bool:
    types = [{signature.type for signature in each.signatures} for each in (one, another)]
    return one.status == another.status and types[0] == types[1]
