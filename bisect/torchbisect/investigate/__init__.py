"""Where a failure or a number changed. The cores do no I/O; `flow` connects them to a lab."""

from torchbisect.investigate.findings import exit_code, ran_out
from torchbisect.investigate.flow import investigate, investigate_failure

__all__ = ["exit_code", "investigate", "investigate_failure", "ran_out"]
