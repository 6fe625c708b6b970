"""Commands for a reader to paste. Each is the run's own request, with some flags changed."""

import os
import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import PurePath

from torchbisect.git.commits import is_sha
from torchbisect.model.builds import Build
from torchbisect.model.errors import UsageError
from torchbisect.model.records import LOCATED, Cell, Culprit, Finding, Reduced, Result, Run
from torchbisect.model.sides import REVISION, WORKING_TREE, parse_sides
from torchbisect.model.words import short
from torchbisect.reports.sides import Sides, name_of
from torchbisect.request import (
    CELLS,
    PROBE,
    SEARCH,
    AnyRequest,
    DivergeRequest,
    Request,
    RunRequest,
    StartRequest,
    split_at_dashes,
)
from torchbisect_workers.redact import PLACEHOLDER, with_placeholders, without_credentials

_OF_SCRIPTS = (".py", ".sh", ".bash", ".ipynb", ".md", ".txt")
_parsed = lru_cache(maxsize=4)(Request.from_argv)  # a page asks for each of thousands of cells


def storable(argv: Sequence[str]) -> tuple[str, ...]:
    """The command with placeholders for its secrets. An index's URL just loses its login."""
    own, rest = split_at_dashes(argv)
    words = with_placeholders([*map(without_credentials, own), *rest])
    return tuple(word.encode(errors="replace").decode() for word in words)


def line(argv: Sequence[str]) -> str:
    """The command for a shell, without its secrets."""
    return " ".join(map(_quoted, ["bisect", *storable(argv)]))


def _quoted(word: str) -> str:
    """For a shell, which fills each placeholder and takes all else as it is."""
    if not PLACEHOLDER.search(word):
        return shlex.quote(word)
    special = rf'(?!{PLACEHOLDER.pattern})[$`"\\]'
    return '"' + re.sub(special, r"\\\g<0>", word).replace("!", '"\\!"') + '"'


def one_cell(run: Run, result: Result, test: str = "") -> str:
    """The run's command, narrowed to one cell on one build."""
    try:
        request = _parsed(run.argv)
    except UsageError:  # as when a placeholder stands for a number; the whole run repeats it too
        return line(run.argv)
    build = result.build
    again = _on_build(request, result.repro, replace(build, label=build.plain_label))
    again = _in_cell(again, result.cell, [test] if test else request.tests, request)
    if build.is_patched and isinstance(request, RunRequest):
        again = replace(again, patch=request.patch, torch_repo=request.torch_repo)
    return line(again.to_argv())


def one_finding(finding: Finding, request: Request) -> str:
    """The shortest search that shows the finding again."""
    if isinstance(request, DivergeRequest):
        return line(_same_pair(finding, request).to_argv())
    return line(_search_for(finding, request).to_argv())


def _same_pair(finding: Finding, request: DivergeRequest) -> DivergeRequest:
    """The request for this finding's cells alone, on the build that they ran on."""
    sides = parse_sides(request.good, request.bad, request.torch)
    free = {a: v for a, v in finding.cell.items() if not any(a in side.cell for side in sides)}
    again = _in_cell(replace(request, json=False, relock=False, budget=None), free, None, request)
    if finding.after_build and not (request.builds or request.project_sides):
        again = replace(again, torch=_as_given(finding.after_build, ()))
    return again


def _after_diverge(finding: Finding, request: DivergeRequest, run: Run, chosen: str) -> list[str]:
    if finding.stop.code == "errors":
        return [f"bisect resume {run.id}"]
    if not finding.parting:
        return [f"bisect logs {run.id} --all"] if finding.kind == "inconclusive" else []
    page = f"bisect show {run.id} --format html > diverge.html"
    good, bad = parse_sides(request.good, request.bad, request.torch)
    ends = (good.build, bad.build)
    if request.project_sides:
        ends = (None, None) if good.cell or bad.cell else (request.good, request.bad)
    if not all(ends) or good.cell != bad.cell:
        return [page, f"bisect shell {chosen}"]
    search = _in_cell(request.keeping(StartRequest, PROBE), finding.cell, None, request)
    search = replace(search, repro=request.repro, good=ends[0], bad=ends[1], parity="tensors")
    search = replace(search, torch=request.torch if request.project_sides else None)
    return [page, line(search.to_argv())]


