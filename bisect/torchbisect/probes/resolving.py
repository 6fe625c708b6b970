"""Resolves the packages beside torch, by uv or by pip-compile."""

import ast
import datetime
import json
import logging
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from torchbisect.model.builds import Build
from torchbisect.model.errors import InfraError, UntestableError, UsageError
from torchbisect.model.options import Settings
from torchbisect.model.protocols import Catalog, Unmet
from torchbisect.plumbing.imports import parse_python
from torchbisect.probes.resolver_input import (
    LOGIN,
    ReproNeeds,
    ResolverRequest,
    additions,
    companions,
    held_fixed,
    index_urls,
    local_wheel,
    name_of,
    overrides_for,
    without,
)
from torchbisect_workers.blobs import Blobs
from torchbisect_workers.envs import lockfile, project
from torchbisect_workers.envs.commands import Completed
from torchbisect_workers.envs.installers import LOGIN_ONLY, NETWORK, Workbench, workbench
from torchbisect_workers.envs.pythons import find_python, uv
from torchbisect_workers.redact import redact
from torchbisect_workers.types import Installer, Wheel

_NO_SOLUTION = (
    r"No solution found|ResolutionImpossible|DistributionNotFound|No matching distribution"
    r"|does not provide upload-time|requires a different Python|conflicting URLs"
    r"|Failed to build|subprocess-exited-with-error|Distribution not found at"
)


class UnsolvableError(Exception):
    """The indexes answered, and nothing in them fits."""


@dataclass(frozen=True)
class Resolver:
    cache: Path
    installer: Installer
    python: str
    variables: Mapping[str, str]
    indexes: Sequence[str]

    def resolve(self, request: ResolverRequest) -> dict[str, str]:
        """Each package's line of the lock."""
        lines = [*without(request.requirements, request.overrides), *request.forced()]
        if not lines:
            return {}
        with workbench(self.cache, self.variables, self.indexes) as bench:
            bounds = self._write(bench, "constraints.txt", request.constraints)
            included = [f"-c {bounds.name}"] if request.constraints else []
            self._write(bench, "requirements.in", [*lines, *included])
            preferred = lockfile.pins(request.preferred)
            output = bench.write(
                "requirements.txt",
                "".join(
                    f"{line}\n"
                    for name, line in preferred.items()
                    if " @ " not in line and name not in request.overrides
                ),
            )
            done = (self._uv if self.installer == "uv" else self._pip_tools)(bench, request)
            found = lockfile.pins_in(LOGIN.sub("", output.read_text(encoding="utf-8")))
        if not done.ok:
            unsolvable = done.says(_NO_SOLUTION) and not done.says(NETWORK)
            raise (UnsolvableError if unsolvable else UntestableError)(_gist(done))
        # Wheels keep the URL and hash that they were asked for by.
        given = lockfile.pins_in(LOGIN.sub("", "\n".join(lines)))
        wheels = {name: line for name, line in given.items() if re.search(r"\.whl(#|$)", line)}
        return {name: wheels.get(name, line) for name, line in found.items()}

    def _write(self, bench: Workbench, name: str, lines: Sequence[str]) -> Path:
        text = LOGIN.sub("", "".join(f"{line}\n" for line in lines))
        return bench.write(name, lockfile.for_this_machine(text, self.cache))

    def _uv(self, bench: Workbench, request: ResolverRequest) -> Completed:
        left_out = [name for name, line in request.overrides.items() if not line]
        lines = [*request.forced(), *(f"{name} ; python_version<'0'" for name in left_out)]
        words: list[str | Path] = [uv(), "pip", "compile", "requirements.in", "--quiet"]
        words += ["--output-file=requirements.txt", "--no-header", "--no-annotate", "--no-sources"]
        if self.python.endswith("t"):  # only a real free-threaded Python gives its wheel tags
            words += ["--python", find_python(self.python, bench.variables)]
        else:
            words += ["--python", sys.executable, f"--python-version={self.python}"]
        words += ["--overrides", self._write(bench, "overrides.txt", lines).name]
        if request.as_of:
            words.append(f"--exclude-newer={_end_of(request.as_of)}")
        return bench.fetch(words, afresh=["--refresh"])

    def _pip_tools(self, bench: Workbench, request: ResolverRequest) -> Completed:
        python = find_python(self.python, bench.variables)
        script = bench.write("compile.py", Path(__file__).with_name("pip_compile.py").read_text())
        words: list[str | Path] = [python, script, ",".join(request.overrides)]
        words += ["requirements.in", "--output-file=requirements.txt", "--no-config", "--quiet"]
        words += ["--allow-unsafe", "--strip-extras", "--no-header", "--no-annotate"]
        words += ["--no-emit-options", *bench.pip_indexes()]
        if request.as_of:
            words.append(f"--uploaded-prior-to={_end_of(request.as_of)}")
        return bench.fetch(words, ["--pip-args=--no-cache-dir"], **bench.pip_tools(python))


