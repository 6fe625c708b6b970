"""`bisect resume`: the same command again, which replays its stored outcomes and goes on."""

import getpass
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress

from torchbisect.cli import options, output
from torchbisect.cli.flags import Dispatch, Invocation
from torchbisect.cli.session import KEPT_VARIABLES
from torchbisect.model.errors import UsageError
from torchbisect.model.records import Run
from torchbisect.store import Store
from torchbisect_workers.redact import MASK, PLACEHOLDER, remember, without_credentials


def resume(
    id: str | None,
    changed: Mapping[str, object],
    as_json: bool,
    dispatch: Dispatch,
) -> int:
    settings = options.settings()
    run = Store(settings.home).load_run(id)
    if run.state == "finished" and run.exit_code != 3:
        output.remark(f"Run {run.id} had finished.")
        output.print_run(run, as_json)
        return run.exit_code or 0
    words = _words(go_back_to(run), changed, as_json)
    return dispatch(words, Invocation(run.argv, resumes=run.id))


def go_back_to(run: Run, *, with_secrets: bool = True) -> list[str]:
    """Take on the run's folder and variables, and return its command as it was typed.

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
    return [filled(word) for word in run.argv]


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


def _words(argv: Sequence[str], changed: Mapping[str, object], as_json: bool) -> list[str]:
    end = argv.index("--") if "--" in argv else len(argv)
    # The first try has already resolved afresh; again, it could change the lock midway.
    own = [word for word in argv[:end] if word not in ("--json", "--relock")]
    own += [f"{flag}={value}" for flag, value in changed.items() if value is not None]
    if as_json:
        own.append("--json")
    return [*own, *argv[end:]]
