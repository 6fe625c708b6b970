"""The architecture's example: an edit of the job, and a level that tries it."""

from dataclasses import dataclass, replace

import pytest

from standins.prober import failure, number, plan_of, releases
from torchbisect.investigate.explain import loop
from torchbisect.investigate.explain.results import Note
from torchbisect.investigate.lab import Trial


@dataclass(frozen=True)
class Ranks:
    ranks: int

    def apply(self, setup, lab):
        return setup._replace(job=replace(setup.job, ranks=self.ranks))


def try_one_rank(case, lab):
    for _ in range(2):  # the second is answered by the first's run
        yield Note(f"one rank: {lab.behaves_like(Trial(case.after, (Ranks(1),)))}")


@pytest.mark.parametrize(("depth", "runs"), [("release", 0), ("nightly", 1)])
def test_a_level_runs_its_edit_of_the_job_if_the_depth_allows(bisect, monkeypatch, depth, runs):
    stage = loop.Stage("release", try_one_rank, needs="nightly")
    monkeypatch.setattr(loop, "OF_TORCH", (stage, *loop.OF_TORCH))

    def behave(probe):
        return failure("boom") if number(probe.build) > 2 and probe.job.ranks > 1 else "pass"

    found = bisect(behave, size=6, plan=plan_of({"cp": "2"}), depth=depth)
    assert found.places == [("regression", 2, 3)]
    assert found[0].notes.count("one rank: before") == runs
    assert sum(probe.job.ranks == 1 for probe in found.prober.ran) == runs


@pytest.mark.parametrize("kind", ["regression", "fix"])
def test_a_level_of_the_failure_edits_the_build_that_fails(bisect, monkeypatch, kind):
    stage = loop._of_failure(try_one_rank, loop.Share(0.2, "one rank"), needs="release")
    monkeypatch.setattr(loop, "OF_A_FAILURE", (*loop.OF_A_FAILURE, stage))

    def behave(probe):
        has_bug = (number(probe.build) > 2) == (kind == "regression")
        return failure("boom") if has_bug and probe.job.ranks > 1 else "pass"

    oldest, *_, newest = (build.label for build in releases(6))
    ends = {"good": newest, "bad": oldest} if kind == "fix" else {}
    found = bisect(behave, size=6, plan=plan_of({"cp": "2"}), depth="release", **ends)
    assert found.places == [(kind, 2, 3)]
    assert found[0].notes.count("one rank: before") == 1
    edited = [number(probe.build) for probe in found.prober.ran if probe.job.ranks == 1]
    assert edited == [3 if kind == "regression" else 2]
