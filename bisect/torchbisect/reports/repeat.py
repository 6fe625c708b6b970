"""Commands for a reader to paste."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath

from torchbisect.model.builds import Build
from torchbisect.model.options import SearchOptions
from torchbisect.model.records import LOCATED, Cell, Culprit, Finding, Result, Run
from torchbisect.reports.sides import finding_of
from torchbisect_workers.redact import PLACEHOLDER, with_placeholders, without_credentials

Flag = tuple[str, ...]  # with its value, as one word or two

# The flags that bear on a result, in the order in which they are written. The others choose cells
# and builds, or say how to report.
_OF_A_PROBE = (
    *("--config", "--ranks", "--timeout", "--with", "--as-of", "--python", "--device", "--variant"),
    *("--index", "--nightly-index", "--block", "--on-cpu"),
)
_OF_A_SEARCH = (
    *("--torch-repo", "--source-command", "--depth", "--expect", "--like", "--metric"),
    *("--package", "--package-repo", "--torch"),
)
_OF_SCRIPTS = (".py", ".sh", ".bash", ".ipynb", ".md", ".txt")
_HOW_IT_RUNS = {"--installer": "uv", "--launcher": "auto"}
_DEFAULTS = {**_HOW_IT_RUNS, "--from-source": "ask"}
_SWITCHES = (
    "--bisect",
    "--json",
    "--relock",
    "--rerun",
    "--reuse",
    "--on-cpu",
)  # they take no value


def storable(argv: Sequence[str]) -> tuple[str, ...]:
    """The command with placeholders for its secrets. An index's URL just loses its login."""
    end = argv.index("--") if "--" in argv else len(argv)
    words = with_placeholders([*map(without_credentials, argv[:end]), *argv[end:]])
    return tuple(word.encode(errors="replace").decode() for word in words)


def typed(run: Run) -> str:
    return _line(run.argv)


def one_cell(run: Run, result: Result, test: str = "") -> str:
    """The run's command, narrowed to one cell on one build."""
    split = run.argv.index("--") if "--" in run.argv else len(run.argv)
    flags = parsed(run.argv[1:split])[1]
    specs = (flag[-1].removeprefix("--torch=") for flag in flags if name_of(flag) == "--torch")
    build = result.outcome.build
    torch = _as_given(replace(build, label=build.plain_label), specs)
    of_patch = ("--patch", "--torch-repo") if build.is_patched else ()
    kept = [flag for flag in flags if name_of(flag) in (*_OF_A_PROBE, *_HOW_IT_RUNS, *of_patch)]
    tests = [("--test", test)] if test else [flag for flag in flags if name_of(flag) == "--test"]
    wanted = [*_cell_flags(result.cell), *tests, ("--torch", torch), *kept]
    return _command("run", _operand(result.repro, run.argv), wanted, run.argv[split + 1 :])


def amended(argv: Sequence[str], remedy: Sequence[str]) -> str:
    return _line(with_flags(argv, remedy))


def with_flags(argv: Sequence[str], remedy: Sequence[str]) -> list[str]:
    """The command as it was typed, with these flags in place of those that they overrule."""
    split = argv.index("--") if "--" in argv else len(argv)
    (repros, flags), added = parsed(argv[1:split]), parsed(remedy)[1]
    names = {name_of(flag) for flag in added} - {"--with"}
    names |= {"--like"} if "--expect" in names else set()
    kept = [flag for flag in flags if name_of(flag) not in (*names, "--json", "--relock")]
    words = [word for flag in (*kept, *added) for word in flag]
    return [argv[0], *repros, *words, *argv[split:]]


def one_finding(
    finding: Finding, argv: Sequence[str], options: SearchOptions, given: Mapping[str, object]
) -> str:
    """The shortest search that shows the finding again. `given` has each flag's value."""
    flags = [*_ends(finding, options), *_cell_flags(finding.cell)]
    if finding.metric and not options.metric:  # a gate's, or one that must stay exact
        given = {**given, "--metric": finding.metric.name}
    given = {**given, "--test": list(finding.tests[:1]) or given.get("--test")}
    for flag in ("--test", *_OF_A_PROBE, *_OF_A_SEARCH, *_DEFAULTS):
        value = given.get(flag)
        values = value if isinstance(value, list) else [value]
        if flag not in _SWITCHES:
            flags += [(flag, str(v)) for v in values if v not in (None, _DEFAULTS.get(flag))]
        elif value:
            flags.append((flag,))
    after = argv[argv.index("--") + 1 :] if "--" in argv else ()
    return _command("start", _operand(finding.repro, argv), flags, after)