def _search_for(finding: Finding, request: Request) -> StartRequest:
    search = request.keeping(StartRequest, PROBE, SEARCH)
    search = replace(search, repro=_operand(finding.repro, request))
    search = _in_cell(search, finding.cell, list(finding.tests[:1]) or request.tests, request)
    if finding.metric and not search.metric:  # a gate's, or one that must stay exact
        search = replace(search, metric=finding.metric.name)
    if request.project_sides:
        return search
    if finding.torch_is_held and isinstance(request, RunRequest):
        return _beside_torch(finding, search, request)
    before = _published(finding.before, finding.before_build)
    after = _published(finding.after, finding.after_build)
    # The pair alone would not repeat a search whose commits reach past it.
    if finding.kind not in LOCATED or finding.searched_to or not (before and after):
        return search
    if before != after:
        good, bad = (after, before) if finding.kind == "fix" else (before, after)
        search = replace(search, good=good, bad=bad)
    return search if finding.kind == "changed" else replace(search, find=None)


def _beside_torch(finding: Finding, search: StartRequest, request: RunRequest) -> StartRequest:
    """For a scheduled run's finding among the project's revisions, or a package's releases."""
    old, new = finding.before_build, finding.after_build
    if not (old and new):
        return search
    search = replace(search, torch=_as_given(new.torch, request.builds))
    if finding.evidence != "revision":
        package = (finding.package or "").partition(",")[0] or None
        return replace(search, package=package, good=finding.before, bad=finding.after)
    # A commit that stands for the working tree has no label of its own SHA.
    good, bad = (b.label[:40] if is_sha(b.label[:40]) else WORKING_TREE for b in (old, new))
    return replace(search, good=f"{REVISION}{short(good)}", bad=f"{REVISION}{short(bad)}")


def next_steps(finding: Finding, request: Request, run: Run, number: int) -> list[str]:
    """The one or two commands that make sense after the run's finding of this number."""
    chosen = name_of(run, finding)
    if isinstance(request, DivergeRequest):
        return _after_diverge(finding, request, run, chosen)
    culprit = finding.culprit or Culprit()
    again = replace(request, json=False, relock=False)
    if finding.remedy:
        return [line(_with_remedy(finding, again).to_argv())]
    if finding.stop.code in ("budget", "errors"):
        return [f"bisect resume {run.id}"]
    if finding.kind not in LOCATED:
        if finding.stop.code == "max_probes":
            return [line(replace(again, max_probes=2 * request.max_probes).to_argv())]
        if finding.signature and finding.kind == "always_failing":
            return [f"bisect shell {chosen}", *_after_diagnosis(finding, request, run, chosen)]
        return [f"bisect logs {run.id} --all"]
    ends = (finding.before_build, finding.after_build, finding.searched_to)
    builds = {build.label: build for build in ends if build}
    build = builds.get(culprit.applies_to or "")
    # `run` has no revision or lock, so it would try the patch in another job.
    if culprit.diff and build and not (build.interpreter or build.is_of_project):
        file = f"{run.id.rpartition('-')[2]}-{number}.diff"
        patched = replace(_on_build(request, finding.repro, build), patch=file)
        second = f"bisect show {chosen} --format diff > {file} && {line(patched.to_argv())}"
    elif finding.kind == "fix" or finding.cause != "torch" or finding.torch_is_held:
        second = f"bisect logs {chosen} --diff"
    else:
        second = f"bisect show {chosen} --format issue"
    is_installed = culprit.locations and finding.evidence != "revision"
    stops = " --break" if is_installed and finding.kind != "fix" else ""
    return [f"bisect shell {chosen}{stops}", second]


def _after_diagnosis(finding: Finding, request: Request, run: Run, chosen: str) -> list[str]:
    """For a failure with no good build: the way to its fix's lines, a report, or its place."""
    build, diagnosis = finding.after_build, finding.diagnosis
    if diagnosis.backport:
        return [f"bisect show {chosen} --format diff"]
    if build and finding.fixed_in:
        search = replace(_search_for(finding, request), torch=None, find=None, depth="line")
        search = replace(search, good=finding.fixed_in, bad=_as_given(build, request.builds))
        return [line(search.to_argv())]
    if finding.is_explained:
        return [f"bisect show {chosen} --format issue"]
    if not build or finding.tests or build.is_of_project:
        return []
    itself = _in_cell(request.keeping(DivergeRequest, PROBE), finding.cell, None, request)
    operand, torch = _operand(finding.repro, request), _as_given(build, request.builds)
    return [line(replace(itself, repro=operand, torch=torch).to_argv())]


