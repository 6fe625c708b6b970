"""Two builds' files side by side, compared as they are asked for."""

from collections.abc import Collection, Iterator, Mapping
from functools import cached_property

from torchbisect.lines.alignment import overlap
from torchbisect.lines.differences import Difference, Pair, Scope, between_functions, differences
from torchbisect.lines.sources import Sources, words_in
from torchbisect.lines.syntax import lines_of

RENAMED = 0.6  # the share of their words from which two functions of other names are one


class Comparison:
    def __init__(self, sources: Pair[Sources], ran: Pair[Mapping[str, Collection[int]]]) -> None:
        """`ran` has the lines that each build ran, by file."""
        self.sources, self._ran = sources, ran
        self._by_path: dict[str, list[Difference]] = {}
        self.paths = sorted({*ran[0], *ran[1]})
        self.moved = [each for pair in self._moved() for each in between_functions(pair)]

    def of_file(self, path: str) -> list[Difference]:
        if path not in self._by_path:
            old, new = (read(path) for read in self.sources)
            self._by_path[path] = differences(old, new) if old and new else []
        return self._by_path[path]

    @cached_property
    def that_ran(self) -> list[Difference]:
        """The differences in the files that either build ran."""
        return [*(each for path in self.paths for each in self.of_file(path)), *self.moved]

    def ran(self, side: int, path: str, lines: range) -> bool:
        seen = self._ran[side].get(path, ())
        return any(line in seen for line in lines)

    def _moved(self) -> Iterator[Pair[Scope]]:
        """The functions that both builds ran, but under another name or in another file."""
        olds, news = (dict(self._unmatched(side)) for side in (0, 1))
        scored = [
            (alike, old, new)
            for old in olds
            for new in news
            if (alike := _likeness(old, new, overlap(olds[old], news[new]))) >= RENAMED
        ]
        taken: set[Scope] = set()
        for _, old, new in sorted(scored, key=lambda each: -each[0]):
            if not taken & {old, new}:
                taken |= {old, new}
                yield old, new

    def _unmatched(self, side: int) -> Iterator[tuple[Scope, set[str]]]:
        for path, lines in sorted(self._ran[side].items()):
            own, other = self.sources[side](path), self.sources[1 - side](path)
            if own is None or (other and other.text == own.text):
                continue
            for name in sorted(filter(None, set(map(own.function_at, lines)))):
                if not other or name not in other.functions:
                    node = own.functions[name]
                    yield Scope(own, name, node), words_in(own.of(lines_of(node)))


def _likeness(old: Scope, new: Scope, shared: float) -> float:
    """Within one class or under one name, less needs to be alike."""
    (old_class, _, old_name), (new_class, _, new_name) = (
        s.name.rpartition(".") for s in (old, new)
    )
    same_class = old_class == new_class and old.source.path == new.source.path
    if old.name == new.name or (same_class and old_name.strip("_") == new_name.strip("_")):
        return shared + 0.4
    return shared if same_class or old_name == new_name else shared - 0.2
