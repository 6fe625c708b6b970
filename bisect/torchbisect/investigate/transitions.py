"""`--find all`: every cell on every build, then a search wherever a cell's state turns."""

from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from torchbisect.investigate import boundaries, groups, sampling
from torchbisect.investigate.failure_search import FailureSearch, SearchResult
from torchbisect.investigate.failure_survey import Searched
from torchbisect.investigate.groups import Group
from torchbisect.investigate.targets import FailureTarget
from torchbisect.investigate.trials import Trials
from torchbisect.model.plans import Job
from torchbisect.model.records import Signature
from torchbisect.search.posterior import Count, Known, total

State = frozenset[int]  # the bugs that a build shows; none is a pass
NAMED, OTHER = frozenset({-1}), frozenset({-2})


class Stretch(NamedTuple):
    state: State
    builds: list[int]


class Turn(NamedTuple):
    """Two neighbouring stretches. `bad` has the failure; `good` is None if that is all there is."""

    good: Stretch | None
    bad: Stretch

    @property
    def span(self) -> range:
        if self.good is None:
            return range(self.bad.builds[0], self.bad.builds[-1] + 1)
        if self.good.builds[0] < self.bad.builds[0]:
            return range(self.good.builds[0], self.bad.builds[-1] + 1)
        return range(self.good.builds[-1], self.bad.builds[0] - 1, -1)

    @property
    def edge(self) -> int:
        """The bad build next to the good ones, else the newest."""
        forwards = self.good is not None and self.span.step > 0
        return self.bad.builds[0 if forwards else -1]

    @property
    def place(self) -> tuple[int, ...]:
        """A key that cells of one finding share, and that sorts in history's order."""
        good = self.good or Stretch(frozenset(), [self.edge])
        near = min(good.builds, key=lambda index: abs(index - self.edge))
        ends = sorted((near, self.edge))
        return (*ends, self.edge, min(self.bad.state), min(good.state, default=-3))


class TurnSearch(FailureSearch):
    """Ends when a build of the good stretch fails, since the stretches are then others."""

    good: Sequence[int] = ()

    def is_moot(self) -> bool:
        outcomes = (o for index in self.good for o in self.trials.outcomes(self.job, index))
        return any(map(self.target.find, outcomes)) or super().is_moot()


