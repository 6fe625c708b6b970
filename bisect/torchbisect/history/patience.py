"""How long to keep asking a server."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Patience:
    tries: int
    silence: float  # seconds without a byte that make a stall
    pause: float  # before the second try; it doubles
    total: float  # no try starts later than this


# For what the command cannot do without.
LONG = Patience(tries=5, silence=20, pause=0.25, total=90)
# For what it can: nightlies, a commit's SHA, a guess at the index, or a fresher listing.
BRIEF = Patience(tries=4, silence=3, pause=0.1, total=4)
