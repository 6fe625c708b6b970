"""Where in torch's Python a finding is, or may be."""

from collections.abc import Iterator, Sequence

from torchbisect.model.records import Finding, Location
from torchbisect.model.words import count
from torchbisect.plumbing.grouping import grouped
from torchbisect.reports.outline import Code, Fact, Phrase, capped, fact

MOST_PLACES = 8


def in_place(finding: Finding) -> Phrase:
    """The proven place, as it follows "a regression"."""
    locations = finding.culprit.locations if finding.culprit else ()
    names = list(dict.fromkeys(place.function or place.file for place in locations))
    more = f" and {count(len(names) - 1, 'other place')}" if len(names) > 1 else ""
    return (" in ", Code(names[0]), f"{more},") if names else ()


def proven(finding: Finding) -> Iterator[Fact]:
    if finding.culprit and finding.culprit.locations:
        by_function = grouped(finding.culprit.locations, lambda p: (p.file, p.function))
        lines = [(*_where(first), _also(others)) for first, *others in by_function.values()]
        yield Fact("place", capped(lines, MOST_PLACES))


def unproven(finding: Finding) -> Iterator[Fact]:
    if parting := finding.parting:
        old, new = (finding.before or "before", finding.located_in or "after")
        sides = (Code(old), f": {parting.before}; ", Code(new), f": {parting.after}")
        yield fact("runs part at", Code(parting.where), ". ", *sides)
    if finding.suspects:
        lines = [(*_where(place), f": {place.why}") for place in finding.suspects]
        yield Fact("suspects", [("none of these is proven; the likeliest is first",), *lines])


def _where(place: Location) -> Phrase:
    file = Code(f"{place.file}:{place.line}" if place.line else place.file)
    return (file, " in ", Code(place.function)) if place.function else (file,)


def _also(others: Sequence[Location]) -> str:
    *first, last = [str(line) for line in sorted(p.line for p in others if p.line)] or [""]
    if first:
        return f", and lines {', '.join(first)} and {last}"
    return last and f", and line {last}"
