"""How a cell's outcome differs from an earlier one: new, fixed, still failing and so on."""

from torchbisect.failures import signatures
from torchbisect.model.records import Change, Outcome


def change_between(old: Outcome, new: Outcome) -> Change | None:
    """How the outcome changed. None when there is nothing to tell, as when both passed."""
    if new.status == "fail":
        if old.status != "fail":
            return "new"
        # Any pair will do: which rank fails first, and how, varies from run to run.
        pairs = [(a, b) for a in old.signatures for b in new.signatures]
        return "still" if not pairs or any(signatures.same(*pair) for pair in pairs) else "changed"
    if new.status == "skip" and old.status != "skip":
        return "now_skipped"
    return "fixed" if (old.status, new.status) == ("fail", "pass") else None
