"""A finding or a failure as a report in the shape of PyTorch's bug template. No I/O."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from torchbisect.model.records import Finding, Reduced, cell_text
from torchbisect.model.text import excerpt, headline, plain
from torchbisect.model.words import short
from torchbisect.reports.findings import claim, finding_entry, traceback_of
from torchbisect.reports.markdown import as_markdown, fact_list, fence, fold, table_of
from torchbisect.reports.outline import Code, Entry, Fact, Phrase, Span, fact, listed
from torchbisect.reports.scrubbing import Scrubber
from torchbisect.reports.sides import Sides

LIMIT = 65_536  # bytes, of an issue's body
TITLE = 200  # characters; GitHub takes 256
MOST_BUILDS = 10
_WORDS = {"pass": "good", "target": "**bad**", "other": "another failure"}


@dataclass(frozen=True)
class Material:
    files: dict[str, str]  # the repro's own script, unless it is too long
    left_out: list[str]
    commands: str
    versions: str


class Room(NamedTuple):
    lines: int  # of a traceback or a diff
    files: int


def render_issue(sides: Sides, material: Material, scrub: Scrubber) -> str:
    """The longest report that fits. Listings are cut first, and then the script is left out."""
    count = len(material.files)
    rooms = [Room(200, count), *(Room(40, n) for n in range(count, -1, -1)), Room(5, 0)]
    for room in rooms:
        text = "\n\n".join(filter(None, _Issue(sides, material, scrub, room).blocks()))
        if len(text.encode()) < LIMIT:
            break
    return text.encode()[: LIMIT - 1].decode(errors="ignore")


def without_own_code(sides: Sides, reduced: Reduced) -> Sides:
    """The sides as the small script shows them: with its failure, and no line of the repro's."""
    finding = sides.finding
    if finding:
        compiler, parting = finding.diagnosis.compiler, finding.parting
        if compiler:
            steps = tuple(replace(step, frames=()) for step in compiler.steps)
            compiler = replace(compiler, steps=steps)
        if parting and parting.tensor:
            parting = replace(parting, tensor=replace(parting.tensor, frames=()))
        workarounds = tuple(
            replace(each, replaces=None, cells=())
            for each in finding.diagnosis.workarounds
            if each.kind != "cell"
        )
        diagnosis = replace(
            finding.diagnosis, compiler=compiler, workarounds=workarounds, least_cell=None
        )
        finding = replace(
            finding,
            signature=reduced.signature,
            signature_before=None,
            diagnosis=diagnosis,
            parting=parting if finding.compared else None,
            cells=(),
            workaround=None,
            fails_when=None,
            printed=(),
            tests=(),
        )
    bad = replace(sides.of("bad"), cell={})
    return replace(sides, bad=bad, finding=finding, test="", signature=reduced.signature)


class _Issue:
    def __init__(self, sides: Sides, material: Material, scrub: Scrubber, room: Room) -> None:
        self._sides, self._material, self._scrub, self._room = sides, material, scrub, room
        self._bad, self._finding = sides.of("bad"), sides.finding
        self._build, self._results = self._bad.outcome.build, sides.run.results
        self._entry = Entry((), ())
        if finding := self._finding:  # a note with an address or a flag is about the search
            notes = tuple(note for note in finding.notes if not re.search("://|[ (]--", note))
            self._entry = finding_entry(replace(finding, notes=notes))

    def blocks(self) -> Iterator[str]:
        entry = self._entry
        yield f"# {self._said(self._title())}"
        yield "### 🐛 Describe the bug"
        of_bug = [each for each in entry.facts if each.topic == "bug"]
        yield self._facts([*self._of_failure(), *of_bug])
        if entry.printed:
            yield self._listing(entry.printed.text, "text")
        yield self._builds()
        yield from self._repro()
        of_cause = [each for each in entry.facts if each.topic == "cause"]
        if cause := self._facts([*entry.place, *of_cause]):
            yield from ("#### Where it comes from", cause)
        if entry.context:
            yield self._listing(entry.context.text, "text")
        if entry.diff:
            yield fold("Diff", self._listing(entry.diff.text, "diff"))
        if error := traceback_of(self._sides.signature):
            yield from ("### Error logs", self._listing(error.text, "text"))
        yield "### Versions"
        yield fence(excerpt(self._scrub(self._material.versions), 150, 2000), "text")

    def _title(self) -> Phrase:
        finding, signature = self._finding, self._sides.signature
        what = headline(signature, TITLE // 2) if signature else ""
        if finding and finding.metric:
            what = f"{finding.metric.name} changed"
        if finding is None:
            return Code(what), " on ", Code(self._build.name)
        lead: Phrase = (Code(what), ": ") if what else ()
        return (*lead, *claim(replace(finding, culprit=None)))

    def _of_failure(self) -> Iterator[Fact]:
        signature, good = self._sides.signature, self._sides.good
        if self._finding is None and signature:
            yield fact("failure", Code(headline(signature)))
            if self._sides.test:
                yield fact("test", Code(self._sides.test))
            if good:
                where = (good.build.name, cell_text(good.cell))
                yield fact("passes on", *listed(map(Code, filter(None, where))))
        if self._bad.cell:
            yield fact("configuration", Code(cell_text(self._bad.cell)))

    def _builds(self) -> str:
        """What the builds nearest to the bad one did, in its cell."""
        bad = self._bad
        own = (r for r in self._results if (r.repro, r.cell) == (bad.repro, bad.cell))
        shown = _of_trail(self._finding) or {r.build.name: r.outcome.status for r in own}
        labels = list(shown)
        at = labels.index(self._build.name) if self._build.name in labels else 0
        labels = labels[max(0, at - MOST_BUILDS // 2) :][:MOST_BUILDS]
        rows = [[self._said((Code(label),)) for label in labels], ["---"] * len(labels)]
        return table_of([*rows, [shown[label] for label in labels]]) if len(labels) > 1 else ""

    def _repro(self) -> Iterator[str]:
        names = list(self._material.files)
        yield "#### To reproduce"
        for name in names[: self._room.files]:
            scrub = self._scrub.python if name.endswith(".py") else self._scrub
            source = plain(scrub(self._material.files[name]))
            yield self._said(("Save as ", Code(name), ":"))
            yield fence(source, "python" if name.endswith(".py") else "text")
        if missing := [*names[self._room.files :], *self._material.left_out]:
            yield self._said(("Not shown here: ", *listed(map(Code, missing), most=40), "."))
        yield "Run:"
        yield fence(plain(self._scrub(self._material.commands)), "sh")

    def _listing(self, text: str, language: str) -> str:
        return fence(excerpt(self._scrub(text), self._room.lines), language)

    def _facts(self, facts: list[Fact]) -> str:
        return fact_list([Fact(f.label, list(map(self._clean, f.lines))) for f in facts])

    def _said(self, phrase: Phrase) -> str:
        return as_markdown(self._clean(phrase))

    def _clean(self, phrase: Phrase) -> Phrase:
        def clean(span: Span) -> Span:
            return (
                self._scrub(span)
                if isinstance(span, str)
                else replace(span, text=self._scrub(span.text))
            )

        return tuple(map(clean, phrase))


def _of_trail(finding: Finding | None) -> dict[str, str]:
    steps = [step for step in finding.trail if step.probes] if finding else []
    first = (step for step in steps if step.level == steps[0].level)
    marks = (
        (step, next((m for m in ("target", "pass", "other") if m in step.probes), ""))
        for step in first
    )
    return {
        short(step.label): f"{step.values[0]}"[:20] if step.values else _WORDS[mark]
        for step, mark in marks
        if mark
    }