def _end_of(day: str) -> str:
    return f"{datetime.date.fromisoformat(day) + datetime.timedelta(days=1)}T00:00:00Z"


def _gist(done: Completed) -> str:
    """The end of a resolver's output, without the frames of pip-compile's traceback.

    Only a traceback's last line says anything.
    """
    output = re.sub(r"(?m)^Traceback .*\n(?: .*\n)*", "", done.output)
    return Completed(done.code, output).tail()


# The two resolutions: a repro's own requirements once, and then each build beside them.


def resolve_held(settings: Settings, needs: ReproNeeds, build: Build, catalog: Catalog) -> str:
    """The versions that every build gets, resolved as if torch asked for nothing."""
    wheels = [catalog.wheel_for(one, build, needs.as_of) for one in needs.indexed]
    wheels += [_stored(settings, path) for path in filter(None, map(local_wheel, needs.lines))]
    forced = {lockfile.wheel_name(wheel.filename): lockfile.wheel_line(wheel) for wheel in wheels}
    overrides, preferred = {**forced, "torch": None}, "\n".join(needs.preferred)
    request = ResolverRequest(needs.lines, overrides, preferred, needs.as_of, needs.constraints)
    followers = [requirement.name for requirement in needs.followers]
    # The build's own index comes last, so that the result is the same whichever build is first.
    # PyTorch's indexes may lack upload times.
    choices = [
        index_urls(
            replace(settings, index="auto") if needs.as_of else settings, needs, None, catalog
        ),
        index_urls(settings, needs, build, catalog),
    ]
    trouble = ""
    for urls in dict.fromkeys(choices):
        resolver = _resolver(settings, build, urls)
        try:
            found = _with_companions(resolver, request, followers)
        except UnsolvableError as error:
            trouble = trouble or str(error)
        except UntestableError as error:
            raise UntestableError(f"Cannot resolve the packages beside torch:\n{error}") from None
        else:
            return lockfile.text_of({k: v for k, v in found.items() if k not in followers})
    dated = f" as of {needs.as_of}" if needs.as_of else ""
    raise UsageError(
        f"The requirements of {needs.repro} ({redact(', '.join(needs.lines))}) cannot be resolved "
        f"for Python {build.python}{dated}:\n{trouble}\nCheck the names and versions in "
        "`requires`, --with and the project's dependencies."
    )


def _with_companions(
    resolver: Resolver, request: ResolverRequest, followers: Sequence[str]
) -> dict[str, str]:
    own = request.requirements
    alone = None
    for more in companions(own, followers):
        try:
            return resolver.resolve(replace(request, requirements=(*own, *more)))
        except UnsolvableError:
            alone = alone or resolver.resolve(request)  # raises if the fault is the repro's
    return alone or {}


def resolve_lock(
    settings: Settings, needs: ReproNeeds, held: str, build: Build, catalog: Catalog
) -> str:
    assert build.wheel is not None
    forced = {*map(name_of, build.pins)}
    forced |= {lockfile.wheel_name(wheel.filename) for wheel in build.extra_wheels}
    followers = [catalog.wheel_for(one, build) for one in needs.followers if one.name not in forced]
    wheels = {k: v for k, v in lockfile.pins(held).items() if re.search(r"\.whl(#|$)", v)}
    torch_needs = catalog.requirements_of(build.wheel) if build.pins else ()
    bare = ResolverRequest((), overrides_for(build, followers, torch_needs), preferred=held)
    request = replace(bare, overrides={**wheels, **bare.overrides}, constraints=needs.constraints)
    resolver = _resolver(settings, build, index_urls(settings, needs, build, catalog))
    choices = additions(lockfile.wheel_version(build.wheel.filename), needs.lines)

    def attempt(loose: Iterable[str]) -> dict[str, str]:
        own = held_fixed(needs.lines, held, {"numpy", "setuptools", *loose})
        own += tuple(one.spec for one in needs.followers)  # for their extras
        return _first(resolver, [replace(request, requirements=(*own, *more)) for more in choices])

    try:
        try:
            return lockfile.text_of(attempt(()))
        except UnsolvableError:
            if not needs.lines:
                raise
            # What torch itself needs may move, within what the repro allows.
            return lockfile.text_of(attempt(resolver.resolve(bare)))
    except (UnsolvableError, UntestableError) as error:
        raise UntestableError(_why_not(build.label, build.wheel, str(error))) from None


