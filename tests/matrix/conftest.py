from dataclasses import replace

import pytest

from standins.prober import ListedCatalog, SimulatedProber, context_of, number, plan_of, releases
from torchbisect import matrix
from torchbisect.model.plans import Probe
from torchbisect.model.records import Outcome, Run
from torchbisect.store import Store


class Catalog(ListedCatalog):
    def __init__(self, builds, picks):
        super().__init__(builds)
        self.picks = picks

    def expand(self, specs):
        return [self.builds[int(spec)] for spec in specs]

    def is_picked(self, build):
        return self.picks

    def covers(self, specs, build):
        first, last = map(int, specs.split(".."))
        return first <= number(build) <= last


class NightProber(SimulatedProber):
    """Like the real one, it reuses an outcome only under the same machine, lock and inputs."""

    def __init__(self, nights, budget):
        kept = nights.outcomes.setdefault(tuple(nights.setting.values()), {})
        super().__init__(nights.behave, store=kept, budget=budget, installed=nights.installed)
        self.nights = nights

    def stored(self, probe):
        outcome = None if probe.fresh else super().stored(probe)
        return outcome and replace(outcome, cached=True)

    def packages(self, outcome):
        return {"numpy": outcome.lock}

    def lock(self, outcome):
        return ""  # as if its text were lost, since there are no environments here to mix

    def _finish(self, probe: Probe) -> Outcome:
        self.nights.clock += 1
        plain = super()._finish(probe)
        outcome = replace(plain, finished=self.nights.clock, **self.nights.setting)
        self.store.update({key: outcome for key, old in self.store.items() if old is plain})
        return outcome


class Nights:
    """Runs of one matrix that share a store. Build `n` is release 1.n.0."""

    def __init__(self, home):
        self.home, self.store = home, Store(home)
        self.plan = plan_of({"ac": "none"}, {"ac": "full"})
        self.behave = lambda probe: "pass"
        self.setting = {"machine": "old cpu", "lock": "1.26", "inputs": "first"}
        self.outcomes, self.installed, self.clock, self.variant = {}, (), 0, None
        self.count = 0
        self.picks = False  # whether the variant was chosen for the user

    def run(self, *builds, bisect=False, budget=None):
        self.prober = NightProber(self, budget)
        context = context_of(self.prober, [])
        context = replace(
            context,
            catalog=Catalog((replace(b, variant=self.variant) for b in releases(20)), self.picks),
            settings=replace(context.settings, home=self.home, budget=budget),
        )
        specs = list(map(str, builds))
        self.count += 1
        id = f"run {self.count:04}"
        report = matrix.run_matrix(
            [self.plan], specs, lambda _: context, self.store, id, bisect=bisect
        )
        self.store.save_run(Run(id, "run", (), "", self.count, findings=report.findings))
        return report


@pytest.fixture
def nights(tmp_path):
    made = Nights(tmp_path)
    yield made
    made.store.close()
