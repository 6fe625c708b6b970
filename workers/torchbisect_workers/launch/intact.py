"""A probe's end counts only if its environment was whole, and could use the device."""

from torchbisect_workers.envs import Cache
from torchbisect_workers.envs.files import stamp
from torchbisect_workers.errors import InfraError
from torchbisect_workers.launch.device_check import require_device
from torchbisect_workers.launch.probe import ProbeLaunch
from torchbisect_workers.types import ProbeEnd


def run_if_intact(launch: ProbeLaunch) -> ProbeEnd:
    """How the probe ended. Raises InfraError on damage, which another try then mends."""
    made, checked = stamp(launch.env.ready), launch.work / f"intact-{launch.env.key}"
    try:
        require_device(launch)
        end = launch.run()
    except InfraError:
        _check(launch, made)
        raise
    # A lost file rarely makes a probe pass, so passes share one check for each command.
    if any(rank.code != 0 for rank in end.ranks) or not checked.exists():
        _check(launch, made)
        checked.touch()
    return end


def _check(launch: ProbeLaunch, made: tuple[int, int] | None) -> None:
    spec, cache = launch.order.env, Cache(launch.host.cache, launch.host.cache_size)
    if stamp(launch.env.ready) != made:
        raise InfraError(f"the environment of {spec.label} was made again while the probe ran")
    if lost := cache.retire_if_damaged(spec, launch.root / launch.order.workdir):
        raise InfraError(
            f"the environment of {spec.label} is damaged: {lost} is missing or changed"
        )
