"""`bisect resume`: the same command again, which replays its stored outcomes and goes on."""

import getpass
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from torchbisect.cli import INFRASTRUCTURE, options, output
from torchbisect.cli.diverge import diverge
from torchbisect.cli.run import run as run_matrix
from torchbisect.cli.session import KEPT_VARIABLES
from torchbisect.cli.start import start
from torchbisect.model.errors import UsageError
from torchbisect.model.records import Run
from torchbisect.request import DivergeRequest, Request, RunRequest, StartRequest
from torchbisect.store import Store
from torchbisect_workers.redact import MASK, PLACEHOLDER, remember, without_credentials

# The commands that can be resumed, by their requests.
_COMMANDS: dict[type[Request], Callable[..., int]] = {
    StartRequest: start,
    RunRequest: run_matrix,
    DivergeRequest: diverge,
}


def resume(
    id: str | None, budget: str | None, jobs: int | None, ray_address: str | None, as_json: bool
) -> int:
    run = Store(options.settings().home).load_run(id)
    if run.state == "finished" and run.exit_code != INFRASTRUCTURE:
        output.remark(f"Run {run.id} had finished.")
        output.print_run(run, as_json)
        return run.exit_code or 0
    request = go_back_to(run)
    request = replace(
        request,
        budget=request.budget if budget is None else budget,
        jobs=jobs or request.jobs,
        ray_address=request.ray_address if ray_address is None else ray_address,
        json=as_json,
    )
    return _COMMANDS[type(request)](request, run.argv, run)


def go_back_to(run: Run, *, with_secrets: bool = True) -> Request:
    """Take on the run's folder and variables, and return its request.

    Its secrets were not stored, so they are asked for again, or else are left masked.
    """
    settings = options.settings()
    if with_secrets and any(MASK in word for word in run.argv):
        raise UsageError(
            f"run {run.id} had a secret in its command, whose name was not stored."
            " Type the command again."
        )
    if with_secrets:
        _ask_for_secrets(run)

    def filled(text: str) -> str:
        return PLACEHOLDER.sub(lambda found: os.environ.get(found[1], MASK), text)

    try:
        os.chdir(run.cwd)
    except OSError as error:
        raise UsageError(f"run {run.id} started in {run.cwd}: {error.strerror}.") from None
    os.environ.update(TORCHBISECT_HOME=str(settings.home), TORCHBISECT_CACHE=str(settings.cache))
    for name in KEPT_VARIABLES:
        value = filled(run.variables.get(name, ""))
        if without_credentials(os.environ.get(name, "")) != value:
            os.environ[name] = value
    # The run has already resolved afresh; again, that could change its locks.
    return replace(Request.from_argv([filled(word) for word in run.argv]), relock=False)


def _ask_for_secrets(run: Run) -> None:
    """Set each variable that the run has a placeholder for."""
    names = dict.fromkeys(PLACEHOLDER.findall(" ".join([*run.argv, *run.variables.values()])))
    for name in names:
        if name not in os.environ and sys.stdin and sys.stdin.isatty():
            with suppress(EOFError):
                os.environ[name] = getpass.getpass(f"Run {run.id} needs {name}: ")
    if missing := [name for name in names if name not in os.environ]:
        raise UsageError(
            f"run {run.id} needs {' and '.join(missing)}, and such values are never stored."
            f" Set {'them' if missing[1:] else 'it'} in the environment, and try again."
        )
    for name in PLACEHOLDER.findall(" ".join(run.argv)):
        remember(os.environ[name], name)
