import os
import platform
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from standins import wheels
from torchbisect.model.errors import InfraError, UntestableError
from torchbisect_workers.envs import Cache, installers
from torchbisect_workers.envs.commands import Completed
from torchbisect_workers.envs.maker import same_torch
from torchbisect_workers.envs.pythons import find_python


def downloads(world):
    return [r for r in world.index.asked(r"torch-.*\.whl$") if r.method == "GET" and not r.range]


def test_a_failed_install_is_told_by_its_error_and_not_its_progress():
    progress = "Downloading triton (199.7MiB)\n Downloaded triton\nPrepared 13 packages in 1m 28s\n"
    assert (
        Completed(2, f"{progress}error: Failed to install\n").tail() == "  error: Failed to install"
    )


def test_an_environment_is_made_once_and_then_needs_no_network(world, installer):
    wheel = world.release("2.8.0")
    spec = replace(world.spec("2.8.0"), installer=installer)
    assert not world.envs.has(spec)

    made = world.make(spec)

    assert (made.torch_version, made.variant, made.commit) == ("2.8.0+cpu", "cpu", wheel.commit)
    assert made.scratch.is_dir()
    assert (made.bin / "torchrun").exists()
    assert (made.path / "requirements.txt").read_text() == spec.lock
    by = next(made.site_packages.glob("torch-*/INSTALLER")).read_text().strip()
    assert by == installer.removesuffix("-tools")
    assert not list(made.site_packages.glob("torch/**/*.pyc"))
    assert world.says(made, "import numpy, torch; print(torch.__version__)") == "2.8.0+cpu"
    assert list(made.site_packages.glob("torch/**/*.pyc"))
    world.index.close()
    assert world.envs.has(spec)
    assert world.make(spec) == made


def test_the_torch_present_must_be_the_one_asked_for(world):
    world.release("2.8.0", {"torch/version.py": "__version__ = '2.7.0+cpu'\n"})
    spec = world.spec("2.8.0")
    with pytest.raises(UntestableError, match=r"Wanted torch 2\.8\.0\+cpu, but .* has 2\.7\.0"):
        world.make(spec)
    assert not world.envs.has(spec)


@pytest.mark.parametrize(
    ("asked", "present", "same"),
    [
        ("2.9.1", "2.9.1+cu128", True),
        ("2.9.1+cpu", "2.9.1+cu128", False),
        ("2.0.1+cpu.cxx11.abi", "2.0.1+cpu", True),
        ("2.9.0", "2.9.0.dev20250701", False),
        ("2.9.0", "none", False),
    ],
)
def test_versions_that_mean_the_same_torch(asked, present, same):
    assert same_torch(asked, present) is same


def test_processes_and_threads_that_want_one_environment_share_one_install(world):
    world.release("2.8.0")
    spec = world.spec("2.8.0", world.repro(setup=(("sh", "-c", "echo made >> count"),)))
    others = [world.other_user(spec) for _ in range(2)]
    with ThreadPoolExecutor() as pool:
        paths = {str(made.path) for made in pool.map(world.make, [spec] * 3)}
    assert {other.stdout.readline().strip() for other in others} == paths
    assert (world.folder / "count").read_text() == "made\n"


def test_two_installs_run_together_and_a_killed_one_is_never_used(world):
    world.release("2.8.0")
    world.release("2.9.0")
    spec, another = world.spec("2.8.0"), world.spec("2.9.0")
    world.index.requests.clear()
    world.index.fail(r"torch-2\.8\.0.*\.whl", "stall")
    victim = world.other_user(spec)
    world.until(lambda: world.index.asked(r"torch-2\.8\.0.*\.whl"))
    children = psutil.Process(victim.pid).children(recursive=True)
    assert "uv" in [child.name() for child in children]
    assert world.make(another).torch_version == "2.9.0+cpu"

    victim.kill()

    assert (world.cache / "envs" / spec.key).exists()
    assert not world.envs.has(spec)
    world.index.heal()
    assert world.says(world.make(spec), "import torch; print(torch.__version__)") == "2.8.0+cpu"
    assert not any(map(alive, children))


