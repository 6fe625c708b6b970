"""From flags and variables to checked settings."""

import os
import re
import sys
from dataclasses import replace

from torchbisect.cli.flags import (
    BuildFlags,
    CellFlags,
    DepthFlags,
    LockFlags,
    ProbeFlags,
    QuestionFlags,
)
from torchbisect.model.errors import UsageError
from torchbisect.model.options import SearchOptions, Selection, Settings, Target
from torchbisect.plumbing import durations
from torchbisect_workers import machine
from torchbisect_workers.redact import without_credentials


def seconds(text: str, flag: str) -> float:
    found = durations.parse(text)
    if found is None:
        raise UsageError(f"{flag} {text!r} is no length of time. Write it like 90, 45m or 1h30m.")
    return found


def settings(
    builds: BuildFlags | None = None,
    locks: LockFlags | None = None,
    probes: ProbeFlags | None = None,
    depth: DepthFlags | None = None,
) -> Settings:
    builds, locks = builds or BuildFlags(), locks or LockFlags()
    probes, depth = probes or ProbeFlags(), depth or DepthFlags()
    if probes.reuse and probes.rerun:
        raise UsageError("--reuse counts stored outcomes, and --rerun ignores them. Keep one.")
    try:
        machine.memory_limit(os.environ)
        size = machine.size_setting(
            os.environ, "TORCHBISECT_CACHE_SIZE", machine.DEFAULT_CACHE_SIZE
        )
    except ValueError as error:
        raise UsageError(str(error)) from None
    return Settings(
        home=machine.home_folder(os.environ),
        cache=machine.cache_folder(os.environ),
        cache_size=size,
        index=_given(builds.index, "TORCHBISECT_INDEX") or "auto",
        nightly_index=_given(builds.nightly_index, "TORCHBISECT_NIGHTLY_INDEX") or "auto",
        torch_repo=_given(depth.torch_repo, "TORCHBISECT_TORCH_REPO") or "auto",
        installer=locks.installer,
        launcher=probes.launcher,
        ray_address=_given(probes.ray_address, "TORCHBISECT_RAY_ADDRESS") or None,
        jobs=probes.jobs,
        budget=None if probes.budget is None else seconds(probes.budget, "--budget"),
        reuse=probes.reuse,
        rerun=probes.rerun,
        relock=locks.relock,
    )


def _given(flag: str | None, variable: str) -> str:
    """A setting's value: the flag if it was given, else the variable.

    The variable still wins if it is the flag's URL with a password, which `resume` lacks.
    """
    value = os.environ.get(variable, "").strip()
    return value if flag is None or flag == without_credentials(value) else flag.strip()


def target(builds: BuildFlags) -> Target:
    python = builds.python or f"{sys.version_info.major}.{sys.version_info.minor}"
    if not re.fullmatch(r"3\.\d{1,2}t?", python):
        raise UsageError(f"--python {python!r}: give the version as X.Y, such as 3.12.")
    return Target(python, builds.device or "auto", builds.variant)


def selection(
    repros: list[str],
    command: tuple[str, ...],
    cells: CellFlags,
    builds: BuildFlags | None = None,
    locks: LockFlags | None = None,
    timeout: str | None = None,
) -> Selection:
    builds, locks = builds or BuildFlags(), locks or LockFlags()
    return Selection(
        repros=tuple(repros),
        command=command,
        sets=tuple(cells.sets or ()),
        cases=tuple(cells.cases or ()),
        ranks=cells.ranks,
        timeout=None if timeout is None else seconds(timeout, "--timeout"),
        requirements=tuple(locks.requirements or ()),
        as_of=locks.as_of,
        python=builds.python,
        device=builds.device,
        variant=builds.variant,
        sample=cells.sample,
        tests=tuple(cells.tests or ()),
        blocks=() if cells.blocks is None else _numbers(cells.blocks),
        on_cpu=cells.on_cpu,
    )


def _numbers(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[0-9]{1,4}(, ?[0-9]{1,4})*", text):
        raise UsageError(f"--block {text!r}: give a block's number, or several as in 1,2.")
    return tuple(map(int, text.split(",")))


def search_options(depth: DepthFlags, question: QuestionFlags | None = None) -> SearchOptions:
    if not 0.5 <= depth.confidence < 1:
        raise UsageError(
            f"--confidence {depth.confidence:g}: give a probability from 0.5 to below 1, such as"
            " 0.99."
        )
    options = SearchOptions(
        depth=depth.depth,
        confidence=depth.confidence,
        max_probes=depth.max_probes,
        from_source=depth.from_source,
        source_command=depth.source_command,
        source_timeout=seconds(depth.source_timeout, "--source-timeout"),
    )
    if question is None:
        return options
    targets = [f"--{n}" for n in ("expect", "like", "metric") if getattr(question, n) is not None]
    if len(targets) > 1:
        raise UsageError(f"{' and '.join(targets)} each name the target. Give one of them.")
    if question.package is None and question.torch is not None:
        raise UsageError("--torch goes with --package. Give a search's ends as --good and --bad.")
    if question.package is None and question.package_repo is not None:
        raise UsageError("--package-repo needs --package NAME.")
    return replace(options, **vars(question))
