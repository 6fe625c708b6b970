"""The edits that are worth a trial, at every size."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from torchbisect.lines.differences import Difference
from torchbisect.lines.editing import Editor
from torchbisect.lines.evidence import Evidence
from torchbisect.lines.ranking import Score, score
from torchbisect.lines.syntax import Definition, Function, bound_by
from torchbisect.plumbing.grouping import grouped

Size = Literal["statement", "import", "function", "file"]
WEIGHED = 300  # of the likeliest, for which it is worked out what they need


@dataclass(frozen=True, eq=False)
class Candidate:
    size: Size  # a class counts as a file
    differences: tuple[Difference, ...]  # the likeliest first
    score: Score


class Candidates:
    def __init__(self, evidence: Evidence, editor: Editor) -> None:
        comparison, base = evidence.comparison, editor.base
        self._base, self._editor, self._evidence = base, editor, evidence
        framed = {frame.file for shown in evidence.failures for s in shown for frame in s.frames}
        others = sorted((evidence.paths_read | framed).difference(comparison.paths))
        every = [*comparison.that_ran, *(d for path in others for d in comparison.of_file(path))]
        scores = ((each, score(evidence, each, base)) for each in every)
        self.scores = {each: found for each, found in scores if found}
        self._every = sorted(every, key=lambda each: -self.points(each))
        self.functions = self._grouped("function", self._function_of)
        self.files = self._grouped("file", self._file_of)

    def points(self, difference: Difference) -> float:
        return self.scores[difference].points if difference in self.scores else -100

    def is_live(self, difference: Difference) -> bool:
        """Whether it can matter alone, or is in code that either build ran."""
        parts = enumerate(difference.parts)
        reached = (p.scope.function and self._evidence.reached(side, p) for side, p in parts)
        return difference in self.scores or any(reached)

    def ranked(self) -> list[Candidate]:
        """The likeliest first, and none twice."""
        singles = (
            Candidate(self._size_of(each), (each,), self.scores[each])
            for each in self._every
            if each in self.scores
        )
        stretches = self._grouped("function", self._stretch_of).values()
        classes = self._grouped("file", self._class_of).values()
        found: dict[frozenset[Difference], Candidate] = {}
        for each in (
            *singles,
            *stretches,
            *self.functions.values(),
            *classes,
            *self.files.values(),
        ):
            found.setdefault(frozenset(each.differences), each)
        best = sorted(found.values(), key=lambda each: -each.score.points)
        best[:WEIGHED] = map(self._weighed, best[:WEIGHED])
        return sorted(best, key=lambda each: -each.score.points)

    def _weighed(self, candidate: Candidate) -> Candidate:
        """The more that an edit has to take along, the likelier it is to break the run."""
        if candidate.size == "file":
            return candidate
        made = self._editor.edit(candidate.differences).made
        tied = sum(each.parts[self._base].scope.function is not None for each in made)
        risk = math.log2(1 + max(tied - len(candidate.differences), 0))
        return replace(
            candidate, score=candidate.score._replace(points=candidate.score.points - risk)
        )

    def _grouped(
        self, size: Size, key: Callable[[Difference], Hashable]
    ) -> dict[Hashable, Candidate]:
        return {
            name: Candidate(size, tuple(group), _together(scores))
            for name, group in grouped(self._every, key).items()
            if name and (scores := [self.scores[each] for each in group if each in self.scores])
        }

    def _size_of(self, difference: Difference) -> Size:
        nodes = (node for part in difference.parts for node in part.nodes)
        ours = difference.parts[self._base]
        is_method = ours.scope.name and any(isinstance(node, Function) for node in nodes)
        return "statement" if is_method or self._function_of(difference) else "import"

    def _function_of(self, difference: Difference) -> Hashable:
        ours = difference.parts[self._base]
        is_inside = ours.scope.function and difference.kind != "decorators"
        return (ours.path, ours.scope.name) if is_inside else None

    def _stretch_of(self, difference: Difference) -> Hashable:
        return self._function_of(difference) and difference.stretch

    def _class_of(self, difference: Difference) -> Hashable:
        scope = difference.parts[self._base].scope
        name = scope.name.rpartition(".")[0] if scope.function else scope.name
        return name and self._file_of(difference) and (scope.source.path, name)

    def _file_of(self, difference: Difference) -> Hashable:
        """None for what only removes a name: other files may need it, and it does no harm."""
        ours, theirs = difference.parts[self._base], difference.parts[1 - self._base]
        is_outside = not ours.scope.function and difference.kind == "statement"
        if is_outside and not theirs.nodes and difference not in self.scores:
            node = ours.nodes[0]
            if isinstance(node, Definition) or bound_by(node):
                return None
        return ours.path

    def around(self, size: Size, frames: Iterable[tuple[str, str]]) -> Iterator[Candidate]:
        """The files, or else the functions, of these frames that differ."""
        for path, function in frames:
            if size == "file":
                yield from filter(None, [self.files.get(path)])
                continue
            for each in self.functions.values():
                ours = each.differences[0].parts[self._base]
                if ours.path == path and ours.scope.name.rpartition(".")[2] == function:
                    yield each


def _together(scores: list[Score]) -> Score:
    """The best one's score, and a little for each other that is nearly as good."""
    best = scores[0]
    near = sum(each.points > best.points - 2 for each in scores[1:])
    return Score(best.points + min(near, 10) / 10, best.why)
