"""A change that was located, but is not the one that the far end shows: where to search on."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import islice

from torchbisect.git.commits import Commit, uncancelled
from torchbisect.git.patches import rewrites
from torchbisect.investigate.bracket import Bracket, End, History, Undone, Unexplained
from torchbisect.investigate.levels.by_overlay import FAR
from torchbisect.investigate.levels.narrowing import Narrowing
from torchbisect.investigate.levels.proof import Undoer
from torchbisect.investigate.trials import Trials
from torchbisect.model.builds import Build
from torchbisect.model.options import Level
from torchbisect.model.records import Stop
from torchbisect.search import order

LOOKS = 6  # later builds that are tried for a pass, when no undo can be


def if_it_went_away(bracket: Bracket, undoer: Undoer, steps: Sequence[Commit]) -> Bracket | None:
    """The bracket to search again, if the change ended before the far end as far as can be seen."""
    narrowing, between = undoer.narrowing, bracket.later[:-1]
    checked = steps if bracket.later and len(steps) <= FAR else ()
    ended = list(filter(None, (_ended_by(undoer, step) for step in checked)))
    hinted = [undoer.first_with(by.sha).build for by in ended]
    spread = (between[at] for at in order.spread(len(between), (), backwards=False) if between)
    wanted = (build for build in dict.fromkeys([*hinted, *spread]) if build in between)
    for listed in islice(wanted, LOOKS):
        build = narrowing.trials.context.runnable(listed, may_build=False)
        if narrowing.side(narrowing.mended(build)) == "before":
            first = bracket.after.build.name
            note = f"the same change showed earlier, from {first} until {build.name}"
            onward = Unexplained(bracket.later[-1], start=listed)
            return replace(bracket, episodes=(*bracket.episodes, note), unexplained=onward)
    # If the cause was among those, another had taken over by then. Most often it was not.
    likely = 2 * len(ended) >= len(steps) and not bracket.widened_from
    if last := likely and next((b for b in reversed(bracket.later) if b in hinted), None):
        return replace(bracket, unexplained=Unexplained(last, widen=True))
    if bracket.later and _follows_python(undoer):
        return replace(bracket, unexplained=Unexplained(undoer.end.build, widen=True))
    return None


def _follows_python(undoer: Undoer) -> bool:
    """Whether the far end loses the change with its Python commits, whatever began it."""
    repository, route = undoer.history
    steps = repository.route(route.start, undoer.end.sha).steps
    pure = [Undone(step) for step in steps if not step.binary]
    near = route.end != undoer.end.sha and len(steps) <= FAR
    return near and bool(pure) and undoer.together(pure).result == "mends"


def as_landed(undoer: Undoer, steps: Sequence[Commit]) -> list[Commit]:
    """The steps as the far end has them: none that was reverted exactly, and each reland."""
    steps = uncancelled(steps)
    kept = (s for s in steps if not ((revert := _revert(undoer, s)) and revert.cancels(s)))
    return [*kept, *filter(None, (_reland(undoer, step) for step in steps))] or steps


def _ended_by(undoer: Undoer, step: Commit) -> Commit | None:
    """The commit that reverted the step for good, or else that soon rewrote its lines."""
    if revert := _revert(undoer, step):
        return None if _reland(undoer, step) else revert
    found = rewrites(undoer.history.repository, step.changes, undoer.after(step)[:FAR])
    return next((rewrite.commit for rewrite in found), None)


def _revert(undoer: Undoer, step: Commit) -> Commit | None:
    return next((later for later in undoer.after(step) if later.undoes(step)), None)


def _reland(undoer: Undoer, step: Commit) -> Commit | None:
    """The last commit that landed the step again, after a revert."""
    revert, pr = _revert(undoer, step), step.record(None).pr
    if revert is None:
        return None
    later = reversed(undoer.after(revert))
    return next((c for c in later if c.undoes(revert) or (pr and c.record(None).pr == pr)), None)


def reopen(bracket: Bracket, trials: Trials) -> Bracket:
    """The bracket of the next place where the change begins, without the commits set aside."""
    assert bracket.unexplained
    end, start, widen = bracket.unexplained
    bracket = replace(bracket, unexplained=None)
    narrowing, listed = Narrowing(bracket, trials), [bracket.after.build, *bracket.later]
    if end == listed[0]:
        return bracket
    listed = listed[: listed.index(end) + 1]
    if start is None and not widen and isinstance(bracket.history, History):
        last, (repository, route) = bracket.undone[-1], bracket.history
        if last.until and repository.descends(route.end, last.until):
            return bracket
        if not last.commit.binary:
            if narrowing.side(narrowing.mended(listed[0])) == "after":
                return bracket
            start = listed[0]
    if start:
        builds = listed[listed.index(start) :]
        prepare = cache(lambda b: bracket.holding(trials.context.runnable(b, may_build=False)))
        located = narrowing.locate(builds, _level(builds), lambda b: narrowing.mended(prepare(b)))
        if not isinstance(located, Stop):
            moved = narrowing.moved([*builds, *bracket.later[len(listed) - 1 :]], located, prepare)
            return _afresh(moved.qualified(located.confidence), None)
    # A published wheel cannot be had without a native commit, so the commits must tell.
    wide = narrowing.between(bracket.before.build, end, bracket.later[len(listed) - 1 :])
    return _afresh(wide, bracket.widened_from or bracket.after)


def _afresh(bracket: Bracket, widened_from: End | None) -> Bracket:
    """The bracket without what was learned of its former ends."""
    return replace(
        bracket,
        level=_level(list(bracket.ends.values())),
        evidence="published wheel",
        notes=(),
        widened_from=widened_from,
        cause="torch",
        package=None,
        passed_over={},
    )


def _level(builds: Sequence[Build]) -> Level:
    kinds = {build.kind for build in builds}
    return "commit" if "commit" in kinds else "nightly" if "nightly" in kinds else "release"
