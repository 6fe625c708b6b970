"""How a cell's outcome differs from an earlier one: new, fixed, still failing and so on."""

from collections.abc import Iterable
from itertools import takewhile

from torchbisect.failures import signatures
from torchbisect.model.records import Change, Outcome


def change_between(old: Outcome, new: Outcome, earlier: Iterable[Outcome] = ()) -> Change | None:
    """How the outcome changed. None when there is nothing to tell, as when both passed.

    `earlier` led up to `old`, newest first. A check that has named the same thing since it last
    passed has not changed.
    """
    if new.status == "fail":
        if old.status != "fail":
            return "new"
        # Any pair will do: which rank fails first, and how, varies from run to run.
        pairs = [(a, b) for a in old.signatures for b in new.signatures]
        failing = takewhile(lambda outcome: outcome.status != "pass", [old, *earlier])
        seen = [signature for outcome in failing for signature in outcome.signatures]
        kept = (b for a, b in pairs if signatures.same(a, b))
        still = any(signatures.same_subject(a, b) for b in kept for a in seen)
        return "still" if still or not pairs else "changed"
    if new.status == "skip" and old.status != "skip":
        return "now_skipped"
    return "fixed" if (old.status, new.status) == ("fail", "pass") else None
