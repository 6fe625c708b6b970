"""From a pasted log or issue page to its root failure and the command to run next."""

from torchbisect.triage.output import to_json, to_text
from torchbisect.triage.reading import Triage, triage

__all__ = ["Triage", "to_json", "to_text", "triage"]
