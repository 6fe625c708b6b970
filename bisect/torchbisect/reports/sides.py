"""The good and the bad probe that stand for a finding or a failure, and how their logs differ."""

import difflib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from torchbisect.failures import changes, suites
from torchbisect.failures.logs import log_text
from torchbisect.failures.signatures import same
from torchbisect.model.builds import Build
from torchbisect.model.errors import UsageError
from torchbisect.model.records import LOCATED, Finding, Outcome, Result, Run, Signature, cell_text
from torchbisect.model.words import count
from torchbisect.plumbing.grouping import grouped
from torchbisect.search.rules import distance
from torchbisect.store import Store

KEPT_LINES = 2500  # at each end of a log
_VARYING = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r'(?<=File ")[^"\n]*/(?:site|dist)-packages/|/[^\s\'"]*/(?:site|dist)-packages/', ""),
        (r'(?<![\w)\]/:.])/(?:[^\s/\'",:;)]+/)+', ""),
        (r"\btmp\w{8}\b|\bc[a-z0-9]{51}\b", "<name>"),
        (r'(?<=", line )\d+|(?<=\.py:)\d+|(?<=\.cpp:)\d+', "N"),
        (r"\b([VIWEF])\d{3,4} \d\d:\d\d:[\d.]+(?: +\d+(?= ))?", r"\1 <time>"),
        (r"(?:\d{4}[-/]\d\d[-/]\d\d[T _])?\d\d?:\d\d:\d\d(?:[.,]\d+)?Z?", "<time>"),
        (r"\b\d[\d.]* ?(?:[mnuµ]?s|secs?|seconds?|it/s|s/it)\b|\b1\d{9}\.\d+\b", "<time>"),
        (r"\b0x[0-9a-f]{6,}\b", "<address>"),
        (r"(?i)(\bpid\W{1,2}|(?:127\.0\.0\.1\]?|localhost):)\d+", r"\1N"),
    )
]


@dataclass(frozen=True)
class Sides:
    run: Run
    good: Result | None
    bad: Result | None
    finding: Finding | None = None
    test: str = ""
    signature: Signature | None = None

    @property
    def number(self) -> int | None:
        """Of the finding, from 1."""
        return self.run.findings.index(self.finding) + 1 if self.finding else None

    @property
    def name(self) -> str:
        return name_of(self.run, self.finding)

    def of(self, side: str) -> Result:
        if result := self.good if side == "good" else self.bad:
            return result
        raise UsageError(f"run {self.run.id} has no {side} side. `bisect logs` lists its probes.")


def is_probe(id: str | None) -> bool:
    return bool(id and re.fullmatch(r"[0-9a-f]{8}", id))


def probe(store: Store, id: str) -> tuple[Run, Result] | None:
    """The probe with this ID, and the run that ran it."""
    if not is_probe(id) or not (run_id := store.run_of_probe(id)):
        return None
    results = store.outcomes_of(run_id)
    found = next((r for r in results if Path(r.outcome.log).name.startswith(f"{id}-")), None)
    return (store.load_run(run_id), found) if found else None


def finding_of(run: Run, number: int | None) -> Finding | None:
    """That of this number, from 1. By default the first that is located."""
    if number is None:
        return min(run.findings, key=lambda finding: finding.kind not in LOCATED, default=None)
    if not 1 <= number <= len(run.findings):
        raise UsageError(f"--finding: run {run.id} has {count(len(run.findings), 'finding')}.")
    return run.findings[number - 1]


def name_of(run: Run, finding: Finding | None) -> str:
    """The words by which a command is given it."""
    if finding is None or finding is finding_of(run, None):
        return run.id
    return f"{run.id} --finding {run.findings.index(finding) + 1}"


def chosen(store: Store, run: Run, number: int | None) -> tuple[Run, Finding | None]:
    """For a reduction, the run and the finding that it reduced."""
    if run.reduction:
        number, run = number or run.reduction.finding, store.source_of(run)
    return run, finding_of(run, number)


def sides(store: Store, run: Run, number: int | None = None) -> Sides:
    run, finding = chosen(store, run, number)
    return of_finding(run, finding, used(store, run)) if finding else _of_failure(run)


def used(store: Store, run: Run) -> list[Result]:
    """The probes that the run ran, or took from the store."""
    whole = {run.id, *(finding.run for finding in run.findings if finding.run)}
    logs = {line.log for id in whole for line in store.used_probes(id) if line.log}
    ids = sorted({*whole, *(Path(log).parent.name for log in logs)}, reverse=True)
    return [r for id in ids for r in store.outcomes_of(id) if id in whole or r.outcome.log in logs]


