import pytest

from torchbisect_workers.machine import Node, size_setting
from torchbisect_workers.orders import Needs
from torchbisect_workers.pool.placement import commonest_machine, place


def node(id, cpus=8, gpus=0, model="A"):
    return Node(id, cpus, "x86", "linux", "cuda" if gpus else "cpu", gpus, model, id)


GPUS = [node("a", gpus=4), node("b", gpus=4), node("c", gpus=2, model="B"), node("d")]


def test_ranks_share_cores_when_they_must():
    placement = place(Needs(ranks=8), [node("a", cpus=2)])
    assert (placement.cpus, placement.parts, placement.width) == (2, 1, 1)


def test_a_timed_probe_takes_the_whole_node():
    assert place(Needs(alone=True), [node("a")], slots=True).cpus == 8


def test_a_search_stays_on_the_commonest_kind():
    machine = commonest_machine(GPUS, "cuda")
    placement = place(Needs(2, "cuda", machine), GPUS)
    assert (placement.nodes, placement.accelerators, placement.width) == (("a", "b"), 2, 4)


def test_a_script_spans_as_few_nodes_as_it_can():
    placement = place(Needs(8, "cuda", may_span=True), GPUS)
    assert (placement.parts, placement.accelerators, placement.nodes) == (2, 4, ("a", "b"))


@pytest.mark.parametrize(
    ("needs", "reason"),
    [
        (Needs(16, "cuda", may_span=True), "there are 10"),
        (Needs(8, "cuda"), "a command stays on one node"),
        (Needs(7, "cuda", may_span=True), "do not divide evenly"),
        (Needs(1, "hpu"), "no node has hpu accelerators"),
    ],
)
def test_what_can_never_fit_says_why(needs, reason):
    assert reason in place(needs, GPUS)


@pytest.mark.parametrize(
    ("text", "size"), [("25GB", 25e9), ("512 MiB", 512 << 20), ("40", 40e9), ("1.5t", 1.5e12)]
)
def test_sizes_as_people_write_them(text, size):
    assert size_setting({"SIZE": text}, "SIZE", 0) == size
