import pytest

from standins.prober import SimulatedProber, context_of, number, plan_of, releases
from torchbisect.investigate.flow import investigate
from torchbisect.model.records import Signature


class Searched(list):
    """The findings, with the prober and the context that gave them."""

    @property
    def places(self):
        def short(label):
            return label and int(label.split(".")[1])

        return [(f.kind, short(f.before), short(f.after)) for f in self]


@pytest.fixture
def bisect():
    """`history` is what each build does, or a function of the probe. Both ends are given."""

    def run(history, *, size=16, plan=None, builds=None, prober=None, **options):
        behave = history
        if not callable(history):
            assert not isinstance(history, Signature)
            size, behave = len(history), lambda probe: history[number(probe.build)]
        builds = builds or releases(size)
        ends = {"good": builds[0].label, "bad": builds[-1].label}
        context = context_of(
            SimulatedProber(behave, **(prober or {})), builds, **{**ends, **options}
        )
        result = investigate(context, plan or plan_of())
        found = Searched(result.findings)
        found.exit_code, found.out_of_budget = result.exit_code, result.out_of_budget
        found.prober, found.context = context.prober, context
        return found

    return run
