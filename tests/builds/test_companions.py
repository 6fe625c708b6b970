import pytest

from standins import wheels
from standins.index import USUAL, Index
from torchbisect.model.errors import UntestableError, UsageError
from torchbisect.model.plans import Requirement

NIGHTLY = "whl/nightly/cpu"


def follower(world, name, torch):
    catalog = world.catalog()
    wheel = catalog.wheel_for(Requirement(name, name, follows_torch=True), catalog.resolve(torch))
    return wheel.filename.split("-")[1]


@pytest.mark.parametrize("metadata", [True, False])
def test_the_pin_decides(world, metadata):
    world.releases("2.7.0", "2.8.0", "2.9.0", "2.10.0")
    beside = {"shelf": "whl/cpu", "metadata": metadata}
    world.package("torchvision", "0.23.0+cpu", requires=["torch (==2.8.0)"], **beside)
    world.package("torchvision", "0.24.0+cpu", requires=["torch==2.9.0+cpu"], **beside)
    world.package("torchvision", "0.25.0+cpu", requires=["torch>=2.9"], **beside)
    world.package("torchvision", "0.22.0", requires=["torch==2.7.0", "torch<2; extra == 'old'"])
    found = [follower(world, "torchvision", torch) for torch in ("2.7", "2.8", "2.9", "2.10")]
    assert found == ["0.22.0", "0.23.0+cpu", "0.24.0+cpu", "0.25.0+cpu"]
    assert bool(world.index.asked(r"vision.*cpu.*\.whl$")) != metadata


def test_a_nightly_may_be_pinned_by_the_next_days_wheel(world):
    world.nightlies("2.9.0", 202507, [1, 2, 3])
    for day, pinned in ((1, "20250630"), (2, "20250701"), (3, "20250703")):
        pin = [f"torch==2.9.0.dev{pinned}"]
        world.package("torchvision", f"0.24.0.dev2025070{day}+cpu", requires=pin, shelf=NIGHTLY)
    world.package("torchvision", "0.23.0", requires=["torch"])
    assert follower(world, "torchvision", "2025-07-01") == "0.24.0.dev20250702+cpu"
    with pytest.raises(UntestableError, match=r"torchvision goes with torch 2\.9\.0\.dev20250702"):
        follower(world, "torchvision", "2025-07-02")


def test_an_unlisted_nightly_gets_an_unlisted_companion(world):
    world.index.listed_nightlies = 1
    for vision, torch in (("0.24.0", "2.9.0.dev20250720"), ("0.29.0", "2.14.0.dev20260710")):
        world.nightly(torch)
        version = f"{vision}.dev{torch[-8:]}+cpu"
        world.package("torchvision", version, requires=[f"torch=={torch}"], shelf=NIGHTLY)
    assert follower(world, "torchvision", "2025-07-20") == "0.24.0.dev20250720+cpu"


def test_without_a_pin_the_version_or_the_date_decides(world):
    world.releases("2.10.0", "2.12.0")
    world.nightlies("2.11.0", 202601, [1, 2])
    for version in ("2.10.0", "2.11.0"):
        world.package("torchaudio", version)
    for day in (1, 2):
        world.package("torchaudio", f"2.11.0.dev2026010{day}+cpu", shelf=NIGHTLY)
    found = [follower(world, "torchaudio", torch) for torch in ("2.10", "2.12", "2026-01-01")]
    assert found == ["2.10.0", "2.11.0", "2.11.0.dev20260101+cpu"]


def test_an_index_of_its_own_with_credentials(world):
    world.release("2.8.0")
    world.package("kernels", "1.9")
    with Index(auth=("me", "s3cret")) as private:
        for version, day in (("1.0", "2025-01-01"), ("1.1", "2025-02-01"), ("2.0", "2025-03-01")):
            private.add(wheels.package("kernels", version), USUAL, uploaded=day)
        requirement = Requirement("kernels", "kernels<2", private.url_of(USUAL))
        catalog = world.catalog()
        build = catalog.resolve("2.8")
        wheel = catalog.wheel_for(requirement, build)
        assert "kernels-1.1" in wheel.url
        assert "kernels-1.0" in catalog.wheel_for(requirement, build, "2025-01-15").url
        private.add(wheels.package("kernels", "1.2"), USUAL)
        later = world.catalog()
        assert later.wheel_for(requirement, build) == wheel
        assert "me:s3cret@" in later.with_credentials(wheel.url)
        assert "kernels-1.2" in world.catalog(relock=True).wheel_for(requirement, build).url
    assert "s3cret" not in wheel.url + world.cached_text()


def test_another_packages_releases(world):
    for version in ("0.10.0", "0.2.0", "0.11.0rc1"):
        world.package("torch-titan", version)
    world.package("torch-titan", "0.3.0", yanked="")
    assert world.catalog().releases_of("Torch_Titan") == ["0.2.0", "0.10.0"]
    for name in ("absent", "../x"):
        with pytest.raises(UsageError, match="--package"):
            world.catalog().releases_of(name)
