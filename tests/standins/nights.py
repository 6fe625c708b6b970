"""Stored nights of `bisect run`, made up for the tests of `bisect history`."""

import json
from contextlib import closing
from dataclasses import replace

from standins.runs import VIEW, WRONG, result, run
from torchbisect.store import Store

CONFIG = """
    name: nights
    repros:
      train: {script: train.py, metrics: {hash: {compare: exact}, coarse: {rtol: 0.5}}}
      unit: {command: pytest}
"""
FIRST, DAY = 1751335200, 86400  # night 0 is 2025-07-01
SIGNS = {
    ".": {},
    "F": {"failure": WRONG},
    "V": {"failure": VIEW},
    "x": {"failure": WRONG, "expected": True},
    "E": {"outcome": {"status": "error", "reason": "the disk is full"}},
    "s": {"outcome": {"status": "skip", "reason": "needs a GPU"}},
}


def label(night):
    return f"2.9.0.dev{20250701 + night}"


def on_nightly(night, sign=".", cell=None, outcome=(), build=(), **fields):
    """A result on that night's build. `sign` is one of SIGNS."""
    fields = SIGNS[sign] | fields
    fields["outcome"] = {**fields.get("outcome", {}), **dict(outcome)}
    made = result(cell or {}, label(night), **fields)
    nightly = replace(made.outcome.build, kind="nightly", **dict(build))
    return replace(made, outcome=replace(made.outcome, build=nightly))


class StoredNights:
    def __init__(self, site):
        self.site, self.count = site, 0
        site.write("matrix.yaml", CONFIG)
        site.write("train.py", "")

    def store(self):
        return closing(Store(self.site.home))

    def add(self, *results, **fields):
        usual = {"id": f"n{self.count}", "config": "nights", "started": FIRST + self.count * DAY}
        with self.store() as store:
            store.save_run(run(results, **usual | fields))
        self.count += 1

    def play(self, signs, **fields):
        """A night for each sign. `-` runs only another repro."""
        for sign in signs:
            own = [] if sign == "-" else [on_nightly(self.count, sign, **fields)]
            self.add(*own or [on_nightly(self.count, repro="unit")])

    def show(self, *words):
        return self.site.here("history", *words)

    def rows(self, *words):
        return json.loads(self.show("--json", *words))["rows"]

    def row(self, repro="train"):
        [row] = (row for row in self.rows() if row["repro"] == repro)
        return row
