import queue

from torchbisect.model.errors import InfraError
from torchbisect.probes.prefetcher import Prefetcher, Staged


def test_a_hint_that_failed_is_tried_again_only_when_it_is_wanted():
    tried, told = queue.SimpleQueue(), queue.SimpleQueue()

    def make(stage, stack, is_hint):
        tried.put((stage, is_hint))
        if stage == "broken":
            raise InfraError("no such wheel")
        return Staged(stage, "spec")

    stager = Prefetcher(make, told.put, limit=2)
    stager.hint(["broken", "first"])
    assert [tried.get(timeout=60) for _ in range(2)] == [("broken", True), ("first", True)]
    stager.hint(["broken", "second"])
    assert tried.get(timeout=60) == ("second", True)
    stager.want("broken")
    assert isinstance(told.get(timeout=60).result, InfraError)