def _why_not(label: str, wheel: Wheel, output: str) -> str:
    """The message for a build whose packages cannot be resolved.

    An index may list a nightly whose file is gone, and then the message blames the index.
    """
    status = re.search(r"\b(40[34]) (Forbidden|Not Found|Client Error)", output)
    if status and wheel.url and re.search(rf"(fetch|url): {re.escape(wheel.url)}", output):
        return f"The index lists {label}, but answers {status[1]} for its wheel, {wheel.url}"
    return f"Cannot resolve the packages of {label}:\n{output}"


def _first(resolver: Resolver, requests: Sequence[ResolverRequest]) -> dict[str, str]:
    for request in requests[:-1]:
        try:
            return resolver.resolve(request)
        except UnsolvableError:
            continue
    return resolver.resolve(requests[-1])


def _resolver(settings: Settings, build: Build, urls: Sequence[str]) -> Resolver:
    return Resolver(settings.cache.resolve(), settings.installer, build.python, os.environ, urls)


def _stored(settings: Settings, path: Path) -> Wheel:
    return Wheel(path.name, sha256=Blobs(settings.cache).put_file(path))


# Finds the lines of a lock that cannot be had, so that the rest can be.


def _unreachable(line: str) -> Unmet:
    return Unmet(line, "it cannot be fetched", is_unreachable=True)


