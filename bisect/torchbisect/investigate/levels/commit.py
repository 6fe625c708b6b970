"""From two builds and the route between them to the commit."""

from dataclasses import replace

from torchbisect.builds.from_source import SourceBuilder
from torchbisect.git.commits import Route
from torchbisect.git.hunks import FileDiff
from torchbisect.git.repository import Repository
from torchbisect.investigate.levels import blame, by_build, by_overlay
from torchbisect.investigate.levels.commit_builds import CommitBuilds, Span
from torchbisect.investigate.levels.file import Mix, narrow_mix
from torchbisect.investigate.levels.narrowing import Narrowing, name
from torchbisect.model.builds import Build
from torchbisect.model.words import count

_BY_ITSELF = "`--from-source always` settles it with about {}"


def find_commit(inquiry: Narrowing, repository: Repository, route: Route) -> str:
    """Returns why it went no further."""
    if not route.steps:
        inquiry.update(cause="unknown")
        return "no commit between them can change the wheel, so they differ in how they were built"
    bench = CommitBuilds(
        inquiry, repository, route, SourceBuilder(inquiry.context, repository, _like(inquiry))
    )
    everything = route.between(0, bench.last)
    crossing = by_overlay.cross(bench)
    if crossing.follows_binaries:
        return _native(bench)
    flip = by_overlay.find_flip(bench, crossing)
    if flip is None:
        return _by_build(bench, everything, "overlays gave no evidence", narrowed=False)
    inquiry.uncrossed = ()
    inquiry.update(evidence="overlay", cause="torch")
    if rivals := by_overlay.rivals(bench, crossing, flip):
        suspects = sorted({*flip.suspects, *rivals})
        return _by_build(bench, suspects, "both the Python and the binaries matter")
    steps = [route.step(position) for position in flip.suspects]
    if len(steps) > 1 and route.native(0, bench.last):
        return _by_build(bench, flip.suspects, "some overlays gave no evidence")
    culprit = blame.conclude(inquiry, repository, steps, proven=len(steps) == 1)
    reason = "the commits between the candidates gave no evidence; run the repro on each by hand"
    if culprit:
        reason = blame.reason_for(inquiry, culprit)
    if inquiry.context.options.depth == "file" and not (culprit and culprit.dropped):
        inquiry.update(stopped_because=reason)
        narrowed = narrow_mix(inquiry, _mix(bench, flip))
        return narrowed if culprit else f"{reason}; {narrowed}"
    return reason


def _like(inquiry: Narrowing) -> Build:
    """A source build declares no triton, so it gets that of the newer wheel."""
    after = inquiry.ends["after"]
    tritons = {p: version for p, version in inquiry.packages(after).items() if "triton" in p}
    pins = [*after.pins, *(f"{package}=={version}" for package, version in tritons.items())]
    return replace(after, pins=tuple(dict.fromkeys(pins)))


def _native(bench: CommitBuilds) -> str:
    inquiry, native = bench.inquiry, bench.route.native(0, bench.last)
    if not native:
        inquiry.update(cause="unknown")
        before, after = (name(end) for end in inquiry.ends.values())
        return (
            f"the change follows the binaries, yet no commit from {before} to {after} touches"
            " native code, so the two differ in how they were built or in another package"
        )
    if any(step.python for step in bench.route.steps):
        inquiry.update(evidence="overlay")
    return _by_build(bench, native, "the change follows the binaries")


def _by_build(bench: CommitBuilds, suspects: list[int], why: str, *, narrowed: bool = True) -> str:
    inquiry, route, level = bench.inquiry, bench.route, bench.inquiry.finding.level
    # The answer so far, in case the time runs out among the builds.
    earlier = inquiry.finding
    blame.conclude(inquiry, bench.repository, [route.step(k) for k in suspects], proven=False)
    if not narrowed:
        inquiry.update(level=level)
    span, built = by_build.settle(bench, suspects)
    inside = route.between(span.low, span.high)
    left = [position for position in suspects if position in inside] or inside
    ends = [bench.exact(span.low), bench.exact(span.high)]
    own = list(map(bench.builder.made, ends))
    # Between two different published wheels, a package that changed too is a rival.
    rivalled = bool(inquiry.uncrossed) and ends[0].wheel != ends[1].wheel and not all(own)
    proven = len(left) == 1 and not span.trouble and not rivalled
    inquiry.update(commits=earlier.commits)
    steps = [route.step(position) for position in left]
    culprit = blame.conclude(inquiry, bench.repository, steps, proven=proven)
    if any(own) and ends[0].wheel != ends[1].wheel:
        inquiry.update(evidence="build")
    elif any(end.overlay for end in ends):
        inquiry.update(evidence="overlay")
    if culprit:
        inquiry.update(cause="torch")
        return blame.reason_for(inquiry, culprit)
    if not narrowed and span == Span(0, bench.last, span.trouble):
        inquiry.update(level=level)
    return f"{why}, and {_what_settles(bench, span, left, built)}"


def _what_settles(bench: CommitBuilds, span: Span, left: list[int], built: bool) -> str:
    remain = f"{count(len(bench.inquiry.finding.candidates), 'commit')} may be the cause"
    if span.trouble:
        return f"{remain}: {span.trouble}"
    if len(left) == 1:
        return f"{remain}, or else {', '.join(bench.inquiry.uncrossed)}, which changed too"
    needed = by_build.builds_needed(bench, left)
    if needed and not built:
        return f"{remain}; {_BY_ITSELF.format(count(needed, 'source build'))}"
    return (
        f"{remain}: those between them do not build or run."
        " A --source-command that gets past that would settle it"
    )


def _mix(bench: CommitBuilds, flip: by_overlay.Flip) -> Mix:
    old, new = map(bench.route.sources, (flip.span.low, flip.span.high))
    changes = [change for change in bench.repository.changes(old, new) if change.python]
    content = bench.repository.blobs(blob for c in changes for blob in (c.old, c.new) if blob)
    diffs = [FileDiff(c.path, content.get(c.old or ""), content.get(c.new or "")) for c in changes]
    return Mix(bench.over(flip.binaries, flip.span.low), "before", diffs, new[:12])
