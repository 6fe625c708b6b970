"""What the search among lines found, in the forms that a finding gives."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from torchbisect.git.commits import PYTORCH
from torchbisect.git.patches import FileDiff
from torchbisect.investigate import messages
from torchbisect.investigate.explain.lines.edit_search import EditSearch
from torchbisect.investigate.explain.results import Note, Places, Proven, Result
from torchbisect.lines.differences import Difference, finer
from torchbisect.lines.origins import Mark
from torchbisect.model.records import MOST_SUSPECTS, Culprit, Location, Parting, Stop

AROUND, MOST_SHOWN = 3, 12  # lines of context; lines of one place
MOST_PLACES = 3  # that are shown with their context; the diff has them all


@dataclass(frozen=True)
class Lines:
    stop: Stop
    culprit: Culprit | None = None
    suspects: tuple[Location, ...] = ()
    parting: Parting | None = None
    notes: tuple[str, ...] = ()
    marks: tuple[Mark, ...] = ()  # the culprit's statements, or else the suspects'

    def results(self) -> Iterator[Result]:
        """All but its stop, which is the level's to tell."""
        yield Proven(self.culprit) if self.culprit else Places(self.suspects, self.parting)
        yield from map(Note, self.notes)


def location(difference: Difference, why: str = "") -> Location:
    pieces = finer(difference)
    old, new = next((piece for piece in pieces if piece.words), pieces[0]).parts
    # Lines that only the older build has may be missing at the end of a block.
    line = new.line if new.lines else min(new.line, new.reach.stop - 1)
    return Location(new.path, new.subject or old.subject, line, why)


def culprit(chosen: Sequence[Difference], commit: str | None) -> Culprit:
    """The place of these differences. `commit` is the newer build's."""
    places = tuple(dict.fromkeys(map(location, chosen)))
    if commit:
        blame = f"{PYTORCH}/blame/{commit}"
        places = tuple(replace(p, blame_url=f"{blame}/{p.file}#L{p.line}") for p in places)
    return Culprit(
        files=tuple(dict.fromkeys(place.file for place in places)),
        locations=places,
        context="".join(_context(chosen)),
    )


def _context(chosen: Sequence[Difference]) -> Iterator[str]:
    parts = [piece.parts[1] for each in chosen for piece in finer(each)][:MOST_PLACES]
    sources = dict.fromkeys(part.scope.source for part in parts)
    for source in sources:
        own = [part for part in parts if part.scope.source is source]
        spans = [range(part.line, max(part.lines.stop, part.line))[:MOST_SHOWN] for part in own]
        marked = {line for span in spans for line in span}
        around = (n for span in spans for n in range(span.start - AROUND, span.stop + AROUND))
        shown = sorted({n for n in around if 1 <= n <= len(source.lines)})
        if len(sources) > 1:
            yield f"{source.path}\n"
        gaps = {part.line for part in own if not part.lines}
        for at, line in enumerate(shown):
            if at and line > shown[at - 1] + 1:
                yield "  ...\n"
            if line in gaps:
                yield f">{'':8}{messages.MORE_LINES_HERE}\n"
            text = source.lines[line - 1].decode(errors="replace")
            yield f"{'>' if line in marked else ' '} {line:>5}  {text}".rstrip() + "\n"


def patch(diffs: Iterable[FileDiff]) -> str:
    return "".join(diff.text(diff.hunks) for diff in diffs)


def suspects(
    search: EditSearch, lead: Sequence[Difference], why: str
) -> dict[Difference, Location]:
    """The likeliest places that no trial has cleared, one for each function. The lead is first."""
    cleared = search.cleared()
    ranked = [(each, why) for each in lead]
    for one in (c for c in search.ranked if len(c.differences) == 1):
        if one.differences[0] not in cleared:
            fate = messages.fate(search.avoided.get(one), breaks=one in search.fates)
            ranked.append((one.differences[0], one.score.why + fate))
    found: dict[tuple[str, str | None], tuple[Difference, Location]] = {}
    for each, reason in ranked:
        place = location(each, reason)
        found.setdefault((place.file, place.function), (each, place))
        if len(found) == MOST_SUSPECTS:
            break
    return dict(found.values())
