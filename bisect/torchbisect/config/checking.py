"""Checks a document against the schema, and words the first fault for people."""

import re

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from torchbisect.config import limits
from torchbisect.config.document import Place
from torchbisect.config.schema import ConfigSection, FileSection, ReproSection
from torchbisect.config.wording import shown, suggest
from torchbisect.model.errors import UsageError

_OTHER_WORDS = {
    "cmd": "command",
    "commands": "command",
    "run": "command",
    "matrix": "axes",
    "dependencies": "requires",
    "requirements": "requires",
    "environment": "env",
    "world_size": "ranks",
    "nproc": "ranks",
    "reason": "why",
    "versions": "torch",
}


def checked(root: Place) -> FileSection:
    repros = root.at("repros")
    if isinstance(repros.node, dict) and len(repros.node) > limits.REPROS:
        raise repros.error(f"more repros than the limit of {limits.REPROS:,}. Split the config.")
    try:
        return FileSection.model_validate(root.node)
    except ValidationError as error:
        raise _usage_error(root, error.errors(include_url=False)[0]) from None


def _usage_error(root: Place, fault: ErrorDetails) -> UsageError:
    path = [step for step in fault["loc"] if step != "[key]"]
    if fault["type"] == "unknown_key":
        key, section = fault["ctx"]["key"], fault["ctx"]["in"]
        return root.at(*path, key).error(f"unknown key {shown(key)}. {_advice(key, section)}")
    keys = [step for step in path if isinstance(step, str)]
    return root.at(*path).error(f"{keys[-1][:100] if keys else 'the config'}: {_cause(fault)}")


def _advice(key: str, section: type[ConfigSection]) -> str:
    if key in ReproSection.model_fields:
        return "It belongs directly under a repro's name: check the indentation."
    if key in FileSection.model_fields:
        return "It belongs at the top level: check the indentation."
    if ":" in key:
        return "Put a space after the colon."
    other = _OTHER_WORDS.get(key, "")
    return suggest(other if other in section.model_fields else key, section.model_fields)


def _cause(fault: ErrorDetails) -> str:
    kind, value = fault["type"], fault["input"]
    if kind == "value_error":
        return str(fault["ctx"]["error"])
    if kind == "missing":
        return "this key is missing. Add it."
    if kind == "literal_error":
        choices = re.findall(r"'(\w+)'", fault["ctx"]["expected"])
        return f"{shown(value)} is not allowed. {suggest(str(value), choices)}"
    if kind == "string_type" and isinstance(value, dict):
        return "expected text, found a mapping. Quote text that starts with { or holds `: `."
    if kind == "string_type":
        return "expected one value, found a list. Give one, or quote text that starts with [."
    if kind in ("dict_type", "model_type"):
        found = "a list" if isinstance(value, list) else shown(value)
        return f"expected a mapping, found {found}. Write `key: value` lines, with no dashes."
    return f"{shown(value)} is not allowed. {fault['msg']}."
