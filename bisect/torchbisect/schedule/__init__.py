"""`bisect run`: every cell on every build, compared with last time; what is new is bisected."""

from torchbisect.schedule.flow import run_matrix
from torchbisect.schedule.report import Report, exit_code

__all__ = ["Report", "exit_code", "run_matrix"]
