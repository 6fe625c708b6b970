"""Every JSON document that a command prints is written here."""

import json
import math
import re
from collections.abc import Mapping
from functools import lru_cache

import msgspec

from torchbisect_workers.redact import redact, redact_variables

SCHEMA = 1
_SURROGATE = re.compile("[\ud800-\udfff]")


def dumps(document: Mapping[str, object]) -> str:
    """Strict JSON in ASCII, with no credentials, that is safe to print in a CI log."""
    text = json.dumps(_strict({"schema": SCHEMA, **document}), allow_nan=False)
    # json's own indenting is pure Python, and takes several times the time and memory.
    return msgspec.json.format(text, indent=2).replace("##", "#\\u0023") + "\n"


def _strict(value: object) -> object:
    if isinstance(value, str):
        return _string(value)
    if isinstance(value, dict):
        if isinstance(cell := value.get("cell"), dict):  # an axis's name can say it is a secret
            value = {**value, "cell": redact_variables(cell)}
        return {_string(key): _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value


@lru_cache(maxsize=1024)
def _string(text: str) -> str:
    return redact(_SURROGATE.sub("\ufffd", text))
