"""Stored outcomes only steer a search, and state that outlives a probe gets no build blamed."""

import random
from dataclasses import replace

import pytest

from standins.prober import OnlyTorch, context_of, failure, number, outcome_of, plan_of, releases
from torchbisect.investigate.flow import investigate

BUG, OTHER = failure("shapes differ"), failure("no such key", "KeyError")


def search(behave, earlier=None, *, cells=(), width=1, size=32, **options):
    prober = OnlyTorch(behave, width, earlier=earlier and earlier.store)
    context = context_of(prober, releases(size), **{"good": "1.0.0", **options})
    return prober, investigate(context, plan_of(*cells))


def answers(found):
    return [(f.kind, f.before, f.after, f.cells) for f in found.findings]


def broken(start, end=99, signature=BUG):
    return lambda probe: signature if start <= number(probe.build) < end else "pass"


def test_a_repeated_search_runs_only_its_pair_and_its_ends():
    first, found = search(broken(11))
    again, refound = search(broken(11), first)
    assert answers(refound) == answers(found) and len(first.ran) > 10
    assert again.builds == dict.fromkeys(["1.0.0", "1.10.0", "1.11.0", "1.31.0"], 1)


@pytest.mark.parametrize("behave", [broken(0), broken(99)], ids=["always", "never"])
def test_no_change_is_told_again_only_after_both_ends_have_run(behave):
    first, found = search(behave)
    again, refound = search(behave, first)
    assert answers(refound) == answers(found) and again.builds == {"1.0.0": 1, "1.31.0": 1}
    assert "30 builds between them is from earlier" in refound.findings[0].notes[-1]


@pytest.mark.parametrize("seed", range(40))
def test_whatever_changed_since_the_answer_is_that_of_an_empty_store(seed):
    draw = random.Random(seed)
    then, now = (broken(draw.randint(0, 9), 99, draw.choice([BUG, OTHER])) for _ in range(2))
    options = {"size": 8, "width": draw.choice([1, 3])}
    first, _ = search(then, **options)
    steered, afresh = (search(now, earlier, **options)[1] for earlier in (first, None))
    assert answers(steered) == answers(afresh)
    assert [f.signature for f in steered.findings] == [f.signature for f in afresh.findings]


def test_another_cell_that_has_begun_to_fail_is_seen():
    cells = ({"ac": "none"}, {"ac": "full"})
    first, _ = search(lambda p: broken(5)(p) if p.job.cell == cells[1] else "pass", cells=cells)
    assert [f.cells for f in search(broken(5), first, cells=cells)[1].findings] == [cells]


def test_a_stored_step_in_a_metric_is_not_told_once_it_has_moved():
    def step(at):
        return lambda probe: {"bytes": 200.0 if number(probe.build) >= at else 100.0}

    options = {"metric": "bytes", "bad": "1.31.0"}
    first, _ = search(step(7), **options)
    assert len(search(step(7), first, **options)[0].ran) == 4
    assert [f.after for f in search(step(20), first, **options)[1].findings] == ["1.20.0"]


class Trainer:
    """It saves a checkpoint outside its folder when it passes, and does nothing if it finds one."""

    def __init__(self, is_seen):
        self.is_saved, self.is_seen = False, is_seen

    def __call__(self, probe):
        was_saved = self.is_saved
        self.is_saved = was_saved or number(probe.build) < 3
        outcome = outcome_of(probe, "pass" if self.is_saved else BUG)
        path = "/scratch/last.pt" if self.is_seen and probe.cold and self.is_saved else ""
        return replace(outcome, **{"read_outside" if was_saved else "left_outside": path})


@pytest.mark.parametrize("width", [1, 4])
@pytest.mark.parametrize("size", [4, 5, 16])
@pytest.mark.parametrize("is_seen", [True, False])
def test_a_checkpoint_outside_the_folder_gets_no_build_blamed(is_seen, size, width):
    found = search(Trainer(is_seen), size=size, width=width)[1]
    [finding] = found.findings
    said = " ".join([finding.stop.text, *finding.notes])
    assert found.exit_code != 0 and ("/scratch/last.pt" if is_seen else "state outside") in said


def test_a_file_that_only_newer_builds_can_read_is_no_fix():
    def behave(probe):
        is_first = not written
        written.append(probe)
        outcome = outcome_of(probe, "pass" if is_first or number(probe.build) >= 5 else BUG)
        return replace(outcome, read_outside="" if is_first else "/scratch/last.pt")

    written = []
    found = search(behave, size=8, good=None, find="fix")[1]
    assert found.exit_code == 3 and "/scratch/last.pt" in found.findings[0].stop.text


def test_data_that_the_first_probe_downloaded_stops_nothing():
    def behave(probe):
        return replace(outcome_of(probe, broken(5)(probe)), read_outside="/data" * probe.cold)

    assert [f.after for f in search(behave)[1].findings] == ["1.5.0"]
