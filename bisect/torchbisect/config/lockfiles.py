"""Reads what a lock asks for: `pip freeze` output, requirements.txt, pylock.toml or uv.lock."""

import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from optparse import Values
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

import tomli
from packaging.markers import Marker, UndefinedEnvironmentName
from packaging.pylock import Package, Pylock, PylockValidationError
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from torchbisect.config.document import decode
from torchbisect.model.errors import UsageError
from torchbisect.model.protocols import Unmet
from torchbisect_workers import temporary
from torchbisect_workers.envs import lockfile
from torchbisect_workers.envs.commands import run
from torchbisect_workers.envs.project import Read
from torchbisect_workers.envs.pythons import uv
from torchbisect_workers.redact import redact

_ARCHIVES = (".whl", ".tar.gz", ".zip", ".tar.bz2", ".tgz")
_URL = re.compile(r"[a-z][a-z0-9+]*://|file:", re.IGNORECASE)
_EXTRAS = re.compile(r"(.*?)(\[[\w\s,.-]*\])?")
_HONOURED = ("requirements", "constraints", "editables", "index_url", "extra_index_urls", "hashes")


@dataclass
class Declared:
    """Lines are PEP 508. Those for other platforms are left out, and the rest have no marker."""

    pins: dict[str, str] = field(default_factory=dict)  # by name
    requires: list[str] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)
    preferred: list[str] = field(default_factory=list)
    folders: dict[Path, tuple[str, ...]] = field(default_factory=dict)  # projects, with extras
    indexes: list[str] = field(default_factory=list)
    unmet: list[Unmet] = field(default_factory=list)
    has_hashes: bool = False


