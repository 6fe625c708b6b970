"""The Python files in which two installed builds differ."""

import filecmp
import os
from pathlib import Path

from torchbisect.builds.moves import distributions_in
from torchbisect.git import paths
from torchbisect.git.patches import FileDiff

_NOT_SOURCES = {"torch/include", "torch/lib", "torch/bin", "torch/share", "torch/test"}
_COMPILED = (".so", ".pyd", ".dll", ".dylib", ".a", ".pyc", ".pyi")


def python_differences(old: Path, new: Path) -> list[FileDiff]:
    """Between two site-packages folders, by path. Data files count as Python."""
    return _differing(old, _sources(old), new, _sources(new))


def package_differences(old: Path, new: Path, name: str) -> list[FileDiff]:
    """The same, among the files that one package has installed."""
    return _differing(old, _files_of(old, name), new, _files_of(new, name))


def _files_of(site: Path, name: str) -> set[str]:
    package = distributions_in(site).get(name)
    files = map(str, package.files or ()) if package else ()
    own = (file for file in files if not file.startswith("..") and ".dist-info/" not in file)
    return {file for file in own if not _is_compiled(file)}


def _differing(old: Path, olds: set[str], new: Path, news: set[str]) -> list[FileDiff]:
    same = {path for path in olds & news if filecmp.cmp(old / path, new / path, shallow=False)}
    return [
        FileDiff(
            path,
            (old / path).read_bytes() if path in olds else None,
            (new / path).read_bytes() if path in news else None,
        )
        for path in sorted((olds | news) - same)
    ]


def _sources(site: Path) -> set[str]:
    found: set[str] = set()
    for package in paths.PACKAGES:
        for folder, folders, files in os.walk(site / package):
            here = Path(folder).relative_to(site).as_posix()
            skipped = {"__pycache__", *(f for f in folders if f"{here}/{f}" in _NOT_SOURCES)}
            folders[:] = set(folders) - skipped
            found.update(f"{here}/{file}" for file in files if not _is_compiled(file))
    return set(filter(paths.is_python, found))


def _is_compiled(file: str) -> bool:
    return file.endswith(_COMPILED) or ".so." in file
