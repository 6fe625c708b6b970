"""What a probe's end means, and when two failures are one bug."""

from torchbisect.signatures.compare import group, matches, same, wordings
from torchbisect.signatures.roots import read_log
from torchbisect.signatures.verdict import Verdict, judge

__all__ = ["Verdict", "group", "judge", "matches", "read_log", "same", "wordings"]