class LockReader:
    """Adds up what files ask for. Where two pin one package, the later has the last word."""

    def __init__(self, read: Read, python: str, project: Path) -> None:
        self.declared, self._read = Declared(), read
        self.project = project  # where a path such as `-e .` starts
        version = python.removesuffix("t")
        self._machine: dict[str, Any] = {"python_version": version, "extra": ""}
        self._machine["python_full_version"] = f"{version}.99"  # any later fix of it
        self._seen: set[tuple[Path, bool]] = set()

    def file(self, path: Path, *, constrains: bool = False) -> None:
        """Its content tells its format. Raises UsageError if it is none of them."""
        if (path, constrains) in self._seen:
            return
        self._seen.add((path, constrains))
        if (content := self._read(path)) is None:
            raise UsageError(f"the lock {path} does not exist.")
        text = decode(content)
        if re.search(r"(?m)^(<{7}|>{7}) ", text):
            raise UsageError(f"{path} has the markers of a merge conflict. Resolve that first.")
        if not (table := _table(text, path)):
            self._requirements(text, path, constrains)
        elif "lock-version" in table:
            self._pylock(table, path)
        elif isinstance(table.get("version"), int):
            self._uv_lock(text, _packages(table), path)
        else:
            raise UsageError(
                f"{path} is no pylock.toml and no uv.lock. Export it as requirements.txt, or give"
                " the output of `pip freeze`."
            )

    def preferences(self, path: Path) -> None:
        """The versions in another tool's lock, which does not say which of them are installed."""
        self._prefer(_packages(_table(decode(self._read(path) or b""), path)))

    def requirement(self, line: str, *, constrains: bool = False) -> None:
        """A line of PEP 508, or what pip takes in its place: a path or a URL."""
        if why := _unusable(line, constrains):
            self._refuse(line, why)
            return
        if _URL.match(line) or re.match(r"[./~]|[\w.-]+/|\w:\\|\.\\|\S+\.(whl|tar\.gz)$", line):
            self._located(line)
            return
        try:
            parsed = Requirement(line)
        except InvalidRequirement:
            self._refuse(line, "it is no requirement")
            return
        if not self._applies(parsed.marker, line):
            return
        name = parsed.name = canonicalize_name(parsed.name)
        parsed.marker = None
        if constrains:
            self.declared.constraints.append(f"{name}{parsed.specifier}")
        elif parsed.url:
            self._at(name, parsed.url, tuple(sorted(parsed.extras)), line)
        elif pin := _exact(parsed):
            self.declared.pins[name] = pin
            self._extras(name, tuple(sorted(parsed.extras)))
        else:
            self.declared.requires.append(str(parsed))

    # requirements.txt, of which `pip freeze` prints a part

    def _requirements(self, text: str, path: Path, constrains: bool) -> None:
        from pip._internal.req import req_file  # pip offers no other way to its own format

        parse, own = req_file.get_line_parser(None), dict[str, str]()
        for _, line in req_file.preprocess(text):
            if line[0] != "-" and " --" not in line:
                words, options = line, None  # most lines, and making a parser for each is slow
            else:
                try:  # a backslash is no escape in a path from Windows
                    words, options = parse(line.replace("\\", "/"))
                except req_file.OptionParsingError:
                    self._refuse(line, "pip does not know it")
                    continue
            before = dict(self.declared.pins)
            if words.strip():
                self.requirement(words.strip(), constrains=constrains)
            if options:
                self._options(options, line, path, constrains)
            for name, pin in self.declared.pins.items() - before.items():
                if name in own:
                    self._refuse(own[name], f"a later line pins {pin}")
                own[name] = pin

    def _options(self, options: Values, line: str, path: Path, constrains: bool) -> None:
        from pip._internal.req import req_file

        given = vars(options)
        self.declared.has_hashes |= bool(given.get("hashes"))
        for editable in given["editables"]:
            self.requirement(editable)
        for names, are_bounds in (
            (given["requirements"], constrains),
            (given["constraints"], True),
        ):
            for name in names:
                included = Path(os.path.normpath(path.parent / name))
                if self._read(included) is None:
                    self._refuse(line, "there is no such file")
                else:
                    self.file(included, constrains=are_bounds)
        self._indexes(given["index_url"], *given["extra_index_urls"])
        blank = vars(req_file.get_line_parser(None)("")[1])
        others = (key for key in given if key not in _HONOURED and given[key] != blank.get(key))
        if line[0] == "-" and any(others):
            self._refuse(line, "that option has no effect here")

    def _located(self, line: str) -> None:
        """A path or a URL without a name before it, with any extras and marker."""
        place, _, condition = line.partition("; " if _URL.match(line) else ";")
        try:
            marker = Marker(condition) if condition.strip() else None
        except ValueError:
            self._refuse(line, "its marker cannot be read")
            return
        if not self._applies(marker, line):
            return
        place, _, fragment = place.strip().partition("#")
        keys = {key: values[0] for key, values in parse_qs(fragment).items()}
        place, extras = _without_extras(place)
        name, more = _without_extras(keys.pop("egg", ""))
        stem = unquote(re.sub(r"(\.git)?(@[^@:]*)?/?$", "", urlsplit(place).path)).rpartition("/")[
            2
        ]
        if not name and stem.endswith(_ARCHIVES) and not re.search(r"-\d+\.", stem):
            self._refuse(line, "it names no package, as `NAME @ URL` would")
            return
        name = name or (stem.partition("-")[0] if stem.endswith(".whl") else stem)
        name = canonicalize_name(re.sub(r"-\d+\..*", "", name))
        rest = "&".join(f"{key}={value}" for key, value in keys.items())
        self._at(name, f"{place}#{rest}" if rest else place, (*extras, *more), line)

    # uv.lock and pylock.toml

    def _uv_lock(self, text: str, packages: list[dict[str, Any]], path: Path) -> None:
        """What `uv sync` installs. The rest keep their versions, should something ask for them."""
        own = [each for each in packages if {"editable", "virtual"} & {*each["source"]}]
        root = next((each["name"] for each in own if "." in each["source"].values()), None)
        self._requirements(_exported(text, root, path.name), path, constrains=False)
        self._indexes(*(each["source"].get("registry") for each in packages))
        self._prefer(each for each in packages if "registry" in each["source"])
        extras = [f"extra {name}" for each in own for name in each.get("optional-dependencies", ())]
        groups = [f"group {name}" for each in own for name in each.get("dev-dependencies", ())]
        if unasked := [each for each in dict.fromkeys([*extras, *groups]) if each != "group dev"]:
            why = "only what `uv sync` installs is taken (--with adds a package as it is locked)"
            self._refuse(", ".join(unasked), why)

    def _prefer(self, packages: Iterable[dict[str, Any]]) -> None:
        versions = {each["name"]: each["version"] for each in packages if "version" in each}
        unpinned = (name for name in versions if name not in self.declared.pins)
        self.declared.preferred += [f"{name}=={versions[name]}" for name in unpinned]

    def _pylock(self, table: dict[str, Any], path: Path) -> None:
        try:
            lock = Pylock.from_dict(table)
        except PylockValidationError as error:
            raise UsageError(f"{path} is no valid pylock.toml: {error}.") from None
        chosen = {"extras": frozenset(), "dependency_groups": frozenset(lock.default_groups or ())}
        for package in lock.packages:
            if package.marker and not package.marker.evaluate(self._machine | chosen, "lock_file"):
                continue
            place = _place_of(package, path.parent)
            if place and (why := _unusable(place, constrains=False)):
                self._refuse(f"{package.name} @ {place}", why)
            elif place:
                self._at(package.name, place, (), f"{package.name} @ {place}")
            else:
                files = [each.filename for each in package.wheels or ()]
                version = package.version or next(map(lockfile.wheel_version, files), None)
                self.requirement(f"{package.name}=={version}" if version else package.name)
                self._indexes(package.index)
                self.declared.has_hashes = True

    # What a line amounts to

    def _at(self, name: str, place: str, extras: tuple[str, ...], line: str) -> None:
        """A package at a URL or a path. The paths of another machine lead nowhere."""
        declared = self.declared
        if _URL.match(place) and not place.startswith("file:"):
            declared.pins[name] = f"{name} @ {place}"
            self._extras(name, extras)
            return
        text = unquote(urlsplit(place).path) if place.startswith("file:") else place
        path = Path(os.path.normpath(self.project / os.path.expanduser(text.replace("\\", "/"))))
        if path.name.endswith(_ARCHIVES) and path.is_file():
            declared.pins[name] = f"{name} @ {path.as_uri()}"
            self._extras(name, extras)
        elif any(self._read(path / file) is not None for file in ("pyproject.toml", "setup.py")):
            declared.folders[path] = (*declared.folders.get(path, ()), *extras)
        elif " @ " in line:
            version = path.name.endswith(".whl") and lockfile.wheel_version(path.name)
            instead = f"{name}=={version}" if version else name
            declared.unmet.append(Unmet(line, "there is no such file or project here", instead))
            self.requirement(instead)
        else:
            self._refuse(line, "there is no such file or project here")

    def _extras(self, name: str, extras: tuple[str, ...]) -> None:
        if extras:
            self.declared.requires.append(f"{name}[{','.join(extras)}]")

    def _indexes(self, *urls: str | None) -> None:
        self.declared.indexes = list(dict.fromkeys([*self.declared.indexes, *filter(None, urls)]))

    def _applies(self, marker: Marker | None, line: str) -> bool:
        try:
            return marker is None or marker.evaluate(self._machine)
        except (ValueError, UndefinedEnvironmentName):
            self._refuse(line, "its marker cannot be evaluated")
            return False

    def _refuse(self, line: str, why: str) -> None:
        self.declared.unmet.append(Unmet(line, why))


