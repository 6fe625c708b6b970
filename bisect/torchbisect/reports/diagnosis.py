"""What moves a finding's failure: its least cell, its place in the compiler, its workarounds."""

from collections.abc import Iterator, Sequence

from torchbisect.model.records import CompilerStep, Finding, Location, Workaround, cell_text
from torchbisect.model.text import one_line
from torchbisect.reports.outline import Code, Fact, Phrase, capped, fact, listed
from torchbisect.search import rules

MOST_STEPS = 8


def place_in_torch(place: Location) -> Phrase:
    file = Code(f"{place.file}:{place.line}" if place.line else place.file)
    return (file, " in ", Code(place.function)) if place.function else (file,)


def claim(finding: Finding) -> Phrase:
    """As it follows "fails on 2.9.0"."""
    compiler = finding.diagnosis.compiler
    if not (compiler and compiler.steps):
        return ()
    return (", in ", *listed((Code(step.name) for step in compiler.steps), 2))


def place_facts(finding: Finding) -> Iterator[Fact]:
    if not (compiler := finding.diagnosis.compiler):
        return
    yield fact("stage", Code(compiler.stage))
    if compiler.steps:
        yield Fact("step", _steps(compiler.steps))
        frames = [frame for step in compiler.steps for frame in step.frames]
        lines = {
            (f.file, f.line): (Code(f"{f.file}:{f.line}"), ": ", Code(one_line(f.code, 120)))
            for f in frames
        }
        if lines:
            yield Fact("its line", capped(list(lines.values()), MOST_STEPS))
    if compiler.other_steps:
        yield Fact("or without", _steps(compiler.other_steps))
    if compiler.by_fusion:
        names = listed(Code(step.name) for step in compiler.by_fusion)
        why = ", but only because that changes what is fused"
        yield fact("fusion", "it passes without ", *names, why)


def _steps(steps: Sequence[CompilerStep]) -> list[Phrase]:
    lines = [
        (Code(step.name), ", ", *place_in_torch(step.place)) if step.place else (Code(step.name),)
        for step in steps
    ]
    return capped(lines, MOST_STEPS)


def workaround_facts(finding: Finding) -> Iterator[Fact]:
    diagnosis = finding.diagnosis
    if (least := diagnosis.least_cell) and diagnosis.needed_axes:
        axes = ("; the axes that matter are ", *listed(map(Code, diagnosis.needed_axes)))
        yield fact("least cell", Code(cell_text(least)), *axes, topic="bug")
    if diagnosis.workarounds:
        lines = [_workaround(each, finding) for each in diagnosis.workarounds]
        yield Fact("workaround", lines, "bug")
    # No cold run vouches for this one.
    if finding.workaround and all(each.kind != "cell" for each in diagnosis.workarounds):
        change = rules.moved(finding.cell, finding.workaround) or finding.workaround
        yield fact("nearest cell", "passes with ", Code(cell_text(change)), topic="bug")


def _workaround(workaround: Workaround, finding: Finding) -> Phrase:
    phrase: Phrase = ("passes with ", Code(workaround.text))
    if workaround.replaces:
        phrase += (", in place of what ", Code(workaround.replaces), " sets")
    if len(workaround.cells) < len(finding.cells):
        rest = [cell for cell in finding.cells if cell not in workaround.cells]
        phrase += (f", in {len(workaround.cells)} of {len(finding.cells)} cells",)
        if rule := rules.fails_when(workaround.cells, rest):
            phrase += (": ", Code(rule))
    if workaround.slowdown:
        phrase += (f", and takes {workaround.slowdown:g} times as long",)
    return phrase
