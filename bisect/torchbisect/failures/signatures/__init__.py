"""What a probe's end means, and when two failures are one bug."""

from torchbisect.failures.signatures.compare import group, matches, same, wordings
from torchbisect.failures.signatures.roots import read_log
from torchbisect.failures.signatures.verdict import Verdict, judge

__all__ = ["Verdict", "group", "judge", "matches", "read_log", "same", "wordings"]
