"""`bisect run`: every cell on every build, compared with last time; what is new is bisected."""

from torchbisect.matrix.flow import run_matrix
from torchbisect.matrix.report import Report, exit_code

__all__ = ["Report", "exit_code", "run_matrix"]
