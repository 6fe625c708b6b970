"""What a probe's end means, and when two failures are one bug."""

from torchbisect.failures.signatures.compare import (
    group,
    matches,
    one_for_each_id,
    same,
    same_subject,
    wordings,
)
from torchbisect.failures.signatures.roots import read_log
from torchbisect.failures.signatures.verdict import Verdict, judge

__all__ = [
    "Verdict",
    "group",
    "judge",
    "matches",
    "one_for_each_id",
    "read_log",
    "same",
    "same_subject",
    "wordings",
]
