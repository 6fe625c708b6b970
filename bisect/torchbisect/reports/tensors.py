"""Where two runs' tensors first differ, and what was compared, as a report tells it."""

from collections.abc import Iterator

from torchbisect.model.records import Compared, Finding, Frame, TensorPlace, cell_text
from torchbisect.model.text import headline
from torchbisect.model.words import count, short
from torchbisect.reports.outline import Code, Entry, Fact, Phrase, capped, fact, listed


def claim(finding: Finding, compared: Compared) -> Phrase:
    good, bad = map(Code, compared.sides)
    is_one = not any(compared.sides)
    if finding.parting:
        sides = (
            ("the run first differs from itself",)
            if is_one
            else (bad, " first differs from ", good)
        )
        return (*sides, f" at {finding.parting.where}")
    if finding.kind == "inconclusive":
        return ("inconclusive",)
    span = f"over {count(compared.steps, 'step')}"
    if finding.signature:
        span = f"up to a failure, in the {count(compared.steps, 'step')} that could be compared"
    return (
        (f"the run agrees with itself {span}",)
        if is_one
        else (bad, " agrees with ", good, f" {span}")
    )


def entry(finding: Finding, compared: Compared) -> Entry:
    facts = []
    if finding.signature:
        facts.append(fact("failure", Code(headline(finding.signature)), topic="bug"))
    if compared.tensors:
        closest = f"; the closest to differing moved {compared.closest:.2g} times its noise"
        extent = f"{count(compared.tensors, 'tensor')} in {count(compared.steps, 'step')}"
        ending = closest if compared.closest else ", bit for bit"
        facts.append(fact("compared", extent, "" if finding.parting else ending))
    if compared.left_out:
        lines = [(*listed(map(Code, names), 3), f": {why}") for why, names in compared.left_out]
        facts.append(Fact("not compared", lines))
    builds = dict.fromkeys(filter(None, (finding.before_build, finding.after_build)))
    if builds:
        versions = listed(map(Code, dict.fromkeys(short(build.version) for build in builds)))
        shared = {a: v for a, v in finding.cell.items() if compared.good_cell.get(a) == v}
        cell: Phrase = (", with ", Code(cell_text(shared))) if shared else ()
        facts.append(fact("ran on", "torch ", *versions, f", {next(iter(builds)).device}", *cell))
    if finding.stop.text:
        facts.append(fact("stopped", finding.stop.text))
    if finding.notes:
        facts.append(Fact("note", capped([(note,) for note in finding.notes], 10), "cause"))
    place = finding.parting and finding.parting.tensor
    return Entry(
        title=(Code(finding.repro), ": ", *claim(finding, compared)),
        facts=facts,
        place=list(place_facts(place, "place")) if place else (),
        repeat=finding.repeat,
        next=finding.next,
    )


def place_facts(place: TensorPlace, label: str) -> Iterator[Fact]:
    if place.frames:
        yield fact(label, *_line(place.frames[0]))
    if place.frames[1:]:
        yield fact("called from", *listed(dict.fromkeys(_line(f)[0] for f in place.frames[1:])))
    if place.operator:
        yield fact("operator", Code(place.operator), f", {place.why}")
    factor = f"a factor of {place.factor:.4g}, or " if place.factor else ""
    noise = (
        f"rounding alone gives {place.noise:.0e}" if place.noise else "every bit should be equal"
    )
    yield fact("size", f"{factor}{place.relative:.1e} relative; {noise}")
    if place.remark:
        yield fact("why", place.remark)


def _line(frame: Frame) -> Phrase:
    where = Code(f"{frame.file}:{frame.line}")
    return (where, ": ", Code(frame.code)) if frame.code else (where,)
