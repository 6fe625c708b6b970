from standins.prober import outcome_of, plan_of, release
from torchbisect.model.plans import Probe
from torchbisect.probes.probe_queue import PendingProbe, WaitingList

BASE, ONE, TWO = (Probe(job, release("2.9.0")) for job in plan_of(*({"cp": n} for n in "124")).jobs)


def run_of(probe):
    return PendingProbe(probe, None, None, {}, None, recipe=probe.job.cell["cp"])


def sharing_a_baseline():
    waiting, (base, one, two) = WaitingList(), map(run_of, (BASE, ONE, TWO))
    waiting.add(ONE, [one.slot, base.slot], [one, base])
    waiting.add(TWO, [two.slot, base.slot], [two])
    return waiting, base, one, two


def test_a_probe_is_answered_when_its_run_and_its_baseline_have_ended():
    waiting, base, one, two = sharing_a_baseline()
    waiting.settle(two.slot, outcome_of(TWO, "skip"))
    assert waiting.is_blocked() and waiting.by_id(two.id) is None
    waiting.settle(base.slot, outcome_of(BASE, "pass"))
    assert (waiting.answered, waiting.probes) == ([TWO], [ONE, TWO])
    assert [outcome.status for outcome in waiting.outcomes_of(TWO)] == ["skip", "pass"]
    assert waiting.by_stage(one.stage) == [one]


def test_a_run_is_dropped_only_when_nothing_waits_for_it():
    waiting, base, one, two = sharing_a_baseline()
    assert waiting.remove(ONE) == [one] and waiting.needs_stage(base.stage)
    assert waiting.remove(TWO) == [two, base] and not waiting.needs_stage(base.stage)
    assert (waiting.probes, waiting.running, waiting.knows(base.slot)) == ([], 0, False)
