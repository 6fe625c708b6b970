"""A probe's end counts only if its environment was whole, and the machine had what it needs."""

import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from torchbisect_workers import toolchain
from torchbisect_workers.envs import Cache
from torchbisect_workers.envs.commands import run
from torchbisect_workers.errors import InfraError, UntestableError
from torchbisect_workers.files import stamp
from torchbisect_workers.inside import kernel
from torchbisect_workers.inside.protocol import BOOT, IMPORT_SECONDS
from torchbisect_workers.launch.probe import ProbeLaunch
from torchbisect_workers.locking import locked
from torchbisect_workers.redact import redact
from torchbisect_workers.types import OUT_MARK, ProbeEnd, digest_of

LOG_TAIL = 1 << 20


def run_if_intact(launch: ProbeLaunch) -> ProbeEnd:
    """How the probe ended. Raises InfraError on damage, which another try then mends."""
    made, checked = stamp(launch.env.ready), launch.work / f"intact-{launch.env.key}"
    try:
        require_device(launch)
        end = launch.run()
    except InfraError:
        _check_intact(launch, made)
        raise
    # A lost file rarely makes a probe pass, so passes share one check for each command.
    if any(rank.code != 0 for rank in end.ranks) or not checked.exists():
        _check_intact(launch, made)
        checked.touch()
    if any(rank.code for rank in end.ranks):
        _require_toolchain(launch, end)
    return end


def _require_toolchain(launch: ProbeLaunch, end: ProbeEnd) -> None:
    """Raise UntestableError if it failed for want of a compiler, a header or a newer ptxas."""
    texts = [rank.exception for rank in end.ranks]
    texts += [text for test in end.tests or () for text in test.tracebacks]
    # Triton's error only says that the compiler failed. Why it did is in the log.
    for name in {rank.log for rank in end.ranks if rank.code}:
        with suppress(OSError), (launch.folder / name).open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - LOG_TAIL))
            texts.append(log.read().decode(errors="replace"))
    variables = launch.base_variables() | launch.order.variables
    if lack := toolchain.lack_behind("\n".join(texts), launch.env.python, variables):
        raise UntestableError(lack)


def _check_intact(launch: ProbeLaunch, made: tuple[int, int] | None) -> None:
    spec, cache = launch.order.env, Cache(launch.host.cache, launch.host.cache_size)
    if stamp(launch.env.ready) != made:
        raise InfraError(f"the environment of {spec.label} was made again while the probe ran")
    if lost := cache.retire_if_damaged(spec, launch.root / launch.order.workdir):
        raise InfraError(
            f"the environment of {spec.label} is damaged: {lost} is missing or changed"
        )


# A probe runs on an accelerator only if its torch can use that.
#
# Otherwise a repro would fail for want of a driver, or fall back to the CPU and pass.

_NAME_IN_TORCH = {"cuda": "cuda", "rocm": "cuda", "xpu": "xpu"}
_BUSY = re.compile(r"out of memory|busy or unavailable", re.IGNORECASE)


def require_device(launch: ProbeLaunch) -> None:
    """Raise UntestableError if the environment's torch runs no kernel on the probe's device.

    A command asks once for each environment and node. An overlay has its wheel's kernels.
    """
    order = launch.order
    device, spec = order.needs.device, order.env
    if device not in _NAME_IN_TORCH:
        return
    # The cell's own may matter, as LD_LIBRARY_PATH does for a driver's compatibility package.
    of_cell = order.variables.items()
    own = {k: v for k, v in of_cell if not k.startswith("BISECT_") and OUT_MARK not in v}
    setting = device, ascii(sorted((order.passed | own).items()))
    works = launch.work / f"device-{digest_of(replace(spec, overlay=None).key, setting)[:20]}"
    verdict = launch.work / f"device-{digest_of(spec.key, setting, launch.accelerators)[:20]}"
    with locked(works.with_suffix(".lock"), poll=True):
        if works.exists():
            return
        if not verdict.exists():
            verdict.write_text(_trouble(launch, device, own, works), encoding="utf-8")
        if trouble := verdict.read_text(encoding="utf-8"):
            raise UntestableError(
                f"torch {launch.env.torch_version} cannot use the {device} device: {trouble}."
                " `--device cpu` tests it without"
            )


def _trouble(launch: ProbeLaunch, device: str, variables: dict[str, str], works: Path) -> str:
    """Why the kernel does not run, if it got that far. If it does run, `works` is made."""
    words = [str(launch.env.python), BOOT, "kernel", _NAME_IN_TORCH[device]]
    done = run(words, launch.base_variables() | variables, launch.work, timeout=IMPORT_SECONDS)
    if done.ok:
        works.touch()
    if done.code in (0, 1) or kernel.STARTED not in done.output:
        return ""
    if done.code != kernel.CANNOT:
        return "a small kernel hangs" if done.code is None else "a small kernel crashes it"
    said = redact(done.output.strip().rpartition("\n")[2])
    code = re.search(r"\bError \d+: [^.]*", said)  # the driver's own words come after advice
    said = ", ".join([said.partition(". ")[0].rstrip(".")[:300], *([code[0]] if code else [])])
    if _BUSY.search(said):  # another try, perhaps elsewhere, may find room
        raise InfraError(f"other programs hold the {device} device: {said}")
    return said
