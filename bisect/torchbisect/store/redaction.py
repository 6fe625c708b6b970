"""Takes the secrets out of a record on its way into the store."""

from dataclasses import is_dataclass, replace
from typing import TypeVar, cast

from torchbisect.model.builds import Build
from torchbisect.model.records import SuiteTest
from torchbisect_workers.redact import redact, redact_variables

T = TypeVar("T")

# These fields find something again or make a patch, so they must stay exact, as a `Build` must.
# A command is a list of words, in which `with_placeholders` has already hidden what it must.
_EXACT = frozenset(
    {"id", "run", "repro", "config", "cwd", "log", "lock", "inputs", "job", "diff", "argv"}
)


def redacted(value: T) -> T:
    """A record, or any nest of them, with every text redacted. Keys of mappings stay."""
    return cast(T, _redacted(value, {}))


def _field(name: str, value: object, texts: dict[str, str]) -> object:
    if name == "cell" and isinstance(value, dict):  # an axis's name can say that it is a secret
        return redact_variables(value)
    return _redacted(value, texts)


def _redacted(value: object, texts: dict[str, str]) -> object:
    """`texts` has those already done, since most cells of a run repeat them."""
    if not value or isinstance(value, float | int | Build):
        return value
    if isinstance(value, str):
        return texts.get(value) or texts.setdefault(value, redact(value))
    if isinstance(value, SuiteTest):
        return SuiteTest._make(_redacted(item, texts) for item in value)
    if isinstance(value, tuple | list | frozenset):
        return type(value)(_redacted(item, texts) for item in value)
    if isinstance(value, dict):
        return {key: _redacted(item, texts) for key, item in value.items()}
    if is_dataclass(value) and not isinstance(value, type):
        changed = {
            name: new
            for name, old in vars(value).items()
            if old and name not in _EXACT and (new := _field(name, old, texts)) != old
        }
        return replace(value, **changed) if changed else value
    return value
