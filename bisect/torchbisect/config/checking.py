"""Checks a document against the schema, and words the first fault for people."""

import re

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from torchbisect.config.document import Place
from torchbisect.config.schema import FileSection
from torchbisect.config.wording import shown, suggest
from torchbisect.errors import UsageError


def checked(root: Place) -> FileSection:
    try:
        return FileSection.model_validate(root.node)
    except ValidationError as error:
        raise _usage_error(root, error.errors(include_url=False)[0]) from None


def _usage_error(root: Place, fault: ErrorDetails) -> UsageError:
    path = [step for step in fault["loc"] if step != "[key]"]
    if fault["type"] == "unknown_key":
        return root.at(*path, fault["ctx"]["key"]).error(fault["msg"])
    keys = [step for step in path if isinstance(step, str)]
    return root.at(*path).error(f"{keys[-1][:100] if keys else 'the config'}: {_cause(fault)}")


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
