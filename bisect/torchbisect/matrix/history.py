"""What earlier runs reported for one repro, and what has changed since.

It is filed by channel. A variant that was picked for the user inherits the past of the others that
were, so that an old failure is no news on the night when one retires.
"""

import json
from collections.abc import Sequence
from dataclasses import replace

from torchbisect.failures import metrics
from torchbisect.failures.changes import age, with_changes
from torchbisect.history.channels import channel_of, differ_only_in_variant
from torchbisect.model.builds import Build
from torchbisect.model.plans import Metric, Repro
from torchbisect.model.records import Cell, MetricValue, Outcome, Result
from torchbisect.store import Store
from torchbisect_workers.types import digest_of


class History:
    def __init__(
        self, store: Store, repro: Repro, builds: Sequence[Build], picked: Sequence[bool]
    ) -> None:
        self._store, self._repro = store, repro
        self._key = digest_of(repro.scope, repro.name)
        self._cell: Cell | None = None
        self._read: dict[object, list[Result]] = {}
        self.channels = [channel_of(build) for build in builds]
        earlier = json.loads(store.recall("picked", self._key) or "[]")
        now = [channel for channel, chosen in zip(self.channels, picked, strict=True) if chosen]
        self._picked = list(dict.fromkeys([*earlier, *now]))
        # For each build, the other channels whose past it inherits, the latest first
        self.kin = [
            [
                other
                for other in reversed(self._picked)
                if chosen and differ_only_in_variant(own, other)
            ]
            for own, chosen in zip(self.channels, picked, strict=True)
        ]

    def family(self, column: int) -> tuple[str, ...]:
        """The channels that share a build's history, its own among them."""
        return tuple(sorted([self.channels[column], *self.kin[column]]))

    def stored(self, cell: Cell, channel: str, limit: int | None) -> list[Result]:
        """The cell's results in the channel, newest first."""
        key = (channel, limit)
        if cell != self._cell:  # a cell's builds are compared one after another
            self._cell, self._read = cell, {}
        if key not in self._read:
            repro = self._repro
            self._read[key] = self._store.past_results(
                repro.scope, repro.name, cell, channel, limit
            )
        return self._read[key]

    def add(self, run_id: str, news: dict[str, list[Result]]) -> None:
        """Keep these results, which come by channel."""
        self._store.remember("picked", self._key, json.dumps(self._picked))
        for channel, results in news.items():
            self._store.add_results(run_id, self._repro.scope, channel, results)


def not_after(build: Build, past: Sequence[Result]) -> list[Result]:
    """The results of builds no later than this one, nearest first. `past` is newest first."""
    earlier = [result for result in past if age(result.build) <= age(build)]
    return sorted(
        earlier,
        key=lambda result: (age(result.build), result.build.label == build.label),
        reverse=True,
    )


def previous_of(build: Build, past: Sequence[Result]) -> Result | None:
    """The same build's last result, so that nothing is news twice, else the nearest before it."""
    return next(iter(not_after(build, past) or past), None)


def compared(
    result: Result, past: Sequence[Result], watched: Sequence[Metric], beside: Outcome | None = None
) -> Result:
    """The result with what changed. `beside` is the cell on the run's next older build."""
    new = result.outcome
    previous = previous_of(new.build, past)
    if previous and previous.outcome.status == "skip" and new.status != "skip":
        # A night that could not test the cell makes its old failure no news, and hides no fix.
        tested = [each for each in past if each.outcome.status != "skip"]
        previous = previous_of(new.build, tested) or previous
    if previous is None or new.status == "error":
        return result
    old = previous.outcome
    # A build that is older than the one that failed has fixed nothing.
    if new.status == "fail" or age(old.build) <= age(new.build):
        result = with_changes(result, old, [each.outcome for each in not_after(new.build, past)])
        result = _if_worse_again(result, old, watched)
    moved = _moved(old, new, watched) | (_moved(beside, new, watched) if beside else {})
    if not beside and is_same_run(old, new):  # it is as much of a move as it was last time
        moved = {name: pair for name, pair in previous.moved.items() if name in new.metrics}
    return replace(result, previous=old.build.label, moved=moved)


def _if_worse_again(result: Result, old: Outcome, watched: Sequence[Metric]) -> Result:
    """A gate that had failed has changed if its metric is worse yet."""
    others, new = dict(result.others), result.outcome
    for signature in new.signatures:
        metric, standing = metrics.gated_by(signature, watched), others.get(signature.id)
        if metric and standing and standing.change == "still" and not standing.expected:
            then, now = (outcome.metrics.get(metric.name) for outcome in (old, new))
            if then is not None and (now is None or metrics.is_worse(metric, then, now)):
                others[signature.id] = replace(standing, change="changed")
    is_news = others != result.others and result.change == "still"
    return replace(result, others=others, change="changed" if is_news else result.change)


def is_same_run(old: Outcome, new: Outcome) -> bool:
    return new.cached and (old.finished, old.build.label) == (new.finished, new.build.label)


def _moved(
    old: Outcome, new: Outcome, watched: Sequence[Metric]
) -> dict[str, tuple[MetricValue, MetricValue]]:
    return {
        metric.name: (old.metrics[metric.name], new.metrics[metric.name])
        for metric in watched
        if metric.name in old.metrics
        and metric.name in new.metrics
        and metrics.moved(metric, old.metrics[metric.name], new.metrics[metric.name])
    }
