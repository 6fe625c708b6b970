"""What a scan has seen, kept within fixed limits."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from torchbisect.failures.signatures.launchers import is_messenger, rank_in
from torchbisect.failures.signatures.victims import is_victim
from torchbisect.model.records import Signature

Origin = Literal[
    "uncaught",  # a plain traceback
    "crash",
    "test",  # a failure that pytest or unittest reports
    "test summary",
    "logged",  # a traceback in an error record
    "mention",  # a line that begins `Type: message`, with no traceback
    "prose",  # the same inside a line
    "aside",  # a traceback in a warning, a destructor or another thread
    "cut off",
]

MOST_FAILURES = 64  # of each origin
_MOST_RANKS = 16_384


@dataclass
class _Sighting:
    signature: Signature
    ranks: set[int] = field(default_factory=set)


class Sightings:
    def __init__(self) -> None:
        self.exits: dict[int | None, int] = {}  # by rank, as launchers report them
        self._seen: dict[Origin, dict[str, _Sighting]] = {}
        self.memory_kill = ""  # the line that tells of one
        # Each writer's latest failures of its own, with their ranks.
        self._last: dict[int | str | None, dict[str, Sequence[int]]] = {}
        self._mentions = 0

    @property
    def wants_mentions(self) -> bool:
        """Whether errors that are named without a traceback are still worth collecting.

        They count only where there is nothing better, and a log can have millions.
        """
        return not self._last and self._mentions < 1000

    def add(
        self, signatures: Sequence[Signature], rank: int | None, origin: Origin, worker: str = ""
    ) -> None:
        """Note what one process showed. `worker` tells apart those that have no rank."""
        self._mentions += origin in ("mention", "prose")
        seen = self._seen.setdefault(origin, {})
        for signature in signatures:
            if signature.id not in seen and len(seen) >= MOST_FAILURES:
                del seen[list(seen)[MOST_FAILURES // 2]]  # keeps the first and the latest
            sighting = seen.setdefault(signature.id, _Sighting(signature))
            if len(sighting.ranks) < _MOST_RANKS:
                sighting.ranks.update(_ranks(signature, rank))
        own: dict[str, Sequence[int]] = {}
        if origin == "uncaught":
            for found in signatures:
                if not is_victim(found) and not is_messenger(found):
                    own[found.id] = [*own.get(found.id, ()), *_ranks(found, rank)]
        writer = (worker or None) if rank is None else rank
        if own and (writer in self._last or len(self._last) < _MOST_RANKS):
            self._last[writer] = own

    def add_exit(self, rank: int | None, code: int) -> None:
        if len(self.exits) < _MOST_RANKS:
            self.exits.setdefault(rank, code)

    def of(self, *origins: Origin) -> list[Signature]:
        return [
            replace(sighting.signature, ranks=tuple(sorted(sighting.ranks)))
            for origin in origins
            for sighting in self._seen.get(origin, {}).values()
        ]

    def final(self) -> list[Signature]:
        """Each writer's last traceback. It went on after its earlier ones, so it handled them."""
        ranks: dict[str, set[int | None]] = {}
        for writer, failures in self._last.items():
            for id_, shown_by in failures.items():
                ranks.setdefault(id_, set()).update(shown_by if isinstance(writer, int) else [None])
        found = []
        for signature in self.of("uncaught"):
            last_of = ranks.get(signature.id, set())
            # Behind a launcher, lines without a rank come from many processes.
            shared = self.exits and not signature.ranks and from_the_top(signature)
            if None in last_of or shared:
                found.append(signature)
            elif last_of:
                kept = tuple(rank for rank in signature.ranks if rank in last_of)
                found.append(replace(signature, ranks=kept))
        return found


def _ranks(signature: Signature, writer: int | None) -> Sequence[int]:
    rank = rank_in(signature.message) if writer is None else writer
    return signature.ranks or (() if rank is None else (rank,))


def from_the_top(signature: Signature) -> bool:
    """Whether it reached the outermost frame, as an exception that nobody caught does."""
    first = signature.frames[0].function if signature.frames else ""
    return first in ("<module>", "_bootstrap")
