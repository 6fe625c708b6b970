"""Runs scripts in place of a job's own program, as probes, and reads what they recorded."""

import ast
import json
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar, cast

from torchbisect.investigate.lab import Lab, Setup
from torchbisect.investigate.reduction.sides import Side
from torchbisect.lines import recordings
from torchbisect.model.plans import Job, Probe
from torchbisect.model.records import Outcome
from torchbisect.probes.warm_plan import candidate_plan
from torchbisect.reduce.facts import Events
from torchbisect.reduce.script import Launch, switched_off
from torchbisect_workers.inside.compiler.protocol import KIND as COMPILER
from torchbisect_workers.inside.values import NAME
from torchbisect_workers.orders import Candidate

T = TypeVar("T")
COLD_ALLOWANCE = 45  # seconds to import and compile, beyond a warm run's limit
# Asks for some probes at a time, is given their outcomes, and ends with its result.
Task = Generator[list[Probe], list[Outcome], T]


@dataclass(frozen=True)
class Substitution:
    """The edit: this text runs in place of the job's program."""

    candidate: Candidate
    ranks: int | None
    variables: tuple[tuple[str, str], ...]
    timeout: float

    def apply(self, setup: Setup, lab: Lab) -> Setup:
        old, candidate = setup.job, self.candidate
        job = Job(old.repro, old.cell, self.timeout, self.ranks, env=dict(self.variables))
        job = replace(job, candidate=candidate, record="values" if NAME in candidate.text else None)
        return setup._replace(job=job)


class Runner:
    def __init__(self, lab: Lab, job: Job, folder: str) -> None:
        """`folder` holds the original's main file."""
        self.lab, self.job, self._folder = lab, job, folder
        self.timeout = job.timeout
        self.uncut = ast.Module([], [])  # the first script, whose imports are preloaded
        self.programs: tuple[str, ...] | None = None  # until it is known what the original starts
        self.data: tuple[str, ...] = ()  # the files that the original read
        self.ranks_of_cell: int | None = None  # of the good side, if that is another cell
        self.hangs = False  # then every run of the bad side takes all of its time

    def probe(
        self, text: str, launch: Launch, side: Side, attempt: int = 0, *, cold: bool = False
    ) -> Probe:
        ranks, variables = launch.ranks, launch.environment(is_failing=not side.cell)
        if side.cell:
            text, ranks = switched_off(text), self.ranks_of_cell
        among = None if launch.is_alone else self._folder
        plan = candidate_plan(self.uncut, text)
        candidate = Candidate(text, among, plan, self.programs, self.data)
        timeout = self.timeout
        if cold:
            timeout = timeout + COLD_ALLOWANCE if self.hangs else self.job.timeout
        edit = Substitution(candidate, ranks, tuple(variables.items()), timeout)
        trial = replace(side.trial, edits=(edit, *side.trial.edits))
        return Probe(*self.lab.realise(side.cell or self.job, trial), attempt, cold=cold)

    def finish(self, task: Task[T]) -> T:
        """Run one task to its end."""
        [result] = self.finish_all([task])
        return result

    def finish_all(self, tasks: Sequence[Task[T]]) -> list[T]:
        with Tasks(self.lab) as running:
            for at, task in enumerate(tasks):
                running.start(at, task)
            results = dict(running.next_result() for _ in tasks)
        return [cast("T", results[at]) for at in range(len(tasks))]


class Tasks:
    """Tasks that run side by side.

    Outcomes are taken in the order in which they were stored, so that a replay goes the same way.
    """

    def __init__(self, lab: Lab) -> None:
        self._prober = lab.prober
        self._asked: dict[object, tuple[Task[object], list[Probe]]] = {}
        self._arrived: dict[Probe, Outcome] = {}
        self._taken: dict[Probe, Outcome] = {}
        self._ended: list[tuple[object, object]] = []

    def __enter__(self) -> "Tasks":
        return self

    def __exit__(self, *_: object) -> None:
        for probe in self._prober.pending():
            self._prober.cancel(probe)

    def __len__(self) -> int:
        return len(self._asked) + len(self._ended)

    def __contains__(self, name: object) -> bool:
        return name in self._asked or any(name is ended for ended, _ in self._ended)

    @property
    def probes(self) -> int:
        """How many are under way."""
        return sum(p not in self._taken for _, probes in self._asked.values() for p in probes)

    def start(self, name: object, task: Task[object]) -> None:
        self._advance(name, task, None)

    def next_result(self) -> tuple[object, object]:
        while not (result := self.step()):
            pass
        return result

    def step(self) -> tuple[object, object] | None:
        """Take in one outcome. Returns a task's name and result, if one has ended."""
        if not self._ended:
            if not self._arrived or any(map(self._prober.stored, self._prober.pending())):
                self._arrived.update(self._prober.wait())
            probe = min(self._arrived, key=lambda each: self._arrived[each].finished)
            self._taken[probe] = self._arrived.pop(probe)
            for name, (task, probes) in list(self._asked.items()):
                if all(each in self._taken for each in probes):
                    del self._asked[name]
                    self._advance(name, task, probes)
        return self._ended.pop(0) if self._ended else None

    def _advance(self, name: object, task: Task[object], probes: list[Probe] | None) -> None:
        """Give the task the outcomes of these probes, until it asks for one that is to come."""
        try:
            probes = next(task) if probes is None else probes
            while all(each in self._taken for each in probes):
                probes = task.send([self._taken[each] for each in probes])
        except StopIteration as end:
            self._ended.append((name, end.value))
            return
        self._asked[name] = task, probes
        for probe in probes:
            if probe not in self._taken and probe not in self._arrived:
                self._prober.submit(probe)


def recorded(outcome: Outcome) -> Iterator[tuple[str, Events]]:
    """Each process's rank and events."""
    try:
        found = list(recordings.processes(Path(outcome.log))) if outcome.log else []
    except OSError:
        found = []
    for rank, kind, rows in found:
        if kind != COMPILER:
            yield rank, [json.loads(row[0]) for row in rows]
