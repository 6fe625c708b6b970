"""Runs the repro on one build with some of the other build's lines applied."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

from torchbisect.investigate import messages
from torchbisect.investigate.change import ENDS, End
from torchbisect.investigate.edits import Files
from torchbisect.investigate.explain.case_lab import (
    DOUBTING_REPEATS,
    REPEATS,
    CaseLab,
    raise_if_error,
)
from torchbisect.investigate.explain.lines.edit_search import Result, Verdict
from torchbisect.investigate.explain.lines.study import Study, built_in_control, record
from torchbisect.investigate.lab import Trial
from torchbisect.investigate.table import Table
from torchbisect.lines import swaps
from torchbisect.lines.differences import Difference
from torchbisect.lines.editing import Editor
from torchbisect.lines.recordings import avoidance
from torchbisect.lines.sources import Source
from torchbisect.model.builds import Build, Window
from torchbisect.model.words import count

# Python ends with the name that is missing, as in "'A' object has no attribute 'b'".
_QUOTED = re.compile(r"'(\w+)'")


@dataclass
class LineTester:
    lab: CaseLab
    study: Study
    editor: Editor
    in_memory: bool = True  # quick, but blind to a function's effect during the import
    _repeats: int = REPEATS

    @property
    def base(self) -> Build:
        return self.study.ends[self.editor.base]

    @property
    def wanted(self) -> End:
        return ENDS[self.editor.donor]

    @property
    def width(self) -> int:
        return self.lab.width(self.lab.job)

    @cached_property
    def other(self) -> "LineTester":
        return LineTester(self.lab, self.study, Editor(self.editor.comparison, self.editor.donor))

    def files(self, chosen: Sequence[Difference], guessing: bool) -> dict[str, bytes]:
        return self.editor.files(self.editor.edit(chosen, guessing=guessing))

    def results(
        self, edits: Sequence[Sequence[Difference]], *, guessing: bool = True
    ) -> list[Result]:
        symptom, builds = self.study.short_timeout, [self._build(edit, guessing) for edit in edits]
        distinct = tuple(dict.fromkeys(filter(None, builds)))
        table = Table(self.lab, Window(distinct))
        seen = dict(zip(distinct, symptom.read(table, not self.in_memory), strict=True))

        def result(build: Build | None) -> Result:
            if build and seen[build]:
                return Result("flips" if seen[build] == self.wanted else "stays")
            runs = table.log.every(symptom.job, build) if build else []
            if runs:
                raise_if_error(runs[-1].outcome)
            if not (runs and runs[-1].outcome.signatures):
                return Result("breaks")
            failure = runs[-1].outcome.signatures[0]
            frames = tuple((frame.file, frame.function) for frame in reversed(failure.frames))
            return Result("breaks", frames, frozenset(_QUOTED.findall(failure.message)[-1:]))

        return list(map(result, builds))

    def avoidance(self, edit: Sequence[Difference], *, guessing: bool = True) -> str | None:
        """An edit that also turns the other build round is the cause, whatever else it skips.

        That matters where one end stops early, and so shows little of what a whole run does.
        """
        how = self._left_out(edit, guessing)
        return None if how and self.on_other_build(edit, guessing) == "flips" else how

    def on_other_build(self, edit: Sequence[Difference], guessing: bool) -> Verdict:
        """What the same change, made the other way round, does there. A flip is confirmed cold."""
        other, made = self.other, list(self.editor.edit(edit, guessing=guessing).made)
        if other.base.interpreter:
            return "breaks"
        verdict = other.results([made])[0].verdict
        if verdict == "flips" and (other._left_out(made, True) or not other.confirms(made, True)):
            return "breaks"
        return verdict

    def confirms(self, edit: Sequence[Difference], guessing: bool) -> bool:
        """Whether the edit gives the other end's result again and again, and in a cold overlay."""
        symptom, build = self.study.short_timeout, self._build(edit, guessing)
        assert build
        if not symptom.repeats:  # else each trial has been repeated
            table = Table(self.lab, Window((build,)))
            for runs in (min(1 + self.width, self._repeats), self._repeats):
                if symptom.read(table, not self.in_memory, runs) != [self.wanted]:
                    self._repeats = DOUBTING_REPEATS
                    return False
        label = messages.with_the_lines(self.base, undone=bool(self.editor.base))
        trial = Trial(self.base, (Files(self.files(edit, guessing)),), label, as_is=True)
        return self.lab.behaves_like(trial, cold=True) == self.wanted

    @contextmanager
    def exact(self) -> Iterator[None]:
        """Inside the block, each edit is a real overlay, launched cold."""
        before, self.in_memory = self.in_memory, False
        try:
            yield
        finally:
            self.in_memory = before

    def _left_out(self, edit: Sequence[Difference], guessing: bool) -> str | None:
        study, build = self.study, self._build(edit, guessing)
        assert build
        job = study.recorded_jobs[self.editor.donor]
        [run] = record(self.lab, [(job, build)])
        raise_if_error(run.outcome)
        if run.recording is None:
            return messages.EDIT_NOT_RECORDED
        return avoidance(run.recording, study.evidence.runs, lambda: self._ordinary_errors)

    @cached_property
    def _ordinary_errors(self) -> Collection[str]:
        """The built-in control's, since a passing cell may have graph breaks."""
        control = built_in_control(self.lab.job, self.editor.comparison.paths)
        [run] = record(self.lab, [(control, self.base)])
        return run.recording.raised if run.recording else ()

    def _build(self, chosen: Sequence[Difference], guessing: bool) -> Build | None:
        """None if the edit is no Python."""
        edit = self.editor.edit(chosen, guessing=guessing)
        new = [Source(*item) for item in self.editor.files(edit).items()]
        if not all(source.tree or source.is_data for source in new):
            return None
        files, steps = {source.path: source.text for source in new}, None
        # A Python that the repro starts imports the files on disk.
        evidence = self.study.evidence
        in_children = (path for run in evidence.runs for path in run.in_children)
        is_swappable = files.keys().isdisjoint(in_children) and Files.can_swap(files)
        if self.in_memory and is_swappable and not any(map(evidence.only_at_import, chosen)):
            steps = {source.path: swaps.steps(self.original(source.path), source) for source in new}
        donor = self.study.ends[self.editor.donor]
        label = messages.with_(self.base, count(len(edit.made), "piece"), donor.name)
        return self.lab.build(Trial(self.base, (Files(files, steps),), label, as_is=True))

    def original(self, path: str) -> Source | None:
        """The base build's file."""
        return self.editor.comparison.sources[self.editor.base](path)
