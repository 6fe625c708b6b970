"""A finding, in the words that a maintainer would want in an issue."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torchbisect.model.builds import Build
from torchbisect.model.records import (
    LOCATED,
    Culprit,
    Finding,
    Location,
    Proof,
    Signature,
    cell_text,
)
from torchbisect.model.text import headline, number, one_line, step
from torchbisect.model.words import count, short
from torchbisect.plumbing.grouping import grouped
from torchbisect.reports import diagnosis, tensors
from torchbisect.reports.diagnosis import place_in_torch
from torchbisect.reports.outline import (
    Code,
    CodeBlock,
    Entry,
    Fact,
    Link,
    Phrase,
    Span,
    capped,
    fact,
    link,
    listed,
)

WIDEST_PAIR = 90  # characters of two printed lines that go beside each other
_ENDS = {
    "regression": ("last good", "first bad"),
    "fix": ("last bad", "first good"),
    "changed": ("before", "after"),
}
_CAUSES = {
    "package": "another package, not torch",
    "variant": "the variant, not torch's version",
    "project": "the project, not torch",
    "machine": "the machine, not torch",
}
_EVIDENCE = {
    "published wheel": "published wheels",
    "overlay": "overlay: changed Python files over one wheel's binaries",
    "build": "built from source",
    "revision": "each revision's own files and requirements",
}
_PROOFS = {
    "build": "builds of it and of its parent differ",
    "undo": "undoing it alone restores the old result",
    "undo_and_redo": "undoing it alone restores the old result, and adding it alone brings the new",
}
_LINE_PROOFS = {
    "undo": "undoing these lines restores the old result",
    "undo_and_redo": "undoing these lines restores the old result, and adding them brings the new",
}
_RELATIONS = {
    "moves": "it moves",
    "moved_by": "moved by",
    "together": "takes both",
    "also": "second cause",
}
_BULK = ("nvidia-", "cuda-", "rocm-", "intel-", "onemkl-")  # runtimes that move with every release

# The way to an environment in the cache says nothing, and makes each frame too wide to read.
_ENVIRONMENT = re.compile(r'(?<=File ")[^"\n]{0,1000}/envs/[0-9a-f]{20}/lib/python[\d.t]+(?=/)')

MOST_PLACES = 8


def finding_entry(finding: Finding) -> Entry:
    if finding.compared:
        return tensors.entry(finding, finding.compared)
    blame = [replace(each, topic="cause") for each in _blame(finding)]
    facts = [*_symptom(finding), *_place(finding), *_later(finding), *blame, *_caveats(finding)]
    culprit = finding.culprit or Culprit()
    diff = (finding.diagnosis.backport or culprit).diff
    narrowed = bool(finding.candidates or culprit.commit or culprit.subject)
    return Entry(
        title=(Code(finding.repro), ": ", *claim(finding)),
        facts=facts,
        place=[*_proven_places(finding), *diagnosis.place_facts(finding), *_in_the_job(finding)],
        context=CodeBlock("Lines", culprit.context) if culprit.context else None,
        traceback=traceback_of(finding.signature or finding.signature_before),
        diff=CodeBlock("Diff", diff, "diff") if diff else None,
        commits=() if narrowed else [_commit(commit) for commit in finding.commits],
        repeat=finding.repeat,
        printed=_side_by_side(finding),
        next=finding.next,
    )


def brief_entry(finding: Finding) -> Entry:
    """Only what fails and when, for a failure that no change explains."""
    when = (", when ", Code(finding.fails_when)) if finding.fails_when else ()
    said = []
    if finding.signature:
        said.append(fact("failure", Code(headline(finding.signature, 100))))
    if finding.tests:
        said.append(fact("tests", *listed(map(Code, finding.tests), 2)))
    if finding.diagnosis.workarounds:
        said += diagnosis.workaround_facts(finding)
    return Entry(
        title=(Code(finding.repro), ": ", *claim(finding), *when),
        facts=[*said, *_in_the_job(finding)],
    )


def _side_by_side(finding: Finding) -> CodeBlock | None:
    if not finding.printed:
        return None
    head = short(finding.before or ""), short(finding.after or "")
    rows = [head, *(tuple(one_line(t, 400) or "(nothing)" for t in p) for p in finding.printed)]
    left, right = (max(map(len, column)) for column in zip(*rows, strict=True))
    if left + right <= WIDEST_PAIR:
        lines = [f"{old:<{left}} | {new}" for old, new in rows]
    else:
        width = max(map(len, head))
        lines = [f"{n:<{width}} | {t}" for row in rows[1:] for n, t in zip(head, row, strict=True)]
    return CodeBlock("Printed", "\n".join(lines))


def in_notebook(signature: Signature | None) -> Iterator[Fact]:
    if signature and signature.notebook_cell:
        code = next((frame.code for frame in signature.frames if frame.code), "")
        at: Phrase = (", at ", Code(one_line(code, 100))) if code else ()
        yield fact("notebook", f"code cell {signature.notebook_cell}", *at)


def traceback_of(signature: Signature | None) -> CodeBlock | None:
    if signature and signature.traceback.strip():
        return CodeBlock("Traceback", _ENVIRONMENT.sub("...", signature.traceback))
    if signature and not headline(signature).endswith(one_line(signature.message)):
        return CodeBlock("Message", signature.message)
    return None


def claim(finding: Finding) -> Phrase:
    """What was found, as the end of a sentence."""
    if finding.compared:
        return tensors.claim(finding, finding.compared)
    ends = _ends(finding)
    if finding.kind in LOCATED:
        return _located_claim(finding, ends)
    if finding.stop.code == "no_start":
        return ("it never reaches its bug",)
    if finding.kind == "inconclusive":
        cause = _CAUSES.get(finding.cause)
        return (f"caused by {cause}" if cause else "inconclusive",)
    verb = "fails" if finding.kind == "always_failing" else "no failure"
    where = diagnosis.claim(finding)
    if ends:
        return (f"{verb} at both ends, ", *ends, *where)
    label = finding.after or finding.before
    return (
        (f"{verb} on ", Code(short(label)), *where) if label else (f"{verb} on every build tried",)
    )


def _ends(finding: Finding) -> Phrase:
    if finding.before and finding.after and finding.before != finding.after:
        return (Code(short(finding.before)), " and ", Code(short(finding.after)))
    return ()


def _located_claim(finding: Finding, ends: Phrase) -> Phrase:
    change = "change of the output" if finding.printed else "change"
    noun = change if finding.kind == "changed" else finding.kind
    if finding.evidence == "revision":
        return _project_claim(finding, noun, ends)
    if finding.cause in ("machine", "project"):
        return (f"{noun} caused by {_CAUSES[finding.cause]}",)
    old, new = finding.before_build, finding.after_build
    if finding.cause == "variant" and old and new:
        move = Code(old.variant or "?"), " to ", Code(new.variant or "?")
        return (f"{noun} caused by the variant, ", *move, ", on ", Code(short(new.label)))
    place: Phrase = (" between ", *ends) if ends else ()
    if finding.culprit and finding.culprit.commit:
        place += (", at commit " if ends else " at commit ", Code(short(finding.culprit.commit)))
    if finding.cause != "package":
        return (noun, *_in_place(finding), *place)
    package = Code(finding.package) if finding.package else "another package"
    if finding.torch_is_held:
        return (f"{noun} in ", package, *place)
    return (f"{noun} caused by ", package, *((", between torch ", *ends) if ends else ()))


def _project_claim(finding: Finding, noun: str, ends: Phrase) -> Phrase:
    culprit = finding.culprit or Culprit()
    place: Phrase = (" between ", *ends)
    if culprit.subject:
        place = (
            (" at commit ", Code(short(culprit.commit)))
            if culprit.commit
            else (" in uncommitted changes",)
        )
    moved = [Code(each.name or "") for each in finding.related if each.how == "moves"]
    if moved:
        return (
            noun,
            *place,
            " (which moves " if culprit.commit else " (which move ",
            *listed(moved),
            ")",
        )
    return (f"{noun} in the project", *place)


def _of_bug(label: str, *spans: Span) -> Fact:
    return fact(label, *spans, topic="bug")


def _symptom(finding: Finding) -> Iterator[Fact]:
    if finding.signature_before and finding.kind == "changed":
        yield _of_bug("was", Code(headline(finding.signature_before)))
    if signature := finding.signature or (finding.kind != "changed" and finding.signature_before):
        yield _of_bug("failure", Code(headline(signature)))
        yield from in_notebook(signature)
    if finding.tests:
        yield _of_bug("tests", *listed(map(Code, finding.tests), 5))
    if metric := finding.metric:
        noise = f", noise {number(metric.noise, 2)}" if metric.noise else ""
        yield _of_bug("metric", Code(f"{metric.name} {step(metric.before, metric.after)}"), noise)
    if finding.failure_rate is not None:
        yield _of_bug("flaky", f"fails in about {finding.failure_rate:.0%} of runs on a bad build")
    if finding.fails_when:
        yield _of_bug("fails when", Code(finding.fails_when))
    if finding.cell:
        group = f" (one of {count(len(finding.cells), 'cell')})" if len(finding.cells) > 1 else ""
        yield fact("searched", Code(cell_text(finding.cell)), group)
    yield from diagnosis.workaround_facts(finding)
    if finding.layer and not finding.diagnosis.compiler:
        yield _of_bug("layer", "first seen in ", Code(finding.layer))


def _place(finding: Finding) -> Iterator[Fact]:
    if finding.kind not in LOCATED:
        return
    ends = ((finding.before, finding.before_build), (finding.after, finding.after_build))
    is_one_build = finding.before == finding.after and finding.cause != "variant"
    names = ("earlier on", "now on") if is_one_build else _ENDS[finding.kind]
    for name, (label, build) in zip(names, ends, strict=True):
        if label and build and finding.torch_is_held:
            yield _of_bug(name, Code(short(label)), ", with torch ", Code(build.version))
        elif label:
            yield _of_bug(name, *_build(label, build))
    if build := finding.after_build or finding.before_build:
        yield fact("ran on", f"Python {build.python}, {build.device}")
    lines: list[Phrase] = []
    if finding.commit_range:
        size = f" ({count(len(finding.commits), 'commit')})" if finding.commits else ""
        lines.append((Code("..".join(map(short, finding.commit_range))), size))
    if isinstance(compare := link("compare", finding.compare_url), Link):
        lines.append((compare,))
    if lines:
        yield Fact("commits", lines, "cause")


def _later(finding: Finding) -> Iterator[Fact]:
    for name, label in (("fixed in", finding.fixed_in), ("still in", finding.still_in)):
        if label:
            yield _of_bug(name, Code(label))
    if backport := finding.diagnosis.backport:
        where = ("`patch -p1` applies it in the site-packages of ", Code(backport.applies_to or ""))
        yield Fact("backport", [place_in_torch(backport.locations[0]), where], "cause")


def _build(label: str, build: Build | None) -> Phrase:
    if build is None:
        return (Code(short(label)),)
    phrase: Phrase = (Code(build.version if build.version.startswith(label) else short(label)),)
    if build.commit and build.kind != "commit":
        return (*phrase, ", commit ", Code(short(build.commit)))
    return phrase


def _cause(finding: Finding) -> Iterator[Fact]:
    if finding.cause == "package" and finding.package:
        yield fact("cause", Code(finding.package), ", not torch")
    elif finding.cause == "torch" and finding.evidence == "revision":
        yield fact("cause", "torch, not the project")
    elif finding.cause == "project" and finding.related:
        yield fact("cause", "the project, but not alone")
    elif finding.cause in _CAUSES:
        yield fact("cause", _CAUSES[finding.cause])
    elif finding.cause == "unknown" and finding.kind in LOCATED:
        yield fact("cause", "not established")


def _blame(finding: Finding) -> Iterator[Fact]:
    yield from _cause(finding)
    culprit = finding.culprit
    yield from _related(finding)
    if culprit and (culprit.commit or culprit.subject):
        yield fact("fixed by" if finding.kind == "fix" else "culprit", *_commit(culprit))
    if culprit and culprit.proof:
        yield fact("proof", _proof(finding, culprit, culprit.proof))
    if culprit and culprit.blame_url and not culprit.commit:
        yield fact("blame", link("blame", culprit.blame_url))
    if culprit and culprit.applies_to:
        where = ("in the site-packages of ", Code(short(culprit.applies_to)))
        yield fact("diff", "`patch -p1` applies it ", *where)
    if culprit and culprit.files and (culprit.commit or not culprit.locations):
        yield Fact("files", capped([(Code(file),) for file in culprit.files], 10))
    if finding.candidates:
        known = {commit.commit: commit for commit in finding.commits}
        lines = [_commit(known.get(sha, Culprit(sha))) for sha in finding.candidates]
        yield Fact("candidates", capped(lines, 15))
    yield from _unproven_places(finding)
    if culprit or finding.candidates or finding.evidence != "published wheel":
        yield fact("evidence", _EVIDENCE[finding.evidence])


def _related(finding: Finding) -> Iterator[Fact]:
    for each in finding.related:
        at = Code(short(each.at or ""))
        other: Phrase = ("the project's ", at) if each.at else ("the project",)
        if each.name:
            other = (Code(each.name), ", first bad in ", at)
        yield fact(
            _RELATIONS[each.how], *(("this, and ",) if each.how == "together" else ()), *other
        )


def _proof(finding: Finding, culprit: Culprit, proof: Proof) -> str:
    if finding.evidence == "revision" and proof == "build":
        return "it and its parent differ"
    return (_PROOFS if culprit.commit or culprit.subject else _LINE_PROOFS)[proof]


def _commit(commit: Culprit) -> Phrase:
    if commit.subject and not commit.commit:
        return (commit.subject.lower(),)
    sha, subject = short(commit.commit or "?"), one_line(commit.subject or "", 160)
    if commit.pr is None:
        return (link(sha, commit.url), *((" ", Code(subject)) if subject else ()))
    subject = subject.removesuffix(f"(#{commit.pr})").rstrip()
    pr = link(f"PR {commit.pr}", commit.url)
    return (Code(sha), *((" ", Code(subject)) if subject else ()), " ", pr)


def _caveats(finding: Finding) -> Iterator[Fact]:
    if finding.untested:
        yield fact("untested", *listed(map(Code, map(short, finding.untested)), 20), topic="cause")
    if asides := _asides(finding):
        yield Fact("also seen", capped(asides, 5))
    # The sides' own labels give the versions of a package that was searched.
    is_searched = finding.torch_is_held and finding.evidence != "revision"
    others = {
        n: c for n, c in finding.package_changes.items() if not is_searched or n != finding.package
    }
    if others:
        yield fact("also differs", *packages_phrase(others), topic="cause")
    if finding.confidence is not None and finding.kind in LOCATED:
        # Rounding never claims more than was measured.
        yield fact("confidence", f"{int(finding.confidence * 1000 + 1e-6) / 10:g}%")
    if finding.diagnosis.ruled_out and not (finding.kind in LOCATED or finding.is_explained):
        yield Fact("ruled out", [(what,) for what in finding.diagnosis.ruled_out], "cause")
    if finding.stop.text:
        yield fact("stopped", finding.stop.text)
    if finding.notes:
        yield Fact("note", capped([(note,) for note in finding.notes], 10), "cause")


def _asides(finding: Finding) -> list[Phrase]:
    """Other failures, skips and errors on the way, which were no evidence."""
    labels: dict[str, dict[str, None]] = {}
    untested = set(finding.untested)
    for tried in finding.trail:
        if tried.note and (tried.probes or tried.label in untested):
            labels.setdefault(one_line(tried.note, 160), {})[short(tried.label)] = None
    return [(*listed(map(Code, names), 4), ": ", Code(note)) for note, names in labels.items()]


def packages_phrase(changes: dict[str, tuple[str | None, str | None]]) -> Phrase:
    families = {prefix: [n for n in changes if n.startswith(prefix)] for prefix in _BULK}
    families = {prefix: names for prefix, names in families.items() if len(names) > 2}
    single = [
        Code(f"{name} {old} -> {new}" if old and new else f"{name} {old or new} {_fate(new)}")
        for name, (old, new) in changes.items()
        if not name.startswith(tuple(families))
    ]
    bulk = [f"{len(names)} {prefix.rstrip('-')} packages" for prefix, names in families.items()]
    return listed([*single, *bulk])


def _fate(version: str | None) -> str:
    return "added" if version else "removed"


def _in_place(finding: Finding) -> Phrase:
    """The proven place, as it follows "a regression"."""
    locations = finding.culprit.locations if finding.culprit else ()
    names = list(dict.fromkeys(place.function or place.file for place in locations))
    more = f" and {count(len(names) - 1, 'other place')}" if len(names) > 1 else ""
    return (" in ", Code(names[0]), f"{more},") if names else ()


def _proven_places(finding: Finding) -> Iterator[Fact]:
    if finding.culprit and finding.culprit.locations:
        by_function = grouped(finding.culprit.locations, lambda p: (p.file, p.function))
        lines = [(*place_in_torch(first), _also(others)) for first, *others in by_function.values()]
        yield Fact("place", capped(lines, MOST_PLACES))


def _in_the_job(finding: Finding) -> Iterator[Fact]:
    if (parting := finding.parting) and parting.tensor:
        yield fact("in the job", f"tensors first differ at {parting.where}")
        yield from tensors.place_facts(parting.tensor, "its line")


def _unproven_places(finding: Finding) -> Iterator[Fact]:
    if (parting := finding.parting) and not parting.tensor:
        old, new = (finding.before or "before", finding.located_in or "after")
        sides = (Code(old), f": {parting.before}; ", Code(new), f": {parting.after}")
        yield fact("runs part at", Code(parting.where), ". ", *sides)
    if finding.suspects:
        lines = [(*place_in_torch(place), f": {place.why}") for place in finding.suspects]
        yield Fact("suspects", [("none of these is proven; the likeliest is first",), *lines])


def _also(others: Sequence[Location]) -> str:
    *first, last = [str(line) for line in sorted(p.line for p in others if p.line)] or [""]
    if first:
        return f", and lines {', '.join(first)} and {last}"
    return last and f", and line {last}"
