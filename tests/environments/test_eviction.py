import os

import pytest

from standins import wheels
from torchbisect_workers.blobs import Blobs
from torchbisect_workers.envs import Cache

VERSIONS = ("2.7.0", "2.8.0", "2.9.0")


@pytest.fixture
def specs(world):
    """Each takes 2 MB of its own, and shares another 2 MB."""
    world.package("nccl", "1.0", {"nccl/libnccl.so": os.urandom(2_000_000)})
    for version in VERSIONS:
        world.heavy_release(version, requires=["nccl"])
    return [world.spec(version) for version in VERSIONS]


def labels(world):
    return [entry.label for entry in world.envs.entries()]


def on_disk(folder):
    statuses = [path.lstat() for path in folder.rglob("*")]
    return sum({status.st_ino: status.st_blocks * 512 for status in statuses}.values())


def test_shared_files_count_once_and_growth_is_noticed(world, specs):
    made = [world.make(spec) for spec in specs]
    assert world.envs.size() == pytest.approx(on_disk(world.cache), rel=0.05)
    assert all(entry.size > 4_000_000 for entry in world.envs.entries())
    with world.use(specs[0]):
        (made[0].scratch / "extension.so").write_bytes(os.urandom(3_000_000))
    assert world.envs.size() == pytest.approx(on_disk(world.cache), rel=0.05)


def test_the_least_recently_used_goes_with_its_downloads(world, specs):
    world.make(specs[0])
    old = world.make(specs[1])
    world.make(specs[0])
    world.envs.budget = world.envs.size() + 500_000
    assert not world.envs.has_room_for(specs[2])
    assert world.envs.has_room_for(specs[1])
    assert Cache(world.cache, 10**9).has_room_for(specs[2])

    world.make(specs[2])

    assert labels(world)[0] == "2.9.0"
    assert "2.8.0" not in labels(world)
    assert not old.ready.exists()
    assert on_disk(world.cache) <= world.envs.budget
    assert len(world.index.asked(r"nccl.*\.whl$")) == 1
    world.envs.budget = 10**9
    assert world.says(world.make(specs[1]), "import torch; print(torch.__version__)") == "2.8.0+cpu"


def test_a_local_wheel_can_be_installed_again_after_it_was_evicted(world):
    spec = world.spec(world.build(wheels.torch("2.8.0").save(world.folder)))
    world.envs.budget = 1
    world.make(spec)
    assert len(world.envs.prune()) == 1
    assert world.make(spec).torch_version == "2.8.0"


def test_what_is_in_use_is_never_evicted(world, specs):
    other = world.other_user(specs[0])
    assert other.stdout.readline()
    world.envs.budget = 1
    with world.use(specs[1]) as held:
        world.make(specs[2])
        assert [entry.in_use for entry in world.envs.entries()] == [False, True, True]
        assert [entry.label for entry in world.envs.prune(everything=True)] == ["2.9.0"]
        assert world.says(held, "import torch, nccl; print(torch.__version__)") == "2.8.0+cpu"
    other.kill()
    other.wait()
    assert [entry.label for entry in world.envs.prune()] == ["2.7.0", "2.8.0"]


def test_pruning_takes_only_what_is_its_own(world, specs):
    for spec in specs:
        world.make(spec)
    blobs = Blobs(world.cache)
    old, built, recent = (blobs.put(text) for text in (b"old", b"built", b"recent"))
    for blob in (old, built):
        os.utime(blobs.path(blob), (0, 0))
    others = [world.write("../cache/built/recipe/sha", built), world.write("../cache/git/HEAD", "")]
    half_made = world.write("../cache/envs/killed/pyvenv.cfg", "")
    world.envs.budget = world.envs.size() - 1_000_000

    assert [entry.label for entry in world.envs.prune()] == ["2.7.0"]

    assert not half_made.parent.exists()
    assert [blobs.has(blob) for blob in (old, built, recent)] == [False, True, True]
    assert len(world.envs.prune(everything=True)) == 2
    assert on_disk(world.cache) < 200_000
    assert all(path.exists() for path in others)
    assert world.make(specs[0]).torch_version == "2.7.0+cpu"


def test_an_absent_cache_is_empty(world):
    assert (world.envs.entries(), world.envs.size(), world.envs.prune()) == ([], 0, [])
