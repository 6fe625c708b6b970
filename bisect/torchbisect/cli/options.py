"""From flags and variables to checked settings."""

import os
import re
import sys
from dataclasses import replace

from torchbisect.model.errors import UsageError
from torchbisect.model.options import SearchOptions, Selection, Settings, Target
from torchbisect.plumbing import durations
from torchbisect.request import BuildFlags, DivergeRequest, Request, StartRequest
from torchbisect_workers import machine
from torchbisect_workers.redact import without_credentials


def seconds(text: str, flag: str) -> float:
    found = durations.parse(text)
    if found is None:
        raise UsageError(f"{flag} {text!r} is no length of time. Write it like 90, 45m or 1h30m.")
    return found


def settings(request: Request | None = None) -> Settings:
    request = request or Request()
    if request.reuse and request.rerun:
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
        index=_given(request.index, "TORCHBISECT_INDEX") or "auto",
        nightly_index=_given(request.nightly_index, "TORCHBISECT_NIGHTLY_INDEX") or "auto",
        torch_repo=_given(request.torch_repo, "TORCHBISECT_TORCH_REPO") or "auto",
        installer=request.installer,
        launcher=request.launcher,
        ray_address=_ray_address(request.ray_address),
        jobs=request.jobs,
        budget=None if request.budget is None else seconds(request.budget, "--budget"),
        reuse=request.reuse,
        rerun=request.rerun,
        relock=request.relock,
        metric=request.metric if isinstance(request, StartRequest) else None,
    )


def _ray_address(flag: str | None) -> str | None:
    """An empty flag means this machine, wherever the command was started."""
    given = _given(flag, "TORCHBISECT_RAY_ADDRESS")
    if given or flag is not None:
        return given or None
    return machine.launching_cluster(os.environ)


def _given(flag: str | None, variable: str) -> str:
    """A setting's value: the flag if it was given, else the variable.

    The variable still wins if it is the flag's URL with a password, which `resume` lacks.
    """
    value = os.environ.get(variable, "").strip()
    return value if flag is None or flag == without_credentials(value) else flag.strip()


def target(flags: BuildFlags) -> Target:
    python = flags.python or f"{sys.version_info.major}.{sys.version_info.minor}"
    if not re.fullmatch(r"3\.\d{1,2}t?", python):
        raise UsageError(f"--python {python!r}: give the version as X.Y, such as 3.12.")
    return Target(python, flags.device or "auto", flags.variant)


def selection(request: Request) -> Selection:
    return Selection(
        repros=tuple(request.operands),
        command=request.command,
        sets=tuple(request.sets or ()),
        cases=tuple(request.cases or ()),
        ranks=request.ranks,
        timeout=None if request.timeout is None else seconds(request.timeout, "--timeout"),
        requirements=tuple(request.requirements or ()),
        as_of=request.as_of,
        python=request.python,
        device=request.device,
        variant=request.variant,
        sample=request.sample,
        tests=tuple(request.tests or ()),
        blocks=() if request.blocks is None else _numbers(request.blocks),
        on_cpu=request.on_cpu,
        parity=() if request.parity is None else _names(request.parity),
        by_revision=any(side.revision for side in request.project_sides or ()),
    )


def _names(text: str) -> tuple[str, ...]:
    names = tuple(name.strip() for name in text.split(","))
    if not all(re.fullmatch(r"[A-Za-z_][\w./-]*", name) for name in names):
        raise UsageError(f"--parity {text!r}: give the NAME of a printed NAME=number, or tensors.")
    return names


def _numbers(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[0-9]{1,4}(, ?[0-9]{1,4})*", text):
        raise UsageError(f"--block {text!r}: give a block's number, or several as in 1,2.")
    return tuple(map(int, text.split(",")))


def search_options(request: Request) -> SearchOptions:
    if not 0.5 <= request.confidence < 1:
        raise UsageError(
            f"--confidence {request.confidence:g}: give a probability from 0.5 to below 1, such as"
            " 0.99."
        )
    options = SearchOptions(
        depth=request.depth,
        confidence=request.confidence,
        max_probes=request.max_probes,
        from_source=request.from_source,
        source_command=request.source_command,
        source_timeout=seconds(request.source_timeout, "--source-timeout"),
    )
    if isinstance(request, DivergeRequest):
        return replace(options, torch=request.torch)
    if not isinstance(request, StartRequest):
        return options
    _check_target(request)
    if request.package is not None and request.project_sides:
        raise UsageError(
            "--package searches one package's releases or commits, and a revision or a lock finds"
            " the package by itself. Keep one."
        )
    if request.package is None and request.torch is not None and not request.project_sides:
        _check_one_build(request)
    if request.package is None and request.package_repo is not None:
        raise UsageError("--package-repo needs --package NAME.")
    return replace(
        options,
        good=request.good,
        bad=request.bad,
        find=request.find,
        expect=request.expect,
        like=request.like,
        metric=request.metric,
        package=request.package,
        package_repo=request.package_repo,
        torch=request.torch,
    )


def _check_one_build(request: StartRequest) -> None:
    for name in ("good", "bad", "find", "metric"):
        if getattr(request, name) is not None:
            raise UsageError(
                f"--torch explains a failure on one build, and --{name} is for a search of several."
                " Keep one, or search revisions, locks or a --package on it."
            )


def _check_target(request: StartRequest) -> None:
    targets = {"--expect": request.expect, "--like": request.like, "--metric": request.metric}
    given = [name for name, value in targets.items() if value is not None]
    if len(given) > 1:
        raise UsageError(f"{' and '.join(given)} each name the target. Give one of them.")
    if request.metric is not None and not request.metric.strip():
        raise UsageError("--metric is empty: give the NAME of a NAME=number that the repro prints")
    if request.expect is None:
        return
    if not request.expect:
        raise UsageError("--expect is empty: give a regex for the failure's type or message")
    try:
        re.compile(request.expect)
    except re.error as error:
        raise UsageError(
            f"--expect {request.expect!r} is not a regex: {error}. Put a backslash before ( [ * + ?"
        ) from None
