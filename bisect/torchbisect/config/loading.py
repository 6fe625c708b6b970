"""Finds a config and loads it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from torchbisect.config import document, limits
from torchbisect.config.checking import checked
from torchbisect.config.entries import ReproEntry, entry_of
from torchbisect.config.wording import nearest
from torchbisect.git import checkout
from torchbisect.model.errors import UsageError

FILE_NAME = "matrix.yaml"
BUNDLED = "bundled"


@dataclass(frozen=True)
class Config:
    path: Path
    name: str  # the same in every checkout
    torch: tuple[str, ...]
    entries: Mapping[str, ReproEntry]


def bundled_path() -> Path:
    package = Path(__file__).resolve().parents[1]
    installed = package / BUNDLED / FILE_NAME
    return installed if installed.exists() else package.parents[1] / FILE_NAME


def load(path: Path | str | None = None) -> Config:
    """The file at `path`, else ./matrix.yaml, else the bundled one."""
    given = _find(path)
    source = str(given)
    full = given.parent.resolve() / given.name
    root = document.read(full, source)
    file = checked(root)
    if not file.repros:
        raise root.error("has no repros. Add `repros:`; `bisect init` writes an example.")
    if not file.torch or not all(file.torch):
        raise root.at("torch").error("torch: a build is missing. List some, such as [latest].")
    if len(file.repros) * sum(map(len, file.axes.values())) > limits.NODES:
        raise root.at("axes").error(
            f"counted once for each repro, these pass the limit of {limits.NODES:,} values."
        )
    name = file.name or (BUNDLED if full == bundled_path() else checkout.identity(full))
    entries = {repro: entry_of(repro, file, root, full, name) for repro in file.repros}
    return Config(full, name, tuple(file.torch), entries)


def _find(path: Path | str | None) -> Path:
    if path is None:
        here = (Path(name) for name in (FILE_NAME, "matrix.yml") if os.path.lexists(name))
        return next(here, bundled_path())
    given = Path(os.path.expanduser(path))
    if os.path.isdir(given):
        given /= FILE_NAME
    if not os.path.exists(given):
        raise UsageError(f"--config: {given} does not exist. {missing_file_advice(given)}")
    return given


def missing_file_advice(path: Path) -> str:
    try:
        near = nearest(path.name, sorted(os.listdir(path.parent)), 0.75)
    except OSError:
        near = None
    return f"Did you mean {near}?" if near else "Check the path."


def with_bundled(config: Config) -> dict[str, ReproEntry]:
    """The config's own repros, then the bundled ones whose names are free."""
    if config.path == bundled_path():
        return dict(config.entries)
    return {**config.entries, **load(bundled_path()).entries, **config.entries}


def descriptions(config: Config) -> dict[str, str]:
    return {name: entry.section.description for name, entry in with_bundled(config).items()}


def failure_patterns(config: Config) -> dict[str, tuple[str, ...]]:
    """Regexes of the failures that each repro is known to show."""
    patterns = {}
    for name, entry in with_bundled(config).items():
        known = (each.match for each in entry.section.known if each.match)
        patterns[name] = tuple(dict.fromkeys((*entry.section.reports, *known)))
    return patterns
