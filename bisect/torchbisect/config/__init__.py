"""From matrix.yaml and the flags to plans: `load`, then `plan`."""

from torchbisect.config.inputs import note_as_output, noting_leftovers
from torchbisect.config.loading import Config, bundled_path, descriptions, failure_patterns, load
from torchbisect.config.planning import plan
from torchbisect.config.schema import json_schema

__all__ = [
    "Config",
    "bundled_path",
    "descriptions",
    "failure_patterns",
    "json_schema",
    "load",
    "note_as_output",
    "noting_leftovers",
    "plan",
]