def unmet_lines(
    settings: Settings, needs: ReproNeeds, pins: Sequence[str], build: Build, catalog: Catalog
) -> list[Unmet]:
    """The indexes and lines that fail by themselves, and any conflict among the rest.

    Raises UntestableError if no index answers.
    """

    def trouble(
        indexes: Sequence[str], lines: Sequence[str], *, agree: bool = False
    ) -> Exception | None:
        """Unless they must `agree`, with each other and with torch, each pin overrides."""
        urls = index_urls(settings, replace(needs, indexes=tuple(indexes)), build, catalog)
        overrides = {name_of(line): line for line in lines if line in pins} | {"torch": None}
        request = ResolverRequest(tuple(lines), overrides_for(build, ()) if agree else overrides)
        try:
            _resolver(settings, build, urls).resolve(request)
        except (UnsolvableError, UntestableError) as error:
            return error
        return None

    def among(lines: Sequence[str]) -> Iterator[Unmet]:
        if not lines or not (error := trouble(indexes, lines)):
            return
        if len(lines) > 1:
            yield from among(lines[: len(lines) // 2])
            yield from among(lines[len(lines) // 2 :])
        elif isinstance(error, UnsolvableError):
            public = lines[0].partition("+")[0] if "==" in lines[0] else lines[0]
            is_met = public != lines[0] and not trouble(indexes, [public])
            yield Unmet(lines[0], _first_sentence(error), public if is_met else "")
        elif " @ " in lines[0]:
            yield _unreachable(lines[0])
        else:
            raise error

    every, indexes = [*pins, *needs.lines], list(needs.indexes)
    if not trouble(indexes, every, agree=True):
        return []
    if isinstance(outage := trouble((), ["setuptools"]), UntestableError):
        raise outage
    asked = (url for url in indexes if not url.endswith(LOGIN_ONLY))
    down = [url for url in asked if isinstance(trouble([url], ["setuptools"]), UntestableError)]
    indexes = [url for url in indexes if url not in down]
    found = [*map(_unreachable, down), *among(every)]
    instead = {each.line: each.instead for each in found}
    rest = [instead.get(line, line) for line in every if instead.get(line, line)]
    if pins and (conflict := trouble(indexes, rest, agree=True)):
        found.append(Unmet("", _first_sentence(conflict)))
    return found


def _first_sentence(error: Exception) -> str:
    """The resolver's reason, without its heading and its conclusion."""
    text = " ".join(str(error).split())
    reason = re.search(r"Because (.*?)(?: and you require|, we can conclude)", text)
    return (reason[1] if reason else text)[:200]


# Reads a project's dependencies, by building its metadata only when they are not written out.

_NEEDS_TORCH = (
    "The project in %s needs torch to build, so its dependencies cannot be read."
    " List them under `requires`."
)
_ASK_BACKEND = """\
import json, pathlib, sys
from importlib.metadata import PathDistribution
from build import ProjectBuilder
from build.env import DefaultIsolatedEnv

with DefaultIsolatedEnv(installer=sys.argv[2]) as env:
    builder = ProjectBuilder.from_isolated_env(env, sys.argv[1])
    env.install(builder.build_system_requires)
    env.install(builder.get_requires_for_build("wheel"))
    info = pathlib.Path(builder.metadata_path("metadata"))
pathlib.Path("requires.json").write_text(json.dumps(PathDistribution(info).requires or []))
"""


def project_dependencies(
    settings: Settings, folder: Path, indexes: Sequence[str], extras: Collection[str] = ()
) -> list[str]:
    if not any((folder / name).exists() for name in ("pyproject.toml", "setup.py")):
        raise UsageError(
            f"The project in {folder} has no pyproject.toml or setup.py to install it by. "
            "Add one, or say `install: none`."
        )
    try:
        table = project.pyproject(folder).get("project")
        needs_torch = project.builds_with_torch(folder)
        if table is not None and "dependencies" not in table.get("dynamic", ()):
            optional = table.get("optional-dependencies", {})
            lines = list(table.get("dependencies", ()))
            lines += [line for extra in extras for line in optional.get(extra, ())]
        elif (written := _written_in_setup(folder)) is not None and (needs_torch or not extras):
            lines = written
        elif needs_torch:  # its setup.py cannot be run before there is a torch
            logging.getLogger(__name__).warning(_NEEDS_TORCH, folder)
            lines = []
        else:
            lines = _from_backend(settings, folder, indexes)
        if needs_torch:  # it is built inside the environment
            lines += project.build_requirements(folder)
        parsed = [Requirement(line) for line in lines]
    except (ValueError, TypeError, AttributeError, SyntaxError, InvalidRequirement) as error:
        raise UsageError(f"Cannot read the project's metadata in {folder}: {error}") from None
    lines = [str(one) for one in parsed if "extra ==" not in str(one.marker)]
    for one in (one for one in parsed if one.marker and "extra ==" in str(one.marker)):
        if one.marker and any(one.marker.evaluate({"extra": extra}) for extra in extras):
            one.marker = None
            lines.append(str(one))
    return lines


def _from_backend(settings: Settings, folder: Path, indexes: Sequence[str]) -> list[str]:
    installer = "uv" if settings.installer == "uv" else "pip"
    with workbench(settings.cache.resolve(), os.environ, indexes) as bench:
        words = [sys.executable, "-c", _ASK_BACKEND, str(folder.absolute()), installer]
        done = bench.fetch(words, (), UV=uv(), **project.tidy_build(bench))
        if done.ok:
            return list(json.loads((bench.folder / "requires.json").read_text()))
    reason = "\n".join(line for line in done.output.splitlines() if not line.startswith("  "))
    raise (InfraError if done.says(NETWORK) else UsageError)(
        f"The project in {folder} does not build:\n{Completed(done.code, reason).tail()}\n"
        "Mend its packaging, or say `install: none` and list what it needs under `requires`."
    )


def _written_in_setup(folder: Path) -> list[str] | None:
    """The `install_requires` of setup.py, if it has one, and that is a plain list."""
    script = folder / "setup.py"
    nodes = ast.walk(parse_python(script.read_bytes() if script.exists() else ""))
    given = [n.value for n in nodes if isinstance(n, ast.keyword) and n.arg == "install_requires"]
    if len(given) == 1 and isinstance(given[0], ast.List | ast.Tuple):
        with suppress(ValueError):
            return list(ast.literal_eval(given[0]))
    return None
