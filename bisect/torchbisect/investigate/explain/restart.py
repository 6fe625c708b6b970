"""A change that was located, but is not the one that the far end shows: where to search on."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import islice

from torchbisect.git.commits import Commit
from torchbisect.git.patches import rewrites
from torchbisect.investigate import messages
from torchbisect.investigate.explain.case import Case, Undone
from torchbisect.investigate.explain.case_lab import CaseLab
from torchbisect.investigate.explain.commit_trials import FAR, CommitTrials
from torchbisect.investigate.explain.results import MovedOn, Result, SearchAgain
from torchbisect.investigate.explain.undo import Onward
from torchbisect.investigate.lab import Trial
from torchbisect.model.builds import Build
from torchbisect.model.options import Level
from torchbisect.model.records import Stop
from torchbisect.search import order

LOOKS = 6  # later builds that are tried for a pass, when no undo can be


def if_it_went_away(trials: CommitTrials, steps: Sequence[Commit]) -> SearchAgain | None:
    """Another search, if the change ended before the far end as far as can be seen."""
    lab, change, aside = trials.lab, trials.case.change, trials.set_aside
    if not change.later:
        return None
    onward = trials.onward
    checked, between = steps if len(steps) <= FAR else (), change.later[:-1]
    ended = list(filter(None, (_ended_by(onward, step) for step in checked)))
    hinted = [onward.first_with(by.sha).build for by in ended]
    spread = [between[at] for at in order.spread(len(between), (), backwards=False) if between]
    wanted = (build for build in dict.fromkeys([*hinted, *spread]) if build in between)
    for listed in islice(wanted, LOOKS):
        build = lab.context.runnable(listed, may_build=False)
        if lab.behaves_like(Trial(build)) == "before":
            note = messages.showed_earlier(trials.ends["after"].name, build.name)
            aside = replace(aside, episodes=(*aside.episodes, note))
            return SearchAgain(aside, change.later[-1], start=listed)
    # If the cause was among those, another had taken over by then. Most often it was not.
    likely = 2 * len(ended) >= len(steps) and not aside.first_seen
    if last := likely and next((b for b in reversed(change.later) if b in hinted), None):
        return SearchAgain(aside, last, widen=True)
    if _follows_python(trials):
        return SearchAgain(aside, onward.end.build, widen=True)
    return None


def _follows_python(trials: CommitTrials) -> bool:
    """Whether the far end loses the change with its Python commits, whatever began it."""
    route, far = trials.route, trials.onward.end
    steps = trials.repository.route(route.start, far.sha).steps
    pure = [Undone(step) for step in steps if not step.binary]
    is_near = route.end != far.sha and len(steps) <= FAR
    return is_near and bool(pure) and trials.by_overlay.together(pure).result == "mends"


def _ended_by(onward: Onward, step: Commit) -> Commit | None:
    """The commit that reverted the step for good, or else that soon rewrote its lines."""
    if revert := onward.revert(step):
        return None if onward.reland(step) else revert
    found = rewrites(onward.repository, step.changes, onward.after(step)[:FAR])
    return next((rewrite.commit for rewrite in found), None)


def move_on(again: SearchAgain, case: Case, lab: CaseLab) -> Iterator[Result]:
    """The next sides between which the change begins, unless the same ones still show it."""
    change, start, aside = case.change, again.start, case.set_aside
    listed = [change.after.build, *change.later]
    last = listed.index(again.end)
    if last == 0:
        return
    if start is None and not again.widen and case.history:
        undone, (repository, route) = aside.commits[-1], case.history
        if undone.until and repository.descends(route.end, undone.until):
            return
        if route.of_torch and not undone.commit.binary:
            if lab.behaves_like(Trial(listed[0])) == "after":
                return
            start = listed[0]
    if start:
        first = listed.index(start)
        runnable = cache(partial(lab.context.runnable, may_build=False))
        builds = listed[first : last + 1]
        located = lab.locate(builds, _level(builds), lambda build: Trial(runnable(build)))
        if not isinstance(located, Stop):
            # The sides keep the pins, since the commit levels take their trials as they are.
            held = (aside.pins,) if aside.pins else ()
            moved = lab.at(
                located, listed[first:], lambda b: lab.build(Trial(runnable(b), held, as_is=True))
            )
            yield MovedOn(replace(moved, level=_level(moved.ends.values())))
            return
    # A published wheel cannot be had without a native commit, so the commits must tell.
    wide = lab.between(change.before.build, again.end, listed[last + 1 :])
    if lab.searches_torch:
        wide = replace(wide, level=_level(wide.ends.values()))
    yield MovedOn(wide, aside.first_seen or change.after)


def _level(builds: Iterable[Build]) -> Level:
    kinds = {build.kind for build in builds}
    return "commit" if "commit" in kinds else "nightly" if "nightly" in kinds else "release"
