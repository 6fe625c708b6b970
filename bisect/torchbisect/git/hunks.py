"""The difference between two versions of a file, in pieces that can be applied one by one."""

import io
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property

CONTEXT = 3
_Edit = tuple[str, int, int, int, int]


@dataclass(frozen=True)
class FileDiff:
    path: str
    old: bytes | None  # None: the file is absent
    new: bytes | None

    @cached_property
    def _lines(self) -> tuple[list[bytes], list[bytes]]:
        return io.BytesIO(self.old or b"").readlines(), io.BytesIO(self.new or b"").readlines()

    @cached_property
    def _binary(self) -> bool:
        return b"\0" in (self.old or b"") or b"\0" in (self.new or b"")

    @cached_property
    def _groups(self) -> list[list[_Edit]]:
        if self._binary:
            return []
        matcher = SequenceMatcher(None, *self._lines)
        return [list(group) for group in matcher.get_grouped_opcodes(CONTEXT)]

    @property
    def hunks(self) -> range:
        """The indices of the hunks. A file that is binary, added or deleted has one hunk."""
        return range(max(len(self._groups), 1))

    def with_hunks(self, chosen: Collection[int]) -> bytes | None:
        """The old file with only these hunks applied."""
        if not chosen:
            return self.old
        if len(chosen) == len(self.hunks):
            return self.new
        old, new = self._lines
        lines: list[bytes] = []
        at = 0
        for hunk in sorted(chosen):
            first, last = self._groups[hunk][0], self._groups[hunk][-1]
            lines += old[at : first[1]] + new[first[3] : last[4]]
            at = last[2]
        return b"".join(lines + old[at:])

    def text(self, chosen: Collection[int]) -> str:
        """A unified diff, with the line numbers of the two whole files."""
        old = "/dev/null" if self.old is None else f"a/{self.path}"
        new = "/dev/null" if self.new is None else f"b/{self.path}"
        if self._binary:
            return f"Binary files {old} and {new} differ\n"
        groups = (group for hunk, group in enumerate(self._groups) if hunk in chosen)
        body = b"".join(line for group in groups for line in self._printed(group))
        return f"--- {old}\n+++ {new}\n{body.decode(errors='replace')}"

    def _printed(self, group: list[_Edit]) -> Iterator[bytes]:
        old, new = self._lines
        first, last = group[0], group[-1]
        yield f"@@ -{_span(first[1], last[2])} +{_span(first[3], last[4])} @@\n".encode()
        for tag, old_start, old_end, new_start, new_end in group:
            yield from _marked(b" " if tag == "equal" else b"-", old[old_start:old_end])
            if tag != "equal":
                yield from _marked(b"+", new[new_start:new_end])


def _span(start: int, end: int) -> str:
    return f"{start + 1 if end > start else start},{end - start}"


def _marked(mark: bytes, lines: list[bytes]) -> Iterator[bytes]:
    for line in lines:
        yield mark + line + (b"" if line.endswith(b"\n") else b"\n\\ No newline at end of file\n")
