"""Runs a repro's script or module as Python would, and records how this rank ends.

Every probe imports this, so it imports almost nothing itself.
"""

from __future__ import annotations

import builtins
import os
import sys

from torchbisect_workers.inside import compiler_hook, pytest_hook, recorders, watching

TYPE_CHECKING = False
if TYPE_CHECKING:
    from resource import struct_rusage

CELLS_LEFT = "__cells_left__"  # a variable that the copy of a notebook keeps up to date
CONFINEMENT = "confinement"  # the file in the scratch folder with the limits, if it has any

# Dropping the first main module would clear the globals of code that is still running.
_KEPT = [sys.modules["__main__"]]


def tell(scratch: str, *words: object) -> None:
    """Send the supervisor one event. Short writes to a pipe are never interleaved."""
    events = os.open(os.path.join(scratch, "events"), os.O_WRONLY | os.O_NONBLOCK)
    os.write(events, " ".join(map(str, words)).encode() + b"\n")
    os.close(events)


def redirect(scratch: str, name: str) -> None:
    pipe = os.open(os.path.join(scratch, f"{name}.pipe"), os.O_WRONLY)
    os.dup2(pipe, 1)
    os.dup2(pipe, 2)
    os.close(pipe)


def confine(scratch: str) -> None:
    if os.path.exists(os.path.join(scratch, CONFINEMENT)):
        from torchbisect_workers.inside import confinement

        confinement.install(os.path.join(scratch, CONFINEMENT))


def run(scratch: str, rank: int | None, kind: str, target: str, args: list[str]) -> None:
    """Run a script or module as `__main__`, and record a rank's uncaught exception.

    It never returns: SystemExit unwinds to a full shutdown, where a crash still counts.
    """
    module = sys.modules["__main__"] = type(sys)("__main__")
    module.__dict__.update(__builtins__=builtins, __annotations__={})
    sys.argv[:] = ["-m" if kind == "module" else target, *args]
    script = os.path.join(os.getcwd(), target)
    sys.path.insert(
        0, os.getcwd() if kind == "module" else os.path.dirname(os.path.realpath(script))
    )
    hooks = os.listdir(scratch)
    watching.install(_settings(scratch, watching.VARIABLE))
    compiler_hook.install(_settings(scratch, compiler_hook.VARIABLE))
    if recorders.VARIABLE in hooks:
        recorders.start(_settings(scratch, recorders.VARIABLE), "rank")
    if pytest_hook.VARIABLE in hooks:
        pytest_hook.install(_settings(scratch, pytest_hook.VARIABLE))
    pid = os.getpid()
    try:
        if kind == "module":
            __import__("runpy")._run_module_as_main(target)
        else:
            loader = sys.modules["_frozen_importlib_external"].SourceFileLoader("__main__", script)
            module.__dict__.update(__file__=script, __loader__=loader, __cached__=None)
            exec(compile(loader.get_data(script), script, "exec", dont_inherit=True), vars(module))
    except SystemExit as exit:
        if not exit.code and vars(module).get(CELLS_LEFT) and os.getpid() == pid:
            raise SystemExit(
                "a cell called exit, so the notebook's later cells never ran"
            ) from None
        raise
    except BaseException as error:
        error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
        if os.getpid() == pid and rank is not None:
            _record(scratch, rank, error)
        sys.excepthook(type(error), error, error.__traceback__)
        raise SystemExit(1) from None
    raise SystemExit(0)


def _settings(scratch: str, variable: str) -> str:
    """The variable's value, which is now set for child Pythons too."""
    with open(os.path.join(scratch, variable), "rb") as file:
        settings = os.environ[variable] = os.fsdecode(file.read())
    return settings


def _record(scratch: str, rank: int, error: BaseException) -> None:
    import traceback

    text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    with open(os.path.join(scratch, f"rank{rank}.exception"), "wb") as file:
        file.write(text.encode(errors="replace"))
    tell(scratch, "raised", rank)


def used(usage: struct_rusage) -> tuple[int, int]:
    """An ended process's peak memory in KiB, and its CPU time in milliseconds."""
    return usage.ru_maxrss, round((usage.ru_utime + usage.ru_stime) * 1000)


def main(scratch: str, script: str, *args: str) -> None:
    rank = int(os.environ.get("RANK", "0"))
    pid = os.fork()
    if pid == 0:
        redirect(scratch, f"rank{rank}")
        tell(scratch, "started", rank, os.getpid())
        confine(scratch)
        run(scratch, rank, "script", script, list(args))
    # torchrun gives exit code 1 for every failure, and kills the other ranks at once.
    # So the true end goes to the supervisor, and torchrun sees a success.
    _, status, usage = os.wait4(pid, 0)
    tell(scratch, "ended", rank, os.waitstatus_to_exitcode(status), *used(usage))
    os._exit(0)