def after_reduction(both: Sides, reduced: Reduced, file: str) -> list[str]:
    """The report with the small script, and the search that goes on from it."""
    if not reduced.is_confirmed:
        return []
    request, finding = _parsed(both.run.argv), both.finding
    bad, report = both.of("bad").build, f"bisect show {both.name} --format issue"
    if bad.patch:  # no BUILD names it
        return [report]
    search = replace(request.keeping(StartRequest, PROBE), command=(), config=None, blocks=None)
    search = replace(
        search, repro=file, ranks=reduced.ranks, requirements=None, parity=None, on_cpu=False
    )
    good = both.good.build if both.good else bad
    if good.patch:
        good = bad
    ends = [_as_given(build.torch, request.builds) for build in (good, bad)]
    if ends[0] == ends[1]:
        search = replace(search, torch=ends[1])
    else:
        search = replace(search, good=ends[0], bad=ends[1])
    if finding and finding.torch_is_held:
        search = replace(search, package=finding.package, good=finding.before, bad=finding.after)
    return [report, line(search.to_argv())]


def _with_remedy(finding: Finding, request: Request) -> Request:
    """A remedy's flags are those of `start`. Its `--expect` takes the place of `--like`."""
    search = request if isinstance(request, StartRequest) else _search_for(finding, request)
    if "--expect" in finding.remedy:
        search = replace(search, like=None)
    return search.with_flags(finding.remedy)


def _on_build(request: Request, repro: str, build: Build) -> RunRequest:
    """The request's cells of one repro, run on one build."""
    operand = _operand(repro, request)
    return replace(
        request.keeping(RunRequest, PROBE, CELLS),
        repros=None if operand is None else [operand],
        torch=[_as_given(build, request.builds)],
    )


def _in_cell(
    request: AnyRequest, cell: Cell, tests: list[str] | None, typed: Request
) -> AnyRequest:
    cases = [cell["case"]] if "case" in cell else None
    values = {axis: [value] for axis, value in cell.items() if axis != "case"}
    if typed.parity:  # each axis's first value is the baseline's, so it must stay the first
        given = (text.partition("=") for text in reversed(typed.sets or ()))
        first = {axis.strip(): labels.split(",")[0].strip() for axis, _, labels in given}
        values = {axis: [first[axis], *own] for axis, own in values.items() if axis in first}
    sets = [f"{axis}={','.join(dict.fromkeys(own))}" for axis, own in values.items()]
    return replace(request, cases=cases, sets=sets or None, sample=None, tests=tests)


def _operand(repro: str, request: Request) -> str | None:
    """The word that names the repro, or None for a command after `--`."""
    if request.command and not request.operands:
        return None
    return as_typed(repro, request.operands)


def as_typed(repro: str, words: Sequence[str]) -> str:
    """The word that named the repro. A script's repro is named by the stem of its path."""
    for word in words:
        if os.path.normpath(word) == repro:
            return word
    alike = [word for word in words if PurePath(word).stem == repro]
    # A config's repro may have a dot in its name too, so what is surely a path goes first.
    paths = (word for word in alike if "/" in word or word.endswith(_OF_SCRIPTS))
    return next(paths, alike[0] if alike else repro)


def _as_given(build: Build, specs: Iterable[str]) -> str:
    """The BUILD that names this build. A wheel or an interpreter has no name but its path."""
    filename = build.wheel.filename if build.kind == "wheel" and build.wheel else None
    paths = (spec for spec in specs if PurePath(spec).name == filename)
    return build.interpreter or next(paths, build.spec)


def _published(label: str | None, build: Build | None) -> str | None:
    if build is None or build.kind in ("wheel", "interpreter"):
        return None
    return build.spec if build.label == label else label  # a package's version is no torch's
