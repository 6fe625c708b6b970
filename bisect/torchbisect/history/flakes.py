"""Which failures come and go."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise

from torchbisect.failures import signatures
from torchbisect.history.differences import PackagesOf, differences
from torchbisect.history.onsets import shows
from torchbisect.history.timelines import VERDICTS, Timeline
from torchbisect.model.records import Signature
from torchbisect.plumbing.grouping import grouped

RECENT = 60  # verdicts, so that a flake which was mended is forgotten
STRETCHES = 3  # two may be one change that was reverted and landed again
MOST_COMPARED = 20  # wordings of one test's failures


@dataclass(frozen=True)
class Flake:
    test: str
    signature: Signature
    failed: int  # of `verdicts`
    verdicts: int
    stretches: int
    is_unprompted: bool  # it came, and it went, with nothing changed


def flakes(timeline: Timeline, packages_of: PackagesOf) -> Iterator[Flake]:
    """The failures that came and went with nothing changed, or that came again and again."""
    judged = [point for point in timeline.points if point.tone in VERDICTS][-RECENT:]
    seen = grouped((each for point in judged for each in point.failures), lambda each: each[0])
    for test, failures in seen.items():
        for signature, *_ in signatures.wordings((each for _, each in failures), MOST_COMPARED):
            told = [
                (p, fails) for p in judged if (fails := shows(p, (test, signature))) is not None
            ]
            stretches = sum(fails for fails, _ in groupby(fails for _, fails in told))
            unprompted = {
                fails
                for (old, failed), (new, fails) in pairwise(told)
                if failed != fails and not differences(old.conditions, new.conditions, packages_of)
            }
            is_unprompted = unprompted == {True, False}
            if is_unprompted or stretches >= STRETCHES:
                failed = sum(fails for _, fails in told)
                yield Flake(test, signature, failed, len(told), stretches, is_unprompted)