def test_installs_that_start_together_download_and_keep_a_large_wheel_once(world):
    world.package("nvidia-cublas", "1.0")
    for version in ("2.8.0", "2.9.0", "2.9.1"):
        world.release(version, requires=["nvidia-cublas"])
    specs = [world.spec(version) for version in ("2.8.0", "2.9.0", "2.9.1")]
    with ThreadPoolExecutor() as pool:
        made = list(pool.map(world.make, specs))
    assert len([r for r in world.index.asked(r"cublas.*\.whl$") if r.method == "GET"]) == 1
    assert (
        len({(one.site_packages / "nvidia_cublas/__init__.py").stat().st_ino for one in made}) == 1
    )


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("fault", [429, 503, "short", "wrong_hash", "stall"])
def test_a_bad_download_is_tried_again_and_then_untestable(world, fault):
    world.release("2.8.0")
    spec = world.spec("2.8.0")
    variables = {**world.variables, "UV_HTTP_RETRIES": "0", "UV_HTTP_TIMEOUT": "1"}
    world.index.fail(r"torch-.*\.whl", fault)
    world.index.requests.clear()

    with (
        pytest.raises(UntestableError, match=r"Installing 2\.8\.0 failed"),
        world.envs.use(spec, world.folder, variables),
    ):
        pass

    assert len(world.index.asked(r"torch-.*\.whl")) > 1
    assert not (world.cache / "envs" / spec.key).exists()
    world.index.heal()
    assert world.make(spec).torch_version == "2.8.0+cpu"


def test_one_wrong_download_does_not_fail_an_install(world, installer, monkeypatch):
    def pauses():
        world.index.heal()
        yield 0

    world.release("2.8.0")
    spec = replace(world.spec("2.8.0"), installer=installer)
    world.index.fail(r"torch-.*\.whl", "wrong_hash")
    monkeypatch.setattr(installers, "BACK_OFF", pauses())
    world.index.requests.clear()
    assert world.make(spec).torch_version == "2.8.0+cpu"
    assert len(downloads(world)) >= 2


def test_a_wheel_that_does_not_unzip_is_untestable(world):
    wheel = world.release("2.8.0")
    spec = world.spec("2.8.0")
    world.index.add(replace(wheel, data=b"no zip" * 99), "whl/cpu")
    with pytest.raises(UntestableError, match=r"Installing 2\.8\.0 failed"):
        world.make(spec)


@pytest.fixture
def small_disk(world):
    folder = world.folder / "disk"
    folder.mkdir()
    words = ["mount", "-t", "tmpfs", "-o", "size=8m", "none", folder]
    if not shutil.which("mount") or subprocess.run(words, capture_output=True).returncode:
        pytest.skip("a tmpfs cannot be mounted here")
    world.envs = Cache(folder / "cache", 10**10)
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def test_a_full_disk_is_no_builds_fault(world, small_disk):
    world.release("2.8.0", {"torch/lib/libtorch.so": bytes(20_000_000)})  # small until unpacked
    world.release("2.9.0")
    spec = world.spec("2.8.0")
    with pytest.raises(InfraError, match="The disk is full") as error:
        world.make(spec)
    assert not isinstance(error.value, UntestableError)
    assert not world.envs.has(spec)
    assert world.make(world.spec("2.9.0")).torch_version == "2.9.0+cpu"


def test_a_small_disk_evicts_and_refuses_before_it_downloads(world, small_disk):
    world.heavy_release("2.7.0", 3_000_000)
    world.heavy_release("2.8.0")
    world.release("2.9.0")
    first, second, huge = (world.spec(version) for version in ("2.7.0", "2.8.0", "2.9.0"))
    world.make(replace(first, size=1))
    world.make(replace(second, size=2_000_000))
    assert [entry.label for entry in world.envs.entries()] == ["2.8.0"]
    world.index.requests.clear()
    with pytest.raises(InfraError, match=r"takes about 2\.7 GB, but the disk of .* has \d MB free"):
        world.make(replace(huge, size=900_000_000))
    assert not world.index.requests
    assert [entry.label for entry in world.envs.entries()] == ["2.8.0"]


def test_a_cache_that_cannot_be_written_is_named(world):
    world.release("2.8.0")
    spec = world.spec("2.8.0")
    world.envs = Cache(world.write("a file", "") / "cache", 10**10)
    with pytest.raises(InfraError, match=r"Cannot work in the cache .*TORCHBISECT_CACHE"):
        world.make(spec)


def test_a_missing_python_is_named(world):
    assert str(find_python(wheels.PYTHON, os.environ)) == sys.executable
    with pytest.raises(InfraError, match=r"Python 3\.99 is not installed.*--python"):
        find_python("3.99", os.environ)


def test_another_python_is_found_by_its_version():
    exact = platform.python_version()  # which is not how the running one is named
    found = find_python(exact, {"PATH": str(Path(sys.base_prefix, "bin"))})
    assert subprocess.check_output([found, "-V"], text=True) == f"Python {exact}\n"