def of_finding(run: Run, finding: Finding, results: Sequence[Result]) -> Sides:
    test = next(iter(finding.tests), "")
    own = [result for result in results if result.repro == finding.repro and result.outcome.log]
    good_cell = finding.compared.good_cell if finding.compared else finding.cell
    signature = finding.signature or finding.signature_before

    def on(build: Build | None, *, bad: bool) -> Result | None:
        def rank(result: Result) -> tuple[bool, ...]:
            shown = suites.part(result.outcome, test) if test else result.outcome
            shows = bool(signature and any(same(signature, s) for s in shown.signatures))
            is_kept = Path(result.outcome.log).is_dir()
            return (
                shown.status in ("pass", "fail"),
                shows == bad,
                is_kept,
                _is_plain(result.outcome),
            )

        in_cell = (result for result in own if result.cell == (finding.cell if bad else good_cell))
        alike = (r for r in in_cell if (_identity(r.build) == _identity(build) if build else bad))
        return max(alike, key=rank, default=None)

    good, bad = finding.before_build, finding.searched_to or finding.after_build
    good, bad = (bad, good) if finding.kind == "fix" else (good, bad)
    good_side = on(good, bad=False) if finding.kind in LOCATED else None
    return Sides(run, good_side, on(bad, bad=True), finding, test, signature)


def is_same(one: Build | None, other: Build) -> bool:
    return one is not None and _identity(one) == _identity(other)


def _identity(build: Build) -> tuple[object, ...]:
    if build.packages:  # one run stands for all the sides that come to the same
        return build.revision and build.revision.tree, build.packages.lock, bool(build.overlay)
    return build.label, build.variant, build.pins, build.interpreter


def _is_plain(outcome: Outcome) -> bool:
    return outcome.launcher == "cold" and not any(Path(outcome.log).glob("recording*"))


def _of_failure(run: Run) -> Sides:
    """Of a matrix's most urgent failure. Its good side is the nearest build or cell that passes."""
    failures = [(result, *each) for result in run.results for each in changes.failures(result)]
    if not failures:
        return Sides(run, next((r for r in reversed(run.results) if r.outcome.log), None), None)
    bad, test, signature, _ = min(failures, key=lambda f: (f[3].expected, f[3].change == "still"))
    return Sides(run, next(_passing(run, bad, test), None), bad, None, test, signature)


def _passing(run: Run, bad: Result, test: str) -> Iterator[Result]:
    at, build = run.results.index(bad), bad.build
    nearest = [*run.results[at::-1], *run.results[at:]]
    passing = [
        result
        for result in nearest
        if result.repro == bad.repro and suites.part(result.outcome, test).status == "pass"
    ]
    yield from (result for result in passing if result.cell == bad.cell)
    beside = (result for result in passing if result.build.label == build.label)
    yield from sorted(beside, key=lambda result: distance(bad.cell, result.cell))


def log_files(folder: Path) -> list[Path]:
    """A probe's logs, with rank 2 before rank 10."""
    return sorted(folder.glob("*.log"), key=lambda path: (len(path.name), path.name))


def log_diff(good: Result, bad: Result) -> str:
    """A unified diff for each rank, without what differs between any two runs.

    Ranks that differ in the same way share one.
    """
    for result in (good, bad):
        if not Path(result.outcome.log).is_dir():
            raise UsageError(
                f"the logs of {result.build.name} were removed. --rerun makes new ones."
            )
    old, new = (Path(result.outcome.log) for result in (good, bad))
    names = {path.name for folder in (old, new) for path in folder.glob("*.log")}
    # A warm launch has no launcher.
    own = sorted((n for n in names if not n.startswith("launcher")), key=lambda n: (len(n), n))
    bodies = {name: _body(_lines(old, name), _lines(new, name)) for name in own}
    parts = []
    for alike in grouped(own, lambda name: _changes(bodies[name])).values():
        body = bodies[alike[0]]
        whose = ", ".join(name.removesuffix(".log") for name in alike)
        heads = (
            f"{mark} {_title(r, good, bad)}: {whose}" for mark, r in (("---", good), ("+++", bad))
        )
        parts.append("\n".join([*heads, body]) if body else f"{whose}: no difference")
    return "\n\n".join(parts)


def _title(result: Result, good: Result, bad: Result) -> str:
    cell = cell_text(result.cell) if good.cell != bad.cell else ""
    return f"{'good' if result is good else 'bad'} {result.build.name} {cell}".strip()


def _lines(folder: Path, name: str) -> list[str]:
    # A link could bring any file of this machine into a page that is then shared.
    lines = [] if (folder / name).is_symlink() else log_text(folder, name).splitlines()
    if len(lines) > 2 * KEPT_LINES:
        lines[KEPT_LINES:-KEPT_LINES] = ["[the middle is left out]"]
    text = "\n".join(line[:2000].rstrip() for line in lines)
    text = re.sub(r'(?<=File ")(?![^"\n]*-packages/)[^"\n]*/', "", text)
    # torch marks each line of a traceback with its rank, which the title already gives.
    text = re.sub(rf"(?m)^\[{re.escape(Path(name).stem)}\]: ?", "", text)
    for pattern, replacement in _VARYING:
        text = pattern.sub(replacement, text)
    return text.split("\n") if text else []


def _body(old: list[str], new: list[str]) -> str:
    return "\n".join(list(difflib.unified_diff(old, new, lineterm=""))[2:])


def _changes(body: str) -> tuple[str, ...]:
    """Its lines without their context, in which a rank may greet the others by its number."""
    return tuple(line for line in body.split("\n") if line.startswith(("+", "-")))
