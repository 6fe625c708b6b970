import pytest

from standins.lab import SimulatedLab, context_of, number, plan_of, releases
from torchbisect import search
from torchbisect.records import Signature


class Searched(list):
    """The findings, with the lab and the context that gave them."""

    @property
    def places(self):
        def short(label):
            return label and int(label.split(".")[1])

        return [(f.kind, short(f.before), short(f.after)) for f in self]


@pytest.fixture
def bisect():
    """`history` is what each build does, or a function of the probe. Both ends are given."""

    def run(history, *, size=16, plan=None, builds=None, lab=None, **options):
        behave = history
        if not callable(history):
            assert not isinstance(history, Signature)
            size, behave = len(history), lambda probe: history[number(probe.build)]
        builds = builds or releases(size)
        ends = {"good": builds[0].label, "bad": builds[-1].label}
        context = context_of(SimulatedLab(behave, **(lab or {})), builds, **{**ends, **options})
        found = Searched(search.investigate(context, plan or plan_of()))
        found.lab, found.context = context.lab, context
        return found

    return run