class Transitions:
    def __init__(self, trials: Trials, jobs: Sequence[Job], named: FailureTarget | None) -> None:
        self.trials, self.jobs, self.named = trials, jobs, named
        self.budget = trials.context.options.max_probes
        self.keep_too_old = False
        self._shown: dict[Job, list[list[Signature]]] = {}
        self._bug: dict[str, int] = {}

    def search(self) -> list[Searched]:
        self.scan(self.jobs)
        searched = self._settle()
        if not searched and self.trials.window.old_end_given:  # an API's arrival is all there is
            self.keep_too_old = True
            searched = self._settle()
        return searched if self.named else self._by_subject(searched)

    def _by_subject(self, searched: Sequence[Searched]) -> list[Searched]:
        """The searches, and those inside their stretches where one check names another thing."""
        found: dict[object, Searched] = {}
        for group, result in searched:
            for part in boundaries.split(self.trials, result):
                at = group.at if part is result or part.bad is None else part.bad
                place = (group.jobs, frozenset((part.good, part.bad)))
                found.setdefault(place, Searched(Group(group.jobs, part.target, at), part))
        return sorted(found.values(), key=lambda one: _oldest(one.result))

    def scan(self, jobs: Sequence[Job]) -> None:
        seen = min(sum(bool(self.trials.runs(j, i)) for i in range(self.trials.size)) for j in jobs)
        for _ in sampling.inside(self.trials, jobs, max(2, self.budget // 2 - seen)):
            pass

    def _settle(self) -> list[Searched]:
        """A search for each turn. A repeat can change a build's state, so a new run starts over."""
        log = self.trials.log
        while True:
            searched, runs, cold = [], log.count, set(log.cold_only)
            for turn, jobs in self._turns():
                searched.append(self._search(turn, jobs))
                if log.count > runs:
                    break
            if distrusted := [job for job in self.jobs if job in log.cold_only - cold]:
                self.scan(distrusted)
            elif log.count == runs:
                # What is left unlocated beside a change is the rest of a flaky stretch.
                changed = {job for s in searched if s.result.located for job in s.group.jobs}
                return [
                    s
                    for s in searched
                    if s.result.kind not in ("no_failure", "always_failing")
                    or (s.result.kind == "always_failing" and s.group.lead not in changed)
                ]

    def _search(self, turn: Turn, jobs: Sequence[Job]) -> Searched:
        trials, span = self.trials, turn.span
        jobs = groups.by_cost(trials, jobs, turn.edge)
        lead = jobs[0]
        target = self.named or FailureTarget(self._wordings(lead, turn.bad.state))
        elsewhere = []
        for index in (index for index in range(trials.size) if index not in span):
            outcomes = trials.outcomes(lead, index)
            if shown := sum(target.find(outcome) is not None for outcome in outcomes):
                # One of its failures is the reason that this build is counted at all.
                elsewhere.append(Count(shown - 1, sum(map(target.passed, outcomes))))
        search = TurnSearch(trials, lead, target, span, known=Known(total(elsewhere)))
        search.good = turn.good.builds if turn.good else ()
        return Searched(Group(tuple(jobs), target, turn.edge), search.run())

    def _turns(self) -> list[tuple[Turn, list[Job]]]:
        every = range(self.trials.size)
        self._shown = {j: [groups.shown(self.trials, j, i) for i in every] for j in self.jobs}
        self._bug = groups.bugs([s for job in self.jobs for at in self._shown[job] for s in at])
        alike: dict[tuple[int, ...], dict[Job, Turn]] = {}
        for job in self.jobs:
            for turn in _turns(self._stretches(job)):
                alike.setdefault(turn.place, {})[job] = turn
        result = []
        for _, turns in sorted(alike.items()):
            jobs = groups.by_cost(self.trials, list(turns), next(iter(turns.values())).edge)
            result.append((turns[jobs[0]], jobs))
        return result

    def _stretches(self, job: Job) -> list[Stretch]:
        old = [] if self.named or self.keep_too_old else sampling.too_old(self.trials, job)
        states = {
            index: state
            for index in range(self.trials.size)
            if index not in old and (state := self._state(job, index)) is not None
        }
        if frozenset() in states.values():
            states = {index: state for index, state in states.items() if state != OTHER}
        together = _merged(list(states.values()))
        runs = groupby(states, key=lambda index: together[states[index]])
        return [Stretch(state, list(builds)) for state, builds in runs]

    def _state(self, job: Job, index: int) -> State | None:
        outcomes, shown = self.trials.outcomes(job, index), self._shown[job][index]
        if self.named and any(map(self.named.find, outcomes)):
            return NAMED
        if shown and not self.named:
            return frozenset(self._bug[signature.id] for signature in shown)
        if any(map((self.named or FailureTarget()).passed, outcomes)):
            return frozenset()
        return OTHER if shown else None

    def _wordings(self, job: Job, state: State) -> tuple[Signature, ...]:
        found = {s.id: s for at in reversed(self._shown[job]) for s in at}
        return tuple(signature for signature in found.values() if self._bug[signature.id] in state)


def _oldest(result: SearchResult) -> int:
    return min((at for at in (result.good, result.bad) if at is not None), default=0)


def _merged(states: Sequence[State]) -> dict[State, State]:
    """Each state, joined with those that share a failure with it: ranks may race to report."""
    merged: list[State] = []
    for state in filter(None, states):
        touching = [other for other in merged if other & state]
        merged = [other for other in merged if other not in touching] + [state.union(*touching)]
    return {state: next((m for m in merged if m & state), state) for state in states}


def _turns(stretches: Sequence[Stretch]) -> list[Turn]:
    def is_searched(stretch: Stretch) -> bool:
        return bool(stretch.state) and stretch.state != OTHER

    if len(stretches) == 1:
        return [Turn(None, stretches[0])] if is_searched(stretches[0]) else []
    return [
        Turn(old, new) if is_searched(new) else Turn(new, old) for old, new in pairwise(stretches)
    ]