def next_steps(finding: Finding, run: Run, number: int) -> list[str]:
    """The one or two commands that make sense after the run's finding of this number."""
    is_default = finding is finding_of(run, None)
    chosen = run.id if is_default else f"{run.id} --finding {number}"
    culprit = finding.culprit or Culprit()
    if finding.remedy:
        return [amended(run.argv, finding.remedy)]
    if finding.stop.code in ("budget", "errors"):
        return [f"bisect resume {run.id}"]
    if finding.kind not in LOCATED:
        if finding.stop.code == "max_probes":
            given = [f[-1].rpartition("=")[2] for f in _flags(run) if name_of(f) == "--max-probes"]
            return [
                amended(
                    run.argv,
                    (
                        "--max-probes",
                        str(2 * int(given[-1] if given else SearchOptions.max_probes)),
                    ),
                )
            ]
        has_failed = finding.signature and finding.kind == "always_failing"
        return [f"bisect shell {chosen}" if has_failed else f"bisect logs {run.id} --all"]
    ends = (finding.before_build, finding.after_build, finding.searched_to)
    builds = {build.label: build for build in ends if build}
    if culprit.diff and (build := builds.get(culprit.applies_to or "")) and not build.interpreter:
        file = f"{run.id.rpartition('-')[2]}-{number}.diff"
        second = (
            f"bisect show {chosen} --format diff > {file} && {_patching(finding, run, build, file)}"
        )
    elif finding.kind == "fix" or finding.cause != "torch":
        second = f"bisect logs {chosen} --diff"
    else:
        second = f"bisect show {chosen} --format issue"
    stops = " --break" if culprit.locations and finding.kind != "fix" else ""
    return [f"bisect shell {chosen}{stops}", second]


def _patching(finding: Finding, run: Run, build: Build, file: str) -> str:
    flags = _flags(run)
    kept = (*_OF_A_PROBE, *_HOW_IT_RUNS, "--set", "--case", "--sample", "--test")
    ends = (f[-1].rpartition("=")[2] for f in flags if name_of(f) in ("--good", "--bad", "--torch"))
    wanted = [flag for flag in flags if name_of(flag) in kept]
    wanted += [("--torch", _as_given(build, ends)), ("--patch", file)]
    after = run.argv[run.argv.index("--") + 1 :] if "--" in run.argv else ()
    return _command("run", _operand(finding.repro, run.argv), wanted, after)


def _flags(run: Run) -> list[Flag]:
    return parsed(run.argv[1 : run.argv.index("--") if "--" in run.argv else None])[1]


def _command(verb: str, repro: Sequence[str], flags: Iterable[Flag], after: Sequence[str]) -> str:
    words = [word for flag in flags for word in flag]
    return _line([verb, *repro, *words, *(["--", *after] if after else [])])


def _line(argv: Sequence[str]) -> str:
    return " ".join(map(_quoted, ["bisect", *storable(argv)]))


def _quoted(word: str) -> str:
    """For a shell, which fills each placeholder and takes all else as it is."""
    if not PLACEHOLDER.search(word):
        return shlex.quote(word)
    special = rf'(?!{PLACEHOLDER.pattern})[$`"\\]'
    return '"' + re.sub(special, r"\\\g<0>", word).replace("!", '"\\!"') + '"'


def _operand(repro: str, argv: Sequence[str]) -> list[str]:
    """The word that names the repro, or none for a command after `--`."""
    words = parsed(argv[1 : argv.index("--") if "--" in argv else None])[0]
    return [] if "--" in argv and not words else [as_typed(repro, words)]


def _cell_flags(cell: Cell) -> list[Flag]:
    return [
        ("--case", value) if axis == "case" else ("--set", f"{axis}={value}")
        for axis, value in cell.items()
    ]


def parsed(argv: Sequence[str]) -> tuple[list[str], list[Flag]]:
    """The repros as they were typed, and each flag with its value."""
    flags: list[Flag] = []
    repros, words = [], iter(argv)
    for word in words:
        if not word.startswith("--"):
            repros.append(word)
        else:
            flags.append((word,) if "=" in word or word in _SWITCHES else (word, next(words, "")))
    return repros, flags


def name_of(flag: Flag) -> str:
    return flag[0].partition("=")[0]


def as_typed(repro: str, words: Sequence[str]) -> str:
    """The word that named the repro. A script's repro is named by the stem of its path."""
    for word in words:
        if os.path.normpath(word) == repro:
            return word
    alike = [word for word in words if PurePath(word).stem == repro]
    # A config's repro may have a dot in its name too, so what is surely a path goes first.
    paths = (word for word in alike if "/" in word or word.endswith(_OF_SCRIPTS))
    return next(paths, alike[0] if alike else repro)


def _as_given(build: Build, lists: Iterable[str]) -> str:
    """The BUILD that names this build. A wheel or an interpreter has no name but its path."""
    filename = build.wheel.filename if build.kind == "wheel" and build.wheel else None
    specs = (spec for specs in lists for spec in specs.split(","))
    paths = (spec for spec in specs if PurePath(spec).name == filename)
    return build.interpreter or next(paths, build.spec)


def _ends(finding: Finding, options: SearchOptions) -> Iterator[Flag]:
    good, bad = options.good, options.bad
    before = _published(finding.before, finding.before_build)
    after = _published(finding.after, finding.after_build)
    # The pair alone would not repeat a search whose commits reach past it.
    is_located = finding.kind in LOCATED and not finding.searched_to
    if before and after and before != after and is_located:
        good, bad = (after, before) if finding.kind == "fix" else (before, after)
    if good:
        yield "--good", good
    if bad:
        yield "--bad", bad
    if options.find and not (is_located and before and after and finding.kind != "changed"):
        yield "--find", options.find


def _published(label: str | None, build: Build | None) -> str | None:
    if build is None or build.kind in ("wheel", "interpreter"):
        return None
    return build.spec if build.label == label else label  # a package's version is no torch's
