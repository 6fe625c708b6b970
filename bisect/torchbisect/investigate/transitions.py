"""`--find all`: every cell on every build, then a hunt at each place where a cell's state turns."""

from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from torchbisect.investigate import groups, sweep
from torchbisect.investigate.failure_search import FailureSearch
from torchbisect.investigate.failure_survey import Searched
from torchbisect.investigate.groups import Group
from torchbisect.investigate.line import Line
from torchbisect.investigate.targets import FailureTarget
from torchbisect.model.plans import Job
from torchbisect.model.records import Signature
from torchbisect.search.posterior import Count, total

State = frozenset[int]  # the bugs that a build shows; none is a pass
NAMED, OTHER = frozenset({-1}), frozenset({-2})


class Stretch(NamedTuple):
    state: State
    builds: list[int]


class Turn(NamedTuple):
    """`broken` holds the failure to hunt. `sound` is None when the failure is all there is."""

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
        """The broken build next to the sound ones, else the newest."""
        forwards = self.good is not None and self.span.step > 0
        return self.bad.builds[0 if forwards else -1]

    @property
    def place(self) -> tuple[int, ...]:
        """Cells with the same place are one finding. Places sort in history's order."""
        good = self.good or Stretch(frozenset(), [self.edge])
        near = min(good.builds, key=lambda index: abs(index - self.edge))
        ends = sorted((near, self.edge))
        return (*ends, self.edge, min(self.bad.state), min(good.state, default=-3))


class Transitions:
    def __init__(self, line: Line, jobs: Sequence[Job], named: FailureTarget | None) -> None:
        self.line, self.jobs, self.named = line, jobs, named
        self.budget = line.context.options.max_probes
        self.keep_too_old = False
        self._shown: dict[Job, list[list[Signature]]] = {}
        self._bug: dict[str, int] = {}

    def search(self) -> list[Searched]:
        self._scan(self.jobs)
        searched = self._settle()
        if not searched and self.line.window.old_end_given:  # an API's arrival is all there is
            self.keep_too_old = True
            searched = self._settle()
        return searched

    def _scan(self, jobs: Sequence[Job]) -> None:
        seen = min(sum(bool(self.line.trials(j, i)) for i in range(self.line.size)) for j in jobs)
        for _ in sweep.inside(self.line, jobs, max(2, self.budget // 2 - seen)):
            pass

    def _settle(self) -> list[Searched]:
        """A repeat can change a build's state, so start over until no hunt needs another run."""
        ledger = self.line.ledger
        while True:
            searched, runs, cold = [], sum(ledger.runs.values()), set(ledger.cold_only)
            for turn, jobs in self._turns():
                searched.append(self._hunt(turn, jobs))
                if sum(ledger.runs.values()) > runs:
                    break
            if distrusted := [job for job in self.jobs if job in ledger.cold_only - cold]:
                self._scan(distrusted)
            elif sum(ledger.runs.values()) == runs:
                # What is left unlocated beside a change is the rest of a flaky stretch.
                changed = {job for s in searched if s.caught.located for job in s.group.jobs}
                return [
                    s
                    for s in searched
                    if s.caught.kind not in ("no_failure", "always_failing")
                    or (s.caught.kind == "always_failing" and s.group.lead not in changed)
                ]

    def _hunt(self, turn: Turn, jobs: Sequence[Job]) -> Searched:
        line, span = self.line, turn.span
        jobs = groups.by_cost(line, jobs, turn.edge)
        lead = jobs[0]
        target = self.named or FailureTarget(self._wordings(lead, turn.bad.state))
        elsewhere = []
        for index in (index for index in range(line.size) if index not in span):
            outcomes = line.outcomes(lead, index)
            if shown := sum(target.find(outcome) is not None for outcome in outcomes):
                # One of its failures is the reason that this build is counted at all.
                elsewhere.append(Count(shown - 1, sum(map(target.passed, outcomes))))
        spent = sum(len(line.trials(lead, i)) for i in range(line.size) if i not in span)
        hunt = FailureSearch(line, lead, target, span, known=total(elsewhere), spent=spent)
        return Searched(Group(tuple(jobs), target, turn.edge), hunt.run())

    def _turns(self) -> list[tuple[Turn, list[Job]]]:
        every = range(self.line.size)
        self._shown = {j: [groups.shown(self.line, j, i) for i in every] for j in self.jobs}
        self._bug = groups.bugs([s for job in self.jobs for at in self._shown[job] for s in at])
        alike: dict[tuple[int, ...], dict[Job, Turn]] = {}
        for job in self.jobs:
            for turn in _turns(self._stretches(job)):
                alike.setdefault(turn.place, {})[job] = turn
        result = []
        for _, turns in sorted(alike.items()):
            jobs = groups.by_cost(self.line, list(turns), next(iter(turns.values())).edge)
            result.append((turns[jobs[0]], jobs))
        return result

    def _stretches(self, job: Job) -> list[Stretch]:
        old = [] if self.named or self.keep_too_old else sweep.too_old(self.line, job)
        states = {
            index: state
            for index in range(self.line.size)
            if index not in old and (state := self._state(job, index)) is not None
        }
        if frozenset() in states.values():
            states = {index: state for index, state in states.items() if state != OTHER}
        together = _merged(list(states.values()))
        runs = groupby(states, key=lambda index: together[states[index]])
        return [Stretch(state, list(builds)) for state, builds in runs]

    def _state(self, job: Job, index: int) -> State | None:
        outcomes, shown = self.line.outcomes(job, index), self._shown[job][index]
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


def _merged(states: Sequence[State]) -> dict[State, State]:
    """Failures that one build shows together count as one: ranks may race to report them."""
    merged: list[State] = []
    for state in filter(None, states):
        touching = [other for other in merged if other & state]
        merged = [other for other in merged if other not in touching] + [state.union(*touching)]
    return {state: next((m for m in merged if m & state), state) for state in states}


def _turns(stretches: Sequence[Stretch]) -> list[Turn]:
    def hunted(stretch: Stretch) -> bool:
        return bool(stretch.state) and stretch.state != OTHER

    if len(stretches) == 1:
        return [Turn(None, stretches[0])] if hunted(stretches[0]) else []
    return [Turn(old, new) if hunted(new) else Turn(new, old) for old, new in pairwise(stretches)]
