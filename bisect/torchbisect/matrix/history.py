"""What earlier runs reported for one repro, filed by channel.

A variant that was picked for the user inherits the past of the others that were, so that an old
failure is no news on the night when one retires.
"""

import json
from collections.abc import Sequence

from torchbisect.matrix import comparing
from torchbisect.model.builds import Build
from torchbisect.model.plans import Repro
from torchbisect.model.records import Cell, Result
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
        self.channels = [comparing.channel_of(build) for build in builds]
        earlier = json.loads(store.recall("picked", self._key) or "[]")
        now = [channel for channel, chosen in zip(self.channels, picked, strict=True) if chosen]
        self._picked = list(dict.fromkeys([*earlier, *now]))
        # For each build, the other channels whose past it inherits, the latest first
        self.kin = [
            [
                other
                for other in reversed(self._picked)
                if chosen and comparing.differ_only_in_variant(own, other)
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
