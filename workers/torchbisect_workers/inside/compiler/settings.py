"""Notes which of torch's settings a run reads, and gives some of them other values."""

from __future__ import annotations

import sys
import typing
from collections.abc import Iterator
from typing import Any

from .journal import Journal, wrap
from .protocol import Intervention

_PLUMBING = ("torch/utils/_config_module.py", "/contextlib.py")
_PASTED = "<the workaround>"
_PLAIN = (bool, int, float, str, type(None))


class Settings:
    def __init__(self, asked: Intervention, journal: Journal) -> None:
        self.journal, self.forced, self.pasted = journal, dict(asked.forced), asked.pasted
        self.read: set[tuple[str, str]] = set()  # each with the file that has
        self.held: set[str] = set()  # by the pasted line

    def adopt(self, name: str, module: Any) -> None:
        if name == "torch.utils._config_module":
            for kind in (module.ConfigModule, *module.ConfigModule.__subclasses__()):
                for method, around in (("__getattr__", self.get), ("__setattr__", self.set)):
                    if method in vars(kind):
                        wrap(kind, method, around)

    def paste(self) -> None:
        exec(compile(self.pasted, _PASTED, "exec"), {"torch": sys.modules["torch"]})

    def get(self, original: Any, config: Any, key: str) -> Any:
        value, name = original(config, key), f"{config.__name__}.{key}"
        # A group such as `config.cpp` asks its module in turn.
        path = self.journal.caller(function="__getattr__").f_code.co_filename
        # Saving and patching a config read its settings too, and decide nothing by them.
        if (name, path) not in self.read and not path.endswith(_PLUMBING):
            self.read.add((name, path))
            for other, is_changed in _other_values(config, key, value):
                told = repr(other), int(is_changed), self.journal.name_of(path)
                self.journal.tell("setting", name, *told)
        return self.forced.get(name, value)

    def set(self, original: Any, config: Any, key: str, value: Any) -> None:
        name, setter = f"{config.__name__}.{key}", self.journal.caller(*_PLUMBING)
        if setter.f_code.co_filename == _PASTED:
            self.held.add(name)
        elif self.is_overruled(name, setter):
            return
        original(config, key, value)

    def is_overruled(self, name: str, setter: Any) -> bool:
        """Note a setting that the job makes, and say whether the pasted line takes its place."""
        if self.journal.is_torchs(setter):
            return False
        file = self.journal.name_of(setter.f_code.co_filename)
        self.journal.tell("assigned", name, file, setter.f_lineno)
        return name in self.held


def _other_values(config: Any, key: str, value: Any) -> Iterator[tuple[Any, bool]]:
    """Each value that is worth a try, and whether it is a default that was changed."""
    entry = vars(config)["_config"].get(key)
    defaults = vars(config).get("_default", {})  # where older releases keep them
    default = defaults[key] if key in defaults else getattr(entry, "default", value)
    if not isinstance(default, _PLAIN):
        return
    kinds = typing.get_args(getattr(entry, "value_type", None))
    if not isinstance(value, _PLAIN) or value != default:
        yield default, True
    elif isinstance(value, bool):
        yield not value, False
    elif value is None and bool in kinds:  # torch decides. Turning it on could reach a server
        yield False, False
    else:
        yield from ((each, False) for each in kinds if isinstance(each, str) and each != value)
