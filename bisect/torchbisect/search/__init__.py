"""Where a failure or a number changed. The cores do no I/O; `flow` connects them to a lab."""

from torchbisect.search.findings import exit_code, ran_out
from torchbisect.search.flow import investigate, investigate_failure
from torchbisect.search.rules import fails_when

__all__ = ["exit_code", "fails_when", "investigate", "investigate_failure", "ran_out"]