def _table(text: str, path: Path) -> dict[str, Any]:
    """Empty if the text is not meant to be TOML."""
    if not re.search(r"(?m)^\s*(\[\[?[\w.-]+\]|(lock-)?version\s*=[^=])", text):
        return {}
    try:
        return tomli.loads(text)
    except tomli.TOMLDecodeError as error:
        if path.suffix in (".toml", ".lock") or "[[package" in text:
            raise UsageError(f"{path} is not valid TOML: {error}.") from None
        return {}


def _packages(table: dict[str, Any]) -> list[dict[str, Any]]:
    """The entries that have a name, each with a `source`. Their own tool tells of any others."""
    listed = table["package"] if isinstance(table.get("package"), list) else ()
    named = (each for each in listed if isinstance(each, dict) and "name" in each)
    return [
        each if isinstance(each.get("source"), dict) else each | {"source": {}} for each in named
    ]


def _unusable(line: str, constrains: bool) -> str | None:
    """Why the address in this line, if it has one, cannot go into a lock."""
    if not (found := re.search(r"[a-z][a-z0-9+]*://\S*|file:\S*", line, re.IGNORECASE)):
        return None
    try:
        url = urlsplit(found[0])
    except ValueError:
        return "its address cannot be read"
    if redact(f"?{url.query}") != f"?{url.query}":
        return "the secret in its query would be stored; give a login before the host instead"
    return "a constraint cannot name an address here" if constrains else None


@lru_cache(maxsize=64)
def _exported(lock: str, root: str | None, name: str) -> str:
    """What `uv sync` would install from this uv.lock, as requirements.txt."""
    words = [uv(), "export", "--quiet", "--frozen", "--offline", "--no-config", "--no-cache"]
    words += ["--all-packages", "--no-annotate", "--no-header", "--output-file=out.txt"]
    with temporary.folder() as folder:
        (folder / "uv.lock").write_text(lock, encoding="utf-8")
        # uv wants a project beside the lock, and takes all but its name from the lock.
        project = f"[project]\nname = {json.dumps(root)}\nversion = '0'\n" if root else ""
        (folder / "pyproject.toml").write_text(f"{project}[tool.uv.workspace]\nmembers = []\n")
        done = run(words, {"PATH": os.environ.get("PATH", os.defpath), "NO_COLOR": "1"}, folder)
        if not done.ok:
            raise UsageError(f"uv cannot read {name}:\n{done.tail(4)}")
        return (folder / "out.txt").read_text(encoding="utf-8")


def _place_of(package: Package, folder: Path) -> str | None:
    """Its URL or path, unless it comes from an index."""
    if vcs := package.vcs:
        inside = f"#subdirectory={vcs.subdirectory}" if vcs.subdirectory else ""
        url = vcs.url or (folder / (vcs.path or "")).as_uri()
        return f"{vcs.type}+{url.removeprefix(f'{vcs.type}+')}@{vcs.commit_id}{inside}"
    if directory := package.directory:
        return os.path.join(directory.path, directory.subdirectory or "")
    if archive := package.archive:
        return archive.url or str(folder / (archive.path or ""))
    return None


def _exact(parsed: Requirement) -> str | None:
    exact = (one for one in parsed.specifier if one.operator in ("==", "==="))
    version = next((one.version for one in exact if "*" not in one.version), None)
    return version and f"{parsed.name}=={version}"


def _without_extras(text: str) -> tuple[str, tuple[str, ...]]:
    found = _EXTRAS.fullmatch(text)
    assert found
    return found[1], tuple(re.findall(r"[\w.-]+", found[2] or ""))
