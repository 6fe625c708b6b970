"""One search among the lines of two builds. It has an answer at every moment, if cut short."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torchbisect.git import paths
from torchbisect.investigate.levels.line import answer, no_python_cause, proving
from torchbisect.investigate.levels.line.answer import Answer
from torchbisect.investigate.levels.line.edit_search import EditSearch, Group, differences_of
from torchbisect.investigate.levels.line.lab import Lab
from torchbisect.investigate.levels.line.minimise import Cut, Cutter
from torchbisect.investigate.levels.line.study import Study
from torchbisect.lines.candidates import Candidates
from torchbisect.lines.differences import Difference, Scope
from torchbisect.lines.editing import Editor
from torchbisect.lines.origins import marks_of
from torchbisect.model.records import Stop
from torchbisect.model.words import count

# What the cutting leaves for the proof: probes, and cold launches' worth of time
PROVING_PROBES, PROVING_RUNS = 24, 4
COLD_START = 10  # seconds


class LineSearch:
    def __init__(self, study: Study, deadline: float | None) -> None:
        # Files cannot be laid over an interpreter, so then the older build takes the edits.
        base = 0 if study.ends[1].interpreter else 1
        self._study, self._deadline = study, deadline
        self._lab = Lab(study, Editor(study.evidence.comparison, base))
        self._candidates = Candidates(study.evidence, self._lab.editor)
        self._search = EditSearch(self._candidates, self._lab)
        self._lead: Sequence[Difference] = ()
        self._doubt = ""  # what the lead lacks
        self._proven: Answer | None = None

    def run(self) -> Answer:
        lab, narrowing = self._lab, self._study.narrowing
        ran = count(len(self._candidates.scores), "difference")
        narrowing.say(f"trying the {ran} in the Python that the repro runs, the likeliest first")
        cutter = Cutter(self._candidates, lab.editor, lab, self._has_room)
        for group in self._leads():
            self._lead, self._doubt = differences_of(group), "that was not confirmed cold"
            cut = cutter.cut(self._lead)
            self._lead = cut.chosen = self._in_order(cut.chosen)
            if not lab.confirms(cut.chosen, cut.guessing):
                self._doubt = "further runs did not confirm it"
            elif self._may_be_damage(cut):
                self._doubt = f"the same change does not mend {lab.other.base.name}"
            elif lab.editor.base:
                return self._proof(cut, cutter)
            else:
                self._doubt = "it cannot be undone on an interpreter"
                why = "an interpreter is used as it is; give its wheel to have these lines undone"
                return self.so_far(Stop("no_evidence", why))
        found = self.so_far(no_python_cause.verdict(self._search))
        self._proven = found
        return replace(found, parting=no_python_cause.where_runs_part(self._study))

    def so_far(self, stop: Stop) -> Answer:
        if self._proven:
            return replace(self._proven, stop=stop if stop.code == "budget" else self._proven.stop)
        verb = "undoing it on" if self._lab.editor.base else "adding it to"
        why = f"{verb} {self._lab.base.name} changes the result, but {self._doubt}"
        found = answer.suspects(self._search, self._lead, why)
        return Answer(stop, suspects=tuple(found.values()), marks=tuple(sorted(marks_of(found))))

    def _leads(self) -> Iterator[Group]:
        yield from self._search.leads()
        with self._lab.exact():
            yield from self._search.last_leads()

    def _may_be_damage(self, cut: Cut) -> bool:
        """Half of any rewrite can bring back a wrong answer or a hang. Then the redo must tell.

        An error that torch itself raises, in the same words, is not so easily come by.
        """
        old, symptom = self._study.outcomes[0], self._study.narrowing.bracket.symptom
        if not self._lab.editor.base or not (symptom.is_fix or old.status == "fail"):
            return False
        verdict = self._lab.on_other_build(cut.chosen, cut.guessing)
        raised = (s.frames[-1].file for s in old.signatures if s.kind == "exception" and s.frames)
        is_telling = any(map(paths.is_python, raised))
        return verdict == "stays" or (verdict == "breaks" and not is_telling)

    def _proof(self, cut: Cut, cutter: Cutter) -> Answer:
        lab = self._lab
        self._proven = proving.undone(lab, cut)
        with lab.exact():
            self._proven = proving.undone(lab, replace(cut, causes=cutter.causes(cut)))
        self._proven = proving.redone(lab, cut, self._proven)
        return proving.on_far_end(lab, cut, self._proven, may_install=self._deadline is None)

    def _in_order(self, chosen: Sequence[Difference]) -> list[Difference]:
        """The function with the most evidence first, as the others often follow from it."""
        points, shares = self._candidates.points, defaultdict[Scope, float](float)
        for each in chosen:
            shares[each.parts[1].scope] += 2 ** points(each)
        return sorted(chosen, key=lambda each: (-shares[each.parts[1].scope], -points(each)))

    def _has_room(self) -> bool:
        study = self._study
        if study.narrowing.trials.probes_left(study.job) <= PROVING_PROBES + 2 * self._lab.width:
            return False
        cold = COLD_START + max(outcome.seconds for outcome in study.outcomes)
        return self._deadline is None or time.monotonic() + PROVING_RUNS * cold < self._deadline
